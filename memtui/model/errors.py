"""The errors that users see."""

from memtui.model.text import clean


class Error(Exception):
    """Unreadable input or a request it cannot answer. The message is one printable line."""

    def __init__(self, message: str) -> None:
        super().__init__(clean(message))


class Unreadable(Error):
    """Raised by a reader with the cause alone; the loader adds the file's name."""


class Unrecognised(Error):
    """The file is in none of the formats that memtui reads."""
