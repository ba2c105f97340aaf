"""The facts of `memtui summary`, and the explorer's first two lines."""

from collections import defaultdict
from typing import Any

from memtui.analysis.findings import oom
from memtui.analysis.findings.finding import Finding
from memtui.analysis.findings.leaks import leaks
from memtui.analysis.memo import remembered
from memtui.analysis.memory.live import categories_at, holdings, why_no_blocks
from memtui.analysis.naming.phases import moment
from memtui.analysis.naming.sites import largest_sites
from memtui.analysis.naming.steps import marks_of, steps
from memtui.analysis.operators.table import groupings, main_measure, operators
from memtui.analysis.selecting.selection import Selection
from memtui.analysis.table import Table, Unit
from memtui.model import units
from memtui.model.memory import Axis, Timeline
from memtui.model.profile import Profile
from memtui.model.stacks import UNATTRIBUTED


@remembered
def findings(profile: Profile) -> tuple[Finding, ...]:
    """The gravest first."""
    failures = [finding for line in profile.timelines for finding in oom.verdicts(profile, line)]
    growing = [
        finding for line in profile.timelines for finding in leaks(profile, line.device).findings
    ]
    return (*failures, *sorted(growing, key=lambda finding: -finding.fields["bytes_per_step"]))


def unanswered(profile: Profile, device: str | None) -> tuple[str, ...]:
    """What could not be looked into, and why."""
    if device is None:
        return why_no_blocks(profile, None)
    verdict = leaks(profile, device)
    return tuple(filter(None, (verdict.cannot_tell, verdict.remark)))


def summary_notes(profile: Profile, device: str | None) -> list[str]:
    return [*profile.notes, *unanswered(profile, device)]


def cursor_words(profile: Profile, line: Timeline, point: int) -> str:
    """Where the cursor is, to follow the word "live"."""
    if line.axis == Axis.INSTANT:
        return "at the recorded moment"
    if any(oom.point == point for oom in line.ooms):
        return "at the failure"
    if point == line.peak:
        return "at the peak"
    where = moment(profile, line, point)
    return f"at point {point:,}" + (f" ({where})" if where else "")


def peak_sentence(profile: Profile, line: Timeline) -> str:
    text = f"{'holds' if line.axis == Axis.INSTANT else 'peak'} {units.size(line.peak_bytes)}"
    if line.stand_in:
        text += f" {line.stand_in}"
    elif line.relative:
        text += " above the start"
    elif line.capacity_bytes:
        text += f" of {units.size(line.capacity_bytes)}"
    where = moment(profile, line, line.peak)
    return f"{text} in {where}" if where else text


@remembered
def highlight(profile: Profile, device: str | None) -> str:
    """What stands out when nothing is wrong: the largest holder, and the costliest operator."""
    line, parts = profile.timeline(device), []
    if line is not None and line.peak_bytes > 0 and (line.blocks is not None or line.layers):
        held = holdings(profile, Selection(device, line.peak))
        named = held.stack > UNATTRIBUTED  # a real site says more than a remainder
        for site, size in largest_sites(profile, held.stack[named], held.size[named], 1):
            parts.append(f"Most memory: {site.rpartition('/')[2]} ({size / line.peak_bytes:.0%})")
    if (measure := main_measure(profile)).endswith("_ns"):
        table = operators(profile, Selection(device), groupings(profile)[0]).top(3)
        for at, row in enumerate(table.rows()):
            if row["share"] and table.link("key", at) >= 0:
                side = "device" if "device" in measure else "host"
                parts.append(f"Most {side} time: {row['name'][-60:]} ({row['share']:.0%})")
                break
    return " · ".join(parts)


def summary(profile: Profile, selection: Selection) -> dict[str, Any]:
    """The fields of the summary's JSON."""
    line = profile.timeline(selection.device)
    return {
        "origin_ns": None if profile.origin_ns is None else str(profile.origin_ns),
        "duration_ns": profile.time_range and profile.time_range[1],
        "device": selection.device,
        "devices": [device_facts(profile, each) for each in profile.timelines],
        "steps": [
            {"number": step.number, **_extent(line, step.start, step.end)}
            for step in steps(profile, selection.device)
        ],
        "marks": _marks(profile, line),
        "findings": [finding.as_dict() for finding in findings(profile)],
    }


def device_facts(profile: Profile, line: Timeline) -> dict[str, Any]:
    categories = categories_at(profile, Selection(line.device, line.peak))
    return {
        "name": line.device,
        "start_bytes": None if line.relative or line.stand_in else int(line.allocated[0]),
        "peak_bytes": line.highest_bytes,
        "end_bytes": None if line.stand_in else int(line.allocated[-1]),
        "peak_index": line.peak,
        "peak_reserved_bytes": line.peak_reserved_bytes,
        "static_bytes": line.static_bytes,
        "capacity_bytes": line.capacity_bytes,
        "relative": line.relative,
        "categories": categories if line.highest_bytes == line.peak_bytes else {},
    }


def _extent(line: Timeline | None, start: int, end: int) -> dict[str, int | None]:
    extent: dict[str, int | None] = dict.fromkeys(
        ("start_index", "end_index", "start_ns", "end_ns")
    )
    if line is None or line.axis == Axis.TIME:
        extent |= {"start_ns": start, "end_ns": end}
    if line is not None:
        last = line.point_at(end)
        extent |= {
            "start_index": min(line.points_between(start, end).start, last),
            "end_index": last,
        }
    return extent


def _marks(profile: Profile, line: Timeline | None) -> list[dict[str, Any]]:
    in_time = line is None or line.axis == Axis.TIME
    marks = [
        {
            "name": mark.name,
            "index": line.point_at(mark.start) if line else None,
            "duration_ns": mark.end - mark.start if in_time else None,
        }
        for mark in marks_of(profile, line.device if line else None)
        if mark.step is None
    ]
    return marks + [
        {"name": "oom", "index": each.point, "duration_ns": None}
        for each in (line.ooms if line else ())
    ]


def marked_time(profile: Profile, device: str | None) -> Table:
    """The time in steps, and in each phase or label that the file marks."""
    spent: defaultdict[str, list[int]] = defaultdict(list)
    line = profile.timeline(device)
    for mark in marks_of(profile, device) if line is None or line.axis == Axis.TIME else ():
        spent["step" if mark.step is not None else mark.name].append(mark.end - mark.start)
    spec = [
        ("calls", "Count", Unit.COUNT),
        ("ns", "Total", Unit.NS),
        ("mean", "Mean", Unit.NS),
        ("name", "Range", Unit.TEXT),
    ]
    rows = [
        (len(times), sum(times), sum(times) // len(times), name) for name, times in spent.items()
    ]
    return Table.of_rows(spec, rows).sorted("ns")
