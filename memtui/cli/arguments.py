"""Parses the command line by the declarations in `views`."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from memtui.cli import streams
from memtui.model.errors import Error
from memtui.version import __version__
from memtui.views import COMPLETION, EVERYWHERE, EXPLORER, RECORD, VIEWS, View

DEMO = Path(__file__).parent.parent / "demo" / "demo.json.gz"

_FORMATS = """\
PATH is a file (plain or gzip, recognised by its content), a folder, or - for stdin.

formats:
  PyTorch     profiler traces, CUDA memory snapshots, exported memory timelines
  MegEngine   graph profiles, imperative timelines
  Jittor      get_max_memory_info() dumps, profile_scope reports
  MindSpore   graph memory plans, the memory tracker, Ascend profiler output
  Paddle      profiler traces, allocation records, block lists, memory_summary()
  JAX, TF     device memory profiles, *.xplane.pb
  others      any Chrome trace, as times"""
BARE_FLAGS = ("--demo", "--ascii", "--no-cache")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Error(f"{message}; see `{self.prog} --help`")


class _Once(argparse.Action):
    """The last of a repeated flag wins, as usual, but not in silence."""

    def __call__(
        self, parser: Any, options: argparse.Namespace, value: Any, flag: str | None = None
    ) -> None:
        given = vars(options).setdefault("_given", {})
        if given.get(self.dest, value) != value:
            streams.say(f"note: {flag} is given more than once; only the last counts.")
        given[self.dest] = value
        setattr(options, self.dest, value)


def _explorer_parser() -> Parser:
    listing = "\n".join(
        f"  {view.name:<10} {view.about}" for view in (*VIEWS.values(), RECORD, COMPLETION)
    )
    parser = Parser(
        prog="memtui",
        usage="memtui [COMMAND] PATH [options]",
        description="Explore a deep-learning memory or operator profile in the terminal.\n\n"
        f"commands (with none, the explorer opens):\n{listing}",
        epilog=_FORMATS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"memtui {__version__}")
    return parser


def parser_of(view: View) -> Parser:
    if view is EXPLORER:
        parser = _explorer_parser()
    else:
        parser = Parser(
            prog=f"memtui {view.name}",
            description=f"Prints {view.about}.",
            allow_abbrev=view.name == "megengine",  # as in `profile_analyze`
        )
    parser.add_argument("paths", nargs="*", metavar="PATH", help="the profile")
    declared = {each.name for each in view.shared}
    common = [each for each in EVERYWHERE if each.name not in declared]
    for flags, settings in (*view.own, *view.shared, *common):
        literal_help = settings.get("help", "").replace("%", "%%")  # argparse formats it
        parser.add_argument(*flags, **{"action": _Once, **settings, "help": literal_help})
    return parser


def _names_only_a_file(view: View, words: list[str]) -> bool:
    if not (view.yields_to_a_file and os.path.exists(view.name)) or {"-h", "--help"} & {*words}:
        return False
    try:
        options = parser_of(EXPLORER).parse_intermixed_args(words)
    except Error:
        return False
    return options.paths == [view.name] and not options.demo


def is_command(view: View, words: Sequence[str]) -> bool:
    """For `record` and `completion`. They read no profile, and have parsers of their own."""
    return bool(words) and words[0] == view.name and not _names_only_a_file(view, list(words))


def view_named(words: Sequence[str]) -> View:
    return VIEWS.get(next((word for word in words if word not in BARE_FLAGS), ""), EXPLORER)


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """A command's name wins over a path of the same name, but for `View.yields_to_a_file`."""
    words = list(argv)
    view = view_named(words)
    if _names_only_a_file(view, words):
        view = EXPLORER
    if view is not EXPLORER:
        words.remove(view.name)
    parser = parser_of(view)
    options = parser.parse_intermixed_args(words)
    options.command, options.view = view.name, view
    for name in ("sort", "top", "filter", "device"):  # shared code reads these for every command
        setattr(options, name, getattr(options, name, None))
    if "" in (*options.paths, getattr(options, "baseline", None)):  # else the current folder
        parser.error("a path is empty; write . for the current folder")
    if options.demo == bool(options.paths):
        parser.error(
            "give either a PATH or --demo" if options.demo else "name a profile, or try --demo"
        )
    return options
