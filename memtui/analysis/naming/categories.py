"""What each block is for, from the phase in which it is born and the one in which it dies."""

import numpy as np

from memtui.analysis.memo import remembered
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
def block_categories(profile: Profile, device: str) -> Ints:
    """The file's own labels win. What fits no rule stays unknown."""
    memory = profile.timeline(device)
    assert memory is not None and memory.blocks is not None
    blocks, category = memory.blocks, _by_lifetime(profile, memory, memory.blocks)
    category[blocks.stack == BEFORE_RECORDING] = Category.BEFORE_RECORDING
    if blocks.category is not None:
        category = np.where(blocks.category == Category.UNKNOWN, category, blocks.category)
    return category


def _by_lifetime(profile: Profile, memory: MemoryTimeline, blocks: Blocks) -> Ints:
    phase, cycle = phases(profile, memory.device)
    stacks, never = profile.stacks, blocks.freed >= len(memory)
    # In a plan a tensor is freed by the node after its last; an event frees it where it happens.
    death = np.clip(blocks.freed - (not memory.has_start), 0, len(memory) - 1)
    is_old = (blocks.born == 0) & (memory.has_start or len(memory) == 1)
    born_in = np.where(is_old, stack_phases(profile)[blocks.stack], phase[blocks.born])
    dies_in, born_cycle = phase[death], cycle[blocks.born]
    cycles_lived = cycle[death] - born_cycle
    is_brief = ~never & ~is_old & (cycles_lived == 0) & (dies_in == born_in) & (born_in != NONE)

    backward_so_far = np.cumsum(phase == BACKWARD, dtype=np.int32)
    meets_backward = backward_so_far[death] > backward_so_far[blocks.born]
    category = np.zeros(len(blocks), np.int8)
    category[born_in == BACKWARD] = Category.GRADIENT
    category[born_in == OPTIMIZER] = Category.OPTIMIZER_STATE
    # A variable such as `logits` holds its activation until the next pass replaces it.
    is_activation = (born_in == FORWARD) & meets_backward & ~never & ~is_old
    category[is_activation & ((dies_in == BACKWARD) | (cycles_lived <= 2))] = Category.ACTIVATION
    category[is_brief] = Category.TEMPORARY
    category[(born_in == SETUP) & ~is_brief] = Category.PARAMETER
    built_for = _constructed(profile)[blocks.stack]
    is_built = (
        (built_for > 0) & (never | (dies_in == OPTIMIZER)) & (backward_so_far[blocks.born] == 0)
    )
    category[is_built] = built_for[is_built]
    may_be_weight = (
        (born_in < BACKWARD)
        & (category != Category.OPTIMIZER_STATE)
        & (~is_old | (born_in == SETUP))
    )
    _find_rebound_weights(
        blocks, category, may_be_weight & (dies_in == OPTIMIZER) & ~never, born_in == OPTIMIZER
    )

    # The recording ends before the last pass does, so its blocks go by their stacks' earlier ones.
    in_last_pass = (born_cycle == cycle[-1]) & (born_in == FORWARD)
    was_cut_short = backward_so_far[-1] > 0 and not meets_backward[in_last_pass].any()
    _follow_precedent(blocks, category, in_last_pass & (never | was_cut_short), len(stacks))
    return category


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


def _find_rebound_weights(
    blocks: Blocks, category: Ints, may_be_weight: Mask, in_optimizer: Mask
) -> None:
    """`p.data = p.data - step` makes the weights anew: they are parameters, not optimizer state.

    An assignment frees the old block just after a new one of its size is made. That is followed
    from each old weight to a block that outlives the step, and must explain most of what the
    last one's stack makes.
    """
    old, made = np.flatnonzero(may_be_weight), np.flatnonzero(in_optimizer)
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
