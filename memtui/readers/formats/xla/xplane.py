"""`*.xplane.pb`, from the JAX and TensorFlow profilers: operators, steps and memory events."""

import re
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from memtui.model.builders.span_tree import DeviceWork, HostSpans, SpanTree
from memtui.model.builders.timelines import event_timeline, filled_levels, with_blocks
from memtui.model.columns import UNKNOWN, Interner, Ints, lookup
from memtui.model.errors import Unreadable
from memtui.model.frames import Frame, Kind
from memtui.model.lanes import Lane
from memtui.model.memory import MemoryTimeline, Tensor
from memtui.model.profile import Mark, Profile, RecordingHints
from memtui.model.stacks import StackBuilder
from memtui.model.text import clean, plural
from memtui.readers.claims import File, Run, companions, holding
from memtui.readers.formats.chrome import span_frame
from memtui.readers.formats.xla.schemas import XSPACE
from memtui.readers.parsing import protobufs
from memtui.readers.parsing.kernel_names import activity
from memtui.readers.parsing.python_frames import scoped_operator
from memtui.readers.parsing.trace_events.lanes import number_in
from memtui.readers.source import Source

_TENSORFLOW_OPERATOR = re.compile(r"([\w./-]+):(\w+)")
_REPORTS = r".*\.(?:\w+_stats|overview_page|input_pipeline|hlo_proto|memory_profile)\.(?:pb|json)"
_SIGN_OF_EVENT = {"MemoryAllocation": 1, "MemoryDeallocation": -1}
_DTYPES = dict(
    enumerate("? float32 float64 int32 uint8 int16 int8 string complex64 int64 bool".split())
)
_DTYPES |= {
    14: "bfloat16",
    17: "uint16",
    18: "complex128",
    19: "float16",
    22: "uint32",
    23: "uint64",
}


def recognises(source: Source) -> bool:
    seen = protobufs.fields_seen(source.head, XSPACE)
    has_plane = re.search(rb"/(?:host|device):|Task Environment", source.head[:64])
    return "Plane.name" in seen and has_plane is not None


def choose(files: Sequence[File]) -> list[Run]:
    """The Chrome traces and the reports beside each are made from it, and hold less."""
    runs = []
    for space in holding(files, r".*\.xplane\.pb", "xla.xplane"):
        host = re.escape(space.name.removesuffix(".xplane.pb"))
        derived = rf"(?:{host}\.|perfetto_)trace\.json|{_REPORTS}"
        runs.append(Run(space, companions(files, derived, "chrome")))
    return runs


class _Collected:
    """Events as flat rows of integers."""

    def __init__(self) -> None:
        self.builder = StackBuilder()
        self.lanes: list[Lane] = []
        """One for each line, of the host or a device."""
        self.host, self.device = array("q"), array("q")
        self.memory: defaultdict[str, array[int]] = defaultdict(lambda: array("q"))
        self.scopes: Interner[tuple[int, ...]] = Interner()
        self.tensors: Interner[Tensor] = Interner()
        self.has_compiled_code = False
        self.sizeless = 0
        """How many memory events lack a size that the peak could depend on."""
        self.steps: list[tuple[int, int, int]] = []

    def add_plane(self, plane: Any) -> None:
        names = {entry.key: protobufs.text(entry.value.name) for entry in plane.event_kinds}
        stat_names = {entry.key: protobufs.text(entry.value.name) for entry in plane.stat_kinds}
        is_device, frames = (
            plane.name.startswith(b"/device:"),
            dict[tuple[int, str], tuple[int, int]](),
        )
        for line in _work_lines(plane) if is_device else plane.lines:
            thread = len(self.lanes)
            self.lanes.append(_lane(plane, line, thread))
            for event in line.events:
                name, stats = names.get(event.kind, ""), dict(_stats(event, stat_names))
                start = line.start_ns + (event.offset_ps + 500) // 1000
                end = start + max(0, event.duration_ps + 500) // 1000
                correlation = _number(stats.get("correlation_id"))
                if name in _SIGN_OF_EVENT:
                    self._add_memory(_SIGN_OF_EVENT[name], thread, start, stats)
                elif is_device:
                    kernel = self.builder.frame(Frame(name, Kind.KERNEL))
                    self.device.extend((kernel, thread, activity(name), start, end, correlation))
                elif not name.startswith("ThreadpoolListener::"):  # instants, not work
                    role = (
                        "hlo" if "hlo_op" in stats else "launch" if correlation != UNKNOWN else ""
                    )
                    self.has_compiled_code |= role == "hlo"
                    if (event.kind, role) not in frames:
                        frames[event.kind, role] = self._frame(name, role)
                    self.host.extend((thread, start, end, correlation, *frames[event.kind, role]))
                    if (step := _number(stats.get("step_num"))) != UNKNOWN:
                        self.steps.append((step, start, end))

    def _frame(self, name: str, role: str) -> tuple[int, int]:
        """Its frame and its scopes. What is neither an operator nor Python is the runtime's own."""
        stack = [Frame(name, Kind.RUNTIME if role == "launch" else Kind.ANNOTATION)]
        if role == "hlo" or name.startswith("$"):
            stack = [span_frame(name, re.sub(r"\.\d+$", "", name))]
        elif found := _TENSORFLOW_OPERATOR.fullmatch(name):
            stack = scoped_operator(found[1], found[2], "/")
        *scopes, frame = map(self.builder.frame, stack)
        return frame, self.scopes[tuple(scopes)] if scopes else -1

    def _add_memory(self, sign: int, thread: int, time: int, stats: dict[str, Any]) -> None:
        shape = stats.get("shape")
        tensor = Tensor(
            stats.get("tf_op") and str(stats["tf_op"]),
            None if shape is None else tuple(map(int, re.findall(r"\d{1,18}", str(shape)))),
            _DTYPES.get(stats.get("data_type") or -1),
        )
        stated = _number(stats.get("allocation_bytes", stats.get("requested_bytes")))
        # A TPU's frees state no size, but do state the level that they leave.
        self.sizeless += stated < 0 and (sign > 0 or "bytes_allocated" not in stats)
        size = sign * max(0, stated)
        levels = (
            _number(stats.get(key))
            for key in ("addr", "bytes_allocated", "bytes_reserved", "bytes_available")
        )
        allocator = str(stats.get("allocator_name", "device"))
        self.memory[allocator].extend((thread, time, size, self.tensors[tensor], *levels))


