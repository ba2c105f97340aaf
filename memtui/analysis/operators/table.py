"""The operator table: calls grouped by name, shapes, type, module or not at all, and kernels."""

from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np

from memtui.analysis.memo import remembered
from memtui.analysis.naming.modules import modules
from memtui.analysis.naming.sites import frame_labels
from memtui.analysis.operators import call_totals
from memtui.analysis.operators.call_totals import Aggregate, Totals, reduce, uniform
from memtui.analysis.operators.host_time import host_time, touching
from memtui.analysis.selecting.masks import keep_work, needs_calls
from memtui.analysis.selecting.selection import Selection, Window, both, time_window
from memtui.analysis.table import Column, Labels, Table, Unit
from memtui.model import forest
from memtui.model.calls import Signature
from memtui.model.columns import UNKNOWN, Interner, Ints, Mask, ints, known, unknowns
from memtui.model.frames import Kind
from memtui.model.profile import Profile

OpsBy = Literal["name", "shape", "type", "module", "call", "kernel"]

_NUMBERS = (
    ("self_device_ns", "Self dev", Unit.NS),
    ("device_ns", "Device", Unit.NS),
    ("self_host_ns", "Self host", Unit.NS),
    ("host_ns", "Host", Unit.NS),
    ("self_allocation_bytes", "Self alloc", Unit.BYTES),
    ("allocation_bytes", "Alloc", Unit.BYTES),
    ("self_increase_bytes", "Self incr", Unit.SIGNED_BYTES),
    ("increase_bytes", "Increase", Unit.SIGNED_BYTES),
    ("self_allocation_count", "Self allocs", Unit.COUNT),
    ("allocation_count", "Allocs", Unit.COUNT),
    ("flop", "FLOP", Unit.FLOP),
    ("flop_per_s", "FLOP/s", Unit.FLOP_RATE),
    ("traffic_bytes", "Moved", Unit.BYTES),
    ("bytes_per_s", "Bandwidth", Unit.BYTE_RATE),
    ("wait_ns", "Wait", Unit.NS),
    ("host_wait_ns", "Host wait", Unit.NS),
)


class Only(NamedTuple):
    """Where a drill-down has got to: these operators, and perhaps only with these shapes."""

    stacks: Mask | None
    shapes: int | None = None


class _Keys(NamedTuple):
    """A number for each value, and the values."""

    number: Ints
    values: list[Any]


@remembered
def _frame_keys(profile: Profile, field: str) -> _Keys:
    """For each stack, the name or type of its last frame."""
    interner: Interner[str] = Interner()
    frames = profile.stacks.frames
    texts = frame_labels(profile) if field == "name" else (f.type or f.name for f in frames)
    return _Keys(interner.column(texts)[profile.stacks.frame], list(interner))


@remembered
def _signature_keys(profile: Profile, field: str) -> _Keys:
    interner: Interner[Any] = Interner()
    signatures = profile.calls.signatures if profile.calls else ()
    number = interner.column(getattr(each, field) for each in (*signatures, Signature()))
    return _Keys(number, list(interner))  # index -1 gives the number of None


def main_measure(profile: Profile) -> str:
    """What ranks operators: device time if there is any, else host time, else memory."""
    calls = profile.calls
    if profile.kernels is not None:
        return "self_device_ns"
    if calls is not None and profile.spans is None and calls.self_device_ns is not None:
        return "self_device_ns"
    return "self_allocation_bytes" if calls is None or calls.host_ns is None else "self_host_ns"


def groupings(profile: Profile) -> list[OpsBy]:
    """The groupings that say something about this profile, the default first."""
    calls = profile.calls
    has: dict[OpsBy, bool] = {
        "name": calls is not None,
        "shape": calls is not None and any(each.input_shapes for each in calls.signatures),
        "type": calls is not None,
        "module": calls is not None and any(f.kind == Kind.MODULE for f in profile.stacks.frames),
        "call": calls is not None and (calls.count is None or calls.count.max() != UNKNOWN),
        "kernel": profile.kernels is not None,
    }
    return [by for by, available in has.items() if available] or ["name"]


