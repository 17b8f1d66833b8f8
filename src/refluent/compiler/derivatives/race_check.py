"""Checks, while a launch runs, for the data races that would make its derivatives wrong.

A derivative replays the launch, so it is right only if the threads' order made no difference. Where
`analysis.races` cannot prove that, each element gets a tag, and each access swaps in its own:

    y[k] = v        becomes        old = atomic.exch(tags, k, tag(owner=thread, kind=hash(v)))
                                   if old is not empty: compare the two tags
                                   y[k] = v

A tag says who came and for what kind of access: a load, an atomic, or a store of some value. Two
flags outlast it. SHARED says that the element has had several owners, and MIXED that it has had
several kinds of access. Both together are a race, which goes into the launch's verdict.

Barriers order accesses, so the same test is made at up to three levels: among the blocks of the
launch, among a block's warps between two barriers, and among a warp's lanes between two of its own.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, IntEnum, auto
from functools import cached_property, partial

from refluent.compiler.analysis.flow import reachable
from refluent.compiler.analysis.memory import influences, storage
from refluent.compiler.analysis.ownership import Ownership
from refluent.compiler.analysis.races import Races, atomic_kind, common_accesses
from refluent.compiler.derivatives.activity import Activity
from refluent.compiler.derivatives.rules import as_stored
from refluent.compiler.derivatives.shadows import Scatter
from refluent.compiler.dtypes import F64, I32, I64, U64, DType
from refluent.compiler.errors import DerivativeError, Position, describe
from refluent.compiler.ir import (
    BLOCK_SIZE,
    LEAST_SHARED_BYTES,
    SHARED_BYTES,
    WARP,
    Array,
    Const,
    Fault,
    Function,
    Op,
    Space,
    Value,
)
from refluent.compiler.operations import ATOMICS, BLOCK_COLLECTIVES, WRITES
from refluent.compiler.passes.initialise import fill_with_zeros
from refluent.compiler.passes.optimise import tidy
from refluent.compiler.passes.promote import promote, variable
from refluent.compiler.passes.rewrite import Rewriter, Values
from refluent.compiler.terms import Term

# The names of the check's own arrays, which no array of a user's can have.
TAGS, VERDICT, CLAIMS = "<tags>", "<verdict>", "<claims>"


class Verdict(IntEnum):
    """The words of a launch's verdict. Each starts at zero."""

    RACE = 0  # The number of an access that raced, counting from 1, and its element.
    EQUAL_STORES = 1  # Several threads stored one value to one element.
    INCONCLUSIVE = 2  # Other data might have made a race of the same accesses.
    REVISITS = 3  # Not zero if `race_screen` has found an element that was stored to twice.


class _Level(Enum):
    LAUNCH = auto()
    BLOCK = auto()
    WARP = auto()


_SHARED, _MIXED = 1, 2
_RACED = _SHARED | _MIXED
_KINDS = ("load", "update", "float", *ATOMICS)
_GOLDEN_RATIO = 0x9E3779B97F4A7C15  # For multiplicative hashing.
_ELEMENT_BITS = 44
_MOST_QUOTED = 6
_WARP_BARRIERS = frozenset({"warp_barrier", "ballot"})  # A shuffle orders no memory, as in CUDA.

_REMEDY = (
    "To sum across threads, use simt.atomic.add. Otherwise give each thread its own element, put "
    "simt.syncthreads() between the accesses, or split the kernel into two launches."
)


@dataclass(frozen=True)
class _Site:
    """What a message says of an access."""

    array: str
    verb: str
    position: Position


@dataclass(frozen=True, slots=True)
class RaceFault(Fault):
    """Its one detail is a verdict's `RACE` word. `sites` pairs each access with its rivals."""

    sites: tuple[tuple[_Site, tuple[_Site, ...]], ...] = ()

    def exception(self, kernel: str, position: Position, details: list[int]) -> Exception:
        number, element = divmod(details[0], 2**_ELEMENT_BITS)
        site, rivals = self.sites[number - 1]
        others = "\nor ".join(f"{x.verb} it at\n{x.position}" for x in rivals)
        reason = (
            f"Cannot differentiate kernel {kernel}: it has a data race, so its result depends on "
            f"the threads' order. One thread {site.verb} element {element} of `{site.array}` at\n"
            f"{site.position}\nand, with no barrier between them, another {others}"
        )
        return DerivativeError(describe(reason, None, self.remedy))


