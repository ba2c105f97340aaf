"""Gives leaks the holders that a recorder saw, and clears those that its watch saw level off."""

from collections import Counter, defaultdict

import numpy as np

from memtui.analysis.growth.ledger import Leak, Pattern
from memtui.analysis.growth.watched import has_levelled, watched_on
from memtui.model.holders import Holder
from memtui.model.memory import Blocks, MemoryTimeline
from memtui.model.profile import Profile

_DEAD_CYCLE = "dead cycle"


def _holder_of(blocks: Blocks, leak: Leak, holders: dict[str, Holder]) -> Holder | None:
    """The one that has most of its bytes."""
    held = Counter[str]()
    if blocks.tensor is not None:
        for tensor, size in zip(
            blocks.tensor[leak.blocks].tolist(), blocks.size[leak.blocks].tolist()
        ):
            if tensor >= 0 and (name := blocks.tensors[tensor].holder):
                held[name] += size
    return holders.get(max(held, key=held.__getitem__, default=""))


def with_holders(
    profile: Profile, memory: MemoryTimeline, leaks: tuple[Leak, ...]
) -> tuple[tuple[Leak, ...], tuple[Leak, ...]]:
    """The leaks, and what only looked like leaks in the detailed steps."""
    if profile.truth is None or memory.blocks is None:
        return leaks, ()
    holders = {each.name: each for each in profile.truth.holders}
    by_holder: defaultdict[Holder | None, list[Leak]] = defaultdict(list)
    for leak in leaks:
        by_holder[_holder_of(memory.blocks, leak, holders)].append(leak)
    watched, lasting, levelled = watched_on(profile, memory.device), list[Leak](), list[Leak]()
    for holder, own in by_holder.items():
        if holder is None:
            lasting += own
        elif holder.name in watched and has_levelled(watched[holder.name]):
            levelled.append(_merged(own, holder))
        else:
            lasting.append(_merged(own, holder))
    return tuple(sorted(lasting, key=lambda leak: -leak.bytes_per_step)), tuple(levelled)


def _merged(leaks: list[Leak], holder: Holder) -> Leak:
    """All that one holder keeps is one leak, at the site of the fastest part."""
    pattern = leaks[0].pattern
    if holder.name.startswith(_DEAD_CYCLE):
        pattern = Pattern.CYCLE
    elif holder.is_graph or any(leak.pattern == Pattern.GRAPH for leak in leaks):
        pattern = Pattern.GRAPH
    return leaks[0]._replace(
        pattern=pattern,
        blocks=np.concatenate([leak.blocks for leak in leaks]),
        bytes_per_step=sum(leak.bytes_per_step for leak in leaks),
        holder=holder.name,
        seen_holder=holder,
    )
