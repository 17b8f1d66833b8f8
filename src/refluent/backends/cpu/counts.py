"""Counts that only a launch's arguments settle, such as how often an operation runs."""

from __future__ import annotations

from collections.abc import Iterator

from refluent.compiler.dtypes import I64
from refluent.compiler.ir import FOREVER, Block, Const, Function, Op, Value

# The factors of a count.
Product = tuple[Value, ...]

# The factor for a loop whose count is not known, and a guess at it.
UNKNOWN_TRIPS, USUAL_TRIPS = Value(I64), 32


def factors(value: Value) -> Product:
    op = value.op
    if op and op.name in ("cast", "check") and op.operands[0].type.is_integer:
        return factors(op.operands[0])
    if op and op.name == "mul":
        return factors(op.operands[0]) + factors(op.operands[1])
    return (value,)


def is_known_at_launch(value: Value, kernel: Function) -> bool:
    return isinstance(value, Const) or value in kernel.params


def with_repeats(
    block: Block, kernel: Function, repeats: Product = ()
) -> Iterator[tuple[Op, Product]]:
    """Every operation in program order, with about how often a thread runs it."""
    for op in block.ops:
        yield op, repeats
        trips = _trips(op.operands[0], kernel) if op.name == "loop" else ()
        for inner in op.blocks:
            yield from with_repeats(inner, kernel, repeats + trips)


def _trips(count: Value, kernel: Function) -> Product:
    if count.op and count.op.name == "add" and isinstance(count.op.operands[1], Const):
        count = count.op.operands[0]
    known = count != FOREVER and all(is_known_at_launch(x, kernel) for x in factors(count))
    return factors(count) if known else (UNKNOWN_TRIPS,)
