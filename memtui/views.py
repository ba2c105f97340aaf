"""Every view, declared once. The parser, the help, the Python methods and the tests read this.

Names and flags are public: add to them, and never change what one means. Nothing here imports
numpy, so that `memtui --help` is instant; a view names its code, which is imported when it runs.
"""

from argparse import ArgumentTypeError
from collections.abc import Callable, Mapping
from decimal import Decimal
from importlib import import_module
from typing import Any, NamedTuple


class Option(NamedTuple):
    flags: tuple[str, ...]
    settings: Mapping[str, Any]
    """For `ArgumentParser.add_argument`."""

    @property
    def name(self) -> str:
        long = next(flag for flag in self.flags if flag.startswith("--"))
        return self.settings.get("dest", long.removeprefix("--").replace("-", "_"))


def option(*flags: str, **settings: Any) -> Option:
    return Option(flags, settings)


def switch(*flags: str, help: str) -> Option:
    return option(*flags, action="store_true", help=help)


class View(NamedTuple):
    name: str
    about: str
    shared: tuple[Option, ...]
    """Those of the options below that it takes. They select from the profile, or arrange rows."""
    own: tuple[Option, ...] = ()
    query: str = ""
    """`module:function` under `analysis`. It takes a profile, a selection and the view's own
    options by name, and returns a table or a tree. That is all that most views need."""
    command: str = ""
    """`module:function` under `cli`, for a view that opens or prints in a way of its own."""
    yields_to_a_file: bool = False
    """`memtui NAME` opened a file of that name before this view existed, and still does."""
    row: str = ""
    """What one row is called, for the note that a window has none."""

    def ask(self, profile: Any, selection: Any, options: Mapping[str, Any]) -> Any:
        own = {each.name: options[each.name] for each in self.own}
        return function_at(f"analysis.{self.query}")(profile, selection, **own)


def function_at(place: str) -> Callable[..., Any]:
    module, _, name = place.partition(":")
    return getattr(import_module(f"memtui.{module}"), name)


def _count(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text)


def _counts(text: str) -> list[int]:
    return [_count(part.strip()) for part in text.split(",")]


def _seconds(text: str) -> Decimal:
    try:
        return Decimal(repr(max(-1e9, min(1e9, float(text)))))
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a number of seconds") from None


def _some_filter(text: str) -> str:
    if text.strip() in ("", "!"):
        raise ArgumentTypeError("needs a filter, such as train.py:16 or category:activation")
    return text


_FILTER_HELP = (
    "a regex searched in names and paths; !REGEX hides; terms may come first:"
    " type:Conv dtype:float16 category:activation module:mlp stream:7 time>1ms size>10MiB"
)
_AGGREGATES = ("sum", "mean", "max", "min")

_FORMATS = ("text", "json", "csv", "markdown")

EVERYWHERE = (
    option("--rank", type=_count, metavar="N", help="which rank of a folder"),
    switch("--demo", help="use the bundled trace as PATH"),
    option("--format", choices=_FORMATS, default="text"),
    switch("--ascii", help="draw with ASCII characters only"),
    switch("--no-cache", help="neither read nor write the cache"),
)
DEVICE = option("--device", metavar="NAME", help="whose memory to show, such as cuda:0")
FILTER = option("--filter", metavar="FILTER", help=_FILTER_HELP)
WINDOW = (
    option("--step", type=int, metavar="N", help="only this step"),
    option(
        "--from",
        dest="start",
        metavar="POSITION",
        help="a duration such as 12.5ms, or an index where the axis is order",
    ),
    option("--to", dest="end", metavar="POSITION", help="both ends are included"),
)
SELECTION = (DEVICE, FILTER, *WINDOW)
AT = option("--at", metavar="POINT", help="peak, start, end, oom or a point's index")
TOP = option(
    "--top",
    type=_count,
    metavar="N",
    help="how many rows; 0 is all (default: a screenful of text, all in other formats)",
)
ROWS = (
    option(
        "--sort", metavar="COLUMN", help="a JSON field's name, descending; +COLUMN is ascending"
    ),
    TOP,
)
DEPTH = option("--depth", type=_count, metavar="N", help="levels below the root")
TREE_FORMAT = option(
    "--format",
    choices=(*_FORMATS, "folded"),
    default="text",
    help="folded is a line per stack, for flamegraph.pl and speedscope",
)
PLOT = option("--plot", metavar="FILE", help="draw it into a .png or .svg file instead")
ALLOCATOR = option(
    "--allocator",
    metavar="CONF",
    help="recorded, or a value of PYTORCH_CUDA_ALLOC_CONF such as expandable_segments:True",
)

_PROFILE_ANALYZE = (
    option("-t", "--top", type=int, default=3, help="rows; 0 is all, and -N drops the last N"),
    option("--type", action="append", help="only this operator type; may be repeated"),
    option("--opr-name", metavar="REGEX", help="only operators whose name starts with a match"),
    option("--input-dtype", metavar="DTYPE", help="only operators with an input of this dtype"),
    option("--aggregate-by", choices=("type",), help="a row per type; needs --aggregate"),
    option("--aggregate", choices=_AGGREGATES),
    option(
        "--top-end-key", choices=("end", "kern"), default="end", help="kern is waiting time only"
    ),
    option("--order-by", default="time", metavar="COLUMN", help="descending; +COLUMN is ascending"),
    switch("--copy-time", help="add the time of Copy operators to the summary"),
    option("--min-time", type=_seconds, metavar="SECONDS"),
    option("--max-time", type=_seconds, metavar="SECONDS"),
    switch("--show-host", help="add the host table"),
    switch("--dump-only-opr", help="print only name, type and id"),
    switch("--confluence", "--wiki", help="print pipe tables"),
    option("--print-only", choices=("summary", "device", "host")),
)

