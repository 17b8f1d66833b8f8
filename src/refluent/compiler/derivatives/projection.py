"""Replaces a loop's decaying accumulators by one number: their dot product with their cotangents.

An online softmax, a moving average and back-to-front blending all scale a vector by one factor at
each step. That factor's gradient needs the vector as it was, which would fill a tape. But once the
final cotangent `c` is known, only `c · s` matters, and it obeys the same recurrence.

    loop, carrying s0, s1, ...:          loop, carrying q = c0 * s0 + c1 * s1 + ...:
      s0 = a * s0 + w * v0        ->       q = a * q + w * (c0 * v0 + c1 * v1 + ...)
      s1 = a * s1 + w * v1
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

from refluent.compiler.analysis.flow import contains, uses
from refluent.compiler.builder import Builder
from refluent.compiler.ir import Block, Op, Value
from refluent.compiler.operations import COLLECTIVES

FEWEST_ACCUMULATORS = 4
_LONGEST_CHAIN = 10  # The work can double at each of a chain's branches.

Terms = list[tuple[Value, Value]]  # Of a sum: each a weight, and a value.


class Projected(NamedTuple):
    """The last of `ops` is the new loop, and its last result the dot product."""

    ops: list[Op]
    new_values: list[Value]


def project(
    loop: Op, cotangents: Mapping[Value, Value], active: Container[Value]
) -> Projected | None:
    """`cotangents` are those of the loop's results. None if it has no such accumulators."""
    (body,) = loop.blocks
    if len(loop.results) < FEWEST_ACCUMULATORS or contains(loop, COLLECTIVES):
        return None
    users = _users(body)
    groups: dict[frozenset[Value], dict[int, set[Value]]] = defaultdict(dict)
    for k, result in enumerate(loop.results):
        chain = _chain(body, k, users) if result in cotangents else None
        if chain and any(factor in active for factor in chain.factors):
            groups[frozenset(chain.factors)][k] = chain.values
    group = max(groups.values(), key=len, default={})
    if len(group) < FEWEST_ACCUMULATORS:
        return None
    weights = {k: cotangents[loop.results[k]] for k in group}
    try:
        return _Projection(loop, weights, set().union(*group.values())).write()
    except _Uneven:
        return None


class _Chain(NamedTuple):
    values: set[Value]  # Those that an accumulator passes through in an iteration.
    factors: set[Value]


def _users(body: Block) -> dict[Value, list[tuple[Op | None, int]]]:
    """Each use's operation and place. A block's results count from -1, and the body has no `Op`."""
    found: dict[Value, list[tuple[Op | None, int]]] = defaultdict(list)
    for op in body.walk():
        for place, value in enumerate(op.operands):
            found[value].append((op, place))
    for owner, block in ((None, body), *((op, x) for op in body.walk() for x in op.blocks)):
        for place, value in enumerate(block.results):
            found[value].append((owner, ~place))
    return found


def _chain(body: Block, k: int, users: dict[Value, list[tuple[Op | None, int]]]) -> _Chain | None:
    """If carried value `k` is only ever scaled and added to, and nothing else reads it."""
    chain, pending = _Chain(set(), set()), [body.params[1 + k]]
    while pending:
        if (value := pending.pop()) in chain.values:
            continue
        chain.values.add(value)
        for op, place in users[value]:
            if op is None and ~place == 1 + k:
                continue
            if op is None or op.name not in ("if", "select", "add", "mul", "fma"):
                return None
            if op.name in ("mul", "fma") and place < 2:
                chain.factors.add(op.operands[1 - place])
            pending.append(op.results[~place if op.name == "if" else 0])
    is_linear = chain.values.isdisjoint(chain.factors)
    return chain if is_linear and len(chain.values) <= _LONGEST_CHAIN else None


class _Uneven(Exception):
    """The accumulators do not all take the same course."""


