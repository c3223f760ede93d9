"""The loop's choices and its driver, with no simulator."""

import dataclasses
import json
import shutil
import signal
import subprocess

import numpy as np
import pytest
from click.testing import CliRunner

from robostage.core import SettingsError
from robostage.core.main import main
from robostage.train import Checkpoint
from robostage.train.configs.pairs import PairsConfig
from robostage.train.evaluation.results import Evaluation
from robostage.train.evaluation.scores import Outcome, paired_difference
from robostage.train.improve.folder import LoopFolder
from robostage.train.improve.loop import advance
from robostage.train.improve.results import read_results
from robostage.train.improve.settings import ImproveSettings
from tests.review.support import record_trials, robostage, write_labels
from tests.train.improve.test_rollouts import corrected, rising_to, tries, write_progress
from tests.train.training.support import REPOSITORY, parse_arguments, wait_until


def episodes(successes):
    return [Outcome("lift", start, 1.0, bool(success), 10) for start, success in enumerate(successes)]


@pytest.mark.parametrize(
    ("selection", "chosen", "verdict"),
    [
        ((5, 6, 9, 9), 2, "Round 2 was chosen, and it helped: +40 points"),
        ((5, 9, 6, 6), 1, "No round is shown to help. Round 1 was chosen, and is +2 points"),
        ((5, 5, 4, 5), 0, "No round helped"),
    ],
)
def test_the_best_round_is_chosen_on_starts_of_its_own(lora_start, tmp_path, monkeypatch, selection, chosen, verdict):
    reported = (25, 26, 45, 50)  # of 50, by round: these would always choose the last

    def evaluation(layout, tag):
        if tag.endswith(".speeds"):
            return None
        number = int(tag[-1]) if tag.startswith("best_tries") else 0
        found = episodes([*(np.arange(50) < reported[number]), *(np.arange(10) < selection[number])])
        return Evaluation(**dict.fromkeys(field.name for field in dataclasses.fields(Evaluation)) | {"outcomes": found})

    monkeypatch.setattr(LoopFolder, "evaluation", evaluation)
    results = read_results(LoopFolder(tmp_path, ImproveSettings(policy=lora_start, starts=50, selection_starts=10)))
    assert results.variants[0].chosen == chosen and results.verdict[0].startswith(verdict)
    assert [one.reported.successes for one in results.variants[0].rounds] == list(reported)
    assert any("better than the control" in line for line in results.verdict) == (chosen == 2)


def test_the_interval_of_a_difference_holds_the_truth_95_times_in_100():
    rng, held = np.random.default_rng(0), 0
    for _ in range(400):
        kinds = rng.choice(4, 150, p=[0.5, 0.2, 0.1, 0.2])  # both succeed, only the first, only the second, neither
        low, high = paired_difference(episodes(kinds <= 1), episodes(kinds % 2 == 0)).interval
        held += low <= 10 <= high
    assert 0.92 <= held / 400 <= 0.98


def test_demonstrations_are_paired_wherever_they_can_be_voted_on(paired, tmp_path):
    layout = LoopFolder(tmp_path, ImproveSettings(policy=tmp_path, data_root=paired.demos))
    rollouts = layout.rollouts("clone_winners", 1)
    for arm in ("clone_winners", "preference"):
        assert list(layout.pairs(arm, 1).values()) == [(rollouts,), (paired.demos, rollouts)]
    assert list(layout.pairs("successes", 1).values()) == [(rollouts,)]  # these have rewards, and no success flags
    assert not layout.pairs("demonstrations", 1)


@pytest.mark.parametrize("flags", ["--pairs.demonstration-share=0 --seed 4", "--seed 4 --pairs.demonstration-share 0"])
def test_the_demonstrations_share_reaches_only_the_variants_that_have_rollouts(lora_start, tmp_path, flags):
    steps = advance(tmp_path, ImproveSettings(policy=lora_start, rounds=1, train_args=flags))
    method, control = (parse_arguments(step.arguments[2:])[0] for step in steps if "run" in step.arguments)
    assert method.rollouts.demonstration_share == 0 and (control.pairs, control.rollouts.datasets) == (
        PairsConfig(),
        (),
    )
    assert method.seed == control.seed == 4


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--pairs.beta=-1", "--pairs.beta"), ("--objective=preference", "--method"), ("--seeed=1", "--seeed")],
)
def test_a_mistake_in_the_trainers_flags_is_refused_before_anything_runs(lora_start, tmp_path, flags, message):
    with pytest.raises(SettingsError, match=message):
        advance(tmp_path, ImproveSettings(policy=lora_start, train_args=flags))


