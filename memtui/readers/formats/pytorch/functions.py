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
    "_rebuild_buckets": Role.COMMUNICATION,
}
_TORCH_ROLES = {
    ("nn/parallel/distributed.py", "_ddp_init_helper"): Role.COMMUNICATION,
    ("nn/parallel/distributed.py", "_pre_forward"): Role.COMMUNICATION,  # rebuilds the buckets
    ("nn/parallel/distributed.py", "_distributed_broadcast_coalesced"): Role.COMMUNICATION,
    ("distributed/utils.py", "_sync_params_and_buffers"): Role.COMMUNICATION,
    ("nn/modules/module.py", "register_parameter"): Role.WEIGHT,
    ("nn/modules/module.py", "compute_should_use_set_data"): Role.WEIGHT,
    ("nn/modules/module.py", "register_buffer"): Role.BUFFER,
    ("nn/modules/module.py", "_apply"): Role.MOVE,
    ("utils/data/dataloader.py", "__next__"): Role.LOAD,
    ("utils/data/dataloader.py", "__iter__"): Role.LOAD,  # starts the workers
    ("profiler/profiler.py", "step"): Role.PROFILER,
}
_CACHE_CODE = re.compile(
    r"transformers/cache_utils\.py:(?:update|lazy_initialization)$|vllm/.*:_allocate_kv_cache"
)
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
    if (inside, function) in (("serialization.py", "load"), ("nn/parameter.py", "__deepcopy__")):
        return Phase.SETUP
    if inside.startswith("nn/modules/") and function in ("_call_impl", "forward"):
        return Phase.FORWARD
    return Phase.NONE


def _role_of(path: str, inside: str, function: str) -> Role:
    if (inside, function) in _TORCH_ROLES:
        return _TORCH_ROLES[inside, function]
    if _CACHE_CODE.search(f"{path}:{function}"):
        return Role.CACHE
    if function in ("forward", "generate"):
        return Role.MODEL if function == "forward" else Role.GENERATION
    if inside == "nn/modules/module.py" and function in ("inner", "_call_impl"):
        return Role.HOOK_CALLER
    if inside and function in _DROPPING_FUNCTIONS:
        return Role.DROP
    return Role.OPTIMIZER_CODE if inside.startswith("optim/") else Role.NONE


def python_frame(file: str, line: int | str, function: str) -> Frame:
    path = file.replace("\\", "/")
    found = _TORCH_FILE.fullmatch(path)
    inside = found[1] if found else ""
    frame = python_frames.python_frame(file, line, function)
    return frame._replace(phase=_phase_of(inside, function), role=_role_of(path, inside, function))


def built_in_frame(function: str) -> Frame:
    role = _BUILT_IN_ROLES.get(function, Role.NONE)
    return Frame(f"<built-in {function}>", Kind.NATIVE, origin=Origin.FRAMEWORK, role=role)
