"""One device of a snapshot: its events and final segments, as a timeline with an allocator."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from memtui.model.builders.timelines import pair, with_start
from memtui.model.columns import Interner, Ints, ints, lookup, sum_by, take
from memtui.model.memory import (
    Allocator,
    Axis,
    Blocks,
    Category,
    Layout,
    MemoryTimeline,
    Oom,
    Segments,
)
from memtui.model.stacks import BEFORE_RECORDING, NO_STACK
from memtui.model.text import plural
from memtui.readers.formats.pytorch import snapshot_segments
from memtui.readers.formats.pytorch.snapshot_frames import Tracebacks, text

_BLOCK_ROUNDING = 512
_SEGMENT_ACTIONS = ("segment_alloc", "segment_free", "segment_map", "segment_unmap")
_PENDING_STATES = ("active_pending_free", "active_awaiting_free")
_CATEGORIES = {category.label: category for category in Category}


class _Final(NamedTuple):
    """The blocks that were not free when the snapshot was taken."""

    address: Ints
    requested: Ints
    footprint: Ints
    pending: Ints
    stack: Ints


def _final_rows(segments: list[Any], tracebacks: Tracebacks) -> Iterator[tuple[int, ...]]:
    for segment in segments:
        address = segment["address"]
        for block in segment["blocks"]:
            address = block.get("address", address)
            if block["state"] == "active_allocated" or block["state"] in _PENDING_STATES:
                old = (block.get("history") or [{}])[0]
                size = block.get("requested_size", old.get("real_size", block["size"]))
                stack = tracebacks.stack(block.get("frames") or old.get("frames"))
                stack = BEFORE_RECORDING if stack == NO_STACK else stack
                yield address, size, block["size"], block["state"] in _PENDING_STATES, stack
            address += block["size"]


@dataclass
class Device:
    name: str
    events: list[Any]
    segments: list[Any]
    tracebacks: Tracebacks
    note: Callable[[str], None]

    def _column(self, field: str) -> Ints:
        """A value per point. Some, such as a marker's size, can pass 63 bits."""
        values = map(dict.get, self.events, repeat(field), repeat(0))
        try:
            column = np.fromiter(values, np.int64, len(self.events))
        except (OverflowError, TypeError):
            wrapped = ((event.get(field) or 0) % 2**64 for event in self.events)
            column = np.fromiter(wrapped, np.uint64).view(np.int64)
        return with_start(column, 0)

    @cached_property
    def time_us(self) -> Ints | None:
        """Never decreasing, or None if the events have no times."""
        time = self._column("time_us")[1:]
        if not len(time) or time.max() <= 0:
            return None
        return np.maximum.accumulate(np.maximum(time, time[np.argmax(time > 0)]))

    @cached_property
    def _actions(self) -> tuple[Interner[str], Ints]:
        known: Interner[str] = Interner()
        return known, with_start(known.column(map(dict.get, self.events, repeat("action"))), -1)  # type: ignore[arg-type]

    def points_of(self, *actions: str) -> Ints:
        known, column = self._actions
        return np.flatnonzero(np.isin(column, [known[a] for a in actions if a in known]))

    def timeline(self, origin_us: int, has_allocator: bool, expandable: bool) -> MemoryTimeline:
        count, address, size = len(self.events) + 1, self._column("addr"), self._column("size")
        births, refused = self.points_of("alloc"), self.points_of("oom")
        frees = self.points_of("free_completed")
        if not len(frees) and len(frees := self.points_of("free_requested")):
            self.note(
                "No free_completed events were recorded, so a block ends at its free_requested."
            )
        change = np.zeros(count, np.int64)
        change[births], change[frees] = size[births], -size[frees]

        # Only allocations are traced to their stacks: frees would triple the work.
        stack = np.full(count, NO_STACK, np.int32)
        traced = np.concatenate([births, refused])
        stack[traced] = [
            self.tracebacks.stack(self.events[p - 1].get("frames")) for p in traced.tolist()
        ]
        traced_blocks, older, reused = pair(address, change, stack)
        rows = np.array(list(_final_rows(self.segments, self.tracebacks)), np.int64)
        final = _Final(*rows.reshape(-1, len(_Final._fields)).T)
        blocks, footprint, in_curve, consistent = _join(traced_blocks, final, count)
        shown = replace(_first(blocks, in_curve), category=self._categories(blocks.born[:in_curve]))
        was_freed = np.flatnonzero(
            take(change, np.where(shown.freed < count, shown.freed, -1), 0) < 0
        )
        stack[shown.freed[was_freed]] = shown.stack[was_freed]

        if older:
            self.note(
                f"{self.name}: recording began late or its buffer overflowed, so"
                f" {plural(older, 'freed block')} have no stack: see (before recording)."
            )
        if reused:
            self.note(
                f"{self.name}: {plural(reused, 'block')} with no free, ended at their address's reuse."
            )
        if count <= 2:
            self.note(
                "The snapshot has no history, so its peak is only the state when it was dumped."
            )
        allocated, time = shown.level(count), self.time_us
        memory = MemoryTimeline(
            device=self.name,
            axis=Axis.INSTANT if count == 1 else Axis.ORDER if time is None else Axis.TIME,
            position=np.arange(count) if time is None else with_start((time - origin_us) * 1000, 0),
            allocated=allocated,
            change=change,
            stack=stack,
            blocks=shown,
            may_miss_peak=count <= 2,
            ooms=tuple(self._oom(point, stack, expandable) for point in refused.tolist()),
        )
        if not has_allocator:
            return memory
        history = snapshot_segments.History(self.segments, count)
        for point in self.points_of(*_SEGMENT_ACTIONS)[::-1].tolist():
            history.undo(self.events[point - 1], point)
        pools, segments = history.finish()
        if not (consistent and history.consistent and _all_inside(blocks, segments)):
            self.note(
                f"{self.name}: the events and the final segments disagree. The curve follows the"
                " events; the reserved level and the allocator view may be wrong."
            )
        held = sum_by(segments.born, segments.size, count + 1)
        held -= sum_by(segments.freed, segments.size, count + 1)
        released = self._released(blocks, address)
        released[in_curve:] = np.where(released[in_curve:] == count, 0, released[in_curve:])
        layout = Layout(pools, segments, blocks, footprint, released)
        return replace(memory, reserved=np.cumsum(held[:-1]), allocator=Allocator(layout))

    def _released(self, blocks: Blocks, address: Ints) -> Ints:
        """The `free_requested` point of each block: the latest one born at that address."""
        assert blocks.address is not None
        asked, released = self.points_of("free_requested"), blocks.freed.copy()
        order = np.lexsort(
            (np.append(blocks.born, asked), np.append(blocks.address, address[asked]))
        )
        is_block = order < len(blocks)
        latest = np.maximum.accumulate(np.where(is_block, np.arange(len(order)), -1))
        block, asked = take(order, latest[~is_block]), asked[order[~is_block] - len(blocks)]
        fits = (block >= 0) & (take(blocks.address, block) == address[asked])
        released[block[fits]] = np.minimum(asked[fits], released[block[fits]])
        return released

    def _categories(self, born: Ints) -> Ints | None:
        """A snapshot converted from a profiler run labels its allocations."""
        if not born.any() or "category" not in self.events[int(born.max()) - 1]:
            return None
        labels = (text(self.events[p - 1].get("category")) if p else "" for p in born.tolist())
        return ints(_CATEGORIES.get(label.lower(), Category.UNKNOWN) for label in labels)

    def _oom(self, point: int, stack: Ints, expandable: bool) -> Oom:
        event = self.events[point - 1]
        size, free = int(event["size"]), event.get("device_free")
        if not 0 <= size < 2**64 or not 0 <= (free or 0) < 2**64:
            raise ValueError("an out-of-memory event has an impossible size")
        return Oom(
            point,
            size,
            int(stack[point]),
            device_free_bytes=None if free is None else int(free),
            driver_bytes=snapshot_segments.driver_request(size, expandable),
            pool=snapshot_segments.pool_of(event, size <= snapshot_segments.SMALL_REQUEST_BYTES),
        )