def test_a_real_robots_rollouts_enter_where_recorded_ones_do(paired, lora_start, tmp_path):
    settings = ImproveSettings(policy=lora_start, rollouts=(paired.rollouts,), method="preference", train_steps=2)
    settings = settings.updated({"segment_steps": 10, "pairs": 20})
    steps = advance(tmp_path, settings)
    assert [step.stage for step in steps] == ["pbrl", "pbrl", "train"]
    for step in steps:
        # Votes from the rewards stand in for those from video, which these flat pictures cannot give.
        words = [word for word in step.arguments if not word.startswith(("--expert", "--feature-extractor"))]
        result = CliRunner().invoke(main, words, catch_exceptions=False)
        assert result.exit_code == 0, result.output
    results = advance(tmp_path, settings)
    assert "has not been evaluated" in results.verdict[1] and "not evaluated" in (tmp_path / "report.html").read_text()
    assert results.policy == str(lora_start)
    config = Checkpoint.open(results.untried).config

    start, tuned = (Checkpoint.open(run).recorded for run in (lora_start, results.untried))
    trials = record_trials(tmp_path / "trials", [(start, 1)] * 10 + [(tuned, 1)] * 10)
    write_labels(trials, *({"episode": number, "success": number >= 7} for number in range(20)))
    tried = advance(tmp_path, settings.updated({"trials": [trials]}))
    assert (tried.policy, tried.untried) == (results.untried, None) and "it helped: +70 points" in tried.verdict[0]
    assert (config.objective, config.trainable, config.model) == (
        "preference",
        "lora",
        Checkpoint.open(lora_start).config.model,
    )
    with pytest.raises(SettingsError, match=r"Round 1 .* was labelled on"):
        advance(tmp_path, settings.updated({"rollouts": [paired.demos]}))
    later = advance(tmp_path, settings.updated({"rollouts": [paired.rollouts, paired.demos]}))
    assert later[-1].name == "train-preference-2" and not (tmp_path / "report.html").exists()


def test_a_real_robots_rounds_mix_a_reward_models_progress_with_corrections(lora_start, make_dataset, tmp_path):
    monday, tuesday, root = make_dataset(tries([0, 0.1])), corrected(make_dataset), tmp_path / "loop"
    progress = write_progress(tmp_path / "sarm_progress.parquet", rising_to(1, 0.2))
    settings = ImproveSettings(policy=lora_start, rollouts=(monday, tuesday), progress=(progress,), train_steps=2)
    with pytest.raises(SettingsError, match="1 of --rollouts have no corrections"):
        advance(root, settings.updated({"progress": [progress, progress]}))
    steps = advance(root, settings)
    assert [step.name for step in steps] == ["train-best_tries-1", "train-best_tries-2"]
    outputs = [robostage(*step.arguments) for step in steps]
    assert all("1 of its 2 scored rollouts are good" in output for output in outputs)
    assert ["2 corrections, of 70 frames" in output for output in outputs] == [False, True]
    assert advance(root, settings).untried.endswith("best_tries-2")
    assert "(2 corrected, for 70 frames)" in (root / "report.html").read_text()


def test_corrections_are_not_taken_for_the_policys_trials(lora_start, tmp_path):
    corrections = record_trials(tmp_path / "dagger", [(Checkpoint.open(lora_start).recorded, 1)] * 3, helped=range(3))
    settings = ImproveSettings(policy=lora_start, rollouts=(corrections,), train_steps=2)
    [training] = advance(tmp_path / "loop", settings)
    robostage(*training.arguments)
    assert advance(tmp_path / "loop", settings).variants[0].rounds[0].reported is None


_FAKE_RUN = """#!/usr/bin/env python3
import json, pathlib, signal, sys, time
stage, *words = sys.argv[1:]
root = pathlib.Path("loop")
if "improve" in words:
    left = [[name, stage, "robostage", name, "a 'b'\\n$c"] for name, stage in (("label", "pbrl"), ("train", "train"))]
    (root / ".steps").write_text("".join("\\0".join([*step, "", ""]) for step in left if not (root / step[0]).exists()))
    sys.exit()
with open("calls", "a") as calls:
    print(json.dumps([stage, *words]), file=calls)
if words[1] == "train" and not (root / "saved").exists():
    signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.3), (root / "saved").touch(), sys.exit(143)))
    (root / "training").touch()
    time.sleep(600)
(root / words[1]).touch()
"""


def test_the_driver_runs_each_step_in_its_stage_and_lets_it_save_when_stopped(tmp_path):
    for folder in ("tools", "loop"):
        (tmp_path / folder).mkdir()
    command = [shutil.copy(REPOSITORY / "tools/improve.sh", tmp_path / "tools"), "loop"]
    (tmp_path / "tools/run.sh").write_text(_FAKE_RUN)
    (tmp_path / "tools/run.sh").chmod(0o755)
    with subprocess.Popen(command) as driver:
        wait_until((tmp_path / "loop/training").exists, driver)
        driver.send_signal(signal.SIGTERM)
    assert driver.returncode == 143 and (tmp_path / "loop/saved").exists()
    subprocess.run(command, check=True)
    calls = [json.loads(line) for line in (tmp_path / "calls").read_text().splitlines()]
    label, train = ([stage, "robostage", name, "a 'b'\n$c"] for name, stage in (("label", "pbrl"), ("train", "train")))
    assert calls == [label, train, train]
