"""Seeded properties: totals reconcile, and how a file is cut up never changes a result."""

import gzip
import random

import numpy as np
import pytest
from corpus import DATA, content, profile_of, samples
from traces import random_events, text_of, write

import memtui
from memtui.model.builders.nesting import Nest, nesting_order
from memtui.readers.parsing.trace_events import workers


def assert_reconciles(profile, seed):
    for device in profile.summary()["devices"]:
        name = device["name"]
        if device["peak_bytes"] is None:  # only its reserved level is known
            assert profile.tensors(device=name) == []
            continue
        assert sum(device["categories"].values()) == device["peak_bytes"]
        points = profile.curve(device=name)
        for point in [points[0], points[-1], *random.Random(seed).choices(points, k=4)]:
            where = {"device": name, "at": point["index"]}
            assert sum(row["bytes"] for row in profile.tensors(**where)) == point["allocated_bytes"]
            for view in (
                {},
                {"invert": True},
                {"by": "module"},
                {"by": "category"},
                {"by": "name", "all_frames": True},
            ):
                rows = profile.tree(metric="live", **view, **where)
                assert sum(row["self_value"] for row in rows) == point["allocated_bytes"]
                assert not rows or rows[0]["value"] == point["allocated_bytes"]


@pytest.mark.parametrize("seed", range(15))
def test_tree_and_tensors_add_up_to_the_curve(tmp_path, seed):
    profile = memtui.load(write(tmp_path, random_events(seed)))
    assert_reconciles(profile, seed)
    for point in profile.curve()[::20]:
        assert "(unattributed)" not in [row["name"] for row in profile.tensors(at=point["index"])]
    changes = sum(point["change_bytes"] for point in profile.curve())
    for by in ("name", "shape", "type", "module", "call"):
        assert sum(row["self_increase_bytes"] for row in profile.ops(by=by)) == changes


@samples("pytorch-trace/recorded/*.json*", "pytorch-trace/public/*_memory*.json.gz")
def test_every_sample_reconciles(path):
    assert_reconciles(memtui.Profile(profile_of(path)), seed=1)


def everything(path):
    profile = memtui.load(path)
    return (
        profile.summary(),
        profile.ops(by="call"),
        profile.tree(metric="host"),
        profile.curve(),
        profile.tensors(),
    )


@pytest.mark.parametrize("seed", range(8))
def test_piece_size_workers_and_gzip_change_nothing(tmp_path, monkeypatch, seed):
    rng, path = random.Random(seed), tmp_path / "trace"
    real = [
        DATA / "mlp_odd_names.json",
        DATA / "onnxruntime-cnn.json",
        DATA / "transformer_adamw.json.gz",
    ]
    text = (
        content(real[seed])
        if seed < len(real)
        else text_of(random_events(seed, 3000), rng.choice([None, 2])).encode()
    )
    path.write_bytes(text)
    wanted = everything(path)
    monkeypatch.setattr(workers, "PARALLEL_FROM_BYTES", 0)
    for count, packed in ((1, False), (3, False), (1, True), (3, True)):
        monkeypatch.setenv("MEMTUI_WORKERS", str(count))
        monkeypatch.setattr(
            workers, "PIECE_BYTES", rng.choice([1, 300, 5000]) * (1 + len(text) // 10**5)
        )
        monkeypatch.setattr(workers, "BATCH_BYTES", rng.randint(len(text) // 30, len(text) // 3))
        path.write_bytes(gzip.compress(text, 1) if packed else text)
        assert everything(path) == wanted


@pytest.mark.parametrize("seed", range(10))
def test_nesting_equals_a_plain_search(seed):
    rng = np.random.default_rng(seed)
    thread, start = rng.integers(0, 3, 200), rng.integers(0, 60, 200)
    end = start + rng.integers(0, 25, 200)
    order = nesting_order(thread, start, end, np.zeros(200))
    thread, start, end = thread[order], start[order], end[order]
    assert sorted(zip(thread, start, -end)) == list(zip(thread, start, -end))
    holders = [
        [j for j in range(i) if thread[j] == thread[i] and start[i] < end[j] >= end[i]]
        for i in range(200)
    ]
    assert Nest.of(thread, start, end).parent.tolist() == [
        max(found, default=-1) for found in holders
    ]
