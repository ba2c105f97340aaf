"""Fills the operator table of a file that has allocations with stacks, and no timed calls."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np

from memtui.model import forest
from memtui.model.calls import Calls
from memtui.model.columns import UNKNOWN, Ints, ints, take, unknowns
from memtui.model.frames import Kind
from memtui.model.memory import MemoryTimeline
from memtui.model.stacks import UNATTRIBUTED, Stacks


def calls_from_stacks(
    stacks: Stacks, timelines: Sequence[MemoryTimeline], timed: Calls | None = None
) -> tuple[Calls | None, tuple[MemoryTimeline, ...]]:
    """A row for each operator in an allocation's stack, or else for its call site.

    How often they ran is unknown, and so is who freed a block: a free is charged to the row
    that allocated, so an operator's increase is what it allocated and is still held.
    The rows follow those of `timed`, with which they merge by name in the table.
    """
    is_operator = stacks.kind == Kind.OPERATOR
    innermost = forest.nearest(stacks.parent, is_operator)
    owner = np.where(innermost >= 0, innermost, stacks.site)
    used = np.zeros(len(stacks), np.int64)
    for memory in timelines:
        used[owner[memory.blocks.stack if memory.blocks else ints()]] = 1
    is_row = (used > 0) | (is_operator & (forest.roll_up(stacks.parent, stacks.levels, used) > 0))
    is_row[: UNATTRIBUTED + 1] = False
    nodes = np.flatnonzero(is_row)
    if not len(nodes):
        return timed, tuple(timelines)
    row_of = np.where(is_row, np.cumsum(is_row) - 1 + len(timed or ()), -1).astype(np.int32)

    def linked(memory: MemoryTimeline) -> MemoryTimeline:
        if memory.blocks is None:
            return memory
        return replace(
            memory, blocks=replace(memory.blocks, call=row_of[owner[memory.blocks.stack]])
        )

    parent = take(row_of, innermost[stacks.parent[nodes]])
    calls = Calls(nodes, parent if parent.max() >= 0 else None, count=unknowns(len(nodes)))
    return _joined(timed, calls) if timed else calls, tuple(map(linked, timelines))


def _joined(first: Calls, second: Calls) -> Calls:
    blank = {"parent": -1, "signature": -1, "span": -1}

    def column(calls: Calls, name: str) -> Ints:
        given: Ints | None = getattr(calls, name)
        missing = 1 if name == "count" else blank.get(name, UNKNOWN)
        return np.full(len(calls), missing) if given is None else given

    names = [f.name for f in fields(Calls) if f.name != "signatures"]
    present = [n for n in names if any(getattr(calls, n) is not None for calls in (first, second))]
    columns: dict[str, Any] = {n: np.append(column(first, n), column(second, n)) for n in present}
    return replace(first, **columns)
