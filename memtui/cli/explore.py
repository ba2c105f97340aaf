"""Opens the explorer.

Importing Textual takes longer than reading a small profile, so a second process reads it
meanwhile. That is why the imports here are inside the functions.
"""

import os
import stat
import sys
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from memtui.cli.arguments import DEMO
from memtui.cli.screen import is_ascii
from memtui.readers.parallel import processes
from memtui.readers.wrappings.packing import SUFFIXES

if TYPE_CHECKING:
    from memtui.tui.app import Memtui
    from memtui.tui.screens.base import BaseScreen

_INSTANT_BYTES = 6 << 20
_USUAL_RATIO = 10


def app_of(options: Namespace) -> "Memtui":
    paths = [DEMO] if options.demo else list(map(Path, options.paths))
    wait = None
    if _is_instant(paths):
        import memtui.analysis.tree.values  # both processes need it and numpy: import them once

        wait = processes.in_background(partial(_read_ahead, options))

    from memtui.tui.app import Memtui

    ascii_only, page = is_ascii(options, sys.stderr), partial(_page, options, paths)
    if wait is not None:
        import memtui.tui.screens.explorer  # noqa: F401 - before waiting, not after

        return Memtui(partial(page, wait()), ascii_only)
    if Path("-") in paths:  # the keyboard can take the pipe's place only once that has ended
        from memtui.cli import console

        with console.progress("reading") as progress:
            return Memtui(partial(page, _read(options, progress)), ascii_only)
    return Memtui.after_loading(
        ", ".join(map(str, paths)), partial(_read, options), page, ascii_only
    )


def _is_instant(paths: list[Path]) -> bool:
    """Whether these are files small enough to need no progress screen. So is a missing one."""
    total = 0
    for path in paths:
        try:
            status = os.stat(path)
        except OSError:
            return path != Path("-")
        if not stat.S_ISREG(status.st_mode):
            return False
        total += status.st_size * (_USUAL_RATIO if path.suffix in SUFFIXES else 1)
    return total < _INSTANT_BYTES


def _read(options: Namespace, progress: Callable[[float], None] | None) -> Any:
    """A comparison; or the files found and their survey; or a profile and a selection."""
    from memtui.cli import inputs
    from memtui.readers.choosing import open_profile

    if options.command == "diff":
        from memtui.cli import diff

        return diff.comparison(options, diff.sides(options), progress)
    among, use_cache = inputs.found(options), not options.no_cache
    if len(among.inputs) > 1 and options.rank is None:
        from memtui.cli.pair import read_pair
        from memtui.runs import Survey, survey

        if not len(options.paths) == len(among.inputs) == 2:
            return among, survey(among.inputs, progress, use_cache)
        pair = read_pair(options, among, progress)
        return (among, pair) if isinstance(pair, Survey) else pair
    profile = open_profile(among, options.rank, progress, use_cache)
    return profile, inputs.selection_of(options, profile)


def _read_ahead(options: Namespace) -> Any:
    """There is time to spare, so begin on the first screen too. The profile remembers that."""
    from memtui.analysis.categories.blocks import older_level
    from memtui.analysis.overview import overview
    from memtui.model.profile import Profile

    result = _read(options, None)
    if isinstance(result, tuple) and isinstance(result[0], Profile):
        overview(result[0], result[1].device)
        if (memory := result[0].timeline(result[1].device)) is not None:
            older_level(result[0], memory)  # which sorts every block into its category
    return result


def _page(options: Namespace, paths: list[Path], result: Any) -> "BaseScreen":
    from memtui.model.profile import Profile
    from memtui.tui.screens.explorer import ExplorerScreen

    if not isinstance(result, tuple):
        from memtui.tui.screens.diff import DiffScreen

        return DiffScreen(result, paths)
    if isinstance(result[0], Profile):
        return ExplorerScreen(result[0], result[1], paths)
    from memtui.cli.inputs import selection_of
    from memtui.tui.screens.ranks import RanksScreen

    return RanksScreen(result[0], result[1], partial(selection_of, options), not options.no_cache)
