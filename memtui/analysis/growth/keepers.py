"""Who most likely keeps a block. A profile shows only who made it, so this is an inference."""

from collections import Counter

import numpy as np

from memtui.analysis.growth.ledger import Ledger
from memtui.analysis.memo import remembered
from memtui.analysis.naming.code import having, is_users, model_calls, user_functions
from memtui.analysis.naming.phases import OPTIMIZER, stack_phases
from memtui.model.columns import Indexes, Ints, distinct, ints
from memtui.model.frames import Kind, Origin, Role
from memtui.model.memory import Axis
from memtui.model.profile import Profile


@remembered
def _keeps(profile: Profile) -> tuple[Ints, Indexes]:
    """When the user's code kept something, in order, and the node of the function that did."""
    spans, stacks = profile.spans, profile.stacks
    if spans is None:
        return ints(), ints()
    is_own = stacks.where(lambda frame: frame.kind == Kind.PYTHON and frame.origin == Origin.USER)
    is_built_in = (stacks.kind == Kind.NATIVE) & is_own[stacks.parent]
    calls = np.flatnonzero((is_built_in & (stack_phases(profile) != OPTIMIZER))[spans.stack])
    calls = calls[np.argsort(spans.start[calls], kind="stable")]

    # `log.append(loss.item())` and `loss.detach().item()` keep a number, and no tensor.
    stack = spans.stack[calls]
    is_read = np.concatenate([[False], having(stacks, Role.READ)[stack], [False]])
    keeps = calls[having(stacks, Role.KEEP)[stack] & ~is_read[:-2] & ~is_read[2:]]

    # A module's hook is handed its output.
    is_hook = stacks.where(lambda frame: is_users(frame) and not frame.function.endswith("forward"))
    is_hook &= having(stacks, Role.HOOK_CALLER)[stacks.parent]
    rows = np.append(keeps, np.flatnonzero(is_hook[spans.stack]))
    rows = rows[np.argsort(spans.start[rows], kind="stable")]
    return spans.start[rows], user_functions(stacks)[spans.stack[rows]]


def next_keeper(ledger: Ledger, rows: Indexes) -> str | None:
    """The function that, most times, is the first to keep something after such a block is made."""
    if ledger.memory.axis != Axis.TIME:
        return None
    when, who = _keeps(ledger.profile)
    at = np.searchsorted(when, ledger.memory.position[ledger.blocks.born[rows]])
    if len(distinct(at)) < 2:  # one call after the loop, which follows every block
        return None
    nodes = who[at[at < len(when)]]
    nodes, counts = np.unique(nodes[nodes >= 0], return_counts=True)
    votes: Counter[str] = Counter()
    for node, count in zip(nodes.tolist(), counts.tolist()):
        votes[ledger.profile.stacks.frame_of(node).label] += count
    return next((label for label, count in votes.items() if 2 * count > len(rows)), None)


def model_caller(ledger: Ledger, row: int) -> str | None:
    """For a block made in the model, the user's function that was handed the model's result."""
    stacks = ledger.profile.stacks
    call = int(model_calls(stacks)[ledger.blocks.stack[row]])
    caller = int(user_functions(stacks)[stacks.parent[call]]) if call >= 0 else -1
    return stacks.frame_of(caller).label if caller >= 0 else None
