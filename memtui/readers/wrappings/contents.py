"""How an archive starts, and what one holds once unpacked."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from memtui.readers.stored import Entry, Stored

START_BYTES = 512
_TAR_CHECKSUM = re.compile(rb" *([0-7]{1,7})(?:\0| \0)")


@dataclass
class Contents:
    files: dict[Path, Stored] = field(default_factory=dict)
    folders: dict[Path, list[Entry]] = field(default_factory=dict)


def kind_of(start: bytes) -> Literal["zip", "tar"] | None:
    if start.startswith((b"PK\3\4", b"PK\5\6")):
        return "zip"
    if start.startswith((b"ustar\0", b"ustar  \0"), 257):
        return "tar"
    checksum = _TAR_CHECKSUM.match(start, 148, 156)  # the oldest tars have no magic number
    if checksum and int(checksum[1], 8) == sum(start[:148] + b" " * 8 + start[156:START_BYTES]):
        return "tar"
    return None
