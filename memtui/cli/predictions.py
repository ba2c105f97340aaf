"""`memtui whatif`, `advise` and `fit`. Each may search over capacities, and shows its progress."""

from argparse import Namespace
from pathlib import Path

from memtui.cli import console
from memtui.cli.arguments import DEMO
from memtui.cli.inputs import open_one
from memtui.model.text import clean
from memtui.readers.choosing import open_profile
from memtui.readers.folders import discover
from memtui.report import text


def whatif(options: Namespace) -> None:
    from memtui.analysis.advice.whatif import check_options, supposing

    check_options(options.drop, options.scale, options.allocator)
    profile, selection = open_one(options)
    with console.progress("trying capacities") as progress:
        table = supposing(
            profile, selection, options.drop, options.scale, options.allocator, progress
        )
    console.show_selected(options, table, profile, selection)


def advise(options: Namespace) -> None:
    from memtui.analysis.advice.changes import advice
    from memtui.report.advice import advice_lines

    profile, selection = open_one(options)
    with console.progress("trying settings") as progress:
        table = advice(profile, selection, progress)
    if options.format != "text":
        console.show(options, table, profile.format, profile.notes)
        return
    terminal = console.terminal(options)
    lines = advice_lines(table.arranged(options.sort, options.top or 0), terminal.width)
    console.emit(options, text.render(lines, terminal))
    console.tell([*profile.notes, *table.notes])


def fit(options: Namespace) -> None:
    from memtui.analysis.fitting.table import Question, fitted
    from memtui.report import plot
    from memtui.report.advice import largest_lines

    paths = [DEMO] if options.demo else list(map(Path, options.paths))
    asked = Question(*(getattr(options, name) for name in Question._fields))
    asked.recorded(len(paths))
    if options.plot:
        plot.check_target(Path(options.plot))
    with console.progress("reading") as progress:
        profiles = [
            open_profile(discover([path]), options.rank, progress, not options.no_cache)
            for path in paths
        ]
    with console.progress("trying capacities") as progress:
        found, table = fitted(profiles, asked, progress)
    notes = [note for profile in profiles for note in profile.notes]
    if options.plot:
        from memtui.report.fit_plot import plot_fit

        plot_fit(found, table, Path(options.plot), paths)
        table = table.noted(f"Wrote {clean(options.plot)}.")
    if options.format == "text":
        console.emit(options, text.render(largest_lines(table), console.terminal(options)))
    console.show(options, table, profiles[0].format, notes)
