"""Finds which span lies inside which, with no Python loop over spans."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from memtui.model.columns import Ints
from memtui.model.forest import BATCH


def nesting_order(thread: Ints, start: Ints, end: Ints, rank: Ints) -> Ints:
    """Sort by thread, then start, then longer first, then `rank`, then as given."""
    order = np.argsort(start, kind="stable")
    same = np.diff(start[order]) == 0
    tied = np.flatnonzero(np.append(same, False) | np.append(False, same)) if same.any() else None
    if tied is not None:
        rows = order[tied]
        order[tied] = rows[np.lexsort((rank[rows], -end[rows], start[rows]))]
    if thread.any():
        narrow = thread.astype(np.min_scalar_type(int(thread.max())))  # gets a radix sort
        order = order[np.argsort(narrow[order], kind="stable")]
    return order


@dataclass(frozen=True, eq=False)
class Nest:
    """Spans in nesting order. A span's parent is the latest to start that holds all of it.

    So spans that partly overlap are siblings, and none is dropped.
    """

    thread: Ints
    start: Ints
    end: Ints
    parent: Ints

    @classmethod
    def of(cls, thread: Ints, start: Ints, end: Ints, slack: int = 0) -> "Nest":
        """`slack` lets a span end that much after its parent, for a producer that rounds."""
        parent = np.arange(-1, len(start) - 1, dtype=np.int32)
        parent[1:][thread[1:] != thread[:-1]] = -1
        # A search that leaves its batch follows parents that are already final.
        for first in range(0, len(start), BATCH):
            rows = np.arange(first, min(first + BATCH, len(start)))
            # A span that starts just as another ends is not inside it, even with no length.
            reach = np.maximum(end[rows] - slack, start[rows] + 1)
            above = parent[rows]
            while len(rows):
                outside = np.flatnonzero((end[above] < reach) & (above >= 0))
                rows, reach = rows[outside], reach[outside]
                above = parent[rows] = parent[above[outside]]
        return cls(thread, start, end, parent)

    def innermost(self, thread: Ints, time: Ints) -> Ints:
        """The innermost span on each thread with `start <= time < end`, or -1."""
        found = np.full(len(time), -1, np.int32)
        if not len(time) or not len(self.start):
            return found
        by_thread = np.argsort(thread, kind="stable")
        for rows in np.split(by_thread, np.flatnonzero(np.diff(thread[by_thread])) + 1):
            wanted = thread[rows[:1]].astype(self.thread.dtype)
            first, last = (int(np.searchsorted(self.thread, wanted, side)[0]) for side in _SIDES)
            begun = np.searchsorted(self.start[first:last], time[rows], "right")
            found[rows] = np.where(begun > 0, first + begun - 1, -1)
        rows = np.arange(len(time))
        while len(rows):
            rows = rows[(found[rows] >= 0) & (self.end[found[rows]] <= time[rows])]
            found[rows] = self.parent[found[rows]]
        return found

    def overlaps(self, among: Ints) -> tuple[Ints, Ints]:
        """Pairs of consecutive siblings, from these spans, where one starts inside the other."""
        rows = among[np.argsort(self.parent[among], kind="stable")]
        first, second = rows[:-1], rows[1:]
        siblings = self.parent[first] == self.parent[second]
        siblings &= self.thread[first] == self.thread[second]
        crossing = siblings & (self.end[first] > self.start[second])
        return first[crossing], second[crossing]


_SIDES: tuple[Literal["left"], Literal["right"]] = ("left", "right")
