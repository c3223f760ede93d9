"""Learning from rollouts by their progress, and from corrections."""

import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from robostage.core import DatasetError, SettingsError, open_dataset
from robostage.core.writers import write_dataset
from tests.review.support import write_labels
from tests.train.improve.conftest import with_outcomes
from tests.train.improve.test_objectives import objective_of
from tests.train.synthetic import arm_episodes, libero_episodes
from tests.train.training.support import assert_identical, folder_of, run, small_config

STEPS, CLOSES_AT, GAIN = 60, 40, 0.01


def tries(pushes, starts=None, **columns):
    """Rollouts whose hand moves steadily along x, and is pushed along y. The state ends with the episode and step."""
    episodes = list(with_outcomes(libero_episodes(len(pushes), STEPS)))
    for number, (episode, push) in enumerate(zip(episodes, pushes, strict=True)):
        actions = np.zeros((STEPS, 7), np.float32)
        actions[:, :2], actions[:, 6] = (0.5, push), np.where(np.arange(STEPS) < CLOSES_AT, -1, 1)
        actions[:, 3] = 0.9 * np.sin(np.arange(STEPS) / 5)  # so that they span what the demonstrations do
        state = episode.columns["observation.state"][:STEPS].copy()
        state[:, :6] = GAIN * (actions[:, :6].cumsum(axis=0) - actions[:, :6])
        own = {name: np.broadcast_to(values[number], STEPS).copy() for name, values in columns.items()}
        yield replace(
            episode,
            task="lift the cube",
            columns={"observation.state": state, "action": actions, **own},
            frames={name: frames[:STEPS] for name, frames in episode.frames.items()},
            metadata={"start_number": starts[number]} if starts else {},
        )


def write_progress(file, curves, column="progress_sparse"):
    """With the columns and types of lerobot's compute_rabc_weights.py, and its rows in any order."""
    table = {
        "episode_index": np.concatenate([np.full(len(curve), number) for number, curve in enumerate(curves)]),
        "frame_index": np.concatenate([np.arange(len(curve)) for curve in curves]),
        column: np.concatenate(curves).astype(np.float32),
    }
    table["index"] = np.arange(len(table[column]))
    pq.write_table(pa.table(table).take(np.random.default_rng(0).permutation(table["index"])), file)
    return file


def rising_to(*peaks):
    return [np.linspace(0, peak, STEPS) for peak in peaks]


@pytest.fixture
def config_for(paired, tmp_path):
    def config(rollouts, curves=None, demos=paired.demos, speeds=(1,), **settings):
        data = {"augment": False, "held_out_share": 0, "online_sliding_speeds": speeds, "gripper_dwell": 0}
        paths = {"corrections": [rollouts]}
        if curves is not None:
            paths = {"datasets": [rollouts], "progress": [write_progress(tmp_path / "progress.parquet", curves)]}
        return small_config(demos, data=data).updated({"rollouts": paths | {"demonstration_share": 0} | settings})

    return config


def drawn(config, root, count=600):
    return list(map(objective_of(config, root).sample, range(count)))


def places(samples):
    return {(sample.episode.number, sample.frame) for sample in samples}


def numbers(samples):
    return {sample.episode.number for sample in samples}


def test_only_the_rollouts_that_get_far_are_cloned_and_not_their_waiting(make_dataset, config_for, tmp_path):
    rollouts, curves = make_dataset(tries([0, 0.1, 0.2, 0.3])), rising_to(0.9, 0.3, 1, 0.4)
    curves[2] = np.interp(np.arange(STEPS), [0, 10, 50, 59], [0, 0.5, 0.5, 1])
    samples = drawn(config_for(rollouts, curves), tmp_path)
    frames = {frame for number, frame in places(samples) if number == 2}
    assert numbers(samples) == {0, 2} and {0, 30, 55} <= frames and frames.isdisjoint(range(10, 19))
    for sample in samples:
        [chunk], recorded = sample.chunks, open_dataset(rollouts)[sample.episode.number].column("action")
        np.testing.assert_array_equal(chunk.actions[chunk.valid], recorded[sample.frame :][: len(chunk.valid)])


