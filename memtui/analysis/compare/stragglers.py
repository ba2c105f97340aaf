"""Each rank's wait in collectives, and the straggler: the rank that waits least."""

from collections import Counter
from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

import numpy as np

from memtui.analysis.compare.collective_runs import Activity
from memtui.analysis.compare.matching import Match, Matching, Runs
from memtui.analysis.findings.finding import Finding, Remedy, Severity, Target
from memtui.analysis.selecting.selection import Selection
from memtui.model.columns import Mask
from memtui.model.units import duration

_COSTLY_SHARE = 0.05
"""Of the time that the collectives stretch over."""
_CLEARLY_LESS = 2 / 3


class Waits(NamedTuple):
    """By rank."""

    total_ns: Counter[int]
    after_first_ns: Counter[int]
    """Profilers start apart, so the last to start is late for the first collective."""
    times_last: Counter[int]
    matched: Counter[int]


def _is_later(found: Match, matching: Matching) -> Mask:
    """Which collectives are not the first that some rank has in any match."""
    first = np.array([[matching.first_rows[rank]] for rank in found.ranks])
    is_later: Mask = (found.rows != first).all(axis=0)
    return is_later


def waits_of(matching: Matching) -> Waits:
    waits = Waits(Counter(), Counter(), Counter(), Counter())
    for found in matching.matches:
        later = found.wait_ns[:, _is_later(found, matching)]
        waits.total_ns.update(dict(zip(found.ranks, found.wait_ns.sum(axis=1).tolist())))
        waits.after_first_ns.update(dict(zip(found.ranks, later.sum(axis=1).tolist())))
        waits.times_last.update(found.last.tolist())
        waits.matched.update(dict.fromkeys(found.ranks, found.rows.shape[1]))
    return waits


def _others(by_rank: Counter[int], rank: int) -> int:
    return int(median(value for other, value in by_rank.items() if other != rank))


def straggler(runs: Runs, matching: Matching, waits: Waits, steps: int) -> Finding | None:
    """Whoever waits least, if the others still wait much longer without the first collective."""
    if not matching.matches:
        return None
    extent = median(int(runs[rank].end.max() - runs[rank].end[0]) for rank in waits.matched)
    for by_rank in (waits.total_ns, waits.after_first_ns):
        rank = min(by_rank, key=by_rank.__getitem__)
        own, usual = waits.after_first_ns[rank], _others(waits.after_first_ns, rank)
        if own <= _CLEARLY_LESS * usual and usual - own > _COSTLY_SHARE * extent:
            return _finding(rank, matching, waits, steps)
    return None


class _Meanwhile(NamedTuple):
    """How much longer a rank's run-ups were than is usual, when it was last."""

    busy_ns: int
    idle_ns: int
    activity: Activity | None


def _meanwhile(rank: int, matching: Matching) -> _Meanwhile:
    more, activities = Counter[str](), Counter[Activity]()
    for found in (each for each in matching.matches if rank in each.runs):
        at, runs = found.ranks.index(rank), found.runs[rank]
        is_late = (found.last == rank) & _is_later(found, matching)
        for field in ("busy_ns", "idle_ns"):
            spent = found.column(field)[:, is_late]
            more[field] += int((spent[at] - np.median(np.delete(spent, at, 0), axis=0)).sum())
        for row in found.rows[at, is_late].tolist():
            if runs.activity[row] >= 0:
                activities[runs.activities[runs.activity[row]]] += int(runs.idle_ns[row])
    main = max(activities, key=activities.__getitem__, default=None)
    return _Meanwhile(more["busy_ns"], more["idle_ns"], main)


def _doubts(rank: int, waits: Waits, steps: int) -> Iterator[str]:
    later = waits.after_first_ns
    if later[other := min(later, key=later.__getitem__)] < later[rank]:
        yield f"Without the first collective, rank {other} waits least: profilers start apart."
    if steps < 2:
        yield "One step is weak evidence: record several."


def _finding(rank: int, matching: Matching, waits: Waits, steps: int) -> Finding:
    during, site, cause = _meanwhile(rank, matching), None, None
    if during.activity is not None and during.idle_ns > max(during.busy_ns, 0):
        cause, site = during.activity[0].label, during.activity[1]
        doing = (
            f"Meanwhile its device idled {duration(during.idle_ns)} longer than theirs, most of"
            f" all for {during.activity[0].title}{f' in {site}' if site else ''}."
        )
        remedy = "Look at that rank's host: its input, its share of the CPUs, or work only it does."
    elif during.busy_ns > 0:
        cause = "compute"
        doing = f"Meanwhile its device worked {duration(during.busy_ns)} longer than theirs."
        remedy = "Even out the work between ranks; if it is even, check that device's clocks."
    else:
        doing = "The time just before those collectives does not show why."
        remedy = "Compare that rank with another: `memtui diff`."
    own, usual = waits.total_ns[rank], _others(waits.total_ns, rank)
    own_later, usual_later = waits.after_first_ns[rank], _others(waits.after_first_ns, rank)
    return Finding(
        kind="straggler",
        severity=Severity.WARNING,
        site=site,
        headline=f"Straggler: rank {rank} arrives last at {waits.times_last[rank]:,} of"
        f" {waits.matched[rank]:,} collectives",
        target=Target(Selection()),
        evidence=(
            doing,
            f"It waits {duration(own)} and the others typically {duration(usual)}; without the first"
            f" collective, {duration(own_later)} and {duration(usual_later)}.",
            *_doubts(rank, waits, steps),
        ),
        remedies=(Remedy(remedy, saved_ns=usual_later - own_later),),
        fields={"rank": rank, "cause": cause},
    )
