"""Turns one piece of the event array into events. Only a damaged piece leaves orjson."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import orjson

from memtui.readers import repair
from memtui.readers.trace.cutting import EVENT_START

_SEPARATORS = re.compile(r"[\s,]*")
_NEXT_EVENT = re.compile(rf"\}}\s*,\s*(?={EVENT_START})|\n  (?=\{{\r?\n)")
_AFTER_EVENT = re.compile(r"\s*(?:[,\]{]|\Z)")
_ARRAY_END = re.compile(r'\}\s*\]\s*(?:,\s*"[^"\n]*"\s*:|\}?\s*\Z)')


@dataclass
class Outcome:
    """What went wrong in a stretch of text, and whether the array ended in it."""

    damage: Counter[str] = field(default_factory=Counter)
    tail: str | None = None
    """The text after the array's closing bracket."""
    ends_damaged: bool = False
    """The stretch ends in part of an event, which is expected of a file that is cut off."""


def parse(piece: bytes | memoryview, outcome: Outcome) -> list[Any]:
    outcome.ends_damaged = False
    try:
        events: list[Any] = orjson.loads(b"".join((b"[", piece, b"]")))
    except orjson.JSONDecodeError:
        return _event_by_event(bytes(piece), outcome)
    return events


def _event_by_event(piece: bytes, outcome: Outcome) -> list[Any]:
    text = piece.decode(errors="replace")
    bad_bytes = text.count("\ufffd") > piece.count("\ufffd".encode())
    events = []
    at = 0
    while (at := _end_of(_SEPARATORS.match(text, at))) < len(text):
        if text[at] == "]":
            outcome.tail = text[at + 1 :]
            break
        # Slicing first keeps a failure cheap: a JSON error counts the lines before it.
        stop = _end_of(_NEXT_EVENT.search(text, at + 1)) or len(text)
        found = repair.value_at(text[at:stop])
        if found is None or not _AFTER_EVENT.match(text, at + found[1]):
            found = repair.mended(text[at:stop]) or _longer(text, at)
            outcome.damage["repaired"] += found is not None and at + found[1] <= stop
        elif not _is_json(source := text[at : at + found[1]]) or (bad_bytes and "\ufffd" in source):
            outcome.damage["repaired"] += 1
        if found is not None:
            events.append(found[0])
            at += found[1]
            continue
        outcome.damage["lost"] += 1
        closing = _ARRAY_END.search(text, at) if stop == len(text) else None
        outcome.ends_damaged = stop == len(text) and closing is None
        at = text.index("]", closing.start()) if closing else stop
    return events


def _longer(text: str, at: int) -> tuple[Any, int] | None:
    """A valid event that looked finished early, since its arguments hold a list of objects."""
    return repair.value_at(text[at : at + (1 << 18)])


def _is_json(text: str) -> bool:
    try:
        orjson.loads(text)
    except orjson.JSONDecodeError:
        return False
    return True


def _end_of(found: re.Match[str] | None) -> int:
    return found.end() if found else 0
