"""What the host was doing at some moments."""

import numpy as np

from memtui.analysis.memo import remembered
from memtui.analysis.naming.code import having
from memtui.analysis.timing.cover import Cover
from memtui.model.builders.nesting import Nest
from memtui.model.columns import Indexes, distinct, ints, take
from memtui.model.frames import Kind, Role
from memtui.model.lanes import Activity, Spans
from memtui.model.profile import Profile
from memtui.model.stacks import NO_STACK

LONG_NS = 1_000_000
"""A launch, or the pause between two queued kernels, takes microseconds. This long, it is more."""

_NO_SPANS = Spans(*[ints()] * 5)
_HOLDING_UP = (Role.COLLECT, Role.COMPILE, Role.PROFILER, Role.ALLOCATE, Role.LOAD, Role.WAIT)


def spans_of(profile: Profile) -> Spans:
    return profile.spans or _NO_SPANS


def cover_of(profile: Profile, rows: Indexes) -> Cover:
    spans = spans_of(profile)
    return Cover.of(spans.start[rows], spans.end[rows])


@remembered
def spans_by_role(profile: Profile) -> dict[Role, Indexes]:
    """The spans that can hold up a launch. `WAIT` includes the launch of a copy that blocks."""
    spans, stacks = spans_of(profile), profile.stacks
    has_role = {role: having(stacks, role) for role in _HOLDING_UP}
    rows = np.flatnonzero(np.any(list(has_role.values()), axis=0)[spans.stack])
    found = {role: rows[nodes[spans.stack[rows]]] for role, nodes in has_role.items()}
    if (kernels := profile.kernels) is not None:
        blocks = has_role[Role.WAIT][kernels.stack] & (kernels.launch >= 0)
        found[Role.WAIT] = distinct(np.append(found[Role.WAIT], kernels.launch[blocks]))
    return found


@remembered
def slow_launches(profile: Profile) -> Indexes:
    """Driver calls that took long to launch a kernel. A copy's call takes long for its size."""
    spans, kernels = spans_of(profile), profile.kernels
    assert kernels is not None
    rows = kernels.launch[(kernels.kind != Activity.COPY) & (kernels.launch >= 0)]
    rows = distinct(rows[spans.end[rows] - spans.start[rows] >= LONG_NS])
    return rows[profile.stacks.kind[spans.stack[rows]] == Kind.RUNTIME]


def stacks_around(profile: Profile, rows: Indexes, pieces: Cover) -> Indexes:
    """For each piece, the stack of the outermost of these spans that it starts in."""
    spans = spans_of(profile)
    rows = rows[np.argsort(spans.start[rows], kind="stable")]
    # Among the spans begun so far, the one that reaches furthest holds the moment if any does.
    reach = np.maximum.accumulate(spans.end[rows])
    begun = np.searchsorted(spans.start[rows], pieces.start, "right")
    furthest = np.searchsorted(reach, take(reach, begun - 1))
    holds = take(reach, begun - 1) > pieces.start
    return take(spans.stack, take(rows, np.where(holds, furthest, -1)), NO_STACK)


def stacks_during(profile: Profile, lane: Indexes, pieces: Cover) -> Indexes:
    """For each piece, the innermost span of its lane that covers at least half of it."""
    spans = spans_of(profile)
    nest = Nest(spans.lane, spans.start, spans.end, spans.parent)
    # Whatever covers half of a range holds its middle.
    found = nest.innermost(lane, pieces.start + pieces.lengths // 2)
    rows = np.flatnonzero(found >= 0)
    while len(rows):
        start, end, span = pieces.start[rows], pieces.end[rows], found[rows]
        covered = np.minimum(spans.end[span], end) - np.maximum(spans.start[span], start)
        rows = rows[2 * covered < end - start]
        found[rows] = spans.parent[found[rows]]
        rows = rows[found[rows] >= 0]
    return take(spans.stack, found, NO_STACK)
