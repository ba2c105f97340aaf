"""An unknown value may be shown and stored in any way, but by no way may it steer the script."""

import pytest
from dry_runs import dry_run, last_words, needs_confinement
from recorded_runs import needs_torch, script

pytestmark = [needs_torch, needs_confinement]
START = """from math import exp; import math, statistics, numpy, torch; from torch import nn
x = nn.Linear(64, 64).cuda()(torch.randn(8, 64, device="cuda")).detach()
"""
WAYS = [
    "return float(x.sum())",
    "return list(map(float, x[0].tolist()))[0]",
    "return float(f'{x.sum():.2f}')",
    "return exp(x.sum().item())",
    "return math.sqrt(x.sum())",
    "return math.log(x.sum().item() - 1)",
    "return math.fsum(each for each in x[0].tolist())",
    "return min(0, x.sum().item())",
    "return max([x.sum().item(), 5])",
    "return statistics.median(x[0].tolist())",
    "return numpy.mean([{'loss': x.sum().item()}['loss']])",
    "return numpy.float64(2) * x.sum().item()",
    "return numpy.exp(x.sum().item()).round(2).item()",
    "return numpy.array(x.tolist())[0, 0]",
    "return x.cpu().numpy().std()",
    "return (x.cpu().numpy().argmax(1) == numpy.arange(8)).mean()",
    "return numpy.linalg.svd(numpy.asarray(x.cpu())).S[0]",
    "return torch.from_numpy(x.cpu().numpy()).cuda().sum()",
    "return torch.tensor(x[0].tolist()).mean()",
    "return torch.tensor([x.sum(), x.sum()]).mean()",
    "return torch.ones(1, device='cuda') * x.sum().item()",
    "return x.new_tensor([x.sum().item()])",
    "return __import__('copy').deepcopy(x.cpu()).sum()",
    "return divmod(x.sum().item(), 2)[1]",
    "return torch.ones(1) * x.sum().item()",
    "return x.type(torch.FloatTensor).sum()",
    "return x.repeat(999, 1).cpu()[0, 0]",
    "buffer = torch.zeros(8, 64); buffer.copy_(x); return buffer.sum()",
    "buffer = torch.zeros(8); buffer[0] = x.sum(); return buffer.sum()",
    "buffer = torch.zeros(8); buffer[0] = x.sum().cpu(); return buffer.sum()",
    "buffer = torch.zeros(8); buffer[0] = x.sum().item(); return buffer.sum()",
    "torch.save([x.sum().item()], 'c.pt'); return torch.load('c.pt')[0]",
    "safe.save_file({'a': x.sum()}, 'c'); return safe.load_file('c')['a']",
]


def test_whichever_way_a_value_leaves_the_card_a_branch_on_it_is_seen():
    """Each branch is assumed, so that one run meets them all, and lists those that it saw."""
    body = "import safetensors.torch as safe\n" + "".join(
        f"def read():\n  {way}\nscores = [read()]\nif scores[0] < 2: pass\n" for way in WAYS
    )
    places = {f"train.py:{7 + 4 * n}": way for n, way in enumerate(WAYS)}
    done = dry_run(*(word for each in places for word in ("--assume", each)), script(body, START))
    assert done.returncode == 0, done.stderr
    (said,) = [line for line in done.stderr.splitlines() if "were assumed" in line]
    seen = said.replace(",", "").split()
    assert [way for place, way in places.items() if place not in seen] == []


@pytest.mark.parametrize(
    ("line", "how"),
    [
        ("torch.ones(8)[x.cpu().numpy()[:, 0] > 0]", "takes a shape from"),
        ("numpy.where(x.cpu().numpy() > 0)", "takes a shape from"),
        ("numpy.ones(8)[x.cpu().numpy()[:, 0] > 0]", "takes a shape from"),
        ("keep = x.cpu().numpy()[:, 0] > 0\nnumpy.ones(8)[keep]", "takes a shape from"),
        ("torch.where(x.cpu() > 0)", "takes a shape from"),
        ("numpy.repeat(numpy.arange(8), x.cpu().numpy().argmax(1))", "takes a shape from"),
        ("numpy.delete(numpy.arange(8), x.cpu().numpy()[:, 0] > 0)", "takes a shape from"),
        ("torch.arange(0, 9 * x.sum().item(), device='cuda')", "takes a shape from"),
        ("{0: 32, 2: 64}.get(x.argmax().item())", "looks up"),
        ("range(x.cpu().numpy().argmax())", "takes a whole number from"),
        ("max(range(8), key=x[:, 0].tolist().__getitem__)", "branches on"),
        ("print(1); size = 8 if x.sum().item() > 0 else 9", "branches on"),
        ("if torch.Tensor([x.sum().item()]) > 0: pass", "branches on"),
        ("print(x[x > 0])", "takes a shape, by nonzero, from"),
        ("kept = numpy.zeros(8); kept[0] = x.sum().item()\nif kept[0] > 0: pass", "branches on"),
    ],
)
def test_a_size_or_a_choice_from_such_a_value_is_refused(line, how):
    status, words = last_words(dry_run(script(line, START)))
    assert status == 2 and f"at train.py:3, the script {how} a value" in words


