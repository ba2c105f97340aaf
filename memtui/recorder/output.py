"""The file: the profiler's Chrome trace, with one more key. docs/recorder.md has its fields.

The profiler's own way of adding metadata damages escapes, so its text is edited instead.
"""

import heapq
import json
import mmap
import os
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import IO, Any, NamedTuple

VERSION = 1

_MARK = re.compile(rb'"name": ?"memtui-(line|step|end) (\d+)"')
_SCALARS = re.compile(rb'"Concrete Inputs": ?\[(?:\s*"[^"]*",?)*\s*\]')
_NEEDS_SCALARS = re.compile(rb'"name": ?"aten::\w*(?:conv|attention)')
"""Their scalars are settings, such as a stride, which decide how much arithmetic they do."""
_TIME = re.compile(rb'"ts": ?([\d.]+)')
_THREAD = re.compile(rb'"pid": ?(\d+),\s*"tid": ?(\d+)')
_EVENT_END = re.compile(rb"\}\s*\}\s*,")
_TRACE_NAME = re.compile(rb'"traceName": ?"[^"]*"')


class Mark(NamedTuple):
    number: int
    time_ns: int
    """On the trace's clock."""


class Edit(NamedTuple):
    start: int
    end: int
    text: bytes


class Marks(NamedTuple):
    lines: list[Mark]
    steps: list[Mark]
    ends: list[Mark]
    thread: list[int]
    """The process and the thread that set them."""


def _marks_in(text: mmap.mmap) -> tuple[Marks, list[Edit]]:
    """The marks, and the edits that take them out."""
    marks, edits = Marks([], [], [], []), []
    for found in _MARK.finditer(text):
        start, closing = text.rfind(b"{", 0, found.start()), _EVENT_END.search(text, found.end())
        assert closing is not None
        event = text[start : closing.end()]
        time, thread = _TIME.search(event), _THREAD.search(event)
        assert time is not None and thread is not None
        mark = Mark(int(found[2]), int(Decimal(time[1].decode()) * 1000))
        {b"line": marks.lines, b"step": marks.steps, b"end": marks.ends}[found[1]].append(mark)
        marks.thread[:] = map(int, thread.groups())
        edits.append(Edit(start, closing.end(), b""))
    marks.lines.sort(key=lambda mark: mark.time_ns)
    marks.steps.sort(key=lambda mark: mark.time_ns)
    return marks, edits


def _without_scalars(text: mmap.mmap) -> Iterator[Edit]:
    """An operator's scalar arguments could be the user's data."""
    for found in _SCALARS.finditer(text):
        if not _NEEDS_SCALARS.match(text, text.rfind(b'"name"', 0, found.start())):
            yield Edit(found.start(), found.end(), b'"Concrete Inputs": []')


def _copy_events(text: mmap.mmap, file: IO[bytes]) -> Marks:
    """Up to the last edit. The steps take the place of the first mark."""
    marks, edits = _marks_in(text)
    edits[:1] = [each._replace(text=_step_events(marks)) for each in edits[:1]]
    for edit in heapq.merge(edits, _without_scalars(text)):
        if edit.start >= text.tell():  # else it is inside a mark
            file.write(text.read(edit.start - text.tell()).rstrip() + edit.text)
            text.seek(edit.end)
    return marks


def _step_events(marks: Marks) -> bytes:
    """As the profiler's own schedule would have written them, so that other tools see steps too."""
    events = []
    for (number, start), (_, end) in zip(marks.steps, marks.steps[1:]):
        ts, dur = (f"{ns // 1000}.{ns % 1000:03}" for ns in (start, end - start))
        events.append(
            f'\n  {{\n    "ph": "X", "cat": "user_annotation", "name": "ProfilerStep#{number}",'
            f' "pid": {marks.thread[0]}, "tid": {marks.thread[1]}, "ts": {ts}, "dur": {dur}\n  }},'
        )
    return "".join(events).encode()


def _members(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields, separators=(",", ":"), default=str)[1:-1].encode()


class RecordingFile:
    """What later steps add comes last in the file, so that only that part is written again."""

    def __init__(
        self,
        path: str,
        export: Callable[[str], None],
        fields: Callable[[Marks], dict[str, Any]],
        later: dict[str, Any],
    ) -> None:
        exported, draft = (f"{path}.{os.getpid()}.{name}" for name in ("trace", "draft"))
        self._later_bytes = 0
        self._file = open(draft, "wb")  # noqa: SIM115 - it stays open for `update`
        try:
            export(exported)
            self._write(exported, fields)
            self.update(later)
            os.replace(draft, path)
        finally:
            for each in (exported, draft):
                if os.path.exists(each):
                    os.unlink(each)

    def _write(self, exported: str, fields: Callable[[Marks], dict[str, Any]]) -> None:
        with open(exported, "rb") as source:
            text = mmap.mmap(source.fileno(), 0, access=mmap.ACCESS_READ)
        marks = _copy_events(text, self._file)
        while len(text) - text.tell() > 2 << 20:
            self._file.write(text.read(1 << 20))
        ending = _TRACE_NAME.sub(b'"traceName": "memtui record"', text.read())
        self._file.write(ending.rstrip().removesuffix(b"}").rstrip())
        self._file.write(b',\n"memtui":{%s,\n' % _members({"version": VERSION, **fields(marks)}))
        self._later_at = self._file.tell()

    def update(self, later: dict[str, Any]) -> None:
        """One write, padded to cover the last, so that the file is whole before and after it."""
        text = (_members(later) + b"}}\n").ljust(self._later_bytes)
        self._later_bytes = len(text)
        self._file.seek(self._later_at)
        self._file.write(text)
        self._file.flush()

    def close(self) -> None:
        self._file.close()
