"""Records the snapshots of this folder on an H200: `python record_snapshots.py CASE FOLDER`.

Each case fails, or holds memory idle, in one known way, and is named for it.
"""

import os
import random
import sys

SETTINGS = {
    "mixed_expandable": "expandable_segments:True",
    "mixed_split": "max_split_size_mb:64",
    "mixed_rounded": "roundup_power2_divisions:4",
}
os.environ["PYTORCH_CUDA_ALLOC_CONF"] = SETTINGS.get(sys.argv[1], "")

import torch  # noqa: E402
from torch import nn  # noqa: E402

MIB, GIB = 2**20, 2**30


def block(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def train(batch, steps, kept=None):
    layers = [layer for _ in range(4) for layer in (nn.Linear(4096, 4096), nn.GELU())]
    model = nn.Sequential(*layers).cuda().bfloat16()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        output = model(torch.randn(batch, 4096, device="cuda", dtype=torch.bfloat16))
        output.mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if kept is not None:
            kept.append(output.detach().float())


def oom_full():
    train(batch=3_000_000, steps=1)


def oom_leak():
    train(batch=400_000, steps=30, kept=[])


def oom_capped():
    torch.cuda.set_per_process_memory_fraction(0.1)
    train(batch=200_000, steps=1)


def oom_fragmented():
    count = torch.cuda.mem_get_info()[0] // (2 * GIB)
    block(count * 2 * GIB)  # one segment, which is free again at once
    parts = [block(2 * GIB) for _ in range(count)]
    del parts[::2]
    block(6 * GIB)


def survived():
    try:
        block(200 * GIB)
    except torch.OutOfMemoryError:
        train(batch=1024, steps=4)


def graph_pool():
    model = nn.Sequential(nn.Linear(4096, 16384), nn.GELU(), nn.Linear(16384, 4096)).cuda()
    inputs = torch.randn(65536, 4096, device="cuda")
    captured = torch.cuda.CUDAGraph()
    with torch.no_grad():
        model(inputs[:8])
        with torch.cuda.graph(captured):
            output = model(inputs)
    captured.replay()
    torch.cuda.synchronize()
    return captured, output, model, inputs


def side_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        block(20 * GIB)
    train(batch=65536, steps=4)


def mixed():
    """Blocks of every size come and go under a cap, so that the cache must be released."""
    torch.cuda.set_per_process_memory_fraction(0.03)
    chance = random.Random(0)
    live = []
    for _ in range(600):
        live.append(block(int(2 ** chance.uniform(8, 28.5))))
        while sum(map(len, live)) > 1100 * MIB or len(live) > 60:
            del live[chance.randrange(len(live))]
    return live


def main(name, folder):
    torch.cuda.memory._record_memory_history(stacks="python", max_entries=100_000)
    try:
        alive = globals()["mixed" if name.startswith("mixed") else name]()  # noqa: F841
        torch.cuda.memory._dump_snapshot(f"{folder}/{name}.pickle")
    except torch.OutOfMemoryError as error:
        print(error)
        torch.cuda.memory._dump_snapshot(f"{folder}/{name}.pickle")


if __name__ == "__main__":
    main(*sys.argv[1:])
