"""The steps that are recorded in full, and the ground truth that goes with them."""

from typing import Any

from .holders import Census, Path
from .lines import LineTracer
from .names import Models, Named
from .output import Marks
from .profiler import Profiler, mark
from .safety import costing, lose
from .watch import Watch, described

_LINES, _NAMES = "Exact lines", "The names of tensors"
NO_DETAIL: dict[str, Any] = {
    "modules": {},
    "lines": {"thread": [], "places": [], "place": [], "time_ns": []},
    "tensors": [],
}


class Detail:
    """An address names a block at one moment only: the start, a step's end, or the end."""

    def __init__(self, step: int, with_lines: bool) -> None:
        self.first_step = step
        self.module_calls = 0
        self._moments: list[list[Named]] = []
        self._lasting: set[tuple[str, int, str]] = set()
        self._models: Models | None = None
        self._module_names: dict[int, str] = {}
        self._lines: LineTracer | None = None
        self._note_names(look_again=True)
        self.profiler = Profiler(detailed=True)
        mark(f"memtui-step {step}")
        if with_lines:
            with costing(_LINES):
                self._lines = LineTracer()
                self._lines.start()
        else:
            lose(
                _LINES,
                "the compiler cannot run beside a tracer, so sites are the lines of each def",
            )

    def _note_names(self, look_again: bool) -> None:
        new: list[Named] = []
        with costing(_NAMES):
            if look_again or self._models is None:
                self._models = Models()
                self._module_names.update(self._models.module_names())
            now = list(self._models.tensors())
            # A gradient is a new block in each step, often at the same address.
            new = [each for each in now if look_again or _key(each) not in self._lasting]
            self._lasting = {_key(each) for each in now if each.role != "gradient"}
        self._moments.append(new)

    def step_ended(self, step: int) -> None:
        mark(f"memtui-step {step}")
        self._note_names(look_again=False)

    def drop_lines(self) -> None:
        if self._lines is not None and not self._lines.is_cut_short:
            self._lines.end_all_lines()

    def stop(self) -> None:
        if self._lines is not None:
            self._lines.stop()
        self.profiler.stop()
        self._note_names(look_again=True)

    def stop_tracing(self) -> None:
        if self._lines is not None:
            self._lines.stop()

    def fields(self, marks: Marks) -> dict[str, Any]:
        modules = {}
        with costing("The names of modules"):
            names = self._module_names
            modules = {n: names[at] for n, at in self.profiler.module_ids().items() if at in names}
        if self._lines is not None and self._lines.is_cut_short:
            lose(
                f"{_LINES} to the end",
                "after a long loop or a compilation, sites are each def's line",
            )
        times = [mark.time_ns for mark in marks.steps[1:]]
        moments = zip(["start", *times[: len(self._moments) - 2], "end"], self._moments)
        return {
            "modules": modules,
            "lines": {
                "thread": marks.thread,
                "places": self._lines.places if self._lines else [],
                "place": [mark.number for mark in marks.lines],
                "time_ns": [mark.time_ns for mark in marks.lines],
            },
            "tensors": [
                [when, *each.storage, *each[1:]] for when, named in moments for each in named
            ],
        }


def _key(named: Named) -> tuple[str, int, str]:
    return named.storage.device, named.storage.address, named.name


class Held:
    """Who held each storage at the end of the detailed steps."""

    def __init__(self, found: Census) -> None:
        self._containers = found.containers
        self._paths: dict[Path, int] = {}
        self.rows = [
            [*storage, self._paths.setdefault(path, len(self._paths))]
            for storage, path in found.storages.values()
        ]

    def holders(self, watch: Watch) -> list[list[Any]]:
        """What the rows index. Later looks may show that another container is the one that grows."""
        return [described(watch.holder_of(path, self._containers)) for path in self._paths]
