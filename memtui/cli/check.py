"""`memtui check`: a gate for CI."""

from argparse import Namespace
from functools import partial
from pathlib import Path

from memtui.analysis.compare import check as gates
from memtui.analysis.compare.check import Result
from memtui.cli import console, exit_codes, streams
from memtui.cli.arguments import DEMO
from memtui.gate.checks import Checks
from memtui.gate.request import Request
from memtui.report import text


def _request(options: Namespace) -> Request:
    return Request(
        paths=[DEMO] if options.demo else list(map(Path, options.paths)),
        scope=gates.Scope(options.device, options.step, options.start, options.end),
        rank=options.rank,
        max_peak=options.max_peak,
        no_leaks=options.no_leaks,
        baseline=None if options.baseline is None else Path(options.baseline),
        max_growth=options.max_growth,
        use_cache=not options.no_cache,
        progress=partial(console.progress, "reading"),
    )


def check(options: Namespace) -> int:
    checks = Checks(_request(options))
    checks.run()
    _report(options, checks.results, checks.format_name, checks.notes)
    if checks.passed is False:
        return exit_codes.FAILED_CHECK
    if unknown := next((result for result in checks.results if result.passed is None), None):
        streams.say(f"memtui: {unknown.subject}: cannot answer --{unknown.check}. {unknown.reason}")
    return exit_codes.BAD_INPUT if unknown else exit_codes.DONE


def _report(
    options: Namespace, results: list[Result], format_name: str | None, notes: list[str]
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
