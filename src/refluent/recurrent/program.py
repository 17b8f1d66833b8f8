"""The step program: one time step of a recurrence, as plain data that every schedule runs.

A step works on *vectors*: each batch row has its own, of a width that the program fixes. Rows
never meet, and nothing here depends on the number of steps T or of rows B. The backward pass of a
step program is another step program, so a schedule has no notion of gradients, or of any cell.

`h = tanh(x[t] + h @ weight.T)`, run on the tensors `[x, weight, h0, y, h_last]`, is::

    h, x, z, new = (Vector(id, 64) for id in range(4))
    StepProgram(
        tensors=(Sequence(f32), Weight(f32), PerRow(f32), Sequence(f32), PerRow(f32)),
        states=(State(h, next=new, initial=Segment(2), final=Segment(4)),),
        body=(
            Read(x, Segment(0)),
            Product(results=(z,), operands=(h,), weight=1),
            Map(results=(new,), operands=(x, z), function=tanh_of_sum),
            Write(new, Segment(3)),
        ),
    )
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import torch

if TYPE_CHECKING:
    from refluent.compiler import ir


@dataclass(frozen=True)
class Vector:
    """`width` numbers for each batch row, in the program's `dtype`. It is defined exactly once."""

    id: int
    width: int


@dataclass(frozen=True)
class Sequence:
    """A `(T, B, features)` tensor. One that is read may be boolean, and then reads as 0 or 1."""

    dtype: torch.dtype


@dataclass(frozen=True)
class Relay(Sequence):
    """A sequence that one of a program's `layers` writes, and later ones read."""


@dataclass(frozen=True)
class PerRow:
    """A `(B, features)` tensor: a constant of each row, or an initial or final state."""

    dtype: torch.dtype


@dataclass(frozen=True)
class PerFeature:
    """A `(features,)` tensor that all rows share, such as a bias."""

    dtype: torch.dtype


@dataclass(frozen=True)
class Weight:
    """The `(blocks, outputs, inputs)` tensor of a `Product`."""

    dtype: torch.dtype


TensorKind = Sequence | PerRow | PerFeature | Weight


@dataclass(frozen=True)
class Segment:
    """Features `offset` to `offset + width` of `tensors[tensor]`; the vector gives the width."""

    tensor: int
    offset: int = 0


@dataclass(frozen=True)
class State:
    """A vector carried between steps: `value` is the `next` of the step before.

    It starts from `initial`, or from zeros, and the last `next` is stored to `final` if there is
    one. Both are segments of `PerRow` tensors. `next` is any vector of the same width.
    """

    value: Vector
    next: Vector
    initial: Segment | None = None
    final: Segment | None = None


@dataclass(frozen=True)
class Read:
    """Load a segment of a `Sequence` at this step, or of a `PerRow` or `PerFeature` constant."""

    result: Vector
    source: Segment

    @property
    def results(self) -> tuple[Vector, ...]:
        return (self.result,)

    @property
    def operands(self) -> tuple[Vector, ...]:
        return ()


@dataclass(frozen=True)
class Write:
    """Store a vector to a segment of a `Sequence` at this step, rounded to that tensor's dtype."""

    operand: Vector
    target: Segment

    @property
    def results(self) -> tuple[Vector, ...]:
        return ()

    @property
    def operands(self) -> tuple[Vector, ...]:
        return (self.operand,)


@dataclass(frozen=True)
class Product:
    """`cat(results) = cat(operands) @ tensors[weight][0].T`, as `torch.nn.functional.linear`.

    With several `blocks` the product is block-diagonal: every operand and result is cut into that
    many equal parts, and `tensors[weight][n]` takes the n-th parts of the operands, joined, to the
    n-th parts of the results. A schedule may round the operands to the weight's dtype, and
    accumulates in the program's.
    """

    results: tuple[Vector, ...]
    operands: tuple[Vector, ...]
    weight: int
    blocks: int = 1


@dataclass(frozen=True)
class Map:
    """Apply a scalar function to each feature.

    The function has one parameter for each operand and one result for each result, all of the
    program's dtype. The results share one width; an operand has that width too, or has width 1
    and is broadcast.
    """

    results: tuple[Vector, ...]
    operands: tuple[Vector, ...]
    function: ir.Function


