"""What a pane may ask of the screen that holds it."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol, TypeVar

from memtui.analysis.findings.finding import Finding
from memtui.analysis.selecting.selection import Focus
from memtui.tui.view_state import ViewState

if TYPE_CHECKING:
    from memtui.analysis.advice.change import Change

Choice = TypeVar("Choice")


class Host(Protocol):
    """Any screen of panes: the explorer, a diff, or the table of ranks."""

    def say(self, text: str, style: str = "") -> None:
        """Show some words in the footer, until the next key."""

    def cycle(self, what: str, choices: Sequence[Choice], current: Choice) -> Choice:
        """The next choice. The footer shows them all."""

    def choose(
        self, title: str, choices: Sequence[str], current: int, then: Callable[[int], None]
    ) -> None:
        """Open a menu."""

    def redraw_soon(self) -> None:
        """From any thread."""

    def why_empty(self) -> str:
        """What to say in place of rows, if there are none."""


class ProfileHost(Host, Protocol):
    """The explorer of one profile. Esc comes back from wherever these methods lead."""

    view: ViewState

    def show_callers(self, focus: Focus) -> None:
        """Lead from an operator to the stacks that called it."""

    def show_blocks(self, focus: Focus) -> None:
        """Lead from some blocks to their stacks."""

    def show_finding(self, finding: Finding) -> None:
        """Lead to a finding's target."""

    def keep_drawn(self, change: "Change") -> None:
        """Go on drawing a change's curve in other panes too."""
