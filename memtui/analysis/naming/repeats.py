"""Finds a model's repeated layers: modules side by side that differ only in their number."""

import re
from collections import Counter
from typing import NamedTuple

import numpy as np

from memtui.analysis.memo import remembered
from memtui.model import forest
from memtui.model.columns import Indexes, Interner, Ints, pack_pair, sum_by
from memtui.model.frames import Frame, Kind
from memtui.model.stacks import Stacks

_NUMBER = re.compile(r"\d+")
_FEWEST_PLAIN = 5
"""The four projections of an attention are alike too, and are worth a row each."""


class Repeats(NamedTuple):
    of_node: Indexes
    """Which run of layers each node is one of, or -1."""
    first: Indexes
    """The first node of each run."""
    length: Ints
    names: list[str]

    def label(self, run: int) -> str:
        return f"{self.names[run]} ×{self.length[run]}"


@remembered
def repeats(nodes: Stacks) -> Repeats:
    """In a tree of stacks or of modules. Two layers are a run if they have modules of their own."""
    is_module = nodes.kind == Kind.MODULE
    members = np.flatnonzero(is_module)
    kinds = Interner[tuple[str, str]]().column(map(_likeness, nodes.frames))[nodes.frame[members]]
    _, first, group, count = np.unique(
        pack_pair(nodes.parent[members], kinds),
        return_index=True,
        return_inverse=True,
        return_counts=True,
    )
    parts = forest.roll_up(nodes.parent, nodes.levels, is_module)[members] - 1
    is_run = count >= np.where(sum_by(group, parts, len(count)) > 0, 2, _FEWEST_PLAIN)
    of_node = np.full(len(nodes), -1)
    of_node[members] = np.where(is_run, np.cumsum(is_run) - 1, -1)[group]
    first = members[first[is_run]]
    return Repeats(of_node, first, count[is_run], _names(nodes, first))


def _likeness(frame: Frame) -> tuple[str, str]:
    """`layers.3` is like `layers.4`. A class's own digits, as in `Conv2d`, stay in its type."""
    return (frame.type, _NUMBER.sub("*", frame.name)) if frame.kind == Kind.MODULE else ("", "")


def _names(nodes: Stacks, first: Indexes) -> list[str]:
    """Each run's class; or its names, where it has no class or shares that with a run beside it."""
    runs = [(int(nodes.parent[node]), *_likeness(nodes.frame_of(node))) for node in first.tolist()]
    sharing = Counter(run[:2] for run in runs)
    return [kind if kind and sharing[parent, kind] == 1 else name for parent, kind, name in runs]
