"""Which collective each communication kernel of a PyTorch trace carries out.

A kernel's name does not tell. Its arguments do in some versions; else those of the
`record_param_comms` around its launch; and in older files only a label such as `nccl:all_reduce`.
"""

import math
import re
from dataclasses import replace
from typing import Any

import numpy as np

from memtui.model.builders.span_tree import SpanTree
from memtui.model.columns import Indexes, Interner, distinct_pairs, ints, lookup, take
from memtui.model.lanes import Activity, Collective, Kernels
from memtui.model.text import clean
from memtui.readers.formats.pytorch import dtypes
from memtui.readers.parsing import repair
from memtui.readers.parsing.trace_events.events import Events

_NAMES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast")
_LARGEST_COUNT = 2**50


def with_collectives(
    kernels: Kernels,
    events: Events,
    tree: SpanTree,
    host_rows: Indexes,
    rows: Indexes,
    launch: Indexes,
) -> Kernels:
    """`rows` are the kernels' events, and `launch` their launches among `host_rows`."""
    communicates = np.flatnonzero(kernels.kind == Activity.COMMUNICATION)
    if not len(communicates):
        return kernels
    known: Interner[Collective] = Interner()

    def stated(table: str, rows: Indexes) -> Indexes:
        described = map(_from_arguments, events.distinct[table, "collective"])
        numbers = ints(-1 if each is None else known[each] for each in described)
        return take(numbers, events.argument(table, "collective", rows))

    found = stated("collective kernel", rows[communicates])
    calls = lookup(host_rows, events.table("collective call"))
    calls = calls[calls >= 0]
    for of_call in (
        stated("collective call", host_rows[calls]),
        _labelled(events, host_rows[calls], known),
    ):
        telling = of_call >= 0
        around = take(of_call[telling], tree.enclosing(launch[communicates], calls[telling]))
        found = np.where(found >= 0, found, around)
    collective = np.full(len(rows), -1, np.int32)
    collective[communicates] = found
    return replace(kernels, collective=collective, collectives=tuple(known))


def _from_arguments(arguments: list[Any]) -> Collective | None:
    name, group, group_size, inputs, outputs, dtype = arguments
    if not name or not isinstance(name, str):
        return None
    return Collective(
        _plain_name(name),
        None if group is None else clean(str(group)),
        _count(group_size),
        _bytes(_count(inputs), dtype),
        _bytes(_count(outputs), dtype),
    )


def _labelled(events: Events, rows: Indexes, known: Interner[Collective]) -> Indexes:
    """A label has the collective's name, and with shapes on, its input."""
    details = events.distinct["collective call", "details"]
    pairs, which = distinct_pairs(
        events.key[rows], events.argument("collective call", "details", rows)
    )

    def number(label: str, dims: Any, old_dims: Any, types: Any, *_: Any) -> int:
        if not label.startswith("nccl:"):
            return -1
        shape = next(iter(repair.shapes(dims or old_dims) or ()), None)
        is_sized = isinstance(shape, tuple) and all(isinstance(size, int) for size in shape)
        elements = _count(math.prod(shape)) if is_sized and shape else None
        dtype = types[0] if isinstance(types, list) and types else None
        return known[Collective(_plain_name(label[5:]), input_bytes=_bytes(elements, dtype))]

    return ints(number(events.keys[key].name, *details[detail]) for key, detail in pairs)[which]


def _plain_name(name: str) -> str:
    """One spelling for `_allgather_base`, `all_gather` and `allgather_into_tensor_coalesced`."""
    letters = re.sub("[^a-z]", "", name.lower())
    return next((each for each in _NAMES if each.replace("_", "") in letters), clean(name))


def _count(value: Any) -> int | None:
    return value if isinstance(value, int) and 0 <= value < _LARGEST_COUNT else None


def _bytes(elements: int | None, dtype: Any) -> int | None:
    width = dtypes.element_bytes(dtype)
    return None if elements is None or width is None else elements * width
