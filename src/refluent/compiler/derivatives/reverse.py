"""Reverse mode: one launch of the kernel's shape, which replays it and then sweeps backwards.

In the sweep a load adds to the shadow of its array, a store takes the shadow and leaves zero, and
a barrier stays a barrier. Each branch and each iteration is recomputed just before it is swept, so
only what loops carry is ever stored.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile

from refluent.compiler.analysis.uniformity import IN_WARP, variations
from refluent.compiler.derivatives.activity import Activity
from refluent.compiler.derivatives.checkpoints import Checkpointing, Cotangents
from refluent.compiler.derivatives.long_sums import Memo
from refluent.compiler.derivatives.projection import project
from refluent.compiler.derivatives.replay import FirstRun, Memory, Recomputation
from refluent.compiler.derivatives.residuals import Residuals, split
from refluent.compiler.derivatives.rules import active_operands, times_partial, total
from refluent.compiler.derivatives.shadows import Scatter, Shadows
from refluent.compiler.derivatives.shuffles import unshuffle
from refluent.compiler.ir import Array, Block, Const, Function, Op, Space, Value
from refluent.compiler.operations import BLOCK_COLLECTIVES, COLLECTIVES, REPEATABLE, WRITES
from refluent.compiler.passes.promote import promote
from refluent.compiler.passes.rewrite import Values, zero
from refluent.compiler.primitives import PRIMITIVES


@dataclass(frozen=True)
class Reversed:
    """A reverse kernel, and its new parameters by the array that each belongs to."""

    function: Function
    shadows: dict[Array, Array]  # Cotangents going in, and coming out.
    copies: dict[Array, Array]  # Of written arrays, as they were before the launch.
    winners: dict[Array, Array]  # Of arrays with selecting atomics, as they were after it.
    tiles: dict[Array, Array]  # The original of each copy of a tile.
    residuals: Residuals | None


def reverse(
    function: Function,
    inputs: Collection[Array],
    outputs: Collection[Array],
    scatters: Mapping[Array, Scatter],
    checkpointing: Mapping[Value, Checkpointing],
    from_residuals: bool = False,
) -> Reversed:
    """`function` must be converged and repeatable, with its loops labelled.

    The caller adds the arrays of the `scatters` to the parameters.
    """
    memory = Memory(function, checkpointing, is_launch=from_residuals)
    activity = Activity(memory.function, inputs, outputs)
    shadows = Shadows(memory.function, activity, inputs, outputs, scatters)
    first_run = FirstRun(memory)
    b = _Sweep(first_run, activity, shadows)
    shadows.clear(b)
    first = first_run.run(memory.function)
    b.block.ops += () if from_residuals else first.body.ops
    b.inline(memory.function.body)
    b.sweep(memory.function.body, {})

    def parameters(arrays: dict[Array, Array]) -> dict[Array, Array]:
        return {x: new for x, new in arrays.items() if x.space is Space.GLOBAL}

    added = parameters(shadows.arrays), parameters(memory.copies), parameters(shadows.winners)
    params = (*function.params, *(new for arrays in added for new in arrays.values()))
    sweep = replace(function, params=params, body=b.block)
    residuals, sweep = split(first, sweep) if from_residuals else (None, sweep)
    return Reversed(promote(sweep), *added, b.originals, residuals)


def cotangents_of_parameters(function: Function, inputs: Values) -> Function:
    """For a function with no loops or writes: adds the gradient of its one result."""
    activity, (result,) = Activity(function, inputs, function.body.results), function.body.results
    b = _Sweep(FirstRun(Memory(function, {})), activity, Shadows(function, activity))
    (value,) = b.inline(function.body)
    found = b.sweep(function.body, b.seeded([result], [Const(result.type, 1)]))
    b.block.results = (value, *(found.get(x) or zero(x.type) for x in inputs))
    return replace(function, body=b.block)


class _Sweep(Recomputation):
    """Cotangents are keyed by the kernel's values, and a missing one is zero."""

    def __init__(self, first_run: FirstRun, activity: Activity, shadows: Shadows) -> None:
        super().__init__(first_run)
        memory = self.memory
        self.activity = activity
        self.shadows = shadows
        self.loops = 0  # How many are around the operation that is being swept.
        shuffles = any(op.name == "shuffle" for op in memory.function.body.walk())
        self.variation = variations(memory.function) if shuffles else {}

    def add(self, cotangents: Cotangents, value: Value, amount: Value | None) -> None:
        if value in self.activity and (both := total(self, (cotangents.get(value), amount))):
            cotangents[value] = both

    def seeded(self, values: Values, amounts: Sequence[Value | None]) -> Cotangents:
        cotangents: Cotangents = {}
        for value, amount in zip(values, amounts, strict=True):
            self.add(cotangents, value, amount)
        return cotangents

    def sweep(self, block: Block, cotangents: Cotangents) -> Cotangents:
        """From the cotangents of a recomputed block's results to those of what it was given."""
        ops = list(block.ops)
        while ops:
            op = ops.pop()
            self.position = op.position
            given = [cotangents.pop(result, None) for result in op.results]
            if op.name == "if":
                self.sweep_if(op, given, cotangents, ops)
            elif op.name == "loop":
                self.sweep_loop(op, given, cotangents)
            else:
                self.sweep_op(op, given[0] if given else None, cotangents)
        return cotangents

    def sweep_op(self, op: Op, given: Value | None, cotangents: Cotangents) -> None:
        if op.name in COLLECTIVES:
            name = "barrier" if op.name in BLOCK_COLLECTIVES else "warp_barrier"
            name = op.name if op.name == "grid_barrier" else name
            self.emit(name, attr=self.shadows.exchanged | self.shared_copies(self.tiles))
        if op.name in WRITES and op.array in self.activity:
            self.add(cotangents, op.operands[-1], self.shadows.of_write(self, op))
        if given is None:
            return
        if op.name in PRIMITIVES:
            for index, operand in active_operands(op, self.activity):
                amount = times_partial(self, op, index, given)
                self.add(cotangents, operand, self.cast(amount, operand.type))
        elif op.name == "load":
            self.shadows.add_for_load(self, op, given)
        elif op.name == "shuffle":
            value, n = op.operands
            uniform = not self.variation[n] & IN_WARP
            self.add(cotangents, value, unshuffle(self, op.attr, given, self.new(n), uniform))
        else:
            assert op.name in ("check", "keep")
            if (
                op.name == "keep"
                and op.operands[0].op
                and self.memory.needs_tape(op.operands[0].op)
            ):
                self.bind(op.operands[:1], self.all_new(op.results))
            self.add(cotangents, op.operands[0], given)

    def sweep_if(
        self, op: Op, given: list[Value | None], cotangents: Cotangents, earlier: list[Op]
    ) -> None:
        condition, sides, found = self.new(op.operands[0]), (Block(), Block()), []
        for side, block in zip(sides, op.blocks, strict=True):
            with self.inside(side):
                self.inline(block)
                found.append(self.sweep(block, self.seeded(block.results, given)))
        if self.loops:
            self.sink(earlier, list(zip(sides, found, strict=True)), set(cotangents))
        outer = list({**found[0], **found[1]})
        for side, amounts in zip(sides, found, strict=True):
            side.results = tuple(amounts.get(value) or zero(value.type) for value in outer)
        self.position = op.position
        results = self.emit("if", (condition,), [value.type for value in outer], blocks=sides)
        for value, amount in zip(outer, results, strict=True):
            self.add(cotangents, value, amount)

    def sink(
        self, earlier: list[Op], sides: list[tuple[Block, Cotangents]], elsewhere: set[Value]
    ) -> None:
        """Sweeps, inside a branch, the operations before it that get a cotangent only there.

        An iteration that skips the branch, as one beyond a cut-off does, then adds no zeros.
        """
        for op in takewhile(lambda x: x.name in REPEATABLE and not x.blocks, reversed(earlier)):
            givers = [(side, found) for side, found in sides if op.result in found]
            # A plain store stays where it is: it is cheaper if every iteration makes it.
            may_move = op.name != "load" or self.shadows.is_contended(op)
            if len(givers) == 1 and op.result not in elsewhere and may_move:
                ((side, found),) = givers
                self.position = op.position
                with self.inside(side):
                    self.sweep_op(op, found.pop(op.result), found)
            elif givers or op.result in elsewhere:
                elsewhere.update(op.operands)

    def sweep_loop(self, op: Op, given: list[Value | None], cotangents: Cotangents) -> None:
        seeded = self.seeded(op.results, given)
        if projected := project(op, seeded, self.activity):
            self.activity.include(projected.new_values)
            self.rewrite_all(projected.ops)
            *others, product = projected.ops[-1].results
            cotangents |= {x: seeded[x] for x in others if x in seeded}
            cotangents[product] = Const(product.type, 1)
            self.sweep(Block(ops=projected.ops), cotangents)
            return
        (body,) = op.blocks
        trips, tape = self.taped[op]
        carried = body.params[1:]
        active = [
            k for k, x in enumerate(carried) if x in self.activity or op.results[k] in self.activity
        ]

        def back(
            iteration: Value, entering: Values, memo: Memo, flowing: Values
        ) -> tuple[Values, Cotangents]:
            with self.using(memo):
                self.iterate(op, iteration, *entering)
                leaving = self.seeded([body.results[1 + k] for k in active], flowing)
                found = self.sweep(body, leaving)
            return [found.pop(carried[k], zero(carried[k].type)) for k in active], found

        self.copy_tiles(op)
        if own := self.shared_copies(self.memory.tiles_of(op)):
            self.emit("barrier", attr=own)
        last = [given[k] or zero(carried[k].type) for k in active]
        step = partial(self.iterate, op)
        self.loops += 1
        first, sums = tape.go_back(self, trips, self.tiles, step, back, last, cotangents)
        self.loops -= 1
        starts = (op.operands[1 + k] for k in active)
        for value, amount in (*zip(starts, first, strict=True), *sums.items()):
            self.add(cotangents, value, amount)
