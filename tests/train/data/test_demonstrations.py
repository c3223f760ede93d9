import dataclasses
import json
import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from robostage.core.errors import DatasetError, SettingsError
from robostage.core.fingerprints import differences
from robostage.train import get_config
from robostage.train.configs.flags import parse_run_flags
from robostage.train.configs.resolve import resolve_config
from robostage.train.data import DataConfig, Demonstrations
from robostage.train.data.split import split_episodes
from tests.train.synthetic import AGENT_VIEW, WRIST_VIEW, libero_episodes


def demos_of(path, **settings):
    return Demonstrations.open(DataConfig(repo_id=path, **settings))


def with_actions(make):
    episodes = libero_episodes(count=2)
    for episode in episodes:
        episode.columns["action"] = make(episode.columns["action"], episode.columns["observation.state"])
    return episodes


def test_liberos_conventions_need_no_flags(libero_dataset):
    demos = demos_of(libero_dataset, online_sliding_speeds=(1, 2))
    config = demos.config
    assert (config.action_space, config.gripper_columns, config.cameras) == ("delta", (6,), (AGENT_VIEW, WRIST_VIEW))
    assert "delta, gripper at 6" in demos.describe()
    assert DataConfig.from_dict(json.loads(json.dumps(dataclasses.asdict(config)))) == config


def test_absolute_poses_in_liberos_shapes_are_not_taken_for_deltas(make_dataset):
    path = make_dataset(with_actions(lambda actions, state: np.hstack([state[:, :6], actions[:, 6:]])))
    config = demos_of(path, online_sliding_speeds=(2,), action_limit=1.0).config
    assert (config.action_space, config.gripper_columns, config.action_limit) == ("absolute", (6,), None)


def test_actions_that_explain_the_states_change_are_deltas(make_dataset):
    path = make_dataset(with_actions(lambda actions, _: actions[:, :6]))
    assert demos_of(path).config.action_space == "delta"


@pytest.mark.parametrize(
    "make",
    [lambda _, state: 100 * state[:, :6], lambda actions, _: np.random.default_rng(0).normal(size=(len(actions), 5))],
    ids=["follows the state in other units", "unrelated to the state"],
)
def test_an_unclear_action_space_must_be_named(make_dataset, make):
    path = make_dataset(with_actions(make))
    with pytest.raises(SettingsError, match="--data.action-space"):
        demos_of(path, online_sliding_speeds=(2,))
    assert demos_of(path).config.action_space is None


@pytest.mark.parametrize("name", ["g1_bottle", "pusht.zarr"])
def test_real_targets_need_no_flag(real_data, name):
    assert demos_of(real_data / name, online_sliding_speeds=(1, 2)).config.action_space == "absolute"


def test_an_unfamiliar_gripper_must_be_named(make_dataset):
    path = make_dataset(with_actions(lambda actions, _: np.hstack([(actions[:, 6:] + 1) / 2, actions[:, :3]])))
    with pytest.raises(SettingsError, match="The numbers suggest 0.*--data.gripper-columns"):
        demos_of(path, online_sliding_speeds=(2,), action_space="delta")
    settings = {"online_sliding_speeds": (2,), "action_space": "delta"}
    assert demos_of(path, gripper_columns=(-4,), **settings).config.gripper_columns == (0,)
    with pytest.raises(SettingsError, match="from 0 to 3"):
        demos_of(path, gripper_columns=(6,), **settings)


@pytest.mark.parametrize(("column", "value"), [("action", np.nan), ("observation.state", np.inf)])
def test_non_finite_values_are_located(make_dataset, column, value):
    episodes = libero_episodes(count=3)
    episodes[1].columns[column][12, 2] = value
    with np.errstate(invalid="ignore"):
        path = make_dataset(episodes)
    with pytest.raises(DatasetError, match=f"episode 1, step 12, column '{column}'"):
        demos_of(path)
    assert demos_of(path, episodes=(0, 2)).frame_count == 62


def test_missing_prompts_are_announced_or_filled(make_dataset):
    first, second = libero_episodes(count=2)
    path = make_dataset([first, dataclasses.replace(second, task="")])
    assert "--data.default-prompt" in demos_of(path).describe()
    assert [e.prompt for e in demos_of(path, default_prompt="push").episodes] == [first.task, "push"]


