import multiprocessing

import pytest

from robostage.core.errors import RobostageError, SettingsError
from robostage.train.evaluation.workers import Crash, run_jobs
from tests.train.evaluation.jobs import Errand


def tenfold(requests):
    return [10 * request for request in requests]


def test_workers_get_their_own_answers_and_outlive_each_kind_of_crash():
    before = set(multiprocessing.active_children())
    jobs = [Errand(what) for what in (2, "die", 3, "blow up", 4, "bug", "torch", 5)]
    results = {job.what: result for job, result in run_jobs(jobs, 2, tenfold)}
    assert "signal 9" in results.pop("die").cause
    assert results == {
        **{number: 10 * number + 10 for number in (2, 3, 4, 5)},
        "blow up": Crash("The physics broke down."),
        "bug": Crash("IndexError: no such body"),
        "torch": False,
    }
    assert set(multiprocessing.active_children()) == before


@pytest.mark.parametrize("workers", [0, 1])
def test_faults_of_the_user_and_of_the_policy_are_not_crashes(workers):
    before = set(multiprocessing.active_children())
    with pytest.raises(SettingsError, match="No such task. Name another."):
        list(run_jobs([Errand("misuse"), Errand(1)], workers, tenfold))
    with pytest.raises(ZeroDivisionError):
        list(run_jobs([Errand(1)], workers, lambda requests: [1 / 0]))
    assert set(multiprocessing.active_children()) == before


def test_a_simulator_that_always_crashes_stops_the_work_early():
    seen = []
    with pytest.raises(RobostageError, match="in a row.*no such body"):
        seen.extend(run_jobs([Errand("bug")] * 1000, 0))
    assert len(seen) < 100
