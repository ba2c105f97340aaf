"""What the peak is made of, in bytes. It stays on screen, and is the key to the curve's colours."""

from memtui.analysis.memo import remembered
from memtui.analysis.memory.live import categories_at, inferred_at
from memtui.analysis.selecting.selection import Selection
from memtui.model.memory import Axis
from memtui.model.profile import Profile
from memtui.report.layout.lines import Line
from memtui.report.layout.makeup import Makeup, makeup_lines
from memtui.tui.queries import Query
from memtui.tui.view_state import ViewState
from memtui.tui.widgets.canvas import Canvas

_MOST_LINES = 2


@remembered
def _at_peak(profile: Profile, device: str | None) -> Makeup | None:
    if (memory := profile.timeline(device)) is None:
        return None
    selection = Selection(device, memory.peak)
    sizes = categories_at(profile, selection)
    if not sizes.keys() - {"unknown", "before_recording"}:
        return None
    title = "Live" if memory.axis == Axis.INSTANT else "Peak"
    return Makeup(title, sizes, inferred_at(profile, selection))


class MakeupLines(Canvas):
    def __init__(self, view: ViewState) -> None:
        super().__init__("makeup")
        self.view = view
        self._makeup: Makeup | None = None

    def question(self) -> Query[Makeup | None]:
        return Query(_at_peak, (self.view.profile, self.view.selection.device))

    def accept(self, answer: Makeup | None) -> None:
        self._makeup = answer
        self.fit(*self.app.size)

    def fit(self, width: int, height: int) -> None:
        self.styles.height = len(self.lines(width, _MOST_LINES if height >= 20 else 1))

    def lines(self, width: int, height: int) -> list[Line]:
        return makeup_lines(self._makeup, width, height) if self._makeup else []
