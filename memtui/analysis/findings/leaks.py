"""Sites whose live bytes grow from step to step. A false alarm costs more than a miss."""

from typing import NamedTuple

import numpy as np

from memtui.analysis.findings.finding import Finding, Note, Severity, Target, Verdict
from memtui.analysis.memo import remembered
from memtui.analysis.naming.periods import MIN_REPEATS, period_points
from memtui.analysis.naming.sites import frame_labels, site_frames
from memtui.analysis.naming.steps import steps
from memtui.analysis.selecting.selection import Focus, Selection
from memtui.model import forest
from memtui.model.columns import Ints, distinct, ints, sum_by
from memtui.model.memory import Blocks, MemoryTimeline
from memtui.model.profile import Profile
from memtui.model.stacks import NO_STACK, is_attributed
from memtui.model.text import plural
from memtui.model.units import size

SMALLEST_LEAK_BYTES = 1024
"""Per step. Keeping each step's loss as a scalar is not worth an alarm."""
_MOST_STEPS_SHARE = 0.6
_MOST_FINDINGS = 12
_CONCATENATIONS = ("cat", "concat", "concatenate", "concat_v2")


class _Growth(NamedTuple):
    blocks: Ints
    per_step: Ints
    """The change in those blocks' live bytes over each step."""

    @property
    def mean(self) -> int:
        """Without the first step if that was warm-up: nothing yet, or a one-off jump."""
        first, rest = self.per_step[0], self.per_step[1:]
        return round((self.per_step if 0 < first <= 2 * rest.max() else rest).mean())


def detect(profile: Profile) -> Verdict:
    return Verdict.joined(leaks(profile, memory) for memory in profile.timelines)


@remembered
def leaks(profile: Profile, memory: MemoryTimeline) -> Verdict:
    blocks, device = memory.blocks, memory.device
    if blocks is None or len(memory) == 1 or not memory.has_start:
        why = f"{device} has no history of blocks, so leaks cannot be looked for."
        return Verdict(cannot_tell=(Note(device, why),))
    edges, place = _step_edges(profile, memory), None
    if not len(edges) and (found := period_points(memory)):
        points, period = found
        edges = np.append(0, points[period - 1 :: period])
        place = np.searchsorted(points, blocks.born) % period
    if len(edges) <= MIN_REPEATS:
        had = (
            plural(len(edges) - 1, "whole step")
            if len(edges)
            else "no step marks and no regular period"
        )
        why = f"{device} has {had}: too little to tell whether it leaks."
        return Verdict(cannot_tell=(Note(device, why),))

    born, freed = (np.searchsorted(edges, column) for column in (blocks.born, blocks.freed))
    lasting = np.flatnonzero((freed > born) & (born > 0) & (born < len(edges)))
    stack = blocks.stack[lasting]
    site, labels = site_frames(profile)[stack], frame_labels(profile)
    if place is not None:  # with no site to name, a block goes by its place in the period
        site = np.where(stack == NO_STACK, len(labels) + place[lasting], site)
    stacks = profile.stacks
    joins = forest.under(stacks.parent, stacks.where(lambda f: f.type.lower() in _CONCATENATIONS))

    # One stack can leak among noisy neighbours of its site, or a site through many stacks.
    leaking = np.zeros(len(lasting), bool)
    for key in (np.where(is_attributed(stack), stack, -1 - site), site):
        for rows in _groups(key, ~leaking):
            own = lasting[rows]
            growth = _growth(blocks, own, born, freed, len(edges))
            leaking[rows] = _is_leak(
                growth.per_step, born[own], freed[own], bool(joins[stack[rows]].all())
            )
    grown = [
        (_growth(blocks, lasting[rows], born, freed, len(edges)), int(site[rows[0]]))
        for rows in _groups(site, leaking)
    ]
    grown.sort(key=lambda each: -each[0].mean)
    large = [each for each in grown if each[0].mean >= SMALLEST_LEAK_BYTES]
    total = sum(growth.mean for growth, _ in large)
    findings = tuple(
        _finding(
            profile,
            memory,
            growth,
            labels[at] if at < len(labels) else None,
            edges,
            place is not None,
            total,
        )
        for growth, at in large[:_MOST_FINDINGS]
    )
    remark = ""
    if len(large) > _MOST_FINDINGS:
        remark = f"{plural(len(large) - _MOST_FINDINGS, 'smaller leak')} on {device} not listed."
    elif len(grown) > len(large):
        remark = (
            f"{plural(len(grown) - len(large), 'site')} growing by under 1 KiB a step not listed."
        )
    return Verdict(findings, remarks=(Note(device, remark),) if remark else ())