@pytest.mark.parametrize("speed", [1, 2])
def test_a_failed_try_is_led_onto_the_path_of_a_good_one_from_its_own_start(make_dataset, config_for, tmp_path, speed):
    rollouts = make_dataset(tries([0.02, -0.04, 0.03, 0.06, 0.1], starts=[7, 7, 8, 8, 9]))
    samples = drawn(config_for(rollouts, rising_to(1, 0.3, 0.3, 0.9, 0.2), speeds=(speed,)), tmp_path)
    assert numbers(samples) == {0, 1, 2, 3}  # nothing is known of what to do from start 9
    steered = [sample for sample in samples if sample.episode.number in (1, 2)]
    assert max(sample.frame for sample in steered) == CLOSES_AT
    for sample in steered:
        actions, push = sample.chunks[0].actions, {1: 0.02, 2: 0.06}[sample.episode.number]
        x, y, _ = sample.state[:3] + GAIN * actions[:, :3].sum(axis=0)
        assert y == pytest.approx(x * push / 0.5, abs=1e-3)  # the measured gain is 2% off, and they are 0.024 apart
        # A hand that is still far to one side does not close.
        is_far = abs(sample.state[1] - sample.state[0] * push / 0.5) > 0.015
        assert not is_far or (actions[: 6 // speed, 6] < 0).all()


def test_a_try_that_never_lets_go_is_led_to_where_another_did(make_dataset, config_for, tmp_path):
    def with_grip(episodes, spans):
        for episode, (closes, opens) in zip(episodes, spans, strict=True):
            steps = np.arange(len(episode))
            episode.columns["action"][:, 6] = np.where((closes <= steps) & (steps < opens), 1, -1)
            yield episode

    demos = make_dataset(with_grip(libero_episodes(length=40), [(10, 30)] * 6))
    rollouts = make_dataset(with_grip(tries([0, 0.01, 0.02], starts=[0, 0, 0]), [(10, 40), (10, STEPS), (10, STEPS)]))
    curves = [np.minimum(np.arange(STEPS) / 40, most) for most in (1, 0.8, 0.2)]
    samples = drawn(config_for(rollouts, curves, demos=demos), tmp_path, 1000)
    waiting = [sample for sample in samples if sample.episode.number == 1 and sample.frame > 40]
    assert waiting and all((sample.chunks[0].actions[:, 6] < 0).any() for sample in waiting)
    assert max(frame for number, frame in places(samples) if number == 2) == 10  # it may not have caught the object


def test_tries_of_joint_targets_are_ranked_and_not_steered(make_dataset, config_for, tmp_path):
    episodes = [replace(one, task="t", metadata={"start_number": 0}) for one in with_outcomes(arm_episodes(3, seed=1))]
    curves = [np.linspace(0, peak, len(one)) for one, peak in zip(episodes, (0.3, 1, 0.2), strict=True)]
    config = config_for(make_dataset(episodes), curves, demos=make_dataset(arm_episodes()))
    assert numbers(drawn(config, tmp_path, 100)) == {1}


def test_a_persons_marks_overrule_any_progress_file(make_dataset, config_for, tmp_path):
    rollouts = shutil.copytree(make_dataset(tries([0, 0.1, 0.2, 0.3])), tmp_path / "rollouts")
    marks = [{"success": False}, {"success": True}, {"keep": False}, {"trim": [20, 50]}]
    write_labels(rollouts, *({"episode": number} | mark for number, mark in enumerate(marks)))
    samples = drawn(config_for(rollouts, rising_to(1, 0.2, 1, 1)), tmp_path)
    assert numbers(samples) == {1, 3}
    assert {int(sample.state[-1]) for sample in samples if sample.episode.number == 3} == set(range(20, 49))


def test_advantage_takes_the_frames_before_a_rise_and_gives_speed_no_credit(make_dataset, config_for, tmp_path):
    steps = np.arange(STEPS)
    curves = [0.010 * steps, 0.016 * steps, np.zeros(STEPS), np.where(steps < 50, 0, 1.0)]
    rollouts = make_dataset(tries([0, 0.1, 0.2, 0.3], speed=np.float32([1, 2, 1, 1])))
    found = places(drawn(config_for(rollouts, curves, selection="advantage"), tmp_path, 1500))
    plain = {
        (n, t): (curves[n][min(t + 32, STEPS - 1)] - curves[n][t]) / (1, 2, 1, 1)[n] for n, t in np.ndindex(4, STEPS)
    }
    least = np.quantile(list(plain.values()), 0.7)
    assert all((place in found) == (one > least) for place, one in plain.items() if abs(one - least) > 1e-6)
    counts = Counter(number for number, _ in found)
    assert counts[0] > counts[1] and counts[3] == 32


def corrected(make_dataset):
    helped = np.zeros((3, STEPS), bool)
    helped[0, 35:45] = helped[1] = True  # lerobot records only the corrections by default, as in the second
    return make_dataset(tries([0, 0.1, 0.2], intervention=helped, speed=np.float32([2, 2, 2])))


def test_corrections_are_cloned_at_the_persons_own_pace_and_end_where_the_policy_resumes(
    make_dataset, config_for, tmp_path
):
    samples = drawn(config_for(corrected(make_dataset)), tmp_path)
    assert places(samples) == {(0, step) for step in range(35, 45)} | {(1, step) for step in range(STEPS)}
    for sample in samples:
        [chunk] = sample.chunks
        assert (chunk.actions[chunk.valid, 0] == 0.5).all()
        assert sample.episode.number == 1 or sample.frame + chunk.valid.sum() == 45


def test_the_policys_last_second_before_a_takeover_is_never_cloned(make_dataset, config_for, tmp_path):
    curves = [np.minimum(np.arange(STEPS) / 35, 1), np.zeros(STEPS), np.zeros(STEPS)]
    samples = drawn(config_for(corrected(make_dataset), curves, selection="advantage"), tmp_path)
    own = [sample for sample in samples if sample.episode.number == 0 and sample.frame < 35]
    assert {sample.frame for sample in own} == set(range(14)) and 0.4 < len(own) / len(samples) < 0.6
    assert all(sample.chunks[0].times[:-1][sample.chunks[0].valid].max() < 15 for sample in own)


def test_the_demonstrations_get_their_share(make_dataset, config_for, tmp_path):
    samples = drawn(config_for(make_dataset(tries([0, 0.1])), rising_to(1, 1), demonstration_share=0.25), tmp_path)
    assert Counter(len(sample.episode.actions) == STEPS for sample in samples)[False] == pytest.approx(150, abs=35)


@pytest.mark.parametrize(("episodes", "share"), [(1, 0.25), (6, 0.53), (30, 0.75)])
def test_the_fewer_the_corrections_the_more_is_drawn_from_the_demonstrations(
    make_dataset, config_for, tmp_path, episodes, share
):
    demos = make_dataset(libero_episodes(episodes, length=35))  # beside 70 corrected frames, which count three times
    samples = drawn(config_for(corrected(make_dataset), demos=demos, demonstration_share=None), tmp_path, 1500)
    assert np.mean([len(sample.episode.actions) != STEPS for sample in samples]) == pytest.approx(share, abs=0.05)


def test_a_run_resumes_exactly_when_its_files_have_moved_and_refuses_other_progress(make_dataset, config_for, tmp_path):
    rollouts = shutil.copytree(make_dataset(tries([0, 0.1], starts=[0, 0])), tmp_path / "rollouts")
    config = config_for(rollouts, rising_to(1, 0.2))
    run(config, tmp_path / "whole")
    run(replace(config, num_train_steps=2), tmp_path)
    moved = rollouts.rename(tmp_path / "moved")
    with pytest.raises(SettingsError, match="rollouts_and_progress"):
        run(config_for(moved, rising_to(0.2, 1)), tmp_path)
    run(config_for(moved, rising_to(1, 0.2)), tmp_path)
    assert_identical(folder_of(tmp_path), folder_of(tmp_path / "whole"))


def test_sarms_dense_progress_is_read_and_its_unscored_frames_are_filled_in(make_dataset, config_for, tmp_path):
    config, curves = config_for(make_dataset(tries([0, 0.1, 0.2])), rising_to(1)), rising_to(0.2, 1, np.nan)
    curves[1][1::2] = np.nan
    write_progress(config.rollouts.progress[0], curves, "progress_dense")
    assert numbers(drawn(config, tmp_path, 50)) == {1}


@pytest.mark.parametrize(
    ("curves", "column", "message"),
    [
        (rising_to(1, 1, 1), "progress_sparse", "episode 2, which .* does not have"),
        ([np.linspace(0, 1, 30)], "progress_sparse", "ends at frame 29 of episode 0"),
        (rising_to(100, 100), "progress_sparse", "runs from 0 to 100"),
        (rising_to(1, 1), "reward", "no column 'progress_sparse'"),
        (rising_to(0.2, 0.4), "progress_sparse", "no rollout is good"),
        (None, None, r"progress\.parquet cannot be read"),
    ],
)
def test_progress_that_does_not_fit_is_refused(make_dataset, config_for, tmp_path, curves, column, message):
    config, file = config_for(make_dataset(tries([0, 0.1])), rising_to(1)), tmp_path / "progress.parquet"
    write_progress(file, curves, column) if curves else file.write_text("episode_index,frame_index")
    with pytest.raises(DatasetError, match=message):
        objective_of(config, tmp_path)


def test_progress_is_not_judged_at_a_guessed_rate(config_for, tmp_path):
    for name, episodes in (("demos", libero_episodes()), ("rollouts", tries([0, 0.1]))):
        write_dataset(tmp_path / name, episodes, format="rlds")
    with pytest.raises(DatasetError, match="gives no rate"):
        objective_of(config_for(tmp_path / "rollouts", rising_to(1, 1), demos=tmp_path / "demos"), tmp_path)


def test_rollouts_are_never_taken_for_corrections_or_ignored(paired, config_for, tmp_path):
    with pytest.raises(DatasetError, match="no column 'intervention'"):
        objective_of(config_for(paired.rollouts), tmp_path)
    with pytest.raises(SettingsError, match="one file for each"):
        config_for(paired.rollouts, datasets=[paired.rollouts])
    with pytest.raises(SettingsError, match="for the --rollouts flags to count"):
        replace(config_for(paired.rollouts), objective="flow_matching")
