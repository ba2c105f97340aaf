"""The user's run comes first: a failure here costs a feature, and prints one line."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

lost: dict[str, str] = {}
"""Each feature that failed, and the line that said so. The file repeats those lines."""


def say(text: str) -> None:
    """Past `sys.stderr`, which the script may have pointed at its own log."""
    with suppress(OSError):
        os.write(2, f"memtui: {text}\n".encode(errors="replace"))


def lose(feature: str, why: str) -> None:
    if feature not in lost:
        lost[feature] = f"{feature} could not be had: {why}."
        say(lost[feature])


@contextmanager
def costing(feature: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if os.environ.get("MEMTUI_DEBUG"):
            raise
        lose(feature, f"{type(error).__name__}: {str(error).partition(chr(10))[0][:120]}")
