"""Record the benchmark's trace: a tiny transformer with stacks, shapes and memory on.

Usage: python record.py OUT.json STEPS. Needs PyTorch; a CPU build is enough.
"""

import sys

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile, schedule

WIDTH, TOKENS = 32, 100


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, 2, batch_first=True)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 128), nn.GELU(), nn.Linear(128, WIDTH))
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x):
        y = self.norm1(x)
        x = x + self.attention(y, y, y)[0]
        return x + self.mlp(self.norm2(x))


def train_step(model, optimizer):
    tokens = torch.randint(TOKENS, (4, 16))
    loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def main(path, steps):
    torch.set_num_threads(1)
    model = nn.Sequential(nn.Embedding(TOKENS, WIDTH), Block(), Block(), nn.Linear(WIDTH, TOKENS))
    optimizer = torch.optim.AdamW(model.parameters())
    with profile(
        activities=[ProfilerActivity.CPU],
        schedule=schedule(wait=0, warmup=1, active=steps, repeat=1),
        on_trace_ready=lambda done: done.export_chrome_trace(path),
        profile_memory=True,
        record_shapes=True,
        with_stack=True,
    ) as profiler:
        for _ in range(steps + 1):
            train_step(model, optimizer)
            profiler.step()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
