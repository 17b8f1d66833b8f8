"""Which of a loop's `scale`s may be tried as plain products, and what a second try must undo.

`scale` differs from a product only where that is NaN. So a run that makes no NaN was right.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection
from typing import NamedTuple

from refluent.compiler.analysis.flow import defined_in, merges, reachable
from refluent.compiler.analysis.memory import storage
from refluent.compiler.ir import Array, Block, Const, Hint, Op, Space, Value
from refluent.compiler.operations import REPEATABLE, WARP_COLLECTIVES, WRITES

# Beyond what the tests for a NaN cost: as much as a product for each sum, and a third for a store.
FEWEST_PRODUCTS = 8
FEWEST_SHARING = 3
_MOST_SAVED = 64  # Elements of local arrays.

# A NaN that goes into one of these comes out, or does not matter.
_PASSING_NAN = frozenset({"add", "sub", "neg", "mul", "fma", "scale", "div", "select", "shuffle"})


class PlainProducts(NamedTuple):
    """A second run must leave out the `sums` that the first made, and restore the `saved`."""

    products: frozenset[Op] = frozenset()
    sums: tuple[Op, ...] = ()
    saved: tuple[Array, ...] = ()


def plain_products(loop: Op, all_sums: Collection[Op]) -> PlainProducts:
    """For an innermost loop. `all_sums` are the function's `plain_sums`."""
    ops = list(loop.blocks[0].walk())
    if not (products := {op for op in ops if op.name == "scale"}):
        return PlainProducts()
    deciding = _deciding(loop)
    products = {op for op in products if op.result not in deciding}
    effects = [op for op in ops if op.name not in REPEATABLE and op.name != "prefetch"]
    if not effects:
        return PlainProducts(frozenset(products))
    writes = [op for op in effects if op.name in WRITES and op.attr is not Hint.SCRATCH]
    kinds = defaultdict(set)
    for op in ops:
        if op.array and op.name != "prefetch":
            kinds[storage(op.array)].add("sum" if op in all_sums else op.name)
    mixed = [op.array for op in writes if kinds[storage(op.array)] not in ({"sum"}, {"store"})]
    saved = tuple(dict.fromkeys(mixed))
    can_run_again = all(op.name in WRITES | WARP_COLLECTIVES for op in effects) and (
        sum(map(_elements, saved)) <= _MOST_SAVED
    )
    sums = tuple(x for x in writes if x in all_sums)
    plain = PlainProducts(frozenset(products), sums, saved)
    factors = [factor for factor, _ in shared_factors(loop, plain).values()]  # Each is tested once.
    tests = len(sums) - len(factors) + len({*factors}) + (len(writes) - len(sums)) / 3
    pays = products and len(products) >= FEWEST_PRODUCTS + tests
    return plain if can_run_again and pays else PlainProducts()


def shared_factors(loop: Op, plain: PlainProducts) -> dict[Op, tuple[Value, Value]]:
    """The sums that scale a vector from before the loop, each with the factor and its element."""
    inner, found = defined_in(loop.blocks[0]), {}
    for op in plain.sums:
        if (product := op.operands[-1].op) in plain.products:
            for factor, lasting in (product.operands, product.operands[::-1]):
                if factor in inner and lasting not in inner:
                    found[op] = factor, lasting
    counts = Counter(factor for factor, _ in found.values())
    return {op: pair for op, pair in found.items() if counts[pair[0]] >= FEWEST_SHARING}


def _elements(array: Array) -> float:
    """Or infinity, if a thread cannot save and restore it."""
    sizes = [x.value if isinstance(x, Const) else math.inf for x in array.shape]
    return math.prod(sizes) if array.space is Space.LOCAL else math.inf


def _deciding(loop: Op) -> set[object]:
    """The values in which a NaN could go unnoticed, as it does in a comparison or a maximum."""
    sources: dict[object, list[object]] = defaultdict(list)
    roots: list[object] = []
    for op in Block(ops=[loop]).walk():
        for source, target in merges(op):
            sources[target].append(source)
        for result in () if op.blocks else op.results:
            sources[result] += (*op.operands, *([storage(op.array)] if op.array else ()))
        if op.name in WRITES:
            sources[storage(op.array)].append(op.operands[-1])
        is_rounding = op.name == "cast" and op.result.type.is_float
        is_kept = op.name in WRITES and op.attr not in ("max", "min", "nanmax", "nanmin", "cas")
        if not (op.blocks or op.name in _PASSING_NAN or is_rounding or is_kept):
            roots += op.operands
    return reachable(roots, sources)
