"""The public Python interface. Everything here is kept working in every later release."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from memtui.analysis.compare import check as gates
from memtui.analysis.compare.changes import DiffBy, changes_by
from memtui.analysis.compare.diff import Comparison, Side
from memtui.analysis.fitting.table import Question, fitted
from memtui.analysis.operators.call_totals import Aggregate
from memtui.analysis.operators.table import OpsBy
from memtui.analysis.selecting.selection import select
from memtui.analysis.summary import summary_fields, summary_notes
from memtui.analysis.table import Table
from memtui.analysis.timing.table import TimeBy
from memtui.analysis.tree.skeleton import TreeBy
from memtui.analysis.tree.work import Metric
from memtui.gate.checks import Checks
from memtui.gate.request import Request
from memtui.model import profile as model
from memtui.model.errors import Error
from memtui.readers.choosing import open_profile
from memtui.readers.folders import discover
from memtui.report.emptiness import summary_emptiness
from memtui.report.writers import envelope
from memtui.runs import survey
from memtui.views import VIEWS, View

__all__ = ["Error", "Profile", "check", "fit", "load", "ranks"]

Rows = list[dict[str, Any]]


class Profile:
    """A loaded profile. Each method returns what the command of its name gives as JSON.

    All take the commands' shared options as keywords: `device`, `filter`, `at`, `step`, and
    `start` and `end` for `--from` and `--to` (nanoseconds, or text such as "12.5ms").
    """

    def __init__(self, profile: model.Profile) -> None:
        self._profile = profile

    def __repr__(self) -> str:
        return f"<memtui.Profile {self._profile.name} ({self._profile.format})>"

    @property
    def notes(self) -> list[str]:
        """What was repaired or left out, and what the file cannot show."""
        return list(self._profile.notes)

    def summary(self, **where: Any) -> dict[str, Any]:
        selection = select(self._profile, **where)
        notes = summary_notes(self._profile, selection.device)
        notes += summary_emptiness(self._profile, selection)
        return {**envelope(self._profile.format, notes), **summary_fields(self._profile, selection)}

    def ops(
        self,
        *,
        by: OpsBy = "name",
        aggregate: Aggregate = "sum",
        peak_tflops: float | None = None,
        sort: str | None = None,
        top: int = 0,
        **where: Any,
    ) -> Rows:
        return self._view(
            "ops", where, sort, top, by=by, aggregate=aggregate, peak_tflops=peak_tflops
        )

    def tree(
        self,
        *,
        by: TreeBy = "path",
        metric: Metric | None = None,
        invert: bool = False,
        all_frames: bool = False,
        depth: int | None = None,
        sort: str | None = None,
        top: int = 0,
        **where: Any,
    ) -> Rows:
        own = {"by": by, "metric": metric or None, "invert": invert, "all_frames": all_frames}
        return _rows(self._ask("tree", where, own).arranged(sort, top, depth).table())

    def tensors(
        self, *, since: str | int | None = None, sort: str | None = None, top: int = 0, **where: Any
    ) -> Rows:
        """`since` is a point, as `at` is. It keeps only the blocks born after it."""
        return self._view("tensors", where, sort, top, since=since)

    def spikes(self, *, sort: str | None = None, top: int = 0, **where: Any) -> Rows:
        return self._view("spikes", where, sort, top)

    def curve(self, *, sort: str | None = None, top: int = 0, **where: Any) -> Rows:
        return self._view("curve", where, sort, top)

    def allocator(self, *, sort: str | None = None, top: int = 0, **where: Any) -> Rows:
        return self._view("allocator", where, sort, top)

    def whatif(
        self,
        drop: str | None = None,
        *,
        scale: float = 0.0,
        allocator: str | None = None,
        **where: Any,
    ) -> Rows:
        """`drop` is a filter. `allocator`, in its place, is "recorded" or the allocator's settings."""
        return self._view("whatif", where, drop=drop, scale=scale, allocator=allocator)

    def advise(self, *, device: str | None = None, sort: str | None = None, top: int = 0) -> Rows:
        return self._view("advise", {"device": device}, sort, top)

    def time(
        self,
        *,
        by: TimeBy = "device",
        device: str | None = None,
        sort: str | None = None,
        top: int = 0,
        **where: Any,
    ) -> Rows:
        """`device` is any that ran kernels, whether or not the file has its memory."""
        return self._view("time", where, sort, top, by=by, accelerator=device)

    def diff(
        self,
        after: "Profile",
        *,
        steps: tuple[int, int] | None = None,
        by: DiffBy = "site",
        peaks: bool = False,
        **where: Any,
    ) -> Rows:
        """The changes from this profile to `after`, which may be itself if `steps` is given."""
        _check_choices(VIEWS["diff"], {"by": by})
        sides = (
            Side.at_peak(each._profile, select(each._profile, **{"step": step, **where}))
            for each, step in zip((self, after), steps or (None, None))
        )
        compared = Comparison.of(*sides)
        return _rows(changes_by(compared if peaks else compared.like_with_like(), by))

    def _view(
        self, name: str, where: dict[str, Any], sort: str | None = None, top: int = 0, **own: Any
    ) -> Rows:
        return _rows(self._ask(name, where, own).arranged(sort, top))

    def _ask(self, name: str, where: dict[str, Any], own: dict[str, Any]) -> Any:
        _check_choices(VIEWS[name], own)
        return VIEWS[name].ask(self._profile, select(self._profile, **where), own)


