"""A column whose length is not known until the last batch has been parsed."""

import mmap

import numpy as np
from numpy.typing import DTypeLike

from memtui.model.columns import Ints


class GrowingColumn:
    """Grows in pages of its own, which cost nothing until written and go back to the system whole.

    Columns that grow in turns on the heap leave holes there, of most of their own size again.
    Joining a list of arrays would need everything twice.
    """

    def __init__(self, dtype: DTypeLike) -> None:
        self._room: Ints = np.empty(0, dtype)
        self._length = 0

    def extend(self, values: Ints) -> None:
        length = self._length + len(values)
        if length > len(self._room):
            room = np.frombuffer(_pages(2 * length * self._room.itemsize), self._room.dtype)
            room[: self._length] = self.array()
            self._room = room
        self._room[self._length : length] = values
        self._length = length

    def array(self) -> Ints:
        return self._room[: self._length]


def _pages(size: int) -> mmap.mmap:
    try:
        return mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError as error:  # which would be taken for a fault of the file
        raise MemoryError from error
