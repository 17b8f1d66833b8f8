"""A kernel's compiled forms: translated for its arguments' kinds, then optimised for a shape."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from refluent.backends.base import Device, Target
from refluent.backends.memoisation import memoised
from refluent.compiler import frontend
from refluent.compiler.derivatives import Derived, Family, Kind
from refluent.compiler.dtypes import I64
from refluent.compiler.errors import DerivativeError, Position
from refluent.compiler.ir import MOST_THREADS, Array, Block, Function, Space, Value
from refluent.compiler.operations import WRITES
from refluent.compiler.passes.initialise import with_zeroed_memory
from refluent.compiler.passes.launches import for_exactly, ignores_blocks, memory_order
from refluent.compiler.passes.loops import widths_to_fix
from refluent.compiler.passes.optimise import has_loops
from refluent.compiler.passes.privatise import only_added_to
from refluent.compiler.pipeline import prepare
from refluent.simt import signature
from refluent.simt.auxiliary import AuxiliaryLaunch
from refluent.simt.executable import Choices, Executable
from refluent.simt.geometry import ShapeClass


class Translation:
    """A kernel's IR for one signature, and what a launch needs to know of it."""

    def __init__(
        self,
        name: str,
        parameters: signature.Parameters,
        body: Block,
        bindings: frontend.Bindings,
        debug: bool,
    ) -> None:
        self.parameters, self.bindings, self.debug = parameters, bindings, debug
        self.function = Function(name, parameters.all(), body, parameters.bounds)
        accesses = [op for op in body.walk() if op.array and op.array.space is Space.GLOBAL]
        self.loaded = loaded_arrays(body)
        self.writes: dict[Array, Position] = {}  # The first of each array.
        for op in accesses:
            if op.name in WRITES:
                self.writes.setdefault(op.array, op.position)
        self.totals = {  # Outputs that it can add to by way of copies.
            x
            for x in only_added_to(self.function)
            if x.strides is None and not x.aliased and x.dtype is x.dtype.computed
        }
        self.half_sums = {
            op.array
            for op in accesses
            if op.name == "atomic" and op.array.dtype.is_float and op.array.dtype.bits == 16
        }
        self.has_loops = has_loops(self.function)
        self.memory_order = memory_order(body) if ignores_blocks(body) else None
        # Each size of block is compiled separately, which only a long-running thread repays.
        self.gains_from_balance = bool(self.memory_order) and self.has_loops and not debug
        # A short inner loop over a last axis, as over coordinates, is many times faster unrolled.
        self.widths = widths_to_fix(self.function)
        self._variants: dict[ShapeClass, Variant] = {}

    def variant(self, shape: ShapeClass) -> Variant:
        return self._variants.get(shape) or self._variants.setdefault(shape, Variant(self, shape))


class Variant:
    """A translation for one class of launch shapes, with its derivatives and its executables."""

    def __init__(self, translation: Translation, shape: ShapeClass) -> None:
        self.translation = translation
        self.counts = tuple(Value(I64) for _ in range(shape.rank))
        function = translation.function
        if shape.axes:
            function = for_exactly(function, self.counts, shape.axes)
        bounds = function.bounds | shape.bounds()
        for count, blocks, size in zip(self.counts, shape.most_blocks, shape.block, strict=False):
            bounds[count] = 0, blocks * (size or MOST_THREADS)
        self.as_written = replace(function, bounds=bounds)
        self._families: dict[tuple[Array, ...], Family | DerivativeError] = {}
        self.tape_lengths: dict[Hashable, Any] = {}  # By launch.
        self.mapped: dict[Hashable, Any] = {}  # For `mapping`.
        self.seen_without_race: set[Family] = set()
        self.spoilers: dict[tuple[Derived, Device], AuxiliaryLaunch] = {}
        self._executables: dict[Hashable, Executable] = {}

    @cached_property
    def function(self) -> Function:
        return memoised(prepare, self.as_written)

    @cached_property
    def repeatable(self) -> Function:
        """What a launch runs if a derivative will run it again."""
        return with_zeroed_memory(self.function)

    def family(self, active: tuple[Array, ...]) -> Family | DerivativeError:
        """The derivatives in these arrays, or the refusal to raise once one is needed."""
        if active not in self._families:
            try:
                family = memoised(_with_gradient, self.function, active, self.translation.writes)
                self._families.setdefault(active, family)
            except DerivativeError as refusal:
                self._families[active] = refusal
        return self._families[active]

    def executable(self, code: Function | Derived, target: Target, choices: Choices) -> Executable:
        is_derived = isinstance(code, Derived)
        choices = choices._replace(
            contended=() if is_derived else choices.contended,
            compact=choices.compact and isinstance(code, Derived) and bool(code.tapes),
            few_threads=choices.few_threads and self.translation.has_loops,
        )
        if (key := (code, target, choices)) not in self._executables:
            function, sums = code, []
            if isinstance(code, Derived):
                function = code.function
                sums = [
                    array
                    for array, role in code.roles.items()
                    if role.kind is Kind.COTANGENT and role.of not in self.translation.writes
                ]
            assert isinstance(function, Function)
            if code not in (self.function, self.repeatable):
                function = with_zeroed_memory(function)
            self._executables.setdefault(key, Executable(function, target, sums, choices))
        return self._executables[key]


def loaded_arrays(body: Block) -> set[Array]:
    """The parameters whose earlier values matter, other than by being added to."""
    accesses = (op for op in body.walk() if op.array and op.array.space is Space.GLOBAL)
    return {op.array for op in accesses if op.name == "load" or op.attr not in (None, "add")}


def _with_gradient(kernel: Function, active: Sequence[Array], changed: Collection[Array]) -> Family:
    """A family that has worked out what autograd asks of it first."""
    family = Family(kernel, active, changed)
    _ = family.needed_inputs, family.recorder(cleared=False), family.recorder(cleared=True)
    return family
