"""Which labels are steps. `ProfilerStep#3` always is; the user's own `step_3` may not be."""

from collections.abc import Callable, Iterable
from itertools import pairwise

from memtui.model.profile import Mark

_PROFILER = "ProfilerStep#"


def settled(marks: Iterable[Mark], note: Callable[[str], None]) -> tuple[Mark, ...]:
    """The marks, with a step's number only on those that are steps.

    The user's labels are, unless the profiler counts steps itself, or a number comes round again:
    `step_1` and `step_2` in every iteration are its stages.
    """
    marks = tuple(marks)
    own = [mark for mark in marks if mark.step is not None and not mark.name.startswith(_PROFILER)]
    if not own:
        return marks
    own.sort(key=lambda mark: (mark.step, mark.start))
    comes_again = any(a.step == b.step and b.start >= a.end for a, b in pairwise(own))
    if comes_again or any(mark.name.startswith(_PROFILER) for mark in marks):
        return tuple(m if m.name.startswith(_PROFILER) else m._replace(step=None) for m in marks)
    if own[0].name == own[-1].name:
        note(f"The label {own[0].name} is taken for a step.")
    else:
        note(
            f"The labels {own[0].name} to {own[-1].name} are taken for steps, and are in no stack."
        )
    return marks


def out_of_stacks(marks: Iterable[Mark]) -> set[str]:
    """Each step has a name of its own, and would split the tree. A user's lone label would not."""
    steps = {mark.name for mark in marks if mark.step is not None}
    return steps if len(steps) > 1 else {name for name in steps if name.startswith(_PROFILER)}
