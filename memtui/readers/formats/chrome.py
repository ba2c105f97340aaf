"""Any other Chrome trace, as spans. ONNX Runtime's and JAX's arguments are understood."""

import re
from typing import Any

from memtui.model.builders.span_tree import HostSpans, SpanTree
from memtui.model.calls import Signature
from memtui.model.columns import UNKNOWN, distinct_pairs, ints
from memtui.model.frames import Frame, Kind, Origin
from memtui.model.profile import Mark, Profile, RecordingHints
from memtui.model.stacks import StackBuilder
from memtui.model.text import plural
from memtui.readers.parsing import repair
from memtui.readers.parsing.python_frames import python_frame
from memtui.readers.parsing.trace_events import cutting, lanes
from memtui.readers.parsing.trace_events.dialect import Dialect, Number, Values
from memtui.readers.parsing.trace_events.events import Events, Ranges, read_events
from memtui.readers.source import Source

_XLA_PYTHON_CALL = re.compile(r"\$(\S+):(\d+) (.*)")
_DIALECT = Dialect(
    {
        "span": {
            "step": Number(("step_num",)),
            "details": Values(("op_name", "input_type_shape", "output_type_shape")),
        }
    },
    lambda key: "span" if key.ph in ("X", "B") else None,
)


def recognises(source: Source) -> bool:
    return cutting.holds_events(source.head)


def span_frame(name: str, type_name: str) -> Frame:
    """XLA's profiler writes Python calls as `$file.py:12 function`; all else is an operator."""
    if found := _XLA_PYTHON_CALL.fullmatch(name):
        return python_frame(found[1], found[2], found[3])
    if name.startswith("$"):
        return Frame(name[1:], Kind.NATIVE, origin=Origin.FRAMEWORK)
    return Frame(name, Kind.OPERATOR, type=type_name)


def read(source: Source) -> Profile:
    events = read_events(source, _DIALECT)
    origin_ns = events.set_origin(events.having(lambda key: key.ph in ("X", "B")))
    spans = events.ranges(lambda key: True)
    if others := int(events.having(lambda key: key.ph in ("b", "S", "C", "P")).sum()):
        source.note(f"{plural(others, 'asynchronous span, counter or sample')} left out.")

    builder = StackBuilder()
    details, distinct = (
        events.argument("span", "details", spans.row),
        events.distinct["span", "details"],
    )
    pairs, which = distinct_pairs(events.key[spans.row], details)
    frames = []
    for key, detail in pairs:
        type_name = str(distinct[detail][0] or events.keys[key].cat)
        frames.append(builder.frame(span_frame(events.keys[key].name, type_name)))
    signatures = [_signature(inputs, outputs) for _, inputs, outputs in distinct]
    host = HostSpans(
        events.thread(spans.row),
        lanes.threads(events),
        spans.start,
        spans.end,
        ints(frames)[which],
        details,
        signatures,
    )
    marks = _steps(events, spans)
    tree = SpanTree(builder, host, may_overwrite=True)
    if tree.overlapping:
        source.note(f"{plural(tree.overlapping, 'span')} partly overlapping the next, and kept.")

    return Profile(
        format="chrome-trace",
        producer="Chrome trace",
        stacks=builder.build(),
        calls=tree.calls_and_kernels()[0],
        spans=tree.spans(),
        lanes=tuple(tree.lanes),
        marks=marks,
        hints=RecordingHints(memory="Plain Chrome traces hold only times."),
        origin_ns=origin_ns,
    )


def _steps(events: Events, spans: Ranges) -> tuple[Mark, ...]:
    step = events.argument("span", "step", spans.row)
    steps = zip(*(column[step != UNKNOWN].tolist() for column in (step, spans.start, spans.end)))
    return tuple(Mark(f"step {number}", start, end, number) for number, start, end in steps)


def _signature(inputs: Any, outputs: Any) -> Signature:
    """ONNX Runtime lists each argument as `{dtype: shape}`."""

    def entries(listed: Any) -> list[tuple[str, Any]]:
        items = listed if isinstance(listed, list) else []
        return [entry for item in items if isinstance(item, dict) for entry in item.items()]

    return Signature(
        input_shapes=repair.shapes([shape for _, shape in entries(inputs)]) or None,
        input_dtypes=tuple(dtype for dtype, _ in entries(inputs)) or None,
        output_shapes=repair.shapes([shape for _, shape in entries(outputs)]) or None,
    )
