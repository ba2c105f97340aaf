"""The loop of a run with no optimizer: the outermost call that is made three times.

The search goes no deeper than the model call, so layers and tokens are never steps.
"""

from typing import NamedTuple

import numpy as np

from memtui.analysis.naming.code import model_calls, plain_stacks
from memtui.analysis.naming.periods import MIN_REPEATS
from memtui.analysis.naming.phases import BACKWARD, FORWARD, phases, stack_phases
from memtui.model import forest
from memtui.model.columns import Indexes, Mask, distinct, ints
from memtui.model.memory import Axis, MemoryTimeline
from memtui.model.profile import Profile
from memtui.model.stacks import ROOT, Stacks


class Loop(NamedTuple):
    edges: Indexes
    """The point before the first call, and the last point of each. Empty if there is no loop."""
    has_model: bool

    @property
    def calls(self) -> int:
        return max(0, len(self.edges) - 1)


class _Births(NamedTuple):
    """The allocations that have a Python stack."""

    point: Indexes
    node: Indexes
    """Among the plain stacks."""


def outermost_loop(profile: Profile, memory: MemoryTimeline, after: int = 0) -> Loop:
    """Among the points that follow `after`."""
    points = after + 1 + np.flatnonzero(memory.change[after + 1 :] > 0)
    if len(points) < MIN_REPEATS:
        return Loop(ints(), False)
    plain, node_of = plain_stacks(profile.stacks)
    points = points[node_of[memory.stack[points]] != ROOT]
    births, model = _Births(points, node_of[memory.stack[points]]), model_calls(plain)
    work = births.node[stack_phases(profile)[memory.stack[points]] <= FORWARD]
    has_model = bool((model[work] >= 0).any())
    counted = work[model[work] >= 0] if has_model else work
    weight = forest.roll_up(plain.parent, plain.levels, np.bincount(counted, minlength=len(plain)))

    node, edges = ROOT, ints()
    while len(edges) <= MIN_REPEATS and model[node] < 0:
        children = np.flatnonzero((plain.parent == node) & (weight > 0))
        if not len(children):
            break
        node = int(children[weight[children].argmax()])
        edges = _timed_calls(profile, memory, node, after)
        if not len(edges) and model[node] >= 0:
            # Each line of the model's `forward` is a node of its own.
            edges = _model_runs(plain, births, children[model[children] >= 0], memory.stack[points])
        elif not len(edges):
            edges = _edges(births, *_runs(_inside(plain, births, np.array([node])) >= 0))
    if len(edges) > MIN_REPEATS and _is_inside_a_pass(profile, memory, edges, after):
        return Loop(ints(), has_model)
    return Loop(edges if has_model or len(edges) > MIN_REPEATS else ints(), has_model)


def _timed_calls(profile: Profile, memory: MemoryTimeline, node: int, after: int) -> Indexes:
    """The calls of a node, by their spans. Empty if it has none."""
    spans, (plain, node_of) = profile.spans, plain_stacks(profile.stacks)
    if spans is None or memory.axis != Axis.TIME:
        return ints()
    is_node = (node_of == node) & (profile.stacks.frame == plain.frame[node])
    own = np.flatnonzero(is_node[spans.stack])
    ends = np.searchsorted(memory.position, spans.end[own], "right") - 1
    own, ends = own[ends > after], ends[ends > after]
    if not len(own):
        return ints()
    return distinct(np.append(max(after, memory.point_at(int(spans.start[own].min()) - 1)), ends))


def _inside(plain: Stacks, births: _Births, nodes: Indexes) -> Indexes:
    """For each birth, which of these nodes it is under, or -1."""
    is_wanted = np.zeros(len(plain), bool)
    is_wanted[nodes] = True
    return forest.nearest(plain.parent, is_wanted)[births.node]


def _runs(is_inside: Mask) -> tuple[Mask, Mask]:
    """With no times, a call has ended when something outside it allocates."""
    return is_inside, is_inside & ~np.append(is_inside[1:], False)


def _edges(births: _Births, is_inside: Mask, is_last: Mask) -> Indexes:
    return np.append(births.point[is_inside][0] - 1, births.point[is_last])


def _model_runs(plain: Stacks, births: _Births, lines: Indexes, stack: Indexes) -> Indexes:
    """A model call has also ended when the model goes from its last line back to its first.

    So does a loop over layers. The model must have such a loop within each call, which shows in
    its stacks being used several times over.
    """
    at = _inside(plain, births, lines)
    is_inside, is_last = _runs(at >= 0)
    if is_last.sum() < MIN_REPEATS:
        line = np.where(is_inside, plain.per_node(lambda frame: frame.line)[at], -1)
        following = np.append(line[1:], -1)
        starts_over = (
            (line == line.max()) & (following == line[is_inside].min()) & (following < line)
        )
        births_per_call = is_inside.sum() / (starts_over.sum() + 1)
        if births_per_call >= 2 * len(distinct(stack[is_inside])):
            is_last |= starts_over
    return _edges(births, is_inside, is_last)


def _is_inside_a_pass(profile: Profile, memory: MemoryTimeline, edges: Indexes, after: int) -> bool:
    """Backward ran, but after only one or two of the calls: they are a recurrent cell, or layers."""
    backward = after + 1 + np.flatnonzero(phases(profile, memory)[after + 1 :] == BACKWARD)
    return 0 < len(distinct(np.searchsorted(edges, backward))) < MIN_REPEATS
