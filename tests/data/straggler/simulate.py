"""Writes this folder's traces, which are simulated: `PYTHONPATH=tests python THIS_FILE`.

Four ranks train for six steps. Rank 2 waits 30 ms for each batch, and the others wait for it.
"""

from pathlib import Path

from gpu import Trace

LOADER = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
STEP_US, COMPUTE_US = 100_000, 65_000

for rank, load_us in enumerate((400, 600, 30_000, 500)):
    trace = Trace(rank)
    for step in range(6):
        start = 1000 + step * STEP_US
        loaded, end = start + load_us, start + STEP_US
        trace.step(step, start, end)
        trace.python("train.py(41): next_batch", start + 1, loaded - 4)
        trace.label(LOADER, start + 2, loaded - 5)
        trace.kernel(loaded, loaded + COMPUTE_US)
        trace.collective(loaded + COMPUTE_US, end, elements=100_000_000, size=4)
    trace.write(Path(__file__).parent, f"rank{rank}.json")
