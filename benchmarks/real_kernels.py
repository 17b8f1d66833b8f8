"""Research workloads as kernels, each beside the same in eager PyTorch.

`WORK[name]` is a function and its sizes: tiny, for the CPU, and for a GPU. The function takes a
device, a dtype and the sizes, and gives the workload in both forms and the tensors to train.
"""

import math
from functools import partial

import torch
import torch.nn.functional as F

from refluent import simt


def rng(device, dtype):
    g = torch.Generator().manual_seed(0)
    return (
        lambda *s: torch.rand(*s, generator=g, dtype=torch.float64).to(device, dtype),
        lambda *s: torch.randn(*s, generator=g, dtype=torch.float64).to(device, dtype),
    )


# ---------------------------------------------------------------- 1. molecular dynamics
RC = 2.5


@simt.jit
def lj_energy(x, kind, eps, sig, box, order, start, n, e):
    i = simt.grid(1)
    xi, yi, zi = x[i]
    cx, cy, cz = math.floor(xi / box * n), math.floor(yi / box * n), math.floor(zi / box * n)
    total = 0.0
    for a in range(-1, 2):
        for b in range(-1, 2):
            for c in range(-1, 2):
                cell = (((cx + a) % n) * n + (cy + b) % n) * n + (cz + c) % n
                for s in range(start[cell], start[cell + 1]):
                    j = order[s]
                    if j == i:
                        continue
                    dx, dy, dz = xi - x[j, 0], yi - x[j, 1], zi - x[j, 2]
                    dx -= box * round(dx / box)
                    dy -= box * round(dy / box)
                    dz -= box * round(dz / box)
                    r2 = dx * dx + dy * dy + dz * dz
                    if r2 < RC * RC:
                        s6 = (sig[kind[i], kind[j]] ** 2 / r2) ** 3
                        total += (
                            2 * eps[kind[i], kind[j]] * (s6 * s6 - s6) * (1 - r2 / (RC * RC)) ** 2
                        )
    e[i] = total


@simt.jit
def lj_pairs(x, kind, eps, sig, box, I, J, e):
    p = simt.grid(1)
    i, j, r2 = I[p], J[p], 0.0
    for d in range(3):
        dx = x[i, d] - x[j, d]
        r2 += (dx - box * round(dx / box)) ** 2
    a, b = kind[i], kind[j]
    s6 = (((sig[a, b] + sig[b, a]) / 2) ** 2 / r2) ** 3
    e[p] = 2 * (eps[a, b] + eps[b, a]) * (s6 * s6 - s6) * max(0.0, 1 - r2 / (RC * RC)) ** 2


def md(device, dtype, side, steps, cells):
    """Forces are autograd gradients of the energy, so training needs second derivatives.

    With `cells`, Refluent rebuilds a cell list at each step and so tests ten times as many pairs as PyTorch.
    Without, both use the same list of pairs.
    """
    rand, randn = rng(device, dtype)
    N, box = side**3, side * 1.1
    n = int(box / RC)
    axis = torch.arange(side, device=device, dtype=dtype)
    x0 = (
        (torch.cartesian_prod(axis, axis, axis) + 0.5) * 1.1 + 0.03 * randn(N, 3)
    ).requires_grad_()
    v0, kind = 0.3 * randn(N, 3), (rand(N) < 0.2).long()
    eps = torch.tensor([[1, 1.5], [1.5, 0.5]], device=device, dtype=dtype, requires_grad=True)
    sig = torch.tensor([[1, 0.8], [0.8, 0.88]], device=device, dtype=dtype, requires_grad=True)
    edges = torch.arange(n**3 + 1, device=device)

    def ours(x):
        c = torch.floor(x.detach() / box * n).long() % n
        cell, order = ((c[:, 0] * n + c[:, 1]) * n + c[:, 2]).sort()
        e = x.new_empty(N)
        lj_energy.forall(N)(x, kind, eps, sig, box, order, torch.searchsorted(cell, edges), n, e)
        return e.sum()

    pairs = []  # PyTorch gets a half neighbour list with a skin, built once and not timed.
    with torch.no_grad():
        for lo in range(0, N, 2048):
            d = x0[lo : lo + 2048, None] - x0
            i, j = ((d - box * (d / box).round()).square().sum(-1) < (RC + 0.3) ** 2).nonzero().T
            pairs.append(torch.stack([i + lo, j])[:, i + lo < j])
    I, J = torch.cat(pairs, 1)
    onehot = F.one_hot(kind[I] * 2 + kind[J], 4).to(dtype)

    def listed(x):
        e = x.new_empty(len(I))
        lj_pairs.forall(len(I))(x, kind, eps, sig, box, I, J, e)
        return e.sum()

    def plain(x):
        d = x.index_select(0, I) - x.index_select(0, J)
        r2 = (d - box * (d.detach() / box).round()).square().sum(-1)
        s6 = ((onehot @ ((sig + sig.T) / 2).flatten()) ** 2 / r2) ** 3
        return (
            4
            * (onehot @ ((eps + eps.T) / 2).flatten())
            * (s6 * s6 - s6)
            * (1 - r2 / RC**2).clamp(min=0) ** 2
        ).sum()

    def run(energy):
        train, x, v = torch.is_grad_enabled(), x0, v0
        for _ in range(steps):
            with torch.enable_grad():
                x = x if train else x.detach().requires_grad_()
                (g,) = torch.autograd.grad(energy(x), x, create_graph=train)
            v = v - 0.004 * g
            x = x + 0.004 * v
        return v

    return (lambda: run(ours if cells else listed)), (lambda: run(plain)), [x0, eps, sig]


