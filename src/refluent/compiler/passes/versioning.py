"""Loop versioning: each innermost loop gets a leaner copy, which runs if it is sure to do the same.

    loop j < n:                            if 0 <= i and i + n - 1 < size:
      k = check i + j, below size    ->      loop j < n: load x[i + j]
      load x[k]                            else: the loop as it was

- Bounds checks are hoisted: an index that moves steadily is in bounds if it is so at both ends.
- A loop first runs with plain products for its `scale`s, and again with care only if it made a
  NaN. From its first NaN on, a thread adds nothing to memory, and the second run makes those adds.
  A GPU does the same with a whole kernel that has no loop.
- On a GPU, any branch keeps iterations from overlapping. So a short loop takes both sides of one
  that nearly always goes the same way. And it first runs with speculative divisions and roots,
  which give NaN for rare operands in place of branching, and again if any of those did.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from refluent.compiler.analysis.flow import (
    contains,
    defined_in,
    producer,
    reachable,
    size,
)
from refluent.compiler.analysis.magnitudes import is_never_negative
from refluent.compiler.analysis.memory import influences, plain_sums
from refluent.compiler.analysis.products import PlainProducts, plain_products, shared_factors
from refluent.compiler.capabilities import Capabilities
from refluent.compiler.dtypes import F32, I32, I64
from refluent.compiler.ir import (
    BLOCK,
    FALSE,
    THREAD,
    TRUE,
    Array,
    Block,
    Const,
    Function,
    Hint,
    Op,
    Value,
)
from refluent.compiler.operations import COLLECTIVES, WRITES
from refluent.compiler.passes.initialise import for_each_element
from refluent.compiler.passes.rewrite import Rewriter, Values, zero
from refluent.compiler.passes.stretches import ONCE
from refluent.compiler.primitives import PRIMITIVES
from refluent.compiler.terms import Term

_LARGEST_BODY = 300
_LARGEST_SWEEP = 4000  # A loop with `scale`s gains more from a copy.
_LARGEST_WHOLE = 2000
_LARGEST_STREAM = 48
_NEARLY_ZERO = 1e-3

_FEW_CHECKS = 8  # The test for more is itself worth skipping, if the loop will not run.
_DEEPEST_INDEX = 8


def version_loops(function: Function, target: Capabilities) -> Function:
    """`function` must be converged and narrowed."""
    return _Versioning(function, target).run(function)


def version_whole(function: Function, target: Capabilities) -> Function:
    """A function without loops tries plain products too, as the body of a loop that runs once."""
    if size(function.body) > _LARGEST_WHOLE or plain_sums(function):  # Atomics would be the limit.
        return function
    if not any(op.name == "scale" for op in function.body.walk()):
        return function
    b = Rewriter()
    b.repeat(ONCE, lambda _: b.inline(function.body))
    if not plain_products(b.block.ops[0], ()).products:
        return function
    return _Versioning(function, target, is_whole=True).run(replace(function, body=b.block))


class _Versioning(Rewriter):
    def __init__(self, function: Function, target: Capabilities, is_whole: bool = False) -> None:
        super().__init__()
        self.target, self.sums, self.is_whole = target, plain_sums(function), is_whole
        self.is_due: dict[Op, Value] = {}  # Of each sum, whether the lean copy left it out.

    def rewrite(self, op: Op) -> Values:
        if op in self.is_due:
            *indices, value = self.all_new(op.operands)
            return self.like(op, (*indices, self.apply("select", self.is_due[op], value, 0)))
        if op.name != "loop" or op.attr == Hint.NOT_VERSIONED:
            return super().rewrite(op)
        ops = list(op.blocks[0].walk())
        if len(ops) > _LARGEST_SWEEP or any(inner.name == "loop" for inner in ops):
            return super().rewrite(op)
        plain = plain_products(op, self.sums)
        if not plain.products and (len(ops) > _LARGEST_BODY or contains(op, COLLECTIVES)):
            return super().rewrite(op)
        write, (count, *initial) = (
            partial(self.with_lean_copy, op, plain),
            self.all_new(op.operands),
        )
        if sum(inner.name == "check" for inner in ops) <= _FEW_CHECKS:
            return write()
        return self.branch(self.apply("lt", 0, count), write, lambda: initial)

    def with_lean_copy(self, loop: Op, plain: PlainProducts) -> Values:
        checks, initial = _HoistedChecks(self, loop), self.all_new(loop.operands[1:])
        lean, copy = _Lean(self, loop, checks, plain), super().rewrite
        if not (plain.products or lean.speculative):
            return self.branch(
                checks.hold.value, lambda: lean.write(self)[: len(initial)], lambda: copy(loop)
            )
        spares = {array: replace(array) for array in plain.saved}
        for array, spare in spares.items():
            self.copy_array(array, spare)
        not_run = FALSE, Const(loop.operands[0].type, -1), zero(I32)
        *results, is_sure, last, made = self.branch(
            self.in_all(checks.hold, loop), lambda: lean.write(self), lambda: (*initial, *not_run)
        )
        is_right = self.term(is_sure)
        for result in results:
            if result.type.is_float and plain.products:
                is_right &= self.apply("eq", result, result)

        def with_care(iteration: Value, *carried: Value) -> Values:
            step = self.term(iteration)
            for number, op in enumerate(plain.sums):
                self.is_due[op] = (
                    (step > last) | step.eq(last) & (self.term(made) <= number)
                ).value
            return self.inline(loop.blocks[0], iteration, *carried)

        def again() -> Values:
            for array, spare in spares.items():
                self.copy_array(spare, array)
            # To share the first run's indices, this rare one would keep them all in registers.
            for index in (*THREAD, *BLOCK) if self.is_whole else ():
                (hidden,) = self.emit("opaque", (self.cast(index, I32),), (I32,))
                self.values[index] = self.cast(hidden, I64)
            return self.like_loop(loop, self.all_new(loop.operands), with_care)

        return self.branch(self.in_all(is_right, loop), lambda: results, again)

    def in_all(self, condition: Term, loop: Op) -> Value:
        """Threads that wait for each other in a loop must take the same copy of it."""
        if not contains(loop, COLLECTIVES):
            return condition.value
        vote = "ballot" if self.target.warps else "block_count"
        return self.apply("eq", *self.emit(vote, ((~condition).value,), (I64,)), 0)

    def copy_array(self, source: Array, to: Array) -> None:
        for_each_element(self, to, lambda place, _: self.store(to, place, self.load(source, place)))


class _Lean(Rewriter):
    """Decides what one loop's lean copy does without, and writes it."""

    def __init__(
        self, outer: _Versioning, loop: Op, checks: _HoistedChecks, plain: PlainProducts
    ) -> None:
        super().__init__()
        self.values, self.original, self.unchecked = outer.values, loop, checks.unchecked
        self.plain, (body,), predicates = plain, loop.blocks, outer.target.predication
        ops = [op for op in body.walk() if op not in self.unchecked]
        branches = [op for op in ops if op.name == "if"]
        self.is_stream = (
            body.results[0] == TRUE
            and len(ops) <= _LARGEST_STREAM
            and {op.name for op in ops} - {"if", *PRIMITIVES} == {"load"}
            and all(predicates and _is_lopsided(op) for op in branches)
            and checks.cover([op for op in ops if op.name == "load" and op not in body.ops])
        )
        self.speculative = _speculable(loop) if self.is_stream and predicates else []
        self.factors = shared_factors(loop, plain)
        for _, lasting in self.factors.values():
            checks.hold &= _is_finite(outer.term(outer.new(lasting)))
        self.finite: set[Value] = set()  # The factors that `is_sure` vouches for.
        self.is_taken: Value = TRUE  # Whether the loop as written would be here.
        self.is_sure: Value = TRUE
        self.made: Value = zero(I32)

    def write(self, at: Rewriter) -> Values:
        """Gives the loop's results, and three more.

        Those are whether nothing came out as NaN, the last iteration that began so, and the number
        of the first of its sums that it did not make.
        """

        def iteration(*params: Value) -> Values:
            *own, self.is_sure, last, made = params
            last = self.apply("select", self.is_sure, own[0], last)
            self.made = self.apply("select", self.is_sure, zero(I32), made)
            return *self.inline(self.original.blocks[0], *own), self.is_sure, last, self.made

        self.block, self.position = at.block, at.position
        operands = self.all_new(self.original.operands)
        notes = TRUE, zero(operands[0].type), zero(I32)
        results = self.like_loop(self.original, (*operands, *notes), iteration)
        if self.is_stream:
            self.block.ops[-1].attr = Hint.STREAMING
        return results

    def rewrite(self, op: Op) -> Values:
        if op in self.unchecked:
            return (self.new(self.unchecked[op]),)
        if op in self.speculative:
            (result,) = self.emit(f"speculative_{op.name}", self.all_new(op.operands), (F32,))
            is_harmless = self.term(result).eq(result) | ~self.term(self.is_taken)
            self.is_sure = (is_harmless & self.is_sure).value
            return (result,)
        if op.name == "if":
            return self.both_sides(op) if self.is_stream else self.either_side(op)
        if op in self.factors:
            return self.tested_by_factor(op, *self.all_new(self.factors[op]))
        if op.name in WRITES and self.plain.products and op.attr is not Hint.SCRATCH:
            return self.tested(op, *self.all_new(op.operands))
        if op in self.plain.products:
            return (self.apply("mul", *self.all_new(op.operands)),)
        for total, addend in (op.operands, op.operands[::-1]) if op.name == "add" else ():
            if addend.op in self.plain.products:
                return (self.apply("fma", *self.all_new((*producer(addend, "scale"), total))),)
        return super().rewrite(op)

    def tested(self, write: Op, *operands: Value) -> Values:
        *others, value = operands
        self.is_sure = (self.term(value).eq(value) & self.is_sure).value
        if write in self.plain.sums:
            value = self.addend(write, value)
        return self.like(write, (*others, value))

    def tested_by_factor(self, write: Op, factor: Value, lasting: Value) -> Values:
        """A product of finite numbers is no NaN, so one test does for all with this `factor`."""
        if factor not in self.finite:
            self.finite.add(factor)
            self.is_sure = (_is_finite(self.term(factor)) & self.is_sure).value
        product = self.apply("mul", self.addend(write, factor), lasting)
        return self.like(write, (*self.all_new(write.indices), product))

    def addend(self, write: Op, value: Value) -> Value:
        """Zero, if this sum is left to the second run."""
        following = Const(I32, self.plain.sums.index(write) + 1)
        self.made = self.apply("select", self.is_sure, following, self.made)
        return self.apply("select", self.is_sure, value, 0)

    def either_side(self, op: Op) -> Values:
        before, finite = (self.is_sure, self.made), self.finite

        def side(block: Block) -> Values:
            (self.is_sure, self.made), self.finite = before, set(finite)
            return *self.inline(block), self.is_sure, self.made

        sides = (partial(side, block) for block in op.blocks)
        *results, self.is_sure, self.made = self.branch(self.new(op.operands[0]), *sides)
        self.finite = finite
        return results

    def both_sides(self, op: Op) -> Values:
        outer, condition, sides = self.is_taken, self.term(self.new(op.operands[0])), []
        for side, holds in zip(op.blocks, (condition, ~condition), strict=True):
            self.is_taken = (holds & outer).value
            sides.append(self.inline(side))
        self.is_taken = outer
        return [condition.select(a, b).value for a, b in zip(*sides, strict=True)]


