"""One recording: wait quietly for the first step, record a few in full, then watch the rest."""

import atexit
import gc
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import TracebackType
from typing import Any

import torch

from . import patches, safety
from .allocator import AllocatorHistory
from .detail import NO_DETAIL, Detail, Held
from .holders import Census, census
from .interruptions import Interruptions
from .joins import joined_lists, main_file
from .names import Models
from .output import Marks, RecordingFile
from .profiler import Profiler
from .references import Unpacking
from .safety import costing, lose, say
from .settings import Settings, rank
from .stakeout import Stakeout
from .steps import StepFinder
from .watch import Watch

# A profiler holds all its events in memory, so each of these bounds that.
_QUIET_SECONDS = 30
_DETAIL_SECONDS = 120
_MOST_MODULE_CALLS = 20_000
_OWN_PROFILER = "The script started its own profiler, and ours made way for it."
_SWAPPED = "The script swapped tensors, which a profiler that refers to them would prevent."


class Stop(SystemExit):
    """Ends the script as `sys.exit()` would, so its `finally` blocks run."""


class Session:
    """It is its `StepFinder`'s listener."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._script = settings, main_file()
        self._step = 0
        """How many have ended."""
        self._quiet: Profiler | None = None
        self._detail: Detail | None = None
        self._stakeout: Stakeout | None = None
        self._file: RecordingFile | None = None
        self._held = Held(Census())
        self._is_over = self._is_busy = self._is_compiled = self._had_its_turn = False
        self._notes: list[str] = []
        self._undo: list[patches.Undo] = []
        self._snapshot: dict[str, Any] | None = None
        self._watch, self._steps = Watch(), StepFinder(self)
        self._allocator = AllocatorHistory(self._dump_allocator)
        self._interruptions = Interruptions(self._time_is_up, self.end)

    def begin_for_process(self) -> None:
        atexit.register(lambda: self.end(getattr(sys, "last_value", None)))
        self.begin(at_once=False)

    def begin(self, at_once: bool) -> None:
        safety.lost.clear()
        if not _is_main_thread() or torch.autograd._profiler_enabled():
            self._is_over = True
            say("Nothing is recorded: this is not the main thread, or a profiler is on already.")
            return
        # Two profilers at once crash the process, so without this guard there is no recording.
        for name in ("_prepare_profiler", "_enable_profiler"):
            self._undo.append(patches.before(torch.autograd.profiler, name, self._step_aside))
        with costing("Some safeguards"):
            self._undo += [
                patches.before(os, "_exit", self.end),
                patches.before(
                    torch.autograd.graph.saved_tensors_hooks, "__enter__", Unpacking.forbid
                ),
                patches.before(torch.utils, "swap_tensors", partial(self._make_way, _SWAPPED)),
                patches.after_import("cProfile", self._patch_cprofile),
            ]
        os.register_at_fork(after_in_child=self._forget)
        self._interruptions.install()
        with costing("The allocator's history"):
            self._allocator.start_with_cuda()
        with costing("Steps"):
            self._steps.install(has_optimizer=at_once and Models().has_optimizer)
        if at_once and not self._settings.skip:
            self._start_detail()
        else:
            self._wait_quietly()

    @contextmanager
    def _working(self) -> Iterator[None]:
        """No collection may free a tensor between the profiler's end and the census."""
        was_collecting, self._is_busy = gc.isenabled(), True
        gc.disable()
        try:
            with costing("The recording"):
                yield
        finally:
            self._is_busy = False
            if was_collecting:
                gc.enable()

    @property
    def _may_act(self) -> bool:
        if not self._is_over and not _is_main_thread():
            lose("Steps", "they do not run on the main thread")
            return False
        return not (self._is_over or self._is_busy)

    def work_begins(self) -> None:
        """Tracing a compilation would write hundreds of megabytes, so that step is left out."""
        if self._may_act and self._quiet and not (self._settings.skip or self._is_compiled):
            with self._working():
                self._start_detail()

    def module_called(self) -> None:
        if self._detail is not None:
            self._detail.module_calls += 1
            if self._detail.module_calls > _MOST_MODULE_CALLS:
                self._cut_short(f"{_MOST_MODULE_CALLS:,} calls of modules")

    def compiling(self) -> None:
        self._is_compiled = True
        self._end_stakeout()
        if self._detail is None or not self._may_act:
            return
        with self._working():
            if self._step > self._detail.first_step:
                self._detail.drop_lines()
            else:  # begin again, after this step
                self._detail.stop()
                self._detail = None
                self._wait_quietly()

    def step_ended(self) -> None:
        if not self._may_act:
            return
        self._step += 1
        if self._had_its_turn and self._step < self._watch.next_step:
            return
        with self._working():
            if self._detail is not None:
                self._detail.step_ended(self._step)
                if self._step - self._detail.first_step >= self._settings.steps:
                    self._save()
            elif self._had_its_turn:
                self._stake_out(self._look())
                self._update()
            elif self._step >= self._settings.skip:
                self._start_detail()
        self._stop_if_asked()

    def _stop_if_asked(self) -> None:
        if self._settings.stop and self._had_its_turn:
            self.end()
            raise Stop(0)

    def _cut_short(self, limit: str) -> None:
        if self._may_act:
            self._notes.append(f"The detailed steps were cut short after {limit}.")
            with self._working():
                self._save()
            self._stop_if_asked()

    def _time_is_up(self) -> None:
        if self._detail is not None:
            self._cut_short(f"{_DETAIL_SECONDS} seconds")
        elif self._quiet is not None and self._may_act:
            with self._working():
                self._wait_quietly()

    def _step_aside(self) -> None:
        if not Profiler.is_starting and not self._had_its_turn and self._may_act:
            self._notes.append(_OWN_PROFILER)
            with self._working():
                self._save()

    def _patch_cprofile(self) -> None:
        profile = sys.modules["cProfile"].Profile
        self._undo.append(patches.before(profile, "enable", partial(self._make_way, _OWN_PROFILER)))

    def _make_way(self, why: str) -> None:
        """For what only the detailed profiler would break."""
        if self._detail is not None and self._may_act:
            self._notes.append(why)
            with self._working():
                self._save()

    def _wait_quietly(self) -> None:
        """Only the allocator's memory of the blocks matters, so the events so far are dropped."""
        if self._quiet is not None:
            self._quiet.stop()
        self._quiet = None  # in case the next one fails
        self._quiet = Profiler(detailed=False)
        self._interruptions.allow(_QUIET_SECONDS)

    def _start_detail(self) -> None:
        quiet, self._quiet = self._quiet, None
        if quiet is not None:
            quiet.stop()
        self._look()
        self._had_its_turn = True  # in case it fails
        self._detail = Detail(self._step, with_lines=not self._is_compiled)
        self._had_its_turn = False
        self._interruptions.allow(_DETAIL_SECONDS)

    def _look(self, traceback: TracebackType | None = None, thorough: bool = False) -> Census:
        self._end_stakeout()
        found, started = Census(), time.perf_counter()
        self._watch.next_step = 2 * self._step + 1  # in case it fails
        with costing("Who holds each tensor"):
            found = census(traceback, thorough)
            self._watch.add(self._step, found, time.perf_counter() - started)
        return found

    def _stake_out(self, found: Census) -> None:
        """It lasts until the next look at most."""
        if self._is_compiled or sys.gettrace() is not None:
            return
        with costing("The line of a late leak"):
            paths = found.objects.keys() & self._watch.suspects()
            if paths:
                self._stakeout = Stakeout({p: found.objects[p] for p in paths}, self._watch.sites)
                self._stakeout.start()

    def _end_stakeout(self) -> None:
        if self._stakeout is not None:
            self._stakeout.stop()
            self._stakeout = None

    def _save(self, traceback: TracebackType | None = None) -> None:
        detail, quiet, self._detail, self._quiet = self._detail, self._quiet, None, None
        self._had_its_turn = True
        self._interruptions.remove()
        self._steps.detail_ended()
        if (profiler := detail.profiler if detail else quiet) is None:
            return
        (detail or profiler).stop()
        if detail is None:
            self._notes.append("No step was recorded in detail, so there are no stacks.")
        self._held = Held(self._look(traceback, thorough=True))
        with costing("The allocator's history"):
            self._snapshot = self._snapshot or self._allocator.as_json()

        def fields(marks: Marks) -> dict[str, Any]:
            end_ns = marks.ends[0].time_ns if marks.ends else None
            own = {"torch": torch.__version__, "rank": rank(), "end_ns": end_ns}
            return {
                **own,
                **(detail.fields(marks) if detail else NO_DETAIL),
                "held": self._held.rows,
            }

        path = self._settings.path(rank())
        self._file = RecordingFile(path, profiler.export, fields, self._later())
        self._update()  # with what went wrong while writing
        count = self._step - detail.first_step if detail else 0
        say(" ".join([f"Recorded {count} step{'s' * (count != 1)} in {path}.", *self._notes]))

    def _later(self) -> dict[str, Any]:
        notes = [*self._notes, *safety.lost.values()]
        return {
            "notes": notes,
            "holders": self._held.holders(self._watch),
            "watch": self._watch.as_json(),
            "allocator": self._snapshot,
        }

    def _update(self) -> None:
        if self._file is not None:
            self._file.update(self._later())

    def _dump_allocator(self) -> None:
        self._snapshot = self._allocator.as_json()
        self._update()

    def end(self, error: BaseException | None = None) -> None:
        if not self._may_act:
            return
        traceback = error.__traceback__ if error else None
        if error is not None and not isinstance(error, SystemExit):
            self._notes.append(
                f"The run ended with {type(error).__name__} after {self._step} steps."
            )
        with self._working():
            if self._allocator.has_failed:
                self._snapshot = self._allocator.as_json()
            if error is None:
                with costing("Lists that are filled on purpose"):
                    self._watch.joined = joined_lists(self._script)
            if not self._had_its_turn:
                self._save(traceback)
            else:
                self._look(traceback)
                self._watch.has_ended = True
                self._update()
        with self._working():
            self._withdraw()
            self._allocator.stop()
            if self._file is not None:
                self._file.close()

    def _withdraw(self) -> None:
        self._is_over = True
        self._end_stakeout()
        self._steps.remove()
        self._interruptions.remove()
        while self._undo:
            self._undo.pop()()

    def _forget(self) -> None:
        """A forked worker inherits the profiler, which would only fill its memory."""
        if self._is_over:
            return
        with costing("A quiet worker"):
            self._withdraw()
            if self._detail is not None:
                self._detail.stop_tracing()
                sys.setprofile(None)
            if self._detail or self._quiet:
                torch.autograd._enable_record_function(False)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
