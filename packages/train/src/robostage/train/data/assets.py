"""Statistics on disk: computed once, and never used for data that they were not made from.

`norm_stats.json` has openpi's layout and no room for more, so `provenance.json` beside it says where it came from.
"""

import dataclasses
import itertools
from pathlib import Path
from typing import Any

import numpy as np

from robostage.core.errors import DatasetError
from robostage.core.files import read_json, write_json
from robostage.core.fingerprints import differences, fingerprint
from robostage.core.outputs import check_version
from robostage.core.progress import say
from robostage.core.robot.matching import range_difference
from robostage.core.robot.names import read_name
from robostage.core.robot.speeds import Speed
from robostage.train.data import points
from robostage.train.data.config import DataConfig
from robostage.train.data.demonstrations import Demonstration, Demonstrations, read_each
from robostage.train.data.profiles import examples_fingerprint, retimer_for
from robostage.train.data.statistics import ColumnStatistics, Statistics

_PROVENANCE_FILE = "provenance.json"
_PROVENANCE_VERSION = 1
_DEFAULT_ASSET = "default"
_RELATIVE_CHUNKS = 10_000  # behind the statistics of relative actions, over all speeds
_DEFAULT_CHUNK_STEPS = 50
_STILL_SHARE, _TREMOR_STEPS = 0.02, 12


def statistics_path(project_root: str | Path, config_name: str, config: DataConfig) -> Path:
    return Path(project_root) / "assets" / config_name / (config.asset_id or _DEFAULT_ASSET) / "norm_stats.json"


def compute_statistics(demos: Demonstrations) -> Statistics:
    """Exact statistics over every episode, held-out ones included. Decodes no image."""
    key = fingerprint(_origin(demos))
    if key not in demos.memo:
        states = np.concatenate([episode.states for episode in demos.episodes])
        tracks = _track_statistics(demos) if demos.config.include_track_targets else None
        demos.memo[key] = Statistics(_state_statistics(demos, states), _action_statistics(demos), tracks)
    return demos.memo[key]


def usable_statistics(demos: Demonstrations, path: Path) -> Statistics | None:
    """The statistics at `path`, unless they are absent or were made from other data."""
    if not path.exists():
        return None
    saved = Statistics.load(path)
    if changes := _changes(demos, saved, path):
        say(f"Not using {path}, which was made from other data or settings ({'; '.join(changes)}).")
        return None
    return _fitted(demos, saved, path)


def ensure_statistics(demos: Demonstrations, path: str | Path, force: bool = False) -> Statistics:
    """The statistics at `path`, written first if they are absent, were made from other data, or `force` is set."""
    path = Path(path)
    if not force and (saved := usable_statistics(demos, path)):
        return saved
    statistics = compute_statistics(demos)
    # The record goes first and keeps its older entries, so whichever file a crash leaves is still accounted for.
    made_from = {**_read_provenance(path, tolerant=force), statistics.fingerprint(): _origin(demos)}
    write_json(path.with_name(_PROVENANCE_FILE), {"version": _PROVENANCE_VERSION, "made_from": made_from})
    statistics.save(path)
    say(f"Wrote the statistics of {demos.frame_count} frames to {path}")
    return statistics


def require_statistics(demos: Demonstrations, path: str | Path) -> Statistics:
    """The statistics at `path`, or an error if they are absent or were made from other data."""
    path = Path(path)
    remedy = "Make them with `robostage train norm-stats`, or with `robostage train ablate --stage norm`."
    if not path.exists():
        raise DatasetError(f"There are no statistics at {path}.", remedy)
    saved = Statistics.load(path)
    if changes := _changes(demos, saved, path):
        raise DatasetError(f"{path} was made from other data or settings ({'; '.join(changes)}).", remedy)
    return _fitted(demos, saved, path)


def _state_statistics(demos: Demonstrations, states: np.ndarray) -> ColumnStatistics:
    """A joint that never moved gets the others' usual range, or one count of its encoder would cross every bin."""
    statistics, still = ColumnStatistics.of(states), _still_states(demos)
    least_spans = np.zeros(statistics.width)
    if still:
        least_spans[still] = np.median(np.delete(statistics.q99 - statistics.q01, still))
    return statistics.widened(least_spans)


