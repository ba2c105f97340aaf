"""The stack behind a finding."""

from typing import NamedTuple

import numpy as np

from memtui.analysis.naming.sites import site_frames
from memtui.model.columns import Indexes, Ints, sum_by
from memtui.model.frames import Frame, Kind, Origin
from memtui.model.profile import Profile
from memtui.model.stacks import is_attributed


class Culprit(NamedTuple):
    frames: tuple[Frame, ...] = ()
    """Outermost first. Empty if the file gives no stack."""
    which: str = ""
    """How it was chosen, if there were several."""


def culprit_at(profile: Profile, stack: int, which: str = "") -> Culprit:
    if not is_attributed(np.array(stack)):
        return Culprit()
    return Culprit(tuple(profile.stacks.unwind(stack)), which)


def heaviest_culprit(profile: Profile, stack: Indexes, size: Ints) -> Culprit:
    """Among some blocks, the heaviest stack of the heaviest site."""
    by_stack = sum_by(stack, size * is_attributed(stack), len(profile.stacks))
    sites = site_frames(profile)
    by_stack *= sites == np.argmax(sum_by(sites, by_stack, len(profile.stacks.frames)))
    among = np.count_nonzero(by_stack)
    return culprit_at(
        profile, int(by_stack.argmax()), f"the heaviest of {among:,}" if among > 1 else ""
    )


def culprit_named(profile: Profile, site: str | None) -> Culprit:
    """From a site alone, as in `train.py:16 main`. The stacks may know that file's folder."""
    place, _, function = (site or "").rpartition(" ")
    name, _, line = place.rpartition(":")
    if not line.isdecimal():
        return Culprit()
    own = (frame.file for frame in profile.stacks.frames if frame.origin == Origin.USER)
    files = {file for file in own if file.endswith(f"/{name}")}
    file = files.pop() if len(files) == 1 else name
    return Culprit((Frame(function, Kind.PYTHON, f"{file}:{line}", origin=Origin.USER),))
