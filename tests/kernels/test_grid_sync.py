"""`simt.cg.this_grid().sync()` orders all threads, in a launch and in its derivatives."""

import math

import pytest
import torch
from support.kernels import check_derivatives, doubles

from refluent import simt
from refluent.compiler.errors import DerivativeError, LaunchError, RaceError


def diffuse(u, other, steps, syncs):
    grid, i = simt.cg.this_grid(), simt.grid(1)
    if i >= u.size:
        return
    for _ in range(steps):
        other[i] = math.sin(u[i - 1]) + 0.5 * u[(i + 7) % u.size]
        grid.sync()
        u[i] = other[i - 5]
        if syncs:
            grid.sync()


def run(x, syncs=True, **options):
    u = x.clone()
    simt.jit(diffuse, **options)[5, 8](u, torch.zeros_like(u), 3, syncs)
    return u


def plain(u):
    for _ in range(3):
        u = (u.roll(1).sin() + 0.5 * u.roll(-7)).roll(5)
    return u


def test_values_and_derivatives(device):
    kernel = simt.jit(diffuse)

    def ours(x):
        kernel[5, 8](u := x.clone(), torch.zeros_like(u), 3, True)
        return u

    check_derivatives(ours, plain, doubles(29), device=device)


def test_in_the_interpreter():
    x = torch.randn(29)
    torch.testing.assert_close(run(x, debug=True), plain(x))


def test_a_forgotten_sync_is_a_race(device):
    with pytest.raises(DerivativeError, match="data race"):
        run(torch.randn(29, device=device, requires_grad=True), syncs=False).sum().backward()


@pytest.mark.parametrize(("size", "error"), [(3, RaceError), (2, IndexError)])
def test_no_block_waits_for_one_that_has_ended(size, error, device):
    @simt.jit
    def kernel(x):
        x[simt.blockIdx.x] = 1
        for _ in range(1 + simt.blockIdx.x % 2):
            simt.cg.this_grid().sync()

    with pytest.raises(error):
        kernel[3, 1](torch.zeros(size, device=device))
        simt.synchronize()


def test_a_grid_that_cannot_be_resident(gpu):
    x = torch.zeros(8, device=gpu)
    with pytest.raises(LaunchError, match=r"holds at most [\d,]+ of them"):
        simt.jit(diffuse)[10**5, 256](x, x.clone(), 1, True)
