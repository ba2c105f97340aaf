"""Runs two stretches of numpy work at once. Numpy lets go of the GIL, so both get a core."""

from collections.abc import Callable
from typing import TypeVar

First = TypeVar("First")
Second = TypeVar("Second")

_WORTH_A_THREAD_ROWS = 100_000


def side_by_side(
    first: Callable[[], First], second: Callable[[], Second], rows: int
) -> tuple[First, Second]:
    """The two must not write to anything that they share. `rows` is the size of the work."""
    if rows < _WORTH_A_THREAD_ROWS:
        return first(), second()
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(second)
        return first(), other.result()
