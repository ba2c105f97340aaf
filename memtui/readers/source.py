"""An input file as readers see it: unpacked, in UTF-8, with a place to leave notes."""

import codecs
import io
import os
import zlib
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import IO, Any

from memtui.model import units
from memtui.model.errors import Unreadable
from memtui.model.profile import Loss
from memtui.readers import limits

Progress = Callable[[float], None]
"""Told the share of the input read so far. It may raise, to cancel the load."""

HEAD_BYTES = 1 << 20
_CHUNK_BYTES = 1 << 20
_GZIP_MAGIC = b"\x1f\x8b"


class Source:
    def __init__(
        self,
        path: Path,
        file: IO[bytes],
        progress: Progress | None = None,
        *,
        workers: int | None = None,
        parts: tuple[str, ...] = (),
    ) -> None:
        self.path = path
        self.file = file
        self.size = os.fstat(file.fileno()).st_size
        self.progress = progress or (lambda share: None)
        self.workers = workers
        """How many processes may parse it; None for one per permitted core."""
        self.parts = parts
        """The names of the files that make up this run, if it was found in a folder."""
        self.notes: list[str] = []
        self.losses: list[Loss] = []
        """Those of the notes that `note_loss` took."""
        self.looked_beside = False
        self._told: Source | None = None
        self._holds_memory = True
        self.streamed_bytes = 0
        self._magic = self.read_at(0, 4)

    @property
    def whole_folder(self) -> bool:
        """The user named the folder, so files beside this one belong to the same profile."""
        return bool(self.parts)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            if self._told is not None:
                self._told.note(f"{self.path.name}: {text}")

    def note_loss(self, text: str, device: str | None = None) -> None:
        """A note that data which could matter to memory is missing, so that no check passes."""
        self.note(text)
        if (loss := Loss(text, device)) not in self.losses:
            self.losses.append(loss)
            if self._told is not None and self._holds_memory:
                self._told.note_loss(f"{self.path.name}: {text}", device)

    def forget_notes(self) -> None:
        """Before reading it all again in another way."""
        self.notes.clear()
        self.losses.clear()

    def read_at(self, start: int, end: int) -> bytes:
        """Bytes as they are on disk. Safe to call from several processes at once."""
        return os.pread(self.file.fileno(), end - start, start)

    @property
    def is_plain(self) -> bool:
        """Offsets into `chunks` are offsets into the file."""
        return not self._magic.startswith(_GZIP_MAGIC) and _encoding(self._magic) is None

    @cached_property
    def head(self) -> bytes:
        """The start of the content, for recognising it."""
        head = b""
        for chunk in self._decoded(lambda share: None):
            head += chunk
            if len(head) >= HEAD_BYTES:
                break
        return head[:HEAD_BYTES]

    def chunks(self) -> Iterator[bytes]:
        for chunk in self._decoded(self.progress):
            self.streamed_bytes += len(chunk)
            yield chunk

    def stream(self) -> io.BufferedReader:
        return as_file(self.chunks())

    def read(self) -> bytes:
        content = io.BytesIO()
        for chunk in self.chunks():
            content.write(chunk)
            if content.tell() > limits.MAX_WHOLE_BYTES:
                limit = units.size(limits.MAX_WHOLE_BYTES)
                raise Unreadable(f"it is larger than {limit}, the limit for this format")
        return content.getvalue()

    def text(self) -> str:
        content = self.read()
        try:
            return content.decode()
        except UnicodeDecodeError:
            self.note("Bytes that are not UTF-8 were replaced.")
            return content.decode(errors="replace")

    def beside(self, pattern: str, *, holds_memory: bool = True) -> Iterator["Source"]:
        """The files in the same folder that match a glob, gzipped or not.

        Their notes become ours. So do their losses, unless they hold only names, shapes and such.
        """
        left_out = self.note_loss if holds_memory else self.note
        self.looked_beside = True
        folder = self.path.parent
        for path in sorted([*folder.glob(pattern), *folder.glob(pattern + ".gz")]):
            if not path.is_file() or (self.whole_folder and path.name not in self.parts):
                continue
            try:
                file = path.open("rb")
            except OSError as error:
                left_out(f"{path.name} was left out: {error.strerror}.")
                continue
            with file:
                other = Source(path, file, workers=self.workers)
                other._told, other._holds_memory = self, holds_memory
                yield other

    def _raw(self, progress: Progress, chunk_bytes: int) -> Iterator[bytes]:
        for start in range(0, self.size, chunk_bytes):
            progress(start / self.size)
            yield self.read_at(start, start + chunk_bytes)

    def _inflated(self, progress: Progress) -> Iterator[bytes]:
        """Unlike the gzip module, this keeps everything before a cut or a damaged spot."""
        inflater = zlib.decompressobj(wbits=31)
        packed = unpacked = 0
        pieces = self._raw(progress, 1 << 16)
        for data in pieces:
            packed += len(data)
            while data:
                if inflater.eof:
                    if not _GZIP_MAGIC.startswith(data[:2]):
                        if not all(map(is_padding, chain([data], pieces))):
                            self.note_loss("Data after the end of the gzip data was left out.")
                        return
                    inflater = zlib.decompressobj(wbits=31)
                before = inflater.copy()
                try:
                    chunk = inflater.decompress(data, 4 * _CHUNK_BYTES)
                except zlib.error:
                    self.note_loss(
                        "The gzip data is damaged: values may be wrong, and the rest is lost."
                    )
                    yield _salvage(before, data)
                    return
                unpacked += len(chunk)
                _check_growth(packed, unpacked)
                yield chunk
                data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
        if not inflater.eof:
            self.note_loss("The gzip data is cut off; what came before the cut was unpacked.")
            yield inflater.flush()

    def _decoded(self, progress: Progress) -> Iterator[bytes]:
        packed = self._magic.startswith(_GZIP_MAGIC)
        chunks = self._inflated(progress) if packed else self._raw(progress, _CHUNK_BYTES)
        first = b""
        while len(first) < 4 and (more := next(chunks, None)) is not None:
            first += more
        encoding = _encoding(first)
        if encoding is None or encoding == "utf-8-sig":
            yield first.removeprefix(codecs.BOM_UTF8)
            yield from chunks
        else:
            for text in codecs.iterdecode(chain([first], chunks), encoding, errors="replace"):
                yield text.encode()


