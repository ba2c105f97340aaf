"""Unpacks an archive and all that is in it, once, under one allowance.

What is packed goes to a single nameless file. What is not is read where it lies.
"""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from memtui.model.errors import Unreadable
from memtui.readers import pickles
from memtui.readers.stored import Entry, Kind, Stored
from memtui.readers.wrappings import packing, tars, zips
from memtui.readers.wrappings.allowance import Allowance, one_deeper
from memtui.readers.wrappings.contents import START_BYTES, Contents, kind_of
from memtui.readers.wrappings.members import Listing, Member

_MAX_NAMES = 32
"""Folders inside one another, in a member's name."""
_REST = "…"
"""Stands for the members that could not be listed."""


def unpack(path: Path, stored: Stored) -> Contents:
    return _Unpacker(path, stored).contents


class _Unpacker:
    def __init__(self, path: Path, stored: Stored) -> None:
        self.contents = Contents()
        self._allowance = Allowance(stored.size)
        self._outermost = self._kept(os.fdopen(os.dup(stored.file.fileno()), "rb"))
        self._scratch: IO[bytes] | None = None
        self._room = 0
        self._add(path, Member("", stored._replace(file=self._outermost)), 0)

    def _kept(self, file: IO[bytes]) -> IO[bytes]:
        weakref.finalize(self.contents, file.close)
        return file

    def _add(self, path: Path, member: Member, layers: int) -> Kind | None:
        """Take in a file or an archive, and say which it was. None for a checkpoint."""
        stored, layers = self._plain(member, layers)
        kind = kind_of(stored.read_at(0, START_BYTES))
        if kind is None:
            self.contents.files[path] = stored
            return Kind.FILE
        layers = one_deeper(layers)
        listing = (zips if kind == "zip" else tars).listing(stored, self._allowance)
        if listing.fault and not listing.members and not self.contents.folders:  # the outermost
            raise Unreadable(f"its {kind} data is cut off or damaged before its first member")
        pickle = zips.saved_pickle(listing.members) if kind == "zip" else None
        if pickle is None or pickle.why_left_out:
            if stored.losses and not listing.fault:
                listing = listing._replace(fault="the archive is cut off or damaged")
            self._add_members(path, listing, layers, are_counted=kind == "tar")
            return Kind.FOLDER
        stored, _ = self._plain(pickle, layers)
        if pickles.is_something_else(stored.read_at(0, pickles.SEARCHED_BYTES)):
            return None
        losses = [packing.cut_off("zip")] if listing.fault else []
        self.contents.files[path] = stored.with_losses(*losses)
        return Kind.FILE

    def _add_members(self, top: Path, listing: Listing, layers: int, are_counted: bool) -> None:
        self.contents.folders[top] = []
        named = [(_names(member.name), member) for member in listing.members]
        last = dict(named)
        for names in last:
            self._add_folders(top, names[:-1])
        for names, member in named:
            if not are_counted:
                self._allowance.count_member()
            path, why = top.joinpath(*names), member.why_left_out
            if last[names] is not member or path in self.contents.folders:
                why = "another member of the archive has the same name"
            if kind := Kind.LEFT_OUT if why else self._add(path, member, layers):
                self.contents.folders[path.parent].append(Entry(path, kind, why))
        if listing.fault:
            self.contents.folders[top].append(Entry(top / _REST, Kind.LEFT_OUT, listing.fault))

    def _add_folders(self, folder: Path, names: tuple[str, ...]) -> None:
        if folder.joinpath(*names) in self.contents.folders:
            return
        for name in names:
            above, folder = folder, folder / name
            if folder not in self.contents.folders:
                self._allowance.count_member()
                self.contents.folders[folder] = []
                self.contents.folders[above].append(Entry(folder, Kind.FOLDER))

    def _plain(self, member: Member, layers: int) -> tuple[Stored, int]:
        """A member's bytes under all compression, and how many layers deep they lie."""
        stored = member.stored
        losses: list[str] = []
        pieces = stored.pieces(packing.PIECE_BYTES)
        if stored.file is self._outermost:
            pieces = self._allowance.earning(pieces)
        if member.method or member.checksum is not None:
            pieces = zips.content(member, pieces, self._allowance, losses.append)
        chunks, deeper = packing.peeled(pieces, self._allowance, losses.append, layers)
        if member.method or deeper > layers:
            stored = self._written(chunks).with_losses(*stored.losses)
        elif member.checksum is not None:
            for _ in chunks:  # to the end, where the checksum is compared
                pass
        return stored.with_losses(*losses), deeper

    def _written(self, chunks: Iterator[bytes]) -> Stored:
        try:
            if self._scratch is None:
                self._scratch = self._kept(tempfile.TemporaryFile())  # noqa: SIM115
                self._room = shutil.disk_usage(tempfile.gettempdir()).free * 3 // 4
            start = self._scratch.tell()
            for chunk in chunks:
                if self._scratch.tell() + len(chunk) > self._room:
                    raise _no_room("it would take over three quarters of the free space")
                self._scratch.write(chunk)
            self._scratch.flush()
        except OSError as error:
            raise _no_room(str(error.strerror)) from None
        return Stored(self._scratch, start, self._scratch.tell() - start)


def _no_room(cause: str) -> Unreadable:
    return Unreadable(f"it cannot be unpacked to a temporary file ({cause}); set TMPDIR elsewhere")


def _names(name: str) -> tuple[str, ...]:
    """The folders and the file that a member's name gives, always below its archive."""
    parts = name[-4096:].replace("\\", "/").split("/")
    names = [part for part in parts if part not in ("", ".", "..")]
    return tuple(names[-_MAX_NAMES:]) or ("(no name)",)
