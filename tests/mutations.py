"""What both fuzzers check: any bytes give a profile that every view can show, or a clear error.

An exception that a reader did not foresee is a find.
"""

import os
import tempfile
import warnings
from pathlib import Path
from unittest.mock import patch

from corpus import DATA, ONE_OF_EACH, content

from memtui.analysis.advice.changes import advice
from memtui.analysis.memory.allocator import pools
from memtui.analysis.memory.curve import curve
from memtui.analysis.memory.live import tensors
from memtui.analysis.operators.table import operators
from memtui.analysis.selecting.selection import select
from memtui.analysis.summary import summary_fields
from memtui.analysis.tree.skeleton import Grouping
from memtui.analysis.tree.values import metrics, tree
from memtui.model.errors import Error
from memtui.readers.loading import Input, load
from memtui.report import summary as report
from memtui.report import text, writers
from memtui.report.layout.lines import Terminal

SEED_BYTES = 40_000


def seeds():
    """A sample of each format. Long text is cut short, which its reader takes in its stride."""
    return {
        name: content(DATA / file)[: None if name in _WHOLE else SEED_BYTES]
        for name, file in ONE_OF_EACH.items()
    }


_WHOLE = ("megengine-graph", "mindspore-plan-details")


@patch.dict(os.environ, MEMTUI_DEBUG="1")
def examine(data):
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        (path := Path(folder) / "input").write_bytes(data)
        try:
            profile = load(Input(path), use_cache=False)
        except Error as error:
            assert str(error).startswith(f"{path}: ") and "\n" not in str(error)
            return None
        selection, terminal = select(profile), Terminal(80)
        shown = [writers.document(summary_fields(profile, selection))]
        shown += text.render(report.text_lines(profile, selection, 5, 80), terminal)
        results = [
            question(profile, selection).top(50) for question in (tensors, curve, pools, advice)
        ]
        results += [
            operators(profile, selection, by).top(50) for by in ("shape", "module", "kernel")
        ]
        results += [
            tree(profile, selection, Grouping(), m).limited(None, 50)
            for m in metrics(profile, selection.device)
        ]
        for result in results:
            for style in ("text", "json"):
                shown += writers.write(
                    result, style, writers.envelope(profile.format, profile.notes), terminal
                )
        assert "\x1b" not in "".join(shown)
        "".join(shown).encode()
        return profile
