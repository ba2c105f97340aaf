"""One spike in a line of words. It is imported by the first key that asks for a spike."""

from memtui.analysis.memory.spikes import Spikes, makeup, shown_site
from memtui.analysis.selecting.selection import Selection
from memtui.model import units
from memtui.model.profile import Profile


def spike_words(profile: Profile, device: str | None, found: Spikes, at: int) -> str:
    """As in "spike 3 of 8: +12 MiB, 75% from train.py:16 step"."""
    memory = profile.timeline(device)
    assert memory is not None
    rise = int(memory.allocated[found.top[at]] - memory.allocated[found.trough[at]])
    words = f"spike {at + 1:,} of {len(found.top):,}: +{units.size(rise)}"
    one = Spikes(found.top[at : at + 1], found.trough[at : at + 1])
    born, held, block = (int(part[0]) for part in makeup(profile, Selection(device), one))
    if block < 0:
        return words
    return f"{words}, {held / max(1, born):.0%} from {shown_site(profile, memory, block)}"
