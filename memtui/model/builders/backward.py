"""Charges each backward operator to the module that ran its forward one."""

from typing import NamedTuple

import numpy as np

from memtui.model import forest
from memtui.model.builders.nesting import Nest
from memtui.model.columns import Indexes, Ints, distinct_pairs, ints, lookup, take
from memtui.model.frames import Kind
from memtui.model.stacks import StackBuilder


class BackwardLinks(NamedTuple):
    """Moments inside forward operators, and the matching moments inside backward ones."""

    forward_thread: Indexes
    forward_time: Ints
    backward_thread: Indexes
    backward_time: Ints


def charged_frames(
    builder: StackBuilder, tree: Nest, frame: Indexes, kind: Ints, links: BackwardLinks
) -> tuple[Indexes, Indexes]:
    """The backward operators among the nodes of `tree`, and for each a frame with `charged_to`.

    `frame` and `kind` have a value per node.
    """
    is_module = kind == Kind.MODULE
    if not is_module.any():
        return ints(), ints()
    modules = np.flatnonzero(is_module)
    module_of = forest.nearest(tree.parent, is_module)

    # A module is called many times. Its calls share one path, such as `Net_0.Linear_2`.
    outer = lookup(modules, take(module_of, tree.parent[modules]))
    paths, path = forest.Trie(), np.zeros(len(modules), np.int32)
    for level in forest.levels(outer):
        path[level] = paths.extend(take(path, outer[level], 0), frame[modules[level]])
    path_parent, path_frame = paths.arrays()

    forward = tree.innermost(links.forward_thread, links.forward_time)
    charged = take(path, lookup(modules, take(module_of, forward)), 0)
    backward = tree.innermost(links.backward_thread, links.backward_time)
    backward = take(forest.outermost(tree.parent, kind == Kind.OPERATOR), backward)
    is_linked = (charged > 0) & (backward >= 0)
    nodes = backward[is_linked]

    frames, variants = list(builder.frames), []
    pairs, which = distinct_pairs(charged[is_linked], frame[nodes])
    for module, own in pairs:
        names = (frames[path_frame[node]].name for node in forest.path_to(path_parent, module))
        variants.append(builder.frame(frames[own]._replace(charged_to=tuple(names))))
    return nodes, ints(variants)[which]
