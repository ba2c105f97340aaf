"""Where live memory is, in one phrase: the user's line, or the module if that line tells nothing.

With a library's model, the user's innermost line is the one that starts the training.
"""

from typing import NamedTuple

import numpy as np

from memtui.analysis.categories.block_modules import block_modules
from memtui.analysis.memo import remembered, remembered_across_processes
from memtui.analysis.memory.live import Holdings, holdings
from memtui.analysis.naming.code import having
from memtui.analysis.naming.kernels import short_kernel_names
from memtui.analysis.naming.modules import has_modules, modules
from memtui.analysis.naming.repeats import repeats
from memtui.analysis.naming.sites import site_frames
from memtui.analysis.selecting.selection import Selection
from memtui.analysis.table import Labels, Lazy
from memtui.model import forest
from memtui.model.columns import Indexes, Ints, Mask, sum_by, take
from memtui.model.frames import Origin, Role
from memtui.model.memory import MemoryTimeline
from memtui.model.profile import Profile
from memtui.model.stacks import ROOT, is_attributed


class Charges(NamedTuple):
    """Holdings by module. Weights with no blocks are one holding, and here a row per module."""

    holding: Indexes
    module: Indexes
    size: Ints


def held_modules(profile: Profile, memory: MemoryTimeline, held: Holdings) -> Indexes:
    """A node of `Modules.tree` for each holding."""
    of_block = take(block_modules(profile, memory).of_block, held.block)
    return np.where(held.block < 0, modules(profile).of_stack[held.stack], of_block)


def charges(profile: Profile, memory: MemoryTimeline, held: Holdings) -> Charges:
    """They add up to the holdings."""
    parts = [
        Charges(np.arange(len(held.size)), held_modules(profile, memory, held), held.size.copy())
    ]
    for row, rest in enumerate(held.rest, len(held.size) - len(held.rest)):
        if (shares := rest.shares) is not None:
            parts[0].size[row] -= shares.size.sum()
            parts.append(Charges(np.full(len(shares.size), row), *shares))
    holding, module, size = map(np.concatenate, zip(*parts))
    is_kept = (size != 0) | (held.block[holding] >= 0)
    return Charges(holding[is_kept], module[is_kept], size[is_kept])


def module_leads(profile: Profile, stack: Indexes, module: Indexes) -> Mask:
    """A line tells enough if it is in the module's own code, or calls the module from another."""
    found = modules(profile)
    around = found.of_stack[profile.stacks.site[stack]]
    tells = found.is_module[around] & ((module == around) | (found.tree.parent[module] == around))
    leads: Mask = found.is_module[module] & ~tells
    return leads


def places(profile: Profile, stack: Indexes, module: Indexes) -> Labels:
    """The place of each of some blocks. All that is in repeated layers has one place."""
    found, sites = modules(profile), short_kernel_names(profile)
    layers, layer_of = repeats(found.tree), _outermost_layers(profile)

    def label(place: int) -> str:
        if (node := place - len(sites)) < 0:
            return sites[place]
        if (run := int(layers.of_node[node])) >= 0:
            return layers.label(run)
        has_parts = (found.tree.parent == node).any()
        return f"{found.brief(node)} itself" if has_parts else found.brief(node)

    leads = module_leads(profile, stack, module)
    index = np.where(leads, len(sites) + layer_of[module], site_frames(profile)[stack])
    return Labels(index, Lazy(label, len(sites) + len(found.tree)))


@remembered
def _outermost_layers(profile: Profile) -> Indexes:
    """For each module, the first layer of the outermost run around it, or else itself."""
    tree = modules(profile).tree
    layers = repeats(tree)
    run = take(layers.of_node, forest.outermost(tree.parent, layers.of_node >= 0))
    return np.where(run < 0, np.arange(len(tree)), take(layers.first, run))


def largest_places(
    profile: Profile, memory: MemoryTimeline, held: Holdings, count: int = 3
) -> list[tuple[str, int, Indexes]]:
    """Each with its bytes and its holdings, the largest first. A remainder is no place."""
    holding, module, size = charges(profile, memory, held)
    is_known = is_attributed(held.stack[holding]) | modules(profile).is_module[module]
    holding, size = holding[is_known], size[is_known]
    place = places(profile, held.stack[holding], module[is_known])
    totals = sum_by(place.index, size, len(place.values))
    largest = np.argsort(-totals, kind="stable")[:count].tolist()
    return [
        (place.values[at], int(totals[at]), holding[place.index == at])
        for at in largest
        if totals[at] > 0
    ]


@remembered_across_processes
def is_library_model(profile: Profile, device: str | None) -> bool:
    """Whether modules say more of the peak than stacks do.

    They do if the model is mostly a library's, unless most of the peak was made outside it.
    """
    memory, stacks = profile.timeline(device), profile.stacks
    is_library = having(stacks, Role.MODEL) & stacks.where(lambda f: f.origin == Origin.LIBRARY)
    if memory is None or memory.blocks is None or not is_library.any() or not has_modules(profile):
        return False
    module = modules(profile).of_stack
    made = sum_by(memory.blocks.stack, memory.blocks.size, len(stacks))
    in_model = forest.under(stacks.parent, having(stacks, Role.MODEL))
    is_far = forest.under(stacks.parent, is_library)
    is_far &= module_leads(profile, np.arange(len(stacks)), module)
    if 2 * made[is_far].sum() <= made[in_model].sum():
        return False
    _, module, size = charges(profile, memory, holdings(profile, Selection(device, memory.peak)))
    is_elsewhere = module == modules(profile).of_stack[ROOT]
    return bool(size[modules(profile).is_module[module]].sum() > size[is_elsewhere].sum())
