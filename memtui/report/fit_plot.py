"""The predicted peak against the batch, as a picture."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from memtui.analysis.fitting.table import Fit
from memtui.analysis.table import Table
from memtui.model import units
from memtui.report.plot import BLUE, GREY, RED, in_bytes, save

_POINTS = 200


def plot_fit(fit: Fit, table: Table, target: Path, inputs: Iterable[Path]) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    rows, noun = list(table.rows()), table.beside["varied"]
    last = max(2, round(1.1 * max(row["batch"] for row in rows)))
    xs = sorted(set(np.linspace(1, last, _POINTS).round().astype(int).tolist()))
    figure = Figure(figsize=(9, 5.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(xs, [fit.sizes.peak(x) for x in xs], color=BLUE, label="predicted peak")

    def mark(chosen: list[dict[str, int]], key: str, marker: str, colour: str, label: str) -> None:
        if chosen:
            points = ([row[name] for row in chosen] for name in ("batch", key))
            axes.plot(*points, marker, color=colour, label=label)

    mark([row for row in rows if row["kind"] == "recorded"], "peak_bytes", "o", BLUE, "recorded")
    mark(rows, "needed_bytes", "^", GREY, "capacity needed")
    if fit.capacity is not None:
        axes.axhline(fit.capacity, color=RED, label=f"capacity {units.size(fit.capacity)}")
    if largest := table.beside["largest_batch"]:
        axes.axvline(largest, color=RED, linestyle="--", linewidth=1, label=f"largest: {largest:,}")
    axes.set(
        xlabel=noun,
        xlim=(0, last),
        title=f"Peak against {noun} ({table.beside['confidence']} confidence)",
    )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    in_bytes(axes)
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    save(figure, target, inputs)
