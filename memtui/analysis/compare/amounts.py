"""One side of a comparison, totalled by site and operator, by category or by module."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from memtui.analysis.compare.spelling import Spelling
from memtui.analysis.memory.live import categories_at, holdings
from memtui.analysis.memory.places import charges
from memtui.analysis.naming.modules import modules
from memtui.analysis.naming.sites import operator_frames
from memtui.analysis.operators.table import groupings, main_measure, operators
from memtui.analysis.selecting.selection import Selection
from memtui.analysis.tree.work import Metric, stack_totals
from memtui.model.columns import Ints, sum_by
from memtui.model.frames import Frame, Kind

By = Literal["site", "category", "module"]
"""By site, operators have rows too."""
Key = tuple[str, str]
"""A row's kind and name."""
Amounts = Counter[Key]


def _named(frames: Sequence[Frame], kind: str, frame: Ints, amount: Ints) -> Amounts:
    totals, found = sum_by(frame[frame >= 0], amount[frame >= 0], len(frames)), Amounts()
    for at in np.flatnonzero(totals).tolist():
        found[kind, frames[at].label] += int(totals[at])
    return found


def live_bytes(spelling: Spelling, selection: Selection, by: By) -> Amounts:
    """At the cursor. Sites, categories and modules each add up to the curve; operators need not."""
    profile, frames = spelling.profile, spelling.frames
    if by == "category":
        sizes = categories_at(profile, selection)
        return Amounts({("category", name): size for name, size in sizes.items()})
    if by == "module":
        return _live_by_module(spelling, selection)
    held = holdings(profile, selection)
    found = _named(frames, "site", spelling.site[held.stack], held.size)
    found.update(_named(frames, "operator", operator_frames(profile)[held.stack], held.size))
    return found


def _live_by_module(spelling: Spelling, selection: Selection) -> Amounts:
    profile, found = spelling.profile, Amounts()
    if (memory := profile.timeline(selection.device)) is None:
        return found
    _, module, size = charges(profile, memory, holdings(profile, selection))
    known = modules(profile)
    totals = sum_by(module, size, len(known.tree))
    for node in np.flatnonzero(totals).tolist():
        found["module", spelling.module_path(known.path(node))] += int(totals[node])
    return found


def self_time(spelling: Spelling, selection: Selection, by: By, metric: Metric) -> Amounts:
    """In the window. Time has no categories."""
    profile, found = spelling.profile, Amounts()
    if by == "site" and (profile.stacks.kind == Kind.PYTHON).any():
        stack, spent = stack_totals(profile, selection, metric)
        found = _named(spelling.frames, "site", spelling.site[stack], spent)
    grouping = "module" if by == "module" else groupings(profile)[0]
    table = operators(profile, replace(selection, cursor=0), grouping)
    key = f"self_{metric}_ns" if main_measure(profile).endswith("_ns") else "self_host_ns"
    for name, time in zip(table.values("name"), table.values(key)):
        row = ("module", spelling.module_path(name)) if by == "module" else ("operator", name)
        found[row] += time or 0
    return found
