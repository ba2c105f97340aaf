"""The memory behind a tensor. Nothing here reads a value, or runs a subclass's own code."""

from typing import Any, NamedTuple

import torch


class Storage(NamedTuple):
    device: str
    address: int
    bytes: int
    shape: list[int] | None
    """None if the tensor is a view of only a part."""
    dtype: str


def is_a(value: object, kinds: Any) -> bool:
    """Unlike `isinstance`, it never asks a proxy for its `__class__`."""
    return issubclass(type(value), kinds)


def storage_of(tensor: Any) -> Storage | None:
    """None for a tensor with no memory of its own: a meta, fake, sparse or empty one."""
    try:
        with torch._C.DisableTorchFunction():
            tensor = vars(tensor).get("_local_tensor", tensor)  # a DTensor's shard
            if torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python) or tensor.is_meta:
                return None
            storage = tensor.untyped_storage()
            address, size = storage.data_ptr(), storage.nbytes()
            shape = list(tensor.shape) if tensor.numel() * tensor.element_size() == size else None
            dtype = str(tensor.dtype).removeprefix("torch.")
            return Storage(str(tensor.device), address, size, shape, dtype) if size else None
    except (RuntimeError, TypeError):
        return None


def gradient_of(tensor: Any) -> Any:
    """Asking any other tensor for its gradient prints a warning."""
    with torch._C.DisableTorchFunction():
        return tensor.grad if tensor.is_leaf or tensor.retains_grad else None
