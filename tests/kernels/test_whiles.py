"""`while` loops with and without a counter, against the same Python on float64 tensors."""

import pytest
import torch

from refluent import simt
from refluent.compiler.ir import FOREVER

ROWS, LENGTH = 9, 7  # So that some loops never start.


def halving(x, i):
    total, step = x[i, 0], 6
    while step > 0:
        if x[i, step] < 0.1:
            break
        total = total * x[i, step] + 1
        step //= 2
    return total * (step + 1)


def doubling(x, i):
    total, step, flip = x[i, 0], 1, False
    while step < 7:
        total = total * x[i, step] + flip
        step, flip = step + 1 if flip else step * 2, not flip
    return total * step


def upwards(x, i):
    total, j = x[i, 0], i
    while j < x.shape[1]:
        total = total * x[i, j] + 1
        j += 2
    return total * j


def downwards_to_zero(x, i):
    total, j = x[i, 0], x.shape[1] - 1 - i
    while j >= 0:
        total = total * x[i, j] + 1
        j -= 3
    return total * j


def by_a_computed_step(x, i):
    total, j = x[i, 0], x.shape[1]
    while i // 2 < j:
        j -= i % 3 + 1
        total = total * x[i, j] + 1
    return total * j


def up_to_and_including(x, i):
    total, j = x[i, 0], 2
    while j <= min(i, x.shape[1] - 1):
        total = total * x[i, j]
        j += 1
    return total * j


def until_small(x, i):
    through, j = x[i, 0], 0
    while j < x.shape[1] and through * x[i, j] > 0.02:
        through = through * x[i, j]
        j += 1
    return through * j


def with_the_limit_second(x, i):
    total, j = x[i, 0], 0
    while total < 1.5 and j < 4:
        total = total + total * x[i, j]
        j += 1
    return total * j


def with_work_before_the_exit(x, i):
    total, j = x[i, 0], i
    while True:
        total = total * x[i, j % LENGTH] + j
        if j >= 5:
            break
        j += 2
    return total * j


def with_jumps_and_an_else(x, i):
    total, j = x[i, 0], 0
    while j < i % LENGTH:
        if x[i, j] > 0.9:
            return total * total
        if x[i, j] < 0.1:
            break
        if j == 1:
            j += 1
            continue
        total = total * x[i, j]
        j += 1
    else:
        total = total * x[i, j]
    return total * (j + 1)


def nested(x, i):
    total, a = x[i, 0], 0
    while a < i:
        b = a
        while b < x.shape[1]:
            total = total * x[a, b] + 1
            b += 3
        a += 1
    return total


def by_unequal_steps(x, i):
    total, j = x[i, 0], 0
    while j < x.shape[1]:
        total = total * x[i, j]
        j += 1 if x[i, j] > 0.5 else 2
    return total * j


def sometimes_standing_still(x, i):
    total, j = x[i, 0], 0
    while j < 3:
        total = total + x[i, j] * x[i, j] + 0.5
        if total > 2:
            j += 1
    return total


def by_a_growing_step(x, i):
    total, j, step = x[i, 0], 0, 1
    while j < x.shape[1]:
        total = total * x[i, j]
        j += step
        step += 1
    return total * j


def towards_a_moving_limit(x, i):
    total, j, end = x[i, 0], 0, x.shape[1]
    while j < end:
        total = total * x[i, j]
        j, end = j + 1, end - 1
    return total * j


def away_from_the_limit(x, i):
    total, j = x[i, 0], 5
    while j < 6:
        total = total * x[i, j]
        j -= 1
        if j < i % 3:
            break
    return total * j


def with_a_second_reason_to_go_on(x, i):
    total, j = x[i, 0], 0
    while j < 2 or total < 3:
        total = total + x[i, j % LENGTH] ** 2 + 0.3
        j += 1
    return total * j


COUNTED = (
    doubling,
    upwards,
    downwards_to_zero,
    by_a_computed_step,
    up_to_and_including,
    until_small,
    with_the_limit_second,
    with_work_before_the_exit,
    with_jumps_and_an_else,
    nested,
)
UNCOUNTED = (
    halving,
    by_unequal_steps,
    sometimes_standing_still,
    by_a_growing_step,
    towards_a_moving_limit,
    away_from_the_limit,
    with_a_second_reason_to_go_on,
)


