"""lerobot's own policies with a speed, trained and run by lerobot's own commands."""

import json
import sys
import types

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from lerobot.configs import PreTrainedConfig
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.policies import get_policy_class, make_policy, make_pre_post_processors
from lerobot.policies.act.modeling_act import ACTPolicy
from lerobot.scripts import lerobot_rollout, lerobot_train
from lerobot.utils.import_utils import register_third_party_plugins

from robostage.core.conversion.run import convert_dataset
from robostage.core.conversion.settings import ConvertSettings
from robostage.core.errors import DatasetError, SettingsError
from robostage.core.trials import read_all_trials
from tests.review.support import robostage
from tests.train.synthetic import ARM_NAMES, arm_episodes, name_columns

register_third_party_plugins()
_NO_DOWNLOAD = {"pretrained_backbone_weights": "null"}
_ACT = {"chunk_size": 8, "n_action_steps": 8, "dim_model": 16, "dim_feedforward": 16, "n_heads": 2} | _NO_DOWNLOAD
_ACT |= {"n_encoder_layers": 1, "n_vae_encoder_layers": 1}
_DIFFUSION = {"horizon": 8, "n_action_steps": 4, "down_dims": "[8,16]", "num_inference_steps": 2} | _NO_DOWNLOAD
_DIFFUSION |= {"use_separate_rgb_encoder_per_camera": "false", "use_group_norm": "true", "resize_shape": "[32,32]"}


def run_command(script, flags):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["lerobot", *(f"--{name}={flag}" for name, flag in flags.items())])
        patch.setattr("signal.signal", lambda *_: None)
        patch.setattr(script, "init_logging", lambda **_: None)
        # lerobot-train changes these for the whole process.
        patch.setattr(torch.backends.cuda, "matmul", types.SimpleNamespace())
        with torch.backends.cudnn.flags(enabled=True):
            script.main()


def trained(dataset, out, kind, **policy):
    flags = {f"policy.{name}": flag for name, flag in (policy | {"type": kind, "device": "cpu"}).items()}
    flags |= {"policy.push_to_hub": "false", "dataset.repo_id": "local/arm", "dataset.root": dataset}
    run_command(lerobot_train, flags | {"output_dir": out, "steps": 1, "batch_size": 2, "num_workers": 0})
    return out / "checkpoints/000001/pretrained_model"


def load(folder, *flags):
    config = PreTrainedConfig.from_pretrained(folder, cli_overrides=list(flags))
    policy = get_policy_class(config.type).from_pretrained(folder, config=config)
    return policy, *make_pre_post_processors(config, pretrained_path=folder)


def frame(dataset, index=10):
    own = LeRobotDataset("local/arm", dataset)[index]
    return {key: value for key, value in own.items() if key.startswith("observation") or key == "task"}


def small_vlm(folder):
    marks = {"fake_image_token": "<fake>", "global_image_token": "<global>", "image_token": "<image>"}
    words = tokenizers.models.WordLevel({word: n for n, word in enumerate(["?", "_", *marks.values()])}, "?")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="_", extra_special_tokens=marks
    )
    parts = transformers.SmolVLMImageProcessor(), tokenizer, transformers.SmolVLMVideoProcessor()
    transformers.SmolVLMProcessor(*parts).save_pretrained(folder)
    size = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    text, vision = size | {"vocab_size": 8, "num_key_value_heads": 2}, size | {"image_size": 32, "patch_size": 8}
    transformers.SmolVLMConfig(text_config=text, vision_config=vision, pad_token_id=1).save_pretrained(folder)
    return {"vlm_model_name": folder, "resize_imgs_with_padding": "[32,32]", "num_vlm_layers": 2, "num_steps": 2}


@pytest.fixture(scope="module")
def dataset(make_dataset, tmp_path_factory):
    source = name_columns(make_dataset(arm_episodes(3)), ARM_NAMES)
    return convert_dataset(source, tmp_path_factory.mktemp("v3") / "arm", ConvertSettings(leave_out=("none",)))


@pytest.fixture(scope="module")
def act(dataset, tmp_path_factory):
    return trained(dataset, tmp_path_factory.mktemp("act") / "run", "act_speed", auto_up_to=3, **_ACT)


