"""A tree as folded stacks, which flamegraph.pl and speedscope read: `outer;inner 1024`."""

import re
from collections.abc import Iterator

from memtui.analysis.tree.values import Tree
from memtui.model.columns import Ints, sum_by
from memtui.model.stacks import ROOT
from memtui.model.text import clean, plural

# flamegraph.pl would read a number that ends a name as a second value.
_BEFORE_A_LAST_NUMBER = re.compile(r"\s+(?=\d+(\.\d*)?$)")


def _name(label: str) -> str:
    return _BEFORE_A_LAST_NUMBER.sub("_", clean(label).replace(";", ",").strip()) or "(no name)"


def _own_values(tree: Tree) -> Ints:
    """A node's self value, and all of any children that `--depth` or `--top` has cut off."""
    parent = tree.skeleton.nodes.parent[tree.present]
    return tree.value - sum_by(parent, tree.value[tree.present], len(tree.value))


def folded(tree: Tree) -> Iterator[str]:
    """A line for each stack with a value of its own. They add up to the root."""
    own, skeleton = _own_values(tree), tree.skeleton
    names: list[str] = []
    for node in tree.preorder():
        name = _name(skeleton.label(node))
        if node != ROOT:
            names[int(skeleton.depth[node]) - 1 :] = [name]
        if own[node]:
            yield f"{';'.join(names) or name} {own[node]}\n"


def folded_notes(tree: Tree) -> list[str]:
    if negative := (_own_values(tree)[tree.present] < 0).sum():
        return [f"Flame graphs cannot draw the negative value of {plural(negative, 'stack')}."]
    return []
