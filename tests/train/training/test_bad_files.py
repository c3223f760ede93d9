"""Files that go bad, or vanish, while they are in use."""

import json
import shutil
from dataclasses import replace

import pytest

from robostage.core.errors import RobostageError
from robostage.train import Checkpoint, Policy
from robostage.train.checkpoint import read_metrics, saved_steps
from robostage.train.data import Loader
from robostage.train.training.learner import Learner
from tests.train.synthetic import libero_episodes
from tests.train.training.support import assert_identical, contents, folder_of, run, small_config


def excluding(config, *episodes, **changes):
    return replace(config, data=replace(config.data, exclude_episodes=episodes), **changes)


def held_out(checkpoint):
    return json.loads((checkpoint.path / "episodes.json").read_text())["held_out"]


@pytest.fixture
def stopped(make_dataset, tmp_path, monkeypatch, request):
    """A run in which one episode's video was cut short after step 2, with what it takes to mend it."""
    config = small_config(make_dataset(video=True), data={"cache_mb": 0}, num_train_steps=9, save_interval=100)
    whole = run(config, tmp_path / "whole").checkpoint
    episode = held_out(whole)[0] if request.param == "held out" else (held_out(whole)[0] + 1) % 6
    video = next((tmp_path / config.data.repo_id).rglob(f"*wrist*/episode_00000{episode}.mp4"))
    intact, train_step = video.read_bytes(), Learner.train_step

    def step_then_damage(self, batch, step):
        if step == 2:
            video.write_bytes(intact[: len(intact) // 3])
        return train_step(self, batch, step)

    with monkeypatch.context() as patch, pytest.raises(RobostageError) as stop:
        patch.setattr(Learner, "train_step", step_then_damage)
        run(config, tmp_path, num_workers=0)
    assert str(video) in str(stop.value) and "--data.exclude-episodes" in str(stop.value)
    assert 2 <= saved_steps(folder_of(tmp_path))[-1] < 9
    return config, whole, episode, lambda: video.write_bytes(intact)


@pytest.mark.parametrize("stopped", ["trained on"], indirect=True)
def test_a_run_saves_when_a_video_goes_bad_and_resumes_exactly_once_it_is_mended(stopped, tmp_path):
    config, whole, _, mend = stopped
    mend()
    run(config, tmp_path)
    assert_identical(folder_of(tmp_path), whole.path.parent)


@pytest.mark.parametrize("stopped", ["trained on", "held out"], indirect=True)
def test_a_run_goes_on_without_the_bad_episode_with_its_own_statistics_and_split(stopped, tmp_path, monkeypatch):
    config, whole, episode, _ = stopped
    seen, batch, assets = set(), Loader.batch, contents(tmp_path / "assets")

    def noted(*arguments):
        made = batch(*arguments)
        seen.update(sample.episode.number for sample in made.samples)
        return made

    monkeypatch.setattr(Loader, "batch", noted)
    for steps in (10, 12):
        checkpoint = run(excluding(config, episode, num_train_steps=steps), tmp_path).checkpoint
    assert checkpoint.step == 12 and seen and seen.isdisjoint([episode, *held_out(whole)])
    assert checkpoint.statistics().to_dict() == whole.statistics().to_dict() and contents(tmp_path / "assets") == assets


def test_excluding_an_episode_hides_no_change_to_the_others(libero_dataset, make_dataset, tmp_path):
    run(small_config(libero_dataset), tmp_path)
    episodes = libero_episodes()
    episodes[4].columns["action"][3, 0] += 0.1
    with pytest.raises(RobostageError, match="new, missing or changed:\\s+4"):
        run(excluding(small_config(make_dataset(episodes), num_train_steps=5), 1), tmp_path)


def test_a_refused_launch_leaves_the_statistics_alone(libero_dataset, make_dataset, tmp_path):
    run(small_config(libero_dataset), tmp_path)
    before, other = contents(tmp_path / "assets"), small_config(make_dataset(count=3), num_train_steps=5)
    for options in ({}, {"exp_name": "new", "pytorch_weight_path": tmp_path / "typo"}):
        with pytest.raises(RobostageError):
            run(other, tmp_path, **options)
    assert contents(tmp_path / "assets") == before


def test_odd_lines_of_metrics_are_left_out(libero_dataset, tmp_path):
    config = small_config(libero_dataset)
    run(config, tmp_path)
    good = read_metrics(folder_of(tmp_path))
    odd = ['{"loss": 1}', "[1]", "3", '{"step": "x"}', '{"step": Infinity}', '{"step": 4, "loss": Infinity, "a": null}']
    with (folder_of(tmp_path) / "metrics.jsonl").open("a") as file:
        file.write("\n".join(odd) + "\n")
    assert read_metrics(folder_of(tmp_path)) == [*good, {"step": 4}]
    assert run(replace(config, num_train_steps=5), tmp_path).checkpoint.step == 5


def test_a_step_that_is_pruned_while_in_use_is_named(libero_dataset, tmp_path):
    checkpoint = run(small_config(libero_dataset, num_train_steps=1), tmp_path).checkpoint
    weights = checkpoint.weights()
    shutil.rmtree(checkpoint.path)
    for use in (checkpoint.fingerprints, checkpoint.load_model, lambda: list(weights.tensors())):
        with pytest.raises(RobostageError, match="--keep-checkpoints 0"):
            use()
    for use in (lambda: Policy(checkpoint), lambda: Checkpoint.open(checkpoint.path)):
        with pytest.raises(RobostageError, match=str(checkpoint.path)):
            use()
