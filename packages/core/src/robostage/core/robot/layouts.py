"""The layouts of well-known robots, for datasets that do not name their numbers."""

import re
from dataclasses import dataclass

import numpy as np

from robostage.core.episodes import EpisodeSource
from robostage.core.robot.parts import ActionSpace
from robostage.core.roles import LIBERO_FPS

_ALOHA_RATE, _DROID_RATE = 50, 15
_MISLABELLED_LIBERO_RATE = 10


@dataclass(frozen=True)
class KnownLayout:
    """`grippers` and `flags` are places in the dataset's action. `space` holds unless the numbers say otherwise."""

    grippers: tuple[int, ...] = ()
    flags: tuple[int, ...] = ()
    space: ActionSpace | None = None
    rate: float | None = None
    open_and_closed: tuple[float, float] | None = None


def known_layout(
    source: EpisodeSource, width: int, states: np.ndarray, actions: dict[int, np.ndarray], state_width: int
) -> KnownLayout:
    """`actions` has the values at each place that is in use, and the widths are those of the dataset's columns."""

    def is_signed_command(place: int) -> bool:
        return place in actions and bool(np.all(np.abs(np.abs(actions[place]) - 1) < 1e-3))

    kind, cameras = str(getattr(source, "info", {}).get("robot_type") or "").lower(), " ".join(source.cameras)
    is_aloha = "aloha" in kind or ("qpos" in source.columns and re.search(r"\b(cam_|top\b)", cameras))
    if width == 14 and is_aloha:
        return KnownLayout((6, 13), space="absolute", rate=source.fps or _ALOHA_RATE)
    if width in (6, 12) and re.search(r"so[-_]?10[01]|so_follower|koch", kind):
        return KnownLayout((5, 11)[: width // 6], space="absolute")
    if width == 8 and ("droid" in kind or re.search(r"exterior_(image_)?\d", cameras)):
        return KnownLayout((7,), rate=source.fps or _DROID_RATE)
    is_robocasa = any(name.startswith("robot0_") for name in source.columns) and is_signed_command(11)
    if width == 12 and is_robocasa and is_signed_command(6):
        return KnownLayout((6,), (11,), "delta")
    if width == 7 and is_signed_command(6):
        # Only robosuite gives the two fingers as equal and opposite numbers.
        left, right = states[:, -2:].T if states.shape[1] == state_width == 8 else np.zeros((2, 1))
        if np.abs(left + right).mean() >= 0.5 * np.abs(left - right).mean():
            return KnownLayout((6,), space="delta" if state_width == 8 else None)
        # The copies of LIBERO on the Hub keep every 20 Hz step, and say 10 frames a second.
        is_mislabelled = kind in ("panda", "franka") and source.fps == _MISLABELLED_LIBERO_RATE
        return KnownLayout((6,), (), "delta", LIBERO_FPS if is_mislabelled else None, (-1, 1))
    return KnownLayout()
