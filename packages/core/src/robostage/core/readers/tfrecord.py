"""TFRecord framing, so that records can be listed without reading them and read without their neighbours.

A record is its length (8 bytes), a checksum of that (4), the payload, and a checksum of the payload (4).
"""

import struct
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from robostage.core import limits
from robostage.core.errors import DatasetError, import_extra
from robostage.core.files import refuse_lfs_pointer
from robostage.core.read_errors import read_error

_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")
_LARGEST_RECORD = (1 << 31) - 1  # protobuf's own limit
_REMEDY = "Download that shard again."


@dataclass(frozen=True)
class Record:
    shard: Path
    offset: int  # of the payload
    size: int
    checksum: bytes  # the payload's, as it was when the shard was listed

    def read(self) -> bytes:
        limits.require_within(_LARGEST_RECORD, self.size, "bytes", f"The record at byte {self.offset} of {self.shard}")
        try:
            with self.shard.open("rb") as file:
                file.seek(self.offset)
                payload, footer = file.read(self.size), file.read(_FOOTER.size)
        except (OSError, MemoryError) as error:
            raise read_error(self.shard, error, "The shard ") from error
        if footer != _FOOTER.pack(_checksum(payload)):
            raise DatasetError(f"The record at byte {self.offset} of {self.shard} fails its checksum.", _REMEDY)
        return payload


@cache
def _crc32c() -> Any:
    return import_extra("google_crc32c", "core[tfrecord]", "Reading RLDS").value


def _checksum(data: bytes) -> int:
    crc = _crc32c()(data)
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def scan_shard(shard: Path) -> tuple[list[Record], DatasetError | None]:
    """The shard's whole records, and the fault that hides any others."""
    if not shard.is_file():
        return [], DatasetError(f"The shard {shard} is missing.", _REMEDY)
    try:
        refuse_lfs_pointer(shard)
        return _scan(shard)
    except DatasetError as error:
        return [], error
    except OSError as error:
        return [], read_error(shard, error, "The shard ")


def _scan(shard: Path) -> tuple[list[Record], DatasetError | None]:
    records: list[Record] = []
    end, offset = shard.stat().st_size, 0
    with shard.open("rb", buffering=0) as file:
        while offset < end:
            file.seek(offset)
            header = file.read(_HEADER.size)
            if len(header) < _HEADER.size:
                break
            size, checksum = _HEADER.unpack(header)
            if checksum != _checksum(header[:8]):
                return records, DatasetError(f"The shard {shard} is damaged at byte {offset}.", _REMEDY)
            start = offset + _HEADER.size
            offset = start + size + _FOOTER.size
            if offset <= end:
                file.seek(start + size)
                records.append(Record(shard, start, size, file.read(_FOOTER.size)))
    if offset != end:
        return records, DatasetError(f"The shard {shard} is truncated after {len(records)} records.", _REMEDY)
    return records, None
