"""The kernel workloads: each a plain forward kernel, beside the same function in PyTorch.

The kernels are also valid Numba, with `simt` standing for `numba.cuda`.
"""

# ruff: noqa: RUF046 (in Numba, `math.floor` gives a float)

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from refluent import simt

TILE = 16
DTW_LENGTH = 128
DTW_WIDTH = DTW_LENGTH + 1  # Numba takes a name in a shape, but no arithmetic.
DTW_SOFTNESS = 0.1
FAR = 1e9


@dataclass
class Workload:
    """`kernel[grid, block](*inputs, y)` fills a `y` of `shape` with `reference(*inputs)`."""

    kernel: Callable
    reference: Callable
    inputs: list
    shape: tuple
    grid: tuple
    block: tuple
    is_arithmetic: bool = False  # If so, the bytes that it moves are no floor.
    adds: bool = False  # If so, `y` must start as zeros.

    def __post_init__(self):
        self.name = self.kernel.__name__
        self.jitted = simt.jit(self.kernel)
        self.inputs = [x.requires_grad_() for x in self.inputs]

    def refluent(self, *inputs):
        y = (inputs[0].new_zeros if self.adds else inputs[0].new_empty)(self.shape)
        self.jitted[self.grid, self.block](*inputs, y)
        return y

    def least_bytes(self):
        """Each pass reads the inputs; `y` and the gradients are written, the cotangent read."""
        return 4 * (3 * sum(x.numel() for x in self.inputs) + 2 * math.prod(self.shape))


def lookup(x, table, y):
    i = simt.grid(1)
    if i < x.size:
        u = x[i] * (table.size - 1)
        k = int(math.floor(u))
        f = u % 1
        y[i] = table[k] * (1 - f) + table[k + 1] * f


def lookup_in_pytorch(x, table):
    u = x * (len(table) - 1)
    k, f = u.floor().long(), u % 1
    return table[k] * (1 - f) + table[k + 1] * f


def resample(v, p, y):
    i = simt.grid(1)
    if i < y.size:
        pa, pb, pc = p[0, i], p[1, i], p[2, i]
        a, b, c = int(math.floor(pa)), int(math.floor(pb)), int(math.floor(pc))
        fa, fb, fc = pa % 1, pb % 1, pc % 1
        v00 = v[a, b, c] * (1 - fc) + v[a, b, c + 1] * fc
        v01 = v[a, b + 1, c] * (1 - fc) + v[a, b + 1, c + 1] * fc
        v10 = v[a + 1, b, c] * (1 - fc) + v[a + 1, b, c + 1] * fc
        v11 = v[a + 1, b + 1, c] * (1 - fc) + v[a + 1, b + 1, c + 1] * fc
        y[i] = (v00 * (1 - fb) + v01 * fb) * (1 - fa) + (v10 * (1 - fb) + v11 * fb) * fa


def resample_in_pytorch(v, p):
    grid = (p.flip(0).T * (2 / (len(v) - 1)) - 1).view(1, 1, 1, -1, 3)
    return F.grid_sample(v[None, None], grid, align_corners=True).view(-1)


def wave(u, c, y):
    k, j, i = simt.grid(3)
    depth, height, width = u.shape
    if 0 < i < depth - 1 and 0 < j < height - 1 and 0 < k < width - 1:
        around = u[i - 1, j, k] + u[i + 1, j, k] + u[i, j - 1, k] + u[i, j + 1, k]
        around += u[i, j, k - 1] + u[i, j, k + 1]
        y[i, j, k] = u[i, j, k] + c[i, j, k] ** 2 * (around - 6 * u[i, j, k])
    elif i < depth and j < height and k < width:
        y[i, j, k] = 0


def wave_in_pytorch(u, c):
    m = slice(1, -1)
    around = u[:-2, m, m] + u[2:, m, m] + u[m, :-2, m] + u[m, 2:, m] + u[m, m, :-2] + u[m, m, 2:]
    return F.pad(u[m, m, m] + c[m, m, m] ** 2 * (around - 6 * u[m, m, m]), (1,) * 6)


def pairs(p, y):
    i = simt.grid(1)
    if i < y.size:
        a, b, c = p[0, i], p[1, i], p[2, i]
        total = 0.0
        for j in range(y.size):
            da, db, dc = a - p[0, j], b - p[1, j], c - p[2, j]
            total += 1 / math.sqrt(da * da + db * db + dc * dc + 0.01)
        y[i] = total


def pairs_in_pytorch(p):
    return (sum((row[:, None] - row) ** 2 for row in p) + 0.01).rsqrt().sum(1)


def composite(alpha, colour, y):
    i = simt.grid(1)
    if i < y.size:
        through, total = 1.0, 0.0
        for s in range(alpha.shape[0]):
            if through < 0.01:
                break
            total += through * alpha[s, i] * colour[s, i]
            through *= 1 - alpha[s, i]
        y[i] = total


def composite_in_pytorch(alpha, colour):
    through = F.pad((1 - alpha).cumprod(0)[:-1], (0, 0, 1, 0), value=1.0)
    return (through * alpha * colour * (through >= 0.01)).sum(0)


