"""The outputs of products, convolutions, norms, attention and other layers."""

from math import prod

from memtui.analysis.shapes.guess import OPEN, Guess, Shape
from memtui.analysis.shapes.operator_call import OperatorCall, Undecided, require
from memtui.analysis.shapes.plain_rules import broadcast, like

_STATISTICS = ("float32", "float64", "bfloat16", "float16")


def product(call: OperatorCall, left_at: int = 0) -> list[Guess]:
    """Under autocast, the recorded arguments can be those from before the cast."""
    left, right = call.input(left_at), call.input(left_at + 1)
    require(left.shape and right.shape)
    columns = right.shape[-1:] if len(right.shape) > 1 else ()
    require(left.shape[-1] == right.shape[-1 - len(columns)])
    shape = (*broadcast(left.shape[:-2], right.shape[:-2]), *left.shape[-2:-1], *columns)
    return [Guess(shape, (*left.dtypes, *right.dtypes))]


def grouped_product(call: OperatorCall) -> list[Guess]:
    """A matrix is cut into groups at the offsets in the third argument. Two give a product each."""
    (left, dtypes), right = call.input(0), call.input(1).shape
    require(len(left) in (2, 3) and len(right) in (2, 3))
    groups = () if len(left) != len(right) else left[:-2] or call.input(2).shape
    return [Guess((*groups, left[-2], right[-1]), dtypes)]


def linear(call: OperatorCall) -> list[Guess]:
    given, weight = call.input(0), call.input(1)
    return [Guess((*given.shape[:-1], *weight.shape[:-1]), (*given.dtypes, *weight.dtypes))]


def embedding(call: OperatorCall) -> list[Guess]:
    table, tokens = call.input(0), call.input(1)
    return [Guess((*tokens.shape, *table.shape[1:]), table.dtypes)]


def convolution(call: OperatorCall) -> list[Guess]:
    (image, dtypes), weight = call.input(0), call.input(1).shape
    rank = len(image) - 2
    require(rank > 0 and len(weight) == len(image))
    is_transposed, groups = call.number(6), call.number(8)
    if is_transposed is None or groups is None:
        return [Guess((image[0], *[OPEN] * (rank + 1)), dtypes)]

    def each_axis(at: int) -> tuple[int, ...]:
        given = call.numbers(at)
        if not given or len(given) not in (1, rank):
            raise Undecided
        return given * (rank // len(given))

    stride, padding, dilation, extra = map(each_axis, (3, 4, 5, 7))
    require(min(stride) > 0)
    reach = [apart * (size - 1) + 1 for apart, size in zip(dilation, weight[2:])]
    axes = zip(image[2:], stride, padding, reach, extra)
    if is_transposed:
        sizes = [(size - 1) * step - 2 * pad + wide + more for size, step, pad, wide, more in axes]
    else:
        sizes = [(size + 2 * pad - wide) // step + 1 for size, step, pad, wide, _ in axes]
    shape = (image[0], weight[1] * groups if is_transposed else weight[0], *sizes)
    require(min(shape) > 0)
    return [Guess(shape, dtypes)]


def convolution_backward(call: OperatorCall) -> list[Guess]:
    gradient = call.input(0)
    return [*like(call, 1, 2), Guess(gradient.shape[1:2], gradient.dtypes)]


def rescaled(call: OperatorCall) -> list[Guess]:
    """Pooling and upsampling keep the batch and the channels. `max_pool` also gives indexes."""
    image, dtypes = call.input(0)
    return [Guess((*image[:2], *[OPEN] * (len(image) - 2)), (*dtypes, "int64"))]


def layer_norm(call: OperatorCall) -> list[Guess]:
    """The output, and each row's mean and spread."""
    given, weight = call.input(0), call.tensor(2)
    shape = given.shape
    counts = [len(weight.shape)] if weight else range(1, len(shape) + 1)
    rows = [(*shape[: len(shape) - count], *[1] * count) for count in counts]
    return [given, *(Guess(each, _STATISTICS) for each in rows)]


def batch_norm(call: OperatorCall) -> list[Guess]:
    given = call.input(0)
    return [given, Guess(given.shape[1:2], _STATISTICS)]


def group_norm(call: OperatorCall) -> list[Guess]:
    given = call.input(0)
    return [given, Guess((*given.shape[:1], OPEN), _STATISTICS)]


def dropout(call: OperatorCall) -> list[Guess]:
    """The output and its mask."""
    given = call.input(0)
    return [given, Guess(given.shape, ("bool",))]


def attention(call: OperatorCall) -> list[Guess]:
    """The output, and for each query the logarithm of its softmax's sum."""
    query, value = call.input(0), call.input(2)
    rows = query.shape[:-1]
    return [Guess((*rows, *value.shape[-1:]), query.dtypes), Guess(rows, ("float32",))]


def recurrent(call: OperatorCall) -> list[Guess]:
    """The outputs of one direction or of both, in the input's layout, and the last states."""
    sequence, dtypes = call.input(0)
    state = call.input(1).shape if call.tensor(1) else next(call.listed(), ())
    require(len(sequence) == len(state) == 3)
    widths = (state[-1], 2 * state[-1])
    return [*(Guess((*sequence[:2], width), dtypes) for width in widths), Guess(state, dtypes)]


def recurrent_kernel(call: OperatorCall) -> list[Guess]:
    """Its outputs, and the bytes that the library keeps for backward."""
    sequence, dtypes = call.input(0)
    return [Guess((*sequence[:-1], OPEN), dtypes), Guess((OPEN,), ("uint8",))]


def loss(call: OperatorCall) -> list[Guess]:
    """One number, or one for each target."""
    dtypes = call.input(0).dtypes
    shapes: list[Shape] = [(), call.input(1).shape]
    return [Guess(shape, dtypes) for shape in shapes if not shape or prod(shape) > 1]
