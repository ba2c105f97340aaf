"""What each command does. One that returns nothing has succeeded.

What only one command needs is imported inside it, to keep start-up short for the others.
"""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from memtui.analysis.memory import allocator
from memtui.analysis.memory.curve import curve
from memtui.analysis.memory.live import tensors
from memtui.analysis.memory.whatif import what_if
from memtui.analysis.operators.table import operators
from memtui.analysis.selecting.filters import Filter
from memtui.analysis.summary import cursor_words, summary, summary_notes
from memtui.analysis.tree.skeleton import Grouping
from memtui.analysis.tree.values import default_metric, tree
from memtui.cli import console
from memtui.cli.arguments import EXPLORE
from memtui.cli.inputs import found, open_one
from memtui.model.errors import Error
from memtui.model.text import clean
from memtui.report import allocator as allocator_report
from memtui.report import summary as summary_report
from memtui.report import text, writers
from memtui.runs import survey


def _summary(options: Namespace) -> None:
    if options.format == "csv":
        raise Error("summary has no CSV form; use --format json, or ops, tree, tensors or curve")
    profile, selection = open_one(options)
    notes = summary_notes(profile, selection.device)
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


def _plot(options: Namespace) -> None:
    from memtui.report import plot

    plot.check_target(target := Path(options.plot))
    profile, selection = open_one(options)
    plot.plot(profile, selection, target, map(Path, options.paths))
    console.tell([*profile.notes, f"Wrote {clean(str(target))}."])


def _curve(options: Namespace) -> None:
    if options.plot:
        _plot(options)
        return
    profile, selection = open_one(options)
    table = curve(profile, selection)
    if options.format == "text" and options.top is None:
        terminal = console.terminal(options)
        drawn = summary_report.chart_lines(profile, selection, terminal.width)
        console.emit(options, text.render([*drawn, []] if drawn else [], terminal))
    console.show(options, table, profile.format, profile.notes)


def _allocator(options: Namespace) -> None:
    profile, selection = open_one(options)
    pools, memory = allocator.pools(profile, selection), profile.timeline(selection.device)
    if memory is None or options.format in ("json", "csv"):
        console.show(options, pools, profile.format, profile.notes)
        return
    pools = pools.arranged(options.sort, options.top or 0)
    figures, terminal = (
        allocator.device_figures(memory, selection.cursor),
        console.terminal(options),
    )
    title = f"{memory.device} {cursor_words(profile, memory, selection.cursor)}"
    if options.format == "markdown":
        console.emit(options, allocator_report.markdown(title, figures, pools))
    else:
        lines = allocator_report.report_lines(figures, pools, terminal.width)
        console.emit(options, text.render([[(title, "")], *lines], terminal))
    console.tell([*profile.notes, *pools.notes])


def _whatif(options: Namespace) -> None:
    profile, selection = open_one(options)
    if (dropped := Filter.parse(options.drop)) is None:
        raise Error("--drop needs a filter, such as train.py:16 or category:activation")
    outcome = what_if(profile, replace(selection, filter=dropped), options.scale)
    notes = list(profile.notes)
    if not outcome.matched:
        notes.append(f"Nothing matches the filter {dropped.text!r}.")
    console.show(options, outcome.table(), profile.format, notes)


def _ranks(options: Namespace) -> None:
    among = found(options)
    with console.progress("reading") as progress:
        measured = survey(
            among.inputs, progress, not options.no_cache, getattr(options, "scheduler", None)
        )
    if all(rank.error for rank in measured.ranks):
        raise Error(f"none of the files can be read; the first: {measured.ranks[0].error}")
    console.show(options, measured.table(), measured.format, among.notes)


def _check(options: Namespace) -> int:
    from memtui.cli.check import check

    return check(options)


def _megengine(options: Namespace) -> None:
    from memtui.cli.megengine import megengine

    megengine(options)


def _without_a_screen(options: Namespace) -> None:
    is_several = options.rank is None and len(found(options).inputs) > 1
    (_ranks if is_several else _summary)(options)


def _diff(options: Namespace) -> None:
    from memtui.cli.diff import diff

    diff(options)


COMMANDS: dict[str, Callable[[Namespace], int | None]] = {
    EXPLORE: _without_a_screen,
    "summary": _summary,
    "ops": _ops,
    "tree": _tree,
    "tensors": _tensors,
    "curve": _curve,
    "allocator": _allocator,
    "whatif": _whatif,
    "diff": _diff,
    "ranks": _ranks,
    "check": _check,
    "megengine": _megengine,
}
