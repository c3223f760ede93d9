"""Episodes in the RLDS layout of LIBERO's suites."""

from collections.abc import Iterable
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np

from robostage.core.files import write_json
from robostage.core.readers.rlds_features import tensorflow
from robostage.core.writers.episode_data import EpisodeData

_VERSION = "1.0.0"
_EPISODES_PER_SHARD = 8
_STEP_KEYS = {"action": "action", "actions": "action", "next.reward": "reward", "reward": "reward"}


def _key(name: str) -> str:
    return "steps/" + _STEP_KEYS.get(name, f"observation/{name.removeprefix('observation.').removeprefix('images.')}")


def _serialise(episode: EpisodeData, tf: Any) -> bytes:
    example = tf.train.Example()
    features = example.features.feature
    steps = np.arange(len(episode))
    flags = {"steps/is_first": steps == 0, "steps/is_last": steps == steps[-1], "steps/is_terminal": steps == steps[-1]}
    for key, values in (flags | {_key(name): values for name, values in episode.columns.items()}).items():
        if values.dtype.kind == "f":
            features[key].float_list.value.extend(values.ravel().tolist())
        else:
            features[key].int64_list.value.extend(values.astype(np.int64).ravel().tolist())
    for name, frames in episode.frames.items():
        features[_key(name)].bytes_list.value.extend(tf.io.encode_jpeg(frame).numpy() for frame in frames)
    features["steps/language_instruction"].bytes_list.value.extend([episode.task.encode()] * len(episode))
    features["episode_metadata/file_path"].bytes_list.value.append(str(episode.metadata.get("file_path", "")).encode())
    return example.SerializeToString(deterministic=True)


def write_rlds(suite: Path, name: str, episodes: Iterable[EpisodeData]) -> None:
    tf = tensorflow()
    folder = suite / _VERSION
    folder.mkdir()
    lengths: list[int] = []
    for records in batched((_serialise(episode, tf) for episode in episodes), _EPISODES_PER_SHARD):
        with tf.io.TFRecordWriter(str(folder / str(len(lengths)))) as shard:
            for record in records:
                shard.write(record)
        lengths.append(len(records))
    for number in range(len(lengths)):  # a shard's name holds the count, known only now
        (folder / str(number)).rename(folder / f"{name}-train.tfrecord-{number:05d}-of-{len(lengths):05d}")
    splits = [{"name": "train", "shardLengths": [str(length) for length in lengths]}]
    write_json(
        folder / "dataset_info.json", {"name": name, "version": _VERSION, "fileFormat": "tfrecord", "splits": splits}
    )
