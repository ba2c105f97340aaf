"""Draws the memory curve in block characters. It starts at zero and never hides a spike."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from memtui.analysis.memory.curve import Sampled
from memtui.analysis.naming.steps import marks_of, steps
from memtui.analysis.selecting.selection import Window
from memtui.model import units
from memtui.model.columns import Ints
from memtui.model.memory import Axis, Category
from memtui.model.profile import Profile
from memtui.report.layout.lines import Line, Span

MARGIN = 10
"""The cells left of the curve, for its scale."""
_BLOCKS = " ▁▂▃▄▅▆▇█"

Band = tuple[str, Ints]
"""A style, and a value per column. Bands stack up from the bottom."""


def category_bands(by_category: Ints) -> list[Band]:
    """Where the file tells no category from another, the curve has one colour."""
    if not by_category[Category.STATIC :].any():
        return [("curve", by_category.sum(axis=0))]
    order = (*list(Category)[1:], Category.UNKNOWN)
    return [(each.label, by_category[each]) for each in order if by_category[each].any()]


@dataclass(frozen=True)
class Chart:
    profile: Profile
    device: str | None
    drawn: Sampled
    bands: Sequence[Band]
    cursor: int | None = None
    """A position."""
    window: Window | None = None

    def lines(self, height: int) -> list[Line]:
        """`height` rows of curve, and then the axis."""
        memory, drawn = self.profile.timeline(self.device), self.drawn
        tops = np.cumsum([np.maximum(values, 0) for _, values in self.bands], axis=0)
        ceiling, reserved = max(1, int(tops.max())), drawn.reserved
        if (
            reserved is not None and reserved.max() <= 1.6 * ceiling
        ):  # else it would flatten the curve
            ceiling = max(ceiling, int(reserved.max()))
        eighths = np.rint(tops * (8 * height / ceiling)).astype(np.int64)
        eighths = np.maximum(eighths, tops > 0)
        columns = [self._column(heights, height) for heights in eighths.T.tolist()]

        def overlay(column: int, row: int, mark: Span) -> None:
            if 0 <= column < len(columns) and 0 <= row < height and columns[column][row][0] == " ":
                columns[column][row] = mark

        for column, level in enumerate([] if reserved is None else reserved.tolist()):
            overlay(column, (level * height - 1) // ceiling, ("╌", "reserved"))
        for row in range(height if self.cursor is not None else 0):
            overlay(drawn.column_of(self.cursor or 0), row, ("│", "cursor-line"))
        for oom in memory.ooms if memory else ():
            if memory and 0 <= (at := drawn.column_of(int(memory.position[oom.point]))) < len(
                columns
            ):
                columns[at][-1] = ("X", "alarm")

        def scale(row: int) -> str:
            if row != height - 1 and (height < 8 or row != height // 2 - 1):
                return "│".rjust(MARGIN)
            level = ceiling * (row + 1) / height
            return f"{units.size(level) if memory else units.metric(round(level))}┤".rjust(MARGIN)

        rows = [
            [(scale(row), "dim"), *_merged([column[row] for column in columns])]
            for row in reversed(range(height))
        ]
        return [*rows, [("0┴".rjust(MARGIN), "dim"), *_merged(self._axis())]]

    def _column(self, tops: list[int], height: int) -> list[Span]:
        """A column's cells, from the bottom. A share may be thin, so it can have part of a cell."""
        column = []
        for floor in range(0, 8 * height, 8):
            filled = min(8, max(0, tops[-1] - floor))
            fills = (
                np.diff([0, *(min(filled, max(0, top - floor)) for top in tops)]).tolist()
                if filled
                else []
            )
            largest = sorted(range(len(fills)), key=lambda band: -fills[band])
            if not filled:
                column.append((" ", ""))
            elif filled < 8 or fills[largest[0]] == 8 or self.bands[-1][0] != "rest":
                column.append((_BLOCKS[filled], self.bands[largest[0]][0]))
            else:
                column.append((_BLOCKS[fills[0]], f"{self.bands[0][0]} on:rest"))
        return column

    def _axis(self) -> list[Span]:
        drawn = self.drawn
        axis: list[Span] = [("─", "dim")] * len(drawn)
        if self.window is not None:
            first, last = (drawn.column_of(end) for end in self.window)
            for column in range(max(0, first), min(len(drawn), last + 1)):
                axis[column] = ("━", "window")
        at = -1 if self.cursor is None else drawn.column_of(self.cursor)
        free_from = 0
        for column, name in self._labels():
            # A long name goes left of its tick if the edge or the cursor is on its right.
            is_blocked = column + len(name) >= len(drawn) or (
                len(name) > 3 and 0 < at - column <= len(name)
            )
            start, label = (column - len(name), f"{name}┴") if is_blocked else (column, f"┴{name}")
            if start >= free_from:
                axis[start : start + len(label)] = [(letter, "tick") for letter in label]
                free_from = start + len(label) + 1
        if 0 <= at < len(drawn):
            axis[at] = ("▲", "cursor")
        return axis

    def _labels(self) -> list[tuple[int, str]]:
        """Steps if there are any, else named moments, else positions."""
        drawn, memory = self.drawn, self.profile.timeline(self.device)
        known, marks = steps(self.profile, self.device), marks_of(self.profile, self.device)
        labels = [(step.start, f"{'step ' * (len(known) == 1)}{step.number}") for step in known]
        labels = labels or [
            (m.start, m.name) for m in marks if m.start == m.end and m.name.isascii()
        ]
        placed = [(drawn.column_of(position), text) for position, text in labels]
        placed = [(column, text) for column, text in placed if 0 <= column < len(drawn)]
        if len(placed) > 1:
            return placed
        in_time = memory is None or memory.axis == Axis.TIME
        for column in range(len(drawn) // 5, len(drawn) - 8, max(12, len(drawn) // 5)):
            position = int(drawn.edges[column])
            if all(not -10 < column - taken < len(text) + 3 for taken, text in placed[:1]):
                placed.append((column, units.duration(position) if in_time else str(position)))
        return sorted(placed)


def _merged(spans: list[Span]) -> Line:
    return [
        ("".join(text for text, _ in run), style)
        for style, run in groupby(spans, key=lambda span: span[1])
    ]
