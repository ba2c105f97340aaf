"""`memtui diff`: two profiles, or two steps of one."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import numpy as np

from memtui.analysis.compare.changes import RowKind, changes_by, changes_of
from memtui.analysis.compare.diff import REST_OF_PEAK, Comparison, Side
from memtui.analysis.compare.leaking import leaking
from memtui.analysis.compare.noise import NOISE_NOTE
from memtui.analysis.selecting.selection import select
from memtui.analysis.table import Table
from memtui.cli import console
from memtui.cli.arguments import DEMO
from memtui.model import units
from memtui.model.errors import Error
from memtui.model.text import plural
from memtui.readers.choosing import open_profile
from memtui.readers.folders import Found, discover
from memtui.readers.source import Progress
from memtui.report import text
from memtui.report.layout.lines import Line

_FEWEST_ROWS = 5
_LINES_AROUND_ROWS = 3


def sides(options: Namespace) -> list[Found]:
    paths = [DEMO] if options.demo else list(map(Path, options.paths))
    if len(paths) not in ((1, 2) if options.steps else (2,)):
        raise Error(
            "diff compares two profiles, or two steps of one: `diff A B`, `diff A --steps 3 7`"
        )
    return [discover([path]) for path in paths]


def comparison(options: Namespace, among: list[Found], progress: Progress | None) -> Comparison:
    profiles = [open_profile(each, options.rank, progress, not options.no_cache) for each in among]
    chosen = (
        Side.at_peak(
            profile, select(profile, device=options.device, step=step, filter=options.filter)
        )
        for profile, step in zip((profiles[0], profiles[-1]), options.steps or (None, None))
    )
    compared = Comparison.of(*chosen)
    return compared if getattr(options, "peaks", False) else compared.like_with_like()


def diff(options: Namespace) -> None:
    with console.progress("reading") as progress:
        compared = comparison(options, sides(options), progress)
    table = changes_by(compared, options.by)
    if options.format == "text":
        where = compared.moment_line() if options.by != "time" else ""
        headlines = compared.headlines()
        if where:
            headlines.append(f"memory compared {where}")
        if where and compared.compares_leaks:
            sentence, is_found = leaking(compared.before.run, compared.after.run)
            if is_found:
                headlines.append(sentence)
        lines = [[(headline, "")] for headline in headlines]
        console.emit(options, text.render(lines, console.terminal(options)))
    if options.format == "text" and options.by != "time" and len(table):
        _print_sections(options, compared, table)
    else:
        why_empty = table.notes[-1] if table.notes else ""
        console.show(options, table, compared.after.profile.format, compared.notes(), why_empty)


def _print_sections(options: Namespace, compared: Comparison, whole: Table) -> None:
    """Operators hold the same memory as sites, so they are a table of their own."""
    kinds: list[RowKind] = [options.by, "operator"] if options.by == "site" else [options.by]
    tables = {kind: table for kind in kinds if len(table := changes_of(compared, kind))}
    limit, terminal = console.row_limit(options), console.terminal(options)
    if options.top is None:
        limit = max(_FEWEST_ROWS, limit // len(tables) - _LINES_AROUND_ROWS)
    notes = [*compared.notes(), *whole.notes]
    for kind, table in tables.items():
        shown = (_without_noise(table) if options.top is None else table).arranged(
            options.sort, limit
        )
        lines: list[Line] = [[], *text.table_lines(shown, terminal.width)]
        words = [_left_out(kind, table, shown)]
        if kind == "operator":
            words.append(_without_operator(whole))
        lines += [[(f" ({each})", "")] for each in words if each]
        console.emit(options, text.render(lines, terminal))
        if "noise" in shown.values("status"):
            notes.append(NOISE_NOTE)
    console.tell(notes)


def _without_noise(table: Table) -> Table:
    """A row whose memory moved stays, however little."""
    is_kept = [bool(row["delta_bytes"]) or row["status"] != "noise" for row in table.rows()]
    return replace(table, order=table.order[np.array(is_kept, bool)])


def _total_change(table: Table) -> int:
    return sum(change or 0 for change in table.values("delta_bytes"))


def _left_out(kind: str, table: Table, shown: Table) -> str:
    if not (count := len(table) - len(shown)):
        return ""
    rest = replace(table, order=np.setdiff1d(table.order, shown.order))
    words = plural(count, f"more {kind} row" if len(shown) else f"{kind} row")
    if any(rest.values("delta_bytes")):
        words += f", {units.signed_size(_total_change(rest))} in all"
    elif set(rest.values("status")) == {"noise"}:
        words += ", within the spread from step to step"
    return f"{words}; --top 0 shows all"


def _without_operator(whole: Table) -> str:
    """What the sites' changes come to beyond the operators'."""
    rows = [row for row in whole.rows() if row["delta_bytes"] and row["name"] != REST_OF_PEAK]
    change = sum(row["delta_bytes"] * (1 if row["kind"] == "site" else -1) for row in rows)
    return f"{units.signed_size(change)} was allocated outside any operator" if change else ""
