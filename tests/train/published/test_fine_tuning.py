"""A run from a published policy starts as that policy, and a run from a base as it always did."""

import dataclasses
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

from robostage.core import open_dataset
from robostage.train import Checkpoint, RunOptions, get_config, train
from robostage.train.commands import ablate, run
from robostage.train.export import ExportError, export_checkpoint
from tests.train.published import folders
from tests.train.published.folders import SIZES, assert_same_actions, lerobot_actions, served
from tests.train.synthetic import ARM_NAMES, arm_episodes, libero_episodes, name_columns

BRIEF = ["--device", "cpu", "--batch-size", 1, "--num-train-steps", 1, "--num-workers", 0]
# A rate of next to nothing leaves the weights as they were, so any other change shows in the actions.
STILL = ["--lr-schedule.peak-lr", 1e-12, "--precision", "float32", "--data.held-out-share", 0, "--no-wandb-enabled"]
CAMERAS = ("observation.images.image", "observation.images.wrist_image")


def rows_of(dataset):
    """Near the dataset's numbers, but with other statistics."""
    episodes = list(open_dataset(dataset))
    return tuple(1.1 * np.concatenate([one.column(name) for one in episodes]) for name in (folders.STATE, "action"))


@pytest.fixture
def launch(tmp_path, paligemma):
    def launch(base, dataset, *flags, config="pi05"):
        words = [config, "--exp-name", "run", "--project-root", tmp_path, "--data.repo-id", dataset, *BRIEF, *STILL]
        words += ["--data.speed-integration", "none", "--tokenizer", paligemma, *flags]
        words += ["--pytorch-weight-path", base] if base else []
        return CliRunner().invoke(run.command, list(map(str, words)))

    return launch


def trained(result, root):
    assert result.exit_code == 0, result.output
    return Checkpoint.open(next(root.glob("checkpoints/*/*")))


def request_for(dataset, shape=(folders.SIDE,) * 2):
    views = folders.pictures(["observation/image", "observation/wrist_image"], shape)
    return views | {"observation/state": rows_of(dataset)[0][7], "prompt": folders.TASK}


@pytest.mark.parametrize("kind", ["openpi libero", "openpi droid", "lerobot", "lerobot 0.4", "lerobot relative"])
def test_a_run_adopts_a_published_policy_and_resumes_without_it(kind, launch, make_dataset, paligemma, tmp_path):
    episodes, base = arm_episodes(2) if "relative" in kind else libero_episodes(2), tmp_path / "base"
    for episode in episodes if "droid" in kind else ():
        episode.columns["action"] = episode.columns["action"][:, [0, 1, 2, 3, 4, 5, 0, 6]]
    dataset = make_dataset(episodes)
    if "relative" in kind:
        states, actions = rows_of(name_columns(dataset, ARM_NAMES))
        settings = {"use_relative_actions": True, "action_feature_names": list(ARM_NAMES)}
        folders.lerobot_folder(base, (states, actions - states * [1, 1, 1, 1, 1, 0]), **settings)
    elif "lerobot" in kind:
        folders.lerobot_folder(base, rows_of(dataset))
    else:
        (folders.droid_folder if "droid" in kind else folders.openpi_folder)(base, rows=rows_of(dataset))
    if "0.4" in kind:
        folders.as_before_lerobot_05(base)
    request = request_for(dataset, (40, 40))
    expected, metadata = served(base, paligemma, request)

    result = launch(base, dataset)
    assert trained(result, tmp_path).step == 1 and "adopts its statistics" in result.output
    shutil.rmtree(base)
    saved = trained(launch(None, dataset, "--num-train-steps", 2), tmp_path)
    actions, recorded = served(saved.path, None, request)
    assert_same_actions(actions, expected)
    assert saved.step == 2 and recorded["action_space"] == (metadata["action_space"] or "delta")
    assert not (tmp_path / "assets").exists()


def test_an_export_keeps_the_adopted_normalisation_and_padding(launch, libero_dataset, paligemma, tmp_path):
    base = folders.as_before_lerobot_05(folders.lerobot_folder(tmp_path / "base", rows_of(libero_dataset)))
    saved = trained(launch(base, libero_dataset), tmp_path)
    out = export_checkpoint(saved.path, tmp_path / "out", device="cpu")
    request = folders.lerobot_request(CAMERAS, state=rows_of(libero_dataset)[0][7])
    actions, _ = served(saved.path, None, request)
    assert_same_actions(actions, lerobot_actions(out, request))
    assert_same_actions(actions, served(out, paligemma, request)[0])
    with pytest.raises(ExportError, match="pads the state"):
        export_checkpoint(saved.path, tmp_path / "other", format="openpi")


def test_flags_and_files_win_even_where_they_repeat_the_preset(launch, libero_dataset, tmp_path):
    base = folders.openpi_folder(tmp_path / "base", rows=rows_of(libero_dataset))
    (tmp_path / "mine.toml").write_text('extends = "pi05"\nmodel.action_horizon = 50')
    flags = ["--model.state-input", "--data.statistics-from", "data", "--data.cameras", *CAMERAS[::-1]]
    saved = trained(launch(base, libero_dataset, *flags, config=tmp_path / "mine.toml"), tmp_path)
    model, data = saved.config.model, saved.config.data
    assert (model.action_horizon, model.state_input, data.cameras) == (50, True, CAMERAS[::-1])
    assert data.image_resize == "openpi"
    np.testing.assert_allclose(1.1 * saved.statistics().state.mean, Checkpoint.open(base).statistics().state.mean, 1e-4)


