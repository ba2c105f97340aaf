"""The findings, each with its evidence, and then the notes on the file."""

from collections.abc import Callable

from memtui.analysis.findings.detectors import findings, unanswered
from memtui.analysis.findings.finding import Finding
from memtui.analysis.table import Table, Unit
from memtui.model.errors import Error
from memtui.model.profile import Profile
from memtui.report.layout.lines import Line, pad, wrapped
from memtui.tui.panes.base import Pane
from memtui.tui.queries import Question
from memtui.tui.view_state import ViewState

_COLUMNS = [(key, key.title(), Unit.TEXT) for key in ("kind", "device", "site", "text")]


def _answer(profile: Profile, device: str | None) -> tuple[tuple[Finding, ...], tuple[str, ...]]:
    return findings(profile), unanswered(profile, device)


class FindingsPane(Pane):
    title = "Findings"
    hints = (("Enter", "show its blocks"), ("t", "details"), ("y", "copy"))

    def __init__(self, view: ViewState, jump: Callable[[Finding], None]) -> None:
        super().__init__()
        self.view, self._jump = view, jump
        self.found: tuple[Finding, ...] = ()
        self._remarks: tuple[str, ...] = ()

    def question(self) -> Question:
        return (_answer, self.view.profile, self.view.selection.device)

    def accept(self, answer: tuple[tuple[Finding, ...], tuple[str, ...]]) -> None:
        self.found, self._remarks = answer
        self.table = Table.of_rows(
            _COLUMNS, [(f.kind, f.device, f.site, f.text) for f in self.found]
        )

    def heading(self, width: int) -> list[Line]:
        return []

    def lines(self, width: int, height: int) -> list[Line]:
        """Every headline, with the evidence of the highlighted one below it."""
        if self.table is None:
            return []
        lines: list[Line] = []
        for row, finding in enumerate(self.found):
            style = finding.severity.label
            headline = wrapped(f"! {finding.headline}", width - 1, style, " ")
            if row != self.row:
                lines += headline
                continue
            self.first_row = len(lines)
            lines += [self.highlighted(pad(line, width)) for line in headline]
            for sentence in finding.sentences:
                lines += wrapped(sentence, width - 1, indent="   ")
            self.first_row = max(0, min(self.first_row, len(lines) - height))
        if not self.found:
            lines += [[], [(" Nothing was found wrong.", "fine")]]
        for note in (*self._remarks, *self.view.profile.notes):
            lines += [[], *wrapped(note, width - 1, "dim", " ")]
        return lines[self.first_row :]

    def detail(self) -> Line:
        return [(self.found[self.row].text, "dim")]

    def highlight(self) -> Question | None:
        if not self.found or self.found[self.row].device != self.view.selection.device:
            return None
        return (getattr, self.found[self.row].target.selection, "focus")

    def _sortable(self) -> tuple[list[str], int]:
        raise Error("Findings are listed gravest first.")

    def do_open(self) -> None:
        if self.found:
            self._jump(self.found[self.row])
