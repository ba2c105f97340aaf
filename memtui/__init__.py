"""memtui explores deep-learning memory and operator profiles.

`load(path)` gives the commands' results to a notebook, as rows that `pandas.DataFrame`
accepts. The names in `__all__` are public; every submodule is internal.
"""

from typing import TYPE_CHECKING

from memtui.version import __version__

if TYPE_CHECKING:
    from memtui.api import Error, Profile, check, fit, load, ranks
    from memtui.recorder import record

__all__ = ["Error", "Profile", "__version__", "check", "fit", "load", "ranks", "record"]


def __getattr__(name: str) -> object:
    """Import numpy only once it is needed, so that `memtui --help` is instant."""
    if name not in __all__:
        raise AttributeError(f"module 'memtui' has no attribute {name!r}")
    if name == "record":
        from memtui.recorder import record

        return record
    from memtui import api

    return getattr(api, name)
