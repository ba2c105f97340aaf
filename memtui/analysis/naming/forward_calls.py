"""Modules in a file that has only lines of Python: each call of a `forward` stands for one."""

import numpy as np

from memtui.analysis.naming.code import having
from memtui.model import forest
from memtui.model.columns import Interner, Mask, take
from memtui.model.frames import Frame, Role
from memtui.model.stacks import Stacks
from memtui.model.text import basename


def forward_calls(stacks: Stacks) -> Mask:
    """The nodes at which a module's own code begins.

    Autograd functions and base classes have a `forward` too. Where the file shows the framework
    calling its modules, only what it calls is one.
    """
    is_forward, is_caller = having(stacks, Role.MODEL), having(stacks, Role.HOOK_CALLER)
    if not is_caller.any():
        return is_forward
    above = take(forest.nearest(stacks.parent, is_forward | is_caller), stacks.parent)
    return is_forward & take(is_caller, above, False)


def module_names(stacks: Stacks, is_call: Mask) -> dict[int, str]:
    """A name for each of those nodes: its class if that is known, else its file's.

    A file whose code calls itself holds several modules. Those are told apart by the first line
    that each is seen to run, as in `modeling_opt:252`.
    """
    nodes = np.flatnonzero(is_call).tolist()
    frames = [stacks.frame_of(node) for node in nodes]
    callers = take(forest.nearest(stacks.parent, is_call), stacks.parent[is_call]).tolist()
    calling = [stacks.frame_of(node) if node >= 0 else None for node in callers]
    shared = {f.file for f, outer in zip(frames, calling) if outer and outer.file == f.file}

    # One line calls one module, whichever of that module's lines is running.
    module = Interner[tuple[Frame | None, str]]().column(zip(calling, (f.file for f in frames)))
    first_line = np.full(len(nodes), np.iinfo(np.int64).max)
    np.minimum.at(first_line, module, [frame.line for frame in frames])

    def name(frame: Frame, line: int) -> str:
        stem = basename(frame.file).removesuffix(".py") or frame.name
        return frame.owner or (f"{stem}:{line}" if frame.file in shared else stem)

    return dict(zip(nodes, map(name, frames, first_line[module].tolist())))