def _join(traced: Blocks, final: _Final, points: int) -> tuple[Blocks, Ints, int, bool]:
    """Add the final blocks that no event made; they were live throughout.

    Returns all blocks, their footprints, how many of them belong in the curve, and whether
    every block that the events leave open is in the dump. As in PyTorch's own viewer, a
    block awaiting its free with no event stays out of the curve, so those come last.
    """
    assert traced.address is not None
    still_open = np.flatnonzero(traced.freed == points)
    match = lookup(final.address, traced.address[still_open])
    footprint = -(-traced.size // _BLOCK_ROUNDING) * _BLOCK_ROUNDING
    footprint[still_open[match >= 0]] = final.footprint[match[match >= 0]]
    extra = np.setdiff1d(np.arange(len(final.address)), match)
    extra = extra[np.argsort(final.pending[extra], kind="stable")]
    blocks = Blocks(
        size=np.append(traced.size, final.requested[extra]),
        born=np.append(traced.born, np.zeros(len(extra), np.int32)),
        freed=np.append(traced.freed, np.full(len(extra), points, np.int32)),
        stack=np.append(traced.stack, final.stack[extra].astype(np.int32)),
        address=np.append(traced.address, final.address[extra]),
    )
    in_curve = len(blocks) - int(final.pending[extra].sum())
    return blocks, np.append(footprint, final.footprint[extra]), in_curve, bool((match >= 0).all())


def _all_inside(blocks: Blocks, segments: Segments) -> bool:
    """Whether every block starts in a range that was held at some time."""
    assert blocks.address is not None
    order = np.argsort(segments.address)
    reach = np.maximum.accumulate((segments.address + segments.size)[order])
    home = np.searchsorted(segments.address[order], blocks.address, "right") - 1
    return bool((blocks.address < take(reach, home, 0)).all())


def _first(blocks: Blocks, count: int) -> Blocks:
    assert blocks.address is not None
    columns = (blocks.size, blocks.born, blocks.freed, blocks.stack, blocks.address)
    size, born, freed, stack, address = (column[:count] for column in columns)
    return Blocks(size, born, freed, stack, address)
