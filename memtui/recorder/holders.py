"""Who holds each tensor: a search from the program's variables, breadth first.

Its cost does not depend on the heap's size. All items of a container share one path, and a path
is only probed until it has led to a tensor. So a data set of millions of plain objects costs a few
thousand visits. Where there are too many tensors to visit, a sample stands for all.
"""

import gc
import inspect
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from traceback import walk_stack, walk_tb
from types import FrameType, TracebackType
from typing import Any, NamedTuple

from . import races
from .references import (
    GRAPH,
    ITEM,
    ClassTraits,
    Kinds,
    Storage,
    graph_of,
    is_atom,
    last_items,
    module_globals,
    storage_of,
)
from .safety import is_recorders, is_users
from .tracing import drop_the_copy_of_variables

# Where a search for tensors starts: the variables of the running program.

Root = tuple[str, object]


def _locals(frame: FrameType) -> dict[str, Any]:
    variables = dict(frame.f_locals)
    if frame.f_trace is None:
        drop_the_copy_of_variables(frame)
    return variables


def variable(frame: FrameType, name: str) -> object:
    """A variable's value, as the frame's own code would find it; None if there is none."""
    own = _locals(frame) if _is_a_function(frame) else {}
    return own[name] if name in own else frame.f_globals.get(name)


def _variables(names: dict[str, Any], pattern: str) -> Iterator[Root]:
    for name, value in list(names.items()):
        if type(name) is str and name.isidentifier() and not name.startswith("__"):
            yield pattern.format(name), value


def _running(traceback: TracebackType | None) -> list[FrameType]:
    """The running functions' frames, outermost first.

    None of the recorder's is kept: a frame that held itself would linger.
    """
    stacks = [[frame for frame, _ in walk_tb(traceback)]]
    stacks += [
        [frame for frame, _ in walk_stack(innermost) if _is_a_function(frame)][::-1]
        for innermost in sys._current_frames().values()
    ]
    return [frame for stack in stacks for frame in stack if _is_a_function(frame)]


def _is_a_function(frame: FrameType) -> bool:
    code = frame.f_code
    return bool(code.co_flags & inspect.CO_OPTIMIZED) and not is_recorders(code.co_filename)


def _frames(traceback: TracebackType | None, users: bool) -> Iterator[Iterator[Root]]:
    for frame in _running(traceback):
        if is_users(frame.f_code.co_filename) == users:
            names = _locals(frame)
            yield _variables(names, f"{frame.f_code.co_name}():{{}}")


def _modules(users: bool) -> Iterator[Root]:
    for name, module in list(sys.modules.items()):
        names = module_globals(module)
        file: Any = names.get("__file__")
        is_other = name != "__main__" and type(file) is str and not is_recorders(file)
        if is_other and is_users(file) == users:
            yield from _variables(names, f"{name}.{{}}")


def scopes(traceback: TracebackType | None) -> Iterator[Iterator[Root]]:
    """Each scope's roots, longest-lived first, so that a tensor keeps its name at every look."""
    yield _variables(module_globals(sys.modules.get("__main__")), "{}")
    yield _modules(users=True)
    yield from _frames(traceback, users=True)
    yield from _frames(traceback, users=False)


def libraries_globals() -> Iterator[Root]:
    return _modules(users=False)


# The search.

DEAD_CYCLE = "dead cycle: "
_MOST_VISITS = 200_000
_PROBE_ITEMS, _LEAST_PROBE_ITEMS = 128, 8
"""How many items are probed: of the first container at a path, and at least of each later one."""
_PROBE_VISITS, _PROBE_VISITS_BELOW = 256, 20_000
"""Visits allowed until a tensor is found: at one path, and below one attribute of a variable."""
_SPARE_VISITS = 20_000
"""The visits allowed for what the probes put off, once all else is done."""
_SAMPLE, _SAMPLE_AT_A_PATH = 2000, 4000
"""So many of a container's last items are searched, and of all the containers at one path."""
_LEAST_TO_SCALE = 16
"""Fewer storages in a sample may be all there are, as when every item is a view of one tensor."""
_LONGEST_PATH = 12
_LARGEST_HEAP_TO_LIST = 2_500_000
"""In Python's own blocks. Listing every object takes time, and copies pages that workers share."""
_UNHELD_BYTES = 16 << 10

Path = tuple[str, ...]
"""A variable, and the references that lead on from it."""


def name_of(path: Path) -> str:
    function, is_local, variable = "".join(path).partition("():")
    return f"{variable} in {function}()" if is_local else function


class Container(NamedTuple):
    kind: str
    items: int
    """The length of the longest container at its path."""
    is_bounded: bool


