"""Our server gives the actions that the library that wrote a folder would give, in the robot's units."""

import json

import numpy as np
import pytest
import sentencepiece
import torch
from lerobot.policies.pi05 import modeling_pi05, processor_pi05
from openpi_client import image_tools
from safetensors.torch import load_file

from benchmarks._pi05_reference import empty_reference, give_weights, reference_name
from robostage.train import Checkpoint, Policy
from robostage.train.checkpoint import CheckpointError
from robostage.train.export import export_checkpoint
from tests.train.model.support import narrow, random_request, scrambled_checkpoint
from tests.train.published import folders
from tests.train.published.folders import SIDE, STATE, TASK, assert_same_actions, lerobot_actions, served
from tests.train.synthetic import ARM_NAMES


@pytest.mark.parametrize(
    ("mode", "shape"),
    [
        ("MEAN_STD", (48, 64)),
        ("QUANTILES", (SIDE, SIDE)),
        ("MIN_MAX", (256, 256)),
        ("QUANTILE10", (21, 13)),
        ("IDENTITY", (480, 640)),
    ],
)
def test_lerobots_normalisations_and_resize(mode, shape, paligemma, tmp_path):
    folder = folders.lerobot_folder(tmp_path, mode=mode, empty_cameras=1)
    request = folders.lerobot_request(shape=shape)
    assert_same_actions(served(folder, paligemma, request)[0], lerobot_actions(folder, request))


def test_lerobots_renamed_cameras_keep_their_order_around_an_unfilled_slot(paligemma, tmp_path):
    slots = [f"observation.images.{name}_0_rgb" for name in ("base", "left_wrist", "right_wrist")]
    rename = {"observation.images.hand": slots[2], "observation.images.top": slots[0]}
    folder = folders.lerobot_folder(tmp_path, slots=slots, recorded=list(rename), rename=rename)
    request = folders.lerobot_request(rename)
    actions, metadata = served(folder, paligemma, request)
    assert_same_actions(actions, lerobot_actions(folder, request))
    assert metadata["cameras"] == ["observation.images.top", "observation.images.hand"]


@pytest.mark.parametrize("names", [list(ARM_NAMES), None], ids=["but for the gripper", "all"])
def test_lerobots_relative_actions_in_degrees(names, paligemma, tmp_path):
    states, actions = folders.random_rows(6, 6)
    rows, relative = (60 * states, 10 * actions), {"use_relative_actions": True, "action_feature_names": names}
    folder = folders.lerobot_folder(tmp_path, rows, mode="QUANTILES", **relative)
    request = folders.lerobot_request(state=rows[0][0])
    assert_same_actions(served(folder, paligemma, request)[0], lerobot_actions(folder, request))


def test_lerobot_before_05_padded_the_state_and_had_darker_bars(paligemma, tmp_path, monkeypatch):
    folder, request = folders.as_before_lerobot_05(folders.lerobot_folder(tmp_path)), folders.lerobot_request()
    of_todays_lerobot = lerobot_actions(folder, request)

    # The two things that lerobot 0.4.4 does differently.
    step, resize = processor_pi05.Pi05PrepareStateTokenizerProcessorStep, modeling_pi05.resize_with_pad_torch
    spell = step.__call__

    def spell_padded(self, transition):
        observation = transition[processor_pi05.TransitionKey.OBSERVATION]
        observation[STATE] = torch.nn.functional.pad(observation[STATE], (0, 32 - 8))
        return spell(self, transition)

    def with_bars_of_minus_one(image, *size):
        return torch.where(resize(torch.ones_like(image), *size) > 0, resize(image, *size), -1)

    monkeypatch.setattr(step, "__call__", spell_padded)
    monkeypatch.setattr(modeling_pi05, "resize_with_pad_torch", with_bars_of_minus_one)
    actions, _ = served(folder, paligemma, request)
    assert_same_actions(actions, lerobot_actions(folder, request))
    assert np.abs(actions - of_todays_lerobot).max() > 1e-2


