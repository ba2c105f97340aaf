"""What PyTorch's own Python functions are known to do."""

import re

from memtui.model.frames import Frame, Kind, Origin, Phase, Role
from memtui.readers.parsing import python_frames

_TORCH_FILE = re.compile(r"(?:.*/)?torch/(.*)")
_SETUP_FUNCTIONS = frozenset(["_apply", "load_state_dict", "reset_parameters", "__init__"])
_BUILT_IN_ROLES = {
    **dict.fromkeys(["append", "appendleft", "extend", "insert", "setdefault"], Role.KEEP),
    **dict.fromkeys(["heappush", "detach"], Role.KEEP),
    **dict.fromkeys(["item", "tolist"], Role.READ),
    "collect": Role.COLLECT,
}
_DROPPING_FUNCTIONS = frozenset(["__setattr__", "__delattr__", "decorate_context", "zero_grad"])


def _phase_of(inside: str, function: str) -> Phase:
    """Only PyTorch's own entry points count: a user's function can be called anything."""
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


def _role_of(inside: str, function: str) -> Role:
    if function in ("forward", "generate"):
        return Role.MODEL if function == "forward" else Role.GENERATION
    if inside == "nn/modules/module.py" and function in ("inner", "_call_impl"):
        return Role.HOOK_CALLER
    if inside and function in _DROPPING_FUNCTIONS:
        return Role.DROP
    return Role.OPTIMIZER_CODE if inside.startswith("optim/") else Role.NONE


def python_frame(file: str, line: int | str, function: str) -> Frame:
    found = _TORCH_FILE.fullmatch(file.replace("\\", "/"))
    inside = found[1] if found else ""
    frame = python_frames.python_frame(file, line, function)
    return frame._replace(phase=_phase_of(inside, function), role=_role_of(inside, function))


def built_in_frame(function: str) -> Frame:
    role = _BUILT_IN_ROLES.get(function, Role.NONE)
    return Frame(f"<built-in {function}>", Kind.NATIVE, origin=Origin.FRAMEWORK, role=role)