class _Projection(Builder):
    """Writes into a copy of the loop that shares all but its `if`s, and lacks the `chained`."""

    def __init__(self, loop: Op, weights: dict[int, Value], chained: set[Value]) -> None:
        super().__init__()
        self.original, self.weights, self.chained = loop, weights, chained
        (body,) = loop.blocks
        self.position, self.uses = loop.position, Counter(uses(body))
        self.accumulators = Counter((c, body.params[1 + k]) for k, c in weights.items())
        self.projected = Value(next(iter(weights.values())).type)
        self.new_values = [self.projected]
        self.producers = {x: op for op in body.walk() for x in op.results}
        self.copies: dict[Op, Op] = {}

    def emit(self, *arguments: Any, **options: Any) -> tuple[Value, ...]:
        results = super().emit(*arguments, **options)
        self.new_values += results
        return results

    def write(self) -> Projected:
        loop, (body,) = self.original, self.original.blocks
        others = [k for k in range(len(loop.results)) if k not in self.weights]
        places = [0, *(1 + k for k in others)]
        first = self.dot([(c, loop.operands[1 + k]) for k, c in self.weights.items()])
        with self.inside(self.copy(body, places)) as new:
            new.params = (*(body.params[k] for k in places), self.projected)
            new.results += (self.sum([(c, body.results[1 + k]) for k, c in self.weights.items()]),)
        operands = (*(loop.operands[k] for k in places), first)
        results = (*(loop.results[k] for k in others), Value(first.type))
        self.block.ops.append(replace(loop, operands=operands, results=results, blocks=(new,)))
        return Projected(self.block.ops, [*self.new_values, results[-1]])

    def copy(self, block: Block, places: Iterable[int]) -> Block:
        new = Block(results=tuple(block.results[k] for k in places))
        for op in block.ops:
            if op.name == "if":
                kept = [k for k, x in enumerate(op.results) if x not in self.chained]
                sides = tuple(self.copy(side, kept) for side in op.blocks)
                results = tuple(op.results[k] for k in kept)
                self.copies[op] = replace(op, results=results, blocks=sides)
            if op in self.copies or self.chained.isdisjoint(op.results):
                new.ops.append(self.copies.get(op, op))
        return new

    def dot(self, terms: Terms) -> Value:
        return self.total(self.apply("scale", *term) for term in terms)

    def total(self, parts: Iterable[Value]) -> Value:
        return reduce(lambda a, b: self.apply("add", a, b), parts)

    def sum(self, terms: Terms) -> Value:
        """Terms that share a factor, a condition or a branch are summed inside it."""
        groups: dict[tuple[str, object], list[tuple[Value, tuple[Value, ...]]]] = defaultdict(list)
        for weight, value in terms:
            for key, rest in self.split(value):
                groups[key].append((weight, rest))
        return self.total(self.part(*key, members) for key, members in groups.items())

    def split(self, value: Value) -> Iterator[tuple[tuple[str, object], tuple[Value, ...]]]:
        """Each of a value's addends: what it may share with others', and what is its own."""
        op, is_chained = self.producers.get(value), value in self.chained
        if op is None or not (is_chained or (op.name == "mul" and self.uses[value] == 1)):
            yield ("accumulator" if is_chained else "plain", None), (value,)
        elif op.name == "if":
            yield ("if", op), tuple(side.results[op.results.index(value)] for side in op.blocks)
        elif op.name == "select":
            yield ("select", op.operands[0]), op.operands[1:]
        else:
            factors = 0 if op.name == "add" else 2
            if factors:
                own, shared = sorted(
                    op.operands[:2], key=lambda x: (x not in self.chained, self.uses[x])
                )
                yield ("scale", shared), (own,)
            for addend in op.operands[factors:]:
                yield from self.split(addend)

    def part(self, kind: str, shared: Any, members: list[tuple[Value, tuple[Value, ...]]]) -> Value:
        sides = [[(c, own[k]) for c, own in members] for k in range(len(members[0][1]))]
        if kind == "plain":
            return self.dot(sides[0])
        if kind == "accumulator":
            if Counter(sides[0]) != self.accumulators:
                raise _Uneven
            return self.projected
        if kind == "if":
            return self.result_of(self.copies[shared], sides)
        sums = map(self.sum, sides)
        return (
            self.apply("scale", *sums, shared)
            if kind == "scale"
            else self.apply(kind, shared, *sums)
        )

    def result_of(self, branch: Op, sides: list[Terms]) -> Value:
        """Gives an `if` one more result."""
        for block, terms in zip(branch.blocks, sides, strict=True):
            with self.inside(block):
                total = self.sum(terms)
            block.results += (total,)
        branch.results += (Value(total.type, branch),)
        self.new_values.append(branch.results[-1])
        return branch.results[-1]
