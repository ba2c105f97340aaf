"""What a GPU kernel's name says that it does. Its libraries are the same everywhere."""

import re

from memtui.model.lanes import Activity

# Never a bare "reduce": most reductions are compute.
_COMMUNICATION = re.compile(
    r"nccl|rccl|msccl|cross_device_reduce|deep_ep"
    r"|(?:multimem|one_shot|two_shot)_all_(?:reduce|gather)"
    r"|^%?(?:all-reduce|all-gather|reduce-scatter|(?:ragged-)?all-to-all"  # XLA's
    r"|collective-(?:permute|broadcast)|async-collective)",
    re.IGNORECASE,
)
_COPY_CATEGORY = re.compile(r"mem(?:cpy|set)", re.IGNORECASE)
_COPY_NAME = re.compile(r"__amd_rocclr_(?:copy|fill)Buffer|MEMORY_COPY_|Mem(?:cpy|set)|%copy\b")
_TENSOR_CORES = re.compile(r"[tx]f32|tensorop|s1688|s16816|nvjet")


def activity(name: str, category: str = "") -> Activity:
    if _COPY_CATEGORY.search(category) or _COPY_NAME.match(name):
        return Activity.COPY
    return Activity.COMMUNICATION if _COMMUNICATION.search(name) else Activity.COMPUTE


def uses_tensor_cores(name: str) -> bool:
    """False if the name does not tell."""
    return bool(_TENSOR_CORES.search(name))