@dataclass(frozen=True)
class RowReduce:
    """Sum a vector's features, or take their maximum (NaN if any is), into a vector of width 1."""

    result: Vector
    operand: Vector
    kind: Literal["sum", "max"]

    @property
    def results(self) -> tuple[Vector, ...]:
        return (self.result,)

    @property
    def operands(self) -> tuple[Vector, ...]:
        return (self.operand,)


Operation = Read | Write | Product | Map | RowReduce


@dataclass(frozen=True, eq=False)
class StepProgram:
    """One step, and the tensors that a run of T steps reads and writes.

    The feature axis of every tensor but a `Weight` has stride 1, or size 1. All other strides are
    free, and may be 0 in a tensor that is only read. No element is both read and written in a run,
    or written twice.

    Attributes:
        tensors: What each tensor given to a runner is; operations refer to them by position.
        states: The vectors carried from step to step.
        body: The operations, each after those that define its operands.
        dtype: What vectors are computed and carried in, `torch.float32` or `torch.float64`.
        reverse: Whether time runs from T - 1 down to 0.
        allow_tf32: Whether products with float32 weights may round their factors to TF32.
        approximate: Whether maps may use functions that are only as accurate as float16.
        approximate_with_tf32: Whether they may do so wherever the products are rounded to TF32.
        ways: With 2, a run takes two sets of tensors, and for the second time runs the other way.
        layers: If it is a stack, the same work as several programs, each of which needs nothing of
            those after it. They have one more tensor, a `Relay` of `relay_width` features.
    """

    tensors: tuple[TensorKind, ...]
    states: tuple[State, ...]
    body: tuple[Operation, ...]
    dtype: torch.dtype = torch.float32
    reverse: bool = False
    allow_tf32: bool = False
    approximate: bool = False
    approximate_with_tf32: bool = False
    ways: int = 1
    layers: tuple[StepProgram, ...] = ()
    relay_width: int = 0

    def with_settings(self, **settings: Any) -> StepProgram:
        """A copy in which its layers have these attributes too."""
        layers = tuple(layer.with_settings(**settings) for layer in self.layers)
        return replace(self, layers=layers, **settings)

    @property
    def reads_relayed(self) -> bool:
        return self._has_relay(x.source for x in self.body if isinstance(x, Read))

    @property
    def writes_relayed(self) -> bool:
        return self._has_relay(x.target for x in self.body if isinstance(x, Write))

    def _has_relay(self, segments: Iterable[Segment]) -> bool:
        return any(isinstance(self.tensors[segment.tensor], Relay) for segment in segments)

    def __post_init__(self) -> None:
        defined = {state.value for state in self.states}
        for operation in self.body:
            _require(defined.issuperset(operation.operands), "an undefined operand", operation)
            _require(defined.isdisjoint(operation.results), "a second definition", operation)
            self._check(operation)
            defined.update(operation.results)
        _require(len({vector.id for vector in defined}) == len(defined), "a reused id", defined)
        for state in self.states:
            _require(state.next in defined, "an undefined next value", state)
            _require(state.next.width == state.value.width, "unequal widths", state)
            for segment in filter(None, (state.initial, state.final)):
                self._require_kind(segment.tensor, (PerRow,), state)

    def _check(self, operation: Operation) -> None:
        match operation:
            case Read(source=source):
                self._require_kind(source.tensor, (Sequence, PerRow, PerFeature), operation)
            case Write(target=target):
                self._require_kind(target.tensor, (Sequence,), operation)
            case Product(results, operands, weight, blocks):
                self._require_kind(weight, (Weight,), operation)
                divisible = all(vector.width % blocks == 0 for vector in results + operands)
                _require(divisible, "a width that its blocks do not divide", operation)
            case Map(results, operands):
                width = results[0].width
                agree = all(result.width == width for result in results)
                broadcast = all(operand.width in (1, width) for operand in operands)
                _require(agree and broadcast, "unequal widths", operation)
            case RowReduce(result):
                _require(result.width == 1, "a result wider than 1", operation)

    def _require_kind(self, tensor: int, kinds: tuple[type, ...], where: object) -> None:
        _require(isinstance(self.tensors[tensor], kinds), "the wrong kind of tensor", where)


def _require(condition: bool, fault: str, where: object) -> None:
    if not condition:
        raise ValueError(f"The step program has {fault} in {where}.")
