"""Who holds memory, where a recorder looked inside the running program."""

from typing import NamedTuple


class Holder(NamedTuple):
    name: str
    """The way to it from a variable, as in `trainer.history`."""
    container: str | None = None
    """Such as `list`, if it is one."""
    items: int | None = None
    is_bounded: bool = False

    @property
    def is_graph(self) -> bool:
        return self.name.partition(" ")[0].endswith(".grad_fn")

    @property
    def label(self) -> str:
        if self.container is None or self.items is None:
            return self.name
        return f"{self.name} ({self.container}, {self.items:,} item{'s' * (self.items != 1)})"


class Watched(NamedTuple):
    """What one holder had on one device, at some steps of the whole run."""

    holder: Holder
    device: str
    steps: tuple[int, ...]
    bytes: tuple[int, ...]
    tensors: tuple[int, ...]
    site: str | None = None
    """The line that adds to it."""
    is_joined: bool = False
    """The script fills it in a loop and then joins its tensors, and it ran to its end."""


class Truth(NamedTuple):
    """With it, every weight and optimizer state is named, and modules have their full names."""

    holders: tuple[Holder, ...] = ()
    """Those of the tensors, as the detailed steps ended."""
    watched: tuple[Watched, ...] = ()
