"""Runs a view. Most need only `_query`; the other functions here are named in `views`.

One that returns nothing has succeeded.
"""

from argparse import Namespace
from pathlib import Path

from memtui.analysis.memory.allocator import device_figures
from memtui.analysis.naming.passes import cursor_words
from memtui.analysis.selecting.selection import Selection
from memtui.analysis.summary import summary_fields, summary_notes
from memtui.analysis.table import Table
from memtui.analysis.tree.values import Tree, default_metric
from memtui.cli import console
from memtui.cli.inputs import found, open_one, read_all
from memtui.model.builders.side_by_side import side_by_side
from memtui.model.errors import Error
from memtui.model.profile import Profile
from memtui.model.text import clean
from memtui.report import allocator as allocator_report
from memtui.report import summary as summary_report
from memtui.report import text, writers
from memtui.report.emptiness import summary_emptiness, why_none_live, window_notes
from memtui.views import View, function_at


def run_view(options: Namespace) -> int | None:
    view: View = options.view
    command = function_at(f"cli.{view.command}") if view.command else _query
    return command(options)


def _query(options: Namespace) -> None:
    profile, selection = open_one(options)
    result = options.view.ask(profile, selection, vars(options))
    console.show_selected(options, result, profile, selection)


def _show_live(
    options: Namespace, result: Table | Tree, profile: Profile, selection: Selection, if_empty: str
) -> None:
    notes = [*profile.notes, *window_notes(profile, selection)]
    console.show(options, result, profile.format, notes, if_empty)


def tree(options: Namespace) -> None:
    profile, selection = open_one(options)
    result = options.view.ask(profile, selection, vars(options))
    if (options.metric or default_metric(profile, selection.device)) == "live":
        _show_live(options, result, profile, selection, why_none_live(profile, selection))
    else:
        console.show_selected(options, result, profile, selection)


def tensors(options: Namespace) -> None:
    profile, selection = open_one(options)
    table = options.view.ask(profile, selection, vars(options))
    what = "Nothing" if options.since is None else f"Nothing born since {options.since}"
    if_empty = "" if table.notes else why_none_live(profile, selection, what)
    _show_live(options, table, profile, selection, if_empty)


def summary(options: Namespace) -> None:
    if options.format == "csv":
        raise Error("summary has no CSV form; use --format json, or ops, tree, tensors or curve")
    profile, selection = open_one(options)
    # These two are most of the work, and the profile remembers what each finds.
    notes, _ = side_by_side(
        lambda: summary_notes(profile, selection.device),
        lambda: options.format == "json" or summary_report.top_operators(profile, selection),
        len(profile.calls or ()),
    )
    notes += summary_emptiness(profile, selection)
    top, terminal = 8 if options.top is None else options.top, console.terminal(options)
    if options.format == "json":
        fields = {**writers.envelope(profile.format, notes), **summary_fields(profile, selection)}
        console.emit(options, [writers.document(fields)])
    elif options.format == "markdown":
        console.emit(options, summary_report.markdown(profile, selection, top, notes))
    else:
        lines = list(summary_report.text_lines(profile, selection, top, terminal.width))
        console.emit(options, text.render(lines, terminal))
    console.tell(notes)


def _plot(options: Namespace) -> None:
    from memtui.report import plot

    plot.check_target(target := Path(options.plot))
    profile, selection = open_one(options)
    notes = plot.plot(profile, selection, target, map(Path, options.paths))
    notes = [*notes, *window_notes(profile, selection)]
    console.tell([*profile.notes, *notes, f"Wrote {clean(str(target))}."])


def curve(options: Namespace) -> None:
    if options.plot:
        _plot(options)
        return
    profile, selection = open_one(options)
    table = options.view.ask(profile, selection, {})
    if options.format == "text" and options.top is None:
        terminal = console.terminal(options)
        drawn = summary_report.chart_lines(profile, selection, terminal.width)
        console.emit(options, text.render([*drawn, []] if drawn else [], terminal))
    console.show_selected(options, table, profile, selection)


def allocator(options: Namespace) -> None:
    profile, selection = open_one(options)
    pools, memory = options.view.ask(profile, selection, {}), profile.timeline(selection.device)
    notes = [*profile.notes, *window_notes(profile, selection)]
    if memory is None or options.format in ("json", "csv"):
        console.show(options, pools, profile.format, notes)
        return
    pools = pools.arranged(options.sort, options.top or 0)
    figures, terminal = (
        device_figures(memory, selection.cursor),
        console.terminal(options),
    )
    title = f"{memory.device} {cursor_words(profile, memory, selection.cursor)}"
    if options.format == "markdown":
        console.emit(options, allocator_report.markdown(title, figures, pools))
    else:
        lines = allocator_report.report_lines(figures, pools, terminal.width)
        console.emit(options, text.render([[(title, "")], *lines], terminal))
    console.tell([*notes, *pools.notes])


def ranks(options: Namespace) -> None:
    among = found(options)
    measured = read_all(options, among)
    if options.format == "text":
        terminal = console.terminal(options)
        for finding in measured.job.findings:
            lines = summary_report.finding_lines(finding, terminal.width)
            console.emit(options, text.render([*lines, []], terminal))
    console.show(options, measured.table(), measured.format, among.notes)


def without_a_screen(options: Namespace) -> None:
    is_several = options.rank is None and len(found(options).inputs) > 1
    (ranks if is_several else summary)(options)
