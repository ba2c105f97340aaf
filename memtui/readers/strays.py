"""The files of a folder that no reader takes: which of them may be a profile all the same."""

import re

from memtui.readers import limits
from memtui.readers.parsing import repair
from memtui.readers.source import HEAD_BYTES, Source

_PROFILE_SUFFIX = r"\.(?:json|pickle|pkl|pb|prof|tmp|gz)"
_PROFILE_NAME = re.compile(rf"{_PROFILE_SUFFIX}(?:\.(?:zstd?|xz|bz2))*$")
_OTHER_KIND = re.compile(
    r"\.(?:md|png|jpe?g|svg|py|sh|ya?ml|db|pt|pth|ckpt|safetensors|np[yz]|so|html"
    r"|keras|whl|jar|xlsx|docx|pptx)$"  # zips that are no folder of profiles
)
_SOMETIMES_A_PROFILE = (".html", ".pt", ".pth", ".db")
_SUSPECT_NAME = re.compile(
    rf"{_PROFILE_SUFFIX}[.~]"  # a copy, or a download that did not finish
    r"|\.(?:zip|tar|tgz|7z|xz|bz2|zst|lz4)$"
    r"|memory_(?:block|record|analysis_id)|operator_memory|_mem\.csv|mem_info\.core"
)
_PROFILE_START = re.compile(
    rb'\s*\{\s*"(?:schemaVersion|traceEvents|deviceProperties)"'
    rb"|(?:PK\x03\x04.{0,200}/data\.pkl.{0,128})?"  # the first member of what `torch.save` writes
    rb"\x80[\x02-\x05].{0,32}(?:segments|device_traces)",
    re.DOTALL,
)
_TRACE_PART = re.compile(rb'"(?:traceEvents"\s*:\s*\[|ph"\s*:\s*")')
_JSON_START = (b"{", b"[")


def is_named_as_another_kind(name: str) -> bool:
    """Hidden, or named as a picture, a script or a checkpoint."""
    return name.startswith(".") or bool(_OTHER_KIND.search(name))


def is_worth_a_look(name: str) -> bool:
    """Whether the readers are asked about it. Any other file must start as a profile does."""
    if name.startswith("."):
        return False
    return name.endswith(_SOMETIMES_A_PROFILE) or not _OTHER_KIND.search(name)


def is_named_as_a_profile(name: str) -> bool:
    return bool(_PROFILE_NAME.search(name))


def starts_as_a_profile(source: Source) -> bool:
    return bool(_PROFILE_START.match(source.read_at(0, 512) if source.is_plain else source.head))


def is_damaged_profile(source: Source) -> bool:
    """It is named as profiles are, and is not sound JSON of some other kind."""
    if not is_named_as_a_profile(source.path.name):
        return False
    head = source.head
    is_long_json = len(head) == HEAD_BYTES and head.lstrip().startswith(_JSON_START)
    return not is_long_json and not repair.value_at(head.decode(errors="replace").strip())


def suspicion(source: Source) -> str | None:
    """Why a file that is passed over may be or hold a profile; None if nothing suggests that."""
    if _holds_part_of_a_profile(source):
        return "it holds part of a profile"
    if source.losses:
        return "it is cut off or damaged"
    if _SUSPECT_NAME.search(source.path.name) and not source.path.name.endswith(".json"):
        return "its name is that of a profile or an archive"
    return None


def _has_a_part(text: bytes) -> bool:
    return b"device_traces" in text or b"[!@#div1" in text or bool(_TRACE_PART.search(text))


def _holds_part_of_a_profile(source: Source) -> bool:
    """JSON is searched further than the rest, since a trace's events may follow a long header."""
    if len(source.head) < HEAD_BYTES or not source.head.lstrip().startswith(_JSON_START):
        return _has_a_part(source.head)
    carried, searched = b"", 0
    for chunk in source.chunks():
        if _has_a_part(carried + chunk):
            return True
        carried, searched = chunk[-64:], searched + len(chunk)
        if searched > limits.MAX_EVENT_BYTES:
            break
    return False