def _is_finite(x: Term) -> Term:
    return (x - x).eq(0)


def _is_lopsided(branch: Op) -> bool:
    """Whether it only skips a special case, as `if j != i` and `if distance > 0` do."""
    (condition,), (then, otherwise) = branch.operands, branch.blocks
    match producer(condition, "lt"):
        case (Const(value=limit), x) if limit <= _NEARLY_ZERO and x.type.is_float:
            return is_never_negative(x) and not otherwise.ops
    if producer(condition, "eq"):
        return not then.ops
    return bool(producer(condition, "ne")) and not otherwise.ops


def _speculable(loop: Op) -> list[Op]:
    """Its divisions and roots, unless a NaN in their place could lead a load astray."""
    ops = list(loop.blocks[0].walk())
    slow = [op for op in ops if op.name in ("div", "sqrt") and op.result.type is F32]
    affected = reachable(slow, influences(Block(ops=[loop]))) if slow else set()
    indices = (index for op in ops if op.name == "load" for index in op.indices)
    return slow if affected.isdisjoint(indices) else []


class _HoistedChecks:
    """Writes one test, `hold`, before a loop. Only 32-bit indices are known not to wrap round."""

    def __init__(self, b: _Versioning, loop: Op) -> None:
        (body,) = loop.blocks
        self.b, self.inner, self.iteration = b, defined_in(body), body.params[0]
        self.count = b.term(b.new(loop.operands[0])).cast(I64)
        self.hold = b.term(TRUE)
        self.unchecked: dict[Op, Value] = {}  # The checks that it stands for, with their indices.
        for op in () if b.is_whole else body.walk():
            tested = producer(op.operands[1], "below") if op.name == "check" else ()
            if tested and tested[0] == op.operands[0] and tested[0].type is I32:
                index = (producer(tested[0], "wrap") or tested)[0]
                if self._degree(index) <= 1 and self._degree(tested[1]) == 0:
                    self.unchecked[op] = index
                    self._test(index, tested[1])

    def cover(self, loads: list[Op]) -> bool:
        """Makes the test prove, if it can, that these loads are safe in every iteration."""
        pairs = [
            ((producer(index, "cast") or [index])[0] if index in self.inner else index, extent)
            for load in loads
            for index, extent in zip(load.indices, load.array.shape, strict=True)
        ]
        if any(x.array.is_dynamic for x in loads) or any(self._degree(x) > 1 for x, _ in pairs):
            return False
        for index, extent in pairs:
            self._test(index, extent)
        return True

    def _test(self, index: Value, extent: Value) -> None:
        for end in (self.count * 0, self.count - 1):
            self.hold &= self._at(index, end).apply("below", self._at(extent, end))

    def _at(self, value: Value, step: Term) -> Term:
        if value is self.iteration or value not in self.inner:
            return step if value is self.iteration else self.b.term(self.b.new(value)).cast(I64)
        assert value.op is not None
        if value.op in self.unchecked:
            return self._at(self.unchecked[value.op], step)
        first, *others = (self._at(operand, step) for operand in value.op.operands)
        return first if value.op.name == "cast" else first.apply(value.op.name, *others)

    def _degree(self, value: Value, depth: int = 0) -> int:
        """Of `value` as a polynomial in the iteration, or 2 if it is no such thing."""
        if value is self.iteration or value not in self.inner:
            return int(value is self.iteration) if value.type in (I32, I64) else 2
        op = value.op
        if op is None or value.type is not I32 or depth == _DEEPEST_INDEX:
            return 2
        if op in self.unchecked:
            return self._degree(self.unchecked[op], depth + 1)
        is_cast_of_outer = op.name == "cast" and op.operands[0] not in self.inner
        if op.name not in ("add", "sub", "mul", "neg") and not is_cast_of_outer:
            return 2
        degrees = [self._degree(x, depth + 1) for x in op.operands]
        return sum(degrees) if op.name == "mul" else max(degrees)
