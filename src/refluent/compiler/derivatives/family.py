"""All the derivatives of one kernel, to any order.

Write the kernel as `f`, from its arrays before the launch to the written ones after it. Every
derivative that autograd can ask for is the form `c · Dᵏf(x)[v₁, ..., vₖ]` with one place left open.
With `c` open it is forward mode, applied k times. With a `v` open it is forward mode over the
reverse kernel, since the form is symmetric in them.

A user's rule can break that symmetry, as its partials need not be those of any function. Then the
`v`s before the open one are taken first: forward mode, over reverse mode, over forward mode.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property

from refluent.compiler.analysis.flow import nested, uses
from refluent.compiler.analysis.memory import written_arrays
from refluent.compiler.analysis.sites import Coverage, IndexKind
from refluent.compiler.derivatives.activity import Activity
from refluent.compiler.derivatives.argmin import rematerialise_argmin
from refluent.compiler.derivatives.atomics import localise_atomics
from refluent.compiler.derivatives.checkpoints import Checkpointing
from refluent.compiler.derivatives.forward import forward
from refluent.compiler.derivatives.journal import Journal
from refluent.compiler.derivatives.overwriting import (
    elide_zero_fill,
    scatter_to_gather,
    within_grid,
)
from refluent.compiler.derivatives.race_check import Checked, RaceCheck
from refluent.compiler.derivatives.race_screen import Screen, screen_for
from refluent.compiler.derivatives.refusals import (
    order_dependent,
    refuse_selecting,
    refuse_unordered,
    refuse_unsound,
)
from refluent.compiler.derivatives.residuals import Residuals
from refluent.compiler.derivatives.reverse import reverse
from refluent.compiler.derivatives.rules import SELECTING, coupled_slopes
from refluent.compiler.derivatives.tape import count_lengths, is_tape, label_loops
from refluent.compiler.dtypes import I64
from refluent.compiler.ir import Array, Const, Function, Space, Value
from refluent.compiler.operations import OBSERVED, READS, WRITES
from refluent.compiler.passes.converge import converge
from refluent.compiler.passes.optimise import optimise, tidy
from refluent.compiler.passes.privatise import only_added_to
from refluent.compiler.passes.rewrite import rename_arrays

# The loops that keep checkpoints, each by the `Lengths.run` of its label.
Long = tuple[tuple[Value, Checkpointing], ...]


class Kind(Enum):
    """What a launch must put in one of a derivative's arrays."""

    INPUT = auto()  # An argument as it was before the kernel ran; a copy, if it will be written.
    NOTE = auto()  # What the launch noted: its verdict, or an argument as the kernel left it.
    COTANGENT = auto()  # That of an argument as the kernel left it, or zeros if it only read it.
    ZEROS = auto()

    __hash__ = object.__hash__  # Enum's own is slow, and each launch looks these up.


@dataclass(frozen=True)
class Role:
    """`directions` numbers the `v`s along which this array is a derivative of that kind."""

    kind: Kind
    of: Array
    directions: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Derived:
    """A derivative's kernel. Its global arrays are the journal, any residuals and the `roles`."""

    function: Function
    roles: dict[Array, Role]
    outputs: dict[Array, Array]  # Where it leaves its result for each of the kernel's arrays.
    coverages: dict[Array, Coverage] = field(default_factory=dict)  # Zeros it may not need.
    residuals: Residuals | None = None

    @property
    def inputs(self) -> list[Array]:
        """The kernel's arrays whose values it reads."""
        return [x.of for x in self.roles.values() if x.kind is Kind.INPUT and not x.directions]

    @cached_property
    def written(self) -> frozenset[Array]:
        return frozenset(written_arrays(self.function.body))

    @cached_property
    def only_added_to(self) -> set[Array]:
        return only_added_to(self.function)

    @cached_property
    def tapes(self) -> list[Array]:
        return list(filter(is_tape, self.function.arrays()))

    @cached_property
    def scalars(self) -> list[Value]:
        """The parameters that it uses, other than arrays."""
        used = set(uses(self.function.body))
        return [x for x in self.function.params if x in used]

    def specialised(self, expanded: tuple[Array, ...], covered: tuple[Array, ...]) -> Derived:
        """For a launch of which more is known.

        Args:
            expanded: Arrays that it only reads, each with one value in all its elements.
            covered: Arrays that it gathers, and has a thread for each element of.
        """
        if (expanded, covered) not in self._specialised:
            new = {x: replace(x, strides=(Const(I64, 0),) * x.ndim) for x in expanded}
            roles = {new.get(x, x): role for x, role in self.roles.items()}
            function = rename_arrays(within_grid(self.function, covered), new)
            made = replace(self, function=function, roles=roles)
            self._specialised.setdefault((expanded, covered), made)
        return self._specialised[expanded, covered]

    @cached_property
    def _specialised(self) -> dict[Hashable, Derived]:
        return {}

    @cached_property
    def overhanging(self) -> list[Array]:
        """The arrays that it gathers, and also adds to where an element has no thread."""
        added_to = {op.array for op in self.function.body.walk() if op.name == "atomic"}
        gathered = (x for x, stored in self.coverages.items() if IndexKind.FREE not in stored.axes)
        return [x for x in gathered if x in added_to]


