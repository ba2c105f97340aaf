"""The module that each stack is charged to. Backward goes to the module that ran forward."""

from typing import NamedTuple

import numpy as np

from memtui.analysis.memo import remembered
from memtui.model import forest
from memtui.model.columns import Ints, take
from memtui.model.frames import Frame, Kind
from memtui.model.profile import Profile
from memtui.model.stacks import UNATTRIBUTED, StackBuilder, Stacks

NO_MODULE = Frame("(no module)", Kind.GROUP)


class Modules(NamedTuple):
    tree: Stacks
    """The modules as stacks of their own."""
    of_stack: Ints
    have_full_names: bool

    def path(self, node: int) -> str:
        names = [frame.name or frame.type for frame in self.tree.unwind(node)]
        return ".".join(names[-1:] if self.have_full_names else names)


@remembered
def modules(profile: Profile) -> Modules:
    stacks, builder = profile.stacks, StackBuilder()
    decides = stacks.where(lambda frame: frame.kind == Kind.MODULE or bool(frame.charged_to))
    decider = forest.nearest(stacks.parent, decides)
    above = take(decider, stacks.parent)
    type_of = {frame.name: frame.type for frame in stacks.frames if frame.kind == Kind.MODULE}

    def module(name: str, type_name: str) -> Frame:
        return Frame(name, Kind.MODULE, type=type_name)

    node = np.zeros(len(stacks) + 1, np.int64)  # the last entry answers for "no decider"
    for stack in np.flatnonzero(decides).tolist():
        frame = stacks.frame_of(stack)
        if frame.charged_to:
            node[stack] = builder.add(module(n, type_of.get(n, "")) for n in frame.charged_to)
        else:
            node[stack] = builder.add([module(frame.name, frame.type)], int(node[above[stack]]))
    of_stack = np.where(decider < 0, builder.add([NO_MODULE]), node[decider])
    of_stack[1 : UNATTRIBUTED + 1] = np.arange(1, UNATTRIBUTED + 1)
    return Modules(builder.build(), of_stack, profile.truth is not None)
