"""The settings of the objective that learns from rollouts."""

from dataclasses import dataclass
from typing import Any, Literal

from robostage.core.settings import Settings, setting

PATH_SETTINGS = ("datasets", "progress", "corrections")
USUAL_DEMONSTRATION_SHARE = 0.25
_WEIGHT_OF_A_CORRECTION = 3


def share_beside_corrections(demonstrated_frames: int, corrected_frames: int) -> float:
    """The demonstrations' share. If a few corrections fill the batches, the policy forgets the rest of the task."""
    share = demonstrated_frames / (demonstrated_frames + _WEIGHT_OF_A_CORRECTION * corrected_frames)
    return min(max(share, USUAL_DEMONSTRATION_SHARE), 1 - USUAL_DEMONSTRATION_SHARE)


@dataclass(frozen=True)
class RolloutsConfig(Settings):
    flag_prefix = "rollouts."
    datasets: tuple[str, ...] = setting((), "A policy's rollouts, whose good parts are cloned.")
    progress: tuple[str, ...] = setting((), "A progress file for each: `pbrl build`'s, or a lerobot reward model's.")
    corrections: tuple[str, ...] = setting((), "Rollouts of which only the frames where a person took over are cloned.")
    selection: Literal["best_tries", "advantage"] = setting(
        "best_tries", "The best tries from each start, or the frames that gain most.", shown_default="best_tries"
    )
    demonstration_share: float | None = setting(
        None,
        "The demonstrations' share of the samples.",
        at_least=0,
        below=1,
        shown_default="0.25, and up to 0.75 beside a few corrections",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("progress", len(self.progress) == len(self.datasets), "one file for each of --rollouts.datasets")

    def learning_settings(self) -> dict[str, Any]:
        """All but the paths. Their files count by their content, so they may move."""
        return {name: value for name, value in self.to_dict().items() if name not in PATH_SETTINGS}
