"""Orders a step program's operations for the schedules that run them as separate loops or kernels.

A step is a sequence of *stages*: work on each row alone, then the products that this makes ready.
A stage's row work is a sequence of *sweeps*, each one pass over the features of one width. A GRU
written with `(r * h) @ u` has three stages, and a layer norm takes three sweeps: the sums, the
arithmetic on them, and the scaling.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from refluent.recurrent.program import (
    Map,
    Product,
    Read,
    RowReduce,
    Segment,
    StepProgram,
    Vector,
    Write,
)

RowOperation = Map | RowReduce | Write


@dataclass(frozen=True)
class Sweep:
    """Operations that can run feature by feature in one loop. None uses a reduction of theirs."""

    width: int
    operations: tuple[RowOperation, ...]

    @property
    def results(self) -> list[Vector]:
        return [result for operation in self.operations for result in operation.results]

    @property
    def inputs(self) -> list[Vector]:
        """The vectors that it uses and does not define."""
        return _inputs(self.operations)

    @property
    def reductions(self) -> list[RowReduce]:
        return [operation for operation in self.operations if isinstance(operation, RowReduce)]


@dataclass(frozen=True)
class Stage:
    """Sweeps in order, then products that do not depend on each other."""

    sweeps: tuple[Sweep, ...] = ()
    products: tuple[Product, ...] = ()

    @property
    def results(self) -> list[Vector]:
        """The vectors that its sweeps define."""
        return [result for sweep in self.sweeps for result in sweep.results]

    @property
    def inputs(self) -> list[Vector]:
        """The vectors that it uses, in sweeps or products, and does not define."""
        in_sweeps = [operation for sweep in self.sweeps for operation in sweep.operations]
        return _inputs([*in_sweeps, *self.products])


def split_into_stages(program: StepProgram) -> list[Stage]:
    """Every operation in the earliest stage that it can be in. Only the last has no products.

    `Read`s are left out, because it is cheaper to read again than to keep: see `read_sources`.
    """
    ready: dict[Vector, int] = defaultdict(int)
    row_work: dict[int, list[RowOperation]] = defaultdict(list)
    products: dict[int, list[Product]] = defaultdict(list)
    for operation in program.body:
        stage = max((ready[operand] for operand in operation.operands), default=0)
        if isinstance(operation, Product):
            products[stage].append(operation)
            stage += 1
        elif not isinstance(operation, Read):
            row_work[stage].append(operation)
        ready.update(dict.fromkeys(operation.results, stage))
    return [
        Stage(_split_into_sweeps(row_work[stage]), tuple(products[stage]))
        for stage in range(max(products, default=-1) + 2)
    ]


def read_sources(program: StepProgram) -> dict[Vector, Segment]:
    """Where each vector that is read comes from."""
    return {read.result: read.source for read in program.body if isinstance(read, Read)}


def _split_into_sweeps(operations: Iterable[RowOperation]) -> tuple[Sweep, ...]:
    """Work of width 1 takes the even turns, and the wider work that broadcasts it the odd ones."""
    ready: dict[Vector, int] = defaultdict(int)
    sweeps: dict[tuple[int, int], list[RowOperation]] = defaultdict(list)
    for operation in operations:
        width = (operation.results[0] if isinstance(operation, Map) else operation.operand).width
        turn = max((ready[operand] for operand in operation.operands), default=0)
        if turn % 2 != (width != 1):
            turn += 1
        sweeps[turn, width].append(operation)
        ready.update(dict.fromkeys(operation.results, turn + isinstance(operation, RowReduce)))
    return tuple(Sweep(width, tuple(sweeps[turn, width])) for turn, width in sorted(sweeps))


def _inputs(operations: Iterable[RowOperation | Product]) -> list[Vector]:
    defined: set[Vector] = set()
    inputs: list[Vector] = []
    for operation in operations:
        inputs += [operand for operand in operation.operands if operand not in defined]
        defined.update(operation.results)
    return list(dict.fromkeys(inputs))
