"""ATen's operations as nodes of the graph.

A lowering takes `like`, a tensor with the shape and dtype of its result, and then ATen's arguments
with a node for each tensor. It gives None to leave the operation to a library. Views need none.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from refluent.shaped import few_rows, graph
from refluent.shaped.graph import CallResult, Gather, LibraryCall, OperatorCall, Shaped, Slot
from refluent.shaped.indices import Index, axes, variable

aten = torch.ops.aten
Lowering = Callable[..., Any]

LOWERINGS: dict[str, Lowering] = {}

# A product is generated if a matrix that its rows share has at most so many elements, or else if
# each of its batch's has at most so many multiplications.
_SMALL_MATRIX, _SMALL_PRODUCT = 4096, 32768
_MOST_GENERATED_WORK = 1 << 22
# On the CPU, in multiplications: a convolution that is quicker generated than a library is called,
# and one so large that each step is best taken alone, in the caches, with all gradients at once.
_SMALL_CONVOLUTION, _LARGE_CONVOLUTION = 200_000, 1 << 23


def _lowers(*names: str) -> Callable[[Lowering], Lowering]:
    def register(function: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(names or [function.__name__[1:]], function))
        return function

    return register


def _constant(like: Tensor, value: Any) -> Shaped:
    if isinstance(value, Shaped):
        return graph.broadcast(graph.convert(value, like.dtype), like.shape)
    return graph.fill(torch.tensor(value, dtype=like.dtype).item(), like.shape, like.dtype)


for _name, _value in {"zeros": 0, "empty": 0, "empty_strided": 0, "zero": 0, "ones": 1}.items():
    for _form in (_name, f"new_{_name}", f"{_name}_like", f"_efficient{_name[:-1]}tensor"):
        LOWERINGS[_form] = lambda like, *_, value=_value, **named: _constant(like, value)
for _name, _position in {"scalar_tensor": 0, "full": 1, "full_like": 1, "new_full": 2}.items():
    LOWERINGS[_name] = lambda like, *args, place=_position, **named: _constant(like, args[place])
LOWERINGS["fill"] = LOWERINGS["copy"] = lambda like, _, value, *rest: _constant(like, value)


@_lowers("clone", "_to_copy", "convert_element_type", "lift_fresh_copy")
def _clone(like: Tensor, x: Shaped, *_: Any, **__: Any) -> Shaped:
    return graph.convert(x, like.dtype)


@_lowers()
def _arange(like: Tensor, *bounds: Any, **options: Any) -> Shaped | None:
    start, _, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if not (isinstance(start, int) and isinstance(step, int)) or abs(start) + abs(step) > 2**15:
        return None
    index = axes(tuple(like.shape))[0] * step + start
    return graph.convert(graph.iota(index, like.shape), like.dtype) if len(like) < 2**15 else None


# Moving elements.


@_lowers()
def _cat(like: Tensor, parts: Sequence[Shaped], dim: int = 0) -> Shaped:
    return graph.concat([graph.convert(x, like.dtype) for x in parts if x.size], dim % like.ndim)


@_lowers()
def _stack(like: Tensor, parts: Sequence[Shaped], dim: int = 0) -> Shaped:
    shape = graph.replaced(like.shape, dim % like.ndim, 1)
    return _cat(like, [graph.reshape(x, shape) for x in parts], dim)


def _padded(x: Shaped, axis: int, before: int, after: int, value: Any = 0) -> Shaped:
    if min(before, after) < 0:
        x = graph.narrow(x, axis, -min(before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
    first, last = (
        graph.fill(value, graph.replaced(x.shape, axis, max(n, 0)), x.dtype)
        for n in (before, after)
    )
    return graph.concat([first, x, last], axis)


@_lowers()
def _constant_pad_nd(like: Tensor, x: Shaped, pad: Sequence[int], value: Any = 0) -> Shaped:
    for k in range(len(pad) // 2):
        x = _padded(x, like.ndim - 1 - k, pad[2 * k], pad[2 * k + 1], _constant(like, value).attr)
    return x


@_lowers()
def _slice_backward(
    like: Tensor, x: Shaped, sizes: Any, dim: int, start: int, end: int, step: int
) -> Shaped | None:
    dim %= like.ndim
    start = slice(start, end).indices(sizes[dim])[0]
    if step == 1:
        return _padded(x, dim, start, sizes[dim] - start - x.shape[dim])
    place = axes(tuple(sizes))[dim] + (-start % step)
    turn = place // step - (start + step - 1) // step
    at = graph.replaced(axes(tuple(sizes)), dim, turn.clamp(x.shape[dim]))
    misses = graph.apply("ne", graph.iota(at[dim] * step + start, sizes), _positions(like, dim))
    return graph.apply("masked_fill", graph.reindex(x, sizes, at), misses, 0, dtype=x.dtype)


def _positions(like: Any, axis: int) -> Shaped:
    return graph.iota(axes(tuple(like.shape))[axis], like.shape)


@_lowers()
def _select_backward(like: Tensor, x: Shaped, sizes: Any, dim: int, index: int) -> Shaped:
    dim, index = dim % like.ndim, index % sizes[dim]
    return _padded(
        graph.reshape(x, graph.replaced(sizes, dim, 1)), dim, index, sizes[dim] - index - 1
    )


@_lowers()
def _flip(_: Any, x: Shaped, dims: Sequence[int]) -> Shaped:
    flipped = {dim % max(len(x.shape), 1) for dim in dims}
    at = [i * -1 + (x.shape[k] - 1) if k in flipped else i for k, i in enumerate(axes(x.shape))]
    return graph.reindex(x, x.shape, tuple(at))


@_lowers()
def _roll(like: Tensor, x: Shaped, shifts: Sequence[int], dims: Sequence[int] = ()) -> Any:
    at = list(axes(x.shape))
    for shift, dim in zip(shifts, dims, strict=False):
        at[dim] = (at[dim] + -shift % x.shape[dim]) % x.shape[dim]
    return graph.reindex(x, x.shape, tuple(at)) if dims else None


@_lowers()
def _repeat(like: Tensor, x: Shaped, repeats: Any) -> Shaped:
    own = axes(tuple(like.shape))[like.ndim - len(x.shape) :]
    return graph.reindex(x, like.shape, tuple([i % n for i, n in zip(own, x.shape, strict=True)]))


def _gathered(like: Tensor, x: Shaped, at: Sequence[Index | Shaped], wraps: bool) -> Shaped:
    """`x` at an index for each axis: a formula, or a node of the result's shape."""
    nodes: list[Shaped] = []
    indices = []
    for index, size in zip(at, x.shape, strict=True):
        if isinstance(index, Shaped):
            nodes.append(graph.convert(index, torch.int64))
            index = variable(like.ndim + len(nodes) - 1, size)
        indices.append(index)
    sizes = tuple([n for index, n in zip(at, x.shape, strict=True) if isinstance(index, Shaped)])
    return graph.make(Gather, like.shape, x.dtype, [x, *nodes], (tuple(indices), wraps, sizes))


