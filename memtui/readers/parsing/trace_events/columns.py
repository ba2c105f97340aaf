"""Turns parsed events into arrays at once, so that no Python object outlives its piece."""

import json
import re
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import chain, compress, islice, repeat
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import orjson

from memtui.model.columns import UNKNOWN, Interner, Ints
from memtui.readers.parsing.trace_events import cutting
from memtui.readers.parsing.trace_events.parsing import Outcome, parse

_KEY_FIELDS = ("ph", "cat", "name", "pid", "tid")
_BAD_VALUE = (TypeError, ValueError, OverflowError, AttributeError)
_NEWLINE = orjson.Fragment(b"\n")
_EMPTY: dict[str, Any] = {}

# Below this many microseconds, a double still rounds to the exact nanosecond.
_EXACT_BELOW_US = 2.0**43
_SAMPLE_BYTES = 8192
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


KEY, TS, DUR, _FRACTION = (("", name) for name in ("key", "ts", "dur", "fraction"))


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
    """This is the hot loop of loading. Every pass over the events runs in C."""

    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect
        self.outcome = Outcome()
        self.raw_keys: Interner[tuple[Any, ...]] = Interner()
        self.keys: list[Key] = []
        self.table_of_key = np.zeros(0, np.int8)
        self.parts: defaultdict[tuple[str, str], list[Ints]] = defaultdict(list)
        self.values: dict[tuple[str, str], Interner[bytes]] = {}
        self.split_times = False

    def add(self, piece: memoryview) -> None:
        outcome = Outcome()
        events = parse(_split_times(piece) if self.split_times else piece, outcome)
        try:
            ts_us, dur_us, key = _floats(events, "ts"), _floats(events, "dur"), self._keys(events)
        except _BAD_VALUE:
            outcome.damage["lost"] += sum(not isinstance(event, dict) for event in events)
            events = [_tamed(event) for event in events if isinstance(event, dict)]
            ts_us, dur_us, key = _floats(events, "ts"), _floats(events, "dur"), self._keys(events)

        if not self.split_times and _has_rounded_times(piece, ts_us):
            self.split_times = True
            self.add(piece)
            return
        fraction = _floats(events, "ts_fraction") if self.split_times else np.zeros(len(events))
        for name, column in ((KEY, key), (TS, ts_us), (_FRACTION, fraction), (DUR, dur_us)):
            self.parts[name].append(column)
        self._add_arguments(events, self.table_of_key[key])
        outcome.damage.update(self.outcome.damage)
        self.outcome = outcome

    def _keys(self, events: list[Any]) -> Ints:
        if self.dialect.prepare:
            for event in events:
                self.dialect.prepare(event)
        number = self.raw_keys.__getitem__
        try:
            key = _packed(
                "i", list(map(number, map(itemgetter(*map(_as_parsed, _KEY_FIELDS)), events)))
            )
        except KeyError:
            key = _packed(
                "i", list(map(number, zip(*(_get(events, name) for name in _KEY_FIELDS))))
            )
        if len(self.raw_keys) > len(self.keys):
            raw = islice(reversed(self.raw_keys), len(self.raw_keys) - len(self.keys))
            new = [Key(*["" if part is None else str(part) for part in parts]) for parts in raw][
                ::-1
            ]
            tables = [None, *self.dialect.tables]
            routes = np.array([tables.index(self.dialect.route(k)) for k in new], np.int8)
            self.keys += new
            self.table_of_key = np.append(self.table_of_key, routes)
        return key

    def _add_arguments(self, events: list[Any], table_of_event: Ints) -> None:
        routed = table_of_event.tobytes()
        for number, (table, fields) in enumerate(self.dialect.tables.items(), 1):
            if number in routed:
                chosen = list(compress(events, (table_of_event == number).tobytes()))
                args = list(_get(chosen, "args", _EMPTY))
                try:
                    columns = [self._column(table, name, chosen, args) for name in fields]
                except TypeError:
                    args = [given if isinstance(given, dict) else _EMPTY for given in args]
                    columns = [self._column(table, name, chosen, args) for name in fields]
                for name, column in zip(fields, columns):
                    self.parts[table, name].append(column)

    def _column(self, table: str, name: str, events: list[Any], args: list[Any]) -> Ints:
        wanted = self.dialect.tables[table][name]
        if isinstance(wanted, Number):
            return _integers(events if wanted.top_level else args, wanted.names)
        number = self.values.setdefault((table, name), Interner()).__getitem__
        given = [_get(args, each) for each in wanted.names]
        try:  # one call for the whole piece, with a raw newline after each event's values
            text = orjson.dumps(list(chain.from_iterable(zip(*given, repeat(_NEWLINE)))))
            rows = text[1:-3].split(b",\n,")
        except orjson.JSONEncodeError:
            rows = [_dumps([each.get(key) for key in wanted.names])[1:-1] for each in args]
        return _packed("i", list(map(number, rows)))

    def finish(self) -> Batch:
        columns = {name: np.concatenate(parts) for name, parts in self.parts.items()}
        columns[TS], columns[DUR] = _nanoseconds(columns[TS]), _nanoseconds(columns[DUR])
        if self.split_times:
            columns[TS] += np.maximum(_nanoseconds(columns[_FRACTION]), 0) * (
                columns[TS] != UNKNOWN
            )
        del columns[_FRACTION]
        values = {name: list(interner) for name, interner in self.values.items()}
        return Batch(self.keys, columns, values, self.outcome)


