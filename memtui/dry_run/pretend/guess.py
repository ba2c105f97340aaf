"""The number that a script gets when it reads an unknown value. It reports what is done with it."""

import math
import numbers
import operator
from collections.abc import Callable
from typing import Any, ClassVar

from memtui.dry_run.pretend import script, source
from memtui.dry_run.pretend.doubts import BRANCHES, TAKES_A_WHOLE_NUMBER, Doubts

STAND_IN = 1
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


class Guess(float):
    """An unknown number. Even a whole one is a float: Python uses an int without telling its class."""

    doubts: ClassVar[Doubts]
    stand_in: Any
    """A number of the class that the script would have got."""
    __slots__ = ("stand_in",)

    def __new__(cls, stand_in: Any = float(STAND_IN)) -> "Guess":
        if not math.isfinite(stand_in):  # stand-ins have no variance, so a ratio of them may be NaN
            stand_in = type(stand_in)(STAND_IN)
        guess = float.__new__(cls, stand_in)
        guess.stand_in = stand_in
        return guess

    def __hash__(self) -> int:
        self.doubts.steered("looks up")
        return hash(self.stand_in)

    def __bool__(self) -> bool:
        self.doubts.steered(BRANCHES)
        return bool(self.stand_in)

    def __int__(self) -> int:
        if (caller := script.caller()) is None or not source.is_formatting(caller):
            self.doubts.steered(TAKES_A_WHOLE_NUMBER)
        return float.__int__(self)

    __trunc__ = __floor__ = __ceil__ = __int__

    def __index__(self) -> int:
        if not source.constructs_a_tensor():
            return self.__int__()
        self.doubts.lost()  # those constructors try whether a list's first number is a size
        return float.__int__(self)

    def __float__(self) -> float:
        """`float()` itself never gets here. A library's native code does."""
        self.doubts.lost()
        return float.__float__(self)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __round__(self, digits: Any = None) -> Any:
        return self

    def __format__(self, spec: str) -> str:
        return Digits(format(float.__int__(self) if spec.endswith("d") else self.stand_in, spec))

    def __repr__(self) -> str:
        return str(self.stand_in)

    def __str__(self) -> str:
        return Digits(self.stand_in)

    def __reduce__(self) -> tuple[type[float], tuple[float]]:
        return Guess, (float.__float__(self),)


class Digits(str):
    """A `Guess` as text. People round a number by reading its text back."""

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return Digits, (str(self),)


def _stand_in(number: Any) -> Any:
    return number.stand_in if type(number) is Guess else number


def _carried(operation: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        if not all(isinstance(each, numbers.Real) for each in operands[1:]):
            return NotImplemented
        try:
            result = operation(*map(_stand_in, reversed(operands) if is_reflected else operands))
            return Guess(result)
        except (ArithmeticError, TypeError):  # a difference of two stand-ins is 0, or below it
            return Guess()

    return method


def _compared(name: str) -> Callable[..., Any]:
    def method(number: Guess, other: Any) -> Any:
        if not isinstance(other, numbers.Real):
            return NotImplemented
        # The run is taken to make no NaN and no infinity, so a test for those has an answer.
        if other is not number and abs(_stand_in(other)) != math.inf:
            extreme = source.extreme_being_taken()
            if extreme and name in ("lt", "gt"):  # the guess wins, and so the result is one too
                return (name == "gt") == (extreme == "max")
            number.doubts.steered(BRANCHES)
        return getattr(operator, name)(number.stand_in, _stand_in(other))

    return method


for _name in ("neg", "pos", "abs", *_ARITHMETIC):
    setattr(Guess, f"__{_name}__", _carried(getattr(operator, _name)))
for _name in _ARITHMETIC:
    setattr(Guess, f"__r{_name}__", _carried(getattr(operator, _name), is_reflected=True))
for _name in _COMPARISONS:
    setattr(Guess, f"__{_name}__", _compared(_name))
