"""Each rollout's progress, from the file that `pbrl build` and lerobot's reward models write."""

from pathlib import Path

import numpy as np

from robostage.core import open_dataset
from robostage.core.errors import DatasetError, name_episodes
from robostage.core.labels.matching import read_labels
from robostage.train.rollouts.dataset import RolloutDataset

_CURVES = ("progress_sparse", "progress_dense")  # SARM may write only the second
_PLACE = ("episode_index", "frame_index")
_TOLERANCE = 0.5  # a learnt model's output can overshoot, but not by this much
_MOST_FOR_A_FAILURE = 0.45  # which is less than any good rollout has
_REMEDY = "Give the progress file that was computed for this dataset."


def read_progress(file: Path, dataset: RolloutDataset) -> dict[int, np.ndarray]:
    """The progress at each step of the episodes that the file scores, once a person's marks have overruled it."""
    source, (episodes, frames, values) = open_dataset(dataset.loader.demos.source.path), _read_table(file)
    lengths = {episode.index: episode.length for episode in source}
    order = np.lexsort((frames, episodes))
    numbers, firsts = np.unique(episodes[order], return_index=True)
    curves, labels = {}, read_labels(source, None)
    for number, own in zip(numbers.tolist(), np.split(order, firsts[1:]), strict=True):
        if frames[own].max() >= lengths.get(number, 0):
            raise DatasetError(
                f"{file} scores frame {frames[own].max()} of episode {number}, which {source.path} does not have.",
                _REMEDY,
            )
        if number in dataset.episodes and len(known := own[~np.isnan(values[own])]):
            rows = dataset.rows(number)
            if frames[own].max() < rows[-1]:
                raise DatasetError(
                    f"{file} ends at frame {frames[own].max()} of episode {number}, and {source.path} goes on to "
                    f"{rows[-1]}.",
                    _REMEDY,
                )
            curves[number] = _as_marked(np.interp(rows, frames[known], values[known]), labels.of(number).success)
    if not curves:
        raise DatasetError(f"{file} scores none of {name_episodes(list(dataset.episodes))} of {source.path}.", _REMEDY)
    return curves


def _as_marked(curve: np.ndarray, success: bool | None) -> np.ndarray:
    if success is None:
        return curve
    if not success:
        return np.minimum(curve, _MOST_FOR_A_FAILURE)
    return curve / curve.max() if curve.max() > 0 else np.linspace(0, 1, len(curve))


def _read_table(file: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    remedy = "Give a parquet file from `robostage pbrl build`, or from lerobot's compute_rabc_weights.py."
    try:
        table = pq.ParquetFile(file).read()
        name = next((name for name in _CURVES if name in table.column_names), _CURVES[0])
        if missing := [column for column in (*_PLACE, name) if column not in table.column_names]:
            raise DatasetError(f"{file} has no column {missing[0]!r}.", remedy)
        episodes, frames = (table[column].cast(pa.int64()).to_numpy() for column in _PLACE)
        values = table[name].cast(pa.float64()).to_numpy()
    except (OSError, pa.ArrowException) as error:
        raise DatasetError(f"The progress file {file} cannot be read: {error}", remedy) from error
    if np.isnan(values).all():
        raise DatasetError(f"{file} holds no progress.", remedy)
    if np.nanmin(values) < -_TOLERANCE or np.nanmax(values) > 1 + _TOLERANCE:
        raise DatasetError(
            f"In {file}, {name} runs from {np.nanmin(values):g} to {np.nanmax(values):g}.", "Scale it to 0 to 1."
        )
    return episodes, frames, values.clip(0, 1)
