"""The checks, on faults that are planted in recordings and on real datasets that have none."""

import json

import numpy as np
import pytest

from benchmarks.planting import FAULTS, plant
from robostage.core import open_dataset
from robostage.core.checks.sampling import CameraSamples
from robostage.core.checks.survey import Survey, check_dataset
from robostage.core.sample import sample_path
from robostage.core.video import write_video
from robostage.core.writers import EpisodeData, write_dataset
from tests.review.support import AGENT, BLACK, FAULTY, FROZEN, IDLE, WRIST, robostage


def kinds(found):
    return {number: {flag.kind for flag in flags} for number, flags in found.flags.items()}


def rewritten(out, change, count=24):
    """The sample's first episodes, with `change(number, frames)` applied to their cameras."""
    episodes = []
    for episode in list(open_dataset(sample_path()))[:count]:
        frames = {camera: episode.frames(camera)[:, ::2, ::2].copy() for camera in (AGENT, WRIST)}
        change(episode.index, frames)
        columns = {name: episode.column(name) for name in ("observation.state", "action")}
        episodes.append(EpisodeData(episode.task, columns, frames))
    write_dataset(out, episodes, "lerobot", fps=20)
    return out


def test_the_sample_has_no_fault():
    found = check_dataset(open_dataset(sample_path()))
    assert not found.faults() and not found.notes and len(found.flags) <= 2


def test_each_kind_of_fault_is_found_and_only_those_of_cameras_are_certain(tmp_path):
    for seed, part in enumerate(np.array_split(list(FAULTS), 2)):
        faults = dict(zip(range(3, 24, 3), part.tolist(), strict=False))
        found = check_dataset(open_dataset(plant(sample_path(), tmp_path / str(seed), faults)))
        assert {number: kind for number, kind in faults.items() if kind not in kinds(found).get(number, ())} == {}
        assert set(found.faults()) == {n for n, kind in faults.items() if kind in ("black", "frozen", "swapped")}


def test_a_black_and_a_frozen_camera_in_one_of_only_two_episodes(tmp_path):
    def kill(number, frames):
        if number:
            frames[AGENT][:] = 0
            frames[WRIST][40:110] = frames[WRIST][40]

    (black, frozen) = check_dataset(open_dataset(rewritten(tmp_path / "two", kill, count=2))).faults()[1]
    assert (black.kind, black.camera, black.start) == ("black", AGENT, 0) and "throughout" in black.reason
    assert (frozen.kind, frozen.camera) == ("frozen", WRIST)
    assert 40 <= frozen.start <= 50 and 100 <= frozen.end <= 110


def test_a_camera_that_is_always_blank_is_named_and_costs_no_episode(tmp_path):
    found = check_dataset(open_dataset(rewritten(tmp_path / "blank", lambda _, frames: frames[WRIST].fill(0), count=6)))
    assert found.notes == [f"Camera {WRIST!r} is blank in every episode."] and not found.faults()


def test_a_camera_that_most_episodes_lack_costs_none_either(tmp_path):
    dataset = rewritten(tmp_path / "padded", lambda number, frames: number and frames[WRIST].fill(0), count=6)
    found = check_dataset(open_dataset(dataset))
    assert "5 of 6" in found.notes[0] and len(found.flags) == 5 and not found.faults()


def test_a_robot_at_rest_is_not_taken_for_a_frozen_camera(faulty):
    assert "frozen" not in kinds(check_dataset(open_dataset(faulty)))[IDLE]


def test_failures_are_flagged_from_video_with_no_reference(tmp_path):
    robostage("convert", sample_path(), sample_path("rollouts"), tmp_path / "mixed")
    source = open_dataset(tmp_path / "mixed")
    failed = {episode.index for episode in source if not episode.column("next.success")[-1]}
    unfinished = {number for number, own in kinds(check_dataset(source)).items() if "unfinished" in own}
    assert len(failed) == 12 and len(unfinished & failed) >= 10 and len(unfinished - failed) <= 2


def test_results_are_kept_and_only_a_changed_video_is_decoded_again(faulty, monkeypatch):
    sampled, sample = [], CameraSamples.of
    monkeypatch.setattr(CameraSamples, "of", lambda *key, **more: sampled.append(key) or sample(*key, **more))
    stopped = Survey(open_dataset(faulty)).steps(workers=1)
    for _ in range(10):
        next(stopped)
    stopped.close()
    first = check_dataset(open_dataset(faulty))
    assert check_dataset(open_dataset(faulty)) == first and len(sampled) == 2 * 24

    episode = open_dataset(faulty)[0]
    write_video(faulty / f"videos/chunk-000/{AGENT}/episode_000000.mp4", 0 * episode.frames(AGENT), 20)
    assert set(check_dataset(open_dataset(faulty)).faults()) == {0, *FAULTY} and len(sampled) == 2 * 24 + 1


def test_a_brief_look_finds_the_same_faults(faulty):
    assert set(check_dataset(open_dataset(faulty), doubts=False).flags) == FAULTY


def test_the_checks_need_no_cache(faulty, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ROBOSTAGE_CACHE", str(tmp_path / "file"))
    assert set(check_dataset(open_dataset(faulty)).faults()) == FAULTY


def test_info_names_the_faults_and_fails(faulty):
    output = robostage("info", faulty, "--check", fails=True)
    assert "faults in 3 episodes" in output and f"episode {BLACK}: camera" in output and "stands still" in output
    flags = json.JSONDecoder().raw_decode(
        (text := robostage("info", faulty, "--check", "--json", fails=True)), text.index("{")
    )[0]["flags"]
    assert flags[str(FROZEN)][0]["kind"] == "frozen"


@pytest.mark.parametrize("name", ["g1_bottle", "pusht.zarr", "bridge_rlds", "libero_rollouts/bowl_to_plate"])
def test_no_episode_of_a_real_dataset_is_left_out(real_data, name):
    assert not check_dataset(open_dataset(real_data / name)).faults()
