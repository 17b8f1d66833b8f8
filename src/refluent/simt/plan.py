"""Everything about a launch that follows from its arguments' types and sizes, worked out once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from refluent import backends
from refluent.backends.base import Device, Limits
from refluent.compiler.derivatives import Family
from refluent.compiler.errors import LaunchError
from refluent.compiler.ir import Array, Value
from refluent.compiler.sizes import extent
from refluent.simt import privatisation, signature
from refluent.simt.clearances import Clearances
from refluent.simt.geometry import Request, balanced, resolve
from refluent.simt.overlap import repeats_elements
from refluent.simt.variants import Translation, Variant

_FEW_THREADS = 256  # On each of a GPU's processors, which then often has nothing ready to run.
_META_LIMITS = Limits(1024, (1024, 1024, 64), (2**31 - 1, 65535, 65535), 2**16, 1)


class LaunchPlan:
    """`arrays`, `numbers` and `written` pair a leaf's place with the parameter that it is."""

    def __init__(
        self,
        translation: Translation,
        kinds: list[signature.Kind],
        request: Request,
        leaves: Sequence[Any],
        device: torch.device,
    ) -> None:
        self.translation = translation
        self.kinds = kinds
        self.device = device
        self.backend: Device | None = None if device.type == "meta" else backends.device_for(device)
        limits = self.backend.limits if self.backend else _META_LIMITS
        self.geometry = resolve(request, translation.memory_order, limits)
        if (
            self.backend
            and self.backend.target.capabilities.warps
            and translation.gains_from_balance
        ):
            self.geometry = balanced(self.geometry, limits.processors)
        threads = self.geometry.blocks * self.geometry.threads
        self.has_few_threads = device.type == "cuda" and threads <= _FEW_THREADS * limits.processors
        self.any_grid = self.geometry.exceeds(limits)
        self._sizes: dict[Value, int] = {}
        for place, array in translation.parameters.arrays.items():
            self._sizes.update(zip(array.shape, leaves[place].shape, strict=True))
            self._sizes.update(zip(array.strides or (), leaves[place].stride(), strict=False))
        self.variant = self._choose_variant()
        self._sizes.update(zip(self.variant.counts, self.geometry.counts, strict=True))

        self.arrays = list(translation.parameters.arrays.items())
        self.numbers = list(translation.parameters.numbers.items())
        # For a record, whose inputs end with the numbers.
        self.number_places: dict[Any, int] = {
            x: -k for k, (_, x) in enumerate(self.numbers[::-1], 1)
        }
        self.written = [(place, x) for place, x in self.arrays if x in translation.writes]
        self.outputs = [array for _, array in self.written if array.dtype.is_float]
        self.same = [(k, x.leaf) for k, x in enumerate(kinds) if isinstance(x, signature.SameAs)]
        self.shapes = {array: leaves[place].shape for place, array in self.arrays}
        self.contended = self._contended_outputs()
        self.byte_spans = {}
        # Filled in by launches, for each kernel or derivative.
        self.executables: dict[Any, Any] = {}
        self.provisions: dict[Any, Any] = {}
        self.work_to_repeat: dict[Family, int] = {}
        self.records: dict[Any, Any] = {}
        self.in_place: dict[Any, Any] = {}
        self.windows: dict[int, Any] | None = None  # By each large leaf's place.
        self.mapped: dict[Any, LaunchPlan] = {}
        self.clearances: dict[Family, Clearances] = defaultdict(Clearances)
        for place, _ in self.arrays:
            tensor = leaves[place]
            span = extent(tensor.shape, tensor.stride())
            self.byte_spans[place] = span * tensor.element_size()
        for place, array in self.written:
            self._require_writable(array, leaves[place])
        # Each written tensor against each other one, once.
        self.pairs = [
            (a, b)
            for a, _ in self.written
            for b, other in self.arrays
            if b < a or other not in translation.writes
        ]

    def scalars(self, leaves: Sequence[Any] | Mapping[int, Any]) -> dict[Value, Any]:
        scalars = self._sizes.copy()
        for place, value in self.numbers:
            scalars[value] = leaves[place]
        return scalars

    def suspects(self, leaves: Sequence[Any]) -> list[tuple[int, int]]:
        """The pairs of tensors, one of them written, whose stretches of memory meet."""
        spans = self.byte_spans
        return [
            (a, b)
            for a, b in self.pairs
            if -spans[a] < leaves[a].data_ptr() - leaves[b].data_ptr() < spans[b]
        ]

    def _choose_variant(self) -> Variant:
        translation, sizes = self.translation, self._sizes
        widths = tuple((x, sizes[x]) for x, most in translation.widths.items() if sizes[x] <= most)
        return translation.variant(self.geometry.classify()._replace(widths=widths))

    def _contended_outputs(self) -> tuple[Array, ...]:
        if not self.backend or not privatisation.takes_copies(self.backend.target):
            return ()
        sizes = {x: self.shapes[x].numel() for x in self.outputs if x in self.translation.totals}
        return tuple(
            x for x, size in sizes.items() if privatisation.is_contended(size, self.geometry)
        )

    def _require_writable(self, array: Array, tensor: torch.Tensor) -> None:
        if array.aliased and array in self.translation.half_sums:
            raise LaunchError(
                f"Kernel {self.translation.function.name} uses atomics on `{array.name}`, which is "
                "in half precision and partly overlaps another argument. They work on a float32 "
                "copy, which the other would not see.",
                self.translation.writes[array],
                "Pass a clone of one of them, or the very same view for both.",
            )
        if repeats_elements(tensor):
            raise LaunchError(
                f"Kernel {self.translation.function.name} writes `{array.name}`, in which several "
                "indices lead to one element, as they do after expand().",
                self.translation.writes[array],
                "Pass tensor.clone() or tensor.contiguous().",
            )
