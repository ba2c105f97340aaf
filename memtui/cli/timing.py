"""`memtui time`."""

from argparse import Namespace

from memtui.analysis.timing.table import chosen_stretches
from memtui.cli import console
from memtui.cli.inputs import found, read_all, read_one, selection_of
from memtui.model.errors import Error
from memtui.readers.folders import Found
from memtui.report import text
from memtui.report.emptiness import why_empty
from memtui.report.timing import loss_lines

_OF_ONE_RANK = ("step", "start", "end", "filter", "accelerator")
_ROWS = {
    "device": "kernel",
    "step": "step",
    "cause": "gap",
    "gap": "gap",
    "collective": "collective",
}


def time(options: Namespace) -> None:
    among = found(options)
    if options.by == "collective" and options.rank is None and len(among.inputs) > 1:
        _matched_collectives(options, among)
        return
    profile = read_one(options, among)
    selection = selection_of(options, profile)
    table = options.view.ask(profile, selection, vars(options))
    if options.format != "text" or options.by != "device":
        if_empty = why_empty(profile, selection, _ROWS[options.by])
        console.show(options, table, profile.format, profile.notes, if_empty)
        return
    terminal = console.terminal(options)
    lines = list(text.table_lines(table.arranged(options.sort, options.top or 0), terminal.width))
    for device, stretch in chosen_stretches(profile, selection, options.accelerator).items():
        lines += loss_lines(profile, device, stretch, terminal.width)
    console.emit(options, text.render(lines, terminal))
    console.tell([*profile.notes, *table.notes])


def _matched_collectives(options: Namespace, among: Found) -> None:
    if any(getattr(options, name) is not None for name in _OF_ONE_RANK):
        raise Error("ranks are matched whole; add --rank N to use a window, a filter or a device")
    measured = read_all(options, among)
    unread = [f"Passed over {rank.error}" for rank in measured.ranks if rank.error]
    console.show(options, measured.job.collectives(), measured.format, [*among.notes, *unread])
