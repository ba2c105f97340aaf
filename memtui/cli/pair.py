"""`memtui A B`: a comparison, unless the two are ranks of one job."""

from argparse import Namespace

from memtui.analysis.compare.diff import Comparison, Side
from memtui.analysis.compare.ranks import measure
from memtui.cli.inputs import selection_of
from memtui.model.errors import Error
from memtui.model.ranks import rank_of
from memtui.readers.choosing import open_profile
from memtui.readers.folders import Found
from memtui.readers.source import Progress
from memtui.runs import Survey, survey


def read_pair(options: Namespace, among: Found, progress: Progress | None) -> Comparison | Survey:
    """The table of ranks also stands in if a file cannot be read, since it says which and why."""
    use_cache = not options.no_cache
    try:
        before, after = (
            open_profile(Found([each], []), None, _half(progress, at), use_cache)
            for at, each in enumerate(among.inputs)
        )
    except Error:
        return survey(among.inputs, progress, use_cache)
    ranks = rank_of(before), rank_of(after)
    if None not in ranks and ranks[0] != ranks[1]:
        return Survey([measure(before), measure(after)])
    chosen = [(profile, selection_of(options, profile)) for profile in (before, after)]
    compared = Comparison.of(*(Side.at_peak(*each) for each in chosen)).noted(*among.notes)
    if options.at is None:
        return compared.like_with_like()
    return compared.at([selection.cursor for _, selection in chosen], "at the chosen points")


def _half(progress: Progress | None, which: int) -> Progress | None:
    return None if progress is None else lambda share: progress((which + share) / 2)
