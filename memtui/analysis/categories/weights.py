"""Weights and optimizer state that their phase does not give away, and what only looks like them."""

import numpy as np

from memtui.analysis.categories.lives import Lives
from memtui.analysis.naming.code import having
from memtui.analysis.naming.phases import (
    BACKWARD,
    FORWARD,
    NONE,
    OPTIMIZER,
    SETUP,
    constructors,
    stack_phases,
)
from memtui.model import forest
from memtui.model.columns import Interner, Ints, Mask, distinct, is_among, take
from memtui.model.frames import Role
from memtui.model.memory import Axis, Blocks, Category, MemoryTimeline
from memtui.model.profile import Profile

_REBINDINGS_PER_STEP = 4
_REBINDING_POINTS = 16
"""How soon after a new weight is made the old one is freed."""


def find_constructed(profile: Profile, blocks: Blocks, lives: Lives, category: Ints) -> None:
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
    runs_in = {each: is_among(file, file[phase == each]) for each in (FORWARD, OPTIMIZER)}
    builds = np.zeros(len(stacks), np.int8)
    builds[runs_in[FORWARD] & ~runs_in[OPTIMIZER]] = Category.PARAMETER
    builds[runs_in[OPTIMIZER] & ~runs_in[FORWARD]] = Category.OPTIMIZER_STATE
    return take(builds, constructors(profile), 0) * (phase == NONE)


def find_rebound_weights(blocks: Blocks, lives: Lives, category: Ints) -> None:
    """`p.data = p.data - step` makes the weights anew: they are parameters, not optimizer state.

    An assignment frees the old block just after a new one of its size is made. That is followed
    from each old weight to a block that outlives the step, and must explain most of what the
    last one's stack keeps.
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
        peers = peers[category[peers] == Category.OPTIMIZER_STATE]  # a line makes temporaries too
        if 2 * own.sum() > np.count_nonzero(blocks.born[peers] <= blocks.born[heir[own]].max()) > 1:
            category[peers] = Category.PARAMETER
            category[old[own]] = Category.PARAMETER


def find_buffers(profile: Profile, memory: MemoryTimeline, lives: Lives, category: Ints) -> None:
    """A model's buffers are no weights. Only a file with every Python call tells them apart.

    A tensor is a buffer if it is registered as one before the next is made. So is one that
    moves with the model and, unlike others, is not made a weight again.
    """
    blocks, spans, stacks = memory.blocks, profile.spans, profile.stacks
    rows = np.flatnonzero((category == Category.PARAMETER) & ~lives.is_old)
    if not len(rows) or blocks is None or spans is None or memory.axis != Axis.TIME:
        return
    rows = rows[np.argsort(blocks.born[rows], kind="stable")]
    made_at = memory.position[blocks.born[rows]]

    def followed_by(role: Role) -> Mask:
        latest = np.searchsorted(made_at, spans.start[having(stacks, role)[spans.stack]], "right")
        return np.bincount(latest, minlength=len(rows) + 1)[1:] > 0

    is_weight = followed_by(Role.WEIGHT)
    is_moved = forest.under(stacks.parent, having(stacks, Role.MOVE))[blocks.stack[rows]]
    is_buffer = followed_by(Role.BUFFER) | (is_moved & is_weight[is_moved].any())
    category[rows[is_buffer & ~is_weight]] = Category.STATIC
