"""What the script's source says that it will do with an error or a number."""

import ast
import dis
import linecache
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from types import FrameType
from typing import TypeVar

from memtui.dry_run.pretend.script import frames, frames_with_the_waiting
from memtui.recorder.safety import is_users, unprofiled

_Answer = TypeVar("_Answer")
_ABOUT_MEMORY = re.compile(r"OutOfMemory|out of memory|(?<![a-z])oom|reduce_batch_size", re.I)
_PRINTS = "print write writerow debug info warning set_description set_postfix".split()
_ABOUT_TRAINING = re.compile(r"\.backward\(|\boptim\.|Trainer\b|\.fit\(|\btrain\w*\(")


def _reads_source(read: Callable[..., _Answer]) -> Callable[..., _Answer]:
    """Once for each place, and unseen: the profiler would keep every call of a walk over a tree."""
    return cache(lambda *place: unprofiled(lambda: read(*place)))


@cache
def _tree(file: str) -> ast.Module:
    with suppress(SyntaxError, ValueError):
        return ast.parse("".join(linecache.getlines(file)))
    return ast.parse("")


@cache
def _nodes(file: str) -> list[ast.stmt]:
    return [node for node in ast.walk(_tree(file)) if isinstance(node, ast.stmt)]


def _around(file: str, line: int) -> list[ast.stmt]:
    """The statements that hold a line, outermost first."""
    return [node for node in _nodes(file) if node.lineno <= line <= (node.end_lineno or 0)]


def expects_to_run_out() -> bool:
    """Whether a `try` around this moment has a handler that speaks of running out of memory."""
    return any(_handles_it(f.f_code.co_filename, f.f_lineno) for f in frames_with_the_waiting())


@_reads_source
def _handles_it(file: str, line: int) -> bool:
    if not _ABOUT_MEMORY.search("".join(linecache.getlines(file))):
        return False
    tries = (node for node in _around(file, line) if isinstance(node, ast.Try))
    handlers = (
        h for node in tries if line <= (node.body[-1].end_lineno or 0) for h in node.handlers
    )
    return any(_ABOUT_MEMORY.search(ast.unparse(handler)) for handler in handlers)


def may_train() -> bool:
    """Whether any of the user's files that are running speaks of training."""
    files = {frame.f_code.co_filename for frame in frames_with_the_waiting()}
    return any(_ABOUT_TRAINING.search("".join(linecache.getlines(f))) for f in files if is_users(f))


def is_formatting(frame: FrameType) -> bool:
    """Whether a frame is in the middle of `text % values`, or of a `%` that looks the same."""
    return frame.f_lasti in _remainders(frame.f_code)


@cache
def _remainders(code: object) -> set[int]:
    steps = dis.get_instructions(code)  # type: ignore[arg-type]
    return {each.offset for each in steps if each.argrepr == "%" or each.opname == "BINARY_MODULO"}


def only_prints(frame: FrameType) -> bool:
    """Whether a frame's line belongs to one statement, such as a `print`, that only writes text."""
    return _only_prints(frame.f_code.co_filename, frame.f_lineno)


@_reads_source
def _only_prints(file: str, line: int) -> bool:
    simple = [each for each in _around(file, line) if not hasattr(each, "body")]
    match simple:
        case [ast.Expr(value=ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name))) as only]:
            before = linecache.getline(file, only.lineno)[: only.col_offset]
            return name in _PRINTS and before.split()[:1] in ([], ["for"])
    return False


def constructs_a_tensor() -> bool:
    """Whether the running line calls one of PyTorch's old constructors, such as `FloatTensor`."""
    frame = next(frames(), None)
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno) if frame else ""
    return "Tensor(" in line or ".new(" in line


def extreme_being_taken() -> str | None:
    """`min` or `max`, if that function alone can be what compares two numbers in the running line."""
    frame = next(frames())
    return _only_extreme(frame.f_code.co_filename, frame.f_lineno)


@_reads_source
def _only_extreme(file: str, line: int) -> str | None:
    comparing = set()
    for node in (inner for each in _around(file, line) for inner in ast.walk(each)):
        if not getattr(node, "lineno", 0) <= line <= getattr(node, "end_lineno", 0):
            continue
        if isinstance(node, ast.Compare) and not isinstance(node.ops[0], ast.Is | ast.IsNot):
            return None
        if isinstance(node, ast.Call):
            name = ast.unparse(node.func).rpartition(".")[2]
            if name in ("min", "max", "sort", "sorted"):
                comparing.add("by a key" if node.keywords else name)
    return comparing.pop() if comparing in ({"min"}, {"max"}) else None


def masks_by_it(frame: FrameType) -> bool:
    """Whether a line's comparison is used as an index: in that line, or by the name that it gets."""
    return _is_a_mask(frame.f_code.co_filename, frame.f_lineno)


@_reads_source
def _is_a_mask(file: str, line: int) -> bool:
    around = _around(file, line)
    reads = (n for n in _scope(file, around) if isinstance(n, ast.Subscript))
    indices = [n for each in reads if isinstance(each.ctx, ast.Load) for n in ast.walk(each.slice)]
    is_direct = any(isinstance(each, ast.Compare) and each.lineno == line for each in indices)
    return is_direct or _stores_one_of(around[-1:], indices)


def _scope(file: str, around: list[ast.stmt]) -> Iterator[ast.AST]:
    """The nodes of the innermost function, or else of the whole file."""
    functions = [node for node in around if isinstance(node, ast.FunctionDef)]
    return ast.walk(functions[-1] if functions else _tree(file))


def _stores_one_of(statements: list[ast.stmt], nodes: Iterable[ast.AST]) -> bool:
    names = {each.id for each in nodes if isinstance(each, ast.Name)}
    inside = (node for each in statements for node in ast.walk(each))
    stored = (each for each in inside if isinstance(getattr(each, "ctx", None), ast.Store))
    return any(ast.unparse(target).partition("[")[0] in names for target in stored)


def decides_by_it(frame: FrameType) -> bool:
    """Whether a line's value is compared: in that line, or by the name that it gets there."""
    return _is_compared(frame.f_code.co_filename, frame.f_lineno)


@_reads_source
def _is_compared(file: str, line: int) -> bool:
    around = _around(file, line)
    conditions = (each.test for each in around if isinstance(each, ast.If | ast.While | ast.Assert))
    if any(line <= (each.end_lineno or 0) for each in conditions):
        return True
    tests = (n.test for n in _scope(file, around) if isinstance(n, ast.If | ast.While | ast.IfExp))
    return _stores_one_of(around[-1:], (node for test in tests for node in ast.walk(test)))