# ---------------------------------------------------------------- 2. 3-D MLS-MPM, fixed corotated
@simt.jit
def load3(a):
    return (a[0, 0], a[0, 1], a[0, 2]), (a[1, 0], a[1, 1], a[1, 2]), (a[2, 0], a[2, 1], a[2, 2])


@simt.jit
def dot(a, b):
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@simt.jit
def cross(a, b):
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@simt.jit
def mix(p, a, q, b):
    return p * a[0] + q * b[0], p * a[1] + q * b[1], p * a[2] + q * b[2]


@simt.jit
def mmix(p, A, q, B):
    return mix(p, A[0], q, B[0]), mix(p, A[1], q, B[1]), mix(p, A[2], q, B[2])


@simt.jit
def mv(A, v):
    return dot(A[0], v), dot(A[1], v), dot(A[2], v)


@simt.jit
def tr(A):
    return (A[0][0], A[1][0], A[2][0]), (A[0][1], A[1][1], A[2][1]), (A[0][2], A[1][2], A[2][2])


@simt.jit
def mmt(A, B):  # A @ B.T
    return mv(B, A[0]), mv(B, A[1]), mv(B, A[2])


@simt.jit
def cofactor(A):
    return cross(A[1], A[2]), cross(A[2], A[0]), cross(A[0], A[1])


@simt.jit
def polar(R):
    for _ in range(4):
        C = cofactor(R)
        R = mmix(0.5, R, 0.5 / dot(R[0], C[0]), C)
    return R


EYE = ((1.0, 0.0, 0.0), (0.0, 1.0, 0.0), (0.0, 0.0, 1.0))


@simt.jit
def spline(x, n):
    base = math.floor(x * n - 0.5)
    f = x * n - base
    return base, f, (0.5 * (1.5 - f) ** 2, 0.75 - (f - 1) ** 2, 0.5 * (f - 0.5) ** 2)


@simt.jit
def p2g(x, v, C, Fo, E, dt, Fn, grid):
    p, n = simt.grid(1), grid.shape[0]
    bx, fx, wx = spline(x[p, 0], n)
    by, fy, wy = spline(x[p, 1], n)
    bz, fz, wz = spline(x[p, 2], n)
    Cp = load3(C[p])
    Fp = mmt(mmix(1.0, EYE, dt, Cp), tr(load3(Fo[p])))
    Fn[p] = Fp
    J = dot(Fp[0], cross(Fp[1], Fp[2]))
    stress = mmix(2 * E[p], mmt(mmix(1.0, Fp, -1.0, polar(Fp)), Fp), E[p] * J * (J - 1), EYE)
    A = mmix(-dt * 4 * n * n, stress, 1.0, Cp)
    for i in range(3):
        for j in range(3):
            for k in range(3):
                w = wx[i] * wy[j] * wz[k]
                m = mv(A, ((i - fx) / n, (j - fy) / n, (k - fz) / n))
                for d in range(3):
                    simt.atomic.add(grid, (bx + i, by + j, bz + k, d), w * (v[p, d] + m[d]))
                simt.atomic.add(grid, (bx + i, by + j, bz + k, 3), w)


@simt.jit
def grid_op(grid, dt, out):
    i, j, k = simt.grid(3)
    a, b, c, m = grid[i, j, k]
    m += 1e-10
    b = b / m - 9.8 * dt
    out[i, j, k] = a / m, (0.0 if j < 3 and b < 0 else b), c / m


