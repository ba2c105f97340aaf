"""What `memory_summary()` printed, anywhere in a text file."""

from memtui.model.profile import Profile
from memtui.readers.formats.paddle import folder, printed
from memtui.readers.source import Source


def recognises(source: Source) -> bool:
    if b"\0" in source.head[:4096]:
        return False
    title, carried = printed.FIRST_TITLE.encode(), b""
    for chunk in source.chunks():
        if title in carried + chunk:
            return True
        carried = chunk[-len(title) :]
    return False


def read(source: Source) -> Profile:
    return folder.profile(source, "paddle-summary", printed.timeline)
