"""PyTorch profiler (Kineto) traces, from January 2021 on: CUDA, ROCm and CPU."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from memtui.model.builders.side_by_side import side_by_side
from memtui.model.builders.span_tree import (
    BackwardLinks,
    DeviceWork,
    HostSpans,
    RuntimeOwners,
    SpanTree,
)
from memtui.model.calls import Signature
from memtui.model.columns import UNKNOWN, Ints, ints, lookup, take
from memtui.model.frames import Frame, Kind, Phase
from memtui.model.profile import Mark, Profile, RecordingHints
from memtui.model.stacks import StackBuilder
from memtui.model.text import plural
from memtui.readers.formats.pytorch import names, trace_memory
from memtui.readers.parsing import repair
from memtui.readers.parsing.trace_events import cutting
from memtui.readers.parsing.trace_events.columns import Dialect, Key, Number, Values
from memtui.readers.parsing.trace_events.events import Events, Ranges, read_events
from memtui.readers.source import Source

_SIGNS = re.compile(
    rb'"schemaVersion"\s*:\s*\d|"pid"\s*:\s*"CPU functions"|"Device Type"\s*:\s*\d|"[Ee]xternal id"'
    rb'|"cat"\s*:\s*"(?:python_function|cuda_runtime|user_annotation|gpu_memcpy)"'
)
_TABLE_OF_CATEGORY = {
    **dict.fromkeys(["cpu_op", "operator"], "operator"),
    **dict.fromkeys(["user_annotation"], "annotation"),
    **dict.fromkeys(["runtime", "cuda_runtime", "cuda_driver"], "runtime"),
    **dict.fromkeys(
        ["xpu_runtime", "xpu_driver", "mtia_runtime", "privateuse1_runtime"], "runtime"
    ),
    **dict.fromkeys(["kernel", "memcpy", "memset", "gpu_memcpy", "gpu_memset"], "kernel"),
    **dict.fromkeys(["fwdbwd", "forward_backward"], "flow"),
}
_NOT_WORK = frozenset(["trace", "gpu_user_annotation", "cuda_sync", "overhead"])
_EXTERNAL_ID = Number(("External id", "external id"))
_HINTS = RecordingHints(
    memory="Record with torch.profiler.profile(profile_memory=True).",
    stacks="Record with torch.profiler.profile(with_stack=True).",
    operators="Record with activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA].",
    allocator="Record a snapshot: torch.cuda.memory._record_memory_history() before the run,"
    ' then torch.cuda.memory._dump_snapshot("snapshot.pickle").',
)


def _route(key: Key) -> str | None:
    if key.name in trace_memory.EVENT_NAMES and key.cat.lower() not in _TABLE_OF_CATEGORY:
        return "memory"
    if key.pid == "CPU functions":  # a build without Kineto
        return "operator"
    return _TABLE_OF_CATEGORY.get(key.cat.lower())


_DIALECT = Dialect(
    {
        "operator": {
            "id": _EXTERNAL_ID,
            "details": Values(
                ("Input Dims", "Input dims", "Input type", "Input Strides", "Call stack")
            ),
        },
        "annotation": {"id": _EXTERNAL_ID},
        "runtime": {"id": _EXTERNAL_ID, "correlation": Number(("correlation",))},
        "kernel": {"correlation": Number(("correlation",))},
        "flow": {"id": Number(("id",), top_level=True)},
        "memory": trace_memory.FIELDS,
    },
    _route,
)


def recognises(source: Source) -> bool:
    if not cutting.holds_events(source.head) or cutting.has_quoted_times(source.head):
        return False
    return bool(_SIGNS.search(source.head))


def read(source: Source) -> Profile:
    events = read_events(source, _DIALECT)
    builder = StackBuilder()
    frames = {key: _frame(key) for key in events.keys}
    origin_ns = events.set_origin(
        events.having(lambda key: frames[key] is not None or _route(key) == "memory")
    )
    _note_foreign_spans(events, frames)
    frame_of_key = events.per_key(lambda k: builder.frame(f) if (f := frames[k]) else -1)
    # Steps stay out of the stacks: each has a name of its own, and would split the tree.
    host = events.ranges(
        lambda k: frames[k] is not None and _route(k) != "kernel" and not _is_step(k)
    )
    device, marks = events.ranges(lambda key: _route(key) == "kernel"), _marks(events)
    events.dur = ints()  # no longer needed, and large
    tree = SpanTree(
        builder,
        _host_spans(events, host, frame_of_key, builder),
        merge_repeats=True,
        links=_backward_links(events),
    )
    if tree.overlapping:
        source.note(
            f"{plural(tree.overlapping, 'operator')} partly overlapping the next, and kept."
        )
    launch, owners = _launches(events, host, device)
    work = DeviceWork(frame_of_key[events.key[device.row]], device.start, device.end, launch)
    unseen_work = not len(device.row) and trace_memory.uses_accelerator(events)
    if unseen_work:
        source.note(f"Device activity was not recorded, so its time is unknown. {_HINTS.operators}")
    timelines, timed = side_by_side(
        lambda: trace_memory.timelines(events, tree),
        partial(tree.calls_and_kernels, None if unseen_work else work, owners),
        len(host.row),
    )
    return Profile(
        format="pytorch-trace",
        producer="PyTorch",
        spans=tree.spans(),
        stacks=builder.build(),
        timelines=timelines,
        calls=timed[0],
        kernels=timed[1],
        marks=marks,
        hints=_HINTS,
        origin_ns=origin_ns,
        rank=_rank(events.header),
    )


def _frame(key: Key) -> Frame | None:
    """The frame that spans of this key stand for, or None if they are not work."""
    table = _route(key)
    if key.ph not in ("X", "B"):
        return None
    if table == "operator":
        return names.operator_frame(key.name)
    if table == "annotation":
        return names.annotation_frame(key.name)
    if table == "runtime":
        return Frame(key.name, Kind.RUNTIME)
    if table == "kernel":
        return Frame(key.name, Kind.KERNEL, type=key.cat.lower().removeprefix("gpu_"))
    return names.stack_frame(key.name) if key.cat == "python_function" else None


def _note_foreign_spans(events: Events, frames: dict[Key, Frame | None]) -> None:
    def is_foreign(key: Key) -> bool:
        unread = key.ph in ("X", "B") and frames[key] is None and _route(key) is None
        return unread and key.cat.lower() not in _NOT_WORK

    if categories := sorted({key.cat or "none" for key in events.keys if is_foreign(key)}):
        count = plural(int(events.having(is_foreign).sum()), "span")
        events.source.note(f"{count} of unknown category left out: {', '.join(categories[:5])}.")


def _is_label(key: Key) -> bool:
    return _route(key) in ("operator", "annotation")


def _is_step(key: Key) -> bool:
    return _is_label(key) and names.step_number(key.name) is not None


def label_marks(events: Events, is_label: Callable[[Key], bool]) -> list[Mark]:
    """The steps and optimizer updates among the labels."""

    def is_mark(key: Key) -> bool:
        return names.step_number(key.name) is not None or names.label_phase(key.name) != Phase.NONE

    marks = []
    for row, _, start, end in zip(*events.ranges(lambda key: is_label(key) and is_mark(key))):
        name = events.keys[events.key[row]].name
        marks.append(
            Mark(name, int(start), int(end), names.step_number(name), names.label_phase(name))
        )
    return marks


def _marks(events: Events) -> tuple[Mark, ...]:
    marks = label_marks(events, _is_label)
    if any(mark.name.startswith("ProfilerStep#") for mark in marks):
        marks = [m if m.name.startswith("ProfilerStep#") else m._replace(step=None) for m in marks]
    return tuple(marks)


def _host_spans(
    events: Events, host: Ranges, frame_of_key: Ints, builder: StackBuilder
) -> HostSpans:
    details = events.argument("operator", "details", host.row)
    signatures, prefixes = [], []
    for dims, old_dims, types, strides, call_stack in events.distinct["operator", "details"]:
        dtypes = tuple(map(names.dtype, types)) if isinstance(types, list) and types else None
        signatures.append(
            Signature(repair.shapes(dims or old_dims), dtypes, repair.shapes(strides))
        )
        # Files of 2021 have no frame events; each operator lists its stack, innermost first.
        places = call_stack.split(";")[::-1] if isinstance(call_stack, str) else []
        prefixes.append([builder.frame(names.stack_frame(place)) for place in places if place])
    return HostSpans(
        thread=events.thread(host.row),
        start=host.start,
        end=host.end,
        frame=frame_of_key[events.key[host.row]],
        signature=details,
        signatures=signatures,
        prefix=details if any(prefixes) and not _has_frames(events) else None,
        prefixes=prefixes,
    )


def _has_frames(events: Events) -> bool:
    return any(key.cat == "python_function" for key in events.keys)


def _backward_links(events: Events) -> BackwardLinks:
    rows, flow = events.table("flow"), events.arguments["flow", "id"]
    is_start = events.having(lambda key: key.ph == "s", rows)
    forward = take(rows[is_start], lookup(flow[is_start], flow[~is_start]))
    forward, backward = forward[forward >= 0], rows[~is_start][forward >= 0]
    return BackwardLinks(
        events.thread(forward), events.ts[forward], events.thread(backward), events.ts[backward]
    )


def _launches(events: Events, host: Ranges, device: Ranges) -> tuple[Ints, RuntimeOwners | None]:
    """The span that launched each kernel, and the spans that made the runtime calls."""
    runtime = np.flatnonzero(events.having(lambda key: _route(key) == "runtime", host.row))
    if not len(runtime):
        return np.full(len(device.row), -1), None
    correlation = events.argument("runtime", "correlation", host.row[runtime])
    launch = take(
        runtime, lookup(correlation, events.argument("kernel", "correlation", device.row))
    )

    # From August 2022 to September 2023 the external id only repeats the correlation.
    external = events.argument("runtime", "id", host.row[runtime])
    stated = external != UNKNOWN
    if np.count_nonzero(stated & (external == correlation)) >= 0.9 * np.count_nonzero(stated):
        return launch, None
    ids = np.maximum(*(events.argument(t, "id", host.row) for t in ("operator", "annotation")))
    labelled = np.flatnonzero(ids > 0)
    return launch, RuntimeOwners(runtime, take(labelled, lookup(ids[labelled], external)))


def _rank(header: dict[str, Any]) -> int | None:
    info = header.get("distributedInfo")
    rank = info.get("rank") if isinstance(info, dict) else None
    return rank if isinstance(rank, int) and 0 <= rank < 2**31 else None