def test_such_a_value_may_be_shown_and_saved_and_only_an_array_gets_a_remark():
    body = """
        import json, yaml
        loss, best = float(x.sum()), float("inf")
        best = loss if best is None else min(best, loss, 9)
        if not math.isfinite(loss) or numpy.isnan(loss) or loss != loss or x.cpu().isnan().any(): 1 / 0
        print(int(100 * loss), "ab"[x.argmax().item()], "low" if loss < 2 else "high")
        print(json.dumps([math.exp(loss - 1)]), yaml.safe_dump([best, f"{loss:.1f}"]), end="")
        scores = x.cpu().numpy()
        print(f"{x.sum().cpu():.2f}", len(torch.FloatTensor(scores)), len(torch.Tensor([loss])))
        if scores.shape == (8, 64) and not numpy.isnan(scores).any(): print(scores[0, :2])
    """
    done = dry_run(script(body, START))
    assert done.stdout == "100 b low\n[1.0] - 1.0\n- '1.0'\n1.00 8 1\n[1. 1.]\n"
    assert done.returncode == 0 and "native code at train.py:10, where" in done.stderr


def test_known_values_and_those_who_know_a_function_by_its_identity_notice_nothing():
    body = """
        import pickle
        @getattr(torch.jit, "script", lambda function: function)  # torch 2.16 has none
        def scaled(t): return t * math.sqrt(4.0) + torch.tensor([1.0])
        class Layer: activation = math.tanh
        with torch.device("cuda"):
            print(torch.tensor([2]).device, float(torch.tensor(2)), float("3"), Layer().activation(0))
        print(scaled(torch.ones(1)), pickle.loads(pickle.dumps(exp)) is math.exp)
        print(type(numpy.mean([1, 2])).__name__, type(numpy.array([1])).__name__)
        for wrong in (lambda: float("a"), lambda: math.log(0), lambda: float(torch.ones(2))):
            try: wrong()
            except (ValueError, RuntimeError): print("raised")
    """
    assert dry_run(script(body, START)).stdout.splitlines() == [
        "cuda:0 2.0 3.0 0.0",
        "tensor([3.]) True",
        "float64 ndarray",
        *["raised"] * 3,
    ]


def test_safetensors_keep_known_values_and_their_other_tensors_make_ordinary_weights():
    body = """
        import safetensors, safetensors.torch as safe
        safe.save_file({"sizes": torch.tensor([3, 4], device="cuda"), "weight": x}, "c")
        with safetensors.safe_open("c", "pt") as file:
            weight = nn.Parameter(file.get_slice("weight")[:])
            print(file.get_tensor("sizes"), type(weight).__name__, weight.cuda().sum())
        layer = nn.Linear(64, 8, bias=False)
        layer.load_state_dict(safe.load_file("c"), strict=False)
        print(layer.cuda().weight.sum())
    """
    done = dry_run(script(body, START))
    unknown = "tensor(unknown, size=())"
    assert done.stdout == f"tensor([3, 4]) Parameter {unknown}\n{unknown}\n"
    assert done.returncode == 0 and "native code" not in done.stderr


def test_an_unknown_value_keeps_its_type_in_a_batch_a_checkpoint_and_a_buffer_that_is_reused():
    body = """
        scores = x.cpu().numpy()
        rows = list(zip(scores[:, 0], scores.argmax(1)))
        print(*(each.dtype for each in next(iter(torch.utils.data.DataLoader(rows, 4)))))
        torch.save({"loss": f"{x.sum():.2f}"}, "c.pt")
        buffer = x[0].cpu()
        buffer.copy_(torch.arange(64))
        print(torch.load("c.pt"), buffer.max().item())
    """
    done = dry_run(script(body, START))
    assert done.stdout == "torch.float32 torch.int64\n{'loss': '1.00'} 63.0\n"


def test_a_library_that_refuses_a_stand_in_is_not_the_scripts_fault():
    line = "raise TypeError(f'cannot write a {type(float(x.sum())).__name__}')"
    status, words = last_words(dry_run(script(line, START)))
    assert status == 2 and words.endswith("the fault is memtui's.")
