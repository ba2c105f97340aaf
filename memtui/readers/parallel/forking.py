"""A `multiprocessing` context whose processes are seen to end even where SIGCHLD is ignored.

There the system reaps each child, and the standard library takes it to be alive for ever. A pool
whose worker has died then never stops asking it to quit.
"""

from multiprocessing.connection import wait
from multiprocessing.context import ForkContext, ForkProcess


class _Worker(ForkProcess):
    def is_alive(self) -> bool:
        return super().is_alive() and not wait([self.sentinel], timeout=0)


class Forking(ForkContext):
    Process = _Worker
