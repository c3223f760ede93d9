"""What the first release wrote still opens, and what it left unfinished is finished as it would have done."""

import pytest

from robostage.sim import RendererError, check_renderer
from tests.compat import jobs, readings
from tests.compat.comparing import regressions, released
from tests.compat.storage import RELEASE, restore

# Other vector instructions change a loss by under 1e-6 of itself, and other samples change it by tenths.
TOLERANCE = 1e-3
VOTES_TOLERANCE = 0.05  # on other instructions, votes from video were seen to move by up to 2%
FINISHED = [job for job in jobs.JOBS if (RELEASE / "finished" / job).exists()]
STOPPED = [job for job in jobs.JOBS if (RELEASE / "stopped" / job).exists()]
# Work that a second launch must keep and not do again.
KEPT = {
    "ctrl_world": "**/*_0000/?.pt",
    "recording": "**/episode_000000.*",
    "tracks": "**/episode_000000.parquet",
    "evaluation": "**/start0_1x.mp4",
    "pairs": "cache/*/[!.]*",
    **dict.fromkeys((*readings.TRAINING_JOBS, "sweep"), "assets/**/norm_stats.json"),
}


@pytest.fixture
def root(tmp_path):
    restore(RELEASE / "finished", tmp_path / "project", tmp_path / "project")
    return tmp_path / "project"


def check(job, root):
    old, new = released(f"readings/{job}"), readings.read(job, root)
    assert not regressions(old.pop("votes", None), new.get("votes"), VOTES_TOLERANCE)
    assert not regressions(old, new, TOLERANCE)


def run_again(job, root):
    if job in ("recording", "evaluation"):
        try:
            check_renderer()
        except RendererError as error:
            pytest.skip(str(error))
    kept = {file: file.stat().st_mtime_ns for file in (root / job).glob(KEPT[job])} if job in KEPT else {}
    assert kept or job not in KEPT
    jobs.JOBS[job](root)
    assert {file: file.stat().st_mtime_ns for file in kept} == kept


def test_every_job_has_its_fixtures():
    assert set(FINISHED) == set(jobs.JOBS) - {"sweep"}
    assert set(STOPPED) == set(jobs.JOBS) - {"report", "export"}


@pytest.mark.parametrize("job", FINISHED)
def test_a_finished_output_opens(job, root):
    check(job, root)


@pytest.mark.parametrize("job", [job for job in FINISHED if job != "export"])
def test_a_finished_job_can_be_launched_again(job, root):
    run_again(job, root)
    check(job, root)


@pytest.mark.parametrize("job", STOPPED)
def test_a_stopped_job_ends_as_it_did_in_the_release(job, root):
    restore(RELEASE / "stopped" / job, root / job, root)
    run_again(job, root)
    check(job, root)


def test_a_released_checkpoint_exports_as_it_did(root):
    (root / "export").rename(root / "released export")
    jobs.export(root)
    check("export", root)


def test_the_report_reads_released_evaluations_and_replays(root):
    for part in (root / "evaluation/evaluations", root / "replay/replays"):
        part.rename(root / "training" / part.name)
    jobs.report(root)
    tables = readings.read_json(root / "report/report.json")
    assert {row["speed"] for row in tables["results"]} == {1, 2}
    assert {row["speed"] for row in tables["replays"]} == {1, 1.5, 2}
