"""The calls or kernels that an operator table is made of, before they are grouped."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from memtui.analysis.memo import remembered
from memtui.analysis.operators import call_totals
from memtui.analysis.operators.call_totals import Aggregate, Totals, reduce
from memtui.analysis.operators.host_time import touching
from memtui.analysis.operators.keys import signature_keys
from memtui.analysis.selecting.masks import keep_work, needs_calls
from memtui.analysis.selecting.selection import Selection, Window, both, time_window
from memtui.model.columns import Mask, ints
from memtui.model.profile import Profile


class Only(NamedTuple):
    """Where a drill-down has got to: these operators, and perhaps only with these shapes."""

    stacks: Mask | None
    shapes: int | None = None


def chosen_rows(
    profile: Profile, selection: Selection, by: str, aggregate: Aggregate, only: Only | None
) -> Totals:
    if by == "kernel":
        return _kernel_rows(profile, selection, aggregate)
    if profile.calls is None:
        return Totals(ints(), ints(), {"calls": ints()})
    wanted = None if only is None else only.stacks
    if aggregate == "sum" and by not in ("shape", "call") and not needs_calls(selection.filter):
        rows = call_totals.per_stack(profile, call_totals.Scope.of(selection))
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
            signature_keys(profile, "input_shapes").number[rows.signature] == only.shapes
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
