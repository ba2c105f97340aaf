"""The gates of `memtui check`. Each passes, fails, or says that the file cannot answer."""

from collections.abc import Iterator
from typing import NamedTuple

from memtui.analysis.compare.diff import Comparison, Side, changes
from memtui.analysis.findings.finding import Verdict
from memtui.analysis.findings.leaks import leaks
from memtui.analysis.memory.live import holdings, why_no_blocks
from memtui.analysis.naming.sites import largest_sites
from memtui.analysis.selecting.selection import Selection, peak_in
from memtui.analysis.table import Table, Unit
from memtui.model import units
from memtui.model.profile import Profile


class Result(NamedTuple):
    check: str
    passed: bool | None
    """None if the file cannot answer; `reason` then says why."""
    value: int | None
    limit: int | None
    site: str | None
    file: str
    reason: str | None = None

    @property
    def sentence(self) -> str:
        verdict = {True: "PASS", False: "FAIL", None: "UNKNOWN"}[self.passed]
        value, limit = units.size(self.value or 0), units.size(self.limit or 0)
        words = {
            "max-peak": f"peak {value}, limit {limit}; most from",
            "no-leaks": "no leak;" if self.passed else f"{value} per step; from",
            "max-growth": f"peak {units.signed_size(self.value or 0)}, limit +{limit}; most from",
        }[self.check]
        words = f"{words} {self.site}" if self.site else words.rpartition(";")[0]
        return f"{verdict} {self.check}: {self.file}: {self.reason or words}"


class Growth(NamedTuple):
    """How much a peak may grow: a share of the baseline, or bytes."""

    share: float = 0.0
    size_bytes: int = 0


def table(results: list[Result]) -> Table:
    kinds = (Unit.TEXT, Unit.FLAG, Unit.BYTES, Unit.BYTES, Unit.TEXT, Unit.TEXT, Unit.TEXT)
    return Table.of_rows(
        [(key, key.title(), unit) for key, unit in zip(Result._fields, kinds)], results
    )


def _peak(profile: Profile, selection: Selection) -> tuple[int | None, str]:
    """The peak, and why the true one could be higher, if it could."""
    memory = profile.timeline(selection.device)
    if memory is None or memory.highest_bytes is None:
        return None, why_no_blocks(profile, memory)[0]
    peak = (
        memory.highest_bytes
        if selection.window is None
        else int(memory.allocated[peak_in(memory, selection.window)])
    )
    if memory.relative:
        return peak, "It gives no absolute memory levels."
    if profile.is_partial:
        return peak, "It is cut off, so the peak may be missing."
    return (
        peak,
        "It does not hold every moment, so the peak may be missing."
        if memory.may_miss_peak
        else "",
    )


def max_peak(profile: Profile, selection: Selection, limit: int) -> Result:
    peak, doubt = _peak(profile, selection)
    if peak is None or (doubt and peak <= limit):
        return Result("max-peak", None, peak, limit, None, profile.name, doubt)
    held = holdings(*Side.at_peak(profile, selection))
    site = next((name for name, _ in largest_sites(profile, held.stack, held.size)), None)
    return Result("max-peak", peak <= limit, peak, limit, site, profile.name)


def no_leaks(profile: Profile, selection: Selection, every_device: bool) -> Iterator[Result]:
    """A leak on any device fails. Passing needs the chosen device to have been judged."""
    judged = [each for each in profile.timelines if every_device or each.device == selection.device]
    verdict = Verdict.joined(leaks(profile, memory) for memory in judged)
    found = verdict.findings
    for finding in found:
        yield Result(
            "no-leaks", False, finding.fields["bytes_per_step"], 0, finding.site, profile.name
        )
    if not found:
        doubt = (
            next((n.text for n in verdict.cannot_tell if n.device == selection.device), "")
            if selection.device
            else why_no_blocks(profile, None)[0]
        )
        doubt = doubt or ("It is cut off, so events are missing." if profile.is_partial else "")
        yield Result(
            "no-leaks",
            None if doubt else True,
            None if doubt else 0,
            0,
            None,
            profile.name,
            doubt or None,
        )


def max_growth(baseline: Side, current: Side, allowed: Growth) -> Result:
    """Two single moments may be compared with each other; a part of a run may not pass."""
    (old, old_doubt), (new, new_doubt), name = (
        _peak(*baseline),
        _peak(*current),
        current.profile.name,
    )
    memories = [side.profile.timeline(side.selection.device) for side in (baseline, current)]
    are_moments = (
        all(memory is not None and len(memory) == 1 for memory in memories)
        and not current.profile.is_partial
    )
    if old is None or (old_doubt and not are_moments):
        return Result("max-growth", None, None, None, None, baseline.profile.name, old_doubt)
    limit = round(old * allowed.share) + allowed.size_bytes
    if new is None or (new_doubt and not are_moments and new - old <= limit):
        return Result("max-growth", None, None, limit, None, name, new_doubt)
    rows = changes(Comparison.of(baseline, current)).sorted("delta_bytes").rows()
    site = next(
        (row["name"] for row in rows if row["kind"] == "site" and (row["delta_bytes"] or 0) > 0),
        None,
    )
    return Result("max-growth", new - old <= limit, new - old, limit, site, name)
