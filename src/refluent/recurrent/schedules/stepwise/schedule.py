"""Prepares a step program's kernels, and runs them plainly or through graphs."""

from __future__ import annotations

import functools
from collections.abc import Sequence as Tensors

import torch

from refluent import runtime
from refluent.backends import device_for
from refluent.backends.gpu.device import GpuDevice
from refluent.recurrent.program import StepProgram
from refluent.recurrent.schedules.base import Runner, one_way_at_a_time
from refluent.recurrent.schedules.chip import chip_of
from refluent.recurrent.schedules.stepwise import graphs
from refluent.recurrent.schedules.stepwise.estimate import step_nanoseconds
from refluent.recurrent.schedules.stepwise.kernels import build_kernels
from refluent.recurrent.schedules.stepwise.layout import StepwiseLayout
from refluent.recurrent.schedules.stepwise.workspace import LoadedKernel, Workspace, multiply


class StepwiseSchedule:
    name = "stepwise"

    def refusal(self, program: StepProgram, device: torch.device) -> str | None:
        return None if device.type == "cuda" else "it needs a GPU"

    def nanoseconds(self, program: StepProgram, device: torch.device, batch: int) -> float:
        """About how long a step takes, on an NVIDIA GPU. Others have no schedule to compare."""
        return step_nanoseconds(program, chip_of(device_for(device)), batch)

    def prepare(self, program: StepProgram, device: torch.device) -> Runner:
        return one_way_at_a_time(functools.partial(StepwiseRunner, device=device), program)


STEPWISE = StepwiseSchedule()


class StepwiseRunner:
    """It also runs on the CPU back end, without graphs."""

    def __init__(self, program: StepProgram, device: torch.device) -> None:
        self.program, self.backend = program, device_for(device)
        self.layout = StepwiseLayout(
            program,
            lambda weight: _factor_dtype(weight, program.dtype, device),
            self.backend.limits.processors,
        )
        self.kernels = [LoadedKernel.of(x, self.backend) for x in build_kernels(self.layout)]

    def __call__(self, tensors: Tensors[torch.Tensor], steps: int, batch: int) -> None:
        if tensors:
            runtime.call(self._run, list(tensors), steps, batch)

    def _run(self, tensors: Tensors[torch.Tensor], steps: int, batch: int) -> None:
        device, size = tensors[0].device, self.layout.workspace_bytes(batch)
        make = functools.partial(Workspace, self.layout, self.kernels, self.backend, device, batch)
        # Kept buffers must not be inference tensors, which no later training call could write.
        with torch.inference_mode(False), torch.no_grad():
            if isinstance(self.backend, GpuDevice) and self.suits_graphs(size, device):
                kept = graphs.graphed_workspace((self, batch), self.backend, size, make)
                kept.run(tensors, steps)
            else:
                make().run(tensors, steps)

    def suits_graphs(self, size: int, device: torch.device) -> bool:
        """Steps that touch much memory outlast their launches, and a caller's graph takes all."""
        if not self.layout.operands or size > graphs.MOST_BYTES // 4:
            return False
        with torch.cuda.device(device):
            return not torch.cuda.is_current_stream_capturing()


@functools.cache
def _factor_dtype(weight: torch.dtype, result: torch.dtype, device: torch.device) -> torch.dtype:
    """The weight's own dtype, if this PyTorch multiplies that into `result` on this device."""
    if weight != result:
        factor = torch.zeros(1, 16, 16, dtype=weight, device=device)
        try:
            multiply(factor, factor, torch.empty_like(factor, dtype=result), tf32=False)
        except RuntimeError:
            return result
    return weight
