"""`@function.adjoint`: the rule is applied to each unit cotangent, which gives the Jacobian."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from refluent.compiler.analysis.memory import written_arrays
from refluent.compiler.frontend import arithmetic, rules, slopes, small, views
from refluent.compiler.frontend.emitter import Emitter
from refluent.compiler.frontend.items import NONE, ArrayView, Item, Static, noun
from refluent.compiler.frontend.numbers import as_float, float_type, is_real, number_kind
from refluent.compiler.ir import Block, Const, Value
from refluent.compiler.terms import Term

_MOST_OPERATIONS = 4000  # A rule that takes more for one order serves two orders, not three.


def attach(
    e: Emitter,
    result: Item,
    arguments: tuple[Item, ...],
    body: Block,
    rule: Callable[..., Item],
    depth: int,
) -> Item:
    """`result`, which `body` computed. `depth` says how many of these rules have led here."""
    outputs: list[Value] = []

    def note(y: Any) -> Any:
        if is_real(number_kind(y)):
            outputs.append(y := as_float(e, y, float_type(e, y)))
        return y

    result, changed = small.frozen(e, result, note), written_arrays(body)

    def holding(values: Any) -> Item:
        supply = iter(values)
        changed = small.frozen(e, result, lambda y: next(supply) if is_real(number_kind(y)) else y)
        return small.thawed(e, changed)

    def row(place: int, current: list[Term]) -> list[tuple[Value, Any]]:
        unit = holding([Const(y.type, k == place) for k, y in enumerate(outputs)])
        start, declared = len(e.block.ops), len(e.declared)
        found = rule(unit, holding([y.value for y in current]), *arguments)
        rules.refuse_writes(e, Block(ops=e.block.ops[start:]), e.declared[declared:])
        is_bare = len(arguments) == 1
        return [*_terms(e, arguments[0] if is_bare else arguments, found, changed)]

    def tangents(current: list[Term]) -> list[Term | None]:
        found: list[Term | None] = []
        for place, y in enumerate(outputs):
            terms = [
                (e.term(e.cast(x, y.type)), as_float(e, c, y.type)) for x, c in row(place, current)
            ]
            found.append(slopes.linear(e, terms) if terms else None)
        return found

    if not outputs:
        return small.thawed(e, result)
    if depth > 1:  # The rule leads back to its own function.
        inputs = [*_floats(e, arguments)]
        values = [e.apply("detach", y) for y in outputs]
        return holding([slopes.refused(e, y, inputs) if inputs else y for y in values])
    # One application shows which arguments have derivatives, and what an order costs.
    spent, detached = e.spent, [e.term(e.apply("detach", y)) for y in outputs]
    if not (inputs := [x for x, _ in row(0, detached)]):
        return holding([y.value for y in detached])
    is_cheap = (e.spent - spent) * len(outputs) <= _MOST_OPERATIONS and not depth
    found = slopes.with_rule(e, inputs, outputs, tangents, 1 if depth else 3 if is_cheap else 2)
    return holding([y.value for y in found])


def _floats(e: Emitter, item: Item) -> list[Value]:
    found: list[Any] = []
    small.frozen(e, item, lambda x: found.append(x) or x)  # type: ignore[func-returns-value]
    return [x for x in found if isinstance(x, Value) and x.type.is_float]


def _terms(e: Emitter, argument: Item, cotangent: Item, changed: set[Any]) -> Iterator[Any]:
    """Each number of an argument that can have a derivative, with its cotangent."""
    if cotangent == NONE:
        return
    if (
        isinstance(argument, tuple)
        and isinstance(cotangent, tuple)
        and len(argument) == len(cotangent)
    ):
        for pair in zip(argument, cotangent, strict=True):
            yield from _terms(e, *pair, changed)
        return
    is_numeric = not isinstance(argument, Static | tuple) and not isinstance(cotangent, Static)
    if not is_numeric or small.shape_of(e, argument) != small.shape_of(e, cotangent):
        raise e.error(
            f"The adjoint gives {noun(cotangent)} for {noun(argument)}.",
            "Return a cotangent of the same shape for each argument, or None for a constant.",
        )
    if isinstance(argument, ArrayView) and any(x.root in changed for x in argument.windows):
        raise e.error(
            f"The adjoint gives a cotangent for {argument.name}, which the function overwrites.",
            "Have the function work on a copy, or return None for it.",
        )
    pairs = zip(
        small.values(e, argument).elements, small.values(e, cotangent).elements, strict=True
    )
    for x, slope in pairs:
        if isinstance(x, tuple):
            yield from _terms(e, x, arithmetic.as_complex(e, slope), changed)
        elif isinstance(x, Value) and x.type.is_float:
            yield x, views.number(e, slope)
