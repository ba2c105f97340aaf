"""The command line. The console script is `run`."""

from memtui.cli.main import run

__all__ = ["run"]
