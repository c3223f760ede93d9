"""Short, stable digests of settings and files, for markers and caches."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

_DIGITS = 32


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if isinstance(value, Path):
        return str(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"{type(value).__name__} has no JSON form")


def to_jsonable(value: Any) -> Any:
    """`value` as it would come back from JSON: dataclasses as dicts, tuples and arrays as lists, paths as text."""
    return json.loads(json.dumps(value, default=_plain))


def fingerprint(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=_plain, sort_keys=True).encode()).hexdigest()[:_DIGITS]


def bytes_fingerprint(*parts: bytes | memoryview) -> str:
    return stream_fingerprint(parts)


def stream_fingerprint(parts: Iterable[Any]) -> str:
    """The digest of buffers end to end, of which only one need be in memory at a time."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:_DIGITS]


def file_fingerprint(path: str | Path) -> str:
    """A digest of the file's whole content."""
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:_DIGITS]


def differences(saved: Any, wanted: Any, name: str = "") -> list[str]:
    """One line for each setting that differs, such as `model.width: was 64, now 128`."""
    saved, wanted = to_jsonable(saved), to_jsonable(wanted)
    if not (isinstance(saved, Mapping) and isinstance(wanted, Mapping)):
        return [] if saved == wanted else [f"{name}: was {saved!r}, now {wanted!r}"]
    return [
        line
        for key in {**saved, **wanted}
        for line in differences(saved.get(key), wanted.get(key), f"{name}.{key}" if name else key)
    ]
