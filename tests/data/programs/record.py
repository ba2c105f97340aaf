"""Records the programs that the leak tests judge. Needs PyTorch; a CPU build is enough.

Usage, from this folder: python record.py. Each function is the body of one training step.
"""

import gzip
import json
import os
from collections import deque

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile, schedule

STEPS, WIDTH = 8, 64


class Run:
    def __init__(self):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.kept, self.recent, self.cache = [], deque(maxlen=4), {}
        self.history = torch.zeros(0, WIDTH)

    def loss(self, rows=32):
        self.output = self.model(torch.randn(rows, WIDTH))
        return self.output.square().mean()

    def update(self, rows=32):
        self.loss(rows).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


def leak_kept_loss(run, step):
    run.update()
    run.kept.append(run.loss())  # a validation loss, with its whole graph


def leak_cache(run, step):
    run.update()
    run.cache[step] = torch.ones(16 + step % 3, WIDTH)


def leak_hook(run, step):
    def remember(module, inputs, output):
        run.kept.append(output.detach().clone())

    if not step:
        run.model[0].register_forward_hook(remember)
    run.update()


def leak_concatenation(run, step):
    run.update()
    run.history = torch.cat([run.history, run.output.detach()])


def fine_accumulation(run, step):
    run.loss().backward()
    if step == STEPS - 1:
        run.optimizer.step()
        run.optimizer.zero_grad()


def fine_longer_batches(run, step):
    run.update(rows=16 + 8 * step)


def fine_lazy_optimizer_state(run, step):
    if step == 3:
        run.optimizer = torch.optim.Adam(run.model.parameters())
    run.update()


def fine_emptied_list(run, step):
    run.update()
    if step == 2:
        run.kept.clear()
    run.kept.append(run.output.detach().clone())


def fine_bounded_queue(run, step):
    run.update()
    run.recent.append(run.output.detach().clone())


def record(program):
    run, name = Run(), f"{program.__name__}.json"
    with profile(
        activities=[ProfilerActivity.CPU],
        schedule=schedule(wait=0, warmup=0, active=STEPS, repeat=1),
        on_trace_ready=lambda done: done.export_chrome_trace(name),
        profile_memory=True,
        with_stack=True,
    ) as profiler:
        for step in range(STEPS):
            program(run, step)
            profiler.step()
    with open(name) as file:
        events = json.load(file)["traceEvents"]
    os.remove(name)
    text = json.dumps({"schemaVersion": 1, "traceEvents": events}).replace(os.getcwd() + "/", "")
    with gzip.GzipFile(f"{name}.gz", "wb", mtime=0) as file:
        file.write(text.encode())


if __name__ == "__main__":
    for key, value in list(globals().items()):
        if key.startswith(("leak_", "fine_")):
            record(value)
