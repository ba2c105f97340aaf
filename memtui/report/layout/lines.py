"""Lines of styled text, and fitting them to a width. Styles are names; the explorer colours them."""

import textwrap
from typing import NamedTuple

Span = tuple[str, str]
"""Text, and its styles separated by spaces."""
Line = list[Span]

_ASCII = str.maketrans("▁▂▃▄▅▆▇█░▒▓■│┤┴─━╸╌▲▼▸▾›‹·…×←→↑↓", "__..oo##:+@#|++-=--^v>v><-~x<>^v")


class Terminal(NamedTuple):
    """What text is laid out for."""

    width: int | None = None
    """None for a file or a pipe, where nothing needs to be left out."""
    ascii: bool = False


def cells(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def width_of(line: Line) -> int:
    return sum(cells(text) for text, _ in line)


def plain(line: Line) -> str:
    return "".join(text for text, _ in line).rstrip()


def to_ascii(text: str) -> str:
    """The same width, in characters that any terminal has."""
    text = text.translate(_ASCII)
    return text if text.isascii() else "".join(c if c.isascii() else "?" * cells(c) for c in text)


def _head(text: str, width: int) -> str:
    text = text[: max(0, width)]
    while cells(text) > width and text:
        text = text[:-1]
    return text


def shorten(text: str, width: int) -> str:
    """Cut in the middle: both ends of a path or a kernel's name tell more than its middle."""
    if len(text) <= 4 * width and cells(text) <= width:
        return text
    if width < 2:
        return "…"[: max(0, width)]
    ending = _head(text[::-1], (width - 1) * 2 // 5)[::-1]
    return f"{_head(text, width - 1 - cells(ending))}…{ending}"


def crop(line: Line, width: int) -> Line:
    """Cut at the end."""
    if width_of(line) <= width:
        return line
    kept, room = [], width - 1
    for text, style in line:
        kept.append((part := _head(text, room), style))
        room -= cells(part)
        if part != text:
            break
    return [*kept, ("…", "dim")] if width > 0 else []


def pad(line: Line, width: int) -> Line:
    line = crop(line, width)
    return [*line, (" " * (width - width_of(line)), "")]


def spread(left: Line, right: Line, width: int) -> Line:
    """One part at each edge. The right one gives way, and is dropped if little of it would show."""
    room = width - width_of(left) - 2
    if room < min(12, width_of(right)):
        return crop(left, width)
    right = crop(right, room)
    return [*pad(left, width - width_of(right)), *right]


def wrapped(text: str, width: int, style: str = "", indent: str = "") -> list[Line]:
    parts = textwrap.wrap(text, max(width - len(indent), 10), break_on_hyphens=False) or [""]
    return [[(indent + part, style)] for part in parts]


def joined(parts: list[Span], separator: str = " · ") -> Line:
    line: Line = []
    for part in parts:
        if part[0]:
            line += [(separator, "dim"), part] if line else [part]
    return line
