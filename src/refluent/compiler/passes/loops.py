"""Loop optimisations: closed forms for carried values, hoisting, and unrolling.

loop k < n, carrying j = 0:            s = load scale[0]
  s = load scale[0]              ->    loop k < n:
  store y[j], s; j = j + 2               store y[2 * k], s
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache

from refluent.compiler.analysis.flow import (
    contains,
    defined_in,
    ingredients,
    nested,
    producer,
    size,
    unchecked,
    uses,
)
from refluent.compiler.analysis.memory import storage, written
from refluent.compiler.ir import TAPE, TRUE, Array, Block, Const, Function, Op, Space, Value
from refluent.compiler.operations import COLLECTIVES
from refluent.compiler.passes.formulas import load_if_inside, restate
from refluent.compiler.passes.rewrite import Rewriter, Values, zero
from refluent.compiler.passes.spill import elements_of
from refluent.compiler.primitives import PRIMITIVES

_FEW_TRIPS = 7
_MOST_TRIPS_UNROLLED = 32
_MOST_OPS_UNROLLED = 400
# For the loops along a thread's state. Unless that becomes values, a derivative must tape it at
# every turn, and can keep no checkpoints.
_MOST_TRIPS_OVER_STATE, _MOST_OPS_OVER_STATE = 64, 2400


def in_branches(block: Block) -> Iterator[Op]:
    """The operations in its `if`s, at any depth, but not those in loops."""
    for side in (side for op in block.ops if op.name == "if" for side in op.blocks):
        for op in side.ops:
            yield op
            yield from in_branches(Block(ops=[op]))


def solve_recurrences(function: Function) -> Function:
    """A carried value that never changes, or an integer with a fixed step, need not be carried."""
    return _Recurrences().run(function)


class _Recurrences(Rewriter):
    def rewrite(self, op: Op) -> Values:
        if op.name != "loop":
            return super().rewrite(op)
        (body,) = op.blocks
        count, *initial = self.all_new(op.operands)
        inner = defined_in(body)
        each_carried = zip(op.operands[1:], body.params[1:], body.results[1:], strict=True)
        steps = [_step(*values, inner) for values in each_carried]

        def after(trips: Callable[[], Value], carried: Values, exact: bool) -> list[Value]:
            values = []
            for start, step, value in zip(initial, steps, carried, strict=True):
                if step is _UNCHANGED:
                    value = start
                elif step is not None and exact:
                    travelled = self.term(trips()).cast(start.type) * self.new(step)
                    value = (travelled + start).value
                values.append(value)
            return values

        def write(iteration: Value, *carried: Value) -> Values:
            return self.inline(body, iteration, *after(lambda: iteration, carried, exact=True))

        results = self.like_loop(op, (count, *initial), write)
        return after(lambda: self.apply("max", count, 0), results, exact=body.results[0] == TRUE)


_UNCHANGED = Value(TRUE.type)


def _step(initial: Value, before: Value, after: Value, inner: set[Value]) -> Value | None:
    if after is before or after == initial:
        return _UNCHANGED
    terms = producer(after, "add") if after.type.is_integer else ()
    for first, step in (terms, terms[::-1]) if terms else ():
        if first is before and step not in inner:
            return step
    return None


def hoist(function: Function) -> Function:
    """Moves out of a loop what every iteration would compute alike.

    The gradient of a load that is hoisted then gathers in a register, not in memory.
    """
    return _Hoisting(function).run(function)


class _Hoisting(Rewriter):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self.changing = written(function.body)

    def rewrite(self, op: Op) -> Values:
        results = super().rewrite(op)
        if op.name == "loop":
            loop = self.block.ops.pop()
            self._empty_into_block(loop)
            self._load_for_branches(loop)
            self.block.ops.append(loop)
        return results

    def _empty_into_block(self, loop: Op) -> None:
        (body,) = loop.blocks
        stuck = defined_in(body)
        risky: set[Value] = set()
        guarded, rest = Block(), []
        for op in body.ops:
            if not self._movable(op) or not stuck.isdisjoint(op.operands):
                rest.append(op)
                continue
            stuck.difference_update(op.results)
            if op.name in PRIMITIVES and risky.isdisjoint(op.operands):
                self.block.ops.append(op)
            else:
                risky.update(op.results)
                guarded.ops.append(op)
        body.ops = rest
        if guarded.ops:
            # Loads and checks run only if the loop does.
            used = set(uses(body))
            wanted = [x for op in guarded.ops for x in op.results if x in used]

            def compute() -> Values:
                self.rewrite_all(guarded.ops)
                return self.all_new(wanted)

            runs = self.apply("lt", 0, loop.operands[0])
            hoisted = self.branch(runs, compute, lambda: [zero(x.type) for x in wanted])
            _substitute(body, dict(zip(wanted, hoisted, strict=True)))

    def _load_for_branches(self, loop: Op) -> None:
        """What a branch in the loop would load alike each time is loaded first, if it exists."""
        (body,) = loop.blocks
        inner = defined_in(body)
        loaded: dict[Value, Value] = {}

        def given(value: Value) -> Value | None:
            return None if value in inner else loaded.get(value, value)

        for op in in_branches(body):
            is_input = op.name == "load" and op.array.space is Space.GLOBAL and self._movable(op)
            if is_input and inner.isdisjoint(ingredients(op.indices, inner)):
                self.position = op.position
                indices = [restate(self, x, given) for x in op.indices]
                loaded[op.result] = load_if_inside(self, op, indices)
                inner.remove(op.result)
        if loaded:
            _substitute(body, loaded)

    def _movable(self, op: Op) -> bool:
        if op.name == "load":
            return storage(op.array) not in self.changing
        return op.name in PRIMITIVES or op.name == "check"


def _substitute(block: Block, values: dict[Value, Value]) -> None:
    block.results = tuple(values.get(x, x) for x in block.results)
    for op in block.ops:
        op.operands = tuple(values.get(x, x) for x in op.operands)
        for inner in op.blocks:
            _substitute(inner, values)


def unroll(function: Function) -> Function:
    """Writes out short loops with a constant count, so that small arrays become values."""
    return _Unrolling(_rereading(function.body), _over_state(function.body)).run(function)


def widths_to_fix(function: Function) -> dict[Value, int]:
    """The arrays' last sizes that are worth compiling in, each up to a limit.

    They are those of axes that an inner loop runs along, or that a loop indexes with constants.
    """
    last_sizes = {x.shape[-1] for x in function.params if isinstance(x, Array) and x.ndim > 1}
    rereading, widths = _rereading(function.body), dict[Value, int]()
    for op, around in nested(function.body):
        if not around or op.array not in function.params or op.array.ndim < 2:
            continue
        loop, sizes, index = around[-1], {op.array.shape[-1]}, unchecked(op.indices[-1])
        (body,), count = loop.blocks, loop.operands[0]
        is_short = len(around) > 1 and (count in last_sizes or isinstance(count, Const))
        if is_short and body.params[0] in ingredients([index], defined_in(body)):
            most, sizes = _most_trips(body, loop in rereading), sizes | last_sizes & {count}
        elif isinstance(index, Const):
            most = _FEW_TRIPS
        else:
            continue
        widths |= {x: max(most, widths.get(x, 0)) for x in sizes}
    return widths


def _rereading(block: Block) -> set[Op]:
    """The inner loops that load the same elements in each turn of the loop around them."""
    inside, found = cache(lambda loop: defined_in(loop.blocks[0])), set()
    for op, around in nested(block):
        if op.name == "load" and len(around) > 1 and op.array.space is Space.GLOBAL:
            outer, loop = around[-2:]
            moving = ingredients(op.indices, inside(outer)) & inside(outer)
            if moving == {loop.blocks[0].params[0]}:
                found.add(loop)
    return found


def _over_state(block: Block) -> set[Op]:
    """The loops along a small local array that outlasts the turns of a loop around them.

    An inner loop updates such an array, or only reads it.
    """
    along: dict[Array, set[Op]] = defaultdict(set)
    inner: dict[Array, dict[Op, set[str]]] = defaultdict(lambda: defaultdict(set))
    for op, around in nested(block):
        if around and op.array and op.array.space is Space.LOCAL and op.array.name != TAPE:
            along[op.array].add(around[-1])
            if len(around) > 1:
                inner[op.array][around[-1]].add(op.name)
    return {
        loop
        for array, kinds in inner.items()
        if elements_of(array, 0) <= _MOST_TRIPS_OVER_STATE
        if {"load", "store"} in kinds.values() or all(x == {"load"} for x in kinds.values())
        for loop in along[array]
    }


def _most_trips(body: Block, rereads: bool) -> int:
    indexes_own = any(op.array and op.array.space is Space.LOCAL for op in body.walk())
    return _MOST_TRIPS_UNROLLED if rereads or indexes_own else _FEW_TRIPS


class _Unrolling(Rewriter):
    def __init__(self, rereading: set[Op], over_state: set[Op]) -> None:
        super().__init__()
        self.rereading, self.over_state = rereading, over_state

    def rewrite(self, op: Op) -> Values:
        results = super().rewrite(op)
        if op.name != "loop":
            return results
        loop = self.block.ops[-1]  # With the loops inside it already unrolled.
        (count, *carried), (body,) = loop.operands, loop.blocks
        most_trips, most_ops = _most_trips(body, op in self.rereading), _MOST_OPS_UNROLLED
        if op in self.over_state:
            most_trips, most_ops = _MOST_TRIPS_OVER_STATE, _MOST_OPS_OVER_STATE
        if not (
            isinstance(count, Const)
            and count.value <= most_trips
            and body.results[0] == TRUE
            and count.value * size(body) <= most_ops
            and not contains(loop, COLLECTIVES - {"shuffle"})
            and not any(inner.name == "loop" for inner in body.walk())
        ):
            return results
        self.block.ops.pop()
        for iteration in range(count.value):
            _, *carried = self.inline(body, Const(count.type, iteration), *carried)
        return carried
