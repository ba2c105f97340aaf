"""Whether a change between two runs is no more than their own steps differ by."""

from collections.abc import Sequence
from statistics import fmean

NOISE_NOTE = (
    "A change is noise if the steps of one run differ from each other by at least as much, as they"
    " do when a step or two stall."
)
_SET_ASIDE_ONE_IN = 4
_MARGIN = 2
"""Without their slowest, the steps spread less than they really do."""

BySide = Sequence[Sequence[int]]
"""For each run, an amount in each of some steps."""


def spreads(amounts: BySide) -> list[int]:
    """For each run, how far its highest step is from its lowest."""
    return [max(each, default=0) - min(each, default=0) for each in amounts] or [0]


def is_time_noise(change_ns: int, times: BySide) -> bool:
    """A few stalled steps widen the spread, and must not hide a change in all the others."""
    if abs(change_ns) > max(spreads(times)):
        return False
    if not times or min(map(len, times)) < _SET_ASIDE_ONE_IN:
        return True
    old, new = usual = [sorted(each)[: -(len(each) // _SET_ASIDE_ONE_IN)] for each in times]
    return abs(fmean(new) - fmean(old)) <= _MARGIN * max(spreads(usual))


def is_size_noise(change_bytes: int, sizes: BySide) -> bool:
    """The steadier run counts: a leak's own growth must not pass for its noise."""
    return abs(change_bytes) <= min(spreads(sizes))
