"""What a plan and its derived JSON have in common: nodes, in execution order, as a profile."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from memtui.model.builders.timelines import plan_timeline
from memtui.model.calls import Calls, Signature
from memtui.model.columns import Interner, Ints, ints
from memtui.model.frames import Phase
from memtui.model.memory import MemoryTimeline
from memtui.model.profile import Mark, Profile, RecordingHints
from memtui.model.stacks import StackBuilder
from memtui.readers.formats.mindspore.sidecars import Node, rank_of
from memtui.readers.parsing.python_frames import scoped_operator
from memtui.readers.source import Source


def operator_type(name: str) -> str:
    """`Conv2D`, from `Default/net/Conv2D-op2`."""
    return re.sub(r"-op\d+.*", "", name.rpartition("/")[2])


class Graphs:
    """Each node is a point of its graph's timeline, and one call in the operator table."""

    def __init__(self) -> None:
        self.builder = StackBuilder()
        self.timelines: list[MemoryTimeline] = []
        self.marks: list[Mark] = []
        self._signatures: Interner[Signature] = Interner()
        self._calls: list[tuple[Ints, Ints, Ints]] = []

    def stacks(self, nodes: Sequence[Node]) -> Ints:
        named = (scoped_operator(n.full_name, operator_type(n.full_name), "/") for n in nodes)
        return ints(map(self.builder.add, named))

    def timeline(
        self,
        graph_id: int,
        nodes: Sequence[Node],
        ids: Ints,
        stack: Ints,
        level: Ints,
        static_bytes: int,
    ) -> MemoryTimeline:
        """The graph's timeline. Complete it, and append it to `timelines`."""
        device, first = f"graph:{graph_id}", sum(len(stack) for stack, _, _ in self._calls)
        if any(memory.device == device for memory in self.timelines):
            device += f"/{len(self.timelines)}"
        self._calls.append((stack, ids, self._signatures.column(node.signature for node in nodes)))
        memory = plan_timeline(device, level, stack, static_bytes)
        return replace(memory, call=first + np.arange(len(stack)))

    def mark(self, memory: MemoryTimeline, points: dict[str, int]) -> None:
        for name, at in points.items():
            phase = Phase.FORWARD if name == "fp_start" else Phase.NONE
            self.marks.append(Mark(name, at, at, phase=phase, device=memory.device))

    def profile(self, source: Source, format_name: str, capacity_bytes: int | None) -> Profile:
        stack, ids, signature = map(np.concatenate, zip(*self._calls))
        return Profile(
            format=format_name,
            producer="MindSpore",
            stacks=self.builder.build(),
            timelines=tuple(
                replace(memory, capacity_bytes=capacity_bytes) for memory in self.timelines
            ),
            calls=Calls(stack, id=ids, signature=signature, signatures=tuple(self._signatures)),
            marks=tuple(self.marks),
            hints=RecordingHints(operators="A memory plan has no times."),
            rank=rank_of(source),
        )
