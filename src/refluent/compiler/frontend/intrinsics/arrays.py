"""NumPy's functions that make, rearrange and reduce small arrays."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from refluent.compiler.dtypes import BOOL, I64
from refluent.compiler.frontend import arithmetic, small, views
from refluent.compiler.frontend.emitter import Emitter
from refluent.compiler.frontend.intrinsics import routines
from refluent.compiler.frontend.intrinsics.memory import element_type, several
from refluent.compiler.frontend.intrinsics.registry import FUNCTIONS, Intrinsic, intrinsic
from refluent.compiler.frontend.items import (
    NONE,
    ONE,
    ZERO,
    ArrayView,
    Complex,
    Invocation,
    Item,
    Small,
    Static,
)
from refluent.compiler.frontend.joins import select
from refluent.compiler.frontend.numbers import cast, constant, constant_integer, literal
from refluent.compiler.frontend.objects import is_complex_type
from refluent.compiler.ir import FALSE, Const

_TRUE = Const(BOOL, True)


def _integers(e: Emitter, item: Item, role: str = "A size") -> tuple[int, ...]:
    return tuple([constant_integer(e, x, role) for x in several(item)])


def _axes(e: Emitter, item: Item) -> Any:
    return None if item == NONE else _integers(e, item, "An axis")


def _converted(e: Emitter, x: Any, dtype: Item) -> Any:
    if dtype == NONE:
        return x
    if isinstance(dtype, Static) and (real := is_complex_type(dtype.value)):
        return Complex(*(_converted(e, y, Static(real)) for y in arithmetic.as_complex(e, x)))
    return cast(e, views.number(e, x), element_type(e, dtype))


def _dtype_like(e: Emitter, a: Item, dtype: Item) -> Item:
    return e.frame.attribute(a, "dtype") if dtype == NONE and small.is_array(a) else dtype


# Making arrays. With no dtype they are as weak as Python's literals.


@intrinsic("numpy.array", "numpy.copy", "method.copy", "method.astype")
def array(e: Emitter, a: Item, dtype: Item = NONE) -> Item:
    found = small.values(e, a)
    return small.new(e, found.shape, [_converted(e, x, dtype) for x in found.elements])


@intrinsic("numpy.asarray")
def as_array(e: Emitter, a: Item, dtype: Item = NONE) -> Item:
    return (
        a if small.is_array(a) and dtype in (NONE, _dtype_like(e, a, NONE)) else array(e, a, dtype)
    )


@intrinsic("internal.writable")
def writable(e: Emitter, a: Item) -> Item:
    """A copy that is known to be written, which saves translating the kernel again."""
    found = small.values(e, a)
    return small.new(e, found.shape, found.elements, writable=True)


@intrinsic("numpy.full")
def full(e: Emitter, shape: Item, fill_value: Item, dtype: Item = NONE) -> Item:
    sizes = small.checked_shape(e, _integers(e, shape))
    filler = small.values(e, fill_value)
    return array(e, small.rearranged(e, filler, lambda x: np.broadcast_to(x, sizes)), dtype)


@intrinsic("numpy.full_like")
def full_like(e: Emitter, a: Item, fill_value: Item, dtype: Item = NONE) -> Item:
    shape = tuple([Const(I64, n) for n in small.shape_of(e, a)])
    return full(e, shape, fill_value, _dtype_like(e, a, dtype))


def _define_filled(name: str, value: float) -> None:
    @intrinsic(f"numpy.{name}")
    def filled(e: Emitter, shape: Item, dtype: Item = NONE) -> Item:
        return full(e, shape, literal(e, value), dtype)

    @intrinsic(f"numpy.{name}_like")
    def filled_like(e: Emitter, a: Item, dtype: Item = NONE) -> Item:
        return full_like(e, a, literal(e, value), dtype)


for _name, _value in {"zeros": 0.0, "ones": 1.0, "empty": 0.0}.items():
    _define_filled(_name, _value)


def _constants(e: Emitter, data: np.ndarray, dtype: Item) -> Item:
    elements = tuple([literal(e, x) for x in data.ravel().tolist()])
    return array(e, Small(small.checked_shape(e, data.shape), elements), dtype)


@intrinsic("numpy.eye")
def eye(e: Emitter, N: Item, M: Item = NONE, k: Item = ZERO, dtype: Item = NONE) -> Item:
    rows, columns = small.checked_shape(e, _integers(e, (N, N if M == NONE else M)))
    return _constants(e, np.eye(rows, columns, constant_integer(e, k, "A diagonal")), dtype)


@intrinsic("numpy.identity")
def identity(e: Emitter, n: Item, dtype: Item = NONE) -> Item:
    return eye(e, n, dtype=dtype)


@intrinsic("numpy.arange")
def arange(e: Emitter, *bounds: Item, dtype: Item = NONE) -> Item:
    numbers = range(*_integers(e, bounds, "A bound of np.arange"))
    small.checked_shape(e, [max(0, -((numbers.start - numbers.stop) // numbers.step))])
    return _constants(e, np.array(numbers), dtype)


# Rearranging. NumPy does it, to the places of the elements.


def _rearranging(name: str, is_view: bool = False) -> Callable[..., Item]:
    def write(e: Emitter, a: Item, *arguments: Item, **keywords: Item) -> Item:
        def plain(item: Item) -> Any:
            if isinstance(item, tuple):
                return tuple(map(plain, item))
            return None if item == NONE else constant_integer(e, item, f"An option of np.{name}")

        options = [*map(plain, arguments)], {key: plain(x) for key, x in keywords.items()}

        def change(where: np.ndarray) -> Any:
            """Places count from 1, since some functions fill with zeros."""
            return getattr(np, name)(where + 1, *options[0], **options[1])

        source = small.values(e, a)
        if is_view and isinstance(a, ArrayView):
            source = small.read_once(e, a, source)
        zero = arithmetic.like(e, 0, small.parts_of(source.elements)[0])
        padded = Small((), (zero, *source.elements), source.origins)
        found = small.rearranged(e, source, change, padded)
        return found if is_view else array(e, found)

    return write


for _name in ("diag", "tril", "triu", "roll", "tile", "repeat"):
    FUNCTIONS[f"numpy.{_name}"] = _rearranging(_name)
for _name in ("diagonal", "flip", "swapaxes", "squeeze", "expand_dims", "broadcast_to"):
    FUNCTIONS[f"numpy.{_name}"] = _rearranging(_name, is_view=True)
FUNCTIONS["method.diagonal"] = FUNCTIONS["numpy.diagonal"]


@intrinsic("method.flatten")
def flatten(e: Emitter, a: Item) -> Item:
    elements = small.values(e, a).elements
    return small.new(e, [len(elements)], elements)


@intrinsic("method.ravel", "numpy.ravel")
def ravel(e: Emitter, a: Item) -> Item:
    if isinstance(a, ArrayView):
        return views.flattened(e, a)
    return small.rearranged(e, small.values(e, a), np.ravel)


@intrinsic("method.reshape", "numpy.reshape")
def reshape(e: Emitter, a: Item, shape: Item, *more: Item) -> Item:
    sizes = (*several(shape), *more)
    if isinstance(a, ArrayView):
        return views.reshaped(e, a, [views.integer(e, size, "A size") for size in sizes])
    return small.rearranged(e, small.values(e, a), lambda x: x.reshape(_integers(e, sizes)))


@intrinsic("method.transpose", "numpy.transpose")
def transpose(e: Emitter, a: Item, axes: Item = NONE, *more: Item) -> Item:
    if isinstance(a, ArrayView) and axes == NONE:
        return views.transposed(a)
    return _rearranging("transpose", is_view=True)(e, a, (axes, *more) if more else axes)


def _joining(name: str) -> Callable[..., Item]:
    def write(e: Emitter, arrays: Item, axis: Item = NONE) -> Item:
        given = [small.values(e, x) for x in several(arrays)]
        if not given:
            raise e.error(f"np.{name} has nothing to join.", "Pass at least one array.")
        starts = np.cumsum([0, *(len(x.elements) for x in given)])
        options = () if axis == NONE else _integers(e, axis, "An axis")

        def change(_: np.ndarray) -> Any:
            places = [small.places(x) + start for x, start in zip(given, starts, strict=False)]
            return getattr(np, name)(places, *options)

        everything = Small((), tuple([x for part in given for x in part.elements]))
        return array(e, small.rearranged(e, given[0], change, everything))

    return write


for _name in ("stack", "concatenate", "vstack", "hstack", "column_stack"):
    FUNCTIONS[f"numpy.{_name}"] = _joining(_name)


# Products.


@intrinsic("numpy.matmul", "operator.matmul")
def matmul(e: Emitter, a: Item, b: Item) -> Item:
    return arithmetic.binary(e, "matmul", a, b)


@intrinsic("numpy.dot", "method.dot")
def dot(e: Emitter, a: Item, b: Item) -> Item:
    if all(isinstance(x, ArrayView) and x.ndim == 1 for x in (a, b)):
        return Invocation(routines.dot, (a, b))  # They may be of any length.
    left, right = small.values(e, a), small.values(e, b)
    if not (left.shape and right.shape):
        return small.elementwise(e, partial(arithmetic.binary, e, "mul"), left, right)
    if len(right.shape) > 2 and len(left.shape) > 1:
        raise e.error("np.dot is not defined here for a stack of matrices.", "Use @.")
    return arithmetic.matrix_product(e, left, right)


@intrinsic("numpy.outer")
def outer(e: Emitter, a: Item, b: Item) -> Item:
    column = small.rearranged(e, small.values(e, a), lambda x: x.reshape(-1, 1))
    return arithmetic.binary(e, "mul", column, small.rearranged(e, small.values(e, b), np.ravel))


@intrinsic("numpy.cross")
def cross(e: Emitter, a: Item, b: Item) -> Item:
    left, right = small.values(e, a), small.values(e, b)
    if (lengths := (left.shape[-1:], right.shape[-1:])) not in (((3,), (3,)), ((2,), (2,))):
        raise e.error(
            f"np.cross is given the shapes {left.shape} and {right.shape}.",
            "Give two vectors of 3 elements, or two of 2 for a number.",
        )
    after, before = ([1, 2, 0], [2, 0, 1]) if lengths[0] == (3,) else (0, 1)

    def product(first: Any, second: Any) -> Item:
        x = small.rearranged(e, left, lambda where: where[..., first])
        return arithmetic.binary(e, "mul", x, small.rearranged(e, right, lambda w: w[..., second]))

    return arithmetic.binary(e, "sub", product(after, before), product(before, after))


@intrinsic("numpy.trace", "method.trace")
def trace(e: Emitter, a: Item, offset: Item = ZERO) -> Item:
    return FUNCTIONS["numpy.sum"](
        e, FUNCTIONS["numpy.diagonal"](e, array(e, a), offset), Const(I64, -1)
    )


@intrinsic("numpy.einsum")
def einsum(e: Emitter, subscripts: Item, *operands: Item) -> Item:
    text = subscripts.value if isinstance(subscripts, Static) else None
    arrays = [small.values(e, x) for x in operands]
    inputs, arrow, output = str(text).replace(" ", "").partition("->")
    labels, sizes = inputs.split(","), dict[str, int]()
    output = (
        output if arrow else "".join(sorted(x for x in inputs if inputs.count(x) == 1 and x != ","))
    )
    fits = isinstance(text, str) and [*map(len, labels)] == [len(x.shape) for x in arrays]
    for label, x in zip(labels, arrays, strict=False):
        fits &= all(
            c.isalpha() and sizes.setdefault(c, n) == n
            for c, n in zip(label, x.shape, strict=False)
        )
    if not fits or len({*output} & sizes.keys()) < len(output):
        raise e.error(
            f"These subscripts do not fit the shapes {[x.shape for x in arrays]}.",
            'Give a letter for each axis, as in "ij,j->i", with no ellipsis.',
        )
    letters, terms = [*output, *(c for c in sizes if c not in output)], []
    e.spend(math.prod(sizes.values()))
    for point in np.ndindex(*map(sizes.get, letters)):  # type: ignore[arg-type]
        at = dict(zip(letters, point, strict=True))
        pairs = zip(arrays, labels, strict=True)
        factors = [x.elements[small.places(x)[tuple(map(at.get, label))]] for x, label in pairs]
        terms.append(reduce(partial(arithmetic.binary, e, "mul"), factors))
    shape = [sizes[c] for c in output]
    each, add = len(terms) // math.prod(shape), partial(arithmetic.binary, e, "add")
    return small.new(
        e, shape, [reduce(add, terms[k : k + each]) for k in range(0, len(terms), each)]
    )


# Reductions.


def along(
    e: Emitter, a: Item, axis: Item, keepdims: Item, fold: Callable[[list[Any]], Any]
) -> Item:
    """Applies `fold` to each group of elements that differ only along the axes."""
    source, axes = small.values(e, a), _axes(e, axis)
    if (known := constant(arithmetic.truth(e, keepdims))) is None:
        raise e.error("keepdims must be a constant.", "Write True or False.")
    kept = bool(known)
    result = small.rearranged(e, source, lambda x: x.min(axes, keepdims=kept))
    firsts = np.broadcast_to(small.places(source).min(axes, keepdims=True), source.shape)
    groups: dict[int, list[Any]] = {}
    for first, x in zip(firsts.flat, source.elements, strict=True):
        groups.setdefault(first, []).append(x)
    shape = result.shape if isinstance(result, Small) else ()
    return small.new(e, shape, [fold(group) for group in groups.values()])


def _define_reduction(
    names: str, fold: Callable[[Emitter, list[Any]], Any], loop: Any = None
) -> None:
    """`loop` takes a whole array in memory, of any size."""

    def write(e: Emitter, a: Item, axis: Item = NONE, *, keepdims: Item = FALSE) -> Item:
        if loop and isinstance(a, ArrayView) and (axis, keepdims) == (NONE, FALSE):
            return Invocation(loop, (a,))
        return along(e, a, axis, keepdims, partial(fold, e))

    first, *others = names.split()
    intrinsic(f"method.{first}", *(f"numpy.{name}" for name in (first, *others)))(write)


def _folding(function: Any, start: Item | None = None) -> Callable[[Emitter, list[Any]], Any]:
    def fold(e: Emitter, elements: list[Any]) -> Any:
        elements = elements if start is None or len(elements) > 1 else [*elements, start]
        return reduce(lambda a, b: e.frame.call(Static(function), (a, b), {}), elements)

    return fold


def _mean(e: Emitter, elements: list[Any]) -> Item:
    return arithmetic.binary(e, "div", _sum(e, elements), Const(I64, len(elements)))


def _place_of_extreme(name: str, e: Emitter, elements: list[Any]) -> Item:
    """The first of equals, and a NaN before any number."""
    best, place = elements[0], ZERO
    for k, x in enumerate(elements[1:], 1):
        is_no_better = arithmetic.compare(e, "le" if name == "min" else "ge", best, x)
        stays = e.apply("or", is_no_better, arithmetic.compare(e, "ne", best, best))
        best, place = select(e, stays, (best, place), (x, Const(I64, k)))
    return place


_sum = _folding(operator.add, ZERO)
_define_reduction("sum", _sum, routines.array_sum)
_define_reduction("mean", _mean, routines.array_mean)
_define_reduction("prod", _folding(operator.mul, ONE))
_define_reduction("min amin", _folding(np.minimum), routines.array_min)
_define_reduction("max amax", _folding(np.maximum), routines.array_max)
_define_reduction("any", _folding(np.logical_or, FALSE))
_define_reduction("all", _folding(np.logical_and, _TRUE))
_define_reduction("argmin", partial(_place_of_extreme, "min"))
_define_reduction("argmax", partial(_place_of_extreme, "max"))


@intrinsic("numpy.linalg.norm")
def norm(e: Emitter, x: Item, ord: Item = NONE, axis: Item = NONE, keepdims: Item = FALSE) -> Item:
    """Any order for vectors, and the Frobenius norm for matrices."""
    order = None if ord in (NONE, Static("fro")) else constant(ord)
    axes = _axes(e, axis) or range(len(small.shape_of(e, x)))
    if ord not in (NONE, Static("fro")) and (order is None or order <= 0 or len(axes) > 1):
        raise e.error(
            "A norm's order must be a positive constant, and a matrix has only the Frobenius norm.",
            "Write it out, with np.abs, np.sum, np.max or np.linalg.svd.",
        )

    def fold(elements: list[Any]) -> Item:
        if order in (None, 2):
            squares = [arithmetic.binary(e, "mul", x, x) for x in small.parts_of(elements)]
            return e.frame.call(Static(math.sqrt), [_sum(e, squares)], {})
        sizes = [arithmetic.unary(e, "abs", x) for x in elements]
        if order == math.inf:
            return _folding(np.maximum)(e, sizes)
        total = _sum(e, [arithmetic.binary(e, "pow", x, ord) for x in sizes])
        return arithmetic.binary(e, "pow", total, literal(e, 1 / order))

    return along(e, x, axis, keepdims, fold)


@intrinsic("numpy.real")
def real(e: Emitter, z: Item) -> Item:
    return e.frame.attribute(z, "real")


@intrinsic("numpy.imag")
def imag(e: Emitter, z: Item) -> Item:
    return e.frame.attribute(z, "imag")


copy_to_write = Intrinsic("internal.writable")
