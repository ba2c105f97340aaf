"""The rules of docs/categories.md, at their boundaries and on recorded programs."""

import pytest
from corpus import CORPUS, DATA, needs_corpus, profile_of
from screens import Session
from scripted import BACKWARD, FORWARD, LOADING, UPDATE, Run, pick
from snapshots import MIB, Recording

import memtui

TRANSFORMER = DATA / "transformer_adamw.json.gz"

# Set-up, then four passes of forward, backward and update: F1 B1 U1 F2 and so on.
MOMENTS = {"S": LOADING} | {
    f"{letter}{number}": name
    for number in (1, 2, 3, 4)
    for letter, name in zip("FBU", (FORWARD, BACKWARD, UPDATE))
}


@pytest.mark.parametrize(
    ("born", "dies", "category"),
    [
        ("S", None, "parameter"),
        ("S", "U2", "parameter"),
        ("F1", "B1", "activation"),
        ("F1", "F2", "activation"),
        ("F1", "B4", "activation"),
        ("F1", "F4", "unknown"),
        ("F1", None, "unknown"),
        ("B1", "U1", "gradient"),
        ("B1", "B2", "gradient"),
        ("B4", None, "gradient"),
        ("U1", "U2", "optimizer_state"),
        ("U4", None, "optimizer_state"),
        *((moment, moment, "temporary") for moment in ("S", "F2", "B2", "U2")),
    ],
)
def test_a_category_follows_from_when_a_block_is_born_and_dies(tmp_path, born, dies, category):
    run = Run(tmp_path, already_allocated=5)
    for moment, name in MOMENTS.items():
        with run.inside(name):
            run.free(run.alloc(1))
            if moment == born:
                block = run.alloc(1000)
            if moment == dies:
                run.free(block)
    rows = run.load().tensors(filter="size>1")
    assert pick(rows, "bytes", "category") == [(1000, category), (5, "before_recording")]


def test_an_unfinished_pass_takes_the_category_of_its_stacks_earlier_blocks(tmp_path):
    run = Run(tmp_path)
    run.free(run.alloc(10, FORWARD, "aten::mm"), BACKWARD)
    blocks = [run.alloc(20, FORWARD, "aten::mm"), run.alloc(30, FORWARD, "aten::add")]
    assert pick(run.load().tensors(), "bytes", "category") == [(30, "unknown"), (20, "activation")]
    run.free(blocks[0], FORWARD)  # as when an exception unwinds the pass
    assert pick(run.load().tensors(), "category") == ["unknown", "activation"]
    run.free(blocks[1], BACKWARD)  # now the pass is whole, and its own lifetimes count
    assert pick(run.load().tensors(), "category") == ["activation", "temporary"]


def test_constructors_and_rebound_weights_go_by_what_they_are_for(tmp_path):
    run = Run(tmp_path)
    weights = [run.alloc(size, "net.py(1): __init__") for size in (400, 300)]
    run.alloc(20, "adam.py(1): __init__")
    run.alloc(10, "data.py(1): __init__")
    run.free(run.alloc(1, "a.py(1): main", "torch/nn/modules/x.py(1): forward", "net.py(5): f"))
    run.free(run.alloc(1, BACKWARD))
    with run.inside("torch/optim/sgd.py(1): step"), run.inside("adam.py(5): update"):
        for old in weights:
            run.alloc(run.sizes[old])
            run.free(old)
    categories = pick(run.load().tensors(at="end"), "category")
    assert categories == ["parameter", "parameter", "optimizer_state", "unknown"]


@pytest.mark.parametrize("label", ["input", "autograd_detail", "gradient"])
def test_the_files_own_label_wins(tmp_path, label):
    run = Recording()
    run.alloc(run.segment(20 * MIB), MIB, "torch/serialization.py:9 load")
    run.events[-1]["category"] = label.upper()
    assert pick(memtui.load(run.dump(tmp_path)).tensors(), "category") == [label]


