"""Host time by stack, from spans."""

from typing import NamedTuple

import numpy as np

from memtui.analysis.memo import remembered
from memtui.analysis.selecting.selection import Window
from memtui.model.columns import Ints, sum_by
from memtui.model.frames import WORK, is_among
from memtui.model.profile import Profile


class HostTime(NamedTuple):
    """A value per stack."""

    self_ns: Ints
    calls: Ints


def touching(start: Ints, end: Ints, window: Window | None) -> Ints | slice:
    return (
        slice(None) if window is None else np.flatnonzero((start <= window[1]) & (end >= window[0]))
    )


@remembered
def host_time(profile: Profile, window: Window | None) -> HostTime:
    """Operators that touch the window count whole, as in the operator table.

    Frames and labels are cut to it: else `<module>` would bring the whole run into every step.
    """
    spans, stacks = profile.spans, profile.stacks
    assert spans is not None
    rows = touching(spans.start, spans.end, window)
    stack, start, end = spans.stack[rows], spans.start[rows], spans.end[rows]
    spent = end - start
    if window is not None:
        inside = np.minimum(end, window[1]) - np.maximum(start, window[0])
        spent = np.where(is_among(stacks.kind, WORK)[stack], spent, inside)
    total = sum_by(stack, spent, len(stacks))
    below = np.zeros(len(stacks), np.int64)
    for level in stacks.levels[:0:-1]:
        total[level] = np.maximum(total[level], below[level])
        np.add.at(below, stacks.parent[level], total[level])
    return HostTime(np.maximum(total - below, 0), np.bincount(stack, minlength=len(stacks)))
