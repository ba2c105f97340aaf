"""The phase of the run at every point: set-up, forward, backward or optimizer."""

from typing import NamedTuple

import numpy as np

from memtui.analysis.memo import remembered
from memtui.analysis.naming.steps import marks_of, step_at, steps
from memtui.model import forest
from memtui.model.columns import Ints, Mask
from memtui.model.frames import Phase
from memtui.model.memory import Axis, MemoryTimeline
from memtui.model.profile import Profile
from memtui.model.stacks import is_attributed

NONE, FORWARD, SETUP, BACKWARD, OPTIMIZER = (np.int8(phase) for phase in Phase)


class Phases(NamedTuple):
    """A value per point."""

    phase: Ints
    cycle: Ints
    """Counts up whenever a forward pass or a step begins."""


@remembered
def stack_phases(profile: Profile) -> Ints:
    stacks = profile.stacks
    own, phase = stacks.per_node(lambda frame: frame.phase), np.zeros(len(stacks), np.int8)
    for each in (FORWARD, SETUP, BACKWARD, OPTIMIZER):
        phase[forest.under(stacks.parent, own == each)] = each
    return phase


@remembered
def constructors(profile: Profile) -> Ints:
    """For each stack, its innermost `__init__`, or -1."""
    stacks = profile.stacks
    return forest.nearest(stacks.parent, stacks.where(lambda frame: frame.function == "__init__"))


def _carried(values: Ints, is_set: Mask) -> Ints:
    """Each entry takes the value of the latest set one, or 0 before the first."""
    at = np.flatnonzero(is_set)
    return np.repeat(
        np.append(values[:1] * 0, values[at]), np.diff(at, prepend=0, append=len(values))
    )


def _stated(profile: Profile, memory: MemoryTimeline, is_placed: Mask) -> Ints:
    """The phases that stacks and marks give outright."""
    stated = stack_phases(profile)[memory.stack] * is_placed
    marks = [mark for mark in marks_of(profile, memory.device) if mark.phase != Phase.NONE]
    firsts = np.searchsorted(memory.position, [mark.start for mark in marks], "left").tolist()
    lasts = np.searchsorted(memory.position, [mark.end for mark in marks], "right").tolist()
    for mark, first, last in zip(marks, firsts, lasts):
        # An update in place allocates nothing, yet the frees after it come after backward.
        if first == last < len(memory) and memory.change[first] <= 0:
            last += 1
        np.maximum(stated[first:last], np.int8(mark.phase), out=stated[first:last])
    return stated


@remembered
def phases(profile: Profile, memory: MemoryTimeline) -> Phases:
    """What is not stated is filled in from its neighbours.

    An allocation on the way to a forward or backward pass is part of forward: that covers the
    loss, and traces with no modules. A free belongs to the phase before it.
    """
    is_birth = memory.change > 0 if memory.has_start else np.ones(len(memory), bool)
    # Where blocks carry the calls, a free's stack is only that of its allocation.
    frees_are_placed = memory.call is not None
    stated = _stated(profile, memory, is_birth | frees_are_placed)
    is_stated = stated != NONE
    before, after = _carried(stated, is_stated), _carried(stated[::-1], is_stated[::-1])[::-1]

    is_open = ~is_stated & is_birth & is_attributed(memory.stack)
    leads_on = (after == FORWARD) | (after == BACKWARD) | (before == FORWARD)
    is_past_backward = ~is_stated & frees_are_placed & (before == BACKWARD) & (after != BACKWARD)
    is_building = (constructors(profile) >= 0)[memory.stack] & (before != FORWARD)
    stated[is_open & leads_on & ~is_building] = FORWARD
    phase = _carried(stated, is_stated | is_open | is_past_backward)

    begins = np.zeros(len(memory) + 1, bool)
    forward_birth = (phase == FORWARD) & is_birth
    last_kind = _carried(phase, forward_birth | (phase > FORWARD))
    begins[1:-1] = forward_birth[1:] & (last_kind[:-1] != FORWARD)
    if memory.axis != Axis.INSTANT:
        begins[
            np.searchsorted(memory.position, [step.start for step in steps(profile, memory.device)])
        ] = True
    return Phases(phase, np.cumsum(begins[:-1], dtype=np.int32))


def moment(profile: Profile, memory: MemoryTimeline, point: int) -> str:
    """Where a point is in the run, as in "step 8, backward"; empty if the file does not say."""
    step = step_at(steps(profile, memory.device), int(memory.position[point]))
    phase = Phase(int(phases(profile, memory).phase[point]))
    parts = [f"step {step.number}" if step else "", phase.name.lower() if phase else ""]
    return ", ".join(filter(None, parts))
