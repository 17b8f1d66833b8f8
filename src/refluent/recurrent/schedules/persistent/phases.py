"""Cuts a step at the points where blocks must exchange data: its products and reductions.

An exchange costs more than all the arithmetic of a usual cell, so those that do not depend on each
other share one, and work that no exchange is waiting for is done while data travels.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from refluent.recurrent.program import (
    Map,
    Product,
    Read,
    RowReduce,
    Sequence,
    StepProgram,
    Vector,
    Write,
)


@dataclass
class Phase:
    """The work between two exchanges, in the order of these fields."""

    reads: list[Read] = field(default_factory=list)
    urgent: list[Map] = field(default_factory=list)
    sent: list[Product | RowReduce] = field(default_factory=list)
    deferred: list[Map] = field(default_factory=list)
    writes: list[Write] = field(default_factory=list)

    def accesses(self) -> list[tuple[Read | Write, int, int]]:
        """Its reads and writes of sequences, each with the tensor and the width."""
        reads = [(read, read.source.tensor, read.result.width) for read in self.reads]
        return [*reads, *((w, w.target.tensor, w.operand.width) for w in self.writes)]


def split_into_phases(program: StepProgram) -> list[Phase]:
    """At least two phases, of which the last sends nothing. Reads of constants are left out."""
    ready: dict[Vector, int] = defaultdict(int)
    placed: list[tuple[int, Map | Write | Product | RowReduce]] = []
    for operation in program.body:
        if not isinstance(operation, Read):
            number = max((ready[operand] for operand in operation.operands), default=0)
            placed.append((number, operation))
            is_sent = isinstance(operation, Product | RowReduce)
            ready.update(dict.fromkeys(operation.results, number + is_sent))
    last = max([1, *ready.values()])

    phases = [Phase() for _ in range(last + 1)]
    awaited: set[tuple[int, Vector]] = set()
    first_use = {state.next: last for state in program.states}
    for number, operation in reversed(placed):
        phase = phases[number]
        for operand in operation.operands:
            first_use[operand] = min(number, first_use.get(operand, last))
        if isinstance(operation, Write):
            phase.writes.insert(0, operation)
            continue
        if not isinstance(operation, Map):
            phase.sent.insert(0, operation)
        elif number == last or any((number, result) in awaited for result in operation.results):
            phase.urgent.insert(0, operation)  # After the last phase, the states have moved on.
        else:
            phase.deferred.insert(0, operation)
            continue
        awaited.update((number, operand) for operand in operation.operands)

    for read in program.body:
        if isinstance(read, Read) and not is_constant(read, program):
            phases[first_use.get(read.result, last)].reads.append(read)
    return phases


def is_constant(read: Read, program: StepProgram) -> bool:
    """Whether it gives the same at every step."""
    return not isinstance(program.tensors[read.source.tensor], Sequence)
