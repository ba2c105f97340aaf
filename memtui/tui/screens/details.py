"""The detail view of a row: its values, its whole stack, and the source if it is on this machine."""

import os
import stat
from pathlib import Path

from memtui.analysis.table import Table, Unit
from memtui.model.frames import Frame, Kind, Origin
from memtui.report.layout.cells import cell
from memtui.report.layout.lines import Line, cells, wrapped
from memtui.report.layout.tree_rows import frame_style

MAX_SOURCE_BYTES = 2 << 20
_CONTEXT_LINES = 5


def source_file(frame: Frame, beside: Path) -> Path | None:
    """The frame's file as an absolute path, if it is a regular file of modest size."""
    for folder in (Path(), beside) if frame.file and frame.line else ():
        try:
            path = (folder / frame.file).resolve()
            status = os.stat(path)
        except (OSError, ValueError, RuntimeError):
            continue
        # Files under /proc look regular, and report no size.
        if stat.S_ISREG(status.st_mode) and 0 < status.st_size <= MAX_SOURCE_BYTES:
            return path
    return None


def best_source(frames: list[Frame], beside: Path) -> tuple[Frame, Path] | None:
    """The innermost frame whose file is here, the user's own if there is one."""
    placed = dict.fromkeys(frame for frame in reversed(frames) if frame.path)
    for frame in sorted(placed, key=lambda frame: frame.origin != Origin.USER):
        if path := source_file(frame, beside):
            return frame, path
    return None


def _source_lines(frame: Frame, path: Path) -> list[Line]:
    try:
        with path.open("rb") as file:
            text = file.read(MAX_SOURCE_BYTES).decode(errors="replace").split("\n")
    except OSError as error:
        return [[(f" {path}: {error.strerror}", "dim")]]
    first = max(1, frame.line - _CONTEXT_LINES)
    lines: list[Line] = [[(f" {path}", "heading")]]
    for number, code in enumerate(text[first - 1 : frame.line + _CONTEXT_LINES], first):
        here = number == frame.line
        gutter = (f" {'▸' if here else ' '}{number:>5}  ", "cursor" if here else "dim")
        lines.append([gutter, (code.rstrip().expandtabs(4)[:400], "title" if here else "")])
    return lines


def _values(table: Table, row: int, width: int) -> list[Line]:
    lines: list[Line] = []
    for column in sorted(table.columns, key=lambda column: column.unit.is_number):
        (value,) = table.values(column.key, row, row + 1)
        text = cell(value, column.unit)
        if value is None or not text or column.key in ("depth", "label"):
            continue
        if column.key == "names" and len(value) < 2:
            continue
        if column.unit in (Unit.BYTES, Unit.SIGNED_BYTES) and abs(value) >= 1024:
            text += f"  ({value:,} bytes)"
        title = {"%": "Share", "Stack": "Name"}.get(column.title, column.title or column.key)
        for at, part in enumerate(wrapped(text + "%" * (column.unit == Unit.SHARE), width - 15)):
            lines.append([(f" {'' if at else title:<13}", "dim"), *part])
    return lines


def detail_lines(
    table: Table, row: int, frames: list[Frame], beside: Path, width: int
) -> list[Line]:
    lines = _values(table, row, width)
    if source := best_source(frames, beside):
        lines += [[], *_source_lines(*source)]
    if frames:
        lines += [[], [(" Stack, innermost first", "heading")]]
    for frame in reversed(frames):
        name = frame.function if frame.kind == Kind.PYTHON else frame.label
        named = wrapped(name, width - 1, frame_style(frame), "   ")
        if frame.path and cells(named[-1][0][0] + frame.path) + 3 <= width:
            named[-1].append((f"  {frame.path}", "dim"))
        elif frame.path:
            named += wrapped(frame.path, width - 1, "dim", "     ")
        lines += named
    return lines
