"""What one object refers to, and how to spell each reference. No code of the object's runs.

A key or an index is never spelt out: it could be the user's data.
"""

import gc
from collections import OrderedDict, deque
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from types import (
    BuiltinFunctionType,
    CodeType,
    FrameType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import torch

from .storages import gradient_of, is_a

ITEM, GRAPH = "[...]", ".grad_fn"
CONTAINERS = (list, tuple, set, frozenset, deque, dict)
ATOMS = frozenset(
    [
        type(None),
        bool,
        int,
        float,
        complex,
        str,
        bytes,
        bytearray,
        range,
        CodeType,
        BuiltinFunctionType,
    ]
)
_PLAIN_CONTAINERS = frozenset([*CONTAINERS, OrderedDict])
_PARTS_OF_MODULES = ("_modules", "_parameters", "_buffers")

Reference = tuple[str, object]


def container_kind(value: object) -> Any:
    own: Any = type(value)
    return _kind_of_type(own)


@cache
def _kind_of_type(own: type) -> Any:
    return next((kind for kind in CONTAINERS if issubclass(own, kind)), None)


def leads_nowhere(value: Any) -> bool:
    """Most of a model's objects are its modules' empty dictionaries of hooks."""
    return type(value) in ATOMS or (type(value) in _PLAIN_CONTAINERS and not value)


def items(value: Any, kind: Any) -> list[object]:
    """In one call each, which no other thread can interrupt."""
    if kind is dict:
        return list(dict.values(value)) + [
            key for key in list(dict.keys(value)) if type(key) not in ATOMS
        ]
    return list(kind.__iter__(value))


def _attributes(names: dict[Any, Any]) -> Iterator[Reference]:
    for name, value in list(names.items()):
        yield (f".{name}" if type(name) is str and name.isidentifier() else ITEM), value


def _own_names(value: object) -> dict[str, Any]:
    with suppress(Exception):
        if type(names := object.__getattribute__(value, "__dict__")) is dict:
            return names
    return {}


@cache
def _slots(kind: type) -> list[tuple[str, Any]]:
    own = (
        item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items()
    )
    return [(name, slot) for name, slot in own if type(slot) is MemberDescriptorType]


def _of_function(function: Any) -> Iterator[Reference]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # an empty cell
            yield f".{name}", cell.cell_contents
    yield ".__defaults__", function.__defaults__
    yield ".__kwdefaults__", function.__kwdefaults__


def references(value: Any) -> Iterator[Reference]:
    """Besides a container's items. A module's globals are roots, so none leads into one."""
    if is_a(value, ModuleType):
        return
    if is_a(value, type):
        yield from (
            each for each in _attributes(dict(vars(value))) if not each[0].startswith(".__")
        )
        return
    names = _own_names(value)
    if is_a(value, torch.nn.Module):
        for part in _PARTS_OF_MODULES:
            yield from _attributes(names.get(part) or {})
        names = {name: each for name, each in list(names.items()) if name not in _PARTS_OF_MODULES}
    yield from _attributes(names)
    kind: Any = type(value)
    for name, slot in _slots(kind):
        with suppress(AttributeError):
            yield f".{name}", slot.__get__(value)
    if is_a(value, torch.Tensor):
        yield ".grad", gradient_of(value)
    elif type(value) is FunctionType:
        yield from _of_function(value)
    elif type(value) is MethodType:
        yield ".__self__", value.__self__
    elif type(value).__module__ == "numpy":
        yield "", getattr(value, "base", None)
    elif container_kind(value) is None and not is_a(value, torch.nn.Module):
        # Such as a generator, a cache, an exception or a frame that has ended.
        hidden = (
            (names, value.f_globals, value.f_builtins, value.f_back)
            if type(value) is FrameType
            else (names,)
        )
        for each in gc.get_referents(value):
            if not is_a(each, type) and not any(each is other for other in hidden):
                yield "", each


class Unpacking:
    """An older torch shows a saved tensor only by unpacking it, which is safe until there are hooks."""

    is_the_way = not hasattr(getattr(torch._C._autograd, "SavedTensor", None), "data")

    @classmethod
    def forbid(cls) -> None:
        cls.is_the_way = False


@cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def graph_of(tensor: Any) -> Any:
    with suppress(RuntimeError), torch._C.DisableTorchFunction():
        return tensor.grad_fn
    return None


def in_graph(node: Any) -> tuple[list[Any], list[object]]:
    """The nodes before one, and what it saved. No hook unpacks, so nothing is recomputed."""
    saved: list[object] = [*_own_names(node).values(), getattr(node, "variable", None)]
    kind: Any = type(node)
    for name in _saved_names(kind):
        unpacked = "saved_tensors" if hasattr(kind, "saved_tensors") else name.removeprefix("_raw")
        with suppress(RuntimeError, AttributeError):  # freed by a backward pass
            held = getattr(node, unpacked if Unpacking.is_the_way else name)
            for each in held if isinstance(held, tuple) else (held,):
                saved.append(each if Unpacking.is_the_way else getattr(each, "data", None))
    with suppress(RuntimeError):
        return [each for each, _ in node.next_functions if each is not None], saved
    return [], saved