def operators(
    profile: Profile,
    selection: Selection,
    by: OpsBy | Literal["all"] = "name",
    aggregate: Aggregate = "sum",
    only: Only | None = None,
) -> Table:
    """A window counts whole every call that touches it, and only the memory events inside it."""
    rows = _rows(profile, selection, by, aggregate, only)
    group, groups, names = _group(profile, rows, by)
    values = {key: reduce(group, column, groups, aggregate) for key, column in rows.values.items()}
    if "calls" in rows.values:
        values["calls"] = reduce(group, rows.values["calls"], groups)
    links = {"stack": np.zeros(groups, np.int64), "key": names.index}
    links["stack"][group[::-1]] = rows.stack[::-1]
    if by == "module":
        values, names, links = _with_submodules(profile, values, names, aggregate)
    if aggregate == "mean":
        count = np.where(values["calls"] == UNKNOWN, np.bincount(group), values["calls"])
        count = np.where(count > 0, count, np.nan)
        values |= {key: _floats(column) / count for key, column in values.items() if key != "calls"}

    def shared(keys: _Keys, of_row: Ints) -> Labels:
        return Labels(
            _padded(uniform(group, keys.number[of_row], groups), names.index), keys.values
        )

    text = {"name": names, "type": shared(_frame_keys(profile, "type"), rows.stack)}
    for field in Signature._fields:
        text[field] = shared(_signature_keys(profile, field), rows.signature)
    if by == "shape":
        links["shapes"] = text["input_shapes"].index
    if by == "call" and profile.calls is not None and rows.call is not None:
        links["call"] = rows.call
        for key, column in (("id", profile.calls.id), ("start_ns", profile.calls.start)):
            if column is not None:
                values[key] = column[rows.call]
    if aggregate == "sum" and only is None and by not in ("kernel", "all"):
        _add_leftovers(profile, selection, values, text, links)
    return _table(profile, selection, by, values, text, links)


def _rows(
    profile: Profile, selection: Selection, by: str, aggregate: Aggregate, only: Only | None
) -> Totals:
    if by == "kernel":
        return _kernel_rows(profile, selection, aggregate)
    if profile.calls is None:
        return Totals(ints(), ints(), {"calls": ints()})
    wanted = None if only is None else only.stacks
    if aggregate == "sum" and by not in ("shape", "call") and not needs_calls(selection.filter):
        rows = call_totals.per_stack(profile, selection.device, selection.window)
        rows = rows.where(None if wanted is None else wanted[rows.stack])
    else:
        if not needs_calls(selection.filter):  # leave out early what will not be kept
            every = np.arange(len(profile.stacks))
            wanted = both(wanted, keep_work(profile, selection, every, as_operators=True))
        rows = call_totals.per_call(profile, selection, wanted)
    if aggregate in ("max", "min") and rows.call is not None:
        rows = call_totals.extremes(profile.calls, rows, aggregate)
    if only is not None and only.shapes is not None:
        rows = rows.where(
            _signature_keys(profile, "input_shapes").number[rows.signature] == only.shapes
        )
    size = rows.values.get("allocation_bytes", rows.values.get("traffic_bytes"))
    return rows.where(
        keep_work(profile, selection, rows.stack, call=rows.call, size=size, as_operators=True)
    )


@remembered
def _kernel_totals(profile: Profile, window: Window | None) -> Totals:
    rows, count = _each_kernel(profile, window), len(profile.stacks)
    values = {key: reduce(rows.stack, column, count) for key, column in rows.values.items()}
    return Totals(np.arange(count), np.full(count, -1), values).where(values["calls"] > 0)


def _each_kernel(profile: Profile, window: Window | None) -> Totals:
    kernels = profile.kernels
    if kernels is None:
        return Totals(ints(), ints(), {"calls": ints()})
    index = touching(kernels.window_start, kernels.window_end, window)
    spent = kernels.duration_ns[index]
    values = {"calls": np.ones_like(spent), "self_device_ns": spent, "device_ns": spent}
    return Totals(kernels.stack[index], np.full(len(spent), -1), values, kernels.call[index])


def _kernel_rows(profile: Profile, selection: Selection, aggregate: Aggregate) -> Totals:
    window, wanted = time_window(profile, selection), selection.filter
    summed = aggregate == "sum" and not needs_calls(wanted)
    rows = (_kernel_totals if summed else _each_kernel)(profile, window)
    if wanted is not None and wanted.time is not None and not wanted.hide_all:
        rows = rows.where(wanted.time.hold(rows.values.get("device_ns", ints())))  # its own time
        selection = replace(selection, filter=replace(wanted, time=None))
    return rows.where(keep_work(profile, selection, rows.stack, call=rows.call))


