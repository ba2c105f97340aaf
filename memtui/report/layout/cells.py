"""One value as people read it."""

from typing import Any

from memtui.analysis.table import Unit
from memtui.model import units

NOT_KNOWN = "-"


def cell(value: Any, unit: Unit) -> str:
    if value is None:
        return NOT_KNOWN if unit.is_number else ""
    match unit:
        case Unit.BYTES:
            return units.size(value)
        case Unit.SIGNED_BYTES:
            return units.signed_size(value)
        case Unit.NS:
            return units.duration(value)
        case Unit.SIGNED_NS:
            return ("+" if value > 0 else "") + units.duration(value)
        case Unit.COUNT:
            return f"{value:,.1f}" if isinstance(value, float) else f"{value:,}"
        case Unit.ADDRESS:
            return f"{value:#x}"
        case Unit.SHARE:
            return f"{100 * value:.{0 if abs(value) >= 0.0995 or not value else 1}f}"
        case Unit.FLOP | Unit.FLOP_RATE:
            return units.metric(value)
        case Unit.BYTE_RATE:
            return f"{units.size(value)}/s"
        case Unit.FLAG:
            return "yes" if value else "no"
        case Unit.SHAPES if not isinstance(value, str):  # else it is already in its brief form
            return shapes(value)
        case Unit.LIST:
            return ", ".join(str(item) for item in value if item not in (None, ""))
    return str(value)


def shapes(value: Any) -> str:
    """One shape, or a shape per argument. Arguments that are not tensors are left out."""
    if all(isinstance(size, int) for size in value):
        return _shape(value)
    return " ".join(_shape(each) for each in value if each)


def _shape(value: Any) -> str:
    if isinstance(value, (tuple, list)):
        return f"[{','.join(map(_shape, value))}]"
    return "?" if value is None else str(value)


def bar(share: float | None, width: int) -> str:
    halves = round(min(1.0, abs(share or 0.0)) * width * 2)
    return ("━" * (halves // 2) + "╸" * (halves % 2)).ljust(width)
