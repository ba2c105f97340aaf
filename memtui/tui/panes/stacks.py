"""The stack tree."""

from dataclasses import replace

import numpy as np

from memtui.analysis.selecting.selection import Selection
from memtui.analysis.summary import cursor_words
from memtui.analysis.tree.skeleton import Grouping, Skeleton, TreeBy
from memtui.analysis.tree.values import Metric, Tree, default_metric, metrics, tree
from memtui.model.frames import Frame, Kind
from memtui.model.profile import Profile
from memtui.model.stacks import ROOT
from memtui.tui.panes.base import Sort, in_order
from memtui.tui.panes.tree import TreePane
from memtui.tui.queries import Question
from memtui.tui.view_state import ViewState


def _tree(
    profile: Profile, selection: Selection, grouping: Grouping, metric: Metric, sort: Sort
) -> Tree:
    return in_order(tree(profile, selection, grouping, metric), sort)


class StacksPane(TreePane):
    title = "Stacks"

    def __init__(self, view: ViewState) -> None:
        super().__init__()
        self.view = view
        self.metric = default_metric(view.profile, view.selection.device)

    def question(self) -> Question:
        profile, selection = self.view.profile, self.view.selection
        if self.metric == "live":
            selection = replace(selection, window=None)
        else:
            selection = replace(selection, cursor=0)
        return (_tree, profile, selection, self.grouping, self.metric, self.sort)

    def metric_words(self) -> str:
        view, memory = self.view, self.view.memory
        if self.metric != "live" or memory is None:
            return super().metric_words()
        return f"live {cursor_words(view.profile, memory, view.selection.cursor)}"

    def metric_choices(self) -> list[Metric]:
        return metrics(self.view.profile, self.view.selection.device)

    def grouping_choices(self) -> list[TreeBy]:
        choices: list[TreeBy] = ["path", "name"]
        if (self.view.profile.stacks.kind == Kind.MODULE).any():
            choices.append("module")
        return [*choices, "category"] if self.metric == "live" else choices

    def highlight(self) -> Question | None:
        if self.rows is None or self.node == ROOT:
            return None
        return (Skeleton.focus, self.rows.tree.skeleton, int(self.rows.heads[self.row]))

    def frames(self) -> list[Frame]:
        if self.rows is None or self.node == ROOT:
            return []
        stacks = self.rows.tree.skeleton.focus(self.node).stacks
        assert stacks is not None
        return self.view.profile.stacks.unwind(int(np.argmax(stacks)))

    def do_open(self) -> None:
        rows, node, before = self.rows, self.node, self.zoomed
        if rows is None or node == rows.root:
            return
        skeleton = rows.tree.skeleton

        def undo() -> None:
            self.zoomed = before
            if self.rows is not None and self.rows.tree.skeleton is skeleton:
                self.lay_out(rows.tree, node)

        focus = skeleton.focus(node)
        self.view.enter(focus.label, focus, undo)
        self.zoomed = skeleton, node
        self._set_open([node], True, node)
