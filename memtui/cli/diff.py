"""`memtui diff`: two profiles, or two steps of one."""

from argparse import Namespace
from pathlib import Path

from memtui.analysis.compare.diff import Comparison, Side, changes_by
from memtui.analysis.selecting.selection import select
from memtui.cli import console
from memtui.cli.arguments import DEMO
from memtui.model.errors import Error
from memtui.readers.choosing import open_profile
from memtui.readers.folders import Found, discover
from memtui.readers.source import Progress
from memtui.report import text


def sides(options: Namespace) -> list[Found]:
    paths = [DEMO] if options.demo else list(map(Path, options.paths))
    if len(paths) not in ((1, 2) if options.steps else (2,)):
        raise Error(
            "diff compares two profiles, or two steps of one: `diff A B`, `diff A --steps 3 7`"
        )
    return [discover([path]) for path in paths]


def comparison(options: Namespace, among: list[Found], progress: Progress | None) -> Comparison:
    profiles = [open_profile(each, options.rank, progress, not options.no_cache) for each in among]
    chosen = (
        Side.at_peak(
            profile, select(profile, device=options.device, step=step, filter=options.filter)
        )
        for profile, step in zip((profiles[0], profiles[-1]), options.steps or (None, None))
    )
    return Comparison.of(*chosen)


def diff(options: Namespace) -> None:
    with console.progress("reading") as progress:
        compared = comparison(options, sides(options), progress)
    table = changes_by(compared, options.by)
    if options.format == "text":
        lines = [[(headline, "")] for headline in compared.headlines()]
        console.emit(options, text.render(lines, console.terminal(options)))
    console.show(options, table, compared.after.profile.format, compared.notes())
