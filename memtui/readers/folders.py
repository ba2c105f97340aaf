"""Which profiles a folder holds: one run in several files, or one for each rank or cycle."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from memtui.model.errors import Error
from memtui.model.text import plural
from memtui.readers import registry
from memtui.readers.loading import STDIN, Input
from memtui.readers.parsing import repair
from memtui.readers.source import HEAD_BYTES, Source

_MAX_DEPTH = 5
_PROFILE_SUFFIX = re.compile(r"\.(?:json|pickle|pkl|pb|prof|tmp|gz)$")
_NOT_A_PROFILE = re.compile(r"\.(?:md|png|svg|py|sh|ya?ml|db|pt|pth|ckpt|safetensors|npy|so|html)$")


class Found(NamedTuple):
    inputs: list[Input]
    notes: list[str]


def discover(paths: Sequence[Path]) -> Found:
    """A file stands for itself, whatever it holds. A folder is searched, a few levels down."""
    inputs: list[Input] = []
    skipped: list[Path] = []
    for path in paths:
        if path == STDIN or not _is_folder(path):
            inputs.append(Input(path))
        elif inside := list(_search(path, 0, skipped)):
            is_the_folder = len(inside) == 1 and inside[0].whole_folder
            inputs += [inside[0]._replace(label=str(path))] if is_the_folder else inside
        else:
            raise Error(f"{path}: this folder holds no profile that memtui reads")
    names = ", ".join(path.name for path in skipped[:3]) + (", …" if skipped[3:] else "")
    notes = (
        [f"{plural(len(skipped), 'file')} in no known format passed over: {names}"]
        if skipped
        else []
    )
    return Found(list(dict.fromkeys(inputs)), notes)


def _is_folder(path: Path) -> bool:
    try:
        return path.is_dir()
    except OSError:
        return False


def _natural(path: Path) -> list[str]:
    return [part.zfill(24) if part.isdecimal() else part for part in re.split(r"(\d+)", path.name)]


def _search(folder: Path, depth: int, skipped: list[Path]) -> Iterator[Input]:
    try:
        entries = sorted((p for p in folder.iterdir() if not p.name.startswith(".")), key=_natural)
        files = [path for path in entries if path.is_file()]
    except OSError as error:
        raise Error(f"{folder}: cannot be read: {error.strerror}") from None
    chosen = (r.choose(files) for r in registry.readers() if isinstance(r, registry.FolderReader))
    if parts := next(filter(None, chosen), None):
        yield from (Input(path, whole_folder=True) for path in parts)
        return
    below = [path for path in entries if depth < _MAX_DEPTH and _is_folder(path)]
    # Beside this folder, Ascend's profilers keep the raw data that it was made from.
    output = [path for path in below if path.name == "ASCEND_PROFILER_OUTPUT"]
    if not output:
        yield from _profiles_among([p for p in files if not _NOT_A_PROFILE.search(p.name)], skipped)
    for path in output or below:
        yield from _search(path, depth + 1, skipped)


def _profiles_among(files: list[Path], skipped: list[Path]) -> Iterator[Input]:
    """A file that looks like a damaged profile is kept, so that it gets a row and an error."""

    def pattern(path: Path) -> str:
        return re.sub(r"\d+", "0", path.name)

    verdicts = {path: _is_profile(path) for path in files}
    usual = {pattern(path) for path, verdict in verdicts.items() if verdict}
    for path, verdict in verdicts.items():
        if (
            verdict
            or pattern(path) in usual
            or (verdict is None and _PROFILE_SUFFIX.search(path.name))
        ):
            yield Input(path)
        else:
            skipped.append(path)


def _is_profile(path: Path) -> bool | None:
    """False for a sound JSON file of some other kind, and None when there is no telling."""
    try:
        with path.open("rb") as file:
            source = Source(path, file)
            if registry.reader_for(source) is not None:
                return True
            text = source.head.decode(errors="replace").strip()
    except (OSError, Error):
        return None
    is_long_json = len(source.head) == HEAD_BYTES and text.startswith(("{", "["))
    return False if is_long_json or repair.value_at(text) else None
