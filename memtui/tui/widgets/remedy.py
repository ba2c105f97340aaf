"""After a failure, the line below the header: what would have been enough."""

import re

from memtui.analysis.naming.refusals import fatal_refusal
from memtui.model.profile import Profile
from memtui.report.layout.lines import Line, cells, spread
from memtui.tui.queries import Query
from memtui.tui.widgets.canvas import Canvas


def failed_device(profile: Profile) -> str | None:
    return next((m.device for m in profile.timelines if m.ooms and fatal_refusal(profile, m)), None)


def _enough(profile: Profile, device: str) -> list[str]:
    from memtui.analysis.advice.remedies import enough_at_failure

    memory = profile.timeline(device)
    assert memory is not None
    return [change.title for change in enough_at_failure(profile, memory)]


class RemedyLine(Canvas):
    def __init__(self, profile: Profile, device: str, findings_digit: int) -> None:
        super().__init__("remedy")
        self._question, self._findings_digit = Query(_enough, (profile, device)), findings_digit
        self._titles: list[str] | None = None

    def question(self) -> Query[list[str]]:
        return self._question

    def accept(self, answer: list[str]) -> None:
        self._titles = answer

    def lines(self, width: int, height: int) -> list[Line]:
        if self._titles is None:
            return [[(" → Working out what would have been enough…", "dim")]]
        more: Line = [(f"pane {self._findings_digit} ", "dim")]
        if not self._titles:
            return [spread([(" → No one change is known to have been enough.", "")], more, width)]
        first, *others = (title[0].lower() + title[1:] for title in self._titles)
        words = f"Enough: {first}"
        for other in (re.sub(r"\w+_ALLOC_CONF=", "", title) for title in others):
            if cells(longer := f"{words}; or {other}") < width - 11:
                words = longer
        return [spread([(" → ", "key"), (words, "remedy")], more, width)]
