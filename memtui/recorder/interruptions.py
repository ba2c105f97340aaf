"""Gets the main thread's attention: when time is up, and when the process is told to end."""

import _thread
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType

from .code import is_recorders

_TIME_IS_UP = signal.SIGURG
"""Only its handler is used. No real signal is sent, so no system call is interrupted."""


class Interruptions:
    """The profiler belongs to the thread that started it, and Python runs handlers on that one."""

    def __init__(self, time_is_up: Callable[[], None], terminated: Callable[[], None]) -> None:
        self._time_is_up, self._terminated = time_is_up, terminated
        self._handlers = {_TIME_IS_UP: self._on_time, signal.SIGTERM: self._on_termination}
        self._cancelled = threading.Event()

    def install(self) -> None:
        for number, handler in self._handlers.items():
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, handler)

    def remove(self) -> None:
        """A handler in Python cannot end a process that hangs in C, so none stays needlessly."""
        self._cancel()
        for number in self._handlers:
            if self._is_ours(number):
                signal.signal(number, signal.SIG_DFL)

    def allow(self, seconds: float) -> None:
        self._cancel()
        self._cancelled = threading.Event()
        # Unlike a `Timer`, it is not among the threads that a script can list and wait for.
        _thread.start_new_thread(self._ring_after, (seconds, self._cancelled))

    def _is_ours(self, number: signal.Signals) -> bool:
        return bool(signal.getsignal(number) == self._handlers[number])

    def _cancel(self) -> None:
        self._cancelled.set()

    def _ring_after(self, seconds: float, cancelled: threading.Event) -> None:
        if not cancelled.wait(seconds) and self._is_ours(_TIME_IS_UP):
            _thread.interrupt_main(_TIME_IS_UP)

    def _on_time(self, number: int, frame: FrameType | None) -> None:
        if frame is not None and is_recorders(frame.f_code.co_filename):
            self.allow(0.1)
        else:
            self._time_is_up()

    def _on_termination(self, number: int, frame: FrameType | None) -> None:
        """A handler of the script's may call the one that it replaced. It then decides the rest."""
        is_fatal = self._is_ours(signal.SIGTERM)
        self._terminated()
        if is_fatal:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.kill(os.getpid(), signal.SIGTERM)
