"""The findings, each with its evidence and remedies, and then the notes on the file."""

from collections.abc import Iterator
from typing import NamedTuple

from memtui.analysis.findings.detectors import findings, unanswered
from memtui.analysis.findings.finding import Finding
from memtui.analysis.findings.leaks import in_brief
from memtui.analysis.selecting.selection import Focus
from memtui.analysis.table import Table, Unit
from memtui.model.errors import Error
from memtui.model.profile import Profile
from memtui.report.layout.lines import Line, Span, cells, pad, wrapped
from memtui.tui.panes.base import ProfilePane
from memtui.tui.panes.host import ProfileHost
from memtui.tui.queries import Query

_OTHERS_IN_SIGHT = 2
"""So many other findings keep a line, however long the highlighted one is."""
_COLUMNS = [(key, key.title(), Unit.TEXT) for key in ("kind", "device", "site", "text")]


class _Answer(NamedTuple):
    found: tuple[Finding, ...]
    remarks: tuple[str, ...]
    all_clear: Line


def _answer(profile: Profile, device: str | None) -> _Answer:
    found, (words, is_sound) = findings(profile), in_brief(profile, device)
    if is_sound:
        all_clear = [
            (f" {words}." if found else f" {words}, and nothing else was found wrong.", "fine")
        ]
    else:
        all_clear = [] if found else [(" No finding, but not everything could be checked.", "")]
    return _Answer(found, unanswered(profile, device), all_clear)


def _focus(finding: Finding) -> Focus | None:
    return finding.target.selection.focus


def _marked(mark: Span, text: str, style: str, width: int) -> list[Line]:
    """Wrapped text that hangs beside a mark."""
    blank = (" " * cells(mark[0]), "")
    lines = wrapped(text, width - len(blank[0]), style)
    return [[blank if at else mark, *line] for at, line in enumerate(lines)]


def _explanation(finding: Finding, width: int) -> Iterator[Line]:
    """What to change comes first: a short screen may not have room for all the evidence."""
    for remedy in finding.remedies:
        yield from _marked(("   → ", "key"), remedy.text, "remedy", width)
    for sentence in finding.evidence:
        yield from wrapped(sentence, width, indent="   ")


def _cut(lines: list[Line], room: int) -> list[Line]:
    if len(lines) <= max(room, 2):
        return lines
    return [
        *lines[: max(room, 2) - 1],
        [("   … ", "dim"), ("t", "key"), (" shows the rest", "dim")],
    ]


class FindingsPane(ProfilePane):
    def __init__(self, host: ProfileHost) -> None:
        super().__init__(host)
        self.found: tuple[Finding, ...] = ()
        self._remarks: tuple[str, ...] = ()
        self._all_clear: Line = []
        self._row_of_line: list[int] = []
        """For each line on screen, down to the notes, the finding that it is part of."""

    def question(self) -> Query[_Answer]:
        return Query(_answer, (self.view.profile, self.view.selection.device))

    def accept(self, answer: _Answer) -> None:
        self.found, self._remarks, self._all_clear = answer
        self.table = Table.of_rows(
            _COLUMNS, [(f.kind, f.device, f.site, f.text) for f in self.found]
        )

    def key_hints(self) -> tuple[tuple[str, str], ...]:
        return (("Enter", "show it"), ("t", "details"), ("y", "copy")) if self.found else ()

    def heading(self, width: int) -> list[Line]:
        return []

    def lines(self, width: int, height: int) -> list[Line]:
        """Every headline, with the highlighted finding explained below its own."""
        if self.table is None:
            return []
        lines: list[Line] = []
        rows: list[int] = []
        scrolled, is_several = 0, len({finding.device for finding in self.found}) > 1
        for row, finding in enumerate(self.found):
            whose = f"{finding.device}: " if is_several and finding.device else ""
            own = wrapped(f"! {whose}{finding.headline}", width - 1, finding.severity.label, " ")
            if row == self.row:
                own = [self.highlighted(pad(line, width)) for line in own]
                room = height - len(own) - min(len(self.found) - 1, _OTHERS_IN_SIGHT)
                own += _cut(list(_explanation(finding, width - 1)), room)
                # Far enough to show its end, but never past its headline.
                scrolled = max(0, len(lines) - max(0, height - len(own)))
            lines += own
            rows += [row] * len(own)
        self._row_of_line = rows[scrolled:]
        if self._all_clear:
            lines += [[], self._all_clear]
        for note in (*self._remarks, *self.view.profile.notes):
            lines += [[], *wrapped(note, width - 1, "dim", " ")]
        return lines[scrolled:]

    def row_at(self, y: int) -> int | None:
        return self._row_of_line[y] if y < len(self._row_of_line) else None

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
