"""Lists a zip's members, and unpacks them.

`zipfile` reads the directory. The rest is ours, since it gives nothing of a zip that is cut off,
and unpacks bzip2 and LZMA without a bound.
"""

import io
import re
import stat
import struct
import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import chain, pairwise
from typing import NamedTuple

from memtui.model.errors import Unreadable
from memtui.readers.stored import Stored
from memtui.readers.wrappings import decoders, packing
from memtui.readers.wrappings.allowance import Allowance
from memtui.readers.wrappings.members import LINK, Listing, Member

_HEADER = struct.Struct("<4s2xHH4xIIIHH")
_HEADER_MAGIC, _SIZES_MAGIC = b"PK\3\4", b"PK\7\x08"
_ENCRYPTED, _SIZES_FOLLOW = 1, 8
_SEE_ZIP64 = 0xFFFFFFFF
_ONE_STREAM = re.compile(rb"(?!)")
_METHODS = {
    zipfile.ZIP_DEFLATED: packing.Packing("zip", _ONE_STREAM, decoders.deflate),
    zipfile.ZIP_LZMA: packing.Packing("zip", _ONE_STREAM, partial(decoders.xz, bare=True)),
    zipfile.ZIP_BZIP2: packing.BZIP2,
    93: packing.ZSTD,
    95: packing.XZ,
}
_DAMAGED = "The zip data is damaged: values may be wrong."
_TORCH_RECORD = re.compile(r"data\.pkl|byteorder|data/[^/]*|\.[^/]*(?:/[^/]*)?")


class _Header(NamedTuple):
    """What stands before a member's data."""

    magic: bytes
    flags: int
    method: int
    checksum: int
    packed_size: int
    size: int
    name_size: int
    extra_size: int

    @property
    def length(self) -> int:
        return _HEADER.size + self.name_size + self.extra_size


def listing(archive: Stored, allowance: Allowance) -> Listing:
    try:
        with zipfile.ZipFile(_Directory(archive, allowance)) as directory:
            infos = sorted(directory.infolist(), key=lambda info: info.header_offset)
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError, struct.error):
        fault = "the zip data is cut off or damaged there"
        return Listing(list(_without_directory(archive, allowance)), fault)
    for first, second in pairwise(infos):
        if first.header_offset + _HEADER.size + first.compress_size > second.header_offset:
            raise Unreadable("its members overlap: it is damaged, or made to unpack without limit")
    members = [_listed(archive, info) for info in infos if not info.filename.endswith("/")]
    # Of zips that were joined, the directory at the end lists only the last.
    is_whole = infos[0].header_offset == 0 if infos else _header(archive, 0) is None
    return Listing(members, "" if is_whole else "it is data that the zip's directory does not list")


def saved_pickle(members: list[Member]) -> Member | None:
    """If `torch.save` wrote these, the pickle. A zipped folder may have a `data.pkl` too."""
    pickle = next((m for m in members if m.name.partition("/")[2] == "data.pkl"), None)
    if pickle is None:
        return None
    top = pickle.name.removesuffix("data.pkl")
    names = {member.name.removeprefix(top) for member in members}
    has_version = not names.isdisjoint(("version", ".data/version"))
    return pickle if has_version or all(map(_TORCH_RECORD.fullmatch, names)) else None


def content(
    member: Member, pieces: Iterator[bytes], allowance: Allowance, tell: packing.Tell
) -> Iterator[bytes]:
    """Unpack a member's pieces, and compare them with its checksum."""
    if member.method == zipfile.ZIP_LZMA:
        # A version and a length, then the settings. LZMA's own header has a size after those.
        start = packing.at_least(9, pieces)
        pieces = chain([start[4:9] + b"\xff" * 8 + start[9:]], pieces)
    if member.method:
        pieces = packing.unpacked(_METHODS[member.method], pieces, allowance, tell)
    checksum = 0
    for piece in pieces:
        checksum = zlib.crc32(piece, checksum)
        yield piece
    if member.checksum not in (None, checksum):
        tell(_DAMAGED)


def _header(archive: Stored, at: int) -> _Header | None:
    data = archive.read_at(at, at + _HEADER.size) if at >= 0 else b""
    if len(data) < _HEADER.size or not data.startswith(_HEADER_MAGIC):
        return None
    return _Header(*_HEADER.unpack(data))


def _listed(archive: Stored, info: zipfile.ZipInfo) -> Member:
    header = _header(archive, info.header_offset)
    if header is None:
        return Member(info.filename, archive.part(0, 0), "its header in the zip is damaged")
    stored = archive.part(info.header_offset + header.length, info.compress_size)
    if stat.S_ISLNK(info.external_attr >> 16):
        return Member(info.filename, stored, LINK)
    why = _why_left_out(info.flag_bits, info.compress_type)
    return Member(info.filename, stored, why, info.compress_type, info.CRC)


def _why_left_out(flags: int, method: int) -> str:
    if flags & _ENCRYPTED:
        return "it is encrypted; unpack it first"
    if method and method not in _METHODS:
        return f"it is packed by a method that memtui lacks (number {method}); unpack it first"
    return ""


def _without_directory(archive: Stored, allowance: Allowance) -> Iterator[Member]:
    """The directory comes last, so a cut takes it. Go from each member to the next instead."""
    at = 0
    while (header := _header(archive, at)) is not None:
        allowance.count_listing(4 * header.length)  # it is far slower than reading a directory
        text = archive.read_at(at + _HEADER.size, at + header.length)
        name, extra = text[: header.name_size].decode(errors="replace"), text[header.name_size :]
        start, size, checksum = at + header.length, header.packed_size, None
        if header.flags & _SIZES_FOLLOW:
            size = _find(archive, _SIZES_MAGIC, start) - start
            at = _find(archive, _HEADER_MAGIC, start + size)
        else:
            if size == _SEE_ZIP64:
                size = int.from_bytes(extra[12:20], "little")
            at, checksum = start + size, header.checksum
        stored = archive.part(start, size)
        if start + size > archive.size:
            stored, checksum = stored.with_losses(packing.cut_off("zip")), None
        if not name.endswith("/"):
            why = _why_left_out(header.flags, header.method)
            yield Member(name, stored, why, header.method, checksum)


def _find(archive: Stored, magic: bytes, start: int) -> int:
    """Where it next occurs, or else a place past the end."""
    step = 1 << 14
    for at in range(start, archive.size, step):
        if (found := archive.read_at(at, at + step + len(magic)).find(magic)) >= 0:
            return at + found
    return max(start, archive.size + 1)


class _Directory(io.RawIOBase):
    """The zip as `zipfile` sees it, which counts what it asks for before reading that."""

    def __init__(self, archive: Stored, allowance: Allowance) -> None:
        self._archive, self._allowance, self._at = archive, allowance, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        at = offset + (0, self._at, self._archive.size)[whence]
        if at < 0:
            raise OSError("before the start")
        self._at = at
        return at

    def read(self, size: int = -1) -> bytes:
        wanted = self._archive.part(self._at, self._archive.size if size < 0 else size)
        self._allowance.count_listing(wanted.size)
        self._at += wanted.size
        return wanted.read_at(0, wanted.size)
