"""Which frame of one profile is which of another, across an edit or another checkout folder."""

from collections import Counter, defaultdict

import numpy as np

from memtui.model import forest
from memtui.model.columns import distinct_pairs
from memtui.model.frames import Frame, Kind, Origin
from memtui.model.profile import Profile
from memtui.model.text import basename

Function = tuple[str, str]
"""A file's name and a function's."""
_MOST_LINES = 200


def _entry_script(profile: Profile) -> str | None:
    """The file in which most stacks enter the user's code."""
    stacks = profile.stacks
    own = stacks.where(lambda frame: frame.kind == Kind.PYTHON and frame.origin == Origin.USER)
    entry = forest.outermost(stacks.parent, own)
    if not (entry >= 0).any():
        return None
    return basename(stacks.frame_of(int(np.bincount(entry[entry >= 0]).argmax())).file)


def _lines(profile: Profile, renamed: dict[str, str]) -> dict[Function, dict[int, frozenset[str]]]:
    """Each function's lines, with the names of what each line calls."""
    stacks = profile.stacks
    callees: defaultdict[int, set[str]] = defaultdict(set)
    pairs, _ = distinct_pairs(stacks.frame[stacks.parent[1:]], stacks.frame[1:])
    for caller, callee in pairs:
        callees[caller].add(stacks.frames[callee].function)
    found: defaultdict[Function, dict[int, frozenset[str]]] = defaultdict(dict)
    for number, frame in enumerate(stacks.frames):
        if frame.kind == Kind.PYTHON:
            lines = found[renamed.get(basename(frame.file), basename(frame.file)), frame.function]
            lines[frame.line] = lines.get(frame.line, frozenset()) | callees[number]
    return found


def _pair_lines(old: dict[int, frozenset[str]], new: dict[int, frozenset[str]]) -> dict[int, int]:
    """Lines only break ties. An edit shifts them, so look for the shift that explains the most."""
    if len(old) == len(new) == 1:
        return dict(zip(old, new))
    if old.keys() == new.keys() or max(len(old), len(new)) > _MOST_LINES:
        return {}
    pairs: dict[int, int] = {}
    old, new = dict(old), dict(new)
    while votes := Counter(b - a for a in old for b in new if old[a] == new[b] or a == b):
        shift = max(votes, key=lambda each: (votes[each], -abs(each)))
        moved = [a for a in old if a + shift in new and (not shift or old[a] == new[a + shift])]
        if shift and len(moved) == 1 and sum(calls == old[moved[0]] for calls in new.values()) > 1:
            break  # one line that could be any of several
        for line in moved:
            pairs[line] = line + shift
            del old[line], new[line + shift]
    return pairs


def aligned_frames(before: Profile, after: Profile) -> tuple[list[Frame], list[Frame]]:
    """The frames of both, spelt so that the same frame is equal in both, and as `after` has it."""
    entries = _entry_script(before), _entry_script(after)
    files = {basename(frame.file) for frame in after.stacks.frames}
    renamed = (
        {entries[0]: entries[1]} if entries[0] and entries[1] and entries[0] not in files else {}
    )
    old, new = _lines(before, renamed), _lines(after, {})
    moves = {
        function: _pair_lines(lines, new[function])
        for function, lines in old.items()
        if function in new
    }

    def spelt(frame: Frame, is_old: bool) -> Frame:
        file, line = basename(frame.file), frame.line
        if is_old and frame.kind == Kind.PYTHON:
            function = renamed.get(file, file), frame.function
            if function in moves:  # else it is gone, and is found only in the old file
                file, line = function[0], moves[function].get(line, line)
        if frame.kind != Kind.PYTHON:
            return Frame(frame.name, frame.kind, type=frame.type, origin=frame.origin)
        return Frame(frame.function, frame.kind, file and f"{file}:{line}", origin=frame.origin)

    return [spelt(f, True) for f in before.stacks.frames], [
        spelt(f, False) for f in after.stacks.frames
    ]
