"""Whether a dry run fits its card, and the `does_not_fit` finding."""

from collections.abc import Iterator
from typing import NamedTuple

from memtui.analysis.facts.passes import moment
from memtui.analysis.facts.refused_requests import fatal_refusal, survived_refusals
from memtui.analysis.findings.finding import (
    Detection,
    Finding,
    Remedy,
    Severity,
    Target,
    heaviest_culprit,
)
from memtui.analysis.memo import remembered
from memtui.analysis.memory.live import holdings
from memtui.analysis.selection.selection import Selection
from memtui.analysis.whole_run import is_below_the_runs_peak, run_peak
from memtui.model.dry_run import DryRun
from memtui.model.profile import Profile
from memtui.model.text import plural
from memtui.model.units import size

CARD = "cuda:0"
_CLOSE_SHARE = 0.01
"""Drivers differ by this much in a card's capacity and in their context."""
_LONGEST_RUN_STEPS = 1_000_000


class CardFit(NamedTuple):
    fits: bool | None
    headline: str
    caveats: tuple[str, ...]


def _needs(facts: DryRun) -> str:
    """As in "it needs 91.4 GiB of 79.1 GiB"."""
    bound = "at least " * bool(facts.convolution)
    if facts.room_bytes < facts.capacity_bytes - facts.context_bytes:
        return (
            f"it needs {bound}{size(facts.needed_bytes)} of the {size(facts.room_bytes)} to which"
            " it limits itself"
        )
    return (
        f"it needs {bound}{size(facts.needed_bytes + facts.context_bytes)} of"
        f" {size(facts.capacity_bytes)}"
    )


def _when(profile: Profile) -> str:
    memory, peak = profile.timeline(CARD), run_peak(profile, CARD)
    if peak is not None and is_below_the_runs_peak(profile, CARD):
        return f", {peak.when}" + (f", at {peak.line}" if peak.line else "")
    step, _, phase = moment(profile, memory, memory.peak).partition(", ") if memory else ("",) * 3
    return f", in {phase} of {step}" if phase else f", in {step}" * bool(step)


@remembered
def card_fit(profile: Profile) -> CardFit | None:
    """None for a real run."""
    if (facts := profile.dry_run) is None:
        return None
    card, caveats = (
        f"{'an' if facts.card[0] in 'AHLR' else 'a'} {facts.card}",
        tuple(_caveats(profile, facts)),
    )
    for memory in profile.timelines:
        if (oom := fatal_refusal(profile, memory)) is not None:
            live = size(int(memory.allocated[oom.point]))
            refused = f"with {live} in use, it is refused {size(oom.requested_bytes)} more"
            if facts.steps and not facts.failure:  # as a search for the batch size ends
                refused += f". It caught that error, after {plural(facts.steps, 'step')} that fit"
            return CardFit(False, f"It does not fit {card}: {refused}", caveats)
    needs = _needs(facts) + _when(profile)
    if facts.overflow is not None:
        return CardFit(False, f"It does not fit {card}: {needs}", caveats)
    if doubt := _why_it_may_not_fit(facts):
        return CardFit(None, f"Cannot tell whether it fits {card}: {needs}, {doubt}", caveats)
    return CardFit(True, f"It fits {card}: {needs}", caveats)


def _why_it_may_not_fit(facts: DryRun) -> str:
    spare_bytes = facts.room_bytes - facts.needed_bytes
    if facts.failure:
        return f"but then it failed: {facts.failure}"
    if facts.awaits_training:
        return "but it had not begun to train"
    if facts.convolution:
        return f"and cuDNN's workspaces are unknown for the convolutions at {facts.convolution}"
    if facts.unmodelled_bytes > spare_bytes:
        return f"and some kernels' temporaries may take {size(facts.unmodelled_bytes)} more"
    if facts.is_cut and facts.growth_bytes * _LONGEST_RUN_STEPS > max(0, spare_bytes):
        steps = plural(max(0, spare_bytes) // facts.growth_bytes, "step")
        return f"but it grows by {size(facts.growth_bytes)} a step, which fills the card in {steps}"
    return "which is too close to call" * (spare_bytes < _CLOSE_SHARE * facts.capacity_bytes)


def _caveats(profile: Profile, facts: DryRun) -> Iterator[str]:
    if facts.is_cut:
        yield (
            f"It was stopped after {plural(facts.steps, 'step')}, and saw nothing later, such as"
            " evaluation, saving or a longer batch. --steps 0 runs it to the end."
        )
    if caught := sum(len(survived_refusals(profile, each)) for each in profile.timelines):
        yield f"It ran out of memory {plural(caught, 'time')}, caught the error and went on."
    yield from facts.remarks


def fitting_peak_bytes(profile: Profile) -> int | None:
    """The highest peak of tensors that should fit, if the allocator's overhead stays as it is."""
    facts, memory = profile.dry_run, profile.timeline(CARD)
    if (
        facts is None
        or memory is None
        or facts.convolution
        or is_below_the_runs_peak(profile, CARD)
    ):
        return None
    overhead = max(0, facts.needed_bytes - memory.peak_bytes) + facts.unmodelled_bytes
    return facts.room_bytes - overhead - round(_CLOSE_SHARE * facts.capacity_bytes)


def detect(profile: Profile) -> Detection:
    facts, verdict, memory = profile.dry_run, card_fit(profile), profile.timeline(CARD)
    if facts is None or verdict is None or memory is None or (overflow := facts.overflow) is None:
        return Detection()
    selection = Selection(CARD, memory.peak)
    held = holdings(profile, selection)
    finding = Finding(
        "does_not_fit",
        Severity.CRITICAL,
        overflow.site,
        verdict.headline,
        Target(selection),
        evidence=(
            f"The real card would refuse {size(overflow.requested_bytes)} at {overflow.site}, with"
            f" {size(overflow.active_bytes)} in use. The curve goes on as if it had room.",
            f"The need counts the allocator's holes, and {size(facts.context_bytes)} for CUDA itself.",
        ),
        remedies=(Remedy("`memtui advise` lists the changes that lower the peak."),),
        fields={"active_bytes": overflow.active_bytes, "requested_bytes": overflow.requested_bytes},
        culprit=heaviest_culprit(profile, held.stack, held.size),
    )
    return Detection((finding,))


def dry_run_fields(profile: Profile) -> dict[str, object] | None:
    facts, verdict = profile.dry_run, card_fit(profile)
    if facts is None or verdict is None:
        return None
    return {
        "fits": verdict.fits,
        "gpu": facts.card,
        "capacity_bytes": facts.capacity_bytes,
        "needed_bytes": facts.needed_bytes + facts.context_bytes,
        "context_bytes": facts.context_bytes,
        "is_lower_bound": bool(facts.convolution) or (verdict.fits is False and not facts.overflow),
        "steps": facts.steps,
        "stopped": facts.is_cut,
        "text": " ".join([f"{verdict.headline}.", *verdict.caveats]),
    }
