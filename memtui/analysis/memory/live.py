"""What holds the memory at one point. The tree, the tensor list and the categories all start here."""

from typing import NamedTuple

import numpy as np

from memtui.analysis.categories.blocks import block_categories, older_level
from memtui.analysis.memo import remembered
from memtui.analysis.naming.modules import modules
from memtui.analysis.naming.sites import frame_labels, operator_frames, site_frames
from memtui.analysis.selecting.masks import keep_blocks, keeps_rest
from memtui.analysis.selecting.selection import Selection
from memtui.analysis.table import Column, Labels, Lazy, Table, Unit
from memtui.model.columns import UNKNOWN, Ints, Mask, ints, sum_by, take
from memtui.model.frames import Kind
from memtui.model.memory import Axis, Blocks, Category, MemoryTimeline
from memtui.model.profile import Profile
from memtui.model.stacks import BEFORE_RECORDING, STATIC, UNATTRIBUTED

_NO_BLOCKS = Blocks(ints(), ints(), ints(), ints())
INFERENCE_NOTE = (
    "Categories of memory from before the recording are inferred from the sizes of the gradients."
)


class Rest(NamedTuple):
    """Memory with no block behind it."""

    stack: int
    category: Category
    size: int


class Holdings(NamedTuple):
    """A row per live block, then a row per `Rest`. Unfiltered, the sizes add up to the curve."""

    block: Ints
    """-1 on the rows with no block."""
    stack: Ints
    size: Ints
    rest: tuple[Rest, ...] = ()

    def categories(self, profile: Profile, memory: MemoryTimeline) -> Ints:
        rest = ints(part.category for part in self.rest)
        if memory.blocks is None:
            return rest
        return np.append(block_categories(profile, memory)[self.block[self.block >= 0]], rest)

    def inferred(self, profile: Profile, memory: MemoryTimeline) -> Mask:
        """The rows that are older than the recording, and have a category that the file lacks."""
        category = self.categories(profile, memory)
        inferred: Mask = (self.stack == BEFORE_RECORDING) & (category != Category.BEFORE_RECORDING)
        if memory.blocks is not None and memory.blocks.category is not None:
            inferred &= take(memory.blocks.category, self.block, 0) == Category.UNKNOWN
        return inferred


def split_older(profile: Profile, memory: MemoryTimeline, older: Ints) -> dict[Category, Ints]:
    """Levels of older memory with no blocks, by category. What was not inferred is freed first."""
    inferred = older_level(profile, memory)
    parameter = np.minimum(older, inferred.parameter)
    state = np.minimum(older - parameter, inferred.optimizer_state)
    return {
        Category.PARAMETER: parameter,
        Category.OPTIMIZER_STATE: state,
        Category.BEFORE_RECORDING: older - parameter - state,
    }


def rest_at(profile: Profile, memory: MemoryTimeline, point: int, in_blocks: int) -> list[Rest]:
    """What the curve holds at a point beyond the bytes in live blocks."""

    def unexplained(at: int, in_blocks: int) -> int:
        in_layers = sum(int(layer.level[at]) for layer in memory.layers)
        return int(memory.allocated[at]) - in_blocks - in_layers - (memory.static_bytes or 0)

    left = unexplained(point, in_blocks)
    older = 0
    if memory.has_start:
        older = max(0, min(left, unexplained(0, memory.starting_block_bytes)))
    rest = [Rest(layer.stack, layer.category, int(layer.level[point])) for layer in memory.layers]
    rest.append(Rest(STATIC, Category.STATIC, memory.static_bytes or 0))
    if older:
        parts = split_older(profile, memory, ints([older])).items()
        rest += [Rest(BEFORE_RECORDING, category, int(size[0])) for category, size in parts]
    rest.append(Rest(UNATTRIBUTED, Category.UNKNOWN, left - older))
    return [part for part in rest if part.size]


@remembered
def _live_at(blocks: Blocks, point: int) -> Ints:
    """Every pane asks, and it takes a pass over all blocks."""
    return blocks.live_at(point)


