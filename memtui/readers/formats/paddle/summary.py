"""What `memory_summary()` printed, anywhere in a text file."""

import re

from memtui.model.profile import Profile
from memtui.readers.formats.paddle import folder, printed
from memtui.readers.source import Source

_TITLE = re.compile(printed.FIRST_TITLE.encode() + rb'(?!":)')
"""As a key in JSON, it only names the table."""


def recognises(source: Source) -> bool:
    if b"\0" in source.head[:4096]:
        return False
    carried = b""
    for chunk in source.chunks():
        if _TITLE.search(carried + chunk):
            return True
        carried = chunk[-len(printed.FIRST_TITLE) :]
    return False


def read(source: Source) -> Profile:
    return folder.profile(source, "paddle-summary", printed.timeline)
