"""Scores in words, the same on the terminal and in the report."""

from collections.abc import Iterable, Sequence

from robostage.core.robot.speeds import spell_speed
from robostage.train.evaluation.scores import Score

SCORE_HEADER = (
    "Speed",
    "Success",
    "95% interval",
    "Realised speed",
    "Paired starts",
    "Steps",
    "Acceleration",
    "Clipped",
    "Crashes",
)
_ABSENT = "-"


def score_cells(score: Score) -> tuple[str, ...]:
    """One row under `SCORE_HEADER`."""
    success = interval = realised = _ABSENT
    if score.success_rate is not None and score.success_interval is not None:
        success = f"{score.successes}/{score.episodes} ({score.success_rate:.0%})"
        interval = "{:.0%} to {:.0%}".format(*score.success_interval)
    if score.realised_speed is not None:
        realised = f"{score.realised_speed:.2f}"
        if score.realised_interval is not None and score.speed != 1:
            realised += " ({:.2f} to {:.2f})".format(*score.realised_interval)
    return (
        spell_speed(score.speed),
        success,
        interval,
        realised,
        str(score.paired_starts),
        _ABSENT if score.mean_steps_to_success is None else f"{score.mean_steps_to_success:.0f}",
        _ABSENT if score.acceleration is None else f"{score.acceleration:.3g}",
        _ABSENT if score.clipped_share is None else f"{score.clipped_share:.1%}",
        str(score.crashes),
    )


def brief_cell(score: Score) -> str:
    """The successes and the realised speed alone, for a table with a column for each speed."""
    realised = "" if score.realised_speed is None else f" at {score.realised_speed:.2f}"
    return f"{score.successes}/{score.episodes}{realised}" + (f", {score.crashes} crashed" if score.crashes else "")


def score_table(title: str, scores: Iterable[Score]) -> str:
    rows: list[Sequence[str]] = [SCORE_HEADER, *map(score_cells, scores)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  " + "  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)) for row in rows]
    return "\n".join([title, *lines])
