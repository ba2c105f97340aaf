"""Worker processes that never hang their parent and never outlive it."""

import os
import pickle
import signal
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

from memtui.model.errors import Error
from memtui.readers.parallel import quota

Task = TypeVar("Task")
Result = TypeVar("Result")

MAX_WORKERS = 16
"""One process feeds the others and merges their results; more would wait for it."""

_work: Callable[[Any], Any]


def permitted_cores() -> int:
    """`MEMTUI_WORKERS` if set, else the cores in this process's affinity mask and CPU quota."""
    if (chosen := os.environ.get("MEMTUI_WORKERS", "")).isdecimal():
        return max(1, int(chosen))
    if sys.platform == "linux":
        return min(len(os.sched_getaffinity(0)), quota.cores() or MAX_WORKERS, MAX_WORKERS)
    return min(os.cpu_count() or 1, MAX_WORKERS)


def in_flight(workers: int) -> int:
    """The most tasks that are taken from the iterator before their results are handed over."""
    return workers + 2


def ordered_map(
    work: Callable[[Task], Result], tasks: Iterable[Task], workers: int
) -> Iterator[Result]:
    """`map`, on forked processes. Close the iterator to stop them at once.

    Forking lets workers share open files and memory with us, start in a millisecond, and
    not import the user's script again. `work` is inherited, so it need not be picklable.
    """
    if workers <= 1:
        yield from map(work, tasks)
        return
    import multiprocessing
    from concurrent.futures import Future, ProcessPoolExecutor
    from concurrent.futures.process import BrokenProcessPool

    from memtui.readers.parallel.forking import Forking

    if multiprocessing.current_process().daemon:  # such as a Dask worker: it may have no children
        yield from map(work, tasks)
        return
    pool = ProcessPoolExecutor(workers, Forking(), _start_worker, (work, os.getpid()))
    pending: deque[Future[Result]] = deque()
    failure = None
    try:
        try:
            for task in tasks:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore", DeprecationWarning)  # see `fork`
                    pending.append(pool.submit(_run, task))
                if len(pending) >= in_flight(workers):
                    yield pending.popleft().result()
        except Error as error:
            failure = error  # raised in its turn, after the results before it
        while pending:
            yield pending.popleft().result()
        if failure:
            raise failure
    except BrokenProcessPool:
        raise Error(
            "a worker process died, perhaps for lack of memory; MEMTUI_WORKERS=1 does without them"
        ) from None
    finally:
        _stop(pool)


def fork() -> int:
    with warnings.catch_warnings():
        # Python warns of forking with threads running; our children take none of their locks.
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


def in_background(work: Callable[[], Result]) -> Callable[[], Result]:
    """Start short work in a child process. Call what this returns to wait for the result."""
    readable, writable = os.pipe()
    if (child := fork()) == 0:
        try:
            become_worker()
            os.close(readable)
            with open(writable, "wb") as pipe:
                pickle.dump(work(), pipe, pickle.HIGHEST_PROTOCOL)
        finally:
            os._exit(0)
    os.close(writable)

    def wait() -> Result:
        try:
            with open(readable, "rb") as pipe:
                return pickle.load(pipe)
        except (EOFError, pickle.UnpicklingError):
            return work()  # it failed there; let it fail here, where the error can be raised
        finally:  # a process takes some milliseconds to end
            threading.Thread(target=_reap, args=(child,), daemon=True).start()

    return wait


def end(child: int) -> None:
    """Stop a child at once, and wait until its memory is free."""
    with suppress(ChildProcessError, ProcessLookupError):
        if os.waitpid(child, os.WNOHANG) == (0, 0):  # else its number may be another's by now
            os.kill(child, signal.SIGKILL)
            _reap(child)


def _reap(child: int) -> None:
    with suppress(ChildProcessError):  # where SIGCHLD is ignored, the system has done it
        os.waitpid(child, 0)


def _stop(pool: Any) -> None:
    """The executor has no public way to stop running work before Python 3.14."""
    for process in list((pool._processes or {}).values()):
        if process.is_alive():  # else its number may be another's by now
            process.kill()
    pool._result_queue._writer.close()  # so that a result which was half sent ends, not hangs
    pool.shutdown(cancel_futures=True)


def _start_worker(work: Callable[[Any], Any], parent: int) -> None:
    global _work
    _work = work
    become_worker()
    threading.Thread(target=_follow_parent, args=(parent,), daemon=True).start()


def become_worker() -> None:
    """Shed what a forked child must not share with its parent."""
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl+C does
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    sys.stdout = sys.stderr = None  # the explorer's redirections lead to its own event loop


def _follow_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _run(task: Any) -> Any:
    return _work(task)