def _picked(like: Tensor, x: Shaped, first: int, picks: Sequence[Shaped], wraps: bool) -> Shaped:
    """`x[:, ..., *picks]`, with `first` whole axes before them."""
    own = axes(tuple(like.shape))
    end = like.ndim - (len(x.shape) - first - len(picks))
    spread = [graph.broadcast(pick, like.shape[first:end]) for pick in picks]
    nodes = [graph.reindex(pick, like.shape, own[first:end]) for pick in spread]
    return _gathered(like, x, [*own[:first], *nodes, *own[end:]], wraps)


@_lowers()
def _embedding(like: Tensor, weight: Shaped, tokens: Shaped, *_: Any) -> Shaped:
    return _picked(like, weight, 0, [tokens], False)


@_lowers()
def _index_select(like: Tensor, x: Shaped, dim: int, index: Shaped) -> Shaped | None:
    return _picked(like, x, dim % like.ndim, [index], False) if like.ndim else None


@_lowers()
def _index(like: Tensor, x: Shaped, indices: Sequence[Any]) -> Shaped | None:
    used = [k for k, index in enumerate(indices) if index is not None]
    picks = list(indices[used[0] : used[-1] + 1])
    if len(picks) > len(used) or any(pick.dtype.itemsize == 1 for pick in picks):
        return None
    return _picked(like, x, used[0], picks, True)


