"""The explorer's panes. A new one needs its module, and an entry here."""

from collections.abc import Callable
from typing import NamedTuple

from memtui.tui.view_state import ViewState


class Entry(NamedTuple):
    title: str
    """On its tab. A finding's `Target` names a pane by it."""
    place: str
    """Its `ProfilePane`, in this package. It is imported when first shown, to keep launch quick."""
    brief_title: str = ""
    """On its tab when room is short, if the title is long."""
    opens_first: Callable[[ViewState], bool] = lambda view: False
    """Whether the explorer should open here, since the first pane has little to show."""


def _has_no_memory(view: ViewState) -> bool:
    return not view.profile.timelines


def _is_a_bare_allocator(view: ViewState) -> bool:
    has_more = view.has_axis or view.profile.stacks.are_recorded
    return bool(view.memory and view.memory.allocator) and not has_more


def _has_only_device_work(view: ViewState) -> bool:
    if view.profile.timelines:
        return False
    from memtui.analysis.timing.split import busy_devices

    return bool(busy_devices(view.profile))


# A pane's digit is its place here. People have learnt those, so a new pane goes last.
PANES = (
    Entry("Stacks", "stacks:StacksPane"),
    Entry("Operators", "operators:OperatorsPane", "Ops", _has_no_memory),
    Entry("Tensors", "tensors:TensorsPane"),
    Entry("Allocator", "allocator:AllocatorPane", "Alloc", _is_a_bare_allocator),
    Entry("Findings", "findings:FindingsPane"),
    Entry("Timeline", "timeline:TimelinePane", opens_first=_has_only_device_work),
)
