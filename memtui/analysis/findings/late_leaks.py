"""Leaks that only a recorder's watch saw, after the detailed steps."""

from memtui.analysis.findings.culprits import culprit_named
from memtui.analysis.findings.finding import Finding, Remedy, Severity, Target
from memtui.analysis.growth.ledger import Pattern
from memtui.analysis.growth.verdict import growth
from memtui.analysis.growth.watched import Growing, growing, watched_on
from memtui.analysis.selecting.selection import Selection
from memtui.model.memory import MemoryTimeline
from memtui.model.profile import Profile
from memtui.model.units import size


def late_leaks(profile: Profile, memory: MemoryTimeline) -> tuple[Finding, ...]:
    known = {leak.holder for leak in growth(profile, memory).leaks}
    others = (
        each for name, each in watched_on(profile, memory.device).items() if name not in known
    )
    return tuple(_finding(profile, memory, found) for each in others if (found := growing(each)))


def line_of(site: str) -> str:
    """Without its function, so that a narrow screen has room for the holder too."""
    line = site.rpartition(" ")[0]
    return line if line.rpartition(":")[2].isdecimal() else site


def _finding(profile: Profile, memory: MemoryTimeline, found: Growing) -> Finding:
    watched, holder = found.watched, found.watched.holder
    fix = profile.fixes.drop_graph if holder.is_graph else profile.fixes.keep_less
    kept, unseen = "", "so its line is not known"
    if watched.site:
        kept, unseen = f" kept at {line_of(watched.site)},", "so the line is the one that keeps it"
    return Finding(
        kind="leak",
        severity=Severity.WARNING,
        site=watched.site,
        headline=f"Leak: +{size(found.bytes_per_step)} per step,{kept} held by {holder.label}",
        target=Target(Selection(memory.device, memory.peak)),
        cost=found.bytes_per_step,
        evidence=(
            f"It began after step {found.since_step:,}.",
            f"By step {watched.steps[-1]:,} it held {watched.tensors[-1]:,} tensors,"
            f" {size(watched.bytes[-1])} in all.",
            f"The detailed steps do not show it, {unseen}."
            f" `memtui record --skip {watched.steps[-2]}` would record steps that do.",
        ),
        remedies=(Remedy(fix),),
        fields={
            "bytes_per_step": found.bytes_per_step,
            "steps": watched.steps[-1],
            "growing_steps": watched.steps[-1] - found.since_step,
            "steps_left": None,
            "inferred_period": False,
            "pattern": (Pattern.GRAPH if holder.is_graph else Pattern.LIST).value,
            "holder": holder.name,
        },
        culprit=culprit_named(profile, watched.site),
    )
