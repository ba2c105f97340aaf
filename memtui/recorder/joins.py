"""Tells a list that a loop fills on purpose: the script joins its tensors once the loop is over."""

import ast
import sys
from collections.abc import Iterator
from contextlib import suppress
from tokenize import open as open_source
from types import ModuleType

from .code import is_users

_JOINS = frozenset(["cat", "concat", "concatenate", "stack", "vstack", "hstack"])


def main_file() -> str | None:
    """Python forgets it before the exit handlers run."""
    return _file_of(sys.modules.get("__main__"))


def _file_of(module: object) -> str | None:
    is_module = issubclass(type(module), ModuleType)
    file = object.__getattribute__(module, "__dict__").get("__file__") if is_module else None
    return file if isinstance(file, str) else None


def joined_lists(script: str | None) -> set[str]:
    """Their names, as `outputs` or `outputs in predict()`, in the user's files."""
    found: set[str] = set()
    for file in {script, *map(_file_of, list(sys.modules.values()))}:
        if file and file.endswith(".py") and is_users(file):
            with suppress(OSError, SyntaxError, ValueError), open_source(file) as source:
                found.update(joined_in(source.read()))
    return found


def joined_in(source: str) -> Iterator[str]:
    module = ast.parse(source)
    yield from _joined(module.body)
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef):
            yield from (f"{name} in {node.name}()" for name in _joined(node.body))


def _joined(body: list[ast.stmt]) -> set[str]:
    """The variables that one statement appends to in a loop, and that a later one joins."""
    filled: set[str] = set()
    joined: set[str] = set()
    for statement in body:
        if isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
            continue
        if isinstance(statement, (ast.With, ast.If, ast.Try)):
            joined |= _joined(statement.body)
        calls = [node for node in ast.walk(statement) if isinstance(node, ast.Call)]
        appended: set[str] = set()
        for call in calls:
            method = call.func
            if isinstance(method, ast.Attribute) and method.attr in ("append", "extend"):
                appended |= {method.value.id} if isinstance(method.value, ast.Name) else set()
        for call in calls:
            if isinstance(call.func, ast.Attribute) and call.func.attr in _JOINS and call.args:
                joined |= _used_whole(call.args[0]) & (filled - appended)
        if any(isinstance(node, (ast.For, ast.While)) for node in ast.walk(statement)):
            filled |= appended
    return joined


def _used_whole(argument: ast.expr) -> set[str]:
    """The list itself, or the one that a comprehension runs over. `history[-3:]` is neither."""
    if isinstance(argument, (ast.ListComp, ast.GeneratorExp)):
        argument = argument.generators[0].iter
    return {argument.id} if isinstance(argument, ast.Name) else set()
