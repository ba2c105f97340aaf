"""Really runs small models with and without each change: `python architectures.py FOLDER [NAME...]`.

`predictions.py` runs this, and compares the traces with what memtui predicts. It needs torch.
"""

import os
import sys
from pathlib import Path

import torch
import torch._dynamo  # an optimizer would import it inside the trace
import transformers
from torch import nn
from torch.nn import functional
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint

WIDTH, VOCABULARY, LENGTH, STEPS, CHUNKS = 64, 1000, 32, 3, 8
ENCODER = {"hidden_size": WIDTH, "num_hidden_layers": 4, "num_attention_heads": 4}
DECODER = ENCODER | {"vocab_size": VOCABULARY, "intermediate_size": 3 * WIDTH, "use_cache": False}
DECODER |= {"num_key_value_heads": 4}


class Stack(nn.Module):
    """A classifier: a stem, some layers and a head."""

    def __init__(self, shape, stem, layers, head):
        super().__init__()
        self.shape, self.stem, self.layers, self.head = shape, stem, nn.ModuleList(layers), head
        self.checkpoints = False

    def batch(self, size, length):
        return torch.randn(size, *self.shape), torch.randint(10, (size,))

    def features(self, x):
        x = self.stem(x)
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.checkpoints else layer(x)
        return self.head(x)

    def forward(self, x, y):
        return functional.cross_entropy(self.features(x), y)

    def checkpoint(self):
        self.checkpoints = True


class Residual(nn.Module):
    def __init__(self, *parts):
        super().__init__()
        self.body = nn.Sequential(*parts)

    def forward(self, x):
        return (x + self.body(x)).relu()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(WIDTH, WIDTH, batch_first=True)

    def forward(self, x):
        return self.lstm(x)[0]


class Contrastive(Stack):
    def forward(self, x, y):
        pairs = self.features(x) @ self.features(x + 0.1).T
        return functional.cross_entropy(pairs, torch.arange(len(x)))


class Library(nn.Module):
    """A model of the transformers library."""

    def __init__(self, name, **settings):
        super().__init__()
        kind = getattr(transformers, name)
        self.model, self.is_chunked = kind(kind.config_class(**settings)), False
        self.is_cached = False

    def batch(self, size, length):
        if hasattr(self.model.config, "image_size"):
            return torch.randn(size, 3, 32, 32), torch.randint(2, (size,))
        tokens = torch.randint(VOCABULARY, (size, length))
        return tokens, tokens

    def forward(self, x, y):
        if self.is_cached:  # as in a loop that says `output = model(...)`
            self.output = self.model(x, labels=y, use_cache=True)
            return self.output.loss
        if not self.is_chunked:
            return self.model(x, labels=y).loss
        hidden = self.model.base_model(x).last_hidden_state.flatten(0, 1)
        chunks = zip(hidden.chunk(CHUNKS), y.flatten().chunk(CHUNKS))
        return sum(checkpoint(self.loss_of, *each, use_reentrant=False) for each in chunks)

    def loss_of(self, hidden, labels):
        return functional.cross_entropy(self.model.lm_head(hidden), labels, reduction="sum")

    def checkpoint(self):
        self.model.gradient_checkpointing_enable()


def dense(kind=Stack, outputs=10):
    layers = [Residual(nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128)) for _ in range(4)]
    return kind((128,), nn.Linear(128, 128), layers, nn.Linear(128, outputs))


def cnn():
    def convolution():
        return nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16)

    layers = [Residual(*convolution(), nn.ReLU(), *convolution()) for _ in range(4)]
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))
    return Stack((3, 32, 32), nn.Conv2d(3, 16, 3, padding=1), layers, head)


def lstm():
    head = nn.Sequential(nn.Flatten(), nn.Linear(LENGTH * WIDTH, 10))
    return Stack((LENGTH, WIDTH), nn.Identity(), [Recurrent() for _ in range(3)], head)


