"""`memtui check`: a gate for CI."""

import re
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from memtui.analysis.compare import check as gates
from memtui.analysis.compare.diff import Side
from memtui.cli import console, exit_codes, streams
from memtui.cli.inputs import found, read, read_one, selection_of
from memtui.model import units
from memtui.model.errors import Error
from memtui.model.profile import Profile
from memtui.readers.folders import discover
from memtui.report import text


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
    _report(options, results, format_name, notes)
    if any(result.passed is False for result in results):
        return exit_codes.FAILED_CHECK
    if unknown := next((result for result in results if result.passed is None), None):
        streams.say(f"memtui: {unknown.file}: cannot answer --{unknown.check}. {unknown.reason}")
    return exit_codes.BAD_INPUT if unknown else exit_codes.DONE


def _report(
    options: Namespace, results: list[gates.Result], format_name: str | None, notes: list[str]
) -> None:
    """The exit status is the verdict's, whether or not this can be written."""
    options.top = 0
    try:
        if options.format == "text":
            lines = ([(result.sentence, "")] for result in results)
            console.emit(options, text.render(lines, console.terminal(options)))
            console.tell(notes)
        else:
            console.show(options, gates.table(results), format_name, notes)
    except OSError as error:
        streams.abandon_stdout()
        console.tell(notes)
        if not isinstance(error, BrokenPipeError):
            streams.say(f"memtui: the results could not be written: {error.strerror or error}")
