"""When each segment of a device was held. The dump has only the last state, so events are undone."""

from bisect import bisect_left, insort
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from memtui.model.columns import Interner, ints
from memtui.model.memory import Pool, Segments

MIB = 1 << 20
SMALL_REQUEST_BYTES = MIB
_SMALL_SEGMENT_BYTES, _LARGE_PAGE_BYTES = 2 * MIB, 20 * MIB


class _Range(NamedTuple):
    address: int
    end: int
    pool: Pool
    expandable: bool
    freed: int


def pool_of(holder: dict[str, Any], small: bool) -> Pool:
    """The pool of a segment or an event."""
    stream = int(holder.get("stream") or 0)
    numbers = [int(n) for n in holder.get("segment_pool_id") or holder.get("pool_id") or ()]
    private = ",".join(map(str, numbers)) if any(numbers) else ""
    parts = ["small" if small else "large"]
    parts += [f"stream {stream:#x}"] * bool(stream) + [f"private pool {private}"] * bool(private)
    place = f"private pool {private}" if private else f"stream {stream:#x}"
    return Pool(", ".join(parts), stream, private, small, place)


def driver_request(size: int, expandable: bool) -> int:
    """What the caching allocator asks the driver for, when no cached block will do."""
    if size <= SMALL_REQUEST_BYTES:
        return _SMALL_SEGMENT_BYTES
    unit = _LARGE_PAGE_BYTES if expandable or size < 10 * MIB else 2 * MIB
    return -(-size // unit) * unit


class History:
    """Feed it the segment events from the last to the first, then call `finish`."""

    def __init__(self, final: Iterable[dict[str, Any]], points: int) -> None:
        self._points = points
        self._past: list[tuple[_Range, int]] = []
        self._held = sorted(
            _Range(
                int(segment["address"]),
                int(segment["address"]) + int(segment["total_size"]),
                pool_of(segment, segment.get("segment_type") == "small"),
                bool(segment.get("is_expandable")),
                points,
            )
            for segment in final
        )
        self.consistent = True

    def undo(self, event: dict[str, Any], point: int) -> None:
        action, address = event["action"], int(event["addr"])
        end, expandable = address + int(event["size"]), action.endswith("map")
        if action in ("segment_free", "segment_unmap"):
            insort(
                self._held, _Range(address, end, self._pool(event, address, end), expandable, point)
            )
        elif not self._take_out(address, end, point):
            # It is not in the dump, and no event frees it: it lasts as long as the events do.
            self.consistent = False
            lost = _Range(
                address, end, self._pool(event, address, end), expandable, self._points - 1
            )
            self._past.append((lost, point))

    def _pool(self, event: dict[str, Any], address: int, end: int) -> Pool:
        """Events do not say whether a segment is for small blocks; its size or its neighbour does."""
        if not event["action"].endswith("map"):
            return pool_of(event, end - address == _SMALL_SEGMENT_BYTES)
        at = bisect_left(self._held, (address,))
        for near in self._held[max(0, at - 1) : at + 1]:
            if near.expandable and (near.end == address or near.address == end):
                return near.pool
        return pool_of(event, (end - address) % _LARGE_PAGE_BYTES != 0)

    def _take_out(self, address: int, end: int, born: int) -> bool:
        """Remove an address range, which may split a held one. False if none of it was held."""
        first = max(0, bisect_left(self._held, (address,)) - 1)
        last = bisect_left(self._held, (end,))
        kept, taken = [], 0
        for held in self._held[first:last]:
            low, high = max(held.address, address), min(held.end, end)
            if low >= high:
                kept.append(held)
                continue
            taken += high - low
            self._past.append((held._replace(address=low, end=high), born))
            rest = (held._replace(end=low), held._replace(address=high))
            kept += [part for part in rest if part.address < part.end]
        self._held[first:last] = kept
        self.consistent &= taken == end - address
        return taken > 0

    def finish(self) -> tuple[tuple[Pool, ...], Segments]:
        every = [*self._past, *((held, 0) for held in self._held)]
        pools: Interner[Pool] = Interner()
        pools.column(
            sorted({r.pool for r, _ in every}, key=lambda p: (p.private, p.stream, p.small))
        )
        return tuple(pools), Segments(
            address=ints(r.address for r, _ in every),
            size=ints(r.end - r.address for r, _ in every),
            pool=pools.column(r.pool for r, _ in every),
            born=ints(born for _, born in every),
            freed=ints(r.freed for r, _ in every),
            expandable=np.array([r.expandable for r, _ in every], bool),
        )
