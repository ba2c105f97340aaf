"""How much one file may unpack to. All its layers and members draw on the same allowance."""

from collections.abc import Iterator

from memtui.model import units
from memtui.model.errors import Unreadable
from memtui.readers import limits


class Allowance:
    """It grows with what has been read of the outermost file, so that a bomb is stopped early."""

    def __init__(self, file_bytes: int) -> None:
        self._file_bytes = file_bytes
        self._read = self._unpacked = self._members = self._listed = 0

    def earning(self, pieces: Iterator[bytes]) -> Iterator[bytes]:
        """Pass on pieces of the outermost file."""
        for piece in pieces:
            self._read = min(self._read + len(piece), self._file_bytes)
            yield piece

    def spend(self, size: int) -> None:
        self._unpacked += size
        if self._unpacked > max(limits.RATIO_GRACE_BYTES, self._read * limits.MAX_RATIO):
            raise Unreadable(
                f"it unpacks to over {limits.MAX_RATIO} times its size, which is the limit;"
                " if it is a real profile, unpack it first"
            )
        if self._unpacked > limits.MAX_UNPACKED_BYTES:
            limit = units.size(limits.MAX_UNPACKED_BYTES)
            raise Unreadable(f"it unpacks to over {limit}, the limit")

    def count_member(self) -> None:
        self._members += 1
        if self._members > limits.MAX_MEMBERS:
            raise Unreadable(
                f"it has over {limits.MAX_MEMBERS:,} members, which is the limit; unpack it first"
            )

    def count_listing(self, size: int) -> None:
        self._listed += size
        if self._listed > limits.MAX_LISTING_BYTES:
            limit = units.size(limits.MAX_LISTING_BYTES)
            raise Unreadable(f"its list of members takes over {limit}, the limit; unpack it first")


def one_deeper(layers: int) -> int:
    if layers >= limits.MAX_LAYERS:
        raise Unreadable(f"it is packed over {limits.MAX_LAYERS} layers deep, which is the limit")
    return layers + 1
