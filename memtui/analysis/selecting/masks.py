"""What a selection's filter and focus keep. Every mask here may be None, for "everything"."""

import numpy as np

from memtui.analysis.categories.blocks import block_categories
from memtui.analysis.memo import remembered
from memtui.analysis.naming.kernels import demangled
from memtui.analysis.selecting.filters import Filter, search
from memtui.analysis.selecting.selection import Selection, both
from memtui.model import forest
from memtui.model.columns import Indexes, Ints, Mask, ints, take, unknowns
from memtui.model.frames import Kind
from memtui.model.memory import Blocks, Category, MemoryTimeline
from memtui.model.profile import Profile
from memtui.model.stacks import ROOT


@remembered
def _spellings(profile: Profile) -> list[set[str]]:
    """All that a pattern may find each frame by."""
    frames = profile.stacks.frames
    texts = ((frame.name, demangled(frame.name), frame.path, frame.label) for frame in frames)
    return [set(filter(None, each)) for each in texts]


@remembered
def _nodes_matching(profile: Profile, field: str, patterns: tuple[str, ...]) -> Mask:
    """The nodes whose own frame matches."""
    frames = profile.stacks.frames
    if field == "any":
        found = search(patterns, _spellings(profile))
    else:
        found = search(patterns, ((getattr(frame, field),) for frame in frames))
    nodes: Mask = found[profile.stacks.frame]
    nodes[ROOT] = False
    return nodes


@remembered
def _stacks_matching(profile: Profile, field: str, patterns: tuple[str, ...]) -> Mask:
    return forest.under(profile.stacks.parent, _nodes_matching(profile, field, patterns))


def _finish(wanted: Filter, regex: Mask | None, terms: list[Mask | None], count: int) -> Mask:
    kept = np.ones(count, bool) if regex is None else regex != wanted.hide_pattern
    for term in terms:
        if term is not None:
            kept &= term
    return kept != wanted.hide_all


@remembered
def _calls_passing(profile: Profile, wanted: Filter) -> Mask | None:
    """The calls that pass the terms on time and dtype, with a last False for "no call"."""
    calls = profile.calls
    if wanted.time is None and not wanted.dtypes:
        return None
    if calls is None:
        return np.zeros(1, bool)
    kept = np.ones(len(calls), bool)
    if wanted.time is not None:
        column, device = getattr(calls, wanted.time_column or "host_ns"), calls.device_ns
        spent = unknowns(len(calls)) if column is None else column
        if device is not None and not wanted.time_column:
            spent = device if column is None else np.where(device > 0, device, spent)
        kept &= wanted.time.hold(spent)
    if wanted.dtypes:
        found = search(wanted.dtypes, (each.input_dtypes or () for each in calls.signatures))
        kept &= False if calls.signature is None else take(found, calls.signature, False)
    return np.append(kept, False)


def _by_call(profile: Profile, wanted: Filter, call: Ints | None, count: int) -> Mask | None:
    passing = _calls_passing(profile, wanted)
    return None if passing is None else passing[np.full(count, -1) if call is None else call]


def _focused(selection: Selection, stack: Ints) -> Mask | None:
    focus = selection.focus
    return None if focus is None or focus.stacks is None else focus.stacks[stack]


def keep_work(
    profile: Profile,
    selection: Selection,
    stack: Ints,
    *,
    call: Ints | None = None,
    size: Ints | None = None,
    in_category: Mask | None = None,
    as_operators: bool = False,
) -> Mask | None:
    """Which of some allocations, kernels, calls or stack totals are kept.

    A stack matches if any of its frames does. With `as_operators`, an operator does not match
    for being inside another that does: `^aten::linear$` leaves out the `aten::addmm` in it.

    Work is in a category if it allocates such a block, unless `in_category` says which is.
    """
    wanted, kept = selection.filter, _focused(selection, stack)
    if wanted is None:
        return kept
    own = _nodes_matching if as_operators else _stacks_matching
    regex = None
    if wanted.pattern:
        matcher = _operators_matching if as_operators else _stacks_matching
        regex = matcher(profile, "any", (wanted.pattern,))[stack]
    terms = [_by_call(profile, wanted, call, len(stack))]
    if wanted.name:
        terms.append(own(profile, "name", (wanted.name,))[stack])
    if wanted.types:
        terms.append(own(profile, "type", wanted.types)[stack])
    if wanted.categories and in_category is None:
        in_category = _allocates(profile, selection.device, wanted.categories, stack, call)
    if wanted.categories:
        terms.append(in_category)
    if wanted.size is not None:
        terms.append(wanted.size.hold(unknowns(len(stack)) if size is None else size))
    return both(kept, _finish(wanted, regex, terms, len(stack)))


@remembered
def _operators_matching(profile: Profile, field: str, patterns: tuple[str, ...]) -> Mask:
    own, kind = _nodes_matching(profile, field, patterns), profile.stacks.kind
    context = own & (kind != Kind.OPERATOR) & (kind != Kind.NATIVE)
    return own | forest.under(profile.stacks.parent, context)


