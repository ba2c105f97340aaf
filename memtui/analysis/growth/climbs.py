"""Sites whose bytes rise step after step, although no one block stays for good."""

import numpy as np

from memtui.analysis.growth.ledger import (
    SMALLEST_LEAK_BYTES,
    Doubt,
    Leak,
    Ledger,
    Pattern,
    Reason,
    grouped,
    record_steps,
)
from memtui.analysis.naming.sites import site_frames
from memtui.model.columns import Indexes, Ints

_FEWEST_RISES = 4
_STEADY_SHARE = 0.8


def climbs(ledger: Ledger, used_up: Indexes) -> tuple[list[Leak], list[Doubt]]:
    """Ever more blocks are a backlog, which is a leak. Ever larger ones may be what is meant."""
    leaks, doubts, blocks = [], [], ledger.blocks
    is_wanted = (ledger.freed > ledger.born) & (ledger.born > 0)
    is_wanted[used_up] = False
    wanted = np.flatnonzero(is_wanted)
    for rows in grouped(wanted, site_frames(ledger.profile)[blocks.stack[wanted]], _FEWEST_RISES):
        # A queue that is filling frees nothing, so only the steps from the first free count.
        first = int(ledger.freed[rows].min()) - 1
        held = ledger.held(rows, blocks.size[rows])[first : ledger.steps + 1]
        if not _rises_steadily(held):
            continue
        rate, site = round(np.diff(held).mean()), ledger.site(rows)
        if rate < SMALLEST_LEAK_BYTES:
            continue
        if _rises_steadily(ledger.held(rows)[first : ledger.steps + 1]):
            leaks.append(Leak(Pattern.LIST, rows, rate, site, None))
        elif not ledger.model_work_grows:  # or it is only the latest of ever longer batches
            doubts.append(Doubt(Reason.LARGER_BLOCKS, site, rate))
    return leaks, doubts


def _rises_steadily(held: Ints) -> bool:
    """It sets a record in most steps, and in the last."""
    records, steps = record_steps(held), len(held) - 1
    return bool(len(records) >= max(_FEWEST_RISES, _STEADY_SHARE * steps) and records[-1] == steps)
