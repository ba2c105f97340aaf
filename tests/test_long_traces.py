"""Once a view has been drawn, a key press costs the same however long the trace is.

The cost is measured as the memory that it takes, since a clock would make the test unreliable.
"""

import tracemalloc

import pytest
from scripted import BACKWARD, FORWARD, Run

CALLS = 6000


@pytest.fixture(scope="module")
def profile(tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("long"))
    for _ in range(CALLS // 2):
        run.free(run.alloc(8, FORWARD, "aten::mm"), BACKWARD)
    return run.load()


@pytest.mark.parametrize(
    ("view", "options"),
    [
        ("ops", {}),
        ("ops", {"by": "module"}),
        ("tree", {"metric": "host"}),
        ("tree", {"metric": "allocated", "invert": True}),
        ("tree", {"by": "category"}),
        ("tensors", {}),
        ("summary", {}),
    ],
)
def test_another_filter_does_not_go_through_the_events_again(profile, view, options):
    show = getattr(profile, view)
    show(**options)
    tracemalloc.start()
    try:
        show(filter="mm", **options)
        _, most_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert most_bytes < 8 * CALLS  # less than one column of them
