"""What the terminal can do. This is asked before anything large is imported."""

import argparse
import os
import sys
from typing import IO


def is_ascii(options: argparse.Namespace, stream: IO[str]) -> bool:
    """Python writes UTF-8 even in the C locale, where the terminal may not read it."""
    encoding = (getattr(stream, "encoding", None) or "utf-8").lower()
    plain_locale = os.environ.get("LC_ALL") in ("C", "POSIX")
    return bool(options.ascii) or not encoding.startswith("utf") or plain_locale


def can_draw() -> bool:
    """Whether there is a terminal to draw on, and a keyboard."""
    if not (sys.stdout.isatty() and sys.stderr.isatty()) or os.environ.get("TERM") == "dumb":
        return False
    if sys.stdin is not None and sys.stdin.isatty():
        return True
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True
