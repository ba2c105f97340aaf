"""Carries an unknown value through numpy and native functions: what is made from one is one too."""

import numbers
import re
from collections import deque
from collections.abc import Callable
from types import GeneratorType
from typing import Any

import numpy
import torch

from memtui.dry_run.pretend import script, source
from memtui.dry_run.pretend.doubts import BRANCHES, TAKES_A_SHAPE
from memtui.dry_run.pretend.guess import Digits, Guess
from memtui.dry_run.pretend.values import UnknownOnHost, Values
from memtui.recorder.safety import is_users

_SEQUENCES: tuple[Any, ...] = (list, tuple, deque, type({}.values()))
_TELLS_NO_VALUE = re.compile(
    r"shape|ndim|size|result_type|can_cast|(zeros|ones|empty)_like|may_share_memory"
    r"|array2string|array_(str|repr)|is(nan|inf|finite|realobj|complexobj)"
)
"""The run is taken to make no NaN and no infinity, so a test for those has an answer too."""
_SHAPED_BY_ANY_ARGUMENT = re.compile(r"(flat)?nonzero|argwhere|_?unique\w*|arange")
_SHAPED_BY_A_MASK = ("__getitem__", "masked_select", "delete", "extract", "compress")
_SHAPED_BY_COUNTS = ("repeat", "repeat_interleave")
_GIVES_ONE_NUMBER = re.compile(r"math\.\w+|sklearn\..*_(score|loss|error)")
_CONVERTS = re.compile(r"(as\w*)?array")
_METHODS = "item tolist mean std var argmax argmin dot trace round take nonzero __getitem__".split()
"""Those that can give a scalar, or branch inside, without going through one of numpy's protocols."""


class UnknownArray(numpy.ndarray):
    def __bool__(self) -> bool:
        Guess.doubts.steered(BRANCHES)
        return bool(as_stand_ins(self))

    def __int__(self) -> int:
        return int(self.item())

    __index__ = __int__

    def __float__(self) -> float:
        return Guess(as_stand_ins(self).item()).__float__()

    def __repr__(self) -> str:
        return repr(as_stand_ins(self))

    def __str__(self) -> str:
        return str(as_stand_ins(self))

    def __format__(self, spec: str) -> str:
        return format(as_stand_ins(self), spec)


UNKNOWN_CLASSES = frozenset((Guess, UnknownArray, UnknownOnHost))


def _holds_unknown(value: Any) -> bool:
    """Of a sequence's rows only the first and the last are searched, since a data set has many."""
    if not isinstance(value, _SEQUENCES) or not value:
        return type(value) in UNKNOWN_CLASSES
    first, last = next(iter(value)), next(reversed(value))
    return not UNKNOWN_CLASSES.isdisjoint(map(type, value)) or any(
        map(_holds_unknown, (first, last))
    )


def stand_in_of(value: Any) -> Any:
    kind = type(value)
    if kind is UnknownArray:
        return value.view(numpy.ndarray)
    return value.stand_in if kind is Guess else str(value) if kind is Digits else value


def as_stand_ins(value: Any) -> Any:
    if isinstance(value, _SEQUENCES):
        changed = list(map(as_stand_ins, value))
        return tuple(changed) if isinstance(value, tuple) else changed
    if isinstance(value, dict):
        return {name: as_stand_ins(each) for name, each in value.items()}
    return stand_in_of(value)


def _is_unknown_mask(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_is_unknown_mask, value))
    return type(value) in (UnknownArray, UnknownOnHost) and str(value.dtype).endswith("bool")


def check_shape(function: str, args: Any) -> None:
    """Of a call of numpy's or PyTorch's that has an unknown argument: do its values size the result?"""
    masks = args[1:] if function == "__getitem__" else args
    if (
        _SHAPED_BY_ANY_ARGUMENT.fullmatch(function)
        or (function == "where" and len(args) == 1)
        or (function in _SHAPED_BY_A_MASK and any(map(_is_unknown_mask, masks)))
        or (function in _SHAPED_BY_COUNTS and _holds_unknown(args[1:]))
    ):
        Guess.doubts.steered(TAKES_A_SHAPE)


