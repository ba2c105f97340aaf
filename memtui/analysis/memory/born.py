"""Only the blocks that were born after some point."""

from dataclasses import replace

import numpy as np

from memtui.analysis.memory.live import why_no_blocks
from memtui.analysis.memory.tensors import tensors
from memtui.analysis.selecting.selection import Focus, Selection, named_point
from memtui.analysis.table import Table
from memtui.model.memory import Axis, MemoryTimeline
from memtui.model.profile import Profile


def why_no_births(profile: Profile, memory: MemoryTimeline | None) -> tuple[str, ...]:
    """A note, if the file cannot say which memory was born when."""
    if memory is not None and memory.axis == Axis.INSTANT:
        return ("This file is one instant, so it cannot say when a block was born.",)
    if why_not := why_no_blocks(profile, memory):
        return why_not
    if memory is not None and memory.blocks is None:
        return ("This file has levels but no blocks, so it cannot say what was born when.",)
    return ()


def born_between(
    profile: Profile, memory: MemoryTimeline, after: int, until: int, label: str = ""
) -> Focus:
    """The blocks born after one point, and no later than another."""
    assert memory.blocks is not None
    born = memory.blocks.born
    return Focus.on_blocks(profile, memory, np.flatnonzero((born > after) & (born <= until)), label)


def tensors_since(profile: Profile, selection: Selection, since: str | int | None) -> Table:
    """The blocks live at the cursor; with `since`, only those born after that point."""
    memory = profile.timeline(selection.device)
    if since is None or memory is None:
        return tensors(profile, selection)
    after = named_point(profile, memory, selection.window, since, "--since")
    if why_not := why_no_births(profile, memory):
        table = tensors(profile, selection)
        return replace(table, order=table.order[:0], notes=why_not)
    focus = born_between(profile, memory, after, selection.cursor)
    table = tensors(profile, replace(selection, focus=focus.within(selection.focus)))
    if after >= selection.cursor:
        return table.noted(f"--since is point {after:,}, so choose a later point with --at.")
    return table
