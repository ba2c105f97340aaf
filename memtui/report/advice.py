"""`advise` and `fit` as text."""

from collections.abc import Iterator

from memtui.analysis.table import Table
from memtui.model.units import size
from memtui.report.layout.lines import Line, wrapped

_WIDTH = 100


def saving_words(change: str, saved_bytes: int | None) -> str:
    if saved_bytes is None:
        return "no figure"
    verb = "needs {} less" if change == "allocator" else "saves {}"  # the tensors stay the same
    return verb.format(size(saved_bytes)) if saved_bytes else "saves nothing"


def advice_lines(table: Table, width: int | None) -> Iterator[Line]:
    if not len(table):
        return
    peak = table.beside["peak_bytes"]
    yield [(f"The peak is {size(peak)}.", "")]
    for row in table.rows():
        heading = f"{row['change']}: {saving_words(row['change'], row['saved_bytes'])}"
        if row["saved_bytes"] and row["change"] != "allocator":
            heading += f", for a peak of {size(row['new_peak_bytes'])}"
        yield from ([], [(heading, "")], *wrapped(row["text"], width or _WIDTH, indent="  "))


def largest_lines(table: Table) -> Iterator[Line]:
    found = table.beside
    if found["largest_batch"]:
        words = f"The largest {found['varied']} that fits in {size(found['capacity_bytes'])}"
        yield [(f"{words} is {found['largest_batch']:,} ({found['confidence']} confidence).", "")]
