"""The outputs of operators that make, copy, join, reduce or map tensors."""

from itertools import combinations, zip_longest
from math import prod

from memtui.analysis.shapes.dtypes import BY_NUMBER, family, is_whole, promoted
from memtui.analysis.shapes.guess import OPEN, Guess, Shape
from memtui.analysis.shapes.operator_call import OperatorCall, Undecided, require

_MOST_REDUCED_DIMENSIONS = 6
"""Without its settings, every choice of dimensions is a guess, and they double with each."""
_DEFAULT_DTYPE = "float32"


def axis(dimension: int, rank: int) -> int:
    require(-rank <= dimension < rank)
    return dimension % rank


def broadcast(*shapes: Shape) -> Shape:
    sizes = []
    for aligned in zip_longest(*map(reversed, shapes), fillvalue=1):
        distinct = set(aligned) - {1}
        require(len(distinct) <= 1)
        sizes.append(distinct.pop() if distinct else 1)
    return tuple(reversed(sizes))


def empty(call: OperatorCall, dtype_at: int) -> list[Guess]:
    shape, number = call.numbers(0), call.number(dtype_at)
    if shape is None or min(shape, default=0) < 0:
        raise Undecided
    if number is None:
        return [Guess(shape, (_DEFAULT_DTYPE,))]
    return [Guess(shape, (BY_NUMBER[number],))] if number in BY_NUMBER else []


def resized(call: OperatorCall) -> list[Guess]:
    shape = call.numbers(1)
    return (
        [] if shape is None or min(shape, default=0) < 0 else [Guess(shape, call.input(0).dtypes)]
    )


def like(call: OperatorCall, *places: int) -> list[Guess]:
    """One output like each of these arguments, such as the gradient of each."""
    return list(filter(None, map(call.tensor, places)))


def converted(call: OperatorCall) -> list[Guess]:
    """Like the first argument, unless the second is a dtype."""
    source = call.input(0)
    return [Guess(source.shape) if call.is_given(1) else source]


