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
from memtui.tui.panes.tree import OutlinePane
from memtui.tui.queries import Question
from memtui.tui.view_state import Navigator


def _tree(
    profile: Profile, selection: Selection, grouping: Grouping, metric: Metric, sort: Sort
) -> Tree:
    return in_order(tree(profile, selection, grouping, metric), sort)


class StacksPane(OutlinePane):
    name_shown = "Stacks"

    def __init__(self, navigator: Navigator) -> None:
        super().__init__()
        self.navigator = navigator
        self.metric = default_metric(navigator.profile, navigator.selection.device)

    def question(self) -> Question:
        profile, selection = self.navigator.profile, self.navigator.selection
        if self.metric == "live":
            selection = replace(selection, window=None)
        else:
            selection = replace(selection, cursor=0)
        return (_tree, profile, selection, self.grouping, self.metric, self.sort)

    def metric_words(self) -> str:
        nav, memory = self.navigator, self.navigator.memory
        if self.metric != "live" or memory is None:
            return super().metric_words()
        return f"live {cursor_words(nav.profile, memory, nav.selection.cursor)}"

    def metric_choices(self) -> list[Metric]:
        return metrics(self.navigator.profile, self.navigator.selection.device)

    def grouping_choices(self) -> list[TreeBy]:
        choices: list[TreeBy] = ["path", "name"]
        if (self.navigator.profile.stacks.kind == Kind.MODULE).any():
            choices.append("module")
        return [*choices, "category"] if self.metric == "live" else choices

    def highlight(self) -> Question | None:
        if self.outline is None or self.node == ROOT:
            return None
        return (Skeleton.focus, self.outline.tree.skeleton, int(self.outline.heads[self.row]))

    def frames(self) -> list[Frame]:
        if self.outline is None or self.node == ROOT:
            return []
        stacks = self.outline.tree.skeleton.focus(self.node).stacks
        assert stacks is not None
        return self.navigator.profile.stacks.unwind(int(np.argmax(stacks)))

    def do_open(self) -> None:
        outline, node, before = self.outline, self.node, self.zoomed
        if outline is None or node == outline.root:
            return
        skeleton = outline.tree.skeleton

        def undo() -> None:
            self.zoomed = before
            if self.outline is not None and self.outline.tree.skeleton is skeleton:
                self.lay_out(outline.tree, node)

        focus = skeleton.focus(node)
        self.navigator.enter(focus.label, focus, undo)
        self.zoomed = skeleton, node
        self._set_open([node], True, node)
