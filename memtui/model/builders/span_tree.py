"""Builds stacks, calls and kernels from timed spans. Every trace reader ends here.

Spans are nested twice. All of them make the stacks. Operators, modules and scopes alone
make the operator tree, which decides self values and who owns a memory event: Python frames
and labels exist only under some recording options, and must not change an operator's numbers.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from memtui.model import forest
from memtui.model.builders.nesting import Nest, nesting_order
from memtui.model.builders.side_by_side import side_by_side
from memtui.model.calls import Calls, Kernels, Signature, Spans
from memtui.model.columns import Ints, distinct_pairs, ints, lookup, sum_by, take
from memtui.model.frames import LABELS, OWNERS, Kind, is_among
from memtui.model.stacks import NO_STACK, StackBuilder


@dataclass(frozen=True)
class HostSpans:
    """Spans in any order. Other inputs refer to a span by its index here.

    `SpanTree` sorts the first four columns in place: a large trace has no room for copies.
    """

    thread: Ints
    start: Ints
    end: Ints
    frame: Ints
    signature: Ints | None = None
    """An index into `signatures`."""
    signatures: Sequence[Signature] = ()
    prefix: Ints | None = None
    """An index into `prefixes`, or -1: frames to put above a span that no operator encloses."""
    prefixes: Sequence[Sequence[int]] = ()


class DeviceWork(NamedTuple):
    frame: Ints
    start: Ints
    end: Ints
    launch: Ints
    """The span that launched it, a runtime call or an operator, or -1."""


class RuntimeOwners(NamedTuple):
    """The span that made each runtime call, or -1, where the file says so."""

    runtime: Ints
    owner: Ints


class BackwardLinks(NamedTuple):
    """Moments inside forward operators, and the matching moments inside backward ones."""

    forward_thread: Ints
    forward_time: Ints
    backward_thread: Ints
    backward_time: Ints


@dataclass
class SpanTree:
    """The nested spans. Ask it for `spans`, `calls_and_kernels` and the `owners` of events."""

    builder: StackBuilder
    host: HostSpans
    merge_repeats: bool = False
    """Count an operator whose only child is an operator of the same name as one call."""
    links: BackwardLinks | None = None
    slack_ns: int = 0
    overlapping: int = field(init=False)
    """How many operators start inside another and end after it."""

    def __post_init__(self) -> None:
        host = self.host
        kinds = np.array([frame.kind for frame in self.builder.frames], np.int8)
        thread, start, end, self._frame = host.thread, host.start, host.end, host.frame
        order = nesting_order(thread, start, end, kinds[self._frame])
        for column in (thread, start, end, self._frame):
            column[:] = column[order]
        self._order = order = order.astype(np.int32)
        self._kind = kinds[self._frame]

        def nest_all() -> list[Ints]:
            self._all = Nest.of(thread, start, end, self.slack_ns)
            return forest.levels(self._all.parent)

        def nest_operators() -> None:
            # A "node" is an index into the operator tree; a "row" is one into all sorted spans.
            self._row = rows = np.flatnonzero(is_among(self._kind, OWNERS)).astype(np.int32)
            self._tree = Nest.of(thread[rows], start[rows], end[rows], self.slack_ns)
            self._is_operator = self._kind[rows] == Kind.OPERATOR
            self._number_calls()
            if self.links is not None:
                self._charge_backward(self.links)

        levels, _ = side_by_side(nest_all, nest_operators, len(order))
        self._stack, self.overlapping = side_by_side(
            lambda: self._build_stacks(levels),
            lambda: len(self._tree.overlaps(np.flatnonzero(self._is_operator))[0]),
            len(order),
        )

    def _number_calls(self) -> None:
        parent = self._tree.parent
        merged = np.zeros(len(parent), bool)
        if self.merge_repeats:
            frame = self._frame[self._row]
            only_child = np.bincount(parent + 1, minlength=len(parent) + 1)[parent + 1] == 1
            merged = self._is_operator & only_child & (take(frame, parent) == frame)
        self._merged = merged
        self._is_call = self._is_operator & ~merged
        self._survivor = forest.nearest(parent, ~merged)
        number = np.where(self._is_call, np.cumsum(self._is_call) - 1, -1).astype(np.int32)
        self._call = number[self._survivor]

    def _charge_backward(self, links: BackwardLinks) -> None:
        """Give each backward operator a frame that names the module of its forward one."""
        tree, frames = self._tree, list(self.builder.frames)
        is_module = self._kind[self._row] == Kind.MODULE
        if not is_module.any():
            return
        module_of = forest.nearest(tree.parent, is_module)
        modules = np.flatnonzero(is_module)
        outer = lookup(modules, take(module_of, tree.parent[modules]))
        paths, path = forest.Trie(), np.zeros(len(modules), np.int32)
        for level in forest.levels(outer):
            keys = self._frame[self._row[modules[level]]]
            path[level] = paths.extend(take(path, outer[level], 0), keys)
        path_parent, path_frame = paths.arrays()

        forward = tree.innermost(links.forward_thread, links.forward_time)
        charged = take(path, lookup(modules, take(module_of, forward)), 0)
        backward = tree.innermost(links.backward_thread, links.backward_time)
        backward = take(forest.outermost(tree.parent, self._is_operator), backward)
        linked = (charged > 0) & (backward >= 0)
        rows = self._row[backward[linked]]
        pairs, which = distinct_pairs(charged[linked], self._frame[rows])
        variants = []
        for module, frame in pairs:
            names = (frames[path_frame[node]].name for node in forest.path_to(path_parent, module))
            variants.append(self.builder.frame(frames[frame]._replace(charged_to=tuple(names))))
        self._frame[rows] = ints(variants)[which]

    def _build_stacks(self, levels: list[Ints]) -> Ints:
        host, parent, trie = self.host, self._all.parent, self.builder.trie
        prefix = None
        if host.prefix is not None:
            prefix = host.prefix[self._order]
            prefix[self._row[take(self._call, self._tree.parent) >= 0]] = -1
        repeats = np.zeros(len(parent), bool)
        repeats[self._row[self._merged]] = True
        repeats &= take(self._frame, parent) == self._frame
        self._repeats = repeats

        stack = np.zeros(len(parent) + 1, np.int32)  # the last entry is the root, for parent -1
        for level in levels:
            below = stack[parent[level]]
            if prefix is not None and len(rows := np.flatnonzero(prefix[level] >= 0)):
                pairs, which = distinct_pairs(below[rows], prefix[level[rows]])
                below[rows] = ints(trie.add(host.prefixes[p], node) for node, p in pairs)[which]
            stack[level] = below
            new = ~repeats[level]
            stack[level[new]] = trie.extend(below[new], self._frame[level[new]])
        return stack[:-1]

    def owners(self, thread: Ints, time: Ints) -> tuple[Ints, Ints]:
        """The stack and the operator call (or -1) at each of these moments."""
        stack = take(self._stack, self._all.innermost(thread, time), NO_STACK)
        return stack, take(self._call, self._tree.innermost(thread, time))

    def owners_of_spans(self, span: Ints) -> tuple[Ints, Ints]:
        """Like `owners`, for events that the file places directly inside these spans, or -1."""
        row = take(self._row_of, span)
        node = np.full(len(self._order), -1)
        node[self._row] = np.arange(len(self._row))
        holder = take(forest.nearest(self._all.parent, node >= 0), row)
        return take(self._stack, row, NO_STACK), take(self._call, take(node, holder))

    def node_at(self, thread: Ints, time: Ints) -> Ints:
        """The innermost operator, module or scope at each moment, as a span, or -1."""
        return take(self._order, take(self._row, self._tree.innermost(thread, time)))

    @cached_property
    def _row_of(self) -> Ints:
        row_of = np.empty(len(self._order), np.int32)
        row_of[self._order] = np.arange(len(row_of))
        return row_of

    def spans(self) -> Spans | None:
        """All spans, with labels trimmed so that no time is counted twice.

        A label begins inside the frame that opens it and ends inside the one that closes it.
        """
        nest = self._all
        if not len(nest.start):
            return None
        is_label = is_among(self._kind, LABELS)
        has_label = np.zeros(len(nest.start) + 1, bool)
        has_label[nest.parent[is_label]] = True
        first, second = nest.overlaps(np.flatnonzero(has_label[nest.parent]))
        kept = ~self._repeats
        spans = Spans(self._stack[kept], nest.start[kept], nest.end[kept])
        dropped = np.flatnonzero(self._repeats)
        early, late = is_label[first], is_label[second] & ~is_label[first]
        spans.end[first[early] - np.searchsorted(dropped, first[early])] = nest.start[second[early]]
        begins = np.minimum(nest.end[first[late]], nest.end[second[late]])
        spans.start[second[late] - np.searchsorted(dropped, second[late])] = begins
        return spans

    def calls_and_kernels(
        self,
        work: DeviceWork | None = None,
        runtime_owners: RuntimeOwners | None = None,
    ) -> tuple[Calls | None, Kernels | None]:
        """Device times are unknown if `work` is None, and zero if it is empty.

        Without `runtime_owners`, a runtime call belongs to the node that contains it.
        """
        tree, count = self._tree, len(self._row)
        # Sums go to `node + 1`, so that what belongs to no node lands in a spare first slot.
        above = take(self._survivor, tree.parent)
        inside = sum_by(above + 1, np.where(self._merged, 0, tree.end - tree.start), count + 1)[1:]
        runtime = np.flatnonzero(self._kind == Kind.RUNTIME)
        launched = work is not None and len(work.frame) > 0
        nodes = np.flatnonzero(self._is_call)
        self_device = device = None if work is None else np.zeros(len(nodes), np.int64)
        kernels = None
        if len(runtime) or launched:
            owner = self._owner_of_rows(runtime, runtime_owners)
            spent = self._all.end[runtime] - self._all.start[runtime]
            inside += sum_by(owner[runtime] + 1, spent, count + 1)[1:]
            if work is not None and launched:
                launch = take(self._row_of, work.launch)
                node = take(owner, launch)
                kernels = self._kernels(work, launch, node)
                self_device = sum_by(node + 1, kernels.duration_ns, count + 1)[1:]
                device = forest.roll_up(tree.parent, forest.levels(tree.parent), self_device)[nodes]
                self_device = self_device[nodes]

        if not len(nodes):
            return None, kernels
        rows, start, end = self._row[nodes], tree.start[nodes], tree.end[nodes]
        enclosing = take(forest.nearest(tree.parent, self._is_call), tree.parent[nodes])
        signature = self.host.signature
        calls = Calls(
            stack=self._stack[rows],
            parent=take(self._call, enclosing),
            start=start,
            end=end,
            host_ns=end - start,
            self_host_ns=np.maximum(end - start - inside[nodes], 0),
            device_ns=device,
            self_device_ns=self_device,
            signature=None if signature is None else signature[self._order[rows]],
            signatures=tuple(self.host.signatures),
        )
        return calls, kernels

    def _owner_of_rows(self, runtime: Ints, stated: RuntimeOwners | None) -> Ints:
        """The node that each row's time and launches are charged to, or -1."""
        row_of = self._row_of
        owner = np.full(len(row_of), -1, np.int32)
        owner[self._row] = np.arange(len(self._row))
        if stated is None:
            is_label_or_node = is_among(self._kind, (*LABELS, *OWNERS))
            holder = forest.nearest(self._all.parent, is_label_or_node)
            owner[runtime] = take(owner, holder[runtime])
        else:
            owner[row_of[stated.runtime]] = take(owner, take(row_of, stated.owner))
        # A merged call keeps only the launches of its innermost repeat, as TensorBoard does.
        heir = self._survivor.astype(np.int32)
        heir[self._tree.parent[self._merged]] = -1
        return take(heir, owner)

    def _kernels(self, work: DeviceWork, launch: Ints, node: Ints) -> Kernels:
        call = take(self._call, node)
        anchor = np.where(call >= 0, take(self._row, node), launch)
        return Kernels(
            stack=self.builder.trie.extend(take(self._stack, launch, NO_STACK), work.frame),
            duration_ns=work.end - work.start,
            call=call,
            start=np.where(anchor >= 0, take(self._all.start, anchor), work.start),
            end=np.where(anchor >= 0, take(self._all.end, anchor), work.end),
        )
