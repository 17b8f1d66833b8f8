"""Whether accesses to an array can meet on one element.

An index is a thread's own if the thread's coordinates can be worked out from it. That is a fact
about a launch's shape too: `grid(1)` repeats in a block with two axes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Container, Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, combinations, compress, repeat

from refluent.compiler.analysis.flow import nested, producer
from refluent.compiler.analysis.memory import storage, written
from refluent.compiler.analysis.ranges import Ranges
from refluent.compiler.analysis.spans import Span
from refluent.compiler.analysis.uniformity import ACROSS_BLOCKS, OVER_TIME, variations
from refluent.compiler.dtypes import I64
from refluent.compiler.ir import BLOCK, GRID_SIZE, THREAD, Block, Const, Function, Op, Space, Value
from refluent.compiler.operations import WRITES
from refluent.compiler.primitives import PRIMITIVES

_MOST_SITES = 64  # Accesses to one array that are compared in pairs.


class Ownership:
    """Equal expressions get equal numbers, and rules say which numbers reveal which others."""

    def __init__(self, function: Function) -> None:
        self._variation = variations(function)
        self._changing = written(function.body)
        self._numbers: dict[Value, Hashable] = {}
        self._expressions: dict[Hashable, int] = {}
        self._reveals: dict[Hashable, list[tuple[Hashable, Hashable]]] = defaultdict(list)
        self._loops = dict(nested(function.body))
        self._tickets = _tickets(self._loops)
        self._sides = _sides_taken(function.body)
        self._coordinates = [x for x in THREAD + BLOCK if function.bounds.get(x) != (0, 0)]
        self._indices: dict[Op, tuple[Hashable, ...]] = {}
        self._spans: dict[Op, list[Span]] = {}
        self._parts: dict[Op, dict[Hashable, list[Hashable]]] = {}
        self._pinned: dict[Op, set[tuple[Value, int]]] = {}  # As by `if threadIdx.x == 0`.
        self._equalities: dict[Op, set[tuple[Hashable, Hashable]]] = {}  # As by `if z == 8`.
        ranges = Ranges(function.bounds)
        for op in ranges.walk(function.body):
            if op.array is not None:
                indices = [_unguarded(index, self._loops[op]) for index in op.indices]
                self._indices[op] = tuple(map(self._number, indices))
                self._spans[op] = [Span(index, ranges, self._variation) for index in indices]
                self._parts[op] = {}
                self._pinned[op] = {
                    (x, low)
                    for x in self._coordinates
                    for low, high in [ranges.interval(x)]
                    if low == high
                }
                fixed = list(self._fixed_by_branches(op))
                self._equalities[op] = {(self._number(x), self._number(to)) for x, to in fixed}
                for index in (*indices, *(x for x, _ in fixed)):
                    self._split(index, ranges, self._parts[op])
            elif op.name == "check":
                self._numbers[op.result] = self._number(op.operands[0])
            elif op.name == "wrap" and op.operands[0] in self._tickets:
                self._numbers[op.result] = op.operands[0]  # No counter of slots starts below zero.
            elif op.name in PRIMITIVES and op.result.type is I64:
                self._numbers[op.result] = self._expression(
                    op.name, *map(self._number, op.operands)
                )
                if op.name == "mod" and not self._variation[op.operands[1]]:
                    self._pair_digits(op.result, *op.operands)
                elif op.name in ("add", "sub"):
                    a, b = map(self._number, op.operands)
                    self._reveals[self._numbers[op.result]] += (a, b), (b, a)

    def private(self, accesses: Sequence[Op]) -> bool:
        """Whether no two threads reach the same element through these accesses to one array."""
        if not accesses or accesses[0].array.space is Space.LOCAL:
            return True
        if self._tell_the_thread(accesses):
            return True
        return len(accesses) <= _MOST_SITES and all(
            map(self._tell_the_thread, self._groups(accesses))
        )

    def distinct(self, accesses: Sequence[Op]) -> bool:
        """Whether, in the whole launch, these accesses reach each element at most once."""
        return self.once_per_thread(accesses) and self.private(accesses)

    def once_per_thread(self, accesses: Sequence[Op]) -> bool:
        """Whether no thread reaches an element twice through these accesses to one array."""
        if len(accesses) > _MOST_SITES:
            return False
        for op in accesses:
            iterations = {loop.blocks[0].params[0] for loop in self._loops[op]}
            if iterations and not iterations <= self._revealed(op, given=self._timeless):
                return False
        return all(self._apart(a, b) for a, b in combinations(accesses, 2))

    def one_block(self, accesses: Sequence[Op]) -> bool:
        """Whether threads that reach the same element through these accesses are in one block."""
        return self._tell(accesses, BLOCK)

    def store_the_same(self, a: Op, b: Op) -> bool:
        """Whether any two threads that make these stores to one element store the same value."""
        value = a.operands[-1]
        if value != b.operands[-1]:
            return False
        known = set(self._indices[a]) if self.same_element(a, b) else set()
        ignored = ACROSS_BLOCKS if a.array.space is Space.SHARED else 0
        pending, seen = [value], {value}
        while pending:
            value = pending.pop()
            if self._variation[value] & ~ignored and self._number(value) not in known:
                op = value.op
                is_input = op and op.name == "load" and storage(op.array) not in self._changing
                if op is None or not (is_input or op.name == "check" or op.name in PRIMITIVES):
                    return False
                fresh = set(op.operands[:1] if op.name == "check" else op.operands) - seen
                pending += fresh
                seen |= fresh
        return True

    def element(self, op: Op) -> Hashable:
        """Equal for accesses that are sure to reach the same element when one thread makes them."""
        return op.array, self._indices[op]

    def same_element(self, a: Op, b: Op) -> bool:
        return self._indices[a] == self._indices[b]

    def never_meet(self, a: Op, b: Op) -> bool:
        """Whether along some axis each has indices of its own, in any two threads."""
        return any(map(Span.misses, self._spans[a], self._spans[b]))

    def _groups(self, accesses: Sequence[Op]) -> list[list[Op]]:
        """The smallest groups such that no element is reached from two of them."""
        groups: list[list[Op]] = []
        for op in accesses:
            met = [group for group in groups if not all(self.never_meet(op, x) for x in group)]
            groups = [*(group for group in groups if group not in met), [op, *chain(*met)]]
        return groups

    def _tell_the_thread(self, accesses: Sequence[Op]) -> bool:
        in_block = accesses[0].array.space is Space.SHARED
        return self._tell(accesses, THREAD if in_block else THREAD + BLOCK)

    def _tell(self, accesses: Sequence[Op], coordinates: Collection[Value]) -> bool:
        """Whether the indices that all of these have in common reveal those coordinates."""
        wanted = {x for x in self._coordinates if x in coordinates}
        wanted -= {x for x, _ in set.intersection(*(self._pinned[op] for op in accesses))}
        agreed = [
            len(set(axis)) == 1 for axis in zip(*map(self._indices.get, accesses), strict=True)
        ]
        fixed = {x for x, _ in set.intersection(*(self._equalities[op] for op in accesses))}
        return all(wanted <= self._revealed(op, agreed, fixed=fixed) for op in accesses)

    def _fixed_by_branches(self, access: Op) -> Iterator[tuple[Value, Value]]:
        """Integers, each with a value of the whole launch that it equals if the access is made."""
        conditions = [op.operands[0] for op, side in self._sides[access].items() if side == 0]
        for condition in conditions:
            conditions += producer(condition, "and") if len(conditions) < _MOST_SITES else ()
            pair = producer(condition, "eq")
            for value, other in (pair, pair[::-1]) if pair else ():
                if value.type is I64 and not self._variation[other]:
                    yield value, other

    def _apart(self, a: Op, b: Op) -> bool:
        if self.never_meet(a, b):
            return True
        # The two sides of one `if` exclude each other, unless a loop brings a thread back to it.
        sides = self._sides[b]
        return any(
            sides.get(branch, side) != side and (not self._loops[branch] or self.same_element(a, b))
            for branch, side in self._sides[a].items()
        )

    def _number(self, value: Value) -> Hashable:
        return self._numbers.get(value, value)

    @cached_property
    def _timeless(self) -> set[Hashable]:
        """The numbers of what differs between threads, and stays the same in each."""
        varying = self._variation.items()
        return {
            self._number(x) for x, bits in varying if isinstance(x, Value) and not bits & OVER_TIME
        }

    def _revealed(
        self,
        op: Op,
        axes: Iterable[bool] | None = None,
        given: Container[Hashable] = (),
        fixed: Iterable[Hashable] = (),
    ) -> set[Hashable]:
        """What follows from the indices along `axes`, or along all, and from what is `given`."""
        known = {*compress(self._indices[op], axes or repeat(True)), *fixed}
        while True:
            if not self._tickets.isdisjoint(known):
                known.update(self._coordinates)
            fresh = {x for number in known for x in self._parts[op].get(number, ())}
            pairs = (pair for number in known for pair in self._reveals.get(number, ()))
            fresh |= {x for other, x in pairs if other in known or other in given}
            if fresh <= known:
                return known
            known |= fresh

    def _expression(self, name: str, *operands: Hashable) -> int:
        return self._expressions.setdefault((name, *operands), len(self._expressions))

    def _pair_digits(self, remainder: Value, dividend: Value, divisor: Value) -> None:
        """A remainder and its quotient together reveal the dividend."""
        quotients = [self._expression("floordiv", self._number(dividend), self._number(divisor))]
        if (inner := producer(dividend, "floordiv")) and not self._variation[inner[1]]:
            # (x // a) // b is usually written x // (a * b).
            x, a, b = map(self._number, (*inner, divisor))
            products: list[Hashable] = [
                self._expression("mul", a, b),
                self._expression("mul", b, a),
            ]
            if isinstance(a, Const) and isinstance(b, Const):
                products = [Const(a.type, a.value * b.value)]
            quotients += [self._expression("floordiv", x, product) for product in products]
        for quotient in quotients:
            self._reveals[self._number(remainder)].append((quotient, self._number(dividend)))

    def _split(
        self, value: Value, ranges: Ranges, parts: dict[Hashable, list[Hashable]], depth: int = 12
    ) -> None:
        """Notes which of its operands `value` reveals, given what holds where `ranges` stands."""
        if value.op is None or depth == 0 or self._number(value) in parts:
            return
        if value.op.name != "check":
            parts[self._number(value)] = list(map(self._number, self._operands(value.op, ranges)))
        if value.op.name in ("check", "add", "sub", "mul", "neg", "mod", "floordiv"):
            for operand in value.op.operands[: 1 if value.op.name == "check" else 2]:
                self._split(operand, ranges, parts, depth - 1)

    def _operands(self, op: Op, ranges: Ranges) -> Sequence[Value]:
        if op.name == "neg":
            return op.operands
        if op.name not in ("add", "sub", "mul"):
            return ()
        for a, b in (op.operands, op.operands[::-1]):
            if not self._variation[b]:
                exact = ranges.interval(op.result) != op.result.type.limits
                low, high = ranges.interval(b)
                return (a,) if op.name != "mul" or (exact and (low > 0 or high < 0)) else ()
            # Two digits of one number: high * base + b, with 0 <= b < base.
            factors = producer(a, "mul") if op.name == "add" else ()
            for digit, base in (factors, factors[::-1]) if factors else ():
                exact = ranges.interval(a) != a.type.limits and not self._variation[base]
                if exact and ranges.not_negative(b) and self._under(b, base, ranges):
                    return digit, b
        return ()

    def _under(self, value: Value, limit: Value, ranges: Ranges) -> bool:
        divisors = map(self._number, producer(value, "mod")[1:])
        if self._number(limit) in divisors and ranges.not_negative(limit):
            return True
        return ranges.at_most(value, limit, 1) or _is_grid_index_under(value, limit)


def _unguarded(index: Value, loops: Sequence[Op]) -> Value:
    """Sees through the `if 0 < count` around what was hoisted out of one of these loops."""
    for condition in producer(index, "if"):
        if any(producer(condition, "lt") == (Const(I64, 0), loop.operands[0]) for loop in loops):
            assert index.op is not None
            return index.op.blocks[0].results[index.op.results.index(index)]
    return index


def _tickets(loops: dict[Op, tuple[Op, ...]]) -> set[Hashable]:
    """The numbers drawn from a global counter that only goes up, so that no two threads get one."""
    writes = defaultdict(list)
    for op in loops:
        if op.name in WRITES and op.array.space is Space.GLOBAL:
            writes[storage(op.array)].append(op)

    def counts_up(op: Op) -> bool:
        operands = (_unguarded(x, loops[op]) for x in op.operands)
        *place, step = ((producer(x, "check") or (x,))[0] for x in operands)
        is_fixed = op.attr == "add" and all(isinstance(x, Const) for x in place)
        is_wide = op.array.dtype.is_integer and op.array.dtype.bits >= 32
        return is_fixed and is_wide and isinstance(step, Const) and step.value > 0

    return {op.result for ops in writes.values() if all(map(counts_up, ops)) for op in ops}


def _is_grid_index_under(value: Value, limit: Value) -> bool:
    """`grid(1) < gridsize(1)`, which is not linear."""
    total, product = producer(value, "add"), producer(limit, "mul")
    for start, thread in (total, total[::-1]) if total and product else ():
        if thread in THREAD:
            axis = THREAD.index(thread)
            size = set(producer(start, "mul")) - {BLOCK[axis]}
            return len(size) == 1 and set(product) == {GRID_SIZE[axis], *size}
    return False


def _sides_taken(block: Block, sides: dict[Op, int] | None = None) -> dict[Op, dict[Op, int]]:
    """For each access, which side of each enclosing `if` it is on."""
    found = {}
    for op in block.ops:
        if op.array is not None:
            found[op] = sides or {}
        for side, inner in enumerate(op.blocks):
            found |= _sides_taken(inner, {**(sides or {}), op: side} if op.name == "if" else sides)
    return found
