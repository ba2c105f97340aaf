"""Leaving the explorer with something: a view written to a file, or a source line in an editor."""

import os
import shlex
import subprocess
from pathlib import Path
from typing import TYPE_CHECKING, Any

from textual.app import App, SuspendNotSupported

from memtui.model.errors import Error
from memtui.model.frames import Frame
from memtui.report import writers
from memtui.report.layout.lines import Terminal
from memtui.tui.screens.details import best_source
from memtui.tui.widgets.prompt import Prompt

if TYPE_CHECKING:
    from memtui.tui.screens.paned import PanedScreen

_FORMAT_OF_SUFFIX: dict[str, writers.Format] = {".json": "json", ".csv": "csv", ".md": "markdown"}


def ask_and_write(bench: "PanedScreen") -> None:
    result = bench.pane.export()
    if result is None:
        raise Error("There is nothing to write yet.")

    def write(target: Path) -> None:
        style = _FORMAT_OF_SUFFIX.get(target.suffix.lower(), "text")
        fields = writers.envelope(bench.format_name, (*bench.notes(), *result.notes))
        with writers.replacing(target, bench.inputs) as file:
            file.writelines(map(str.encode, writers.write(result, style, fields, Terminal())))
        bench.say(f"Wrote {target}", "fine")

    def named(name: str) -> None:
        target = Path(os.path.expanduser(name.strip()))

        def answered(text: str) -> None:
            bench.prompt = None
            write(target) if text.lower() == "y" else bench.say("Nothing was written.")

        if os.path.lexists(target):
            question = f" Overwrite {target.name}? (y/n) "
            bench.prompt = Prompt(question, changed=answered, accepted=answered)
        else:
            write(target)

    suggestion = f"memtui-{bench.pane.title.lower()}.txt"
    bench.prompt = Prompt(" Write to: ", suggestion, accepted=named)


def open_in_editor(app: App[Any], frames: list[Frame], beside: Path) -> None:
    """No shell is involved, and the path is absolute, so it can never be read as an option."""
    found = best_source(frames, beside)
    if found is None:
        raise Error("None of this row's source files is on this machine.")
    (frame, path), failure = found, None
    try:
        editor = shlex.split(os.environ.get("VISUAL") or os.environ.get("EDITOR") or "") or ["vi"]
        with app.suspend():
            try:
                subprocess.run([*editor, f"+{frame.line}", str(path)], check=False)
            except OSError as error:  # caught in here, or the screen would not come back
                failure = f"{editor[0]}: {error.strerror}"
    except (ValueError, SuspendNotSupported) as error:
        failure = str(error)
    if failure:
        raise Error(f"The editor did not start: {failure}")
