"""Puts the pretend card into this process's torch, and checks it against a real card's figure."""

import ctypes
import os
from collections.abc import Callable

import torch

from memtui.dry_run.cards import CARDS, Card
from memtui.dry_run.pretend.cuda_api import pretend_cuda
from memtui.dry_run.pretend.doubts import Doubts
from memtui.dry_run.pretend.guess import Guess
from memtui.dry_run.pretend.kernels import Kernels
from memtui.dry_run.pretend.memory import CardMemory
from memtui.dry_run.pretend.readings import Readings
from memtui.dry_run.pretend.values import CARD, Values
from memtui.model.errors import Error

_H200_BYTES = 110_120_960, 194_029_056
"""The level after forward, and the peak, in the first pass of `train_cuda.py` on a real H200."""
_VECTORCALL_OFFSET = 48 * 8
"""Of `tp_vectorcall` in a class, from the end of the header that every object has."""
_REQUEST = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_size_t)


class PretendDevice:
    """There can be only one, for the life of the process."""

    def __init__(
        self, library: str, card: Card, doubts: Doubts, refuses: Callable[[], bool]
    ) -> None:
        """`refuses` says whether a request that does not fit is refused, or the card grows for it."""
        os.putenv("CUDA_VISIBLE_DEVICES", "")  # no real kernel may ever see one of our addresses
        self._library, self._doubts, self._refuses = ctypes.PyDLL(library), doubts, refuses
        self._library.next_freed.restype = ctypes.c_void_p
        self.memory = CardMemory(card, self._library.next_freed, refuses)
        self.owner: int | None = os.getpid()
        """The only process that may use the card."""
        self._callbacks = (
            _REQUEST(self._on_request),
            ctypes.CFUNCTYPE(None)(lambda: doubts.refuse("uses a second GPU")),
        )
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # C++ calls them until the very end
        self.values = values = Values(lambda: self.memory)
        self.kernels = Kernels(lambda: self.memory, values, doubts)
        self._library.install(*self._callbacks)
        self.kernels.register(self._lend)
        pretend_cuda(self.kernels)
        self._float_hook = Readings.FLOAT_TAKES, Readings(values, doubts).as_float
        slot = ctypes.c_void_p(id(float) + object.__basicsize__ + _VECTORCALL_OFFSET)
        self._library.divert_float(slot, *map(ctypes.py_object, self._float_hook))

    def _lend(self, operator: str, backend: str, is_opaque: bool) -> None:
        self._library.lend_kernel(operator.encode(), backend.encode(), is_opaque)

    def _on_request(self, address: int, size_bytes: int) -> int:
        if os.getpid() != self.owner:
            self._doubts.refuse("uses the GPU from a second process")
        try:
            is_served = self.memory.allocate(address, size_bytes)
        except Error as error:
            self._doubts.refuse(f"has allocator settings that are not modelled: {error}")
        except BaseException as error:  # none can pass through C++, not even Ctrl+C's
            self._doubts.refuse(f"was stopped inside the pretend allocator by {error!r}")
        return self.memory.reserved.current if is_served else -1

    def passes_self_check(self) -> bool:
        """It leans on private parts of torch, any of which a new release may change."""
        own, self.memory = (
            self.memory,
            CardMemory(CARDS["h200"], self._library.next_freed, self._refuses),
        )
        try:
            # A second thread would wait for ever on any import, since torch's own has yet to end.
            with torch.autograd.set_multithreading_enabled(False):
                return _known_pass() == _H200_BYTES and _mixes_precision() and _follows_a_float()
        finally:
            self.kernels.workspaces.clear()
            self.memory.hear_of_frees()
            self.memory = own


def _known_pass() -> tuple[int, int]:
    shapes = ((4096, 1024), (4096,), (1024, 4096), (1024,))
    weights = [torch.empty(each, device=CARD, requires_grad=True) for each in shapes]
    hidden = torch.nn.functional.linear(torch.empty(1024, 1024, device=CARD), *weights[:2])
    output = torch.nn.functional.linear(torch.nn.functional.gelu(hidden), *weights[2:])
    del hidden
    after_forward = torch.cuda.memory_allocated()
    output.square().mean().backward()
    return after_forward, torch.cuda.max_memory_allocated()


def _mixes_precision() -> bool:
    square = torch.empty(8, 8, device=CARD)
    with torch.autocast("cuda", torch.float16):
        return bool((square @ square).dtype == torch.float16)


def _follows_a_float() -> bool:
    return type(float(Guess())) is Guess
