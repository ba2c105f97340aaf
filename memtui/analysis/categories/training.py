"""Categories from the phase in which a block is born and the one in which it dies."""

import numpy as np

from memtui.analysis.categories.lives import Lives
from memtui.analysis.naming.phases import BACKWARD, FORWARD, NONE, OPTIMIZER, SETUP
from memtui.model.columns import (
    Ints,
    Mask,
)
from memtui.model.memory import Blocks, Category
from memtui.model.stacks import is_attributed


def _is_temporary(lives: Lives) -> Mask:
    in_one_phase = (lives.cycles_lived == 0) & (lives.dies_in == lives.born_in)
    return lives.is_whole & in_one_phase & (lives.born_in != NONE)


def _is_activation(lives: Lives) -> Mask:
    """A variable such as `logits` holds its activation until the next pass replaces it."""
    is_let_go = (lives.dies_in == BACKWARD) | (lives.cycles_lived <= 2)
    return lives.is_whole & (lives.born_in == FORWARD) & lives.meets_backward & is_let_go


def by_phases(lives: Lives) -> Ints:
    """A later rule overrides an earlier one."""
    category = np.zeros(len(lives.born_in), np.int8)
    category[lives.born_in == SETUP] = Category.PARAMETER
    category[lives.born_in == BACKWARD] = Category.GRADIENT
    category[lives.born_in == OPTIMIZER] = Category.OPTIMIZER_STATE
    category[_is_activation(lives)] = Category.ACTIVATION
    category[_is_temporary(lives)] = Category.TEMPORARY
    return category


def follow_precedent(blocks: Blocks, category: Ints, undecided: Mask, stacks: int) -> None:
    """Give undecided blocks the category that every other block of their stack has."""
    rows = np.flatnonzero(undecided & is_attributed(blocks.stack))
    if not len(rows):
        return
    slots = blocks.stack[~undecided].astype(np.int64) * len(Category) + category[~undecided]
    seen = np.bincount(slots, minlength=stacks * len(Category)).reshape(stacks, -1) > 0
    agreed = rows[seen.sum(axis=1)[blocks.stack[rows]] == 1]
    category[agreed] = seen.argmax(axis=1)[blocks.stack[agreed]]
