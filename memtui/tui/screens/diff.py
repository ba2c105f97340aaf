"""The explorer of a diff: signed changes, in the same tree and table."""

from collections.abc import Callable, Sequence
from pathlib import Path

from textual.widget import Widget

from memtui.analysis.compare.diff import Comparison, changed_tree, changes, changes_by
from memtui.analysis.selecting.filters import Filter
from memtui.analysis.table import Table
from memtui.analysis.tree.skeleton import Grouping, TreeBy
from memtui.analysis.tree.values import Metric, Tree
from memtui.model import forest
from memtui.model.text import basename
from memtui.report.layout.lines import Line, cells, joined, shorten
from memtui.tui.panes.base import Pane, RowStack, Sort, in_order
from memtui.tui.panes.deck import Deck
from memtui.tui.panes.host import Host
from memtui.tui.panes.tree import TreePane
from memtui.tui.queries import Query
from memtui.tui.screens.paned import PanedScreen
from memtui.tui.widgets.canvas import Bar

_GROUPINGS: list[TreeBy] = ["path", "name", "module"]


def _tree(compared: Comparison, grouping: Grouping, metric: Metric, sort: Sort) -> Tree:
    return in_order(changed_tree(compared, grouping, metric), sort)


def _table(compared: Comparison, sort: Sort) -> Table:
    return in_order(changes(compared), sort)


class _StacksPane(TreePane):
    title = "Stacks"

    def __init__(self, host: Host, compared: Comparison) -> None:
        super().__init__(host)
        self.compared = compared
        self.metric = next(iter(compared.metrics), self.metric)

    def question(self) -> Query[Tree]:
        return Query(_tree, (self.compared, self.grouping, self.metric, self.sort))

    def metric_choices(self) -> list[Metric]:
        return self.compared.metrics

    def grouping_choices(self) -> list[TreeBy]:
        return _GROUPINGS

    def metric_words(self) -> str:
        return "change in " + (
            "bytes live at the peak" if self.metric == "live" else super().metric_words()
        )

    def stack(self) -> RowStack:
        if self.rows is None:
            return RowStack()
        skeleton = self.rows.tree.skeleton
        merged = [
            skeleton.frames(node) for node in forest.path_to(skeleton.nodes.parent, self.node)
        ]
        frames = [each[0] for each in merged]
        which = "one frame for each merged row" if any(len(each) > 1 for each in merged) else ""
        if skeleton.is_inverted:  # the row's own frame is the outermost that is known
            return RowStack(frames[::-1], which, max(0, len(frames) - 1))
        return RowStack(frames, which)

    def do_open(self) -> None:
        self.do_toggle()


class _ChangesPane(Pane):
    title = "Changes"
    hints = (("s", "sort"), ("/", "filter"), ("H L", "columns"), ("t", "details"))

    def __init__(self, host: Host, compared: Comparison) -> None:
        super().__init__(host)
        self.compared = compared

    def question(self) -> Query[Table]:
        return Query(_table, (self.compared, self.sort))

    def caption(self) -> str:
        return "by site and operator"

    def detail(self) -> Line:
        status = {"noise": "within the spread from step to step"}.get(
            self.value("status"), self.value("status")
        )
        return joined(
            [(self.value("name"), "title"), (self.value("kind"), "dim"), (status or "", "dim")]
        )


def _times(compared: Comparison, sort: Sort) -> Table:
    return in_order(changes_by(compared, "time"), sort)


class _TimePane(Pane):
    title = "Time"
    hints = (("s", "sort"), ("w", "write"))

    def __init__(self, host: Host, compared: Comparison) -> None:
        super().__init__(host)
        self.compared = compared

    def question(self) -> Query[Table]:
        return Query(_times, (self.compared, self.sort))

    def caption(self) -> str:
        return "per step" if self.compared.time_change.is_per_step else "in all"


class DiffScreen(PanedScreen[Pane]):
    def __init__(
        self, compared: Comparison, paths: Sequence[Path], leave: Callable[[], object] | None = None
    ) -> None:
        self._tree, self._table = _StacksPane(self, compared), _ChangesPane(self, compared)
        super().__init__(Deck[Pane].of(self._tree, self._table, _TimePane(self, compared)), paths)
        self.format_name, self._leave = compared.after.profile.format, leave
        self._notes, self._headlines = compared.notes(), compared.headlines()

    def top(self) -> Sequence[Widget]:
        return [Bar("header", self._header)]

    def _header(self, width: int) -> list[Line]:
        compared, wanted = self._tree.compared, self.get_filter()
        names = " → ".join(side.label(basename(side.profile.name)) for side in compared.sides)
        headline, _, why = self._headlines[0].partition(": ")
        first = joined(
            [(shorten(names, max(20, width - cells(headline) - 5)), "title"), (headline, "warning")]
        )
        second = (" ".join(self._notes[-2:]), "dim")
        if wanted:
            second = (f"/{wanted.text}", "warning")
        elif compared.time_change.split_sentence():
            second = (" · ".join(filter(None, (why, *self._headlines[1:]))), "")
        return [[(" ", ""), *first], [(" ", ""), second]]

    def notes(self) -> Sequence[str]:
        return self._notes

    def get_filter(self) -> Filter | None:
        return self._tree.compared.after.selection.filter

    def set_filter(self, wanted: Filter | None) -> None:
        self._tree.compared = self._table.compared = self._tree.compared.filtered(wanted)

    def do_back(self) -> None:
        if self.get_filter() is not None:
            self.set_filter(None)
        elif self._leave:
            self._leave()
