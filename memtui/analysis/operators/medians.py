"""Exact medians of merged buckets of values, with no pass over the values once they are sorted."""

from typing import NamedTuple

import numpy as np

from memtui.analysis.operators.call_totals import reduce
from memtui.model.columns import UNKNOWN, Floats, Indexes, Ints, sum_by


class Buckets(NamedTuple):
    keys: Ints
    """Sorted, each a bucket's number times `span`, plus a value."""
    span: int
    distinct: Ints | None
    """If values are too large to pack, a key holds an index into these."""

    @classmethod
    def of(cls, bucket: Indexes, values: Ints) -> "Buckets":
        """Unknown values are left out."""
        if values.min(initial=0) == UNKNOWN:
            bucket, values = bucket[values != UNKNOWN], values[values != UNKNOWN]
        distinct, span = None, int(values.max(initial=0)) + 1
        if values.min(initial=0) < 0 or span * (int(bucket.max(initial=0)) + 2) >= 2**63:
            distinct, values = np.unique(values, return_inverse=True)
            span = len(distinct)
        keys = bucket.astype(np.int64) * span + values
        keys.sort()
        return cls(keys, span, distinct)

    def medians(self, bucket: Indexes, group: Indexes, groups: int) -> Floats:
        """For each group, the median of all the values in its buckets, or NaN."""
        last = int(self.keys[-1]) // self.span if len(self.keys) else -1
        base = np.minimum(bucket.astype(np.int64), last + 1) * self.span
        first = np.searchsorted(self.keys, base)
        sizes = np.searchsorted(self.keys, base + (self.span - 1), "right") - first
        base, first, group, sizes = (each[sizes > 0] for each in (base, first, group, sizes))
        total = sum_by(group, sizes, groups)
        present = np.flatnonzero(total)
        # The median of a whole lies between the lowest and the highest median of its parts.
        low = reduce(group, self.keys[first + (sizes - 1) // 2] - base, groups, "min")[present]
        high = reduce(group, self.keys[first + sizes // 2] - base, groups, "max")[present]
        group, total = np.searchsorted(present, group), total[present]

        def value_at(rank: Ints, low: Ints, high: Ints) -> Floats:
            while len(rows := np.flatnonzero((low < high)[group])):
                middle = low + (high - low) // 2
                ends = np.searchsorted(self.keys, base[rows] + middle[group[rows]], "right")
                is_enough = sum_by(group[rows], ends - first[rows], len(rank)) > rank
                low = np.where(is_enough, low, np.minimum(middle + 1, high))
                high = np.where(is_enough, middle, high)
            return (low if self.distinct is None else self.distinct[low]).astype(float)

        is_one = np.bincount(group) == 1  # then those two are the very values
        lower = value_at((total - 1) // 2, low, np.where(is_one, low, high))
        upper = value_at(total // 2, np.where(is_one, high, low), high)
        found = np.full(groups, np.nan)
        found[present] = (lower + upper) / 2
        return found
