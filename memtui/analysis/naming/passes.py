"""Which step and which pass a point is in."""

import numpy as np

from memtui.analysis.memo import remembered
from memtui.analysis.naming.phases import FORWARD, carried, is_birth_point, phases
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


def moment(profile: Profile, memory: MemoryTimeline, point: int) -> str:
    """Where a point is in the run, as in "step 8, backward"; empty if the file does not say."""
    step = step_at(steps(profile, memory.device), int(memory.position[point]))
    phase = Phase(int(phases(profile, memory)[point]))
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
