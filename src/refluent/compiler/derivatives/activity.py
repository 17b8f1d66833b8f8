"""Which values and arrays a derivative has to pass through."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from refluent.compiler.analysis.flow import merges, reachable
from refluent.compiler.ir import Array, Function, Op, Value
from refluent.compiler.primitives import PRIMITIVES


class Activity:
    """`varied` things depend on the inputs, `useful` ones affect the outputs; `x in it` is both.

    An array counts as a whole, and for the whole launch.
    """

    def __init__(self, function: Function, inputs: Iterable[Any], outputs: Iterable[Any]) -> None:
        forwards: dict[object, list[object]] = defaultdict(list)
        backwards: dict[object, list[object]] = defaultdict(list)
        for op in function.body.walk():
            for source, target in _flows(op):
                if _is_float(source) and _is_float(target):
                    forwards[source].append(target)
                    backwards[target].append(source)
        self.varied = reachable(inputs, forwards)
        self.useful = reachable(outputs, backwards)

    def __contains__(self, item: object) -> bool:
        return item in self.varied and item in self.useful

    def include(self, values: Collection[Value]) -> None:
        """Takes new values to be active."""
        self.varied.update(values)
        self.useful.update(values)


def _is_float(item: Value | Array) -> bool:
    return (item.type if isinstance(item, Value) else item.dtype).is_float


def _flows(op: Op) -> Iterator[tuple[Any, Any]]:
    if op.name in PRIMITIVES:
        partials = zip(op.operands, PRIMITIVES[op.name].partials, strict=False)
        yield from ((operand, op.result) for operand, partial in partials if partial)
    elif op.array is not None:
        yield from ((value, op.array) for value in op.operands[op.array.ndim :])
        yield from ((op.array, result) for result in op.results)
    elif op.name in ("check", "shuffle", "keep"):
        yield op.operands[0], op.result
    else:
        yield from merges(op)