def test_an_update_in_place_ends_backward_although_it_allocates_nothing(tmp_path):
    run = Run(tmp_path)
    run.alloc(10, FORWARD)
    gradient = run.alloc(1000, BACKWARD)
    run.call(1, UPDATE)
    run.call(1)
    run.free(gradient, BACKWARD)
    assert run.load().tensors()[0]["category"] == "gradient"


@pytest.mark.parametrize(
    ("program", "category"),
    [
        ("make forward backward", "parameter"),
        ("make forward backward update-frees-it", "parameter"),
        ("make forward backward main-frees-it", "unknown"),
        ("forward backward make", "unknown"),
        ("make forward backward update", "unknown"),  # its file runs in both phases
    ],
)
def test_a_constructor_counts_before_training_and_if_its_block_lasts(tmp_path, program, category):
    run = Run(tmp_path)
    places = {
        "forward": ["torch/nn/modules/x.py(1): forward", "net.py(5): f"],
        "backward": [BACKWARD],
        "update": ["torch/optim/sgd.py(1): step", "net.py(9): g"],
    }
    for word in program.split():
        if word == "make":
            block = run.alloc(1000, "net.py(1): __init__")
        elif word in places:
            run.free(run.alloc(1, *places[word]), *places[word])
        else:
            run.free(block, UPDATE if word.startswith("update") else "a.py(1): main")
    assert run.load().tensors()[0]["category"] == category


@pytest.mark.parametrize(
    ("rebound", "others", "between", "category"),
    [
        (2, 1, 0, "parameter"),
        (2, 2, 0, "optimizer_state"),  # it must explain most of what its line makes
        (1, 0, 0, "optimizer_state"),  # and one alone may be chance
        (2, 0, 15, "parameter"),
        (2, 0, 16, "optimizer_state"),  # the old weight is freed too late
    ],
)
def test_a_weight_is_rebound_if_the_old_one_is_freed_just_after(
    tmp_path, rebound, others, between, category
):
    run = Run(tmp_path)
    weights = [run.alloc(100 * (n + 1), LOADING) for n in range(rebound)]
    fillers = [run.alloc(1, LOADING) for _ in range(rebound * between)]
    with run.inside(UPDATE):
        for line, count in ((1, 5), (2, others), (3, 5)):
            for _ in range(count):
                run.alloc(7, f"a.py({line}): update")
        for old in weights:
            run.alloc(run.sizes[old], "a.py(2): update")
            for _ in range(between):
                run.free(fillers.pop())
            run.free(old)
    assert set(pick(run.load().tensors(at="end"), "site", "category")) == {
        ("a.py:1 update", "optimizer_state"),
        ("a.py:2 update", category),
        ("a.py:3 update", "optimizer_state"),
    }


def categories(path):
    (device,) = memtui.Profile(profile_of(path)).summary()["devices"]
    return device["categories"], device["peak_bytes"]


def test_categories_agree_with_pytorchs_own():
    found, _ = categories(TRANSFORMER)
    assert found["activation"] == pytest.approx(13_402_120, rel=0.02)
    assert found["temporary"] == 8_388_608
    with Session(TRANSFORMER) as ui:
        assert "■ activation 62%" in ui.text
        assert "▾ activation" in ui.press("bbb").rows[1]


@needs_corpus
def test_categories_of_snapshots():
    for name in ("train-fp32", "train-mixed"):
        found, peak = categories(CORPUS / f"pytorch-snapshot/{name}.pickle.gz")
        assert found["unknown"] < 0.05 * peak
        # Adam keeps two moments per weight, although this one rebinds all three at every step.
        assert found["optimizer_state"] == pytest.approx(2 * found["parameter"], rel=0.01)
    found, _ = categories(CORPUS / "pytorch-snapshot/train-late-start.pickle.gz")
    assert (
        found["optimizer_state"] == 27_254_476_800 == pytest.approx(2 * found["gradient"], rel=0.01)
    )
