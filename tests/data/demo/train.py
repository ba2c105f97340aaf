"""The demo's program. `memtui record --skip 2 --steps 8 train.py` made the bundled file."""

from collections import OrderedDict

import torch
from torch import nn

encoder = nn.Sequential(nn.Linear(128, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU())
model = nn.Sequential(OrderedDict(encoder=encoder, head=nn.Linear(512, 1000)))
optimizer = torch.optim.AdamW(model.parameters())
kept = []


# The mistake: every step's probabilities are kept,
# where only their mean is wanted.
def log_confidence(logits):
    probabilities = logits.detach().softmax(-1)
    kept.append(probabilities)


def train_step():
    inputs, labels = torch.randn(256, 128), torch.randint(1000, (256,))
    optimizer.zero_grad()
    logits = model(inputs)
    nn.functional.cross_entropy(logits, labels).backward()
    optimizer.step()
    log_confidence(logits)


for _ in range(40):
    train_step()
