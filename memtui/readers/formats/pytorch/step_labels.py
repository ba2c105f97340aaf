"""Which labels are steps. `ProfilerStep#3` always is; the user's own `step_3` may not be."""

from collections.abc import Callable, Iterable
from itertools import pairwise

from memtui.model.profile import Mark

_PROFILER = "ProfilerStep#"


def settled(marks: Iterable[Mark]) -> tuple[Mark, ...]:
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
    return marks


def out_of_stacks(marks: Iterable[Mark], note: Callable[[str], None]) -> set[str]:
    """Each step has a name of its own, and would split the tree. A user's lone label would not."""
    numbered = sorted((mark.step, mark.name) for mark in marks if mark.step is not None)
    steps = list(dict.fromkeys(name for _, name in numbered))
    if not steps or steps[0].startswith(_PROFILER):
        return set(steps)
    if len(steps) == 1:
        note(f"The label {steps[0]} is taken for a step.")
        return set()
    note(f"The labels {steps[0]} to {steps[-1]} are taken for steps, and are in no stack.")
    return set(steps)
