"""Which programs and devices the persistent kernels take, and which layout is the fastest."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from refluent import runtime
from refluent.backends import device_for
from refluent.backends.cuda import CudaDevice
from refluent.compiler.sizes import round_up
from refluent.recurrent.program import StepProgram
from refluent.recurrent.schedules.base import Runner
from refluent.recurrent.schedules.chip import Chip, chip_of
from refluent.recurrent.schedules.persistent.block.layout import block_layouts
from refluent.recurrent.schedules.persistent.launching import LoadedLayout, launch_all
from refluent.recurrent.schedules.persistent.sliced.choice import cluster_layouts, grid_layouts
from refluent.recurrent.schedules.persistent.teams import TYPE_NAMES, Layout, Team
from refluent.recurrent.schedules.persistent.tiled.layout import tiled_layouts

_MOST_TENSORS = 120  # A launch takes 4 KB of arguments.


@dataclass(frozen=True)
class PersistentSchedule:
    """All steps in one launch.

    Attributes:
        capability: The first that it runs on, which `chips` names.
        layouts: Those that fit, given a chip, whether partial sums may be rounded, and the batch.
        misfit: Why there may be none.
    """

    name: str
    capability: tuple[int, int]
    chips: str
    layouts: Callable[[StepProgram, Chip, bool, int], list[Layout]]
    misfit: str
    follows_batch: bool = False

    def refusal(self, program: StepProgram, device: torch.device) -> str | None:
        gpu = device_for(device) if device.type == "cuda" else None
        if not isinstance(gpu, CudaDevice):
            return f"it needs an NVIDIA GPU, {self.chips}"
        return self.refusal_on(program, chip_of(gpu))

    def refusal_on(self, program: StepProgram, chip: Chip) -> str | None:
        if chip.capability < self.capability:
            return f"it needs an NVIDIA GPU, {self.chips}"
        for dtype in (program.dtype, *(kind.dtype for kind in program.tensors)):
            if dtype not in TYPE_NAMES:
                return f"it does not work in {dtype}"
        if len(program.tensors) * program.ways > _MOST_TENSORS:
            return f"a step uses more than {_MOST_TENSORS} tensors"
        return None if _layouts(self, program, chip, False, 1) else self.misfit

    def fastest(self, program: StepProgram, chip: Chip, batch: int) -> Layout:
        """For a program that is not refused. Rounding and the batch may leave fewer to choose."""
        rows, rounds = round_up(batch, 16) if self.follows_batch else 1, _may_round_shares()
        layouts = _layouts(self, program, chip, rounds, rows)
        layouts = layouts or _layouts(self, program, chip, False, 1)
        return min(layouts, key=lambda layout: layout.nanoseconds(chip, batch))

    def nanoseconds(self, program: StepProgram, device: torch.device, batch: int) -> float:
        """About how long a step takes."""
        chip = chip_of(device_for(device))
        return self.fastest(program, chip, batch).nanoseconds(chip, batch)

    def prepare(self, program: StepProgram, device: torch.device) -> Runner:
        loaded = layout_loader(device, lambda chip, batch: self.fastest(program, chip, batch))

        def run(tensors: Sequence[torch.Tensor], steps: int, batch: int) -> None:
            packs, loops, workspaces = loaded(batch).launches(tensors, steps, batch)
            for launch in (*packs, *loops):
                runtime.call(launch_all, [launch])
            del workspaces

        return run


def layout_loader(
    device: torch.device, choose: Callable[[Chip, int], Layout]
) -> Callable[[int], LoadedLayout]:
    """Gives the kernels for a batch size. Each layout is compiled when it is first chosen."""
    gpu = device_for(device)
    assert isinstance(gpu, CudaDevice)
    loaded: dict[tuple[Team, bool], LoadedLayout] = {}

    @functools.lru_cache(maxsize=1024)
    def load(batch: int, rounds_shares: bool) -> LoadedLayout:
        layout = choose(chip_of(gpu), batch)
        if (key := (layout.team, rounds_shares)) not in loaded:
            loaded[key] = LoadedLayout(layout, gpu)
        return loaded[key]

    return lambda batch: load(batch, runtime.assume(_may_round_shares))


@functools.lru_cache(maxsize=256)
def _layouts(
    schedule: PersistentSchedule, program: StepProgram, chip: Chip, rounds_shares: bool, batch: int
) -> list[Layout]:
    return schedule.layouts(program, chip, rounds_shares, batch)


def _may_round_shares() -> bool:
    """Whether PyTorch's own products may round the partial sums that pass between blocks."""
    matmul = torch.backends.cuda.matmul
    return (
        matmul.allow_fp16_reduced_precision_reduction
        and matmul.allow_bf16_reduced_precision_reduction
    )


_TOO_LARGE = "the weights and states do not fit the registers and shared memory of"

BLOCK = PersistentSchedule(
    "block", (7, 0), "Volta or later", block_layouts, f"{_TOO_LARGE} one block"
)
CLUSTER = PersistentSchedule(
    "cluster", (9, 0), "Hopper or later", cluster_layouts, f"{_TOO_LARGE} one cluster"
)
GRID = PersistentSchedule("grid", (8, 0), "Ampere or later", grid_layouts, f"{_TOO_LARGE} this GPU")
TILED = PersistentSchedule(
    "tiled",
    (8, 0),
    "Ampere or later",
    tiled_layouts,
    "it needs products in half precision or TF32, and states that fit the registers",
    follows_batch=True,
)
