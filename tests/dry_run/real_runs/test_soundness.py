"""A dry run gives a figure only where it is sound, and otherwise names the line."""

import os
import sys
from pathlib import Path

import pytest
from dry_runs import dry_run, last_words, needs_confinement
from recorded_runs import found, gate, needs_torch, recorded, run, script

pytestmark = [needs_torch, needs_confinement]
START = """import torch; from torch import nn
x = nn.Linear(64, 64).cuda()(torch.randn(8, 64, device="cuda"))
"""
REFUSED = {
    "if x.sum() > 0: pass": "branches on a value",
    "if 2 * x.sum().item() > 0: pass": "branches on a value",
    "if x.detach().cpu().numpy().std() > 1: pass": "branches on a value",
    "if __import__('numpy').mean([x.sum().item()]) < 1: pass": "branches on a value",
    "torch.zeros(x.argmax())": "takes a number from a value",
    "x[x > 0]": "takes a shape",
    "x.argmax(1).cpu().unique()": "takes a shape",
    "torch.compile(lambda t: t + 1)(x)": "runs torch.compile",
    "torch.cuda.CUDAGraph()": "captures a CUDA graph",
    "nn.LSTM(64, 64).cuda()(x)": "runs a recurrent layer",
    "torch.backends.cudnn.benchmark = True; nn.Conv1d(8, 8, 3).cuda()(x)": "convolves under",
    "torch.geqrf(x)": "runs aten::geqrf, which has no meta kernel",
    "x.to('cuda:1')": "uses a second GPU",
    "x.record_stream(torch.Stream('cuda'))": "calls record_stream",
    "torch.distributed.init_process_group('nccl')": "starts several ranks",
}


@pytest.mark.parametrize("line", REFUSED)
def test_what_is_unsound_gets_no_figure_even_if_the_script_catches_everything(line):
    status, words = last_words(dry_run(script(f"try:\n  {line}\nexcept: pass", START)))
    assert status == 2 and words.startswith(
        f"No figure, since at train.py:4, the script {REFUSED[line]}"
    )
    assert os.listdir() == ["train.py"]


def test_known_values_steer_the_script_and_unknown_ones_can_be_shown_or_assumed():
    body = """
        ids = torch.tensor([3, 0, 5], device="cuda")
        print(ids[ids > 0].tolist(), int((2 * ids).sum()), bool(x.isnan().any()))
        print(f"{x.sum():.1f}", "%.1f" % x.sum(), round(x.sum().item(), 2), x)
        torch.distributions.Categorical(logits=x).sample()
        assert torch.allclose(x, x + 1)
        layer = nn.DataParallel(nn.Linear(64, 64).cuda())
        layer(x).sum().backward()
        torch.optim.Adafactor(layer.parameters()).step()
    """
    done = dry_run("--assume", "train.py:8", script(body, START))
    assert done.stdout == "[3, 5] 16 False\n1.0 1.0 1.0 tensor(unknown, size=(8, 64))\n"
    assert done.returncode == 0 and "values at train.py:8 were assumed not to" in done.stderr


@pytest.mark.parametrize(("capacity", "status"), [("80GiB", 2), ("1GiB", 1)])
def test_with_convolutions_a_run_can_be_too_large_but_never_fits(capacity, status):
    body = """
        model = nn.Sequential(nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64), nn.ReLU()).cuda()
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(3):
            model(torch.randn(64, 3, 224, 224, device="cuda")).mean().backward()
            optimizer.step()
    """
    given, words = last_words(dry_run("--capacity", capacity, script(body, START)))
    assert given == status and "it needs at least " in words
    assert (gate(max_peak="80GiB"), gate(max_peak="1GiB")) == (None, False)


def test_a_late_peak_is_seen_only_in_a_whole_run_and_the_short_one_says_so():
    body = """
        model = nn.Linear(64, 64).cuda()
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(9):
            model(x.detach()).sum().backward()
            optimizer.step()
            print(step, end="")
        torch.empty(90 << 30, dtype=torch.uint8, device="cuda")
    """
    short = dry_run("--steps", 3, script(body, START))
    assert (short.returncode, short.stdout) == (0, "012") and "after 3 steps" in short.stderr
    status, words = last_words(dry_run("--steps", 0, "train.py"))
    assert status == 1 and "it needs 90." in words and "train.py:10" in words


@pytest.mark.parametrize(("calls", "status"), [(50, 1), (300, 2)])
def test_evaluation_before_the_optimizer_is_made_is_not_taken_for_the_run(calls, status):
    body = f"""
        model = nn.Linear(32768, 32768, device="cuda")
        for _ in range({calls}):
            with torch.no_grad():
                model(torch.ones(1, 32768, device="cuda"))
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(9):
            model(torch.ones(1, 32768, device="cuda")).sum().backward()
            optimizer.step()
    """
    assert dry_run("--gpu", "t4", script(body, START)).returncode == status
    assert not found("leak")


def test_growth_in_every_second_step_leaves_the_verdict_open_and_chance_is_seeded():
    body = """
        import random
        model, kept = nn.Linear(64, 64).cuda(), []
        optimizer = torch.optim.SGD(model.parameters())
        print(random.random() == random.Random(0).random(), torch.initial_seed())
        for step in range(99):
            model(x.detach()).sum().backward()
            optimizer.step()
            if step % 2 == 0:
                kept.append(torch.ones(1 << 23, device="cuda"))
    """
    done = dry_run(script(body, START))
    assert (done.returncode, done.stdout) == (2, "True 0\n") and "16.0 MiB a step" in done.stderr