@dataclass
class Census:
    """What one search found. It refers to the program's own objects, so it must not be kept."""

    storages: dict[tuple[str, int], tuple[Storage, Path]] = field(default_factory=dict)
    totals: dict[tuple[Path, str], list[int]] = field(default_factory=dict)
    """By path and device: bytes, and storages."""
    containers: dict[Path, Container] = field(default_factory=dict)
    objects: dict[Path, Any] = field(default_factory=dict)
    """The objects that `containers` describes."""
    tensors: list[Any] = field(default_factory=list)
    """One for each storage."""
    models: list[Any] = field(default_factory=list)
    """The modules and optimizers on the way."""
    spent_in_vain: bool = False
    """All the spare visits went on plain data."""
    is_partial: bool = False
    """The search ran out of visits, so what it missed would seem to have been freed."""


@races.backward_held_off()
def census(
    traceback: TracebackType | None, levels: dict[str, int] | None, has_spare_visits: bool
) -> Census:
    """Search the program. If `levels` show unheld bytes, also search libraries and dead cycles."""
    search = _Search(sample_at_a_path=_SAMPLE_AT_A_PATH * (1 if levels is None else 10))
    for scope in scopes(traceback):
        search.run(scope)
    if has_spare_visits:
        search.use_spare_visits()
    search.add_up()  # the watch compares these totals with those of searches that end here
    found, is_partial = search.found, search.found.is_partial
    if levels is not None and search.has_missed(levels):
        search.left = _MOST_VISITS * 2
        search.run(libraries_globals())
        if search.left > 0 and search.has_missed(levels):
            search.run(search.dead_cycles())
    found.is_partial = is_partial
    return found


def extended(path: Path, reference: str) -> Path:
    """The path plus a reference. `.previous.previous` stays one path, as does an autograd graph."""
    if not reference or path[-1] == GRAPH or len(path) >= _LONGEST_PATH:
        return path
    if reference != ITEM and reference in path[1:]:
        return path[: path.index(reference, 1) + 1]
    return (*path, reference)


@dataclass
class _Sample:
    """A container, and how many of its last items have been taken."""

    container: Any
    kind: Any
    length: int
    outer: "_Sample | None"
    taken: int = 0

    @property
    def scale(self) -> float:
        return self.length / self.taken * (self.outer.scale if self.outer else 1)


_Visit = tuple[Any, Path, _Sample | None]


