"""What to train on, and how its samples are made."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from robostage.core.cli import EpisodeList, LastOnly, SpeedList, ValueList
from robostage.core.errors import SettingsError
from robostage.core.fingerprints import to_jsonable
from robostage.core.labels.settings import LeftOut, Selection, labels_setting, leave_out_setting
from robostage.core.retime.settings import (
    RECOMMENDED_CATCH_UP,
    RECOMMENDED_DWELL,
    STOCK_ACTION_LIMIT,
    ProfileSettings,
    RetimeSettings,
)
from robostage.core.robot.description import Robot
from robostage.core.robot.speeds import (
    AUTO,
    FASTEST,
    LONGEST_LAG,
    SLOWEST,
    USUAL_CEILING,
    Auto,
    Speed,
    as_speed,
    draw_speed,
    far_speed_warning,
    spell_speed,
    spell_speeds,
)
from robostage.core.settings import Settings, setting

type ImageResize = Literal["robostage", "openpi", "lerobot", "lerobot_0.4"]

# The key of each camera in a request, in the order of `DataConfig.cameras`.
IMAGE_KEYS = ("observation/image", "observation/wrist_image", "observation/right_wrist_image")
MAX_CAMERAS = len(IMAGE_KEYS)
ONE_DATASET = LastOnly("To train on several datasets, give the others with --data.extra-repo-ids.")

_SPLIT_SEED = 42
_MOST_DATASETS = 10
_SPEED_DECIMALS = 2  # of a speed drawn from a range, so that the prompt spells it exactly and briefly
# These say where things are kept and how fast they load, or only help to settle other settings. They change no sample.
_INCIDENTAL = ("repo_id", "extra_repo_ids", "asset_id", "cache_mb", "robot_file", "limits_only_deltas", "labels")


class _ColumnsOrNone(ValueList):
    def convert(self, value: Any, param: Any, ctx: Any) -> tuple[Any, ...]:
        return () if str(value).lower() == "none" else super().convert(value, param, ctx)


@dataclass(frozen=True)
class DataConfig(Settings):
    """The data side of a run. `Demonstrations.open` fills in from the dataset what is left at None."""

    flag_prefix = "data."
    repo_id: str | None = setting(
        None, "The dataset's path.", flag_type=ONE_DATASET, shown_default="the bundled sample"
    )
    asset_id: str | None = setting(
        None, "The folder under assets/<config>/ that holds the statistics.", flags=["--data.assets.asset-id"]
    )
    episodes: tuple[int, ...] | None = setting(None, "Use only these, such as 0-39 45.", flag_type=EpisodeList())
    state_column: str | None = setting(None, "The robot's state, if it has no usual name.")
    action_column: str | None = setting(None, "The actions, if they have no usual name.")
    cameras: tuple[str, ...] | None = setting(None, "Up to three cameras, the main view first.")
    default_prompt: str | None = setting(None, "The prompt of episodes that have no task text.")
    action_space: Literal["delta", "absolute"] | None = setting(None, "Needed where the data does not make it clear.")
    gripper_columns: tuple[int, ...] | None = setting(
        None, "Places in an action, from 0, of its grippers; or none.", flag_type=_ColumnsOrNone(int)
    )
    online_sliding_speeds: tuple[float, ...] = setting(
        (),
        "The speeds that samples draw from, and perhaps auto. With none, nothing is retimed.",
        flag_type=SpeedList(),
        at_least=SLOWEST,
        at_most=FASTEST,
    )
    retime_scheme: Literal["anchored", "blocks"] = setting("anchored", "Ours (anchored), or the published one.")
    action_limit: float | None = setting(None, "Slow down where a retimed motion would exceed this.", above=0)
    gripper_dwell: int = setting(
        RECOMMENDED_DWELL, "Source steps after a gripper switch that run no faster than 1x.", at_least=0, at_most=10**6
    )
    catch_up: float = setting(
        RECOMMENDED_CATCH_UP,
        "How much faster free motion may go to win back the dwell: 0.25 allows 25%.",
        at_least=0,
        at_most=100,
    )
    shared_prefix: bool = setting(False, "With modulation, train on a chunk at every speed from one prefix pass.")
    norm_source: Literal["1x", "retimed"] = setting(
        "1x",
        "The actions that statistics come from.",
        flags=["--data.norm-source", "--norm-source"],
        shown_default="1x",
    )
    norm_speeds: tuple[float, ...] | None = setting(
        None, "The speeds of retimed statistics, if not the run's own.", at_least=SLOWEST, at_most=FASTEST
    )
    held_out_share: float | None = setting(
        None,
        "The share of episodes kept out of training; 0 keeps none out.",
        at_least=0,
        below=1,
        shown_default="0.02, or four episodes up to 0.15",
    )
    augment: bool = setting(True, "Crop, rotate and recolour training images.", shown_default="on")
    query_points: bool = False
    """The current image points replace the robot's state, as in all three track stages."""
    include_track_targets: bool = False
    """Where those points move is a second target."""
    cache_mb: int = setting(2048, "Memory for the resized frames of a small dataset.", at_least=0, shown_default="2048")
    exclude_episodes: tuple[int, ...] = setting(
        (), "Leave these out, such as damaged ones. A run can be resumed with more of them.", flag_type=EpisodeList()
    )
    speed_range: tuple[float, ...] | None = setting(
        None, "Draw speeds from anywhere between these two, in place of a set.", at_least=SLOWEST, at_most=FASTEST
    )
    relative_actions: bool | None = setting(
        None,
        "Learn each target less the state at its chunk's start.",
        shown_default="on where the state follows targets",
    )
    state_dims: tuple[str, ...] | None = setting(None, "Keep these of the state: names, patterns or ranges like 0-6.")
    action_dims: tuple[str, ...] | None = setting(None, "Keep these of the action, likewise.")
    robot_file: str | None = setting(
        None, "A TOML file that describes the robot.", shown_default="the dataset's robot.toml"
    )
    tasks: tuple[str, ...] | None = setting(None, "Use only episodes whose task has one of these texts in it.")
    extra_repo_ids: tuple[str, ...] = setting((), "More datasets of the same robot.")
    weights: tuple[float, ...] = setting(
        (),
        "Each dataset's share of the samples, such as 2 1.",
        at_least=1e-9,
        at_most=1e9,
        shown_default="by their frames",
    )
    split_seed: int | None = setting(None, "Decides the held-out episodes.", at_least=0, shown_default=str(_SPLIT_SEED))
    tracking_lag: float | None = setting(
        None, "Steps that the robot takes to reach a target.", at_least=0, at_most=LONGEST_LAG, shown_default="measured"
    )
    robot: Robot | None = None
    """What `Demonstrations.open` concluded."""
    chunk_steps: int | None = setting(None, at_least=1)
    """The horizon that statistics of relative actions cover. A `TrainConfig` sets it to its model's."""
    limits_only_deltas: bool = False
    """Whether an `action_limit` of 1 is the range of LIBERO's controller, which does not hold for targets."""
    statistics_from: Literal["base", "data"] | None = setting(
        None,
        "Normalise with the statistics of the checkpoint that the run starts from, or with the dataset's.",
        shown_default="those of a published policy for this robot, else the dataset's",
    )
    image_resize: ImageResize = "robostage"
    """Whose way of fitting a frame to the model's square the weights were trained with."""
    prompt_state_width: int = setting(0, at_least=0, at_most=1024)
    """The prompt's state is padded with zeros to this many numbers, as lerobot did before its version 0.5."""
    joint_velocities: bool = False
    """Whether the deltas are velocities of the joints. They add up over time as other deltas do."""
    relative_fingers: bool = setting(False, "With relative actions, make a hand's fingers relative too.")
    max_speed: float | None = setting(
        None,
        "Also learn the speed auto, under every ceiling up to this one.",
        above=1,
        at_most=FASTEST,
        shown_default=f"{USUAL_CEILING:g} where auto is among the speeds",
    )
    auto: ProfileSettings = setting(ProfileSettings())
    labels: str | None = labels_setting()
    leave_out: tuple[LeftOut, ...] = leave_out_setting("faults", "failures")
    selection: Selection | None = None
    """What `Demonstrations.open` made of the labels and the checks. A run that has begun keeps its own."""

    def __post_init__(self) -> None:
        self._take_auto_from_the_speeds()
        super().__post_init__()
        if self.max_speed is None:
            self.require(
                "max_speed", self.auto == ProfileSettings(), "given, or auto be a speed, for the --data.auto flags"
            )
        else:
            self.require("shared_prefix", not self.shared_prefix, "off to learn the speed auto")
            self.require("retime_scheme", self.retime_scheme == "anchored", "anchored to learn the speed auto")
        for name in ("online_sliding_speeds", "norm_speeds", "cameras"):
            values = getattr(self, name) or ()
            self.require(name, len(set(values)) == len(values), "a list that has nothing more than once")
        self.require("cameras", len(self.cameras or ()) <= MAX_CAMERAS, f"up to {MAX_CAMERAS} names")
        is_name = self.asset_id is None or {"", ".", ".."}.isdisjoint(self.asset_id.split("/"))
        self.require("asset_id", is_name, "a name, not a path")
        if self.speed_range is not None:
            self._check_range(self.speed_range)
        datasets = 1 + len(self.extra_repo_ids)
        self.require("extra_repo_ids", datasets <= _MOST_DATASETS, f"up to {_MOST_DATASETS - 1} paths")
        self.require("weights", len(self.weights) in (0, datasets), f"one number for each dataset, so {datasets}")
        for name in ("state_dims", "action_dims", "tasks"):
            self.require(name, getattr(self, name) != (), "at least one")
        for name in ("relative_actions", "state_dims", "action_dims", "extra_repo_ids") if self.query_points else ():
            self.require(name, not getattr(self, name), "left out in the track configs")
        if self.include_track_targets and not self.query_points:
            raise SettingsError("Track targets need the query points as the state.", "Set query_points too.")
        if self.shared_prefix and self.retime_scheme == "blocks":
            raise SettingsError(
                "A shared prefix needs one frame that is valid at every speed, and the blocks scheme has none.",
                "Use --data.retime-scheme anchored, or drop --data.shared-prefix.",
            )

    def _take_auto_from_the_speeds(self) -> None:
        given = self.online_sliding_speeds if isinstance(self.online_sliding_speeds, list | tuple) else ()
        if automatic := [each for each in given if str(each).lower().startswith(AUTO)]:
            ceilings = [speed.ceiling for speed in map(as_speed, automatic) if isinstance(speed, Auto)]
            highest = max(filter(None, ceilings), default=self.max_speed or USUAL_CEILING)
            object.__setattr__(self, "max_speed", highest)
            object.__setattr__(self, "online_sliding_speeds", tuple(each for each in given if each not in automatic))

    def _check_range(self, ends: tuple[float, ...]) -> None:
        self.require("speed_range", len(ends) == 2 and ends[0] < ends[1], "the slowest and the fastest, such as 0.5 2")
        self.require("speed_range", not self.online_sliding_speeds, "left out beside --data.online-sliding-speeds")
        needs_set = self.shared_prefix or self.retime_scheme == "blocks"
        self.require(
            "speed_range", not needs_set, "left out with a shared prefix or blocks, which need a set of speeds"
        )

    @property
    def excluded(self) -> set[int]:
        """The episodes that the flags, the labels or the checks leave out."""
        return {*self.exclude_episodes, *(self.selection.left_out if self.selection else ())}

    def first_row(self, number: int) -> int:
        """The dataset's row at which an episode starts once it is trimmed."""
        return next((start for own, start, _ in (self.selection or Selection()).trims if own == number), 0)

    @property
    def state_key(self) -> str:
        """Where a request has the state."""
        return "observation/query_state" if self.query_points else "observation/state"

    @property
    def retimes(self) -> bool:
        return bool(self.online_sliding_speeds or self.speed_range or self.max_speed)

    @property
    def speeds(self) -> tuple[float, ...]:
        """The speeds that samples have: just 1 when nothing is retimed. Of a range, its ends and any 1 between them."""
        if self.speed_range is None:
            return self.online_sliding_speeds or (1.0,)
        slowest, fastest = self.speed_range
        return tuple(sorted({slowest, min(max(1.0, slowest), fastest), fastest}))

    def speed_at(self, share: float) -> float:
        """The speed of a sample that drew `share`, from 0 up to 1. A range is even in the logarithm of the speed."""
        if self.speed_range is None:
            return self.speeds[int(share * len(self.speeds))]
        slowest, fastest = self.speed_range
        return min(max(round(slowest * (fastest / slowest) ** share, _SPEED_DECIMALS), slowest), fastest)

    def draw_speed(self, share: float) -> Speed:
        return draw_speed(share, self.speed_at, self.max_speed)

    @property
    def automatic_speeds(self) -> tuple[Auto, ...]:
        return (Auto(self.max_speed),) if self.max_speed else ()

    def describe_speeds(self) -> str:
        automatic = "".join(f" and {spell_speed(speed)}" for speed in self.automatic_speeds)
        return spell_speeds(self.speeds, self.speed_range is not None) + automatic

    def speed_warning(self, speed: float) -> str | None:
        """Why a policy trained on this data may miss `speed`, if that is far from every speed it has seen."""
        return far_speed_warning(speed, self.speeds, self.speed_range is not None)

    @property
    def statistics_speeds(self) -> tuple[float, ...]:
        """The speeds that the action statistics come from. Empty means the data as it is."""
        if self.norm_source == "1x" and not self.relative_actions:
            return ()
        return self.norm_speeds or (self.speeds if self.retimes else ())

    @property
    def held_out_seed(self) -> int:
        return _SPLIT_SEED if self.split_seed is None else self.split_seed

    def retime_settings(self) -> RetimeSettings:
        """How to retime, once `Demonstrations.open` has settled the action space and the gripper columns."""
        if self.action_space is None or self.gripper_columns is None:
            # Only 1x is allowed then, and these settings copy the actions and pad with the last.
            return RetimeSettings(action_space="absolute", gripper_columns=(), switch_threshold=0)
        meaning = RetimeSettings(action_space=self.action_space, gripper_columns=self.gripper_columns)
        if self.robot is not None and self.robot.parts:
            meaning = replace(meaning, parts=self.robot.parts)
        lag = 1 if self.tracking_lag is None else self.tracking_lag
        if not (self.retimes or self.statistics_speeds):
            return replace(meaning, tracking_lag=min(lag, 1))
        limits = {name: getattr(self, name) for name in ("action_limit", "gripper_dwell", "catch_up")}
        return replace(meaning, scheme=self.retime_scheme, tracking_lag=lag, **limits)

    @property
    def has_inherited_limit(self) -> bool:
        """Whether the limit is that of LIBERO's deltas, and was not chosen with targets in mind."""
        return self.action_limit == STOCK_ACTION_LIMIT and (self.limits_only_deltas or self.action_space is None)

    def sample_settings(self) -> dict[str, Any]:
        """The settings that decide what the samples are, for comparing two runs."""
        settings = {name: value for name, value in self.to_dict().items() if name not in _INCIDENTAL}
        del settings["auto"]["profile"]  # it counts by its content, so it may move
        return settings | {"robot": to_jsonable(self.robot.meaning()) if self.robot and self.robot.parts else None}
