"""Undoes compression, layer by layer, and tells of cuts and damage."""

import re
from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple

from memtui.model.errors import Unreadable
from memtui.readers.wrappings import decoders
from memtui.readers.wrappings.allowance import Allowance, one_deeper

Tell = Callable[[str], None]
"""Told of each loss."""

MAGIC_BYTES = 6
PIECE_BYTES = 1 << 16
"""Unpacked at once."""
SUFFIXES = (".gz", ".zst", ".zstd", ".xz", ".bz2", ".zip", ".tgz")
"""Names are only a hint of how large the content is."""
_PACKED_NAME = re.compile(r"(?:\.(?:gz|zstd?|xz|bz2)){1,6}$")
_STREAM_BYTES = 1 << 10
"""What starting a stream counts as, or millions of empty ones would be free."""


class Packing(NamedTuple):
    name: str
    magic: re.Pattern[bytes]
    decoder: Callable[[], decoders.Decoder]


GZIP = Packing("gzip", re.compile(rb"\x1f\x8b"), decoders.gzip)
ZSTD = Packing("zstd", re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"), decoders.zstd)
XZ = Packing("xz", re.compile(rb"\xfd7zXZ\0"), decoders.xz)
BZIP2 = Packing("bzip2", re.compile(rb"BZh[1-9](?:1A|\x17r)"), decoders.bzip2)


def _packing_of(start: bytes) -> Packing | None:
    for packing in (GZIP, ZSTD, XZ, BZIP2):
        if packing.magic.match(start):
            return packing
    return None


def name_of(start: bytes) -> str | None:
    packing = _packing_of(start)
    return None if packing is None else packing.name


def bare_name(name: str) -> str:
    """A file's name once unpacked."""
    return _PACKED_NAME.sub("", name)


def is_padding(data: bytes) -> bool:
    """Whether what follows the end of a file's content says nothing."""
    return not data.strip(b"\0 \t\r\n\x1a")


def at_least(count: int, chunks: Iterator[bytes], start: bytes = b"") -> bytes:
    """Take chunks until there are this many bytes, or no more."""
    while len(start) < count and (more := next(chunks, None)) is not None:
        start += more
    return start


def peeled(
    chunks: Iterator[bytes], allowance: Allowance, tell: Tell, layers: int = 0
) -> tuple[Iterator[bytes], int]:
    """The content under every layer of compression, and how many layers deep that lies."""
    while True:
        first = at_least(MAGIC_BYTES, chunks)
        chunks = chain([first], chunks)
        if (packing := _packing_of(first)) is None:
            return chunks, layers
        layers = one_deeper(layers)
        chunks = unpacked(packing, chunks, allowance, tell)


def unpacked(
    packing: Packing, chunks: Iterator[bytes], allowance: Allowance, tell: Tell
) -> Iterator[bytes]:
    """One layer, which may be several streams one after another."""
    pieces = (
        chunk[at : at + PIECE_BYTES] for chunk in chunks for at in range(0, len(chunk), PIECE_BYTES)
    )
    data = b""
    while True:
        allowance.spend(_STREAM_BYTES)
        decoder = _decoder(packing)
        try:
            for piece in chain([data], pieces):
                for chunk in decoder.feed(piece):
                    allowance.spend(len(chunk))
                    yield chunk
                if decoder.rest is not None:
                    break
        except decoders.Damaged:
            tell(f"The {packing.name} data is damaged: values may be wrong, and the rest is lost.")
            return
        if decoder.rest is None:
            tell(cut_off(packing.name))
            return
        data = at_least(MAGIC_BYTES, pieces, decoder.rest)
        if not packing.magic.match(data):
            if not all(map(is_padding, chain([data], pieces))):
                tell(f"Data after the end of the {packing.name} data was left out.")
            return


def cut_off(name: str) -> str:
    return f"The {name} data is cut off; what came before the cut was unpacked."


def _decoder(packing: Packing) -> decoders.Decoder:
    try:
        return packing.decoder()
    except ImportError as error:
        raise Unreadable(
            f"it is packed with {packing.name}, and this Python lacks the module {error.name};"
            " install that, or unpack the file first"
        ) from None
