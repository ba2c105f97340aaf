"""From a snapshot's columns to a profile."""

from memtui.model.builders.untimed import calls_from_stacks
from memtui.model.errors import Unreadable
from memtui.model.memory import Axis, MemoryTimeline
from memtui.model.profile import Mark, Profile, RecordingHints
from memtui.readers.formats.pytorch.fixes import fixes_for
from memtui.readers.formats.pytorch.snapshot.columns import Edge, Events, joined
from memtui.readers.formats.pytorch.snapshot.contents import Contents
from memtui.readers.formats.pytorch.snapshot.device import Device
from memtui.readers.formats.pytorch.snapshot.marks import marks_of
from memtui.readers.source import Source

_RECORD = "Call torch.cuda.memory._record_memory_history() before the run."


def devices_of(source: Source, contents: Contents, batches: list[Events]) -> list[Device]:
    """This empties `batches`, so that the events are not held twice."""
    devices = [
        Device(name, joined(batches, columns.batches), columns, contents.settings, source.note)
        for name, columns in contents.devices.items()
    ]
    batches.clear()
    return devices


def profile_of(source: Source, contents: Contents, batches: list[Events]) -> Profile:
    if contents.is_converted:
        source.note("This snapshot was converted from a profiler run, so it has no real segments.")
    if not (devices := devices_of(source, contents, batches)):
        raise Unreadable(f"the snapshot is empty: no device had memory. {_RECORD}")

    origin_us = min((int(d.time_us[0]) for d in devices if d.time_us is not None), default=None)
    memories = [device.timeline(origin_us or 0, not contents.is_converted) for device in devices]
    edges = [*contents.annotations, *(edge for each in devices for edge in each.columns.edges)]
    stacks = contents.builder.build()
    if not stacks.are_recorded:
        source.note(f"The snapshot has no stacks. {_RECORD}")
    calls, timelines = calls_from_stacks(stacks, memories)
    return Profile(
        format="pytorch-snapshot",
        producer="PyTorch",
        stacks=stacks,
        timelines=timelines,
        calls=calls,
        marks=_marks(source, edges, memories, origin_us),
        hints=RecordingHints(
            memory=_RECORD,
            stacks=_RECORD,
            operators="Operator times need a trace from torch.profiler.",
            allocator="Dump a real snapshot with torch.cuda.memory._dump_snapshot().",
        ),
        fixes=fixes_for(contents.settings),
        origin_ns=None if origin_us is None else origin_us * 1000,
    )


def _marks(
    source: Source, edges: list[Edge], memories: list[MemoryTimeline], origin_us: int | None
) -> tuple[Mark, ...]:
    if origin_us is None:
        if edges:
            source.note("The events have no times, so the annotations cannot be placed among them.")
        return ()
    last = max(int(memory.position[-1]) for memory in memories if memory.axis == Axis.TIME)
    return marks_of(edges, origin_us, last)
