"""Which module of one profile is which of another, where a trace only numbers them by class.

`Linear_14` is the fifteenth `Linear` that ran, so one more layer above it changes its name.
"""

from collections import defaultdict, deque

import numpy as np

from memtui.model import forest
from memtui.model.columns import distinct_pairs, take
from memtui.model.frames import Kind
from memtui.model.stacks import Stacks

_TOP = ""
"""The parent of the outermost modules."""


def _number(name: str, type_name: str) -> int | None:
    prefix, _, digits = name.rpartition("_")
    return int(digits) if prefix == type_name and digits.isdecimal() and len(digits) < 10 else None


def _children(stacks: Stacks) -> defaultdict[str, dict[str, list[str]]]:
    """For each module, the numbered ones that it calls, by class and in order of number.

    One that has several callers belongs to the first.
    """
    is_module = stacks.kind == Kind.MODULE
    nodes = np.flatnonzero(is_module)
    above = take(stacks.frame, take(forest.nearest(stacks.parent, is_module), stacks.parent[nodes]))
    pairs, which = distinct_pairs(above + 1, stacks.frame[nodes])
    places: dict[str, tuple[int, str, str]] = {}
    for at in np.argsort(np.unique(which, return_index=True)[1]).tolist():
        caller, own = pairs[at][0] - 1, stacks.frames[pairs[at][1]]
        if (number := _number(own.name, own.type)) is not None:
            parent = _TOP if caller < 0 else stacks.frames[caller].name
            places.setdefault(own.name, (number, parent, own.type))
    found: defaultdict[str, dict[str, list[str]]] = defaultdict(dict)
    for name, (_, parent, type_name) in sorted(places.items(), key=lambda item: item[1]):
        found[parent].setdefault(type_name, []).append(name)
    return found


def renumbered_modules(before: Stacks, after: Stacks) -> dict[str, str]:
    """The names that change: the nth module of a class in one parent is the nth in its match."""
    old, new = _children(before), _children(after)
    names: dict[str, str] = {}
    waiting = deque([(_TOP, _TOP)])
    while waiting:
        old_parent, new_parent = waiting.popleft()
        for type_name, own in old[old_parent].items():
            others = new[new_parent].get(type_name, [])
            waiting += zip(own, others)
            names |= zip(own, others)
            names |= {name: f"{name} (before)" for name in own[len(others) :] if name in others}
    return {name: other for name, other in names.items() if name != other}
