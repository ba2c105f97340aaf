"""The CUDA allocator's own history, in a bounded buffer."""

from collections.abc import Callable
from typing import Any

import torch

from .safety import costing

_MOST_EVENTS = 100_000
_MOST_DUMPS_AT_FAILURES = 3
"""A program that searches for its batch size fails many times, and each dump takes a second."""


class AllocatorHistory:
    def __init__(self, at_failure: Callable[[], None]) -> None:
        self._at_failure: Callable[[], None] | None = at_failure
        self._is_on = self._is_ours = False
        self._failures = 0

    def start_with_cuda(self) -> None:
        """Not before: the script may yet choose its devices, or fork."""
        if torch.cuda.is_initialized():
            self._start()
        elif torch.backends.cuda.is_built():
            torch.cuda._queued_calls.append((self._start, []))

    def _start(self) -> None:
        if self._at_failure is None:
            return
        with costing("The allocator's history"):
            self._is_ours = not torch._C._cuda_isHistoryEnabled()
            if self._is_ours:
                torch.cuda.memory._record_memory_history(
                    context="alloc", stacks="python", max_entries=_MOST_EVENTS
                )
            self._is_on = True
        with costing("The dump at an out-of-memory error"):
            torch._C._cuda_attach_out_of_memory_observer(self._observe)

    def _observe(self, *_: Any) -> None:
        """It runs before the error is raised, even if the script will catch that."""
        self._failures += 1
        if self._at_failure is not None and self._failures <= _MOST_DUMPS_AT_FAILURES:
            with costing("The dump at an out-of-memory error"):
                self._at_failure()

    @property
    def has_failed(self) -> bool:
        return self._failures > 0

    def stop(self) -> None:
        """An observer cannot be taken off again, so it is only silenced."""
        self._at_failure = None
        if self._is_on and self._is_ours:
            torch.cuda.memory._record_memory_history(enabled=None)
        self._is_on = False

    def as_json(self) -> dict[str, Any] | None:
        """A snapshot, with each stack as a number, and without what the user may have attached."""
        if not self._is_on:
            return None
        snapshot, stacks = torch.cuda.memory._snapshot(), dict[tuple[Any, ...], int]()

        def plain(entry: dict[str, Any]) -> dict[str, Any]:
            kept = {key: value for key, value in entry.items() if key != "user_metadata"}
            frames = tuple((f["filename"], f["line"], f["name"]) for f in entry.get("frames") or ())
            kept["frames"] = stacks.setdefault(frames, len(stacks))
            if "blocks" in entry:
                kept["blocks"] = list(map(plain, entry["blocks"]))
            return kept

        settings = snapshot.get("allocator_settings", {})
        return {
            "segments": list(map(plain, snapshot["segments"])),
            "device_traces": [list(map(plain, each)) for each in snapshot["device_traces"]],
            "allocator_settings": {
                k: v for k, v in settings.items() if not k.startswith("PYTORCH")
            },
            "stacks": list(stacks),
        }
