"""What to replay, and what to evaluate."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from robostage.core.devices import usable_cores
from robostage.core.errors import SettingsError, choices_hint
from robostage.train.experiments import select_experiments
from robostage.train.retime.settings import RetimeSettings, check_speed

CONTROLLERS = ("stock", "widened")
WIDE_SPEEDS = select_experiments(["range_wide"])[0].speeds
_MOST_DEFAULT_WORKERS = 16
RETIMING_CHANGES: tuple[str, ...] = ("action_limit", "gripper_dwell", "catch_up")


def with_1x(speeds: Iterable[float]) -> tuple[float, ...]:
    """`speeds` in order and each once, with the 1x that realised speed is measured against."""
    return tuple(sorted({1.0, *map(check_speed, speeds)}))


def worker_count(workers: int | None) -> int:
    _require("--workers", workers, 0)
    return min(usable_cores(), _MOST_DEFAULT_WORKERS) if workers is None else workers


@dataclass(frozen=True)
class ReplaySettings:
    """Every scheme is replayed on every controller at every speed.

    Attributes:
        speeds: 1 is always among them.
        controllers: `stock`, `widened` or both. Empty means each task's own.
        schemes: `anchored`, `blocks` or both.
        changes: `action_limit`, `gripper_dwell` or `catch_up`, in place of those recommended for the controller.
        episodes: None is all.
        action_column: None takes the usual name.
        seed: draws the offsets of `blocks`.
        libero_assets: LIBERO's assets folder, if it is not where LIBERO puts it.
    """

    speeds: tuple[float, ...] = WIDE_SPEEDS
    controllers: tuple[str, ...] = ()
    schemes: tuple[str, ...] = ("anchored",)
    changes: Mapping[str, Any] = field(default_factory=dict)
    episodes: tuple[int, ...] | None = None
    action_column: str | None = None
    seed: int = 0
    libero_assets: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "speeds", with_1x(self.speeds))
        _require("--seed", self.seed, 0)
        for name in self.changes:
            if name not in RETIMING_CHANGES:
                raise SettingsError(f"Replay cannot change {name!r}.", choices_hint(name, RETIMING_CHANGES))
        if not self.schemes:
            raise SettingsError("There is no scheme to replay.", "Name anchored, blocks or both.")
        for controller in self.controllers or CONTROLLERS:
            for scheme in self.schemes:
                self.retiming(controller, scheme)

    def retiming(self, controller: str, scheme: str) -> RetimeSettings:
        recommended = RetimeSettings.for_controller(controller, scheme=scheme, **self.changes)
        return RetimeSettings("blocks") if scheme == "blocks" else recommended


@dataclass(frozen=True)
class EvalSettings:
    """A closed-loop evaluation. The defaults are LIBERO's protocol, and None follows the checkpoint.

    Attributes:
        tasks: tasks and suites by name; None is those whose instructions the policy was trained on.
        speeds: the commanded speeds, to which 1 is added.
        starts: the episodes for each task and speed. Every speed gets the same starts.
        controller: `stock` or `widened`.
        seed: decides the starts and the policy's noise.
        replan_steps: the actions of each chunk that are carried out before the policy looks again.
        max_steps: the step cap at 1x, in place of each task's own. Below 1x it is divided by the speed.
        image_size: the size rendered for the policy; None is 256 for LIBERO, else that of the training data.
        videos: how many of the first starts are filmed, for each task and speed.
        tag: keeps this evaluation apart from another of the same checkpoint and controller.
        libero_assets: LIBERO's assets folder, if it is not where LIBERO puts it.
    """

    tasks: tuple[str, ...] | None = None
    speeds: tuple[float, ...] | None = None
    starts: int = 50
    controller: str | None = None
    seed: int = 7
    replan_steps: int = 5
    max_steps: int | None = None
    image_size: int | None = None
    videos: int = 1
    tag: str = ""
    libero_assets: str | None = None

    def __post_init__(self) -> None:
        if self.speeds is not None:
            object.__setattr__(self, "speeds", with_1x(self.speeds))
        if self.controller not in (None, *CONTROLLERS):
            raise SettingsError(f"There is no controller {self.controller!r}.", f"Choose {' or '.join(CONTROLLERS)}.")
        if self.tasks is not None and not self.tasks:
            raise SettingsError("There is no task to evaluate.", "Name one with --tasks.")
        if not re.fullmatch(r"[\w.-]{0,64}", self.tag):
            raise SettingsError(f"--tag is {self.tag!r}.", "Use up to 64 letters, digits, dots and dashes.")
        _require("--starts", self.starts, 1, 100_000)
        _require("--seed", self.seed, 0)
        _require("--replan-steps", self.replan_steps, 1)
        _require("--max-steps", self.max_steps, 1)
        _require("--image-size", self.image_size, 16, 2048)
        _require("--videos", self.videos, 0)


def _require(flag: str, value: int | None, least: int, most: float = math.inf) -> None:
    if value is not None and not least <= value <= most:
        allowed = f"{least} or more" if most == math.inf else f"from {least} to {most}"
        raise SettingsError(f"{flag} is {value}.", f"It must be {allowed}.")
