"""From the command line to profiles and selections."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from memtui.analysis.selecting.selection import Selection, select
from memtui.cli import console
from memtui.cli.arguments import DEMO
from memtui.model.profile import Profile
from memtui.readers.choosing import open_profile
from memtui.readers.folders import Found, discover
from memtui.readers.loading import Input, load

if TYPE_CHECKING:
    from memtui.runs import Survey


def found(options: argparse.Namespace) -> Found:
    return discover([DEMO] if options.demo else list(map(Path, options.paths)))


def read(options: argparse.Namespace, chosen: Input) -> Profile:
    with console.progress("reading") as progress:
        return load(chosen, progress, use_cache=not options.no_cache)


def read_one(options: argparse.Namespace, among: Found) -> Profile:
    with console.progress("reading") as progress:
        return open_profile(among, options.rank, progress, use_cache=not options.no_cache)


def read_all(options: argparse.Namespace, among: Found) -> "Survey":
    from memtui.runs import survey  # it brings in every comparison of ranks

    scheduler = getattr(options, "scheduler", None)
    with console.progress("reading") as progress:
        measured = survey(among.inputs, progress, not options.no_cache, scheduler)
    measured.require_one()
    return measured


def selection_of(options: argparse.Namespace, profile: Profile) -> Selection:
    names = ("device", "at", "step", "start", "end", "filter")
    return select(profile, **{name: getattr(options, name, None) for name in names})


def open_one(options: argparse.Namespace) -> tuple[Profile, Selection]:
    profile = read_one(options, found(options))
    return profile, selection_of(options, profile)
