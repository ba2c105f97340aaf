"""Weights and optimizer state that are older than the recording, inferred from its gradients.

Every gradient has a weight of its size, and an optimizer keeps up to two more such tensors.
"""

from typing import NamedTuple

import numpy as np

from memtui.analysis.naming.code import having
from memtui.analysis.naming.phases import (
    OPTIMIZER,
    phases,
    stack_phases,
)
from memtui.model.columns import (
    Indexes,
    Ints,
    Mask,
)
from memtui.model.frames import Role
from memtui.model.memory import Category, MemoryTimeline
from memtui.model.profile import Profile

_MOST_MOMENTS = 2
_NEARLY_ALL = 0.9
"""An allocator may round a weight and its gradient differently."""


class OlderLevel(NamedTuple):
    """How much of the older memory that has no blocks is inferred to be what."""

    parameter: int = 0
    optimizer_state: int = 0


def infer_older(profile: Profile, memory: MemoryTimeline, category: Ints) -> OlderLevel:
    """Gives the older blocks their categories, and returns those of the level beneath them."""
    blocks = memory.blocks
    assert blocks is not None
    level = int(memory.allocated[0]) - memory.starting_block_bytes if memory.has_start else 0
    is_older = category == Category.BEFORE_RECORDING
    if (level <= 0 and not is_older.any()) or not (
        is_gradient := category == Category.GRADIENT
    ).any():
        return OlderLevel()
    live = blocks.live_at(int(blocks.level(len(memory), is_gradient).argmax()))

    def live_of(wanted: Category) -> Indexes:
        return live[category[live] == wanted]

    def bytes_of(wanted: Category) -> int:
        return int(blocks.size[live_of(wanted)].sum())

    gradients, whole = blocks.size[live_of(Category.GRADIENT)], bytes_of(Category.GRADIENT)
    if whole <= 0:
        return OlderLevel()
    shows_weights = bytes_of(Category.PARAMETER) > 0
    weightless = gradients[~_matched(gradients, blocks.size[live_of(Category.PARAMETER)])]
    older = live_of(Category.BEFORE_RECORDING)
    category[older[_matched(blocks.size[older], weightless)]] = Category.PARAMETER
    moments = _moments(profile, memory, category)
    for _ in range(moments):
        older = live_of(Category.BEFORE_RECORDING)
        found = older[_matched(blocks.size[older], gradients)]
        if blocks.size[found].sum() >= _NEARLY_ALL * whole:
            category[found] = Category.OPTIMIZER_STATE
            moments -= 1

    missing = max(0, whole - bytes_of(Category.PARAMETER))
    if shows_weights or level < _NEARLY_ALL * missing:
        return OlderLevel()
    left = max(0, level - missing)
    moments = min(moments, int(left / whole + 1 - _NEARLY_ALL))
    return OlderLevel(min(level, missing), min(left, moments * whole))


def _matched(sizes: Ints, others: Ints) -> Mask:
    """Which of these sizes find an equal among the others, each of which serves once."""
    order, others = np.argsort(sizes, kind="stable"), np.sort(others)
    ordered = sizes[order]
    rank = np.arange(len(sizes)) - np.searchsorted(ordered, ordered)
    matched = np.zeros(len(sizes), bool)
    matched[order] = rank < np.searchsorted(others, ordered, "right") - np.searchsorted(
        others, ordered
    )
    return matched


def _moments(profile: Profile, memory: MemoryTimeline, category: Ints) -> int:
    """How many older tensors the optimizer may keep for each weight."""
    stacks, in_update = profile.stacks, stack_phases(profile) == OPTIMIZER
    has_update = in_update.any() or (phases(profile, memory) == OPTIMIZER).any()
    if not has_update or (category == Category.OPTIMIZER_STATE).any():
        return 0  # no optimizer is known, or its state is in plain sight
    if not having(stacks, Role.DESCENT).any():
        return _MOST_MOMENTS
    # Gradient descent keeps a momentum only if it is seen to scale one.
    return int((in_update & stacks.where(lambda frame: frame.type.endswith("mul"))).any())
