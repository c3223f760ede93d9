"""RLDS datasets: TFRecord shards with one episode in each record."""

import itertools
import math
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from robostage.core import limits
from robostage.core.episodes import Episode, EpisodeSource
from robostage.core.errors import DatasetError
from robostage.core.files import read_json
from robostage.core.fingerprints import stream_fingerprint
from robostage.core.pictures import picture_shape
from robostage.core.readers import rlds_features
from robostage.core.readers.rlds_features import Schema, decode_pictures, step_count, values_of
from robostage.core.readers.tf_example import example_class
from robostage.core.readers.tfrecord import Record, scan_shard

_SHARD = re.compile(r"(?P<stem>[^.].*)-(?P<split>[^-]+)\.tfrecord-(?P<number>\d+)-of-(?P<count>\d+)")
_VERSION = re.compile(r"\d+(\.\d+)+")
_SCHEMAS_TO_TRY = 4
_INSTRUCTIONS = (
    "steps/language_instruction",
    "steps/observation/natural_language_instruction",
    "steps/observation/language_instruction",
    "steps/natural_language_instruction",
    "steps/language_instruction_2",  # DROID has up to three, and the first may be empty
    "steps/language_instruction_3",
    "episode_metadata/language_instruction",
)
# The parts of an action that is a map, as Open X-Embodiment names them: each tuple is one part's names.
_ACTION_PARTS = (("world_vector",), ("rotation_delta",), ("gripper", "gripper_closedness_action", "open_gripper"))
_MOST_SHARDS = 100_000


def _version_folder(folder: Path) -> Path | None:
    """`folder` if it holds shards, else the newest of its version folders, such as 1.0.0, that does."""
    try:
        versions = [child for child in folder.iterdir() if _VERSION.fullmatch(child.name) and child.is_dir()]
    except PermissionError:  # such as lost+found
        return None
    versions.sort(key=lambda child: [int(part) for part in child.name.split(".")], reverse=True)
    return next((each for each in (folder, *versions) if any(_SHARD.fullmatch(f.name) for f in each.iterdir())), None)


def find_rlds(root: str | Path) -> dict[str, Path]:
    """Each dataset's name and the folder of its shards. `root` is such a folder, its parent, or holds several."""
    root = Path(root).absolute()
    if not root.is_dir():
        return {}
    if found := _version_folder(root):
        return {(root.resolve().parent if _VERSION.fullmatch(root.name) else root).name: found}
    children = sorted(child for child in root.iterdir() if child.is_dir() and not child.name.startswith("."))
    return {child.name: found for child in children if (found := _version_folder(child))}


@dataclass(frozen=True)
class _Entry:
    split: str
    shard: Path
    record: Record | DatasetError  # the fault, for an episode that was lost with its shard


def _list_shards(folder: Path, lengths: Mapping[tuple[str, int], int]) -> list[tuple[str, int, Path]]:
    """Every shard that should exist, by the file names and by `lengths`, as (split, number, path), `train` first."""
    sets = defaultdict(set)
    for file in folder.iterdir():
        if match := _SHARD.fullmatch(file.name):
            sets[match["split"]].add((match["stem"], match["count"], len(match["number"])))
    stem = min(stem for names in sets.values() for stem, _, _ in names)
    for split, count in Counter(split for split, _ in lengths).items():
        sets.setdefault(split, {(stem, f"{count:05d}", 5)})  # a split that has lost every shard
    shards = []
    for split in sorted(sets, key=lambda split: (split != "train", split)):
        if len(sets[split]) > 1:
            raise DatasetError(
                f"{folder} mixes {len(sets[split])} sets of {split} shards.", "Keep one set in each folder."
            )
        ((stem, total, digits),) = sets[split]
        limits.require_within(_MOST_SHARDS, int(total), "shards", folder)
        for number in range(int(total)):
            shards.append((split, number, folder / f"{stem}-{split}.tfrecord-{number:0{digits}d}-of-{total}"))
    return shards


