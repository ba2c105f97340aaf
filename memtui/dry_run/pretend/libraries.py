"""Introduces the unknown numbers to libraries that know a value by its exact class, or not at all."""

from collections.abc import Callable
from typing import Any

import torch

from memtui.dry_run.pretend.carrying import Carrier, as_stand_ins, stand_in_of
from memtui.dry_run.pretend.guess import Digits, Guess
from memtui.recorder import patches


def introduce_guesses(carrier: Carrier) -> None:
    _collate_as_the_real_number_would(carrier)
    torch.serialization.add_safe_globals([Guess, Digits])
    for module, introduce in _BY_MODULE.items():
        patches.with_module(module, introduce)


def _collate_as_the_real_number_would(carrier: Carrier) -> None:
    """Or a label that the script has predicted would become a float64."""
    collating = torch.utils.data._utils.collate

    def collate(batch: Any, **_: Any) -> Any:
        return carrier.as_unknown(collating.default_collate(as_stand_ins(batch)))

    collating.default_collate_fn_map[Guess] = collate


def _write_stand_ins(owner: Any, writer: str, convert: Callable[[Any], Any] = stand_in_of) -> None:
    patches.replace(owner, writer, lambda write: lambda *a, **k: write(*map(convert, a), **k))


def _keep_in_configurations(utilities: Any) -> None:
    utilities.BUILTIN_VALUE_TYPES = (*getattr(utilities, "BUILTIN_VALUE_TYPES", ()), Guess, Digits)


def _notice_in_tables(pandas: Any) -> None:
    """pandas makes every column of Python's numbers with this one function."""

    def noticing(convert: Any) -> Any:
        def wrapper(column: Any, *args: Any, **kwargs: Any) -> Any:
            if Guess in map(type, column):
                Guess.doubts.lost()
            return convert(column, *args, **kwargs)

        return wrapper

    patches.replace(pandas._libs.lib, "maybe_convert_objects", noticing)


_BY_MODULE: dict[str, Callable[[Any], None]] = {
    "yaml.representer": lambda m: _write_stand_ins(m.BaseRepresenter, "represent_data"),
    "ruamel.yaml.representer": lambda m: _write_stand_ins(m.BaseRepresenter, "represent_data"),
    "toml.encoder": lambda m: _write_stand_ins(m.TomlEncoder, "dump_value"),
    "orjson": lambda m: _write_stand_ins(m, "dumps", as_stand_ins),
    "omegaconf._utils": _keep_in_configurations,
    "pandas": _notice_in_tables,
}
