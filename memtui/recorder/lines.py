"""Marks each line of the user's code as it starts. The profiler alone knows only each `def`."""

import sys
from types import FrameType
from typing import Any

import torch

from .code import is_torchs, is_users

MARK = "memtui-line "
_MOST_MARKS = 400_000


class LineTracer:
    """`places` has the function and the line that each mark's number stands for."""

    def __init__(self) -> None:
        self.places: list[tuple[str, int]] = []
        self.is_cut_short = False
        self._event = torch._C._profiler._RecordFunctionFast
        self._marks: dict[tuple[str, int], str] = {}
        self._left = _MOST_MARKS
        # The same objects every time, so that they can be recognised again.
        self._call_tracer, self._line_tracer = self._on_call, self._on_line

    def start(self) -> None:
        if sys.gettrace() is not None:
            raise RuntimeError("a debugger or a coverage tool is tracing already")
        for frame in _running_frames():
            if _is_traced(frame):
                frame.f_trace = self._line_tracer
        sys.settrace(self._call_tracer)

    def stop(self) -> None:
        if sys.gettrace() is self._call_tracer:
            sys.settrace(None)
        for frame in _running_frames():
            if frame.f_trace is self._line_tracer:
                frame.f_trace = None

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        return self._line_tracer if _is_traced(frame) else None

    def _on_line(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "line":
            self._left -= 1
            if self._left < 0:  # a loop in pure Python
                self.end_all_lines()
                return None
            self._mark(frame.f_code.co_name, frame.f_lineno)
        return self._line_tracer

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


def _running_frames() -> list[FrameType]:
    frames, frame = [], sys._getframe().f_back
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames


def _is_traced(frame: FrameType) -> bool:
    """The user's code, and the models of libraries."""
    code = frame.f_code
    file = code.co_filename
    return is_users(file) or (code.co_name == "forward" and not is_torchs(file))