def test_a_sweep_adopts_too(libero_dataset, pieces, tmp_path):
    base = folders.openpi_folder(tmp_path / "base", rows=rows_of(libero_dataset))
    shutil.copy(pieces, base / "tokenizer.model")
    words = ["--train-config", "pi05", "--only", "range_wide", "--pi05-base", base, "--data-root", libero_dataset]
    words += ["--project-root", tmp_path, "--no-wandb", *BRIEF, "--extra-train-arg=--model.state-input"]
    words += ["--extra-train-arg=--precision=float32", "--extra-train-arg=--eval-samples=1"]
    saved = trained(CliRunner().invoke(ablate.command, list(map(str, words))), tmp_path)
    assert saved.statistics().to_dict() == Checkpoint.open(base).statistics().to_dict()
    assert (saved.config.model.action_horizon, saved.config.model.state_input) == (10, True)


@pytest.mark.parametrize("difference", ["6 numbers, and not", "gripper.pos"])
def test_another_robot_gets_only_the_weights(difference, launch, make_dataset, tmp_path):
    dataset = name_columns(make_dataset(arm_episodes(2)), ARM_NAMES)
    if difference != "gripper.pos":
        base = folders.lerobot_folder(tmp_path / "base")
    else:
        base = folders.lerobot_folder(
            tmp_path / "base", rows_of(dataset), action_feature_names=["x", "y", "z", "rx", "ry", "rz"]
        )
    result = launch(base, dataset)
    saved = trained(result, tmp_path)
    assert "not of the same robot" in result.output and difference in result.output
    assert saved.config.model.action_horizon == 50 and saved.statistics().actions.method == "quantiles"
    assert trained(launch(None, dataset, "--num-train-steps", 2), tmp_path).step == 2


def test_doubtful_data_stops_the_run_until_the_user_decides(launch, libero_dataset, tmp_path):
    states, actions = rows_of(libero_dataset)
    slots = ["observation.images.left", "observation.images.right"]
    base = folders.lerobot_folder(tmp_path / "base", (states / 100, actions), slots=slots)
    assert "statistics may not fit the data" in launch(base, libero_dataset).output
    assert "--data.cameras" in launch(base, libero_dataset, "--data.statistics-from", "base").output
    result = launch(base, libero_dataset, "--data.statistics-from", "base", "--data.cameras", *CAMERAS)
    assert trained(result, tmp_path).statistics().state.method == "mean and deviation"


def test_trossens_statistics_are_refused_wherever_they_are(launch, libero_dataset, tmp_path):
    base = folders.openpi_folder(tmp_path / "base", "trossen", rows=rows_of(libero_dataset))
    assert "flipped joints" in launch(base, libero_dataset).output
    shutil.copytree(base / "assets", tmp_path / "assets/pi05")
    result = launch(base / "model.safetensors", libero_dataset, "--data.assets.asset-id", "trossen")
    assert result.exit_code and "flipped joints" in result.output


@pytest.mark.parametrize(
    "kind", ["several robots", "no statistics", "the weights' file", "a run that began without adopting"]
)
def test_a_base_gives_only_its_weights(kind, libero_dataset, paligemma, tmp_path):
    base, preset = tmp_path / "base", get_config("pi05")
    if kind == "no statistics":
        with folders.edited(folders.lerobot_folder(base) / "policy_preprocessor.json") as pipeline:
            del pipeline["steps"][3]["state_file"]
    else:
        folders.openpi_folder(base, rows=rows_of(libero_dataset))
    if kind == "several robots":
        shutil.copytree(base / "assets" / folders.LIBERO_ASSET, base / "assets/trossen")
    data = dataclasses.replace(preset.data, repo_id=libero_dataset, held_out_share=0)
    model = dataclasses.replace(SIZES, action_horizon=50, state_input=True)
    config = dataclasses.replace(preset, model=model, data=data, batch_size=1, num_train_steps=1, precision="float32")
    options = RunOptions("run", tmp_path, base, str(paligemma), wandb_enabled=False, device="cpu")
    if kind in ("the weights' file", "a run that began without adopting"):
        saved = train(config, dataclasses.replace(options, pytorch_weight_path=base / "model.safetensors")).checkpoint
    if kind != "the weights' file":
        saved = train(dataclasses.replace(config, num_train_steps=2), options).checkpoint
    assert saved.config.model == model and saved.config.data.statistics_from is None
    np.testing.assert_allclose(1.1 * saved.statistics().state.mean, rows_of(libero_dataset)[0].mean(axis=0), 1e-4)


def test_one_of_our_runs_hands_on_its_statistics_when_asked(launch, libero_dataset, tmp_path):
    base = folders.as_before_lerobot_05(folders.lerobot_folder(tmp_path / "base", rows_of(libero_dataset)))
    first = trained(launch(base, libero_dataset), tmp_path)
    asked = ["--exp-name", "second", "--data.statistics-from", "base"]
    assert "no policy that has statistics" in launch(base / "model.safetensors", libero_dataset, *asked).output
    result = launch(first.path.parent, libero_dataset, *asked)
    assert result.exit_code == 0, result.output
    second = Checkpoint.open(tmp_path / "checkpoints/pi05/second")
    assert second.config == first.config and second.statistics().to_dict() == first.statistics().to_dict()
