"""Delimited tables, read by header, also after a trip through a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from memtui.model.columns import Interner, Ints, ints, unknowns
from memtui.model.errors import Unreadable
from memtui.model.text import plural
from memtui.readers import limits
from memtui.readers.parsing import table_numbers
from memtui.readers.source import Source

_DELIMITERS = ",\t;|"
_TITLE_LINES = 40
_BATCH_ROWS = 20_000
_DIGIT = re.compile(r"\d")
_TOTAL_LABELS = frozenset(["total", "totals", "sum", "grandtotal"])


class Field(NamedTuple):
    """A column to read. Headers match whatever their case, spaces and punctuation."""

    header: str
    scale: int | None = None
    """None for text. Numbers are multiplied by this, to give bytes or nanoseconds."""
    whole: bool = False
    required: bool = True


def text_field(header: str, required: bool = True) -> Field:
    return Field(header, required=required)


def whole_field(header: str, required: bool = True) -> Field:
    return Field(header, 1, whole=True, required=required)


@dataclass
class Rows:
    """Numbers, with `UNKNOWN` for a blank; text is an index into `texts` of the same name."""

    columns: dict[str, Ints]
    texts: dict[str, list[str]]

    def __getitem__(self, name: str) -> Ints:
        return self.columns[name]

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def where(self, chosen: Ints) -> "Rows":
        return Rows({name: column[chosen] for name, column in self.columns.items()}, self.texts)

    def words(self, name: str) -> Iterator[str]:
        return map(self.texts[name].__getitem__, self.columns[name].tolist())


def _normal(header: str) -> str:
    return re.sub(r"[\W_]+", "", header.lower().replace("µ", "u"))


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


def _find_header(head: bytes, wanted: Sequence[str]) -> _Header | None:
    lines = re.split(r"\r\n|\r|\n", head[: 1 << 16].decode(errors="replace"))
    first = _normal(wanted[0])
    for number, line in enumerate(lines[:_TITLE_LINES]):
        for delimiter in _DELIMITERS if first in _normal(line) else "":
            names = [_normal(cell) for cell in line.split(delimiter)]
            if set(map(_normal, wanted)) <= set(names):
                return _Header(number, delimiter, names)
    return None


def has_columns(source: Source, *headers: str) -> bool:
    return _find_header(source.head, headers) is not None


def read_table(source: Source, fields: Mapping[str, Field], ends_in_newline: bool = True) -> Rows:
    """`ends_in_newline` says whether the producer ends its last row, so that a cut shows."""
    required = [field.header for field in fields.values() if field.required]
    header = _find_header(source.head, required)
    if header is None:
        absent = [name for name in required if not has_columns(source, name)] or required
        raise Unreadable(f"the table has no column {absent[0]!r}; check its header and delimiter")
    place = {
        n: header.names.index(_normal(f.header))
        for n, f in fields.items()
        if _normal(f.header) in header.names
    }
    texts = {name: Interner[str]() for name, field in fields.items() if field.scale is None}
    parts: dict[str, list[Ints]] = {name: [ints()] for name in fields}
    rows = _whole_rows(source, header, list(place.values()), ends_in_newline)
    mark = None
    while batch := list(islice(rows, _BATCH_ROWS)):
        cells = {name: [row[at] for _, row in batch] for name, at in place.items()}
        numeric = (cell for name in cells if name not in texts for cell in cells[name])
        mark = mark or next(filter(None, map(table_numbers.decimal_mark, numeric)), None)
        for name, field in fields.items():
            if name in texts:
                words = (cell.strip() for cell in cells.get(name) or [""] * len(batch))
                parts[name].append(texts[name].column("" if w == "N/A" else w for w in words))
            elif name in cells:
                usual = "." if header.delimiter != ";" and "," not in "".join(cells[name]) else None
                parts[name].append(_numbers(cells[name], field, mark or usual, batch))
            else:
                parts[name].append(unknowns(len(batch)))
    columns = {name: np.concatenate(each) for name, each in parts.items()}
    return Rows(columns, {name: list(interner) for name, interner in texts.items()})


def _numbers(
    cells: list[str], field: Field, mark: str | None, batch: list[tuple[int, list[str]]]
) -> Ints:
    values = []
    for cell, (line, _) in zip(cells, batch):
        try:
            values.append(table_numbers.parse(cell, field.scale or 1, mark, field.whole))
        except table_numbers.BadNumber as error:
            raise Unreadable(
                f"line {line}, {field.header}: {cell.strip()[:40]!r} {error}"
            ) from None
    return ints(values)


def _whole_rows(
    source: Source, header: _Header, used: list[int], ends_in_newline: bool
) -> Iterator[tuple[int, list[str]]]:
    """Each data row with its line number. Whatever else is passed over is counted in a note."""
    is_ended = True

    def lines() -> Iterator[str]:
        nonlocal is_ended
        text = io.TextIOWrapper(source.stream(), "utf-8", "replace", newline="")
        while memory := text.readline(limits.MAX_EVENT_BYTES):
            is_ended = memory.endswith(("\n", "\r"))
            if "\ufffd" in memory:
                source.note("Bytes that are not UTF-8 were replaced.")
            yield memory.replace("\0", "")

    csv.field_size_limit(max(csv.field_size_limit(), 1 << 24))
    text, last, skipped = lines(), max(used), 0
    width = max(at for at, name in enumerate(header.names) if name) + 1
    for _ in range(header.line + 1):
        next(text, None)
    reader = csv.reader(text, delimiter=header.delimiter, skipinitialspace=header.delimiter != "\t")
    try:
        for row in reader:
            filled = sum(1 for cell in row if cell.strip())
            if (
                not filled
                or _normal(row[used[0]] if len(row) > last else "") == header.names[used[0]]
            ):
                continue
            if not is_ended and len(row) < width:
                source.note_cut("The table is cut off; its last, partial row was left out.")
            elif (
                filled == 1 or _normal(row[0]) in _TOTAL_LABELS or not any(map(_DIGIT.search, row))
            ):
                skipped += 1
            elif any(cell.strip() for cell in row[len(header.names) :]):
                memory = header.line + 1 + reader.line_num
                raise Unreadable(
                    f"line {memory} has more cells than the header; is a delimiter unquoted?"
                )
            else:
                if not is_ended and ends_in_newline and len(row) == last + 1:
                    source.note(
                        "The last row has no line end: if the file is cut off, so is its last value."
                    )
                yield header.line + 1 + reader.line_num, row + [""] * (last + 1 - len(row))
    except csv.Error as error:
        raise Unreadable(
            f"line {header.line + 1 + reader.line_num} is not a table row: {error}"
        ) from None
    if skipped:
        source.note(
            f"{plural(skipped, 'line')} of titles, units or totals among the rows left out."
        )
