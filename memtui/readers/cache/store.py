"""Keeps the columns of large profiles, so that reopening one takes no parsing.

The cache is disposable. Whatever goes wrong with it, the answer is a fresh parse.
"""

import os
import time
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from memtui.model.errors import Error
from memtui.model.profile import Profile
from memtui.model.units import parse_size
from memtui.readers.source import Source
from memtui.version import __version__

WORTHWHILE_BYTES = 20 << 20
"""Unpacked. A smaller file parses in about the time that Python takes to start."""
_DEFAULT_LIMIT = "8GiB"
_SUFFIX, _DRAFT_SUFFIX = ".columns", ".draft"
_ABANDONED_AFTER_S = 3600


class Key(NamedTuple):
    place: Path
    """The input's real path."""
    facts: str


def _folder() -> Path:
    if chosen := os.environ.get("MEMTUI_CACHE_DIR"):
        return Path(chosen)
    from platformdirs import user_cache_path

    return user_cache_path("memtui")


def _entry(key: Key) -> Path:
    """One per input, so that a new version of a file replaces the old one's entry."""
    path = os.fsencode(key.place)
    return _folder() / f"{zlib.crc32(path):08x}{zlib.adler32(path):08x}{_SUFFIX}"


def identity(source: Source, place: Path, status: os.stat_result) -> Key | None:
    """Changes whenever the input or memtui does. None if this input is not for the cache."""
    if status.st_nlink == 0 or source.whole_folder or source.size * 50 < WORTHWHILE_BYTES:
        return None
    package = Path(__file__).parents[2]  # an editable install changes without a new version
    edited = max(
        (
            p.stat().st_mtime_ns
            for part in ("model", "readers")
            for p in (package / part).rglob("*.py")
        ),
        default=0,
    )
    facts = (
        __version__,
        edited,
        status.st_ino,
        status.st_size,
        status.st_mtime_ns,
        status.st_ctime_ns,
    )
    return Key(place, ascii((*facts, str(place))))


def fetch(key: Key) -> Profile | None:
    with suppress(OSError, RuntimeError):
        entry = _entry(key)
        if entry.stat().st_uid == os.getuid():
            from memtui.readers.cache.entry import unpack

            profile = unpack(entry, key.facts)
            with suppress(OSError):
                os.utime(entry)  # the least recently used go first
            return profile
    return None


def store(source: Source, key: Key, profile: Profile) -> None:
    if max(source.size, source.streamed_bytes) < WORTHWHILE_BYTES or source.looked_beside:
        return
    from memtui.readers.cache.entry import Packed

    draft = None
    try:
        limit = parse_size(os.environ.get("MEMTUI_CACHE_LIMIT", _DEFAULT_LIMIT))
        entry, packed = _entry(key), Packed(profile, key.facts)
        if packed.size_bytes > limit:
            return
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _make_room(entry, limit - packed.size_bytes)
        draft = entry.with_name(f"{entry.stem}-{os.urandom(4).hex()}{_DRAFT_SUFFIX}")
        with open(draft, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            packed.write(file)
        draft.replace(entry)
    except (OSError, RuntimeError, TypeError, Error):
        pass
    finally:
        if draft is not None:
            with suppress(OSError):
                draft.unlink()


def _make_room(entry: Path, allowed_bytes: int) -> None:
    others = []
    for path in entry.parent.iterdir():
        with suppress(OSError):
            status = path.stat()
            if path.suffix == _DRAFT_SUFFIX and time.time() - status.st_mtime > _ABANDONED_AFTER_S:
                path.unlink()
            elif path.suffix == _SUFFIX and path != entry:
                others.append((status.st_mtime_ns, status.st_size, path))
    for _, size_bytes, path in sorted(others, reverse=True):
        allowed_bytes -= size_bytes
        if allowed_bytes < 0:
            path.unlink(missing_ok=True)
