"""Which rank of a job a profile is from."""

import re

from memtui.model.profile import Profile

_RANK_IN_NAME = re.compile(r"(?:rank|worker)[-_]?(\d{1,9})(?!\d)", re.IGNORECASE)


def rank_in_name(file: str) -> int | None:
    found = _RANK_IN_NAME.findall(file)
    return int(found[-1]) if found else None


def rank_of(profile: Profile) -> int | None:
    return rank_in_name(profile.name) if profile.rank is None else profile.rank