def _shard_lengths(folder: Path) -> dict[tuple[str, int], int]:
    try:
        splits = read_json(folder / "dataset_info.json")["splits"]
        return {(split["name"], n): int(size) for split in splits for n, size in enumerate(split["shardLengths"])}
    except (DatasetError, KeyError, TypeError, ValueError):
        return {}  # only needed to number the episodes past a lost shard


def _parse(record: Record) -> Mapping[str, Any]:
    example = example_class()
    from google.protobuf.message import DecodeError

    try:
        return example.FromString(record.read()).features.feature
    except DecodeError as error:
        raise DatasetError(
            f"The record at byte {record.offset} of {record.shard} is not a tf.train.Example.", "Give an RLDS dataset."
        ) from error


class RldsSource(EpisodeSource):
    format = "rlds"
    random_access = False

    def __init__(self, path: Path) -> None:
        self.path = path
        self.count_is_exact = True  # False when the last shard is damaged and nothing says how many episodes it held
        self.entries = list(self._list_episodes())
        self.indices = range(len(self.entries))
        self.schema = rlds_features.declared_schema(path / "features.json") or self._infer_schema()
        self.columns, self.cameras = self.schema.columns, self.schema.cameras
        if "action" not in self.columns:
            self._join_action()

    def _join_action(self) -> None:
        known = [name for name in self.columns if name.startswith("action/")]
        found = [next((f"action/{name}" for name in names if f"action/{name}" in known), "") for names in _ACTION_PARTS]
        if all(found):
            self.join_columns("action", found)
            others = ", ".join(name for name in known if name not in found)
            message = f"The action of {self.path} is a map, and is read as {'+'.join(found)}"
            self.note("action", f"{message}, without {others}." if others else f"{message}.")

    def record_checksum(self, episode: int) -> int:
        """Of the episode's whole record, as its shard has it stored."""
        record = self.entries[episode].record
        return zlib.crc32(record.checksum) if isinstance(record, Record) else 0

    def lost_episodes(self) -> list[str]:
        """Why selected episodes cannot be read, as far as the shards' framing tells."""
        records = (self.entries[index].record for index in self.indices)
        return list(dict.fromkeys(str(record) for record in records if isinstance(record, DatasetError)))

    def _list_episodes(self) -> Iterator[_Entry]:
        lengths = _shard_lengths(self.path)
        limits.require_within(limits.EPISODES, sum(map(abs, lengths.values())), "episodes", self.path)
        shards = _list_shards(self.path, lengths)
        for split, number, shard in shards:
            records, fault = scan_shard(shard)
            expected = lengths.get((split, number))
            if fault is None and len(records) < (expected or 0):
                problem = f"The shard {shard} is truncated: it holds {len(records)} of its {expected} episodes."
                fault = DatasetError(problem, "Download that shard again.")
            elif fault is None and expected is None and not records and len(shards) > 1:
                fault = DatasetError(f"The shard {shard} is empty.", "Download that shard again.")
            yield from (_Entry(split, shard, record) for record in records)
            if fault is None:
                continue
            if expected is None:
                if shard != shards[-1][2]:
                    raise DatasetError(
                        f"{fault.problem} Without shardLengths in dataset_info.json, later episodes have no numbers.",
                        fault.remedy,
                    )
                self.count_is_exact, expected = False, len(records) + 1
            yield from [_Entry(split, shard, fault)] * (expected - len(records))

    def _infer_schema(self) -> Schema:
        """The first schema that two episodes share. In a single one, a truncated column would pass for a narrow one."""
        faults, schemas = [], []
        for episode in map(self._episode, self.indices):
            try:
                schema = rlds_features.inferred_schema(episode.features, str(episode))
            except DatasetError as error:
                faults.append(error)
                continue
            if schema in schemas:
                return schema
            schemas.append(schema)
            if len(schemas) == _SCHEMAS_TO_TRY:
                break
        if faults and not schemas:
            raise faults[0]
        return schemas[0] if schemas else Schema()

    def _episode(self, index: int) -> "RldsEpisode":
        return RldsEpisode(self, index)


