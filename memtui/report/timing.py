"""What follows the table of `memtui time` in text: each large loss, its stack and its remedy."""

from collections.abc import Iterator

from memtui.analysis.timing.causes import Cause, advice
from memtui.analysis.timing.losses import NOTABLE_SHARE, Loss, losses
from memtui.analysis.timing.split import Stretch
from memtui.model import units
from memtui.model.frames import Kind, Origin
from memtui.model.profile import Profile
from memtui.report.layout.lines import Line, shorten, wrapped

_WIDTH = 100
_INDENT = " " * 17
_MOST_FRAMES = 4


def loss_lines(
    profile: Profile, device: str, stretch: Stretch, width: int | None
) -> Iterator[Line]:
    """Shares are of the span, which the lead-in is no part of."""
    span, width = stretch[1] - stretch[0], width or _WIDTH
    found = losses(profile, device, stretch) if span else []
    if found:
        yield from ([], [(f"Where {device} computed nothing", "")])
    for loss in found:
        share = "" if loss.cause == Cause.LEAD_IN else f"{loss.lost_ns / span:.1%}"
        bound = " (an upper bound)" if loss.cause == Cause.SYNC else ""
        yield [(f" {units.duration(loss.lost_ns):>7}  {share:>5}  {loss.kind}{bound}", "")]
        if loss.lost_ns >= NOTABLE_SHARE * span:
            if loss.site:
                yield from wrapped(_where(profile, loss, width), width, indent=_INDENT)
            yield from wrapped(advice(profile, loss.root), width, indent=_INDENT)


def _where(profile: Profile, loss: Loss, width: int) -> str:
    """The user's own frames, or in a file without them, the labels around the site."""
    frames = profile.stacks.unwind(loss.stack)
    own = [each.label for each in frames if each.kind == Kind.PYTHON and each.origin == Origin.USER]
    labels = [each.label for each in frames if each.kind == Kind.ANNOTATION]
    path = own or list(dict.fromkeys([*labels, loss.site or ""]))
    text = " › ".join(shorten(label, width - 30) for label in path[-_MOST_FRAMES:])
    return f"{units.percent(loss.site_ns / loss.lost_ns)} in {text}"
