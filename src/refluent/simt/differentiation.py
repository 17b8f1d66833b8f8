"""Running a launch so that it can be differentiated, and then running its derivatives."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch

from refluent import _torch_private, runtime
from refluent.compiler.derivatives import Derived, Family, Kind, Role
from refluent.compiler.derivatives.race_check import Checked
from refluent.compiler.dtypes import I64
from refluent.compiler.errors import DerivativeError
from refluent.compiler.ir import TAPE, Array, Const
from refluent.runtime import is_capturing, pages
from refluent.simt import auxiliary
from refluent.simt.auxiliary import AuxiliaryLaunch
from refluent.simt.call import BoundLaunch
from refluent.simt.executable import Scalars, Tensors, allocate_tapes
from refluent.simt.signature import TORCH_DTYPES
from refluent.simt.taping import Taping
from refluent.simt.verdicts import raise_race, run_screened, spoiling

Blank = Callable[[], torch.Tensor]

FEWEST_SCREENED = 2**18  # Fewer elements' tags stay in a cache.
FEWEST_EXPANDED = 2**16  # Copying fewer costs less than compiling one more gradient.
_FIRST_GUESS = 8
_MOST_THREADS_FOR_AN_ELEMENT = 64  # Many small addends would be lost on an earlier total.


class Differentiation:
    """A call and the family of its derivatives, on plain tensors keyed by the kernel's arrays.

    If the family is a refusal, the kernel still runs, and asking for a derivative raises it.
    """

    __slots__ = ("_family", "active", "call")

    def __init__(self, call: BoundLaunch, active: tuple[Array, ...]) -> None:
        self.call = call
        self.active = active
        self._family = call.plan.variant.family(active)

    def require_sound(self) -> Family:
        if isinstance(self._family, DerivativeError):
            raise DerivativeError(str(self._family))
        return self._family

    family = property(require_sound)

    @property
    def is_sound(self) -> bool:
        return not isinstance(self._family, DerivativeError)

    @property
    def needed_inputs(self) -> Sequence[Array]:
        """The arrays whose values from before the launch the derivatives read."""
        return () if isinstance(self._family, DerivativeError) else self._family.needed_inputs

    @property
    def may_race(self) -> bool:
        """Whether the launch is checked for races, so that its derivatives need its verdict."""
        races = self.family.races
        return bool(races) and bool(races.varying or not self._is_cleared())

    def _is_cleared(self) -> bool:
        family = self.family
        if not family.races.fixed:
            return False
        key = tuple([runtime.variable(*pair) for pair in self._deciding_numbers().items()])
        return runtime.assume(self.call.plan.clearances[family].__contains__, key)

    def _deciding_numbers(self) -> Scalars:
        """The arguments on which a clearance depends, besides the shapes."""
        deciding, scalars = self.family.races.scalars, self.call.scalars
        return {x: scalars[x] for _, x in self.call.plan.numbers if x in deciding}

    def record(self, tensors: Tensors, with_residuals: bool = False) -> Tensors:
        """Runs the kernel, and gives the notes that derivatives need besides the inputs.

        Only a first gradient reads residuals, and it can do without them.
        """
        family = self._family
        notes: Tensors = {}
        if isinstance(family, DerivativeError):
            self.call.run(tensors)
            return notes
        before = {x: tensors[x].clone() for x, returns in family.contests.items() if not returns}
        is_cleared, verdict = self._is_cleared(), family.races.verdict
        recorder = family.recorder(is_cleared)
        leave_residuals = Taping(self.call, family).residual_launch() if with_residuals else None
        if recorder and self.call.plan.backend and self.call.plan.geometry.blocks:
            if self.call.plan.translation.debug:
                self.call.run({array: tensor.clone() for array, tensor in tensors.items()})
            shapes, given = self.call.plan.shapes, tensors
            if leave_residuals:  # Then this run is only for its verdict.
                given = tensors | {x: _twin(tensors[x]) for _, x in self.call.plan.written}
            checked = sum(shapes[x].numel() for x in recorder.tags.values() if x in shapes)
            if checked >= FEWEST_SCREENED and family.screen:
                notes[verdict] = run_screened(self.call, family.races, family.screen, given)
            else:
                notes = self._run_recorder(recorder, given)
            if family.races.fixed and not is_cleared and not family.journal.sites:
                self._expect_clearance(notes[verdict])
        else:
            if not leave_residuals:
                self.call.run(tensors, repeatably=True)
            if family.races and (self.may_race or not runtime.is_recording()):
                # Checkpointing and vmap need the same notes from every launch.
                notes[verdict] = self._blank(verdict, verdict)()
        for array in family.contests:
            notes[array] = tensors[array].clone()
            if array in before:  # No thread wins by equalling what was there.
                notes[array].masked_fill_(tensors[array] == before[array], torch.nan)
        return notes | leave_residuals(tensors) if leave_residuals else notes

    def _expect_clearance(self, verdict: torch.Tensor) -> None:
        """Also loads what cleared launches run, which a graph's capture could not do."""
        plan, family = self.call.plan, self.family
        runtime.decline()
        plan.clearances[family].expect(tuple(self._deciding_numbers().values()), verdict)
        later = family.recorder(cleared=True)
        executable = self.call.executable(later.function if later else plan.variant.repeatable)
        if executable and plan.backend and plan.backend.target.capabilities.own_memory:
            executable.load(plan.backend)

    def derive(
        self,
        inputs: Tensors,
        notes: Tensors,
        cotangents: Tensors | None,
        directions: Sequence[Tensors],
        inner: int = 0,
        totals: Tensors | None = None,
    ) -> Tensors:
        """A gradient if `cotangents` is given, else a tangent. Whatever is not given is zero.

        A first gradient may be added to its entry in `totals`, and is then left out.
        """
        order, taping = len(directions), Taping(self.call, self.family)
        arrays: Sequence[Array]
        if cotangents is None:
            derived, arrays = self.family.tangent(order), self.call.plan.outputs
            untouched = directions[0] if order == 1 else {}
        else:
            derived, arrays = self._gradient(taping, order, inner, notes), self.active
            untouched = cotangents if order == 0 else {}
            covered = tuple([x for x in derived.overhanging if self._covers(derived, x)])
            if (expanded := _expanded(derived, untouched)) or covered:
                derived = derived.specialised(expanded, covered)
        verdict = self._unread_verdict(notes)
        onto = {
            x: total
            for x, total in (totals or {}).items()
            if total.shape == self.call.plan.shapes[x] and self.adds_to(derived, x)
            if not self.stores_all(derived, derived.outputs[x])
        }
        totals = {derived.outputs[x]: total for x, total in onto.items()}
        tensors = self._run(derived, taping, inputs, notes, cotangents or {}, directions, totals)
        if verdict is not None:
            auxiliary_launch, spoilt = self.spoiler(derived)
            auxiliary_launch(verdict, *(tensors[x] for x in spoilt))
        results = {}
        for array in (x for x in arrays if x not in onto):
            if array in derived.outputs:
                result, dtype = tensors[derived.outputs[array]], TORCH_DTYPES[array.dtype]
                results[array] = result if result.dtype is dtype else result.to(dtype)
            elif array in untouched:
                results[array] = untouched[array].clone()
            else:
                results[array] = self._blank(array, array)()
        return results

    def adds_to(self, derived: Derived, array: Array) -> bool:
        """Whether a gradient's code may start from an earlier total, in place of zeros."""
        shadow, plan = derived.outputs.get(array), self.call.plan
        threads = plan.geometry.blocks * plan.geometry.threads
        if shadow is None or threads > _MOST_THREADS_FOR_AN_ELEMENT * plan.shapes[array].numel():
            return False
        return shadow.dtype is array.dtype and shadow in derived.only_added_to

    def _gradient(self, taping: Taping, order: int, inner: int, notes: Tensors) -> Derived:
        """With checkpoints in the loops that are long in this launch."""
        family = self.family
        long = taping.long(family.gradient(order, inner))
        has_residuals = not family.journal.sites and any(x.name == TAPE for x in notes)
        resumed = family.resumed(long) if has_residuals and not order else None
        return resumed or family.gradient(order, inner, long)

    def _unread_verdict(self, notes: Tensors) -> torch.Tensor | None:
        """Raises if the launch raced. Gives its verdict if that is left for a GPU to act on.

        The host waits for a GPU only until it has seen one launch of this code without a race.
        """
        plan, family = self.call.plan, self.family
        if plan.backend is None or not self.may_race:
            return None
        if (verdict := notes.get(family.races.verdict)) is None:
            raise DerivativeError(
                f"Cannot differentiate kernel {family.kernel.name}: its launch may have had a data "
                "race, and the result of the check for one was not kept."
            )
        if not verdict.is_cpu and family not in plan.variant.seen_without_race:
            runtime.decline()
        if not verdict.is_cpu and (
            family in plan.variant.seen_without_race or is_capturing(plan.device)
        ):
            return verdict
        runtime.call(raise_race, family.races, verdict)
        plan.variant.seen_without_race.add(family)
        return None if verdict.is_cpu else verdict

    def spoiler(self, derived: Derived) -> tuple[AuxiliaryLaunch, list[Array]]:
        """What makes a raced launch's results NaN on a GPU, and the arrays that it takes."""
        plan, known = self.call.plan, self.call.plan.variant.spoilers
        assert plan.backend is not None
        spoilt = [x for x in derived.outputs.values() if x in derived.written]
        if (derived, plan.backend) not in known:
            dtypes = [x.dtype for x in spoilt]
            known[derived, plan.backend] = spoiling(plan.backend, self.family.races, dtypes)
        sizes = tuple(math.prod(self.shape_of(x, derived.roles[x].of)) for x in spoilt)
        return known[derived, plan.backend]._replace(sizes=sizes), spoilt

    def _run(
        self,
        derived: Derived,
        taping: Taping,
        inputs: Tensors,
        notes: Tensors,
        cotangents: Tensors,
        directions: Sequence[Tensors],
        totals: Tensors,
    ) -> Tensors:
        scalars, tensors = self.call.scalars.copy(), dict(totals)
        sources = {Kind.INPUT: inputs, Kind.NOTE: notes, Kind.COTANGENT: cotangents}
        for array, role, copy, blank in self.provisions(derived):
            source = _source(role, sources, directions)
            if role.kind is Kind.INPUT and source is not None:
                self._require_unmoved(role.of, source)
            if array not in totals:
                tensors[array] = blank() if source is None else conform(source, array, copy)
            if array.strides is not None:
                scalars.update(zip(array.strides, tensors[array].stride(), strict=True))
        if executable := self.call.executable(derived):
            count = partial(self._count, taping, inputs, notes)
            scalars |= taping.lengths(executable.tapes, count) or {}
            # A tape may share its length with the journal, which is written and cannot change.
            journal = (derived.residuals or self.family.journal).layout
            scalars.update(zip(journal.corner, self.call.plan.geometry.corner, strict=True))
            for array in journal.arrays:
                tensors[array] = notes[array].contiguous()
                scalars.update(zip(array.shape, notes[array].shape, strict=True))
            self.call.launch(derived, scalars, tensors)
        return tensors

    def _require_unmoved(self, array: Array, tensor: torch.Tensor) -> None:
        """Assigning to `.data`, as `Module.to` does, escapes PyTorch's version check."""
        plan = self.call.plan
        if tensor.device != plan.device or tensor.shape != plan.shapes[array]:
            raise DerivativeError(
                f"Kernel {self.family.kernel.name} read `{array.name}` with shape "
                f"{tuple(plan.shapes[array])} on {plan.device}, and its derivative finds it with "
                f"shape {tuple(tensor.shape)} on {tensor.device}.",
                remedy="Run the backward pass before moving the model or assigning to `.data`.",
            )

    def provisions(self, derived: Derived) -> list[tuple[Array, Role, bool, Blank]]:
        """Each array, its role, whether it is written, and what makes it if nothing is given."""
        known, key = self.call.plan.provisions, (derived, self.call.executable(derived))
        if key not in known:
            known[key] = [
                (
                    x,
                    role,
                    x in derived.written,
                    self._blank(x, role.of, self.stores_all(derived, x)),
                )
                for x, role in derived.roles.items()
            ]
        return known[key]

    def stores_all(self, derived: Derived, array: Array) -> bool:
        """Whether the launch stores every element, so that the array need not start as zeros."""
        shape, executable = (
            self.shape_of(array, derived.roles[array].of),
            self.call.executable(derived),
        )
        if executable and executable.replaces(array, math.prod(shape), self.call.plan.geometry):
            return True
        return array in derived.coverages and self._covers(derived, array)

    def _covers(self, derived: Derived, array: Array) -> bool:
        shape = self.shape_of(array, derived.roles[array].of)
        return derived.coverages[array].is_whole(shape, self.call.plan.geometry.extents)

    def shape_of(self, array: Array, like: Array) -> Sequence[int]:
        constants = [x.value for x in array.shape if isinstance(x, Const)]
        return self.call.plan.shapes.get(like, constants)

    def _blank(self, array: Array, like: Array, unset: bool = False) -> Blank:
        shape, device = self.shape_of(array, like), self.call.plan.device
        if unset:
            return partial(torch.empty, shape, dtype=TORCH_DTYPES[array.dtype], device=device)
        return partial(auxiliary.zeros, shape, array.dtype, device)

    def _count(
        self, taping: Taping, inputs: Tensors, notes: Tensors, counting: Derived
    ) -> list[int]:
        self._require_waiting()
        (counts,) = counting.outputs
        return self._run(counting, taping, inputs, notes, {}, (), {})[counts].tolist()

    def zeroed_shapes(self, recorder: Checked) -> dict[Array, Sequence[int]]:
        """The arrays that a recorder needs besides the journal. All start at zero."""
        plan, verdict = self.call.plan, self.family.races.verdict
        shapes = recorder.tag_shapes(plan.shapes, plan.geometry.blocks, plan.geometry.shared_bytes)
        return shapes | {verdict: self.shape_of(verdict, verdict)} if self.family.races else {}

    def _run_recorder(self, recorder: Checked, tensors: Tensors) -> Tensors:
        """If the journal's length cannot be bounded, tries again from the start with more room."""
        plan, layout, before = self.call.plan, self.family.journal.layout, {}
        for _, number in plan.numbers if layout.lengths else ():
            runtime.fix(number, self.call.scalars[number])
        lengths = Taping(self.call, self.family).bounded(layout, {}) if layout.arrays else {}
        if lengths is None:
            self._require_waiting()
            before = {array: tensors[array].clone() for _, array in plan.written}
        scalars = self.call.scalars | (lengths or dict.fromkeys(layout.lengths, _FIRST_GUESS))
        while True:
            notes = allocate_tapes(
                layout, plan.geometry.blocks, plan.geometry, scalars, plan.device
            )
            zeros = {
                array: auxiliary.zeros(shape, array.dtype, plan.device)
                for array, shape in self.zeroed_shapes(recorder).items()
            }
            given = tensors | notes | zeros
            notes |= {array: x for array, x in zeros.items() if array not in recorder.tags}
            if lengths is not None:
                self.call.launch(recorder.function, scalars, given)
                return notes
            writer, counts = self.family.counting_recorder
            found = self._blank(counts, counts)()
            self.call.launch(writer, scalars, given | {counts: found})
            needed = dict(zip(layout.lengths, found.tolist(), strict=True))
            if all(count <= scalars[length] for length, count in needed.items()):
                return notes
            scalars |= {x: max(scalars[x], 2 * count) for x, count in needed.items()}
            for array, tensor in before.items():
                tensors[array].data.copy_(tensor)

    def _require_waiting(self) -> None:
        runtime.decline()
        if is_capturing(self.call.plan.device):
            raise DerivativeError(
                f"The derivative of kernel {self.family.kernel.name} must count its loops' "
                "iterations first, and a CUDA graph cannot wait for that.",
                remedy="Give each loop a limit, as in `for _ in range(100): ... break`.",
            )


