"""What each command does. One that returns nothing has succeeded."""

import os
import sys
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from memtui.analysis import allocator
from memtui.analysis.curve import curve
from memtui.analysis.live import tensors, why_no_blocks
from memtui.analysis.operators import operators
from memtui.analysis.shapes import Grouping
from memtui.analysis.summary import summary
from memtui.analysis.tree import default_metric, tree
from memtui.cli import console
from memtui.cli.arguments import EXPLORE
from memtui.cli.inputs import inputs, open_one, selection_of
from memtui.cli.megengine import megengine
from memtui.model.errors import Error
from memtui.report import allocator as allocator_report
from memtui.report import summary as summary_report
from memtui.report import text, writers

if TYPE_CHECKING:
    from memtui.tui.app import Memtui


def _summary(options: Namespace) -> None:
    if options.format == "csv":
        raise Error("summary has no CSV form; use --format json, or ops, tree, tensors or curve")
    profile, selection = open_one(options)
    notes = [*profile.notes, *(() if profile.timelines else why_no_blocks(profile, None))]
    top, terminal = 8 if options.top is None else options.top, console.terminal(options)
    if options.format == "json":
        fields = {**writers.envelope(profile.format, notes), **summary(profile, selection)}
        console.emit(options, [writers.document(fields)])
    elif options.format == "markdown":
        console.emit(options, summary_report.markdown(profile, selection, top, notes))
    else:
        lines = list(summary_report.text_lines(profile, selection, top, terminal.width))
        console.emit(options, text.render(lines, terminal))
    console.tell(notes)


def _ops(options: Namespace) -> None:
    profile, selection = open_one(options)
    table = operators(profile, selection, options.by, options.aggregate)
    console.show(options, table, profile.format, profile.notes)


def _tree(options: Namespace) -> None:
    profile, selection = open_one(options)
    metric = options.metric or default_metric(profile, selection.device)
    grouping = Grouping(options.by, options.invert, options.all_frames)
    console.show(options, tree(profile, selection, grouping, metric), profile.format, profile.notes)


def _tensors(options: Namespace) -> None:
    profile, selection = open_one(options)
    console.show(options, tensors(profile, selection), profile.format, profile.notes)


def _curve(options: Namespace) -> None:
    profile, selection = open_one(options)
    table = curve(profile, selection)
    if options.format == "text" and options.top is None:
        terminal = console.terminal(options)
        drawn = summary_report.chart_lines(profile, selection, terminal.width)
        console.emit(options, text.render([*drawn, []] if drawn else [], terminal))
    console.show(options, table, profile.format, profile.notes)


def _allocator(options: Namespace) -> None:
    profile, selection = open_one(options)
    pools, line = allocator.pools(profile, selection), profile.timeline(selection.device)
    if line is None or options.format in ("json", "csv"):
        console.show(options, pools, profile.format, profile.notes)
        return
    pools = pools.arranged(options.sort, options.top or 0)
    figures, terminal = allocator.device_figures(line, selection.cursor), console.terminal(options)
    title = f"{line.device} {summary_report.cursor_words(profile, line, selection.cursor)}"
    if options.format == "markdown":
        console.emit(options, allocator_report.markdown(title, figures, pools))
    else:
        lines = allocator_report.report_lines(figures, pools, terminal.width)
        console.emit(options, text.render([[(title, "")], *lines], terminal))
    console.tell([*profile.notes, *pools.notes])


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


def app_of(options: Namespace) -> "Memtui":
    """Textual is imported here, once it is certain that there is a screen to draw."""
    from memtui.tui import launch

    settings = launch.Settings(console.is_ascii(options, sys.stderr), not options.no_cache)
    return launch.explorer_app(inputs(options), partial(selection_of, options), settings)


def _explore(options: Namespace) -> int | None:
    if options.format != "text" or not can_draw():
        _summary(options)
        return None
    return app_of(options).run_to_end()


COMMANDS: dict[str, Callable[[Namespace], int | None]] = {
    EXPLORE: _explore,
    "summary": _summary,
    "ops": _ops,
    "tree": _tree,
    "tensors": _tensors,
    "curve": _curve,
    "allocator": _allocator,
    "megengine": megengine,
}
