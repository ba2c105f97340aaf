"""`memtui diff` and `memtui check`: the commands that judge one profile against another, or a limit."""

import re
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from memtui.analysis.compare import check as gates
from memtui.analysis.compare.diff import Comparison, Side, changes
from memtui.analysis.selecting.selection import select
from memtui.cli import EXIT_BAD_INPUT, EXIT_FAILED_CHECK, console
from memtui.cli.arguments import DEMO
from memtui.cli.inputs import found, read, read_one, selection_of
from memtui.model import units
from memtui.model.errors import Error
from memtui.model.profile import Profile
from memtui.readers.folders import Found, discover
from memtui.readers.source import Progress
from memtui.report import text
from memtui.survey import pick


def sides(options: Namespace) -> list[Found]:
    paths = [DEMO] if options.demo else list(map(Path, options.paths))
    if len(paths) not in ((1, 2) if options.steps else (2,)):
        raise Error(
            "diff compares two profiles, or two steps of one: `diff A B`, `diff A --steps 3 7`"
        )
    return [discover([path]) for path in paths]


def comparison(options: Namespace, among: list[Found], progress: Progress | None) -> Comparison:
    profiles = [pick(each, options.rank, progress, not options.no_cache) for each in among]
    chosen = (
        Side.at_peak(
            profile, select(profile, device=options.device, step=step, filter=options.filter)
        )
        for profile, step in zip((profiles[0], profiles[-1]), options.steps or (None, None))
    )
    return Comparison(*chosen)


def diff(options: Namespace) -> None:
    with console.progress("reading") as progress:
        compared = comparison(options, sides(options), progress)
    table = changes(compared)
    if options.format == "text":
        console.emit(options, text.render([[(compared.headline(), "")]], console.terminal(options)))
    console.show(options, table, compared.after.profile.format, compared.notes())


def _growth(given: str) -> gates.Growth:
    if percent := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) *%", given.strip()):
        return gates.Growth(share=float(percent[1]) / 100)
    if re.fullmatch(r"[\d.]*[1-9][\d.]*", given.strip()):
        raise Error(f"--max-growth {given} needs a unit: {given}% or {given}MiB")
    return gates.Growth(size_bytes=units.parse_size(given))


def _profiles(options: Namespace) -> Iterator[Profile]:
    """Every rank of a folder is checked, one at a time."""
    among = found(options)
    if options.rank is not None or len(among.inputs) == 1:
        yield read_one(options, among)
    else:
        yield from (read(options, each) for each in among.inputs)


def check(options: Namespace) -> int:
    if options.max_growth is not None and options.baseline is None:
        raise Error("--max-growth needs --baseline OTHER")
    if options.max_peak is None and not options.no_leaks and options.baseline is None:
        raise Error("check needs --max-peak, --no-leaks or --baseline; see `memtui check --help`")
    limit = None if options.max_peak is None else units.parse_size(options.max_peak)
    allowed, baseline = _growth(options.max_growth or "0"), None
    if options.baseline is not None:
        old = read_one(options, discover([Path(options.baseline)]))
        baseline = Side.at_peak(old, selection_of(options, old))

    results, notes, format_name = [], list[str](), None
    for profile in _profiles(options):
        selection, format_name = selection_of(options, profile), profile.format
        notes += profile.notes
        if limit is not None:
            results.append(gates.max_peak(profile, selection, limit))
        if options.no_leaks:
            results += gates.no_leaks(profile, selection, every_device=options.device is None)
        if baseline is not None:
            results.append(gates.max_growth(baseline, Side.at_peak(profile, selection), allowed))
    options.top = 0
    if options.format == "text":
        console.emit(
            options,
            text.render(([(result.sentence, "")] for result in results), console.terminal(options)),
        )
        console.tell(notes)
    else:
        console.show(options, gates.table(results), format_name, notes)
    if any(result.passed is False for result in results):
        return EXIT_FAILED_CHECK
    if unknown := next((result for result in results if result.passed is None), None):
        print(
            f"memtui: {unknown.file}: cannot answer --{unknown.check}. {unknown.reason}",
            file=sys.stderr,
        )
    return EXIT_BAD_INPUT if unknown else 0
