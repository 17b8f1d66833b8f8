"""Which accesses of a lowered kernel are to adjacent elements, as in an interpolation."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from functools import partial
from itertools import groupby

from refluent.compiler.analysis.flow import producer
from refluent.compiler.analysis.memory import plain_sums, storage
from refluent.compiler.ir import Block, Const, Function, Op, Space, Value, Vectorised
from refluent.compiler.operations import COLLECTIVES
from refluent.compiler.primitives import PRIMITIVES

_DEEPEST = 8  # How many sums an index is followed through.
_ORDERING = {*COLLECTIVES, "fence", "pause"}  # After these, other threads may look at a sum.


def unwrapped(index: Value) -> Value:
    """The `i` of `i + n if i < 0 else i`, and otherwise the index itself."""
    match producer(index, "select"):
        case (negative, _, plain) if producer(negative, "lt") == (plain, Const(plain.type, 0)):
            return plain
    return index


def base_and_offset(
    index: Value, *, exactly: bool = False, depth: int = _DEEPEST
) -> tuple[Hashable, int]:
    """The index as something unknown plus a constant: `exactly`, or if it is not wrapped."""
    op = (index := index if exactly else unwrapped(index)).op
    if isinstance(index, Const):
        return None, index.value
    if op is None or depth == 0:
        return index, 0
    split = partial(base_and_offset, exactly=exactly, depth=depth - 1)
    match op.name, op.operands:
        case "check" | "cast", (source, *_) if source.type.is_integer:
            return split(source)
        case "add", (term, Const(value=constant)):
            base, offset = split(term, depth=depth)
            return base, offset + constant
        case "add", (left, right):
            (a, first), (b, second) = split(left), split(right)
            return (frozenset((a, b)) if a and b else a or b), first + second
        case "mul", (term, Const(value=factor)):
            base, offset = split(term)
            return base and (base, factor), offset * factor
    return index, 0


def looks_even(index: Value) -> bool:
    """A guess, which holds for the first of two channels in a row of even length."""

    def has_even_step(base: Hashable) -> bool:
        if isinstance(base, frozenset):
            return any(map(has_even_step, base))
        return isinstance(base, tuple) and base[1] % 2 == 0

    base, offset = base_and_offset(index)
    return offset % 2 == 0 and has_even_step(base)


def row_length(base: Hashable, is_fixed: Callable[[Value], bool] = lambda _: False) -> int:
    """A guess at the number whose multiples a base moves by, or 0 for one that the launch gives."""
    match base:
        case frozenset():
            return math.gcd(*(row_length(term, is_fixed) for term in base))
        case (_, int(factor)):
            return abs(factor)
        case Value() if not (producer(base, "mul") or is_fixed(base)):
            return 1
    return 0


def with_vectors(block: Block, suits: Callable[[Op], bool]) -> Iterator[list[Op]]:
    """The block's operations in order, each alone unless it is in a vector of consecutive elements.

    A vector of loads stands in the place of its first, and one of stores in that of its last.
    """
    vectors = {op: vector for vector in _vectors(block) if suits(vector[0]) for op in vector}
    for op in block.ops:
        vector = vectors.get(op, [op])
        if op is vector[0 if op.name == "load" else -1]:
            yield vector


def _vectors(block: Block) -> Iterator[list[Op]]:
    """Optimisation may have dropped or copied part of a vector, so the marks prove nothing."""
    vector: list[Op] = []
    expected = None
    for op in block.ops:
        if isinstance(op.attr, Vectorised):
            base, offset = base_and_offset(op.operands[0], exactly=True)
            vector = (
                [*vector, op] if (op.name, op.array, op.attr, base, offset) == expected else [op]
            )
            expected = op.name, op.array, op.attr, base, offset + 1
            if len(vector) == op.attr.length:
                yield vector
                expected = None
        elif op.name not in PRIMITIVES:
            expected = None


def adjacent_adds(
    block: Block, sums: Container[Op], *, exactly: bool = False
) -> Iterator[list[Op]]:
    """Those of `sums` in the block itself, in runs to consecutive elements from the lowest.

    Nothing can tell if an add waits for any other of its run.
    """
    rows: list[dict[int, Op]] = []  # Each by offset.
    waiting: dict[Hashable, dict[Hashable, dict[int, Op]]] = defaultdict(dict)  # By storage.
    for op in block.ops:
        if op in sums:
            base, offset = base_and_offset(op.operands[0], exactly=exactly)
            here, key = waiting[storage(op.array)], (op.array, base)
            if key not in here or offset in here[key]:
                here[key] = {}
                rows.append(here[key])
            here[key][offset] = op
        elif waiting:
            for other in Block(ops=[op]).walk():
                if other.name in _ORDERING:
                    waiting.clear()
                elif other.array:
                    waiting.pop(storage(other.array), None)
    for row in rows:
        for _, run in groupby(enumerate(sorted(row)), lambda x: x[1] - x[0]):
            yield [row[offset] for _, offset in run]


def in_groups(run: list[Op], longest: int) -> Iterator[list[Op]]:
    """Cuts a run into groups of two or of four. One add may be left over."""
    for start in range(0, len(run) - 1, longest):
        group = run[start : start + longest]
        yield group[:2] if len(group) == 3 else group


def by_last(block: Block, groups: Iterable[list[Op]]) -> dict[Op, list[Op]]:
    """Gives each group to its last operation in the block, and an empty one to its others."""
    order = {op: place for place, op in enumerate(block.ops)}
    found: dict[Op, list[Op]] = {}
    for group in groups:
        found |= {op: [] for op in group} | {max(group, key=order.__getitem__): group}
    return found


def grouped_adds(kernel: Function) -> dict[Op, list[Op]]:
    """The float adds to global memory that a GPU makes two or four at a time, as in `by_last`."""
    sums = {op for op in plain_sums(kernel) if op.array.space is Space.GLOBAL}
    found: dict[Op, list[Op]] = {}
    for block in (kernel.body, *(inner for op in kernel.body.walk() for inner in op.blocks)):
        runs = adjacent_adds(block, sums)
        found |= by_last(block, (x for run in runs for x in in_groups(run, _alignment(run))))
    return found


def _alignment(run: list[Op]) -> int:
    """A guess. A row of unknown length is taken to be as long as the run."""
    base, offset = base_and_offset(run[0].operands[0])
    return 2 if math.gcd(offset, row_length(base) or len(run)) % 4 else 4
