"""A table as JSON, CSV or Markdown, in pieces of text, and writing those safely to a file."""

import csv
import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any, Literal

import orjson

from memtui.analysis.table import Table
from memtui.analysis.tree.values import Tree
from memtui.model.errors import Error
from memtui.report import text
from memtui.report.folded import folded
from memtui.report.layout.cells import cell
from memtui.report.layout.grid import shown_columns
from memtui.report.layout.lines import Terminal

Format = Literal["text", "json", "csv", "markdown", "folded"]
SCHEMA = 1

_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|~&$]|(?<![^\W_])_|_(?![^\W_])")


def write(
    result: Table | Tree, style: Format, envelope: Mapping[str, Any], terminal: Terminal
) -> Iterator[str]:
    """`envelope` holds the JSON fields that come before the rows."""
    if style == "folded":
        if not isinstance(result, Tree):
            raise Error("Only a tree of stacks can be written as folded stacks.")
        return folded(result)
    if isinstance(result, Tree) and style == "text":
        return text.render(text.tree_lines(result, terminal.width), terminal)
    table = result.table() if isinstance(result, Tree) else result
    if style == "text":
        return text.render(text.table_lines(table, terminal.width), terminal)
    if style == "json":
        return _json(table, envelope)
    return _csv(table) if style == "csv" else markdown(table)


def envelope(format_name: str | None, notes: Iterable[str]) -> dict[str, Any]:
    return {"schema": SCHEMA, "format": format_name, "notes": list(dict.fromkeys(notes))}


def document(fields: Mapping[str, Any]) -> str:
    return orjson.dumps(fields, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE).decode()


def _json(table: Table, fields: Mapping[str, Any]) -> Iterator[str]:
    """One row to a line, so that a million of them never sit in memory at once."""
    yield orjson.dumps({**fields, **table.beside}).decode()[:-1] + ',"rows":['
    rows, separator = map(orjson.dumps, table.rows()), "\n"
    while batch := b",\n".join(islice(rows, 4096)):
        yield separator + batch.decode()
        separator = ",\n"
    yield "\n]}\n"


def _csv(table: Table) -> Iterator[str]:
    rows = (map(_csv_cell, row.values()) for row in table.rows())
    batch: list[Iterable[Any]] = [[column.key for column in table.columns]]
    while batch:
        buffer = io.StringIO()
        csv.writer(buffer, lineterminator="\n").writerows(batch)
        yield buffer.getvalue()
        batch = list(islice(rows, 4096))


def _csv_cell(value: Any) -> Any:
    if isinstance(value, str):
        # A spreadsheet would run text that starts like a formula.
        return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value
    return orjson.dumps(value).decode() if isinstance(value, (list, tuple, bool)) else value


def escape(words: str) -> str:
    """Text that Markdown shows as it is."""
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", words)


def markdown(table: Table) -> Iterator[str]:
    columns = shown_columns(table) if len(table) else [c for c in table.columns if c.shown]
    is_tree = "node" in table.links
    yield f"| {' | '.join(escape(column.title) for column in columns)} |\n"
    yield f"|{'|'.join('--:' if column.unit.is_number else '---' for column in columns)}|\n"
    for row in table.rows():
        if is_tree:
            row["name"] = "· " * min(row["depth"], 60) + row["label"]
        yield f"| {' | '.join(escape(cell(row[c.key], c.unit)) for c in columns)} |\n"


@contextmanager
def replacing(target: Path, inputs: Iterable[Path] = ()) -> Iterator[IO[bytes]]:
    """A file that takes the target's place once it is whole. An input is never replaced."""
    draft = None
    try:
        target = target.resolve()
        if target.exists() and any(_is_or_holds(path, target) for path in inputs):
            raise Error(
                f"{target}: this is the profile itself, or in its folder; choose another name"
            )
        if target.exists() and not target.is_file():
            raise Error(f"{target}: this is not a regular file; choose another name")
        draft = target.with_name(f".memtui-{os.urandom(6).hex()}.tmp")
        with draft.open("xb") as file:
            yield file
        draft.replace(target)
    except (OSError, RuntimeError) as error:
        raise Error(f"{target}: cannot be written: {getattr(error, 'strerror', error)}") from None
    finally:
        if draft is not None and os.path.lexists(draft):
            draft.unlink()


def _is_or_holds(path: Path, target: Path) -> bool:
    return path.exists() and (target.samefile(path) or target.is_relative_to(path.resolve()))
