"""What a recorder's watch over the whole run says of a holder: it grows, or it levels off."""

from typing import NamedTuple

import numpy as np

from memtui.analysis.growth.ledger import MANY_SCALARS_BYTES, SMALLEST_LEAK_BYTES
from memtui.model.columns import Ints, ints
from memtui.model.holders import Watched
from memtui.model.profile import Profile

_EMPTIED_SHARE = 0.75
_LEAST_QUIET_STEPS = 5
_MANY_TENSORS = 8
"""So many more tensors are growth even if only one look saw them come."""


class Growing(NamedTuple):
    watched: Watched
    since_step: int
    """The last look before it began."""
    bytes_per_step: int


def watched_on(profile: Profile, device: str) -> dict[str, Watched]:
    """By the holder's name."""
    every = profile.truth.watched if profile.truth else ()
    return {each.holder.name: each for each in every if each.device == device}


def _looks(watched: Watched) -> tuple[Ints, Ints, Ints]:
    """The first look is left out: what follows it is warm-up."""
    return ints(watched.steps[1:]), ints(watched.bytes[1:]), ints(watched.tensors[1:])


def _rises(size: Ints, count: Ints) -> Ints:
    """The looks with more bytes and more tensors than any before."""
    is_rise = [each[1:] > np.maximum.accumulate(each)[:-1] for each in (size, count)]
    return np.flatnonzero(is_rise[0] & is_rise[1]) + 1


def has_levelled(watched: Watched) -> bool:
    """It has a limit or an end, or was emptied, or has been quiet for longer than it ever was."""
    steps, size, count = _looks(watched)
    if watched.holder.is_bounded or watched.is_joined:
        return True
    if len(steps) < 2:
        return False
    if len(emptied := np.flatnonzero(size[1:] < _EMPTIED_SHARE * size[:-1])):
        return bool(size[-1] <= 2 * size[: emptied[-1] + 1].max())
    rises = np.flatnonzero(size[1:] > np.maximum.accumulate(size)[:-1]) + 1
    if not len(rises):
        return bool(steps[-1] - steps[0] >= max(_LEAST_QUIET_STEPS, steps[0] - watched.steps[0]))
    gained = max(1, count[rises[-1]] - count[rises[0] - 1])
    spacing = (steps[rises[-1]] - steps[rises[0] - 1]) / gained
    pauses = steps[rises[1:] - 1] - steps[rises[:-1]]
    return bool(steps[-1] - steps[rises[-1]] > max(_LEAST_QUIET_STEPS, 2 * spacing, *pauses))


def growing(watched: Watched) -> Growing | None:
    """Ever more tensors, to the end. One that only gets larger may be following its input."""
    steps, size, count = _looks(watched)
    if not len(steps) or has_levelled(watched) or not len(rises := _rises(size, count)):
        return None
    before, first, last = rises[0] - 1, rises[0], rises[-1]
    if len(rises) < 3 and count[last] - count[before] < _MANY_TENSORS:
        return None
    # It began at some step before the first rise, so the rate is from that rise on, if possible.
    start = first if last > first else before
    rate = int((size[last] - size[start]) // (steps[last] - steps[start]))
    if rate < SMALLEST_LEAK_BYTES or size[last] - size[before] < MANY_SCALARS_BYTES:
        return None
    return Growing(watched, int(steps[before]), rate)
