"""Names the class of a model's `forward`, which no stack records, if its source is at hand."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path

from memtui.model.frames import Frame, Role
from memtui.model.sources import source_file, source_lines
from memtui.model.stacks import Stacks

_DEFINITION = re.compile(r"(\s*)(class|def)\s+([A-Za-z_]\w{0,99})\b", re.ASCII)
_MOST_FILES = 200


def with_classes(stacks: Stacks, beside: Path, note: Callable[[str], None]) -> Stacks:
    """The source is only searched as text. A line that is not in such a method gets no class."""
    files = dict.fromkeys(frame.file for frame in stacks.frames if frame.role == Role.MODEL)
    wanted = {file for file in list(files)[:_MOST_FILES] if file.endswith(".py")}

    @cache
    def lines_of(file: str) -> list[str]:
        try:
            return source_lines(path) if (path := source_file(file, beside)) else []
        except OSError:
            return []

    def named(frame: Frame) -> Frame:
        if frame.role != Role.MODEL or frame.file not in wanted:
            return frame
        return frame._replace(owner=_class_around(lines_of(frame.file), frame.line, frame.function))

    frames = tuple(map(named, stacks.frames))
    if not any(frame.owner for frame in frames):
        return stacks
    note("Modules are named after their classes, which were looked up in the source files here.")
    return replace(stacks, frames=frames)


def _class_around(lines: list[str], line: int, function: str) -> str:
    """The class that directly holds the method around a line, if the method has that name."""
    if not 0 < line <= len(lines):
        return ""
    around = _definitions_around(lines, line)
    is_method = len(around) > 1 and around[0] == ("def", function) and around[1][0] == "class"
    return around[1][1] if is_method else ""


def _definitions_around(lines: list[str], line: int) -> list[tuple[str, str]]:
    """The keyword and the name of each, innermost first."""
    found, own = [], lines[line - 1]
    indent = len(own) - len(own.lstrip()) + bool(_DEFINITION.match(own))
    for text in reversed(lines[:line]):
        if (definition := _DEFINITION.match(text)) and len(definition[1]) < indent:
            found.append((definition[2], definition[3]))
            indent = len(definition[1])
    return found
