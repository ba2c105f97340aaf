"""Makes the app, with the right first screen."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from memtui.analysis.selection import Selection
from memtui.model.profile import Profile
from memtui.readers.loading import STDIN, Input, load
from memtui.readers.source import Progress
from memtui.tui.app import Memtui
from memtui.tui.explorer import Explorer
from memtui.tui.loading import Loading
from memtui.tui.page import Page

_INSTANT_BYTES = 400_000
"""A file this small loads faster than a progress screen could be drawn."""


class Settings(NamedTuple):
    ascii: bool = False
    use_cache: bool = True


def _is_instant(inputs: Sequence[Input]) -> bool:
    """A pipe counts too: it has to be drained before the keyboard can take its place."""
    try:
        return any(each.path == STDIN for each in inputs) or (
            sum(each.path.stat().st_size for each in inputs) < _INSTANT_BYTES
        )
    except OSError:
        return True  # the error is best shown with no screen drawn


def app_for(
    inputs: Sequence[Input],
    work: Callable[[Progress | None], Any],
    page_for: Callable[[Any], Page],
    settings: Settings,
) -> Memtui:
    """An app that does the work, with progress if it may take long, and then shows its page."""
    if _is_instant(inputs):
        result = work(None)
        return Memtui(lambda app: page_for(result), settings.ascii)

    def loading(app: Memtui) -> Page:
        def then(result: Any) -> None:
            if result is None or isinstance(result, Exception):
                app.exit(result)
            else:
                app.switch_screen(page_for(result))

        return Loading(inputs[0].name if len(inputs) == 1 else f"{len(inputs)} files", work, then)

    return Memtui(loading, settings.ascii)


def explorer_app(
    inputs: Sequence[Input], choose: Callable[[Profile], Selection], settings: Settings
) -> Memtui:
    def work(progress: Progress | None) -> tuple[Profile, Selection]:
        profile = load(inputs[0], progress, use_cache=settings.use_cache)
        return profile, choose(profile)

    return app_for(
        inputs, work, lambda loaded: Explorer(loaded[0], loaded[1], inputs[0].path), settings
    )