def holdings(profile: Profile, selection: Selection) -> Holdings:
    memory = profile.timeline(selection.device)
    if memory is None or memory.stand_in:
        return Holdings(ints(), ints(), ints())
    blocks = memory.blocks or _NO_BLOCKS
    live = _live_at(blocks, selection.cursor)
    rest = rest_at(profile, memory, selection.cursor, int(blocks.size[live].sum()))
    rest = [part for part in rest if keeps_rest(profile, selection, *part)]
    if len(live) and (kept := keep_blocks(profile, selection, memory, live)) is not None:
        live = live[kept]
    return Holdings(
        np.append(live, np.full(len(rest), -1)),
        np.append(blocks.stack[live], ints(part.stack for part in rest)),
        np.append(blocks.size[live], ints(part.size for part in rest)),
        tuple(rest),
    )


def why_no_blocks(profile: Profile, memory: MemoryTimeline | None) -> tuple[str, ...]:
    """A note for a view of live memory, if the file cannot fill it."""
    if memory is None:
        return (f"This file holds no memory events. {profile.hints.memory}".strip(),)
    if memory.stand_in:
        return (f"The file gives only the {memory.stand_in} memory of {memory.device}.",)
    if memory.blocks is None and not memory.layers:
        return (
            "This file has no addresses or lifetimes, so its memory cannot be traced to blocks.",
        )
    return ()


def tensors(profile: Profile, selection: Selection) -> Table:
    """The blocks live at the cursor, largest first."""
    memory, held = profile.timeline(selection.device), holdings(profile, selection)
    blocks = (memory and memory.blocks) or _NO_BLOCKS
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
    columns = (
        Column("bytes", "Size", Unit.BYTES, held.size),
        Column("born", "Born", Unit.INDEX, born, over_time),
        Column("freed", "Freed", Unit.INDEX, freed, over_time),
        Column("count", "Count", Unit.COUNT, of_block(blocks.count)),
        Column("address", "Address", Unit.ADDRESS, of_block(blocks.address), shown=False),
        Column("category", "Category", Unit.TEXT, Labels(category, [c.label for c in Category])),
        Column("name", "Name", Unit.TEXT, Labels(name, [*labels, *own_names])),
        Column("shape", "Shape", Unit.SHAPES, Labels(which, of_tensor("shape"))),
        Column("dtype", "Dtype", Unit.TEXT, Labels(which, of_tensor("dtype"))),
        Column("format", "Format", Unit.TEXT, Labels(which, of_tensor("format"))),
        Column("site", "Site", Unit.TEXT, Labels(site, labels)),
        Column("inferred", "Inferred", Unit.FLAG, inferred.astype(np.int64), has_inferred),
        Column("holder", "Holder", Unit.TEXT, Labels(which, of_tensor("holder"))),
        Column("module", "Module", Unit.TEXT, _module_paths(profile, held.stack), shown=False),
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
    )
    links = {"block": held.block, "stack": held.stack}
    notes = (*why_no_blocks(profile, memory), *[INFERENCE_NOTE] * has_inferred)
    table = Table(columns, np.arange(len(held.size)), notes, links=links)
    return table.sorted("bytes")


def _module_paths(profile: Profile, stack: Ints) -> Labels:
    found = modules(profile)

    def path(node: int) -> str | None:
        return found.path(node) if found.tree.kind[node] == Kind.MODULE else None

    return Labels(found.of_stack[stack], Lazy(path, len(found.tree)))


def categories_at(profile: Profile, selection: Selection) -> dict[str, int]:
    """The bytes of each category at the cursor, largest first. They add up to the curve."""
    memory = profile.timeline(selection.device)
    if memory is None:
        return {}
    held = holdings(profile, selection)
    return _largest_first(held.categories(profile, memory), held.size)


def inferred_at(profile: Profile, selection: Selection) -> dict[str, int]:
    """The part of `categories_at` that is older than the recording, and inferred."""
    memory = profile.timeline(selection.device)
    if memory is None or not memory.allocated[0]:
        return {}
    held = holdings(profile, selection)
    size = held.size * held.inferred(profile, memory)
    return _largest_first(held.categories(profile, memory), size)


def inference_notes(profile: Profile, device: str | None) -> tuple[str, ...]:
    """All older memory is live at the start, so that is where to look."""
    return (INFERENCE_NOTE,) if inferred_at(profile, Selection(device, 0)) else ()


def _largest_first(category: Ints, size: Ints) -> dict[str, int]:
    totals = sum_by(category, size, len(Category))
    order = np.argsort(-totals, kind="stable")
    return {Category(at).label: int(totals[at]) for at in order.tolist() if totals[at]}
