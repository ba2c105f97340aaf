"""Merges groups of kept blocks into one leak for each cause, and measures its rate."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from memtui.analysis.growth.keepers import model_caller, next_keeper
from memtui.analysis.growth.ledger import SCALAR_BYTES, Leak, Ledger, Pattern, grouped
from memtui.analysis.growth.survivors import Survivors
from memtui.analysis.naming import autograd
from memtui.analysis.naming.code import is_users, joins, model_calls
from memtui.analysis.naming.phases import FORWARD, phases, stack_phases
from memtui.model.columns import Indexes, distinct, ints, sum_by
from memtui.model.stacks import is_attributed

_WRAPPED_NUMBER_BYTES = 8


class _Part(NamedTuple):
    """A group of blocks, and the cause that it belongs to."""

    pattern: Pattern
    site: str | None
    holder: str | None
    rows: Indexes


def leaks_of(ledger: Ledger, found: Survivors) -> list[Leak]:
    causes: defaultdict[tuple[Pattern, str | None], list[_Part]] = defaultdict(list)
    for pattern, groups in ((Pattern.LIST, found.kept), (Pattern.CYCLE, found.collected)):
        for together in _kept_in_the_same_steps(ledger, groups):
            for part in _parts(ledger, pattern, together):
                causes[part.pattern, part.site].append(part)
    return [_leak(ledger, parts) for parts in causes.values()]


def _kept_in_the_same_steps(ledger: Ledger, groups: list[Indexes]) -> list[list[Indexes]]:
    """The largest first. The first and last steps do not count: they hold what is merely current."""
    together: defaultdict[bytes, list[Indexes]] = defaultdict(list)
    for rows in sorted(groups, key=lambda rows: -ledger.blocks.size[rows].sum()):
        when = distinct(ledger.born[rows])
        together[when[(when > 1) & (when < ledger.steps)].tobytes()].append(rows)
    return list(together.values())


def _parts(ledger: Ledger, pattern: Pattern, groups: list[Indexes]) -> Iterator[_Part]:
    """Groups that are kept in the same steps are one graph, or else one cause for each keeper."""
    blocks = ledger.blocks
    if passes := _retained_passes(ledger, np.concatenate(groups)):
        made = np.concatenate(passes)
        ends = ints(rows[blocks.born[rows].argmax()] for rows in passes)
        holder = next_keeper(ledger, ends) or model_caller(ledger, made[blocks.size[made].argmax()])
        site = _common_function(ledger, made) or ledger.site(made)
        own = Pattern.GRAPH if pattern == Pattern.LIST else pattern
        yield from (_Part(own, site, holder, rows) for rows in groups)
        return
    by_keeper: defaultdict[str | int, list[Indexes]] = defaultdict(list)
    for at, rows in enumerate(groups):
        by_keeper[next_keeper(ledger, rows) or model_caller(ledger, rows[0]) or at].append(rows)
    for keeper, kept in by_keeper.items():
        site, holder = (
            ledger.site(np.concatenate(kept)),
            keeper if isinstance(keeper, str) else None,
        )
        yield from (_Part(pattern, site, holder, rows) for rows in kept)


def _recorded(ledger: Ledger, rows: Indexes) -> Indexes:
    """Those that autograd recorded. Where the file cannot say, those of a forward pass."""
    profile, blocks = ledger.profile, ledger.blocks
    stack = blocks.stack[rows]
    rows = rows[(stack_phases(profile)[stack] <= FORWARD) & is_attributed(stack)]
    if (use := autograd.of_blocks(profile, ledger.memory)) is not None:
        is_recorded = use.is_recorded[rows]
        # A Python number that an operator saves is wrapped in a tensor just before it.
        is_number = (blocks.size[rows] <= _WRAPPED_NUMBER_BYTES) & is_recorded.any()
        return rows[is_recorded | is_number]
    in_forward = phases(profile, ledger.memory)[blocks.born[rows]] == FORWARD
    rows = rows[in_forward & ~joins(profile.stacks)[blocks.stack[rows]]]
    return rows if (model_calls(profile.stacks)[blocks.stack[rows]] >= 0).any() else rows[:0]


def _retained_passes(ledger: Ledger, rows: Indexes) -> list[Indexes]:
    """Each step's kept blocks, if they are an autograd graph.

    They are if they span two stacks, autograd recorded them, and backward freed nothing that was
    born between them.
    """
    blocks, made = ledger.blocks, _recorded(ledger, rows)
    released = np.sort(blocks.born[ledger.dies_in_backward & (blocks.size > SCALAR_BYTES)])

    def is_whole_graph(own: Indexes) -> bool:
        first, last = np.searchsorted(
            released, [blocks.born[own].min() + 1, blocks.born[own].max()]
        )
        return len(distinct(blocks.stack[own])) > 1 and first >= last

    passes = list(filter(is_whole_graph, grouped(made, ledger.born[made], 2)))
    return passes if len(passes) >= 2 else []


def _common_function(ledger: Ledger, rows: Indexes) -> str | None:
    """The innermost function of the user's that is in the stacks of all these blocks."""
    stacks, common = ledger.profile.stacks, None
    paths = (
        filter(is_users, stacks.unwind(at)) for at in distinct(ledger.blocks.stack[rows]).tolist()
    )
    for level in zip(*paths):
        if len({(frame.file, frame.function) for frame in level}) > 1:
            break
        common = level[0].label
    return common


def _rate(ledger: Ledger, rows: Indexes, pattern: Pattern) -> tuple[float, float]:
    """The mean of what is kept each time, over its spacing in steps; and that spacing.

    The blocks come from three steps or more.
    """
    when, time = np.unique(ledger.born[rows], return_inverse=True)
    size = sum_by(time, ledger.blocks.size[rows], len(when))
    if size[0] > 2 * size[1:].max():
        when, size = when[1:], size[1:]  # warm-up
    gaps = np.diff(when)
    spacing = float(np.median(gaps) if pattern == Pattern.CYCLE else gaps.mean())
    # The last step also holds what is merely current, and the first can lack its input.
    steady = size[1:-1] if size[0] < size[1] else size[:-1]
    if len(steady) > 1 and len(distinct(steady)) == 1:
        size = steady
    return float(size.mean()) / spacing, spacing


def _leak(ledger: Ledger, parts: list[_Part]) -> Leak:
    """The first part is the largest."""
    pattern, site, holder, _ = parts[0]
    rates = [_rate(ledger, part.rows, pattern) for part in parts]
    rows = np.sort(np.concatenate([part.rows for part in parts]))
    return Leak(pattern, rows, round(sum(rate for rate, _ in rates)), site, holder, rates[0][1])
