"""The changes that the Findings pane offers. They can take a search, so they come after the rest."""

from collections.abc import Callable
from typing import NamedTuple

from memtui.analysis.advice.change import Change
from memtui.analysis.findings.finding import Finding
from memtui.model.profile import Profile
from memtui.tui.queries import Query
from memtui.tui.view_state import ViewState


class Group(NamedTuple):
    finding: Finding | None
    """None for the peak itself."""
    changes: tuple[Change, ...] = ()


def _groups(profile: Profile, device: str | None, progress: Callable[[float], None]) -> list[Group]:
    from memtui.analysis.advice.changes import change_named, changes
    from memtui.analysis.advice.remedies import (
        advised_findings,
        change_for,
        enough_at_failure,
        is_fatal,
    )

    groups, every = [], changes(profile, device, progress)
    listed: set[tuple[str, str]] = set()
    for finding in advised_findings(profile):
        memory, own = profile.timeline(finding.device), list[Change]()
        if memory is not None and is_fatal(finding):
            with_figures = {
                change.name: change for change in every if change.device == memory.device
            }
            own = [with_figures.get(each.name, each) for each in enough_at_failure(profile, memory)]
        elif memory is not None and (name := change_for(finding)):
            own = list(filter(None, [change_named(profile, memory, name)]))
        groups.append(Group(finding, tuple(own)))
        listed.update((change.device, change.name) for change in own)
    others = tuple(change for change in every if (change.device, change.name) not in listed)
    return [*groups, Group(None, others)] if others else groups


class Adviser:
    def __init__(
        self, view: ViewState, answered: Callable[[], None], progressed: Callable[[], None]
    ) -> None:
        self._view, self._answered, self._progressed = view, answered, progressed
        self.groups: list[Group] | None = None
        self.progress = 0.0
        self._device: str | None = None

    def question(self) -> Query[list[Group]]:
        if self._device != self._view.selection.device:
            self._device, self.groups, self.progress = self._view.selection.device, None, 0.0
        return Query(_groups, (self._view.profile, self._device, self._report))

    def accept(self, answer: list[Group]) -> None:
        self.groups = answer
        self._answered()

    def _report(self, share: float) -> None:
        """From the thread that searches."""
        self.progress = share
        self._progressed()
