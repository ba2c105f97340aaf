"""Which of the card's tensors hold real values. Small ones do, if all that made them did.

So masks, token ids and counters steer the script as they would on a GPU.
"""

import ctypes
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from memtui.dry_run.pretend.memory import Block, CardMemory
from memtui.recorder.tracing import frames_named

CARD, CPU, META = torch.device("cuda", 0), torch.device("cpu"), torch.device("meta")
_MOST_FLOATS, _MOST_WHOLE_NUMBERS = 1 << 16, 1 << 24


def tensors_in(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from tensors_in(each)


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """An operator's arguments or results, with each plain one changed."""
    if isinstance(value, dict):
        return {name: mapped(change, each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        changed = [mapped(change, each) for each in value]
        return changed if isinstance(value, list) else tuple(changed)
    return change(value)


def is_small(tensor: Any) -> bool:
    is_whole = not (tensor.is_floating_point() or tensor.is_complex())
    return bool(tensor.numel() <= (_MOST_WHOLE_NUMBERS if is_whole else _MOST_FLOATS))


def on_the_cpu(value: Any) -> Any:
    """For a tensor of the card's, the same memory as a tensor of the CPU's."""
    if isinstance(value, torch.device):
        return CPU
    if not (isinstance(value, torch.Tensor) and value.is_cuda):
        return value
    if not value.numel():
        return torch.empty(value.shape, dtype=value.dtype, device=CPU)
    reach = 1 + sum((size - 1) * stride for size, stride in zip(value.shape, value.stride()))
    memory = (ctypes.c_char * (reach * value.element_size())).from_address(value.data_ptr())
    return torch.frombuffer(memory, dtype=value.dtype).as_strided(value.shape, value.stride())


def as_meta(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and (value.is_cuda or value.dim()):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=META)
    if isinstance(value, torch.device):
        return META
    return None if isinstance(value, torch.Generator) else value


def _host_storage(tensor: Any) -> Any:
    return tensor.untyped_storage() if tensor.is_cpu and torch._C._has_storage(tensor) else None


class UnknownOnHost(torch.Tensor):  # type: ignore[misc]
    """A copy on the CPU of values that are unknown. What is computed from one is one too."""


class Values:
    def __init__(self, memory: Callable[[], CardMemory]) -> None:
        self._memory = memory
        self._unknown_on_host: weakref.WeakSet[Any] = weakref.WeakSet()
        """The storages of plain CPU tensors, such as weights, that unknown values were put into."""

    def block_of(self, tensor: Any) -> Block | None:
        if not (tensor.is_cuda and tensor.numel()):
            return None
        start = tensor.data_ptr() - tensor.storage_offset() * tensor.element_size()
        return self._memory().block_at(start)

    def is_unknown_on_host(self, tensor: Any) -> bool:
        return type(tensor) is UnknownOnHost or (
            bool(self._unknown_on_host) and _host_storage(tensor) in self._unknown_on_host
        )

    def are_known(self, tensor: Any) -> bool:
        if not is_small(tensor) or tensor.is_meta or self.is_unknown_on_host(tensor):
            return False
        block = self.block_of(tensor)
        return block is None or block.is_known

    def forget(self, tensors: Any) -> None:
        for block in filter(None, map(self.block_of, tensors_in(tensors))):
            block.is_known, block.is_all = False, None

    def as_unknown(self, tensor: Any) -> Any:
        """A new tensor, on either side, whose values are not to be believed."""
        self.forget(tensor)
        is_on_host = isinstance(tensor, torch.Tensor) and tensor.is_cpu
        return tensor.as_subclass(UnknownOnHost) if is_on_host else tensor

    def forget_on_host(self, tensor: Any) -> bool:
        """False if the tensor is part of another that cannot be found, as in inference mode."""
        if (storage := _host_storage(tensor)) is None:
            return True
        self._unknown_on_host.add(storage)
        if frames_named("_load_from_state_dict") or frames_named("_apply"):
            return True  # a module's buffers keep their class, as its weights do
        for each in (tensor, tensor._base):
            if type(each) is torch.Tensor:
                each.__class__ = UnknownOnHost
        return tensor._base is not None or tensor.nbytes >= storage.nbytes()

    def learn(self, tensor: Any) -> None:
        """A tensor was overwritten with real values. That settles its block only if it fills that."""
        if (block := self.block_of(tensor)) is not None:
            block.is_known |= tensor.nbytes == block.size_bytes
            block.is_all = None
        elif (storage := _host_storage(tensor)) is not None and storage.nbytes() == tensor.nbytes:
            self._unknown_on_host.discard(storage)
            if type(tensor) is UnknownOnHost:
                tensor.__class__ = torch.Tensor

    def on_the_card(self, value: Any) -> Any:
        """A new tensor like a result, and with its values if those are real."""
        if not isinstance(value, torch.Tensor):
            return value
        made = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=CARD)
        if self.are_known(value):
            on_the_cpu(made).copy_(value)
        else:
            self.forget(made)
        return made
