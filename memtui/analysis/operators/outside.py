"""Device work that no operator launched, in parts: graph replays, each collective, and the rest."""

from typing import NamedTuple

import numpy as np

from memtui.analysis.memo import remembered
from memtui.analysis.operators.host_time import touching
from memtui.analysis.selecting.selection import Window
from memtui.model.columns import Indexes, Interner, ints, take
from memtui.model.frames import Role
from memtui.model.lanes import Activity
from memtui.model.profile import Profile

REST, REPLAYS, _UNNAMED_COLLECTIVE = range(3)
_NAMES = ("(no operator)", "(graph replay)", "(collective)")


class Outside(NamedTuple):
    kernel: Indexes
    part: Indexes
    """For each of those kernels, an index into `names`."""
    names: tuple[str, ...]


@remembered
def outside(profile: Profile, window: Window | None) -> Outside:
    """A collective that a graph replays is part of that replay."""
    kernels, stacks = profile.kernels, profile.stacks
    if kernels is None:
        return Outside(ints(), ints(), _NAMES)
    loose = np.flatnonzero(kernels.call < 0)
    loose = loose[touching(kernels.window_start[loose], kernels.window_end[loose], window)]
    names: Interner[str] = Interner()
    names.column(_NAMES)
    collective: Indexes | int = _UNNAMED_COLLECTIVE
    if kernels.collective is not None:
        numbers = names.column(f"(collective: {each.name})" for each in kernels.collectives)
        collective = take(numbers, kernels.collective[loose], _UNNAMED_COLLECTIVE)
    part = np.where(kernels.kind[loose] == Activity.COMMUNICATION, collective, REST)
    replays = stacks.where(lambda frame: frame.role == Role.REPLAY)
    part[replays[stacks.parent[kernels.stack[loose]]]] = REPLAYS
    return Outside(loose, part, tuple(names))
