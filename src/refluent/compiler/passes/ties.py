"""Makes all the choices between two numbers break a tie in the same way.

Smooth functions are often written in pieces, to keep them from overflowing:

    max(a, b) + log1p(exp(-abs(a - b)))

Where `a == b`, each piece could take either side's slope. Their total is the function's derivative
only if they all take the same side. No value changes, but for the sign of a zero from `fmin`.

Two choices may also meet at one point without comparing the same numbers, as in an ELU:

    max(0, x) + min(0, alpha * (exp(x) - 1))

So each is first solved for the plainest numbers that decide it, here `x` and 0.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import islice

from refluent.compiler.analysis.flow import producer
from refluent.compiler.ir import Const, Function, Op, Value
from refluent.compiler.passes.rewrite import Rewriter, Values, zero
from refluent.compiler.primitives import sign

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
_MOST_STEPS = 16  # In solving one choice, and the factors of one product that are tried.


def break_ties_alike(function: Function) -> Function:
    pairs = {op: pair for op in function.body.walk() if (pair := _side(op))}
    known = {frozenset(pair): False for pair in pairs.values()}
    known |= {frozenset(pair): True for op, pair in pairs.items() if op.name != "abs"}
    # Choices about one product must agree whichever of its factors is zero, so they stay together.
    counts = Counter(map(frozenset, pairs.values()))
    groups: dict[frozenset[Value], dict[Op, Pair]] = defaultdict(dict)
    factors: dict[Op, Values] = {}
    for op, pair in pairs.items():
        may_move = _is_free(op) and counts[frozenset(pair)] == 1
        pair, factors[op] = _unscaled(pair, known) if may_move else (pair, ())
        groups[frozenset(pair)][op] = pair
    agrees: dict[Op, bool] = {}
    for sides in groups.values():
        fixed = {side for op, side in sides.items() if not _is_free(op)}
        first = next((side for op, side in sides.items() if op.name != "abs"), None)
        if first and len(fixed) <= 1:
            chosen = fixed.pop() if fixed else first
            agrees |= {x: side == chosen for x, side in sides.items() if _is_free(x)}
    changes = {op: x for op, x in agrees.items() if op.name == "abs" or factors[op] or not x}
    return _Breaking(changes, factors).run(function) if changes else function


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


def _unscaled(pair: Pair, known: dict[frozenset[Value], bool]) -> tuple[Pair, Values]:
    """Where a product is compared with zero, a `known` choice may be about one of its factors.

    Gives that choice, as it is if the other factors are positive, and those others. `known` says
    whether more than `abs` makes each choice, and such a one is preferred.
    """
    found = (x for x in islice(_by_factors(pair), _MOST_STEPS) if frozenset(x[0]) in known)
    return max(found, key=lambda x: (bool(x[1]), known[frozenset(x[0])], len(x[1])))


def _by_factors(pair: Pair, *others: Value) -> Iterator[tuple[Pair, Values]]:
    yield pair, others
    nothing = zero(pair[0].type)
    if nothing not in pair:
        return
    is_above = pair[1] == nothing
    product = pair[0] if is_above else pair[1]
    both = producer(product, "mul")
    for x, other in filter(None, (both, both[::-1], producer(product, "div"))):
        inner = _solved(x, nothing) if is_above else _solved(nothing, x)
        yield from _by_factors(inner, *others, other)


def _is_free(op: Op) -> bool:
    """Whether it can take the other side."""
    if op.name in ("min", "max"):
        return isinstance(bound := op.operands[0], Const) and not math.isnan(bound.value)
    return op.name in ("abs", "fmin", "fmax")


class _Breaking(Rewriter):
    def __init__(self, agrees: dict[Op, bool], factors: dict[Op, Values]) -> None:
        super().__init__()
        self.agrees, self.factors = agrees, factors

    def rewrite(self, op: Op) -> Values:
        if op not in self.agrees:
            return super().rewrite(op)
        if not self.factors[op]:
            return (self.taking(op, self.agrees[op]),)
        # A negative factor swaps the sides. With one of zero, this is a tie of its own.
        first, *others = (sign(self.term(x)) for x in self.all_new(self.factors[op]))
        direction = math.prod(others, start=first)
        same, swapped = (self.taking(op, x) for x in (self.agrees[op], not self.agrees[op]))
        (alone,) = super().rewrite(op)
        return ((direction > 0).select(same, (direction < 0).select(swapped, alone)).value,)

    def taking(self, op: Op, its_own_side: bool) -> Value:
        operands = self.all_new(op.operands)
        if op.name == "abs":
            (x,) = operands
            return self.apply("rising_abs", x if its_own_side else self.apply("neg", x))
        if its_own_side:
            return self.apply(op.name, *operands)
        return self.apply(f"f{op.name.removeprefix('f')}", *operands[::-1])
