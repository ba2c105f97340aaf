"""What calls into a GPU's driver are known to do. CUDA and ROCm name theirs alike."""

import re

from memtui.model.frames import Frame, Kind, Role

_ROLES = (
    (Role.COMPILE, r"ModuleLoad|LibraryLoad"),
    (Role.REPLAY, r"GraphLaunch"),
    (Role.ALLOCATE, r"Malloc|Free|HostAlloc|HostRegister|Mem(?:Alloc|Create|Map|Unmap|Release)"),
    (Role.WAIT, r"(?:Stream|Device|Event|Ctx)Synchronize|Memcpy(?:WithStream|DtoH)?(?:_\w+)?$"),
    (Role.WAIT, r"^synchronizeStream$"),  # MTIA's
)
_OVERHEAD_ROLES = (
    (Role.COMPILE, r"Loading|Compiler"),
    (Role.PROFILER, r"Buffer Request|Buffer Flush|Instrumentation"),
)
_BLOCKING_COPY = re.compile(r"DtoH.*Pageable")


def runtime_frame(name: str) -> Frame:
    role = next((role for role, pattern in _ROLES if re.search(pattern, name)), Role.NONE)
    return Frame(name, Kind.RUNTIME, role=role)


def overhead_role(name: str) -> Role:
    """For the events in which the driver reports its own time."""
    return next((role for role, pattern in _OVERHEAD_ROLES if re.search(pattern, name)), Role.NONE)


def kernel_role(name: str) -> Role:
    """A copy into memory that is not pinned holds the host, even if its call says `Async`."""
    return Role.WAIT if _BLOCKING_COPY.search(name) else Role.NONE
