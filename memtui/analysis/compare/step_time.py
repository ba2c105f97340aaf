"""The change in step time between two profiles, and in how the device spent it."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from memtui.analysis.selecting.selection import Selection, time_window
from memtui.analysis.table import Table, Unit
from memtui.analysis.timing.causes import Cause
from memtui.analysis.timing.losses import idle_by_cause, idle_lead_in
from memtui.analysis.timing.split import busy_devices, main_device, stretch_of, timed_steps
from memtui.model.profile import Profile
from memtui.model.units import duration

_PARTS = ("compute", "exposed_comm", "exposed_copy", "idle")
_TELLING_SHARE = 0.02
"""A smaller change, as a share of the longer side, is left out of the sentence."""
_COLUMNS = (
    ("delta_ns", "Change", Unit.SIGNED_NS),
    ("before_ns", "Before", Unit.NS),
    ("after_ns", "After", Unit.NS),
    ("kind", "Kind", Unit.TEXT),
    ("name", "Name", Unit.TEXT),
)

Key = tuple[str, str]
"""A row's kind and name."""
_STEP = ("step", "step")


class TimeChange(NamedTuple):
    """Only what both sides know."""

    before: Counter[Key]
    after: Counter[Key]
    is_per_step: bool

    @classmethod
    def of(cls, sides: Sequence[tuple[Profile, Selection]]) -> "TimeChange":
        step_ns = [_step_ns(*side) for side in sides]
        is_per_step = None not in step_ns
        before, after = (_device_time(*side, is_per_step) for side in sides)
        if not (before and after):
            before, after = Counter(), Counter()
        if is_per_step:
            before[_STEP], after[_STEP] = (each or 0 for each in step_ns)
        return cls(before, after, is_per_step)

    @property
    def step_ns(self) -> tuple[int | None, int | None]:
        return (self.before[_STEP], self.after[_STEP]) if self.is_per_step else (None, None)

    def _words(self, key: Key, title: str) -> str:
        return f"{title} {duration(self.before[key])} → {duration(self.after[key])}"

    def step_sentence(self) -> str:
        if not self.is_per_step:
            return ""
        change = self.after[_STEP] - self.before[_STEP]
        return f"{self._words(_STEP, 'step')} ({'+' * (change > 0)}{duration(change)})"

    def split_sentence(self) -> str:
        """The largest changes. Idle time is given by its causes."""
        titles = {("cause", each.label): f"idle for {each.title}" for each in Cause if each.is_idle}
        titles |= {
            ("part", "compute"): "compute",
            ("part", "exposed_comm"): Cause.COMMUNICATION.title,
            ("part", "exposed_copy"): Cause.COPY.title,
        }
        whole = max(
            sum(side["part", part] for part in _PARTS) for side in (self.before, self.after)
        )
        moved = {key: abs(self.after[key] - self.before[key]) for key in titles}
        keys = [key for key in titles if moved[key] > _TELLING_SHARE * whole]
        keys.sort(key=moved.__getitem__, reverse=True)
        return ", ".join(self._words(key, titles[key]) for key in keys[:3])

    def table(self) -> Table:
        """The step, then the parts of the device's time, then the causes within its idle part."""
        rows = [
            (self.after[key] - self.before[key], self.before[key], self.after[key], *key)
            for key in dict.fromkeys([*self.before, *self.after])
        ]
        rows.sort(key=lambda row: (("step", "part", "cause").index(row[3]), -abs(row[0])))
        notes = []
        if not self.is_per_step:
            notes.append("Step time is not compared: both profiles need steps.")
        if ("part", "idle") not in self.before:
            notes.append("The device's time is not compared: both profiles need timed kernels.")
        else:
            notes.append(f"The device's time is {'per step' if self.is_per_step else 'in all'}.")
        return Table.of_rows(_COLUMNS, rows, notes=tuple(notes))


def _windows(profile: Profile, selection: Selection) -> list[tuple[int, int]]:
    """The chosen step, or all of them."""
    if selection.window is not None:
        window = time_window(profile, selection)
        return [] if window is None else [window]
    return [(step.start, step.end) for step in timed_steps(profile)]


def _step_ns(profile: Profile, selection: Selection) -> int | None:
    windows = _windows(profile, selection)
    return sum(end - start for start, end in windows) // len(windows) if windows else None


def _device_time(profile: Profile, selection: Selection, is_per_step: bool) -> Counter[Key]:
    spent, device = Counter[Key](), main_device(profile, selection.device)
    if device is None:
        return spent
    busy, windows = busy_devices(profile)[device], _windows(profile, selection)
    stretch, count = busy.span, 1
    if is_per_step:
        first, last = (stretch_of(profile, device, windows[at]) for at in (0, -1))
        stretch, count = (first[0], last[1]), len(windows)
    totals = busy.totals(stretch)
    for part in _PARTS:
        spent["part", part] = totals[f"{part}_ns"] // count
    if stretch[0] == busy.span[0] and (before := idle_lead_in(profile, device)):
        spent["part", "lead_in"] = before.lost_ns // count
    for loss in idle_by_cause(profile, device, stretch):
        spent["cause", loss.cause.label] = loss.lost_ns // count
    return spent
