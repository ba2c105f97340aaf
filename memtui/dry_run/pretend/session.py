"""Records the script on the pretend card, ends it after a few steps, and answers memtui."""

import atexit
import json
import os
import re
import signal
import sys
import weakref
from types import TracebackType
from typing import NoReturn

import torch

from memtui.dry_run.pretend import script, source
from memtui.dry_run.pretend.device import PretendDevice
from memtui.dry_run.pretend.doubts import Doubts
from memtui.dry_run.pretend.host import adapt_host
from memtui.dry_run.request import EVENTS, OUTCOME, RECORDING, REFUSAL, Request
from memtui.recorder.endings import ScriptEnding
from memtui.recorder.host_agent import HostAgent
from memtui.recorder.names import Models, NamedStorage
from memtui.recorder.processes import flush_streams
from memtui.recorder.references import storage_of
from memtui.recorder.session import Session
from memtui.recorder.settings import DEFAULT_STEPS, RecordSettings
from memtui.recorder.steps import ModelCall, StepFinder
from memtui.recorder.tracing import frames_named

_TRACED_STEPS = {250: 1, 100: 3}
"""For a model of over so many tensors. The profiler keeps a step of Llama 7B in 200 MiB."""
_MOST_CALLS_BEFORE_TRAINING = 200


def _end_every_process() -> NoReturn:
    """No `finally` block or exit handler runs. memtui made the script a process group of its own."""
    if (bars := sys.modules.get("tqdm.std")) and bars.tqdm._instances:
        print(file=sys.stderr)  # a progress bar leaves its line open
    flush_streams()
    os.killpg(0, signal.SIGKILL)
    os._exit(1)


def begin(request: Request, ending: ScriptEnding) -> None:
    def give_up(reason: str) -> NoReturn:
        with open(request.answer(REFUSAL), "w", errors="replace") as file:
            file.write(reason)
        _end_every_process()

    doubts = Doubts(request.assumed, give_up)
    try:
        device = PretendDevice(request.library, request.card, doubts, source.expects_to_run_out)
        failure = "" if device.passes_self_check() else "a known model gets a wrong peak"
        adapt_host(doubts, device.values)
    except Exception as error:
        if os.environ.get("MEMTUI_DEBUG"):
            sys.excepthook(*sys.exc_info())
        failure = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
    if failure:
        give_up(f"the pretend device fails its self-check on torch {torch.__version__}: {failure}.")
    device.memory.hidden_prefix = request.mirror
    if os.getppid() != request.launcher_pid:
        device.owner = None
        return
    ending.find_script()
    session = _DrySession(request, device, doubts)
    session.begin()
    atexit.register(
        lambda: session.end("exit", ending.failure(), getattr(sys, "last_traceback", None))
    )


class _WithWorkspaces(Models):
    def __init__(self, device: PretendDevice) -> None:
        super().__init__()
        self._kernels = weakref.ref(device.kernels)  # or the search would name us as a holder

    def names(self) -> tuple[dict[int, str], list[NamedStorage]]:
        modules, named = super().names()
        kernels = self._kernels()
        for (library, *_), tensor in list(kernels.workspaces.items()) if kernels else ():
            if storage := storage_of(tensor):
                named.append(NamedStorage(storage, "buffer", f"{library} workspace"))
        return modules, named


class _DrySession(Session):
    def __init__(self, request: Request, device: PretendDevice, doubts: Doubts) -> None:
        self._request, self._memory, self._doubts = request, device.memory, doubts
        steps = min(request.steps or DEFAULT_STEPS, DEFAULT_STEPS)
        settings = RecordSettings.checked(request.answer(RECORDING), steps, 0)._replace(
            is_quiet=True
        )
        host = HostAgent(settings, is_child=False)
        host.end(set())  # this process's own memory says nothing of the real one's
        super().__init__(settings, StepFinder(_WithWorkspaces(device)), host, is_block=False)

    def call_begins(self, call: ModelCall) -> bool:
        """The run is cut only when more work begins, since the script may be about to end."""
        self._stop_after(self._request.steps)
        return super().call_begins(call)

    def work_begins(self) -> None:
        """If only one step is traced, it is the second, in which the optimizer has its state."""
        tensors, wanted = self._memory.block_count, self._capture.wanted_steps
        steps = min(wanted, *(n if tensors > most else wanted for most, n in _TRACED_STEPS.items()))
        self._capture.wanted_steps = steps
        if steps == 1 < wanted and self._steps.has_optimizer:
            self._settings = self._settings._replace(skip=1)
        super().work_begins()

    def step_ended(self, is_update: bool) -> None:
        self._memory.step_ended()
        super().step_ended(is_update)
        self._stop_after(self._request.steps and self._request.steps + is_update)

    def _stop_after(self, steps: int) -> None:
        """Calls of a model that come before the training do not count, unless they go on and on."""
        done = self.updates
        if steps and not done and self._report.steps >= steps:
            is_early = self._report.steps < _MOST_CALLS_BEFORE_TRAINING
            done = 0 if is_early and self._awaits_training else self._report.steps
        if 0 < steps <= done and torch._C._current_graph_task_id() < 0:
            self.end("stop")
            _end_every_process()

    @property
    def _awaits_training(self) -> bool:
        return not (self.updates or self._memory.has_run_backward) and source.may_train()

    def _large_import_began(self) -> None:
        """Meta kernels import the compiler. No profiler sees that, or may be switched in there."""
        if not frames_named("_on_meta"):
            super()._large_import_began()

    def end(
        self, ending: str, failure: str | None = None, traceback: TracebackType | None = None
    ) -> None:
        if self.is_over:
            return
        super().end(ending, failure, traceback)
        memory, doubts = self._memory, self._doubts
        memory.hear_of_frees()
        with open(self._request.answer(EVENTS), "wb") as file:
            memory.events.tofile(file)
        outcome = {
            "ending": ending,
            "failure": failure and _described(failure, traceback),
            "steps": self._report.steps,
            "conf": memory.conf,
            "room_bytes": memory.room_bytes,
            "unmodelled_bytes": max(0, memory.highest_bound_bytes - memory.highest_bytes),
            "growth_bytes": memory.growth_bytes,
            "awaits_training": ending == "stop" and self._awaits_training,
            "overflow": memory.overflow,
            "has_refused": memory.has_refused,
            "convolution": doubts.convolution,
            "unfollowed": list(doubts.unfollowed),
            "assumed": list(doubts.assumptions_used),
            "remarks": list(doubts.remarks),
        }
        with open(self._request.answer(OUTCOME), "w") as file:
            json.dump(outcome, file)


def _described(failure: str, traceback: TracebackType | None) -> str:
    error = getattr(sys, "last_value", None)
    where = f" at {script.place(traceback)}" if traceback else ""
    if isinstance(error, PermissionError) and error.filename:
        return f"it may not write to {error.filename}{where}; give it a relative path"
    if re.search(r"\b(Guess|Digits|UnknownArray|UnknownOnHost)\b", str(error)):
        return (
            f"{failure}{where}, over memtui's stand-in for an unknown value; the fault is memtui's"
        )
    return f"{failure}{where}"
