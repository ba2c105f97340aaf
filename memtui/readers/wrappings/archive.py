"""Recognises a zip or a tar, and shows what was unpacked from it as a folder."""

import os
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from memtui.model.errors import Error, Unreadable
from memtui.readers import pickles
from memtui.readers.stored import Entry, Stored
from memtui.readers.wrappings import packing
from memtui.readers.wrappings.allowance import Allowance
from memtui.readers.wrappings.contents import START_BYTES, Contents, kind_of

_KEPT = 2
"""Archives stay unpacked between being searched and being read: the input and its baseline."""
_recent: dict[tuple[object, ...], "Archive"] = {}


class Archive:
    """Its paths are `archive/member`. They are only keys, and never reach the system."""

    def __init__(self, path: Path, contents: Contents) -> None:
        self.path, self._contents = path, contents

    @property
    def is_folder(self) -> bool:
        """What `torch.save` writes is not: its content is its pickle."""
        return self.path in self._contents.folders

    @property
    def is_checkpoint(self) -> bool:
        return not self.is_folder and self.path not in self._contents.files

    def has_folder(self, path: Path) -> bool:
        return path in self._contents.folders

    def has_file(self, path: Path) -> bool:
        return path in self._contents.files

    def entries(self, folder: Path) -> list[Entry]:
        return list(self._contents.folders.get(folder, ()))

    def open(self, path: Path) -> AbstractContextManager[Stored]:
        return nullcontext(self.content(path))

    def content(self, path: Path) -> Stored:
        if path in self._contents.files:
            return self._contents.files[path]
        if self.is_checkpoint:
            raise Unreadable(pickles.CHECKPOINT)
        raise Unreadable("its archive changed while it was being read; try again")


def opened(path: Path, stored: Stored) -> Archive | None:
    """None if the file is no archive."""
    if not is_archive(stored):
        return None
    from memtui.readers.wrappings.unpacking import unpack

    status = os.fstat(stored.file.fileno())
    key = (path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    archive = _recent.pop(key, None) or Archive(path, unpack(path, stored))
    _recent[key] = archive
    for old in list(_recent)[:-_KEPT]:
        _recent.pop(old, None)
    return archive


def is_archive(stored: Stored) -> bool:
    start = stored.read_at(0, START_BYTES)
    if packing.name_of(start):
        allowance = Allowance(stored.size)
        try:
            pieces = allowance.earning(stored.pieces(1 << 12))
            chunks, _ = packing.peeled(pieces, allowance, lambda loss: None)
            start = packing.at_least(START_BYTES, chunks)
        except Error:
            return False  # reading it as a profile will tell
    return kind_of(start) is not None