def test_a_checkpoint_loads_again_with_its_sizes_and_only_the_values_that_were_known():
    body = """
        import os, safetensors.torch as safe
        weight = torch.empty(1 << 28, device="cuda")
        torch.save({"a": weight, "tied": weight[1:], "ids": torch.arange(9), "x": x.sum()}, "c.pt")
        safe.save_file({"a": weight}, "c.safetensors")
        before, loaded = torch.cuda.memory_allocated(), torch.load("c.pt")
        print((torch.cuda.memory_allocated() - before) >> 20, loaded["ids"].sum(), loaded["x"])
        print(torch.load("c.pt", "cpu")["a"].device, safe.load_file("c.safetensors")["a"].shape)
        print(sum(os.stat(each).st_blocks for each in ("c.pt", "c.safetensors")) < 100)
        __import__("numpy").zeros(2)[0] = x.sum().item()
    """
    done = dry_run(script(body, START))
    assert done.stdout.splitlines() == [
        "1024 tensor(36) tensor(unknown, size=())",
        "cpu torch.Size([268435456])",
        "True",
    ]
    assert done.returncode == 0 and "went into native code at train.py:12" in done.stderr


def test_a_large_import_inside_a_kernel_does_not_switch_the_profiler(monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "4096")  # so that a write after a free is a crash
    done = dry_run(script("nn.Sequential(nn.Linear(64, 512), nn.ReLU()).cuda()(x)", START))
    assert done.returncode == 0 and "aten::relu" in [each["name"] for each in recorded().ops()]


def test_attention_and_autocast_keep_for_backward_what_a_card_would():
    body = """
        def kept_mib(run):
            before = torch.cuda.memory_allocated()
            result = run()
            print((torch.cuda.memory_allocated() - before) >> 20, end=" ")

        q = torch.randn(4, 8, 2048, 64, device="cuda", requires_grad=True)
        half = q.bfloat16()
        kept_mib(lambda: nn.functional.scaled_dot_product_attention(q, q, q))
        kept_mib(lambda: nn.functional.scaled_dot_product_attention(half, half, half))
        kept_mib(lambda: nn.functional.dropout(q))
        with torch.autocast("cuda", torch.bfloat16):
            kept_mib(lambda: half.softmax(-1))
    """
    assert dry_run(script(body, START)).stdout == "16 8 20 16 "


def test_the_recording_has_the_scripts_real_path_its_workspaces_and_none_of_our_frames():
    body = """
        model = nn.Linear(64, 64).cuda()
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(9):
            model(x.detach()).sum().backward()
            optimizer.step()
    """
    dry_run(script(body, START))
    names = [each["name"] for each in recorded().tensors(at="end")]
    assert sorted(each for each in names if "workspace" in each) == [
        *["cuBLAS workspace"] * 2,
        "cuBLASLt workspace",
    ]
    tree = run(sys.executable, "-m", "memtui", "tree", "out.json", "--format", "json").stdout
    assert "train.py" in tree and not any(w in tree for w in ("pretend", "kernels.py", "mirror"))
    assert (
        recorded().lines()[0]["file"] == "train.py"
        and "/mirror/" not in Path("out.json").read_text()
    )


@pytest.mark.parametrize("line", ["x @ x", "nn.Linear(64, 64).cuda()(torch.ones(8, 64))"])
def test_a_script_that_fails_gets_no_figure_and_its_own_traceback(line):
    done = dry_run(script(line, START))
    assert last_words(done)[1].startswith("No figure, since the script failed: RuntimeError")
    assert done.returncode == 2 and f'File "{Path.cwd()}/train.py", line 3' in done.stderr


def test_a_torch_on_which_the_known_model_gets_another_peak_is_refused():
    start = """
import importlib.machinery as machinery

def run_module(loader, module, run=machinery.SourceFileLoader.exec_module):
    run(loader, module)
    if module.__name__ == "torch.nn.functional":
        module.gelu = lambda tensor: tensor

machinery.SourceFileLoader.exec_module = run_module
"""
    status, words = last_words(dry_run(script(START, start)))
    assert status == 2 and "fails its self-check" in words and "a wrong peak" in words


def test_with_no_compiler_there_is_one_line(monkeypatch, tmp_path):
    monkeypatch.setenv("MEMTUI_CACHE_DIR", str(tmp_path / "empty"))
    monkeypatch.setenv("CXX", "no-such-compiler")
    done = dry_run(script("print('ran')", START))
    (line,) = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (2, "") and "needs a C++ compiler" in line


@pytest.mark.parametrize(
    ("then", "status", "words"),
    [
        ("break", 1, "It caught that error, after 2 steps that fit."),
        ("continue", 0, "It ran out of memory 1 time, caught the error and went on."),
    ],
)
def test_the_verdict_tells_of_an_error_that_the_script_caught(then, status, words):
    body = f"""
        model = nn.Linear(64, 64).cuda()
        optimizer = torch.optim.SGD(model.parameters())
        for rows in (8, 16, 1 << 30, 8, 8):
            try:
                model(torch.ones(rows, 64, device="cuda")).sum().backward()
                optimizer.step()
            except torch.OutOfMemoryError:
                {then}
    """
    done = dry_run(script(body, START))
    assert done.returncode == status and words in done.stderr
