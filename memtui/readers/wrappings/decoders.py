"""One stream of each kind of compression, behind one interface. Libraries load when needed."""

import sys
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Protocol

from memtui.model import units
from memtui.model.errors import Unreadable
from memtui.readers import limits

_CHUNK_BYTES = 4 << 20


class Damaged(Exception):
    """The stream cannot be followed any further, or fails its checksum."""


class Decoder(Protocol):
    def feed(self, data: bytes) -> Iterator[bytes]:
        """What the data unpacks to, in chunks of a bounded size. May end by raising `Damaged`."""

    @property
    def rest(self) -> bytes | None:
        """What was fed after the stream's end; None until that end."""


class _Inflater:
    """Unlike the gzip module, this keeps everything before a cut or a damaged spot."""

    def __init__(self, wbits: int) -> None:
        self._inflater = zlib.decompressobj(wbits)

    def feed(self, data: bytes) -> Iterator[bytes]:
        is_full = False
        while (data or is_full) and not self._inflater.eof:
            before = self._inflater.copy()
            try:
                chunk = self._inflater.decompress(data, _CHUNK_BYTES)
            except zlib.error:
                yield _salvage(before, data)
                raise Damaged from None
            yield chunk
            data, is_full = self._inflater.unconsumed_tail, len(chunk) == _CHUNK_BYTES

    @property
    def rest(self) -> bytes | None:
        return self._inflater.unused_data if self._inflater.eof else None


def _salvage(inflater: Any, data: bytes) -> bytes:
    """What `data` unpacks to before the byte at which it fails."""
    parts = []
    with suppress(zlib.error):
        for at in range(len(data)):
            parts.append(inflater.decompress(data[at : at + 1]))
    return b"".join(parts)


class _Decompressor:
    """Any of those that work as `lzma.LZMADecompressor` does."""

    def __init__(self, decompressor: Any, failure: type[Exception]) -> None:
        self._decompressor, self._failure = decompressor, failure
        self._given = 0

    def feed(self, data: bytes) -> Iterator[bytes]:
        while not self._decompressor.eof:
            # A call that fails gives nothing, so each asks for a small share of what came before.
            wanted = min(256 + self._given // 32, _CHUNK_BYTES)
            try:
                chunk = self._decompressor.decompress(data, wanted)
            except self._failure as error:
                if "memory" not in str(error).lower():
                    raise Damaged from None
                raise Unreadable(
                    f"unpacking it takes a window of over {units.size(limits.MAX_WINDOW_BYTES)},"
                    " which is the limit; if it is a real profile, unpack it first"
                ) from None
            if not chunk and self._decompressor.needs_input:
                return
            self._given, data = self._given + len(chunk), b""
            yield chunk

    @property
    def rest(self) -> bytes | None:
        return self._decompressor.unused_data if self._decompressor.eof else None


def gzip() -> Decoder:
    return _Inflater(16 + zlib.MAX_WBITS)


def deflate() -> Decoder:
    return _Inflater(-zlib.MAX_WBITS)


def bzip2() -> Decoder:
    import bz2

    return _Decompressor(bz2.BZ2Decompressor(), OSError)


def xz(*, bare: bool = False) -> Decoder:
    """`bare` is for the older LZMA format, as in a zip."""
    import lzma

    form = lzma.FORMAT_ALONE if bare else lzma.FORMAT_XZ
    with_its_tables = limits.MAX_WINDOW_BYTES + (1 << 20)
    return _Decompressor(lzma.LZMADecompressor(form, with_its_tables), lzma.LZMAError)


def zstd() -> Decoder:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    window_log = limits.MAX_WINDOW_BYTES.bit_length() - 1
    options: dict[int, int] = {zstd.DecompressionParameter.window_log_max: window_log}
    return _Decompressor(zstd.ZstdDecompressor(options=options), zstd.ZstdError)
