"""The form that a reader expects of a parsed document, so that an error can name the field.

A form is a `Value`, a list of one form for every item, an `Each` for every value of an object, or a
dict of forms by key. A key that ends in `?` may be absent, and one that ends in `??` may be null too.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from memtui.model.errors import Unreadable
from memtui.readers.blame import SURPRISES

Form = Any


class Value(NamedTuple):
    description: str
    fits: Callable[[Any], object]


class Each(NamedTuple):
    form: Form


def number(limit: float, *, whole: bool = False, quoted: bool = False) -> Value:
    """One no further from zero than `limit`. If `quoted`, it may be written as text."""

    def fits(value: Any) -> bool:
        if quoted and isinstance(value, str):
            try:
                value = int(value) if whole else float(value)
            except ValueError:
                return False
        return isinstance(value, int if whole else (int, float)) and abs(value) <= limit

    return Value(f"a {'whole ' if whole else ''}number of a possible size", fits)


ANYTHING = Value("there", lambda value: True)
TEXT = Value("text", lambda value: isinstance(value, str))
WHOLE = number(2**63 - 1, whole=True)


@contextmanager
def explained_by(form: Form, document: Any) -> Iterator[None]:
    """If reading fails and the document is not of this form, say where it is not.

    The form is compared only after a failure, so a sound file pays nothing for it. When the
    document does fit, the failure is ours, and goes on its way.
    """
    try:
        yield
    except SURPRISES:
        if misfit := next(_misfits(form, document, ""), None):
            raise Unreadable(f"it is damaged, or from an unknown version: {misfit}") from None
        raise


def _misfits(form: Form, value: Any, place: str) -> Iterator[str]:
    name = place.lstrip(".") or "the whole"
    if isinstance(form, Value):
        if not form.fits(value):
            yield f"{name} is not {form.description}"
    elif isinstance(form, list):
        if not isinstance(value, (list, tuple)):
            yield f"{name} is not a list"
            return
        for at, item in enumerate(value):
            yield from _misfits(form[0], item, f"{place}[{at}]")
    elif not isinstance(value, dict):
        yield f"{name} is not an object"
    elif isinstance(form, Each):
        for key, item in value.items():
            yield from _misfits(form.form, item, f"{place}.{str(key)[:40]}")
    else:
        yield from _misfit_fields(form, value, place)


def _misfit_fields(form: dict[str, Form], value: dict[Any, Any], place: str) -> Iterator[str]:
    for spelling, inner in form.items():
        key = spelling.rstrip("?")
        if spelling.endswith("??") and value.get(key) is None:
            continue
        if key in value:
            yield from _misfits(inner, value[key], f"{place}.{key}")
        elif key == spelling:
            yield f"{place}.{key} is missing".lstrip(".")
