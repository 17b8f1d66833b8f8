"""A material-point solver written with small arrays, beside the same with tuples and in Warp.

    python benchmarks/mpm.py [--device cpu] [--warp-cubin FILE]

Times are milliseconds for all steps, as CUDA graphs on a GPU.
"""

import argparse
from functools import partial

import numpy as np
import real_kernels
import timing
import torch
from gradients import both_passes
from kernel_peers import warp_launcher

from refluent import simt


@simt.jit
def spline(x, n):
    base = np.floor(x * n - 0.5).astype(np.int64)
    f = x * n - base
    return base, f, np.stack([0.5 * (1.5 - f) ** 2, 0.75 - (f - 1) ** 2, 0.5 * (f - 0.5) ** 2])


@simt.jit
def p2g(x, v, C, Fo, E, dt, Fn, grid):
    p, n = simt.grid(1), grid.shape[0]
    Fn[p] = F = (np.eye(3) + dt * C[p]) @ Fo[p]
    J, (R, _), (base, f, w) = np.linalg.det(F), simt.polar(F), spline(x[p], n)
    A = C[p] - dt * 4 * n * n * E[p] * (2 * (F - R) @ F.T + J * (J - 1) * np.eye(3))
    for i in range(3):
        for j in range(3):
            for k in range(3):
                near, weight = np.array([i, j, k]), w[i, 0] * w[j, 1] * w[k, 2]
                momentum = v[p] + A @ ((near - f) / n)
                simt.atomic.add(grid, tuple(base + near), weight * np.array([*momentum, 1]))


@simt.jit
def g2p(x, gv, dt, xn, vn, Cn):
    p, n = simt.grid(1), gv.shape[0]
    v, C, (base, f, w) = np.zeros(3), np.zeros((3, 3)), spline(x[p], n)
    for i in range(3):
        for j in range(3):
            for k in range(3):
                near, weight = np.array([i, j, k]), w[i, 0] * w[j, 1] * w[k, 2]
                share = weight * gv[tuple(base + near)]
                v, C = v + share, C + np.outer(share, near - f)
    xn[p], vn[p], Cn[p] = x[p] + dt * v, v, 4 * n * C


def with_arrays(*arguments):
    return real_kernels.mpm(*arguments, kernels=(p2g, real_kernels.grid_op, g2p))


def in_warp(launch, ours, leaves, n, steps, dy):
    """Both passes, launched directly: Warp's own tape would only add time on the host."""
    (v0, E), x, dt, tape = (x.detach() for x in leaves), ours.positions, 0.02 / n, []
    v, C, F = v0, x.new_zeros(len(x), 3, 3), torch.eye(3, device=x.device).repeat(len(x), 1, 1)
    for _ in range(steps):
        grid, gv = x.new_zeros(n**3, 4), x.new_empty(n**3, 3)
        xn, vn, Cn, Fn = map(torch.empty_like, (x, v, C, F))
        tape.append(("p2g", [n, dt, x, v, C, F, E, grid, Fn]))
        tape.append(("grid_op", [n, dt, grid, gv]))
        tape.append(("g2p", [n, dt, x, gv, xn, vn, Cn]))
        for name, arguments in tape[-3:]:
            launch(name, arguments)
        x, v, C, F = xn, vn, Cn, Fn
    if dy is None:
        return x + v
    gradients = {id(x): dy.clone(), id(v): dy.clone()}

    def gradient(argument):
        if not torch.is_tensor(argument):
            return type(argument)(0)
        if id(argument) not in gradients:
            gradients[id(argument)] = torch.zeros_like(argument)
        return gradients[id(argument)]

    for name, arguments in reversed(tape):
        launch(name, arguments, [gradient(x) for x in arguments])
    return x + v, gradient(v0), gradient(E)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--warp-cubin", help="made by warp_kernels.py, where Warp is not installed")
    options = parser.parse_args()
    device, passes = torch.device(options.device), {}
    sizes = real_kernels.WORK["mpm"][2 if device.type == "cpu" else 3]
    dy = torch.randn(sizes[0], 3, device=device)
    for who, make in {"Arrays": with_arrays, "Tuples": real_kernels.mpm}.items():
        ours, _, leaves = make(device, torch.float32, *sizes)
        passes[who] = torch.no_grad()(ours), partial(both_passes, ours, leaves, dy)
    if launch := warp_launcher(device, options.warp_cubin):
        warp = partial(in_warp, launch, ours, leaves, *sizes[1:])
        passes["Warp"] = partial(warp, None), partial(warp, dy)
    for who, (_, both) in passes.items():
        timing.check_agreement(who, both(), passes["Tuples"][1](), 5e-3)
    print(timing.hardware(device))
    timing.print_header("", *passes)
    for place, name in enumerate(("Forward", "Both passes")):
        steps = {who: pair[place] for who, pair in passes.items()}
        if device.type != "cpu":
            steps = {who: timing.graphed(x) for who, x in steps.items()}
        timing.print_row(name, *timing.milliseconds(steps, device, rounds=5).values())


if __name__ == "__main__":
    main()
