"""The devices of a PyTorch trace: what they are, their streams, their kernels and their waits."""

from typing import Any

import numpy as np

from memtui.model.builders.span_tree import DeviceWork, RuntimeOwners, SpanTree
from memtui.model.columns import UNKNOWN, Indexes, Ints, distinct_pairs, ints, lookup, take
from memtui.model.frames import Role
from memtui.model.lanes import Device, Lane, Overheads, Syncs
from memtui.model.text import clean
from memtui.readers.formats.pytorch.trace_tables import argument, family
from memtui.readers.parsing.driver_calls import overhead_role
from memtui.readers.parsing.kernel_names import activity
from memtui.readers.parsing.trace_events.dialect import Key
from memtui.readers.parsing.trace_events.events import Events, Ranges
from memtui.readers.parsing.trace_events.lanes import number_in, stream_lane

_NO_STREAM = 2**32 - 1
_LARGEST_NUMBER = 2**62


def described(header: dict[str, Any]) -> tuple[Device, ...]:
    """The devices that the file lists, whether or not it used them."""

    def device(entry: dict[str, Any]) -> Device:
        numbers = {
            clean(key): value
            for key, value in entry.items()
            if isinstance(value, int) and 0 <= value < _LARGEST_NUMBER
        }
        name, capacity = f"cuda:{numbers.pop('id', '?')}", numbers.pop("totalGlobalMem", None)
        return Device(
            name, clean(str(entry.get("name") or "")), capacity or None, tuple(numbers.items())
        )

    listed = header.get("deviceProperties")
    entries = listed if isinstance(listed, list) else []
    return tuple(device(entry) for entry in entries if isinstance(entry, dict))


def overheads(events: Events) -> Overheads | None:
    def role(key: Key) -> Role:
        return overhead_role(key.name) if key.cat == "overhead" else Role.NONE

    if not any(map(role, events.keys)):
        return None
    found = events.ranges(lambda key: role(key) != Role.NONE)
    return Overheads(found.start, found.end, events.per_key(role)[events.key[found.row]])


class DeviceEvents:
    """Links what ran on the devices to the runtime calls that asked for it."""

    def __init__(self, events: Events, host_rows: Indexes, tree: SpanTree) -> None:
        self._events, self._host_rows, self._tree = events, host_rows, tree
        self._runtime = np.flatnonzero(events.having(lambda k: family(k) == "runtime", host_rows))
        self._correlation = self._argument("correlation", host_rows[self._runtime])
        categories = {key.cat.lower() for key in events.keys}
        backends = (
            each for each in ("xpu", "mtia", "privateuse1") if f"{each}_runtime" in categories
        )
        self._backend = next(backends, "cuda")

    def _argument(self, name: str, rows: Indexes) -> Ints:
        return argument(self._events, name, rows) if len(rows) else ints()

    def _launches(self, rows: Indexes, name: str = "correlation") -> Indexes:
        return take(self._runtime, lookup(self._correlation, self._argument(name, rows)))

    def _place(self, rows: Indexes, name: str, field: str) -> Ints:
        """An argument of each event, else the number in that field of its key, else -1."""
        stated, key = self._argument(name, rows), self._events.key[rows]
        numbers = (number_in(getattr(each, field)) for each in self._events.keys)
        otherwise = ints(-1 if number is None else number for number in numbers)[key]
        return np.where(stated == UNKNOWN, otherwise, stated)

    def work(self, kernels: Ranges, frame_of_key: Indexes) -> DeviceWork:
        events, key = self._events, self._events.key[kernels.row]
        kind = events.per_key(lambda k: activity(k.name, k.cat) if family(k) == "kernel" else 0)
        lanes, which = self._streams(kernels.row, self._place(kernels.row, "stream", "tid"))
        return DeviceWork(
            frame_of_key[key],
            kernels.start,
            kernels.end,
            launch=self._launches(kernels.row),
            lane=self._tree.lanes.column(lanes)[which],
            kind=kind.astype(np.int8)[key],
        )

    def _streams(self, rows: Indexes, stream: Ints) -> tuple[list[Lane], Indexes]:
        """The distinct streams of some events, and which of them each event is on."""
        devices, device = np.unique(self._place(rows, "device", "pid"), return_inverse=True)
        streams, stream = np.unique(stream, return_inverse=True)
        pairs, which = distinct_pairs(device, stream)
        names = [f"{self._backend}:{max(0, number)}" for number in devices.tolist()]
        numbers = [each if 0 <= each != _NO_STREAM else None for each in streams.tolist()]
        return [stream_lane(names[a], numbers[b]) for a, b in pairs], which

    def syncs(self, waits: Ranges) -> Syncs | None:
        if not len(rows := waits.row):
            return None

        def lane(name: str) -> Indexes:
            lanes, which = self._streams(rows, self._argument(name, rows))
            return ints(-1 if each.stream is None else self._tree.lanes[each] for each in lanes)[
                which
            ]

        return Syncs(
            waits.start,
            waits.end,
            lane("stream"),
            launch=self._tree.in_spans(self._launches(rows)),
            awaited_launch=self._tree.in_spans(
                self._launches(rows, "wait_on_cuda_event_record_corr_id")
            ),
            awaited_lane=lane("wait_on_stream"),
        )

    def runtime_owners(self) -> RuntimeOwners | None:
        """The operator or label that made each runtime call, if the file says."""
        if not len(self._runtime):
            return None
        ids = self._argument("id", self._host_rows)
        external = ids[self._runtime]
        # From August 2022 to September 2023 the external id only repeats the correlation.
        stated = external != UNKNOWN
        repeats = np.count_nonzero(stated & (external == self._correlation))
        if repeats >= 0.9 * np.count_nonzero(stated):
            return None
        ids[self._runtime] = UNKNOWN
        labelled = np.flatnonzero(ids > 0)
        return RuntimeOwners(self._runtime, take(labelled, lookup(ids[labelled], external)))