GPT2 = {"n_embd": WIDTH, "n_layer": 4, "n_head": 4, "vocab_size": VOCABULARY, "use_cache": False}
GPT2 |= {"attn_implementation": "eager", "n_positions": 256, "bos_token_id": 0, "eos_token_id": 0}
T5 = {
    "d_model": WIDTH,
    "d_ff": 256,
    "d_kv": 16,
    "num_layers": 3,
    "num_heads": 4,
    "use_cache": False,
}
# Each with its smallest batch.
MODELS = {
    "MLP": (dense, 32),
    "CNN": (cnn, 2),
    "GPT-2": (lambda: Library("GPT2LMHeadModel", **GPT2), 2),
    "Llama": (lambda: Library("LlamaForCausalLM", **DECODER), 2),
    "BERT": (
        lambda: Library("BertForMaskedLM", **ENCODER, vocab_size=VOCABULARY, intermediate_size=256),
        2,
    ),
    "ViT": (
        lambda: Library(
            "ViTForImageClassification",
            **ENCODER,
            intermediate_size=256,
            image_size=32,
            patch_size=4,
        ),
        2,
    ),
    "Mixtral": (lambda: Library("MixtralForCausalLM", **DECODER, num_local_experts=4), 2),
    "T5": (
        lambda: Library(
            "T5ForConditionalGeneration", **T5, vocab_size=VOCABULARY, decoder_start_token_id=0
        ),
        2,
    ),
    "LSTM": (lstm, 2),
    "Contrastive": (lambda: dense(Contrastive, 32), 128),
}


def train(make, size, length=LENGTH, change=None, is_cached=False):
    model = make()
    kind = {"fused": True} if change == "fused_optimizer" else {"foreach": True}  # as on CUDA
    optimizer = torch.optim.AdamW(model.parameters(), **kind)
    if change == "checkpoint":
        model.checkpoint()
    model.is_chunked, model.is_cached = change == "chunked_loss", is_cached
    for _ in range(STEPS):
        optimizer.zero_grad(set_to_none=change != "zeroed")
        for _ in range(2 if change == "accumulate" else 1):
            model(*model.batch(size, length)).backward()
        optimizer.step()


def evaluate(make, size, has_gradients):
    model = make().eval()
    with torch.set_grad_enabled(has_gradients):
        for _ in range(STEPS):
            model(*model.batch(size, LENGTH)).item()


def cases(name, make, least):
    """A file's name, whether memtui is to predict from it, and what to run."""
    for factor in (1, 2, 32):
        yield f"batch-{least * factor}", factor < 32, (train, make, least * factor)
    size = 8 * least
    yield f"batch-{size}", True, (train, make, size)
    yield "half_batch", False, (train, make, size // 2)
    yield "accumulate", False, (train, make, size // 2, LENGTH, "accumulate")
    yield "checkpoint", False, (train, make, size, LENGTH, "checkpoint")
    # At the smallest batch, the optimizer and the gradients matter most.
    yield "fused_optimizer", False, (train, make, least, LENGTH, "fused_optimizer")
    yield "zeroed", True, (train, make, size, LENGTH, "zeroed")
    yield "with_gradients", True, (evaluate, make, size, True)
    yield "no_grad", False, (evaluate, make, size, False)
    if name in ("GPT-2", "Llama"):
        yield "chunked_loss", False, (train, make, size, LENGTH, "chunked_loss")
        yield "cached", True, (train, make, size, LENGTH, None, True)
        yield "cached_checkpoint", False, (train, make, size, LENGTH, "checkpoint", True)
        for length in (16, 32, 48, 256):
            yield f"length-{length}", length < 256, (train, make, 2, length)


def record(path, is_detailed, function, *arguments):
    """In a process of its own, so that the level starts from nothing."""
    if os.fork():
        assert os.wait()[1] == 0, path
        return
    torch.manual_seed(0)
    with profile(profile_memory=True, with_stack=is_detailed, record_shapes=is_detailed) as run:
        function(*arguments)
    run.export_chrome_trace(str(path))
    os._exit(0)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[2:] or MODELS:
        make, least = MODELS[name]
        evaluate(make, least, False)  # lazy imports, outside the traces
        (folder := Path(sys.argv[1], name)).mkdir(parents=True, exist_ok=True)
        for case, is_detailed, call in cases(name, make, least):
            record(folder / f"{case}.json", is_detailed, *call)
