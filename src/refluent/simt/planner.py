"""Remembers a kernel's translations and plans, and notices arguments that share memory."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from contextvars import ContextVar
from typing import Any
from weakref import WeakValueDictionary

import torch

from refluent import _torch_private
from refluent.compiler import frontend
from refluent.compiler.errors import LaunchError, Position
from refluent.simt import signature
from refluent.simt.geometry import MODEST, Request
from refluent.simt.overlap import same_view, share_elements
from refluent.simt.plan import LaunchPlan
from refluent.simt.recomputation import NotedBindings, Revisions
from refluent.simt.signature import ArrayKind, Kind, SameAs, TupleKind
from refluent.simt.variants import Translation

_MOST_PLANS = 4096
_MOST_TRANSLATIONS = 256  # Each holds the functions that were passed as arguments.
# The captured arrays that this thread's launch passes. Another thread may be finding them too.
CAPTURED: ContextVar[tuple[Any, ...]] = ContextVar("captured")


class AxesNeeded(Exception):
    """The kernel must be compiled for the sizes of these axes, each given with its leaf's place."""

    def __init__(self, axes: set[tuple[int, int]]) -> None:
        self.axes = axes


class Planner(ABC):
    """For a kernel that comes from Python source, or from the IR in a graph."""

    def __init__(self, name: str, position: Position, *, debug: bool) -> None:
        self.name, self.position, self.debug = name, position, debug
        self._translations: dict[tuple[Kind, ...], Translation] = {}
        self._plans: dict[tuple[Any, ...], LaunchPlan] = {}
        self._needed_axes: dict[Hashable, set[tuple[int, int]]] = {}
        self.windowed: dict[Hashable, Planner] = {}  # For launches on parts of the arguments.

    @abstractmethod
    def translate(self, kinds: Sequence[Kind], names: Sequence[str]) -> Translation: ...

    @abstractmethod
    def argument_name(self, place: int, leaves: Sequence[Any]) -> str:
        """Of the parameter that a leaf belongs to."""

    def plan(self, request: Request, leaves: Sequence[Any], *, dense: bool = False) -> LaunchPlan:
        """With `dense`, for contiguous copies of the tensors, which may be a transform's."""
        key: Any
        try:
            key = (request, dense, *map(_fingerprint, leaves))
            plan = self._plans.get(key)
        except (TypeError, RuntimeError):  # Not hashable, or has no strides: `kind_of` will say.
            key = plan = None
        if plan is None or plan.translation.bindings.changed():
            plan = self._new_plan(key, request, leaves, self.kinds(leaves, dense))
        memory = [_torch_private.unwrapped(x) for x in leaves] if dense else leaves
        suspects = plan.pairs if dense else plan.suspects(leaves)
        if not suspects or plan.backend is None:
            return plan
        kinds = _with_aliases(plan.kinds, memory, suspects)
        if kinds == plan.kinds:
            return plan
        key = key and (*key, *kinds)
        known = self._plans.get(key)
        if known is None or known.translation.bindings.changed():
            return self._new_plan(key, request, leaves, kinds)
        return known

    def kinds(self, leaves: Sequence[Any], dense: bool) -> list[Kind]:
        kinds = [
            signature.kind_of(x, self.argument_name(k, leaves), dense) for k, x in enumerate(leaves)
        ]
        first: dict[torch.Size, int] = {}
        for place, kind in enumerate(kinds):
            if isinstance(kind, ArrayKind) and first.setdefault(leaves[place].shape, place) < place:
                kinds[place] = kind._replace(shaped_like=first[leaves[place].shape])
        return kinds

    def translation(self, kinds: Sequence[Kind], leaves: Sequence[Any]) -> Translation:
        known = self._translations.get(tuple(kinds))
        if known is None or known.bindings.changed():
            names = [self.argument_name(place, leaves) for place in range(len(leaves))]
            if known is None and len(self._translations) >= _MOST_TRANSLATIONS:
                self._translations.clear()
                self._plans.clear()
            known = self._translations[tuple(kinds)] = self.translate(kinds, names)
        return known

    def translation_for(self, kinds: Sequence[Kind], leaves: Sequence[Any]) -> Translation:
        """Compiles in those of the leaves' sizes that the kernel turns out to need."""
        types = tuple([signature.without_layout(kind, kinds) for kind in kinds])
        axes = self._needed_axes.get(types, set())
        while True:
            try:
                return self.translation(signature.with_sizes(kinds, leaves, axes), leaves)
            except AxesNeeded as needed:
                axes = self._needed_axes[types] = axes | needed.axes

    def _new_plan(
        self, key: Any, request: Request, leaves: Sequence[Any], kinds: list[Kind]
    ) -> LaunchPlan:
        request = Request.checked(*request)  # One from a graph has not been.
        plan = LaunchPlan(
            self.translation_for(kinds, leaves), kinds, request, leaves, self._device(leaves)
        )
        if key is not None:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            self._plans[key] = plan
        return plan

    def _device(self, leaves: Sequence[Any]) -> torch.device:
        devices = {x.device: k for k, x in enumerate(leaves) if isinstance(x, torch.Tensor)}
        if len(devices) > 1:
            found = " and ".join(
                f"`{self.argument_name(k, leaves)}` on {x}" for x, k in devices.items()
            )
            raise LaunchError(
                f"Kernel {self.name} needs all its tensors on one device, and got {found}.",
                self.position,
                "Move them with tensor.to(device). torch.empty_like(x) makes an output beside x.",
            )
        return next(iter(devices), torch.get_default_device())