def only_categories(wanted: Filter | None) -> frozenset[Category]:
    """The categories that amounts of memory are limited to, or none for no limit."""
    return frozenset() if wanted is None or wanted.hide_all else wanted.categories


@remembered
def blocks_in(profile: Profile, memory: MemoryTimeline, categories: frozenset[Category]) -> Mask:
    return np.isin(block_categories(profile, memory), list(categories))


def points_in(profile: Profile, memory: MemoryTimeline, wanted: Filter | None) -> Mask:
    """The points that allocate or free a block of the filter's categories."""
    found = np.zeros(len(memory) + 1, bool)  # the last entry answers for "never freed"
    if wanted is not None and wanted.categories and memory.blocks is not None:
        chosen = blocks_in(profile, memory, wanted.categories)
        found[memory.blocks.born[chosen]] = True
        found[0] &= not memory.has_start  # older blocks were not allocated there
        if memory.has_start:  # a plan's node does not free its tensors, but follows their last use
            found[memory.blocks.freed[chosen]] = True
    return found[:-1]


@remembered
def _allocators(
    profile: Profile, device: str | None, categories: frozenset[Category]
) -> tuple[Mask, Mask]:
    """The stacks that allocate blocks of these categories, and the calls that they do it in."""
    memory, calls = profile.timeline(device), profile.calls
    by_stack, by_call = np.zeros(len(profile.stacks), bool), np.zeros(len(calls or ()), bool)
    if memory is None or (blocks := memory.blocks) is None:
        return by_stack, by_call
    chosen = blocks_in(profile, memory, categories)
    by_stack[blocks.stack[chosen]] = True
    owner = ints() if memory.call is None else memory.call[blocks.born[chosen]]
    owner = owner if blocks.call is None else blocks.call[chosen]
    while calls is not None and len(owner := owner[owner >= 0]):
        by_call[owner] = True
        owner = ints() if calls.parent is None else calls.parent[owner]
    return by_stack, by_call


def _allocates(
    profile: Profile,
    device: str | None,
    categories: frozenset[Category],
    stack: Indexes,
    call: Indexes | None,
) -> Mask:
    by_stack, by_call = _allocators(profile, device, categories)
    return (
        by_stack[stack]
        if call is None
        else np.where(call < 0, by_stack[stack], take(by_call, call, False))
    )


def needs_calls(wanted: Filter | None) -> bool:
    """Whether the filter tells apart calls that have the same stack."""
    return wanted is not None and bool(
        wanted.time or wanted.size or wanted.dtypes or wanted.categories
    )


def keep_blocks(
    profile: Profile, selection: Selection, memory: MemoryTimeline, index: Ints
) -> Mask | None:
    """Which of these blocks are kept. `time` and `dtype` test the call that allocated one."""
    blocks, wanted, focus = memory.blocks, selection.filter, selection.focus
    assert blocks is not None
    stack = blocks.stack[index]
    kept = _focused(selection, stack)
    if focus is not None and focus.blocks is not None:
        kept = both(kept, focus.blocks[index])
    if focus is not None and focus.category is not None:
        kept = both(kept, block_categories(profile, memory)[index] == focus.category)
    if wanted is None:
        return kept

    def in_tensors(patterns: tuple[str, ...], field: str) -> Mask:
        if blocks.tensor is None:
            return np.zeros(len(index), bool)
        found = _tensors_matching(blocks, field, patterns)
        return take(found, blocks.tensor[index], False)

    regex = None
    if wanted.pattern:
        regex = _stacks_matching(profile, "any", (wanted.pattern,))[stack]
        regex |= in_tensors((wanted.pattern,), "name")
    call = None if memory.call is None else memory.call[blocks.born[index]]
    terms = [_by_call(profile, Filter(time=wanted.time), call, len(index))]
    if wanted.dtypes and any(tensor.dtype for tensor in blocks.tensors):
        terms.append(in_tensors(wanted.dtypes, "dtype"))
    elif wanted.dtypes:
        terms.append(_by_call(profile, Filter(dtypes=wanted.dtypes), call, len(index)))
    if wanted.types:
        terms.append(_stacks_matching(profile, "type", wanted.types)[stack])
    if wanted.size is not None:
        terms.append(wanted.size.hold(blocks.size[index]))
    if wanted.categories:
        terms.append(blocks_in(profile, memory, wanted.categories)[index])
    return both(kept, _finish(wanted, regex, terms, len(index)))


@remembered
def _tensors_matching(blocks: Blocks, field: str, patterns: tuple[str, ...]) -> Mask:
    return search(patterns, ((getattr(tensor, field),) for tensor in blocks.tensors))


def keeps_rest(
    profile: Profile, selection: Selection, stack: int, category: Category, size: int
) -> bool:
    """Whether memory with no block behind it, such as `(static)`, is kept."""
    wanted, focus = selection.filter, selection.focus
    if focus is not None and (focus.blocks is not None or focus.category not in (None, category)):
        return False
    in_category = np.array([wanted is not None and category in wanted.categories])
    kept = keep_work(
        profile, selection, np.array([stack]), size=np.array([size]), in_category=in_category
    )
    return kept is None or bool(kept[0])
