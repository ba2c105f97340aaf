"""A snapshot's annotations as marks. They nest, and can lack either partner."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator

from memtui.model.profile import Mark
from memtui.readers.formats.pytorch import names, step_labels
from memtui.readers.formats.pytorch.snapshot.columns import Edge


def marks_of(edges: Iterable[Edge], origin_us: int, last: int) -> tuple[Mark, ...]:
    """Those that reach into the positions from 0 to `last`, and cut to fit them."""
    timed = [
        ((edge.time_us - origin_us) * 1000, edge) for edge in edges if edge.time_us is not None
    ]
    timed.sort(key=lambda pair: pair[0])
    inside = (mark for mark in _ranges(timed, last) if mark.end >= 0 and mark.start <= last)
    cut = (mark._replace(start=max(mark.start, 0), end=min(mark.end, last)) for mark in inside)
    return step_labels.settled(cut)


def _ranges(timed: list[tuple[int, Edge]], last: int) -> Iterator[Mark]:
    opened: defaultdict[str, list[int]] = defaultdict(list)
    step_starts = []
    for time, (is_start, name, _) in timed:
        if not is_start:
            start = opened[name].pop() if opened[name] else time
            yield Mark(name, start, time, names.step_number(name), names.label_phase(name))
            continue
        opened[name].append(time)
        if names.step_number(name) is not None:
            step_starts.append(time)
    for name, starts in opened.items():
        step = names.step_number(name)
        for start in starts:
            following = bisect_right(step_starts, start)
            lasts_to_the_end = step is None or following == len(step_starts)
            yield Mark(name, start, last if lasts_to_the_end else step_starts[following] - 1, step)
