"""Makes all the choices between two numbers break a tie in the same way.

Smooth functions are often written in pieces, to keep them from overflowing:

    max(a, b) + log1p(exp(-abs(a - b)))

Where `a == b`, each piece could take either side's slope. Their total is the function's derivative
only if they all take the same side. No value changes, but for the sign of a zero from `fmin`.

Two choices may also meet at one point without comparing the same numbers, as in an ELU:

    max(0, x) + min(0, alpha * (exp(x) - 1))

So each is first solved for the plainest numbers that decide it, here `x` and 0. Products that are
compared with zero meet wherever a factor that they share is zero, so that factor gets a side.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

from refluent.compiler.analysis.flow import defined_in, producer, uses
from refluent.compiler.ir import Block, Const, Function, Op, Value
from refluent.compiler.passes.rewrite import Rewriter, Values, zero
from refluent.compiler.primitives import PRIMITIVES, sign
from refluent.compiler.terms import Term

Pair = tuple[Value, Value]  # The first counts as the greater.

_FIRST_IS_GREATER, _SECOND_IS_GREATER = ("lt", "max", "fmax"), ("le", "min", "fmin")
# Increasing functions, each with a point at which its value is exact, and that value.
_INCREASING = {
    **dict.fromkeys(("expm1", "log1p", "tanh", "sinh", "asinh", "atanh", "atan", "erf"), (0, 0)),
    **dict.fromkeys(("exp", "exp2"), (0, 1)),
    **dict.fromkeys(("log", "log2", "log10"), (1, 0)),
    "sqrt": (1, 1),
    "sigmoid": (0, 0.5),
}
_MOST_STEPS = 16  # In solving one choice.
_DEEPEST_FACTOR = 6


class _Lean(NamedTuple):
    """The side that a tie between a pair goes to: 1 for its first, and -1 for its second.

    A product that is compared with zero leans as its zero factor does, times the sign of its other
    factor. `factors` holds both. Where they settle nothing it is `own`, which may be 0 for neither.
    If it is the product whose side is given, a factor leans as that does, in the same way.
    """

    own: int
    factors: tuple[tuple[_Lean, Value], ...] = ()


def break_ties_alike(function: Function) -> Function:
    pairs = {op: pair for op in function.body.walk() if (pair := _side(op))}
    fixed = {pair for op, pair in pairs.items() if not _is_free(op)}
    firsts = {frozenset(pair): pair for op, pair in reversed(pairs.items()) if op.name != "abs"}
    bound: dict[Pair, tuple[Value, ...]] = {}  # Factors of fixed choices, with the other factors.
    for choice, factor, others in _disputed_factors(pairs):
        firsts.setdefault(frozenset(factor), factor)
        if choice in fixed and choice[::-1] not in fixed and factor[::-1] not in bound:
            bound.setdefault(factor, others)

    def lean_of(pair: Pair, depth: int = 0) -> _Lean | None:
        if pair in fixed or pair[::-1] in fixed:
            own = (pair in fixed) - (pair[::-1] in fixed)
            return _Lean(own) if own else None
        first = firsts.get(frozenset(pair))
        own = (first == pair) - (first == pair[::-1])
        if others := bound.get(pair) or bound.get(pair[::-1]):
            given = _Lean(1 if pair in bound else -1)
            for other in others:
                given = _Lean(0, ((given, other),))
            return given._replace(own=own)
        both = _by_factors(pair) if depth < _DEEPEST_FACTOR else ()
        factors = tuple((lean, other) for x, other in both if (lean := lean_of(x, depth + 1)))
        return _Lean(own, factors) if own or factors else None

    leans = {op: lean for op, pair in pairs.items() if _is_free(op) and (lean := lean_of(pair))}
    changes = {op: lean for op, lean in leans.items() if op.name == "abs" or lean != _Lean(1)}
    return _Breaking(changes, defined_in(function.body)).run(function) if changes else function


def _side(op: Op) -> Pair | None:
    """Which number `op` takes for the greater, if they are equal. For `abs`, with a slope of 1."""
    if not (op.operands and op.operands[0].type.is_float):
        return None
    if op.name == "abs":
        return _solved(op.operands[0], zero(op.result.type))
    if op.name in _FIRST_IS_GREATER:
        return _solved(*op.operands)
    return _solved(*op.operands[::-1]) if op.name in _SECOND_IS_GREATER else None


def _solved(a: Value, b: Value) -> Pair:
    """Plainer numbers that compare as these do. To compare `x - y` with 0 is to compare `x` and
    `y`, and to compare `exp(x)` with 1 is to compare `x` and 0."""
    for _ in range(_MOST_STEPS):
        if isinstance(b, Const) and (plainer := _undone(a, b.value)):
            a, b = plainer
        elif isinstance(a, Const) and (plainer := _undone(b, a.value)):
            b, a = plainer
        else:
            break
    a, b = (Const(x.type, x.value + 0.0) if isinstance(x, Const) else x for x in (a, b))  # No -0.0.
    return a, b


def _undone(value: Value, level: float) -> Pair | None:
    """What compares as `value` and `level` do, without the last operation that made `value`."""
    if value.op is None:
        return None
    name, constant = value.op.name, partial(Const, value.type)
    match value.op.operands:
        case (x,) if name == "neg":
            return constant(-level), x
        case (x,) if name in _INCREASING and _INCREASING[name][1] == level:
            return x, constant(_INCREASING[name][0])
        case (x, Const(value=c)) if name in ("add", "sub"):
            return x, constant(level - c if name == "add" else level + c)
        case (Const(value=c), x) if name == "sub":
            return constant(c - level), x
        case (x, y) if name == "sub" and level == 0:
            return x, y
        case (x, Const(value=c)) if name in ("mul", "div") and c:
            root = constant(level / c if name == "mul" else level * c)
            return (x, root) if c > 0 else (root, x)
    return None


def _by_factors(pair: Pair) -> Iterator[tuple[Pair, Value]]:
    """Where a product is compared with zero, that comparison of each factor, with the other."""
    nothing = zero(pair[0].type)
    if nothing not in pair:
        return
    is_above = pair[1] == nothing
    product = pair[0] if is_above else pair[1]
    both = producer(product, "mul")
    for x, other in filter(None, (both, both[::-1], producer(product, "div"))):
        yield _solved(x, nothing) if is_above else _solved(nothing, x), other


def _all_factors(
    pair: Pair, product: Pair | None = None, others: tuple[Value, ...] = ()
) -> Iterator[tuple[Pair, Pair | None, tuple[Value, ...]]]:
    """`pair` and its factors at any depth, each with the product above it and all other factors."""
    yield pair, product, others
    for factor, other in _by_factors(pair) if len(others) < _DEEPEST_FACTOR else ():
        yield from _all_factors(factor, pair, (*others, other))


def _disputed_factors(pairs: dict[Op, Pair]) -> Iterator[tuple[Pair, Pair, tuple[Value, ...]]]:
    """Where choices about different products would take opposite sides of a shared factor: each
    choice but an `abs`, that factor, and the others. ReLUs alone are no dispute, so they keep the
    slope of 0 that they have in PyTorch."""
    taken: set[Pair] = set()
    products: dict[frozenset[Value], set[frozenset[Value]]] = defaultdict(set)
    found = [(op, *each) for op, pair in pairs.items() for each in _all_factors(pair)]
    for op, factor, product, _ in found:
        taken.update((factor, factor[::-1]) if op.name == "abs" else (factor,))
        products[frozenset(factor)].add(frozenset(product or ()))
    for op, factor, _, others in found:
        if op.name != "abs" and factor[::-1] in taken and len(products[frozenset(factor)]) > 1:
            yield pairs[op], factor, others


def _is_free(op: Op) -> bool:
    """Whether it can take the other side."""
    if op.name in ("min", "max"):
        return isinstance(bound := op.operands[0], Const) and not math.isnan(bound.value)
    return op.name in ("abs", "fmin", "fmax")


class _Breaking(Rewriter):
    def __init__(self, leans: dict[Op, _Lean], inner: set[Value]) -> None:
        super().__init__()
        self.leans, self.inner = leans, inner

    def inline(self, block: Block, *arguments: Value) -> Values:
        """Leaves in `self.values` only what is in scope."""
        results = super().inline(block, *arguments)
        for value in (*block.params, *(x for op in block.ops for x in op.results)):
            del self.values[value]
        return results

    def rewrite_all(self, ops: Iterable[Op]) -> None:
        """A choice that lacks a factor waits until it is needed, with what is computed from it."""
        waiting: dict[Value, Op] = {}
        for op in ops:
            needs_one = bool(waiting) and any(x in waiting for x in uses(Block(ops=[op])))
            if op.name in PRIMITIVES and (needs_one or self.lacks(self.leans.get(op, _Lean(0)))):
                waiting[op.result] = op
            elif needs_one:
                super().rewrite_all([*waiting.values(), op])
                waiting.clear()
            else:
                super().rewrite_all([op])
        super().rewrite_all(waiting.values())

    def lacks(self, lean: _Lean) -> bool:
        return any(self.here(other) is None or self.lacks(x) for x, other in lean.factors)

    def rewrite(self, op: Op) -> Values:
        if op not in self.leans:
            return super().rewrite(op)
        side = self.side(self.leans[op])
        if isinstance(side, int):
            return (self.taking(op, side > 0),)
        (alone,) = super().rewrite(op)
        same, swapped = self.taking(op, True), self.taking(op, False)
        return ((side > 0).select(same, (side < 0).select(swapped, alone)).value,)

    def side(self, lean: _Lean) -> Term | int:
        # At a tie one factor is zero, which leaves only the term that is about it.
        known = [(x, other) for x, y in lean.factors if (other := self.here(y)) is not None]
        if not known:
            return lean.own
        first, *rest = (sign(self.term(other)) * self.side(x) for x, other in known)
        total = sum(rest, start=first)
        return total.ne(0).select(total, lean.own) if lean.own else total

    def here(self, value: Value, depth: int = _DEEPEST_FACTOR) -> Value | None:
        """`value`, if it is in scope or is a formula of what is."""
        if value in self.values or value not in self.inner:
            return self.new(value)
        if not (depth and value.op and value.op.name in PRIMITIVES and value.type.is_float):
            return None  # Integer arithmetic may fault, ahead of its guard.
        found = [y for x in value.op.operands if (y := self.here(x, depth - 1)) is not None]
        is_whole = len(found) == len(value.op.operands)
        return self.primitive(value.op.name, tuple(found), value.type) if is_whole else None

    def taking(self, op: Op, its_own_side: bool) -> Value:
        operands = self.all_new(op.operands)
        if op.name == "abs":
            (x,) = operands
            return self.apply("rising_abs", x if its_own_side else self.apply("neg", x))
        if its_own_side:
            return self.apply(op.name, *operands)
        return self.apply(f"f{op.name.removeprefix('f')}", *operands[::-1])