def test_the_fingerprint_follows_the_data_and_not_its_path(libero_dataset, make_dataset, tmp_path):
    original = demos_of(libero_dataset).fingerprint()
    assert demos_of(shutil.copytree(libero_dataset, tmp_path / "moved")).fingerprint() == original
    episodes = libero_episodes()
    episodes[3].columns["action"][5, 0] += 0.01
    changes = differences(original, demos_of(make_dataset(episodes)).fingerprint())
    assert any(line.startswith("states_and_actions") for line in changes)


def test_a_hub_id_means_lerobots_downloaded_copy(libero_dataset, monkeypatch):
    monkeypatch.setenv("HF_LEROBOT_HOME", str(libero_dataset.parents[1]))
    assert demos_of("/".join(libero_dataset.parts[-2:])).config.repo_id == str(libero_dataset)
    with pytest.raises(DatasetError, match="does not exist"):
        demos_of("someone/absent")


def test_a_partial_download_names_its_missing_files(libero_dataset, tmp_path):
    path = shutil.copytree(libero_dataset, tmp_path / "partial")
    (path / "data/chunk-000/episode_000004.parquet").unlink()
    with pytest.raises(DatasetError, match="episode_000004.parquet"):
        demos_of(path)


@given(st.integers(1, 300), st.integers(1, 12), st.floats(0, 0.99), st.integers(0, 99))
def test_the_split_is_seeded_and_spread_over_tasks(count, task_count, share, seed):
    tasks = {3 * number: f"task {number % task_count}" for number in range(count)}
    split = split_episodes(tasks, share, seed)
    assert split == split_episodes(tasks, share, seed)
    assert sorted(split.train + split.held_out) == sorted(tasks)
    assert len(split.held_out) == (min(max(1, round(share * count)), count - 1) if share else 0)
    if len(split.train) >= task_count:
        assert {tasks[number] for number in split.train} == set(tasks.values())
        held = Counter(tasks[number] for number in split.held_out)
        assert np.ptp([held[task] for task in set(tasks.values())]) <= 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"online_sliding_speeds": (1, 0)}, "--data.online-sliding-speeds"),
        ({"online_sliding_speeds": (-1,)}, "--data.online-sliding-speeds"),
        ({"online_sliding_speeds": (np.nan,)}, "--data.online-sliding-speeds"),
        ({"online_sliding_speeds": (1, 1.0)}, "more than once"),
        ({"held_out_share": 1}, "--data.held-out-share"),
        ({"action_limit": 0}, "--data.action-limit"),
        ({"asset_id": "../elsewhere"}, "--data.assets.asset-id"),
        ({"cameras": tuple("abcd")}, "--data.cameras"),
        ({"shared_prefix": True, "retime_scheme": "blocks"}, "anchored"),
    ],
)
def test_impossible_settings_name_their_flag(settings, message):
    with pytest.raises(SettingsError, match=message):
        DataConfig(**settings)


def test_flags_change_only_what_was_given():
    preset = DataConfig(action_limit=1.0, online_sliding_speeds=(1.0, 2.0), chunk_steps=10)

    def changed_by(*words):
        config = dataclasses.replace(get_config("pi05_libero"), data=preset)
        return resolve_config(config, parse_run_flags(words)["changes"]).data

    assert changed_by() == preset
    words = "--data.episodes 0-2 7 --data.gripper_columns none --norm-source retimed --data.no-augment"
    words += " --data.action-space absolute --data.online-sliding-speeds 0.5 1.25 --data.assets.asset-id a"
    assert changed_by(*words.split(), "--data.default-prompt", "--push it, $now") == DataConfig(
        asset_id="a",
        episodes=(0, 1, 2, 7),
        default_prompt="--push it, $now",
        action_space="absolute",
        gripper_columns=(),
        online_sliding_speeds=(0.5, 1.25),
        norm_source="retimed",
        augment=False,
        chunk_steps=10,
    )
    words = ["--data.no-online-sliding-chunks", "--data.action-limit=none", "--data.gripper-columns", "-1"]
    assert changed_by(*words) == DataConfig(gripper_columns=(-1,), chunk_steps=10)
