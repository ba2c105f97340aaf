"""Folders of many small ranks, to show that `memtui ranks` grows in step with their number.

Usage: python many_ranks.py FOLDER, which prints the path of each folder that it makes.
"""

import json
import sys
from pathlib import Path

COUNTS = (512, 5120)
STEPS = 4
STEP_US = 1000


def span(cat, name, ts, dur, **args):
    return {
        "ph": "X",
        "cat": cat,
        "name": name,
        "pid": 1,
        "tid": 1,
        "ts": ts,
        "dur": dur,
        "args": args,
    }


def memory(ts, change, level):
    args = {
        "Device Type": 1,
        "Device Id": 0,
        "Addr": 512,
        "Bytes": change,
        "Total Allocated": level,
    }
    return {"ph": "i", "name": "[memory]", "pid": 1, "tid": 1, "ts": ts, "args": args}


def kernel(name, ts, dur, correlation, **args):
    """With its launch."""
    yield span("cuda_runtime", "cudaLaunchKernel", ts - 5, 2, correlation=correlation)
    yield span("kernel", name, ts, dur, correlation=correlation, device=0, stream=7, **args)


def events(rank, count):
    """Each step computes and then reduces. Rank 1 is a straggler, and rank 2 holds twice as much."""
    size = (1 + (rank == 2)) * 2**30 + 512 * rank
    busy_us = 700 if rank == 1 else 300
    collective = {"Collective name": "allreduce", "Process Group Name": "0", "Group size": count}
    for step in range(STEPS):
        start = step * STEP_US
        yield span("user_annotation", f"ProfilerStep#{step}", start, STEP_US)
        yield span("cpu_op", "aten::mm", start + 1, 20)
        yield memory(start + 2, size, size)
        yield from kernel("gemm", start + 10, busy_us, 2 * step + 1)
        reducing = (start + 20 + busy_us, 900 - busy_us, 2 * step + 2)
        yield from kernel("ncclDevKernel_AllReduce", *reducing, **collective)
        yield memory(start + 990, -size, 0)


def make_folder(parent, count):
    """A folder with a trace for each of so many ranks. One that is there and whole is kept."""
    folder = Path(parent) / f"ranks-{count}"
    if not (folder / f"rank{count - 1}.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        for rank in range(count):
            trace = {
                "schemaVersion": 1,
                "distributedInfo": {"rank": rank, "world_size": count},
                "traceEvents": list(events(rank, count)),
            }
            (folder / f"rank{rank}.json").write_text(json.dumps(trace))
    return folder


def make_folders(parent):
    """The folder for each of `COUNTS`."""
    return {count: make_folder(parent, count) for count in COUNTS}


if __name__ == "__main__":
    print(*make_folders(sys.argv[1]).values(), sep="\n")
