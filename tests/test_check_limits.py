"""A gate at its limit, and on a file that shows only part of a run."""

import pytest
from scripted import Run, pick
from snapshots import MIB, Recording


def trace(folder, name, size, is_cut=False):
    run = Run(folder)
    run.alloc(size, "a.py(1): f")
    run.call(1, "aten::mm")
    path = run.save(name)
    if is_cut:
        path.write_text(path.read_text()[:-20])
    return path


STATUS = {True: 0, False: 1, None: 2}


@pytest.mark.parametrize(
    ("size", "is_cut", "passed"),
    [
        (1100, False, True),
        (1101, False, False),
        (1099, True, None),
        (1100, True, None),
        (1101, True, False),
    ],
)
@pytest.mark.parametrize("flags", ["--max-peak 1100", "--max-growth 10%", "--max-growth 100B"])
def test_the_limit_itself_passes_and_a_cut_file_can_only_fail(
    tmp_path, cli, flags, size, is_cut, passed
):
    baseline = ["--baseline", trace(tmp_path, "old", 1000)] if "growth" in flags else []
    path = trace(tmp_path, "new", size, is_cut)
    rows = cli.rows("check", path, *flags.split(), *baseline, status=STATUS[passed])
    assert pick(rows, "passed") == [passed]


def test_a_cut_baseline_cannot_be_compared_with(tmp_path, cli):
    old, new = trace(tmp_path, "old", 1000, is_cut=True), trace(tmp_path, "new", 5000)
    rows = cli.rows("check", new, "--baseline", old, status=2)
    assert pick(rows, "passed", "file") == [(None, str(old))]


@pytest.mark.parametrize(("mib", "passed"), [(2, True), (3, False)])
def test_two_single_moments_can_be_compared(tmp_path, cli, mib, passed):
    def moment(name, size):
        run = Recording()
        run.alloc(run.segment(20 * MIB), size)
        run.events.clear()
        return run.dump(tmp_path).rename(tmp_path / name)

    old, new = moment("old", 2 * MIB), moment("new", mib * MIB)
    rows = cli.rows("check", new, "--baseline", old, status=STATUS[passed])
    assert pick(rows, "passed", "value") == [(passed, (mib - 2) * MIB)]


@pytest.mark.parametrize(
    ("size", "words"),
    [
        (1001, "peak +1 B, limit +5 B; most from a.py:1 f"),
        (1000, "peak 0 B, limit +5 B"),
        (999, "peak -1 B, limit +5 B"),
    ],
)
def test_a_site_is_named_only_if_it_grew(tmp_path, cli, size, words):
    old, new = trace(tmp_path, "old", 1000), trace(tmp_path, "new", size)
    text = cli("check", new, "--baseline", old, "--max-growth", "5B")
    assert text == f"PASS max-growth: {new}: cuda:0: {words}\n"
