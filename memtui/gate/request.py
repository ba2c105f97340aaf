"""What to check, and how to read the files."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple

from memtui.analysis.compare.check import Scope
from memtui.model.profile import Profile
from memtui.readers.loading import Input, load
from memtui.readers.source import Progress


class Request(NamedTuple):
    paths: Sequence[Path]
    scope: Scope
    rank: int | None
    max_peak: str | None
    no_leaks: bool
    baseline: Path | None
    max_growth: str | None
    use_cache: bool
    progress: Callable[[], AbstractContextManager[Progress | None]] = nullcontext
    """Entered around each reading."""

    def read(self, chosen: Input) -> Profile:
        with self.progress() as progress:
            return load(chosen, progress, use_cache=self.use_cache)
