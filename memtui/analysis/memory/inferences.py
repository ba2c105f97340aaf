"""Tells the user when the blocks that a filter or a focus kept were chosen by an inference."""

from collections.abc import Iterable

from memtui.analysis.categories.block_modules import MATCHING_NOTE, block_modules
from memtui.analysis.memory.live import Rest
from memtui.analysis.selecting.masks import asks_for_modules
from memtui.analysis.selecting.selection import Selection
from memtui.model.columns import Indexes, take
from memtui.model.memory import MemoryTimeline
from memtui.model.profile import Profile

DTYPE_NOTE = "The dtypes that the filter goes by are inferred from the operators around each block."


def selection_notes(
    profile: Profile,
    selection: Selection,
    memory: MemoryTimeline,
    kept: Indexes,
    rests: Iterable[Rest] = (),
) -> tuple[str, ...]:
    """`kept` are blocks, or -1, and `rests` is the memory with no blocks that was kept too."""
    notes = dtype_notes(profile, selection, memory, kept)
    if asks_for_modules(selection):
        return (*matching_notes(profile, memory, kept, rests), *notes)
    return notes


def matching_notes(
    profile: Profile, memory: MemoryTimeline, block: Indexes, rests: Iterable[Rest]
) -> tuple[str, ...]:
    """For a view that shows the modules of this memory, or has chosen it by them."""
    is_matched = take(block_modules(profile, memory).is_matched, block, False)
    is_shared = any(rest.shares is not None and len(rest.shares.size) for rest in rests)
    return (MATCHING_NOTE,) if is_shared or is_matched.any() else ()


def dtype_notes(
    profile: Profile, selection: Selection, memory: MemoryTimeline, kept: Indexes
) -> tuple[str, ...]:
    if selection.filter is None or not selection.filter.dtypes:
        return ()
    from memtui.analysis.shapes.inference import every_block_tensor  # not needed at launch

    is_inferred = take(every_block_tensor(profile, memory).is_inferred, kept, False)
    return (DTYPE_NOTE,) if is_inferred.any() else ()
