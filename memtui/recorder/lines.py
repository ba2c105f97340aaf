"""Marks each line of the user's code as it starts. The profiler alone knows only each `def`."""

from types import FrameType

import torch

from .code import is_torchs, is_users
from .tracing import Tracer

MARK = "memtui-line "
_MOST_MARKS = 400_000


class LineTracer(Tracer):
    """`places` has the function and the line that each mark's number stands for."""

    def __init__(self) -> None:
        super().__init__()
        self.places: list[tuple[str, int]] = []
        self.is_cut_short = False
        self._event = torch._C._profiler._RecordFunctionFast
        self._marks: dict[tuple[str, int], str] = {}
        self._left = _MOST_MARKS

    def follows(self, frame: FrameType) -> bool:
        """The user's code, and the models of libraries."""
        code = frame.f_code
        file = code.co_filename
        return is_users(file) or (code.co_name == "forward" and not is_torchs(file))

    def saw(self, frame: FrameType, event: str) -> None:
        if event == "line":
            self._left -= 1
            if self._left < 0:  # a loop in pure Python
                self.end_all_lines()
            else:
                self._mark(frame.f_code.co_name, frame.f_lineno)

    def end_all_lines(self) -> None:
        """From here on no line is known, and none may be taken to go on."""
        self.is_cut_short = True
        self._mark("", 0)
        self.stop()

    def _mark(self, function: str, line: int | None) -> None:
        place = function, line or 0
        if (name := self._marks.get(place)) is None:
            name = self._marks[place] = f"{MARK}{len(self.places)}"
            self.places.append(place)
        with self._event(name):
            pass
