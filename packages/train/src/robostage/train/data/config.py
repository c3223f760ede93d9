"""What to train on, and how its samples are made."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from robostage.core.errors import SettingsError, choices_hint
from robostage.train.retime.settings import RECOMMENDED_CATCH_UP, RECOMMENDED_DWELL, RetimeSettings, check_speed

ACTION_SPACES = ("delta", "absolute")
SCHEMES = ("anchored", "blocks")
NORM_SOURCES = ("1x", "retimed")
MAX_CAMERAS = 3

# These say where things are kept and how fast they load. They change no sample.
_INCIDENTAL = ("repo_id", "asset_id", "cache_mb")


@dataclass(frozen=True)
class DataConfig:
    """The data side of a run. `Demonstrations.open` fills in from the dataset what is left at None.

    Attributes:
        repo_id: The dataset's path; None is the bundled sample.
        asset_id: The name of the folder that holds the statistics.
        episodes: The episodes to use; None is all.
        state_column, action_column, cameras: None takes the usual names. Cameras fill the model's views in order.
        default_prompt: The prompt of episodes that have no task text.
        action_space: "delta" or "absolute". Only LIBERO's conventions are recognised without being told.
        gripper_columns: The places in an action that are copied, never summed or blended; () is none.
        online_sliding_speeds: The speeds that samples draw from. Empty means that nothing is retimed.
        retime_scheme: "anchored", or the published "blocks".
        action_limit: Retiming slows down where a motion would exceed this; None is no limit.
        gripper_dwell: Source steps after a gripper switch that run no faster than 1x.
        catch_up: How much faster than commanded free motion may go, to win back the dwell: 0.25 allows 25%.
        shared_prefix: Give each sample a chunk at every speed, for a model with `modulation`.
        norm_source: Take the action statistics from the "1x" data, or from the "retimed" data.
        norm_speeds: The speeds of "retimed" statistics, where they are not the run's own.
        held_out_share: The share of episodes kept out of training: at least one episode, unless this is 0.
        augment: Crop, rotate and recolour training images.
        query_points: The current image points replace the robot's state, as in all three track stages.
        include_track_targets: Where those points move is a second target.
        cache_mb: The memory, in megabytes, for keeping the resized frames of a small dataset.
    """

    repo_id: str | None = None
    asset_id: str | None = None
    episodes: tuple[int, ...] | None = None
    state_column: str | None = None
    action_column: str | None = None
    cameras: tuple[str, ...] | None = None
    default_prompt: str | None = None
    action_space: Literal["delta", "absolute"] | None = None
    gripper_columns: tuple[int, ...] | None = None
    online_sliding_speeds: tuple[float, ...] = ()
    retime_scheme: Literal["anchored", "blocks"] = "anchored"
    action_limit: float | None = None
    gripper_dwell: int = RECOMMENDED_DWELL
    catch_up: float = RECOMMENDED_CATCH_UP
    shared_prefix: bool = False
    norm_source: Literal["1x", "retimed"] = "1x"
    norm_speeds: tuple[float, ...] | None = None
    held_out_share: float = 0.02
    augment: bool = True
    query_points: bool = False
    include_track_targets: bool = False
    cache_mb: int = 2048

    def __post_init__(self) -> None:
        for name in ("episodes", "cameras", "gripper_columns"):
            if (values := getattr(self, name)) is not None:
                object.__setattr__(self, name, tuple(values))
        for name in ("online_sliding_speeds", "norm_speeds"):
            if (values := getattr(self, name)) is not None:
                object.__setattr__(self, name, checked_speeds(values, _flag(name)))
        if self.repo_id is not None:
            object.__setattr__(self, "repo_id", str(self.repo_id))
        self._check_choice("retime_scheme", SCHEMES)
        self._check_choice("norm_source", NORM_SOURCES)
        if self.action_space is not None:
            self._check_choice("action_space", ACTION_SPACES)
        self._check("action_limit", self.action_limit is None or 0 < self.action_limit < math.inf, "above 0, or none")
        self._check("gripper_dwell", self.gripper_dwell >= 0, "0 or more steps")
        self._check("catch_up", 0 <= self.catch_up < math.inf, "0 or more")
        self._check("held_out_share", 0 <= self.held_out_share < 1, "at least 0 and below 1")
        self._check("cache_mb", self.cache_mb >= 0, "0 or more")
        cameras = self.cameras or ()
        self._check("cameras", len(set(cameras)) == len(cameras) <= MAX_CAMERAS, f"up to {MAX_CAMERAS} different names")
        if self.asset_id is not None:
            parts = self.asset_id.split("/")
            self._check("asset_id", all(part not in ("", ".", "..") for part in parts), "a name, not a path")
        if self.include_track_targets and not self.query_points:
            raise SettingsError("Track targets need the query points as the state.", "Set query_points too.")
        if self.shared_prefix and self.retime_scheme == "blocks":
            raise SettingsError(
                "A shared prefix needs one frame that is valid at every speed, and the blocks scheme has none.",
                "Use --data.retime-scheme anchored, or drop --data.shared-prefix.",
            )

    @property
    def speeds(self) -> tuple[float, ...]:
        """The speeds that samples have: just 1 when nothing is retimed."""
        return self.online_sliding_speeds or (1.0,)

    @property
    def statistics_speeds(self) -> tuple[float, ...]:
        """The speeds that the action statistics come from. Empty means the data as it is."""
        return (self.norm_speeds or self.online_sliding_speeds) if self.norm_source == "retimed" else ()

    def retime_settings(self) -> RetimeSettings:
        """How to retime, once `Demonstrations.open` has settled the action space and the gripper columns."""
        if self.action_space is None or self.gripper_columns is None:
            # Only 1x is allowed then, and these settings copy the actions and pad with the last.
            return RetimeSettings(action_space="absolute", gripper_columns=())
        if not (self.online_sliding_speeds or self.statistics_speeds):
            return RetimeSettings(action_space=self.action_space, gripper_columns=self.gripper_columns)
        return RetimeSettings(
            self.retime_scheme,
            self.action_space,
            self.gripper_columns,
            self.action_limit,
            self.gripper_dwell,
            self.catch_up,
        )

    def sample_settings(self) -> dict[str, Any]:
        """The settings that decide what the samples are, for comparing two runs."""
        return {name: value for name, value in dataclasses.asdict(self).items() if name not in _INCIDENTAL}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`, also after a trip through JSON."""
        unknown = sorted(set(values) - {field.name for field in dataclasses.fields(cls)})
        if unknown:
            raise SettingsError(
                f"These data settings are unknown: {', '.join(unknown)}.",
                "A newer robostage may have written them; upgrade this one.",
            )
        return cls(**values)

    def _check(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise SettingsError(f"{_flag(name)} is {getattr(self, name)!r}.", f"It must be {wanted}.")

    def _check_choice(self, name: str, choices: tuple[str, ...]) -> None:
        value = getattr(self, name)
        if value not in choices:
            raise SettingsError(f"{_flag(name)} is {value!r}.", choices_hint(str(value), choices))


def checked_speeds(speeds: Any, flag: str) -> tuple[float, ...]:
    """`speeds` as floats, or an error that names `flag`."""
    values = tuple(float(speed) for speed in speeds)
    for speed in values:
        try:
            check_speed(speed)
        except SettingsError as error:
            raise SettingsError(f"{flag}: {error.problem}", error.remedy) from None
        if values.count(speed) > 1:
            raise SettingsError(f"{flag} lists the speed {speed:g} more than once.", "List each speed once.")
    return values


def _flag(name: str) -> str:
    return "--data.assets.asset-id" if name == "asset_id" else f"--data.{name.replace('_', '-')}"
