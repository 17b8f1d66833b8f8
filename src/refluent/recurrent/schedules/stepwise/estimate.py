"""About how long a step takes, for choosing between this schedule and the persistent ones.

The constants are fitted to LSTM steps on an H200.
"""

from __future__ import annotations

import torch

from refluent.recurrent.program import Map, Product, RowReduce, StepProgram
from refluent.recurrent.schedules.stages import split_into_stages

# In nanoseconds: a product and the kernel after it, or one step of a kernel that loops by itself.
_STAGE = 6500
_STEP_WITHOUT_PRODUCTS = 3000

# In each nanosecond.
_HALF_MULTIPLY_ADDS = 225e3
_TF32_MULTIPLY_ADDS = 60e3
_FULL_MULTIPLY_ADDS = 18e3
_ELEMENTS_MOVED = 1500


def step_nanoseconds(program: StepProgram, batch: int) -> float:
    each_row = 0.0
    for operation in program.body:
        inputs = sum(vector.width for vector in operation.operands)
        outputs = sum(vector.width for vector in operation.results)
        if isinstance(operation, Product):
            each_row += inputs * outputs / operation.blocks / _rate(program, operation)
        if not isinstance(operation, Map | RowReduce):
            each_row += (inputs + outputs) / _ELEMENTS_MOVED
    latency = _STAGE * (len(split_into_stages(program)) - 1) or _STEP_WITHOUT_PRODUCTS
    return latency + batch * each_row


def _rate(program: StepProgram, product: Product) -> float:
    dtype = program.tensors[product.weight].dtype
    if dtype.itemsize == 2:
        return _HALF_MULTIPLY_ADDS
    uses_tf32 = dtype == torch.float32 and program.allow_tf32
    return _TF32_MULTIPLY_ADDS if uses_tf32 else _FULL_MULTIPLY_ADDS
