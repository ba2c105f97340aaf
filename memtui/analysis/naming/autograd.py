"""Which operators added to an autograd graph, and whether a backward pass ever ran that graph."""

from typing import NamedTuple

import numpy as np

from memtui.analysis.memo import remembered
from memtui.analysis.naming.phases import BACKWARD, stack_phases
from memtui.model import forest
from memtui.model.columns import Indexes, Mask, distinct, take
from memtui.model.memory import MemoryTimeline
from memtui.model.profile import Profile


class GraphUse(NamedTuple):
    is_recorded: Mask
    """It ran while autograd was recording, and a graph node came of it."""
    is_run_backward: Mask
    """A backward pass in the file ran that node."""


@remembered
def of_calls(profile: Profile) -> GraphUse | None:
    """A value per call, which is that of the outermost numbered call around it.

    Every operator has a number while gradients are on, even on frozen weights. It made a node
    only if the next operator of its thread has a higher one.
    """
    calls, spans = profile.calls, profile.spans
    if (
        calls is None
        or calls.sequence is None
        or calls.parent is None
        or calls.span is None
        or spans is None
    ):
        return None
    is_backward = stack_phases(profile)[calls.stack] == BACKWARD
    is_numbered = calls.sequence >= 0
    if is_backward.any() and not is_numbered.any():
        return None
    outer = forest.outermost(calls.parent, is_numbered & ~is_backward)
    forward = np.flatnonzero(outer == np.arange(len(calls)))  # by thread, and then in order
    first, lane = calls.sequence[forward], spans.lane[calls.span[forward]]
    after = first + 1  # a thread's last operator has nothing to go by
    after[:-1] = np.where(lane[1:] == lane[:-1], first[1:], after[:-1])
    run = distinct(calls.sequence[is_numbered & is_backward])

    is_recorded, is_run = np.zeros((2, len(calls) + 1), bool)  # the last entry answers for -1
    is_recorded[forward] = after > first
    is_run[forward] = np.searchsorted(run, after) > np.searchsorted(run, first)
    return GraphUse(is_recorded[outer], is_run[outer])


@remembered
def of_blocks(profile: Profile, memory: MemoryTimeline) -> GraphUse | None:
    """A value per block, which is that of the call that made it. None if the file cannot say."""
    if (use := of_calls(profile)) is None or memory.blocks is None or memory.call is None:
        return None
    call: Indexes = memory.call[memory.blocks.born]
    return GraphUse(*(take(column, call, False) for column in use))
