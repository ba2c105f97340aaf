"""The skeleton of a tree: stacks merged, trimmed or inverted, before any value is put on them.

A skeleton depends on neither cursor nor filter, so its node numbers stay valid as those change.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from memtui.analysis.memo import remembered
from memtui.analysis.naming.modules import modules
from memtui.analysis.selecting.selection import Focus
from memtui.model import forest
from memtui.model.columns import Interner, Ints, Mask, distinct
from memtui.model.frames import Frame, Kind, Origin
from memtui.model.memory import Category
from memtui.model.profile import Profile
from memtui.model.stacks import ROOT, UNATTRIBUTED, Stacks

TreeBy = Literal["path", "name", "module", "category"]

_FRAMEWORK_ONLY = Frame("(framework frames)", Kind.GROUP)
_INVERSION_BUDGET = 2_000_000


class Grouping(NamedTuple):
    by: TreeBy = "path"
    invert: bool = False
    all_frames: bool = False


@dataclass(frozen=True, eq=False)
class Skeleton:
    nodes: Stacks
    """Each node has the first frame that was merged into it."""
    of_stack: Ints
    """The node where each of the profile's stacks ends; by category, a row per category."""
    merged: Ints
    """Every `node << 32 | frame` that was merged, by node and then in order of first sight."""
    rank: Ints
    """Breaks ties between siblings: first seen, first shown."""
    notes: tuple[str, ...] = ()
    folds: bool = True
    """Whether chains may share a row. That would hide framework frames again, once asked for."""

    def __len__(self) -> int:
        return len(self.nodes)

    @cached_property
    def depth(self) -> Ints:
        return forest.depths(self.nodes.parent)

    @cached_property
    def _merged_node(self) -> Ints:
        return self.merged >> 32

    def frames(self, node: int) -> list[Frame]:
        first, last = np.searchsorted(self._merged_node, [node, node + 1])
        found = (self.merged[first:last] & 0xFFFFFFFF).tolist()
        return [self.nodes.frames[frame] for frame in found] or [self.nodes.frame_of(node)]

    def paths(self, node: int) -> list[str]:
        return list(dict.fromkeys(frame.path for frame in self.frames(node) if frame.path))

    def focus(self, node: int) -> Focus:
        """The part of the profile that a node stands for."""
        below = forest.under(self.nodes.parent, np.arange(len(self)) == node)[self.of_stack]
        label = self.nodes.frame_of(node).label
        if below.ndim == 1:
            return Focus(label, below)
        category = None if node == ROOT else Category(int(np.argmax(below.any(axis=1))))
        return Focus(label, np.asarray(below.any(axis=0)), category=category)


@remembered
def skeleton_of(profile: Profile, grouping: Grouping, memory_only: bool = False) -> Skeleton:
    """`memory_only` lets an inverted skeleton leave out the stacks at which nothing was allocated."""
    if grouping.by == "category":
        return _by_category(skeleton_of(profile, grouping._replace(by="path"), memory_only))
    if grouping.invert:
        upright = skeleton_of(profile, grouping._replace(invert=False), False)
        ends = upright.of_stack[_holding_memory(profile) if memory_only else slice(None)]
        return _inverted(upright, grouping.by, distinct(ends[ends != ROOT]))
    if grouping.by == "module":
        tree, of_stack = modules(profile)
        return Skeleton(tree, of_stack, np.zeros(0, np.int64), np.arange(len(tree)))
    stacks = profile.stacks
    visible = stacks.where(lambda frame: grouping.all_frames or _matters(frame))
    return replace(_merged(stacks, grouping.by, visible), folds=not grouping.all_frames)


def _holding_memory(profile: Profile) -> Mask:
    used = np.arange(len(profile.stacks)) <= UNATTRIBUTED
    for memory in profile.timelines:
        used[memory.stack] = used[[layer.stack for layer in memory.layers]] = True
        if memory.blocks is not None:
            used[memory.blocks.stack] = True
    return used


