"""Results to stdout; notes and progress to stderr."""

import argparse
import io
import os
import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from memtui.analysis.selecting.selection import Selection
from memtui.analysis.table import Table
from memtui.analysis.tree.runs import with_one_layer_each, with_runs_folded
from memtui.analysis.tree.values import Tree
from memtui.cli import streams
from memtui.cli.screen import is_ascii
from memtui.model.profile import Profile
from memtui.readers.source import Progress
from memtui.report import writers
from memtui.report.emptiness import why_empty, window_notes
from memtui.report.folded import folded_notes
from memtui.report.layout.lines import Terminal

_PIPED_ROWS = 40


def terminal(options: argparse.Namespace) -> Terminal:
    width = shutil.get_terminal_size().columns - 1 if sys.stdout.isatty() else None
    return Terminal(width, is_ascii(options, sys.stdout))


def row_limit(options: argparse.Namespace) -> int:
    if options.top is not None or options.format != "text":
        return int(options.top or 0)
    return max(10, shutil.get_terminal_size().lines - 5) if sys.stdout.isatty() else _PIPED_ROWS


def tell(notes: Iterable[str]) -> None:
    sys.stdout.flush()
    for note in dict.fromkeys(notes):
        streams.say(f"note: {note}")


def emit(options: argparse.Namespace, pieces: Iterable[str]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        encoding = "utf-8" if options.format in ("json", "csv", "folded") else None
        sys.stdout.reconfigure(encoding=encoding, errors="replace")
    sys.stdout.writelines(pieces)


def is_empty(result: Table | Tree) -> bool:
    return not len(result.present if isinstance(result, Tree) else result)


def show(
    options: argparse.Namespace,
    result: Table | Tree,
    format_name: str | None,
    notes: Iterable[str],
    if_empty: str = "",
) -> None:
    """Print a result with `--sort` and `--top` applied, and say what was left out."""
    top, notes = row_limit(options), [*notes, *result.notes]
    shown: Any
    has_runs = False
    if isinstance(result, Tree):
        rows = result = with_runs_folded(result) if options.format == "text" else result
        if options.top is None and options.format == "text":
            rows = with_one_layer_each(result)
            has_runs = len(rows.present) < len(result.present)
        shown = rows.arranged(options.sort, top, getattr(options, "depth", None))
        counts = len(shown.present) + 1, len(result.present) + 1
    else:
        shown = result.arranged(options.sort, top)
        counts = len(shown), len(result)
    if options.format == "folded":
        notes += folded_notes(shown)
    if is_empty(result) and (if_empty or options.filter):
        notes.append(if_empty or f"Nothing matches the filter {options.filter!r}.")
    if has_runs:
        notes.append("Of repeated layers, only the heaviest is listed; --top 0 shows all.")
    if options.top is None and top and top == counts[0] < counts[1]:
        notes.append(f"Showing {counts[0]:,} of {counts[1]:,} rows; --top 0 shows all.")
    fields = writers.envelope(format_name, notes)
    emit(options, writers.write(shown, options.format, fields, terminal(options)))
    tell(notes)


def show_selected(
    options: argparse.Namespace,
    result: Table | Tree,
    profile: Profile,
    selection: Selection,
) -> None:
    """As `show`, for a view of all that is in the window. It says so if that is nothing."""
    notes = [*profile.notes, *([] if is_empty(result) else window_notes(profile, selection))]
    show(options, result, profile.format, notes, why_empty(profile, selection, options.view.row))


@contextmanager
def progress(label: str) -> Iterator[Progress | None]:
    """A line on stderr, if that is a terminal and the work takes long enough to notice."""
    if not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
        yield None
        return
    due, shown = time.monotonic() + 0.5, False

    def report(share: float) -> None:
        nonlocal due, shown
        if time.monotonic() >= due:
            due, shown = time.monotonic() + 0.1, True
            streams.say(f"\r{label} {share:.0%}", end="")

    try:
        yield report
    finally:
        if shown:
            streams.say("\r\x1b[K", end="")
