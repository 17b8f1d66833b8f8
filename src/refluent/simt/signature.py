"""What a kernel is specialised on for each argument, and the IR parameters that stand for it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
import torch

from refluent import _torch_private
from refluent.compiler import frontend
from refluent.compiler.analysis.intervals import Interval
from refluent.compiler.dtypes import BOOL, F32, F64, I64, U64, DType
from refluent.compiler.errors import LaunchError
from refluent.compiler.ir import Array, Const, Value
from refluent.compiler.sizes import extent
from refluent.simt.geometry import HUGE, MODEST

TORCH_DTYPES = {dtype: getattr(torch, dtype.value) for dtype in DType}
_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}

_ACCEPTED = (
    "Pass arrays, 64-bit numbers, None, dtypes, functions, or tuples or dataclasses of them."
)
_REMEDIES = {
    "list": "Make it a tensor with torch.tensor(it), or if it is short or holds tensors, a tuple.",
    "Duplicated": "Shadows are for kernel.vjp[blocks, threads](...) and kernel.jvp.",
}


class ArrayKind(NamedTuple):
    dtype: DType
    ndim: int
    dense: bool
    unit_stride: bool  # Along the last axis.
    large: bool
    aliased: bool = False
    shaped_like: int | None = None  # An earlier leaf. Sharing its sizes saves checks.
    fixed: tuple[tuple[int, int], ...] = ()  # The axes that are compiled in, with their sizes.


@dataclass(frozen=True)
class SameAs:
    """The very same view as an earlier argument, which the kernel writes through one of them."""

    leaf: int


class NumberKind(NamedTuple):
    dtype: DType
    bounds: Interval | None = None
    weak: bool = False
    narrow: DType | None = None  # The type of a NumPy integer of up to 32 bits.


@dataclass(frozen=True)
class StaticKind:
    value: Hashable


class TupleKind(NamedTuple):
    """Precedes its elements among the leaves."""

    cls: type
    length: int


Kind = ArrayKind | SameAs | NumberKind | StaticKind | TupleKind


def leaves(arguments: Sequence[Any]) -> list[Any]:
    """The arguments. A tuple, dataclass or complex value becomes a `TupleKind` and its parts."""
    found = []
    for argument in arguments:
        if isinstance(argument, tuple):
            cls = type(argument)
            # The class is asked first, since torch 2.11 cannot trace a look at the instance.
            has_attributes = cls is not tuple and cls.__dictoffset__ != 0 and argument.__dict__
            is_plain = cls.__iter__ is tuple.__iter__ and not has_attributes
            parts = [*argument] if is_plain else frontend.contents(argument)
            found += [TupleKind(cls, len(parts)), *leaves(parts)]
        elif _is_record(argument):
            parts = [getattr(argument, field.name) for field in dataclasses.fields(argument)]
            found += [TupleKind(type(argument), len(parts)), *leaves(parts)]
        elif (pairs := _as_pairs(argument)) is not None:
            found += [TupleKind(frontend.ComplexPairs, 1), pairs]
        elif isinstance(argument, complex | np.complexfloating):
            found += [TupleKind(frontend.Complex, 2), float(argument.real), float(argument.imag)]
        else:
            found.append(argument)
    return found


def _is_record(argument: Any) -> bool:
    """A dataclass's instance, other than one of this package's or a function with no arrays."""
    if isinstance(argument, (type, Enum)) or not dataclasses.is_dataclass(argument):
        return False
    if type(argument).__module__.startswith("refluent."):
        return False
    values = [getattr(argument, field.name) for field in dataclasses.fields(argument)]
    return not is_static(argument) or any(hasattr(x, "shape") for x in values)


def _as_pairs(array: Any) -> Any:
    """A complex array's memory, with a last axis for the two parts."""
    array = getattr(array, "tensor", array)
    if isinstance(array, np.ndarray) and array.dtype.kind == "c":
        return array[..., None].view(array.real.dtype)
    if not (isinstance(array, torch.Tensor) and array.is_complex()):
        return None
    if array.is_conj():
        raise LaunchError(
            "A complex argument is a lazy conjugate, whose values are not in its memory.",
            remedy="Pass tensor.resolve_conj().",
        )
    return torch.view_as_real(array)


def kind_of(leaf: Any, name: str, dense: bool) -> Kind:
    """With `dense`, the kind that a tensor's contiguous copy would have."""
    if isinstance(leaf, TupleKind):
        return leaf
    if isinstance(leaf, torch.Tensor):
        return _array_kind(leaf, name, dense)
    if isinstance(leaf, int | float) and frontend.has_own_operators(type(leaf)):
        raise LaunchError(
            f"Argument `{name}` is a {type(leaf).__name__}, a number with its own operators.",
            remedy="Pass a plain int or float, or a named tuple that has those operators.",
        )
    if isinstance(leaf, bool | np.bool_):
        return NumberKind(BOOL)
    if isinstance(leaf, float):  # As NumPy's float64 is.
        return NumberKind(F64, weak=True)
    if isinstance(leaf, np.float16 | np.float32):
        return NumberKind(F32)
    if isinstance(leaf, np.uint64) or (isinstance(leaf, int) and 2**63 <= leaf < 2**64):
        return NumberKind(U64)
    if isinstance(leaf, int | np.integer) and -(2**63) <= leaf < 2**63:
        narrow = (
            DType(leaf.dtype.name) if isinstance(leaf, np.integer) and leaf.nbytes < 8 else None
        )
        return NumberKind(I64, (0, MODEST) if 0 <= leaf <= MODEST else None, narrow=narrow)
    if is_static(leaf):
        return StaticKind(leaf)
    raise LaunchError(
        f"Argument `{name}` is {_describe(leaf)}, which a kernel cannot take.",
        remedy=_REMEDIES.get(type(leaf).__name__, _ACCEPTED),
    )


