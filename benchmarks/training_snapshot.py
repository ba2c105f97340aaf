"""Writes the snapshot of a long training run, in the layout that PyTorch dumps.

As in real files, frames are shared and mostly C++, a traceback has about 35 of them and a list of
its own, a free's two events share one list, and blocks share theirs with the event that made them.
That comes to about 165 bytes an event.
"""

import pickle
import random

LAYERS, TENSORS_IN_A_LAYER = 24, 20
SLOT_BYTES, BASE = 4 << 20, 0x7F00_0000_0000


def frame(name, file="??", line=0):
    return {"name": name, "filename": file, "line": line}


class Run:
    def __init__(self):
        self.rng = random.Random(0)
        self.native = [frame(f"at::native::helper{n}(at::Tensor const&)") for n in range(500)]
        self.gather = [frame("torch::unwind::unwind()"), frame("torch::CapturedTraceback::gather")]
        self.interpreter = frame("_PyEval_EvalFrameDefault", "/src/Python/ceval.c", 4181)
        self.events, self.annotations, self.live = [], [], {}
        self.free_slots = list(range(4 * LAYERS * TENSORS_IN_A_LAYER))[::-1]
        self.slots = len(self.free_slots)

    def stack(self, inner, *python):
        """Innermost first, with the interpreter between the Python frames."""
        called = [each for place in python for each in (place, self.interpreter)]
        return [*self.gather, *self.rng.sample(self.native, 32 - len(called)), inner, *called]

    def now(self):
        return 1_760_000_000_000_000 + 7 * len(self.events)

    def add(self, action, slot, size, frames):
        event = {"action": action, "addr": BASE + slot * SLOT_BYTES, "size": size, "stream": 0}
        labels = {"compile_context": "N/A", "user_metadata": ""}
        self.events.append({**event, "time_us": self.now(), **labels, "frames": frames})

    def allocate(self, size, stack):
        slot = self.free_slots.pop()
        self.live[slot] = size, list(stack)
        self.add("alloc", slot, *self.live[slot])
        return slot

    def free(self, slot, stack):
        size, frames = self.live.pop(slot)[0], list(stack)
        self.add("free_requested", slot, size, frames)
        self.add("free_completed", slot, size, frames)
        self.free_slots.append(slot)

    def annotate(self, stage):
        label = {"name": "Optimizer.step#AdamW.step", "stage": stage}
        self.annotations.append({**label, "device": 0, "time_us": self.now()})

    def segment(self):
        blocks = []
        for slot in range(self.slots):
            size, frames = self.live.get(slot, (0, []))
            state = "active_allocated" if size else "inactive"
            place = {"address": BASE + slot * SLOT_BYTES, "size": SLOT_BYTES}
            blocks.append({**place, "requested_size": size, "state": state, "frames": frames})
        sizes = {"total_size": self.slots * SLOT_BYTES}
        sizes |= dict.fromkeys(["allocated_size", "active_size"], len(self.live) * SLOT_BYTES)
        sizes["requested_size"] = sum(size for size, _ in self.live.values())
        place = {"device": 0, "address": BASE, "stream": 0, "segment_type": "large"}
        return {**place, **sizes, "blocks": blocks}


def write(path, count):
    run = Run()
    main = frame("<module>", "/project/train.py", 80)
    call = frame("_call_impl", "/env/site-packages/torch/nn/modules/module.py", 1786)
    update = frame("step", "/env/site-packages/torch/optim/adamw.py", 227)

    def operator(n):
        return frame(f"at::_ops::op{n}::call(at::Tensor const&)")

    def in_layer(n):
        lines = [frame("forward", "/project/model.py", line) for line in (10 + n, 60 + n % 3, 90)]
        return run.stack(operator(n), *(each for line in lines for each in (line, call)), main)

    kinds = range(TENSORS_IN_A_LAYER)
    forward = [in_layer(n) for n in kinds]
    backward = [
        run.stack(frame(f"torch::autograd::generated::Op{n}Backward0::apply(")) for n in kinds
    ]
    optimizer = [run.stack(operator(n), update, main) for n in kinds]
    sizes = [512 * run.rng.randint(2100, 8192) for _ in kinds]
    model = [n for _ in range(LAYERS) for n in kinds]

    setup = run.stack(operator(0), frame("__init__", "/project/model.py", 5), main)
    for n in model:
        run.allocate(sizes[n], setup)
    while len(run.events) < count:
        saved = [run.allocate(sizes[n], forward[n]) for n in model]
        gradients = []
        for n in reversed(model):
            gradients.append(run.allocate(sizes[n], backward[n]))
            run.free(saved.pop(), backward[n])
        run.annotate("START")
        for n in model:
            run.free(run.allocate(sizes[n], optimizer[n]), optimizer[n])
        run.annotate("END")
        for slot in gradients:
            run.free(slot, optimizer[0])
    snapshot = {"segments": [run.segment()], "device_traces": [run.events]}
    with path.open("wb") as file:
        pickle.dump({**snapshot, "external_annotations": run.annotations}, file, 4)
