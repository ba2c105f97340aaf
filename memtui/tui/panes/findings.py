"""The findings, each with its evidence, and then the notes on the file."""

from typing import NamedTuple

from memtui.analysis.findings.detectors import findings, unanswered
from memtui.analysis.findings.finding import Finding
from memtui.analysis.selecting.selection import Focus
from memtui.analysis.table import Table, Unit
from memtui.model.errors import Error
from memtui.model.profile import Profile
from memtui.report.layout.lines import Line, pad, wrapped
from memtui.tui.panes.base import ProfilePane
from memtui.tui.panes.host import ProfileHost
from memtui.tui.queries import Query

_COLUMNS = [(key, key.title(), Unit.TEXT) for key in ("kind", "device", "site", "text")]


class _Answer(NamedTuple):
    found: tuple[Finding, ...]
    remarks: tuple[str, ...]


def _answer(profile: Profile, device: str | None) -> _Answer:
    return _Answer(findings(profile), unanswered(profile, device))


def _focus(finding: Finding) -> Focus | None:
    return finding.target.selection.focus


class FindingsPane(ProfilePane):
    title = "Findings"
    hints = (("Enter", "show its blocks"), ("t", "details"), ("y", "copy"))

    def __init__(self, host: ProfileHost) -> None:
        super().__init__(host)
        self.found: tuple[Finding, ...] = ()
        self._remarks: tuple[str, ...] = ()

    def question(self) -> Query[_Answer]:
        return Query(_answer, (self.view.profile, self.view.selection.device))

    def accept(self, answer: _Answer) -> None:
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

    def highlight(self) -> Query[Focus | None] | None:
        if not self.found or self.found[self.row].device != self.view.selection.device:
            return None
        return Query(_focus, (self.found[self.row],))

    def _sortable(self) -> tuple[list[str], int]:
        raise Error("Findings are listed gravest first.")

    def do_open(self) -> None:
        if self.found:
            self.host.show_finding(self.found[self.row])
