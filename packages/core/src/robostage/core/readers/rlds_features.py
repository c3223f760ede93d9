"""What an RLDS record holds: from `features.json` where there is one, else from a record itself."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from robostage.core.episodes import ColumnSpec
from robostage.core.errors import DatasetError, import_extra
from robostage.core.files import read_json
from robostage.core.pictures import JPEG, PNG, is_depth, picture_shape, require_picture_size

_GROUP = 16
_EXPORT_AGAIN = "Download or export that shard again."


@cache
def tensorflow() -> Any:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # oneDNN is unused here, and prints a notice
    tf = import_extra("tensorflow", "core[rlds]", "Decoding the pictures of RLDS")
    if tf.config.list_physical_devices("GPU"):
        tf.config.set_visible_devices([], "GPU")  # its GPU build would take the memory that torch needs
    return tf


def decode_picture(encoded: bytes, where: str) -> np.ndarray:
    tf = tensorflow()
    try:
        return (tf.io.decode_png if encoded.startswith(PNG) else tf.io.decode_jpeg)(encoded, channels=3).numpy()
    except tf.errors.OpError as error:
        raise DatasetError(f"{where} is a corrupt JPEG or PNG.", _EXPORT_AGAIN) from error


@cache
def _group_decoder() -> Callable[[Any], list[Any]]:
    tf = tensorflow()
    decode = tf.function(
        lambda group: [tf.io.decode_jpeg(one, channels=3) for one in tf.unstack(group)], autograph=False
    )
    return decode.get_concrete_function(tf.TensorSpec([_GROUP], tf.string))


def decode_pictures(encoded: Sequence[bytes], numbers: Iterable[int], where: str) -> Iterator[np.ndarray]:
    """The pictures with these numbers. JPEGs go in groups: a call into TensorFlow costs a third of decoding one."""
    tf = tensorflow()
    for group in itertools.batched(numbers, _GROUP):
        pictures, decoded = [encoded[number] for number in group], None
        for picture in pictures:
            require_picture_size(picture, f"A frame of {where}")
        if len(group) == _GROUP and all(picture.startswith(JPEG) for picture in pictures):
            with contextlib.suppress(tf.errors.OpError):  # decoding them one by one then names the corrupt one
                decoded = _group_decoder()(tf.constant(pictures))
        if decoded is None:
            yield from (decode_picture(encoded[number], f"Frame {number} of {where}") for number in group)
        else:
            yield from (picture.numpy() for picture in decoded)


def values_of(feature: Any) -> Any:
    kind = feature.WhichOneof("kind")
    return getattr(feature, kind).value if kind else []


def step_count(features: Mapping[str, Any], where: str) -> int:
    if "steps/is_first" not in features:
        raise DatasetError(f"{where} has no steps/is_first, so it is not an RLDS episode.", "Give an RLDS dataset.")
    return len(values_of(features["steps/is_first"]))


@dataclass
class Schema:
    columns: dict[str, ColumnSpec] = field(default_factory=dict)
    cameras: dict[str, tuple[int, int]] = field(default_factory=dict)
    keys: dict[str, str] = field(default_factory=dict)  # each name's key in a record

    def name(self, key: str) -> str:
        name = key.removeprefix("steps/").removeprefix("observation/")
        name = key if name in self.keys else name
        self.keys[name] = key
        return name


def _leaves(feature: Mapping[str, Any], key: str) -> Iterator[tuple[str, Mapping[str, Any]]]:
    if "featuresDict" in feature:
        for name, child in sorted(feature["featuresDict"]["features"].items()):
            yield from _leaves(child, f"{key}/{name}")
    else:
        yield key, feature


def _shape(described: Mapping[str, Any]) -> tuple[int, ...]:
    return tuple(int(size) for size in described.get("shape", {}).get("dimensions", []))


def _is_plain_numbers(tensor: Mapping[str, Any]) -> bool:
    is_text = tensor["dtype"] in ("string", "object")
    return not is_text and tensor.get("encoding", "none") == "none" and -1 not in _shape(tensor)


def declared_schema(path: Path) -> Schema | None:
    """The schema in a `features.json`, or None if it is absent, unreadable or has no picture sizes."""
    if not path.is_file():
        return None
    schema = Schema()
    try:
        steps = read_json(path)["featuresDict"]["features"]["steps"]["sequence"]["feature"]
        for key, feature in _leaves(steps, "steps"):
            if "image" in feature and feature["image"]["dtype"] == "uint8":
                height, width, channels = _shape(feature["image"])
                if channels == 3 or not is_depth(key):
                    schema.cameras[schema.name(key)] = (height, width)
            elif (tensor := feature.get("tensor")) and _is_plain_numbers(tensor):
                schema.columns[schema.name(key)] = ColumnSpec(_shape(tensor), tensor["dtype"])
    except (DatasetError, KeyError, TypeError, ValueError):
        return None  # the schema is then inferred from the records
    return None if any(-1 in size for size in schema.cameras.values()) else schema


def inferred_schema(features: Mapping[str, Any], where: str) -> Schema:
    steps = step_count(features, where)
    schema = Schema()
    for key in sorted(key for key in features if key.startswith("steps/")):
        kind, values = features[key].WhichOneof("kind"), values_of(features[key])
        if kind == "bytes_list":
            picture = next(filter(None, map(picture_shape, values)), None)
            if not picture and any(value.startswith((JPEG, PNG)) for value in values):
                raise DatasetError(f"{key} in {where} is a corrupt JPEG or PNG.", _EXPORT_AGAIN)
            if picture and not is_depth(key):  # TFDS also packs float depth into the four channels of a PNG
                schema.cameras[schema.name(key)] = picture[:2]
        elif values:
            if not steps or len(values) % steps:
                raise DatasetError(f"{key} in {where} has {len(values)} values for {steps} steps.", "Export it again.")
            shape = () if len(values) == steps else (len(values) // steps,)
            schema.columns[schema.name(key)] = ColumnSpec(shape, "float32" if kind == "float_list" else "int64")
    return schema
