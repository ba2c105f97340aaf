"""What a listing of a zip or a tar gives."""

from typing import NamedTuple

from memtui.readers.stored import Stored

LINK = "it is a link or a device in an archive, which is not followed"


class Member(NamedTuple):
    name: str
    stored: Stored
    why_left_out: str = ""
    method: int = 0
    """A zip's number for its compression; 0 for none."""
    checksum: int | None = None


class Listing(NamedTuple):
    members: list[Member]
    """Folders are none."""
    fault: str = ""
    """Why more members may be missing, if they may."""
