"""Which accesses of a lowered kernel are to adjacent elements, as in an interpolation."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from functools import partial

from refluent.compiler.analysis.flow import producer
from refluent.compiler.analysis.memory import plain_sums, storage
from refluent.compiler.ir import Block, Const, Function, Op, Space, Value, Vectorised
from refluent.compiler.operations import COLLECTIVES
from refluent.compiler.primitives import PRIMITIVES

_DEEPEST = 8  # How many sums an index is followed through.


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


def paired_adds(kernel: Function) -> dict[Op, Op]:
    """Maps a float `atomic.add` in global memory to an earlier one beside it, which can wait."""
    sums, pairs = plain_sums(kernel), {}

    def visit(block: Block) -> None:
        waiting: dict[Hashable, dict[Hashable, Op]] = defaultdict(dict)  # By storage, then place.
        for op in block.ops:
            for inner in op.blocks:
                visit(inner)
            if op in sums and op.array.space is Space.GLOBAL:
                here, (base, offset) = waiting[storage(op.array)], base_and_offset(op.operands[0])
                before, own, after = ((op.array, base, offset + step) for step in (-1, 0, 1))
                if earlier := here.pop(before, None) or here.pop(after, None):
                    pairs[op] = earlier
                else:
                    here[own] = op
                continue
            for other in Block(ops=[op]).walk():
                if other.name in COLLECTIVES or other.name == "fence":
                    waiting.clear()
                elif other.array:
                    waiting.pop(storage(other.array), None)

    visit(kernel.body)
    return pairs