def reshaped(call: OperatorCall) -> list[Guess]:
    source, shape = call.input(0), call.numbers(1)
    if shape is None:
        raise Undecided
    rest = prod(size for size in shape if size != -1)
    require(rest > 0 and min(shape, default=0) >= -1)
    sizes = (prod(source.shape) // rest if size == -1 else size for size in shape)
    return [Guess(tuple(sizes), source.dtypes)]


def flattened(call: OperatorCall) -> list[Guess]:
    (shape, dtypes), first, last = call.input(0), call.number(1), call.number(2)
    if first is None or last is None:
        raise Undecided
    first, end = axis(first, len(shape)), axis(last, len(shape)) + 1
    return [Guess((*shape[:first], prod(shape[first:end]), *shape[end:]), dtypes)]


def _common_dtype(tensors: list[Guess]) -> str:
    """A tensor of no dimensions counts only if its family is later. A Python number is recorded as
    such a tensor, of float64, and then gives the default dtype."""
    every = promoted(each.dtypes[0] for each in tensors)
    if not any(each.shape for each in tensors):
        return tensors[0].dtypes[0] if family(tensors[0].dtypes[0]) == family(every) else every
    main = promoted(each.dtypes[0] for each in tensors if each.shape)
    if family(main) == family(every):
        return main
    return _DEFAULT_DTYPE if every == "float64" else every


def pointwise(call: OperatorCall, is_fractional: bool = False) -> list[Guess]:
    tensors = call.tensors()
    require(tensors)
    shape, dtype = broadcast(*(each.shape for each in tensors)), _common_dtype(tensors)
    if not is_whole(dtype):
        return [Guess(shape, (dtype,))]
    # A scalar argument, whose type is not recorded, may be a fraction.
    return [Guess(shape, (_DEFAULT_DTYPE, dtype) if is_fractional else (dtype, _DEFAULT_DTYPE))]


def comparison(call: OperatorCall) -> list[Guess]:
    return [Guess(pointwise(call)[0].shape, ("bool",))]


def widened(call: OperatorCall, at: int = 0) -> list[Guess]:
    """Like an argument, but it may be worked out in float32."""
    shape, dtypes = call.input(at)
    return [Guess(shape, (*dtypes, "float32"))]


def _reduced_shapes(call: OperatorCall, dimensions_at: int, keep_at: int) -> list[Shape]:
    shape, dimensions = call.input(0).shape, call.numbers(dimensions_at)
    every = range(len(shape))
    if len(call.shapes) <= keep_at:
        return [()]
    if dimensions is not None:
        choices = [tuple(axis(each, len(shape)) for each in dimensions) or tuple(every)]
    else:
        require(len(shape) <= _MOST_REDUCED_DIMENSIONS)
        choices = [chosen for count in every for chosen in combinations(every, count + 1)]
    keep = call.number(keep_at)
    kept = [tuple(1 if at in chosen else shape[at] for at in every) for chosen in choices]
    dropped = [tuple(shape[at] for at in every if at not in chosen) for chosen in choices]
    return kept + dropped if keep is None else kept if keep else dropped


def reduction(
    call: OperatorCall, dtype: str | None = None, dimensions_at: int = 1, keep_at: int = 2
) -> list[Guess]:
    dtypes = (dtype,) if dtype else call.input(0).dtypes
    return [Guess(shape, dtypes) for shape in _reduced_shapes(call, dimensions_at, keep_at)]


def total(call: OperatorCall) -> list[Guess]:
    return reduction(call, "int64" if is_whole(call.input(0).dtypes[0]) else None)


def running_total(call: OperatorCall) -> list[Guess]:
    shape, dtypes = call.input(0)
    return [Guess(shape, ("int64", *dtypes) if is_whole(dtypes[0]) else dtypes)]


def extreme(call: OperatorCall) -> list[Guess]:
    """`max` of two tensors, or of one with the places of its maxima."""
    return pointwise(call) if call.tensor(1) else [*reduction(call), *reduction(call, "int64")]


def with_indexes(call: OperatorCall) -> list[Guess]:
    return [call.input(0), Guess(call.input(0).shape, ("int64",))]


def _axes(call: OperatorCall, rank: int) -> list[int]:
    """The dimension that the second argument names, or all if it is not recorded."""
    dimension = call.number(1)
    return list(range(rank)) if dimension is None else [axis(dimension, rank)]


def concatenated(call: OperatorCall) -> list[Guess]:
    shapes = [shape for shape in call.listed() if shape != (0,)]  # which `cat` passes over
    require(len({len(shape) for shape in shapes}) == 1)
    first = shapes[0]
    return [
        Guess((*first[:at], sum(shape[at] for shape in shapes), *first[at + 1 :]))
        for at in _axes(call, len(first))
        if len({(shape[:at], shape[at + 1 :]) for shape in shapes}) == 1
    ]


def stacked(call: OperatorCall) -> list[Guess]:
    shapes = list(call.listed())
    require(len(set(shapes)) == 1)
    shape = shapes[0]
    return [Guess((*shape[:at], len(shapes), *shape[at:])) for at in _axes(call, len(shape) + 1)]


def selected(call: OperatorCall) -> list[Guess]:
    (shape, dtypes), count = call.input(0), prod(call.input(2).shape)
    return [Guess((*shape[:at], count, *shape[at + 1 :]), dtypes) for at in _axes(call, len(shape))]


def gathered(call: OperatorCall) -> list[Guess]:
    return [Guess(call.input(2).shape, call.input(0).dtypes)]


def indexed(call: OperatorCall) -> list[Guess]:
    """The indexes are not recorded. Most often they choose rows."""
    shape, dtypes = call.input(0)
    return [Guess((*[OPEN] * rank, *shape[1:]), dtypes) for rank in (1, 2)]


def of_same_rank(call: OperatorCall) -> list[Guess]:
    """Padding, for one, whose settings are not read."""
    shape, dtypes = call.input(0)
    return [Guess((OPEN,) * len(shape), dtypes)]
