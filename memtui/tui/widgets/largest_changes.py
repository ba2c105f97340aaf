"""The lines at the head of a diff that say what changed, each with the digit of its pane."""

from collections.abc import Callable, Mapping

from memtui.analysis.compare.changes import RowKind, changes_of
from memtui.analysis.compare.diff import REST_OF_PEAK, Comparison
from memtui.analysis.table import Unit
from memtui.report.layout.cells import cell
from memtui.report.layout.lines import Line, cells, shorten, width_of
from memtui.tui.queries import Query
from memtui.tui.widgets.canvas import Canvas

Change = tuple[str, str, bool]
"""An amount in words, whose it is, and whether it is growth."""

_TELLING_SHARE = 0.01
"""A smaller change, as a share of the largest, is left to the pane."""
_MOST = 6
_LABEL_WIDTH = 12


def _largest(compared: Comparison, kind: RowKind) -> list[Change]:
    """In memory, or in time if that leads or no memory changed.

    If a rank lags, only what takes it longer is listed: its shorter waits are just the symptom.
    """
    table, lag = changes_of(compared, kind), compared.lag
    named = ({**row, "name": name} for row, name in zip(table.rows(), table.shown_values("name")))
    rows = [row for row in named if row["status"] != "noise" and row["name"] != REST_OF_PEAK]
    measures = [("delta_bytes", Unit.SIGNED_BYTES), ("delta_ns", Unit.SIGNED_NS)]
    if lag is not None:
        rows = [row for row in rows if ((row["delta_ns"] or 0) > 0) == lag.is_second]
        measures = measures[1:]
    elif compared.time_leads:
        measures.reverse()
    for key, unit in measures:
        moved = [(row[key], row["name"]) for row in rows if row[key]]
        moved.sort(key=lambda each: abs(each[0]), reverse=True)
        if moved:
            least = _TELLING_SHARE * abs(moved[0][0])
            return [
                (cell(by, unit), name, by > 0) for by, name in moved[:_MOST] if abs(by) >= least
            ]
    return []


def _all_largest(compared: Comparison, kinds: tuple[RowKind, ...]) -> dict[RowKind, list[Change]]:
    return {kind: _largest(compared, kind) for kind in kinds}


class LargestChanges(Canvas):
    def __init__(self, compared: Callable[[], Comparison], digits: Mapping[RowKind, int]) -> None:
        super().__init__("largest-changes")
        self._compared, self._digits = compared, digits
        self._found: Mapping[RowKind, list[Change]] | None = None

    @property
    def line_count(self) -> int:
        return len(self._digits)

    def question(self) -> Query[dict[RowKind, list[Change]]]:
        return Query(_all_largest, (self._compared(), tuple(self._digits)))

    def accept(self, answer: dict[RowKind, list[Change]]) -> None:
        self._found = answer

    def lines(self, width: int, height: int) -> list[Line]:
        return [self._line(kind, width) for kind in self._digits]

    def _line(self, kind: RowKind, width: int) -> Line:
        line: Line = [(f" {self._digits[kind]} ", "key"), (f"by {kind}".ljust(_LABEL_WIDTH), "dim")]
        if self._found is None or not self._found[kind]:
            return [*line, ("…" if self._found is None else "nothing stands out", "dim")]
        for at, (amount, name, grew) in enumerate(self._found[kind]):
            room = width - width_of(line) - len(amount) - 2
            if at and cells(name) + 5 > room:
                return [*line, (" …", "dim")] if room + len(amount) > 0 else line
            line += [(" · " if at else "", "dim"), (amount, "grew" if grew else "shrank")]
            line.append((f" {shorten(name, max(1, room))}", ""))
        return line