class Family:
    """The derivatives of `kernel` in the arrays `active`. Raises `DerivativeError` to refuse.

    The arrays in `changed` come with cotangents, even those whose stores were optimised away.
    """

    def __init__(
        self, kernel: Function, active: Collection[Array], changed: Collection[Array]
    ) -> None:
        self.active = [x for x in kernel.params if x in active]
        self.outputs = [x for x in kernel.params if x in changed and x.dtype.is_float]
        self._as_given = kernel = localise_atomics(kernel)
        refuse_unsound(kernel, Activity(kernel, active, self.outputs))
        together = converge(kernel)
        kernel = label_loops(kernel if together is kernel else tidy(together))
        activity = Activity(kernel, active, self.outputs)
        unordered = order_dependent(kernel)
        refuse_unordered(kernel, activity, unordered)
        self.journal = journal = Journal(kernel, set(unordered))
        marked = Activity(journal.marked, active, self.outputs) if unordered else activity
        self.races = RaceCheck(journal.marked, marked, journal.sites)
        if not unordered and (picking := rematerialise_argmin(kernel, activity)) is not kernel:
            kernel = label_loops(picking)
            self.journal = Journal(kernel, ())
        self.kernel = kernel
        self._recorders: dict[bool, Checked | None] = {}
        self._inputs = {x: Role(Kind.INPUT, x) for x in kernel.params if isinstance(x, Array)}
        self._members: dict[tuple[int | None, int, Long], Derived] = {}
        self._resumed: dict[Long, Derived | None] = {}
        self._countings: dict[tuple[Value, ...], Derived] = {}

    @cached_property
    def contests(self) -> dict[Array, bool]:
        """The outputs with selecting atomics, and whether an element can come back to its value.

        It cannot if only maxima, or only minima, change the array.
        """
        kinds = defaultdict(set)
        for op in self.kernel.body.walk():
            if op.array in self.outputs and op.name in WRITES and op.attr != "add":
                kinds[op.array].add(op.attr)
        return {x: len(by) > 1 or "exch" in by for x, by in kinds.items() if by & SELECTING}

    @cached_property
    def needed_inputs(self) -> list[Array]:
        """The arrays whose values from before the launch any of the derivatives reads.

        A tangent can read more than the gradient, to learn where it must store zeros or wait.
        """
        read = dict.fromkeys((*self.gradient().inputs, *self.contests))
        if not self._loaded.issubset(read):
            read |= dict.fromkeys(self.tangent().inputs)
        return list(read)

    @cached_property
    def _loaded(self) -> set[Array]:
        return self._inputs.keys() & {x.array for x in self.kernel.body.walk() if x.name in READS}

    def can_keep_checkpoints(self, long: Long) -> bool:
        """Not if the gradient would then read more than the `needed_inputs`.

        What passes through a tape is no longer seen to be constant, so less code may be dead.
        """
        return self._are_saved(self._loaded) or self._are_saved(self.gradient(long=long).inputs)

    def _are_saved(self, inputs: Iterable[Array]) -> bool:
        return self._loaded.intersection(inputs).issubset(self.needed_inputs)

    def recorder(self, cleared: bool = False) -> Checked | None:
        """What runs in the kernel's place, to write the journal and look for races, if anything.

        A launch is `cleared` if one like it has shown that `races.fixed` have no race.
        """
        races, journal = self.races, self.journal
        storages = races.varying if cleared and not journal.sites else races.varying + races.fixed
        if cleared not in self._recorders:
            found = races.instrument(storages) if storages else None
            if journal.sites:
                found = found or Checked(journal.marked, {})
                found = replace(found, function=journal.writer(found.function))
            self._recorders.setdefault(cleared, found)
        return self._recorders[cleared]

    @cached_property
    def screen(self) -> Screen | None:
        """What may run in the recorder's place, where its tags would be large."""
        tagged = self.recorder()
        return screen_for(self.races, tagged) if tagged and not self.journal.sites else None

    @cached_property
    def counting_recorder(self) -> tuple[Function, Array]:
        """A recorder that also reports, in the array, how long the journal had to be."""
        recorder = self.recorder()
        assert recorder is not None
        return self.journal.counting(recorder.function)

    def tangent(self, order: int = 1) -> Derived:
        """`Dᵏf(x)[v₁, ..., vₖ]`, for each written array."""
        return self._member(None, order)

    def gradient(self, order: int = 0, inner: int = 0, long: Long = ()) -> Derived:
        """The gradient of `c · Dᵏf(x)[v₁, ..., vₖ]`, for each active array.

        It is taken after the first `inner` of those derivatives, and before the others.
        """
        return self._member(inner if inner and self._slopes else 0, order, long)

    def resumed(self, long: Long) -> Derived | None:
        """The first gradient, from residuals. None if a launch cannot leave any, or need not."""
        if long not in self._resumed:
            self._resumed.setdefault(long, self._from_residuals(long))
        return self._resumed[long]

    def _from_residuals(self, long: Long) -> Derived | None:
        # With too few slots, a gradient would overwrite what a second one needs.
        spent = {run for run, checkpointing in long if checkpointing.has_few_slots}
        for op, around in nested(self.kernel.body):
            if op.name in OBSERVED or (op.name == "loop" and not around and op.attr.run in spent):
                return None
        if self.journal.sites or self.races.varying or self.contests:
            return None
        found = self._reverse(0, long, from_residuals=True)
        is_saved = self._are_saved(found.inputs)
        return found if is_saved and found.residuals and found.residuals.layout.arrays else None

    @cached_property
    def _slopes(self) -> list[Value]:
        return coupled_slopes(self._as_given, self.active)

    def counting(self, lengths: tuple[Value, ...]) -> Derived:
        """Finds how long these tapes must be. Its one output is an array of the lengths."""
        if lengths not in self._countings:
            function, counts = count_lengths(self.journal.reader, lengths)
            roles = self._inputs | {counts: Role(Kind.ZEROS, counts)}
            self._countings.setdefault(lengths, _finished(function, roles, {counts: counts}))
        return self._countings[lengths]

    def _member(self, inner: int | None, order: int, long: Long = ()) -> Derived:
        """A tangent if `inner` is None, and otherwise a gradient."""
        if (inner, order, long) not in self._members:
            if order + (inner is not None) > 1 and self._slopes:
                self._refuse_unsound_slopes(bool(inner))
            if order > (inner or 0):
                more = self._along_one_more(self._member(inner, order - 1, long), order - 1)
                member = _finished(more.function, more.roles, more.outputs)
            elif inner is not None:
                member = self._reverse(inner, long)
            else:
                member = Derived(self.journal.reader, self._inputs, {x: x for x in self.outputs})
            self._members.setdefault((inner, order, long), member)
        return self._members[inner, order, long]

    def _refuse_unsound_slopes(self, reversing_tangents: bool) -> None:
        """Higher derivatives also pass through what only the rules read."""
        kernel = self._as_given
        activity = Activity(kernel, self.active, (*self.outputs, *self._slopes))
        refuse_unsound(kernel, activity)
        refuse_unordered(kernel, activity, order_dependent(kernel))
        if reversing_tangents:
            refuse_selecting(kernel, activity)

    def _reverse(self, inner: int, long: Long, from_residuals: bool = False) -> Derived:
        base = self._member(None, 0)
        for direction in range(inner):  # Not optimised, since tapes go by the kernel's own loops.
            base = self._along_one_more(base, direction)
        seeded = list(base.outputs.values())
        scatters = {} if inner else self.races.scatters
        function = self.kernel if from_residuals else base.function
        made = reverse(function, self.active, seeded, scatters, dict(long), from_residuals)
        roles = {x.verdict: Role(Kind.NOTE, x.verdict) for x in scatters.values()}
        roles |= {x.claims: Role(Kind.ZEROS, of) for of, x in scatters.items()}
        made = replace(
            made, function=replace(made.function, params=(*made.function.params, *roles))
        )
        roles |= base.roles | {new: base.roles[of] for of, new in made.copies.items()}
        roles |= {new: Role(Kind.NOTE, of) for of, new in made.winners.items()}
        for of, new in made.shadows.items():
            kind = Kind.COTANGENT if of in seeded or not inner else Kind.ZEROS
            roles[new] = Role(kind, base.roles[of].of)
        outputs = {x: made.shadows[x] for x in self.active if x in made.shadows}
        scattering = _finished(made.function, roles, outputs)
        # Each run of a tile's home filled a copy, so that unused runs were dead. Now they share.
        scattering = replace(scattering, function=rename_arrays(scattering.function, made.tiles))
        sums = [shadow for x, shadow in outputs.items() if x not in self.outputs]
        function, gathered = scatter_to_gather(scattering.function, sums)
        function, filled = elide_zero_fill(function, [x for x in sums if x not in gathered])
        if function is scattering.function:
            return replace(scattering, residuals=made.residuals)
        found = _finished(function, roles, outputs)
        return replace(found, coverages=gathered | filled, residuals=made.residuals)

    def _along_one_more(self, base: Derived, direction: int) -> Derived:
        seeds = [
            array
            for array, role in base.roles.items()
            if role.kind is Kind.INPUT and role.of in self.active and not role.directions
        ]
        function, shadows, locks = forward(base.function, seeds, base.outputs.values())
        roles = base.roles | {locks: Role(Kind.ZEROS, locks)}
        for array, role in base.roles.items():
            if array in shadows:
                roles[shadows[array]] = replace(role, directions=(*role.directions, direction))
        outputs = {x: shadows[output] for x, output in base.outputs.items() if output in shadows}
        return Derived(function, roles, outputs)


def _finished(function: Function, roles: dict[Array, Role], outputs: dict[Array, Array]) -> Derived:
    wanted = set(outputs.values())
    scratch = {x for x in function.params if isinstance(x, Array) and x.space is Space.GLOBAL}
    function = optimise(function, scratch - wanted)
    used = wanted.union(function.arrays())
    return Derived(function, {x: role for x, role in roles.items() if x in used}, outputs)
