"""Follows an unknown value that the script reads. To show it is harmless, and to act on it is not."""

import re
from collections.abc import Callable
from typing import Any

import numpy
import torch

from memtui.dry_run.pretend import source
from memtui.dry_run.pretend.carrying import (
    UNKNOWN_CLASSES,
    Carrier,
    UnknownArray,
    as_stand_ins,
    check_shape,
)
from memtui.dry_run.pretend.doubts import BRANCHES, Doubts
from memtui.dry_run.pretend.guess import STAND_IN, Digits, Guess
from memtui.dry_run.pretend.libraries import introduce_guesses
from memtui.dry_run.pretend.native_functions import NativeFunction
from memtui.dry_run.pretend.values import UnknownOnHost, Values, tensors_in
from memtui.recorder import patches

_DECISIONS = ("__bool__", "__index__", "__int__", "is_nonzero", "equal", "allclose", "__contains__")
_MAKE_A_TENSOR_OF_NUMBERS = (
    "tensor",
    "as_tensor",
    "asarray",
    "from_numpy",
    "full",
    "full_like",
    "arange",
)
_OVERWRITES = ("copy_", "fill_", "zero_")
_CHANGES_ITS_FIRST = re.compile(r"__setitem__|[a-z]\w*_")


class Readings:
    """Patches the ways in which Python reads a tensor. Any other reaches a kernel, which objects."""

    FLOAT_TAKES = (Guess, Digits, UnknownArray, torch.Tensor)

    def __init__(self, values: Values, doubts: Doubts) -> None:
        self._values, self._doubts, self._carrier = values, doubts, Carrier(values)
        Guess.doubts = doubts
        self._instead_of("item", lambda tensor: self._guesses(tensor.dtype, ()))
        self._instead_of("tolist", lambda tensor: self._guesses(tensor.dtype, tensor.shape))
        self._instead_of("__float__", lambda tensor: Guess().__float__())
        self._instead_of("__repr__", lambda t: f"tensor(unknown, size={tuple(t.shape)})")
        patches.replace(torch.nn.Parameter, "__new__", self._with_plain_data)
        patches.replace(torch.Tensor, "new_tensor", self._carrying)
        UnknownOnHost.__torch_function__ = self._on_host
        for each in (Guess, UnknownArray):
            each.__torch_function__ = property(self._override)  # type: ignore
        self._carrier.join_numpy()
        introduce_guesses(self._carrier)
        for name in _MAKE_A_TENSOR_OF_NUMBERS:
            setattr(torch, name, wrapper := NativeFunction("torch", name))
            if hasattr(torch.jit, "script"):  # torch 2.16 has none
                torch.jit._builtins._register_builtin(wrapper, f"aten::{name}")
        NativeFunction.known |= {
            numpy.ndarray,
            numpy.dtype,
            torch.dtype,
            *numpy.sctypeDict.values(),
        }
        NativeFunction.call = self._carrier.call_native

    def _is_unknown(self, tensor: Any) -> bool:
        with torch._C.DisableTorchFunction():
            is_on_the_card = tensor.is_cuda and not self._values.are_known(tensor)
            return is_on_the_card or self._values.is_unknown_on_host(tensor)

    def _instead_of(self, name: str, stand_in: Callable[[Any], Any]) -> None:
        def make(read: Any) -> Any:
            def wrapper(tensor: Any, *args: Any, **kwargs: Any) -> Any:
                is_unknown = self._is_unknown(tensor)
                return stand_in(tensor) if is_unknown else read(tensor, *args, **kwargs)

            return wrapper

        patches.replace(torch.Tensor, name, make)

    def _guesses(self, dtype: Any, shape: Any) -> Any:
        ones = torch.full((), STAND_IN, dtype=dtype.to_real(), device="cpu").expand(shape)
        return self._carrier.as_unknown(ones.tolist())

    def as_float(self, value: Any) -> float:
        """What `float()` gives for one of `FLOAT_TAKES`."""
        if isinstance(value, torch.Tensor):
            return Guess() if self._is_unknown(value) else value.__float__()
        return Guess(float(as_stand_ins(value)))

    def _carrying(self, method: Any) -> Any:
        return lambda *args, **kwargs: self._carrier.call_native(method, args, kwargs)

    def _with_plain_data(self, make: Any) -> Any:
        """An optimizer would step a weight of another class with other kernels."""

        def wrapper(cls: Any, data: Any = None, *args: Any, **kwargs: Any) -> Any:
            if type(data) is UnknownOnHost:
                self._values.forget_on_host(data)
                data = data.as_subclass(torch.Tensor)
            return make(cls, data, *args, **kwargs)

        return wrapper

    def _on_host(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        self._check(name, args)
        # PyTorch formats and copies only its own class of tensor.
        if name == "__format__" and not args[0].dim():
            return format(args[0].item(), args[1])
        if name == "__deepcopy__":
            return args[0].detach().clone().requires_grad_(args[0].requires_grad)
        if name in ("isnan", "isinf", "isfinite"):  # the run is taken to make neither
            return torch.full(args[0].shape, name == "isfinite", device="cpu")
        if name in _OVERWRITES and self._is_known_again(*args):
            return function(*args, **kwargs or {})
        base = super(UnknownOnHost, UnknownOnHost).__torch_function__
        result = base(function, (UnknownOnHost,), as_stand_ins(args), as_stand_ins(kwargs))
        if name in ("numpy", "__array__"):
            self._doubts.became_an_array()
            return self._carrier.as_unknown(result)
        with torch._C.DisableTorchFunction():
            self._note_a_change(name, args)
            is_back = type(result) is UnknownOnHost and result.is_cuda
            return result.as_subclass(torch.Tensor) if is_back else result

    def _is_known_again(self, target: Any, *sources: Any) -> bool:
        """A buffer on the CPU that known values fill is a plain tensor once more."""
        if any(type(each) in UNKNOWN_CLASSES for each in sources):
            return False
        with torch._C.DisableTorchFunction():
            if all(map(self._values.are_known, tensors_in(sources))):
                self._values.learn(target)
        return type(target) is not UnknownOnHost

    def _override(self, _: object) -> Any:
        """`torch.Tensor(x)` and its like would take anything with an override for a size."""
        if source.constructs_a_tensor():
            self._doubts.lost()
            raise AttributeError("__torch_function__")
        return self._with_a_tensor

    def _with_a_tensor(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """One of PyTorch's functions is given a `Guess` or an `UnknownArray`."""
        name = getattr(function, "__name__", "")
        self._check(name, args)
        result = function(*as_stand_ins(args), **as_stand_ins(kwargs or {}))
        self._note_a_change(name, args)
        return self._carrier.as_unknown(result)

    def _check(self, name: str, args: Any) -> None:
        if name in _DECISIONS:
            self._doubts.steered(BRANCHES)
        check_shape(name, args)

    def _note_a_change(self, name: str, args: Any) -> None:
        """A tensor that is changed in place holds unknown values from now on."""
        if _CHANGES_ITS_FIRST.fullmatch(name):
            for each in tensors_in(args[:1]):
                self._values.forget(each)
                if type(each) is not UnknownOnHost and not self._values.forget_on_host(each):
                    self._doubts.lost()
