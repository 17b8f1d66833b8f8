"""A step as PyTorch operations, and the loop over it as a `shaped.scan`.

That can be differentiated to any order, so it is how a fused call gets its second derivatives.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from refluent.compiler.dtypes import BOOL
from refluent.compiler.ir import Const, Op
from refluent.recurrent.planning.graph import Varies
from refluent.recurrent.planning.linear import block_product
from refluent.recurrent.planning.vectors import Features, Port, VectorStep, width_of
from refluent.recurrent.tracing.functions import attach
from refluent.shaped.scan import ScanCall, scan
from refluent.shaped.step import Counts, ScanStep

_as_scans: weakref.WeakKeyDictionary[VectorStep, ScanStep] = weakref.WeakKeyDictionary()

# The primitives that PyTorch does not have under the same name.
_FUNCTIONS: dict[str, Any] = {
    "select": torch.where,
    "and": torch.logical_and,
    "or": torch.logical_or,
    "xor": torch.logical_xor,
    "not": torch.logical_not,
    "approx_div": torch.div,
    "rint": torch.round,
    "mod": torch.remainder,
    "floordiv": lambda a, b: torch.floor_divide(a.detach(), b.detach()),
    "round_f16": lambda x: x.half().float(),
    "round_bf16": lambda x: x.bfloat16().float(),
    "attach": attach,
    "stationary": lambda x: x,
    "widen": lambda x: x,
    "sum": lambda x: x.sum(-1, keepdim=True),
    "max": lambda x: x.detach().amax(-1, keepdim=True),
}


def interpret(
    step: VectorStep,
    inputs: Sequence[Tensor],
    steps: int,
    batch: int,
    device: torch.device,
    reverse: bool,
) -> list[Tensor]:
    """The tensors of the step's outputs, from those of its inputs."""
    dtype, given = step.builder.dtype, dict(zip(step.inputs, inputs, strict=True))
    start = {x: torch.zeros(batch, x.width, dtype=dtype, device=device) for x in step.carried}
    for port in (x for x in step.inputs if x.role == "initial"):
        start |= _apart(port, given[port].to(dtype).expand(batch, -1))
    sequences, shared, written = _ports(step)
    if step not in _as_scans:
        takes = Counts(len(start), len(sequences), len(shared))
        function = functools.partial(_one_step, weakref.proxy(step))
        _as_scans[step] = ScanStep(
            function, takes, Counts(len(start), len(written), 0), is_derived=True
        )
    tensors = [*start.values(), *(given[x] for x in (*sequences, *shared))]
    results = scan(ScanCall(_as_scans[step], steps, reverse), tensors)
    known: dict[Any, Tensor] = dict(zip([*start, *written], results, strict=True))
    return [known[x] if x in known else _joined(x, known) for x in step.outputs]


def _ports(step: VectorStep) -> tuple[list[Port], list[Port], list[Port]]:
    """Those that are read at each step, read once, and written at each step."""
    sequences = [x for x in step.inputs if x.role == "read" and x.varies is Varies.BY_STEP]
    shared = [x for x in step.inputs if x not in sequences and x.role != "initial"]
    return sequences, shared, [x for x in step.outputs if x.role == "write"]


def _apart(port: Port, tensor: Tensor) -> dict[Any, Tensor]:
    return dict(zip(port.vectors, tensor.split([x.width for x in port.vectors], -1), strict=True))


def _joined(port: Port, values: dict[Any, Tensor]) -> Tensor:
    return torch.cat([values[vector] for vector in port.vectors], -1).to(port.dtype)


def _one_step(step: VectorStep, tensors: Sequence[Tensor]) -> list[Tensor]:
    dtype, ops, (sequences, shared, written) = step.builder.dtype, step.live_ops(), _ports(step)
    batch, device = len(tensors[0]), tensors[0].device
    values: dict[Any, Tensor] = dict(zip(step.carried, tensors, strict=False))
    for x in {x for op in ops for x in op.operands if isinstance(x, Const)}:
        values[x] = torch.full(
            (), x.value, dtype=torch.bool if x.type is BOOL else dtype, device=device
        )
    for port, given in zip([*sequences, *shared], tensors[len(step.carried) :], strict=True):
        tensor = given if port.dtype == torch.bool else given.to(dtype)
        if port.role == "weight":
            values[port] = tensor if tensor.ndim == 3 else tensor[None]
        else:
            values |= _apart(port, tensor.expand(batch, -1))
    for op in ops:
        results: list[Features] = op.results  # type: ignore[assignment]
        for vector, result in zip(results, _apply(op, values, dtype), strict=True):
            values[vector] = result.expand(batch, vector.width)
    following = [values[x].to(dtype) for x in step.carried.values()]
    return [*following, *(_joined(port, values) for port in written)]


def _apply(op: Op, values: dict[Any, Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
    operands = [values[operand] for operand in op.operands]
    if op.name == "cast":
        return [operands[0].to(dtype)]
    if op.name != "product":
        return [(_FUNCTIONS.get(op.name) or getattr(torch.ops.aten, op.name))(*operands)]
    blocks = op.attr.blocks
    operand = torch.cat([x.unflatten(-1, (blocks, -1)) for x in operands], -1).flatten(-2)
    product = block_product(operand, values[op.attr.weight]).unflatten(-1, (blocks, -1))
    widths = [width_of(result) // blocks for result in op.results]
    return [part.flatten(-2) for part in product.split(widths, -1)]
