"""A selection of tests/gpu, as a part."""

import os
from collections.abc import Iterator, Sequence

import pytest

from benchmarks.gpu_check.job import Figures


class _Outcomes:
    def __init__(self) -> None:
        self.tests: dict[str, str] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self.tests[report.nodeid] = report.outcome
        if report.failed:
            print(f"\n{report.longreprtext}")  # pytest would wait for the end, which a time limit may not allow


def run(device: str, selection: Sequence[str]) -> Iterator[Figures]:
    # A machine's own plugins are slow to import, and can change how the tests run.
    os.environ.update(ROBOSTAGE_TEST_DEVICE=device, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    outcomes = _Outcomes()
    code = pytest.main(["-v", "--tb=short", "--capture=sys", "-p", "no:cacheprovider", *selection], [outcomes])
    found = list(outcomes.tests.values())
    yield {"tests": {outcome: found.count(outcome) for outcome in ("passed", "failed", "skipped")}}
    if code:
        yield {"failures": [name for name, outcome in outcomes.tests.items() if outcome == "failed"]}
        raise SystemExit(code)
