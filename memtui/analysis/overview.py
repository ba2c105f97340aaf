"""The explorer's first two lines.

For a small file they are worked out by the process that reads it, while the explorer is still
importing Textual. So the analyses are imported inside the function: the explorer may never need them.
"""

from typing import NamedTuple

from memtui.analysis.findings.finding import Finding
from memtui.analysis.memo import remembered_across_processes
from memtui.model.profile import Profile


class Overview(NamedTuple):
    peak: str = ""
    findings: tuple[Finding, ...] = ()
    highlight: str = ""
    growth: str = ""
    is_sound: bool = False
    """Memory was shown not to grow."""


@remembered_across_processes
def overview(profile: Profile, device: str | None) -> Overview:
    from memtui.analysis.findings.detectors import findings
    from memtui.analysis.findings.leaks import in_brief
    from memtui.analysis.summary import highlight, peak_sentence

    memory = profile.timeline(device)
    peak = "" if memory is None else peak_sentence(profile, memory)
    return Overview(peak, findings(profile), highlight(profile, device), *in_brief(profile, device))
