"""What a selection's filter and focus keep. Every mask here may be None, for "everything"."""

import numpy as np

from memtui.analysis.memo import remembered
from memtui.analysis.naming.categories import block_categories
from memtui.analysis.selecting.filters import Filter, search
from memtui.analysis.selecting.selection import Selection, both
from memtui.model import forest
from memtui.model.columns import Ints, Mask, take, unknowns
from memtui.model.frames import Kind
from memtui.model.memory import Category, MemoryTimeline
from memtui.model.profile import Profile
from memtui.model.stacks import ROOT


@remembered
def _nodes_matching(profile: Profile, field: str, pattern: str) -> Mask:
    """The nodes whose own frame matches."""
    frames = profile.stacks.frames
    if field == "any":
        found = search(pattern, ({frame.name, frame.path, frame.label} for frame in frames))
    else:
        found = search(pattern, ((getattr(frame, field),) for frame in frames))
    nodes: Mask = found[profile.stacks.frame]
    nodes[ROOT] = False
    return nodes


@remembered
def _stacks_matching(profile: Profile, field: str, pattern: str) -> Mask:
    return forest.under(profile.stacks.parent, _nodes_matching(profile, field, pattern))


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
    if wanted.time is None and not wanted.dtype:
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
    if wanted.dtype:
        found = search(wanted.dtype, (each.input_dtypes or () for each in calls.signatures))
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
    as_operators: bool = False,
) -> Mask | None:
    """Which of some allocations, kernels, calls or stack totals are kept.

    A stack matches if any of its frames does. With `as_operators`, an operator does not match
    for being inside another that does: `^aten::linear$` leaves out the `aten::addmm` in it.
    """
    wanted, kept = selection.filter, _focused(selection, stack)
    if wanted is None:
        return kept
    own = _nodes_matching if as_operators else _stacks_matching
    regex = None
    if wanted.pattern:
        matcher = _operators_matching if as_operators else _stacks_matching
        regex = matcher(profile, "any", wanted.pattern)[stack]
    terms = [_by_call(profile, wanted, call, len(stack))]
    for field in ("name", "type"):
        if pattern := getattr(wanted, field):
            terms.append(own(profile, field, pattern)[stack])
    if wanted.size is not None:
        terms.append(wanted.size.hold(unknowns(len(stack)) if size is None else size))
    return both(kept, _finish(wanted, regex, terms, len(stack)))


@remembered
def _operators_matching(profile: Profile, field: str, pattern: str) -> Mask:
    own, kind = _nodes_matching(profile, field, pattern), profile.stacks.kind
    context = own & (kind != Kind.OPERATOR) & (kind != Kind.NATIVE)
    return own | forest.under(profile.stacks.parent, context)


def needs_calls(wanted: Filter | None) -> bool:
    """Whether the filter tells apart calls that have the same stack."""
    return wanted is not None and bool(wanted.time or wanted.size or wanted.dtype)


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
        kept = both(kept, block_categories(profile, memory.device)[index] == focus.category)
    if wanted is None:
        return kept

    def in_tensors(pattern: str, field: str) -> Mask:
        if blocks.tensor is None:
            return np.zeros(len(index), bool)
        found = _tensors_matching(profile, memory.device, field, pattern)
        return take(found, blocks.tensor[index], False)

    regex = None
    if wanted.pattern:
        regex = _stacks_matching(profile, "any", wanted.pattern)[stack]
        regex |= in_tensors(wanted.pattern, "name")
    call = None if memory.call is None else memory.call[blocks.born[index]]
    terms = [_by_call(profile, Filter(time=wanted.time), call, len(index))]
    if wanted.dtype and any(tensor.dtype for tensor in blocks.tensors):
        terms.append(in_tensors(wanted.dtype, "dtype"))
    elif wanted.dtype:
        terms.append(_by_call(profile, Filter(dtype=wanted.dtype), call, len(index)))
    if wanted.type:
        terms.append(_stacks_matching(profile, "type", wanted.type)[stack])
    if wanted.size is not None:
        terms.append(wanted.size.hold(blocks.size[index]))
    if wanted.category is not None:
        terms.append(block_categories(profile, memory.device)[index] == wanted.category)
    return both(kept, _finish(wanted, regex, terms, len(index)))


@remembered
def _tensors_matching(profile: Profile, device: str, field: str, pattern: str) -> Mask:
    memory = profile.timeline(device)
    assert memory is not None and memory.blocks is not None
    return search(pattern, ((getattr(tensor, field),) for tensor in memory.blocks.tensors))


def keeps_rest(
    profile: Profile, selection: Selection, stack: int, category: Category, size: int
) -> bool:
    """Whether memory with no block behind it, such as `(static)`, is kept."""
    wanted, focus = selection.filter, selection.focus
    if focus is not None and (focus.blocks is not None or focus.category not in (None, category)):
        return False
    if wanted is not None and wanted.category not in (None, category):
        focused = _focused(selection, np.array([stack]))
        return wanted.hide_all and (focused is None or bool(focused[0]))
    kept = keep_work(profile, selection, np.array([stack]), size=np.array([size]))
    return kept is None or bool(kept[0])