@dataclass(frozen=True, eq=False)
class Checked:
    """A kernel with tags. Those in global memory must start at zero, as must the verdict."""

    function: Function
    tags: dict[Array, Array]  # Those in global memory, each with the array that it is for.
    dynamic_unit: int = 1  # The bytes of dynamic shared memory that one tag stands for.

    def tag_shapes(
        self, shapes: Mapping[Array, Sequence[int]], blocks: int, shared_bytes: int
    ) -> dict[Array, Sequence[int]]:
        """In a launch whose arguments have these `shapes`."""

        def shape(array: Array) -> Sequence[int]:
            if array.space is Space.GLOBAL:
                return shapes[array]
            each = shared_bytes // self.dynamic_unit if array.is_dynamic else _elements(array)
            return (blocks * each,)

        return {tags: shape(array) for tags, array in self.tags.items()}


class RaceCheck:
    """The accesses of a converged kernel that may race and that matter to its derivatives.

    It is false if there are none. Loads in `journalled` may race, since their results are kept.

    Attributes:
        fixed: The checked storages whose accesses do not depend on data. One launch without a race
            clears them for all launches of that shape that have the same `scalars`.
        varying: The other checked storages.
        scatters: The varying arguments that are only stored to, and only by checked stores.
    """

    def __init__(self, function: Function, activity: Activity, journalled: Collection[Op]) -> None:
        self.function = function
        self.verdict = Array(VERDICT, I64, (Const(I64, len(Verdict)),))
        self.rivals: dict[Op, Collection[Op]] = {}
        self.updates: set[Op] = set()
        self.single_visits: set[Hashable] = set()
        self.fixed: list[Hashable] = []
        self.varying: list[Hashable] = []
        self.scalars: list[Value] = []
        self.scatters: dict[Array, Scatter] = {}
        if accesses := common_accesses(function):
            ownership = Ownership(function)
            unproved = {
                key: ops
                for key, ops in accesses.items()
                if len({op.array for op in ops}) > 1 or not ownership.private(ops)
            }
            if unproved:
                self._compare(unproved, ownership, activity, journalled)

    def __bool__(self) -> bool:
        return bool(self.rivals)

    def _compare(
        self,
        accesses: Mapping[Hashable, list[Op]],
        ownership: Ownership,
        activity: Activity,
        journalled: Collection[Op],
    ) -> None:
        function, races = self.function, Races(self.function, ownership)
        causes = _reversed(influences(function.body))
        parents = {x: op for op in function.body.walk() for side in op.blocks for x in side.ops}
        barriers = [op for op in function.body.walk() if _orders_memory(op)]
        writes = (op for op in function.body.walk() if op.name in WRITES and op.array in activity)
        relevant, scalars = reachable(writes, causes), set()

        def is_read(op: Op) -> bool:
            return op.name == "load" and op in relevant and op not in journalled

        def either_is_active(a: Op, b: Op) -> bool:
            return a.operands[-1] in activity or b.operands[-1] in activity

        for key, ops in accesses.items():
            # The order of writes matters if something reads them, or if they have derivatives.
            matters = (lambda a, b: True) if any(map(is_read, ops)) else either_is_active
            if not any(is_read(op) or op.array in activity for op in ops):
                continue
            rivals = races.rivals([op for op in ops if op.name in WRITES or is_read(op)], matters)
            if not rivals:
                continue
            self.rivals |= rivals
            self.updates.update(op for op in rivals if op in races.updates)
            if not barriers and ownership.once_per_thread(list(rivals)):
                self.single_visits.add(key)
            deciders: list[object] = [x for op in rivals for x in op.indices]
            deciders += [parents[op] for op in (*rivals, *barriers) if op in parents]
            decided_by = reachable(deciders, causes)
            if any(isinstance(x, Op) and _touches_data(x) for x in decided_by):
                self.varying.append(key)
                array = ops[0].array
                is_scatter = all(op.name == "store" and op in rivals for op in ops)
                if is_scatter and array.space is Space.GLOBAL and key in self.single_visits:
                    claims = Array(CLAIMS, DType.U8, array.shape, large=array.large)
                    self.scatters[array] = Scatter(self.verdict, Verdict.EQUAL_STORES, claims)
            else:
                self.fixed.append(key)
                scalars |= decided_by
        self.scalars = [x for x in function.params if isinstance(x, Value) and x in scalars]

    @cached_property
    def fault(self) -> RaceFault:
        sites = {op: self._site(op) for op in self.rivals}
        pairs = (
            (sites[op], tuple(dict.fromkeys(sites[x] for x in rivals))[:_MOST_QUOTED])
            for op, rivals in self.rivals.items()
        )
        return RaceFault(DerivativeError, "", _REMEDY, sites=tuple(pairs))

    def _site(self, op: Op) -> _Site:
        verbs = {"load": "reads", "store": "writes", "atomic": "atomically updates"}
        return _Site(
            op.array.name, "updates" if op in self.updates else verbs[op.name], op.position
        )

    def instrument(self, storages: Collection[Hashable]) -> Checked:
        """The kernel, checking its accesses to these storages."""
        b = _Tagging(self, storages)
        b.clear_shared_tags()
        function = b.run(self.function)
        function = replace(function, params=(*function.params, *b.in_global, self.verdict))
        return Checked(tidy(promote(function)), b.in_global, b.dynamic_unit)


