"""What to train on, and how its samples are made."""

from dataclasses import dataclass
from typing import Any, Literal

from robostage.core.cli import EpisodeList, ValueList
from robostage.core.errors import SettingsError
from robostage.core.settings import Settings, setting
from robostage.train.retime.settings import FASTEST, RECOMMENDED_CATCH_UP, RECOMMENDED_DWELL, SLOWEST, RetimeSettings

MAX_CAMERAS = 3

# These say where things are kept and how fast they load. They change no sample.
_INCIDENTAL = ("repo_id", "asset_id", "cache_mb")


class _ColumnsOrNone(ValueList):
    def convert(self, value: Any, param: Any, ctx: Any) -> tuple[Any, ...]:
        return () if str(value).lower() == "none" else super().convert(value, param, ctx)


@dataclass(frozen=True)
class DataConfig(Settings):
    """The data side of a run. `Demonstrations.open` fills in from the dataset what is left at None."""

    flag_prefix = "data."
    repo_id: str | None = setting(None, "The dataset's path.", shown_default="the bundled sample")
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
        None, "Places in an action, from 0, to copy and never blend; or none.", flag_type=_ColumnsOrNone(int)
    )
    online_sliding_speeds: tuple[float, ...] = setting(
        (), "The speeds that samples draw from. With none, nothing is retimed.", at_least=SLOWEST, at_most=FASTEST
    )
    retime_scheme: Literal["anchored", "blocks"] = setting("anchored", "Ours (anchored), or the published one.")
    action_limit: float | None = setting(None, "Slow down where a retimed motion would exceed this.", above=0)
    gripper_dwell: int = setting(
        RECOMMENDED_DWELL, "Source steps after a gripper switch that run no faster than 1x.", at_least=0
    )
    catch_up: float = setting(
        RECOMMENDED_CATCH_UP, "How much faster free motion may go to win back the dwell: 0.25 allows 25%.", at_least=0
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
    held_out_share: float = setting(
        0.02, "The share of episodes kept out of training; 0 keeps none out.", at_least=0, below=1, shown_default="0.02"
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

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("online_sliding_speeds", "norm_speeds", "cameras"):
            values = getattr(self, name) or ()
            self.require(name, len(set(values)) == len(values), "a list that has nothing more than once")
        self.require("cameras", len(self.cameras or ()) <= MAX_CAMERAS, f"up to {MAX_CAMERAS} names")
        is_name = self.asset_id is None or {"", ".", ".."}.isdisjoint(self.asset_id.split("/"))
        self.require("asset_id", is_name, "a name, not a path")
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
        return {name: value for name, value in self.to_dict().items() if name not in _INCIDENTAL}
