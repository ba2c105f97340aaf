"""A snapshot's tracebacks as stacks. They mix Python and C++ frames, innermost first."""

import re
from functools import lru_cache
from typing import Any

import numpy as np

from memtui.model.columns import Indexes
from memtui.model.frames import Frame, Kind, Origin, Phase, Role
from memtui.model.stacks import NO_STACK, StackBuilder
from memtui.readers.formats.pytorch import names
from memtui.readers.formats.pytorch.functions import python_frame

_COMPILED_FILE = re.compile(r"(?:^|^\?\?|\.(?:c|cc|cpp|cxx|cu|cuh|h|hpp|tcc|o|S|so[\d.]*))$")
_PYTHON_NAME = re.compile(r"[\w.<>]+")
_OPERATOR = re.compile(r"at::_ops::(\w+)::call\b")
_OVERLOAD = re.compile(
    r"_(?:[A-Z]\w*|(?:dim|dtype|int|out|other|self|vec|device|memory_format|low|start)(?:_\w+)?)$"
)
_BACKWARD_STEP = re.compile(
    r"torch::autograd::(?:(?:generated::)?(?:CppNode<)?([\w:]+)>?::apply\("
    r"|(InputBuffer::add|validate_outputs)\w*\()"
)
# The unwinder, the interpreter, libc's start-up and the dispatcher: the same in every stack.
_NOISE_NAME = re.compile(
    r"unwind::|CapturedTraceback::gather|gather_with_cpp|^_?Py[A-Za-z]*_|^_start$|^__libc_|^_*clone3?$"
    r"|^start_thread|^pthread_|execute_native_thread|c10::impl::|c10::Dispatcher::|::redispatch\("
    r"|cfunction_|^method_vectorcall|^slot_tp_|^pymain_|^pyrun_|^run_(?:mod|eval_code)"
)
_NOISE_FILE = re.compile(
    r"/(?:Objects|Python|Modules|Include)/|Register\w+\.cpp|Boxing|TypeDefault"
)


@lru_cache(1 << 16)
def _frame(file: str, line: int, name: str) -> Frame | None:
    if file == "none":  # converted from a profiler run, which keeps the place in the name
        is_frame = name.startswith(("<", "nn.Module: ")) or "): " in name
        return names.stack_frame(name) if is_frame else names.operator_frame(name)
    if not _COMPILED_FILE.search(file) and (file.endswith(".py") or _PYTHON_NAME.fullmatch(name)):
        return python_frame(file, line, name)
    if found := _OPERATOR.match(name):
        return names.operator_frame(f"aten::{_OVERLOAD.sub('', found[1])}")
    if found := _BACKWARD_STEP.match(name):
        return names.operator_frame(found[1] or found[2])._replace(phase=Phase.BACKWARD)
    if name.startswith("torch::autograd::Engine::evaluate_function"):
        return Frame("backward", Kind.ANNOTATION, phase=Phase.BACKWARD)
    if _NOISE_NAME.search(name) or _NOISE_FILE.search(file):
        return None
    path = f"{file}:{line}" if line and file not in ("", "??") else ""
    role = Role.COMMUNICATION if name.startswith("c10d::Reducer::initialize_buckets") else Role.NONE
    return Frame(name or "??", Kind.NATIVE, path, origin=Origin.FRAMEWORK, role=role)


def stacks_of(tracebacks: list[Any], builder: StackBuilder) -> Indexes:
    """Frames are shared through the pickle's memo, and whole stacks repeat, so both go by identity.

    That is sound only while they are all alive, so nothing is remembered from call to call.
    """
    stacks: dict[tuple[int, ...], int] = {(): NO_STACK}
    numbers: dict[int, int] = {}

    def number(raw: dict[str, Any]) -> int:
        if id(raw) not in numbers:
            frame = _frame(
                text(raw.get("filename")), int(raw.get("line") or 0), text(raw.get("name"))
            )
            numbers[id(raw)] = -1 if frame is None else builder.frame(frame)
        return numbers[id(raw)]

    def stack(frames: Any) -> int:
        key = tuple(map(id, frames or ()))
        if (found := stacks.get(key)) is None:
            kept = (each for each in map(number, reversed(frames)) if each >= 0)
            found = stacks[key] = builder.trie.add(kept) or NO_STACK
        return found

    return np.fromiter(map(stack, tracebacks), np.int32, len(tracebacks))


def text(value: Any) -> str:
    return value if isinstance(value, str) else ""