def _reversed(edges: Mapping[object, Iterable[object]]) -> dict[object, list[object]]:
    sources = defaultdict(list)
    for source, targets in edges.items():
        for target in targets:
            sources[target].append(source)
    return sources


def _orders_memory(op: Op) -> bool:
    return op.name in BLOCK_COLLECTIVES or op.name in _WARP_BARRIERS


def _touches_data(op: Op) -> bool:
    return op.array is not None and op.array.space in (Space.GLOBAL, Space.SHARED)


class _Tagging(Rewriter):
    """From its lowest bit up, a tag holds the flags, the kind, the owner and the phase.

    A phase is a stretch between two barriers, and a tag from an earlier one counts as empty.
    """

    def __init__(self, check: RaceCheck, storages: Collection[Hashable]) -> None:
        super().__init__()
        self.check_of = check
        self.numbers = {op: number for number, op in enumerate(check.rivals, 1)}
        self.sites = {op for op in check.rivals if storage(op.array) in storages}
        self.remembered = set(check.fixed).intersection(storages)
        names = {op.name for op in check.function.body.walk()}
        self.has_barriers = not names.isdisjoint(BLOCK_COLLECTIVES)
        self.has_warp_barriers = not names.isdisjoint(_WARP_BARRIERS)
        self.has_grid_barriers = "grid_barrier" in names
        self.passed = {level: variable(I64) for level in _Level}  # Barriers so far.

        shared = [x for x in check.function.arrays() if x.space is Space.SHARED]
        dynamic = [x.dtype.itemsize for x in shared if x.is_dynamic]
        self.dynamic_unit = min(dynamic, default=1)
        # Tags that would not fit go to global memory.
        self.room = LEAST_SHARED_BYTES - sum(_elements(x) * x.dtype.itemsize for x in shared)
        self.tags: dict[tuple[Hashable, _Level], Array] = {}
        self.in_global: dict[Array, Array] = {}
        for op in check.rivals:
            for level in self.levels(op.array) if op in self.sites else ():
                if (storage(op.array), level) not in self.tags:
                    self.tags[storage(op.array), level] = self.new_tags(op.array)

    def levels(self, array: Array) -> list[_Level]:
        is_global = array.space is Space.GLOBAL
        wanted = is_global, self.has_barriers or not is_global, self.has_warp_barriers
        return [level for level, is_wanted in zip(_Level, wanted, strict=True) if is_wanted]

    def new_tags(self, array: Array) -> Array:
        if array.space is Space.GLOBAL:
            dtype = I32 if storage(array) in self.check_of.single_visits else I64
            tags = Array(TAGS, dtype, array.shape, large=array.large)
        elif (needed := _elements(array) * I64.itemsize) <= self.room:
            self.room -= needed
            return Array(TAGS, I64, (Const(I64, _elements(array)),), Space.SHARED)
        else:
            tags = Array(TAGS, I64, (Value(I64),), large=True)  # One block's after another's.
        self.in_global[tags] = array
        return tags

    def clear_shared_tags(self) -> None:
        arrays = [x for x in self.tags.values() if x.space is Space.SHARED]
        for array in arrays:
            fill_with_zeros(self, array)
        if arrays:
            self.emit("barrier")

    def rewrite(self, op: Op) -> Values:
        if op in self.sites:
            for level in self.levels(op.array):
                self.visit(op, level)
        elif _orders_memory(op):
            widest = 0 if op.name == "grid_barrier" else 1 if op.name in BLOCK_COLLECTIVES else 2
            for level in [*_Level][widest:]:
                count = self.passed[level]
                self.store(count, (), self.apply("add", self.load(count, ()), 1))
        elif op.name == "check" and self.remembered:  # A thread that stops shows no more races.
            failed = self.apply("not", self.new(op.operands[1]))
            self.branch(failed, partial(self.note, Verdict.INCONCLUSIVE))
        return super().rewrite(op)

    def note(self, word: Verdict) -> None:
        self.store(self.check_of.verdict, [Const(I64, word)], Const(I64, 1))

    def visit(self, op: Op, level: _Level) -> None:
        """Swaps in this access's tag, and passes on the flags of the one that it replaces."""
        tags, is_update = self.tags[storage(op.array), level], op in self.check_of.updates
        element = self.flat_index(self.all_new(op.indices), op.array.shape)
        place = self.place(op, tags, element)

        has_phases = level is not _Level.LAUNCH or self.has_grid_barriers
        kind_bits = 26 if has_phases else 29
        owner, owner_bits = self.owner(level, tags)
        phase = self.phase(level)
        owner_shift, phase_shift = 2 + kind_bits, 2 + kind_bits + owner_bits
        mine = self.kind(op, kind_bits) << 2 | (owner & 2**owner_bits - 1) << owner_shift
        mine = mine | phase << phase_shift | (_MIXED if is_update else 0)
        kind_mask, owner_mask = 2**owner_shift - 4, 2**phase_shift - 2**owner_shift

        def meet(old: Term) -> None:
            # Without owners, no thread comes twice, so whoever came before was another.
            is_other = ((old ^ mine) & owner_mask).ne(0) if owner_bits else old.ne(0)
            is_unlike = ((old ^ mine) & kind_mask).ne(0)
            flags = (old | mine) & _RACED | is_other.cast(I64) | is_unlike.cast(I64) << 1
            self.branch((flags & ~mine).ne(0).value, partial(raise_flags, flags))

        def raise_flags(flags: Term) -> None:
            # Another thread may have swapped its tag in since. The last to get here sees all flags.
            flags = (flags | self.atomic("or", tags, place, flags.value)) & _RACED
            self.branch(flags.eq(_RACED).value, partial(self.report, op, element))
            if op.name == "store":
                is_remembered = storage(op.array) in self.remembered
                word = Verdict.INCONCLUSIVE if is_remembered else Verdict.EQUAL_STORES
                self.branch(flags.eq(_SHARED).value, partial(self.note, word))

        def swap() -> None:
            old = self.term(self.atomic("exch", tags, place, mine.value))
            is_current = ((old ^ mine) >> phase_shift).eq(0) if has_phases else old.ne(0)
            self.branch(is_current.value, partial(meet, old))

        if op.name == "store":
            return swap()
        # One more reader of what many already read tells nothing new, and need not queue for it.
        known = self.term(self.load(tags, place)) ^ (mine | _SHARED)
        self.branch((known & ~owner_mask).ne(0).value, swap)

    def place(self, op: Op, tags: Array, element: Term) -> Values:
        if op.array.space is Space.GLOBAL:
            return self.all_new(op.indices)
        if tags.space is Space.SHARED:
            return (element.value,)
        if not op.array.is_dynamic:
            return ((self.block_in_grid() * _elements(op.array) + element).value,)
        start = self.block_in_grid() * (self.term(SHARED_BYTES) // self.dynamic_unit)
        return ((start + element * (op.array.dtype.itemsize // self.dynamic_unit)).value,)

    def owner(self, level: _Level, tags: Array) -> tuple[Term, int]:
        """The group of threads that the next level tells apart, and the bits that it takes."""
        thread = self.thread_in_block()
        if level is _Level.WARP:
            return thread, 5
        member = thread // WARP if self.has_warp_barriers else thread
        if level is _Level.BLOCK:
            return member, 10
        first = self.block_in_grid()
        owner = first if self.has_barriers else first * self.product(BLOCK_SIZE) + member
        return owner, 14 if self.has_grid_barriers else 0 if tags.dtype is I32 else 32

    def phase(self, level: _Level) -> Term:
        """Never zero where there are phases, so that an empty tag belongs to none."""
        if level is _Level.LAUNCH and not self.has_grid_barriers:
            return self.term(Const(I64, 0))
        count = self.term(self.load(self.passed[level], ())) << 1 | 1
        return count << 5 | self.thread_in_block() // WARP if level is _Level.WARP else count

    def kind(self, op: Op, bits: int) -> Term:
        """A small number for each kind of access, and a hash of the value for a plain store."""
        if op.name != "store" or op in self.check_of.updates:
            name = {"load": "load", "store": "update"}.get(op.name) or atomic_kind(op)
            return self.term(Const(I64, 1 + _KINDS.index(name)))
        value = self.new(op.operands[-1])
        if value.type.is_float:
            wide = self.term(as_stored(self, op.array, value)).cast(F64)
            value = self.primitive("bitcast", (wide.eq(0).select(0, wide).value,), I64)
        word = self.term(value).cast(U64)
        hashed = (word ^ word >> 29) * _GOLDEN_RATIO >> 65 - bits
        return hashed.cast(I64) | 2 ** (bits - 1)

    def report(self, op: Op, element: Term) -> None:
        word = element & 2**_ELEMENT_BITS - 1 | self.numbers[op] << _ELEMENT_BITS
        self.atomic("max", self.check_of.verdict, [Const(I64, Verdict.RACE)], word.value)


def _elements(shared: Array) -> int:
    return math.prod(size.value for size in shared.shape if isinstance(size, Const))
