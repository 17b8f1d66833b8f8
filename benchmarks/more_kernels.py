"""More kernels that people write a backward pass for, in the form of `real_kernels.py`."""

import math

import real_kernels
import torch
from real_kernels import rng
from torch.nn import functional as F

from refluent import simt

HEAD, KEYS, QUERIES = 32, 32, 128


@simt.jit
def flash_by_rows(q, k, v, out):
    """A thread has a query, and the block takes the keys a tile at a time."""
    t, head = simt.threadIdx.x, simt.blockIdx.y
    row, n = simt.blockIdx.x * QUERIES + t, k.shape[1]
    keys = simt.shared.array((KEYS, HEAD), q.dtype)
    values = simt.shared.array((KEYS, HEAD), q.dtype)
    mine, total = simt.local.array(HEAD, q.dtype), simt.local.array(HEAD, q.dtype)
    for d in range(HEAD):
        mine[d], total[d] = q[head, row, d] / math.sqrt(HEAD), 0
    most, weight = -math.inf, 0.0
    for start in range(0, n, KEYS):
        for e in range(t, KEYS * HEAD, QUERIES):
            j, d = e // HEAD, e % HEAD
            keys[j, d], values[j, d] = k[head, start + j, d], v[head, start + j, d]
        simt.syncthreads()
        for j in range(KEYS):
            score = 0.0
            for d in range(HEAD):
                score += mine[d] * keys[j, d]
            higher = max(most, score)
            old, new = math.exp(most - higher), math.exp(score - higher)
            for d in range(HEAD):
                total[d] = total[d] * old + new * values[j, d]
            most, weight = higher, weight * old + new
        simt.syncthreads()
    for d in range(HEAD):
        out[head, row, d] = total[d] / weight


