"""Finds the loops in which each thread walks along a row of its own, as in `x[i, t]`."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field

from refluent.compiler.analysis.flow import (
    contains,
    defined_in,
    ingredients,
    parts,
    unchecked,
    uses,
)
from refluent.compiler.analysis.memory import storage, written
from refluent.compiler.dtypes import I64
from refluent.compiler.ir import COLLECTIVES, THREAD, Array, Const, Op, Space, Value

_DEEPEST = 10
_SAME, _ADJACENT, _FAR = range(3)  # How a value differs between neighbouring threads.
_LONG_ROW = 16
_SIGNS = {"add": (1, 1), "sub": (1, -1), "neg": (-1,), "check": (1,)}


@dataclass
class Walk:
    """Accesses to `array[*row, place]`, or to all the constant channels of `array[*row, place, c]`.

    In each iteration `place` moves by `direction`, which is 1 or -1.
    """

    array: Array
    row: tuple[Value, ...]
    place: Value
    direction: int
    sites: dict[Op, tuple[Value, ...]] = field(default_factory=dict)  # With their channel, if any.

    @property
    def channels(self) -> list[tuple[Value, ...]]:
        if len(self.row) + 1 == self.array.ndim:
            return [()]
        return [(Const(I64, k),) for k in range(len({*self.sites.values()}))]

    def has(self, name: str) -> bool:
        return any(op.name == name for op in self.sites)


def walks_in(loop: Op) -> list[Walk]:
    """Those whose loads could come some iterations earlier, and their stores some later."""
    (body,) = loop.blocks
    ops, used = list(body.walk()), set(uses(body))
    signals = any(op.name == "atomic" and op.result in used for op in ops)
    if signals or any(contains(op, {"loop", "fence", *COLLECTIVES}) for op in body.ops):
        return []
    found: dict[Hashable, Walk] = {}
    slopes, changing = _Slopes(loop), written(body)
    for op in ops:
        if op.name in ("load", "store") and (walk := slopes.walk_of(op)):
            found.setdefault((walk.array, walk.row, walk.place), walk).sites |= walk.sites

    def may_move(walk: Walk) -> bool:
        array, place = walk.array, storage(walk.array)
        if place not in changing:
            return True
        alone = all(op in walk.sites for op in ops if op.array and storage(op.array) == place)
        return alone and (array.dtype is array.dtype.computed or not walk.has("load"))

    return [x for x in found.values() if {*x.sites.values()} == {*x.channels} and may_move(x)]


class _Slopes:
    def __init__(self, loop: Op) -> None:
        (body,) = loop.blocks
        self.iteration, self.inner = body.params[0], defined_in(body)

    def walk_of(self, op: Op) -> Walk | None:
        array, indices = op.array, [unchecked(x) for x in op.indices]
        if array.space is not Space.GLOBAL or not all(x.type is I64 for x in indices):
            return None
        channel: tuple[Value, ...] = ()
        if array.strides is None and len(indices) > 1 and isinstance(indices[-1], Const):
            channel = (indices.pop(),)
        if not indices or (array.strides and array.strides[-1] != Const(I64, 1)):
            return None
        *row, place = indices
        direction = self.of(place)
        if direction not in (1, -1) or any(self.of(x) != 0 for x in row):
            return None
        is_own = _spread(place) == _FAR or any(_spread(x) != _SAME for x in row)
        return Walk(array, tuple(row), place, direction, {op: channel}) if is_own else None

    def of(self, value: Value, depth: int = _DEEPEST) -> int | None:
        """How much it grows in each iteration, if that is constant."""
        if value is self.iteration or self.inner.isdisjoint(ingredients([value], self.inner)):
            return int(value is self.iteration)
        op = value.op
        if op is None or op.name not in _SIGNS or depth == 0:
            return None
        signs, slopes = _SIGNS[op.name], [self.of(x, depth - 1) for x in parts(value) or ()]
        known = [sign * x for sign, x in zip(signs, slopes, strict=True) if x is not None]
        return sum(known) if len(known) == len(slopes) else None


def _spread(value: Value, depth: int = _DEEPEST) -> int:
    """A guess. It looks past guards, which nearly all threads pass."""
    op = value.op
    if op is None or depth == 0 or op.name in ("floordiv", "shr", "loop"):
        return _ADJACENT if value is THREAD[0] else _SAME
    direct = parts(value) or op.operands
    if op.name in ("if", "select"):
        direct = direct[1:]
    widest = max((_spread(x, depth - 1) for x in direct), default=_SAME)
    if op.name == "mul" and widest != _SAME:
        is_short = any(isinstance(x, Const) and abs(x.value) < _LONG_ROW for x in direct)
        return widest if is_short else _FAR
    return widest