class SourcePlanner(Planner):
    def __init__(self, source: frontend.DeviceFunction, *, boundscheck: bool, debug: bool) -> None:
        super().__init__(source.py_func.__name__, source.position, debug=debug)
        self.source, self.boundscheck = source, boundscheck
        self.captured: tuple[Any, ...] = ()  # Device arrays that the source reads by name.
        # Each lasts as long as a translation that belongs to it.
        self._histories: WeakValueDictionary[Hashable, Revisions] = WeakValueDictionary()

    def translate(self, kinds: Sequence[Kind], names: Sequence[str]) -> Translation:
        types = tuple(signature.without_layout(kind, kinds) for kind in kinds)
        history = self._histories.setdefault(types, Revisions(self.name, self.position))
        parameters, bindings = signature.Parameters.declare(kinds, names), NotedBindings(history)
        if captured := CAPTURED.get(self.captured):
            bindings.watch(self, "captured", lambda: CAPTURED.get(self.captured))
        try:
            body = frontend.translate(
                self.source,
                parameters.arguments,
                boundscheck=self.boundscheck,
                debug=self.debug,
                bindings=bindings,
                fixed_sizes=parameters.fixed_sizes,
                captured=captured,
            )
        except frontend.SizesNeeded as needed:
            axes = (
                (k, *x) for k, array in parameters.arrays.items() for x in enumerate(array.shape)
            )
            raise AxesNeeded(
                {(k, axis) for k, axis, size in axes if size in needed.sizes}
            ) from None
        history.add(bindings)
        return Translation(self.name, parameters, body, bindings, self.debug)

    def argument_name(self, place: int, leaves: Sequence[Any]) -> str:
        argument, inside = -1, 0
        for leaf in leaves[: place + 1]:
            argument, inside = (argument, inside - 1) if inside else (argument + 1, 0)
            inside += leaf.length if isinstance(leaf, TupleKind) else 0
        code = self.source.py_func.__code__
        return code.co_varnames[argument] if argument < code.co_argcount else f"#{argument + 1}"


def _fingerprint(leaf: Any) -> Any:
    """Equal for leaves that can share a plan."""
    if isinstance(leaf, torch.Tensor):
        return type(leaf), leaf.dtype, leaf.shape, leaf.stride(), leaf.device, leaf.is_neg()
    if type(leaf) is float or (type(leaf) is int and 0 <= leaf <= MODEST):
        return type(leaf).__name__
    if isinstance(leaf, TupleKind) or signature.is_static(leaf):
        return (leaf,)
    return signature.kind_of(leaf, "", dense=False)


def _with_aliases(
    kinds: list[Kind], tensors: Sequence[Any], suspects: Sequence[tuple[int, int]]
) -> list[Kind]:
    """Merges identical views that the kernel writes, and marks those that overlap in part."""
    kinds = list(kinds)
    meeting = [(a, b) for a, b in suspects if share_elements(tensors[a], tensors[b])]
    same = [(a, b) for a, b in meeting if same_view(tensors[a], tensors[b])]
    first = list(range(len(kinds)))
    for _ in same:  # Enough rounds for the lowest place to reach each of its twins.
        for a, b in same:
            first[a] = first[b] = min(first[a], first[b])
    for place in {first[place] for pair in meeting if pair not in same for place in pair}:
        kind = kinds[place]
        assert isinstance(kind, ArrayKind)
        kinds[place] = kind._replace(aliased=True)
    return [kind if first[k] == k else SameAs(first[k]) for k, kind in enumerate(kinds)]
