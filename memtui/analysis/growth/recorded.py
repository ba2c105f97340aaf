"""Gives leaks the holders that a recorder saw, and clears those that its watch saw level off."""

from collections import Counter, defaultdict

import numpy as np

from memtui.analysis.growth.ledger import Leak, Pattern
from memtui.analysis.growth.watched import has_levelled, watched_on
from memtui.analysis.naming.sites import site_frames
from memtui.model.columns import Indexes, is_among, take
from memtui.model.holders import Holder
from memtui.model.memory import Blocks, MemoryTimeline
from memtui.model.profile import Profile

_DEAD_CYCLE = "dead cycle"


def bytes_by_holder(blocks: Blocks, rows: Indexes) -> Counter[str]:
    """Of those blocks that were seen with a holder."""
    held = Counter[str]()
    if blocks.tensor is not None:
        for tensor, size in zip(blocks.tensor[rows].tolist(), blocks.size[rows].tolist()):
            if tensor >= 0 and (name := blocks.tensors[tensor].holder):
                held[name] += size
    return held


def _holder_of(blocks: Blocks, leak: Leak, holders: dict[str, Holder]) -> Holder | None:
    """The one that has most of its bytes."""
    held = bytes_by_holder(blocks, leak.blocks)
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
            lasting.append(_completed(profile, memory.blocks, _merged(own, holder), leaks))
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


def _completed(profile: Profile, blocks: Blocks, leak: Leak, every: tuple[Leak, ...]) -> Leak:
    """With all else that its holder has from the same lines.

    A recording begins inside the first call of the model, so that step's stacks match no other's.
    """
    if leak.pattern == Pattern.CONCATENATION or blocks.tensor is None:
        return leak
    is_its_own = np.array([each.holder == leak.holder for each in blocks.tensors])
    rows = np.flatnonzero(take(is_its_own, blocks.tensor, False) & (blocks.born > 0))
    site = site_frames(profile)[blocks.stack]
    rows = rows[is_among(site[rows], site[leak.blocks])]
    rows = rows[~is_among(rows, np.concatenate([each.blocks for each in every]))]
    return leak._replace(blocks=np.append(rows, leak.blocks))
