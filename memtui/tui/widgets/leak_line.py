"""The line at the head of a diff that says which run leaks."""

from memtui.analysis.compare.leaking import Leaking, Run, leaking
from memtui.report.layout.lines import Line, crop
from memtui.tui.queries import Query
from memtui.tui.widgets.canvas import Canvas


class LeakLine(Canvas):
    def __init__(self, before: Run, after: Run) -> None:
        super().__init__("leak-line")
        self._runs, self._found = (before, after), Leaking("…")
        self.styles.height = 1

    def question(self) -> Query[Leaking]:
        return Query(leaking, self._runs)

    def accept(self, answer: Leaking) -> None:
        self._found = answer

    def lines(self, width: int, height: int) -> list[Line]:
        style = "warning" if self._found.is_found else "dim"
        return [crop([(" ", ""), (self._found.sentence, style)], width)]
