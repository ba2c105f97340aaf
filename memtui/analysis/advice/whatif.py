"""`memtui whatif`: some blocks dropped, or other settings of the allocator."""

from memtui.analysis.memory.whatif import dropping
from memtui.analysis.selecting.selection import Selection
from memtui.analysis.simulation.outcome import under_settings
from memtui.analysis.simulation.trials import Progress
from memtui.analysis.table import Table
from memtui.model.errors import Error
from memtui.model.profile import Profile


def check_options(drop: str | None, scale: float, allocator: str | None) -> None:
    if (drop is None) == (allocator is None):
        raise Error("whatif takes either --drop FILTER or --allocator CONF")
    if scale and drop is None:
        raise Error("--scale goes with --drop")


def supposing(
    profile: Profile,
    selection: Selection,
    drop: str | None,
    scale: float,
    allocator: str | None,
    progress: Progress | None = None,
) -> Table:
    check_options(drop, scale, allocator)
    if allocator is not None:
        return under_settings(profile, selection, allocator, progress)
    return dropping(profile, selection, drop or "", scale)
