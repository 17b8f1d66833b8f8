"""Finds the sums in a loop's body that are cheaper to keep on a tape than to compute again.

A loop is run once more just before it is swept, to tape what it carries. A long sum that this run
needs, such as an attention score, can go on the tape too. The sweep needs none of its partial sums.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import NamedTuple

from refluent.compiler.analysis.flow import merges, nested, reachable, uses
from refluent.compiler.ir import Array, Block, Op, Value

FEWEST_TERMS = 8
_MOST_KEPT = 4


class Memo(NamedTuple):
    """Where an iteration's long sums are: at `place` in their `tapes`."""

    tapes: dict[Value, Array]
    place: Value
    is_filled: bool


def long_sums(loop: Op) -> list[Value]:
    """Those that a taped value depends on. An inner loop that only adds is one sum."""
    (body,) = loop.blocks
    counts, terms = Counter(uses(body)), dict[Value, int]()
    for op in (op for op, around in nested(body) if not around):
        if op.name == "loop":
            carried = zip(op.blocks[0].params[1:], op.results, strict=True)
            if not _nonlinear(op.blocks[0]):
                terms |= {result: FEWEST_TERMS for _, result in carried if result.type.is_float}
        elif (addends := _addends(op)) and op.result.type.is_float:
            parts = [terms.pop(x, 1) if counts[x] == 1 else 1 for x in addends]
            terms[op.result] = sum(parts) + (op.name == "fma")
    found = [x for x, count in terms.items() if count >= FEWEST_TERMS and x not in body.results]
    if not found:
        return []
    made_of: dict[Value, list[Value]] = defaultdict(list)
    for op in (loop, *body.walk()):
        for source, target in merges(op):
            made_of[target].append(source)
        for result in op.results:
            made_of[result] += op.operands
    needed = reachable(_nonlinear(body), made_of)
    return [x for x in found if x in needed][:_MOST_KEPT]


def _addends(op: Op) -> tuple[Value, ...]:
    return op.operands if op.name in ("add", "sub") else op.operands[2:] if op.name == "fma" else ()


def _nonlinear(body: Block) -> set[Value]:
    """The carried floats that are not only added to, so that the sweep will read them."""
    found: set[Value] = set()
    carried = {x: x for x in body.params[1:] if x.type.is_float}  # Each partial sum's first term.
    for op in body.walk():
        addends = _addends(op)
        for operand in filter(carried.__contains__, op.operands):
            if op.operands.count(operand) == addends.count(operand):
                carried.setdefault(op.result, carried[operand])
            else:
                found.add(carried[operand])
    return found
