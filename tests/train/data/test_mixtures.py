"""Ranges of speeds, several datasets, and the choice of tasks."""

from collections import Counter

import numpy as np
import pytest
from click.testing import CliRunner

from robostage.core.errors import SettingsError
from robostage.core.main import main
from robostage.train.data import DataConfig, Demonstrations
from tests.train.synthetic import ARM_NAMES, GREEN_PER_EPISODE, TASKS, arm_episodes, name_columns


def test_a_range_draws_speeds_evenly_in_their_logarithm(libero_dataset, make_loader):
    loader = make_loader(libero_dataset, speed_range=(0.5, 2), batch_size=400, augment=False)
    batch = loader.batch(0)
    speeds = np.array([sample.speeds[0] for sample in batch.samples])
    assert len(set(speeds)) > 100 and 0.5 <= speeds.min() < speeds.max() <= 2
    assert np.allclose(np.quantile(speeds, [0.25, 0.5, 0.75]), [0.707, 1, 1.414], rtol=0.1)
    assert np.allclose(batch.observation.speed, speeds)
    slow = [sample for sample in batch.samples if sample.speeds[0] < 1 and sample.frame < 3]
    assert slow and all(np.diff(s.chunks[0].times).mean() == pytest.approx(s.speeds[0], rel=0.05) for s in slow)


def test_a_speed_far_from_the_trained_ones_is_warned_of():
    three, every = DataConfig(online_sliding_speeds=(0.5, 1, 2)), DataConfig(speed_range=(0.5, 2))
    assert "1.4x is far from" in three.speed_warning(1.4) and three.speed_warning(1.1) is None
    assert "outside" in every.speed_warning(2.5) and every.speed_warning(1.4) is None


def test_the_training_seed_does_not_change_the_held_out_episodes(libero_dataset, make_loader):
    assert len({make_loader(libero_dataset, seed=seed).split for seed in range(4)}) == 1
    assert len({make_loader(libero_dataset, split_seed=seed).split for seed in range(4)}) > 1


def test_weights_are_each_datasets_share_of_the_samples(libero_dataset, make_dataset, make_loader):
    small = make_dataset(count=3, seed=1, size=(24, 48))
    settings = {"extra_repo_ids": (small,), "episodes": (1_000_001, 1_000_002), "augment": False, "batch_size": 300}
    loader = make_loader(libero_dataset, weights=(1, 3), held_out_share=0, **settings)
    samples = loader.batch(0).samples
    assert Counter(sample.episode.number // 10**6 for sample in samples)[1] == pytest.approx(225, abs=25)
    assert {sample.episode.number for sample in samples} == {*range(6), 1_000_001, 1_000_002}
    assert all(sample.images[0][32, 32, 1] == sample.episode.number % 10**6 * GREEN_PER_EPISODE for sample in samples)
    assert Demonstrations.open(loader.demos.config).fingerprint() == loader.demos.fingerprint()


def test_datasets_of_other_robots_are_refused(libero_dataset, make_dataset):
    arm = name_columns(make_dataset(arm_episodes(2)), ARM_NAMES)
    hand = name_columns(make_dataset(arm_episodes(2)), ["x", "y", "z", "rx", "ry", "rz"])
    for first, message in ((libero_dataset, "are absolute, and those of.*are delta"), (hand, "matched by name")):
        with pytest.raises(SettingsError, match=message):
            Demonstrations.open(DataConfig(repo_id=first, extra_repo_ids=(arm,)))


def test_tasks_are_chosen_by_a_part_of_their_text(libero_dataset):
    demos = Demonstrations.open(DataConfig(repo_id=libero_dataset, tasks=("CAN in",)))
    assert [(episode.number, episode.prompt) for episode in demos.episodes] == [(n, TASKS[1]) for n in (1, 3, 5)]
    for tasks in (("cup",), ("cube", "cup")):
        with pytest.raises(SettingsError, match="lift the cube"):
            Demonstrations.open(DataConfig(repo_id=libero_dataset, tasks=tasks))


def test_a_repeated_dataset_keeps_the_last_and_says_so(libero_dataset, tmp_path):
    words = ["train", "norm-stats", "--config-name=pi05_tiny", f"--project-root={tmp_path}"]
    result = CliRunner().invoke(main, [*words, "--data.repo-id", "absent", f"--data.repo_id={libero_dataset}"])
    assert (
        result.exit_code == 0 and "only the last counts" in result.output and "--data.extra-repo-ids" in result.output
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"speed_range": (2, 0.5)},
        {"speed_range": (1,)},
        {"speed_range": (1, 2), "online_sliding_speeds": (1,)},
        {"speed_range": (1, 2), "retime_scheme": "blocks"},
        {"weights": (1, 2)},
    ],
)
def test_impossible_settings_name_their_flag(settings):
    with pytest.raises(SettingsError, match=f"--data.{next(iter(settings)).replace('_', '-')}"):
        DataConfig(**settings)
