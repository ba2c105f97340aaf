"""The rows of a timeline: a stream's kernels, a device's idle time, or one level of a thread."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property

import numpy as np

from memtui.analysis.memo import remembered
from memtui.analysis.naming.code import having, holding
from memtui.analysis.selecting.masks import keep_work
from memtui.analysis.selecting.selection import Selection
from memtui.analysis.timing.cover import Cover
from memtui.analysis.timing.gaps import idle_time
from memtui.analysis.timing.host import spans_of
from memtui.analysis.timing.split import busy_devices, timed_steps
from memtui.model import forest
from memtui.model.columns import Indexes, Ints, Mask
from memtui.model.frames import Frame, Kind, Origin, Role
from memtui.model.profile import Profile

OUTLINE = -1
"""In place of a depth: the row that stands for a closed thread."""

_LONG_OF_STEP = 0.8
_LONG_OF_RUN = 0.5


class Holds(Enum):
    SPANS = auto()
    KERNELS = auto()
    IDLE = auto()


@dataclass(frozen=True, eq=False)
class Track:
    """Items in order of their start. An item is a place in these columns."""

    holds: Holds
    rows: Indexes
    """Each item's row among the profile's spans, its kernels, or a device's idle pieces."""
    start: Ints
    end: Ints
    stack: Indexes
    tag: Ints | None = None
    """A kernel's `Activity`, or an idle piece's `Cause`."""

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def cover(self) -> Cover:
        return Cover.of(self.start, self.end)

    def where(self, kept: Mask) -> "Track":
        tag = None if self.tag is None else self.tag[kept]
        rows, start, end = self.rows[kept], self.start[kept], self.end[kept]
        return Track(self.holds, rows, start, end, self.stack[kept], tag)

    def last_begun(self, moments: Ints) -> Indexes:
        return np.searchsorted(self.start, moments, "right") - 1

    def at(self, moment: int) -> int | None:
        """The item that is running. One of no length counts at its start."""
        item = int(np.searchsorted(self.start, moment, "right")) - 1
        return item if item >= 0 and moment < max(self.end[item], self.start[item] + 1) else None

    def neighbour(self, moment: int, direction: int) -> int | None:
        """The next item to begin, or the one before that which is running."""
        begun = int(np.searchsorted(self.start, moment, "right"))
        if direction < 0 and (running := self.at(moment)) is not None:
            begun = int(np.searchsorted(self.start, self.start[running]))
        item = begun if direction > 0 else begun - 1
        return item if 0 <= item < len(self) else None


@remembered
def stream_tracks(profile: Profile) -> dict[int, Track]:
    """By lane."""
    kernels, tracks = profile.kernels, {}
    for busy in busy_devices(profile).values():
        assert kernels is not None
        own = busy.kernels[np.argsort(kernels.lane[busy.kernels], kind="stable")]
        for rows in np.split(own, np.flatnonzero(np.diff(kernels.lane[own])) + 1):
            columns = (kernels.start, kernels.end, kernels.stack, kernels.kind)
            tracks[int(kernels.lane[rows[0]])] = Track(
                Holds.KERNELS, rows, *(column[rows] for column in columns)
            )
    return tracks


@remembered
def idle_tracks(profile: Profile) -> dict[str, Track]:
    """By device."""
    return {
        device: Track(
            Holds.IDLE, np.arange(len(i.pieces)), i.pieces.start, i.pieces.end, i.stack, i.cause
        )
        for device, i in idle_time(profile).items()
    }


def _is_telling(frame: Frame) -> bool:
    if frame.kind in (Kind.PYTHON, Kind.NATIVE):
        return frame.origin != Origin.FRAMEWORK or frame.role in (Role.LOAD, Role.COLLECT)
    return frame.role != Role.WRAPPER


