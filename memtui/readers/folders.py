"""Which profiles a folder holds: one run in several files, or one for each rank or cycle."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from memtui.model.errors import Error
from memtui.model.text import clean, plural
from memtui.readers import registry, strays
from memtui.readers.claims import File, Run
from memtui.readers.loading import STDIN, Input
from memtui.readers.source import Source

_MAX_DEPTH = 5
_ASCEND_OUTPUT = "ASCEND_PROFILER_OUTPUT"
_ASCEND_RAW_DATA = re.compile(r"FRAMEWORK|PROF_\d[^.]*|profiler_(?:info(?:_\d+)?|metadata)\.json")
"""Beside their output folder, Ascend's profilers keep what it was made from."""


class PassedOver(NamedTuple):
    """A file or folder that is not read."""

    path: Path
    suspicion: str | None
    """Why it may be or hold a profile all the same, if it may."""

    @property
    def name(self) -> str:
        return clean(str(self.path))


class Found(NamedTuple):
    inputs: list[Input]
    passed_over: list[PassedOver]

    @property
    def suspects(self) -> list[PassedOver]:
        return [each for each in self.passed_over if each.suspicion]

    @property
    def notes(self) -> list[str]:
        notes = [f"{each.name} was passed over, though {each.suspicion}." for each in self.suspects]
        if names := [clean(each.path.name) for each in self.passed_over if not each.suspicion]:
            listed = ", ".join(names[:3]) + (", …" if names[3:] else "")
            notes.append(f"{plural(len(names), 'file')} in no known format passed over: {listed}")
        return notes


def discover(paths: Sequence[Path]) -> Found:
    """A file stands for itself, whatever it holds. A folder is searched, a few levels down."""
    inputs: list[Input] = []
    passed_over: list[PassedOver] = []
    for path in paths:
        found = _in_folder(path) if is_folder(path) else Found([Input(path)], [])
        inputs += found.inputs
        passed_over += found.passed_over
    return Found(list(dict.fromkeys(inputs)), passed_over)


def is_folder(path: Path) -> bool:
    return path != STDIN and os.path.isdir(path)


def _in_folder(folder: Path) -> Found:
    try:
        seen = list(_search(folder, ()))
    except OSError as error:
        raise Error(f"{folder}: cannot be read: {error.strerror}") from None
    inputs = [each for each in seen if isinstance(each, Input)]
    if len(inputs) == 1 and inputs[0].parts:
        inputs = [inputs[0]._replace(label=str(folder))]
    found = Found(inputs, [each for each in seen if isinstance(each, PassedOver)])
    if not inputs:
        hint = f". {found.notes[0]}" if found.suspects else ""
        raise Error(f"{folder}: this folder holds no profile that memtui reads{hint}")
    return found


def _natural(path: Path) -> list[str]:
    return [part.zfill(24) if part.isdecimal() else part for part in re.split(r"(\d+)", path.name)]


def _search(folder: Path, above: tuple[Path, ...]) -> Iterator[Input | PassedOver]:
    """`above` holds the real paths of the folders that led here."""
    entries = sorted(folder.iterdir(), key=_natural)
    if is_folder(folder / _ASCEND_OUTPUT) and os.listdir(folder / _ASCEND_OUTPUT):
        entries = [path for path in entries if not _ASCEND_RAW_DATA.fullmatch(path.name)]
    yield from _among_files([path for path in entries if not is_folder(path)])
    above = (*above, folder.resolve())
    for path in filter(is_folder, entries):
        if path.name.startswith(".") or path.resolve() in above:  # hidden, or a link back up
            continue
        if len(above) > _MAX_DEPTH:
            yield PassedOver(path, f"it is a folder, over {_MAX_DEPTH} levels down")
            continue
        try:
            yield from _search(path, above)
        except OSError:
            yield PassedOver(path, "it is a folder that cannot be read")


def _among_files(paths: list[Path]) -> Iterator[Input | PassedOver]:
    files = []
    for path in paths:
        if strays.is_of_another_kind(path):
            continue
        if not os.path.exists(path):
            yield PassedOver(path, "it is a link to nothing, or cannot be reached")
        elif path.name.startswith("."):
            yield PassedOver(path, "it is a hidden file that starts as a profile does")
        elif path.is_file():
            files.append(File(path, _reader_name(path)))
    runs, unclaimed = _claimed(files)
    yield from _single_files(unclaimed, usual={_pattern(file) for file in files if file.reader})
    for run in runs:
        names = {file.path.name for file in (run.main, *run.others)}
        yield Input(run.main.path, parts=tuple(sorted(names)))


def _reader_name(path: Path) -> str | None:
    try:
        with path.open("rb") as file:
            return registry.name_for(Source(path, file))
    except (OSError, Error):
        return None


def _claimed(files: list[File]) -> tuple[list[Run], list[File]]:
    """The runs that are spread over several files, and the files that are part of none."""
    runs: list[Run] = []
    for reader in registry.readers():
        if isinstance(reader, registry.FolderReader):
            runs += reader.choose(files)
            taken = {file for run in runs for file in (run.main, *run.others)}
            files = [file for file in files if file not in taken]
    return runs, files


def _pattern(file: File) -> str:
    return re.sub(r"\d+", "0", file.name)


def _single_files(files: list[File], usual: set[str]) -> Iterator[Input | PassedOver]:
    """A file that looks like a damaged profile is kept, so that it gets a row and an error."""
    for file in files:
        if file.reader or _pattern(file) in usual or strays.is_damaged_profile(file.path):
            yield Input(file.path)
        else:
            yield PassedOver(file.path, strays.suspicion(file.path))
