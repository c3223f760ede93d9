"""Which episodes a stage leaves out, and which it trims. A person's label beats a check."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from robostage.core.checks.flags import Findings, Flag, describe_flags
from robostage.core.episodes import EpisodeSource
from robostage.core.errors import DatasetError, abridge, name_episodes
from robostage.core.labels.matching import Labels
from robostage.core.labels.settings import Selection
from robostage.core.progress import say

type Columns = tuple[str | None, str | None]  # the state and the action, where they have no usual name

_ABOUT_SUCCESS = ("unfinished", "odd ending")


def select_episodes(
    source: EpisodeSource,
    labels: Labels,
    leave_out: Collection[str],
    cameras: Sequence[str] | None = None,
    columns: Columns = (None, None),
) -> Selection:
    """Decide for the selected episodes of `source`, and tell the user.

    `cameras` and `columns` are those that the stage uses. A fault in any other costs no episode.
    """
    selection = select_by_labels(source, labels, leave_out)
    return select_by_checks(source, selection, labels, leave_out, cameras, columns, "--leave-out")


def select_by_labels(source: EpisodeSource, labels: Labels, leave_out: Collection[str]) -> Selection:
    own = [labels.episodes[number] for number in sorted(labels.episodes.keys() & set(source.indices))]
    failed = [one.episode for one in own if one.success is False and one.keep is None and "failures" in leave_out]
    reasons = {"dropped": [one.episode for one in own if one.keep is False], "failed": failed}
    left_out = {number for numbers in reasons.values() for number in numbers}
    kept = [label for label in own if label.episode not in left_out]
    trims = [(label.episode, *label.trim) for label in kept if label.trim]
    if labels.file is not None:
        done = [f"leaving out {name_episodes(numbers)}, marked as {why}" for why, numbers in reasons.items() if numbers]
        done += [f"trimming {name_episodes([trim[0] for trim in trims])}"] if trims else []
        say(f"Labels from {labels.file}{': ' if done else ''}{'; '.join(done)}.")
    precise = [(label.episode, *span) for label in kept for span in label.precise]
    return _leaving_some(source, Selection(tuple(sorted(left_out)), tuple(trims), tuple(precise)))


def select_by_checks(
    source: EpisodeSource,
    selection: Selection,
    labels: Labels,
    leave_out: Collection[str],
    cameras: Sequence[str] | None,
    columns: Columns,
    flag: str,
) -> Selection:
    """`selection`, less the episodes that the checks rule out. `flag` is the stage's own for `leave_out`."""
    if not {"faults", "flagged"} & set(leave_out):
        return selection
    from robostage.core.checks.survey import check_dataset  # which loads OpenCV and scipy

    found = check_dataset(source, cameras, columns, doubts=True if "flagged" in leave_out else None)
    for note in found.notes:
        source.note(note, f"In {source.path}: {note}")
    # A file that cannot be read is the stage's to report, since it may only be an unfinished download.
    flags = {n: own for n, own in found.flags.items() if n not in selection.left_out and own[0].kind != "unreadable"}
    found = standing_flags(Findings(flags), labels)
    if bad := found.flags if "flagged" in leave_out else found.faults():
        listed = abridge(describe_flags(bad), 8)
        say(f"Leaving out {len(bad)} of the {len(source)} episodes of {source.path}:{listed}`{flag} none` keeps them.")
    # A stage that keeps failures expects odd episodes, and has no use for a list of them.
    if "failures" in leave_out and (doubtful := [number for number in found.flags if number not in bad]):
        say(
            f"The checks are in doubt about {name_episodes(doubtful)} of {source.path}. `robostage review` shows why, "
            f"and `{flag} flagged failures` leaves them out."
        )
    return _leaving_some(source, replace(selection, left_out=tuple(sorted({*selection.left_out, *bad}))))


def standing_flags(findings: Findings, labels: Labels) -> Findings:
    """The flags that no label answers. Keeping an episode answers all, and a trim those outside it."""

    def stands(number: int, flag: Flag) -> bool:
        label = labels.of(number)
        start, end = label.trim or (0, flag.end + 1)
        is_answered = label.keep or (label.success and flag.kind in _ABOUT_SUCCESS)
        return not is_answered and flag.start < end and start < flag.end

    flags = {number: [flag for flag in own if stands(number, flag)] for number, own in findings.flags.items()}
    return Findings({number: own for number, own in flags.items() if own}, findings.notes)


def _leaving_some(source: EpisodeSource, selection: Selection) -> Selection:
    if selection.left_out and set(source.indices) <= set(selection.left_out):
        raise DatasetError(
            f"Every selected episode of {source.path} is left out, by its labels or by the checks.",
            "Look at them with `robostage review`, and mark those to keep.",
        )
    return selection