def _group(profile: Profile, rows: Totals, by: str) -> tuple[Ints, int, Labels]:
    """Each row's group, in order of first sight; how many there are; and their names."""
    if by == "module":
        tree = modules(profile)
        keys = _Keys(tree.of_stack, _module_paths(profile))
    elif by == "all":
        keys = _Keys(np.zeros(len(profile.stacks), np.int64), ["all"])
    else:
        keys = _frame_keys(profile, "type" if by == "type" else "name")
    name = keys.number[rows.stack]
    if by == "call":
        return np.arange(len(name)), len(name), Labels(name, keys.values)
    key = name.astype(np.int64)
    if by == "shape":
        key = key << 32 | _signature_keys(profile, "input_shapes").number[rows.signature]
    _, first, group = np.unique(key, return_index=True, return_inverse=True)
    order = np.argsort(first)
    return np.argsort(order)[group], len(first), Labels(name[first[order]], keys.values)


@remembered
def _module_paths(profile: Profile) -> list[str]:
    found = modules(profile)
    return [found.path(node) for node in range(len(found.tree))]


def _with_submodules(
    profile: Profile, values: dict[str, Ints], names: Labels, aggregate: Aggregate
) -> tuple[dict[str, Ints], Labels, dict[str, Ints]]:
    """A module's self values are its own operators'; its totals add its submodules'."""
    tree, nodes = modules(profile).tree, names.index

    def rolled(column: Ints) -> Ints:
        own = np.zeros(len(tree), np.int64)
        own[names.index] = known(column)
        return forest.roll_up(tree.parent, tree.levels, own)

    if aggregate == "sum":
        above = np.setdiff1d(np.flatnonzero(rolled(np.ones_like(nodes))[1:]) + 1, nodes)
        nodes = np.append(nodes, above)
        totals = {k[5:]: rolled(c)[nodes] for k, c in values.items() if k.startswith("self_")}
        values = {k: np.append(c, np.zeros_like(above)) for k, c in values.items()} | totals
    return values, Labels(nodes, names.values), {"key": nodes}


def _add_leftovers(
    profile: Profile,
    selection: Selection,
    values: dict[str, Ints],
    text: dict[str, Labels],
    links: dict[str, Ints],
) -> None:
    """Append `(no operator)` and `(runtime)`, so that the self columns add up."""
    leftovers = {"(no operator)": call_totals.unowned(profile, selection.device, selection.window)}
    is_runtime = profile.stacks.kind == Kind.RUNTIME
    if profile.spans is not None and is_runtime.any():
        spent, calls = host_time(profile, time_window(profile, selection))
        runtime = {"calls": calls, "self_host_ns": spent, "host_ns": spent}
        every = np.arange(len(spent))
        leftovers["(runtime)"] = Totals(every, every, runtime).where(is_runtime & (calls > 0))
    for name, rows in leftovers.items():
        rows = rows.where(keep_work(profile, selection, rows.stack, as_operators=True))
        if not len(rows.stack):
            continue
        count, names = len(text["name"].index), text["name"]
        for key in values.keys() | rows.values.keys():
            total = rows.values[key].sum() if key in rows.values else UNKNOWN
            values[key] = np.append(values.get(key, unknowns(count)), total)
        text |= {key: Labels(np.append(each.index, -1), each.values) for key, each in text.items()}
        known_names = [names.values[at] for at in range(len(names.values))]
        text["name"] = Labels(np.append(names.index, len(known_names)), [*known_names, name])
        links |= {key: np.append(column, -1) for key, column in links.items()}


def _whole(profile: Profile, selection: Selection, measure: str) -> int:
    """The measure's total in the window, whatever the filter."""
    parts = [call_totals.unowned(profile, selection.device, selection.window)]
    if profile.calls is not None:
        parts.append(call_totals.per_stack(profile, selection.device, selection.window))
    whole = sum(int(known(part.values.get(measure, ints())).sum()) for part in parts)
    if measure == "self_host_ns" and profile.spans is not None:
        is_runtime = profile.stacks.kind == Kind.RUNTIME
        if is_runtime.any():
            whole += int(host_time(profile, time_window(profile, selection))[0][is_runtime].sum())
    return whole


def rate(amount: Ints | None, time_ns: Ints | None) -> Ints | None:
    """Per second. Unknown over a time of zero."""
    if amount is None or time_ns is None:
        return None
    seconds = _floats(time_ns) / 1e9
    return _floats(amount) / np.where(seconds > 0, seconds, np.nan)


