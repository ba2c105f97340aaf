"""CUDA memory snapshots, as `torch.cuda.memory._dump_snapshot` pickles them."""

import pickle
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NoReturn

from memtui.model.builders.untimed import calls_from_stacks
from memtui.model.caching_allocator import MIB, Settings
from memtui.model.columns import LARGEST_BYTES
from memtui.model.errors import Unreadable
from memtui.model.memory import Axis, MemoryTimeline
from memtui.model.profile import Mark, Profile, RecordingHints
from memtui.model.stacks import StackBuilder
from memtui.model.text import plural
from memtui.readers.formats.pytorch import names, step_labels
from memtui.readers.formats.pytorch.fixes import fixes_for
from memtui.readers.formats.pytorch.snapshot_columns import Collector, Edge
from memtui.readers.formats.pytorch.snapshot_device import Device
from memtui.readers.formats.pytorch.snapshot_form import SNAPSHOT
from memtui.readers.formats.pytorch.snapshot_frames import text
from memtui.readers.parsing import forms
from memtui.readers.source import Source, is_padding

# Protocols 2 to 5 announce themselves. 0 and 1 start with a dict, a list or a global.
_PICKLE = re.compile(rb"\x80[\x02-\x05]|\([dl]p\d+\n|[}\]]q[\x00\x01]|c[\w.]+\n[\w.]+\n(?:[(pq])")
_RECORD = "Call torch.cuda.memory._record_memory_history() before the run."


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise Unreadable(
            f"this pickle refers to {module[:60]}.{name[:60]}, and memtui runs no code from a file;"
            " a memory snapshot holds plain data only"
        )


def recognises(source: Source) -> bool:
    return bool(_PICKLE.match(source.head))


def read(source: Source) -> Profile:
    from memtui.readers.parallel.confinement import confined

    return confined(source, _parse)


_unpickled: list[Any] = []
"""Keeps the snapshot alive until its process ends, since freeing it would take a second."""


def _parse(source: Source) -> Profile:
    stream = source.stream()
    try:
        _unpickled.append(root := _DataOnly(stream).load())
    except (Unreadable, MemoryError):
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise Unreadable(
            f"the pickle is cut off or damaged ({str(error)[:80] or type(error).__name__}),"
            " and a part of one cannot be read; copy or dump it again"
        ) from None
    if not all(map(is_padding, iter(stream.read1, b""))):
        source.note_loss("Data after the end of the pickle, perhaps a second one, was left out.")
    if isinstance(root, list):  # what `torch.cuda.memory_snapshot()` returns
        root = {"segments": root}
    if not isinstance(root, dict) or not isinstance(root.get("segments"), list):
        raise Unreadable("this pickle is not a memory snapshot: it has no list of segments")
    with forms.explained_by(SNAPSHOT, root):
        return _profile(source, root)


def _is_converted(root: dict[str, Any]) -> bool:
    segments = root["segments"]
    return bool(root.get("device_traces") and segments) and not any(
        "segment_type" in s for s in segments
    )


def devices_of(source: Source, root: dict[str, Any], builder: StackBuilder) -> list[Device]:
    traces = dict(enumerate(root.get("device_traces") or ()))
    segments: defaultdict[int, list[Any]] = defaultdict(list)
    for segment in root["segments"]:
        segments[int(segment.get("device", 0))].append(segment)
    settings, host = _settings(root), len(traces) - 1 if _is_converted(root) else None

    def device(number: int) -> Device:
        collector = Collector(builder)
        collector.add(traces.get(number) or [])
        name = "cpu" if number == host else f"cuda:{number}"
        columns = collector.finish(segments[number])
        if collector.unusable:
            count = plural(collector.unusable, "record")
            source.note_loss(
                f"{name}: {count} with no size, or of an unknown kind, left out.", name
            )
        return Device(name, columns, settings, source.note)

    used = {*segments, *(number for number, events in traces.items() if events)}
    return list(map(device, sorted(used)))


