"""What the script did that makes its figure unsound, or only a bound."""

import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from types import FrameType
from typing import NoReturn

from memtui.dry_run.pretend import script, source
from memtui.recorder.safety import is_users

BRANCHES, TAKES_A_SHAPE = "branches on", "takes a shape from"
TAKES_A_WHOLE_NUMBER = "takes a whole number from"
_ONLY_SHOW_NUMBERS = "tqdm rich logging json tensorboard tensorboardX wandb matplotlib PIL".split()
_CHECK_THEIR_DATA = ("pandas", "scipy", "sklearn")
"""Their branches do not steer the GPU's work, though their results may."""
_CHOOSES_A_STEP_SIZE_OR_A_CHECKPOINT = re.compile(
    r"torch/optim/(_adafactor|lr_scheduler)\.py:"
    r"|transformers/trainer\.py:_determine_best_metric$"
    r"|(lightning/pytorch|pytorch_lightning)/callbacks/model_checkpoint\.py:"
)


def _is_in(packages: Sequence[str], frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return not is_users(file) and any(f"{os.sep}{each}{os.sep}" in file for each in packages)


def _only_shows(caller: FrameType) -> bool:
    """PyTorch's own frames count too, since its writer for TensorBoard is among them."""
    inner = takewhile(lambda frame: frame is not caller, script.frames())
    is_a_logger = any(_is_in(_ONLY_SHOW_NUMBERS, frame) for frame in (*inner, caller))
    return is_a_logger or source.only_prints(caller)


class Doubts:
    def __init__(self, assumed: Sequence[str], give_up: Callable[[str], NoReturn]) -> None:
        """`give_up` ends the process. An exception would not do: the script might catch it."""
        self._assumed, self._give_up = assumed, give_up
        self.assumptions_used: dict[str, None] = {}
        self.unfollowed: dict[str, None] = {}
        """The lines at which an unknown value became a plain number or array."""
        self.convolution: str | None = None
        """The line of the first, whose workspace is unknown."""
        self.remarks: dict[str, None] = {}
        self._thread = threading.local()

    def refuse(self, what: str) -> NoReturn:
        self._give_up(f"at {script.place()}, the script {what}.")

    def steered(
        self, how: str, sizes_a_tensor: bool = False, frame: FrameType | None = None
    ) -> None:
        """The script's course depends on an unknown value. That ends the run, unless it is assumed."""
        caller, stack = frame or script.caller(), script.frames_with_the_waiting()
        if caller is not None and _only_shows(caller) and not sizes_a_tensor:
            return
        if caller is not None and frame is None and _is_in(_CHECK_THEIR_DATA, caller):
            self.lost()
            return
        functions = (f"{each.f_code.co_filename}:{each.f_code.co_name}" for each in stack[:1])
        if any(map(_CHOOSES_A_STEP_SIZE_OR_A_CHECKPOINT.search, functions)):
            return
        places = [f"{os.sep}{frame.f_code.co_filename}:{frame.f_lineno}" for frame in stack]
        for assumed in self._assumed:
            if any(each.endswith(os.sep + assumed.lstrip(os.sep)) for each in places):
                self.assumptions_used[assumed] = None
                return
        line = script.line_of(caller) if caller else "FILE:LINE"
        self._give_up(
            f"at {script.place()}, the script {how} a value that only a real GPU would know."
            f" If memory does not depend on it, add --assume {line}"
        )

    def became_an_array(self) -> None:
        """Native code can read an array, or use one as a mask, without a word."""
        if (frame := self._reader()) is not None:
            self.unfollowed[script.line_of(frame)] = None

    def lost(self) -> None:
        """An unknown value is about to become one that cannot be followed."""
        if (frame := self._reader()) is None:
            return
        if source.decides_by_it(frame):
            self.steered(BRANCHES, frame=frame)
        else:
            self.unfollowed[script.line_of(frame)] = None

    @contextmanager
    def carrying(self) -> Iterator[list[None]]:
        """Inside, a reading is only counted, since the caller will make its own result unknown."""
        outer, self._thread.readings = getattr(self._thread, "readings", None), []
        try:
            yield self._thread.readings
        finally:
            self._thread.readings = outer

    def _reader(self) -> FrameType | None:
        """The user's line that is reading an unknown value, unless that is harmless."""
        if (readings := getattr(self._thread, "readings", None)) is not None:
            readings.append(None)
            return None
        caller = script.caller()
        if caller is None or source.is_formatting(caller) or _only_shows(caller):
            return None
        return script.users_frame() or caller