_DECLARED = (
    View(
        "summary",
        "peaks, curve, findings, top stacks and operators",
        (*SELECTION, AT, TOP),
        command="commands:summary",
    ),
    View(
        "ops",
        "the operator table",
        (*SELECTION, *ROWS),
        own=(
            option(
                "--by",
                choices=("name", "shape", "type", "module", "call", "kernel"),
                default="name",
            ),
            option("--aggregate", choices=_AGGREGATES, default="sum"),
            option(
                "--peak-tflops",
                type=float,
                metavar="N",
                help="the device's peak, where memtui does not know it or you know better",
            ),
        ),
        query="operators.table:operators",
        row="operator",
    ),
    View(
        "tree",
        "the stack tree",
        (*SELECTION, AT, *ROWS, DEPTH, TREE_FORMAT),
        own=(
            option("--by", choices=("path", "name", "module", "category"), default="path"),
            option("--metric", choices=("live", "allocated", "host", "device")),
            switch("--invert", help="callers below what they called"),
            switch("--all-frames", help="show framework frames too"),
        ),
        query="tree.query:stack_tree",
        command="commands:tree",
    ),
    View(
        "tensors",
        "the blocks live at one point",
        (*SELECTION, AT, *ROWS),
        own=(option("--since", metavar="POINT", help="only the blocks born after this point"),),
        query="memory.born:tensors_since",
        command="commands:tensors",
    ),
    View(
        "spikes",
        "the curve's spikes, each with its rise and its site",
        (*SELECTION, *ROWS),
        query="memory.spikes:spikes",
        yields_to_a_file=True,
        row="spike",
    ),
    View(
        "allocator",
        "pools, fragmentation and block sizes at one point",
        (DEVICE, *WINDOW, AT, *ROWS),
        query="memory.allocator:pools",
        command="commands:allocator",
    ),
    View(
        "curve",
        "the memory curve",
        (*SELECTION, *ROWS, PLOT),
        query="memory.curve:curve",
        command="commands:curve",
        row="memory event",
    ),
    View(
        "whatif",
        "the peak without some blocks, or with other allocator settings",
        (DEVICE, *WINDOW),
        own=(
            option("--drop", type=_some_filter, metavar="FILTER", help=_FILTER_HELP),
            option("--scale", type=float, default=0.0, help="multiply their sizes instead"),
            ALLOCATOR,
        ),
        query="advice.whatif:supposing",
        command="predictions:whatif",
    ),
    View(
        "advise",
        "the changes that would lower the peak, each with its saving",
        (DEVICE, *ROWS),
        query="advice.changes:advice",
        command="predictions:advise",
        yields_to_a_file=True,
    ),
    View(
        "fit",
        "the peak at another batch size, and the largest that fits",
        (DEVICE, *ROWS),
        own=(
            option("--batch", type=_counts, metavar="N,N", help="the batch size of each recording"),
            option(
                "--length",
                type=_counts,
                metavar="N,N",
                help="or its sequence length, if that varies",
            ),
            option("--capacity", metavar="SIZE", help="the device's memory, such as 24GiB"),
            option(
                "--predict",
                type=_counts,
                default=(),
                metavar="N,N",
                help="other values to give a row",
            ),
            ALLOCATOR,
            option("--plot", metavar="FILE", help="also draw the peak into a .png or .svg file"),
        ),
        command="predictions:fit",
        yields_to_a_file=True,
    ),
    View(
        "time",
        "where each device's time goes, and why it idles",
        (FILTER, *WINDOW, *ROWS),
        own=(
            option(
                "--by", choices=("device", "step", "cause", "gap", "collective"), default="device"
            ),
            option("--device", dest="accelerator", metavar="NAME", help="only this device"),
        ),
        query="timing.table:device_time",
        command="timing:time",
        yields_to_a_file=True,
    ),
    View(
        "diff",
        "the changes from profile A to profile B",
        (DEVICE, FILTER, *ROWS),
        own=(
            option("--steps", nargs=2, type=int, metavar="N", help="compare two steps"),
            option("--by", choices=("site", "time", "category", "module"), default="site"),
            switch("--peaks", help="compare peak with peak, not the same moment of steady steps"),
            switch("--explore", help="open the changes in the explorer"),
        ),
        command="diff:diff",
    ),
    View(
        "ranks",
        "a row per rank of a folder",
        ROWS,
        own=(option("--scheduler", metavar="ADDRESS", help="read the files on a Dask cluster"),),
        command="commands:ranks",
    ),
    View(
        "check",
        "a verdict for CI: exit 1 if it fails, 2 if unknown",
        (DEVICE, *WINDOW),
        own=(
            option("--max-peak", metavar="SIZE", help="fail above this peak, such as 20GiB"),
            switch("--no-leaks", help="fail on a leak"),
            option("--baseline", metavar="OTHER", help="fail if the peak is above this one's"),
            option("--max-growth", metavar="AMOUNT", help="by more than this: 5% or 100MiB"),
        ),
        command="check:check",
    ),
    View(
        "megengine",
        "a MegEngine graph profile, as profile_analyze does",
        (),
        own=_PROFILE_ANALYZE,
        command="megengine:megengine",
    ),
)
VIEWS = {view.name: view for view in _DECLARED}

EXPLORER = View(
    "explore", "the explorer", (*SELECTION, AT, TOP), command="commands:without_a_screen"
)
"""What runs when no view is named."""

RECORD = View("record", "run a PyTorch script unchanged, and record it", (), yields_to_a_file=True)
"""It is listed with the views, but reads no profile. `cli.record` has its flags."""

COMPLETION = View("completion", "the code for Tab completion in a shell", (), yields_to_a_file=True)
"""As `RECORD`, with `cli.completion`."""
