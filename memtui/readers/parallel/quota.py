"""A container's CPU quota, which its affinity mask does not show."""

import math
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")


def cores() -> int | None:
    """The tightest quota of our control group and those above it, rounded up; None for none."""
    try:
        quotas = [quota for group in _groups() if (quota := _quota(group))]
    except (OSError, ValueError):
        return None
    return math.ceil(min(quotas)) if quotas else None


def _groups() -> Iterator[Path]:
    """The folders of those groups, in versions 1 and 2."""
    own = {}
    for line in (_PROCESS / "cgroup").read_text(errors="replace").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            own["cgroup2"] = PurePosixPath(group)
        elif "cpu" in controllers.split(","):
            own["cgroup"] = PurePosixPath(group)
    for line in (_PROCESS / "mountinfo").read_text(errors="replace").splitlines():
        mount, _, system = line.partition(" - ")
        if (path := own.get(system.partition(" ")[0])) is None:
            continue
        root, folder = map(_unescaped, mount.split()[3:5])
        # A container may be shown its own group alone, under a name that is not the host's.
        below = path.relative_to(root) if path.is_relative_to(root) else PurePosixPath()
        yield from (Path(folder, each) for each in (below, *below.parents))


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), path)


def _quota(group: Path) -> float | None:
    for names in (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")):
        try:
            allowed, period = " ".join((group / name).read_text() for name in names).split()
            return int(allowed) / int(period) if allowed.isdecimal() else None  # "max", or -1
        except (OSError, ValueError, ZeroDivisionError):
            continue
    return None
