"""Lists a tar's members.

`tarfile` decodes each header. The walk is ours, since its own takes a damaged header for the
end, and trusts the sizes of long names, attributes and sparse maps.
"""

import tarfile

from memtui.readers.stored import Stored
from memtui.readers.wrappings import packing
from memtui.readers.wrappings.allowance import Allowance
from memtui.readers.wrappings.members import LINK, Listing, Member

_BLOCK = tarfile.BLOCKSIZE
_ATTRIBUTES = (tarfile.XHDTYPE, tarfile.SOLARIS_XHDTYPE)
_ABOUT_OTHERS = (*_ATTRIBUTES, b"L", b"K", b"g", b"V")
"""Also a long name, a long link, attributes of the whole archive, and its label."""
_CUT, _DAMAGED = "the tar data is cut off there", "the tar data is damaged there"


def listing(tar: Stored, allowance: Allowance) -> Listing:
    members: list[Member] = []
    attributes: dict[str, str] = {}
    at = 0
    while len(block := tar.read_at(at, at + _BLOCK)) == _BLOCK:
        if not any(block):
            is_end = all(map(packing.is_padding, tar.part(at, tar.size).pieces(1 << 20)))
            return Listing(members, "" if is_end else "it is data after the end of the tar data")
        try:
            header = tarfile.TarInfo.frombuf(block, "utf-8", "replace")
            at = _after_header(tar, at, header, allowance)
            size = _size(header, attributes)
            content = tar.part(at, size)
            if header.type in _ABOUT_OTHERS:
                allowance.count_listing(_BLOCK // 4 + size)
                attributes |= _attributes(header, content.read_at(0, size))
            else:
                allowance.count_member()
                if content.size < size:
                    content = content.with_losses(packing.cut_off("tar"))
                if not header.isdir():
                    members.append(_member(header, attributes, content))
                attributes = {}
        except (tarfile.HeaderError, ValueError):
            return Listing(members, _DAMAGED)
        at += size + -size % _BLOCK
    return Listing(members, _CUT)


def _after_header(tar: Stored, at: int, header: tarfile.TarInfo, allowance: Allowance) -> int:
    """The map of a sparse member may go on, block after block, while a flag says so."""
    flag_at = 482
    while header.type == tarfile.GNUTYPE_SPARSE and any(tar.part(at + flag_at, 1).read_at(0, 1)):
        allowance.count_listing(_BLOCK)
        at, flag_at = at + _BLOCK, 504
    return at + _BLOCK


def _size(header: tarfile.TarInfo, attributes: dict[str, str]) -> int:
    if header.isdir() or header.issym() or header.islnk() or header.isdev():
        return 0
    size = header.size if header.type in _ABOUT_OTHERS else int(attributes.get("size", header.size))
    if size < 0:
        raise ValueError("a negative size")
    return size


def _attributes(header: tarfile.TarInfo, data: bytes) -> dict[str, str]:
    """What a header says of the next member. Each record is `LENGTH KEY=VALUE` and a line end."""
    if header.type == tarfile.GNUTYPE_LONGNAME:
        return {"path": data.rstrip(b"\0").decode(errors="replace")}
    found, at = {}, 0
    while header.type in _ATTRIBUTES and at < len(data) and data[at]:
        space = data.index(b" ", at, at + 20)
        end = at + int(data[at:space])
        if end <= space:
            raise ValueError("a record ends before it starts")
        key, _, value = data[space + 1 : end - 1].decode(errors="replace").partition("=")
        if key in ("path", "size") or key.startswith("GNU.sparse."):
            found[key] = value
        at = end
    return found


def _member(header: tarfile.TarInfo, attributes: dict[str, str], content: Stored) -> Member:
    name = attributes.get("GNU.sparse.name") or attributes.get("path") or header.name
    if header.type == tarfile.GNUTYPE_SPARSE or attributes.keys() - {"path", "size"}:
        why = "it is a sparse member, whose holes could unpack past any limit; unpack it first"
        return Member(name, content, why)
    return Member(name, content, "" if header.isreg() else LINK)