def openpi_actions(folder, tokenizer, views, state, horizon, width):
    """openpi's steps written out, around lerobot's port of its model. With no `state`, the prompt is the task alone."""
    [file] = folder.rglob("norm_stats.json")
    statistics = json.loads(file.read_text())["norm_stats"]
    pieces, task = sentencepiece.SentencePieceProcessor(str(tokenizer)), TASK.strip().replace("_", " ")
    if state is None:
        ids = pieces.encode(task, add_bos=True) + pieces.encode("\n")
    else:
        low, high = (np.array(statistics["state"][name][: len(state)]) for name in ("q01", "q99"))
        bins = np.digitize((state - low) / (high - low + 1e-6) * 2 - 1, np.linspace(-1, 1, 257)[:-1]) - 1
        ids = pieces.encode(f"Task: {task}, State: {' '.join(map(str, bins))};\nAction: ", add_bos=True)
    tokens = torch.tensor([ids + [0] * (200 - len(ids))])
    squares = [image_tools.resize_with_pad(view, SIDE, SIDE) for view in (*views, np.zeros_like(views[0]))]
    images = [torch.tensor(square).permute(2, 0, 1)[None] / 255 * 2 - 1 for square in squares]
    masks = [torch.tensor([is_real]) for is_real in (True, True, False)]

    model = empty_reference(narrow(vision=folders.SIZES.vision, action_horizon=horizon)).eval()
    weights = load_file(folder / "model.safetensors")
    give_weights(model, {reference_name(key): tensor for key, tensor in weights.items()})
    chunk = model.sample_actions(images, masks, tokens, tokens > 0, folders.noise(horizon), num_steps=10)[0].numpy()
    low, high = (np.array(statistics["actions"][name][:width]) for name in ("q01", "q99"))
    return (chunk[:, :width] + 1) / 2 * (high - low + 1e-6) + low


@pytest.mark.parametrize("shape", [(SIDE, SIDE), (256, 256)])
def test_openpis_libero(shape, pieces, tmp_path):
    folder = folders.openpi_folder(tmp_path)
    views = folders.pictures(["observation/image", "observation/wrist_image"], shape)
    actions, metadata = served(folder, pieces, views | {"observation/state": np.ones(8), "prompt": TASK})
    assert_same_actions(actions, openpi_actions(folder, pieces, list(views.values()), None, horizon=10, width=7))
    assert (metadata["controller"], metadata["action_space"]) == ("stock", "delta")


def droid_request():
    state = folders.random_rows(8, 8)[0][0]
    views = folders.pictures(["observation/exterior_image_1_left", "observation/wrist_image_left"], (180, 320))
    numbers = {"observation/joint_position": state[:7], "observation/gripper_position": state[7:]}
    return views | numbers | {"prompt": TASK}, list(views.values()), state


def test_openpis_droid_in_its_clients_form(pieces, tmp_path):
    folder, (request, views, state) = folders.droid_folder(tmp_path), droid_request()
    actions, metadata = served(folder, pieces, request)
    assert_same_actions(actions, openpi_actions(folder, pieces, views, state, horizon=15, width=8))
    assert (metadata["controller"], metadata["action_space"]) == (None, "joint_velocity")


def test_a_step_cap_limits_droids_velocities_and_keeps_their_path(pieces, tmp_path):
    policy, (request, _, _) = Policy.load(folders.droid_folder(tmp_path), tokenizer=pieces), droid_request()
    free = policy.infer(request, seed=1)["actions"][:, :7]
    capped = policy.infer(request | {"max_step": 0.1}, seed=1)["actions"][:, :7]
    assert np.abs(free[0]).max() > 0.2 and np.abs(capped).max() <= 0.1 + 1e-6
    # Taken as positions, the first would stay near the state. As velocities, it keeps its direction at the cap's speed.
    fastest = np.abs(capped[0]).max()
    assert fastest > 0.09
    np.testing.assert_allclose(capped[0] / fastest, free[0] / np.abs(free[0]).max(), atol=1e-5)


@pytest.mark.parametrize("format", ["lerobot", "openpi"])
@pytest.mark.parametrize("state_input", [False, True])
def test_our_own_export_loads_back_with_its_speed(format, state_input, libero_dataset, tmp_path):
    run = scrambled_checkpoint(tmp_path, libero_dataset, narrow(speed_integration="text", state_input=state_input))
    out = export_checkpoint(run, tmp_path / "out", format=format, device="cpu")
    assert str(tmp_path.parent) not in (out / "robostage.json").read_text()
    request = random_request(70) | {"speed": 2}
    actions, metadata = served(out, Checkpoint.open(run).tokenizer_path, request)
    assert_same_actions(actions, served(run, None, request)[0])
    own = Policy.load(run).metadata
    assert metadata | {key: own[key] for key in ("config", "step", "policy_id", "evaluation")} == own


@pytest.mark.parametrize("format", ["lerobot", "openpi"])
def test_an_export_of_the_first_release_loads_back_with_its_speed(format, libero_dataset, tmp_path):
    model = narrow(vision=folders.SIZES.vision, speed_integration="text", state_input=True)
    run = scrambled_checkpoint(tmp_path, libero_dataset, model)
    out = export_checkpoint(run, tmp_path / "out", format=format, device="cpu")
    with folders.edited(out / "robostage.json") as notes:
        del notes["model"], notes["data"]
    if format == "openpi":
        with pytest.raises(CheckpointError, match=r"which cameras.*Keep what it holds"):
            Checkpoint.open(out)
        with folders.edited(out / "robostage.json") as notes:
            notes["data"] = {"cameras": ["image", "wrist_image"]}
    request = random_request(70) | {"speed": 2}
    assert_same_actions(served(out, run / "tokenizer", request)[0], served(run, None, request)[0])
