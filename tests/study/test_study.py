import shlex
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

from benchmarks.study.__main__ import command
from benchmarks.study.differences import speed_error_difference, success_difference
from benchmarks.study.plan import COMPARISONS, RUNS, UNSEEN_SPEEDS, WIDE_SPEEDS, Step, Study
from benchmarks.study.runner import core_minutes, run_chains
from benchmarks.study.summary import missed_targets
from robostage.core.errors import RobostageError
from robostage.sim.commands import record
from robostage.train.commands import ablate, report, run
from robostage.train.commands import eval as evaluate
from robostage.train.evaluation import Outcome, score
from tests.train.training.support import parse_arguments

COMMANDS = {"record": record, "ablate": ablate, "run": run, "eval": evaluate, "report": report}


def outcomes(steps_at_1x, steps_at_2x):
    """Zero steps is a failure."""
    return [
        Outcome("lift", start, speed, bool(steps), int(steps) or 180)
        for speed, column in ((1.0, steps_at_1x), (2.0, steps_at_2x))
        for start, steps in enumerate(column)
    ]


def score_of(successes, episodes):
    return score(Outcome("lift", start, 1.0, start < successes, 80) for start in range(episodes))[0]


def test_dry_run_prints_commands_that_the_product_accepts(tmp_path):
    out = tmp_path / "a study"
    result = CliRunner().invoke(command, ["--out", str(out), "--dry-run"])
    lines = [shlex.split(line) for line in result.output.splitlines()]
    assert len(lines) == 1 + 2 * len(RUNS) + 2
    for _, _, name, *arguments in lines:
        COMMANDS[name].command.make_context(name, arguments)
    assert not out.exists()


@pytest.mark.parametrize(("one", "other"), COMPARISONS.items())
def test_compared_runs_differ_in_one_setting(tmp_path, one, other):
    configs = [parse_arguments(Study(tmp_path).train(name).arguments[2:])[0] for name in (one, other)]
    settings = [(c.model.speed_integration, c.data.shared_prefix, c.data.retime_scheme) for c in configs]
    assert sum(a != b for a, b in zip(*settings, strict=True)) == 1
    first, second = (
        replace(
            c,
            model=replace(c.model, speed_integration="text", soft_prompt_speeds=()),
            data=replace(c.data, shared_prefix=False, retime_scheme="anchored", asset_id=None),
        )
        for c in configs
    )
    assert first == second


def test_unseen_speeds_are_evaluated_and_never_trained(tmp_path):
    assert set(UNSEEN_SPEEDS) <= set(Study(tmp_path).speeds("range_wide")) - set(WIDE_SPEEDS)


@pytest.mark.parametrize(
    ("one", "other", "expected"),
    # Examples from Newcombe, Statistics in Medicine 17 (1998), 873-890, for his method 10.
    [((56, 70), (48, 80), (0.0524, 0.3339)), ((10, 10), (0, 20), (0.6791, 1)), ((0, 10), (0, 10), (-0.2775, 0.2775))],
)
def test_success_difference_matches_published_intervals(one, other, expected):
    difference = success_difference(score_of(*one), score_of(*other))
    assert [end / 100 for end in difference.interval] == pytest.approx(expected, abs=1e-4)


def test_speed_error_uses_the_realised_speed_of_the_report():
    rng = np.random.default_rng(0)
    usual = rng.integers(60, 100, 40)
    close = outcomes(usual, (usual / 2.05).round() * (rng.random(40) < 0.8))
    slow = outcomes(usual * (rng.random(40) < 0.8), (usual / 1.6).round())
    errors = [abs(score(one)[1].realised_speed / 2 - 1) for one in (slow, close)]
    difference = speed_error_difference(slow, close, 2.0)
    assert difference.points / 100 == pytest.approx(errors[0] - errors[1])
    assert 0 < difference.interval[0] < difference.points < difference.interval[1]
    assert speed_error_difference(slow, slow, 2.0).interval == (0, 0)


def test_a_policy_that_fails_has_no_speed_error():
    assert speed_error_difference(outcomes([80] * 30, [0] * 30), outcomes([80] * 30, [40] * 30), 2.0) is None


def test_each_missed_target_is_named():
    assert not list(missed_targets(score(outcomes([80] * 30, [42] * 24 + [0] * 6))))
    missed = list(missed_targets(score(outcomes([80] * 30, [50] * 23 + [0] * 7))))
    assert missed == ["23 of 30 succeed at 2x", "1.60x when told 2x"]


def test_a_failure_ends_only_its_chain_and_a_finished_step_is_charged_once(tmp_path):
    good, bad = Step("good", ("--help",)), Step("bad", ("no-such-command",))
    with pytest.raises(RobostageError, match="no-such-command"):
        run_chains([[bad, Step("never", ("--help",))], [good]], tmp_path, jobs=2)
    costs = core_minutes(tmp_path)
    assert set(costs) == {"good", "bad"}
    run_chains([[good]], tmp_path, jobs=1)
    assert core_minutes(tmp_path) == costs
