"""Small layers and kernels, with which `python -m refluent` tries out a device."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from refluent import simt
from refluent.recurrent import GRU, LSTM, Recurrence

Pass = Callable[[], Tensor]


def _gated(x: tuple[Tensor, Tensor], h: Tensor) -> Tensor:
    return x[0] * h + x[1]


def _linear_attention(x: tuple[Tensor, Tensor], S: Tensor) -> tuple[Tensor, Tensor]:
    S = 0.9 * S + x[0][..., None] * x[1][..., None, :]
    return (x[0][..., None] * S).sum(-2), S


def schedules(device: torch.device) -> list[str]:
    """The fused schedules that take a typical cell of their kind on this device."""
    zeros = partial(torch.zeros, device=device)
    cell = nn.GRUCell(64, 64, device=device), zeros(64, 8, 64), zeros(8, 64)
    gated = _gated, (zeros(64, 8, 64),) * 2, zeros(8, 64)
    matrix = _linear_attention, (zeros(64, 8, 32),) * 2, zeros(8, 32, 32)
    samples = (
        {"cpu": cell} if device.type == "cpu" else dict.fromkeys(("block", "cluster", "grid"), cell)
    )
    kinds: dict[str, Any] = samples | {"resident": gated, "scan": gated, "chunked": matrix}
    if device.type != "cpu":
        half = nn.GRUCell(64, 64).to(device).half(), cell[1].half(), cell[2].half()
        stack = [cell[0]] * 2, cell[1], (cell[2],) * 2
        kinds |= {"tiled": half, "wavefront": stack, "stepwise": cell}
    return [
        name
        for name, (step, xs, state) in kinds.items()
        if Recurrence(step, schedule=name, returns_output=step is _linear_attention)
        .explain(xs, state)
        .fused
    ]


@simt.jit
def _potential(points: Any, out: Any) -> None:
    i, total = simt.grid(1), 0.0
    for other in points:
        d = points[i] - other
        total += 1 / math.sqrt(d @ d + 0.01)
    out[i] = total


@simt.jit
def _interpolate(x: Any, table: Any, out: Any) -> None:
    i = simt.grid(1)
    k, f = math.floor(x[i]), x[i] % 1
    out[i] = table[k] * (1 - f) + table[k + 1] * f


def _launched(kernel: simt.Kernel, *inputs: Tensor) -> Tensor:
    out = inputs[0].new_empty(len(inputs[0]))
    kernel.forall(len(out))(*inputs, out)
    return out


def _first(layer: nn.Module, *arguments: Any) -> Tensor:
    return layer(*arguments)[0]


def _workloads(device: torch.device) -> Iterator[tuple[str, Tensor, Pass, Pass]]:
    """A name, the tensor to differentiate in, and the work in Refluent and in PyTorch."""
    scale = 1 if device.type == "cpu" else 4
    rand = partial(torch.rand, device=device, requires_grad=True)
    xs = rand(256, 16 * scale, width := 64 * scale)
    for ours, theirs in ((LSTM, nn.LSTM), (GRU, nn.GRU)):
        layers: list[Any] = [x(width, width, device=device) for x in (ours, theirs)]
        layers[0].load_state_dict(layers[1].state_dict())
        name = f"{ours.__name__} of {width}"
        yield name, xs, partial(_first, layers[0], xs), partial(_first, layers[1], xs)
    scans = [Recurrence(_gated, schedule=name) for name in (None, "loop")]
    fused, looped = (partial(_first, x, (xs, xs), torch.zeros_like(xs[0])) for x in scans)
    yield "h = a h + b", xs, fused, looped

    points = rand(1024 * scale, 3)

    def potential() -> Tensor:
        return ((points[:, None] - points).square().sum(-1) + 0.01).rsqrt().sum(1)

    yield "pair sums", points, partial(_launched, _potential, points), potential
    x, table = 30 * torch.rand(2**18 * scale, device=device), rand(32)

    def interpolate() -> Tensor:
        return torch.lerp(table[x.long()], table[x.long() + 1], x % 1)

    yield "a table", table, partial(_launched, _interpolate, x, table), interpolate


def _milliseconds(work: Pass, leaf: Tensor) -> float:
    times = []
    for _ in range(10):
        start = time.perf_counter()
        work().sum().backward()
        if leaf.is_cuda:
            torch.cuda.synchronize(leaf.device)
        times.append(time.perf_counter() - start)
    return 1e3 * min(times)


def timings(device: torch.device) -> Iterator[tuple[str, float, float]]:
    """Milliseconds for a forward and a backward pass, in Refluent and in PyTorch, which agree."""
    for name, leaf, *both in _workloads(device):
        found, expected = (torch.autograd.grad(work().sum(), leaf)[0] for work in both)
        if not (found - expected).norm() <= 0.01 * expected.norm():
            raise ArithmeticError(f"The gradient of {name} differs from PyTorch's.")
        yield name, _milliseconds(both[0], leaf), _milliseconds(both[1], leaf)
