"""A GPU may cut a launch's blocks smaller, or run them in another order."""

from unittest import mock

import pytest
import torch

from refluent import DerivativeError, simt
from refluent.simt import plan
from refluent.simt.geometry import Geometry, balanced


@pytest.mark.parametrize(
    ("grid", "block", "expected"),
    [
        ((128, 1, 1), (256, 1, 1), (256, 1, 1)),
        ((133, 1, 1), (256, 1, 1), (128, 1, 1)),
        ((5000, 1, 1), (256, 1, 1), (256, 1, 1)),
        ((60, 1, 1), (1024, 1, 1), (512, 1, 1)),
        ((2, 3, 1), (32, 32, 1), (32, 4, 1)),
        ((2, 1, 1), (256, 2, 1), (64, 2, 1)),
        ((2, 1, 1), (99, 3, 1), (99, 3, 1)),
        ((0, 1, 1), (256, 1, 1), (256, 1, 1)),
    ],
)
def test_blocks_shrink_only_while_that_spreads_them_better(grid, block, expected):
    asked = Geometry(grid, block, 0)
    chosen = balanced(asked, processors=132)
    assert (chosen.block, chosen.extents) == (expected, asked.extents)


def test_a_kernel_that_looks_at_its_block_gets_the_one_it_asked_for(device):
    @simt.jit
    def kernel(y):
        for k in range(y.shape[1]):
            y[simt.grid(1), k] = simt.threadIdx.x

    y = torch.empty(1024, 2, dtype=torch.int64, device=device)
    kernel[2, 512](y)
    assert y[:, 1].tolist() == [*range(512)] * 2


@pytest.mark.parametrize("grid", [(3, 70, 2), (5, 32, 1), (1, 33, 1), (7, 1, 3)])
def test_every_block_of_a_product_runs_once(device, summing, grid):
    @simt.jit
    def kernel(a, b, y):
        j, i, batch = simt.grid(3)
        for k in range(a.shape[1]):
            simt.atomic.add(y, (batch, i, j), a[i, k] * b[k, j])

    width, height, batches = 4 * grid[0], 2 * grid[1], grid[2]
    a, b = (torch.randint(9, x, device=device).float() for x in ((height, 5), (5, width)))
    y = a.new_zeros(batches, height, width)
    kernel[grid, (4, 2)](a, b, y)
    assert torch.equal(y, (a @ b).expand_as(y))


def test_smaller_blocks_hide_no_race(device):
    @simt.jit
    def kernel(x, y):
        i, j = simt.grid(2)
        total = 0.0
        for k in range(x.shape[0]):
            total += x[k, j, i]
        y[i] += total

    x, y = torch.ones(9, 4, 128, device=device, requires_grad=True), torch.zeros(128, device=device)
    with pytest.raises(DerivativeError, match="data race"):
        kernel[(1, 2), (128, 2)](x, y)
        y.sum().backward()


def test_lanes_run_along_points_and_not_along_the_levels_of_a_table():
    @simt.jit
    def encode(x, table, scales, y):
        level, i = simt.grid(2)
        slot = int(x[i] * scales[level] * scales[-1 - level])
        y[level, i] = table[level, slot, 0], table[level, slot, 1]

    x, table, y = torch.rand(300), torch.randn(4, 9, 2), torch.empty(4, 300, 2)
    with mock.patch.object(plan, "resolve", wraps=plan.resolve) as resolve:
        encode.forall((4, 300))(x, table, torch.full((4,), 3.0), y)
    assert resolve.call_args.args[1] == (1, 0, 2)
    assert torch.equal(y, table[:, (x * 3 * 3).long()])
