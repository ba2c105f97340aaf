"""Which kind of device a snapshot is of. It does not say, since every port writes the same format."""

import re
from collections.abc import Iterable
from typing import Any

from memtui.model.frames import Frame

CUDA = "cuda"
_VARIABLE = re.compile(r"PYTORCH_([A-Z]+)_ALLOC_CONF")
_OWN_CODE = {
    "npu": re.compile(r"c10_npu::|at_npu::|NPUCachingAllocator|[/\\]torch_npu[/\\]"),
    "xpu": re.compile(r"(?:c10|at)::xpu::|XPUCachingAllocator|torch[/\\]xpu[/\\]"),
}
_CUDA_ALLOCATOR = re.compile(r"c10::(?:cuda|hip)::")


def backend_of(settings: dict[Any, Any], frames: Iterable[Frame]) -> str:
    """By the name of its setting, else by the code in its stacks. With no sign, it is CUDA."""
    for key in settings:
        if found := _VARIABLE.fullmatch(str(key)):
            return CUDA if found[1] == "HIP" else found[1].lower()
    code = "\n".join(f"{frame.name} {frame.path}" for frame in frames)
    if _CUDA_ALLOCATOR.search(code):
        return CUDA
    for backend, pattern in _OWN_CODE.items():
        if pattern.search(code):
            return backend
    # CUDA's allocator reads this variable too, but has settings that XPU's lacks.
    is_xpu = "PYTORCH_ALLOC_CONF" in settings and "max_split_size" not in settings
    return "xpu" if is_xpu else CUDA
