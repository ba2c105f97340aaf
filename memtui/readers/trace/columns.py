"""Turns parsed events into arrays at once, so that no Python object outlives its piece."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import repeat
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import orjson

from memtui.model.columns import UNKNOWN, Interner, Ints
from memtui.readers.trace import cutting
from memtui.readers.trace.parsing import Outcome, parse

_KEY_FIELDS = ("ph", "cat", "name", "pid", "tid")
_BAD_VALUE = (TypeError, ValueError, OverflowError, AttributeError)
_EMPTY: dict[str, Any] = {}

# Below this many microseconds, a double still rounds to the exact nanosecond.
_EXACT_BELOW_US = 2.0**43
_LARGEST_US = 4e15
_FRACTIONAL_TS = re.compile(rb'"ts"\s*:\s*"?(\d{13,16})(\.\d+)"?(?=\s*[,}])')


class Key(NamedTuple):
    """What many events have in common. Work per name is done once per key."""

    ph: str
    cat: str
    name: str
    pid: str
    tid: str


class Number(NamedTuple):
    """An integer among an event's `args`, under the first of these names that it has."""

    names: tuple[str, ...]
    top_level: bool = False


class Values(NamedTuple):
    """Several `args` of any type. Each distinct combination is kept once."""

    names: tuple[str, ...]


class Dialect(NamedTuple):
    """Which arguments a producer's reader needs, beyond each event's key and times."""

    tables: Mapping[str, Mapping[str, Number | Values]]
    route: Callable[[Key], str | None]
    """The table that events of this key go to, if any."""
    prepare: Callable[[dict[str, Any]], None] | None = None
    """Edits each event first. It costs a Python call per event."""


@dataclass
class Batch:
    """The columns of consecutive events. `columns[table, name]` has a row per routed event."""

    keys: list[Key] = field(default_factory=list)
    columns: dict[tuple[str, str], Ints] = field(default_factory=dict)
    values: dict[tuple[str, str], list[bytes]] = field(default_factory=dict)
    outcome: Outcome = field(default_factory=Outcome)


KEY, TS, DUR = (("", name) for name in ("key", "ts", "dur"))


def to_batch(text: bytes, dialect: Dialect, piece_bytes: int) -> Batch:
    collector = _Collector(dialect)
    view = memoryview(text)
    for start, end in cutting.pieces(text, piece_bytes):
        collector.add(view[start:end])
        if collector.outcome.tail is not None:
            collector.outcome.tail += text[end:].decode(errors="replace")
            break
    return collector.finish()


class _Collector:
    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect
        self.outcome = Outcome()
        self.raw_keys: Interner[tuple[Any, ...]] = Interner()
        self.keys: list[Key] = []
        self.table_of_key = np.zeros(0, np.int8)
        self.parts: dict[tuple[str, str], list[Ints]] = {}
        self.values: dict[tuple[str, str], Interner[bytes]] = {}
        self.split_times = False

    def add(self, piece: memoryview) -> None:
        outcome = Outcome()
        events = parse(_split_times(piece) if self.split_times else piece, outcome)
        try:
            ts_us, dur_us = _floats(events, "ts"), _floats(events, "dur")
            key = self._keys(events)
        except _BAD_VALUE:
            outcome.damage["lost"] += sum(not isinstance(event, dict) for event in events)
            events = [_tamed(event) for event in events if isinstance(event, dict)]
            ts_us, dur_us = _floats(events, "ts"), _floats(events, "dur")
            key = self._keys(events)

        too_fine = np.any(ts_us >= _EXACT_BELOW_US)
        if too_fine and not self.split_times and _FRACTIONAL_TS.search(piece):
            self.split_times = True
            self.add(piece)
            return
        ts = _nanoseconds(ts_us)
        if self.split_times:
            ts += np.rint(np.nan_to_num(_floats(events, "ts_fraction")) * 1000).astype(np.int64)
        for name, column in ((KEY, key), (TS, ts), (DUR, _nanoseconds(dur_us))):
            self.parts.setdefault(name, []).append(column)
        self._add_arguments(events, self.table_of_key[key])
        outcome.damage += self.outcome.damage
        self.outcome = outcome

    def _keys(self, events: list[Any]) -> Ints:
        if self.dialect.prepare:
            for event in events:
                self.dialect.prepare(event)
        try:
            key = self.raw_keys.column(map(itemgetter(*_KEY_FIELDS), events), len(events))
        except KeyError:
            key = self.raw_keys.column(zip(*(_get(events, name) for name in _KEY_FIELDS)))
        if len(self.raw_keys) > len(self.keys):
            raw = list(self.raw_keys)[len(self.keys) :]
            new = [Key(*("" if part is None else str(part) for part in parts)) for parts in raw]
            tables = [None, *self.dialect.tables]
            routes = np.array([tables.index(self.dialect.route(k)) for k in new], np.int8)
            self.keys += new
            self.table_of_key = np.append(self.table_of_key, routes)
        return key

    def _add_arguments(self, events: list[Any], table_of_event: Ints) -> None:
        for number, (table, fields) in enumerate(self.dialect.tables.items(), 1):
            rows = np.flatnonzero(table_of_event == number).tolist()
            if not rows:
                continue
            chosen = events if len(rows) == len(events) else list(map(events.__getitem__, rows))
            args = list(_get(chosen, "args", _EMPTY))
            if set(map(type, args)) != {dict}:
                args = [given if isinstance(given, dict) else _EMPTY for given in args]
            for name, wanted in fields.items():
                if isinstance(wanted, Number):
                    column = _integers(chosen if wanted.top_level else args, wanted.names)
                else:
                    column = self._interned((table, name), args, wanted.names)
                self.parts.setdefault((table, name), []).append(column)

    def _interned(self, column: tuple[str, str], args: list[Any], names: tuple[str, ...]) -> Ints:
        interner = self.values.setdefault(column, Interner())
        try:
            return interner.column(map(orjson.dumps, zip(*(_get(args, name) for name in names))))
        except orjson.JSONEncodeError:
            return interner.column(map(_dumps, zip(*(_get(args, name) for name in names))))

    def finish(self) -> Batch:
        columns = {name: np.concatenate(parts) for name, parts in self.parts.items()}
        values = {name: list(interner) for name, interner in self.values.items()}
        return Batch(self.keys, columns, values, self.outcome)