class RldsEpisode(Episode):
    source: RldsSource

    def __init__(self, source: RldsSource, index: int) -> None:
        self._entry = source.entries[index]
        super().__init__(source, index, split=self._entry.split)

    def __str__(self) -> str:
        return f"episode {self.index} in {self._entry.shard}"

    @cached_property
    def features(self) -> Mapping[str, Any]:
        record = self._entry.record
        if isinstance(record, DatasetError):
            raise DatasetError(record.problem, record.remedy)
        return _parse(record)

    @property
    def length(self) -> int:
        return step_count(self.features, str(self))

    @property
    def weight(self) -> int:
        """The record's bytes, nearly all of which are pictures."""
        return self._entry.record.size if isinstance(self._entry.record, Record) else 0

    @property
    def task(self) -> str:
        texts = (text for key in _INSTRUCTIONS for text in self._values(key) if isinstance(text, bytes))
        try:
            return next((text for text in texts if text.strip()), b"").decode()
        except UnicodeDecodeError as error:
            raise DatasetError(f"The instruction of {self} is not UTF-8.", "Export it again.") from error

    def step_tasks(self, column: str = "task_index") -> list[str] | None:
        for key in _INSTRUCTIONS if column == "task_index" else ():
            texts = [text.decode(errors="replace") for text in self._values(key) if isinstance(text, bytes)]
            if spoken := {text for text in texts if text.strip()}:
                changes = len(spoken) > 1 and len(texts) == self.length
                # A blank step goes on with the instruction before it.
                held = itertools.accumulate(texts, lambda last, text: text if text.strip() else last, initial=self.task)
                return list(held)[1:] if changes else None
        return None

    @property
    def metadata(self) -> Mapping[str, Any]:
        found = {}
        for key in sorted(key for key in self.features if key.startswith("episode_metadata/")):
            values = [each.decode(errors="replace") if isinstance(each, bytes) else each for each in self._values(key)]
            found[key.removeprefix("episode_metadata/")] = values[0] if len(values) == 1 else values
        return found

    def missing_files(self, cameras: Iterable[str]) -> list[Path]:
        return [] if self._entry.shard.is_file() else [self._entry.shard]

    def _values(self, key: str) -> Any:
        return values_of(self.features[key]) if key in self.features else []

    def _per_step(self, name: str, width: int) -> Any:
        key = self.source.schema.keys[name]
        values = self._values(key)
        if len(values) != self.length * width:
            raise DatasetError(
                f"In {self}, lengths are unequal: {key} has {len(values) / width:g} rows for {self.length} steps.",
                "Export that episode again.",
            )
        return values

    def _column(self, name: str) -> np.ndarray:
        spec = self.source.columns[name]
        return np.array(self._per_step(name, math.prod(spec.shape)), spec.dtype).reshape(self.length, *spec.shape)

    def probe_camera(self, camera: str) -> int:
        for step, picture in enumerate(self._per_step(camera, 1)):
            if not (isinstance(picture, bytes) and picture_shape(picture)):
                problem = f"Frame {step} of camera {camera!r} of {self} is not a JPEG or PNG."
                raise DatasetError(problem, "Export that episode again, or choose other cameras.")
        return 0

    def encoded_frames(self, camera: str) -> Iterator[bytes]:
        return iter(self._per_step(camera, 1))

    def _frames(self, camera: str, indices: np.ndarray) -> Iterator[np.ndarray]:
        yield from decode_pictures(self._per_step(camera, 1), indices.tolist(), f"camera {camera!r} of {self}")

    def _camera_fingerprint(self, camera: str) -> str:
        return stream_fingerprint(self._per_step(camera, 1))
