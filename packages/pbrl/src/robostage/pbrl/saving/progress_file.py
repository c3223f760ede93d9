"""A pool's progress at every frame, as the table that lerobot's reward-weighted cloning (RA-BC) reads."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from robostage.core import open_dataset
from robostage.pbrl.episodes.buffers import ReplayBuffer


def progress_parquet(buffer: ReplayBuffer, curves: Mapping[int, np.ndarray]) -> bytes:
    """`curves` are by position in the buffer. An episode without one gets NaN, which lerobot gives a neutral weight."""
    lengths = buffer.episode_lengths
    frames = np.concatenate([buffer.first_row(place) + np.arange(length) for place, length in enumerate(lengths)])
    progress = [curves.get(place, np.full(length, np.nan))[:length] for place, length in enumerate(lengths)]
    table = {
        "index": np.repeat(_first_frames(buffer), lengths) + frames,
        "episode_index": np.repeat(buffer.numbers, lengths),
        "frame_index": frames,
        "progress_sparse": np.concatenate(progress).clip(0, 1).astype(np.float32),
    }
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(table), sink)
    return sink.getvalue().to_pybytes()


def _first_frames(buffer: ReplayBuffer) -> np.ndarray:
    """Where each episode starts among the frames. lerobot counts the whole dataset's, even if only some are used."""
    if buffer.source is None or not buffer.source.format.startswith("lerobot"):
        return buffer.episode_ends - buffer.episode_lengths - [*map(buffer.first_row, range(len(buffer)))]
    whole = open_dataset(buffer.source.path)
    starts = dict(zip(whole.indices, np.cumsum([0, *(episode.length for episode in whole)]), strict=False))
    return np.array([starts[number] for number in buffer.source.indices])