def _floats(column: Ints) -> Ints:
    return column if column.dtype.kind == "f" else np.where(column == UNKNOWN, np.nan, column)


def _padded(index: Ints, like: Ints) -> Ints:
    return np.append(index, np.full(len(like) - len(index), -1))


def _table(
    profile: Profile,
    selection: Selection,
    by: str,
    values: dict[str, Ints],
    text: dict[str, Labels],
    links: dict[str, Ints],
) -> Table:
    measure = main_measure(profile)
    spent = values.get(measure.removeprefix("self_"))
    data: dict[str, Ints | None] = dict(values)
    data["flop_per_s"] = rate(values.get("flop"), spent)
    data["bytes_per_s"] = rate(values.get("traffic_bytes"), spent)
    share = None
    if measure in values:
        share = _floats(values[measure]) / (_whole(profile, selection, measure) or np.nan)

    def is_shown(key: str) -> bool:
        """Not a column of zeros, nor a total that only repeats its self value."""
        column, twin = data.get(key), data.get(f"self_{key}")
        if column is None or not np.nan_to_num(_floats(column)).any():
            return key == measure
        if (
            key != measure
            and not nested
            and key.endswith("_ns")
            and np.array_equal(column, values.get(measure, ints()))
        ):
            return False
        return twin is None or by == "module" or (by != "kernel" and nested)

    nested = profile.calls is not None and profile.calls.parent is not None
    numbers = [
        Column(key, title, unit, data.get(key), is_shown(key)) for key, title, unit in _NUMBERS
    ]
    if not nested and by != "module":  # with nothing inside a call, "self" says nothing
        titles = {f"self_{column.key}": column.title for column in numbers}
        numbers = [each._replace(title=titles.get(each.key, each.title)) for each in numbers]
    is_graph = "traffic_bytes" in values
    detailed = is_graph or by in ("shape", "call")
    columns = (
        Column("calls", "Calls", Unit.COUNT, data.get("calls"), shown=by != "call"),
        Column("id", "Id", Unit.INDEX, data.get("id")),
        *(column for column in numbers if column.key == measure),
        Column("share", "%", Unit.SHARE, share),
        Column("cumulative_share", "Sum %", Unit.SHARE, share, is_graph, running=True),
        *(column for column in numbers if column.key != measure),
        Column("start_ns", "Start", Unit.NS, data.get("start_ns")),
        Column(
            "name",
            by.title() if by in ("type", "module", "kernel") else "Operator",
            Unit.TEXT,
            text["name"],
        ),
        Column("type", "Type", Unit.TEXT, text["type"], is_graph and by != "type"),
        Column("input_shapes", "Inputs", Unit.SHAPES, text["input_shapes"], detailed),
        Column("input_dtypes", "Dtypes", Unit.LIST, text["input_dtypes"], shown=False),
        Column("input_strides", "Strides", Unit.SHAPES, text["input_strides"], is_graph),
        Column("output_shapes", "Outputs", Unit.SHAPES, text["output_shapes"], detailed),
    )
    table = Table(columns, np.arange(len(text["name"].index)), _notes(profile, by), links=links)
    return table.sorted(measure.removeprefix("self_") if by == "module" else measure)


def _notes(profile: Profile, by: str) -> tuple[str, ...]:
    if by == "kernel" and profile.kernels is None:
        return ("This file holds no device kernels.",)
    if by != "kernel" and profile.calls is None:
        return (f"This file holds no operators. {profile.hints.operators}".strip(),)
    if by in ("module", "shape") and by not in groupings(profile):
        return (
            f"This file records no {by}s. {profile.hints.stacks if by == 'module' else ''}".strip(),
        )
    return ()


def row_stacks(profile: Profile, table: Table, by: OpsBy, row: int) -> Mask | None:
    """The stacks that end in a row's operators, or None for a row of leftovers."""
    key = table.link("key", row)
    if key < 0:
        return None
    if by == "module":
        found = modules(profile)
        inside = forest.under(found.tree.parent, np.arange(len(found.tree)) == key)
        return inside[found.of_stack]
    if by == "call":
        return np.arange(len(profile.stacks)) == table.link("stack", row)
    same: Mask = _frame_keys(profile, "type" if by == "type" else "name").number == key
    return same
