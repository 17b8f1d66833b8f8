"""Proves that a block's threads use different rows of an array between two barriers.

A barrier in a loop keeps them all in one iteration, so they agree on its number. Then these cannot
meet, whatever the columns are:

    loop t:
      barrier
      v = load a[t - 1, any]          or a[(t + 1) % 2, any]
      store a[t, any]                 or a[t % 2, any]

The same holds for diagonals, along which the sum or the difference of two indices is the same.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations, product
from typing import NamedTuple

from refluent.compiler.analysis.flow import nested, producer
from refluent.compiler.analysis.ranges import Linear, Ranges, combine
from refluent.compiler.analysis.uniformity import ACROSS_BLOCKS, variations
from refluent.compiler.ir import Block, Const, Function, Op, Value
from refluent.compiler.operations import BLOCK_COLLECTIVES


class _Row(NamedTuple):
    """The index `terms + offset`, modulo `period` unless that is 0."""

    terms: Linear
    offset: int
    period: int


class Lockstep:
    """`function` must be converged."""

    def __init__(self, function: Function) -> None:
        self._variation, self._loops = variations(function), dict(nested(function.body))
        ranges = Ranges(function.bounds)
        accesses = (op for op in ranges.walk(function.body) if op.array)
        self._rows = {op: list(_rows(op, ranges)) for op in accesses}

    def keeps_apart(self, a: Op, b: Op) -> bool:
        """Whether, in one block and with no barrier between them, they reach different elements."""
        for x, y in zip(self._rows[a], self._rows[b], strict=True):
            gap = x.offset - y.offset
            differ = (x.terms, x.period) == (y.terms, y.period) and gap % (x.period or 2**64)
            if differ and self._agree_on(x.terms, a, b):
                return True
        return False

    def _agree_on(self, terms: Linear, a: Op, b: Op) -> bool:
        changing = {x for x in terms if self._variation[x] & ~ACROSS_BLOCKS}
        loops = [x for x in self._loops[a] if x in self._loops[b]]
        counted = [x.blocks[0] for x in loops if x.blocks[0].params[0] in changing]
        if len(counted) < len(changing):
            return False
        return not counted or _in_one_iteration(counted[-1], a, b)


def _rows(access: Op, ranges: Ranges) -> Iterator[_Row]:
    indices = [(producer(x, "check") or (x,))[0] for x in access.indices]
    yield from (_row(x, ranges) for x in indices)
    for (x, y), sign in product(combinations(map(ranges.form, indices), 2), (1, -1)):
        terms = dict(combine(x, y, sign))
        yield _Row(terms, terms.pop(None, 0), 0)


def _row(index: Value, ranges: Ranges) -> _Row:
    period = 0
    match producer(index, "mod"), producer(index, "and"):
        case (dividend, Const(value=divisor)), _ if divisor > 0:
            index, period = dividend, divisor
        case _, (masked, Const(value=mask)) if mask > 0 and not mask & mask + 1:
            index, period = masked, mask + 1
    terms = dict(ranges.form(index))
    return _Row(terms, terms.pop(None, 0), period)


def _in_one_iteration(body: Block, a: Op, b: Op) -> bool:
    """Not if one is after the last barrier, where it overlaps the next iteration's first part."""
    barriers = [k for k, op in enumerate(body.ops) if op.name in BLOCK_COLLECTIVES]
    places = [k for k, op in enumerate(body.ops) if not {a, b}.isdisjoint(Block(ops=[op]).walk())]
    return bool(barriers) and not (places[0] < barriers[0] and places[-1] > barriers[-1])
