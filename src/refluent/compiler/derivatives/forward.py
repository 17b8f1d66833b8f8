"""Forward mode: every active value and array gets a tangent, computed right beside it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

from refluent.compiler.derivatives.activity import Activity
from refluent.compiler.derivatives.atomics import replaces
from refluent.compiler.derivatives.rules import (
    SELECTING,
    active_operands,
    as_stored,
    companion,
    times_partial,
    total,
)
from refluent.compiler.dtypes import I64, DType
from refluent.compiler.ir import FOREVER, TRUE, Array, Block, Const, Function, Op, Space, Value
from refluent.compiler.passes.rewrite import Rewriter, Values, zero
from refluent.compiler.primitives import PRIMITIVES

LOCKS = "<locks>"  # The name of their array, which no array of a user's can have.
LOCK_COUNT = 1024


def forward(
    function: Function, inputs: Iterable[Array], outputs: Iterable[Array]
) -> tuple[Function, dict[Array, Array], Array]:
    """The kernel with tangents, the shadow of each active array, and an array of locks.

    Global shadows and the locks, which must start at zero, are new parameters.
    """
    activity = Activity(function, inputs, outputs)
    arrays = dict.fromkeys((*function.params, *function.arrays()))
    shadows = {x: companion(x, "d") for x in arrays if isinstance(x, Array) and x in activity}
    b = _Forward(activity, shadows)
    added = [shadow for shadow in shadows.values() if shadow.space is Space.GLOBAL]
    return replace(b.run(function), params=(*function.params, *added, b.locks)), shadows, b.locks


def tangents_of_results(
    function: Function, direction: Mapping[Value, Value], results: Values
) -> Function:
    """For a function that writes only its own local arrays: adds the tangents of some results."""
    activity = Activity(function, direction, results)
    b = _Forward(activity, {x: companion(x, "d") for x in function.arrays() if x in activity})
    b.tangents |= direction
    b.block.results = (*b.inline(function.body), *map(b.tangent, results))
    return replace(function, body=b.block)


class _Forward(Rewriter):
    def __init__(self, activity: Activity, shadows: dict[Array, Array]) -> None:
        super().__init__()
        self.activity = activity
        self.shadows = shadows
        self.tangents: dict[Value, Value | None] = {}
        self.locks = Array(LOCKS, DType.I32, (Const(I64, LOCK_COUNT),))

    def tangent(self, value: Value) -> Value:
        return self.tangents.get(value) or zero(value.type)

    def rewrite(self, op: Op) -> Values:
        if op.blocks:
            return self.control_flow(op)
        if op.array in self.shadows and op.attr in SELECTING and not self.takes(op):
            return self.select_with_tangent(op)
        if isinstance(op.attr, frozenset):  # A barrier for some arrays is for their shadows too.
            op = replace(op, attr=op.attr | {self.shadows.get(x, x) for x in op.attr})
        results = super().rewrite(op)
        if op.array in self.shadows:
            values = map(self.tangent, op.operands[op.array.ndim :])
            tangents = self.like(op, (*self.all_new(op.indices), *values), self.shadows[op.array])
            self.tangents.update(zip(op.results, tangents, strict=True))
        elif op.results and op.result in self.activity:
            self.bind(op.results, results)
            self.tangents[op.result] = self.chain_rule(op)
        return results

    def takes(self, op: Op) -> bool:
        """Whether this is a reverse sweep emptying a shadow, where it matters not who gets what."""
        return op.attr == "exch" and op.array.shadow_of and op.operands[-1] == zero(op.result.type)

    def chain_rule(self, op: Op) -> Value | None:
        if op.name == "check":
            return self.tangent(op.operands[0])
        if op.name == "shuffle":
            return self.shuffle(op.attr, self.tangent(op.operands[0]), self.new(op.operands[1]))
        assert op.name in PRIMITIVES
        if op.name == "select":
            return self.apply(
                "select", self.new(op.operands[0]), *map(self.tangent, op.operands[1:])
            )
        terms = [
            self.cast(times_partial(self, op, index, self.tangent(operand)), op.result.type)
            for index, operand in active_operands(op, self.activity)
        ]
        return total(self, terms)

    def control_flow(self, op: Op) -> Values:
        """The tangents of active results, and of active carried values, follow the others."""
        first, last = op.blocks[0], op.blocks[-1]
        carried = first.params[1:] or op.results
        active = [
            k for k, x in enumerate(op.results) if x in self.activity or carried[k] in self.activity
        ]

        def through(block: Block, *params: Value) -> Values:
            own = len(block.params)
            if block.params:
                self.tangents.update(zip((carried[k] for k in active), params[own:], strict=True))
            results = self.inline(block, *params[:own])
            given = block.results[len(block.results) - len(op.results) :]
            return (*results, *(self.tangent(given[k]) for k in active))

        operands = self.all_new(op.operands)
        if op.name == "loop":
            initial = [self.tangent(op.operands[1 + k]) for k in active]
            results = self.like_loop(op, (*operands, *initial), lambda *xs: through(first, *xs))
        else:
            results = self.branch(operands[0], lambda: through(first), lambda: through(last))
        own = len(op.results)
        self.tangents.update(zip((op.results[k] for k in active), results[own:], strict=True))
        return results[:own]

    def select_with_tangent(self, op: Op) -> Values:
        """An atomic maximum must change a value and its tangent together, so it takes a lock.

        Each round, every waiting lane tries once. That cannot deadlock lanes that run in step.
        """
        array, indices = op.array, self.all_new(op.indices)
        value = self.term(as_stored(self, array, self.new(op.operands[-1])))
        place = self.flat_index(indices, array.shape)
        if array.space is Space.SHARED:
            place = place + self.block_in_grid() * 37
        lock = ((place & (LOCK_COUNT - 1)).value,)

        def would_win() -> Value:
            return replaces(op.attr, self.term(self.load(array, indices)), value).value

        def write() -> None:
            self.store(array, indices, value.value)
            self.store(self.shadows[array], indices, self.tangent(op.operands[-1]))

        def holding_lock() -> None:
            self.emit("fence")
            self.branch(would_win(), write)
            self.emit("fence")
            self.atomic("exch", self.locks, lock, zero(I64))

        def attempt() -> Values:
            busy = self.term(self.atomic("exch", self.locks, lock, Const(I64, 1)))
            self.branch(busy.eq(0).value, holding_lock)
            return (busy.ne(0).value,)

        def one_round(_: Value, waiting: Value) -> Values:
            wants = self.apply("and", waiting, would_win())
            (waiting,) = self.branch(wants, attempt, lambda: (wants,))
            return self.apply("ne", self.emit("ballot", (waiting,), (I64,))[0], 0), waiting

        self.loop(FOREVER, (TRUE,), one_round)
        return (zero(op.result.type),)  # A replay takes the old value from its journal.
