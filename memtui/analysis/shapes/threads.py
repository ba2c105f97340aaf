"""Finds the calls that a thread makes from some moment on, for many moments at once."""

from typing import NamedTuple

import numpy as np

from memtui.analysis.memo import remembered
from memtui.model.columns import Indexes, Ints, distinct, ints, is_among
from memtui.model.profile import Profile


class Threads(NamedTuple):
    """Calls are in order of thread, and then of their start."""

    edges: Indexes
    """The first call of each thread, and last the number of calls."""
    start: Ints

    def next_after(self, call: Indexes) -> Indexes:
        """The next call to start on the same thread, or -1. There is none after -1."""
        return np.where(is_among(call + 1, self.edges), -1, call + 1)

    def first_from(self, call: Indexes, time: Ints) -> Indexes:
        """On each call's thread, the first call to start at that time or later, or the thread's end."""
        thread, found = np.searchsorted(self.edges, call, "right"), np.empty(len(call), np.int64)
        for each in distinct(thread).tolist():
            first, end = self.edges[each - 1 : each + 1]
            own = thread == each
            found[own] = first + np.searchsorted(self.start[first:end], time[own])
        return found


@remembered
def threads(profile: Profile) -> Threads:
    calls, spans = profile.calls, profile.spans
    assert calls is not None and calls.start is not None and calls.span is not None and spans
    lane = spans.lane[calls.span]
    changes = np.flatnonzero(lane[1:] != lane[:-1]) + 1
    return Threads(ints([0, *changes.tolist(), len(calls)]), calls.start)
