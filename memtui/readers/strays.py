"""The files of a folder that no reader takes: which of them may be a profile all the same."""

import re
from contextlib import suppress
from pathlib import Path

from memtui.model.errors import Error
from memtui.readers import limits
from memtui.readers.parsing import repair
from memtui.readers.source import HEAD_BYTES, Source

_PROFILE_SUFFIX = r"\.(?:json|pickle|pkl|pb|prof|tmp|gz)"
_OTHER_KIND = re.compile(r"\.(?:md|png|svg|py|sh|ya?ml|db|pt|pth|ckpt|safetensors|npy|so|html)$")
_SUSPECT_NAME = re.compile(
    rf"{_PROFILE_SUFFIX}[.~]"  # a copy, or a download that did not finish
    r"|\.(?:zip|tar|tgz|7z|xz|bz2|zst|lz4)$"
    r"|memory_(?:block|record|analysis_id)|operator_memory|_mem\.csv|mem_info\.core"
)
_PROFILE_START = re.compile(
    rb'\s*\{\s*"(?:schemaVersion|traceEvents|deviceProperties)"'
    rb"|\x80[\x02-\x05].{0,32}(?:segments|device_traces)",
    re.DOTALL,
)
_PROFILE_PART = re.compile(rb'"(?:traceEvents"\s*:\s*\[|ph"\s*:\s*")|device_traces|\[!@#div1')
_JSON_START = (b"{", b"[")


def is_of_another_kind(path: Path) -> bool:
    """Hidden, or named as a picture, a script or a checkpoint, and not a profile in disguise."""
    if not path.name.startswith(".") and not _OTHER_KIND.search(path.name):
        return False
    with suppress(OSError, Error):
        if path.is_file():
            with path.open("rb") as file:
                source = Source(path, file)
                start = source.read_at(0, 256) if source.is_plain else source.head
                return not _PROFILE_START.match(start)
    return True


def is_damaged_profile(path: Path) -> bool:
    """It is named as profiles are, and is not sound JSON of some other kind."""
    if not re.search(rf"{_PROFILE_SUFFIX}$", path.name):
        return False
    try:
        with path.open("rb") as file:
            head = Source(path, file).head
    except (OSError, Error):
        return True
    is_long_json = len(head) == HEAD_BYTES and head.lstrip().startswith(_JSON_START)
    return not is_long_json and not repair.value_at(head.decode(errors="replace").strip())


def suspicion(path: Path) -> str | None:
    """Why a file that is passed over may be or hold a profile; None if nothing suggests that."""
    try:
        with path.open("rb") as file:
            if _holds_part_of_a_profile(Source(path, file)):
                return "it holds part of a profile"
    except (OSError, Error):
        return "it cannot be read"
    if _SUSPECT_NAME.search(path.name) and not path.name.endswith(".json"):
        return "its name is that of a profile or an archive"
    return None


def _holds_part_of_a_profile(source: Source) -> bool:
    """JSON is searched further than the rest, since a trace's events may follow a long header."""
    if not source.head.lstrip().startswith(_JSON_START):
        return bool(_PROFILE_PART.search(source.head))
    carried = b""
    for chunk in source.chunks():
        if _PROFILE_PART.search(carried + chunk):
            return True
        if source.streamed_bytes > limits.MAX_EVENT_BYTES:
            break
        carried = chunk[-64:]
    return False
