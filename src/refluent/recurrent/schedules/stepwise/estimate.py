"""About how long a step takes, for choosing between this schedule and the persistent ones."""

from __future__ import annotations

import torch

from refluent.recurrent.program import Map, Product, RowReduce, StepProgram
from refluent.recurrent.schedules.chip import Chip
from refluent.recurrent.schedules.stages import split_into_stages

# In nanoseconds: a product and the kernel after it, or one step of a kernel that loops by itself.
_STAGE = 6500
_STEP_WITHOUT_PRODUCTS = 3000

# How many multiply-adds a processor does in a cycle, at most, in the library's narrow products.
_HALF_RATE, _TF32_RATE = 860, 230
_USED_SHARE = 0.55  # Of the chip's peak.
_ELEMENTS_MOVED = 5.7  # By a processor in a cycle.


def step_nanoseconds(program: StepProgram, chip: Chip, batch: int) -> float:
    multiplying, moving, weight_bytes = 0.0, 0.0, 0
    for operation in program.body:
        inputs = sum(vector.width for vector in operation.operands)
        outputs = sum(vector.width for vector in operation.results)
        if isinstance(operation, Product):
            dtype, weights = program.tensors[operation.weight].dtype, inputs * outputs
            multiplying += weights / operation.blocks / _rate(dtype, program.allow_tf32, chip)
            weight_bytes += weights // operation.blocks * dtype.itemsize
        if not isinstance(operation, Map | RowReduce):
            moving += (inputs + outputs) / _ELEMENTS_MOVED
    share = batch / chip.processors
    cycles = max(share * multiplying, chip.cycles_to_stream(weight_bytes)) + share * moving
    latency = _STAGE * (len(split_into_stages(program)) - 1) or _STEP_WITHOUT_PRODUCTS
    return program.ways * (latency + cycles / chip.gigahertz)


def _rate(dtype: torch.dtype, allow_tf32: bool, chip: Chip) -> float:
    if dtype.itemsize == 2:
        return min(_HALF_RATE, _USED_SHARE * chip.tensor_rate)
    if dtype == torch.float32 and allow_tf32 and chip.capability >= (8, 0):
        return min(_TF32_RATE, _USED_SHARE * chip.tensor_rate / 2)
    return _USED_SHARE * chip.float_rate