def _lane(plane: Any, line: Any, number: int) -> Lane:
    name, place = (clean(protobufs.text(each.name)) for each in (line, plane))
    if place.startswith("/device:"):
        return Lane(name, place.removeprefix("/device:").lower(), number_in(name))
    return Lane(name or f"thread {number}", thread=str(number))


def _work_lines(plane: Any) -> list[Any]:
    """A device's other lines are views of the same work, which would count twice."""
    streams = [line for line in plane.lines if line.name.startswith(b"Stream")]
    return streams or [line for line in plane.lines if line.name == b"XLA Ops"]


def _stats(event: Any, names: dict[int, str]) -> Iterator[tuple[str, Any]]:
    for stat in event.stats:
        for field, value in stat.ListFields():
            if field.name != "kind":
                plain = protobufs.text(value) if field.name == "text" else value
                yield (
                    names.get(stat.kind, ""),
                    names.get(value, "") if field.name == "reference" else plain,
                )


def _number(value: Any) -> int:
    return (value + 2**63) % 2**64 - 2**63 if isinstance(value, int) else UNKNOWN


def _columns(rows: "array[int]", width: int) -> Ints:
    return np.array(rows, np.int64).reshape(-1, width).T


def read(source: Source) -> Profile:
    space, found = protobufs.parse(source, XSPACE), _Collected()
    for plane in space.planes:
        found.add_plane(plane)
    if found.sizeless:
        source.note_loss(f"{plural(found.sizeless, 'memory event')} with no size left out.")
    if len({plane.name for plane in space.planes}) < len(space.planes):
        source.note_loss("Its planes repeat: a second profile's events are mixed with the first's.")
    thread, start, end, correlation, frame, scope = _columns(found.host, 6)
    kernel, stream, kind, kernel_start, kernel_end, kernel_correlation = _columns(found.device, 6)
    memory = {allocator: _columns(rows, 8) for allocator, rows in found.memory.items()}
    times = np.concatenate([start, kernel_start, *(columns[1] for columns in memory.values())])
    if not len(times):
        raise Unreadable("this XPlane file holds no events; was the profiler ever active?")
    origin = int(times.min())

    host = HostSpans(
        thread,
        found.lanes,
        start - origin,
        end - origin,
        frame,
        prefix=scope,
        prefixes=list(found.scopes),
    )
    tree = SpanTree(found.builder, host, slack_ns=1)
    work = DeviceWork(
        kernel,
        kernel_start - origin,
        kernel_end - origin,
        lookup(correlation, kernel_correlation),
        tree.lanes.column(found.lanes[each] for each in stream.tolist()),
        kind,
    )
    calls, kernels = tree.calls_and_kernels(work if len(kernel) else None)
    is_jax = any(
        b"jax_version" in entry.value.name for plane in space.planes for entry in plane.stat_kinds
    )
    if is_jax or found.has_compiled_code:
        source.note("The peak inside jit is not shown: it needs XLA's buffer assignment.")
    return Profile(
        format="xplane",
        producer="JAX" if is_jax else "TensorFlow",
        timelines=tuple(
            _timeline(source, tree, name, columns, origin, found)
            for name, columns in memory.items()
        ),
        stacks=found.builder.build(),
        calls=calls,
        spans=tree.spans(),
        kernels=kernels,
        lanes=tuple(tree.lanes),
        marks=tuple(
            Mark(f"step {n}", first - origin, last - origin, n) for n, first, last in found.steps
        ),
        hints=RecordingHints(
            memory="For JAX, save one with jax.profiler.save_device_memory_profile."
        ),
        origin_ns=origin,
    )


def _timeline(
    source: Source, tree: SpanTree, name: str, columns: Ints, origin: int, found: _Collected
) -> MemoryTimeline:
    thread, time, change, tensor, address, allocated, scratch, available = columns[
        :, np.argsort(columns[1], kind="stable")
    ]
    stack, call = tree.owners(thread, time - origin)
    memory = event_timeline(
        name,
        change=change,
        stack=stack,
        call=call,
        time_ns=time - origin,
        allocated=filled_levels(allocated, change),
    )
    memory = with_blocks(memory, address, source.note)
    assert memory.blocks is not None
    described = np.where(memory.blocks.born > 0, tensor[memory.blocks.born - 1], -1)
    # `bytes_reserved` is stack space set aside, not a cache, so it counts only towards capacity.
    capacity = int(allocated[0]) + max(0, int(scratch[0])) + int(available[0])
    blocks = replace(memory.blocks, tensor=described, tensors=tuple(found.tensors))
    return replace(memory, blocks=blocks, capacity_bytes=capacity if capacity > 0 else None)
