"""The public Python interface. Everything here is kept working in every later release."""

import os
from pathlib import Path
from typing import Any, get_args

from memtui.analysis.compare.diff import Comparison, Side, changes
from memtui.analysis.memory.allocator import pools
from memtui.analysis.memory.curve import curve
from memtui.analysis.memory.live import tensors
from memtui.analysis.memory.whatif import what_if
from memtui.analysis.operators.call_totals import Aggregate
from memtui.analysis.operators.table import OpsBy, operators
from memtui.analysis.selecting.selection import select
from memtui.analysis.summary import summary, summary_notes
from memtui.analysis.table import Table
from memtui.analysis.tree.skeleton import Grouping, TreeBy
from memtui.analysis.tree.values import Metric, default_metric, tree
from memtui.model import profile as model
from memtui.model.errors import Error
from memtui.readers.folders import discover
from memtui.report.writers import envelope
from memtui.runs import open_profile

__all__ = ["Error", "Profile", "load"]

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
        return {**envelope(self._profile.format, notes), **summary(self._profile, selection)}

    def ops(
        self,
        *,
        by: OpsBy = "name",
        aggregate: Aggregate = "sum",
        sort: str | None = None,
        top: int = 0,
        **where: Any,
    ) -> Rows:
        _check(by=(by, OpsBy), aggregate=(aggregate, Aggregate))
        table = operators(self._profile, select(self._profile, **where), by, aggregate)
        return _rows(table.arranged(sort, top))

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
        selection = select(self._profile, **where)
        metric = metric or default_metric(self._profile, selection.device)
        _check(by=(by, TreeBy), metric=(metric, Metric))
        result = tree(self._profile, selection, Grouping(by, invert, all_frames), metric)
        return _rows(result.arranged(sort, top, depth).table())

    def tensors(self, *, sort: str | None = None, top: int = 0, **where: Any) -> Rows:
        return _rows(tensors(self._profile, select(self._profile, **where)).arranged(sort, top))

    def curve(self, *, sort: str | None = None, top: int = 0, **where: Any) -> Rows:
        return _rows(curve(self._profile, select(self._profile, **where)).arranged(sort, top))

    def allocator(self, *, sort: str | None = None, top: int = 0, **where: Any) -> Rows:
        return _rows(pools(self._profile, select(self._profile, **where)).arranged(sort, top))

    def whatif(self, drop: str, *, scale: float = 0.0, **where: Any) -> Rows:
        """`drop` is a filter."""
        selection = select(self._profile, **{**where, "filter": drop})
        return _rows(what_if(self._profile, selection, scale).table())

    def diff(self, after: "Profile", *, steps: tuple[int, int] | None = None, **where: Any) -> Rows:
        """The changes from this profile to `after`, which may be itself if `steps` is given."""
        sides = (
            Side.at_peak(each._profile, select(each._profile, **{"step": step, **where}))
            for each, step in zip((self, after), steps or (None, None))
        )
        return _rows(changes(Comparison.of(*sides)))


def load(path: str | os.PathLike[str], *, rank: int | None = None, cache: bool = True) -> Profile:
    """Read a file or a folder in any supported format. Raises `Error` if it cannot be read."""
    return Profile(open_profile(discover([Path(path).expanduser()]), rank, None, cache))


def _check(**options: tuple[str, Any]) -> None:
    for name, (value, allowed) in options.items():
        if value not in get_args(allowed):
            raise Error(f"{name} must be one of {', '.join(get_args(allowed))}, not {value!r}")


def _rows(table: Table) -> Rows:
    return [{key: _as_in_json(value) for key, value in row.items()} for row in table.rows()]


def _as_in_json(value: Any) -> Any:
    return [_as_in_json(item) for item in value] if isinstance(value, (tuple, list)) else value
