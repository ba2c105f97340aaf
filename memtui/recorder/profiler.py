"""PyTorch's profiler: quiet, for the allocator's sake, or in full."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.autograd import profiler

from .safety import costing, lose


@contextmanager
def _without_logging() -> Iterator[None]:
    """Kineto writes to stderr as it starts and stops. It reads this variable once."""
    is_ours = "KINETO_LOG_LEVEL" not in os.environ
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    try:
        yield
    finally:
        if is_ours:
            del os.environ["KINETO_LOG_LEVEL"]


@contextmanager
def _without_stderr() -> Iterator[None]:
    """For one instant's warning from C++, which no setting switches off alone."""
    theirs = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(theirs, 2)
        os.close(theirs)


def _has_a_profiler() -> bool:
    monitoring: Any = getattr(sys, "monitoring", None)  # which cProfile uses from Python 3.12 on
    tool = monitoring and monitoring.get_tool(monitoring.PROFILER_ID)
    return sys.getprofile() is not None or tool == "cProfile"


class Profiler:
    """The CPU's allocator reports the free of a block only if some profiler saw it made.

    So a quiet one runs from the start, and the level is right when the detailed one takes over.
    """

    is_starting = False
    """Tells ours from one that the script starts."""

    def __init__(self, detailed: bool) -> None:
        self.detailed = detailed
        on_device = {"use_device": "cuda"} if detailed and torch.cuda.is_initialized() else {}
        is_profiled = detailed and _has_a_profiler()
        if is_profiled:  # Python has room for only one profiler
            lose("Python's stacks", "the script runs a profiler of its own, such as cProfile")
        self._profile = profiler.profile(
            use_kineto=True,
            profile_memory=True,
            with_stack=detailed and not is_profiled,
            record_shapes=detailed,
            **on_device,
        )
        Profiler.is_starting = True
        try:
            with _without_logging():
                self._profile.__enter__()
        finally:
            Profiler.is_starting = False
        if not detailed and hasattr(self._profile, "toggle_collection_dynamic"):
            with costing("A cheap wait for the first step"), _without_stderr():
                self._profile.toggle_collection_dynamic(False, [profiler.ProfilerActivity.CPU])

    def stop(self) -> None:
        mark("memtui-end 0")
        theirs: Any = sys.getprofile()
        self._profile.__exit__(None, None, None)
        if sys.getprofile() is None and callable(theirs):  # the script set it meanwhile
            sys.setprofile(theirs)

    def export(self, path: str) -> None:
        self._profile.kineto_results.save(path)

    def module_ids(self) -> dict[str, int]:
        """The `id` of the module behind each of the trace's names, such as `Linear_3`.

        Only a module's name is read: a function's may point into code that has been freed.
        """
        found: dict[str, int] = {}
        python_call = torch._C._profiler._EventType.PyCall
        todo = list(self._profile.kineto_results.experimental_event_tree())
        while todo:
            event = todo.pop()
            if event.tag == python_call and (module := event.extra_fields.module) is not None:
                found[event.name.removeprefix("nn.Module: ")] = module.self_ptr
            todo += event.children
        return found


def mark(name: str) -> None:
    """An empty event. Times taken this way are on the profiler's own clock."""
    fast: Any = getattr(torch._C._profiler, "_RecordFunctionFast", profiler.record_function)
    with fast(name):
        pass
