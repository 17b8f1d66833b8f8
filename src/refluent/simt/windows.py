"""Narrows an argument to the part that a launch touches, where the numbers passed say which.

`u[t + 1, i] = f(u[t, i])` is launched on `u[t : t + 2]`, with `t` taken off each first index. So
only those rows are saved for the backward pass, and only they get a gradient.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from refluent.compiler.analysis.flow import parts, sources
from refluent.compiler.dtypes import I64
from refluent.compiler.ir import Array, Const, Function, Op, Space, Value
from refluent.compiler.passes.rewrite import Rewriter, Values
from refluent.compiler.primitives import evaluate, scalar
from refluent.simt.planner import Planner
from refluent.simt.signature import ArrayKind, Kind, Parameters
from refluent.simt.variants import Translation

_DEEPEST_FORMULA, _MOST_INDICES = 12, 16


class Footprint(NamedTuple):
    """Along this `axis` of an array, each index is one of these formulas of the parameters."""

    axis: int
    indices: tuple[Value, ...]

    def rows(self, scalars: Mapping[Value, Any], length: int) -> range:
        """An index that is out of bounds is never used."""
        found = [int(_value_of(index, scalars)) for index in self.indices]
        inside = [index for index in found if 0 <= index < length] or [0]
        return range(min(inside), max(inside) + 1)


def find_windows(function: Function, numbers: Collection[Value]) -> dict[Array, Footprint]:
    """Only those that move with the `numbers`, since others do not make a history."""
    indices: dict[Array, list[Values]] = defaultdict(list)
    for op in function.body.walk():
        if op.array and op.array.space is Space.GLOBAL and op.array.dtype.is_float:
            indices[op.array].append(op.indices)
    parameters, found = set(function.params), dict[Array, Footprint]()
    fixed = function.fixed_values()
    for array, accesses in indices.items():
        for axis, along in enumerate(zip(*accesses, strict=True)):
            distinct = tuple(dict.fromkeys(along))
            if len(distinct) > _MOST_INDICES or array.shape[axis] in fixed:
                continue
            deciding = {
                x
                for index in distinct
                for x in sources(index, _DEEPEST_FORMULA)
                if not isinstance(x, Const)
            }
            if deciding <= parameters and not deciding.isdisjoint(numbers):
                found.setdefault(array, Footprint(axis, distinct))
    return found


def _value_of(value: Value, scalars: Mapping[Value, Any]) -> Any:
    if value.op is None:
        return scalar(value.type, value.value if isinstance(value, Const) else scalars[value])
    operands = [_value_of(x, scalars) for x in parts(value) or ()]
    if value.op.name == "check":
        return operands[0]
    return evaluate("select" if value.op.name == "if" else value.op.name, value.type, *operands)


class WindowedPlanner(Planner):
    """Its leaves are those of `whole`, and then each window's start and its axis's full length.

    `axes` has the axis for each narrowed leaf's place.
    """

    def __init__(self, whole: Planner, axes: Mapping[int, int]) -> None:
        super().__init__(whole.name, whole.position, debug=whole.debug)
        self.whole, self.axes = whole, axes

    def kinds(self, leaves: Sequence[Any], dense: bool) -> list[Kind]:
        """A window that happens to have another leaf's shape does not share its sizes."""
        return [
            kind._replace(shaped_like=None)
            if isinstance(kind, ArrayKind)
            and not self.axes.keys().isdisjoint((k, kind.shaped_like))
            else kind
            for k, kind in enumerate(super().kinds(leaves, dense))
        ]

    def argument_name(self, place: int, leaves: Sequence[Any]) -> str:
        return self.whole.argument_name(place, leaves)

    def translate(self, kinds: Sequence[Kind], names: Sequence[str]) -> Translation:
        own = len(kinds) - 2 * len(self.axes)
        plain = self.whole.translate(kinds[:own], names[:own])
        added = Parameters.declare(kinds[own:], names[own:])
        b, numbers = _Shifting(), iter(added.numbers.values())
        for place, axis in self.axes.items():
            array = plain.parameters.arrays[place]
            b.starts[array], b.values[array.shape[axis]] = (axis, next(numbers)), next(numbers)
        parameters = replace(
            plain.parameters,
            numbers=plain.parameters.numbers | {own + k: x for k, x in added.numbers.items()},
            bounds=plain.parameters.bounds | added.bounds,
        )
        return Translation(self.name, parameters, b.run(plain.function).body, plain.bindings, False)


class _Shifting(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.starts: dict[Array, tuple[int, Value]] = {}

    def rewrite(self, op: Op) -> Values:
        if op.array not in self.starts:
            return super().rewrite(op)
        (axis, start), operands = self.starts[op.array], list(self.all_new(op.operands))
        operands[axis] = self.apply("sub", self.cast(operands[axis], I64), start)
        return self.like(op, operands)
