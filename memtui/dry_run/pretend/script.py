"""Where the script stands."""

import os
import sys
import threading
from collections.abc import Iterator
from traceback import walk_tb
from types import FrameType, TracebackType

from memtui.recorder.safety import is_recorders, is_torchs, is_users


def frames() -> Iterator[FrameType]:
    """This thread's frames without ours, innermost first. Autograd's own thread may have none."""
    return _outwards(sys._getframe())


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        if not is_recorders(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def frames_with_the_waiting() -> list[FrameType]:
    """With the frames of the main thread too, if that may be waiting for this one's backward pass."""
    found, main = list(frames()), threading.main_thread().ident
    if main != threading.get_ident() and not any(f.f_code.co_name == "_bootstrap" for f in found):
        found += _outwards(sys._current_frames().get(main or 0))
    return found


def caller() -> FrameType | None:
    """The innermost frame outside torch and numpy."""
    return next((f for f in frames_with_the_waiting() if not _computes(f.f_code.co_filename)), None)


def users_frame() -> FrameType | None:
    return next((f for f in frames_with_the_waiting() if is_users(f.f_code.co_filename)), None)


def _computes(file: str) -> bool:
    return is_torchs(file) or (not is_users(file) and f"{os.sep}numpy{os.sep}" in file)


def line_of(frame: FrameType) -> str:
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def place(traceback: TracebackType | None = None) -> str:
    """The user's own line, after the library's line that it called if there is one."""
    stack = list(walk_tb(traceback))[::-1] or [(f, f.f_lineno) for f in frames_with_the_waiting()]
    files = ((frame.f_code.co_filename, line) for frame, line in stack)
    lines = [(file, line) for file, line in files if not (_computes(file) or is_recorders(file))]
    own = next((each for each in lines if is_users(each[0])), None)
    named = dict.fromkeys(filter(None, [*lines[:1], own]))
    return (
        ", called from ".join(f"{os.path.basename(f)}:{n}" for f, n in named) or "an unknown line"
    )
