"""What a run will convert. This imports no torch, so a dataset that does not fit is refused at once."""

import copy
from collections.abc import Sequence
from dataclasses import replace

from robostage.core.errors import DatasetError, SettingsError
from robostage.core.labels.file import NO_LABELS
from robostage.core.labels.matching import read_labels
from robostage.core.labels.selection import select_episodes
from robostage.core.progress import say
from robostage.preprocess.reading.mapping import EPISODES_TO_TRY, describe_mapping
from robostage.preprocess.reading.matching import match_states
from robostage.preprocess.reading.states import holds_quaternions, mirror_each_other, pose_width
from robostage.preprocess.reading.suites import Job, find_suites, open_suites, plan_jobs
from robostage.preprocess.settings import LIBERO_SUITES, PreprocessSettings

type Plan = tuple[list[Job], list[str]]  # the episodes to convert, and why each suite that is left out cannot be read


def make_plan(settings: PreprocessSettings, *, is_rank_0: bool = True) -> Plan:
    """Every rank makes the same plan. Rank 0 also describes it, and checks each suite's first episode."""
    paths = find_suites(settings.rlds_dir, settings.suites)
    suites, failures = open_suites(paths, settings)
    suites = list(match_states(suites, settings.output_dir))
    jobs = [plan_jobs(suite, settings) for suite in suites]
    if is_rank_0:
        for suite, own in zip(suites, jobs, strict=True):
            say(f"{suite.name}: {len(suite.source)} episodes; {describe_mapping(suite.mapping, suite.source)}")
            check_first_episode(own, settings)
        absent = [name for name in LIBERO_SUITES if name not in paths]
        is_root = all(path.parent.parent == settings.rlds_dir for path in paths.values())
        if is_root and not settings.suites and 0 < len(absent) < len(LIBERO_SUITES):
            say(f"Note: {settings.rlds_dir} lacks {', '.join(absent)}; converting the suites that it has.")
    settings.require("labels", len(suites) == 1 or settings.labels in (None, NO_LABELS), "left out with several suites")
    return [job for own in jobs for job in _reviewed(own, settings)], failures


def _reviewed(jobs: Sequence[Job], settings: PreprocessSettings) -> list[Job]:
    """One suite's jobs, as its labels and the checks leave them. Ids and splits stay as they are."""
    suite, source = jobs[0].suite, copy.copy(jobs[0].suite.source)
    source.indices = [source.indices[job.position] for job in jobs]
    labels, columns = read_labels(source, settings.labels), (suite.mapping.state_column[0], None)
    selection = select_episodes(source, labels, settings.leave_out, suite.mapping.cameras, columns)
    left_out, trims = set(selection.left_out), selection.kept_spans
    return [
        replace(job, trim=trims.get(number), is_left_out=number in left_out)
        for job, number in zip(jobs, source.indices, strict=True)
    ]


def check_first_episode(jobs: Sequence[Job], settings: PreprocessSettings) -> None:
    """Refuse a first readable episode whose rotation is not the assumed kind, and warn if its fingers look wrong."""
    for job in jobs[:EPISODES_TO_TRY]:
        try:
            episode = job.open()
            raw = job.suite.mapping.raw_state(episode)
        except DatasetError:
            continue
        mapping = job.suite.mapping
        if settings.rotation is None and mapping.rotation == "quaternion" and not holds_quaternions(raw):
            raise SettingsError(
                f"The state of {job.suite.source.path} is named as if it held a quaternion, and those four numbers are "
                "not of unit length. Some copies of LIBERO give such names to an axis-angle and two fingers.",
                "Say what it holds with --rotation, and --state-dims if need be.",
            )
        is_open = settings.rotation is None and not settings.whole_state and mapping.rotation != "quaternion"
        if is_open and raw.shape[1] <= pose_width("quaternion") + 2 and holds_quaternions(raw):
            raise SettingsError(
                f"The state of {job.suite.source.path} seems to hold a quaternion after its position.",
                "Give --rotation quaternion if it is one hand's pose (in the order x, y, z, w; reorder with "
                "--state-dims), --rotation axis-angle if it is a pose with no quaternion, or --whole-state.",
            )
        # This is left only where --rotation, the names or an earlier run said that the state is a pose.
        if mapping.rotation and raw.shape[1] == pose_width(mapping.rotation) + 2 and not mirror_each_other(raw[:, -2:]):
            say(
                f"Warning: the last two numbers of the state of {job.suite.source.path} are taken for two fingers, but "
                "they do not mirror each other as LIBERO's do. If they are something else, convert it into a new "
                "--output-dir with --whole-state."
            )
        return
