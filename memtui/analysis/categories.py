"""What each block is for."""

import numpy as np

from memtui.analysis.memo import remembered
from memtui.model.columns import Ints
from memtui.model.memory import Category
from memtui.model.profile import Profile
from memtui.model.stacks import BEFORE_RECORDING


@remembered
def block_categories(profile: Profile, device: str) -> Ints:
    line = profile.timeline(device)
    assert line is not None and line.blocks is not None
    old = line.blocks.stack == BEFORE_RECORDING
    return np.where(old, Category.BEFORE_RECORDING, Category.UNKNOWN)
