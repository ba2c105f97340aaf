"""A tree as rows: chains folded into one row, and only the open branches listed."""

from dataclasses import replace
from itertools import groupby

import numpy as np

from memtui.analysis.table import Table
from memtui.analysis.tree.values import Tree
from memtui.model import forest
from memtui.model.columns import Ints, Mask
from memtui.model.frames import Frame, Kind, Origin
from memtui.model.stacks import ROOT
from memtui.model.text import basename
from memtui.report.layout.lines import Line, cells, head, shorten, width_of

_FOLDS_FROM = 0.98
"""An only child joins its parent's row if it has this much of the parent's value."""
_SHORTEST_END = 10
_LINK = " › "


def frame_style(frame: Frame) -> str:
    if frame.kind in (Kind.PYTHON, Kind.NATIVE) and frame.origin != Origin.USER:
        return "library" if frame.origin == Origin.LIBRARY else "dim"
    return frame.kind.name.lower()


class TreeRows:
    """Row i is the chain from `heads[i]` down to its tail. It is open if that tail is."""

    def __init__(self, tree: Tree, is_open: Mask | None = None, root: int = ROOT) -> None:
        self.tree, self.root = tree, root
        parent = tree.skeleton.nodes.parent
        only = tree.present[tree.branches[parent[tree.present]] == 1]
        only = only[np.abs(tree.value[only]) >= _FOLDS_FROM * np.abs(tree.value[parent[only]])]
        below = np.full(len(parent), -1)
        below[parent[only]] = only if tree.skeleton.folds else -1
        below[root] = -1
        self._tail = forest.nearest(below, below < 0)
        self._open = np.zeros(len(parent), bool)
        self._open[parent[tree.present]] = (
            True if is_open is None else is_open[parent[tree.present]]
        )
        self.heads, self.indents = self._list_rows()

    def _list_rows(self) -> tuple[Ints, Ints]:
        runs: list[tuple[Ints, int]] = []
        waiting = [(np.array([self.root]), 0)]
        while waiting:
            heads, indent = waiting.pop()
            opened = np.flatnonzero(self._open[self._tail[heads]])
            cut = int(opened[0]) + 1 if len(opened) else len(heads)
            runs.append((heads[:cut], indent))
            if len(opened):
                children = self.tree.children(int(self._tail[heads[cut - 1]]))
                waiting += [(heads[cut:], indent), (children, indent + 1)]
        indents = np.repeat([indent for _, indent in runs], [len(heads) for heads, _ in runs])
        return np.concatenate([heads for heads, _ in runs]), indents

    def __len__(self) -> int:
        return len(self.heads)

    def tail(self, row: int) -> int:
        return int(self._tail[self.heads[row]])

    def chain(self, row: int) -> list[int]:
        nodes = [self.tail(row)]
        while nodes[-1] != self.heads[row]:
            nodes.append(int(self.tree.skeleton.nodes.parent[nodes[-1]]))
        return nodes[::-1]

    def has_children(self, row: int) -> bool:
        return bool(self.tree.branches[self.tail(row)])

    def is_open(self, row: int) -> bool:
        return bool(self._open[self.tail(row)])

    def row_of(self, node: int) -> int:
        """The row that holds a node, or else its closest ancestor that has a row."""
        row_at = np.full(len(self._tail), -1)
        row_at[self.heads] = np.arange(len(self.heads))
        while node >= 0 and row_at[node] < 0:
            node = int(self.tree.skeleton.nodes.parent[node])
        return int(row_at[node]) if node >= 0 else 0

    def table(self) -> Table:
        """A row's self value is what its children leave of it."""
        tree, tails = self.tree, self._tail[self.heads]
        own = tree.value[self.heads] - tree.value[tails] + tree.self_value[tails]
        table = tree.table(self.heads)
        columns = (c._replace(data=own) if c.key == "self_value" else c for c in table.columns)
        return replace(table, columns=tuple(columns))

    def _frame(self, node: int) -> Frame:
        """An operator named `net/conv/Conv2D` need not repeat the modules that it is shown in."""
        nodes = self.tree.skeleton.nodes
        frame, above = nodes.frame_of(node), nodes.frame_of(max(0, int(nodes.parent[node])))
        if frame.kind == Kind.OPERATOR and above.kind == Kind.MODULE and above.name:
            for separator in "/.":
                _, found, own = frame.name.rpartition(above.name + separator)
                if found and separator not in own:
                    return frame._replace(name=own)
        return frame

    def name(self, row: int, width: int) -> Line:
        indent = int(self.indents[row]) * (2 if width >= 70 else 1)
        margin = " " * indent
        if indent > width // 3:  # too deep to indent: say how deep
            margin = f"{self.indents[row]} ".rjust(width // 3)
        marker = "▾ " if self.is_open(row) else "▸ " if self.has_children(row) else "  "
        frames = [self._frame(node) for node in self.chain(row)]
        return [(margin, "dim"), (marker, "dim"), *_chain(frames, width - len(margin) - 2)]


def _chain(frames: list[Frame], width: int) -> Line:
    """As much of a chain as fits: its end, the user's innermost line, its module, its start.

    A Python frame gives up its function's name before it gives up its place.
    """
    runs = [(frame, sum(1 for _ in run)) for frame, run in groupby(frames)]
    last = len(runs) - 1

    def spellings(at: int) -> list[str]:
        frame, count = runs[at]
        times = f" ×{count}" if count > 1 else ""
        place = [basename(frame.path) + times] if frame.kind == Kind.PYTHON and frame.file else []
        return [frame.label + times, *place]

    def fits(texts: dict[int, str]) -> bool:
        links = len(texts) - 1 + (0 not in texts)
        return sum(map(cells, texts.values())) + len(_LINK) * links <= width

    def innermost(style: str) -> list[int]:
        return [at for at, (frame, _) in enumerate(runs) if frame_style(frame) == style][-1:]

    kept = {last: spellings(last)[0]}
    for at in innermost("python"):  # the user's line is worth shortening an operator's name for
        whole = {at: spellings(at)[0]}
        if runs[last][0].kind != Kind.PYTHON and fits(
            {last: head(kept[last], _SHORTEST_END), **whole}
        ):
            kept |= whole
    for at in (*innermost("python"), *innermost("module"), 0, *range(last, max(-1, last - 40), -1)):
        if at not in kept:
            ends = spellings(last) if len(kept) == 1 else [kept[last]]
            trials = ({**kept, last: end, at: text} for end in ends for text in spellings(at))
            kept = next(filter(fits, trials), kept)
    line: Line = []
    previous = -1
    for at, text in sorted(kept.items()):
        if at:
            link = _LINK if at == previous + 1 else " … "
            line.append((link if line else link.lstrip(), "dim"))
        line.append((shorten(text, width - width_of(line)), frame_style(runs[at][0])))
        previous = at
    return line