def as_file(chunks: Iterator[bytes]) -> io.BufferedReader:
    return io.BufferedReader(_ChunkStream(chunks), _CHUNK_BYTES)


def is_padding(data: bytes) -> bool:
    """Whether what follows the end of a file's content says nothing."""
    return not data.strip(b"\0 \t\r\n\x1a")


def _encoding(start: bytes) -> str | None:
    """The encoding that the first bytes reveal, or None for plain UTF-8 and binary data."""
    if start.startswith(codecs.BOM_UTF8):
        return "utf-8-sig"
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    for encoding, letters, zeros in (("utf-16-le", 0, 1), ("utf-16-be", 1, 0)):
        if start[zeros:4:2] == b"\0\0" and all(9 <= byte < 127 for byte in start[letters:4:2]):
            return encoding
    return None


def _check_growth(packed: int, unpacked: int) -> None:
    if unpacked > max(limits.RATIO_GRACE_BYTES, packed * limits.MAX_RATIO):
        raise Unreadable(
            f"it unpacks to over {limits.MAX_RATIO} times its size, which is the limit;"
            " if it is a real profile, unpack it with gunzip first"
        )
    if unpacked > limits.MAX_UNPACKED_BYTES:
        raise Unreadable(f"it unpacks to over {units.size(limits.MAX_UNPACKED_BYTES)}, the limit")


def _salvage(inflater: Any, data: bytes) -> bytes:
    """What `data` unpacks to before the byte at which it fails."""
    parts = []
    try:
        for at in range(len(data)):
            parts.append(inflater.decompress(data[at : at + 1]))
    except zlib.error:
        pass
    return b"".join(parts)


class _ChunkStream(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._rest:
            self._rest = memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count
