"""The explorer's panes. A new one needs its module, and an entry here."""

from memtui.tui.panes.allocator import AllocatorPane
from memtui.tui.panes.base import ProfilePane
from memtui.tui.panes.findings import FindingsPane
from memtui.tui.panes.operators import OperatorsPane
from memtui.tui.panes.stacks import StacksPane
from memtui.tui.panes.tensors import TensorsPane
from memtui.tui.panes.timeline import TimelinePane

# A pane's digit is its place here. People have learnt those, so a new pane goes last.
PANES: tuple[type[ProfilePane], ...] = (
    StacksPane,
    OperatorsPane,
    TensorsPane,
    AllocatorPane,
    FindingsPane,
    TimelinePane,
)
