"""The one widget that draws. It takes styled lines, so no text is ever read as markup."""

from collections.abc import Callable

from rich.segment import Segment
from rich.style import Style
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from memtui.model.text import clean
from memtui.report.lines import Line, crop, to_ascii
from memtui.tui import theme


class Canvas(Widget):
    """Repaints only the lines that changed, which keeps a key press cheap over a slow link."""

    ALLOW_SELECT = False

    def __init__(self, id: str | None = None, classes: str | None = None) -> None:
        super().__init__(id=id, classes=classes)
        self._shown: list[Line] = []

    def lines(self, width: int, height: int) -> list[Line]:
        """What to draw. Subclasses override this, and call `redraw` when it would change."""
        raise NotImplementedError

    def redraw(self) -> None:
        width, height = self.size
        if width <= 0 or height <= 0:
            return
        before, self._shown = self._shown, self.lines(width, height)
        for y in range(min(height, max(len(before), len(self._shown)))):
            if before[y : y + 1] != self._shown[y : y + 1]:
                self.refresh(Region(0, y, width, 1))

    def on_resize(self) -> None:
        self.redraw()

    def render_line(self, y: int) -> Strip:
        line = self._shown[y] if y < len(self._shown) else []
        plain = self.app.has_class("ascii")
        merged: list[Segment] = []
        for text, names in line:
            if plain or theme.is_colourless():
                text = theme.without_colour(text, names)
            text = to_ascii(clean(text)) if plain else clean(text)
            style = theme.style(names)
            # Blanks look the same in any colour, so they need no escape sequence of their own.
            blends = merged and text.isspace() and not (_fills(style) or _fills(merged[-1].style))
            if blends or (merged and merged[-1].style == style):
                merged[-1] = Segment(merged[-1].text + text, merged[-1].style)
            elif text:
                merged.append(Segment(text, style))
        return Strip(merged).adjust_cell_length(self.size.width, theme.style(""))


def _fills(style: Style | None) -> bool:
    return style is not None and bool(style.reverse or style.bgcolor)


class Bar(Canvas):
    """A few lines whose content comes from a function of the width."""

    def __init__(self, id: str, content: Callable[[int], list[Line]]) -> None:
        super().__init__(id)
        self._content = content

    def lines(self, width: int, height: int) -> list[Line]:
        return [crop(line, width) for line in self._content(width)]
