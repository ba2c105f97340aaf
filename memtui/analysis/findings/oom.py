"""Why a request was refused, from the allocator's state at that moment."""

from typing import Any, NamedTuple

import numpy as np

from memtui.analysis.findings.finding import Finding, Remedy, Severity, Target, Verdict
from memtui.analysis.memory.allocator import State, Use, layout_of, state_at
from memtui.analysis.memory.live import categories_at, holdings
from memtui.analysis.naming.sites import frame_labels, largest_sites, site_frames, site_of
from memtui.analysis.selecting.selection import Focus, Selection
from memtui.model.columns import Ints
from memtui.model.memory import MemoryTimeline, Oom
from memtui.model.profile import Profile
from memtui.model.text import plural
from memtui.model.units import size

_MOST_VERDICTS = 20


class _Cause(NamedTuple):
    name: str
    brief: str
    evidence: tuple[str, ...]
    blocks: Ints | None = None
    """The blocks to blame."""
    pinned_by: tuple[tuple[str, int], ...] = ()
    remedy: str = ""


def detect(profile: Profile) -> Verdict:
    """On each device, the latest refusal first: the run survived the earlier ones."""
    return Verdict(
        tuple(
            _verdict(profile, memory, oom)
            for memory in profile.timelines
            for oom in memory.ooms[::-1][:_MOST_VERDICTS]
        )
    )


def _verdict(profile: Profile, memory: MemoryTimeline, oom: Oom) -> Finding:
    layout, site = layout_of(memory), site_of(profile, oom.stack)
    active = None if memory.relative else int(memory.allocated[oom.point])
    reserved = None if memory.reserved is None else int(memory.reserved[oom.point])
    fields: dict[str, Any] = {
        "index": oom.point,
        "requested_bytes": oom.requested_bytes,
        "active_bytes": active,
        "reserved_bytes": reserved,
        "largest_free_bytes": None,
        "device_free_bytes": oom.device_free_bytes,
    }
    if layout is None:
        cause, facts = (
            _unknown(profile, memory, oom),
            f"{site} asked {memory.device} for {size(oom.requested_bytes)}",
        )
        facts += "." if active is None else f", with {size(active)} allocated."
    else:
        state = state_at(layout, oom.point)
        fields["largest_free_bytes"] = state.largest_run(state.block < 0)
        cause, facts = _cause(profile, memory, oom, state), _split(memory, oom, state)
    evidence = [facts, *cause.evidence]
    if len(memory.ooms) > 1:
        evidence.append(f"This is refusal {memory.ooms.index(oom) + 1} of {len(memory.ooms)}.")
    focus = Focus("live at the failure")
    if cause.blocks is not None and memory.blocks is not None:
        in_curve = cause.blocks[cause.blocks < len(memory.blocks)]
        focus = Focus.on_blocks(profile, memory, in_curve, "blocks behind the failure")
    fields["pinned_by"] = [{"site": name, "free_bytes": free} for name, free in cause.pinned_by]
    headline = f"Out of memory, {cause.brief}: {size(oom.requested_bytes)} for {site}"
    fields = {"cause": cause.name, **fields}
    return Finding(
        "oom",
        Severity.CRITICAL,
        site,
        headline,
        Target(Selection(memory.device, oom.point, focus=focus)),
        evidence=tuple(filter(None, evidence)),
        remedies=(Remedy(cause.remedy),) if cause.remedy else (),
        fields=fields,
    )


def _unknown(profile: Profile, memory: MemoryTimeline, oom: Oom) -> _Cause:
    evidence = ["This file has no allocator state, so it cannot show why."]
    if memory.capacity_bytes and oom.requested_bytes > memory.capacity_bytes:
        evidence.insert(0, f"That is more than the whole device, {size(memory.capacity_bytes)}.")
    hint = "" if memory.is_host else profile.hints.allocator
    return _Cause("unknown", "cause unknown", (*evidence, *_holders(profile, memory, oom), hint))


def _pools(state: State, oom: Oom) -> tuple[Ints, Ints]:
    """The pieces in the request's own pool, and those in another stream or private pool."""
    wanted, pools = oom.pool, state.pools
    foreign = np.array(
        [bool(wanted and (p.stream, p.private) != (wanted.stream, wanted.private)) for p in pools],
        bool,
    )
    own = ~foreign & np.array([wanted is None or p.small == wanted.small for p in pools], bool)
    return own[state.pool], foreign[state.pool]


