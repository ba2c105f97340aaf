"""The one check that every reader's result passes, so that no analysis meets an absurd number."""

from collections.abc import Iterable

import numpy as np

from memtui.model.columns import LARGEST_BYTES, UNKNOWN, Ints
from memtui.model.errors import Unreadable
from memtui.model.memory import MemoryTimeline
from memtui.model.profile import Profile

_LARGEST_TOTAL = 2**61
"""Sums of up to this much, and differences between them, still fit in int64."""


def validate(profile: Profile) -> None:
    for memory in profile.timelines:
        _validate_timeline(memory)
    _within(
        _LARGEST_TOTAL, "time", (end for mark in profile.marks for end in (mark.start, mark.end))
    )
    if (calls := profile.calls) is not None:
        for column in (
            calls.count,
            calls.host_ns,
            calls.device_ns,
            calls.wait_ns,
            calls.host_wait_ns,
        ):
            _summable(column, "time or count")
        _summable(calls.traffic_bytes, "size")
    if profile.kernels is not None:
        _summable(profile.kernels.duration_ns, "time")
    _within(2 * _LARGEST_TOTAL, "time", profile.time_range or ())


def _validate_timeline(memory: MemoryTimeline) -> None:
    blocks, allocator = memory.blocks, memory.allocator
    layout = allocator.layout if allocator else None
    sizes = [
        memory.allocated,
        memory.reserved,
        memory.change,
        memory.requested,
        *(each.level for each in memory.layers),
    ]
    sizes += [blocks.size] if blocks else []
    sizes += [layout.segments.size, layout.footprint] if layout else []
    for column in sizes:
        if column is not None and len(column):
            _within(LARGEST_BYTES, "size", (int(column.min()), int(column.max())))
    _summable(memory.change, "size")
    _summable(blocks.size if blocks else None, "size")
    _within(LARGEST_BYTES, "size", (memory.static_bytes, memory.capacity_bytes))
    _within(_LARGEST_TOTAL, "time", (int(memory.position[0]), int(memory.position[-1])))
    if allocator is not None:
        stated = [value for pool in allocator.reported_pools for value in pool[1:-2]]
        stated += [
            n for pool in allocator.reported_pools for counts in pool[-2:] for n in counts or ()
        ]
        _within(LARGEST_BYTES, "size", (*stated, *(figure.value for figure in allocator.figures)))
    if (blocks and blocks.size.min() < 0) or (layout and layout.segments.size.min(initial=0) < 0):
        raise Unreadable(f"{memory.device} has a block or segment of negative size")


def _within(limit: int, what: str, values: Iterable[object]) -> None:
    if any(isinstance(value, (int, float)) and not abs(value) <= limit for value in values):
        raise Unreadable(
            f"it holds a {what} far beyond the limit of any real run, so it is damaged"
        )


def _summable(column: Ints | None, what: str) -> None:
    if column is None or not len(column):
        return
    if max(-int(column.min()), int(column.max())) * len(column) > _LARGEST_TOTAL:
        total = np.abs(column[column != UNKNOWN].astype(float)).sum()
        _within(_LARGEST_TOTAL, what, [float(total)])