@simt.jit
def flash_by_tiles(q, k, v, out):
    """A tile's scores are found first, so that the total is scaled once for each tile."""
    t, head = simt.threadIdx.x, simt.blockIdx.y
    row, n = simt.blockIdx.x * QUERIES + t, k.shape[1]
    keys = simt.shared.array((KEYS, HEAD), q.dtype)
    values = simt.shared.array((KEYS, HEAD), q.dtype)
    total, scores = simt.local.array(HEAD, q.dtype), simt.local.array(KEYS, q.dtype)
    total[:] = 0
    most, weight = -math.inf, 0.0
    for tile in range((n + KEYS - 1) // KEYS):
        simt.syncthreads()
        if t < KEYS and tile * KEYS + t < n:
            keys[t] = k[head, tile * KEYS + t]
            values[t] = v[head, tile * KEYS + t]
        simt.syncthreads()
        count, higher = min(KEYS, n - tile * KEYS), most
        for j in range(count):
            score = 0.0
            for d in range(HEAD):
                score += q[head, row, d] * keys[j, d]
            scores[j] = score / math.sqrt(HEAD)
            higher = max(higher, scores[j])
        old = math.exp(most - higher)
        most, weight = higher, weight * old
        for d in range(HEAD):
            total[d] *= old
        for j in range(count):
            p = math.exp(scores[j] - most)
            weight += p
            for d in range(HEAD):
                total[d] += p * values[j, d]
    for d in range(HEAD):
        out[head, row, d] = total[d] / weight


def attention(device, dtype, heads, length, kernel):
    randn = rng(device, dtype)[1]
    leaves = q, k, v = [randn(heads, length, HEAD).requires_grad_() for _ in range(3)]

    def ours():
        out = torch.empty_like(q)
        kernel[(length // QUERIES, heads), QUERIES](q, k, v, out)
        return out

    return ours, lambda: (q @ k.mT / math.sqrt(HEAD)).softmax(-1) @ v, leaves


PRIMES = 1, 2654435761, 805459861


@simt.jit
def hash_encode(x, table, resolutions, out):
    """The multiresolution hash encoding of Müller and others (2022)."""
    i, level = simt.grid(2)
    n, a, b = resolutions[level], 0.0, 0.0
    for corner in range(8):
        weight, slot = 1.0, 0
        for axis in range(3):
            place, side = x[i, axis] * n, (corner >> axis) & 1
            cell = math.floor(place)
            weight *= place - cell if side else 1 - (place - cell)
            slot ^= (cell + side) * PRIMES[axis]
        slot &= table.shape[1] - 1
        a, b = a + weight * table[level, slot, 0], b + weight * table[level, slot, 1]
    out[level, i] = a, b


def hash_grid(device, dtype, points, levels, bits):
    rand, randn = rng(device, dtype)
    leaves = x, table = [t.requires_grad_() for t in (rand(points, 3), randn(levels, 2**bits, 2))]
    resolutions = (16 * 1.38 ** torch.arange(levels, device=device)).long()
    sides = torch.arange(8, device=device)[:, None] >> torch.arange(3, device=device) & 1
    primes, numbers = torch.tensor(PRIMES, device=device), torch.arange(levels, device=device)

    def ours():
        out = x.new_empty(levels, points, 2)
        hash_encode.forall((points, levels))(x, table, resolutions, out)
        return out

    def plain():
        place = (x * resolutions[:, None, None])[:, :, None]
        cell = place.detach().floor()
        a, b, c = torch.where(sides == 1, place - cell, 1 - (place - cell)).unbind(-1)
        h = (cell.long() + sides) * primes
        slots = (h[..., 0] ^ h[..., 1] ^ h[..., 2]) & (2**bits - 1)
        return ((a * b * c)[..., None] * table[numbers[:, None, None], slots]).sum(2)

    return ours, plain, leaves


@simt.jit
def transducer(blank, label, alpha, loss):
    """The RNN-T loss of Graves (2012): a block sweeps one lattice by its diagonals."""
    b, u = simt.blockIdx.x, simt.threadIdx.x
    frames, labels = blank.shape[1], blank.shape[2]
    for diagonal in range(frames + labels - 1):
        t = diagonal - u
        if 0 <= t < frames:
            if t == 0:
                alpha[b, t, u] = alpha[b, t, u - 1] + label[b, t, u - 1] if u else 0.0
            elif u == 0:
                alpha[b, t, u] = alpha[b, t - 1, u] + blank[b, t - 1, u]
            else:
                wait = alpha[b, t - 1, u] + blank[b, t - 1, u]
                emit = alpha[b, t, u - 1] + label[b, t, u - 1]
                alpha[b, t, u] = max(wait, emit) + math.log1p(math.exp(-abs(wait - emit)))
        simt.syncthreads()
    if u == 0:
        loss[b] = -alpha[b, frames - 1, labels - 1] - blank[b, frames - 1, labels - 1]


def rnnt(device, dtype, batch, frames, labels):
    randn = rng(device, dtype)[1]
    leaves = blank, label = [
        F.logsigmoid(randn(batch, frames, labels)).requires_grad_() for _ in "ab"
    ]

    def ours():
        loss = blank.new_empty(batch)
        transducer[batch, labels](blank, label, torch.empty_like(blank), loss)
        return loss

    def plain():
        emitted = F.pad(label[..., :-1].cumsum(-1), (1, 0)).unbind(1)
        alpha, waits = emitted[0], blank.unbind(1)
        for t in range(1, frames):
            alpha = emitted[t] + (alpha + waits[t - 1] - emitted[t]).logcumsumexp(-1)
        return -alpha[:, -1] - blank[:, -1, -1]

    return ours, plain, leaves


TILE = real_kernels.TILE


@simt.jit
def raster_by_fields(ranges, ids, g, image):
    """`real_kernels.raster` with `while` loops, an array for each field, and no early end."""
    px, py = simt.grid(2)
    t = simt.threadIdx.y * TILE + simt.threadIdx.x
    tile = simt.blockIdx.y * simt.gridDim.x + simt.blockIdx.x
    shapes = simt.shared.array((6, TILE * TILE), g.dtype)
    colours = simt.shared.array((TILE * TILE, 3), g.dtype)
    pixel = simt.local.array(3, g.dtype)
    pixel[:] = 0
    first, end, light, is_open = ranges[tile], ranges[tile + 1], 1.0, True
    while first < end:
        count = min(end - first, TILE * TILE)
        simt.syncthreads()
        if t < count:
            for c in range(6):
                shapes[c, t] = g[ids[first + t], c]
            colours[t] = g[ids[first + t], 6:]
        simt.syncthreads()
        j = 0
        while is_open and j < count:
            dx, dy = shapes[0, j] - px, shapes[1, j] - py
            power = 0.5 * (shapes[2, j] * dx**2 + shapes[4, j] * dy**2) + shapes[3, j] * dx * dy
            alpha = min(shapes[5, j] * math.exp(-power), 0.99)
            if alpha >= 1 / 255:
                is_open = light * (1 - alpha) >= 1e-4
                if is_open:
                    for c in range(3):
                        pixel[c] += light * alpha * colours[j, c]
                    light *= 1 - alpha
            j += 1
        first += count
    image[py, px] = pixel


def splat_by_fields(device, dtype, points, size):
    usual, plain, (g,) = real_kernels.splat(device, dtype, points, size)

    def ours():
        image = g.new_empty(size, size, 3)
        raster_by_fields[(size // TILE,) * 2, (TILE, TILE)](*usual.tiles, g, image)
        return image

    ours.tiles = usual.tiles
    return ours, plain, [g]


WORK = real_kernels.WORK | {
    "splat_by_fields": (splat_by_fields, *real_kernels.WORK["splat"][1:]),
    **{
        f"attention_{name}": (attention, (1, 128, kernel), (4, 256, kernel), (64, 1024, kernel))
        for name, kernel in (("by_rows", flash_by_rows), ("by_tiles", flash_by_tiles))
    },
    "hash_grid": (hash_grid, (50, 3, 6), (2**14, 16, 14), (2**18, 16, 19)),
    "rnnt": (rnnt, (2, 9, 5), (8, 200, 64), (64, 500, 128)),
}
