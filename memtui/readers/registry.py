"""The formats, and how a file's content chooses one. A new format needs one line here."""

from collections.abc import Iterator, Sequence
from importlib import import_module
from pathlib import Path
from typing import Protocol, cast, runtime_checkable

from memtui.model.profile import Profile
from memtui.readers.source import Source

# The first to recognise a file reads it. Each is imported only when its turn comes.
_MODULES = (
    "pytorch.trace",
    "pytorch.snapshot",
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
        """Raise `Unreadable` with the cause, and tell `source.note` of every repair."""


@runtime_checkable
class FolderReader(Protocol):
    """A reader whose producer spreads one run over several files."""

    def choose(self, files: Sequence[Path]) -> list[Path]:
        """From one folder's files, one for each run. `Source.beside` then reaches the others."""


def readers() -> Iterator[Reader]:
    for name in _MODULES:
        yield cast(Reader, import_module(f"memtui.readers.formats.{name}"))


def reader_for(source: Source) -> Reader | None:
    return next((reader for reader in readers() if reader.recognises(source)), None)
