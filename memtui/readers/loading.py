"""Opens one input, and makes sure that every failure names the file and the cause."""

import gc
import os
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from memtui.model.errors import Error, Unreadable, Unrecognised
from memtui.model.memory import MemoryTimeline
from memtui.model.profile import Profile
from memtui.model.text import clean
from memtui.model.validation import validate
from memtui.readers import registry
from memtui.readers.blame import surprises_reported
from memtui.readers.cache import store as cache
from memtui.readers.parsing.origins import with_origins
from memtui.readers.source import Progress, Source

STDIN = Path("-")


class Input(NamedTuple):
    """One profile on disk."""

    path: Path
    parts: tuple[str, ...] = ()
    """For a run that a reader claimed in a folder, the names of all its files."""
    label: str = ""
    """The folder as the user named it, if this is all that it holds."""

    @property
    def name(self) -> str:
        if self.path == STDIN:
            return "stdin"
        return clean(self.label or str(self.path))

    @property
    def size_bytes(self) -> int:
        """Roughly how much there is to parse; 0 for a pipe, or a file that is not there."""
        try:
            paths = [self.path.parent / name for name in self.parts] or [self.path]
            return sum(path.stat().st_size * (10 if path.suffix == ".gz" else 1) for path in paths)
        except OSError:
            return 0


def load(
    chosen: Input,
    progress: Progress | None = None,
    *,
    use_cache: bool = True,
    workers: int | None = None,
) -> Profile:
    try:
        with _opened(chosen.path) as file, _collector_paused():
            source = Source(chosen.path, file, progress, workers=workers, parts=chosen.parts)
            key = cache.identity(source) if use_cache and chosen.path != STDIN else None
            profile = cache.fetch(source, key) if key else None
            if profile is None:
                with surprises_reported():
                    profile = _read(source)
                if key:
                    cache.store(source, key, profile)
    except Unrecognised as error:
        raise Unrecognised(f"{chosen.name}: {error}") from None
    except Error as error:
        raise Error(f"{chosen.name}: {error}") from error.__cause__
    except FileNotFoundError:
        raise Error(f"{chosen.name}: no such file or folder; check the path") from None
    except OSError as error:
        raise Error(f"{chosen.name}: cannot be read: {error.strerror or error}") from None
    except MemoryError:
        raise Error(f"{chosen.name}: there is not enough memory to read it") from None
    return replace(profile, name=chosen.name)


def _read(source: Source) -> Profile:
    if not source.head.strip():
        cause = "its gzip data is cut off or damaged" if source.notes else "the file is empty"
        raise Unreadable(f"{cause}; the run may have ended before the profile was written")
    reader = registry.reader_for(source)
    if reader is None:
        raise Unrecognised(
            "not a profile that memtui reads, or cut off at its very start;"
            " see `memtui --help` for the formats"
        )
    with np.errstate(all="ignore"):  # what overflows is caught just below
        profile = reader.read(source)
    validate(profile)
    return replace(
        profile,
        stacks=with_origins(profile.stacks),
        calls=profile.calls and replace(profile.calls, signatures=_safe(profile.calls.signatures)),
        timelines=tuple(map(_safe_timeline, profile.timelines)),
        losses=_safe(tuple(source.losses)),
        notes=_safe((*source.notes, *profile.notes)),
        marks=_safe(tuple(sorted(profile.marks, key=lambda mark: (mark.start, -mark.end)))),
    )


def _safe(value: Any) -> Any:
    """Text, or tuples that hold text, made safe to print. `StackBuilder` does so for frames."""
    if isinstance(value, str):
        return clean(value)
    if not isinstance(value, tuple):
        return value
    return getattr(value, "_make", tuple)(map(_safe, value))


def _safe_timeline(memory: MemoryTimeline) -> MemoryTimeline:
    tensors = memory.blocks.tensors if memory.blocks else ()
    texts = (value for tensor in tensors for value in tensor if isinstance(value, str))
    if memory.blocks is not None and not all(map(str.isprintable, texts)):
        memory = replace(
            memory, blocks=replace(memory.blocks, tensors=_safe(memory.blocks.tensors))
        )
    return replace(memory, device=clean(memory.device))


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    """A file that can be read at any offset. A pipe is first copied to a nameless one."""
    with ExitStack() as stack:
        if path == STDIN:
            if sys.stdin is None or sys.stdin.isatty():
                state = "closed" if sys.stdin is None else "a terminal"
                raise Unreadable(f"it is {state}; pipe a profile in, or name a file")
            file: IO[bytes] = sys.stdin.buffer
        else:
            file = stack.enter_context(path.open("rb"))
        mode = os.fstat(file.fileno()).st_mode
        if stat.S_ISCHR(mode) or stat.S_ISBLK(mode):
            raise Unreadable("it is a device, not a profile")
        if not stat.S_ISREG(mode):
            import tempfile

            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(file, copy, 1 << 20)
            copy.flush()
            file = copy
        yield file


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Parsers make millions of short-lived containers and no cycles; collecting halves their speed."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
