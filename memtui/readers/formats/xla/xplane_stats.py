"""The values that an XPlane file attaches to its events, which it calls stats."""

from array import array
from collections.abc import Iterable
from typing import Any

import numpy as np

from memtui.model.columns import UNKNOWN, Ints
from memtui.readers.parsing import protobufs


def stats_by_name(stats: Iterable[Any], names: dict[int, str]) -> dict[str, Any]:
    """A reference is a string: the name of the stat that it points at."""
    found = {}
    for stat in stats:
        for field, value in stat.ListFields():
            if field.name == "text":
                found[names.get(stat.kind, "")] = protobufs.text(value)
            elif field.name == "reference":
                found[names.get(stat.kind, "")] = names.get(value, "")
            elif field.name != "kind":
                found[names.get(stat.kind, "")] = value
    return found


def number(value: Any) -> int:
    """As int64, else `UNKNOWN`. Addresses wrap around."""
    return (value + 2**63) % 2**64 - 2**63 if isinstance(value, int) else UNKNOWN


def columns(rows: "array[int]", width: int) -> Ints:
    return np.array(rows, np.int64).reshape(-1, width).T
