"""Records the traces of this folder on a CUDA device: `python record_traces.py CASE FOLDER`.

Each case loses its time in one known way, and is named for it.
"""

import gc
import sys
import time

import torch
from torch import nn
from torch.nn import functional
from torch.profiler import ProfilerActivity, profile, schedule

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def training(width=4096, depth=2, batch=8192):
    layers = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.ReLU())]
    model = nn.Sequential(*layers).cuda().bfloat16()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    inputs = torch.randn(batch, width, device="cuda", dtype=torch.bfloat16)

    def train(batch=inputs):
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return train


@case
def gpu_bound():
    return training(width=8192, batch=16384)


@case
def launch_bound():
    return training(width=64, depth=4, batch=8)


class SlowSamples(torch.utils.data.Dataset):
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        time.sleep(0.004)
        return torch.zeros(4096, dtype=torch.bfloat16)


@case
def loader():
    train = training()
    batches = iter(torch.utils.data.DataLoader(SlowSamples(), batch_size=4))

    def next_batch():
        return next(batches).cuda()

    return lambda: train(next_batch())


@case
def sync():
    large = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    small = torch.randn(64, device="cuda")

    def log_loss(product):
        return product[0, 0].item()

    def step():
        log_loss(large @ large @ large @ large)
        for _ in range(40):
            small.add_(1)

    return step


@case
def alloc():
    train = training()

    def release_cache():
        torch.cuda.empty_cache()

    return lambda: (train(), release_cache())


@case
def collect():
    train = training()

    def collect_garbage():
        gc.collect()

    return lambda: (train(), collect_garbage())


@case
def recompile():
    values = torch.randn(1024, device="cuda")
    sizes = iter(range(2, 100))
    double = torch.compile(lambda x: x * 2, backend="eager", dynamic=False)
    return lambda: double(values[: next(sizes)])


@case
def graph():
    model = nn.Sequential(nn.Linear(4096, 4096), nn.GELU(), nn.Linear(4096, 4096)).cuda()
    inputs = torch.randn(1024, 4096, device="cuda")
    captured = torch.cuda.CUDAGraph()
    with torch.no_grad():
        model(inputs)
        with torch.cuda.graph(captured):
            model(inputs)
    return captured.replay


@case
def shapes():
    def half(*shape):
        return torch.randn(*shape, device="cuda", dtype=torch.bfloat16, requires_grad=True)

    backend = torch.nn.attention.SDPBackend
    image, weight, grouped = half(32, 64, 56, 56), half(128, 64, 3, 3), half(64, 16, 3, 3)
    spread, line, taps = half(64, 32, 4, 4), half(16, 64, 1000), half(32, 64, 5)
    query, left, right, bias = half(4, 16, 2048, 64), half(4096, 2048), half(2048, 1024), half(1024)

    def step():
        results = [
            functional.conv2d(image, weight, stride=2, padding=1),
            functional.conv2d(image, grouped, padding=2, dilation=2, groups=4),
            functional.conv_transpose2d(image, spread, stride=2, padding=1),
            functional.conv1d(line, taps),
            torch.addmm(bias, left, right),
            query[0] @ query[1].transpose(1, 2),
        ]
        for kind in (backend.FLASH_ATTENTION, backend.EFFICIENT_ATTENTION, backend.CUDNN_ATTENTION):
            with torch.nn.attention.sdpa_kernel(kind):
                attend = functional.scaled_dot_product_attention
                results.append(attend(query, query, query, is_causal=True))
        sum(result.sum() for result in results).backward()

    return step


def main(name, folder):
    step = CASES[name]()
    for _ in range(3):
        step()
    torch.cuda.synchronize()
    active = 1 if name == "shapes" else 3
    with profile(
        activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA],
        schedule=schedule(wait=0, warmup=1, active=active, repeat=1),
        on_trace_ready=lambda done: done.export_chrome_trace(f"{folder}/{name}.json.gz"),
        record_shapes=True,
        profile_memory=name in ("loader", "gpu_bound", "alloc"),
        with_stack=name not in ("recompile", "shapes"),
    ) as profiler:
        for _ in range(1 + active):
            step()
            profiler.step()


if __name__ == "__main__":
    main(*sys.argv[1:])
