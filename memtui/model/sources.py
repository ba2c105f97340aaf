"""Finds and reads the source files that a profile names. Its names are not to be trusted."""

import os
import stat
from pathlib import Path

MAX_SOURCE_BYTES = 2 << 20


def source_file(file: str, beside: Path) -> Path | None:
    """As an absolute path, if it is a regular file of modest size, here or beside the profile."""
    for folder in (Path(), beside) if file else ():
        try:
            path = (folder / file).resolve()
            status = os.stat(path)
        except (OSError, ValueError, RuntimeError):
            continue
        # Files under /proc look regular, and report no size.
        if stat.S_ISREG(status.st_mode) and 0 < status.st_size <= MAX_SOURCE_BYTES:
            return path
    return None


def source_lines(path: Path) -> list[str]:
    with path.open("rb") as file:
        return file.read(MAX_SOURCE_BYTES).decode(errors="replace").split("\n")