class _Search:
    def __init__(self, sample_at_a_path: int) -> None:
        self.found, self.left = Census(), _MOST_VISITS
        self._sample_at_a_path, self._kinds = sample_at_a_path, Kinds()
        self._seen: dict[int, object] = {}
        """Each object met, by `id`. Holding the object keeps another from getting that `id`."""
        self._objects: deque[_Visit] = deque()
        self._optimizers: deque[_Visit] = deque()
        self._nodes: deque[_Visit] = deque()
        self._fruitful: set[Path] = set()
        """The paths that have led to a tensor."""
        self._visits: Counter[Path] = Counter()
        self._visits_below: Counter[Path] = Counter()
        self._more_visits: dict[Path, int] = {}
        self._put_off: defaultdict[Path, list[_Visit | _Sample]] = defaultdict(list)
        self._may_resume = False
        """A path has become fruitful, or a container was put off, since the last resumption."""
        self._sampled: set[int] = set()
        """The `id` of each kind that was met in a sample, whose other instances were passed over."""
        self._counted: list[tuple[Storage, Path, _Sample | None]] = []

    def run(self, start: Iterable[Root]) -> None:
        for name, value in start:
            self._add(value, (name,), None)
        self._drain()

    def _drain(self) -> None:
        """Visit all that waits. Optimizers and graphs go last, or they would name every weight."""
        while self._objects or self._resume_fruitful() or self._optimizers or self._nodes:
            if self.left <= 0:
                self.found.is_partial = True
                return
            self.left -= 1
            if self._objects:
                self._probe(*self._objects.popleft())
            elif self._optimizers:
                self._visit(*self._optimizers.popleft())
            elif self._nodes:
                self._visit_node(*self._nodes.popleft())

    def _resume_fruitful(self) -> bool:
        if self._may_resume:
            self._may_resume = False
            for path in [each for each in self._put_off if each in self._fruitful]:
                self._resume(path)
        return bool(self._objects)

    def use_spare_visits(self) -> None:
        """Search what was put off, small containers first: a tensor may hide among plain items."""

        def size(path: Path) -> int:
            return sum(each.length if type(each) is _Sample else 1 for each in self._put_off[path])

        last, tensors = self.left - _SPARE_VISITS, len(self.found.tensors)
        for path in sorted(self._put_off, key=size):
            if self.left > last and path in self._put_off:
                self._more_visits[path] = _SAMPLE
                self.left -= self._resume(path) // 8  # passing over an atom has a cost too
                self._drain()
        self.found.spent_in_vain = self.left <= last and len(self.found.tensors) == tensors

    def _resume(self, path: Path) -> int:
        """Queue what was put off at a path. Returns how many more items were taken."""
        waiting, taken = self._put_off.pop(path), 0
        share = min(_SAMPLE, max(1, self._sample_at_a_path // len(waiting)))
        for each in waiting:
            if isinstance(each, _Sample):
                taken += self._take(each, path, share)
            else:
                self._objects.append(each)
        return taken

    def _add(self, value: object, path: Path, sample: _Sample | None) -> None:
        if is_atom(value) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        is_optimizer = self._kinds.of(value).is_optimizer
        (self._optimizers if is_optimizer else self._objects).append((value, path, sample))

    def _probe(self, value: Any, path: Path, sample: _Sample | None) -> None:
        self._visits[path] += 1
        self._visits_below[path[:2]] += 1
        allowed = _PROBE_VISITS + self._more_visits.get(path, 0)
        is_tried = (self._visits[path] > allowed and path not in self._fruitful) or (
            self._visits_below[path[:2]] > _PROBE_VISITS_BELOW and path[:2] not in self._fruitful
        )
        if is_tried and not self._kinds.of(value).is_tensor:
            self._put_off[path].append((value, path, sample))
        else:
            self._visit(value, path, sample)

    def _visit(self, value: Any, path: Path, sample: _Sample | None) -> None:
        kind = self._kinds.of(value)
        if kind.is_tensor:
            self._count(value, path, sample)
            self._add_node(graph_of(value), extended(path, GRAPH), sample)
        elif kind.container is not None:
            self._visit_items(value, kind, path, sample)
            if kind.type is kind.container:
                return
        elif kind.is_module or kind.is_optimizer:
            self.found.models.append(value)
        if kind.is_users and not kind.is_tensor:
            self._add(kind.type, (kind.name,), None)
            if sample is not None and sample.scale > 1:
                self._sampled.add(id(kind))
        for reference, other in kind.references(value):
            self._add(other, extended(path, reference), sample)

    def _visit_items(
        self, value: Any, kind: ClassTraits, path: Path, outer: _Sample | None
    ) -> None:
        if not (length := kind.container.__len__(value)):
            return
        sample, inside = _Sample(value, kind.container, length, outer), extended(path, ITEM)
        self._take(
            sample, inside, max(_LEAST_PROBE_ITEMS, _PROBE_ITEMS // max(1, self._visits[path]))
        )
        if sample.taken < length:
            self._put_off[inside].append(sample)
            self._may_resume = True

    def _take(self, sample: _Sample, inside: Path, count: int) -> int:
        start, sample.taken = sample.taken, min(sample.length, sample.taken + count)
        items = last_items(sample.container, sample.kind, start, sample.taken)
        items = [each for each in items if not is_atom(each)]
        # A list of numbers must not stand for the list of tensors beside it in one dictionary.
        if items and inside[-1] == ITEM:
            self._note_container(sample, inside[:-1])
        for item in items:
            self._add(item, inside, sample)
        return sample.taken - start

    def _note_container(self, sample: _Sample, path: Path) -> None:
        if sample.length > self.found.containers.get(path, Container("", 0, False)).items:
            is_bounded = sample.kind is deque and deque.maxlen.__get__(sample.container) is not None
            self.found.containers[path] = Container(sample.kind.__name__, sample.length, is_bounded)
            self.found.objects[path] = sample.container

    def _add_node(self, node: Any, path: Path, sample: _Sample | None) -> None:
        if node is not None and id(node) not in self._seen:
            self._seen[id(node)] = node
            self._nodes.append((node, path, sample))

    def _visit_node(self, node: Any, path: Path, sample: _Sample | None) -> None:
        earlier, saved = self._kinds.in_graph(node)
        for each in earlier:
            self._add_node(each, path, sample)
        for each in saved:
            self._add(each, path, sample)

    def _count(self, tensor: Any, path: Path, sample: _Sample | None) -> None:
        if path not in self._fruitful:
            self._fruitful.update(path[:length] for length in range(1, len(path) + 1))
            self._may_resume = True
        storage = storage_of(tensor)
        if storage is not None and storage[:2] not in self.found.storages:
            self.found.storages[storage[:2]] = storage, path
            self.found.tensors.append(tensor)
            self._counted.append((storage, path, sample))

    def add_up(self) -> None:
        storages_at = Counter(path for _, path, _ in self._counted)
        sums: defaultdict[tuple[Path, str], list[float]] = defaultdict(lambda: [0, 0])
        for storage, path, sample in self._counted:
            scale = sample.scale if sample and storages_at[path] >= _LEAST_TO_SCALE else 1
            sums[path, storage.device][0] += storage.bytes * scale
            sums[path, storage.device][1] += scale
        self.found.totals = {key: list(map(round, own)) for key, own in sums.items()}

    def has_missed(self, levels: dict[str, int]) -> bool:
        held: Counter[str] = Counter()
        for storage, _ in self.found.storages.values():
            held[storage.device] += storage.bytes
        return not levels or any(
            level - held[name] > _UNHELD_BYTES for name, level in levels.items()
        )

    def dead_cycles(self) -> list[Root]:
        """The user's objects that no variable leads to."""
        if sys.getallocatedblocks() > _LARGEST_HEAP_TO_LIST:
            return []
        others = ((each, self._kinds.of(each)) for each in gc.get_objects())
        return [
            (DEAD_CYCLE + kind.name, each)
            for each, kind in others
            if kind.is_users and id(each) not in self._seen and id(kind) not in self._sampled
        ]
