"""The numbers in a dataset's columns: reading them, naming them, and choosing among them."""

from collections.abc import Sequence

import numpy as np

from robostage.core.episodes import Episode, EpisodeSource
from robostage.core.errors import DatasetError, SettingsError
from robostage.core.robot.columns import Columns
from robostage.preprocess.reading.state_names import are_informative


def read_numbers(episode: Episode, column: str) -> np.ndarray:
    values, width = episode.column(column), episode.source.width(column)
    if values.dtype.kind not in "biuf" or values.size != episode.length * width:
        raise DatasetError(
            f"In {episode}, column {column!r} is {values.dtype} {values.shape}, not {width} numbers a step.",
            "Name another column, or export that episode again.",
        )
    return values.reshape(episode.length, -1).astype(np.float64)


def read_state(episode: Episode, columns: Sequence[str], dims: Sequence[int] | None) -> np.ndarray:
    if not episode.length:
        raise DatasetError(f"There are no steps in {episode}.", "Export that episode again.")
    raw = np.concatenate([read_numbers(episode, name) for name in columns], axis=1)
    return raw if dims is None else raw[:, list(dims)]


def require_finite(values: np.ndarray, episode: Episode, column: str) -> np.ndarray:
    steps = np.flatnonzero(~np.isfinite(values).all(axis=1))
    if len(steps):
        raise DatasetError(
            f"In {episode}, column {column!r} is NaN or infinite at step {steps[0]} ({len(steps)} in all).",
            "Repair that episode in the source.",
        )
    return values


def own_names(source: EpisodeSource, columns: Sequence[str], dims: Sequence[int] | None) -> list[str]:
    """What the dataset calls each chosen number of the joined `columns`. A number that it does not name gets ""."""
    names = [(column, place, name) for column in columns for place, name in enumerate(_names_in(source, column))]
    labels = [name for _, _, name in names]
    if len(columns) > 1 and (not all(labels) or len(set(labels)) < len(labels)):
        labels = [f"{column} {name or place}" for column, place, name in names]
    return labels if dims is None else [labels[dim] for dim in dims]


def choose_dims(
    source: EpisodeSource, columns: Sequence[str], words: Sequence[int | str] | None
) -> tuple[int, ...] | None:
    """The places in the joined `columns` that --state-dims chooses."""
    if words is None:
        return None
    joined = _joined(source, columns)
    try:
        places = joined.places(map(str, words), "--state-dims")
    except SettingsError as error:
        problem = f"The state of {source.path} has {len(joined.dims)} numbers, and {error.problem}"
        raise SettingsError(problem, error.remedy) from None
    # Plain numbers are taken as they are given, so one of them may be repeated.
    return tuple(map(int, words)) if all(isinstance(word, int) for word in words) else places


def _names_in(source: EpisodeSource, column: str) -> list[str]:
    """The dataset's own names. Where it has only placeholders, GR00T's groups stand in, as in "left_arm 0"."""
    names, width = source.names.get(column, ()), source.width(column)
    if len(names) == width and are_informative(names):
        return list(names)
    grouped = {
        place: f"{group} {number}" if len(places) > 1 else group
        for group, places in Columns.of(source, column, "state").groups.items()
        for number, place in enumerate(places)
    }
    return [grouped.get(place, "") for place in range(width)]


def _joined(source: EpisodeSource, columns: Sequence[str]) -> Columns:
    """`columns` side by side. A name that several of them use chooses its numbers in all of them."""
    names: list[str] = []
    groups: dict[str, tuple[int, ...]] = {}
    for column in columns:
        own = Columns.of(source, column, "state")
        groups |= {name: tuple(len(names) + place for place in places) for name, places in own.groups.items()}
        names += own.names or [""] * len(own.dims)
    for repeated in {name for name in names if name and names.count(name) > 1}:
        groups[repeated] = tuple(place for place, name in enumerate(names) if name == repeated)
    return Columns(tuple(range(len(names))), tuple(names) if any(names) else (), groups)