def run_with_notes(
    call: BoundLaunch, active: tuple[Array, ...], tensors: Tensors, with_residuals: bool
) -> tuple[tuple[Array, ...], tuple[torch.Tensor, ...]]:
    """Gives the arrays of the notes for derivatives in the `active` arrays, and the notes."""
    if not active:
        call.run(tensors)
        return (), ()
    notes = Differentiation(call, active).record(tensors, with_residuals)
    return tuple(notes), tuple(notes.values())


def _expanded(derived: Derived, cotangents: Tensors) -> tuple[Array, ...]:
    """The large cotangents that it only reads and that are one number, as that of a sum is."""
    return tuple(
        array
        for array, role in derived.roles.items()
        if role.kind is Kind.COTANGENT and (x := cotangents.get(role.of)) is not None
        if x.layout is torch.strided and not any(x.stride()) and x.numel() >= FEWEST_EXPANDED
        if array not in derived.written and array not in derived.outputs.values()
    )


def _twin(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides."""
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _source(
    role: Role, sources: dict[Kind, Tensors], directions: Sequence[Tensors]
) -> torch.Tensor | None:
    if role.directions:
        is_seed = role.kind is Kind.INPUT and len(role.directions) == 1
        return directions[role.directions[0]].get(role.of) if is_seed else None
    if role.kind is Kind.INPUT and role.of not in sources[Kind.INPUT]:
        raise DerivativeError(
            f"This derivative needs `{role.of.name}` as it was, and only first derivatives' needs "
            "were saved.",
            remedy="Take it with torch.func, which saves everything.",
        )
    return sources[role.kind].get(role.of) if role.kind in sources else None


def conform(source: torch.Tensor, array: Array, copy: bool) -> torch.Tensor:
    """`source` in the type and layout that `array` was compiled for."""
    dtype, strides = TORCH_DTYPES[array.dtype], array.strides
    if source.layout is not torch.strided:  # As a cotangent from `sparse_grad=True` is.
        source = source.to_dense()
    must_copy = copy or source.dtype is not dtype or _torch_private.is_implicit(source)
    if strides and all(x == Const(I64, 0) for x in strides):
        one = source[(0,) * source.ndim]
        return pages.dense_copy(one, dtype).expand(source.shape) if must_copy else source
    if must_copy:
        return pages.dense_copy(source, dtype)
    if strides is None or (isinstance(strides[-1], Const) and source.stride(-1) != 1):
        return source if source.is_contiguous() else pages.dense_copy(source, dtype)
    return source
