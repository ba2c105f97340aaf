"""Measures the tests: breaks the analyses and the model in small ways, and counts what is noticed.

Run it as `make mutate`. docs/testing.md has the method.
"""

import argparse
import difflib
import gc
import importlib
import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import contextmanager, suppress
from itertools import chain, zip_longest
from pathlib import Path
from typing import NamedTuple

import coverage
import pytest
from cosmic_ray import plugins
from cosmic_ray.ast import ast_nodes, get_ast
from cosmic_ray.mutating import mutate_code

ROOT = Path(__file__).resolve().parent.parent
COPIED = ("memtui", "tests", "docs", "README.md", "pyproject.toml")
MUTATED = ("memtui/analysis", "memtui/model")
# These need a terminal or other processes, or are long sweeps. They are words for pytest's -k.
LEFT_OUT = ("test_terminals.py", "test_fuzz.py", "test_damaged_files.py", "dask", "every_key")
LEFT_OUT += ("piece_size", "test_plots", "plain_text_everywhere", "test_manual.py")
# Imported once, before forking. Nothing of memtui may be, or a mutant would not be loaded.
PRELOADED = ("numpy", "orjson", "regex", "rich.console", "tabulate", "textual.app", "textual.pilot")
MEMORY_BYTES = 4 << 30
WAIT_S = 120
SECOND_ROUND = 3
"""A mutant that survives the first tests meets so many times as much of the others."""


class Mutant(NamedTuple):
    file: str
    line: int
    operator: str
    occurrence: int

    def applied(self, source):
        return mutate_code(source, plugins.get_operator(self.operator)(), self.occurrence)


def is_in_annotation(node):
    while node.parent is not None:
        before, parent = node.get_previous_sibling(), node.parent.type
        if before == "->" or (before == ":" and parent in ("tfpdef", "annassign")):
            return True
        node = node.parent
    return False


def places():
    """For each place in the code that cosmic-ray can change, the ways in which it can."""
    classes = {name: plugins.get_operator(name) for name in sorted(plugins.operator_names())}
    operators = {name: each() for name, each in classes.items() if not each.arguments()}
    found = defaultdict(list)
    for path in sorted(path for folder in MUTATED for path in Path(folder).rglob("*.py")):
        nodes = list(ast_nodes(get_ast(path.read_text("utf-8"))))
        for name, operator in operators.items():
            spots = ((node, spot) for node in nodes for spot in operator.mutation_positions(node))
            for occurrence, (node, (start, end)) in enumerate(spots):
                if not is_in_annotation(node):
                    found[path, start, end].append(Mutant(str(path), start[0], name, occurrence))
    return list(found.values())


class Survey:
    """A pytest plugin that records each test's CPU time and the lines that it runs."""

    def __init__(self):
        self.seconds = {}
        self.tracer = coverage.Coverage(include=[f"{folder}/*" for folder in MUTATED])

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self):
        if sys.platform == "linux":  # with one core, memtui starts no workers to hide lines in
            os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
        with self.tracer.collect():
            result = yield
        self.tracer.save()
        Path("seconds.json").write_text(json.dumps(self.seconds))
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item):
        self.tracer.switch_context(item.nodeid)
        start = time.process_time()
        result = yield
        self.seconds[item.nodeid] = time.process_time() - start
        return result


class Trial:
    """A pytest plugin that runs only these tests, in order, and dies in one that hangs."""

    def __init__(self, seconds):
        self.seconds = seconds

    def pytest_collection_modifyitems(self, items):
        by_name = {item.nodeid: item for item in items}
        items[:] = [by_name[name] for name in self.seconds if name in by_name]

    def pytest_runtest_setup(self, item):
        signal.setitimer(signal.ITIMER_PROF, 5 + 5 * self.seconds[item.nodeid])


