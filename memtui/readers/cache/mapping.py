"""A file's bytes in memory, safe from whatever happens to the file afterwards.

A memory map is several times faster than a copy, but touching one whose file has been cut short
ends the process. So a file is mapped only under a lease, by which Linux makes any writer wait
until we have swapped the map for a copy. Where there are no leases, it is copied at once.
"""

import fcntl
import mmap
import os
import signal
import sys
import threading
import time
import weakref
from pathlib import Path

import numpy as np

_POLL_SECONDS = 0.2
_MOVE_TO_ADDRESS = 3
"""MREMAP_MAYMOVE | MREMAP_FIXED"""


def content_of(path: Path) -> memoryview:
    with path.open("rb") as file:
        if _take_lease(file.fileno()):
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            watched = (os.dup(file.fileno()), weakref.ref(mapped))
            threading.Thread(target=_watch, args=watched, daemon=True).start()
            return memoryview(mapped)
        copy = np.empty(os.fstat(file.fileno()).st_size, np.uint8).data
        return copy[: file.readinto(copy)].toreadonly()


def _take_lease(descriptor: int) -> bool:
    if sys.platform != "linux":
        return False
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # ignored, where SIGIO would kill
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError:
        return False
    return True


def _watch(descriptor: int, mapping: "weakref.ref[mmap.mmap]") -> None:
    """Hold the lease until the map is no longer used, or a writer asks for the file."""
    if sys.platform == "linux":
        while mapping() is not None and fcntl.fcntl(descriptor, fcntl.F_GETLEASE) == fcntl.F_RDLCK:
            time.sleep(_POLL_SECONDS)
    if (mapped := mapping()) is not None:
        _swap_for_a_copy(mapped)
    try:
        if sys.platform == "linux":
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError:
        pass  # the system has ended it already
    os.close(descriptor)


def _swap_for_a_copy(mapped: mmap.mmap) -> None:
    """In one step and at the same address, so that the arrays which point into it stay valid."""
    import ctypes
    from ctypes import c_int, c_long, c_size_t, c_void_p

    libc = ctypes.CDLL(None)
    libc.mmap.argtypes = (c_void_p, c_size_t, c_int, c_int, c_int, c_long)
    libc.mremap.argtypes = (c_void_p, c_size_t, c_size_t, c_int, c_void_p)
    libc.mmap.restype = libc.mremap.restype = c_void_p
    address, size = np.frombuffer(mapped, np.uint8).ctypes.data, len(mapped)
    access, kind = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    copy = libc.mmap(None, size, access, kind, -1, 0)
    if copy != c_void_p(-1).value:
        ctypes.memmove(copy, address, size)
        libc.mremap(copy, size, size, _MOVE_TO_ADDRESS, address)