@simt.jit
def g2p(x, gv, dt, xn, vn, Cn):
    p, n = simt.grid(1), gv.shape[0]
    bx, fx, wx = spline(x[p, 0], n)
    by, fy, wy = spline(x[p, 1], n)
    bz, fz, wz = spline(x[p, 2], n)
    v = (0.0, 0.0, 0.0)
    C = (v, v, v)
    for i in range(3):
        for j in range(3):
            for k in range(3):
                w, d = wx[i] * wy[j] * wz[k], (i - fx, j - fy, k - fz)
                a, b, c = gv[bx + i, by + j, bz + k]
                v = mix(1.0, v, w, (a, b, c))
                w *= 4 * n
                C = mix(1.0, C[0], w * a, d), mix(1.0, C[1], w * b, d), mix(1.0, C[2], w * c, d)
    vn[p] = v
    Cn[p] = C
    xn[p] = mix(1.0, (x[p, 0], x[p, 1], x[p, 2]), dt, v)


def mpm(device, dtype, N, n, steps, kernels=(p2g, grid_op, g2p)):
    p2g, grid_op, g2p = kernels
    rand, randn = rng(device, dtype)
    dt = 0.02 / n
    x0 = torch.tensor([0.3, 2.6 / n, 0.3], device=device, dtype=dtype) + 0.4 * rand(N, 3)
    c = (x0 * n).long()
    x0 = x0[((c[:, 0] * n + c[:, 1]) * n + c[:, 2]).argsort()]
    v0 = (0.1 * randn(N, 3) - torch.tensor([0, 1, 0], device=device)).requires_grad_()
    E = (20 + rand(N)).requires_grad_()
    eye, three = torch.eye(3, device=device, dtype=dtype), torch.arange(3, device=device)
    offs = torch.cartesian_prod(three, three, three)
    floor = (torch.arange(n, device=device) < 3).view(1, n, 1, 1) & (three == 1)

    def ours(x, v, C, Fo):
        grid, gv = x.new_zeros(n, n, n, 4), x.new_empty(n, n, n, 3)
        xn, vn, Cn, Fn = (torch.empty_like(t) for t in (x, v, C, Fo))
        p2g.forall(N)(x, v, C, Fo, E, dt, Fn, grid)
        grid_op.forall((n, n, n))(grid, dt, gv)
        g2p.forall(N)(x, gv, dt, xn, vn, Cn)
        return xn, vn, Cn, Fn

    def abt(A, B):  # Batched products this small are faster by broadcasting than by bmm.
        return (A[:, :, None] * B[:, None]).sum(-1)

    def cof(A):
        K = torch.linalg.cross(A.roll(-1, 1), A.roll(-2, 1))
        return K, (A[:, 0] * K[:, 0]).sum(-1)[:, None, None]

    def plain(x, v, C, Fo):
        base = (x.detach() * n - 0.5).floor()
        f = x * n - base
        w = torch.stack([0.5 * (1.5 - f) ** 2, 0.75 - (f - 1) ** 2, 0.5 * (f - 0.5) ** 2], -1)
        w = (w[:, 0, :, None, None] * w[:, 1, None, :, None] * w[:, 2, None, None, :]).view(
            N, 27, 1
        )
        R = Fn = abt(eye + dt * C, Fo.mT)
        for _ in range(4):
            K, det = cof(R)
            R = 0.5 * (R + K / det)
        J = cof(Fn)[1]
        A = C - dt * 4 * n * n * E[:, None, None] * (2 * abt(Fn - R, Fn) + J * (J - 1) * eye)
        d, node = offs - f[:, None], base.long()[:, None] + offs
        node = ((node[..., 0] * n + node[..., 1]) * n + node[..., 2]).flatten()
        grid = x.new_zeros(n**3, 4).index_add(
            0, node, torch.cat([w * (v[:, None] + abt(d / n, A)), w], -1).view(-1, 4)
        )
        gv = (grid[:, :3] / (grid[:, 3:] + 1e-10) - 9.8 * dt * eye[1]).view(n, n, n, 3)
        g = w * torch.where(floor & (gv < 0), 0, gv).view(-1, 3).index_select(0, node).view(
            N, 27, 3
        )
        v = g.sum(1)
        return x + dt * v, v, 4 * n * (g[..., None] * d[:, :, None]).sum(1), Fn

    def run(step):
        s = x0, v0, x0.new_zeros(N, 3, 3), eye.repeat(N, 1, 1)
        for _ in range(steps):
            s = step(*s)
        return s[0] + s[1]

    solver = partial(run, ours)
    solver.positions = x0
    return solver, (lambda: run(plain)), [v0, E]


# ---------------------------------------------------------------- 3. tile-sorted Gaussian splatting
TILE, BATCH = 16, 256


