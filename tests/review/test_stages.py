"""What training, pbrl, preprocess and convert do with faults and with a person's labels."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas
import pytest

from robostage.core import open_dataset
from robostage.core.errors import DatasetError, RobostageError
from robostage.core.labels.matching import episode_digest, read_labels
from robostage.core.pairs import SavedPairs
from robostage.core.sample import sample_path
from robostage.core.writers import EpisodeData, write_dataset
from robostage.train import Checkpoint
from robostage.train.data import DataConfig, Demonstrations
from robostage.train.data.samples import SampleMaker
from tests.review.support import AGENT, BLACK, FAULTY, FROZEN, IDLE, WRIST, labels_file, robostage, write_labels
from tests.train.training.support import assert_identical, folder_of, run, small_config

VIDEO = (
    "--pseudo-preference",
    "--frame-stride=12",
    "--frame-size=64",
    "--num-queries=300",
    "--n-demos-for-preference=3",
)


def numbers(dataset, **settings):
    return {episode.number for episode in Demonstrations.open(DataConfig(repo_id=dataset, **settings)).episodes}


def test_training_leaves_out_faults_says_so_and_only_names_doubts(faulty, capsys):
    assert numbers(faulty) == set(range(24)) - FAULTY
    told = capsys.readouterr().err
    assert "Leaving out 3 of the 24 episodes" in told and "frozen while the robot moves" in told and "in doubt" in told
    assert IDLE not in numbers(faulty, leave_out=["flagged"])
    assert len(numbers(faulty, leave_out=["none"])) == 24


def test_a_fault_in_a_camera_that_is_not_used_costs_nothing(faulty):
    kept = [numbers(faulty, cameras=[camera]) for camera in (AGENT, WRIST)]
    assert sum(BLACK in each for each in kept) == sum(FROZEN in each for each in kept) == 1


def test_a_label_beats_a_check(faulty):
    write_labels(
        faulty, {"episode": BLACK, "keep": True}, {"episode": 0, "keep": False}, {"episode": 1, "success": False}
    )
    assert set(range(24)) - numbers(faulty) == FAULTY - {BLACK} | {0, 1}
    assert set(range(24)) - numbers(faulty, labels="none") == FAULTY


def test_a_trimmed_episode_keeps_its_frames_and_actions_together(demos):
    write_labels(demos, {"episode": 2, "trim": [30, 70]})
    trimmed, whole = Demonstrations.open(DataConfig(repo_id=demos)), open_dataset(demos)[2]
    sample = SampleMaker(trimmed, None, 50).make(trimmed.episodes[2], 5, (1.0,), np.random.default_rng(0), False)
    np.testing.assert_array_equal(sample.images[0], whole.frames(AGENT, [35])[0])
    np.testing.assert_array_equal(sample.state, whole.column("observation.state")[35])
    np.testing.assert_array_equal(sample.chunks[0].actions[sample.chunks[0].valid], whole.column("action")[35:70])


def test_a_dropped_episode_may_be_damaged(demos):
    (demos / f"videos/chunk-000/{AGENT}/episode_000004.mp4").write_bytes(b"cut short")
    with pytest.raises(DatasetError, match="episode 4"):
        numbers(demos)
    write_labels(demos, {"episode": 4, "keep": False})
    assert 4 not in numbers(demos)


def test_each_dataset_of_a_mixture_has_its_own_labels(demos, faulty):
    write_labels(faulty, {"episode": 0, "keep": False}, {"episode": 1, "trim": [10, 60]})
    mixed = Demonstrations.open(DataConfig(repo_id=demos, extra_repo_ids=[faulty]))
    lengths = {episode.number: len(episode.actions) for episode in mixed.episodes}
    assert len(lengths) == 44 and 0 in lengths and 1_000_000 not in lengths and lengths[1_000_001] == 50
    labels_file(faulty).unlink()
    assert Demonstrations.open(mixed.config).fingerprint() == mixed.fingerprint()


def test_a_run_resumes_exactly_whatever_is_marked_meanwhile(faulty, tmp_path, capsys):
    write_labels(faulty, {"episode": 0, "keep": False}, {"episode": 1, "trim": [10, 60]})
    config = small_config(faulty)
    run(config, tmp_path / "whole")
    run(replace(config, num_train_steps=2), tmp_path / "parts")
    write_labels(faulty, {"episode": 5, "keep": False})
    run(config, tmp_path / "parts")
    assert "keeps the episodes that it began with" in capsys.readouterr().err
    assert_identical(folder_of(tmp_path / "parts"), folder_of(tmp_path / "whole"))


def test_a_run_from_before_the_checks_resumes_without_its_faulty_episodes(faulty, tmp_path, capsys):
    run(small_config(faulty, data={"leave_out": ["none"]}, num_train_steps=2), tmp_path)
    file = folder_of(tmp_path) / "2/checkpoint.json"
    stored = json.loads(file.read_text())
    for name in ("selection", "leave_out", "labels"):
        del stored["config"]["data"][name]
    file.write_text(json.dumps(stored))
    for steps in (4, 6):
        run(small_config(faulty, num_train_steps=steps), tmp_path)
    assert capsys.readouterr().err.count("Corrected: an earlier release") == 1
    assert Checkpoint.open(folder_of(tmp_path)).config.data.excluded == FAULTY


def test_labels_follow_renumbered_episodes_and_stop_at_changed_ones(demos, tmp_path):
    source = open_dataset(demos)
    write_labels(demos, {"episode": 7, "keep": False, "digest": episode_digest(source[7])})
    robostage("convert", demos, tmp_path / "fewer", "--episodes=2-9", "--labels=none")
    shutil.copy(labels_file(demos), labels_file(tmp_path / "fewer"))
    assert list(read_labels(open_dataset(tmp_path / "fewer")).episodes) == [5]
    with pytest.raises(DatasetError, match=r"episode 7.*changed.*robostage review"):
        read_labels(open_dataset(sample_path("rollouts")), labels_file(demos))


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"episode": 1, "kep": False}, "Did you mean 'keep'"),
        ({"episode": 1, "keep": "no"}, "true or false"),
        ({"episode": 1, "trim": [50, 20]}, "a start and a later end"),
        ({"episode": 1, "trim": [0, 5000]}, "go past its"),
        ({"episode": 99, "keep": False}, "episode 99"),
        ({"keep": False}, "episode is missing"),
    ],
)
def test_a_mistake_in_the_file_is_named(demos, entry, message):
    write_labels(demos, entry)
    with pytest.raises(RobostageError, match=message) as raised:
        numbers(demos)
    assert str(labels_file(demos)) in str(raised.value)


def test_labels_in_makes_folder_are_found(demos, tmp_path):
    write_labels(demos, {"episode": 0, "keep": False})
    (tmp_path / "outputs/labels").mkdir(parents=True)
    shutil.move(labels_file(demos), tmp_path / "outputs/labels")
    assert 0 not in numbers(demos)


def test_convert_writes_the_cleaned_dataset_that_lerobot_reads(faulty, tmp_path):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    write_labels(faulty, {"episode": 0, "success": False}, {"episode": 1, "trim": [20, 50]})
    robostage("convert", faulty, tmp_path / "clean", "--episodes=0-4")
    clean, source = LeRobotDataset("local/clean", tmp_path / "clean", video_backend="pyav"), open_dataset(faulty)
    assert clean.meta.episodes["source_episode"] == [1, 2, 4] and clean.meta.episodes["length"][0] == 30
    np.testing.assert_array_equal(clean[3]["action"], source[1].column("action")[23])
    picture = 255 * clean[3][AGENT].permute(1, 2, 0).numpy()
    assert np.abs(source[1].frames(AGENT, range(15, 32)) - picture).mean(axis=(1, 2, 3)).argmin() == 23 - 15
    assert "already complete" in robostage("convert", faulty, tmp_path / "clean", "--episodes=0-4")


def test_preprocess_follows_the_labels_as_they_change(tmp_path):
    whole = list(open_dataset(sample_path()))[:5]
    columns = [{name: each.column(name)[:12] for name in ("observation.state", "action")} for each in whole]
    frames = [{AGENT: each.frames(AGENT, range(12)) * (each.index != 3)} for each in whole]
    write_dataset(dataset := tmp_path / "few", map(EpisodeData, "abcde", columns, frames), "lerobot", fps=20)

    def listed():
        robostage("preprocess", "run", "--dataset", dataset, "--output-dir=out", "--svd-path=stand-in", "--val-ratio=0")
        samples = json.loads((tmp_path / "out/meta_info/out/train_sample.json").read_text())
        files = (tmp_path / f"out/annotation/train/{name}.json" for name in {one["episode_id"] for one in samples})
        return {(one := json.loads(file.read_text()))["texts"][0]: np.array(one["states"]) for file in files}

    before = listed()
    assert set(before) == set("abce")
    write_labels(dataset, {"episode": 0, "keep": False}, {"episode": 1, "trim": [2, 10]})
    after = listed()
    assert set(after) == set("bce")
    np.testing.assert_array_equal(after["b"], before["b"][2:10])
    labels_file(dataset).unlink()
    np.testing.assert_equal(listed(), before)


def test_a_dead_camera_earns_no_progress_even_if_it_is_kept(demos, tmp_path):
    from robostage.core.video import write_video

    for number, dead in ((0, np.zeros_like), (2, lambda frames: frames[[-1] * len(frames)])):
        frames = dead(open_dataset(demos)[number].frames(AGENT))
        write_video(demos / f"videos/chunk-000/{AGENT}/episode_00000{number}.mp4", frames, 20)
    flags = ("--dataset-1", demos, "--episodes-1=0,2,4,6,8,10", "--expert-episodes=4,6,8", *VIDEO)
    assert "Leaving out 2 of the 6" in robostage("pbrl", "build", *flags, "--output-dir=usual")
    robostage("pbrl", "build", *flags, "--output-dir=kept", "--leave-out=none")
    best = pandas.read_parquet(tmp_path / "kept/progress_1.parquet").groupby("episode_index")["progress_sparse"].max()
    assert best[0] == best[2] == 0 and best[10] > 0.8


def test_marks_beat_the_scorer(demos, tmp_path):
    source = open_dataset(demos)
    better, worse = (
        {"episode": n, "start": 0, "end": source[n].length, "digest": episode_digest(source[n])} for n in (4, 6)
    )
    references = [{"episode": number, "reference": True} for number in (8, 10)]
    marks = [{"episode": 0, "success": False}, {"episode": 2, "success": True}, {"episode": 6, "success": True}]
    flags = ("--dataset-1", demos, "--episodes-1=0,2,4,6,8,10", "--sequence-length=1000", "--output-dir=pairs", *VIDEO)
    for first, second in ((better, worse), (worse, better)):
        write_labels(demos, *references, *marks, pairs=[{"better": first, "worse": second}])
        robostage("pbrl", "build", *flags)
        saved = SavedPairs.open(tmp_path / "pairs")
        beats = set(zip(*(side.episodes.tolist() for side in saved.winners_and_losers()), strict=True))
        assert {(2, 0), (6, 0), (first["episode"], second["episode"])} <= beats
        assert not any(winner == 0 for winner, _ in beats)
        assert sorted(*saved.manifest["references"]["episodes"].values()) == [8, 10]


def test_pairs_of_trimmed_episodes_train_on_the_rows_that_were_labelled(demos, tmp_path):
    write_labels(demos, *({"episode": number, "trim": [40, 60]} for number in range(4)))
    robostage("pbrl", "build", "--dataset-1", demos, "--episodes-1=0-3", "--sequence-length=8", "--output-dir=pairs")
    winners, _ = SavedPairs.open(tmp_path / "pairs").winners_and_losers()
    assert winners.starts.min() == 40 and (winners.starts + winners.lengths).max() == 60
    config = small_config(demos, num_train_steps=1).updated({"pairs": {"folders": [tmp_path / "pairs"]}})
    assert run(config, tmp_path).checkpoint.step == 1
