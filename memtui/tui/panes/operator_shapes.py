"""Makes room for the shapes in a table of operators by shape or by call."""

from dataclasses import replace
from itertools import groupby
from typing import Any

from memtui.analysis.table import Column, Labels, Lazy, Table, Unit
from memtui.report.layout.cells import cell
from memtui.report.layout.grid import Grid, shown_columns
from memtui.report.layout.lines import Line, cells, crop, wrapped

_FEWEST_TO_COUNT = 3
_SAMPLE_ROWS = 120
_ROOMY_WIDTH = 110
_FULL_LINES = 2
_FEWEST_NUMBERS = 2


def brief_shapes(value: Any) -> str:
    """A shape that comes three times or more in a row is counted, as in `[8,64]×3`."""
    words = []
    for shape, run in groupby(cell(value, Unit.SHAPES).split()):
        count = len(list(run))
        words += [f"{shape}×{count}"] if count >= _FEWEST_TO_COUNT else [shape] * count
    return " ".join(words)


def lists_shapes(table: Table) -> bool:
    return any(map(brief_shapes, table.values("input_shapes", 0, _SAMPLE_ROWS)))


def shapes_grid(table: Table, width: int, scroll: int, is_one_operator: bool) -> Grid:
    """The name of a single operator is above the curve already, so its shapes take that column."""

    def shown(column: Column) -> Column:
        data = column.data
        if column.key == "name" and is_one_operator:
            return column._replace(shown=False)
        if column.key != "input_shapes" or not isinstance(data, Labels):
            return column
        texts = Lazy(lambda at: brief_shapes(data.values[at]), len(data.values))
        return column._replace(unit=Unit.TEXT, data=Labels(data.index, texts))

    table = replace(table, columns=tuple(map(shown, table.columns)))
    if is_one_operator:
        return Grid(table, width, scroll, _widest(table))
    grid = Grid(table, width, scroll)
    is_cramped = not scroll and width < _ROOMY_WIDTH and cuts_shapes(grid)
    return _with_fewer_numbers(table, width) if is_cramped else grid


def _with_fewer_numbers(table: Table, width: int) -> Grid:
    """Names and shapes both need room. The other numbers are a scroll to the right away."""
    later = [column.key for column in shown_columns(table) if column.unit.is_number][
        _FEWEST_NUMBERS:
    ]
    columns = (each._replace(shown=False) if each.key in later else each for each in table.columns)
    grid = Grid(replace(table, columns=tuple(columns)), width)
    grid.left_out += len(later)
    return grid


def _widest(table: Table) -> int:
    texts = ("Inputs▼", *table.values("input_shapes", 0, _SAMPLE_ROWS))
    return max(cells(text or "") for text in texts) + 1


def cuts_shapes(grid: Grid) -> bool:
    room = sum(slot.width for slot in grid.slots if slot.column.key == "input_shapes")
    return _widest(grid.table) - 1 > room


def shapes_in_full(value: Any, width: int) -> list[Line]:
    """Always as many lines, so that the rows above stay where they are."""
    label = " Inputs "
    texts = [line[0][0] for line in wrapped(brief_shapes(value), width - len(label) - 1)]
    texts += [""] * _FULL_LINES
    kept = [*texts[: _FULL_LINES - 1], " ".join(texts[_FULL_LINES - 1 :]).rstrip()]
    return [
        crop([(" " * len(label) if at else label, "dim"), (text, "title")], width)
        for at, text in enumerate(kept)
    ]
