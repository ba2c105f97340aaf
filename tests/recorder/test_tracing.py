"""A tracer keeps none of the program's values alive. Python 3.10 gives it a copy of them."""

import sys
import weakref

import pytest

from memtui.recorder.tracing import Tracer

pytestmark = pytest.mark.skipif(sys.gettrace() is not None, reason="another tracer is on")


class Batch:
    pass


class StopsItself(Tracer):
    def __init__(self, lines):
        super().__init__()
        self.lines = lines

    def follows(self, frame):
        return frame.f_code.co_name.startswith("test_")

    def saw(self, frame, event):
        self.lines -= event == "line"
        if not self.lines:
            self.stop()


@pytest.mark.parametrize("lines", [1, 99])
def test_a_variable_is_freed_at_once_after_tracing_and_the_others_stay(lines):
    tracer, batch, other = StopsItself(lines), Batch(), "kept"
    alive = weakref.ref(batch)
    tracer.start()
    tracer.stop()
    del batch
    assert alive() is None and other == "kept" and sys._getframe().f_trace is None


def test_a_generator_that_went_on_under_a_tracer_frees_its_earlier_batch():
    def loader():
        while True:
            batch = Batch()
            yield weakref.ref(batch)

    tracer, batches = StopsItself(99), loader()
    first = next(batches)
    tracer.start()
    next(batches)
    tracer.stop()
    assert first() is None and next(batches)() is not None


def test_what_the_program_took_from_locals_is_left_whole():
    tracer = StopsItself(99)
    tracer.start()
    variables = locals()
    tracer.stop()
    assert variables["tracer"] is tracer
