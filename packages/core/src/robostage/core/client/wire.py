"""openpi's messages: msgpack, with each numpy value as a tagged map of its dtype and data. Nothing is unpickled."""

import re
from typing import Any

import msgpack
import numpy as np

from robostage.core.errors import SettingsError

_ARRAY_TAG, _SCALAR_TAG = b"__ndarray__", b"__npgeneric__"
_PLAIN_DTYPE = re.compile(r"[<>|=]?(?:[biuf]\d{1,2}|[SU]\d{1,5})")
_LONGEST_LIST = 2**16


def pack(message: dict[str, Any]) -> bytes:
    return msgpack.packb(message, default=_pack_array)


def unpack(message: bytes) -> Any:
    return msgpack.unpackb(message, object_hook=_unpack_numpy, max_array_len=_LONGEST_LIST, max_map_len=_LONGEST_LIST)


def unpack_request(message: bytes | str) -> dict[str, Any]:
    remedy = "Send one binary frame holding a msgpack map, as openpi-client does."
    if isinstance(message, str):
        raise SettingsError("The request is a text frame.", remedy)
    try:
        request = unpack(message)
    except (ValueError, TypeError, KeyError, OverflowError, msgpack.UnpackException) as error:
        raise SettingsError(
            f"The request cannot be decoded ({type(error).__name__}: {error!s:.200}).", remedy
        ) from error
    if not isinstance(request, dict):
        raise SettingsError(f"The request is of type {type(request).__name__}.", remedy)
    return request


def _pack_array(array: Any) -> Any:
    if isinstance(array, np.generic):
        return array.item()
    if not isinstance(array, np.ndarray):
        raise SettingsError(f"A message cannot hold a {type(array).__name__}.", "Send numpy arrays, numbers and text.")
    return {_ARRAY_TAG: True, b"dtype": array.dtype.str, b"shape": array.shape, b"data": array.tobytes()}


def _unpack_numpy(fields: dict[Any, Any]) -> Any:
    if _ARRAY_TAG not in fields and _SCALAR_TAG not in fields:
        return fields
    if not _PLAIN_DTYPE.fullmatch(fields[b"dtype"]):
        raise ValueError(f"the dtype {fields[b'dtype']!r} is not one of numbers or text")
    if _SCALAR_TAG in fields:
        return fields[b"data"]
    return np.frombuffer(fields[b"data"], fields[b"dtype"]).reshape(fields[b"shape"])
