"""Each block's size as a function of the batch, and the reasons to doubt that."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from memtui.analysis.fitting.pairing import paired
from memtui.analysis.fitting.sample import Sample
from memtui.model.columns import LARGEST_BYTES, Floats, Ints, Mask
from memtui.model.errors import Error

LARGEST_BLOCK_BYTES = LARGEST_BYTES // 64
"""Sizes stop here, so that their sums fit in 64 bits."""
_MOST_UNPAIRED = 0.05
_MOST_MODEL_DIFFERENCE = 0.02
_MATTERS = 0.02
"""These are shares of the peak, or of the model."""
_FASTER, _SQUARE = 1.15, 1.5
"""Powers of the batch. A size such as `length - 1` grows a little faster than the length."""


class Sizes(NamedTuple):
    """A block of `sample` has the size `square * x**2 + slope * x + constant`."""

    sample: Sample
    square: Floats
    slope: Floats
    constant: Floats
    doubted: tuple[tuple[Mask, str], ...] = ()
    """Some blocks, and what is uncertain about them."""

    def at(self, x: int) -> Ints:
        size = (self.square * x + self.slope) * x + self.constant
        return np.rint(size.clip(0, LARGEST_BLOCK_BYTES)).astype(np.int64)

    def peak(self, x: int) -> int:
        return int(self.sample.level(self.at(x)).max())

    def doubts(self, x: int) -> Iterator[str]:
        size = self.at(x)
        for blocks, words in self.doubted:
            if (share := self.sample.share_of_peak(size, blocks)) > _MATTERS:
                yield f"Blocks that make {share:.0%} of the peak at {x:,} {words}"


def from_one(sample: Sample, x: int, noun: str) -> Sizes:
    scales = sample.is_of_the_batch
    is_odd = scales & (sample.size % x > 0) & (sample.size % 512 > 0)  # a device rounds to that
    words = f"are no multiple of the {noun}, so they may not grow with it. Add a second recording."
    doubted = [(is_odd, words)]
    if sample.is_aside is not None:
        why = f"are made between calls of the model, so they may not grow with the {noun}."
        doubted.append((sample.is_aside, f"{why} Add a second recording."))
    return Sizes(
        sample,
        np.zeros(len(scales)),
        sample.size * scales / x,
        1.0 * sample.size * ~scales,
        tuple(doubted),
    )


def from_several(
    samples: Sequence[Sample], xs: Sequence[int], names: Sequence[str], noun: str
) -> Sizes:
    """In rising order of `xs`. Lifetimes are those of the last."""
    last = samples[-1]
    partners = [paired(last, each) for each in samples[:-1]]
    for each, partner, name in zip(samples, partners, names):
        if why := _why_no_pair(last, each, partner, noun):
            raise Error(f"{name} and {names[-1]} do not pair: {why}")
    is_paired = np.logical_and.reduce([partner >= 0 for partner in partners])
    columns = [*(each.size[partner] for each, partner in zip(samples, partners)), last.size]
    sizes = [np.where(is_paired, column, 1.0) for column in columns]
    fit = _through_two if len(samples) == 2 else _through_three
    *terms, is_doubtful, words = fit(sizes, xs, noun)
    alone = from_one(last, xs[-1], noun)
    square, slope, constant = (
        np.where(is_paired, own, other) for own, other in zip(terms, alone[1:4])
    )
    unpaired = (~is_paired, "have no partner in another recording, and go by their category.")
    return Sizes(last, square, slope, constant, ((is_doubtful & is_paired, words), unpaired))


def _why_no_pair(larger: Sample, smaller: Sample, partner: Ints, noun: str) -> str | None:
    models = sorted((larger.model_bytes, smaller.model_bytes))
    if models[0] and models[1] - models[0] > _MOST_MODEL_DIFFERENCE * models[1]:
        return "their weights differ in size, so they are not of one model"
    is_left = np.ones(len(smaller.size), bool)
    is_left[partner[partner >= 0]] = False
    for sample, alone in ((larger, partner < 0), (smaller, is_left)):
        share = int(sample.level(sample.size * alone).max()) / max(
            1, int(sample.level(sample.size).max())
        )
        if share > _MOST_UNPAIRED:
            return (
                f"{np.count_nonzero(alone):,} blocks, up to {share:.0%} of the peak, are in only one."
                f" Record the same program, with a {noun} of 2 or more"
            )
    change = (larger.size - smaller.size[partner])[partner >= 0]
    if change.clip(0).sum() <= -change.clip(None, 0).sum():
        return (
            f"their blocks do not grow with the {noun}. Give its values in the order of the files"
        )
    return None


def _line(sizes: Sequence[Floats], xs: Sequence[int]) -> tuple[Floats, Floats]:
    """Through the last two. A block that gets smaller is taken to stay as it is."""
    slope = np.maximum(sizes[-1] - sizes[-2], 0) / (xs[-1] - xs[-2])
    return slope, sizes[-1] - slope * xs[-1]


def _power(sizes: Sequence[Floats], xs: Sequence[int]) -> Floats:
    """Of the batch, that each block grows by from the first recording to the last."""
    power: Floats = np.log(np.maximum(sizes[-1], 1) / np.maximum(sizes[0], 1)) / np.log(
        xs[-1] / xs[0]
    )
    return power


def _through_two(
    sizes: Sequence[Floats], xs: Sequence[int], noun: str
) -> tuple[Floats, Floats, Floats, Mask, str]:
    """A line; or, for what grows about as the square, a parabola through nothing at zero."""
    slope, constant = _line(sizes, xs)
    power = _power(sizes, xs)
    is_square = (power > _SQUARE) & (sizes[0] > 0)
    square = is_square * (sizes[1] / xs[1] - sizes[0] / xs[0]) / (xs[1] - xs[0])
    slope = np.where(is_square, sizes[1] / xs[1] - square * xs[1], slope)
    words = f"grow faster than the {noun}. Add a third recording."
    return square, slope, constant * ~is_square, power > _FASTER, words


def _through_three(
    sizes: Sequence[Floats], xs: Sequence[int], noun: str
) -> tuple[Floats, Floats, Floats, Mask, str]:
    """A parabola magnifies padding, so it is used only where it is exact or the growth is steep."""
    first, second = ((sizes[at + 1] - sizes[at]) / (xs[at + 1] - xs[at]) for at in (0, 1))
    square = (second - first) / (xs[2] - xs[0])
    slope = first - square * (xs[0] + xs[1])
    constant = sizes[0] - (square * xs[0] + slope) * xs[0]
    is_exact = (square % 1 == 0) & (slope >= 0) & (constant >= 0)
    is_square = (square > 0) & (is_exact | (_power(sizes, xs) > _SQUARE))
    straight, offset = _line(sizes, xs)
    is_off = np.abs(straight * xs[0] + offset - sizes[0]) > _MATTERS * sizes[2]
    terms = (
        square * is_square,
        np.where(is_square, slope, straight),
        np.where(is_square, constant, offset),
    )
    return *terms, is_off & ~is_square, f"follow neither the {noun} nor its square."
