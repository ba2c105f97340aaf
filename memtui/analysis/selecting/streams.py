"""What `stream:` keeps of the work that has no stream of its own."""

import numpy as np

from memtui.analysis.memo import remembered
from memtui.model import forest
from memtui.model.columns import UNKNOWN, Indexes, Ints, Mask, ints, take
from memtui.model.profile import Profile


def kernel_streams(profile: Profile, rows: Indexes | Mask | slice = slice(None)) -> Ints:
    of_lane = ints(UNKNOWN if lane.stream is None else lane.stream for lane in profile.lanes)
    return ints() if profile.kernels is None else take(of_lane, profile.kernels.lane[rows], UNKNOWN)


@remembered
def stream_users(
    profile: Profile, device: str | None, streams: tuple[int, ...]
) -> tuple[Mask, Mask]:
    """The stacks and the calls that launch kernels on these streams, or allocate blocks for them."""
    stacks, calls, kernels = profile.stacks, profile.calls, profile.kernels
    by_stack, by_call = np.zeros(len(stacks), bool), np.zeros(len(calls or ()) + 1, bool)
    if kernels is not None:
        on_them = np.isin(kernel_streams(profile), streams)
        by_stack[kernels.stack[on_them]] = by_call[kernels.call[on_them]] = True
    memory = profile.timeline(device)
    if memory is not None and memory.blocks is not None and memory.blocks.stream is not None:
        on_them = np.isin(memory.blocks.stream, streams)
        by_stack[memory.blocks.stack[on_them]] = True
        if memory.call is not None:
            by_call[memory.call[memory.blocks.born[on_them]]] = True
    by_call = by_call[:-1]  # the last entry answered for "no call"
    if calls is not None and calls.parent is not None:
        by_call = forest.roll_up(calls.parent, forest.levels(calls.parent), by_call) > 0
    return forest.roll_up(stacks.parent, stacks.levels, by_stack) > 0, by_call
