"""The facts of `memtui summary`, and the explorer's first two lines."""

from collections import defaultdict
from typing import Any

from memtui.analysis.findings.detectors import findings, unanswered
from memtui.analysis.memo import remembered
from memtui.analysis.memory.live import categories_at, holdings
from memtui.analysis.naming.phases import moment
from memtui.analysis.naming.sites import largest_sites
from memtui.analysis.naming.steps import marks_of, steps
from memtui.analysis.operators.table import groupings, main_measure, operators
from memtui.analysis.selecting.selection import Selection
from memtui.analysis.table import Table, Unit
from memtui.model import units
from memtui.model.memory import Axis, MemoryTimeline
from memtui.model.profile import Profile
from memtui.model.stacks import is_attributed


def summary_notes(profile: Profile, device: str | None) -> list[str]:
    return [*profile.notes, *unanswered(profile, device)]


def cursor_words(profile: Profile, memory: MemoryTimeline, point: int) -> str:
    """Where the cursor is, to follow the word "live"."""
    if memory.axis == Axis.INSTANT:
        return "at the recorded moment"
    if any(oom.point == point for oom in memory.ooms):
        return "at the failure"
    if point == memory.peak:
        return "at the peak"
    where = moment(profile, memory, point)
    return f"at point {point:,}" + (f" ({where})" if where else "")


def peak_sentence(profile: Profile, memory: MemoryTimeline) -> str:
    text = f"{'holds' if memory.axis == Axis.INSTANT else 'peak'} {units.size(memory.peak_bytes)}"
    if memory.stand_in:
        text += f" {memory.stand_in}"
    elif memory.relative:
        text += " above the start"
    elif memory.capacity_bytes:
        text += f" of {units.size(memory.capacity_bytes)}"
    where = moment(profile, memory, memory.peak)
    return f"{text} in {where}" if where else text


@remembered
def highlight(profile: Profile, device: str | None) -> str:
    """What stands out when nothing is wrong: the largest holder, and the costliest operator."""
    memory, parts = profile.timeline(device), []
    if (
        memory is not None
        and memory.peak_bytes > 0
        and (memory.blocks is not None or memory.layers)
    ):
        held = holdings(profile, Selection(device, memory.peak))
        named = is_attributed(held.stack)  # a real site says more than a remainder
        for site, size in largest_sites(profile, held.stack[named], held.size[named], 1):
            parts.append(f"Most memory: {site.rpartition('/')[2]} ({size / memory.peak_bytes:.0%})")
    if (measure := main_measure(profile)).endswith("_ns"):
        table = operators(profile, Selection(device), groupings(profile)[0]).top(3)
        for at, row in enumerate(table.rows()):
            if row["share"] and table.link("key", at) >= 0:
                side = "device" if "device" in measure else "host"
                parts.append(f"Most {side} time: {row['name'][-60:]} ({row['share']:.0%})")
                break
    return " · ".join(parts)


def summary_fields(profile: Profile, selection: Selection) -> dict[str, Any]:
    """The fields of the summary's JSON."""
    memory = profile.timeline(selection.device)
    return {
        "origin_ns": None if profile.origin_ns is None else str(profile.origin_ns),
        "duration_ns": profile.time_range and profile.time_range[1],
        "device": selection.device,
        "devices": [device_facts(profile, each) for each in profile.timelines],
        "steps": [
            {"number": step.number, **_extent(memory, step.start, step.end)}
            for step in steps(profile, selection.device)
        ],
        "marks": _marks(profile, memory),
        "findings": [finding.as_dict() for finding in findings(profile)],
    }


def device_facts(profile: Profile, memory: MemoryTimeline) -> dict[str, Any]:
    categories = categories_at(profile, Selection(memory.device, memory.peak))
    return {
        "name": memory.device,
        "start_bytes": None if memory.relative or memory.stand_in else int(memory.allocated[0]),
        "peak_bytes": memory.highest_bytes,
        "end_bytes": None if memory.stand_in else int(memory.allocated[-1]),
        "peak_index": memory.peak,
        "peak_reserved_bytes": memory.peak_reserved_bytes,
        "static_bytes": memory.static_bytes,
        "capacity_bytes": memory.capacity_bytes,
        "relative": memory.relative,
        "categories": categories if memory.highest_bytes == memory.peak_bytes else {},
    }


def _extent(memory: MemoryTimeline | None, start: int, end: int) -> dict[str, int | None]:
    extent: dict[str, int | None] = dict.fromkeys(
        ("start_index", "end_index", "start_ns", "end_ns")
    )
    if memory is None or memory.axis == Axis.TIME:
        extent |= {"start_ns": start, "end_ns": end}
    if memory is not None:
        last = memory.point_at(end)
        extent |= {
            "start_index": min(memory.points_between(start, end).start, last),
            "end_index": last,
        }
    return extent


def _marks(profile: Profile, memory: MemoryTimeline | None) -> list[dict[str, Any]]:
    in_time = memory is None or memory.axis == Axis.TIME
    marks = [
        {
            "name": mark.name,
            "index": memory.point_at(mark.start) if memory else None,
            "duration_ns": mark.end - mark.start if in_time else None,
        }
        for mark in marks_of(profile, memory.device if memory else None)
        if mark.step is None
    ]
    return marks + [
        {"name": "oom", "index": each.point, "duration_ns": None}
        for each in (memory.ooms if memory else ())
    ]


def marked_time(profile: Profile, device: str | None) -> Table:
    """The time in steps, and in each phase or label that the file marks."""
    spent: defaultdict[str, list[int]] = defaultdict(list)
    memory = profile.timeline(device)
    for mark in marks_of(profile, device) if memory is None or memory.axis == Axis.TIME else ():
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
