"""What the user asked for, and how that reaches the script's process."""

import json
import os
from typing import NamedTuple

DEFAULT_STEPS = 5
DEFAULT_OUTPUT = "memtui-recording.json"


class Settings(NamedTuple):
    output: str
    """Absolute, since the script may change its folder."""
    steps: int
    skip: int = 0
    stop: bool = False

    @classmethod
    def checked(cls, output: str | None, steps: int, skip: int, stop: bool = False) -> "Settings":
        path = os.path.abspath(output or DEFAULT_OUTPUT)
        if steps < 1 or skip < 0:
            raise ValueError("steps must be 1 or more, and skip 0 or more")
        if os.path.isdir(path):
            path = os.path.join(path, DEFAULT_OUTPUT)
        if not os.access(os.path.dirname(path), os.W_OK):
            raise ValueError(f"{path}: its folder is missing, or cannot be written")
        return cls(path, steps, skip, stop)

    def as_text(self) -> str:
        return json.dumps(self)

    @classmethod
    def from_text(cls, text: str) -> "Settings":
        return cls(*json.loads(text))

    def path(self, rank: int | None) -> str:
        stem, suffix = os.path.splitext(self.output)
        return self.output if rank is None else f"{stem}.rank{rank}{suffix}"


def rank() -> int | None:
    """As `torchrun` gives it."""
    given = os.environ.get("RANK", "")
    return int(given) if given.isdecimal() else None
