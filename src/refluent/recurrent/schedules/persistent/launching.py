"""Loads a layout's kernels, and works out their launches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from refluent import runtime
from refluent.backends.base import Dim3, Launch
from refluent.backends.cuda import CudaDevice, CudaTarget, SourceKernel
from refluent.compiler.sizes import ceil_div
from refluent.recurrent.program import PerFeature, PerRow, TensorKind, Weight
from refluent.recurrent.schedules.persistent.source import (
    COUNTER_BYTES,
    PACK_KERNEL,
    RUN_KERNEL,
    write_source,
)
from refluent.recurrent.schedules.persistent.teams import Layout

# A kernel with its grid, block, shared bytes and arguments.
Prepared = tuple[Launch, Dim3, Dim3, int, Sequence[Any]]


def launch_all(launches: Sequence[Prepared]) -> None:
    for launch, *arguments in launches:
        launch(*arguments)  # type: ignore[arg-type]


class LoadedLayout:
    """The kernels of one layout, on one GPU, for any T and B."""

    def __init__(self, layout: Layout, gpu: CudaDevice) -> None:
        team, program = layout.team, layout.program
        self._layout, self._device = layout, torch.device("cuda", gpu.index)
        target = CudaTarget(layout.architecture) if layout.architecture else gpu.target
        compiled, parameters = target.compile_source(write_source(layout)), parameters_of(layout)
        self._pack = SourceKernel(gpu, compiled, PACK_KERNEL, parameters[:-1]).launcher()
        self._run = SourceKernel(gpu, compiled, RUN_KERNEL, parameters).launcher(
            cluster=team.blocks if team.link == "cluster" else None,
            cooperative=team.link == "grid",
            overlapping=program.reads_relayed,
        )
        self._axes = [_axes_of(kind) for kind in program.tensors]
        kinds = program.tensors * team.ways
        self._of_weights = [isinstance(x, Weight) for x in kinds for _ in _format_of(x)]

    def launches(
        self, tensors: Sequence[Tensor], steps: int, batch: int
    ) -> tuple[list[Prepared], list[Prepared], list[Tensor]]:
        """Those that pack weights, those of the loop, and memory to hold until all are made."""
        layout, team, count = self._layout, self._layout.team, len(self._axes)
        program, block = layout.program, (team.threads, 1, 1)
        ways = [
            self._fields(tensors[way * count : (way + 1) * count], steps, program.reverse != way)
            for way in range(program.ways)
        ]
        # Other teams wait their turn, but all blocks of a cooperative launch must run at once.
        is_grid = team.link == "grid"
        teams = min(ceil_div(batch, team.rows), team.count // team.ways if is_grid else batch)
        starts = range(0, batch, teams * team.rows)
        counter_bytes = is_grid * teams * team.ways * COUNTER_BYTES
        packed, mailboxes = (
            team.ways * layout.packed_bytes,
            teams * team.ways * layout.mailbox_bytes,
        )
        cleared = mailboxes + len(starts) * counter_bytes
        packs: list[Prepared] = []
        loops: list[Prepared] = []
        workspaces = []
        for first_way in range(0, program.ways, team.ways):
            fields = [field for way in ways[first_way : first_way + team.ways] for field in way]
            memory = torch.empty(packed + cleared, dtype=torch.uint8, device=self._device)
            workspaces.append(memory)
            places = runtime.address(memory), runtime.address(memory, packed)
            if packed + cleared:
                grid = (max(1, layout.pack_blocks), team.ways, 1)
                # It is not told of the other tensors, so that it need not wait for them.
                weights = [
                    x if keep else 0 for x, keep in zip(fields, self._of_weights, strict=True)
                ]
                packs.append((self._pack, grid, block, 0, (*places, 0, cleared, 0, *weights)))
            for number, first in enumerate(starts):
                end = min(batch, first + starts.step)
                counters = runtime.address(memory, packed + mailboxes + number * counter_bytes)
                grid = (ceil_div(end - first, team.rows) * team.blocks, team.ways, 1)
                arguments = (*places, counters, 0, number * steps, *fields, steps, first, end)
                loops.append((self._run, grid, block, layout.shared_bytes, arguments))
        return packs, loops, workspaces

    def _fields(self, tensors: Sequence[Tensor], steps: int, reverse: bool) -> list[int]:
        """Those of the kernels' `Tensors`."""
        fields: list[int] = []
        for (axes, size), tensor in zip(self._axes, tensors, strict=True):
            strides = tensor.stride()
            if axes is None:
                fields += runtime.address(tensor), *strides
                continue
            row = strides[-2] * size if axes > 0 else 0
            step = strides[0] * size if axes > 1 else 0
            start = runtime.address(tensor, (steps - 1) * step if reverse else 0)
            fields += start, row, -step if reverse else step
        return fields


def _axes_of(kind: TensorKind) -> tuple[int | None, int]:
    """How many axes come before the features, unless it is a weight; and an element's bytes."""
    leading = {Weight: None, PerFeature: 0, PerRow: 1}
    return leading.get(type(kind), 2), kind.dtype.itemsize


def parameters_of(layout: Layout) -> list[str]:
    """The formats of `Workspace`, `Ways` and `Extent`. The packing kernel has no `Extent`."""
    return ["QQQqq", "".join(map(_format_of, layout.program.tensors)) * layout.team.ways, "iii"]


def _format_of(kind: TensorKind) -> str:
    return "Qqqq" if isinstance(kind, Weight) else "Qqq"
