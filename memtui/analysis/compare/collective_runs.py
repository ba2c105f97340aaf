"""The little that is kept of a rank's collectives, to match them with those of other ranks."""

from typing import NamedTuple

import numpy as np

from memtui.analysis.naming.sites import frame_labels, site_frames
from memtui.analysis.timing.causes import Cause
from memtui.analysis.timing.collectives import communication_kernels
from memtui.analysis.timing.cover import Cover
from memtui.analysis.timing.gaps import idle_time
from memtui.analysis.timing.split import busy_devices
from memtui.model.columns import Indexes, Ints, distinct_pairs, pack_pair, sum_by, unpack_pair
from memtui.model.lanes import Collective
from memtui.model.profile import Profile
from memtui.model.stacks import is_attributed

Activity = tuple[Cause, str | None]
"""Why a device idled, and the host's site."""


class CollectiveRuns(NamedTuple):
    """A rank's communication kernels, in the order in which they started.

    A kernel's run-up is the time since the one before it ended: that is where a rank falls behind.
    """

    collective: Indexes
    """An index into `collectives`, or -1 where the file does not say."""
    start: Ints
    end: Ints
    collectives: tuple[Collective, ...]
    busy_ns: Ints
    idle_ns: Ints
    """The two parts of each run-up."""
    activity: Indexes
    """What took most of that idle time: an index into `activities`, or -1."""
    activities: tuple[Activity, ...]


def collective_runs(profile: Profile, device: str) -> CollectiveRuns | None:
    kernels, rows = profile.kernels, communication_kernels(profile, device)
    if kernels is None or not len(rows):
        return None
    busy, start, end = busy_devices(profile)[device], kernels.start[rows], kernels.end[rows]
    earlier_end = np.maximum.accumulate(np.append(busy.span[0], end[:-1]))
    run_ups = Cover(np.minimum(earlier_end, start), start)
    split = busy.split(run_ups.start, run_ups.end)
    return CollectiveRuns(
        np.full(len(rows), -1) if kernels.collective is None else kernels.collective[rows],
        start,
        end,
        kernels.collectives,
        split.span_ns - split.idle_ns,
        split.idle_ns,
        *_main_activities(profile, device, run_ups),
    )


def _main_activities(
    profile: Profile, device: str, run_ups: Cover
) -> tuple[Indexes, tuple[Activity, ...]]:
    idle, labels = idle_time(profile)[device], frame_labels(profile)
    # All idle time before the last kernel is in the run-up of the next one to start.
    run_up = np.searchsorted(run_ups.end, idle.pieces.end)
    site = np.where(is_attributed(idle.stack), site_frames(profile)[idle.stack] + 1, 0)
    pairs, which = distinct_pairs(idle.cause, site)
    packed, group = np.unique(pack_pair(run_up, which), return_inverse=True)
    lightest_first = np.argsort(sum_by(group, idle.pieces.lengths, len(packed)), kind="stable")
    main = np.full(len(run_ups) + 1, -1)
    run_up, which = unpack_pair(packed[lightest_first])
    main[run_up] = which  # the last to be written stays
    activities = tuple((Cause(cause), labels[at - 1] if at else None) for cause, at in pairs)
    return main[:-1], activities
