"""Where the script stands, and what its source says that it will do with an error or a number."""

import ast
import dis
import linecache
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from traceback import walk_tb
from types import FrameType, TracebackType
from typing import TypeVar

from memtui.recorder.safety import is_recorders, is_torchs, is_users, unprofiled

_Answer = TypeVar("_Answer")
_ABOUT_MEMORY = re.compile(r"OutOfMemory|out of memory|(?<![a-z])oom|reduce_batch_size", re.I)
_PRINTS = "print write writerow debug info warning set_description set_postfix".split()
_ABOUT_TRAINING = re.compile(r"\.backward\(|\boptim\.|Trainer\b|\.fit\(|\btrain\w*\(")


def frames() -> Iterator[FrameType]:
    """This thread's frames without ours, innermost first. Autograd's own thread may have none."""
    return _outwards(sys._getframe())


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        if not is_recorders(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def frames_with_the_waiting() -> list[FrameType]:
    """With the frames of the main thread too, if that may be waiting for this one's backward pass."""
    found, main = list(frames()), threading.main_thread().ident
    if main != threading.get_ident() and not any(f.f_code.co_name == "_bootstrap" for f in found):
        found += _outwards(sys._current_frames().get(main or 0))
    return found


def caller() -> FrameType | None:
    """The innermost frame outside torch and numpy."""
    return next((f for f in frames_with_the_waiting() if not _computes(f.f_code.co_filename)), None)


def users_frame() -> FrameType | None:
    return next((f for f in frames_with_the_waiting() if is_users(f.f_code.co_filename)), None)


def _computes(file: str) -> bool:
    return is_torchs(file) or (not is_users(file) and f"{os.sep}numpy{os.sep}" in file)


def line_of(frame: FrameType) -> str:
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def place(traceback: TracebackType | None = None) -> str:
    """The user's own line, after the library's line that it called if there is one."""
    stack = list(walk_tb(traceback))[::-1] or [(f, f.f_lineno) for f in frames_with_the_waiting()]
    files = ((frame.f_code.co_filename, line) for frame, line in stack)
    lines = [(file, line) for file, line in files if not (_computes(file) or is_recorders(file))]
    own = next((each for each in lines if is_users(each[0])), None)
    named = dict.fromkeys(filter(None, [*lines[:1], own]))
    return (
        ", called from ".join(f"{os.path.basename(f)}:{n}" for f, n in named) or "an unknown line"
    )


def _reads_source(read: Callable[..., _Answer]) -> Callable[..., _Answer]:
    """Once for each place, and unseen: the profiler would keep every call of a walk over a tree."""
    return cache(lambda *place: unprofiled(lambda: read(*place)))


@cache
def _nodes(file: str) -> list[ast.stmt]:
    with suppress(SyntaxError, ValueError):
        tree = ast.parse("".join(linecache.getlines(file)))
        return [node for node in ast.walk(tree) if isinstance(node, ast.stmt)]
    return []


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
        if isinstance(node, ast.Call | ast.Compare) and node.lineno <= line <= (
            node.end_lineno or 0
        ):
            if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Is | ast.IsNot):
                continue
            name = ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else "<"
            if name in ("min", "max", "<", "sort", "sorted"):
                comparing.add("<" if getattr(node, "keywords", None) else name)
    return comparing.pop() if comparing in ({"min"}, {"max"}) else None


def decides_by_it(frame: FrameType) -> bool:
    """Whether a line's value is compared: in that line, or by the name that it gets there."""
    return _is_compared(frame.f_code.co_filename, frame.f_lineno)


@_reads_source
def _is_compared(file: str, line: int) -> bool:
    if not (around := _around(file, line)):
        return False
    statement = around[-1]
    conditions = (each.test for each in around if isinstance(each, ast.If | ast.While | ast.Assert))
    if any(line <= (each.end_lineno or 0) for each in conditions):
        return True
    functions = [node for node in around if isinstance(node, ast.FunctionDef)]
    scope = ast.walk(functions[-1]) if functions else iter(_nodes(file))
    tests = [node.test for node in scope if isinstance(node, ast.If | ast.While | ast.IfExp)]
    compared = {n.id for test in tests for n in ast.walk(test) if isinstance(n, ast.Name)}
    stored = (n for n in ast.walk(statement) if isinstance(getattr(n, "ctx", None), ast.Store))
    return any(ast.unparse(target).partition("[")[0] in compared for target in stored)
