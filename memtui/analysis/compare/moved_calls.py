"""Calls that an edit moved into a new function of the user's, such as an overridden method.

Their site changes though their work does not, which would read as one line's loss and another's
gain. So in the run that lacks the function, they are put below it too.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from memtui.model import forest
from memtui.model.columns import Indexes, Interner, Ints, Mask, ints, is_among, pack_pair, take
from memtui.model.frames import Frame, Kind, Origin
from memtui.model.stacks import ROOT, Stacks


def function_of(frame: Frame) -> str:
    """What a matched frame is, whatever its line."""
    return f"{frame.file} {frame.function}" if frame.kind == Kind.PYTHON else frame.label


class _Functions(NamedTuple):
    """One run's stacks, with functions numbered alike in both runs."""

    parent: Indexes
    function: Ints
    is_users: Mask

    def callers(self, among: Mask) -> Indexes:
        """For each node, the innermost of these nodes above it, or -1."""
        return take(forest.nearest(self.parent, among), self.parent)

    def calls(self, caller: Indexes) -> Ints:
        """For each node, its caller's function and its own as one number; -1 with no caller."""
        return np.where(caller < 0, -1, pack_pair(self.function[caller], self.function))

    def direct_calls(self, wanted: Ints) -> dict[int, tuple[int, int]]:
        """The nodes that are such calls from the user's innermost function, each with its way there."""
        call = self.calls(self.callers(self.is_users))
        nodes = np.flatnonzero(is_among(call, wanted))
        ways = zip(call[nodes].tolist(), self.function[self.parent[nodes]].tolist())
        return dict(zip(nodes.tolist(), ways))

    def on_the_way(self, node: int) -> set[int]:
        """The functions from the root down to a node."""
        return set(self.function[forest.path_to(self.parent, node)].tolist())


def moved_calls(
    lacking: Stacks, lacking_frames: Sequence[Frame], having: Stacks, having_frames: Sequence[Frame]
) -> dict[int, int]:
    """Nodes of `lacking`, each with the node of `having` that is its parent there.

    A call has moved if one line of a function that only `having` has makes it, for the same
    caller, and that caller no longer reaches it by the old way.
    """
    numbers = Interner[Hashable]()
    old, new = (
        _Functions(
            stacks.parent,
            numbers.column(map(function_of, frames))[stacks.frame],
            stacks.where(lambda frame: frame.kind == Kind.PYTHON and frame.origin == Origin.USER),
        )
        for stacks, frames in ((lacking, lacking_frames), (having, having_frames))
    )
    is_added = new.is_users & ~is_among(new.function, old.function)
    if not is_added.any():
        return {}
    call = new.calls(new.callers(new.is_users & ~is_added))
    callees = np.flatnonzero(take(is_added, new.parent, False) & (call >= 0))
    homes: defaultdict[int, list[int]] = defaultdict(list)
    for each, home in zip(call[callees].tolist(), new.parent[callees].tolist()):
        homes[each].append(home)
    from_one_line = ints(
        each
        for each, nodes in homes.items()
        if len({having_frames[frame] for frame in having.frame[nodes].tolist()}) == 1
    )
    kept, found = set(new.direct_calls(from_one_line).values()), old.direct_calls(from_one_line)
    has_moved = np.zeros(len(lacking), bool)
    has_moved[[node for node, way in found.items() if way not in kept]] = True
    outermost = forest.outermost(old.parent, has_moved) == np.arange(len(lacking))
    way_to = cache(new.on_the_way)

    def closest_home(node: int) -> int:
        own = old.on_the_way(node)
        return max(homes[found[node][0]], key=lambda home: len(own & way_to(home)))

    return {node: closest_home(node) for node in np.flatnonzero(outermost).tolist()}


def grafted(lacking: Stacks, having: Stacks, moved: dict[int, int]) -> tuple[Stacks, Indexes]:
    """`lacking` with copies of the moved calls below their new parents, and each stack's place.

    The frames of `having` follow its own.
    """
    on_the_way, has_moved = np.zeros(len(having), bool), np.zeros(len(lacking), bool)
    for home in set(moved.values()):
        on_the_way[forest.path_to(having.parent, home)] = True
    has_moved[list(moved)] = True
    ways, below = (
        np.flatnonzero(on_the_way),
        np.flatnonzero(forest.under(lacking.parent, has_moved)),
    )

    way_place, place = np.full(len(having), ROOT), np.arange(len(lacking))
    way_place[ways] = len(lacking) + np.arange(len(ways))
    place[below] = len(lacking) + len(ways) + np.arange(len(below))
    parent = np.concatenate(
        [lacking.parent, way_place[having.parent[ways]], place[lacking.parent[below]]]
    )
    parent[place[list(moved)]] = way_place[list(moved.values())]
    frame = np.concatenate(
        [lacking.frame, len(lacking.frames) + having.frame[ways], lacking.frame[below]]
    )
    return Stacks(parent, frame, (*lacking.frames, *having.frames)), place
