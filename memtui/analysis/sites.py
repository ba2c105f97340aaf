"""Names a stack in one phrase: the line to look at, or the operator that ran."""

import numpy as np

from memtui.analysis.memo import remembered
from memtui.model import forest
from memtui.model.columns import Ints, take
from memtui.model.frames import Kind, Origin, Phase
from memtui.model.profile import Profile
from memtui.model.stacks import NO_STACK, ROOT


@remembered
def frame_labels(profile: Profile) -> list[str]:
    return [frame.label for frame in profile.stacks.frames]


@remembered
def site_nodes(profile: Profile) -> Ints:
    """For each stack, the node that names it.

    That is its innermost frame of the user's code, else its innermost Python frame, else the
    backward function or the outermost operator, else its last frame.
    """
    stacks = profile.stacks
    parent, python = stacks.parent, stacks.kind == Kind.PYTHON
    operator = stacks.kind == Kind.OPERATOR
    backward = operator & stacks.where(lambda f: f.phase == Phase.BACKWARD and ": " not in f.name)
    site = np.arange(len(stacks))
    site[ROOT] = NO_STACK
    for better in (
        forest.outermost(parent, operator),
        forest.outermost(parent, backward),
        forest.nearest(parent, python),
        forest.nearest(parent, python & stacks.where(lambda f: f.origin == Origin.USER)),
    ):
        site = np.where(better >= 0, better, site)
    return site


@remembered
def site_frames(profile: Profile) -> Ints:
    """For each stack, its site as an index into `frame_labels`. Equal labels get equal indexes."""
    first: dict[str, int] = {}
    same = [first.setdefault(label, at) for at, label in enumerate(frame_labels(profile))]
    frames: Ints = np.array(same)[profile.stacks.frame[site_nodes(profile)]]
    return frames


def site_of(profile: Profile, stack: int) -> str:
    """As in `train.py:16 log_confidence`."""
    return frame_labels(profile)[int(site_frames(profile)[stack])]


@remembered
def operator_frames(profile: Profile) -> Ints:
    """For each stack, the frame of its innermost operator, or -1. Plumbing is passed over."""
    stacks = profile.stacks
    operator = stacks.kind == Kind.OPERATOR
    telling = operator & stacks.where(lambda frame: frame.origin != Origin.FRAMEWORK)
    node = forest.nearest(stacks.parent, telling)
    return take(stacks.frame, np.where(node >= 0, node, forest.nearest(stacks.parent, operator)))
