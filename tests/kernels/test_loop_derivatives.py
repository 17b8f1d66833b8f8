import math

import pytest
import torch
from support.kernels import check_derivatives, doubles, elementwise, writing

from refluent import simt


def by_rows(kernel, rows):
    return writing(kernel.forall(rows), rows)


def test_a_sum_used_nonlinearly_and_a_value_from_before_the_loop(device):
    @simt.jit
    def kernel(x, lengths, y):
        i = simt.grid(1)
        before, total = math.exp(x[i, 0]), 0
        for j in range(lengths[i]):
            total += x[i, j] * before
        y[i] = math.sin(total) * before

    def reference(x, lengths):
        total = (x * (torch.arange(6) < lengths[:, None])).sum(1) * x[:, 0].exp()
        return total.sin() * x[:, 0].exp()

    lengths = torch.tensor([0, 6, 1, 4, 3])
    check_derivatives(by_rows(kernel, 5), reference, doubles(5, 6), lengths, device=device)


def test_a_carried_product_through_zeros(device):
    @simt.jit
    def kernel(x, y):
        i = simt.grid(1)
        product = 1.0
        for value in x[i]:
            product *= value
        y[i] = product

    x = doubles(3, 9)
    x[1, 4] = x[2, 0] = x[2, 8] = 0
    check_derivatives(by_rows(kernel, 3), lambda x: x.prod(1), x, device=device)


def test_nested_loops_whose_lengths_are_data(device, summing):
    def nest(x, lengths, i, tanh):
        state = x[i, 0]
        for j in range(lengths[i]):
            inner = x[i, j]
            for k in range(j, -1, -2):
                inner = tanh(inner * x[i, k] + state)
            state = state * inner + 0.5
        return state

    device_nest = simt.jit(nest)

    @simt.jit
    def kernel(x, lengths, y):
        i = simt.grid(1)
        y[i] = device_nest(x, lengths, i, math.tanh)

    def reference(x, lengths):
        return [nest(x, lengths, i, torch.tanh) for i in range(4)]

    lengths = torch.tensor([7, 0, 3, 5])
    check_derivatives(by_rows(kernel, 4), reference, doubles(4, 7), lengths, device=device)


def test_newtons_method_in_a_while_loop(device):
    def root(a):
        x = a + 1
        while abs(x * x - a) > 1e-14 * a:
            x = 0.5 * (x + a / x)
        return x

    a = torch.tensor([0.01, 2, 9, 1e4], dtype=torch.float64)
    check_derivatives(elementwise(root), torch.sqrt, a, device=device)


def test_a_running_maximum_with_continue(device):
    @simt.jit
    def kernel(x, y):
        i = simt.grid(1)
        best = -math.inf
        for j in range(x.shape[1]):
            if j % 3 == 1 or x[i, j] <= best:
                continue
            best = x[i, j]
        y[i] = best * best

    def reference(x):
        return x[:, torch.arange(10) % 3 != 1].amax(1) ** 2

    check_derivatives(by_rows(kernel, 4), reference, doubles(4, 10), device=device)


def test_compositing_with_break(device, summing):
    @simt.jit
    def kernel(alpha, colour, y):
        i = simt.grid(1)
        through, seen = 1.0, 0.0
        for k in range(alpha.shape[0]):
            if through < 0.05:
                break
            seen += through * alpha[k, i] * colour[k, i]
            through *= 1 - alpha[k, i]
        y[i] = seen

    def reference(alpha, colour):
        through = torch.cat([torch.ones(1, 40), (1 - alpha).cumprod(0)[:-1]])
        return (through * alpha * colour * (through >= 0.05)).sum(0)

    alpha = doubles(12, 40, low=0, high=0.5)
    check_derivatives(by_rows(kernel, 40), reference, alpha, doubles(12, 40), device=device)


def test_a_return_from_inside_two_loops(device):
    def search(x):
        for _ in range(20):
            for _ in range(9):
                x = x * 1.1 + 0.01 * x * x
                if x > 3:
                    return x * x
        return x

    def reference(xs):
        return [search(x) for x in xs]

    x = torch.tensor([-0.001, 0.1, 2.9, 0.7], dtype=torch.float64)
    check_derivatives(elementwise(search), reference, x, device=device, smooth=False)


def test_a_hundred_thousand_steps(device):
    @simt.jit
    def kernel(x, steps, y):
        i = simt.grid(1)
        value, step = x[i], 0
        while step < steps[i]:
            value = value / (1 + 1e-5 * value)
            step += 1
        y[i] = value

    def run(x, steps):
        return writing(kernel[1, 3])(x, steps)

    x, steps = doubles(3, low=0.5, high=2), torch.tensor([100_000, 7, 60_000])
    check_derivatives(
        run, lambda x, n: x / (1 + 1e-5 * n.double() * x), x, steps, device=device, smooth=False
    )


