"""Records twenty programs that the leak rules were not written for, and their `truth.json`.

Usage, from this folder: python record.py. Needs PyTorch; a CPU build is enough.

Each program calls `tick()` after every iteration of its main loop. It runs twice: under the
profiler, and without it while its live storages are counted, which gives the true rate.
"""

import copy
import functools
import gc
import gzip
import heapq
import json
import os
import socket
import sys
from contextlib import contextmanager

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional
from torch.profiler import ProfilerActivity, profile, schedule
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

CASES = []


def case(what, site=None, period=1):
    """A leak has a `site`. `period` is how many iterations the program takes to repeat itself."""

    def register(program):
        CASES.append((program, what, site, period))
        return program

    return register


def small_cnn():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten())


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@case(
    "REINFORCE clears its log-probabilities after an episode, but not its frames", ["render", "act"]
)
def reinforce(recording):
    def render():
        return torch.rand(1, 1024)

    def act(frame):
        frames.append(frame)
        scores = policy(frame).log_softmax(1)[0]
        log_probs.append(scores[int(scores.argmax())])

    def finish_episode():
        descend(optimizer, -torch.stack(log_probs).sum())
        log_probs.clear()

    policy, frames, log_probs = nn.Linear(1024, 4), [], []
    optimizer = torch.optim.RMSprop(policy.parameters())
    with recording() as tick:
        for _ in range(6):
            for _ in range(3):
                act(render())
            finish_episode()
            tick()


@case("A module appends its attention weights to an attribute, for plots never drawn", "forward")
def attention_tagger(recording):
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding(100, 16)
            self.attention = nn.MultiheadAttention(16, 2, batch_first=True)
            self.maps = []

        def forward(self, tokens):
            x = self.embedding(tokens)
            x, weights = self.attention(x, x, x)
            self.maps.append(weights.detach())
            return x

    model = Tagger()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with recording(steps=5) as tick:
        for _ in range(5):
            descend(optimizer, model(torch.randint(100, (4, 40))).square().mean())
            tick()


@case("An optimizer's closure keeps a copy of the image at every evaluation", "closure")
def style_transfer(recording):
    def closure():
        optimizer.zero_grad()
        loss = functional.mse_loss(features(image), style)
        loss.backward()
        progress.append(image.detach().clamp(0, 1))
        return loss

    with recording() as tick:
        features, progress = nn.Conv2d(3, 4, 3).requires_grad_(False), []
        image = torch.rand(1, 3, 48, 48, requires_grad=True)
        style = features(torch.rand(1, 3, 48, 48))
        optimizer = torch.optim.Adam([image], lr=0.05)
        for _ in range(8):
            optimizer.step(closure)
            tick()


@case("functools.cache is keyed by a tensor, so by identity, and never hits", "padding_mask")
def masked_scoring(recording):
    @functools.cache
    def padding_mask(lengths):
        return (torch.arange(96) < lengths[:, None]).float()

    @torch.inference_mode()
    def score(tokens, lengths):
        return (table(tokens) * padding_mask(lengths)[..., None]).sum(1).norm(dim=1).tolist()

    table = nn.Embedding(500, 24)
    with recording() as tick:
        for _ in range(12):
            score(torch.randint(500, (32, 96)), torch.randint(1, 96, (32,)))
            tick()


@case("A tensor hook keeps each micro-batch's gradient; two make an update", "watch_gradient")
def word_vectors(recording):
    def watch_gradient(gradient):
        gradients.append(gradient.abs())

    def micro_batch():
        centres = table(torch.randint(200, (64,)))
        centres.register_hook(watch_gradient)
        (functional.cross_entropy(head(centres), torch.randint(200, (64,))) / 2).backward()

    gradients = []
    with recording(steps=6) as tick:
        table, head = nn.Embedding(200, 32), nn.Linear(32, 200)
        optimizer = torch.optim.Adagrad([*table.parameters(), *head.parameters()])
        for _ in range(6):
            micro_batch()
            micro_batch()
            optimizer.step()
            optimizer.zero_grad()
            tick()