def _get(events: list[Any], name: str, default: object = None) -> Iterator[Any]:
    return map(dict.get, events, repeat(name), repeat(default))


def _split_times(piece: memoryview) -> bytes:
    """Keep the decimals of epoch microseconds, which a double would round, in a field apart."""
    return _FRACTIONAL_TS.sub(rb'"ts":\1,"ts_fraction":0\2', bytes(piece))


def _floats(events: list[Any], name: str) -> Any:
    return np.fromiter(_get(events, name, np.nan), np.float64, len(events))


def _nanoseconds(microseconds: Any) -> Ints:
    valid = np.abs(microseconds) < _LARGEST_US
    microseconds = np.where(valid, microseconds, 0)
    whole = np.floor(microseconds)
    time_ns = whole.astype(np.int64) * 1000 + np.rint((microseconds - whole) * 1000).astype(
        np.int64
    )
    return np.where(valid, time_ns, UNKNOWN)


def _integers(holders: list[Any], names: tuple[str, ...]) -> Ints:
    try:
        column = np.fromiter(_get(holders, names[0], UNKNOWN), np.int64, len(holders))
    except _BAD_VALUE:
        column = np.fromiter(map(integer, _get(holders, names[0])), np.int64, len(holders))
    if len(names) > 1 and column.min() == UNKNOWN:
        return np.where(column == UNKNOWN, _integers(holders, names[1:]), column)
    return column


def integer(value: Any) -> int:
    """Any spelling of a whole number as int64, else `UNKNOWN`. Addresses wrap around."""
    try:
        is_hex = isinstance(value, str) and value.startswith("0x")
        number = int(value, 16) if is_hex else Decimal(value)
        if not -(2**63) < number < 2**64:
            return UNKNOWN
    except (*_BAD_VALUE, ArithmeticError):
        return UNKNOWN
    return (int(number) + 2**63) % 2**64 - 2**63


def _tamed(event: dict[str, Any]) -> dict[str, Any]:
    """The event without the fields that are of the wrong type."""
    for name in _KEY_FIELDS:
        if isinstance(event.get(name), (list, dict)):
            del event[name]
    for name in ("ts", "dur", "ts_fraction"):
        try:
            event[name] = float(event[name])
        except (*_BAD_VALUE, KeyError):
            event.pop(name, None)
    return event


def _dumps(values: tuple[Any, ...]) -> bytes:
    try:
        return orjson.dumps(values)
    except orjson.JSONEncodeError:  # a lone surrogate, a huge integer or endless nesting
        try:
            return json.dumps(values).encode()
        except (ValueError, RecursionError):
            return orjson.dumps([None] * len(values))
