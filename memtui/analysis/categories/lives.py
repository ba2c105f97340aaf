"""When each block lived, in terms of phases and passes."""

from typing import NamedTuple

import numpy as np

from memtui.analysis.naming.passes import cycles
from memtui.analysis.naming.phases import (
    BACKWARD,
    FORWARD,
    phases,
    stack_phases,
)
from memtui.model.columns import (
    Ints,
    Mask,
)
from memtui.model.memory import Blocks, MemoryTimeline
from memtui.model.profile import Profile


class Lives(NamedTuple):
    born_in: Ints
    dies_in: Ints
    is_old: Mask
    """It was there before the first event."""
    never_freed: Mask
    cycles_lived: Ints
    meets_backward: Mask
    before_any_backward: Mask
    is_unfinished: Mask
    """The recording ends before its pass does, so its lifetime says nothing yet."""

    @classmethod
    def of(cls, profile: Profile, memory: MemoryTimeline, blocks: Blocks) -> "Lives":
        phase, cycle = phases(profile, memory), cycles(profile, memory)
        never_freed = blocks.freed >= len(memory)
        # In a plan a tensor is freed by the node after its last; an event frees it where it happens.
        death = np.clip(blocks.freed - (not memory.has_start), 0, len(memory) - 1)
        is_old = (blocks.born == 0) & (memory.has_start or len(memory) == 1)
        born_in = np.where(is_old, stack_phases(profile)[blocks.stack], phase[blocks.born])
        backward_so_far = np.cumsum(phase == BACKWARD, dtype=np.int32)
        meets_backward = backward_so_far[death] > backward_so_far[blocks.born]
        in_last_pass = (cycle[blocks.born] == cycle[-1]) & (born_in == FORWARD)
        was_cut_short = backward_so_far[-1] > 0 and not meets_backward[in_last_pass].any()
        return cls(
            born_in,
            dies_in=phase[death],
            is_old=is_old,
            never_freed=never_freed,
            cycles_lived=cycle[death] - cycle[blocks.born],
            meets_backward=meets_backward,
            before_any_backward=backward_so_far[blocks.born] == 0,
            is_unfinished=in_last_pass & (never_freed | was_cut_short),
        )

    @property
    def is_whole(self) -> Mask:
        """Both its birth and its free were recorded."""
        return ~self.is_old & ~self.never_freed