def _profile(source: Source, root: dict[str, Any]) -> Profile:
    builder, converted = StackBuilder(), _is_converted(root)
    if converted:
        source.note("This snapshot was converted from a profiler run, so it has no real segments.")
    if root.get("host_segments") or root.get("host_traces"):
        source.note_loss(
            "The snapshot's pinned host memory is not read, and was left out.", "pinned"
        )
    if not (devices := devices_of(source, root, builder)):
        raise Unreadable(f"the snapshot is empty: no device had memory. {_RECORD}")

    origin_us = min((int(d.time_us[0]) for d in devices if d.time_us is not None), default=None)
    memories = [device.timeline(origin_us or 0, not converted) for device in devices]
    stacks = builder.build()
    if not stacks.are_recorded:
        source.note(f"The snapshot has no stacks. {_RECORD}")
    calls, timelines = calls_from_stacks(stacks, memories)
    return Profile(
        format="pytorch-snapshot",
        producer="PyTorch",
        stacks=stacks,
        timelines=timelines,
        calls=calls,
        marks=_marks(source, root, devices, memories, origin_us),
        hints=RecordingHints(
            memory=_RECORD,
            stacks=_RECORD,
            operators="Operator times need a trace from torch.profiler.",
            allocator="Dump a real snapshot with torch.cuda.memory._dump_snapshot().",
        ),
        fixes=fixes_for(devices[0].settings),
        origin_ns=None if origin_us is None else origin_us * 1000,
    )


def _settings(root: dict[str, Any]) -> Settings:
    """What is missing or makes no sense is taken to be the default."""

    def size(value: Any) -> int | None:
        return value if isinstance(value, int) and 0 < value <= LARGEST_BYTES else None

    stated = root.get("allocator_settings") or {}
    divisions = stated.get("roundup_power2_divisions")
    counts = divisions.values() if isinstance(divisions, dict) else ()
    conf = text(stated.get("PYTORCH_CUDA_ALLOC_CONF"))

    def only_in_conf(name: str, default: int) -> int:
        found = re.search(rf"{name} *: *([1-9]\d{{0,5}})", conf)
        return int(found[1]) * MIB if found else default

    default = Settings()
    return Settings(
        large_segment_bytes=only_in_conf("large_segment_size_mb", default.large_segment_bytes),
        non_split_rounding_bytes=only_in_conf(
            "max_non_split_rounding_mb", default.non_split_rounding_bytes
        ),
        expandable=bool(stated.get("expandable_segments"))
        or any(segment.get("is_expandable") for segment in root["segments"]),
        max_split_bytes=size(stated.get("max_split_size")),
        divisions=tuple(size(count) or 0 for count in counts),
    )


def _marks(
    source: Source,
    root: dict[str, Any],
    devices: list[Device],
    memories: list[MemoryTimeline],
    origin_us: int | None,
) -> tuple[Mark, ...]:
    edges = [
        Edge(entry.get("stage"), text(entry.get("name")), entry.get("time_us"))
        for entry in root.get("external_annotations") or ()
    ]
    edges += [edge for device in devices for edge in device.columns.edges]
    if origin_us is None:
        if edges:
            source.note("The events have no times, so the annotations cannot be placed among them.")
        return ()
    last = max(int(memory.position[-1]) for memory in memories if memory.axis == Axis.TIME)
    timed = [(s, name, (t - origin_us) * 1000) for s, name, t in edges if isinstance(t, int)]
    inside = (
        m
        for m in _ranges(sorted(timed, key=lambda e: e[2]), last)
        if m.end >= 0 and m.start <= last
    )
    cut = (mark._replace(start=max(mark.start, 0), end=min(mark.end, last)) for mark in inside)
    return step_labels.settled(cut)


def _ranges(edges: list[tuple[Any, str, int]], last: int) -> Iterable[Mark]:
    """Annotations nest, and can lack either partner."""
    opened: defaultdict[str, list[int]] = defaultdict(list)
    for stage, name, time in edges:
        if stage == "START":
            opened[name].append(time)
        else:
            start = opened[name].pop() if opened[name] else time
            yield Mark(name, start, time, names.step_number(name), names.label_phase(name))
    step_starts = [
        t for stage, name, t in edges if stage == "START" and names.step_number(name) is not None
    ]
    for name, starts in opened.items():
        step = names.step_number(name)
        for start in starts:
            end = last if step is None else next((t - 1 for t in step_starts if t > start), last)
            yield Mark(name, start, end, step)
