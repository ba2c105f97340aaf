"""The formats, and how a file's content chooses one. A new format needs one line here."""

from collections.abc import Iterator, Sequence
from functools import cache
from importlib import import_module
from typing import Protocol, cast, runtime_checkable

from memtui.model.profile import Profile
from memtui.readers.claims import File, Run
from memtui.readers.source import Source

# The first to recognise a file reads it. Each is imported only when its turn comes.
_MODULES = (
    "pytorch.trace",
    "pytorch.snapshot.reader",
    "pytorch.memory_timeline",
    "megengine.graph",
    "megengine.timeline",
    "jittor.dump",
    "jittor.report",
    "paddle.trace",
    "ascend.output",
    "chrome",
    "mindspore.tracker",
    "mindspore.plan_json",
    "paddle.records",
    "paddle.blocks",
    "mindspore.plan",
    "xla.xplane",
    "xla.pprof",
    "paddle.summary",  # last: it searches a whole log
)


class Reader(Protocol):
    """A module that reads one format."""

    def recognises(self, source: Source) -> bool:
        """Judge by `source.head`, never by the file's name."""

    def read(self, source: Source) -> Profile:
        """Raise `Unreadable` with the cause, and tell `source.note` of every repair.

        What is left out and could matter to memory goes to `source.note_loss`.
        """


@runtime_checkable
class FolderReader(Protocol):
    """A reader whose producer spreads one run over several files."""

    def choose(self, files: Sequence[File]) -> list[Run]:
        """The runs among one folder's files. A name alone must never make a run."""


@cache
def _reader(name: str) -> Reader:
    return cast(Reader, import_module(f"memtui.readers.formats.{name}"))


def readers() -> Iterator[Reader]:
    return map(_reader, _MODULES)


def name_for(source: Source) -> str | None:
    return next((name for name in _MODULES if _reader(name).recognises(source)), None)


def reader_for(source: Source) -> Reader | None:
    name = name_for(source)
    return None if name is None else _reader(name)
