"""Says how far a list or a page is scrolled.

It is a few words at the end of a line. A scroll bar would take a column from every name.
"""

from collections.abc import Sequence

from memtui.report.layout.lines import Line, cells, pad


def row_position(row: int, count: int) -> str:
    return f"{row + 1:,} of {count:,}"


def with_position(line: Line, position: str, width: int) -> Line:
    """The position at the right edge, in place of the line's last blanks."""
    line = list(line)
    while line and not line[-1][0].strip():
        line.pop()
    words = f" {position} "
    return [*pad(line, max(0, width - cells(words))), (words, "dim")]


def last_start(count: int, height: int) -> int:
    """The furthest that a page of so many lines scrolls."""
    return 0 if count <= height else count - max(1, height - 1)


def page(lines: Sequence[Line], start: int, width: int, height: int) -> list[Line]:
    """The lines in sight. If there are others, a last line says which these are."""
    if len(lines) <= height:
        return list(lines)
    shown = lines[start : start + max(1, height - 1)]
    position = f"lines {start + 1:,}-{start + len(shown):,} of {len(lines):,}"
    return [*shown, with_position([], position, width)]
