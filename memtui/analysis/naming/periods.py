"""Finds the period of a run that marks no steps."""

import numpy as np

from memtui.model.columns import Ints
from memtui.model.memory import MemoryTimeline

MIN_REPEATS = 3
_AGREEMENT = 0.99
"""A loop over layers also repeats and keeps memory, but is never this regular over a whole run."""
_ROUNDS, _PROBES = 24, 32
_GOLDEN_RATIO = 0.6180339887
"""Its multiples spread evenly, and fall in step with no period."""


def period_points(memory: MemoryTimeline) -> tuple[Ints, int] | None:
    """The points of all allocations and frees, and how many of them make a period.

    What must repeat is which events are frees, and where the allocations come from. Sizes
    need not: they vary with the batch.
    """
    blocks = memory.blocks
    if blocks is None or not memory.has_start:
        return None
    symbol = np.zeros(len(memory) + 1, np.int32)
    symbol[blocks.born], symbol[blocks.freed] = blocks.stack + 1, -1
    points = np.flatnonzero(symbol[1:-1]) + 1
    sequence, longest = symbol[points], len(points) // MIN_REPEATS
    if longest < 2 or np.count_nonzero(sequence < 0) < len(points) // 4:  # loading a model, say
        return None

    # Probes rule out nearly every period cheaply; only the shortest left is checked in full.
    periods, misses = np.arange(2, longest + 1), np.zeros(longest - 1, np.int16)
    probes = np.arange(1, _ROUNDS * _PROBES + 1) * _GOLDEN_RATIO % 1 * (len(points) - longest)
    for done, batch in enumerate(probes.astype(int).reshape(_ROUNDS, -1).tolist(), 1):
        for probe in batch:
            misses += sequence[probe + periods] != sequence[probe]
        plausible = misses <= 2 + 2 * (1 - _AGREEMENT) * done * _PROBES
        periods, misses = periods[plausible], misses[plausible]
        if not len(periods):
            break
        if np.mean(sequence[periods[0] :] == sequence[: -periods[0]]) >= _AGREEMENT:
            return points, int(periods[0])
        periods, misses = periods[1:], misses[1:]
    return None
