"""Small forms of the kernels in which random testing found a fault."""

import math

import pytest
import torch
from support.kernels import check_derivatives, doubles, writing

from refluent import simt
from refluent.compiler.errors import DerivativeError


def test_a_while_loop_that_reads_one_element_again_is_no_spin_wait(device):
    @simt.jit
    def powers(x, y):
        t = simt.threadIdx.x
        tile, count = simt.shared.array(4, simt.float64), simt.shared.array(1, simt.int32)
        tile[t], count[0] = x[t], 3
        simt.syncthreads()
        k = 0
        while k < count[0]:
            y[t] += tile[0] * tile[k]
            k += 1

    run = writing(powers[1, 4])
    check_derivatives(run, lambda x: (x[0] * x[:3].sum()).expand(4), doubles(4), device=device)


def test_a_spin_wait_is_still_refused():
    @simt.jit
    def relay(x, ready, y):
        i = simt.grid(1)
        tries = 0
        while ready[i] == 0:
            tries += 1
        y[i + 1] = y[i] * x[i] + tries
        ready[i + 1] = 1

    x, y = doubles(1).requires_grad_(), doubles(2)
    relay[1, 1](x, torch.tensor([1, 0]), y)
    with pytest.raises(DerivativeError, match="no barrier"):
        y.sum().backward()


def test_taking_a_slot_does_not_make_later_reads_unordered(device):
    @simt.jit
    def compact(x, counter, y):
        t = simt.threadIdx.x
        tile = simt.shared.array(4, simt.float64)
        tile[t] = x[t]
        simt.syncthreads()
        slot = simt.atomic.add(counter, 0, 1)
        y[slot] = math.sin(tile[3 - t])

    def run(x):
        y = torch.empty_like(x)
        compact[1, 4](x, torch.zeros(1, dtype=torch.int32, device=device), y)
        return y.sort().values

    check_derivatives(run, lambda x: x.sin().sort().values, doubles(4), device=device)
