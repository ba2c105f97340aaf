"""Whose code a file is."""

import os
import sysconfig
from functools import cache

_OWN = os.path.dirname(os.path.abspath(__file__)) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = tuple(f"{os.sep}{name}{os.sep}" for name in ("site-packages", "dist-packages"))


def is_recorders(file: str) -> bool:
    return file.startswith(_OWN)


@cache
def is_users(file: str) -> bool:
    """A notebook's cell or a script on stdin counts; a frozen module of Python's does not."""
    if file.startswith((_OWN, _STANDARD, "<frozen", "<string>", "<eval_with_key")):
        return False
    return not any(folder in file for folder in _INSTALLED)


@cache
def is_torchs(file: str) -> bool:
    return not is_users(file) and f"{os.sep}torch{os.sep}" in file
