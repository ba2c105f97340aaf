"""Where bytes lie, and what a folder on disk and an archive have in common."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from enum import Enum, auto
from pathlib import Path
from typing import IO, NamedTuple, Protocol


class Stored(NamedTuple):
    """A file, or a range of one. Safe to read from several processes at once."""

    file: IO[bytes]
    start: int
    size: int
    losses: tuple[str, ...] = ()
    """What went wrong in getting these bytes out of an archive."""

    @classmethod
    def whole(cls, file: IO[bytes]) -> "Stored":
        return cls(file, 0, os.fstat(file.fileno()).st_size)

    def read_at(self, start: int, end: int) -> bytes:
        count = min(end, self.size) - start
        return os.pread(self.file.fileno(), count, self.start + start) if count > 0 else b""

    def pieces(self, piece_bytes: int) -> Iterator[bytes]:
        for start in range(0, self.size, piece_bytes):
            yield self.read_at(start, start + piece_bytes)

    def part(self, start: int, size: int) -> "Stored":
        """As much of this range as there is."""
        return self._replace(start=self.start + start, size=max(0, min(size, self.size - start)))

    def with_losses(self, *losses: str) -> "Stored":
        return self._replace(losses=tuple(dict.fromkeys((*self.losses, *losses))))


class Kind(Enum):
    FILE = auto()
    FOLDER = auto()
    LINKED_FOLDER = auto()
    LEFT_OUT = auto()


class Entry(NamedTuple):
    path: Path
    kind: Kind
    why_left_out: str = ""


class Files(Protocol):
    """The disk, or the inside of an archive."""

    def entries(self, folder: Path) -> list[Entry]: ...

    def open(self, path: Path) -> AbstractContextManager[Stored]: ...
