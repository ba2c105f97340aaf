"""What PyTorch's own Python functions are known to do."""

import re

from memtui.model.frames import Frame, Phase
from memtui.readers.parsing import python_frames

_TORCH_FILE = re.compile(r"(?:.*/)?torch/(.*)")
_SETUP_FUNCTIONS = frozenset(["_apply", "load_state_dict", "reset_parameters", "__init__"])


def _phase_of(file: str, function: str) -> Phase:
    """Only PyTorch's own entry points count: a user's function can be called anything."""
    found = _TORCH_FILE.fullmatch(file.replace("\\", "/"))
    inside = found[1] if found else ""
    if inside == "optim/optimizer.py" and function == "wrapper":
        return Phase.OPTIMIZER
    if inside.startswith("optim/") and function == "step" and "sched" not in inside:
        return Phase.OPTIMIZER
    if inside.startswith("autograd/") and function in ("backward", "grad", "_engine_run_backward"):
        return Phase.BACKWARD
    if inside.startswith("nn/modules/") and function in _SETUP_FUNCTIONS:
        return Phase.SETUP
    if inside == "serialization.py" and function == "load":
        return Phase.SETUP
    if inside.startswith("nn/modules/") and function in ("_call_impl", "forward"):
        return Phase.FORWARD
    return Phase.NONE


def python_frame(file: str, line: int | str, function: str) -> Frame:
    return python_frames.python_frame(file, line, function)._replace(
        phase=_phase_of(file, function)
    )
