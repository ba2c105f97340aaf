"""Which block of one recording is which block of another."""

from difflib import SequenceMatcher

import numpy as np

from memtui.analysis.fitting.sample import Sample
from memtui.model.columns import Indexes, lookup, pack_pair

_MOST_TO_ALIGN = 4000
"""Aligning takes a time that goes with the square of the length."""


def paired(ours: Sample, theirs: Sample) -> Indexes:
    """For each of our blocks, one of theirs, or -1."""
    partner = np.full(len(ours.size), -1)
    own, other = np.flatnonzero(ours.born > 0), np.flatnonzero(theirs.born > 0)
    found = _in_order(ours.key[own], theirs.key[other])
    partner[own[found >= 0]] = other[found[found >= 0]]

    own, other = np.flatnonzero(ours.born == 0), np.flatnonzero(theirs.born == 0)
    found = _by_occurrence(ours.key[own], theirs.key[other])
    partner[own[found >= 0]] = other[found[found >= 0]]
    # Such as an input that is made once, before the loop: only its size can tell.
    own, other = own[found < 0], np.delete(other, found[found >= 0])
    if len(own) == len(other):
        partner[own[np.argsort(ours.size[own])]] = other[np.argsort(theirs.size[other])]
    return partner


def _in_order(ours: Indexes, theirs: Indexes) -> Indexes:
    """What the two begin and end with is the same. Only what lies between needs aligning."""
    found, shorter = np.full(len(ours), -1), min(len(ours), len(theirs))
    head = int(np.argmax(np.append(ours[:shorter] != theirs[:shorter], True)))
    left = shorter - head
    tail = int(np.argmax(np.append(ours[::-1][:left] != theirs[::-1][:left], True)))
    found[:head] = np.arange(head)
    found[len(ours) - tail :] = np.arange(len(theirs) - tail, len(theirs))
    own, other = ours[head : len(ours) - tail], theirs[head : len(theirs) - tail]
    if max(len(own), len(other)) > _MOST_TO_ALIGN:
        middle = _by_occurrence(own, other)
        found[head : head + len(own)] = np.where(middle < 0, -1, middle + head)
        return found
    matcher = SequenceMatcher(None, own.tolist(), other.tolist(), autojunk=False)
    for at, partner, count in matcher.get_matching_blocks():
        found[head + at : head + at + count] = head + partner + np.arange(count)
    return found


def _by_occurrence(ours: Indexes, theirs: Indexes) -> Indexes:
    """The third block with a key goes with the third of that key."""

    def numbered(key: Indexes) -> Indexes:
        order = np.argsort(key, kind="stable")
        occurrence = np.empty(len(key), np.int64)
        occurrence[order] = np.arange(len(key)) - np.searchsorted(key[order], key[order])
        return pack_pair(key, occurrence)

    return lookup(numbered(theirs), numbered(ours))
