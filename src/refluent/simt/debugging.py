"""Running a kernel in the interpreter, which reports races and reads of unset memory."""

from __future__ import annotations

import math

import torch

from refluent.compiler.analysis.memory import written_arrays
from refluent.compiler.interpreter import interpret
from refluent.compiler.ir import Array, Function
from refluent.compiler.passes.converge import converge
from refluent.compiler.passes.grid_barriers import has_grid_barriers, with_counter
from refluent.simt.executable import Scalars, Tensors
from refluent.simt.geometry import Geometry
from refluent.simt.signature import extent

_ALIGNMENT = 8  # That of any element.


def run_interpreted(
    kernel: Function, geometry: Geometry, scalars: Scalars, tensors: Tensors
) -> None:
    """Tensors on a GPU are copied to the host and back."""
    if not math.prod(geometry.grid):
        return
    host = _on_host({array: tensor.detach() for array, tensor in tensors.items()})
    if has_grid_barriers(kernel):
        kernel, arrivals = with_counter(converge(kernel))
        host[arrivals] = torch.zeros(1, dtype=torch.int64, device="cpu")
    bits = {x: t.view(torch.uint16) if t.dtype is torch.bfloat16 else t for x, t in host.items()}
    arguments = [bits[x].numpy() if isinstance(x, Array) else scalars[x] for x in kernel.params]
    interpret(kernel, geometry.grid, geometry.block, geometry.shared_bytes, arguments, debug=True)
    for array in written_arrays(kernel.body):
        if array in tensors and tensors[array].device.type != "cpu":
            tensors[array].data.copy_(host[array])


def _on_host(tensors: Tensors) -> Tensors:
    """With the strides that the kernel was given, and overlapping wherever the originals do."""
    spans = {
        array: x.as_strided((extent(x.shape, x.stride()),), (1,))
        for array, x in sorted(tensors.items(), key=lambda item: item[1].data_ptr())
        if not x.is_cpu
    }
    host, start, memory = dict(tensors), 0, torch.empty(0, dtype=torch.uint8, device="cpu")
    places = {}
    for array, span in spans.items():
        if span.data_ptr() >= start + len(memory):
            start, memory = span.data_ptr() // _ALIGNMENT * _ALIGNMENT, memory.new_empty(0)
        offset = span.data_ptr() - start
        places[array] = memory.resize_(max(len(memory), offset + span.nbytes)), offset
    for array, (memory, offset) in places.items():
        span, given = spans[array], tensors[array]
        copy = memory[offset : offset + span.nbytes].view(span.dtype).copy_(span)
        host[array] = copy.as_strided(given.shape, given.stride())
    return host