@pytest.mark.parametrize("kind", ["act", "diffusion", "smolvla"])
def test_each_takes_a_step_and_drives_an_arm_within_its_limits(kind, act, dataset, tmp_path):
    if kind == "smolvla":
        flags = small_vlm(tmp_path / "vlm") | {"chunk_size": 8, "n_action_steps": 4}
    folder = (
        act
        if kind == "act"
        else trained(dataset, tmp_path / "run", f"{kind}_speed", **(_DIFFUSION if kind == "diffusion" else flags))
    )
    start = frame(dataset)["observation.state"].tolist()
    robot = {"discover_packages_path": "benchmarks.mock_arm", "type": "mock_arm", "log": tmp_path / "ticks.json"}
    robot |= {"calibration_dir": tmp_path, "joints": json.dumps([name.removesuffix(".pos") for name in ARM_NAMES])}
    robot |= {"start": json.dumps(start), "views": '["image", "wrist_image"]'}
    recording = {"fps": 20, "repo_id": "local/rollout_test", "root": tmp_path / "recorded", "num_episodes": 1}
    recording |= {"episode_time_s": 1, "video": "false", "push_to_hub": "false"}
    run_command(
        lerobot_rollout,
        {f"robot.{name}": flag for name, flag in robot.items()}
        | {f"dataset.{name}": flag for name, flag in recording.items()}
        | {"policy.path": folder, "policy.speed": 1.5, "policy.max_step": 0.25, "task": "lift", "fps": 20}
        | {"strategy.type": "episodic", "strategy.reset_to_initial_position": "false", "play_sounds": "false"}
        | {"return_to_initial_position": "false"},
    )
    sent = [tick["targets"] for tick in json.loads((tmp_path / "ticks.json").read_text()) if tick["targets"]]
    assert 0.2 < np.abs(np.diff([start, *sent], axis=0))[:, :5].max() < 0.2501
    (trial,) = read_all_trials([tmp_path / "recorded"])
    assert (trial.policy, trial.speed) == ("run, step 1", "1.5x")


def test_lerobots_loss_gets_the_retimed_chunk_and_the_speed(act, dataset, monkeypatch):
    config = PreTrainedConfig.from_pretrained(
        act, cli_overrides=["--speed_range=[2,2]", "--speed=2", "--auto_up_to=null"]
    )
    config.pretrained_path = act
    frames = LeRobotDataset("local/arm", dataset, delta_timestamps={"action": [0]})
    policy = make_policy(config, frames.meta)
    before, after = make_pre_post_processors(config, pretrained_path=act)
    monkeypatch.setattr(ACTPolicy, "forward", lambda _, batch: batch)
    batch = before(torch.utils.data.default_collate([frames[60 + 2], frames[58]]))
    told = policy.forward(batch)
    assert told["observation.state"][:, 6:].tolist() == [[0.5, 0]] * 2
    assert told["action_is_pad"].sum(dim=1).tolist() == [0, 7]
    # Far from the gripper's switch, each step covers 2 to 2.3 of the episode's, to win back the dwell.
    joints, own = after(told["action"])[0, :, :5].numpy(), arm_episodes(3)[1].columns["action"][:, :5]
    errors = [
        np.abs(joints - np.transpose([np.interp(1 + pace * np.arange(1, 9), range(61), each) for each in own.T])).max()
        for pace in np.linspace(2, 2.3, 61)
    ]
    assert min(errors) < 0.1
    with pytest.raises(DatasetError, match="not the same"):
        policy.forward(batch | {"index": batch["index"] + 1})


def test_the_speed_reaches_the_model_and_unlearnt_ones_are_refused(act, dataset):
    chunks = []
    for speed in ("0.5", "2", "auto"):
        policy, before, _ = load(act, f"--speed={speed}", "--limits=false")
        chunks.append(policy.predict_action_chunk(before(frame(dataset))))
    assert not any(torch.allclose(chunks[place - 1], chunks[place]) for place in range(3))
    for flags, problem in ((["--speed=3"], "outside"), (["--speed=auto", "--max_speed=4"], "up to 3x")):
        with pytest.raises(SettingsError, match=problem):
            load(act, *flags)
    with pytest.raises(SettingsError, match="order"):
        policy.attach(20, list(ARM_NAMES)[::-1], list(ARM_NAMES))


def test_a_script_of_ones_own_gets_the_limits_too(act, dataset):
    policy, before, after = load(act, "--max_step=0.25")
    seen = frame(dataset)
    stepped = torch.cat([after(policy.select_action(before(seen))) for _ in range(4)])
    for actions in (stepped, after(policy.predict_action_chunk(before(seen)))[0]):
        assert 0.2 < torch.cat([seen["observation.state"][None], actions]).diff(dim=0)[:, :5].abs().max() < 0.2501


def test_a_policy_trained_without_us_has_its_chunks_resampled(dataset, tmp_path):
    plain, out = trained(dataset, tmp_path / "run", "act", **_ACT), tmp_path / "resampling"
    assert "--repo-id" in robostage("train", "export", plain, out, "--format=lerobot-plugin", fails=True)
    robostage("train", "export", plain, out, "--format=lerobot-plugin", f"--repo-id={dataset}")

    def chunk(folder, *flags):
        policy, before, after = load(folder, *flags)
        return after(policy.predict_action_chunk(before(frame(dataset))))[0, :, :5]

    usual = chunk(plain)
    torch.testing.assert_close(chunk(out, "--limits=false"), usual, atol=1e-3, rtol=0)
    torch.testing.assert_close(chunk(out, "--limits=false", "--speed=2"), usual[1::2], atol=1e-3, rtol=0)
    torch.testing.assert_close(chunk(out, "--limits=false", "--speed=0.5")[1::2], usual[:4], atol=1e-3, rtol=0)
