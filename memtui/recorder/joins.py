"""Tells a list that a loop fills on purpose: the script joins its tensors once the loop is over."""

import ast
import sys
from collections.abc import Iterator
from contextlib import suppress
from tokenize import open as open_source
from types import ModuleType

from .code import is_users

_JOINS = frozenset(["cat", "concat", "concatenate", "stack", "vstack", "hstack"])


def joined_lists() -> set[str]:
    """Their names, as `outputs` or `outputs in predict()`, in the user's modules."""
    found: set[str] = set()
    for module in list(sys.modules.values()):
        is_module = issubclass(type(module), ModuleType)
        names = object.__getattribute__(module, "__dict__") if is_module else {}
        file = names.get("__file__")
        if isinstance(file, str) and file.endswith(".py") and is_users(file):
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
                used = {node.id for node in ast.walk(call.args[0]) if isinstance(node, ast.Name)}
                joined |= used & (filled - appended)
        if any(isinstance(node, (ast.For, ast.While)) for node in ast.walk(statement)):
            filled |= appended
    return joined