class Verdict(Rows):
    """The rows of `memtui check`. It is true only if every check passed."""

    def __init__(self, rows: Rows, passed: bool | None, notes: list[str]) -> None:
        super().__init__(rows)
        self.passed = passed
        """False if a check failed; else None if one could not be answered."""
        self.notes = notes

    def __bool__(self) -> bool:
        return self.passed is True

    def __repr__(self) -> str:
        word = {True: "PASS", False: "FAIL", None: "UNKNOWN"}[self.passed]
        return f"<memtui.check {word} {super().__repr__()}>"


Location = str | os.PathLike[str]
Recording = Location | Profile


def load(path: str | os.PathLike[str], *, rank: int | None = None, cache: bool = True) -> Profile:
    """Read a file or a folder in any supported format. Raises `Error` if it cannot be read."""
    return Profile(open_profile(discover([_path(path)]), rank, None, cache))


def fit(
    recordings: Recording | Sequence[Recording],
    *,
    batch: int | Sequence[int] | None = None,
    length: int | Sequence[int] | None = None,
    capacity: int | str | None = None,
    predict: int | Sequence[int] | None = None,
    allocator: str | None = None,
    device: str | None = None,
) -> Rows:
    """The rows of `memtui fit`. The largest that fits is the one whose `kind` is "largest".

    A row's `confidence` says how sure it is. If that is "low", the reasons come as a warning.
    """
    given = [recordings] if isinstance(recordings, (str, os.PathLike, Profile)) else recordings
    asked = Question(
        _several(batch), _several(length), capacity, _several(predict), allocator, device
    )
    asked.recorded(len(given))
    loaded = (each if isinstance(each, Profile) else load(each) for each in given)
    _, table = fitted([each._profile for each in loaded], asked)
    if table.beside["confidence"] == "low":
        warnings.warn(" ".join(table.notes), stacklevel=2)
    return _rows(table)


def ranks(
    paths: Location | Sequence[Location],
    *,
    sort: str | None = None,
    top: int = 0,
    scheduler: str | None = None,
    cache: bool = True,
) -> Rows:
    """The rows of `memtui ranks`. A file that cannot be read is a row with an `error`."""
    measured = survey(discover(_paths(paths)).inputs, None, cache, scheduler)
    measured.require_one()
    return _rows(measured.table().arranged(sort, top))


def check(
    paths: Location | Sequence[Location],
    *,
    max_peak: int | str | None = None,
    no_leaks: bool = False,
    baseline: Location | None = None,
    max_growth: int | str | None = None,
    rank: int | None = None,
    device: str | None = None,
    step: int | None = None,
    start: int | str | None = None,
    end: int | str | None = None,
    cache: bool = True,
) -> Verdict:
    """The rows of `memtui check`, which are true only on a pass: `assert memtui.check(...)`.

    Their `passed` is True, False, or None for "cannot tell". A size is bytes, or text such as
    "20GiB"; `max_growth` may also be a share such as "5%".
    """
    request = Request(
        paths=_paths(paths),
        scope=gates.Scope(device, step, start, end),
        rank=rank,
        max_peak=_size_text(max_peak),
        no_leaks=no_leaks,
        baseline=None if baseline is None else _path(baseline),
        max_growth=_size_text(max_growth),
        use_cache=cache,
    )
    checks = Checks(request)
    checks.run()
    notes = list(dict.fromkeys(checks.notes))
    return Verdict(_rows(gates.table(checks.results)), checks.passed, notes)


def _paths(given: Location | Sequence[Location]) -> list[Path]:
    several = [given] if isinstance(given, (str, os.PathLike, Profile)) else list(given)
    if not several:
        raise Error(f"name a file or a folder by its path, not {given!r}")
    return list(map(_path, several))


def _path(given: object) -> Path:
    """Empty text is refused, since as a path it would be the current folder."""
    if not isinstance(given, (str, os.PathLike)) or given == "":
        raise Error(f"name a file or a folder by its path, not {given!r}")
    return Path(given).expanduser()


def _size_text(size: int | str | None) -> str | None:
    """A float gets no unit, so that a growth of 0.05 is refused and not read as bytes."""
    return None if size is None else f"{size}B" if isinstance(size, int) else str(size)


def _several(values: int | Sequence[int] | None) -> list[int]:
    return [] if values is None else [values] if isinstance(values, int) else list(values)


def _check_choices(view: View, given: dict[str, Any]) -> None:
    for option in view.own:
        choices, value = option.settings.get("choices"), given.get(option.name)
        if choices and value not in (*choices, option.settings.get("default")):
            raise Error(f"{option.name} must be one of {', '.join(choices)}, not {value!r}")


def _rows(table: Table) -> Rows:
    return [{key: _as_in_json(value) for key, value in row.items()} for row in table.rows()]


def _as_in_json(value: Any) -> Any:
    return [_as_in_json(item) for item in value] if isinstance(value, (tuple, list)) else value
