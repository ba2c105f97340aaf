"""Standard streams that are closed, full or broken. None of that may change an exit status."""

import os
import sys
from contextlib import suppress

_DESCRIPTORS = 3


def replace_closed() -> None:
    """Put the null device in the place of each stream that the caller closed.

    Otherwise the next file opened takes its descriptor, and `print` sends stderr's text to stdout.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) < _DESCRIPTORS:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w", encoding="utf-8"))  # noqa: SIM115


def say(text: str, end: str = "\n") -> None:
    """Write to stderr, if that can be done."""
    with suppress(OSError):
        print(text, end=end, file=sys.stderr, flush=True)


def abandon_stdout() -> None:
    """After a write has failed: what is still in the buffer would fail again with every flush."""
    with open(os.devnull, "wb") as nowhere, suppress(OSError):
        os.dup2(nowhere.fileno(), sys.stdout.fileno())
