"""Two profiles' stacks and modules, spelt so that the same thing is equal in both."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from memtui.analysis.compare.frame_matching import aligned_frames
from memtui.analysis.compare.module_matching import renumbered_modules
from memtui.analysis.compare.moved_calls import grafted, moved_calls
from memtui.analysis.naming.code import holding
from memtui.model.columns import Indexes, Ints, Mask
from memtui.model.frames import Frame, Kind
from memtui.model.profile import Profile
from memtui.model.stacks import Stacks


@dataclass(frozen=True, eq=False)
class Spelling:
    profile: Profile
    stacks: Stacks
    """The profile's own, then copies of any that the other run makes from a function of its own."""
    place: Indexes
    """Where each of the profile's stacks is in `stacks`."""
    frames: Sequence[Frame]
    """The spelling of each frame of `stacks`."""
    modules: Mapping[str, str] = field(default_factory=dict)
    """The modules that have another name in the other run."""
    adopters: tuple[str, ...] = ()
    """The sites of the other run that the copies are below."""

    @classmethod
    def own(cls, profile: Profile) -> "Spelling":
        stacks = profile.stacks
        return cls(profile, stacks, np.arange(len(stacks)), stacks.frames)

    @cached_property
    def site(self) -> Ints:
        """For each of the profile's stacks, its site as an index into `frames`."""
        return self.stacks.frame[self.stacks.site[self.place]]

    @cached_property
    def bare_profile(self) -> Profile:
        """One with `stacks` as they are spelt, and nothing else, to make skeletons of."""
        stacks = replace(self.stacks, frames=tuple(self.frames))
        return Profile(self.profile.format, self.profile.producer, stacks)

    def module_path(self, path: str) -> str:
        return ".".join(self.modules.get(name, name) for name in path.split("."))

    def renamed(self, frame: Frame) -> Frame:
        is_renamed = frame.kind == Kind.MODULE and frame.name in self.modules
        return frame._replace(name=self.modules[frame.name]) if is_renamed else frame


def spellings(before: Profile, after: Profile) -> tuple[Spelling, Spelling]:
    """Where the two differ, things are spelt as `after` has them."""
    old, new = Spelling.own(before), Spelling.own(after)
    if before is after:
        return old, new
    old_frames, new_frames = aligned_frames(before, after)
    old = replace(old, modules=renumbered_modules(before.stacks, after.stacks))
    old, new = (
        replace(old, frames=list(map(old.renamed, old_frames))),
        replace(new, frames=new_frames),
    )
    return _with_moves(old, new), _with_moves(new, old)


def _with_moves(own: Spelling, other: Spelling) -> Spelling:
    moved = moved_calls(own.stacks, own.frames, other.stacks, other.frames)
    does_work = holding(own.stacks, _is_work(own.profile))
    if not (moved := {node: home for node, home in moved.items() if does_work[node]}):
        return own
    stacks, place = grafted(own.stacks, other.stacks, moved)
    homes = (other.frames[other.stacks.frame[home]].label for home in moved.values())
    frames, adopters = [*own.frames, *other.frames], tuple(dict.fromkeys(homes))
    return replace(own, stacks=stacks, place=place, frames=frames, adopters=adopters)


def _is_work(profile: Profile) -> Mask:
    """The stacks that are an operator's, or at which memory came or went."""
    is_work: Mask = profile.stacks.kind == Kind.OPERATOR
    for memory in profile.timelines:
        is_work[memory.stack] = True
    return is_work
