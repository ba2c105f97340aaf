"""Fonts for a plot's text, which may be in any script."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_ONLY_BOXES = ("Last Resort", "LastResort", ".LastResort", "Adobe Blank")
"""These claim every character, and draw a placeholder for it."""


@contextmanager
def font_warnings_hidden() -> Iterator[None]:
    """Matplotlib warns once for each character that it lacks. `choose_fonts` says it in a note."""
    logger = logging.getLogger("matplotlib.font_manager")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
            yield
    finally:
        logger.setLevel(level)


def choose_fonts(text: Any) -> list[str]:
    """Give a matplotlib `Text` the installed fonts that its characters need. Returns the notes."""
    from matplotlib import font_manager

    own_file = font_manager.findfont(text.get_fontproperties())
    missing, families = _lacking(own_file, set(text.get_text())), list(text.get_fontfamily())
    upright = (font for font in font_manager.fontManager.ttflist if font.style == "normal")
    for font in sorted(upright, key=lambda font: (font.weight != 400, font.name)):
        if missing and not font.name.startswith(_ONLY_BOXES):
            if (rest := _lacking(font.fname, missing)) != missing:
                families.append(font.name)
            missing = rest
    text.set_fontfamily(families)
    if not missing:
        return []
    return [
        f"No font that matplotlib knows has {''.join(sorted(missing)[:8])}, so the title shows boxes."
        " Install one that has, such as a Noto font, and delete matplotlib's font cache."
    ]


def _lacking(file: str, characters: set[str]) -> set[str]:
    from matplotlib import font_manager

    try:
        font = font_manager.get_font(file)
    except (OSError, RuntimeError):  # it was uninstalled since it was listed, or is damaged
        return characters
    return {each for each in characters if not font.get_char_index(ord(each))}
