"""Asynchronous spans: pairs of events that share a category and an id, and belong to no thread."""

import heapq

import numpy as np

from memtui.model import forest
from memtui.model.builders.nesting import Nest
from memtui.model.columns import UNKNOWN, Indexes, Interner, Ints, ints, pack_pair
from memtui.readers.parsing.trace_events.dialect import Identity
from memtui.readers.parsing.trace_events.events import Events, Ranges

OPENING, CLOSING = ("b", "S"), ("e", "F")
"""The second of each is the older spelling."""
TABLE, ARGUMENTS = "asynchronous", {"id": Identity()}


def spans_and_lanes(events: Events) -> tuple[Ranges, Indexes]:
    """Spans of one id nest. Those of different ids never do, so they overlap on different lanes."""
    rows = events.table(TABLE)
    rows = rows[events.ts[rows] != UNKNOWN]
    _, identity = np.unique(events.argument(TABLE, "id", rows), return_inverse=True)
    category = Interner[str]().column(key.cat for key in events.keys)[events.key[rows]]
    _, family = np.unique(pack_pair(category, identity), return_inverse=True)
    name = _names(events, rows, family)
    spans = events.pairs(rows, pack_pair(family, name), OPENING)

    family = family[np.searchsorted(rows, spans.row)]
    order = np.lexsort((-spans.end, spans.start, family))
    spans = spans.where(order)
    parent = Nest.of(family[order], spans.start, spans.end).parent
    roots = np.flatnonzero(parent < 0)
    roots = roots[np.argsort(spans.start[roots], kind="stable")]
    lane = np.zeros(len(parent), np.int32)
    lane[roots] = _free_lanes(spans.start[roots], spans.end[roots])
    return spans, lane[forest.nearest(parent, parent < 0)]


def _names(events: Events, rows: Indexes, family: Indexes) -> Indexes:
    """An end closes the span of its own name. Where one has no name, names tell nothing."""
    name = Interner[str]().column(key.name for key in events.keys)[events.key[rows]]
    has_nameless = np.bincount(family, events.having(lambda key: not key.name, rows)) > 0
    return np.where(has_nameless[family], 0, name)


def _free_lanes(start: Ints, end: Ints) -> Indexes:
    """A lane for each of these ranges, in order of start, so that none overlap in one."""
    busy_until: list[tuple[int, int]] = []

    def place(first: int, last: int) -> int:
        is_free = busy_until and busy_until[0][0] <= first
        lane = heapq.heappop(busy_until)[1] if is_free else len(busy_until)
        heapq.heappush(busy_until, (max(last, first + 1), lane))
        return lane

    return ints(map(place, start, end))