def _step_edges(profile: Profile, memory: MemoryTimeline) -> Ints:
    """The point before the first step, and the last point of each. Empty if there are no steps."""
    known = steps(profile, memory.device)
    if not known:
        return ints()
    ends = np.searchsorted(memory.position, [step.end for step in known], "right") - 1
    edges = distinct(
        np.append(memory.points_between(known[0].start, known[0].end).start - 1, ends).clip(0)
    )
    # A last step that the recording or a failure cut short has not yet freed what it will.
    events = np.diff(edges)
    is_cut = len(events) > 1 and (
        events[-1] < 0.6 * np.sort(events[:-1])[len(events) // 2 - 1]
        or any(edges[-2] < oom.point <= edges[-1] for oom in memory.ooms)
    )
    return edges[:-1] if is_cut else edges


def _groups(key: Ints, chosen: Ints) -> list[Ints]:
    """The chosen rows of each key that has enough of them to be a leak."""
    rows = np.flatnonzero(chosen)
    rows = rows[np.argsort(key[rows], kind="stable")]
    bounds = np.concatenate([[0], np.flatnonzero(np.diff(key[rows])) + 1, [len(rows)]])
    return [
        rows[bounds[at] : bounds[at + 1]] for at in np.flatnonzero(np.diff(bounds) >= MIN_REPEATS)
    ]


def _growth(blocks: Blocks, own: Ints, born: Ints, freed: Ints, edges: int) -> _Growth:
    change = sum_by(born[own], blocks.size[own], edges + 1) - sum_by(
        freed[own], blocks.size[own], edges + 1
    )
    return _Growth(own, change[1:-1])


def _is_leak(per_step: Ints, born: Ints, freed: Ints, is_concatenation: bool) -> bool:
    """`born` and `freed` are each block's steps, counted from 1."""
    grew, count = per_step > 0, len(per_step)
    if is_concatenation and grew.all() and count > MIN_REPEATS:
        return True  # `log = cat([log, x])` has only ever one survivor, which keeps growing
    if grew[1:].mean() < _MOST_STEPS_SHARE:
        return False
    survivors_born, let_go = born[freed > count], born[(freed <= count) & (freed - born > 1)]
    # A sawtooth: even the oldest blocks were freed in the end.
    is_emptied = len(let_go) > 0 and let_go.min() < survivors_born.min(initial=count)
    has_levelled_off = not grew[-min(2, count - MIN_REPEATS + 1) :].any()  # a bounded queue
    enough = max(MIN_REPEATS, _MOST_STEPS_SHARE * (count - 1))
    return len(distinct(survivors_born)) >= enough and not is_emptied and not has_levelled_off


def _finding(
    profile: Profile,
    memory: MemoryTimeline,
    growth: _Growth,
    site: str | None,
    edges: Ints,
    inferred: bool,
    total: int,
) -> Finding:
    assert memory.blocks is not None
    unit, last = "period" if inferred else "step", int(edges[-1])
    kept = growth.blocks[memory.blocks.freed[growth.blocks] > last]
    grew, count = int(np.count_nonzero(growth.per_step > 0)), len(growth.per_step)
    where = f"from {site}" if site else f"from one request in each {unit}"
    headline = "Possible leak" if inferred else "Leak"
    headline += f": +{size(growth.mean)} per {unit} {where} ({grew} of {count} {unit}s)"
    held = size(int(memory.blocks.size[kept].sum()))
    evidence = [
        f"{plural(len(kept), 'block')} allocated there, {held} in all,"
        f" were still live after the last {unit} on {memory.device}.",
        "A profile shows who allocated a block, not who keeps it: look for what holds the result.",
    ]
    if inferred:
        evidence.append(
            "The file marks no steps; the period is inferred from how its events repeat."
        )
    if total > growth.mean:
        evidence.append(f"All leaking sites together add {size(total)} per {unit}.")
    steps_left = None
    if memory.capacity_bytes:
        highest = int(memory.allocated[edges[-2] : last + 1].max())
        steps_left = max(0, (memory.capacity_bytes - highest) // total)
        evidence.append(
            f"At this rate {memory.device} is full in about {plural(steps_left, unit)}."
        )
    fields = {
        "bytes_per_step": growth.mean,
        "steps": count,
        "growing_steps": grew,
        "steps_left": steps_left,
        "inferred_period": inferred,
    }
    focus = Focus.on_blocks(profile, memory, growth.blocks, f"leaked {where}")
    target = Target(Selection(memory.device, last, focus=focus))
    return Finding(
        "leak",
        Severity.WARNING,
        site,
        headline,
        target,
        growth.mean,
        tuple(evidence),
        fields=fields,
    )