@case("Each epoch of two batches deep-copies the weights into a history", "end_epoch", period=2)
def epoch_history(recording):
    def end_epoch():
        with torch.no_grad():
            error = model(torch.randn(16, 128)).abs().mean().item()
        history.append({"error": error, "weights": copy.deepcopy(model.state_dict())})

    model, history = nn.Linear(128, 64, bias=False), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    with recording(steps=10) as tick:
        for batch in range(10):
            descend(optimizer, model(torch.randn(32, 128)).square().mean())
            if batch % 2:
                end_epoch()
            tick()


@case(
    "A server keeps every other request's exception, whose traceback holds the image",
    ["decode", "handle"],
    period=2,
)
def image_server(recording):
    def decode():
        return torch.rand(1, 3, 40, 40)

    def classify(request):
        image = decode()
        label = int(model(image).argmax())
        if request % 2:
            raise ValueError(f"unknown label {label}")
        return label

    def handle(request):
        try:
            return classify(request)
        except ValueError as error:
            failures.append(error)

    model, failures = small_cnn().eval(), []
    with recording() as tick, torch.no_grad():
        for request in range(12):
            handle(request)
            tick()


@case("An autograd Function stashes its mask in a dict that backward never pops", "forward")
def binary_autoencoder(recording):
    class Binarize(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.key = len(stash)
            stash[ctx.key] = (x.abs() < 1).float()
            return x.sign()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * stash[ctx.key]

    stash = {}
    with recording() as tick:
        encoder, decoder = nn.Linear(64, 96), nn.Linear(96, 64)
        optimizers = [torch.optim.SGD(part.parameters(), lr=0.1) for part in (encoder, decoder)]
        for _ in range(7):
            x = torch.randn(48, 64)
            functional.mse_loss(decoder(Binarize.apply(encoder(x))), x).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            tick()


@case("After a warm-up, lazy log entries capture an LSTM's errors and are never run", "report")
def forecaster(recording):
    def report(prediction, series):
        errors = (prediction - series).detach()
        pending.append(lambda: errors.std().item())

    def fit(step):
        series = torch.randn(12, 16, 16)
        prediction, _ = lstm(series)
        descend(optimizer, functional.l1_loss(prediction, series))
        if step >= 3:
            report(prediction, series)

    lstm, pending = nn.LSTM(16, 16), []
    optimizer = torch.optim.SGD(lstm.parameters(), lr=0.1)
    with recording(steps=9) as tick:
        for step in range(9):
            fit(step)
            tick()


@case("A Langevin sampler never detaches its chain, so the graph grows", ["energy", "move"])
def langevin_sampler(recording):
    def energy(x):
        return network(x).sum()

    def move(x):
        (force,) = torch.autograd.grad(energy(x), x, create_graph=True)
        return x - 0.01 * force + 0.1 * torch.randn_like(x)

    network = nn.Sequential(nn.Linear(8, 64), nn.Softplus(), nn.Linear(64, 1))
    x = torch.randn(64, 8, requires_grad=True)
    with recording() as tick:
        for _ in range(8):
            x = move(x)
            tick()


@case("Truncated backpropagation carries an LSTM's state over, detached")
def character_model(recording):
    def train_chunk(state):
        output, state = lstm(table(torch.randint(32, (10, 16))), state)
        descend(optimizer, functional.cross_entropy(output[-1], torch.randint(32, (16,))))
        return tuple(part.detach() for part in state)

    with recording() as tick:
        table, lstm, state = nn.Embedding(32, 16), nn.LSTM(16, 32), None
        optimizer = torch.optim.SGD([*table.parameters(), *lstm.parameters()], lr=0.1)
        for _ in range(6):
            state = train_chunk(state)
            tick()


@case("A queue of negatives grows by concatenation, and is full after 5 of 11 steps")
def contrastive_queue(recording):
    def enqueue(queue, keys):
        return torch.cat([keys.detach(), queue[: 4 * 32]])

    encoder, queue = nn.Linear(48, 64), torch.zeros(0, 64)
    optimizer = torch.optim.SGD(encoder.parameters(), lr=0.01)
    with recording(steps=11) as tick:
        for _ in range(11):
            keys = encoder(torch.randn(32, 48))
            queue = enqueue(queue, keys)
            descend(optimizer, (keys @ queue.T).logsumexp(1).mean())
            tick()


@case("L-BFGS fills a history of three pairs, and then drops the oldest")
def deblurring(recording):
    def closure():
        optimizer.zero_grad()
        loss = (signal * blur - observed).square().sum()
        loss.backward()
        return loss

    signal = torch.zeros(4096, requires_grad=True)
    blur, observed = torch.rand(4096), torch.randn(4096)
    optimizer = torch.optim.LBFGS([signal], lr=0.5, max_iter=1, history_size=3)
    with recording() as tick:
        for _ in range(9):
            optimizer.step(closure)
            tick()


@case("An actor-critic's rollout grows for five marked steps, and each update empties it", period=5)
def actor_critic(recording):
    def collect():
        observation = torch.randn(8, 256)
        rollout.append((actor(observation).log_softmax(1)[:, 0], critic(observation)[:, 0]))

    def update():
        log_probs, values = map(torch.stack, zip(*rollout, strict=True))
        descend(actor_optimizer, -(log_probs * (1 - values.detach())).mean())
        descend(critic_optimizer, (1 - values).square().mean())
        rollout.clear()

    actor, critic, rollout = nn.Linear(256, 4), nn.Linear(256, 1), []
    actor_optimizer = torch.optim.SGD(actor.parameters(), lr=0.01)
    critic_optimizer = torch.optim.SGD(critic.parameters(), lr=0.01)
    with recording(steps=18) as tick:
        for _ in range(18):
            collect()
            if len(rollout) == 5:
                update()
            tick()


@case("A Transformer layer's masks are cached by length, and there are only four lengths", period=4)
def bucketed_encoder(recording):
    @functools.cache
    def causal_mask(length):
        return nn.Transformer.generate_square_subsequent_mask(length)

    @torch.no_grad()
    def encode(length):
        return layer(torch.randn(1, length, 16), causal_mask(length)).mean().item()

    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    with recording() as tick:
        for length in (48, 64, 80, 96, 64, 48, 96, 80, 48):
            encode(length)
            tick()


@case("Epochs with validation keep the three best checkpoints in a heap")
def best_checkpoints(recording):
    def train_epoch():
        for _ in range(2):
            descend(optimizer, model(torch.randn(32, 96)).square().mean())

    @torch.no_grad()
    def validate(epoch):
        score = -model(held_back).square().mean().item()
        heapq.heappush(best, (score, epoch, model.weight.clone()))
        if len(best) > 3:
            heapq.heappop(best)

    with recording() as tick:
        model, held_back, best = nn.Linear(96, 48, bias=False), torch.randn(64, 96), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        for epoch in range(8):
            train_epoch()
            validate(epoch)
            tick()


@case("Four task heads take turns, so Adam's state appears over the first four steps", period=4)
def multitask(recording):
    def train_task(head):
        descend(optimizer, head(torch.randn(16, 96)).square().mean())

    heads = nn.ModuleList(nn.Linear(96, 32, bias=False) for _ in range(4))
    optimizer = torch.optim.AdamW(heads.parameters())
    with recording(steps=10) as tick:
        for step in range(10):
            train_task(heads[step % 4])
            tick()


@case("A gradient penalty builds a second-order graph, which each backward frees")
def penalised_critic(recording):
    def penalty(x):
        (slope,) = torch.autograd.grad(critic(x).sum(), x, create_graph=True)
        return slope.square().sum(1).mean()

    critic, losses = nn.Sequential(nn.Linear(64, 64), nn.Tanh()), []
    optimizer = torch.optim.SGD(critic.parameters(), lr=0.01)
    with recording() as tick:
        for _ in range(6):
            loss = penalty(torch.randn(64, 64, requires_grad=True))
            descend(optimizer, loss)
            losses.append(loss.item())
            tick()


@case("Images grow for five steps and then stay that size; only the latest batch is kept")
def progressive_resizing(recording):
    def load(step):
        side = 16 + 8 * min(step, 4)
        return torch.rand(4, 3, side, side)

    latest = {}
    with recording(steps=9) as tick:
        model = nn.Conv2d(3, 3, 3, padding=1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(9):
            images = load(step)
            restored = model(images)
            descend(optimizer, functional.mse_loss(restored, images))
            latest["preview"] = restored.detach()
            tick()


@case("Meta-learning keeps the graph of four inner steps until each outer update")
def meta_learning(recording):
    def adapt(weight):
        loss = functional.mse_loss(torch.randn(32, 64) @ weight, target)
        (slope,) = torch.autograd.grad(loss, weight, create_graph=True)
        return weight - slope

    def meta_step():
        weight = start
        for _ in range(4):
            weight = adapt(weight)
        descend(optimizer, weight.square().mean())

    start, target = torch.randn(64, 32, requires_grad=True), torch.randn(32, 32)
    optimizer = torch.optim.SGD([start], lr=0.1)
    with recording() as tick:
        for _ in range(4):
            meta_step()
            tick()


class Census(TorchDispatchMode):
    """Counts live storages, including those that only an autograd graph holds."""

    def __init__(self):
        super().__init__()
        self.sizes, self.levels = {}, []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            storage = tensor.untyped_storage()
            self.sizes[StorageWeakRef(storage)] = storage.nbytes()
        return result

    def tick(self):
        self.levels.append(sum(size for ref, size in self.sizes.items() if not ref.expired()))


def live_bytes(program):
    """The bytes in live tensors after each iteration, without the profiler."""
    census = Census()

    @contextmanager
    def recording(steps=None):
        yield census.tick

    torch.manual_seed(0)
    with census:
        program(recording)
    return census.levels


def record(program):
    name = f"{program.__name__}.json"

    @contextmanager
    def recording(steps=None):
        """With a number of steps the trace has step marks; without, `tick` leaves no sign."""
        with profile(
            activities=[ProfilerActivity.CPU],
            schedule=schedule(wait=0, warmup=0, active=steps, repeat=1) if steps else None,
            on_trace_ready=lambda done: done.export_chrome_trace(name),
            profile_memory=True,
            with_stack=True,
        ) as profiler:
            yield profiler.step if steps else tuple

    torch.manual_seed(0)
    gc.collect()
    program(recording)
    with open(name) as file:
        events = json.load(file)["traceEvents"]
    os.remove(name)
    text = json.dumps({"schemaVersion": 1, "traceEvents": events}, separators=(",", ":"))
    text = text.replace(os.getcwd() + "/", "")
    assert sys.prefix not in text and f'"{socket.gethostname()}"' not in text
    with gzip.GzipFile(f"{name}.gz", "wb", mtime=0) as file:
        file.write(text.encode())


def main():
    torch.set_num_threads(1)
    truth = {}
    for program, what, site, period in CASES:
        levels = live_bytes(program)
        rate = (levels[-1] - levels[-1 - 2 * period]) / (2 * period)
        if site:
            assert rate >= 4096, (program, levels)
        else:
            assert max(levels[-3:]) <= max(levels[:-3]), (program, levels)
        record(program)
        print(program.__name__, levels)
        truth[program.__name__] = {
            "leak": bool(site),
            "site_function": site,
            "bytes_per_step": round(rate) if site else None,
            "what": what,
        }
    with open("truth.json", "w") as file:
        print(json.dumps(truth, indent=1), file=file)


if __name__ == "__main__":
    main()
