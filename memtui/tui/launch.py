"""Makes the app, with the right first screen."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from memtui.analysis.selection import Selection
from memtui.model.profile import Profile
from memtui.readers.folders import Found
from memtui.readers.loading import STDIN, Input
from memtui.readers.source import Progress
from memtui.survey import pick, survey
from memtui.tui.app import Memtui
from memtui.tui.explorer import Explorer
from memtui.tui.loading import Loading
from memtui.tui.page import Page

_INSTANT_BYTES = 4 << 20
"""A file this small loads faster than a progress screen could be drawn."""


class Settings(NamedTuple):
    ascii: bool = False
    use_cache: bool = True


def _is_instant(inputs: Sequence[Input]) -> bool:
    """A pipe counts too: it has to be drained before the keyboard can take its place."""
    return (
        any(each.path == STDIN for each in inputs)
        or sum(e.size_bytes for e in inputs) < _INSTANT_BYTES
    )


def _app(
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
    among: Found, rank: int | None, choose: Callable[[Profile], Selection], settings: Settings
) -> Memtui:
    paths = [each.path for each in among.inputs]
    if len(paths) > 1 and rank is None:
        from memtui.tui.ranks import Ranks

        return _app(
            among.inputs,
            lambda progress: survey(among.inputs, progress, settings.use_cache),
            lambda measured: Ranks(among, measured, choose, settings.use_cache),
            settings,
        )

    def work(progress: Progress | None) -> tuple[Profile, Selection]:
        profile = pick(among, rank, progress, settings.use_cache)
        return profile, choose(profile)

    return _app(among.inputs, work, lambda loaded: Explorer(loaded[0], loaded[1], paths), settings)


def diff_app(
    inputs: Sequence[Input], work: Callable[[Progress | None], Any], settings: Settings
) -> Memtui:
    """`work` gives a `Comparison`."""
    from memtui.tui.changes import Changes

    return _app(
        inputs, work, lambda compared: Changes(compared, [each.path for each in inputs]), settings
    )
