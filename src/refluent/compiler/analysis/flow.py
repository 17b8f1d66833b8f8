"""Which values feed which, as a graph that several analyses walk."""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterable, Iterator, Mapping
from typing import TypeVar

from refluent.compiler.ir import Block, Op, Value
from refluent.compiler.primitives import PRIMITIVES

Node = TypeVar("Node", bound=Hashable)


def merges(op: Op) -> Iterator[tuple[Value, Value]]:
    """Each `(source, target)` that an `if` or a `loop` copies unchanged."""
    if op.name == "if":
        for block in op.blocks:
            yield from zip(block.results, op.results, strict=True)
    elif op.name == "loop":
        (body,) = op.blocks
        for sources in (op.operands[1:], body.results[1:]):
            yield from zip(sources, body.params[1:], strict=True)
            yield from zip(sources, op.results, strict=True)


def deciders(op: Op) -> tuple[Value, ...]:
    """The values that decide whether, or how often, the blocks of an `if` or a `loop` run."""
    return (op.operands[0], op.blocks[0].results[0]) if op.name == "loop" else op.operands


def reachable(roots: Iterable[Node], edges: Mapping[Node, Iterable[Node]]) -> set[Node]:
    found = set(roots)
    pending = list(found)
    while pending:
        for node in edges.get(pending.pop(), ()):
            if node not in found:
                found.add(node)
                pending.append(node)
    return found


def uses(block: Block) -> Iterator[Value]:
    """Every use of a value in `block`, at any depth."""
    for op in block.ops:
        yield from op.operands
        for inner in op.blocks:
            yield from uses(inner)
    yield from block.results


def nested(block: Block, around: tuple[Op, ...] = ()) -> Iterator[tuple[Op, tuple[Op, ...]]]:
    """Every operation in program order, with the loops around it, outermost first."""
    for op in block.ops:
        yield op, around
        for inner in op.blocks:
            yield from nested(inner, (*around, op) if op.name == "loop" else around)


def contains(op: Op, names: frozenset[str] | set[str]) -> bool:
    """Whether `op`, or anything inside it, has one of `names`."""
    return op.name in names or any(x.name in names for block in op.blocks for x in block.walk())


def size(block: Block) -> int:
    return sum(1 for _ in block.walk())


def defined_in(block: Block) -> set[Value]:
    found = set(block.params)
    for op in block.walk():
        found.update(op.results, *(inner.params for inner in op.blocks))
    return found


def parts(value: Value) -> tuple[Value, ...] | None:
    """What a value is a pure function of, once its checks have passed."""
    op = value.op
    if op is not None and op.name == "if":
        return (*op.operands, *(side.results[op.results.index(value)] for side in op.blocks))
    if op is not None and (op.name == "check" or op.name in PRIMITIVES):
        return op.operands[:1] if op.name == "check" else op.operands
    return None


def ingredients(values: Iterable[Value], inner: Container[Value]) -> set[Value]:
    """What `values` are computed from by the primitives and checks in `inner`."""
    found, seen = set(), set(values)
    pending = list(seen)
    while pending:
        value = pending.pop()
        if value in inner and not producer(value, "if") and (direct := parts(value)) is not None:
            pending += {*direct} - seen
            seen.update(direct)
        else:
            found.add(value)
    return found


def unchecked(index: Value) -> Value:
    """The same index wherever it lies in bounds without wrapping."""
    for name in ("check", "wrap"):
        index = (producer(index, name) or (index,))[0]
    return index


def is_square(op: Op) -> bool:
    """Whether the first two operands are the same factor."""
    return op.name in ("mul", "fma") and op.operands[0] is op.operands[1]


def producer(value: Value, name: str) -> tuple[Value, ...]:
    """The operands of the operation that made `value` if it has this name, else nothing."""
    return value.op.operands if value.op is not None and value.op.name == name else ()


def sources(value: Value, depth: int = 16) -> set[Value]:
    """The values that this one is a formula of, looking at most `depth` operations back."""
    direct = parts(value) if depth else None
    return {value} if direct is None else {x for y in direct for x in sources(y, depth - 1)}
