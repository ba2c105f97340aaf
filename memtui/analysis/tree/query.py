"""The stack tree, by the options of `memtui tree`."""

from memtui.analysis.selecting.selection import Selection
from memtui.analysis.tree.skeleton import Grouping, TreeBy
from memtui.analysis.tree.values import Tree, default_metric, tree
from memtui.analysis.tree.work import Metric
from memtui.model.profile import Profile


def stack_tree(
    profile: Profile,
    selection: Selection,
    by: TreeBy,
    metric: Metric | None,
    invert: bool,
    all_frames: bool,
) -> Tree:
    metric = metric or default_metric(profile, selection.device)
    return tree(profile, selection, Grouping(by, invert, all_frames), metric)
