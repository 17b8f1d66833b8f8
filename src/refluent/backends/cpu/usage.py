"""What a kernel does with memory and how much work it is, which decides how it is run."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from refluent.backends.cpu.counts import UNKNOWN_TRIPS, USUAL_TRIPS, Product, with_repeats
from refluent.backends.cpu.library import MATHS
from refluent.backends.cpu.rows import LONG_ROW, variable_lengths
from refluent.backends.cpu.strides import CONSECUTIVE, Strides
from refluent.backends.cpu.waits import waiting_loops
from refluent.compiler.analysis.flow import uses
from refluent.compiler.dtypes import F32, F64, I32, I64
from refluent.compiler.ir import THREAD, Array, Const, Function, Space
from refluent.compiler.operations import COLLECTIVES

SUMMABLE = (I32, I64, F32, F64)

# Work is counted in plain operations of one thread. These are rough.
_MATHS_WORK = 16
_GATHER_WORK = 12


class Usage:
    """Facts about a lowered kernel.

    Attributes:
        places: Numbers a launch's arguments: the kernel's parameters, then its constant arrays.
        work: An estimate for one thread, as a sum of products for `total`.
        additions: For each global array that is only ever added to, how often a thread does so.
        atomic_arrays: The global arrays that have any atomic operation.
        waits: The loops in which a thread may be waiting for another.
        needs_single_threads: Whether lanes in lockstep could deadlock, or would mix their prints.
        needs_whole_blocks: Whether a processor must finish one block before it starts another.
        memory_is_exclusive: Whether nothing changes an array behind the back of the running code,
            as another processor under a lock or an overlapping array would.
    """

    def __init__(self, kernel: Function) -> None:
        self.kernel = kernel
        self.repeated = list(with_repeats(kernel.body, kernel))
        ops = [op for op, _ in self.repeated]
        self.constants = [array for array in kernel.arrays() if array.space is Space.CONSTANT]
        self.places = {x: place for place, x in enumerate((*kernel.params, *self.constants))}
        self.checks = [op for op in ops if op.name == "check"]
        self.prints = [op for op in ops if op.name == "print"]
        names = {op.name for op in ops}
        self.row_lengths = variable_lengths(kernel) if names & {"quot", "rem"} else []
        self.has_barriers = not COLLECTIVES.isdisjoint(names)
        self.work = Counter[Product]({(): 1})
        for op, repeats in self.repeated:
            self.work[repeats] += _MATHS_WORK if op.name in MATHS else 1
        self.waits = waiting_loops(kernel) if "loop" in names else []
        self.needs_single_threads = bool(self.waits or self.prints)
        shares = any(op.array.space is Space.SHARED for op in ops if op.array)
        self.needs_whole_blocks = self.has_barriers or shares or self.needs_single_threads
        aliased = any(op.array.aliased for op in ops if op.array)
        self.memory_is_exclusive = not (self.waits or aliased or "fence" in names)
        self.atomic_arrays = {
            op.array for op in ops if op.name == "atomic" and op.array.space is Space.GLOBAL
        }
        self.additions = self._count_additions() if self.atomic_arrays else {}

    def _count_additions(self) -> dict[Array, Counter[Product]]:
        used, otherwise_used = set(uses(self.kernel.body)), set()
        additions = defaultdict[Array, Counter[Product]](Counter)
        for op, repeats in self.repeated:
            if op.array in self.atomic_arrays and op.array.dtype in SUMMABLE:
                is_sum = op.name == "atomic" and op.attr == "add" and op.result not in used
                if is_sum and not op.array.aliased:
                    additions[op.array][repeats] += 1
                else:
                    otherwise_used.add(op.array)
        return {array: n for array, n in additions.items() if array not in otherwise_used}

    def count(self, product: Product, arguments: Sequence[float], guess: int = USUAL_TRIPS) -> int:
        """The value of a product in a launch with these arguments, or 0 if a factor is negative."""
        count = 1
        for x in product:
            if x is UNKNOWN_TRIPS:
                count *= guess
            else:
                count *= max(0, x.value if isinstance(x, Const) else int(arguments[self.places[x]]))
        return count

    def total(
        self, terms: Counter[Product], arguments: Sequence[float], guess: int = USUAL_TRIPS
    ) -> int:
        return sum([times * self.count(x, arguments, guess) for x, times in terms.items()])

    def long_rows(self, arguments: Sequence[float]) -> tuple[Product, ...]:
        return tuple([x for x in self.row_lengths if self.count(x, arguments) >= LONG_ROW])

    def work_along(self, axis: int) -> int:
        """A gang's usual work if its lanes lie along `axis`, which decides what is gathered."""
        strides, work = Strides(self.kernel.body, {THREAD[axis]: CONSECUTIVE}), self.work.copy()
        for op, repeats in self.repeated:
            if op.array and strides[op.operands[0]].step not in (0, 1):
                work[repeats] += _GATHER_WORK
        return self.total(work, [USUAL_TRIPS] * len(self.places))
