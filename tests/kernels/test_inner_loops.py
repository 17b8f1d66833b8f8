"""Loops over a short last axis, and sums that a kernel keeps in memory."""

import math

import pytest
import torch
from support.kernels import check_derivatives, doubles, writing

from refluent import simt


def attend(q, k, v, y):
    i = simt.grid(1)
    if i < y.shape[0]:
        total = 0.0
        for j in range(k.shape[0]):
            score = 0.0
            for d in range(q.shape[1]):
                score += q[i, d] * k[j, d]
            if j != i:
                total += math.exp(score)
                for d in range(y.shape[1]):
                    y[i, d] += math.exp(score) * v[j, d]
        for d in range(y.shape[1]):
            y[i, d] /= total


def attend_in_pytorch(q, k, v):
    own = torch.eye(len(q), len(k), dtype=torch.bool)
    return (q @ k.T).masked_fill(own, -math.inf).softmax(1) @ v


def test_one_kernel_takes_any_widths_in_turn(device, summing):
    kernel = simt.jit(attend)
    for keys, values in ((3, 2), (0, 2), (9, 1), (33, 2), (3, 2)):
        inputs = doubles(70, keys), doubles(20, keys), doubles(20, values)
        run = writing(kernel[2, 64], (70, values))
        check_derivatives(run, attend_in_pytorch, *inputs, device=device, smooth=keys == 3)


def test_a_width_that_is_too_small_is_an_error(device):
    q, k, v, y = (torch.ones(4, width, device=device) for width in (3, 2, 2, 2))
    with pytest.raises(IndexError, match=r"index 2 .* of k,"):
        simt.jit(attend)[1, 4](q, k, v, y)
        simt.synchronize()


@simt.jit
def compound(rates, limits, y):
    i = simt.grid(1)
    for t in range(rates.size):
        if t < limits[i]:
            y[i] *= 1 + rates[t] * y[i]


def test_an_element_keeps_its_value_and_history_until_a_loop_updates_it(device):
    def run(rates, limits, y):
        compound.forall(len(limits))(rates, limits, y)
        return y

    def reference(rates, limits, y):
        for t, rate in enumerate(rates):
            y = torch.where(t < limits[: len(y)], y * (1 + rate * y), y)
        return y

    limits = torch.tensor([0, 3, 9, 1, 0, 0])  # The last threads have no element, and need none.
    check_derivatives(run, reference, doubles(5) / 4, limits, doubles(4), device=device)


def test_updating_an_element_that_does_not_exist_is_an_error(device):
    rates, y = torch.ones(5, device=device), torch.ones(4, device=device)
    with pytest.raises(IndexError, match=r"index 4 .* of y,"):
        compound.forall(5)(rates, torch.ones(5, dtype=torch.int64, device=device), y)
        simt.synchronize()


def test_an_update_that_other_threads_read_stays_in_memory(device):
    @simt.jit
    def kernel(y):
        i = simt.grid(1)
        for _ in range(y.size):
            left = y[i - 1] if i > 0 else 1.0
            simt.syncthreads()
            y[i] += left
            simt.syncthreads()

    y = torch.zeros(4, device=device)
    kernel[1, 4](y)
    assert y.tolist() == [4, 6, 4, 1]
