"""Output that is whole or absent: written under a temporary name, then renamed."""

import hashlib
import io
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from robostage.core.errors import DatasetError, RobostageError

_PARTIAL_PREFIX = ".partial-"


def _partial_name(path: Path) -> Path:
    # The suffix is kept, since libraries choose a file format by it.
    return path.with_name(f"{_PARTIAL_PREFIX}{uuid.uuid4().hex[:12]}{path.suffix}")


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def atomic_file(path: str | Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds.

    With `durable`, the bytes reach the disk before the name does, so a power cut cannot leave an empty file.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = _partial_name(path)
    try:
        yield partial
        if durable:
            _flush(partial)
        partial.replace(path)
    except OSError as error:
        if error.filename in (None, str(partial)) and error.errno:
            # A new error, since the fields of some libraries' own cannot be set.
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        _remove(partial)


@contextmanager
def atomic_folder(path: str | Path) -> Iterator[Path]:
    """Yield a temporary folder that becomes `path` if the block succeeds. `path` must be absent or empty."""
    path = Path(path).resolve()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise RobostageError(f"{path} already exists and is not empty.", "Choose another path, or remove it first.")
    partial = _partial_name(path)
    partial.mkdir(parents=True)
    try:
        yield partial
        for file in partial.rglob("*"):
            if file.is_file():
                _flush(file)
        if path.exists():
            # It may be a mount point or someone's working folder, which a rename would fail on or orphan.
            for child in list(partial.iterdir()):
                shutil.move(child, path / child.name)
        else:
            partial.replace(path)
    finally:
        _remove(partial)


def remove_partials(folder: str | Path) -> None:
    """Delete what killed writers left under `folder`. Call it only while holding the folder's lock."""
    for leftover in list(Path(folder).rglob(f"{_PARTIAL_PREFIX}*")):
        _remove(leftover)


def write_text(path: str | Path, text: str) -> None:
    with atomic_file(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: str | Path, value: Any, *, indent: int | None = 2) -> None:
    """Write ASCII-only JSON, which readers that open files in the locale's encoding also get right."""
    write_text(path, json.dumps(value, indent=indent, allow_nan=False) + "\n")


def _read_bytes(path: Path) -> bytes:
    if not path.exists():
        raise DatasetError(f"{path} is missing.", "Check the path, or restore the file.")
    refuse_lfs_pointer(path)
    return path.read_bytes()


@contextmanager
def _parsing(where: object) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise DatasetError(f"{where} is not valid JSON: {error}.", "Repair it, and save it as UTF-8.") from error


def read_json(path: str | Path) -> Any:
    with _parsing(path):
        return json.loads(_read_bytes(Path(path)))


def read_json_lines(path: str | Path, *, growing: bool = False, skip_damaged: bool = False) -> list[Any]:
    """A `growing` file is one that a run appends to. It may not exist yet, and an unfinished last line is left out."""
    if growing and not Path(path).exists():
        return []
    raw, values = _read_bytes(Path(path)), []
    if growing:
        raw = raw[: raw.rfind(b"\n") + 1]
    with _parsing(path):
        # Decoded as json.loads decodes bytes. str.splitlines would also cut at separators inside JSON strings.
        lines = list(io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw)))
    with suppress(ValueError):  # in one call, which is three times quicker; the loop below names a bad line
        filled = [line for line in lines if line.strip()]
        if len(parsed := json.loads(f"[{','.join(filled)}]")) == len(filled):
            return parsed
    for number, line in enumerate(lines, 1):
        with suppress(ValueError) if skip_damaged else _parsing(f"{path}, line {number},"):
            values += [json.loads(line)] if line.strip() else []
    return values


def append_json_line(path: Path, record: Any) -> None:
    """Add a line, in place of a last one that was cut short. Hold the folder's lock meanwhile."""
    with path.open("a+b") as file:
        if file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
            file.truncate(path.read_bytes().rfind(b"\n") + 1)
        file.write(json.dumps(record, allow_nan=False).encode() + b"\n")


def refuse_lfs_pointer(path: Path) -> None:
    """Raise if `path` is the stub that a clone without Git LFS leaves in place of a large file."""
    with path.open("rb") as file:
        if file.read(32).startswith(b"version https://git-lfs"):
            raise DatasetError(
                f"{path} is a Git LFS pointer, not the file itself.",
                "Run `git lfs pull` in its repository, or download it with `hf download`.",
            )


@contextmanager
def exclusive(lock_path: str | Path, what: str) -> Iterator[None]:
    """Hold a lock for the block, or refuse at once. The system frees it when its holder dies."""
    import filelock

    Path(lock_path).parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(lock_path, timeout=0).acquire()
    except filelock.Timeout as error:
        raise RobostageError(
            f"Another process is already working on {what} (it holds {lock_path}).",
            "Wait for it to finish, stop it, or choose another output.",
        ) from error
    with lock:
        yield


def file_stamp(path: str | Path) -> tuple[int, int, int]:
    """A value that changes when the file is rewritten or replaced, for the keys of in-memory caches."""
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns


def path_stamp(path: Path) -> str:
    return tree_stamp([path]) if path.is_dir() else str(file_stamp(path))


def tree_stamp(folders: Iterable[Path]) -> str:
    """A digest that changes when any file under `folders` is added, removed, rewritten or replaced. It reads none."""
    digest, seen = hashlib.sha256(), set()
    for top in folders:
        for folder, subfolders, names, descriptor in os.fwalk(top, follow_symlinks=True) if top.is_dir() else ():
            if (identity := os.fstat(descriptor)[1:3]) in seen:  # a link may lead back to a folder above it
                subfolders.clear()
                continue
            seen.add(identity)
            subfolders.sort()
            lines = [folder]
            for name in sorted(names):
                try:
                    status = os.stat(name, dir_fd=descriptor)
                except OSError:
                    continue  # a dangling link counts as a missing file
                lines.append(f"{name} {status.st_ino} {status.st_size} {status.st_mtime_ns}")
            digest.update(os.fsencode("\n".join(lines)))
    return digest.hexdigest()
