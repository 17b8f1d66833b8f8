"""Finds what depends on the order in which threads run, and refuses what has no sure derivative."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from itertools import product

from refluent.compiler.analysis.flow import nested, reachable, uses
from refluent.compiler.analysis.memory import influences, storage, written
from refluent.compiler.analysis.ownership import Ownership
from refluent.compiler.analysis.waiting import polls
from refluent.compiler.derivatives.activity import Activity
from refluent.compiler.derivatives.rules import SELECTING
from refluent.compiler.errors import DerivativeError
from refluent.compiler.ir import Array, Block, Function, Op, Space
from refluent.compiler.operations import BLOCK_COLLECTIVES, WRITES

_SPLIT = (
    "To sum across threads, use simt.atomic.add. Otherwise put a barrier between the write and the "
    "read, or split the kernel into two launches. If the value needs no derivative, wrap it in "
    "simt.detach."
)


def order_dependent(function: Function) -> list[Op]:
    """The loads and atomics whose results a second run of the same launch might not repeat."""
    changing, used = written(function.body), set(uses(function.body))
    ops = list(function.body.walk())
    found = [op for op in ops if op.name == "atomic" and op.result in used]
    found += [load for op in ops for load in polls(op, changing)]
    signals = {*found, *(op for op in ops if op.name == "fence")}
    contested = {
        storage(op.array)
        for op in ops
        if op.name == "atomic" and not op.array.dtype.is_float and op.attr in ("exch", "cas")
    }
    if not signals and not contested:
        return []
    accesses = _by_array(ops)
    ownership = Ownership(function)
    after_signal = _loads_told_by(function.body, signals, changing)
    for op in ops:
        if op.name == "load" and storage(op.array) in changing:
            exposed = op in after_signal or storage(op.array) in contested
            if exposed and not ownership.private(accesses[op.array]):
                found.append(op)
    return list(dict.fromkeys(found))


def _loads_told_by(body: Block, signals: set[Op], changing: set[Hashable]) -> set[Op]:
    """The loads that may rely on a signal to know that another thread has written.

    They follow a fence or a wait for the signal, or the signal decides whether and where they read.
    A load that would happen just the same without it needs a barrier, or else it is a race.
    """
    edges = influences(body)
    affected = reachable(signals, edges)
    waits = {op for op in signals if op.name == "fence"}
    # Blocks can signal to each other only by a value that one writes and another acts on.
    heard = reachable([op for op in body.walk() if _reads(op, changing)], edges)
    across_blocks = any(op.blocks and op in heard for op in body.walk()) or waits != signals
    for op, loops in nested(body):
        if op in signals:
            waits.update(loop for loop in loops if loop in affected)
    decided = {op for op in _loads_after(body, signals, [False, False], True) if op in affected}
    return decided.union(_loads_after(body, waits, [False, False], across_blocks))


def _reads(op: Op, changing: set[Hashable]) -> bool:
    return op.name == "load" and op.array.space is Space.GLOBAL and storage(op.array) in changing


def _loads_after(
    block: Block, signals: set[Op], signalled: list[bool], across_blocks: bool
) -> Iterator[Op]:
    """Loads that a signal can come before, with no barrier since unless it can cross blocks.

    `signalled` holds whether there has been one at all, and whether since the last barrier.
    """
    for op in block.ops:
        if op.name == "load" and signalled[op.array.space is Space.SHARED or not across_blocks]:
            yield op
        if op.name in BLOCK_COLLECTIVES:
            signalled[1] = False
        within = any(inner in signals for body in op.blocks for inner in body.walk())
        if op in signals or (within and op.name == "loop"):
            signalled[:] = True, True
        before = list(signalled)
        for inner in op.blocks:
            state = list(before)
            yield from _loads_after(inner, signals, state, across_blocks)
            signalled[:] = (a or b for a, b in zip(signalled, state, strict=True))


def refuse_unordered(function: Function, activity: Activity, unordered: Iterable[Op]) -> None:
    """Raises `DerivativeError` if one of the reads from `order_dependent` needs a derivative."""
    for op in unordered:
        if op.result in activity:
            writes = (x for x in function.body.walk() if x.name in WRITES)
            write = next(x for x in writes if storage(x.array) == storage(op.array))
            raise DerivativeError(
                f"Cannot differentiate kernel {function.name}: another thread may write "
                f"`{op.array.name}` at\n{write.position}\nwith no barrier or shuffle before this "
                "line reads it, so its derivative depends on the threads' order.",
                op.position,
                _SPLIT,
            )


def refuse_unsound(function: Function, activity: Activity) -> None:
    """Raises `DerivativeError` for atomics and casts whose derivatives could not be right."""
    ops = list(function.body.walk())
    for array, accesses in _by_array(ops).items():
        if array in activity:
            _refuse_atomics(function, [op for op in accesses if op.name == "atomic"])
    _refuse_bitcasts(function.name, [op for op in ops if op.name == "bitcast"], activity)


def refuse_selecting(function: Function, activity: Activity) -> None:
    """The tangent of an atomic maximum takes a lock, and so has no reverse."""
    for op in function.body.walk():
        if op.name == "atomic" and op.attr in SELECTING and op.array in activity:
            raise DerivativeError(
                f"Cannot take this higher derivative of kernel {function.name}, which has both "
                f"atomic.{op.attr} and a derivative rule of several variables.",
                op.position,
                "Give the atomic a kernel of its own, or use torch.func.hessian.",
            )


def _refuse_atomics(function: Function, atomics: list[Op]) -> None:
    kernel = function.name
    for op in atomics:
        if op.attr == "cas":
            raise DerivativeError(
                f"Cannot differentiate kernel {kernel}: which thread's compare-and-swap changes "
                f"`{op.array.name}` depends on the order in which threads run.",
                op.position,
                "Use simt.atomic.add, max or min, which have derivatives.",
            )
    adds = [op for op in atomics if op.attr == "add"]
    choices = [op for op in atomics if op.attr in SELECTING]
    if not adds or not choices:
        return
    ownership = Ownership(function)
    for choice, add in product(choices, adds):
        if not ownership.never_meet(choice, add):
            raise DerivativeError(
                f"Cannot differentiate kernel {kernel}: atomic.{choice.attr} and atomic.add may "
                f"both change one element of `{add.array.name}`, which hides the operand that won.",
                add.position,
                "Give each its own array, or its own constant index.",
            )


def _refuse_bitcasts(kernel: str, bitcasts: list[Op], activity: Activity) -> None:
    """Floats rebuilt from the bits of a differentiable one would lose their derivative."""
    if any(op.operands[0] in activity.varied for op in bitcasts):
        for op in bitcasts:
            if op.result in activity.useful:
                raise DerivativeError(
                    f"Cannot differentiate kernel {kernel}: this line makes a float from bits that "
                    "may be a differentiable value's.",
                    op.position,
                    "Give the device function its own rule with @function.derivative, or wrap the "
                    "value in simt.detach.",
                )


def _by_array(ops: list[Op]) -> dict[Array, list[Op]]:
    accesses = defaultdict(list)
    for op in ops:
        if op.array is not None:
            accesses[op.array].append(op)
    return accesses
