"""Which accesses may be part of a data race, and which are proved not to be.

Two accesses race if different threads make them to one element, one of them writes, and no barrier
lies between them. Atomics do not race with each other, nor do stores of one value. What cannot be
proved here is checked while the kernel runs, by `derivatives.race_check`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from functools import cached_property
from itertools import product

from refluent.compiler.analysis.flow import contains
from refluent.compiler.analysis.lockstep import Lockstep
from refluent.compiler.analysis.memory import storage
from refluent.compiler.analysis.ownership import Ownership
from refluent.compiler.ir import Block, Function, Op, Space
from refluent.compiler.operations import BLOCK_COLLECTIVES, COLLECTIVES, WRITES

# With more pairs of accesses to one array than this, all of them are left to the run-time check.
_MOST_PAIRS = 4096


def common_accesses(function: Function) -> dict[Hashable, list[Op]]:
    """The accesses to each storage that threads have in common and that the kernel writes."""
    accesses = defaultdict(list)
    for op in function.body.walk():
        if op.array is not None and op.array.space in (Space.GLOBAL, Space.SHARED):
            accesses[storage(op.array)].append(op)
    return {key: ops for key, ops in accesses.items() if any(op.name in WRITES for op in ops)}


class Repeats:
    """Where a thread comes back to an element with no barrier in between.

    Attributes:
        updates: Each store that follows a load of its element in the same block, as in `y[k] += v`,
            with that load. Unless there is a race, no other thread touches the element meanwhile.
        rereads: The loads of what the thread has just stored.
    """

    def __init__(self, function: Function, ownership: Ownership) -> None:
        self.updates: dict[Op, Op] = {}
        self.rereads: set[Op] = set()
        self._ownership = ownership
        self._visit(function.body, set())

    def _visit(self, block: Block, stored: set[Hashable]) -> None:
        loaded: dict[Hashable, Op] = {}
        own: list[Hashable] = []  # What this block adds to `stored`.
        for op in block.ops:
            if contains(op, COLLECTIVES):
                stored.clear()
                loaded.clear()
            for inner in op.blocks:
                self._visit(inner, stored)
            if op.name == "load":
                if (element := self._ownership.element(op)) in stored:
                    self.rereads.add(op)
                loaded[element] = op
            elif op.name == "store":
                if (element := self._ownership.element(op)) in loaded:
                    self.updates[op] = loaded[element]
                own += [element] * (element not in stored)
                stored.add(element)
        stored.difference_update(own)


class Races:
    """Compares accesses in pairs. `function` must be converged."""

    def __init__(self, function: Function, ownership: Ownership) -> None:
        self._function, self._ownership = function, ownership
        self._after, self._before = _Phases(function.body, 1), _Phases(function.body, -1)
        repeats = Repeats(function, ownership)
        self.updates = repeats.updates
        self._implied = repeats.rereads.union(repeats.updates.values())

    @cached_property
    def _lockstep(self) -> Lockstep:
        return Lockstep(self._function)

    def rivals(
        self, accesses: Sequence[Op], matters: Callable[[Op, Op], bool]
    ) -> dict[Op, Collection[Op]]:
        """For each of the accesses to one storage that may race, those that it may race with.

        A load beside the thread's own store of the element is left out: the store stands for both.
        """
        sites = [op for op in accesses if op not in self._implied]
        writes = [op for op in sites if op.name in WRITES]
        if all(op.name == "atomic" and atomic_kind(op) == atomic_kind(sites[0]) for op in sites):
            return {}
        if len(sites) * len(writes) > _MOST_PAIRS:
            return {op: sites if op.name in WRITES else writes for op in sites}
        found: dict[Op, dict[Op, None]] = defaultdict(dict)
        for a, b in product(writes, sites):
            if matters(a, b) and not self._is_safe(a, b):
                found[a][b] = found[b][a] = None
        return {op: list(found[op]) for op in sites if op in found}

    def _is_safe(self, write: Op, other: Op) -> bool:
        ownership, in_block = self._ownership, write.array.space is Space.SHARED
        if write.name == other.name == "atomic" and atomic_kind(write) == atomic_kind(other):
            return True
        in_turn = self._after.differ(write, other) or self._before.differ(write, other)
        if write.array is not other.array:  # Two views of one memory, whose indices do not compare.
            return in_turn and in_block
        pair = [write] if write is other else [write, other]
        if ownership.never_meet(write, other) or ownership.private(pair):
            return True
        is_apart = in_turn or self._lockstep.keeps_apart(write, other)
        if is_apart and (in_block or ownership.one_block(pair)):
            return True
        are_blind = all(op.name == "store" and op not in self.updates for op in pair)
        return are_blind and ownership.store_the_same(write, other)


def atomic_kind(op: Op) -> str:
    """Atomics of one kind leave the same result in any order, or have rules of their own.

    Derivatives have such rules for floats, but an integer's sum and maximum do not commute.
    """
    return "float" if op.array.dtype.is_float else op.attr


class _Phases:
    """The barriers that each access can come straight after, or with a `step` of -1 before.

    All threads of a block pass the same barriers, so accesses with none in common take turns.
    """

    def __init__(self, body: Block, step: int) -> None:
        self._step = step
        self._nearest: dict[Op, frozenset[Op | None]] = {}
        self._visit(body, frozenset([None]))

    def differ(self, a: Op, b: Op) -> bool:
        return self._nearest[a].isdisjoint(self._nearest[b])

    def _visit(self, block: Block, latest: frozenset[Op | None]) -> frozenset[Op | None]:
        for op in block.ops[:: self._step]:
            if op.name in BLOCK_COLLECTIVES:
                latest = frozenset([op])
            elif op.array is not None:
                self._nearest[op] = latest
            elif op.name == "if":
                then, otherwise = (self._visit(side, latest) for side in op.blocks)
                latest = then | otherwise
            elif op.name == "loop":
                latest = latest.union(self._last_barriers(op.blocks[0]))
                self._visit(op.blocks[0], latest)
        return latest

    def _last_barriers(self, block: Block) -> Iterator[Op]:
        for op in block.ops[:: -self._step]:
            if op.name in BLOCK_COLLECTIVES:
                yield op
                return
            for inner in op.blocks:
                yield from self._last_barriers(inner)
