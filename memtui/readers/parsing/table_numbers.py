"""Numbers in table cells, as producers and spreadsheets write them. Nothing is guessed."""

import re
from decimal import Decimal
from unicodedata import normalize

from memtui.model.columns import UNKNOWN

_MISSING = frozenset(["", "n/a", "na", "#n/a", "nan", "none", "null", "-"])
_SPACERS = re.compile(r"[\s'’_]")
_PLAIN = re.compile(r"[-+]?(\d{0,24})\.?(\d{0,40})(?:e([-+]?\d{1,2}))?")
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(?:\{mark}\d{{3}})+") for mark in ".,"}
_OTHER_MARK = {".": ",", ",": "."}


class BadNumber(ValueError):
    """Its message completes the sentence "the cell ..."."""


def decimal_mark(cell: str) -> str | None:
    """The decimal mark that a cell proves the file to use, if it proves one."""
    text = _SPACERS.sub("", cell)
    marks = [mark for mark in text if mark in ".,"]
    if not marks or not text.lstrip("+-")[:1].isdecimal():
        return None
    if len(marks) > 1:
        return marks[-1] if marks[0] != marks[-1] else _OTHER_MARK[marks[0]]
    return None if _GROUPED[marks[0]].fullmatch(text) else marks[0]


def parse(cell: str, scale: int, mark: str | None, whole: bool) -> int:
    """The cell times `scale`, rounded, or `UNKNOWN` if it is blank.

    `mark` is the file's decimal mark if known. In a `whole` column, 1.234 can only be grouped.
    """
    if cell.isdecimal() and len(cell) < 16:
        return min(int(cell) * scale, 2**63 - 1)
    text = _SPACERS.sub("", normalize("NFKC", cell).lower().replace("−", "-")).strip('="')
    if text in _MISSING:
        return UNKNOWN
    if text.startswith("0x") and whole:
        try:
            return (int(text, 16) + 2**63) % 2**64 - 2**63
        except ValueError:
            raise BadNumber("is not a number") from None
    mark = decimal_mark(text) or mark
    grouped = next((each for each in ".," if _GROUPED[each].fullmatch(text)), None)
    if grouped and whole:
        mark = _OTHER_MARK[grouped]
    elif grouped and mark is None:
        raise BadNumber("could have a decimal mark or a thousands mark; save it without grouping")
    mark = mark or "."
    found = _PLAIN.fullmatch(text := text.replace(_OTHER_MARK[mark], "").replace(mark, "."))
    if not found or not (found[1] or found[2]):
        raise BadNumber("is not a number")
    value = Decimal(text) * scale
    if abs(value) >= 9 * 10**18:  # "never", whether exact or as a spreadsheet rounds it
        return 2**63 - 1
    if found[3] and int(found[3]) - len(found[2]) > (0 if whole else 1) and len(found[2]) < 14:
        raise BadNumber("has lost digits to a spreadsheet's scientific notation; use the original")
    if whole and value != int(value):
        raise BadNumber("is not a whole number")
    return round(value)
