"""Half the batch: alone, or with two halves to a step, so that gradients stay for the second."""

import numpy as np

from memtui.analysis.advice.change import Proposal, Rebuilt
from memtui.analysis.advice.loss import LOSSES
from memtui.analysis.advice.run import Run
from memtui.analysis.naming.phases import BACKWARD, FORWARD
from memtui.model.columns import Indexes, Mask, distinct

_SQUARE = "The loss takes a square matrix. If that is batch by batch, more would be saved."


def _halved(run: Run, chosen: Mask) -> Rebuilt:
    share = 0.5 if run.is_refusal_of_the_batch else 1
    rebuilt = Rebuilt.of(run.blocks)._replace(refused_share=share)
    rebuilt.size[chosen] -= rebuilt.size[chosen] // 2
    return rebuilt


def half_batch(run: Run) -> Proposal | None:
    scales = run.is_of_the_batch
    if not run.profile.fixes.accumulate or not (run.phase == FORWARD).any() or not scales.any():
        return None
    loaders = "every loader, the evaluation's too" if run.is_of_evaluation.any() else "the loader"
    proposal = Proposal(
        "Halve the batch", f"Pass batch_size // 2 to {loaders}.", _halved(run, scales)
    )
    return proposal.doubted(_SQUARE * bool(run.square_sides(*LOSSES)))


def accumulate(run: Run) -> Proposal | None:
    if not (run.phase == BACKWARD).any() or (half := half_batch(run)) is None:
        return None
    rebuilt = _with_kept_gradients(run, _halved(run, run.is_of_the_batch & ~run.is_of_evaluation))
    title = "Halve the batch, and accumulate two halves into a step"
    return half._replace(title=title, how=run.profile.fixes.accumulate, rebuilt=rebuilt)


def _with_kept_gradients(run: Run, rebuilt: Rebuilt) -> Rebuilt:
    """Each gradient is there from the pass's start, and for a moment beside its new part."""
    blocks = run.blocks
    made = np.flatnonzero(run.is_gradient & ~run.lives.is_old)
    cycle = run.cycle[blocks.born[made]]
    start = np.zeros(len(made), np.int64)
    for each in distinct(cycle).tolist():
        start[cycle == each] = _without_gradients_from(run, each, made[cycle == each])
    until = run.operator_around(blocks.born[made])[1]
    return rebuilt.adding(blocks.size[made], start, until, made)


def _without_gradients_from(run: Run, cycle: int, own: Indexes) -> int:
    """The pass's start, or the point within it by which the last step's gradients have gone."""
    first, backward = int(np.searchsorted(run.cycle, cycle)), int(run.blocks.born[own].min())
    freed = run.blocks.freed[run.is_gradient]
    return int(freed[(freed > first) & (freed < backward)].max(initial=first))
