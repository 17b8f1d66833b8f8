"""Computing an index somewhere else than it stands, and without its checks."""

from __future__ import annotations

from collections.abc import Callable

from refluent.compiler.analysis.flow import parts
from refluent.compiler.analysis.sites import Axes, IndexKind, Plane
from refluent.compiler.builder import Builder
from refluent.compiler.dtypes import I64
from refluent.compiler.ir import TRUE, Array, Const, Op, Value
from refluent.compiler.terms import Term


def restate(b: Builder, value: Value, given: Callable[[Value], Value | None]) -> Value:
    """Writes `value` anew, without checks or branches, from the values that `given` replaces."""
    written: dict[Value, Value] = {}

    def write(value: Value) -> Value:
        if known := written.get(value) or given(value):
            return known
        assert value.op is not None
        operands = tuple(map(write, parts(value) or ()))
        name = "select" if value.op.name == "if" else value.op.name
        written[value] = operands[0] if name == "check" else b.primitive(name, operands, value.type)
        return written[value]

    return write(value)


def are_inside(b: Builder, array: Array, indices: list[Value]) -> Term:
    exists = b.term(TRUE)
    for index, extent in zip(indices, array.shape, strict=True):
        exists &= b.apply("below", b.cast(index, I64), extent)
    return exists


def load_if_inside(b: Builder, load: Op, indices: list[Value]) -> Value:
    """Zero stands for an element that is out of bounds, whose check fails before it is used."""
    exists = are_inside(b, load.array, indices)
    nothing = Const(load.result.type, 0)
    return b.branch(exists.value, lambda: [b.load(load.array, indices)], lambda: [nothing])[0]


def own_element(
    b: Builder, array: Array, axes: Axes, plane: Plane, free: Value | None = None
) -> tuple[list[Value], Term]:
    """The indices of this thread's element, and whether the array has it."""
    constants, indices, exists = iter(plane), [], b.term(TRUE)
    for axis, length in zip(axes, array.shape, strict=True):
        if isinstance(axis, int):
            index = b.grid_index(axis).value
        else:
            index = free if free and axis is IndexKind.FREE else Const(I64, next(constants))
        indices.append(index)
        exists &= b.apply("lt", index, length)
    return indices, exists