def _as_parsed(name: str) -> str:
    """orjson reuses its key strings, and a dict finds the very same string without comparing it."""
    (same,) = orjson.loads(b'{"%s":0}' % name.encode())
    return same


def _get(events: list[Any], name: str, default: object = None) -> Iterator[Any]:
    return map(dict.get, events, repeat(_as_parsed(name)), repeat(default))


def _packed(code: str, values: list[Any]) -> Any:
    """Several times faster than `np.array`, but it takes only numbers of the right type."""
    return np.frombuffer(struct.pack(f"{len(values)}{code}", *values), code)


def _has_rounded_times(piece: memoryview, ts_us: Any) -> bool:
    """Searching all the text is slow. Of many times with decimals, some keep them as a double."""
    if not (ts_us >= _EXACT_BELOW_US).any():
        return False
    look_whole = (ts_us != np.floor(ts_us))[~np.isnan(ts_us)].any()
    return bool(_FRACTIONAL_TS.search(piece if look_whole else piece[:_SAMPLE_BYTES]))


def _split_times(piece: memoryview) -> bytes:
    """Keep the decimals of epoch microseconds, which a double would round, in a field apart."""
    parts = _FRACTIONAL_TS.split(bytes(piece))
    parts[1::3] = map(b'"ts":%s,"ts_fraction":0'.__mod__, parts[1::3])
    return b"".join(parts)


def _floats(events: list[Any], name: str) -> Any:
    values = list(_get(events, name, np.nan))
    try:
        return _packed("d", values)
    except struct.error:
        return np.fromiter(values, np.float64)


def _nanoseconds(microseconds: Any) -> Ints:
    valid = np.abs(microseconds) < _LARGEST_US
    microseconds = np.where(valid, microseconds, 0)
    whole = np.floor(microseconds)
    time_ns = whole.astype(np.int64) * 1000 + np.rint((microseconds - whole) * 1000).astype(
        np.int64
    )
    return np.where(valid, time_ns, UNKNOWN)


def _integers(holders: list[Any], names: tuple[str, ...]) -> Ints:
    values = list(_get(holders, names[0], UNKNOWN))
    try:
        column = _packed("q", values)
    except struct.error:
        column = _packed("q", list(map(integer, values)))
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


def _dumps(values: list[Any]) -> bytes:
    try:
        return orjson.dumps(values)
    except orjson.JSONEncodeError:  # a lone surrogate, a huge integer or endless nesting
        try:
            return json.dumps(values).encode()
        except (ValueError, RecursionError):
            return orjson.dumps([None] * len(values))
