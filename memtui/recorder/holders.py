"""Who holds each tensor: a search from the program's variables, breadth first."""

import gc
import sys
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any, NamedTuple

import torch

from . import roots
from .code import is_users
from .references import (
    ATOMS,
    GRAPH,
    ITEM,
    container_kind,
    graph_of,
    in_graph,
    items,
    leads_nowhere,
    references,
)
from .storages import Storage, is_a, storage_of

DEAD_CYCLE = "dead cycle: "
_MOST_OBJECTS = 400_000
_SAMPLE = 2000
"""Of a longer container only so many of the last items are searched, and stand for all."""
_LONGEST_PATH = 12

Path = tuple[str, ...]
"""A variable, and the references that lead on from it. All items of a container share one."""


class Container(NamedTuple):
    kind: str
    items: int
    """Of the longest container at its path."""
    is_bounded: bool


@dataclass
class Census:
    storages: dict[tuple[str, int], tuple[Storage, Path]] = field(default_factory=dict)
    totals: dict[tuple[Path, str], list[int]] = field(default_factory=dict)
    """By path and device: bytes, and storages."""
    containers: dict[Path, Container] = field(default_factory=dict)
    objects: dict[Path, Any] = field(default_factory=dict)
    """Those containers themselves. So a census must not be kept."""
    is_partial: bool = False


def census(traceback: TracebackType | None = None, thorough: bool = False) -> Census:
    """`thorough` takes a second or so, for tensors that only a library or a dead cycle holds."""
    search = _Search()
    for scope in roots.scopes(traceback):
        search.run(scope)
    if thorough:
        # The watch compares this census with others that are not thorough.
        totals = {key: list(total) for key, total in search.found.totals.items()}
        is_partial = search.found.is_partial
        everything = gc.get_objects()
        if any(search.has_missed(each) for each in everything if is_a(each, torch.Tensor)):
            search.left += _MOST_OBJECTS * 4
            search.run(roots.libraries_globals())
            if not search.found.is_partial:
                search.run(
                    (DEAD_CYCLE + type(each).__name__, each)
                    for each in everything
                    if _is_users(type(each))
                )
        everything.clear()  # it holds this frame's other variables
        search.found.totals, search.found.is_partial = totals, is_partial
    return search.found


def _is_users(kind: type) -> bool:
    name = type.__getattribute__(kind, "__module__")
    file = (
        getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
        if type(name) is str
        else None
    )
    return name == "__main__" or (isinstance(file, str) and is_users(file))


def _extended(path: Path, reference: str) -> Path:
    """A chain such as `.previous.previous` stays one path, and so does a whole autograd graph."""
    if not reference or path[-1] == GRAPH or len(path) >= _LONGEST_PATH:
        return path
    if reference != ITEM and reference in path[1:]:
        return path[: path.index(reference, 1) + 1]
    return (*path, reference)


class _Search:
    def __init__(self) -> None:
        self.found, self.left = Census(), _MOST_OBJECTS
        self._seen: dict[int, object] = {}
        """It holds each object, so that no other gets its `id` meanwhile."""
        self._objects: deque[tuple[Any, Path, float]] = deque()
        self._optimizers: deque[tuple[Any, Path, float]] = deque()
        self._nodes: deque[tuple[Any, Path, float]] = deque()

    def has_missed(self, tensor: Any) -> bool:
        storage = storage_of(tensor)
        return storage is not None and storage[:2] not in self.found.storages

    def run(self, start: Iterable[roots.Root]) -> None:
        """Optimizers and graphs go last: they lead to every weight, which has a better name."""
        for name, value in start:
            self._add(self._objects, value, (name,), 1)
        while queue := self._objects or self._optimizers or self._nodes:
            if self.left <= 0:
                self.found.is_partial = True
                return
            self.left -= 1
            (self._visit_node if queue is self._nodes else self._visit)(*queue.popleft())

    def _add(self, queue: deque[Any], value: object, path: Path, weight: float) -> None:
        if type(value) not in ATOMS and id(value) not in self._seen:
            self._seen[id(value)] = value
            queue = self._optimizers if is_a(value, torch.optim.Optimizer) else queue
            queue.append((value, path, weight))

    def _visit(self, value: Any, path: Path, weight: float) -> None:
        if is_a(value, torch.Tensor):
            self._count(value, path, weight)
            self._add(self._nodes, graph_of(value), _extended(path, GRAPH), weight)
        elif is_a(value, type) and not _is_users(value):
            return
        elif (kind := container_kind(value)) is not None:
            self._visit_items(value, kind, path, weight)
            if type(value) is kind:
                return
        elif _is_users(type(value)):
            self._add(self._objects, type(value), (type(value).__name__,), 1)
        for reference, other in references(value):
            if not leads_nowhere(other):
                self._add(self._objects, other, _extended(path, reference), weight)

    def _visit_items(self, value: Any, kind: Any, path: Path, weight: float) -> None:
        if not (length := kind.__len__(value)):
            return
        every, inside = items(value, kind), _extended(path, ITEM)
        if all(type(item) in ATOMS for item in every[-_SAMPLE:]):
            return  # such as a list of numbers beside a list of tensors, in one dictionary
        if length > self.found.containers.get(path, Container("", 0, False)).items:
            is_bounded = kind is deque and deque.maxlen.__get__(value) is not None
            self.found.containers[path] = Container(kind.__name__, length, is_bounded)
            self.found.objects[path] = value
        for item in every[-_SAMPLE:]:
            self._add(self._objects, item, inside, weight * max(1, len(every) / _SAMPLE))

    def _visit_node(self, node: Any, path: Path, weight: float) -> None:
        earlier, saved = in_graph(node)
        for each in earlier:
            self._add(self._nodes, each, path, weight)
        for each in saved:
            self._add(self._objects, each, path, weight)

    def _count(self, tensor: Any, path: Path, weight: float) -> None:
        storage = storage_of(tensor)
        if storage is not None and storage[:2] not in self.found.storages:
            self.found.storages[storage[:2]] = storage, path
            total = self.found.totals.setdefault((path, storage.device), [0, 0])
            total[0] += round(storage.bytes * weight)
            total[1] += round(weight)