@simt.jit
def raster(ranges, ids, g, image):  # g: x, y, conic (3), opacity, colour (3)
    px, py = simt.grid(2)
    t = simt.threadIdx.y * TILE + simt.threadIdx.x
    tile = simt.blockIdx.y * simt.gridDim.x + simt.blockIdx.x
    lo, hi = ranges[tile], ranges[tile + 1]
    s = simt.shared.array((BATCH, 9), g.dtype)
    done, T, r, gr, b = False, 1.0, 0.0, 0.0, 0.0
    for first in range(lo, hi, BATCH):
        if simt.syncthreads_count(done) == BATCH:
            break
        if first + t < hi:
            s[t] = g[ids[first + t]]
        simt.syncthreads()
        for j in range(min(BATCH, hi - first)):
            if done:
                break
            dx, dy = s[j, 0] - px, s[j, 1] - py
            alpha = min(
                0.99,
                s[j, 5]
                * math.exp(-0.5 * (s[j, 2] * dx * dx + s[j, 4] * dy * dy) - s[j, 3] * dx * dy),
            )
            if alpha < 1 / 255:
                continue
            if T * (1 - alpha) < 1e-4:
                done = True
                break
            r += s[j, 6] * alpha * T
            gr += s[j, 7] * alpha * T
            b += s[j, 8] * alpha * T
            T *= 1 - alpha
    image[py, px] = r, gr, b


