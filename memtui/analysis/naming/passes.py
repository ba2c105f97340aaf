"""Which step and which pass a point is in."""

import numpy as np

from memtui.analysis.memo import remembered
from memtui.analysis.naming.phases import FORWARD, carried, is_birth_point, phases, stack_phases
from memtui.analysis.naming.refusals import final_refusals
from memtui.analysis.naming.steps import step_at, steps
from memtui.model.columns import Ints
from memtui.model.frames import Phase
from memtui.model.memory import Axis, MemoryTimeline
from memtui.model.profile import Profile


@remembered
def cycles(profile: Profile, memory: MemoryTimeline) -> Ints:
    """A value per point, which counts up whenever a forward pass or a step begins."""
    phase, begins = phases(profile, memory), np.zeros(len(memory) + 1, bool)
    forward_birth = (phase == FORWARD) & is_birth_point(memory)
    last_kind = carried(phase, forward_birth | (phase > FORWARD))
    begins[1:-1] = forward_birth[1:] & (last_kind[:-1] != FORWARD)
    if memory.axis != Axis.INSTANT:
        starts = [step.start for step in steps(profile, memory.device)]
        begins[np.searchsorted(memory.position, starts)] = True
    return np.cumsum(begins[:-1], dtype=np.int32)


@remembered
def _phase_starts(profile: Profile, memory: MemoryTimeline) -> Ints:
    """The first point of each run of one phase, and then the number of points."""
    phase = phases(profile, memory)
    return np.concatenate(([0], np.flatnonzero(phase[1:] != phase[:-1]) + 1, [len(phase)]))


def _is_before_the_model(profile: Profile, memory: MemoryTimeline, point: int) -> bool:
    """All that is allocated on the way to the model counts as forward, but is not called that.

    It may be the next batch, or whatever the program does after the optimizer's update.
    """
    position, marks = memory.position[point], profile.marks_of(memory.device)
    if any(mark.phase == Phase.FORWARD and mark.start <= position <= mark.end for mark in marks):
        return False
    starts = _phase_starts(profile, memory)
    run = int(np.searchsorted(starts, point, "right"))
    first, last = starts[run - 1], starts[run]
    in_model = np.flatnonzero(stack_phases(profile)[memory.stack[first:last]] == FORWARD)
    return bool(len(in_model)) and bool(point < first + in_model[0])


def moment(profile: Profile, memory: MemoryTimeline, point: int) -> str:
    """Where a point is in the run, as in "step 8, backward"; empty if the file does not say."""
    step = step_at(steps(profile, memory.device), int(memory.position[point]))
    phase = Phase(int(phases(profile, memory)[point]))
    if phase == Phase.FORWARD and _is_before_the_model(profile, memory, point):
        phase = Phase.NONE
    parts = [f"step {step.number}" if step else "", phase.name.lower() if phase else ""]
    return ", ".join(filter(None, parts))


def cursor_words(profile: Profile, memory: MemoryTimeline, point: int) -> str:
    """Where the cursor is, to follow the word "live"."""
    if memory.axis == Axis.INSTANT:
        return "at the recorded moment"
    if any(oom.point == point for oom in final_refusals(profile, memory)):
        return "at the failure"
    if point != memory.peak and any(oom.point == point for oom in memory.ooms):
        return "at the refused request"
    if point == memory.peak:
        return "at the peak"
    where = moment(profile, memory, point)
    return f"at point {point:,}" + (f" ({where})" if where else "")
