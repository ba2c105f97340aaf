"""The panes of one screen, in the order of their tabs. Each is made when it is first wanted."""

from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

from memtui.tui.panes.base import Pane

PaneType = TypeVar("PaneType", bound=Pane)


class Deck(Generic[PaneType]):
    def __init__(self, titles: Sequence[tuple[str, str]], make: Callable[[int], PaneType]) -> None:
        """`titles` has each pane's title, and its brief one."""
        self.titles, self._make = titles, make
        self._made: dict[int, PaneType] = {}

    @classmethod
    def of(cls, *panes: PaneType) -> "Deck[PaneType]":
        return cls([(pane.title, pane.title) for pane in panes], panes.__getitem__)

    def __len__(self) -> int:
        return len(self.titles)

    def __getitem__(self, index: int) -> PaneType:
        """It counts round, past either end."""
        index %= len(self)
        if index not in self._made:
            self._made[index] = self._make(index)
            self._made[index].title = self.titles[index][0]
        return self._made[index]

    def __iter__(self) -> Iterator[PaneType]:
        return map(self.__getitem__, range(len(self)))

    def made(self) -> list[PaneType]:
        return [self._made[index] for index in sorted(self._made)]

    def index_of(self, title: str) -> int:
        return [whole for whole, _ in self.titles].index(title)