def tiled_product(a, b, y):
    tile_a = simt.shared.array((TILE, TILE), np.float32)
    tile_b = simt.shared.array((TILE, TILE), np.float32)
    column, row = simt.grid(2)
    x, z = simt.threadIdx.x, simt.threadIdx.y
    total = 0.0
    for start in range(0, a.shape[1], TILE):
        tile_a[z, x] = a[row, start + x]
        tile_b[z, x] = b[start + z, column]
        simt.syncthreads()
        for k in range(TILE):
            total += tile_a[z, k] * tile_b[k, x]
        simt.syncthreads()
    y[row, column] = total


def soft_dtw(cost, y):
    """A block sweeps one matrix by antidiagonals, and keeps the last three in shared memory."""
    recent = simt.shared.array((3, DTW_WIDTH), np.float32)
    pair, i = simt.blockIdx.x, simt.threadIdx.x
    for slot in range(3):
        recent[slot, i + 1] = FAR
        if i == 0:
            recent[slot, 0] = FAR
    simt.syncthreads()
    for diagonal in range(2 * DTW_LENGTH - 1):
        j = diagonal - i
        if 0 <= j < DTW_LENGTH:
            corner = recent[(diagonal + 1) % 3, i] if diagonal > 0 else 0.0
            above, left = recent[(diagonal + 2) % 3, i], recent[(diagonal + 2) % 3, i + 1]
            least = min(corner, min(above, left))
            weight = math.exp((least - corner) / DTW_SOFTNESS)
            weight += math.exp((least - above) / DTW_SOFTNESS)
            weight += math.exp((least - left) / DTW_SOFTNESS)
            recent[diagonal % 3, i + 1] = cost[pair, i, j] + least - DTW_SOFTNESS * math.log(weight)
        simt.syncthreads()
    if i == 0:
        y[pair] = recent[(2 * DTW_LENGTH - 2) % 3, DTW_LENGTH]


def soft_dtw_in_pytorch(cost):
    count, n, _ = cost.shape
    far = cost.new_full((count, n + 1), FAR)
    older, old = F.pad(far[:, 1:], (1, 0)), far
    for diagonal in range(2 * n - 1):
        first, end = max(0, diagonal - n + 1), min(diagonal + 1, n)
        before = torch.stack([older[:, first:end], old[:, first:end], old[:, first + 1 : end + 1]])
        rows = torch.arange(first, end, device=cost.device)
        new = cost[:, rows, diagonal - rows] - DTW_SOFTNESS * (-before / DTW_SOFTNESS).logsumexp(0)
        older, old = old, F.pad(new, (first + 1, n - end), value=FAR)
    return old[:, n]


def _one_thread_each(kernel, reference, inputs, count, **options):
    return Workload(kernel, reference, inputs, (count,), (-(-count // 256),), (256,), **options)


def workload(name, device, times=1):
    """A workload in float32, at its GPU size or a smaller one for the CPU, or `times` that work."""

    def size(on_gpu, on_cpu, power=1):
        return round((on_cpu if device.type == "cpu" else on_gpu) * times ** (1 / power))

    with device:
        if name == "lookup":
            n = size(2**24, 2**21)
            inputs = [torch.rand(n) * 0.999, torch.randn(32)]
            return _one_thread_each(lookup, lookup_in_pytorch, inputs, n)
        if name == "resample":
            n = size(192, 96, power=3)
            lattice = torch.cartesian_prod(*[torch.arange(float(n))] * 3).T.contiguous()
            # Points stay clear of the cells' faces, where rounding would decide the gradient.
            corners = (lattice - torch.randint(2, lattice.shape)).clamp(0, n - 2)
            inputs = [torch.randn(n, n, n), corners + 0.01 + 0.98 * torch.rand_like(corners)]
            return _one_thread_each(resample, resample_in_pytorch, inputs, n**3)
        if name == "wave":
            shape = (size(256, 32), 256, 256)
            inputs = [torch.randn(shape), torch.rand(shape)]
            return Workload(wave, wave_in_pytorch, inputs, shape, (4, 64, shape[0]), (64, 4, 1))
        if name == "pairs":
            n = size(32768, 4096, power=2)
            inputs = [torch.randn(3, n)]
            return _one_thread_each(pairs, pairs_in_pytorch, inputs, n, is_arithmetic=True)
        if name == "composite":
            n = size(2**19, 2**15)
            inputs = [torch.rand(128, n) * 0.1, torch.rand(128, n)]
            return _one_thread_each(composite, composite_in_pytorch, inputs, n)
        if name == "tiled_product":
            n = TILE * size(128, 16, power=3)
            inputs, grid = [torch.randn(n, n), torch.randn(n, n)], (n // TILE, n // TILE)
            return Workload(tiled_product, torch.matmul, inputs, (n, n), grid, (TILE, TILE))
        n = size(2048, 64)
        inputs = [torch.rand(n, DTW_LENGTH, DTW_LENGTH)]
        return Workload(soft_dtw, soft_dtw_in_pytorch, inputs, (n,), (n,), (DTW_LENGTH,))


WITH_PEERS = ("lookup", "resample", "wave", "pairs", "composite")
WITH_BARRIERS = ("tiled_product", "soft_dtw")
