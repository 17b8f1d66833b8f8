"""Gives values that were computed with no derivative the derivative of a rule.

A rule is linear code in the inputs' tangents. Each of its terms is an `attach`, whose value is zero
and whose slope is the coefficient, so both modes follow it and a plain launch drops it. The
coefficients may use the results, which get their own derivatives from the same rule in turn.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from refluent.compiler.errors import DerivativeError
from refluent.compiler.frontend.emitter import Emitter
from refluent.compiler.ir import Const, Fault, Value
from refluent.compiler.terms import Term, bare

ORDERS = 3


def linear(e: Emitter, terms: Iterable[tuple[Term, Any]], start: Value | None = None) -> Term:
    """Has the value `start`, or zero, and as its tangent a sum of tangents times coefficients."""
    for x, coefficient in terms:
        slope = bare(coefficient)
        slope = slope if isinstance(slope, Value) else Const(x.type, slope)
        start = e.apply("attach", start or Const(x.type, 0), x.value, slope)
    assert start is not None
    return e.term(start)


def product(e: Emitter, coefficients: np.ndarray, tangents: np.ndarray) -> np.ndarray:
    """`coefficients @ tangents`."""
    rows = [[linear(e, zip(x, row, strict=True)) for x in tangents.T] for row in coefficients]
    return np.array(rows, dtype=object)


def refused(e: Emitter, value: Value, inputs: Sequence[Value], after: int = 0) -> Value:
    """`value`, of which `after` derivatives in the inputs can be taken, and no more."""
    total = linear(e, ((e.term(e.cast(x, value.type)), 1) for x in inputs)).value
    guard = e.apply("unknown_slope", Const(value.type, 0), total)
    for _ in range(after):
        guard = e.apply("attach", Const(value.type, 0), total, guard)
    return e.apply("attach", value, guard, 1)


def with_rule(
    e: Emitter,
    inputs: Sequence[Value],
    results: Sequence[Value],
    rule: Callable[[list[Term]], Sequence[Term | None]],
    orders: int = ORDERS,
) -> list[Term]:
    """`rule` takes the results, and gives what has each one's tangent."""
    values = [e.apply("detach", y) for y in results]
    guards = {y.type: refused(e, Const(y.type, 0), inputs) for y in values}
    current = [e.term(e.apply("attach", y, guards[y.type], 1)) for y in values]
    for _ in range(orders):
        pairs = zip(values, rule(current), strict=True)
        current = [linear(e, [(dy, 1)] if dy else [], y) for y, dy in pairs]
    return current


def only_if(e: Emitter, holds: Term, coefficient: Term, reason: str, remedy: str) -> Term:
    """A coefficient whose use, by a derivative, raises an error unless the condition holds."""
    fault = Fault(DerivativeError, reason, remedy, required=False)
    return e.term(e.check(coefficient.value, holds.value, fault))
