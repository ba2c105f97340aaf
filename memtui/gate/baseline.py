"""Which profile of `--baseline` each checked profile is compared with."""

from pathlib import Path

from memtui.gate.request import Request
from memtui.model.errors import Error
from memtui.model.profile import Profile
from memtui.model.ranks import rank_in_name, rank_of
from memtui.readers.folders import Found, discover, is_folder
from memtui.readers.loading import Input
from memtui.runs import survey


class Baseline:
    """One profile stands for every rank. Those of a folder go rank by rank, each used once."""

    def __init__(self, request: Request, path: Path, checked: Found) -> None:
        self._request = request
        self._checked_names = {each.path.name for each in checked.inputs}
        self._checked_ranks: set[int | None] = set()
        self.found = discover([path])
        self._sole: Profile | None = None
        self._unused: dict[Input, int | None] = {}
        inputs = self.found.inputs
        if len(inputs) > 1:
            with request.progress() as progress:
                ranks = survey(inputs, progress, request.use_cache).ranks
            self._unused = {each: measured.rank for each, measured in zip(inputs, ranks)}
            return
        sole = request.read(inputs[0])
        is_one_rank = is_folder(path) and rank_of(sole) is not None
        if is_one_rank and len(checked.inputs) > 1:
            self._unused = {inputs[0]: rank_of(sole)}
        else:
            self._sole = sole

    def counterpart(self, chosen: Input, profile: Profile) -> Profile:
        if self._sole is not None:
            return self._sole
        rank = rank_of(profile)
        if (other := self._take(chosen, rank)) is None:
            wanted = "that goes with it" if rank is None else f"of rank {rank} left for it"
            raise Error(f"The baseline has no profile {wanted}.")
        return self._request.read(other)

    def skip(self, unreadable: Input) -> None:
        """Leave its counterpart out, so that the next cycle does not get it."""
        self._take(unreadable, rank_in_name(unreadable.name))

    def _take(self, chosen: Input, rank: int | None) -> Input | None:
        """Among the cycles of a rank: the one of the same name, else the first with no namesake."""
        self._checked_ranks.add(rank)
        cycles = [each for each, its_rank in self._unused.items() if its_rank == rank]
        namesakes = [each for each in cycles if each.path.name == chosen.path.name]
        others = [each for each in cycles if each.path.name not in self._checked_names]
        taken = next(iter(namesakes or others or cycles), None)
        if taken is not None:
            del self._unused[taken]
        return taken

    def unused(self) -> list[Input]:
        """Those that nothing was compared with, less the ranks that the user did not ask about."""
        request = self._request
        wants_all = request.rank is None and any(map(is_folder, request.paths))
        return [
            each
            for each, rank in self._unused.items()
            if wants_all or rank is None or rank in self._checked_ranks
        ]
