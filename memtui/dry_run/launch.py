"""Runs a script, confined, on the pretend device, and keeps its recording if that is sound."""

import io
import json
import os
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from memtui.analysis.allocator.other_settings import needed
from memtui.analysis.allocator.workload import WorkAction, Workload
from memtui.dry_run import confinement
from memtui.dry_run.cards import Card
from memtui.dry_run.mirror import make_mirror
from memtui.dry_run.request import EVENTS, OUTCOME, RECORDING, REFUSAL, VARIABLE, Request
from memtui.files.temporary_folder import Scratch
from memtui.model.allocator_conf import is_native, options_of, parse_conf, unmodelled
from memtui.model.dry_run import DryRun
from memtui.model.errors import Error
from memtui.recorder import files, sealing

_BOOT = str(Path(__file__).with_name("boot"))
_CACHES = ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE")
"""Libraries write locks and small files beside what they have downloaded."""
_SCRATCH_FOLDERS = ("TMPDIR", "MPLCONFIGDIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT)
_OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "WANDB_MODE": "disabled",
    "USE_HUB_KERNELS": "0",
}


class NoFigure(Error):
    def __init__(self, cause: str) -> None:
        super().__init__(f"No figure, since {cause}")


def dry_run(
    python: str,
    library: Path,
    script: Sequence[str],
    card: Card,
    steps: int,
    assumed: list[str],
    output: str,
) -> None:
    """`script` is its path and its arguments. Raises `NoFigure`, and then writes no recording."""
    scratch = Scratch()
    try:
        request = Request(
            card,
            steps,
            assumed,
            str(library.absolute()),
            os.path.realpath(scratch.path),
            os.getpid(),
        )
        status = _run_confined(python, script, request)
        _keep_recording(request, _outcome(request, status), output)
    finally:
        scratch.remove()


def _run_confined(python: str, script: Sequence[str], request: Request) -> int:
    caches = _caches()
    path = os.path.realpath(script[0])
    folders = list(dict.fromkeys([os.getcwd(), os.path.dirname(path), *caches.values()]))
    temporary = os.path.join(request.scratch, "tmp")
    for folder in (temporary, request.answer("")):
        os.mkdir(folder)
    make_mirror(folders, request.mirror)
    search_path = map(
        os.path.abspath, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    )
    environment = {
        "PYTHONHASHSEED": "0",
        **os.environ,
        **_OFFLINE,
        **dict.fromkeys(_SCRATCH_FOLDERS, temporary),
        **{name: request.mirror + folder for name, folder in caches.items()},
        "PWD": request.mirror + folders[0],
        "PYTHONPATH": os.pathsep.join([_BOOT, *search_path]),
        VARIABLE: request.as_text(),
    }
    try:
        process = subprocess.Popen(
            [os.path.abspath(python), request.mirror + path, *script[1:]],
            cwd=environment["PWD"],
            env=environment,
            start_new_session=True,
            preexec_fn=partial(
                confinement.confine, confinement.landlock_version(), request.scratch
            ),
        )
    except subprocess.SubprocessError:
        raise confinement.unavailable("the kernel would not apply the rules") from None
    try:
        return process.wait()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def _caches() -> dict[str, str]:
    usual = os.path.join(
        os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "huggingface"
    )
    given = {"HF_HOME": usual} | {
        name: os.environ[name] for name in _CACHES if os.environ.get(name)
    }
    return {name: os.path.realpath(os.path.expanduser(folder)) for name, folder in given.items()}


def _outcome(request: Request, status: int) -> dict[str, Any]:
    with suppress(FileNotFoundError):
        raise NoFigure(Path(request.answer(REFUSAL)).read_text(errors="replace"))
    try:
        outcome: dict[str, Any] = json.loads(Path(request.answer(OUTCOME)).read_bytes())
    except (FileNotFoundError, ValueError):
        outcome = {}
    if -status in _CRASHES:
        raise NoFigure(
            f"the process crashed with {signal.Signals(-status).name}. If the script runs without"
            " memtui, the fault is memtui's."
        )
    if not outcome:
        how = (
            f"was killed by {signal.Signals(-status).name}"
            if status < 0
            else f"ended with status {status}"
        )
        raise NoFigure(f"the script {how}." if status else "the script never imported torch.")
    if (
        outcome["ending"] == "signal"
        or outcome["failure"]
        or (status and outcome["ending"] != "stop")
    ):
        outcome["failure"] = outcome["failure"] or f"status {status}"
        if not outcome["has_refused"]:
            raise NoFigure(f"the script failed: {outcome['failure']}.")
    if not is_native(options_of(outcome["conf"])):
        raise NoFigure(
            "the script uses another allocator than PyTorch's own, which alone is modelled."
        )
    if not (os.path.getsize(request.answer(EVENTS)) or outcome["has_refused"]):
        raise NoFigure("the script put nothing on the GPU.")
    return outcome


def _needed_bytes(request: Request, outcome: dict[str, Any]) -> int:
    """The least that the allocator could have done with, giving up its cache when it must."""
    action, number, size, stream = np.fromfile(request.answer(EVENTS), np.int64).reshape(-1, 4).T
    born = action == WorkAction.ALLOCATE
    if not born.any():
        return 0
    streams, place = np.unique(stream[born], return_inverse=True)
    block, point = np.searchsorted(number[born], number), np.arange(len(action))
    work = Workload(action, point, block, size[born], place, (False,) * len(streams))
    return needed(work, parse_conf(outcome["conf"]), around=outcome["room_bytes"])


def _keep_recording(request: Request, outcome: dict[str, Any], output: str) -> None:
    card = request.card
    facts = {
        **outcome,
        "card": card.name,
        "capacity_bytes": card.capacity_bytes,
        "context_bytes": card.context_bytes,
        "needed_bytes": _needed_bytes(request, outcome),
        "is_cut": outcome["ending"] == "stop",
        "remarks": list(_remarks(outcome)),
    }
    written = [each.path for each in files.siblings(request.answer(RECORDING))]
    label = files.label_of(written[0]) if written else None
    if label is None or label.state != "ended":
        raise NoFigure("its recording could not be written. Is the disk for temporary files full?")
    if (claim := files.Claim.on(files.rank_path(output, None))) is None:
        raise Error(f"{output}: something else was written there meanwhile, and is not replaced")
    label = label._replace(folder="", journal="")
    sealed = io.BytesIO()
    sealing.copy_sealed(
        written[0], label, {"dry_run": {name: facts[name] for name in DryRun._fields}}, sealed
    )
    # With the real paths in its stacks, the recording's source can be found.
    text = sealed.getvalue().replace(json.dumps(request.mirror)[1:-1].encode(), b"")
    try:
        claim.rewrite(lambda file: file.write(text))
        claim.drop_the_oldest()
        claim.release()
    except BaseException:
        claim.abandon()
        raise


def _remarks(outcome: dict[str, Any]) -> Iterator[str]:
    yield from outcome["remarks"]
    yield from unmodelled(options_of(outcome["conf"]))
    if assumed := outcome["assumed"]:
        yield f"The unknown values at {', '.join(assumed)} were assumed not to matter."
    if lines := outcome["unfollowed"]:
        yield (
            f"Unknown values went into native code at {', '.join(lines[:3])}, where they cannot"
            " always be followed. The figure holds only if they steer nothing."
        )
