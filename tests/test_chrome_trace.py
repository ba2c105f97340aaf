import json

import pytest
from corpus import CORPUS, DATA, expected, needs_corpus

import memtui


def test_onnx_runtime_groups_by_its_operator_types():
    profile = memtui.load(DATA / "onnxruntime-cnn.json")
    (conv,) = [row for row in profile.ops(by="type") if row["name"] == "Conv"]
    assert (conv["calls"], conv["host_ns"], conv["device_ns"]) == (6, 7_067_000, None)
    assert [[8, 3, 32, 32], [16, 3, 3, 3]] in [
        row["input_shapes"] for row in profile.ops(by="shape")
    ]


@needs_corpus
def test_jax_trace():
    path = CORPUS / "jax/mlp.trace.json.gz"
    profile, answers = memtui.load(path), expected(path)["calculated"]
    rows = {row["name"]: row for row in profile.ops()}
    for wanted in answers["top_hlo_ops"]:
        assert rows[wanted["name"]]["calls"] == wanted["calls"]
        assert rows[wanted["name"]]["host_ns"] / 1000 == pytest.approx(
            wanted["total_dur_us"], abs=0.01
        )
    assert [step["number"] for step in profile.summary()["steps"]] == [0, 1, 2]


def test_begin_and_end_pairs_nest_per_thread(tmp_path):
    listed = [
        ("E", "", 0, 1),
        ("B", "a", 1, 1),
        ("B", "b", 2, 1),
        ("B", "c", 2, 2),
        ("E", "", 4, 1),
    ]
    listed += [("B", "b", 4, 1), ("E", "", 5, 1), ("E", "", 9, 1)]
    path = tmp_path / "pairs"
    path.write_text(json.dumps([dict(zip(("ph", "name", "ts", "tid"), event)) for event in listed]))
    profile = memtui.load(path)
    assert {r["name"]: (r["calls"], r["host_ns"], r["self_host_ns"]) for r in profile.ops()} == {
        "a": (1, 8000, 5000),
        "b": (2, 3000, 3000),
        "c": (1, 7000, 7000),
    }
    assert ["never closed" in note or "no beginning" in note for note in profile.notes] == [
        True,
        True,
    ]
