"""What each block is for. Here the rules are applied in order, and a later one overrides."""

from typing import NamedTuple

import numpy as np

from memtui.analysis.categories.forward import find_held, find_inputs
from memtui.analysis.categories.lives import Lives
from memtui.analysis.categories.older import OlderLevel, infer_older
from memtui.analysis.categories.training import by_phases, follow_precedent
from memtui.analysis.categories.weights import find_buffers, find_constructed, find_rebound_weights
from memtui.analysis.memo import remembered_across_processes
from memtui.analysis.naming.code import exchanges, in_cache_code
from memtui.model.columns import (
    Ints,
)
from memtui.model.memory import Blocks, Category, MemoryTimeline
from memtui.model.profile import Profile
from memtui.model.stacks import BEFORE_RECORDING, Stacks


class _Sorted(NamedTuple):
    category: Ints
    older: OlderLevel


def block_categories(profile: Profile, memory: MemoryTimeline) -> Ints:
    """The file's own labels win. What fits no rule stays unknown."""
    return _sorted(profile, memory).category


def older_level(profile: Profile, memory: MemoryTimeline) -> OlderLevel:
    return OlderLevel() if memory.blocks is None else _sorted(profile, memory).older


@remembered_across_processes
def _sorted(profile: Profile, memory: MemoryTimeline) -> _Sorted:
    from memtui.analysis.growth.verdict import growth  # the explorer may be handed the result

    blocks = memory.blocks
    assert blocks is not None
    lives = Lives.of(profile, memory, blocks)
    category = by_phases(lives)
    find_constructed(profile, blocks, lives, category)
    find_rebound_weights(blocks, lives, category)
    find_buffers(profile, memory, lives, category)
    follow_precedent(blocks, category, lives.is_unfinished, len(profile.stacks))
    find_held(profile, memory, lives, category)
    find_inputs(profile, memory, lives, category)
    _find_by_maker(profile.stacks, blocks, lives, category)
    for leak in growth(profile, memory).leaks:
        category[leak.blocks] = Category.RETAINED
    category[blocks.stack == BEFORE_RECORDING] = Category.BEFORE_RECORDING
    are_weights_named = profile.truth is not None and blocks.category is not None
    if are_weights_named:  # so what only looks like one is something else
        is_guess = (category == Category.PARAMETER) | (category == Category.OPTIMIZER_STATE)
        is_guess |= (category == Category.GRADIENT) & (blocks.freed == len(memory))
        category[is_guess] = Category.UNKNOWN
    if blocks.category is not None:
        category = np.where(blocks.category == Category.UNKNOWN, category, blocks.category)
    if are_weights_named:
        return _Sorted(category, OlderLevel())
    return _Sorted(category, infer_older(profile, memory, category))


def _find_by_maker(stacks: Stacks, blocks: Blocks, lives: Lives, category: Ints) -> None:
    """Some library code makes only one kind of thing."""
    if (is_made := in_cache_code(stacks)).any():
        category[is_made[blocks.stack] & ~lives.meets_backward] = Category.KV_CACHE
    if (is_made := exchanges(stacks)).any():
        category[is_made[blocks.stack]] = Category.COMMUNICATION
