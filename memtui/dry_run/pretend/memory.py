"""The pretend card's memory, which the model of the caching allocator hands out."""

import os
import threading
import time
from array import array
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

from memtui.analysis.allocator.simulator import Heap, SegmentPool
from memtui.analysis.allocator.workload import WorkAction, Workload
from memtui.dry_run.cards import Card
from memtui.dry_run.pretend import script
from memtui.model.allocator_conf import COMMON_VARIABLE, VARIABLE, parse_conf
from memtui.model.caching_allocator import LARGEST_SMALL_BYTES, SMALLEST_BLOCK_BYTES, Settings
from memtui.model.columns import ints
from memtui.model.dry_run import Overflow

Stack = list[dict[str, Any]]
"""Frames as a snapshot has them, innermost first."""
_STEPS_OF_GROWTH = 4
_HIGHEST_ADDRESS, _RANGE_BYTES = 1 << 62, 1 << 42
"""Each new range lies this far below the last. A real driver's addresses fall too."""


def rounded(size_bytes: int) -> int:
    return -(-size_bytes // SMALLEST_BLOCK_BYTES) * SMALLEST_BLOCK_BYTES


def _growth(levels: Sequence[int]) -> int:
    """A level grows if it rose in both of the last steps, or rose twice and never fell."""
    changes = [after - before for before, after in pairwise(levels)]
    if len(changes) < 2:
        return 0
    rises = sorted(each for each in changes if each > 0)
    is_stepping = len(rises) > 1 and min(changes) >= 0
    return max(0, min(changes[-2:]), rises[-2] * len(rises) // len(changes) if is_stepping else 0)


def allocator_conf() -> str:
    return os.environ.get(VARIABLE) or os.environ.get(COMMON_VARIABLE, "")


@dataclass(slots=True)
class Block:
    number: int
    size_bytes: int
    pool: SegmentPool
    place: int
    """Where it lies in the model."""
    footprint_bytes: int
    stream: int
    stack: Stack
    is_known: bool = True
    """Its memory holds the values that it would on a GPU."""
    is_all: bool | None = None
    """For a mask that is too large to compute: the one value that it is known to hold."""


class Level:
    def __init__(self) -> None:
        self.current = self.peak = 0

    def set(self, size_bytes: int) -> None:
        self.current, self.peak = size_bytes, max(self.peak, size_bytes)


class CardMemory:
    """At a request that does not fit, the card refuses if `refuses` says so, and else grows."""

    def __init__(
        self, card: Card, next_freed: Callable[[], int | None], refuses: Callable[[], bool]
    ) -> None:
        self.card, self._next_freed, self._refuses = card, next_freed, refuses
        self._lock = threading.RLock()
        self._blocks: dict[int, Block] = {}
        self._heap: Heap | None = None
        self._stacks: dict[tuple[tuple[Any, int], ...], Stack] = {}
        self.allocated, self.reserved = Level(), Level()
        self.highest_bytes = self.highest_bound_bytes = 0
        """The peak, which no script resets; and what it may be with kernels' unknown temporaries."""
        self._highest_in_step = 0
        self._steps: deque[tuple[int, int]] = deque(maxlen=_STEPS_OF_GROWTH + 1)
        """The peak and the last level of each of the latest steps."""
        self.fraction, self.conf = 1.0, ""
        self.streams: dict[int, int] = {}
        """By thread, the current stream if that is not the default one."""
        self.events = array("q")
        self.history: deque[tuple[str, int, int, int, int, Stack]] | None = None
        """The action, address, size, stream, time and stack of the latest events, while it is on."""
        self.observers: list[Callable[..., None]] = []
        self.overflow: Overflow | None = None
        self.has_refused = self.has_run_backward = False
        self.hidden_prefix = ""
        """What to leave off the paths in stacks."""

    @property
    def room_bytes(self) -> int:
        """What the allocator may reserve."""
        card = self.card
        return min(
            card.capacity_bytes - card.context_bytes, int(self.fraction * card.capacity_bytes)
        )

    @property
    def free_bytes(self) -> int:
        return max(0, self.card.capacity_bytes - self.card.context_bytes - self.reserved.current)

    @property
    def heap(self) -> Heap:
        """It is made at the first request, when PyTorch too would read its settings."""
        if self._heap is None:
            self.conf = allocator_conf()
            no_work = Workload(ints(), ints(), ints(), ints(), ints(), is_private=())
            self._heap = Heap(no_work, parse_conf(self.conf))
        return self._heap

    @property
    def block_count(self) -> int:
        self.hear_of_frees()
        return len(self._blocks)

    def block_at(self, address: int) -> Block | None:
        return self._blocks.get(address)

    def allocate(self, address: int, size_bytes: int) -> bool:
        with self._lock:
            self.hear_of_frees()
            heap, stream = self.heap, self.streams.get(threading.get_ident(), 0)
            settings, stack = heap.settings, self._stack()
            size = settings.block_bytes(size_bytes) if settings.is_rounding else rounded(size_bytes)
            pool = heap.pool_for(stream, is_small=size <= LARGEST_SMALL_BYTES)
            if (hole := pool.best_fit(size)) is None:
                hole = self._grown(pool, size, stream, stack)
            if hole is None and self.overflow is None and not self._refuses():
                self.overflow = Overflow(self.allocated.current, size_bytes, script.place())
                hole = self._grown(pool, size, stream, stack)
            if hole is None:
                self.has_refused = True
                self._note("oom", self.free_bytes, size_bytes, stream, stack)
                for observer in self.observers:
                    observer(0, size_bytes, self.card.capacity_bytes, self.free_bytes)
                return False
            number = len(self.events)
            block = Block(number, size_bytes, pool, hole, pool.cut(hole, size), stream, stack)
            self._blocks[address] = block
            self.events.extend((WorkAction.ALLOCATE, number, size_bytes, stream))
            self._note("alloc", heap.real(hole), size_bytes, stream, stack)
            self.allocated.set(self.allocated.current + rounded(size_bytes))
            self.highest_bytes = max(self.highest_bytes, self.allocated.current)
            self._highest_in_step = max(self._highest_in_step, self.allocated.current)
            return True

    def _grown(self, pool: SegmentPool, size: int, stream: int, stack: Stack) -> int | None:
        heap = self.heap
        heap.capacity = None if self.overflow else self.room_bytes
        heap.next_base = _HIGHEST_ADDRESS - heap.ranges * _RANGE_BYTES % _HIGHEST_ADDRESS
        if (hole := pool.grow(size)) is None:
            hole = heap.make_room(pool, size)
        self._note_handovers(stream, stack)
        return hole

    def hear_of_frees(self) -> None:
        with self._lock:
            while address := self._next_freed():
                block = self._blocks.pop(address)
                block.pool.free(block.place, block.footprint_bytes)
                self.events.extend((WorkAction.FREE, block.number, block.size_bytes, block.stream))
                for action in (
                    ("free_requested", "free_completed") if self.history is not None else ()
                ):
                    self._note(
                        action,
                        self.heap.real(block.place),
                        block.size_bytes,
                        block.stream,
                        block.stack,
                    )
                self.allocated.current -= rounded(block.size_bytes)

    def step_ended(self) -> None:
        self.hear_of_frees()
        self._steps.append((self._highest_in_step, self.allocated.current))
        self._highest_in_step = 0

    @property
    def growth_bytes(self) -> int:
        """What the last steps added each, at least, to the peak or to the level at their ends."""
        return max(map(_growth, zip(*self._steps)), default=0)

    def may_need(self, size_bytes: int) -> None:
        """A kernel may take up to this much more for a moment."""
        self.hear_of_frees()
        self.highest_bound_bytes = max(
            self.highest_bound_bytes, self.allocated.current + size_bytes
        )

    def empty_cache(self) -> None:
        with self._lock:
            self.hear_of_frees()
            if self._heap is not None:
                self._heap.empty_cache()
                self.events.extend((WorkAction.EMPTY_CACHE, 0, 0, 0))
                self._note_handovers(0, [])

    # The history, and snapshots.

    def _stack(self) -> Stack:
        if self.history is None:
            return []
        key = tuple([(frame.f_code, frame.f_lineno) for frame in script.frames()])
        if key not in self._stacks:
            self._stacks[key] = [
                {
                    "filename": code.co_filename.removeprefix(self.hidden_prefix),
                    "line": line,
                    "name": code.co_name,
                }
                for code, line in key
            ]
        return self._stacks[key]

    def _note(self, action: str, address: int, size_bytes: int, stream: int, stack: Stack) -> None:
        if self.history is not None:
            self.history.append(
                (action, address, size_bytes, stream, time.time_ns() // 1000, stack)
            )

    def _note_handovers(self, stream: int, stack: Stack) -> None:
        heap = self.heap
        taken, given = ("map", "unmap") if heap.settings.expandable else ("alloc", "free")
        for _, address, size in heap.handovers:
            self._note(f"segment_{taken if size > 0 else given}", address, abs(size), stream, stack)
        heap.handovers.clear()
        self.reserved.set(heap.reserved)

    def snapshot(self) -> dict[str, Any]:
        """As `torch.cuda.memory._snapshot` gives it."""
        with self._lock:
            self.hear_of_frees()
            events = [
                {
                    "action": action,
                    "device_free" if action == "oom" else "addr": address,
                    "size": size,
                    "stream": stream,
                    "time_us": time_us,
                    "frames": stack,
                }
                for action, address, size, stream, time_us, stack in self.history or ()
            ]
            settings = self._heap.settings if self._heap else Settings()
            return {
                "segments": list(self._segments()) if self._heap else [],
                "device_traces": [events],
                "allocator_settings": {
                    "ALLOC_CONF": self.conf,
                    "expandable_segments": settings.expandable,
                    "max_split_size": settings.max_split_bytes or -1,
                    "roundup_power2_divisions": {
                        str(1 << at): n for at, n in enumerate(settings.divisions)
                    },
                },
            }

    def _segments(self) -> Iterator[dict[str, Any]]:
        """A segment is a run of blocks and holes that touch, since no two ranges do."""
        heap = self.heap
        for at, pool in enumerate(heap.pools):
            used = {each.place: each for each in self._blocks.values() if each.pool is pool}
            sizes = pool.size_at | {place: block.footprint_bytes for place, block in used.items()}
            start_of, start, end = {}, 0, None
            for place in sorted(sizes):
                start = start_of[place] = start if place == end else place
                end = place + sizes[place]
            for start, places in groupby(start_of, start_of.__getitem__):
                pieces = [_piece(heap.real(each), sizes[each], used.get(each)) for each in places]
                active = [each for each in pieces if each["state"] != "inactive"]
                yield {
                    "device": 0,
                    "address": heap.real(start),
                    "total_size": sum(each["size"] for each in pieces),
                    "allocated_size": sum(each["size"] for each in active),
                    "active_size": sum(each["size"] for each in active),
                    "requested_size": sum(each["requested_size"] for each in active),
                    "stream": at // 2,
                    "segment_type": "small" if pool.is_small else "large",
                    "segment_pool_id": (0, 0),
                    "is_expandable": heap.settings.expandable,
                    "frames": [],
                    "blocks": pieces,
                }


def _piece(address: int, size_bytes: int, block: Block | None) -> dict[str, Any]:
    return {
        "address": address,
        "size": size_bytes,
        "requested_size": block.size_bytes if block else 0,
        "state": "active_allocated" if block else "inactive",
        "frames": block.stack if block else [],
    }
