"""The data races that can be seen without running."""

from __future__ import annotations

from collections.abc import Iterator

from refluent.compiler.analysis.flow import producer
from refluent.compiler.analysis.ranges import Linear, Ranges, combine
from refluent.compiler.analysis.uniformity import ANYTHING, AXES, variations
from refluent.compiler.ir import COLLECTIVES, THREAD, Block, Const, Function, Op, Space, Value
from refluent.compiler.primitives import PRIMITIVES

# Loads and stores by kind, array and indices, each with the range of its thread's index.
_Accesses = dict[tuple[object, ...], list[tuple[Op, int, int]]]


def racing_reads(function: Function) -> Iterator[Op]:
    """Loads of what another thread is sure to store, with no barrier between."""
    ranges, sides = Ranges(function.bounds), dict(_plainly_reached(function.body))
    variation = variations(function)
    seen: _Accesses = {}
    for op in ranges.walk(function.body):
        if op.name in COLLECTIVES or op.name == "loop":
            seen.clear()
        if op not in sides or op.array.space not in (Space.GLOBAL, Space.SHARED):
            continue
        for partner in _neighbours(op, seen, ranges, variation):
            if all(sides[op].get(x, side) == side for x, side in sides[partner].items()):
                yield partner if op.name == "store" else op
        if op.name == "store":
            yield from _lost_updates(op, ranges, variation)


def _neighbours(
    op: Op, seen: _Accesses, ranges: Ranges, variation: dict[object, int]
) -> Iterator[Op]:
    """What the next or the previous thread has done to this element. Adds `op` to `seen`."""
    forms = [ranges.form(_stripped(index)) for index in op.indices]
    other = "load" if op.name == "store" else "store"
    for thread, axis in zip(THREAD, AXES, strict=True):
        index = next((k for k, form in enumerate(forms) if form.get(thread) == 1), None)
        # Only if no other term changes along this axis is the neighbour's element known.
        varies = any(variation[x] & axis for form in forms for x in form if x is not thread)
        if index is None or varies or _has_moving_start(ranges, thread, forms[index]):
            continue
        low, high = ranges.interval(op.indices[index])
        if low == high:
            continue
        for step in (-1, 1):
            for partner, first, last in seen.get((other, op.array, _key(forms, thread, step)), ()):
                if first <= high and low <= last:
                    yield partner
        seen.setdefault((op.name, op.array, _key(forms, thread, 0)), []).append((op, low, high))


def _lost_updates(store: Op, ranges: Ranges, variation: dict[object, int]) -> list[Op]:
    """The load in `y[0] += x[i]`, where many threads each bring a value of their own."""
    contested = sum(
        axis
        for thread, axis in zip(THREAD, AXES, strict=True)
        if not (any(variation[x] & axis for x in store.indices) or _may_be_alone(ranges, thread))
    )
    parts = _arithmetic_behind(store.operands[-1]) if contested else []
    if not any(variation[x] & contested and variation[x] != ANYTHING for x in parts):
        return []
    loads = [x.op for x in parts if x.op and x.op.name == "load"]
    return [x for x in loads if (x.array, x.indices) == (store.array, store.indices)]


def _may_be_alone(ranges: Ranges, thread: Value) -> bool:
    """Whether the guards so far may have singled out the first thread, or some later one."""
    has_start = any(fact[thread] > 0 for fact in ranges.facts(thread))
    low, high = ranges.interval(thread)
    return has_start or low == high or ranges.at_most(thread, Const(thread.type, 0))


def _arithmetic_behind(value: Value) -> list[Value]:
    """`value`, and all that arithmetic alone makes it from."""
    found, known = [value], {value}
    for part in found:
        if part.op and part.op.name in PRIMITIVES:
            found += [x for x in part.op.operands if x not in known]
            known.update(part.op.operands)
    return found


def _key(forms: list[Linear], thread: Value, step: int) -> tuple[object, ...]:
    """The indices in the thread that is `step` further along."""
    shifted = [combine(form, {None: step * form.get(thread, 0)}) for form in forms]
    return tuple(frozenset(form.items()) for form in shifted)


def _has_moving_start(ranges: Ranges, thread: Value, index: Linear) -> bool:
    """After a guard such as `i >= n - 1`, there may be only one thread left."""
    return any(fact[thread] > 0 and fact.keys() - {None, *index} for fact in ranges.facts(thread))


def _stripped(index: Value) -> Value:
    """Without its check, and without wrapping round, which only moves the ends."""
    while inner := producer(index, "check") or producer(index, "wrap") or producer(index, "mod"):
        index = inner[0]
    return index


def _plainly_reached(block: Block) -> Iterator[tuple[Op, dict[Value, int]]]:
    """Loads and stores under no conditions but limits, with the side that they take of each."""
    for op in block.ops:
        if op.name in ("load", "store"):
            yield op, {}
        elif op.name == "if" and _is_limit(op.operands[0]):
            for side, inner in enumerate(op.blocks):
                yield from (
                    (x, sides | {op.operands[0]: side}) for x, sides in _plainly_reached(inner)
                )


def _is_limit(value: Value) -> bool:
    """Whether it is made of parameters and builtins by sums, products and inequalities alone."""
    if value.op is None:
        return True
    plain = value.op.name in ("and", "or", "not", "lt", "le", "add", "sub", "mul")
    is_mask = value.op.name in ("and", "or") and value.type.is_integer
    return plain and not is_mask and all(map(_is_limit, value.op.operands))
