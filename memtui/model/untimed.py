"""Fills the operator table of a file that has allocations with stacks, and no timed calls."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from memtui.model import forest
from memtui.model.calls import Calls
from memtui.model.columns import Ints, ints, take, unknowns
from memtui.model.frames import Kind
from memtui.model.memory import Timeline
from memtui.model.stacks import UNATTRIBUTED, Stacks


def point_owners(line: Timeline, call_of_block: Ints) -> Ints:
    """Charge each block's birth and its free to the same call."""
    assert line.blocks is not None
    call = np.full(len(line) + 1, -1, np.int32)
    call[line.blocks.freed] = call_of_block
    call[line.blocks.born] = call_of_block
    call[0] = -1
    return call[:-1]


def calls_from_stacks(
    stacks: Stacks, timelines: Sequence[Timeline]
) -> tuple[Calls | None, tuple[Timeline, ...]]:
    """A row for each operator in an allocation's stack, or else for its call site.

    How often they ran is unknown, and so is who freed a block: a free is charged to the row
    that allocated, so an operator's increase is what it allocated and is still held.
    """
    is_operator = stacks.kind == Kind.OPERATOR
    innermost = forest.nearest(stacks.parent, is_operator)
    owner = np.where(innermost >= 0, innermost, stacks.site)
    used = np.zeros(len(stacks), np.int64)
    for line in timelines:
        used[owner[line.blocks.stack if line.blocks else ints()]] = 1
    is_row = (used > 0) | (is_operator & (forest.roll_up(stacks.parent, stacks.levels, used) > 0))
    is_row[: UNATTRIBUTED + 1] = False
    nodes = np.flatnonzero(is_row)
    if not len(nodes):
        return None, tuple(timelines)
    row_of = np.where(is_row, np.cumsum(is_row) - 1, -1).astype(np.int32)

    def linked(line: Timeline) -> Timeline:
        if line.blocks is None:
            return line
        call = row_of[owner[line.blocks.stack]]
        if not line.blocks.born.any():
            return replace(line, blocks=replace(line.blocks, call=call))
        return replace(line, call=point_owners(line, call))

    parent = take(row_of, innermost[stacks.parent[nodes]])
    calls = Calls(nodes, parent if parent.max() >= 0 else None, count=unknowns(len(nodes)))
    return calls, tuple(map(linked, timelines))
