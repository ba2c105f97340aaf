"""Wraps the functions that take a number's digits without asking it, such as `math.exp`.

They are wrapped as each library loads, so that `from math import exp` gets the wrapper, and so that
the compilers that know a function by its identity know the wrapper.
"""

import functools
import re
import sys
from collections.abc import Callable
from typing import Any, ClassVar

from memtui.recorder.patches import after_import

_WRAPPED = {
    "math": r"a?(sin|cos|tan)h?|atan2|exp(2|m1)?|log(2|10|1p)?|sqrt|cbrt|pow|fabs|f?sum|prod|fmod"
    r"|hypot|dist|erfc?|l?gamma|copysign|degrees|radians|isclose",
    "statistics": r"f?mean|\w+_mean|median(_low|_high)?|p?stdev|p?variance|quantiles",
    "numpy": r"(as(any|contiguous)?)?array|average|(h|v)?stack|concatenate|sort|argsort|diff|clip"
    r"|(nan)?(mean|median|std|var|sum|cumsum|prod|a?m(in|ax)|argm(in|ax)|percentile|quantile)"
    r"|arange|repeat|round|dot|convolve|polyfit",
    "sklearn.metrics": r"\w+_(score|error|loss|matrix|curve|report|support)|auc",
}


class NativeFunction:
    """Not a Python function, since a native one that is put into a class is not bound either."""

    call: ClassVar[Callable[..., Any] | None] = None
    """Takes the function, its arguments and its keywords, from when torch has loaded."""
    known: ClassVar[set[type]] = {int, float, bool, str, type}
    """No instance of these classes is unknown, so a call with only those need not be slowed."""

    def __init__(self, module: str, name: str) -> None:
        self._function = getattr(sys.modules[module], name)
        functools.update_wrapper(self, self._function)
        self.__module__, self.__qualname__ = module, name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        for each in (*args, *kwargs.values()) if kwargs else args:
            if type(each) not in self.known and NativeFunction.call:
                return NativeFunction.call(self._function, args, kwargs)
        return self._function(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        """PyTorch and numpy pass the function itself to the overrides that look it up in a table."""
        return other is self or other is self._function

    def __hash__(self) -> int:
        return hash(self._function)

    def __repr__(self) -> str:
        return repr(self._function)

    def __reduce__(self) -> str:
        return self.__qualname__


def _wrap(module: str, names: str) -> None:
    for name in filter(re.compile(names).fullmatch, list(vars(sys.modules[module]))):
        if callable(getattr(sys.modules[module], name)):
            setattr(sys.modules[module], name, NativeFunction(module, name))


def wrap_as_they_load() -> None:
    import math  # noqa: F401  # a built-in module has no loader of its own to wait for

    for module, names in _WRAPPED.items():
        after_import(module, functools.partial(_wrap, module, names))
