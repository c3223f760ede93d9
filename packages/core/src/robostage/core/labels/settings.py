"""The settings that every stage has for labels and checks. Importing this is cheap."""

from dataclasses import dataclass
from typing import Any, Literal

from robostage.core.settings import Settings, setting

type LeftOut = Literal["faults", "failures", "flagged", "none"]

LABELS_HELP = "The labels from `robostage review`, or none."
LEAVE_OUT_HELP = (
    "Episodes to leave out: those with certain faults, marked failures, all flagged ones, or none of these."
)


def labels_setting() -> Any:
    return setting(None, LABELS_HELP, shown_default="the dataset's own, if it has any")


def leave_out_setting(*default: LeftOut) -> Any:
    return setting(default, LEAVE_OUT_HELP, shown_default=" ".join(default))


@dataclass(frozen=True)
class Selection(Settings):
    """What the labels and the checks decided. Each trim and precise span is an episode, a start and an end."""

    left_out: tuple[int, ...] = ()
    trims: tuple[Any, ...] = ()
    precise: tuple[Any, ...] = ()
    is_checked: bool = True  # false for a run that began before there were checks

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("trims", "precise"):
            object.__setattr__(self, name, tuple(map(tuple, getattr(self, name))))

    @property
    def kept_spans(self) -> dict[int, tuple[int, int]]:
        return {number: (start, end) for number, start, end in self.trims}
