"""Success and time by policy and speed, from marked recordings."""

import numpy as np
import pandas
import pytest
import scipy.stats

from robostage.core.recorded_policy import RecordedPolicy
from robostage.core.trials import Trial, TrialScore, compare_success, read_all_trials, score_trials, verdicts
from tests.review.support import record_trials, robostage, write_labels


def scored(policy, successes, count, seconds=()):
    return TrialScore("", policy, "1x", successes, count, seconds, 0, 0)


def test_the_interval_of_a_difference_is_newcombes():
    # The first example in Newcombe (1998), Statistics in Medicine 17, with its method 10.
    assert compare_success(scored("a", 56, 70), scored("b", 48, 80)).interval == pytest.approx((5.24, 33.39), abs=0.01)


def test_times_are_compared_by_welchs_test():
    first, second = [9.0, 11.5, 10.2, 12.0], [13.0, 15.5, 12.1, 19.0, 14.4]
    welch = scipy.stats.ttest_ind(first, second, equal_var=False)
    _, of_time = verdicts([scored("a", 4, 5, first), scored("b", 5, 5, second)])
    assert "{:+.1f} to {:+.1f}".format(*welch.confidence_interval()) in of_time and f"p = {welch.pvalue:.2g}" in of_time


def test_equal_policies_are_seldom_said_to_differ_however_many_there_are():
    rng = np.random.default_rng(0)
    studies = ([scored(name, int(rng.binomial(20, 0.6)), 20) for name in "abcd"] for _ in range(60))
    assert sum(any("really" in line for line in verdicts(study)) for study in studies) <= 3
    assert "really differs" in verdicts([scored("a", 19, 20), scored("b", 8, 20)])[0]


def test_two_runs_of_one_name_are_not_pooled():
    assert len(score_trials(Trial("", "run, step 5", number, "1x", True, None, False) for number in (1, 2))) == 2


def test_the_report_scores_marked_trials_by_policy_and_speed(tmp_path):
    old, new = RecordedPolicy("=old", "1", 10), RecordedPolicy("<b>new</b>", "2", 20)
    trials = record_trials(tmp_path / "trials", [(old, 1)] * 12 + [(new, 1)] * 12 + [(new, 0.5)] * 3, helped={12})
    outcomes = [True] * 2 + [False] * 10 + [True] * 13
    marks = [{"episode": n, "success": ok, "done_at": 10 + n % 2 if ok else None} for n, ok in enumerate(outcomes)]
    write_labels(trials, *marks, {"episode": 25, "keep": False})
    assert not read_all_trials([trials])[12].success
    assert "1 trials are not marked" in robostage("train", "report", "--trials", trials)
    rows = pandas.read_csv(tmp_path / "report/trials.csv")[["policy", "speed", "successes", "trials", "dropped"]]
    assert rows.to_numpy().tolist() == [
        ["<b>new</b>, step 20", "0.5x", 1, 1, 1],
        ["<b>new</b>, step 20", "1x", 11, 12, 0],
        ["'=old, step 10", "1x", 2, 12, 0],
    ]
    page = (tmp_path / "report/report.html").read_text()
    assert "at 1x really differs from =old" in page and "<b>new" not in page and "0.5 (0.5 to 0.5), of 11 timed" in page
