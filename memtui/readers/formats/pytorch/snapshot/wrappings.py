"""The other forms that a snapshot is saved in: JSON, and the page that `trace_plot` writes."""

import binascii
import re
from collections.abc import Iterator

from memtui.model.errors import Unreadable
from memtui.readers.source import Source

_JSON = re.compile(
    rb'\s*(?:\{\s*"(?:(?:host_)?segments|(?:device|host)_traces|external_annotations)"\s*:\s*\['
    rb'|\{\s*"allocator_settings"\s*:'
    rb'|\[\s*\{\s*"(?:device|address|active_size)"\s*:)'
)
_OWN_FIELD = re.compile(rb'"(?:total_size|device_traces|active_size|allocator_settings)"\s*:')
_EMBEDDED = re.compile(rb'"base64"\s*:\s*"')


def is_json(head: bytes) -> bool:
    """A transcript has `segments` too, so one of a snapshot's other fields must follow."""
    return bool(_JSON.match(head) and _OWN_FIELD.search(head))


def is_page(head: bytes) -> bool:
    is_html = head[:256].lstrip().startswith(b"<")
    return is_html and b"local_files" in head and bool(_EMBEDDED.search(head))


def pickle_in_page(source: Source) -> Iterator[bytes]:
    """The page holds it as one string of base64. Nothing else of the page is read."""
    opening = _EMBEDDED.search(source.head)
    assert opening is not None
    skipped, carried, chunks = opening.end(), b"", source.chunks()
    for chunk in chunks:
        text, quote, after = (carried + chunk[skipped:]).partition(b'"')
        skipped = max(0, skipped - len(chunk))
        whole = len(text) if quote else len(text) // 4 * 4
        carried = text[whole:]
        try:
            yield binascii.a2b_base64(text[:whole])
        except binascii.Error:
            raise Unreadable("the snapshot inside this page is damaged; write it again") from None
        if quote:
            if _EMBEDDED.search(after + next(chunks, b"")):
                source.note_loss("The page holds a second snapshot, which was left out.")
            return