def _split(memory: MemoryTimeline, oom: Oom, state: State) -> str:
    own, free = _pools(state, oom)[0], state.use == Use.FREE
    parts = {
        "live": state.use == Use.LIVE,
        "awaiting free": state.use == Use.PENDING,
        "in holes that this request could use": free & own,
        "in holes of other pools": free & ~own,
    }
    words = [
        f"{size(int(state.size[part].sum()))} {name}" for name, part in parts.items() if part.any()
    ]
    listed = ", ".join(words)
    text = f"Of {size(int(state.size.sum()))} reserved on {memory.device}: {listed or 'nothing'}."
    if oom.device_free_bytes is not None:
        text += f" The device had {size(oom.device_free_bytes)} more."
    return text


def _cause(profile: Profile, memory: MemoryTimeline, oom: Oom, state: State) -> _Cause:
    """The first that fits wins."""
    request, device_free = oom.requested_bytes, oom.device_free_bytes or 0
    (own, foreign), free, pending = (
        _pools(state, oom),
        state.use == Use.FREE,
        state.use == Use.PENDING,
    )
    if device_free >= (oom.driver_bytes or request):
        evidence = "The device itself had room, so a cap on this process is likely."
        return _Cause("limit", "process limit", (evidence,), remedy=profile.fixes.lift_limit)

    if len(stranded := np.flatnonzero(free & foreign & (state.size >= request))):
        hole = stranded[state.size[stranded].argmax()]
        pool = state.pools[state.pool[hole]]
        evidence = (
            f"A hole of {size(int(state.size[hole]))} would do, but it is stranded in {pool.place}."
        )
        return _Cause(
            "stranded",
            "memory stranded",
            (evidence,),
            _blocks(state, state.segment == state.segment[hole]),
        )

    largest = state.largest_run(own & free)
    if largest < request <= state.largest_run(own & (free | pending)):
        waiting = state.block[own & pending]
        sites = _listed(
            largest_sites(profile, state.blocks.stack[waiting], state.size[own & pending])
        )
        evidence = f"Blocks awaiting free on another stream would have made room: those of {sites}."
        return _Cause("pending", "frees pending", (evidence,), waiting)

    cached = int(state.size[free].sum())
    if request > cached + device_free:
        evidence = (
            f"All the free memory together is {size(cached + device_free)}, less than the request."
        )
        return _Cause("full", "device full", (evidence, *_holders(profile, memory, oom)))
    return _fragmented(profile, state, cached + device_free, largest)


def _fragmented(profile: Profile, state: State, available: int, largest: int) -> _Cause:
    """A segment goes back to the driver only when it is empty, so its blocks share the blame."""
    is_hole = state.block < 0
    share = state.per_segment(is_hole, state.size) // np.maximum(1, state.per_segment(~is_hole, 1))
    blocks, pinned = state.block[~is_hole], share[state.segment[~is_hole]]
    stack = state.blocks.stack[blocks]
    ranked = largest_sites(profile, stack, pinned)
    evidence = [
        f"{size(available)} was free in all, but the largest usable hole was {size(largest)}."
    ]
    blamed = None
    if ranked:
        labels = frame_labels(profile)
        first = site_frames(profile)[stack] == labels.index(ranked[0][0])
        blamed = blocks[first & (pinned > 0)]
        held = size(int(state.blocks.size[blamed].sum()))
        evidence.append(
            f"{ranked[0][0]} pins {size(ranked[0][1])} of it with {plural(len(blamed), 'live block')}"
            f" ({held})" + (f"; then {_listed(ranked[1:])}." if ranked[1:] else ".")
        )
    return _Cause(
        "fragmented", "fragmented", tuple(evidence), blamed, tuple(ranked), profile.fixes.defragment
    )


def _blocks(state: State, chosen: Ints) -> Ints:
    return state.block[chosen & (state.block >= 0)]


def _listed(amounts: list[tuple[str, int]]) -> str:
    return ", ".join(f"{name} ({size(amount)})" for name, amount in amounts)


def _holders(profile: Profile, memory: MemoryTimeline, oom: Oom) -> list[str]:
    selection = Selection(memory.device, oom.point)
    held, sentences = holdings(profile, selection), []
    if memory.blocks is not None and (sites := largest_sites(profile, held.stack, held.size)):
        sentences.append(f"The largest holders: {_listed(sites)}.")
    categories = categories_at(profile, selection)
    if categories.keys() - {"unknown", "before_recording"}:
        sentences.append(f"By category: {_listed(list(categories.items()))}.")
    return sentences
