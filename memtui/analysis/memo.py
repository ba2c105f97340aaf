"""Remembers results for as long as their profile lives."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

Function = TypeVar("Function", bound=Callable[..., Any])

_KEPT = 12


def remembered(function: Function) -> Function:
    """Like `lru_cache`, but it does not keep its first argument, the profile, alive."""
    caches: WeakKeyDictionary[Any, dict[tuple[Any, ...], Any]] = WeakKeyDictionary()

    @wraps(function)
    def cached(owner: Any, *arguments: Any) -> Any:
        cache = caches.setdefault(owner, {})
        result = cache.pop(arguments, cached)
        cache[arguments] = result = function(owner, *arguments) if result is cached else result
        if len(cache) > _KEPT:
            # A result for no window or filter is the dearest to redo, so it goes last.
            cache.pop(next((key for key in list(cache) if None not in key), arguments), None)
        return result

    return cast(Function, cached)
