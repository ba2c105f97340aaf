"""Parses the arguments, then opens the explorer or prints a report."""

import gc
import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from memtui.cli import exit_codes, streams
from memtui.cli.arguments import is_command, parse
from memtui.cli.screen import can_draw
from memtui.model.errors import Error
from memtui.views import COMPLETION, EXPLORER, RECORD


def _dispatch(options: Namespace) -> int | None:
    """Each side imports only what it needs: start-up is most of a small profile's cost."""
    explores = options.view is EXPLORER or getattr(options, "explore", False)
    if explores and options.format == "text" and can_draw():
        from memtui.cli.explore import app_of

        return app_of(options).run_to_end()
    from memtui.cli.commands import run_view

    return run_view(options)


def main(argv: Sequence[str] | None = None) -> int:
    streams.replace_closed()
    words = sys.argv[1:] if argv is None else argv
    try:
        if is_command(RECORD, words):
            from memtui.cli.record import record

            record(words[1:])
        status = None
        if is_command(COMPLETION, words):
            from memtui.cli.completion import print_script

            print_script(words[1:])
        else:
            status = _dispatch(parse(words))
        sys.stdout.flush()
    except Error as error:
        streams.say(f"memtui: {error}")
        return exit_codes.BAD_INPUT
    except MemoryError:
        streams.say("memtui: there is not enough memory for this")
        return exit_codes.BAD_INPUT
    except KeyboardInterrupt:
        return exit_codes.INTERRUPTED
    except OSError as error:
        streams.abandon_stdout()
        if isinstance(error, BrokenPipeError):  # `| head` has what it wanted
            return 0
        streams.say(f"memtui: {error.strerror or error}")
        return exit_codes.BAD_INPUT
    return status or 0


def _keep_freed_memory() -> None:
    """By default glibc returns each large array to the system, and the next one faults it back in."""
    import ctypes

    trim_threshold, mmap_threshold, arena_max = -1, -3, -8
    with suppress(OSError, AttributeError):  # another C library
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, 16 << 20)
        mallopt(trim_threshold, 64 << 20)
        mallopt(arena_max, 1)  # or a second thread cannot reuse what the first has freed


def run() -> NoReturn:
    """The console script."""
    if "_ARGCOMPLETE" in os.environ:  # a shell asks what Tab should offer
        from memtui.cli.completion import complete

        complete()
    # memtui does no linear algebra, and a BLAS thread per core slows start-up on a large machine.
    if not is_command(RECORD, sys.argv[1:]):  # a recorded script would inherit it
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.disable()  # importing makes no garbage; the explorer, which runs for long, turns it back on
    _keep_freed_memory()
    status = main()
    with suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)  # tearing down the interpreter takes as long as a small query
