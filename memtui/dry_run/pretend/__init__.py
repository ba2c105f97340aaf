"""The pretend device, and all else that runs inside the script's process.

That interpreter may lack memtui's dependencies, so this package needs only torch and numpy.
"""

import os
import sys
import warnings
from traceback import format_exception
from typing import Any

from memtui.dry_run.mirror import detach_links_on_writing
from memtui.dry_run.pretend.native_functions import wrap_as_they_load
from memtui.dry_run.request import VARIABLE, Request
from memtui.recorder.endings import ScriptEnding
from memtui.recorder.patches import after_import


def start() -> None:
    """Begin once the script imports torch, whose environment variables it may yet set."""
    request, ending = Request.from_text(os.environ[VARIABLE]), ScriptEnding()
    detach_links_on_writing(request.mirror)
    wrap_as_they_load()

    def show_real_paths(*error: Any) -> None:
        sys.stderr.write("".join(format_exception(*error)).replace(request.mirror, ""))

    sys.excepthook, describe = show_real_paths, warnings.formatwarning
    warnings.formatwarning = lambda *a, **k: describe(*a, **k).replace(request.mirror, "")

    def begin() -> None:
        from memtui.dry_run.pretend.session import begin

        begin(request, ending)

    after_import("torch", begin)
