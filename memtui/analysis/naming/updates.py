"""The optimizer updates that end steps. Several optimizers that take turns make one step."""

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from memtui.analysis.memo import remembered
from memtui.analysis.naming.code import plain_stacks
from memtui.analysis.naming.periods import MIN_REPEATS
from memtui.analysis.naming.phases import BACKWARD, FORWARD, OPTIMIZER, phases, stack_phases
from memtui.model import forest
from memtui.model.caching_allocator import SMALLEST_BLOCK_BYTES
from memtui.model.calls import Calls
from memtui.model.columns import Indexes, Ints, distinct, ints
from memtui.model.frames import Phase
from memtui.model.memory import Axis, MemoryTimeline
from memtui.model.profile import Mark, Profile
from memtui.model.stacks import ROOT

_MOST_OPTIMIZERS = 4


class Update(NamedTuple):
    end: int
    """A position."""
    last: int
    """Its last point, if there is memory."""
    work_before: int
    """How much forward and backward work had been done by its end."""
    optimizer: Hashable
    """Equal for the updates of one optimizer."""


def step_ends(profile: Profile, memory: MemoryTimeline | None) -> list[Update]:
    """From the file's marks, or else from the optimizer's frames."""
    marks = profile.marks_of(memory.device if memory else None)
    if marks := [mark for mark in marks if mark.phase == Phase.OPTIMIZER]:
        updates = _from_marks(profile, memory, marks)
    elif memory is not None and memory.has_start:
        updates = _from_frames(profile, memory)
    else:
        return []
    return _of_rarest_optimizer(_merged(updates))


def _pass_births(profile: Profile, memory: MemoryTimeline) -> Indexes:
    phase = phases(profile, memory)
    return np.flatnonzero((memory.change > 0) & ((phase == FORWARD) | (phase == BACKWARD)))


def _sizes(memory: MemoryTimeline, points: slice | Indexes) -> frozenset[int]:
    change = memory.change[points]
    return frozenset(distinct(change[change > SMALLEST_BLOCK_BYTES]).tolist())


@remembered
def _caller(profile: Profile) -> Indexes:
    """For each stack in an update, the Python stack that the update was called from."""
    stacks = profile.stacks
    return plain_stacks(stacks)[1][
        forest.outermost(stacks.parent, stack_phases(profile) == OPTIMIZER)
    ]


def _from_marks(profile: Profile, memory: MemoryTimeline | None, marks: list[Mark]) -> list[Update]:
    calls = profile.calls if memory is None or memory.axis == Axis.TIME else None
    work = _work_positions(profile, memory, calls)
    shapes = _weight_shapes(profile, calls, marks)
    updates = []
    for mark, own in zip(marks, shapes):
        last, caller = 0, None
        if memory is not None:
            last, points = memory.point_at(mark.end), memory.points_between(mark.start, mark.end)
            births = points.start + np.flatnonzero(
                (memory.change[points] > 0) & (phases(profile, memory)[points] == OPTIMIZER)
            )
            own = own or _sizes(memory, births)
            if len(births) and profile.spans is None:  # a trace's frames do not tell lines apart
                caller = int(_caller(profile)[memory.stack[births[0]]])
        done = int(np.searchsorted(work, mark.end))
        updates.append(Update(mark.end, last, done, (mark.name, own, caller)))
    return updates


def _work_positions(profile: Profile, memory: MemoryTimeline | None, calls: Calls | None) -> Ints:
    """When passes ran: by their calls, else their allocations, else any call outside an update."""
    start, phase = ints(), ints()
    if calls is not None and calls.start is not None:
        start, phase = calls.start, stack_phases(profile)[calls.stack]
    work = start[(phase == FORWARD) | (phase == BACKWARD)]
    if memory is not None and not len(work):
        work = memory.position[_pass_births(profile, memory)]
    return np.sort(work if len(work) else start[phase != OPTIMIZER])


def _weight_shapes(
    profile: Profile, calls: Calls | None, marks: list[Mark]
) -> list[frozenset[Hashable]]:
    """For each update, the shapes of the matrices that it works on."""
    if calls is None or calls.start is None or calls.signature is None:
        return [frozenset()] * len(marks)
    own = np.flatnonzero((stack_phases(profile)[calls.stack] == OPTIMIZER) & (calls.signature >= 0))
    own = own[np.argsort(calls.start[own], kind="stable")]
    start, signature = calls.start[own], calls.signature[own]

    def shapes(mark: Mark) -> frozenset[Hashable]:
        first, last = np.searchsorted(start, [mark.start, mark.end + 1])
        inputs = (
            calls.signatures[at].input_shapes for at in distinct(signature[first:last]).tolist()
        )
        firsts = (each[0] for each in inputs if each)
        return frozenset(each for each in firsts if isinstance(each, tuple) and len(each) > 1)

    return list(map(shapes, marks))


def _from_frames(profile: Profile, memory: MemoryTimeline) -> list[Update]:
    """An update is a run of allocations in the optimizer, with no other Python code between."""
    is_update = stack_phases(profile) == OPTIMIZER
    if not is_update.any():
        return []
    births = np.flatnonzero(memory.change > 0)
    births = births[plain_stacks(profile.stacks)[1][memory.stack[births]] != ROOT]
    inside = np.diff(is_update[memory.stack[births]].astype(np.int8), prepend=0, append=0)
    work, updates = _pass_births(profile, memory), []
    for first, after in zip(
        np.flatnonzero(inside > 0).tolist(), np.flatnonzero(inside < 0).tolist()
    ):
        last, caller = int(births[after - 1]), int(_caller(profile)[memory.stack[births[first]]])
        optimizer = (_sizes(memory, births[first:after]), caller)
        updates.append(
            Update(int(memory.position[last]), last, int(np.searchsorted(work, last)), optimizer)
        )
    return updates


def _merged(updates: list[Update]) -> list[Update]:
    """Updates with no pass between them are one, as is an optimizer that wraps another."""
    merged: list[Update] = []
    for update in updates:
        is_nested = bool(merged) and update.end <= merged[-1].end and update.last <= merged[-1].last
        if is_nested or (merged and 0 < update.work_before == merged[-1].work_before):
            later = max(merged[-1], update, key=lambda each: (each.end, each.last))
            merged[-1] = later._replace(optimizer=merged[-1].optimizer)
        else:
            merged.append(update)
    return merged


def _of_rarest_optimizer(updates: list[Update]) -> list[Update]:
    """The rarest one that runs from start to finish ends the step; of equals, the last to run."""
    counts = Counter(update.optimizer for update in reversed(updates))
    for optimizer, count in sorted(counts.items(), key=lambda each: each[1]):
        if count < MIN_REPEATS:
            continue
        at = np.array([at for at, update in enumerate(updates) if update.optimizer == optimizer])
        gaps: Ints = np.diff(at)
        runs_throughout = max(at[0], len(updates) - 1 - at[-1]) < gaps.max()
        # Among many, as when only some weights have gradients, one can come back by chance.
        if runs_throughout and (len(counts) <= _MOST_OPTIMIZERS or gaps.min() == gaps.max()):
            return [updates[each] for each in at.tolist()]
    return updates
