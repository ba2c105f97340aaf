"""Times in a PyTorch trace that cannot be true."""

import numpy as np

from memtui.model.columns import UNKNOWN, Indexes, Ints, Mask, distinct
from memtui.model.text import plural
from memtui.model.units import duration
from memtui.readers.formats.pytorch.trace_tables import MTIA_WORK, family
from memtui.readers.parsing.trace_events.events import Events, Ranges

_HOUR_NS = 3600 * 10**9
_LEAST_OVERRUN_NS = 1_000_000
"""Less may be true: clocks jitter, and a kernel may start before the one ahead of it ends."""


def without_zero_times(events: Events, counted: Mask) -> Mask:
    """The counted events, less the kernels that the driver could not time and stamped with 0.

    Zero is a real time only in a trace that starts near it. Any other event at 0 loses its time too.
    """
    is_zero = events.ts == 0
    if not is_zero.any():
        return counted
    others = events.ts[counted & (events.ts > 0)]
    if not len(others) or others.min() < _HOUR_NS:
        return counted
    events.ts[is_zero] = UNKNOWN
    untimed = is_zero & counted & events.having(lambda key: family(key) == "kernel")
    if count := np.count_nonzero(untimed):
        events.source.note(
            f"{plural(count, 'kernel')} with no time (a timestamp of 0) left out,"
            " so device times are too low."
        )
    return counted & ~untimed


def trimmed_ends(events: Events, kernels: Ranges, stream: Indexes, launch: Indexes) -> Ints:
    """A stream runs its kernels in turn, so one that outlasts a later one has a wrong duration.

    It is ended where the next begins. `stream` is -1 where the file does not say.
    """
    in_turn = (stream >= 0) & events.having(lambda key: key.cat != MTIA_WORK, kernels.row)
    order = np.lexsort((kernels.start, stream))
    order = order[in_turn[order]]
    stream, start, end = stream[order], kernels.start[order], kernels.end[order]
    overlaps = (stream[:-1] == stream[1:]) & (end[:-1] - start[1:] > _LEAST_OVERRUN_NS)
    if not overlaps.any():
        return kernels.end
    trimmed = kernels.end.copy()
    for each in distinct(stream[:-1][overlaps]).tolist():
        own = slice(*np.searchsorted(stream, [each, each + 1]))
        trimmed[order[own]] = _ends_in_turn(start[own], end[own], launch[order[own]])
    if count := np.count_nonzero(trimmed != kernels.end):
        removed = duration(float(np.sum(kernels.end - trimmed, dtype=float)))
        events.source.note(
            f"{plural(count, 'kernel')} outlasting later work on the same stream, and ended where"
            f" the next begins: {removed} of device time removed."
        )
    return trimmed


def _ends_in_turn(start: Ints, end: Ints, launch: Indexes) -> Ints:
    """For one stream, in order of start. The kernels of one graph launch may run side by side."""
    never = np.iinfo(np.int64).max
    first_end_from = np.append(np.minimum.accumulate(end[::-1])[::-1], never)
    launch_number = np.cumsum(np.append(True, (launch[1:] != launch[:-1]) | (launch[1:] < 0)))
    following = np.searchsorted(start, start, "right")
    later = np.maximum(following, np.searchsorted(launch_number, launch_number, "right"))
    outlasts = end - _LEAST_OVERRUN_NS > first_end_from[later]
    return np.where(outlasts, np.append(start, never)[following], end)