@remembered
def _mean_lengths(profile: Profile) -> Ints:
    """Of each stack's spans, or -1: some files give frames that have no time of their own."""
    spans, count = spans_of(profile), len(profile.stacks)
    calls = np.bincount(spans.stack, minlength=count)
    total = np.bincount(spans.stack, spans.end - spans.start, count)
    return np.where(calls > 0, total // np.maximum(calls, 1), -1).astype(np.int64)


@remembered
def depths(profile: Profile, all_frames: bool) -> Ints:
    """For each stack, its level in an open thread, or -1 if it is not shown."""
    stacks = profile.stacks
    is_shown = (_mean_lengths(profile) >= 0) & (all_frames | stacks.where(_is_telling))
    shown_above = np.zeros(len(stacks), np.int32)
    for level in stacks.levels[1:]:
        parent = stacks.parent[level]
        shown_above[level] = shown_above[parent] + is_shown[parent]
    return np.where(is_shown, shown_above, -1)


@remembered
def _outlines(profile: Profile) -> Mask:
    """The outermost calls that are a part of a step. One that is nearly all of it says nothing."""
    stacks, is_shown = profile.stacks, depths(profile, False) >= 0
    lengths = sorted(step.end - step.start for step in timed_steps(profile))
    whole = (profile.time_range or (0, 0))[1]
    long = _LONG_OF_STEP * lengths[len(lengths) // 2] if lengths else _LONG_OF_RUN * whole
    has_parts = forest.roll_up(stacks.parent, stacks.levels, is_shown) > 1
    has_parts &= ~having(stacks, Role.LOAD)  # however long, that is what to show
    is_part = is_shown & ~(has_parts & (_mean_lengths(profile) > long))
    is_outline: Mask = forest.outermost(stacks.parent, is_part) == np.arange(len(stacks))
    return is_outline


def lane_spans(profile: Profile, lane: int) -> slice:
    lanes = spans_of(profile).lane
    wanted = np.array([lane], lanes.dtype)  # of another type, all of `lanes` would be converted
    return slice(int(lanes.searchsorted(wanted)[0]), int(lanes.searchsorted(wanted, "right")[0]))


def _of_spans(profile: Profile, rows: Indexes) -> Track:
    spans = spans_of(profile)
    return Track(Holds.SPANS, rows, spans.start[rows], spans.end[rows], spans.stack[rows])


def outline_track(profile: Profile, lane: int) -> Track:
    own = lane_spans(profile, lane)
    is_outline = _outlines(profile)[spans_of(profile).stack[own]]
    return _of_spans(profile, own.start + np.flatnonzero(is_outline))


@remembered
def level_tracks(profile: Profile, lane: int, all_frames: bool) -> list[Track]:
    """A thread's calls, by their depth."""
    own = lane_spans(profile, lane)
    depth = depths(profile, all_frames)[spans_of(profile).stack[own]]
    rows = np.flatnonzero(depth >= 0).astype(np.int32)
    depth = depth[rows].astype(np.uint16)  # gets a radix sort
    rows = own.start + rows[np.argsort(depth, kind="stable")]
    return [_of_spans(profile, each) for each in np.split(rows, np.cumsum(np.bincount(depth))[:-1])]


def matching(profile: Profile, selection: Selection, track: Track) -> Track:
    """What the filter and the focus keep. A call is also kept for what it holds."""
    wanted, by_time = selection.filter, None
    if wanted is None and selection.focus is None:
        return track
    if wanted is not None and wanted.time is not None and not wanted.hide_all:
        by_time = wanted.time.hold(track.end - track.start)  # its own length
        selection = replace(selection, filter=replace(wanted, time=None))
    if track.holds == Holds.KERNELS and profile.kernels is not None:
        kept = keep_work(profile, selection, track.stack, call=profile.kernels.call[track.rows])
    else:
        kept = keep_work(profile, selection, np.arange(len(profile.stacks)))
        if kept is not None and track.holds == Holds.SPANS:
            kept = holding(profile.stacks, kept)
        kept = None if kept is None else kept[track.stack]
    if by_time is not None:
        kept = by_time if kept is None else kept & by_time
    return track if kept is None else track.where(kept)
