"""What the recorder's uses of `sys.settrace` share, and noticing a large import."""

import ctypes
import inspect
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

_COPIES_VARIABLES = sys.version_info < (3, 11)


class Tracer:
    """A subclass says which frames to follow, and what to do at their events."""

    def __init__(self) -> None:
        # The same objects every time, so that they can be recognised again.
        self._call_tracer, self._frame_tracer = self._on_call, self._on_event

    def follows(self, frame: FrameType) -> bool:
        raise NotImplementedError

    def saw(self, frame: FrameType, event: str) -> None:
        raise NotImplementedError

    @property
    def is_on(self) -> bool:
        return sys.gettrace() is self._call_tracer

    def start(self) -> None:
        if sys.gettrace() is not None:
            raise RuntimeError("a debugger or a coverage tool is tracing already")
        for frame in running_frames():
            if self.follows(frame):
                frame.f_trace = self._frame_tracer
        sys.settrace(self._call_tracer)

    def stop(self) -> None:
        if self.is_on:
            sys.settrace(None)
        for frame in running_frames():
            if frame.f_trace is self._frame_tracer:
                frame.f_trace = None

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        tracer = self._frame_tracer if self.follows(frame) else None
        if _COPIES_VARIABLES and frame.f_code.co_flags & inspect.CO_GENERATOR:
            return _Sweeper.answer(frame, tracer)
        return tracer

    def _on_event(self, frame: FrameType, event: str, _: Any) -> Any:
        self.saw(frame, event)
        tracer = self._frame_tracer if self.is_on else None
        if _COPIES_VARIABLES and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            return _Sweeper.answer(frame, tracer)
        return tracer


class _Sweeper:
    """Empties the copy of a frame's variables that Python 3.10 makes for a tracer.

    The copy would keep a step's tensors alive. Python writes it back into the frame when the tracer
    returns, and only then replaces the frame's tracer: so this takes that place, and acts as it ends.
    """

    def __init__(self, frame: FrameType, tracer: Any) -> None:
        self._frame, self._tracer = frame, tracer

    @classmethod
    def answer(cls, frame: FrameType, tracer: Any) -> object:
        frame.f_trace = cls(frame, tracer)  # type: ignore[assignment]
        return tracer or id  # None would replace nothing

    def __del__(self) -> None:
        frame = self._frame
        if sys._getframe().f_back is frame:  # or an interrupt has ended this one too early
            frame.f_trace = self._tracer
            drop_the_copy_of_variables(frame)


def drop_the_copy_of_variables(frame: FrameType) -> None:
    """Before Python 3.13, `f_locals` leaves a copy in the frame, which keeps the values alive.

    It stays if the program has it too, from `locals()`. No tracer may be about to write it back.
    """
    copy, code = frame.f_locals, frame.f_code
    if sys.version_info < (3, 13) and sys.getrefcount(copy) <= 3:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            copy.pop(name, None)
        # With nothing to write back, this only stops the line tracer from filling it again.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def is_tracing(frame: FrameType | None) -> bool:
    """Whether a frame runs inside a tracer of ours, where a profiler sees no call or return."""
    callbacks = (Tracer._on_call.__code__, Tracer._on_event.__code__)
    while frame is not None and frame.f_code not in callbacks:
        frame = frame.f_back
    return frame is not None


def frames_named(function: str) -> list[Any]:
    """The running calls of a function, the outermost first. It makes no call for a profiler to see."""
    frames: list[Any] = []
    frame = sys._getframe().f_back
    while frame is not None:
        if frame.f_code.co_name == function:
            frames = [frame, *frames]
        frame = frame.f_back
    return frames


def running_frames() -> list[FrameType]:
    """The calling thread's frames, the innermost first."""
    frames, frame = [], sys._getframe().f_back
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames


# Notices a large import. Tracing one costs gigabytes, and says nothing of a step.

_IMPORT = "_find_and_load"
_MOST_MODULES = 20
"""How many modules one import statement may load under the profiler."""


class _Import:
    """Stands in the tracer's field of an import's frame, and so ends when that frame does."""

    def __init__(self) -> None:
        self.modules = 0
        self.at_end: Callable[[], None] | None = None

    def __call__(self, *_: object) -> None:
        """As a tracer, it does nothing."""

    def __del__(self) -> None:
        if self.at_end is not None:
            self.at_end()


class ImportGuard:
    """An import finder that finds nothing, and only counts the modules that each import loads."""

    def __init__(self, began: Callable[[], None], ended: Callable[[], None]) -> None:
        self._began, self._ended = began, ended
        self._thread = self._earlier = 0
        """How many imports were running already: the training may be at a module's top level."""

    def install(self) -> None:
        self._thread, self._earlier = threading.get_ident(), len(frames_named(_IMPORT))
        sys.meta_path.insert(0, self)

    def remove(self) -> None:
        """Leave `sys.meta_path` by replacing the list, which the import system may be walking."""
        sys.meta_path = [each for each in sys.meta_path if each is not self]

    def find_spec(self, *_: object) -> None:
        if threading.get_ident() != self._thread:
            return
        if not (running := frames_named(_IMPORT)[self._earlier :]):
            return
        outermost = running[0]
        if not isinstance(outermost.f_trace, _Import):
            outermost.f_trace = _Import()
        outermost.f_trace.modules += 1
        if outermost.f_trace.modules == _MOST_MODULES:
            outermost.f_trace.at_end = self._ended
            self._began()
