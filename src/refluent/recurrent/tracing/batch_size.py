"""The batch size as a cell sees it while traced: an int that notes what is asked of it.

A trace serves every batch size that answers those questions the same way.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

Operations = tuple[tuple[Callable[[Any, Any], Any], float], ...]
_ROUNDING = (operator.floordiv, operator.mod, operator.and_)


class Condition(NamedTuple):
    """Applying `operations` in turn to the batch size, each with its number, gave `outcome`."""

    operations: Operations
    outcome: bool

    def holds(self, batch: Any) -> bool:
        for operation, number in self.operations:
            batch = operation(batch, number)
        return batch == self.outcome


def _following(operation: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def method(self: BatchSize, other: Any) -> Any:
        if type(other) not in (int, float):
            return operation(int(self), int(other) if isinstance(other, BatchSize) else other)
        result, operations = operation(int(self), other), (*self.operations, (operation, other))
        if type(result) is bool:
            self.conditions.add(Condition(operations, result))
        elif operation in _ROUNDING:
            # If both traces get this number, comparing them cannot show that it may change.
            self.conditions.add(Condition((*operations, (operator.eq, result)), True))
        return BatchSize(result, self.conditions, operations) if type(result) is int else result

    return method


def _taken_from(size: Any, number: Any) -> Any:
    return number - size


class BatchSize(int):
    """The result of `operations` on the batch size. Comparing it adds to `conditions`."""

    conditions: set[Condition]
    operations: Operations

    def __new__(
        cls, value: int, conditions: set[Condition], operations: Operations = ()
    ) -> BatchSize:
        self = super().__new__(cls, value)
        self.conditions, self.operations = conditions, operations
        return self

    def __neg__(self) -> int:
        return self * -1

    def __bool__(self) -> bool:
        return self != 0

    __hash__ = int.__hash__
    __eq__, __ne__ = _following(operator.eq), _following(operator.ne)
    __lt__, __le__ = _following(operator.lt), _following(operator.le)
    __gt__, __ge__ = _following(operator.gt), _following(operator.ge)
    __add__ = __radd__ = _following(operator.add)
    __mul__ = __rmul__ = _following(operator.mul)
    __sub__, __rsub__ = _following(operator.sub), _following(_taken_from)
    __and__ = _following(operator.and_)
    __floordiv__, __mod__ = _following(operator.floordiv), _following(operator.mod)
