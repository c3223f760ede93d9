"""Where episodes lie in an HDF5 file: many under `data` (robomimic, LIBERO, rollouts), or one at its root (ALOHA)."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from robostage.core.errors import DatasetError
from robostage.core.read_errors import read_error

_GROUP_NAME = re.compile(r"(?:demo|episode)_(\d+)")
_INSTRUCTIONS = ("language_instruction", "instruction", "language_raw", "task", "prompt")
# robomimic's other masks, such as 20_percent_train or better, are subsets and not splits.
_SPLIT_MASKS = {"train": "train", "valid": "val", "val": "val", "validation": "val", "test": "test"}
_SPARE_BYTES = 256 << 20
ROOT = "/"


@dataclass(frozen=True)
class Entry:
    file: Path
    group: str
    number: int | None
    length: int
    task: str
    split: str | None = None


def _open(path: Path) -> h5py.File:
    # Read-only and network mounts refuse locks, so the first try takes none. If this process has the file open already,
    # HDF5 insists on the locking of that handle, which the other tries look for.
    for locking in (False, None, True):
        try:
            return h5py.File(path, "r", locking=locking)
        except OSError as error:
            if "locking" not in str(error):
                raise
    return h5py.File(path, "r", locking="best-effort")


@contextmanager
def reading(path: Path) -> Iterator[h5py.File]:
    try:
        with _open(path) as file:
            yield file
    except (OSError, KeyError, RuntimeError, MemoryError) as error:
        cause: BaseException = error
        if "filter returned failure" in str(error):  # which is all that HDF5 says when a codec has no memory
            try:
                np.empty(_SPARE_BYTES, np.uint8)
            except MemoryError as exhausted:
                cause = exhausted
        raise read_error(path, cause) from error


def member(group: h5py.Group, name: str, path: Path) -> Any:
    """`group[name]`, or None if there is no such name. h5py gives None as well for a link that leads nowhere."""
    if (found := group.get(name)) is not None:
        return found
    parent, _, last = name.rpartition("/")
    holder = member(group, parent, path) if parent.strip("/") else group
    if not isinstance(holder, h5py.Group) or (link := holder.get(last, getlink=True)) is None:
        return None
    if isinstance(link, h5py.HardLink):
        raise OSError(f"{name} cannot be opened")
    target = f"{link.path} in {link.filename}" if isinstance(link, h5py.ExternalLink) else link.path
    raise DatasetError(
        f"In {path}, {holder.name.rstrip('/')}/{last} is a link to {target}, which is missing.",
        "Restore what it points to, or remove the link.",
    )


def plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def json_attribute(group: h5py.Group, name: str) -> dict[str, Any]:
    try:
        value = json.loads(plain(group.attrs.get(name, "{}")))
    except (TypeError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


def list_episodes(path: Path) -> list[Entry]:
    with reading(path) as file:
        data = member(file, "data", path)
        if isinstance(data, h5py.Group):
            return _robomimic_episodes(path, data, _splits(path, file))
        actions = member(file, "action", path)
        if not isinstance(actions, h5py.Dataset) or not actions.ndim or member(file, "observations", path) is None:
            raise DatasetError(
                f"{path} has no group called data, and no action beside a group called observations.",
                "Episodes belong in data/demo_<i>, as robomimic has them, or one to a file, as ALOHA has them.",
            )
        match = _GROUP_NAME.fullmatch(path.stem)
        return [Entry(path, ROOT, int(match[1]) if match else None, len(actions), _instruction(file))]


def _robomimic_episodes(path: Path, data: h5py.Group, splits: dict[str, str]) -> list[Entry]:
    # Some LIBERO files hold the instruction in quotes, or as a list of its pieces.
    shared_task = "".join(json_attribute(data, "problem_info").get("language_instruction") or "").strip('"')
    entries = []
    for name in data:
        if match := _GROUP_NAME.fullmatch(name):
            group = member(data, name, path)
            actions = member(group, "actions", path) if isinstance(group, h5py.Group) else None
            if not isinstance(actions, h5py.Dataset) or not actions.ndim:
                raise DatasetError(f"data/{name} in {path} has no actions.", "Remove it, or export it again.")
            task = json_attribute(group, "ep_meta").get("lang") or shared_task
            # The length is that of the actions, since the num_samples attribute is wrong in some rollout files.
            entries.append(Entry(path, f"data/{name}", int(match[1]), len(actions), task, splits.get(name)))
    return sorted(entries, key=lambda entry: entry.number or 0)


def _splits(path: Path, file: h5py.File) -> dict[str, str]:
    """Each demonstration's split. One that is in both `train` and a held-out mask is held out."""
    masks = {name: member(file, f"mask/{name}", path) for name in _SPLIT_MASKS}
    return {
        plain(demo): _SPLIT_MASKS[name]
        for name, mask in masks.items()
        if isinstance(mask, h5py.Dataset)
        for demo in np.ravel(mask[()])
    }


def _instruction(file: h5py.File) -> str:
    for name in _INSTRUCTIONS:
        stored = file.get(name)
        is_text = isinstance(stored, h5py.Dataset) and stored.dtype.kind in "SO"
        values = np.ravel(stored[()] if is_text else file.attrs.get(name, ""))
        if len(values) and isinstance(text := plain(values[0]), str) and text:
            return text
    return ""
