"""Operator calls, and their arguments."""

from dataclasses import dataclass
from typing import NamedTuple

from memtui.model.columns import Indexes, Ints

Shapes = tuple[object, ...]
"""One entry per argument: a tuple of sizes, a tuple of those for a list of tensors, or None."""


class Signature(NamedTuple):
    """The arguments of a call, as far as the file knows them."""

    input_shapes: Shapes | None = None
    input_dtypes: tuple[str | None, ...] | None = None
    input_strides: Shapes | None = None
    output_shapes: Shapes | None = None


@dataclass(frozen=True, eq=False)
class Calls:
    """The rows of the operator table before grouping.

    A column that the file lacks is None; a single missing value is `UNKNOWN`.
    """

    stack: Indexes
    """Ends in the operator's own frame, which has its name and type."""
    parent: Indexes | None = None
    """The enclosing call, or -1. A call's totals include the memory events of those below it."""
    start: Ints | None = None
    """A call with no position belongs to the windows and devices of the points charged to it."""
    end: Ints | None = None
    count: Ints | None = None
    """How many calls a row stands for, if not one."""
    host_ns: Ints | None = None
    self_host_ns: Ints | None = None
    device_ns: Ints | None = None
    self_device_ns: Ints | None = None
    wait_ns: Ints | None = None
    """The part of `device_ns` spent waiting for inputs."""
    host_wait_ns: Ints | None = None
    shortest_ns: Ints | None = None
    longest_ns: Ints | None = None
    """Where a row stands for several calls, the extremes of their times."""
    flop: Ints | None = None
    traffic_bytes: Ints | None = None
    signature: Indexes | None = None
    """An index into `signatures`."""
    signatures: tuple[Signature, ...] = ()
    id: Ints | None = None
    """The producer's own number for the operator."""
    span: Indexes | None = None
    sequence: Ints | None = None
    """While gradients are on, how many graph nodes the thread had made. On a backward call, the
    number of the node that it runs."""

    def __len__(self) -> int:
        return len(self.stack)
