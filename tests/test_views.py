"""What must hold for every declared view, and what it takes to add a view or a kind of finding."""

import inspect
import subprocess
import sys

import pytest
from corpus import DATA, LEAK
from screens import Session

import memtui
from memtui import views
from memtui.analysis.findings import detectors
from memtui.analysis.findings.finding import Finding, Note, Remedy, Severity, Target, Verdict
from memtui.analysis.memory import live
from memtui.analysis.memory.tensors import tensors
from memtui.analysis.selecting.selection import Selection
from memtui.cli.main import main

SNAPSHOT = DATA / "synthetic-oom-fragmented.pickle"
REQUIRED = {"whatif": {"drop": "metrics.py"}}
QUERIES = [view for view in views.VIEWS.values() if view.query]


def help_of(capsys, *words):
    with pytest.raises(SystemExit) as ended:
        main([*words, "--help"])
    assert ended.value.code == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("view", [views.EXPLORER, *views.VIEWS.values()], ids=lambda v: v.name)
def test_help_names_every_flag(capsys, view):
    text = help_of(capsys, *([] if view is views.EXPLORER else [view.name]))
    for option in (*view.own, *view.shared, *views.EVERYWHERE):
        assert option.flags[0] in text
    assert "%%" not in text


def test_help_lists_every_view_without_importing_numpy():
    command = [sys.executable, "-X", "importtime", "-m", "memtui", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(f"  {name} " in done.stdout for name in views.VIEWS)
    assert "memtui.views" in done.stderr and "numpy" not in done.stderr


@pytest.mark.parametrize("view", QUERIES, ids=lambda view: view.name)
def test_python_gives_the_rows_of_the_command(cli, view):
    path = DATA / "h200" / "loader.json.gz" if view.name == "time" else SNAPSHOT
    required, method = REQUIRED.get(view.name, {}), getattr(memtui.load(path), view.name)
    flags = [word for name, value in required.items() for word in (f"--{name}", value)]
    assert method(**required) == cli.rows(view.name, path, *flags) != []
    keywords = {option.flags[0].removeprefix("--").replace("-", "_") for option in view.own}
    assert keywords <= inspect.signature(method).parameters.keys()
    for style in ("text", "csv", "markdown"):
        assert cli(view.name, path, *flags, "--format", style)


def test_a_new_view_is_a_function_and_a_declaration(cli, capsys, monkeypatch):
    def largest(profile, selection, count):
        return tensors(profile, selection).top(count)

    count = views.option("--count", type=int, default=1)
    view = views.View(
        "largest", "large blocks", (views.AT, *views.ROWS), (count,), "memory.live:largest"
    )
    monkeypatch.setattr(live, "largest", largest, raising=False)
    monkeypatch.setitem(views.VIEWS, view.name, view)
    rows = cli.rows("largest", SNAPSHOT, "--count", "2", "--at", "end")
    assert rows == cli.rows("tensors", SNAPSHOT, "--top", "2", "--at", "end")
    assert "large blocks" in help_of(capsys)


def test_a_new_kind_of_finding_is_a_function_and_a_line(cli, monkeypatch):
    def finding(headline, severity, cost):
        remedies = (Remedy("Do less.", saved_ns=5),)
        return Finding(
            "new", severity, None, headline, Target(Selection("cpu")), cost, (), remedies
        )

    def detect(profile):
        found = [
            ("Mild", Severity.NOTICE, 9),
            ("Cheap", Severity.CRITICAL, 1),
            ("Dear", Severity.CRITICAL, 2),
        ]
        notes = (Note("cpu", "Too short."), Note("cuda:0", "Another device."))
        return Verdict(tuple(finding(*each) for each in found), cannot_tell=notes)

    monkeypatch.setattr(detectors, "DETECTORS", (*detectors.DETECTORS, detect))
    summary = cli.json("summary", LEAK)
    listed = [(each["text"][:4], each["severity"]) for each in summary["findings"]]
    assert listed == [
        ("Dear", "critical"),
        ("Chea", "critical"),
        ("Leak", "warning"),
        ("Mild", "notice"),
    ]
    remedy = {"text": "Do less.", "saved_bytes": None, "saved_ns": 5}
    assert summary["findings"][0]["remedies"] == [remedy]
    assert summary["notes"][-1] == "Too short."
    with Session(LEAK) as ui:
        assert "! Dear" in ui.lines[1] and "Do less." in ui.press("5").text