def _still_states(demos: Demonstrations) -> list[int]:
    """The state's numbers that cover only a few of their own steps, and far less than the others do."""
    robot, states = demos.config.robot, demos.recording().states
    spans = np.ptp(states, axis=0)
    if robot is None or demos.config.query_points or not spans.any():
        return []
    switches = {robot.motions[column].follows for column in (*robot.gripper_columns, *robot.columns_of("flag"))}
    switches |= {place for place, name in enumerate(robot.state_names) if read_name(name)[1] in ("gripper", "flag")}
    still = []
    for place in np.flatnonzero(spans < _STILL_SHARE * np.median(spans[spans > 0])).tolist():
        steps = np.abs(np.diff(states[:, place]))
        if not spans[place] or (place not in switches and spans[place] <= _TREMOR_STEPS * np.median(steps[steps > 0])):
            still.append(place)
    return still


def _action_statistics(demos: Demonstrations) -> ColumnStatistics:
    config = demos.config
    if config.relative_actions:
        actions = _relative_actions(demos)
    elif config.statistics_speeds:
        actions = _retimed_actions(demos)
    else:
        actions = np.concatenate([episode.actions for episode in demos.episodes])
    return ColumnStatistics.of(actions).covering(actions)


def _relative_actions(demos: Demonstrations) -> np.ndarray:
    """The steps of evenly spread chunks, retimed and then measured from each chunk's state."""
    config, pieces = demos.config, []
    assert config.robot is not None
    speeds: list[Speed] = [*sorted(config.statistics_speeds or (1.0,)), *config.automatic_speeds]
    stride, passed = -(-demos.frame_count * len(speeds) // _RELATIVE_CHUNKS), 0
    for episode in demos.episodes:
        frames = range(-passed % stride, len(episode.actions), stride)
        passed += len(episode.actions)
        if not frames:
            continue
        retimers = {speed: retimer_for(demos, episode, speed) for speed in speeds}
        for frame, speed in itertools.product(frames, speeds):
            chunk = retimers[speed].chunk(frame, speed, config.chunk_steps or _DEFAULT_CHUNK_STEPS, episode.number)
            pieces.append(chunk.actions[chunk.valid] - config.robot.origins(episode.states[chunk.start]))
    return np.concatenate(pieces)


def _retimed_actions(demos: Demonstrations) -> np.ndarray:
    speeds: list[Speed] = [*sorted(demos.config.statistics_speeds), *demos.config.automatic_speeds]
    pieces = []
    for episode, speed in itertools.product(demos.episodes, speeds):
        for retimed in retimer_for(demos, episode, speed).whole(speed, episode.number):
            # A sample draws its frame and its speed evenly, so each frame counts once at each speed.
            steps = np.searchsorted(retimed.times, np.arange(round(retimed.times[-1])) + 0.5, side="right") - 1
            pieces.append(retimed.actions[steps])
    return np.concatenate(pieces)


def _track_statistics(demos: Demonstrations) -> ColumnStatistics:
    def read(episode: Demonstration) -> np.ndarray:
        return points.sample_displacements(demos.handle(episode.number), episode.states)

    return ColumnStatistics.of(np.concatenate(read_each("Reading tracks", read, demos.episodes)))


def _origin(demos: Demonstrations) -> dict[str, Any]:
    """All that the statistics depend on."""
    config = demos.config
    speeds = sorted(config.statistics_speeds)
    origin: dict[str, Any] = {
        "episodes": len(demos.episodes),
        "frames": demos.frame_count,
        "states_and_actions": demos.columns_fingerprint(),
        "retiming": {"speeds": speeds, **_retiming(config)} if speeds else None,
    }
    if config.relative_actions and config.robot is not None:
        matching_state = {column: config.robot.matching_state[column] for column in config.robot.relative_columns}
        origin["relative"] = {"chunk_steps": config.chunk_steps, "columns": list(matching_state.items())}
    if sparse := _sparse_columns(demos):
        origin["sparse_columns"] = sparse
    extras = {
        "auto": speeds
        and config.max_speed
        and [config.max_speed, config.sample_settings()["auto"], examples_fingerprint(demos)],
        "still_states": _still_states(demos),
        "conversions": list(demos.conversions),
        "gaps": sum(len(episode.gaps) for episode in demos.episodes) if speeds or config.relative_actions else 0,
        "shifted": config.tracking_lag == 0 and config.relative_actions,
    }
    origin |= {name: value for name, value in extras.items() if value}
    if config.include_track_targets:
        origin["tracks"] = demos.source.fingerprint()
    return origin


def _retiming(config: DataConfig) -> dict[str, Any]:
    """The retiming's settings, without those that change nothing."""
    settings = dataclasses.asdict(config.retime_settings())
    parts = config.retime_settings().parts or ()
    if all(part.kind in ("delta", "binary_gripper") and not part.has_limits for part in parts):
        del settings["parts"]  # the action space and the gripper's columns say as much
    for part in settings.get("parts", ()):
        unset = [name for name in ("turn", "max_velocity", "max_acceleration") if part[name] is None]
        for name in ("unit", "open", "closed", *unset):
            del part[name]
    if settings["tracking_lag"] == 1:
        del settings["tracking_lag"]
    return settings


def _sparse_columns(demos: Demonstrations) -> list[int]:
    """The action's columns that are nearly always still."""
    if "sparse" not in demos.memo:
        actions = demos.recording().actions
        plain = ColumnStatistics.of(actions)
        covering = plain.covering(actions)
        demos.memo["sparse"] = np.flatnonzero((covering.q01 != plain.q01) | (covering.q99 != plain.q99)).tolist()
    return demos.memo["sparse"]


def _read_provenance(path: Path, tolerant: bool = False) -> dict[str, Any]:
    file = path.with_name(_PROVENANCE_FILE)
    try:
        record: Any = read_json(file) if file.exists() else {"version": _PROVENANCE_VERSION, "made_from": {}}
        check_version(file, record.get("version") if isinstance(record, dict) else None, _PROVENANCE_VERSION)
        if not isinstance(record.get("made_from"), dict):
            raise DatasetError(f"{file} is damaged.")
    except DatasetError as error:
        if tolerant:
            return {}
        raise DatasetError(error.problem, "Make the statistics again: `robostage train norm-stats --force`.") from None
    return record["made_from"]


def is_foreign(path: Path) -> bool:
    """Whether `path` holds statistics that another tool wrote."""
    return path.exists() and Statistics.load(path).fingerprint() not in _read_provenance(path)


def _changes(demos: Demonstrations, saved: Statistics, path: Path) -> list[str]:
    origin = _read_provenance(path).get(saved.fingerprint())
    if origin is None:
        _require_same_units(demos, _fitted(demos, saved, path), path)
        say(f"Using {path} as it is: another tool wrote or changed it, so the data behind it is unknown.")
        return []
    return differences(origin, _origin(demos))


def _require_same_units(demos: Demonstrations, saved: Statistics, path: Path) -> None:
    own = compute_statistics(demos)
    for name, ours, theirs in (("state", own.state, saved.state), ("action", own.actions, saved.actions)):
        if difference := range_difference((ours.q01, ours.q99), (theirs.q01, theirs.q99)):
            raise DatasetError(
                f"{path} is not for the robot or the units of {demos.source.path}: its {name} {difference}.",
                "Choose another --data.assets.asset-id, or replace it with `robostage train norm-stats --force`.",
            )


def _fitted(demos: Demonstrations, saved: Statistics, path: Path) -> Statistics:
    """`saved` at the data's own widths, or an error if it cannot describe this data."""
    state, actions = saved.state.trimmed(demos.state_dim), saved.actions.trimmed(demos.action_dim)
    widths = [("state", state.width, demos.state_dim), ("actions", actions.width, demos.action_dim)]
    if demos.config.include_track_targets:
        widths.append(("track_targets", saved.track_targets.width if saved.track_targets else 0, demos.state_dim))
    for name, found, wanted in widths:
        if found != wanted:
            raise DatasetError(
                f"{path} has {found} columns for `{name}`, and {demos.source.path} has {wanted}.",
                "Choose another --data.assets.asset-id, or replace them with `robostage train norm-stats --force`.",
            )
    return Statistics(state, actions, saved.track_targets)
