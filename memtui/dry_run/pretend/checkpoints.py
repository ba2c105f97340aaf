"""Saves a tensor's shape where its values are unknown or many. The file loads, and takes no disk."""

import json
import os
import pickle
from contextlib import suppress
from types import ModuleType
from typing import Any

import torch

from memtui.dry_run.pretend.values import CPU, UnknownOnHost, Values, on_the_cpu
from memtui.recorder import patches


class _Hollow:
    """A storage, of which only the size and the device are saved."""

    def __init__(self, tensor: Any) -> None:
        # `map_location` moves this empty tensor, and so says where the storage is wanted.
        self._place = torch.empty(0, dtype=torch.uint8, device=tensor.device)
        self._size_bytes = tensor.untyped_storage().nbytes()

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_storage, (self._place, self._size_bytes)


def _load_storage(place: Any, size_bytes: int) -> Any:
    memory = place.new_empty(size_bytes)
    unknown = torch.empty(1, dtype=torch.uint8, device=CPU).as_subclass(UnknownOnHost)
    return memory.copy_(unknown) if memory.is_cuda else memory


def _load_tensor(memory: Any, dtype: Any, *layout: Any) -> Any:
    tensor = memory.view(dtype).as_strided(*layout)
    return tensor.as_subclass(UnknownOnHost) if tensor.is_cpu else tensor


def save_hollow_tensors(values: Values) -> None:
    class Pickler(pickle.Pickler):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self._storages: dict[int, _Hollow] = {}

        def reducer_override(self, value: Any) -> Any:
            if type(value) not in (torch.Tensor, UnknownOnHost) or not _is_hollow(value, values):
                return NotImplemented
            storage = self._storages.setdefault(value.untyped_storage().data_ptr(), _Hollow(value))
            layout = tuple(value.shape), value.stride(), value.storage_offset()
            return _load_tensor, (storage, value.dtype, *layout)

    pickling = ModuleType("pickle")
    vars(pickling).update(vars(pickle), Pickler=Pickler)

    def with_our_pickler(save: Any) -> Any:
        def wrapper(obj: Any, f: Any, *_: Any, **__: Any) -> None:
            with suppress(PermissionError):  # a checkpoint's folder is often an absolute path
                if isinstance(f, str | os.PathLike):
                    with open(f, "wb") as file:
                        save(obj, file, pickle_module=pickling)
                else:
                    save(obj, f, pickle_module=pickling)

        return wrapper

    torch.serialization.add_safe_globals([_load_storage, _load_tensor])
    patches.replace(torch, "save", with_our_pickler)


def _is_hollow(tensor: Any, values: Values) -> bool:
    if tensor.layout != torch.strided or tensor.is_meta or not tensor.numel():
        return False
    is_data = type(tensor) is torch.Tensor and tensor.is_cpu and not tensor.is_floating_point()
    return not (is_data or values.are_known(tensor))


# Safetensors.

_HOLLOW = "memtui_hollow"
"""In a file's metadata, the names of the tensors that have no values."""


def save_sparse_safetensors(library: Any, values: Values) -> None:
    """`library` is `safetensors.torch`. A tensor with no values is a hole in the file."""
    names = {dtype: name for name, dtype in library._TYPES.items()}

    def save_file(tensors: dict[str, Any], filename: Any, metadata: Any = None) -> None:
        hollow = {name for name, each in tensors.items() if _is_hollow(each, values)}
        header = {"__metadata__": {**(metadata or {}), _HOLLOW: json.dumps(sorted(hollow))}}
        ordered, end = sorted(tensors.items(), key=lambda pair: -pair[1].element_size()), 0
        for name, each in ordered:
            offsets, end = [end, end + each.nbytes], end + each.nbytes
            header[name] = {
                "dtype": names[each.dtype],
                "shape": each.shape,
                "data_offsets": offsets,
            }
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with suppress(PermissionError), open(filename, "wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for name, each in ordered:
                if name in hollow or not each.numel():
                    file.seek(each.nbytes, os.SEEK_CUR)
                else:
                    flat = on_the_cpu(each.detach()).contiguous().view(-1)
                    file.write(flat.view(torch.uint8).numpy())
            file.truncate()

    patches.replace(library, "save_file", lambda _: save_file)


def load_sparse_safetensors(package: Any, values: Values) -> None:
    """`package` is `safetensors`. What was saved with no values is unknown, and not zeros."""
    opened = package.safe_open

    class HollowSlice(_Proxy):
        def __getitem__(self, index: Any) -> Any:
            return values.as_unknown(self._real[index])

    class File(_Proxy):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(opened(*args, **kwargs))
            self._hollow = set(json.loads((self._real.metadata() or {}).get(_HOLLOW, "[]")))

        def __enter__(self) -> "File":
            return self

        def __exit__(self, *error: object) -> None:
            self._real.__exit__(*error)

        def get_tensor(self, name: str) -> Any:
            tensor = self._real.get_tensor(name)
            return values.as_unknown(tensor) if name in self._hollow else tensor

        def get_tensors(self) -> dict[str, Any]:
            return {name: self.get_tensor(name) for name in self._real.offset_keys()}

        def get_slice(self, name: str) -> Any:
            piece = self._real.get_slice(name)
            return HollowSlice(piece) if name in self._hollow else piece

    package.safe_open = File


class _Proxy:
    """Stands for an object of a native class, which cannot be subclassed."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)
