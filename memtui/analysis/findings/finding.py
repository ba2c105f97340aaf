"""A diagnosis, with its evidence."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from memtui.analysis.selecting.selection import Focus


@dataclass(frozen=True, eq=False)
class Finding:
    kind: str
    device: str
    site: str | None
    headline: str
    """One line, with what matters most first: a narrow screen cuts off the end."""
    evidence: tuple[str, ...] = ()
    """Whole sentences."""
    fields: Mapping[str, Any] = field(default_factory=dict)
    """What this kind adds to its JSON."""
    point: int = 0
    """Where on the curve to look."""
    focus: Focus | None = None
    """The blocks concerned."""

    @property
    def text(self) -> str:
        return " ".join((f"{self.headline}.", *self.evidence))

    def as_dict(self) -> dict[str, Any]:
        own = {"kind": self.kind, "device": self.device, "site": self.site, "text": self.text}
        return {**own, **self.fields}
