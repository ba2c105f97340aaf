"""The table of live blocks."""

import numpy as np

from memtui.analysis.categories.block_modules import MATCHING_NOTE, block_modules
from memtui.analysis.memory.live import INFERENCE_NOTE, NO_BLOCKS, holdings, why_no_blocks
from memtui.analysis.memory.places import held_modules, module_leads
from memtui.analysis.naming.kernels import short_kernel_names
from memtui.analysis.naming.modules import modules
from memtui.analysis.naming.sites import frame_labels, operator_frames, site_frames
from memtui.analysis.selecting.selection import Selection
from memtui.analysis.table import Column, Labels, Lazy, Table, Unit
from memtui.model.columns import UNKNOWN, Indexes, Ints, ints, take
from memtui.model.memory import Axis, Category
from memtui.model.profile import Profile
from memtui.model.stacks import is_attributed


def tensors(profile: Profile, selection: Selection) -> Table:
    """The blocks live at the cursor, largest first."""
    memory, held = profile.timeline(selection.device), holdings(profile, selection)
    blocks = (memory and memory.blocks) or NO_BLOCKS
    labels, site = frame_labels(profile), site_frames(profile)[held.stack]

    def of_block(column: Ints | None) -> Ints | None:
        if column is None:
            return None
        return np.where(held.block < 0, UNKNOWN, take(column, held.block).astype(np.int64))

    tensor = take(ints() if blocks.tensor is None else blocks.tensor, held.block)
    used, which = np.unique(tensor, return_inverse=True)

    def of_tensor(field: str) -> list[object]:
        return [None if at < 0 else getattr(blocks.tensors[at], field) for at in used.tolist()]

    # A block goes by its tensor's name, else by the operator that made it.
    own_names = of_tensor("name")
    name = np.where(held.block < 0, site, operator_frames(profile)[held.stack])
    name = np.where(np.array(list(map(bool, own_names)), bool)[which], len(labels) + which, name)
    born, freed = of_block(blocks.born), of_block(blocks.freed)
    if memory is not None and freed is not None:
        freed[freed == len(memory)] = UNKNOWN
    over_time = memory is not None and memory.axis != Axis.INSTANT
    category = ints() if memory is None else held.categories(profile, memory)
    inferred = np.zeros(0, bool) if memory is None else held.inferred(profile, memory)
    has_inferred = bool(inferred.any())
    names = Labels(name, [*labels, *own_names], [*short_kernel_names(profile), *own_names])
    module = ints() if memory is None else held_modules(profile, memory, held)
    is_led = module_leads(profile, held.stack, module)
    leads = bool(2 * held.size[is_led].sum() > held.size[is_led | is_attributed(held.stack)].sum())
    matched = np.zeros(0, bool)
    if memory is not None:
        matched = take(block_modules(profile, memory).is_matched, held.block, False)
    columns = (
        Column("bytes", "Size", Unit.BYTES, held.size),
        Column("born", "Born", Unit.INDEX, born, over_time, worth=-1),
        Column("freed", "Freed", Unit.INDEX, freed, over_time, worth=-1),
        Column("count", "Count", Unit.COUNT, of_block(blocks.count)),
        Column("address", "Address", Unit.ADDRESS, of_block(blocks.address), shown=False),
        Column(
            "category",
            "Category",
            Unit.TEXT,
            Labels(category, [c.label for c in Category]),
            worth=2,
        ),
        Column("name", "Name", Unit.TEXT, names),
        Column("shape", "Shape", Unit.SHAPES, Labels(which, of_tensor("shape")), worth=3),
        Column("dtype", "Dtype", Unit.TEXT, Labels(which, of_tensor("dtype"))),
        Column("format", "Format", Unit.TEXT, Labels(which, of_tensor("format"))),
        Column(
            "site",
            "Site",
            Unit.TEXT,
            Labels(site, labels),
            place=2 * leads,
            worth=0 if leads else 4,
        ),
        Column(
            "inferred", "Inferred", Unit.FLAG, inferred.astype(np.int64), has_inferred, worth=-1
        ),
        Column("holder", "Holder", Unit.TEXT, Labels(which, of_tensor("holder")), place=3, worth=1),
        Column(
            "module", "Module", Unit.TEXT, _module_paths(profile, module), worth=4 if leads else 0
        ),
        Column("stream", "Stream", Unit.INDEX, of_block(blocks.stream), shown=False),
        Column("life_long", "Lifetime", Unit.TEXT, Labels(which, of_tensor("life_long"))),
        Column(
            "compile_context",
            "Compiled in",
            Unit.TEXT,
            Labels(which, of_tensor("compile_context")),
            shown=False,
        ),
        Column(
            "user_metadata",
            "Metadata",
            Unit.TEXT,
            Labels(which, of_tensor("user_metadata")),
            shown=False,
        ),
        Column("module_inferred", "Module inferred", Unit.FLAG, matched.astype(np.int64), False),
    )
    links = {"block": held.block, "stack": held.stack, "is_led": is_led}
    notes = (*why_no_blocks(profile, memory), *[INFERENCE_NOTE] * has_inferred)
    notes += (MATCHING_NOTE,) * bool(matched.any())
    table = Table(columns, np.arange(len(held.size)), notes, links=links)
    return table.sorted("bytes")


def _module_paths(profile: Profile, module: Indexes) -> Labels:
    found = modules(profile)
    index, count = np.where(found.is_module[module], module, -1), len(found.tree)
    return Labels(index, Lazy(found.path, count), Lazy(found.brief, count))