def _matters(frame: Frame) -> bool:
    if frame.kind in (Kind.PYTHON, Kind.NATIVE):
        return frame.origin != Origin.FRAMEWORK
    return True


def _keys(frames: tuple[Frame, ...], by: TreeBy) -> Ints:
    """Frames with the same key are one row among siblings."""
    return Interner[tuple[str, ...]]().column(
        (frame.path,) if by == "path" and frame.path else (frame.name, frame.type)
        for frame in frames
    )


def _merged(stacks: Stacks, by: TreeBy, visible: Mask) -> Skeleton:
    frames = (*stacks.frames, _FRAMEWORK_ONLY)
    keys = _keys(frames, by)
    trie, node = forest.Trie(), np.zeros(len(stacks), np.int64)
    for level in stacks.levels[1:]:
        node[level] = node[stacks.parent[level]]
        shown = level[visible[level]]
        node[shown] = trie.extend(node[shown], keys[stacks.frame[shown]])
    all_hidden = trie.add([int(keys[-1])])

    members = np.flatnonzero(visible)
    pairs, first = np.unique(node[members] << 32 | stacks.frame[members], return_index=True)
    order = np.lexsort((first, pairs >> 32))
    pairs, first = pairs[order], members[first[order]]
    leading = np.searchsorted(pairs >> 32, np.arange(all_hidden))
    frame = np.append(pairs[leading] & 0xFFFFFFFF, len(frames) - 1)
    node[1:][node[1:] == ROOT] = all_hidden
    rank = np.append(first[leading], len(stacks))
    return Skeleton(Stacks(trie.arrays()[0], frame, frames), node, pairs, rank)


def _inverted(upright: Skeleton, by: TreeBy, ends: Ints) -> Skeleton:
    """The paths to some nodes, each read from its end: callers hang below what they called."""
    nodes = upright.nodes
    keys = _keys(nodes.frames, by)[nodes.frame]
    trie, reached = forest.Trie(), np.zeros(len(nodes), np.int64)
    walkers = reading = ends
    pairs, work, depth = [np.zeros(1, np.int64)], 0, 0
    while len(walkers) and work < _INVERSION_BUDGET:
        reached[walkers] = trie.extend(reached[walkers], keys[reading])
        pairs.append(distinct(reached[walkers] << 32 | nodes.frame[reading]))
        work, depth = work + len(walkers), depth + 1
        reading = nodes.parent[reading]
        walkers, reading = walkers[reading != ROOT], reading[reading != ROOT]
    merged = np.concatenate(pairs)
    frame = merged[np.searchsorted(merged >> 32, np.arange(len(trie)))] & 0xFFFFFFFF
    notes = (f"Callers are followed {depth} levels up, and no further.",) if len(walkers) else ()
    inverted = Stacks(trie.arrays()[0], frame, nodes.frames)
    return Skeleton(
        inverted, reached[upright.of_stack], merged, np.arange(len(trie)), notes, upright.folds
    )


def _by_category(plain: Skeleton) -> Skeleton:
    """A copy of the whole skeleton below each category."""
    nodes = plain.nodes
    offsets = 1 + len(nodes) * np.arange(len(Category))[:, None]
    parent = nodes.parent + offsets
    parent[:, ROOT] = ROOT
    frame = np.tile(nodes.frame, (len(Category), 1))
    frame[:, ROOT] = len(nodes.frames) + np.arange(len(Category))
    frames = (*nodes.frames, *(Frame(category.label, Kind.GROUP) for category in Category))
    return replace(
        plain,
        nodes=Stacks(np.append(-1, parent), np.append(nodes.frame[ROOT], frame), frames),
        of_stack=plain.of_stack + offsets,
        merged=(plain.merged[plain.merged >> 32 != ROOT] + (offsets << 32)).ravel(),
        rank=np.append(0, np.tile(plain.rank, len(Category))),
    )
