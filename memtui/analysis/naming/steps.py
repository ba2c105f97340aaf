"""The training steps of a run."""

from bisect import bisect_right
from typing import NamedTuple

from memtui.analysis.memo import remembered
from memtui.model.frames import Phase
from memtui.model.profile import Mark, Profile


class Step(NamedTuple):
    number: int
    start: int
    end: int
    """Positions, both included."""


def marks_of(profile: Profile, device: str | None) -> list[Mark]:
    return [mark for mark in profile.marks if mark.device in (None, device)]


@remembered
def steps(profile: Profile, device: str | None) -> tuple[Step, ...]:
    """From step marks; without any, each optimizer update ends a step."""
    marks = marks_of(profile, device)
    numbered: dict[int, Step] = {}
    for mark in marks:
        if mark.step is not None:
            numbered.setdefault(mark.step, Step(mark.step, mark.start, mark.end))
    if numbered:
        return tuple(numbered.values())

    updates = [mark for mark in marks if mark.phase == Phase.OPTIMIZER]
    found: list[Step] = []
    for mark in updates:
        start = found[-1].end + 1 if found else 0
        # With several optimizers, or one that wraps another, only the first counts.
        if mark.name == updates[0].name and mark.start >= start:
            found.append(Step(len(found), start, mark.end))
    return tuple(found)


def step_at(known: tuple[Step, ...], position: int) -> Step | None:
    at = bisect_right(known, position, key=lambda step: step.start) - 1
    return known[at] if at >= 0 and position <= known[at].end else None
