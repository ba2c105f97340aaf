"""What each block is for, from the phase in which it is born and the one in which it dies."""

from typing import NamedTuple

import numpy as np

from memtui.analysis.memo import remembered
from memtui.analysis.naming.passes import cycles
from memtui.analysis.naming.phases import (
    BACKWARD,
    FORWARD,
    NONE,
    OPTIMIZER,
    SETUP,
    constructors,
    phases,
    stack_phases,
)
from memtui.model.columns import Interner, Ints, Mask, distinct, take
from memtui.model.memory import Blocks, Category, MemoryTimeline
from memtui.model.profile import Profile
from memtui.model.stacks import BEFORE_RECORDING, is_attributed

_REBINDINGS_PER_STEP = 4
_REBINDING_POINTS = 16
"""How soon after a new weight is made the old one is freed."""


@remembered
def block_categories(profile: Profile, memory: MemoryTimeline) -> Ints:
    """The file's own labels win. What fits no rule stays unknown."""
    blocks = memory.blocks
    assert blocks is not None
    lives = _Lives.of(profile, memory, blocks)
    category = _by_phases(lives)
    _find_constructed(profile, blocks, lives, category)
    _find_rebound_weights(blocks, lives, category)
    _follow_precedent(blocks, category, lives.is_unfinished, len(profile.stacks))
    category[blocks.stack == BEFORE_RECORDING] = Category.BEFORE_RECORDING
    if blocks.category is not None:
        category = np.where(blocks.category == Category.UNKNOWN, category, blocks.category)
    return category


class _Lives(NamedTuple):
    """When each block lived, in terms of phases and passes."""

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
    def of(cls, profile: Profile, memory: MemoryTimeline, blocks: Blocks) -> "_Lives":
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


def _is_temporary(lives: _Lives) -> Mask:
    in_one_phase = (lives.cycles_lived == 0) & (lives.dies_in == lives.born_in)
    return lives.is_whole & in_one_phase & (lives.born_in != NONE)


def _is_activation(lives: _Lives) -> Mask:
    """A variable such as `logits` holds its activation until the next pass replaces it."""
    is_let_go = (lives.dies_in == BACKWARD) | (lives.cycles_lived <= 2)
    return lives.is_whole & (lives.born_in == FORWARD) & lives.meets_backward & is_let_go


def _by_phases(lives: _Lives) -> Ints:
    """A later rule overrides an earlier one."""
    category = np.zeros(len(lives.born_in), np.int8)
    category[lives.born_in == SETUP] = Category.PARAMETER
    category[lives.born_in == BACKWARD] = Category.GRADIENT
    category[lives.born_in == OPTIMIZER] = Category.OPTIMIZER_STATE
    category[_is_activation(lives)] = Category.ACTIVATION
    category[_is_temporary(lives)] = Category.TEMPORARY
    return category


def _find_constructed(profile: Profile, blocks: Blocks, lives: _Lives, category: Ints) -> None:
    """What a constructor made before training, and that lasts."""
    built_for = _constructed(profile)[blocks.stack]
    lasts = lives.never_freed | (lives.dies_in == OPTIMIZER)
    is_built = (built_for > 0) & lasts & lives.before_any_backward
    category[is_built] = built_for[is_built]


def _constructed(profile: Profile) -> Ints:
    """As a last resort, the category of each stack that is in a constructor and in no phase.

    A constructor makes parameters if its file's code runs in forward, and optimizer state if it
    runs in the optimizer. If it does both or neither, nothing is concluded.
    """
    stacks, phase = profile.stacks, stack_phases(profile)
    file = Interner[str]().column(frame.file for frame in stacks.frames)[stacks.frame]
    runs_in = {each: np.isin(file, file[phase == each]) for each in (FORWARD, OPTIMIZER)}
    builds = np.zeros(len(stacks), np.int8)
    builds[runs_in[FORWARD] & ~runs_in[OPTIMIZER]] = Category.PARAMETER
    builds[runs_in[OPTIMIZER] & ~runs_in[FORWARD]] = Category.OPTIMIZER_STATE
    return take(builds, constructors(profile), 0) * (phase == NONE)


def _find_rebound_weights(blocks: Blocks, lives: _Lives, category: Ints) -> None:
    """`p.data = p.data - step` makes the weights anew: they are parameters, not optimizer state.

    An assignment frees the old block just after a new one of its size is made. That is followed
    from each old weight to a block that outlives the step, and must explain most of what the
    last one's stack makes.
    """
    may_be_weight = (lives.born_in < BACKWARD) & (category != Category.OPTIMIZER_STATE)
    may_be_weight &= ~lives.is_old | (lives.born_in == SETUP)
    old = np.flatnonzero(may_be_weight & (lives.dies_in == OPTIMIZER) & ~lives.never_freed)
    made = np.flatnonzero(lives.born_in == OPTIMIZER)
    made = made[np.argsort(blocks.born[made], kind="stable")]
    heir, settled = old, np.zeros(len(old), bool)
    for _ in range(_REBINDINGS_PER_STEP if len(made) else 0):
        freed, found = blocks.freed[heir], settled.copy()
        latest = np.searchsorted(blocks.born[made], freed) - 1
        for back in range(_REBINDINGS_PER_STEP):
            new = made[np.maximum(latest - back, 0)]
            fits = (blocks.size[new] == blocks.size[old]) & (blocks.freed[new] > freed)
            fits &= (blocks.born[new] < freed) & (freed - blocks.born[new] <= _REBINDING_POINTS)
            heir, found = np.where(fits & ~found, new, heir), found | fits
        old, heir = old[found], heir[found]
        settled = category[heir] == Category.OPTIMIZER_STATE
    old, heir = old[settled], heir[settled]
    for stack in distinct(blocks.stack[heir]).tolist():
        own, peers = blocks.stack[heir] == stack, made[blocks.stack[made] == stack]
        if 2 * own.sum() > np.count_nonzero(blocks.born[peers] <= blocks.born[heir[own]].max()) > 1:
            category[peers[category[peers] == Category.OPTIMIZER_STATE]] = Category.PARAMETER
            category[old[own]] = Category.PARAMETER


def _follow_precedent(blocks: Blocks, category: Ints, undecided: Mask, stacks: int) -> None:
    """Give undecided blocks the category that every other block of their stack has."""
    rows = np.flatnonzero(undecided & is_attributed(blocks.stack))
    if not len(rows):
        return
    slots = blocks.stack[~undecided].astype(np.int64) * len(Category) + category[~undecided]
    seen = np.bincount(slots, minlength=stacks * len(Category)).reshape(stacks, -1) > 0
    agreed = rows[seen.sum(axis=1)[blocks.stack[rows]] == 1]
    category[agreed] = seen.argmax(axis=1)[blocks.stack[agreed]]