def run_tests(plugin, arguments, wait_s=None):
    """Pytest's exit status, from a process of its own. Negative if that had to be stopped."""

    def child():
        os.setsid()
        gc.freeze()  # else the collector copies every inherited page
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, resource.RLIM_INFINITY))
        log = os.open("pytest.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        os.dup2(log, 1), os.dup2(log, 2)
        os._exit(pytest.main(["-qx", "--basetemp=scratch", *arguments], [plugin]))

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    try:
        process.join(wait_s)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with any workers that it started
    process.join()
    return process.exitcode


def rounds_for(mutant, lines, seconds, budget_s):
    """The tests that run the mutant's line: first the quickest, and then some of every file.

    No test is seen to run a constant, or code in a reader's child process. The tests that run
    anything in the file then stand in, or else all of them.
    """
    by_line = lines.contexts_by_lineno(os.path.abspath(mutant.file))
    names = by_line.get(mutant.line) or set().union(*by_line.values()) or seconds
    quickest = sorted(seconds.keys() & set(names), key=seconds.get)
    first = within(quickest, seconds, budget_s)
    by_file = defaultdict(list)
    for name in quickest[len(first) :]:
        by_file[name.partition("::")[0]].append(name)
    in_turns = filter(None, chain.from_iterable(zip_longest(*by_file.values())))
    return filter(None, (first, within(in_turns, seconds, SECOND_ROUND * budget_s)))


def within(names, seconds, budget_s):
    chosen = {}
    for name in names:
        if sum(chosen.values()) < budget_s:
            chosen[name] = seconds[name]
    return chosen


def outcome_of(chosen):
    files = sorted({name.partition("::")[0] for name in chosen})
    status = run_tests(Trial(chosen), ["--tb=no", *files], WAIT_S)
    if status in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
        return "survived"
    return "hung" if status < 0 else "failed"


@contextmanager
def planted(mutant):
    """Gives the change, as text. The original keeps its date, and so its compiled form."""
    path = Path(mutant.file)
    source = path.read_text("utf-8")
    changed, original = mutant.applied(source), path.rename("original")
    path.write_text(changed, "utf-8")
    _, _, _, *edit = difflib.unified_diff(source.splitlines(), changed.splitlines(), n=0)
    lines = (f"    {line[0]} {line[1:].strip()}" for line in edit if line[1:].strip())
    yield "\n".join((f"{mutant.file}:{mutant.line}", *lines))
    original.replace(path)


def measure(seed, count, budget_s):
    if run_tests(Survey(), ["-k", f"not ({' or '.join(LEFT_OUT)})"]):
        sys.exit(f"{Path('pytest.log').read_text()}\nThe tests fail with no mutant.")
    seconds, lines = json.loads(Path("seconds.json").read_text()), coverage.CoverageData()
    lines.read()
    sys.dont_write_bytecode = True

    rng, every = random.Random(seed), places()
    sample = sorted(rng.choice(ways) for ways in rng.sample(every, min(count, len(every))))
    print(f"The tests pass. Mutating {len(sample)} of {len(every)} places. These survive:\n")
    outcomes = Counter()
    for mutant in sample:
        with planted(mutant) as change:
            tried = map(outcome_of, rounds_for(mutant, lines, seconds, budget_s))
            outcome = next((each for each in tried if each != "survived"), "survived")
        outcomes[outcome] += 1
        if outcome == "survived":
            print(change, flush=True)
    killed = len(sample) - outcomes["survived"]
    print(
        f"\nSeed {seed}: {killed} of {len(sample)} killed, {killed / len(sample):.1%}"
        f" ({outcomes['hung']} by hanging or crashing)."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--budget", type=float, default=8, help="seconds of tests, in round one")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="memtui-mutate-") as copy:
        for name in COPIED:
            (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(
                ROOT / name, Path(copy, name)
            )
        os.chdir(copy)
        sys.path[0], sys.dont_write_bytecode = copy, False
        os.environ.pop("MEMTUI_REQUIRE_CORPUS", None)
        os.environ.update(
            MEMTUI_CORPUS=f"{copy}/no-corpus",
            PYTHONPATH=copy,
            OPENBLAS_NUM_THREADS="1",
            PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
        )
        for name in PRELOADED:
            importlib.import_module(name)
        measure(options.seed, options.count, options.budget)


if __name__ == "__main__":
    main()
