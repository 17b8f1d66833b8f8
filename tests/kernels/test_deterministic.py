"""In deterministic mode a GPU's atomic sums are exact, and so the same in any order."""

import math
from fractions import Fraction

import pytest
import torch

from refluent import simt
from refluent.simt import privatisation


@pytest.fixture(autouse=True)
def deterministic(monkeypatch):
    monkeypatch.setattr(privatisation, "takes_copies", lambda target: True)  # As on a GPU.
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_sums_of_any_magnitudes(dtype, device):
    @simt.jit
    def deposit(x, places, totals):
        i = simt.grid(1)
        simt.atomic.add(totals, places[i], x[i])

    info = torch.finfo(dtype)
    x = torch.randn(6, 300, dtype=dtype)
    x *= torch.tensor([1, info.tiny / 64, info.max / 1024, 1, 1, 1], dtype=dtype)[:, None]
    x[3, :2] = torch.tensor([1e30, -1e30], dtype=dtype)
    x[4, 7], x[5, 7], x[5, 9] = math.inf, math.inf, -math.inf
    expected = [float(sum(map(Fraction, row))) for row in x[:4].tolist()] + [math.inf, math.nan]
    places, found = torch.arange(6).repeat_interleave(300), []
    for order in (torch.randperm(1800) for _ in range(2)):
        found.append(torch.zeros(6, 2, dtype=dtype, device=device)[:, 0])
        deposit.forall(1800)(x.flatten()[order].to(device), places[order].to(device), found[-1])
    torch.testing.assert_close(*found, rtol=0, atol=0, equal_nan=True)
    expected = torch.tensor(expected, dtype=dtype, device=device)
    torch.testing.assert_close(found[0], expected, rtol=64 * info.eps, atol=0, equal_nan=True)


@pytest.mark.parametrize("size", [0, 7, 1000])
def test_a_gradient_through_shared_memory_repeats_to_the_bit(size, device):
    @simt.jit
    def look_up(table, index, y):
        tile = simt.shared.array(size, table.dtype)
        if simt.threadIdx.x < 7:
            tile[simt.threadIdx.x] = table[simt.threadIdx.x] ** 2
        simt.syncthreads()
        y[simt.grid(1)] = tile[index[simt.grid(1)]]

    table = torch.randn(7, device=device, requires_grad=True)
    index, dy = torch.randint(7, (64, 128), device=device), torch.randn(64, 128, device=device)
    found = []
    for order in (torch.randperm(128) for _ in range(3)):
        y = torch.empty(index.numel(), device=device)
        look_up[64, 128, 0, 28 * (not size)](table, index[:, order].flatten(), y)
        found += torch.autograd.grad(y, table, dy[:, order].flatten())
    assert all(torch.equal(found[0], x) for x in found)
    expected = torch.autograd.grad((table.double() ** 2)[index], table, dy.double())[0]
    torch.testing.assert_close(found[0], expected)


def test_a_result_that_depends_on_the_order_raises(gpu):
    @simt.jit
    def queue(count, slots):
        slots[simt.grid(1)] = simt.atomic.add(count, 0, 1.0)

    with pytest.raises(RuntimeError, match="does not have a deterministic implementation"):
        queue.forall(64)(torch.zeros(1, device=gpu), torch.empty(64, device=gpu))