@_lowers()
def _gather(like: Tensor, x: Shaped, dim: int, index: Shaped, **_: Any) -> Shaped | None:
    if not (index.shape and x.shape):
        return None
    return _gathered(like, x, graph.replaced(axes(index.shape), dim % like.ndim, index), False)


@_lowers()
def _scatter(like: Tensor, x: Shaped, dim: int, index: Shaped, value: Any, **other: Any) -> Any:
    """Only of one number, into one place of each row, as for `one_hot`. Its range is checked."""
    if other or isinstance(value, Shaped) or not like.ndim:
        return None
    if index.shape != graph.replaced(x.shape, dim % like.ndim, 1):
        return None
    hits = graph.apply("eq", index, _positions(like, dim))
    return graph.apply("masked_fill", x, hits, _constant(like, value).attr, dtype=x.dtype)


@_lowers()
def _index_put(like: Tensor, x: Shaped, indices: Any, value: Shaped, adds: bool = False) -> Any:
    """Only `x[mask] = value`, with one value for all."""
    mask, *others = indices
    if adds or any(others) or not mask or mask.dtype != torch.bool or value.size != 1:
        return None
    mask = graph.reshape(mask, (*mask.shape, *[1] * (like.ndim - len(mask.shape))))
    return graph.apply("where", mask, _constant(like, graph.reshape(value, ())), x)


# Reductions.


def _over(x: Shaped, dims: Any) -> set[int]:
    dims = [dims] if isinstance(dims, int) else dims or range(len(x.shape))
    return {dim % len(x.shape) for dim in dims} if x.shape else set()


def _reduction(kind: str) -> Lowering:
    def lower(like: Tensor, x: Shaped, dim: Any = None, *_: Any, **__: Any) -> Shaped:
        x = graph.convert(x, graph.widened(like.dtype))
        return graph.reshape(graph.reduce(kind, x, _over(x, dim)), like.shape)

    return lower


def _test(kind: str) -> Lowering:
    def lower(like: Tensor, x: Shaped, dim: Any = None, *_: Any, **__: Any) -> Shaped | None:
        if dim in ([], ()) or not x.size:
            return None
        found = graph.reduce(kind, graph.convert(x, torch.bool), _over(x, dim))
        return graph.reshape(found, like.shape)

    return lower


LOWERINGS |= {"sum": _reduction("sum"), "prod": _reduction("prod")}
LOWERINGS |= {"amax": _reduction("max"), "amin": _reduction("min")}
LOWERINGS |= {"any": _test("max"), "all": _test("min")}


