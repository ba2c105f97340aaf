"""Commands and flags. They are public: add to them, and never change what one means."""

import argparse
from collections.abc import Callable, Sequence
from decimal import Decimal
from pathlib import Path
from typing import NoReturn

from memtui.model.errors import Error
from memtui.version import __version__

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
    parser.add_argument("--rank", type=_count, metavar="N", help="which rank of a folder")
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


def _plot(parser: Parser) -> None:
    parser.add_argument("--plot", metavar="FILE", help="draw it into a .png or .svg file instead")


def _whatif(parser: Parser) -> None:
    parser.add_argument("--drop", required=True, metavar="FILTER", help=_FILTER_HELP)
    parser.add_argument("--scale", type=float, default=0.0, help="multiply their sizes instead")


def _diff(parser: Parser) -> None:
    parser.add_argument("--steps", nargs=2, type=int, metavar="N", help="compare two steps")
    parser.add_argument("--explore", action="store_true", help="open the changes in the explorer")


def _ranks(parser: Parser) -> None:
    parser.add_argument("--scheduler", metavar="ADDRESS", help="read the files on a Dask cluster")


def _check(parser: Parser) -> None:
    parser.add_argument("--max-peak", metavar="SIZE", help="fail above this peak, such as 20GiB")
    parser.add_argument("--no-leaks", action="store_true", help="fail on a leak")
    parser.add_argument("--baseline", metavar="OTHER", help="fail if the peak is above this one's")
    parser.add_argument("--max-growth", metavar="5%", help="by more than this share, or this size")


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
    "curve": ("the memory curve", (*_VIEW, _plot, _rows)),
    "whatif": ("the peak without some blocks", (_input, _device, _window, _whatif)),
    "diff": ("the changes from profile A to profile B", (_input, _device, _filter, _diff, _rows)),
    "ranks": ("a row per rank of a folder", (_input, _ranks, _rows)),
    "check": (
        "a verdict for CI: exit 1 if it fails, 2 if unknown",
        (_input, _device, _window, _check),
    ),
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
    for name in ("sort", "top", "filter", "device"):  # shared code reads these for every command
        setattr(options, name, getattr(options, name, None))
    if options.demo == bool(options.paths):
        parser.error(
            "give either a PATH or --demo" if options.demo else "name a profile, or try --demo"
        )
    return options
