"""What a kernel does with memory and how much work it is, which decides how it is run."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from refluent.backends.cpu.gangs import may_wait
from refluent.backends.cpu.library import MATHS
from refluent.backends.cpu.rows import LONG_ROW, Length, variable_lengths
from refluent.backends.cpu.strides import CONSECUTIVE, Strides
from refluent.compiler.analysis.flow import uses
from refluent.compiler.dtypes import F32, F64, I32, I64
from refluent.compiler.ir import (
    COLLECTIVES,
    FOREVER,
    THREAD,
    Array,
    Block,
    Const,
    Function,
    Op,
    Space,
    Value,
)

SUMMABLE = (I32, I64, F32, F64)

# Work is counted in plain operations of one thread. These are rough.
_UNKNOWN_TRIPS = 64
_MATHS_WORK = 16
_GATHER_WORK = 12


class Usage:
    """Facts about a lowered kernel.

    Attributes:
        places: Numbers a launch's arguments: the kernel's parameters, then its constant arrays.
        work: An estimate for one thread.
        additions: For each global array that is only ever added to, how often a thread does so.
        atomic_arrays: The global arrays that have any atomic operation.
        needs_single_threads: Whether lanes in lockstep could deadlock, or would mix their prints.
        needs_whole_blocks: Whether a processor must finish one block before it starts another.
        memory_is_exclusive: Whether nothing changes an array behind the back of the running code,
            as another processor under a lock or an overlapping array would.
    """

    def __init__(self, kernel: Function) -> None:
        self.kernel = kernel
        self.weighted = list(_weighted(kernel.body, 1))
        ops = [op for op, _ in self.weighted]
        self.constants = [array for array in kernel.arrays() if array.space is Space.CONSTANT]
        self.places = {x: place for place, x in enumerate((*kernel.params, *self.constants))}
        self.checks = [op for op in ops if op.name == "check"]
        self.prints = [op for op in ops if op.name == "print"]
        names = {op.name for op in ops}
        self.row_lengths = variable_lengths(kernel) if names & {"quot", "rem"} else []
        self.has_barriers = not COLLECTIVES.isdisjoint(names)
        self.work = 1 + sum(n * (_MATHS_WORK if op.name in MATHS else 1) for op, n in self.weighted)
        waits = not names.isdisjoint(("atomic", "fence")) and any(map(may_wait, ops))
        self.needs_single_threads = waits or bool(self.prints)
        shares = any(op.array.space is Space.SHARED for op in ops if op.array)
        self.needs_whole_blocks = self.has_barriers or shares or self.needs_single_threads
        aliased = any(op.array.aliased for op in ops if op.array)
        self.memory_is_exclusive = not (waits or aliased or "fence" in names)
        self.atomic_arrays = {
            op.array for op in ops if op.name == "atomic" and op.array.space is Space.GLOBAL
        }
        self.additions = self._count_additions() if self.atomic_arrays else {}

    def _count_additions(self) -> dict[Array, int]:
        used, additions, otherwise_used = set(uses(self.kernel.body)), Counter[Array](), set()
        for op, times in self.weighted:
            if op.array in self.atomic_arrays and op.array.dtype in SUMMABLE:
                is_sum = op.name == "atomic" and op.attr == "add" and op.result not in used
                if is_sum and not op.array.aliased:
                    additions[op.array] += times
                else:
                    otherwise_used.add(op.array)
        return {array: n for array, n in additions.items() if array not in otherwise_used}

    def number(self, value: Value, arguments: Sequence[float]) -> int:
        """What an integer constant or parameter is in a launch with these arguments."""
        return value.value if isinstance(value, Const) else int(arguments[self.places[value]])

    def long_rows(self, arguments: Sequence[float]) -> tuple[Length, ...]:
        return tuple(
            length
            for length in self.row_lengths
            if math.prod(self.number(factor, arguments) for factor in length) >= LONG_ROW
        )

    def work_along(self, axis: int) -> int:
        """A gang's work if its lanes lie along `axis`, which decides what has to be gathered."""
        strides = Strides(self.kernel.body, {THREAD[axis]: CONSECUTIVE})
        gathers = (
            times
            for op, times in self.weighted
            if op.array and strides[op.operands[0]].step not in (0, 1)
        )
        return self.work + _GATHER_WORK * sum(gathers)


def _weighted(block: Block, times: int) -> Iterator[tuple[Op, int]]:
    """Every operation in program order, with about how often a thread runs it."""
    for op in block.ops:
        yield op, times
        trips = 1
        if op.name == "loop":
            count, trips = op.operands[0], _UNKNOWN_TRIPS
            if isinstance(count, Const) and count != FOREVER:
                trips = max(count.value, 1)
        for inner in op.blocks:
            yield from _weighted(inner, times * trips)
