"""What each release wrote still opens, and what it left unfinished is finished as it would have done."""

import pytest

from robostage.sim import RendererError, check_renderer
from tests.compat import jobs, readings
from tests.compat.comparing import regressions, released
from tests.compat.storage import RELEASES, restore

# Other vector instructions change a loss by under 1e-6 of itself, and other samples change it by tenths.
TOLERANCE = 1e-3
VOTES_TOLERANCE = 0.05  # on other instructions, votes from video were seen to move by up to 2%
BFLOAT16_TOLERANCE = 0.02  # it holds under three digits, and CPUs round it differently
IN_BFLOAT16 = ("lora_training", "plugin_export")
EXPORTS = ("export", "plugin_export")  # these refuse a folder that exists
NEVER_RESUMED = ("report", "study", "open_loop", *EXPORTS)
# Stopped jobs whose release would have finished them wrongly: the release whose result they now give, and their notice.
CORRECTED = {("v0.1.0", "pairs"): (RELEASES[1], "now labelled with the scorer progress")}
# Work that a second launch must keep and not do again.
KEPT = {
    "ctrl_world": "**/*_0000/?.pt",
    "recording": "**/episode_000000.*",
    "tracks": "**/episode_000000.parquet",
    "evaluation": "**/start0_1x.mp4",
    "pairs": "cache/*/[!.]*",
    "droid": "**/*_0000/?.pt",
    "conversion": "data/*/*.parquet",
    "rollouts": "**/episode_000000.*",
    "improvement": "pairs/*/pairs.npz",
    **dict.fromkeys((*readings.TRAINING_JOBS, "sweep"), "assets/**/norm_stats.json"),
    "shared_prefix_training": "converted/*/data/*/*.parquet",
}


def stored(release, state):
    return [job for job in jobs.JOBS if (release / state / job).exists()]


def each_job(state, wanted=lambda job: True):
    cases = [(release, job) for release in RELEASES for job in stored(release, state) if wanted(job)]
    return pytest.mark.parametrize(("release", "job"), cases, ids=[f"{release.name}-{job}" for release, job in cases])


each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


@pytest.fixture
def root(release, tmp_path):
    restore(release / "finished", tmp_path / "project", tmp_path / "project")
    return tmp_path / "project"


def check(release, job, root):
    old, new = released(release, f"readings/{job}"), readings.read(job, root)
    for result in old["results"] if job == "replay" else ():
        result["retiming"].pop("raw_switches", None)  # always false there, and no longer a setting
    from_video = {name: old.pop(name) for name in ("votes", "progress") if name in old}
    assert not regressions(from_video, new, VOTES_TOLERANCE)
    assert not regressions(old, new, BFLOAT16_TOLERANCE if job in IN_BFLOAT16 else TOLERANCE)


def run_again(job, root):
    if job in ("recording", "evaluation", "rollouts", "improvement"):
        try:
            check_renderer()
        except RendererError as error:
            pytest.skip(str(error))
    kept = {file: file.stat().st_mtime_ns for file in (root / job).glob(KEPT[job])} if job in KEPT else {}
    assert kept or job not in KEPT
    jobs.JOBS[job](root)
    assert {file: file.stat().st_mtime_ns for file in kept} == kept


def test_every_job_has_its_fixtures():
    known = set()
    for release in RELEASES:
        known |= {job.__name__ for job in jobs.ADDED_IN[release.name]}
        assert set(stored(release, "finished")) == known - {"sweep"}
        assert set(stored(release, "stopped")) == known - set(NEVER_RESUMED)
    assert known == set(jobs.JOBS)


@each_job("finished")
def test_a_finished_output_opens(release, job, root):
    check(release, job, root)


@each_job("finished", lambda job: job not in EXPORTS)
def test_a_finished_job_can_be_launched_again(release, job, root):
    run_again(job, root)
    check(release, job, root)


@each_job("stopped")
def test_a_stopped_job_ends_as_it_did_in_the_release(release, job, root, capsys):
    restore(release / "stopped" / job, root / job, root)
    run_again(job, root)
    if job == "preference_training":  # its loss was wrong, so it must end otherwise than it did
        assert "It goes on with the corrected one, and a beta of 0.02" in capsys.readouterr().err
        old, new = (each["metrics"] for each in (released(release, f"readings/{job}"), readings.read(job, root)))
        assert len(old) == len(new) and regressions(old, new, TOLERANCE)
        return
    if (release.name, job) in CORRECTED:
        release, notice = CORRECTED[release.name, job]
        assert notice in capsys.readouterr().err
        for file in root.glob("pairs/cache/*/*-10.safetensors"):  # features that only the old scorer can use
            file.unlink()
    check(release, job, root)


@each_job("finished", lambda job: job in EXPORTS)
def test_a_released_checkpoint_exports_as_it_did(release, job, root):
    (root / job).rename(root / "released export")
    jobs.JOBS[job](root)
    check(release, job, root)


@each_job("finished", lambda job: job == "open_loop")
def test_the_report_reads_released_open_loop_errors(release, job, root):
    (root / "open_loop/open_loop").rename(root / "training/open_loop")
    jobs.report(root)
    rows = readings.read_json(root / "report/report.json")["open_loop"]
    assert [row["error"] for row in rows] == [row["error"] for row in released(release, "readings/open_loop")["errors"]]


@each_release
def test_the_report_reads_released_evaluations_and_replays(root):
    for part in (root / "evaluation/evaluations", root / "replay/replays"):
        part.rename(root / "training" / part.name)
    jobs.report(root)
    tables = readings.read_json(root / "report/report.json")
    assert {row["speed"] for row in tables["results"]} == {1, 2}
    assert {row["speed"] for row in tables["replays"]} == {1, 1.5, 2}
