"""What to replay, evaluate, record and report. The commands' flags come from here, so it imports nothing heavy."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from robostage.core.cli import EpisodeList, SpeedList
from robostage.core.devices import usable_cores
from robostage.core.errors import SettingsError, choices_hint
from robostage.core.retime.settings import RetimeSettings, Scheme
from robostage.core.robot.speeds import Speed, as_speed, speed_order
from robostage.core.settings import Settings, setting
from robostage.train.experiments import select_experiments
from robostage.train.model.config import flow_steps_setting

type Controller = Literal["stock", "widened"]

WIDE_SPEEDS = select_experiments(["range_wide"])[0].speeds
NOISE_HELP = "A slowly changing push on the hand, mostly sideways: its standard deviation, in the units of an action."
NAME_HELP = "A name for a server's policy, which one that is not ours must be given."
_DELAY_HELP = "Steps that the old chunk runs on while the policy computes a new one."
_RTC_HELP = "With a delay, join chunks by real-time chunking."
_ENV_ARGS_HELP = "For a gym: task, the arguments of gymnasium.make, as a JSON object."
_PROMPT_HELP = "For a gym: task, its text. Default: the policy's only one, else the environment's."
_MAX_DEFAULT_WORKERS = 16
_RETIMING_CHANGES = ("action_limit", "gripper_dwell", "catch_up")


def with_1x(speeds: Iterable[Speed | str]) -> tuple[Speed, ...]:
    """`speeds` in order and each once, with the 1x that realised speed is measured against."""
    return tuple(sorted({1.0, *map(as_speed, speeds)}, key=speed_order))


def worker_count(workers: int | None) -> int:
    if workers is not None and workers < 0:
        raise SettingsError(f"--workers is {workers}.", "It must be 0 or more.")
    return min(usable_cores(), _MAX_DEFAULT_WORKERS) if workers is None else workers


@dataclass(frozen=True)
class ReplaySettings(Settings):
    """Every scheme is replayed on every controller at every speed."""

    speeds: tuple[float, ...] = setting(WIDE_SPEEDS, "1 is always added.")
    controllers: tuple[Controller, ...] = setting(
        (), "stock, widened or both.", flags=["--controller"], shown_default="stock for LIBERO, else widened"
    )
    schemes: tuple[Scheme, ...] = setting(("anchored",), "anchored, the published blocks, or both.", flags=["--scheme"])
    # Any of `action_limit`, `gripper_dwell` and `catch_up`, in place of those recommended for the controller.
    changes: Mapping[str, Any] = field(default_factory=dict)
    episodes: tuple[int, ...] | None = setting(None, "Only these, such as 0-9 15.", flag_type=EpisodeList())
    action_column: str | None = setting(None, "The actions, if they have no usual name.")
    seed: int = setting(0, "For the offsets of blocks.", at_least=0)
    libero_assets: str | None = None  # LIBERO's assets folder, if it is not where LIBERO puts it

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "speeds", with_1x(self.speeds))
        self.require("schemes", bool(self.schemes), "anchored, blocks or both")
        for name in self.changes:
            if name not in _RETIMING_CHANGES:
                raise SettingsError(f"Replay cannot change {name!r}.", choices_hint(name, _RETIMING_CHANGES))
        RetimeSettings(**self.changes)  # checks their values

    def retiming(self, controller: str, scheme: str) -> RetimeSettings:
        recommended = RetimeSettings.for_controller(controller, scheme=scheme, **self.changes)
        return RetimeSettings("blocks") if scheme == "blocks" else recommended


@dataclass(frozen=True)
class SearchSettings(Settings):
    """The search for a speed profile."""

    replays: int = setting(24, "Demonstrations of each task that are replayed.", at_least=2, at_most=1000)
    replan_steps: int = setting(5, "Steps after which a replay steers back to the path, as a policy would.", at_least=1)
    risk: float = setting(0.05, "The share of replays that the speed-up may cause to fail.", above=0, at_most=0.5)
    aim_error: float = setting(0.1, "How far off each plan is, as a share of its motion.", at_least=0, at_most=1)
    libero_assets: str | None = None  # LIBERO's assets folder, if it is not where LIBERO puts it


@dataclass(frozen=True)
class EvalSettings(Settings):
    """A closed-loop evaluation. The defaults are LIBERO's protocol, and None follows the checkpoint."""

    tasks: tuple[str, ...] | None = setting(
        None,
        "Such as lift, libero_10, libero_10:2 or gym:gym_pusht/PushT-v0.",
        flags=["--tasks", "--task", "--suite"],
        shown_default="those that the policy was trained on",
    )
    speeds: tuple[Speed, ...] | None = setting(
        None,
        "Numbers, auto, or auto:3 for up to 3x. 1 is always added.",
        flag_type=SpeedList(),
        shown_default="the run's eval speeds",
    )
    starts: int = setting(
        50, "Episodes for each task and speed.", flags=["--starts", "--episodes"], at_least=1, at_most=100_000
    )
    controller: Controller | None = setting(None, "The action range, ±1 or ±5.", shown_default="the checkpoint's")
    seed: int = setting(7, "Decides the starts and the policy's noise.", at_least=0)
    replan_steps: int = setting(5, "Actions of each chunk that run before the policy looks again.", at_least=1)
    max_steps: int | None = setting(None, "The step cap at 1x.", shown_default="each task's own", at_least=1)
    image_size: int | None = setting(
        None, "Pixels a side.", shown_default="256 for LIBERO, else the training data's", at_least=16, at_most=2048
    )
    videos: int = setting(1, "Starts to save as video, for each task and speed.", at_least=0)
    tag: str = setting("", "A name that keeps these results apart from others of the same checkpoint.")
    libero_assets: str | None = None  # LIBERO's assets folder, if it is not where LIBERO puts it
    delay_steps: int = setting(0, _DELAY_HELP, at_least=0)
    rtc: bool = setting(True, _RTC_HELP)
    loop: Literal["fast", "robosuite"] = setting(
        "fast", "What steps LIBERO: our controller, or for a benchmark score robosuite's own, slower loop."
    )
    flow_steps: int | None = flow_steps_setting()
    env_args: str = setting("", _ENV_ARGS_HELP)
    prompt: str = setting("", _PROMPT_HELP)
    resample_chunks: bool = setting(False, "Tell the policy 1x, and retime its chunks to each speed.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("delay_steps", self.delay_steps <= self.replan_steps, "no more than --replan-steps")
        if self.speeds is not None:
            object.__setattr__(self, "speeds", with_1x(self.speeds))
        self.require("tasks", self.tasks != (), "at least one task")
        self.require("tag", bool(re.fullmatch(r"[\w.-]{0,64}", self.tag)), "up to 64 letters, digits, dots and dashes")

    @property
    def step_cap(self) -> int | None:
        return self.max_steps


@dataclass(frozen=True)
class RolloutSettings(Settings):
    """Tasks take turns, then speeds. A rollout does not depend on how many starts there are."""

    tasks: tuple[str, ...] | None = setting(
        None, "Such as lift, libero_10:2 or gym:<id>.", flags=["--tasks", "--task"], shown_default="those of the policy"
    )
    starts: int = setting(50, "Starts for each task. Raise it to extend a dataset.", at_least=1, at_most=100_000)
    repeats: int = setting(1, "Rollouts from each start.", at_least=1, at_most=1000)
    first_start: int = setting(0, "Leave out the starts before this one, which evaluation may use.", at_least=0)
    speeds: tuple[Speed, ...] = setting(
        (1.0,), "Commanded in turn, one a start: numbers, or auto.", flag_type=SpeedList()
    )
    noise: float = setting(0.0, NOISE_HELP, at_least=0, at_most=1)
    seed: int = setting(1000, "Decides the starts and all noise.", at_least=0)
    steps: int | None = setting(
        None,
        "The length of every rollout, at 1x or faster.",
        at_least=2,
        at_most=10_000,
        shown_default="the task's cap",
    )
    replan_steps: int = setting(5, "Actions of each chunk that run before the policy looks again.", at_least=1)
    image_size: int | None = setting(None, "Pixels a side.", at_least=16, at_most=1024, shown_default="as evaluated")
    video: bool = setting(True, "Store H.264 video, or lossless PNGs.")
    libero_assets: str | None = None  # LIBERO's assets folder, if it is not where LIBERO puts it
    flow_steps: int | None = flow_steps_setting()
    env_args: str = setting("", _ENV_ARGS_HELP)
    prompt: str = setting("", _PROMPT_HELP)
    delay_steps: int = setting(0, _DELAY_HELP, at_least=0)
    rtc: bool = setting(True, _RTC_HELP)
    corrections: bool = setting(False, "Let the scripted expert take over when the policy goes wrong, and finish.")

    # A recording is always made on the policy's own controller.
    controller = None
    loop = "fast"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("tasks", self.tasks != (), "at least one task")
        self.require("speeds", bool(self.speeds), "at least one speed")
        object.__setattr__(self, "speeds", tuple(map(as_speed, self.speeds)))
        self.require("delay_steps", self.delay_steps <= self.replan_steps, "no more than --replan-steps")

    @property
    def step_cap(self) -> int | None:
        return self.steps


@dataclass(frozen=True)
class RunSelection(Settings):
    """Which of the runs under a project root to take."""

    only: tuple[str, ...] | None = setting(None, "Experiments, or runs by name.", shown_default="all")
    exclude: tuple[str, ...] | None = setting(None, "Experiments or runs to leave out.")
    train_config: str | None = setting(None, "Only the runs of this preset, config file or study file.")


@dataclass(frozen=True)
class ReportSettings(RunSelection):
    """What the report covers."""

    all_steps: bool = setting(False, "Show every evaluated step of a run, not only the newest.")
    clip_speeds: tuple[Speed, ...] | None = setting(
        None, "The speeds to play side by side.", flag_type=SpeedList(), shown_default="all"
    )
    gif: bool = setting(False, "Also write each clip as a GIF, for pages that play no video.")
    charts: tuple[Literal["pdf", "svg"], ...] = setting((), "Also write each chart as pdf, svg or both, for a paper.")
    trials: tuple[str, ...] = setting((), "Rollouts on a real robot, once `robostage review` has marked them.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.clip_speeds is not None:
            object.__setattr__(self, "clip_speeds", tuple(map(as_speed, self.clip_speeds)))
