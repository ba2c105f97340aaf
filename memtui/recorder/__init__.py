"""Records a PyTorch program from inside its own process. docs/recorder.md has the method.

This package may be loaded alone, under another name, by an interpreter that lacks memtui. So it
imports only torch, the standard library and, relatively, itself; and torch only once the program has.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from .patches import after_import
from .safety import costing
from .settings import DEFAULT_STEPS, Settings


@contextmanager
def record(
    output: str | os.PathLike[str] | None = None, *, steps: int = DEFAULT_STEPS, skip: int = 0
) -> Iterator[None]:
    """Record the first `steps` steps of the block in detail, after `skip`, and watch the rest.

    A block with no steps is recorded whole.
    """
    settings = Settings.checked(None if output is None else os.fspath(output), steps, skip)
    from .session import Session

    session = Session(settings)
    with costing("The recording"):
        session.begin(at_once=True)
    try:
        yield
    except BaseException as error:
        session.end(error)
        raise
    session.end()


def record_this_process(settings: Settings) -> None:
    """The script may still set torch's environment variables, so nothing starts before its import."""

    def begin() -> None:
        from .session import Session

        Session(settings).begin_for_process()

    after_import("torch", begin)
