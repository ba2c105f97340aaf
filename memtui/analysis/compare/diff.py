"""Signed changes between two profiles, or two steps of one: memory peak with peak, time per step."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from memtui.analysis.compare.frame_matching import aligned_frames
from memtui.analysis.compare.step_time import TimeChange
from memtui.analysis.memo import remembered
from memtui.analysis.memory.live import holdings
from memtui.analysis.naming.passes import moment
from memtui.analysis.naming.sites import operator_frames
from memtui.analysis.naming.steps import steps
from memtui.analysis.operators.table import groupings, main_measure, operators
from memtui.analysis.selecting.filters import Filter
from memtui.analysis.selecting.selection import Selection, peak_in
from memtui.analysis.table import Table, Unit
from memtui.analysis.tree.skeleton import Grouping, Layer, overlaid
from memtui.analysis.tree.values import Metric, Tree, metrics, stack_totals, tree, weigh
from memtui.model import forest, units
from memtui.model.columns import UNKNOWN, Ints, ints, sum_by
from memtui.model.frames import Frame, Kind
from memtui.model.profile import Profile

DiffBy = Literal["site", "time"]

_SAMPLED_STEPS = 8
Key = tuple[str, str]
"""A row's kind and name."""
Amounts = Counter[Key]


class Side(NamedTuple):
    profile: Profile
    selection: Selection

    @classmethod
    def at_peak(cls, profile: Profile, selection: Selection) -> "Side":
        memory = profile.timeline(selection.device)
        return cls(
            profile, replace(selection, cursor=peak_in(memory, selection.window) if memory else 0)
        )

    @property
    def peak_bytes(self) -> int | None:
        memory = self.profile.timeline(self.selection.device)
        return (
            None
            if memory is None or memory.stand_in
            else int(memory.allocated[self.selection.cursor])
        )

    def label(self, name: str) -> str:
        known = steps(self.profile, self.selection.device)
        step = next((s for s in known if (s.start, s.end) == self.selection.window), None)
        return name if step is None else f"{name} step {step.number}"

    def each_step(self) -> Iterator["Side"]:
        known = () if self.selection.window else steps(self.profile, self.selection.device)
        for step in known[:: max(1, len(known) // _SAMPLED_STEPS)]:
            yield Side.at_peak(self.profile, replace(self.selection, window=(step.start, step.end)))


@dataclass(frozen=True, eq=False)
class Comparison:
    before: Side
    after: Side
    frames: tuple[list[Frame], list[Frame]]
    """Each side's frames, spelt so that the same frame is equal in both."""

    @classmethod
    def of(cls, before: Side, after: Side) -> "Comparison":
        if before.profile is after.profile:
            own = list(after.profile.stacks.frames)
            return cls(before, after, (own, own))
        return cls(before, after, aligned_frames(before.profile, after.profile))

    @property
    def sides(self) -> tuple[Side, Side]:
        return self.before, self.after

    def filtered(self, wanted: Filter | None) -> "Comparison":
        before, after = (
            s._replace(selection=replace(s.selection, filter=wanted)) for s in self.sides
        )
        return replace(self, before=before, after=after)

    @property
    def metrics(self) -> list[Metric]:
        """Those that both sides have."""
        first, second = (metrics(side.profile, side.selection.device) for side in self.sides)
        return [metric for metric in first if metric in second]

    @property
    def time_metric(self) -> Metric | None:
        return next((metric for metric in self.metrics if metric in ("device", "host")), None)

    @property
    def step_counts(self) -> tuple[int, int]:
        """What each side's totals are divided by: 1 unless both have steps."""
        first, second = (
            0 if s.selection.window else len(steps(s.profile, s.selection.device))
            for s in self.sides
        )
        return (first, second) if first and second else (1, 1)

    def over_steps(self, side: Side) -> Side:
        """The side, limited to its steps if totals are per step."""
        known = steps(side.profile, side.selection.device)
        if side.selection.window or not all(
            steps(s.profile, s.selection.device) for s in self.sides
        ):
            return side
        return side._replace(
            selection=replace(side.selection, window=(known[0].start, known[-1].end))
        )

    @cached_property
    def time_change(self) -> TimeChange:
        return TimeChange.of(self.sides)

    def headlines(self) -> list[str]:
        """The peak and the step. The step leads where it changed by the larger share."""
        old, new = self.before.peak_bytes, self.after.peak_bytes
        step, split = self.time_change.step_sentence(), self.time_change.split_sentence()
        time = [": ".join(filter(None, (step, split)))] if step or split else []
        if old is None or new is None:
            return [*time, "no memory to compare"]
        peak = f"peak {units.size(old)} → {units.size(new)} ({units.signed_size(new - old)})"
        leads = split and _moved(*self.time_change.step_ns) > _moved(old, new)
        return [*time, peak] if leads else [peak, *time]

    def beside(self) -> dict[str, int | None]:
        """The JSON fields beside the rows."""
        return {
            "before_peak_bytes": self.before.peak_bytes,
            "after_peak_bytes": self.after.peak_bytes,
            "before_step_ns": self.time_change.step_ns[0],
            "after_step_ns": self.time_change.step_ns[1],
        }

    def notes(self) -> list[str]:
        notes = list(dict.fromkeys(note for side in self.sides for note in side.profile.notes))
        memories = [side.profile.timeline(side.selection.device) for side in self.sides]
        if None in (self.before.peak_bytes, self.after.peak_bytes):
            notes.append("Memory is not compared: both profiles need it.")
        elif self.before.selection.window == self.after.selection.window:
            old, new = (
                moment(s.profile, memory, s.selection.cursor) if memory else ""
                for s, memory in zip(self.sides, memories)
            )
            if old != new and old and new:
                notes.append(f"The peaks fall at different moments: {old}; and {new}.")
        if self.time_change.is_per_step and self.time_change.runs_behind:
            notes.append("Where the device took longer for a step than the host, its time counts.")
        if self.time_metric:
            extent = "per step" if self.over_steps(self.before).selection.window else "in all"
            notes.append(f"Times are self {self.time_metric} time, {extent}.")
        return notes


def _moved(old: int | None, new: int | None) -> float:
    return abs(new - old) / max(old, new) if old and new else 0.0


def _named(frames: list[Frame], kind: str, frame: Ints, amount: Ints) -> Amounts:
    totals, found = sum_by(frame[frame >= 0], amount[frame >= 0], len(frames)), Amounts()
    for at in np.flatnonzero(totals).tolist():
        found[kind, frames[at].label] += int(totals[at])
    return found


def _site_frames(profile: Profile) -> Ints:
    return profile.stacks.frame[profile.stacks.site]


def _bytes(side: Side, frames: list[Frame]) -> Amounts:
    held = holdings(*side)
    found = _named(frames, "site", _site_frames(side.profile)[held.stack], held.size)
    found.update(_named(frames, "operator", operator_frames(side.profile)[held.stack], held.size))
    return found


def _time(side: Side, frames: list[Frame], metric: Metric) -> Amounts:
    profile, selection = side
    stack, spent = stack_totals(profile, selection, metric)
    has_python = (profile.stacks.kind == Kind.PYTHON).any()
    site = _site_frames(profile)[stack]
    found = _named(
        frames, "site", site if has_python else site[:0], spent if has_python else spent[:0]
    )
    table = operators(profile, replace(selection, cursor=0), groupings(profile)[0])
    key = f"self_{metric}_ns" if main_measure(profile).endswith("_ns") else "self_host_ns"
    for name, time in zip(table.values("name"), table.values(key)):
        found["operator", name] += time or 0
    return found


class _Measure(NamedTuple):
    """Bytes or time: each side's amounts, and those of some of its steps."""

    totals: Sequence[Amounts] = (Amounts(), Amounts())
    by_step: Sequence[Sequence[Amounts]] = ()
    divisors: tuple[int, int] = (1, 1)

    @property
    def is_known(self) -> bool:
        return bool(self.by_step)

    def before_and_after(self, key: Key) -> tuple[int, int]:
        old, new = (round(Fraction(each[key], by)) for each, by in zip(self.totals, self.divisors))
        return old, new

    def spreads(self, key: Key) -> list[int]:
        """On each side, how much the amount varies from step to step."""
        values = ([step[key] for step in steps] for steps in self.by_step)
        return [max(each, default=0) - min(each, default=0) for each in values] or [0]


def _memory_measure(compared: Comparison) -> _Measure:
    if any(side.peak_bytes is None for side in compared.sides):
        return _Measure()
    sides = list(zip(compared.sides, compared.frames))
    by_step = [[_bytes(step, frames) for step in side.each_step()] for side, frames in sides]
    return _Measure([_bytes(side, frames) for side, frames in sides], by_step)


def _time_measure(compared: Comparison) -> _Measure:
    if (metric := compared.time_metric) is None:
        return _Measure()
    sides = list(zip(compared.sides, compared.frames))
    totals = [_time(compared.over_steps(side), frames, metric) for side, frames in sides]
    by_step = [[_time(step, frames, metric) for step in side.each_step()] for side, frames in sides]
    return _Measure(totals, by_step, compared.step_counts)


def _status(key: Key, held: _Measure, spent: _Measure) -> str | None:
    (old, new), (old_ns, new_ns) = held.before_and_after(key), spent.before_and_after(key)
    if not (old or old_ns):
        return "new"
    if not (new or new_ns):
        return "gone"
    # For bytes the steadier side counts: a leak's own growth must not pass for its noise.
    is_noise = abs(new - old) <= min(held.spreads(key)) and abs(new_ns - old_ns) <= max(
        spent.spreads(key)
    )
    return "noise" if is_noise else None


def _figures(measure: _Measure, key: Key, unit: str) -> dict[str, int | None]:
    old, new = measure.before_and_after(key)
    figures = {f"delta_{unit}": new - old, f"before_{unit}": old, f"after_{unit}": new}
    return dict(figures) if measure.is_known else dict.fromkeys(figures)


def _prominence(row: dict[str, Any]) -> tuple[bool, bool, int, int]:
    """Sites whose memory changed, then such operators, then the rest; each by its change."""
    change_bytes, change_ns = abs(row["delta_bytes"] or 0), abs(row["delta_ns"] or 0)
    return change_bytes > 0, change_bytes > 0 and row["kind"] == "site", change_bytes, change_ns


_COLUMNS = (
    ("delta_bytes", "Change", Unit.SIGNED_BYTES),
    ("delta_ns", "Time", Unit.SIGNED_NS),
    ("before_bytes", "Before", Unit.BYTES),
    ("after_bytes", "After", Unit.BYTES),
    ("before_ns", "Time before", Unit.NS),
    ("after_ns", "Time after", Unit.NS),
    ("kind", "Kind", Unit.TEXT),
    ("name", "Name", Unit.TEXT),
    ("status", "Status", Unit.TEXT),
)


def changes(compared: Comparison) -> Table:
    """A row per site and per operator that changed. The sites' bytes add up to the change in peak."""
    held, spent, rows = _memory_measure(compared), _time_measure(compared), []
    for key in dict.fromkeys(key for amounts in (*held.totals, *spent.totals) for key in amounts):
        figures = _figures(held, key, "bytes") | _figures(spent, key, "ns")
        if figures["delta_bytes"] or figures["delta_ns"]:
            rows.append(
                {**figures, "kind": key[0], "name": key[1], "status": _status(key, held, spent)}
            )
    rows.sort(key=_prominence, reverse=True)
    links = {"quiet": ints(row["status"] == "noise" for row in rows)}
    values = [[row[key] for key, _, _ in _COLUMNS] for row in rows]
    notes = () if rows else ("Nothing changed.",)
    return Table.of_rows(_COLUMNS, values, notes=notes, beside=compared.beside(), links=links)


def changes_by(compared: Comparison, by: DiffBy) -> Table:
    if by == "site":
        return changes(compared)
    return replace(compared.time_change.table(), beside=compared.beside())


@remembered
def changed_tree(compared: Comparison, grouping: Grouping, metric: Metric) -> Tree:
    """Both trees merged, with the signed change on every node."""
    layers, values = [], []
    for side, frames, count in zip(compared.sides, compared.frames, compared.step_counts):
        part = tree(*(side if metric == "live" else compared.over_steps(side)), grouping, metric)
        nodes = part.preorder()
        layers.append(Layer(part.skeleton, nodes, dict(zip(side.profile.stacks.frames, frames))))
        values.append(part.self_value[nodes] // (1 if metric == "live" else count))
    form, leaves = overlaid(layers, grouping)
    stacks = form.nodes
    old, new = (sum_by(leaf, value, len(stacks)) for leaf, value in zip(leaves, values))
    moved = np.flatnonzero(old != new)
    unit = Unit.SIGNED_NS if part.unit == Unit.NS else Unit.SIGNED_BYTES
    delta = (new - old)[moved]
    result = weigh(form, moved, delta, np.full(len(moved), UNKNOWN), "Change", unit, 0)
    ends = (forest.roll_up(stacks.parent, stacks.levels, own) for own in (old, new))
    more = tuple(
        (title.lower(), title, part.unit, total) for title, total in zip(("Before", "After"), ends)
    )
    return replace(result, more=more, notes=() if len(moved) else ("Nothing changed.",))
