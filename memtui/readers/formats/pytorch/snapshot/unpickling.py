"""Unpickles a snapshot, as plain data and in little memory.

The unpickler keeps every object that it has made, which for a snapshot is five times the file's
size. It also appends events to their list a thousand at a time, and asks us for more bytes in
between. So each time that it asks, the new events become columns, and only empty shells remain.
"""

import gc
import pickle
from collections.abc import Iterator
from typing import Any, NoReturn

from memtui.model.errors import Unreadable
from memtui.model.stacks import StackBuilder
from memtui.readers.blame import SURPRISES
from memtui.readers.formats.pytorch.snapshot.columns import Collector, Shelve
from memtui.readers.formats.pytorch.snapshot.tracebacks import Tracebacks
from memtui.readers.source import Source, as_file, is_padding

_PIECE_BYTES = 1 << 18
"""The objects of a piece this small are still in the CPU's cache when they are drained."""


class NotDrainable(Exception):
    """The pickle is laid out unlike PyTorch's own, or is damaged. Only a whole load can tell."""


class Traces:
    """The events of each device. Those that are drained during the load are no longer in its list."""

    def __init__(self, builder: StackBuilder, shelve: Shelve) -> None:
        self.tracebacks, self._shelve = Tracebacks(builder), shelve
        self._drained: dict[int, tuple[list[Any], Collector]] = {}
        """By the identity of the list."""
        self._empty_lists: list[list[Any]] = []
        """Any of them may yet become a list of events."""
        self._unsearched: list[Any] = []

    def collector(self) -> Collector:
        return Collector(self.tracebacks, self._shelve)

    def drain(self) -> None:
        made = gc.get_objects()  # the unpickler shows us nothing, but the collector sees it all
        gc.freeze()  # so that next time it lists only what is new
        if any(events for events, _ in self._drained.values()):
            self._unsearched = made
        else:
            self._find_lists([*self._unsearched, *made])
            self._unsearched = []
        for events, collector in self._drained.values():
            if events:
                _refuse_shells(events)
                collector.consume(events)

    def _find_lists(self, objects: list[Any]) -> None:
        new = [each for each in objects if type(each) is list and id(each) not in self._drained]
        for filled in filter(None, [*self._empty_lists, *new]):
            if type(filled[0]) is dict and "action" in filled[0]:
                self._drained[id(filled)] = filled, self.collector()
        self._empty_lists = [each for each in (*self._empty_lists, *new) if not each]

    def collected(self, lists: list[Any]) -> list[Collector]:
        """All the events of each of these lists, which are all that the snapshot has."""
        if self._drained:
            identities = list(map(id, lists))
            if any(identities.count(each) != 1 for each in self._drained):
                raise NotDrainable
            for events in lists:
                _refuse_shells(events)
        collectors = []
        for events in lists:
            _, collector = self._drained.get(id(events)) or (None, self.collector())
            collector.add(events)
            collectors.append(collector)
        return collectors


def _refuse_shells(events: list[Any]) -> None:
    """An empty event may be one that is listed twice, and was drained the first time."""
    if not all(events):
        raise NotDrainable


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise Unreadable(
            f"this pickle refers to {module[:60]}.{name[:60]}, and memtui runs no code from a file;"
            " a memory snapshot holds plain data only"
        )


def unpickle(source: Source, chunks: Iterator[bytes], into: Traces | None) -> Any:
    """With `into`, only for a process of its own: it freezes the garbage collector's objects."""

    def pieces() -> Iterator[bytes]:
        for chunk in chunks:
            for start in range(0, len(chunk), _PIECE_BYTES):
                yield chunk[start : start + _PIECE_BYTES]
                if into is not None:
                    try:
                        into.drain()
                    except SURPRISES:
                        raise NotDrainable from None

    stream = as_file(pieces())
    if into is not None:
        gc.freeze()  # our own lists are not to be drained
    try:
        root = _DataOnly(stream).load()
    except (Unreadable, MemoryError, NotDrainable):
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise Unreadable(
            f"the pickle is cut off or damaged ({str(error)[:80] or type(error).__name__}),"
            " and a part of one cannot be read; copy or dump it again"
        ) from None
    into = None  # what follows holds no events
    if not all(map(is_padding, iter(stream.read1, b""))):
        source.note_loss("Data after the end of the pickle, perhaps a second one, was left out.")
    return root