def kernel_of(function):
    @simt.jit
    def kernel(x, y):
        i = simt.grid(1)
        y[i] = function(x, i)

    return kernel


def is_counted(kernel, *arguments):
    return f"loop {FOREVER.value}" not in kernel.compile(*arguments).ir


@pytest.mark.parametrize("function", COUNTED + UNCOUNTED)
def test_values_and_gradients_are_pythons(function, device):
    x = torch.rand(ROWS, LENGTH, generator=torch.Generator().manual_seed(1)).double()
    x.requires_grad_()
    expected = torch.stack([function(x, i) for i in range(ROWS)])
    kernel, y = kernel_of(function), torch.empty_like(expected, device=device)
    kernel.forall(ROWS)(x.to(device), y)
    found, wanted = ((z, *torch.autograd.grad(z.sum(), x)) for z in (y.cpu(), expected))
    torch.testing.assert_close(found, wanted)
    assert is_counted(kernel, x, expected) == (function in COUNTED)


@simt.jit
def count_rounds(ends, rounds):
    i = simt.grid(1)
    j = ends[i, 0]
    while j < ends[i, 1]:
        rounds[i] += 1
        if j == ends[i, 0] + 9:
            break
        j += 1


def test_limits_from_memory_may_be_any_distance_apart(device):
    least, most = -(2**63), 2**63 - 1
    pairs = [(2, 5), (5, 2), (least, most), (most, least), (-1, most), (1, least), (most - 2, most)]
    ends = torch.tensor(pairs, device=device)
    rounds = torch.zeros_like(ends[:, 0])
    count_rounds.forall(len(pairs))(ends, rounds)
    assert rounds.tolist() == [min(10, max(0, end - start)) for start, end in pairs]
    assert is_counted(count_rounds, ends.cpu(), rounds.cpu())


def test_a_step_that_may_be_zero_is_not_divided_by(device):
    @simt.jit
    def kernel(x, step):
        j = 0
        while j < 8 and x[0] + step == 0:
            j += step
        x[0] = j

    x = torch.ones(1, dtype=torch.int64, device=device)
    kernel[1, 1](x, 0)
    assert x.item() == 0


def test_a_spin_with_a_limit_on_its_tries_stays_a_while():
    @simt.jit
    def kernel(lock):
        tries = 0
        while tries < 10**9 and simt.atomic.compare_and_swap(lock, 0, 1) != 0:
            tries += 1
        simt.atomic.exch(lock, 0, 0)

    assert not is_counted(kernel, torch.zeros(1, dtype=torch.int32))


def test_a_grid_stride_written_with_while_is_counted():
    @simt.jit
    def kernel(x, y):
        i = simt.grid(1)
        while i < x.size:
            y[i] = x[i] * x[i]
            i += simt.blockDim.x * simt.gridDim.x

    x, y = torch.rand(5000, requires_grad=True), torch.empty(5000)
    kernel[3, 64](x, y)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], 2 * x)
    assert is_counted(kernel, x, y)


@pytest.mark.parametrize("divisor", [0, 3])
def test_a_step_may_divide_under_a_guard(divisor, device):
    @simt.jit
    def kernel(x, m):
        j = 0
        while j < x.size:
            if m < 1:
                break
            x[j] = 1
            j += x.size // m + 1

    x = torch.zeros(9, device=device)
    kernel[1, 1](x, divisor)
    assert x.nonzero().flatten().tolist() == ([0, 4, 8] if divisor else [])


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_products_of_segments_whose_ends_are_loaded(dtype, device, summing):
    @simt.jit
    def kernel(x, ends, y):
        i = simt.grid(1)
        total, j = 1.0, ends[i]
        while j < ends[i + 1]:
            total *= x[j]
            j += 1
        y[i] = total

    lengths = torch.randint(6, (70,))
    ends = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).to(dtype)
    x = torch.rand(int(ends[-1]), dtype=torch.float64, requires_grad=True)
    expected = torch.stack([part.prod() for part in x.split(lengths.tolist())])
    y = torch.empty_like(expected, device=device)
    kernel.forall(70)(x.to(device), ends.to(device), y)
    found, wanted = ((z, *torch.autograd.grad(z.sum(), x)) for z in (y.cpu(), expected))
    torch.testing.assert_close(found, wanted)
    assert is_counted(kernel, x, ends, expected)