def test_more_tape_than_one_wave_holds(device):
    def shrink(value):
        for _ in range(3000):
            value = value / (1 + 1e-3 * value)
        return value

    x = doubles(2000 if device.type == "cpu" else 100_000, low=0.5, high=2)
    check_derivatives(
        elementwise(shrink), lambda x: x / (1 + 3 * x), x, device=device, smooth=False
    )


def test_a_local_array_overwritten_in_a_loop(device):
    @simt.jit
    def kernel(x, order, y):
        i = simt.grid(1)
        ring = simt.local.array(3, simt.float64)
        for k in range(3):
            ring[k] = x[i, k]
        for k in order:
            ring[k] = math.sin(ring[k] * ring[k - 1]) + ring[k]
        y[i] = ring[0] * ring[1] + ring[2]

    def reference(x, order):
        ring = list(x.T)
        for k in order:
            ring[k] = (ring[k] * ring[k - 1]).sin() + ring[k]
        return ring[0] * ring[1] + ring[2]

    order = torch.tensor([0, 2, 2, 1, 0, 1, 1])
    check_derivatives(by_rows(kernel, 5), reference, doubles(5, 3), order, device=device)


def test_infinities_in_the_border_of_a_dynamic_programme(device):
    @simt.jit
    def kernel(cost, table):
        for i in range(1, table.shape[0]):
            for j in range(1, table.shape[1]):
                a, b, c = table[i - 1, j], table[i, j - 1], table[i - 1, j - 1]
                least = min(a, b, c)
                spread = math.exp(least - a) + math.exp(least - b) + math.exp(least - c)
                table[i, j] = cost[i - 1, j - 1] + least - math.log(spread)

    def run(cost):
        table = cost.new_full((5, 4), math.inf)
        table[0, 0] = 0
        kernel[1, 1](cost, table)
        return table[1:, 1:]

    def reference(cost):
        table = {(-1, -1): torch.zeros((), dtype=torch.float64)}
        for i in range(4):
            for j in range(3):
                near = [table[x] for x in ((i - 1, j), (i, j - 1), (i - 1, j - 1)) if x in table]
                table[i, j] = cost[i, j] - (-torch.stack(near)).logsumexp(0)
        return list(table.values())[1:]

    check_derivatives(run, reference, doubles(4, 3), device=device)


def test_a_pair_sum_with_a_ragged_last_block(device, summing):
    @simt.jit
    def kernel(p, weight, y):
        i = simt.grid(1)
        if i < p.shape[1]:
            total = 0.0
            for j in range(p.shape[1]):
                if j != i:
                    total += weight * math.exp(-((p[0, i] - p[0, j]) ** 2) - p[1, i] * p[1, j])
            y[i] = total

    def reference(p, weight):
        terms = (-((p[0, :, None] - p[0]) ** 2) - p[1, :, None] * p[1]).exp()
        return weight * (terms.sum(1) - terms.diag())

    for n in (5, 150):
        run = writing(kernel[-(-n // 64), 64], n)
        check_derivatives(run, reference, doubles(2, n), doubles(), device=device)


def test_a_grid_stride_loop(device, summing):
    @simt.jit
    def kernel(x, w, y):
        for i in range(simt.grid(1), x.size, simt.gridsize(1)):
            for j in range(w.size):
                y[i] = y[i] * x[i] + w[j]

    def reference(x, w):
        return sum(w[j] * x ** (10 - j) for j in range(11))

    check_derivatives(writing(kernel[2, 32]), reference, doubles(150), doubles(11), device=device)


@pytest.mark.parametrize("shape", [(4, 1), (3, 2)])
def test_threads_that_do_not_exist_get_no_tape(shape, device, monkeypatch):
    @simt.jit
    def decay(x, steps, y):
        i, j = simt.grid(2)
        v = x[i, j]
        for _ in range(steps):
            v -= v * v / steps
        y[i, j] = v

    x = torch.rand(shape, dtype=torch.float64, device=device, requires_grad=True)
    y, steps, sizes, empty = torch.empty_like(x), 10**5, [], torch.empty
    decay.forall(shape)(x, steps, y)
    monkeypatch.setattr(torch, "empty", lambda *a, **k: sizes.append(x := empty(*a, **k)) or x)
    (gradient,) = torch.autograd.grad(y.sum(), x)
    assert {tape.shape[-1] for tape in sizes if tape.ndim == 4} == {x.numel()}
    torch.testing.assert_close(gradient, 1 / (1 + x) ** 2, rtol=1e-4, atol=0)
