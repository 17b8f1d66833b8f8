"""A gang's adds to one row, which are summed over its lanes together."""

import math

import pytest
import torch
from support.cpu_toolchains import every_toolchain, use_toolchain

from refluent import simt
from refluent.backends.cpu import kernel_printer


def layer(width):
    @simt.jit
    def kernel(x, weights, counts, y):
        i = simt.grid(1)
        if i < y.size and counts[i] >= 0:
            mine, total = simt.local.array(width, x.dtype), 0.0
            for d in range(width):
                mine[d] = x[i, d]
            for j in range(weights.shape[0]):
                if j < counts[i]:
                    score = 0.0
                    for d in range(width):
                        score += mine[d] * weights[j, d]
                    total += math.tanh(score)
            y[i] = total

    return kernel


@pytest.fixture
def printed(monkeypatch):
    found, join = [], kernel_printer._KernelPrinter.add_sums

    def spy(printer, op, *others):
        found.append(op.name)
        join(printer, op, *others)

    monkeypatch.setattr(kernel_printer._KernelPrinter, "add_sums", spy)
    return found


def check_layer(width, n, idle_value):
    generator = torch.Generator().manual_seed(width)
    x, weights, seed = (torch.randn(x, generator=generator) for x in ((n, width), (9, width), n))
    counts = torch.randint(-1, 12, (n,), generator=generator)
    is_used = counts[:, None] > torch.arange(9)

    exact = weights.double().requires_grad_()
    ((x.double() @ exact.T).tanh() * is_used).sum(1).backward(seed.double())

    x[counts <= 0] = idle_value
    y = torch.zeros(n)
    layer(width)[math.ceil(n / 20), 20](x, weights.requires_grad_(), counts, y)
    y.backward(seed)
    torch.testing.assert_close(weights.grad.double(), exact.grad, rtol=1e-4, atol=1e-4)


@every_toolchain
@pytest.mark.parametrize("width", [14, 16])
def test_lanes_that_skip_an_outer_product_add_nothing(width, toolchain_name, monkeypatch):
    use_toolchain(monkeypatch, toolchain_name)
    for idle_value in (1e30, math.inf, math.nan):
        check_layer(width, 77, idle_value)


def test_a_lasting_vector_is_transposed_before_the_loop(printed):
    check_layer(24, 77, 0.0)
    assert set(printed) == {"add_products", "add_sums"}
