"""Leaks on a GPU from a step on, until it runs out: `python train_cuda.py FIRST_STEP BATCH STEPS`."""

import sys

import torch
from torch import nn

first_step, batch, steps = map(int, sys.argv[1:])
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024)).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
history = []
for step in range(steps):
    output = model(torch.randn(batch, 1024, device="cuda"))
    loss = output.square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step >= first_step:
        history.append(output.detach().repeat(8, 1))
print(loss.item())
