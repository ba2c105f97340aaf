"""A profile as one file: a JSON description, then its arrays as they lie in memory.

Only the model's own classes can be rebuilt from it, and a checksum covers every byte.
"""

import struct
import zlib
from dataclasses import fields, is_dataclass
from enum import Enum
from pathlib import Path
from typing import IO, Any

import numpy as np
import orjson

from memtui.model import caching_allocator, calls, frames, holders, lanes, memory, profile, stacks
from memtui.model.profile import Profile
from memtui.readers.cache.mapping import content_of

_PREFIX = struct.Struct("<8sQII")
"""A magic number, the description's length, its checksum, and the arrays' checksum."""
_MAGIC = b"memtui\0\1"
_PAGE = 4096
_PLAIN = frozenset([str, int, bool, type(None)])
_CLASSES = {
    name: value
    for module in (caching_allocator, calls, frames, holders, lanes, memory, profile, stacks)
    for name, value in vars(module).items()
    if isinstance(value, type) and value.__module__ == module.__name__
}


def _whole_pages(size: int) -> int:
    return -(-size // _PAGE) * _PAGE


def _checksum(array: Any, so_far: int) -> int:
    """A CRC of each page's sum: several times faster than a CRC of the bytes."""
    data = array.view(np.uint8)
    whole = len(data) // _PAGE * _PAGE
    sums = data[:whole].view(np.uint64).reshape(-1, _PAGE // 8).sum(axis=1)
    return zlib.crc32(data[whole:], zlib.crc32(sums, so_far))


class Packed:
    def __init__(self, subject: Profile, key: str) -> None:
        self._arrays: list[Any] = []
        self._numbers: dict[int, int] = {}
        body = self._encode(subject)
        layout = [(array.dtype.str, len(array)) for array in self._arrays]
        self._description = orjson.dumps({"key": key, "arrays": layout, "profile": body})
        sizes = (_PREFIX.size + len(self._description), *(array.nbytes for array in self._arrays))
        self.size_bytes = sum(map(_whole_pages, sizes))

    def _encode(self, value: Any) -> Any:
        """A plain tuple becomes a list, and all else that JSON lacks an object of one key."""
        if type(value) in _PLAIN:
            return value
        if isinstance(value, tuple):
            items = [item if type(item) in _PLAIN else self._encode(item) for item in value]
            return items if type(value) is tuple else {type(value).__name__: items}
        if isinstance(value, np.ndarray):
            if id(value) not in self._numbers:
                self._numbers[id(value)] = len(self._arrays)
                self._arrays.append(np.ascontiguousarray(value))
            return {"": self._numbers[id(value)]}
        if isinstance(value, Enum):
            return {type(value).__name__: [value.value]}
        if is_dataclass(value):
            return {
                type(value).__name__: [self._encode(getattr(value, f.name)) for f in fields(value)]
            }
        return value

    def write(self, file: IO[bytes]) -> None:
        checksum = 0
        for array in self._arrays:
            checksum = _checksum(array, checksum)
        prefix = _PREFIX.pack(
            _MAGIC, len(self._description), zlib.crc32(self._description), checksum
        )
        for part in (prefix + self._description, *(array.data for array in self._arrays)):
            file.write(part)
            file.write(bytes(-file.tell() % _PAGE))


def unpack(path: Path, key: str) -> Profile | None:
    """None if the file is for another key, or is damaged."""
    try:
        content = content_of(path)
        magic, length, description_sum, arrays_sum = _PREFIX.unpack_from(content)
        text = bytes(content[_PREFIX.size : _PREFIX.size + length])
        if magic != _MAGIC or zlib.crc32(text) != description_sum:
            return None
        description = orjson.loads(text)
        if description["key"] != key:
            return None
        arrays, offset, checksum = [], _whole_pages(_PREFIX.size + length), 0
        for dtype, count in description["arrays"]:
            arrays.append(array := np.frombuffer(content, dtype, count, offset if count else 0))
            offset, checksum = offset + _whole_pages(array.nbytes), _checksum(array, checksum)
        unpacked: Profile | None = (
            _decode(description["profile"], arrays) if checksum == arrays_sum else None
        )
    except (ValueError, TypeError, LookupError, struct.error):
        return None
    return unpacked


def _decode(value: Any, arrays: list[Any]) -> Any:
    if isinstance(value, list):
        return tuple([item if type(item) in _PLAIN else _decode(item, arrays) for item in value])
    if not isinstance(value, dict):
        return value
    ((name, content),) = value.items()
    return _CLASSES[name](*_decode(content, arrays)) if name else arrays[content]
