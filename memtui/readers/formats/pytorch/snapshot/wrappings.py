"""The other forms that a snapshot is saved in: JSON, `trace_plot`'s page, the old `torch.save`."""

import binascii
import re
from collections.abc import Iterator

from memtui.model.errors import Unreadable
from memtui.readers import pickles
from memtui.readers.source import Source

_JSON = re.compile(
    rb'\s*(?:\{\s*"(?:(?:host_)?segments|(?:device|host)_traces|external_annotations)"\s*:\s*\['
    rb'|\{\s*"allocator_settings"\s*:'
    rb'|\[\s*\{\s*"(?:device|address|active_size)"\s*:)'
)
_OWN_FIELD = re.compile(rb'"(?:total_size|device_traces|active_size|allocator_settings)"\s*:')
_EMBEDDED = re.compile(rb'"base64"\s*:\s*"')
_NO_STORAGES = re.compile(rb"(?<=\.)\x80.(?:\x95.{8})?\](?:q\x00|\x94)\.\Z", re.DOTALL)
_TAIL_BYTES = 32


def is_json(head: bytes) -> bool:
    """A transcript has `segments` too, so one of a snapshot's other fields must follow."""
    return bool(_JSON.match(head) and _OWN_FIELD.search(head))


def is_page(head: bytes) -> bool:
    is_html = head[:256].lstrip().startswith(b"<")
    return is_html and b"local_files" in head and bool(_EMBEDDED.search(head))


def pickle_of(source: Source) -> Iterator[bytes]:
    if is_page(source.head):
        return _pickle_in_page(source)
    if preamble := pickles.LEGACY_PREAMBLE.match(source.head):
        if pickles.is_something_else(source.head):
            raise Unreadable(pickles.CHECKPOINT)
        return _pickle_in_legacy_save(source, preamble.end())
    return source.chunks()


def _pickle_in_legacy_save(source: Source, skipped: int) -> Iterator[bytes]:
    """It lies between the preamble and the list of tensors' storages, of which it has none."""
    tail = b""
    for chunk in source.chunks():
        data, skipped = tail + chunk[skipped:], max(0, skipped - len(chunk))
        tail = data[-_TAIL_BYTES:]
        yield data[:-_TAIL_BYTES]
    yield _NO_STORAGES.sub(b"", tail)


def _pickle_in_page(source: Source) -> Iterator[bytes]:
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
