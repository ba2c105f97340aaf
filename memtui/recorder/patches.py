"""Runs our code before someone else's function, or after their import; and takes that back."""

import functools
import importlib.util
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any

from .safety import costing

Undo = Callable[[], object]


def undo_all(undos: list[Undo]) -> None:
    """Run and remove each undo, the last first, since its patch may wrap an earlier one."""
    while undos:
        undos.pop()()


def replace(owner: Any, name: str, make: Callable[[Any], Any]) -> Undo:
    """Replace a function with `make(function)`. The undo leaves others' later patches alone."""
    original = getattr(owner, name)
    wrapper = functools.wraps(original)(make(original))
    setattr(owner, name, wrapper)

    def undo() -> None:
        if getattr(owner, name) is wrapper:
            setattr(owner, name, original)

    return undo


def before(owner: Any, name: str, first: Callable[[], None]) -> Undo:
    def make(original: Any) -> Any:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            first()
            return original(*args, **kwargs)

        return wrapper

    return replace(owner, name, make)


def after(owner: Any, name: str, then: Callable[[], None]) -> Undo:
    def make(original: Any) -> Any:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            try:
                return original(*args, **kwargs)
            finally:
                then()

        return wrapper

    return replace(owner, name, make)


def on_lookup(
    names: dict[str, Any], watched: Iterable[str], then: Callable[[str, FrameType], None]
) -> Undo:
    """Tell `then` of each frame that looks up a watched name. `names` are the module's globals."""
    values = {name: names[name] for name in watched if name in names}
    theirs: dict[str, Any] = {
        name: names[name] for name in ("__getattr__", "__dir__") if name in names
    }

    def serving(name: str) -> property:
        def wrapper(_: object) -> Any:
            then(name, sys._getframe(1))
            return values[name]

        return property(wrapper)

    # Any other name reaches the module's own function with no frame between, as its warnings need.
    members = {name: serving(name) for name in values} | {"__module__": property()}
    server = type("Server", (), {**members, "__getattr__": staticmethod(theirs["__getattr__"])})()
    ours = {
        "__getattr__": functools.partial(getattr, server),
        "__dir__": lambda: [*theirs.get("__dir__", names.keys)(), *values],
    }

    def undo() -> None:
        names.update({name: value for name, value in values.items() if name not in names})
        names.pop("__dir__", None)
        names.update(theirs)

    names.update(ours)
    for name in values:
        del names[name]
    return undo


class _AfterImport:
    """An import finder that lets the others find a module, and calls `then` once it has loaded."""

    def __init__(self, name: str, then: Callable[[], object]) -> None:
        self._name, self._then, self._is_searching = name, then, False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        loader: Any = spec and spec.loader
        if hasattr(loader, "exec_module") and "exec_module" not in vars(loader):
            loader.exec_module = functools.partial(self._execute, loader)
        return spec

    def _execute(self, loader: Any, module: ModuleType) -> None:
        del loader.exec_module
        loader.exec_module(module)
        if module.__name__ == self._name and self in sys.meta_path:
            self.withdraw()
            with costing(f"What depends on {self._name}"):
                self._then()

    def withdraw(self) -> None:
        with suppress(ValueError):
            sys.meta_path.remove(self)


def after_import(name: str, then: Callable[[], object]) -> Undo:
    finder = _AfterImport(name, then)
    if name in sys.modules:
        then()
    else:
        sys.meta_path.insert(0, finder)
    return finder.withdraw


def with_module(name: str, patch: Callable[[Any], object]) -> Undo:
    """Give a module to `patch`, now or once it has been imported."""
    return after_import(name, lambda: patch(sys.modules[name]))
