"""Commands and flags. They are public: add to them, and never change what one means."""

import argparse
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import NoReturn

from memtui.model.errors import Error
from memtui.version import __version__

_FORMATS = """\
PATH is a file (plain or gzip, recognised by its content), a folder, or - for stdin.
memtui reads PyTorch profiler traces and any other Chrome trace."""
_FILTER_HELP = (
    "a regex searched in names and paths; !REGEX hides; terms may come first:"
    " type:Conv dtype:float16 category:activation time>1ms size>10MiB"
)
_BARE_FLAGS = ("--demo", "--ascii", "--no-cache")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Error(f"{message}; see `{self.prog} --help`")


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text)


def _input(parser: Parser) -> None:
    parser.add_argument("paths", nargs="*", metavar="PATH", help="the profile")
    parser.add_argument("--demo", action="store_true", help="use the bundled trace as PATH")


def _output(parser: Parser) -> None:
    parser.add_argument("--format", choices=("text", "json", "csv", "markdown"), default="text")
    parser.add_argument("--ascii", action="store_true", help="draw with ASCII characters only")
    parser.add_argument("--no-cache", action="store_true", help="neither read nor write the cache")


def _device(parser: Parser) -> None:
    parser.add_argument("--device", metavar="NAME", help="whose memory to show, such as cuda:0")


def _filter(parser: Parser) -> None:
    parser.add_argument("--filter", metavar="FILTER", help=_FILTER_HELP)


def _window(parser: Parser) -> None:
    parser.add_argument("--step", type=int, metavar="N", help="only this step")
    position = "a duration such as 12.5ms, or an index where the axis is order"
    parser.add_argument("--from", dest="start", metavar="POSITION", help=position)
    parser.add_argument("--to", dest="end", metavar="POSITION", help="both ends are included")


def _cursor(parser: Parser) -> None:
    parser.add_argument("--at", metavar="POINT", help="peak, start, end, oom or a point's index")


def _top(parser: Parser) -> None:
    help_text = "how many rows; 0 is all (default: a screenful of text, all in other formats)"
    parser.add_argument("--top", type=_count, metavar="N", help=help_text)


def _rows(parser: Parser) -> None:
    help_text = "a JSON field's name, descending; +COLUMN is ascending"
    parser.add_argument("--sort", metavar="COLUMN", help=help_text)
    _top(parser)


def _ops(parser: Parser) -> None:
    groupings = ("name", "shape", "type", "module", "call", "kernel")
    parser.add_argument("--by", choices=groupings, default="name")
    parser.add_argument("--aggregate", choices=("sum", "mean", "max", "min"), default="sum")


def _tree(parser: Parser) -> None:
    parser.add_argument("--by", choices=("path", "name", "module", "category"), default="path")
    parser.add_argument("--metric", choices=("live", "allocated", "host", "device"))
    parser.add_argument("--invert", action="store_true", help="callers below what they called")
    parser.add_argument("--all-frames", action="store_true", help="show framework frames too")
    parser.add_argument("--depth", type=_count, metavar="N", help="levels below the root")


def _seconds(text: str) -> Decimal:
    try:
        return Decimal(repr(max(-1e9, min(1e9, float(text)))))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds") from None


def _megengine(parser: Parser) -> None:
    parser.allow_abbrev = True  # as in `profile_analyze`
    add = parser.add_argument
    add("-t", "--top", type=int, default=3, help="rows; 0 is all, and -N drops the last N")
    add("--type", action="append", help="only this operator type; may be repeated")
    add("--opr-name", metavar="REGEX", help="only operators whose name starts with a match")
    add("--input-dtype", metavar="DTYPE", help="only operators with an input of this dtype")
    add("--aggregate-by", choices=("type",), help="a row per type; needs --aggregate")
    add("--aggregate", choices=("sum", "mean", "max", "min"))
    add("--top-end-key", choices=("end", "kern"), default="end", help="kern is waiting time only")
    add("--order-by", default="time", metavar="COLUMN", help="descending; +COLUMN is ascending")
    add("--copy-time", action="store_true", help="add the time of Copy operators to the summary")
    add("--min-time", type=_seconds, metavar="SECONDS")
    add("--max-time", type=_seconds, metavar="SECONDS")
    add("--show-host", action="store_true", help="add the host table")
    add("--dump-only-opr", action="store_true", help="print only name, type and id")
    add("--confluence", "--wiki", action="store_true", help="print pipe tables")
    add("--print-only", choices=("summary", "device", "host"))


_VIEW = (_input, _device, _filter, _window)
_COMMANDS: dict[str, tuple[str, tuple[Callable[[Parser], None], ...]]] = {
    "summary": ("peaks, curve, findings, top stacks and operators", (*_VIEW, _cursor, _top)),
    "ops": ("the operator table", (*_VIEW, _ops, _rows)),
    "tree": ("the stack tree", (*_VIEW, _cursor, _tree, _rows)),
    "tensors": ("the blocks live at one point", (*_VIEW, _cursor, _rows)),
    "allocator": (
        "pools, fragmentation and block sizes at one point",
        (_input, _device, _window, _cursor, _rows),
    ),
    "curve": ("the memory curve", (*_VIEW, _rows)),
    "megengine": ("a MegEngine graph profile, as profile_analyze does", (_input, _megengine)),
}
EXPLORE = "explore"


def _explorer_parser() -> Parser:
    listing = "\n".join(f"  {name:<10} {about}" for name, (about, _) in _COMMANDS.items())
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
    for add in (*_VIEW, _cursor, _top, _output):
        add(parser)
    return parser


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """A command's name wins over a path of the same name."""
    words = list(argv)
    first = next((word for word in words if word not in _BARE_FLAGS), "")
    if first not in _COMMANDS:
        command, parser = EXPLORE, _explorer_parser()
    else:
        words.remove(command := first)
        about, groups = _COMMANDS[command]
        parser = Parser(
            prog=f"memtui {command}", description=f"Prints {about}.", allow_abbrev=False
        )
        for add in (*groups, _output):
            add(parser)
    options = parser.parse_intermixed_args(words)
    options.command = command
    if options.demo == bool(options.paths):
        parser.error(
            "give either a PATH or --demo" if options.demo else "name a profile, or try --demo"
        )
    return options