def _will_be_an_index() -> bool:
    """A plain array takes a mask without a word, so only the source can tell."""
    frame = next(script.frames())
    return is_users(frame.f_code.co_filename) and source.masks_by_it(frame)


class Carrier:
    def __init__(self, values: Values) -> None:
        self._values = values

    def as_unknown(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind in (float, int, bool):
            return Guess(value)
        if isinstance(value, list | tuple):
            return getattr(kind, "_make", kind)([self.as_unknown(each) for each in value])
        if kind is dict:
            return {name: self.as_unknown(each) for name, each in value.items()}
        if kind is numpy.ndarray:
            return value.view(UnknownArray)
        if kind is torch.Tensor:
            return self._values.as_unknown(value)
        is_number = kind is not Guess and isinstance(value, numbers.Real | numpy.bool_)
        return Guess(value) if is_number else value

    def carry(self, function: Any, args: Any, kwargs: Any, name: str = "") -> Any:
        """Call a function with stand-ins for its unknown arguments."""
        name = name or function.__name__
        check_shape(name, args)
        with numpy.errstate(all="ignore"):
            result = function(*as_stand_ins(args), **as_stand_ins(kwargs))
        if _TELLS_NO_VALUE.fullmatch(name):
            return result
        if isinstance(result, numpy.ndarray) and result.dtype == bool and _will_be_an_index():
            Guess.doubts.steered(TAKES_A_SHAPE)
        return self.as_unknown(result)

    def call_native(self, function: Any, args: Any, kwargs: Any) -> Any:
        """The function may also ask a tensor for its value, which the doubts hear of."""
        args = [list(each) if type(each) in (GeneratorType, map) else each for each in args]
        doubts, is_unknown = Guess.doubts, any(map(_holds_unknown, (*args, *kwargs.values())))
        if is_unknown:
            check_shape(function.__name__, args)
            args, kwargs = as_stand_ins(args), as_stand_ins(kwargs)
        with doubts.carrying() as readings:
            try:
                result = function(*args, **kwargs)
            except (ValueError, OverflowError):
                name = f"{getattr(function, '__module__', '')}.{function.__name__}"
                if not (_GIVES_ONE_NUMBER.fullmatch(name) and (is_unknown or readings)):
                    raise
                return Guess()  # a stand-in can be out of range where the real value is not
        if not (is_unknown or readings):
            return result
        if type(result) in (numpy.ndarray, UnknownArray):
            is_for_a_library = not is_users(next(script.frames()).f_code.co_filename)
            if is_for_a_library and _CONVERTS.fullmatch(function.__name__):
                doubts.lost()  # a library that asks for a plain array goes on to check its values
                return as_stand_ins(result)
            doubts.became_an_array()
        return self.as_unknown(result)

    def join_numpy(self) -> None:
        """Give both classes numpy's protocols, and a `Guess` the methods of a scalar of numpy's."""

        def on_ufunc(_: Any, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
            return self.carry(getattr(ufunc, method), args, kwargs, ufunc.__name__)

        def on_function(_: Any, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
            return self.carry(function._implementation, args, kwargs, function.__name__)

        def method(name: str) -> Callable[..., Any]:
            return lambda *args, **kwargs: self.carry(getattr(numpy.ndarray, name), args, kwargs)

        def attribute(guess: Guess, name: str) -> Any:
            if name.startswith("_"):
                raise AttributeError(name)
            found = getattr(guess.stand_in, name)
            return (lambda *a, **k: self.carry(found, a, k)) if callable(found) else found

        for each in (Guess, UnknownArray):
            each.__array_ufunc__, each.__array_function__ = on_ufunc, on_function  # type: ignore
        for name in _METHODS:
            setattr(UnknownArray, name, method(name))
        Guess.__getattr__ = attribute  # type: ignore[attr-defined]
