"""The output of `memtui megengine`, laid out as MegEngine's `profile_analyze` lays it out."""

from collections.abc import Iterator
from typing import Any

from tabulate import tabulate

from memtui.analysis.table import Table

Row = dict[str, Any]
_NA = "N/A"
_BAR_MARKS = 15
_NAME_COLUMNS = 30


def summary(totals: dict[str, int | None], copies: bool, wiki: bool) -> str:
    def seconds(key: str, style: str = "") -> str:
        time_ns = totals[key]
        return _NA if time_ns is None else format(time_ns / 1e9, style)

    rows = [(f"total {side} time", seconds(f"{side}_ns")) for side in ("device", "host")]
    for title, key in (
        (("copy time", "copy_ns"), ("copy wait time", "copy_wait_ns")) if copies else ()
    ):
        rows.append((title, f"tot={seconds(key, '.4f')} avg={seconds('mean_' + key, '.4f')}"))
    return tabulate(rows, ("name", "value"), "github") if wiki else tabulate(rows)


def _identity(row: Row) -> list[str]:
    if row["id"] is None:
        return [row["type"], str(row["count"]), _NA]
    return [row["name"], row["type"], str(row["id"])]


def names(table: Table) -> str:
    return "\n".join(" ".join(_identity(row)) for row in table.rows())


def _timed(table: Table, total_ns: int | None) -> Iterator[tuple[Row, float, float, float]]:
    """Each row with its seconds, the seconds down to it, and the side's total."""
    running = 0.0
    exact: Any = table.column("time_ns").data  # a mean is not rounded here
    for row, entry in zip(table.rows(), table.order):
        running += exact[entry]
        yield row, float(exact[entry]) / 1e9, float(running) / 1e9, (total_ns or float("nan")) / 1e9


def _percent(share: float) -> str:
    return f"{share:.1%}" if share == share else _NA


def _shapes(shapes: Any, strides: Any = None) -> list[str]:
    lines = []
    for at, shape in enumerate(shapes or ()):
        lines.append("{" + ",".join(map(str, shape or ())) + "}")
        if strides and at < len(strides) and strides[at]:
            lines.append(f" -[{','.join(map(str, strides[at]))}]")
    return [_NA] if shapes is None else lines


def _scaled(value: float | None, base: int, unit: str) -> str:
    if value is None:
        return f"{_NA}\n{unit}"
    power = 0
    while value >= base and power < 5:
        value, power = value / base, power + 1
    if base == 1024:
        unit = unit.replace("B", "iB" if power else "byte")
    return f"{value:.2f}\n{' KMGTP'[power].strip()}{unit}"


def grid(table: Table, side: str, total_ns: int | None) -> str:
    rows = []
    for number, (row, time, running, total) in enumerate(_timed(table, total_ns)):
        first, *others = _identity(row)
        parts = [first[at : at + _NAME_COLUMNS] for at in range(0, len(first), _NAME_COLUMNS)]
        rows.append(
            (
                f"#{number}\n{time:.3}\n{_percent(time / total)}",
                f"{running:.3}\n{_percent(running / total)}",
                "\n".join(["\n-  ".join(parts), *others]),
                _scaled(row["flop"], 1000, "FLO"),
                _scaled(row["flop_per_s"], 1000, "FLOPS"),
                _scaled(row["traffic_bytes"], 1024, "B"),
                _scaled(row["bytes_per_s"], 1024, "B/s"),
                "\n".join(_shapes(row["input_shapes"], row["input_strides"])),
                "\n".join(_shapes(row["output_shapes"])),
            )
        )
    titles = "cumulative,operator info,computation,FLOPS,memory,bandwidth,in_shapes,out_shapes"
    return tabulate(rows, [f"{side} self time", *titles.split(",")], "fancy_grid")


def wiki(table: Table, total_ns: int | None, aggregated: bool) -> str:
    def bars(key: str) -> list[str]:
        values = [value or 0 for value in table.values(key)]
        largest = max(values, default=0) or 1
        return ["#" * int(value / largest * _BAR_MARKS) for value in values]

    def fixed(value: float | None, unit: float) -> str:
        return _NA if value is None else f"{value / unit:.1f}"

    time_bar, flops_bar, bandwidth_bar = map(bars, ("time_ns", "flop_per_s", "bytes_per_s"))
    rows = [
        (
            at,
            f"{time:.3}",
            _percent(time / total),
            time_bar[at],
            running,
            running / total,
            *(part.replace("|", r"\|") for part in _identity(row)),
            fixed(row["flop"], 1e6),
            fixed(row["flop_per_s"], 1e6),
            flops_bar[at],
            fixed(row["traffic_bytes"], 2**20),
            fixed(row["bytes_per_s"], 2**20),
            bandwidth_bar[at],
            ", ".join(_shapes(row["input_shapes"], row["input_strides"])),
            ", ".join(_shapes(row["output_shapes"])),
        )
        for at, (row, time, running, total) in enumerate(_timed(table, total_ns))
    ]
    identity = "opr type,opr count" if aggregated else "opr name,opr type"
    titles = (
        f"#,time,ratio,time bar,cum-time,cum-time ratio,{identity},opr id,computation (MFLO),MFLOPS,"
        "MFLOPS-bar,memory (MB),bandwidth (MiB/s),bandwidth bar,in_shapes,out_shapes"
    )
    return tabulate(rows, titles.split(","), "github")