def without_layout(kind: Kind, kinds: Sequence[Kind]) -> Kind:
    """One of `kinds`, for any sizes, strides, overlaps and values."""
    if isinstance(kind, SameAs):
        kind = kinds[kind.leaf]
    if isinstance(kind, ArrayKind):
        return ArrayKind(
            kind.dtype,
            kind.ndim,
            dense=not kind.ndim,
            unit_stride=False,
            large=True,
            fixed=kind.fixed,
        )
    return kind._replace(bounds=None) if isinstance(kind, NumberKind) else kind


def with_sizes(
    kinds: Sequence[Kind], leaves: Sequence[Any], axes: Collection[tuple[int, int]]
) -> list[Kind]:
    """`kinds`, compiled for the sizes that the leaves have along these `axes` of these places."""
    kinds = list(kinds)
    for place, axis in sorted(axes):
        if isinstance(kind := kinds[place], ArrayKind):
            kinds[place] = kind._replace(fixed=(*kind.fixed, (axis, leaves[place].shape[axis])))
    return kinds


def is_static(leaf: Any) -> bool:
    function = callable(leaf) and not isinstance(leaf, torch.nn.Module)
    constant = leaf is None or isinstance(leaf, str | torch.dtype | np.dtype | Enum)
    return constant or (function and isinstance(leaf, Hashable))


def _describe(leaf: Any) -> str:
    return "an integer beyond 64 bits" if isinstance(leaf, int) else f"a {type(leaf).__name__}"


def _array_kind(tensor: torch.Tensor, name: str, dense: bool) -> ArrayKind:
    if tensor.dtype not in _DTYPES or tensor.layout != torch.strided or tensor.is_nested:
        raise LaunchError(
            f"Argument `{name}` is a {tensor.layout} tensor of {tensor.dtype}, but a kernel takes "
            "only strided tensors of floats of 16 bits or more, integers or booleans.",
            remedy="Use to_dense() on a sparse tensor. In Duplicated, pass torch.view_as_real(z).",
        )
    if tensor.is_neg() or _torch_private.is_wrapper_subclass(tensor):
        raise LaunchError(
            f"Argument `{name}` is a {type(tensor).__name__} whose values are not in its memory.",
            remedy="Pass a plain tensor: from to_local(), full_tensor() or resolve_neg(), say.",
        )
    dense = dense or tensor.is_contiguous()
    span = 0 if dense else extent(tensor.shape, tensor.stride())
    large = max(span, math.prod(tensor.shape), *tensor.shape) > MODEST
    return ArrayKind(
        _DTYPES[tensor.dtype], tensor.ndim, dense, dense or tensor.stride(-1) == 1, large
    )


@dataclass
class Parameters:
    """The IR's side of a signature. `arrays` and `numbers` are keyed by the leaf's place."""

    arrays: dict[int, Array] = field(default_factory=dict)
    numbers: dict[int, Value] = field(default_factory=dict)
    bounds: dict[Value, Interval] = field(default_factory=dict)
    arguments: list[Any] = field(default_factory=list)  # For the front end.
    fixed_sizes: dict[Value, int] = field(default_factory=dict)

    @classmethod
    def declare(cls, kinds: Sequence[Kind], names: Sequence[str]) -> Parameters:
        self = cls()
        places = iter(range(len(kinds)))
        shapes: dict[int, tuple[Value, ...]] = {}

        def argument(place: int) -> Any:
            match kinds[place]:
                case TupleKind(tuple_class, length):
                    elements = [argument(next(places)) for _ in range(length)]
                    return frontend.rebuild(frontend.sequence_class(tuple_class), elements)
                case ArrayKind() as kind:
                    like = shapes[kind.shaped_like] if kind.shaped_like is not None else None
                    array = self.arrays[place] = self._array(kind, names[place], like)
                    shapes[place] = array.shape
                    return array
                case SameAs(leaf):
                    shapes[place] = self.arrays[leaf].shape
                    return self.arrays[leaf]
                case NumberKind(dtype, bounds, weak, narrow):
                    value = self.numbers[place] = self._value(dtype, bounds)
                    return (
                        frontend.Weak(value) if weak else frontend.element(value, narrow or dtype)
                    )
                case StaticKind(constant):
                    return frontend.Static(constant)

        self.arguments = [argument(place) for place in places]
        return self

    def all(self) -> tuple[Array | Value, ...]:
        arrays = self.arrays.values()
        sizes = dict.fromkeys(x for array in arrays for x in (*array.shape, *(array.strides or ())))
        return (*arrays, *(x for x in sizes if not isinstance(x, Const)), *self.numbers.values())

    def _value(self, dtype: DType, bounds: Interval | None) -> Value:
        value = Value(dtype)
        if bounds:
            self.bounds[value] = bounds
        return value

    def _array(self, kind: ArrayKind, name: str, shape: tuple[Value, ...] | None) -> Array:
        def sizes(count: int) -> tuple[Value, ...]:
            return tuple(
                self._value(I64, (0, HUGE if kind.large else MODEST)) for _ in range(count)
            )

        strides = None
        if not kind.dense:
            strides = (*sizes(kind.ndim - 1), *((Const(I64, 1),) if kind.unit_stride else sizes(1)))
        shape = shape or sizes(kind.ndim)
        for axis, size in kind.fixed:
            self.fixed_sizes[shape[axis]], self.bounds[shape[axis]] = size, (size, size)
        return Array(
            name, kind.dtype, shape, strides=strides, aliased=kind.aliased, large=kind.large
        )
