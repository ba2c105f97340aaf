"""`memtui check`: a gate for CI."""

import re
from argparse import Namespace
from collections.abc import Iterator

from memtui.analysis.compare import check as gates
from memtui.analysis.compare.check import MAX_GROWTH, MAX_PEAK, NO_LEAKS, Result
from memtui.cli import console, exit_codes, streams
from memtui.cli.baseline import Baseline
from memtui.cli.inputs import found, read
from memtui.model import units
from memtui.model.errors import Error
from memtui.model.profile import Profile
from memtui.model.ranks import rank_in_name, rank_of
from memtui.readers.folders import Found
from memtui.readers.loading import Input
from memtui.report import text


def _growth(given: str) -> gates.Growth:
    if percent := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) *%", given.strip()):
        return gates.Growth(share=float(percent[1]) / 100)
    if re.fullmatch(r"[\d.]*[1-9][\d.]*", given.strip()):
        raise Error(f"--max-growth {given} needs a unit: {given}% or {given}MiB")
    return gates.Growth(size_bytes=units.parse_size(given))


class _Checks:
    """The checks asked for, and their results so far. Profiles are read one at a time."""

    def __init__(self, options: Namespace) -> None:
        self._options = options
        self._scope = gates.Scope(options.device, options.step, options.start, options.end)
        self._limit = None if options.max_peak is None else units.parse_size(options.max_peak)
        self._allowed = _growth(options.max_growth or "0")
        self._among = found(options)
        self._baseline = None if options.baseline is None else Baseline(options, self._among)
        asked = {
            MAX_PEAK: self._limit is not None,
            NO_LEAKS: options.no_leaks,
            MAX_GROWTH: self._baseline is not None,
        }
        self._names = [name for name, is_asked in asked.items() if is_asked]
        self.results: list[Result] = []
        self.notes: list[str] = []
        self.format_name: str | None = None

    def run(self) -> None:
        inputs, rank = self._among.inputs, self._options.rank
        likely = [each for each in inputs if self._may_be_wanted(each.name)]
        self._check_each(likely)
        if not self.results:  # a file's content can give it another rank than its name does
            self._check_each([each for each in inputs if not self._may_be_wanted(each.name)])
        if not self.results:
            raise Error(f"none of these profiles has rank {rank}; `memtui ranks` lists them")
        self._doubt_passed_over(self._among, self._names)
        if self._baseline is not None:
            self._doubt_passed_over(self._baseline.found, [MAX_GROWTH])
            for each in self._baseline.unused():
                reason = "No profile that was checked goes with this one of the baseline."
                self._cannot_answer([MAX_GROWTH], each.name, reason)

    def _may_be_wanted(self, name: str) -> bool:
        return self._options.rank is None or rank_in_name(name) in (None, self._options.rank)

    def _check_each(self, inputs: list[Input]) -> None:
        for chosen in inputs:
            try:
                profile = read(self._options, chosen)
                if self._options.rank in (None, rank_of(profile)):
                    self.format_name = profile.format
                    self.notes += profile.notes
                    for name in self._names:
                        self.notes += gates.exemptions(profile, self._scope, name)
                    self.results += self._results_of(chosen, profile)
            except Error as error:
                if len(self._among.inputs) == 1:
                    raise
                # One bad file must not hide the failure of another.
                self._cannot_answer(self._names, chosen.name, str(error))
                if self._baseline is not None:
                    self._baseline.skip(chosen)

    def _results_of(self, chosen: Input, profile: Profile) -> Iterator[Result]:
        if self._limit is not None:
            yield from gates.max_peak(profile, self._scope, self._limit)
        if self._options.no_leaks:
            yield from gates.no_leaks(profile, self._scope)
        if self._baseline is not None:
            try:
                old = self._baseline.counterpart(chosen, profile)
                yield from gates.max_growth(old, profile, self._scope, self._allowed)
            except Error as error:
                yield Result.unknown(MAX_GROWTH, profile.name, str(error))

    def _doubt_passed_over(self, among: Found, checks: list[str]) -> None:
        self.notes += among.notes
        for each in among.suspects:
            if self._may_be_wanted(each.name):
                advice = "Mend or move it, or name the profiles."
                reason = f"It was passed over, though {each.suspicion}. {advice}"
                self._cannot_answer(checks, each.name, reason)

    def _cannot_answer(self, checks: list[str], file: str, reason: str) -> None:
        reason = reason.removeprefix(f"{file}: ")
        self.results += [Result.unknown(name, file, reason) for name in checks]


def check(options: Namespace) -> int:
    if options.max_growth is not None and options.baseline is None:
        raise Error("--max-growth needs --baseline OTHER")
    if options.max_peak is None and not options.no_leaks and options.baseline is None:
        raise Error("check needs --max-peak, --no-leaks or --baseline; see `memtui check --help`")
    checks = _Checks(options)
    checks.run()
    _report(options, checks.results, checks.format_name, checks.notes)
    if any(result.passed is False for result in checks.results):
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
