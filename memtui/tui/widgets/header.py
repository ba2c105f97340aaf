"""The first two lines: what this is, and what is wrong or what has been selected."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from memtui.analysis.overview import Overview, overview
from memtui.analysis.selecting.selection import Selection
from memtui.analysis.table import Unit
from memtui.analysis.tree.skeleton import Grouping
from memtui.analysis.tree.values import default_metric, tree
from memtui.model import units
from memtui.model.memory import Axis
from memtui.model.profile import Profile
from memtui.model.stacks import ROOT
from memtui.model.text import basename, plural
from memtui.report.emptiness import is_after_the_end
from memtui.report.layout.cells import cell
from memtui.report.layout.lines import Line, cells, joined, shorten, spread, width_of
from memtui.tui.queries import Query
from memtui.tui.view_state import ViewState
from memtui.tui.widgets.canvas import Canvas


class Facts(NamedTuple):
    overview: Overview
    matched: str


def _facts(profile: Profile, selection: Selection) -> Facts:
    matched = ""
    if selection.filter is not None:
        kept = tree(profile, selection, Grouping(), default_metric(profile, selection.device))
        unit = kept.unit if kept.whole else Unit.COUNT
        matched = f"{cell(int(kept.value[ROOT]), unit)} of {cell(kept.whole, unit)}"
    return Facts(overview(profile, selection.device), matched)


class Header(Canvas):
    def __init__(self, view: ViewState, what_if: Callable[[], Line], findings_digit: int) -> None:
        super().__init__("header")
        self.view, self._what_if, self._findings_digit = view, what_if, findings_digit
        self.facts = Facts(Overview(), "")

    def question(self) -> Query[Facts]:
        selection = self.view.selection
        wanted = replace(selection, focus=None) if selection.filter else Selection(selection.device)
        return Query(_facts, (self.view.profile, wanted))

    def accept(self, answer: Facts) -> None:
        self.facts = answer

    def lines(self, width: int, height: int) -> list[Line]:
        if outcome := self._what_if():
            return [self._title(width), spread(outcome[:1], outcome[1:], width)]
        return [self._title(width), self._narrowing(width) or self._verdict(width)]

    def _title(self, width: int) -> Line:
        profile = self.view.profile
        length = units.duration(profile.time_range[1]) if profile.time_range else ""
        rank = "" if profile.rank is None else f"rank {profile.rank}"
        notes: Line = [(f"? {plural(len(profile.notes), 'note')} ", "dim")] if profile.notes else []
        parts = [
            (profile.producer, ""),
            (rank, ""),
            (self.view.selection.device or "", "key"),
            (self.facts.overview.peak or length, "title"),
        ]
        name = basename(profile.name.rstrip("/")) or profile.name
        while (
            len(parts) > 2
            and width_of(joined(parts)) + min(cells(name), 16) + width_of(notes) + 6 > width
        ):
            del parts[0]
        room = max(10, width - width_of(joined(parts)) - width_of(notes) - 6)
        return spread([(" ", ""), *joined([(shorten(name, room), "title"), *parts])], notes, width)

    def _verdict(self, width: int) -> Line:
        known = self.facts.overview
        if not (found := known.findings):
            growth = (known.growth, "fine" if known.is_sound else "dim")
            return spread([(" ", ""), *joined([growth, (known.highlight, "dim")])], [], width)
        style = found[0].severity.label
        others = f"+{len(found) - 1} in pane {self._findings_digit} "
        more: Line = [(others, "dim")] if len(found) > 1 else []
        return spread([(f" ! {found[0].headline}", style)], more, width)

    def _narrowing(self, width: int) -> Line:
        """The filter, the window and the breadcrumb, if there are any."""
        view, selection = self.view, self.view.selection
        parts = []
        if selection.filter is not None:
            parts.append((f"/{selection.filter.text} matches {self.facts.matched}", "warning"))
        if step := view.chosen_step:
            parts.append((f"step {step.number}", "window"))
        elif is_after_the_end(view.profile, selection):
            parts.append(("the window is after the recording's end", "warning"))
        elif selection.window is not None and not view.is_in_spike:
            memory = view.memory
            show = units.duration if memory is None or memory.axis == Axis.TIME else str
            low, high = selection.window[0], min(selection.window[1], view.whole[1])
            parts.append((f"window {show(low)} to {show(high)}", "window"))
        if view.trail:
            trail = " › ".join(["all"] * (not view.is_in_spike) + [c.label for c in view.trail])
            parts.append((shorten(trail, max(12, width - width_of(joined(parts)) - 16)), "python"))
        return (
            spread([(" ", ""), *joined(parts)], [("Esc ", "key"), ("back ", "dim")], width)
            if parts
            else []
        )