def splat(device, dtype, N, size):
    rand, randn = rng(device, dtype)
    nt, sigma = size // TILE, 1.5 + 2.5 * rand(N, 2)
    g = torch.cat(
        [
            rand(N, 2) * size,
            sigma[:, :1] ** -2,
            (rand(N, 1) - 0.5) / sigma.prod(1, True),
            sigma[:, 1:] ** -2,
            0.1 + 0.8 * rand(N, 1),
            rand(N, 3),
        ],
        1,
    )
    near, reach = torch.arange(-1, 2, device=device), 3 * sigma.amax(1)[:, None, None]
    tiles = (g[:, None, :2] // TILE).long() + torch.cartesian_prod(near, near)
    hit = (
        (tiles >= 0)
        & (tiles < nt)
        & ((g[:, None, :2] - (tiles + 0.5) * TILE).abs() < reach + TILE / 2)
    ).all(-1)
    key, order = (tiles[..., 1] * nt + tiles[..., 0])[hit].sort(
        stable=True
    )  # Depth order is index order.
    ids = hit.nonzero()[:, 0][order]
    ranges = torch.searchsorted(key, torch.arange(nt * nt + 1, device=device))
    g.requires_grad_()
    ids32, ranges32 = ids.int(), ranges.int()

    def ours():
        image = g.new_empty(size, size, 3)
        raster[(nt, nt), (TILE, TILE)](ranges32, ids32, g, image)
        return image

    ours.tiles = ranges32, ids32
    slot = ranges[:-1, None] + torch.arange(int(ranges.diff().max()), device=device)
    valid, padded = slot < ranges[1:, None], ids[slot.clamp(max=len(ids) - 1)]
    axis = torch.arange(size, device=device, dtype=dtype)
    py, px = (
        c.reshape(nt, TILE, nt, TILE).transpose(1, 2).reshape(nt * nt, -1, 1)
        for c in torch.meshgrid(axis, axis, indexing="ij")
    )

    def plain():
        s = g.index_select(0, padded.flatten()).view(nt * nt, 1, -1, 9)
        dx, dy = s[..., 0] - px, s[..., 1] - py
        a = (
            s[..., 5]
            * torch.exp(-0.5 * (s[..., 2] * dx * dx + s[..., 4] * dy * dy) - s[..., 3] * dx * dy)
        ).clamp(max=0.99)
        a = torch.where((a >= 1 / 255) & valid[:, None], a, 0)
        T = torch.log1p(-a).cumsum(-1).exp()
        out = torch.where(T >= 1e-4, a * T / (1 - a), 0) @ s[:, 0, :, 6:]
        return out.view(nt, nt, TILE, TILE, 3).transpose(1, 2).reshape(size, size, 3)

    return ours, plain, [g]


# ---------------------------------------------------------------- 4. acoustic full-waveform inversion
@simt.jit
def wave_step(u, old, c2, damp, wavelet, sx, t, new, record):
    x, z, s = simt.grid(3)
    lap = 0.0
    if 2 <= x < u.shape[2] - 2 and 2 <= z < u.shape[1] - 2:
        lap = (
            -5 * u[s, z, x]
            + 4 / 3 * (u[s, z, x - 1] + u[s, z, x + 1] + u[s, z - 1, x] + u[s, z + 1, x])
            - 1 / 12 * (u[s, z, x - 2] + u[s, z, x + 2] + u[s, z - 2, x] + u[s, z + 2, x])
        )
    value = damp[z, x] * (2 * u[s, z, x] - damp[z, x] * old[s, z, x] + c2[z, x] * lap)
    if z == 8 and x == sx[s]:
        value += wavelet[t]
    new[s, z, x] = value
    if z == 8:
        record[s, x] = value


def fwi(device, dtype, shots, nz, nx, steps):
    rand, randn = rng(device, dtype)
    c2 = (0.15 + 0.05 * rand(nz, nx)).requires_grad_()
    edge = lambda n: torch.minimum(torch.arange(n), torch.arange(n).flip(0))
    damp = torch.exp(
        -((0.03 * (6 - torch.minimum(edge(nz)[:, None], edge(nx))).clamp(min=0)) ** 2)
    ).to(device, dtype)
    a = ((torch.arange(steps, device=device, dtype=dtype) - 25) / 8) ** 2
    wavelet, sx = (
        (1 - 2 * a) * torch.exp(-a),
        torch.linspace(8, nx - 9, shots, device=device).long(),
    )
    source = c2.new_zeros(shots, nz, nx)
    source[torch.arange(shots), 8, sx] = 1

    def ours(u, old, t):
        new, record = torch.empty_like(u), u.new_empty(shots, nx)
        wave_step.forall((nx, nz, shots))(u, old, c2, damp, wavelet, sx, t, new, record)
        return new, record

    def plain(u, old, t):
        at = lambda z, x: u[:, 2 + z : nz - 2 + z, 2 + x : nx - 2 + x]
        lap = (
            -5 * at(0, 0)
            + 4 / 3 * (at(0, -1) + at(0, 1) + at(-1, 0) + at(1, 0))
            - (at(0, -2) + at(0, 2) + at(-2, 0) + at(2, 0)) / 12
        )
        new = damp * (2 * u - damp * old + c2 * F.pad(lap, (2, 2, 2, 2))) + source * wavelet[t]
        return new, new[:, 8].clone()

    def run(step):
        u, old, records = torch.zeros_like(source), torch.zeros_like(source), []
        for t in range(steps):
            (u, record), old = step(u, old, t), u
            records.append(record)
        return torch.stack(records)

    return (lambda: run(ours)), (lambda: run(plain)), [c2]


# ---------------------------------------------------------------- 5. Mamba's selective scan
STATE = 16


@simt.jit
def selective_scan(u, delta, A, B, C, y):
    d, b = simt.grid(2)
    h = simt.local.array(STATE, u.dtype)
    h[:] = 0
    for t in range(u.shape[1]):
        step, out = delta[b, t, d], 0.0
        for n in range(STATE):
            h[n] = math.exp(step * A[d, n]) * h[n] + step * B[b, t, n] * u[b, t, d]
            out += h[n] * C[b, t, n]
        y[b, t, d] = out


def scan(device, dtype, batch, L, D):
    rand, randn = rng(device, dtype)
    leaves = u, delta, A, B, C = [
        t.requires_grad_()
        for t in (
            randn(batch, L, D),
            0.1 * rand(batch, L, D),
            -rand(D, STATE),
            randn(batch, L, STATE),
            randn(batch, L, STATE),
        )
    ]

    def ours():
        y = torch.empty_like(u)
        selective_scan.forall((D, batch))(u, delta, A, B, C, y)
        return y

    def plain():
        h, hs = u.new_zeros(batch, D, STATE), []
        for a, b in zip(
            torch.exp(delta[..., None] * A).unbind(1),
            ((delta * u)[..., None] * B[:, :, None]).unbind(1),
        ):
            h = torch.addcmul(b, a, h)
            hs.append(h)
        return (torch.stack(hs, 1) * C[:, :, None]).sum(-1)

    return ours, plain, leaves


# ---------------------------------------------------------------- the harness
WORK = {  # name: (maker, size for the check, size with --small, size on a GPU)
    "splat": (splat, (1500, 32), (4000, 96), (100_000, 512)),
    "scan": (scan, (2, 40, 24), (2, 512, 128), (8, 2048, 1536)),
    "md": (md, (7, 2, False), (12, 5, False), (32, 5, False)),
    "md_cells": (md, (7, 2, True), (12, 5, True), (32, 5, True)),
    "fwi": (fwi, (2, 24, 32, 60), (2, 64, 96, 500), (8, 256, 768, 500)),
    "mpm": (mpm, (200, 12, 4), (1000, 16, 20), (100_000, 64, 30)),
}