@_lowers()
def _mean(like: Tensor, x: Shaped, *args: Any, **kwargs: Any) -> Shaped:
    return graph.apply("div", LOWERINGS["sum"](like, x, *args, **kwargs), x.size // like.numel())


def _first_extreme(kind: str, x: Shaped, dim: int | None) -> tuple[Shaped, Shaped]:
    """The extreme along an axis, and the first place that has it or has NaN."""
    if dim is None or not x.shape:
        x, dim = graph.reshape(x, [x.size]), 0
    dim %= len(x.shape)
    extreme = graph.reduce(kind, x, [dim])
    spread = graph.reshape(extreme, graph.replaced(x.shape, dim, 1))
    hits = graph.apply("logical_or", graph.apply("eq", x, spread), graph.apply("ne", x, x))
    places = graph.apply("where", hits, _positions(x, dim), x.shape[dim] - 1)
    return extreme, graph.reduce("min", places, [dim])


def _extreme(kind: str, place_only: bool) -> Lowering:
    def lower(like: Tensor, x: Shaped, dim: Any = None, *_: Any, **__: Any) -> Any:
        if isinstance(dim, Shaped):
            return None
        both = [graph.reshape(node, like.shape) for node in _first_extreme(kind, x, dim)]
        return both[1] if place_only else both[0] if dim is None else both

    return lower


for _name in ("max", "min"):
    LOWERINGS[_name], LOWERINGS[f"arg{_name}"] = _extreme(_name, False), _extreme(_name, True)


# Products.


@_lowers()
def _bmm(like: Tensor, left: Shaped, right: Shaped) -> Shaped:
    (batch, m, k), n = left.shape, right.shape[2]
    if batch > 1:
        is_small = min(m, n) == 1 or m * n * k <= _SMALL_PRODUCT
    else:
        # In a weight's gradient, the sum is over the rows and the result is the matrix.
        is_small = k * n <= _SMALL_MATRIX or (m * n <= _SMALL_MATRIX and k <= min(m, n, 1024))
        is_small = (is_small or n == 1) and m * n * k <= _MOST_GENERATED_WORK
    if is_small or k <= 1 or not like.is_floating_point():
        return graph.reshape(graph.contract(left, right, like.dtype), like.shape)
    if like.is_cuda and few_rows.suits(batch, m, k, n, like.dtype):
        along = [index for index in graph.indices_of(right) if index.terms][-1:]
        if not (along and along[0].names == {1}):  # It reads the matrix along the sum.
            right = graph.permute(graph.copy(graph.permute(right, (0, 2, 1)), "rows"), (0, 2, 1))
    return graph.reshape(graph.dot(left, right), like.shape)


def _batch_of_one(x: Shaped) -> Shaped:
    return graph.reshape(x, (1, *x.shape))


@_lowers()
def _mm(like: Tensor, left: Shaped, right: Shaped) -> Shaped:
    return _bmm(like, _batch_of_one(left), _batch_of_one(right))


@_lowers("mv", "dot")
def _mv(like: Tensor, left: Shaped, right: Shaped) -> Shaped:
    rows = graph.reshape(left, (1, like.numel(), right.size))
    return _bmm(like, rows, graph.reshape(right, (1, right.size, 1)))


def _with_addend(product: Lowering) -> Lowering:
    def lower(like: Tensor, x: Shaped, *factors: Shaped, beta: Any = 1, alpha: Any = 1) -> Shaped:
        dtype, total = like.dtype, product(like, *factors)
        total = total if alpha == 1 else graph.apply("mul", total, alpha)
        x = graph.broadcast(x if beta == 1 else graph.apply("mul", x, beta), like.shape)
        return graph.apply("add", total, x, dtype=dtype) if beta else total

    return lower


LOWERINGS |= {"addmm": _with_addend(_mm), "baddbmm": _with_addend(_bmm), "addmv": _with_addend(_mv)}


# Library calls that can take all steps at once.


def _call(like: Any, invocation: OperatorCall, *operands: Shaped) -> Shaped:
    call = graph.make(LibraryCall, (), like.dtype, operands, invocation)
    return graph.make(CallResult, like.shape, like.dtype, [call], 0)


def frozen(argument: Any) -> Any:
    is_list = isinstance(argument, list | tuple) and not isinstance(argument, Slot)
    return tuple(map(frozen, argument)) if is_list else argument


def _work(y: Tensor | Shaped, weight: Shaped) -> int:
    """The multiplications of a convolution that gives `y`."""
    return math.prod([*y.shape, *weight.shape[1:]])


def _filtered(like: Tensor, x: Shaped, weight: Shaped, *options: Any) -> Shaped | None:
    """A small convolution from one channel or to one, such as a stencil. Libraries are slow."""
    stride, padding, dilation, is_transposed, _, groups = options
    if like.is_cpu:
        is_small = _work(like, weight) <= _SMALL_CONVOLUTION
    else:
        is_small = 1 in weight.shape[:2] and weight.size <= 1024
    is_plain = {len(stride), len(padding), len(dilation)} == {like.ndim - 2}
    if not (is_small and is_plain) or groups > 1 or is_transposed:
        return None
    for axis, n in enumerate(padding):
        x = _padded(x, 2 + axis, n, n)
    shape = *like.shape, *weight.shape[1:]
    (row, feature, *places), (channel, *taps) = axes(shape)[: like.ndim], axes(shape)[like.ndim :]
    window = [a * m + b * n for a, b, m, n in zip(places, taps, stride, dilation, strict=True)]
    factors = (
        graph.reindex(x, shape, (row, channel, *window)),
        graph.reindex(weight, shape, (feature, channel, *taps)),
    )
    products = graph.apply("mul", *factors, dtype=graph.widened(like.dtype))
    return graph.convert(graph.reduce("sum", products, range(like.ndim, len(shape))), like.dtype)


@_lowers()
def _convolution(like: Tensor, x: Shaped, weight: Shaped, bias: Any, *options: Any) -> Shaped:
    args = Slot(0), Slot(1), None, *frozen(options)
    rows = () if like.is_cpu and _work(like, weight) > _LARGE_CONVOLUTION else (0,)
    invocation = OperatorCall("convolution", aten.convolution.default, args, (), rows)
    y = _filtered(like, x, weight, *options) or _call(like, invocation, x, weight)
    if bias is None:
        return y
    return graph.apply("add", y, graph.reindex(bias, like.shape, (axes(y.shape)[1],)))


def _input_gradient(dy: Tensor, weight: Tensor, shape: Any, options: Any) -> Tensor:
    x = dy.new_empty(len(dy), *shape)
    return aten.convolution_backward(dy, x, weight, None, *options, (True, False, False))[0]


def _weight_gradient(dy: Tensor, x: Tensor, shape: Any, options: Any) -> Tensor:
    weight = dy.new_empty(shape)
    return aten.convolution_backward(dy, x, weight, None, *options, (False, True, False))[1]


def _as_convolution(
    like: Any, x: Shaped, dy: Shaped, weight: Shaped, *options: Any
) -> Shaped | None:
    """An input's gradient as a forward convolution, if that is one that is generated.

    A library's is left in its own form: by shape, cuDNN is several times slower at either one.
    """
    stride, padding, dilation, is_transposed, _, groups = options
    sizes = weight.shape[2:]
    if (
        {*stride} != {1}
        or is_transposed
        or groups > 1
        or not len(padding) == len(dilation) == len(sizes)
    ):
        return None
    padding = [gap * (size - 1) - n for gap, size, n in zip(dilation, sizes, padding, strict=True)]
    turned = graph.permute(weight, [1, 0, *range(2, len(weight.shape))])
    turned = _flip(turned, turned, range(2, len(weight.shape)))
    if min(padding) < 0:
        return None
    return _filtered(like.new_empty(x.shape), dy, turned, stride, padding, *options[2:])


@_lowers()
def _convolution_backward(
    like: Tensor, dy: Shaped, x: Shaped, weight: Shaped, *options: Any
) -> Any:
    if like.is_cpu and _work(dy, weight) > _LARGE_CONVOLUTION:
        return None
    name, slots, options = "convolution_backward", (Slot(0), Slot(1)), frozen(options[1:-1])
    of_input = OperatorCall(name, _input_gradient, (*slots, x.shape[1:], options), rows=(0,))
    of_weight = OperatorCall(
        name, _weight_gradient, (*slots, weight.shape, options), (), (0, 1), True
    )
    others = [0, *range(2, len(dy.shape))]
    of_bias = graph.reduce("sum", graph.convert(dy, graph.widened(dy.dtype)), others)
    dx = _as_convolution(like, x, dy, weight, *options)
    return [dx or _call(x, of_input, dy, weight), _call(weight, of_weight, dy, x), of_bias]


def _embedding_gradient(dy: Tensor, tokens: Tensor, count: int, padding: int) -> Tensor:
    if dy.is_cuda and not torch.are_deterministic_algorithms_enabled():
        # PyTorch's own waits for the GPU when it has many tokens, which no graph can hold.
        total = dy.new_zeros(count, dy.shape[1], dtype=graph.widened(dy.dtype))
        total.index_add_(0, tokens, dy.to(total.dtype))
        if padding >= 0:
            total[padding].zero_()
        return total
    return aten.embedding_dense_backward(dy, tokens, count, padding, False)


@_lowers()
def _embedding_dense_backward(
    like: Tensor, dy: Shaped, tokens: Shaped, count: int, padding: int, by_frequency: bool
) -> Shaped | None:
    args = Slot(0), Slot(1), count, padding
    invocation = OperatorCall("embedding_backward", _embedding_gradient, args, (), (0, 1), True)
    rows = graph.reshape(dy, (tokens.size, like.shape[1])), graph.reshape(tokens, [tokens.size])
    return None if by_frequency else _call(like, invocation, *rows)
