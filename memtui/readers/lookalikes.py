"""Files that are easily taken for a profile: what each is, and what to do instead."""

import re
from enum import Enum

from memtui.readers.source import Source


class Lookalike(Enum):
    LFS_POINTER = "it is a Git LFS pointer, not the file itself; fetch that with `git lfs pull`"
    ASCEND_DATABASE = (
        "it is the database export of Ascend's profiler, which memtui does not read; export with"
        " export_type=ExportType.Text, and open the folder ASCEND_PROFILER_OUTPUT"
    )
    DATABASE = (
        "it is an SQLite database, which memtui does not read;"
        " if Ascend's profiler wrote it, export with export_type=ExportType.Text"
    )
    EXECUTION_TRACE = (
        "it is a PyTorch execution trace from ExecutionTraceObserver, which has no times or"
        " allocations; save the profiler's trace with export_chrome_trace"
    )


_LFS_POINTER = re.compile(rb"version https://(?:git-lfs|hawser)\.github\.com/spec/v\d")
_ASCEND_NAME = re.compile(r"(?:ascend_(?:pytorch|mindspore)_profiler|msprof).*\.db")
_ASCEND_TABLE = re.compile(rb"CREATE TABLE \W?(?:NPU_INFO|CANN_API|NPU_OP_MEM|PYTORCH_API)")
_PLAIN_FIELDS = rb'(?:"\w+"\s*:\s*(?:"[^"]*"|[\d.]+)\s*,\s*){0,20}'
_NODES = re.compile(rb"\s*\{\s*" + _PLAIN_FIELDS + rb'"nodes"\s*:\s*\[')
_EXECUTION_SIGN = re.compile(rb'"schema"\s*:\s*"\d|\[pytorch\|profiler\|execution_')


def recognise(source: Source) -> Lookalike | None:
    head = source.head
    if _LFS_POINTER.match(head):
        return Lookalike.LFS_POINTER
    if head.startswith(b"SQLite format 3\0"):
        is_ascends = _ASCEND_NAME.match(source.path.name) or _ASCEND_TABLE.search(head)
        return Lookalike.ASCEND_DATABASE if is_ascends else Lookalike.DATABASE
    if _NODES.match(head) and _EXECUTION_SIGN.search(head) and b'"traceEvents"' not in head:
        return Lookalike.EXECUTION_TRACE
    return None
