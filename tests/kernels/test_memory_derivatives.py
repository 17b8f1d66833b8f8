import math

import pytest
import torch
from support.kernels import check_derivatives, doubles, writing

from refluent import simt


def test_squaring_in_place_leaves_other_elements_their_gradient(device):
    @simt.jit
    def kernel(x):
        i = simt.grid(1)
        x[i] = x[i] * x[i]

    def run(x):
        kernel.forall(4)(x)
        return x

    check_derivatives(run, lambda x: (x[:4] ** 2, x[4:]), doubles(7), device=device)


def test_one_tensor_as_input_and_output(device):
    @simt.jit
    def kernel(x, y):
        i = simt.grid(1)
        y[i] = math.sin(x[i])
        y[i] = y[i] * x[i]

    def run(x):
        kernel.forall(5)(x[:], x)
        return x

    check_derivatives(run, lambda x: x.sin() ** 2, doubles(5), device=device)


def test_an_element_stored_twice_or_by_many_threads(device):
    @simt.jit
    def kernel(x, y):
        i = simt.grid(1)
        y[i] = math.exp(x[i])
        if i % 2:
            y[i] = x[i] ** 3
        y[-1] = x[0] * x[1]

    def reference(x):
        return torch.where(torch.arange(600) % 2 == 1, x**3, x.exp()), x[0] * x[1]

    check_derivatives(writing(kernel.forall(600), 601), reference, doubles(600), device=device)


def test_grid_index_repeats_in_a_block_with_two_axes(device):
    @simt.jit
    def kernel(x, y):
        i = simt.grid(1)
        y[i] = x[i] * x[i]

    check_derivatives(writing(kernel[2, (4, 8)]), torch.square, doubles(8), device=device)


def test_repeated_gather_indices(device):
    @simt.jit
    def kernel(table, index, y):
        i = simt.grid(1)
        y[i] = table[index[i]] * table[index[i] - 1]

    index = torch.randint(5, (40_000,), dtype=torch.int32)
    run = writing(kernel.forall(40_000), 40_000)
    check_derivatives(
        run, lambda t, k: t[k] * t[k - 1], doubles(5), index, device=device, smooth=False
    )


def test_a_stencil_on_a_strided_and_an_expanded_tensor(device):
    @simt.jit
    def kernel(u, c, y):
        i, j = simt.grid(2)
        if 0 < i < u.shape[0] - 1 and 0 < j < u.shape[1] - 1:
            y[i, j] = c[i, j] * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] * u[i, j + 1])

    def run(u, c, y):
        kernel.forall((6, 9))(u.T[::2], c.expand(6, 9), y.T)
        return y.T

    def reference(u, c, y):
        u, y = u.T[::2], y.T
        y[1:-1, 1:-1] = c[1:-1] * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] * u[1:-1, 2:])
        return y

    check_derivatives(run, reference, doubles(9, 12), doubles(9), doubles(9, 6), device=device)


@pytest.mark.parametrize(("name", "reduction"), [("add", "sum"), ("max", "amax"), ("min", "amin")])
def test_atomics(device, name, reduction):
    update = getattr(simt.atomic, name)

    @simt.jit
    def kernel(x, index, y):
        i = simt.grid(1)
        update(y, index[i], x[i] * x[i] * x[i])

    def run(x, index, y):
        kernel.forall(300)(x, index, y)
        return y

    def reference(x, index, y):
        return y.scatter_reduce(0, index, x**3, reduction)

    y = torch.tensor([0.1, 5, -5, 0.2, 0.3], dtype=torch.float64)
    check_derivatives(run, reference, doubles(300), torch.randint(4, (300,)), y, device=device)


def test_threads_that_tie_for_a_maximum_count_once(device):
    @simt.jit
    def kernel(x, y):
        simt.atomic.max(y, 0, x[simt.grid(1) % 3] + 2)

    check_derivatives(
        writing(kernel.forall(900), 1), lambda x: x.max() + 2, doubles(3), device=device
    )


def test_a_slot_taken_from_an_atomic_counter(device):
    @simt.jit
    def compact(x, repeats, count, source, y):
        i = simt.grid(1)
        for k in range(repeats[i]):
            slot = simt.atomic.add(count, 0, 1)
            source[slot], y[slot] = i * 100 + k, x[i] ** 2 * (k + 1)

    def run(x, repeats):
        total = int(repeats.sum())
        source, y = repeats.new_empty(total), x.new_empty(total)
        compact.forall(700)(x, repeats, repeats.new_zeros(1), source, y)
        return y[source.argsort()]

    def reference(x, repeats):
        return [x[i] ** 2 * torch.arange(1, n + 1) for i, n in enumerate(repeats.tolist())]

    repeats = torch.randint(3, (700,))
    repeats[5] = 40
    check_derivatives(run, reference, doubles(700), repeats, device=device, smooth=False)


def test_a_rule_for_each_of_several_outputs_with_one_unused(device):
    @simt.jit
    def kernel(x, a, b, signs):
        i = simt.grid(1)
        a[i], b[i], signs[i] = math.exp(x[i]), math.sqrt(x[i]), x[i] > 0

    def run(x):
        a, b, signs = torch.empty_like(x), torch.empty_like(x), torch.empty_like(x, dtype=bool)
        kernel.forall(6)(x, a, b, signs)
        return a * signs

    check_derivatives(run, lambda x: x.exp() * (x > 0), doubles(6), device=device)


@pytest.mark.parametrize(("blocks", "threads"), [(2, 4), (3, 3), (4, 4), (7, 1)])
def test_a_stencil_whose_grid_may_not_cover_its_input(device, blocks, threads):
    @simt.jit
    def kernel(x, y):
        i = simt.grid(1)
        if i < x.shape[1] - 2:
            y[i] = x[0, i] * x[0, i + 2] + x[2, i + 1] * (x[0, i - 1] if i > 0 else 1)

    def reference(x):
        before = torch.cat([x.new_ones(1), x[0, :8]])
        return (x[0, :-2] * x[0, 2:] + x[2, 1:-1] * before) * (torch.arange(9) < blocks * threads)

    check_derivatives(writing(kernel[blocks, threads], 9), reference, doubles(3, 11), device=device)


def test_offsets_past_two_to_the_31(device):
    @simt.jit
    def fill(big):
        i = simt.grid(1)
        big[-1 - i] = i + 1

    @simt.jit
    def kernel(big, w, y):
        i = simt.grid(1)
        y[i] = big[big.size - 1 - i] * w[i]

    big = torch.empty(2**31 + 16, dtype=torch.uint8, device=device)  # Only its end is touched.
    w = torch.ones(4, device=device, requires_grad=True)
    y = torch.empty_like(w)
    fill.forall(4)(big)
    kernel.forall(4)(big, w, y)
    assert big[-4:].tolist() == [4, 3, 2, 1]
    assert torch.autograd.grad(y.sum(), w)[0].tolist() == [1, 2, 3, 4]


def test_the_race_check_past_two_to_the_31(gpu):
    @simt.jit
    def kernel(big, w, y):
        i = simt.grid(1)
        big[-1 - i] = i + 1
        y[i] = big[big.size - 1 - i] * w[i]

    big = torch.empty(2**31 + 16, dtype=torch.uint8, device=gpu)
    w = torch.ones(4, device=gpu, requires_grad=True)
    y = torch.empty_like(w)
    kernel.forall(4)(big, w, y)
    assert torch.autograd.grad(y.sum(), w)[0].tolist() == [1, 2, 3, 4]


def test_more_threads_than_two_to_the_31(gpu):
    @simt.jit
    def kernel(y):
        y[simt.grid(1)] = simt.grid(1) >> 28

    y = torch.empty(2**31 + 5, dtype=torch.uint8, device=gpu)
    kernel.forall(len(y))(y)
    assert y[-6:].tolist() == [7, 8, 8, 8, 8, 8]


def test_a_shape_with_more_blocks_along_one_axis_than_a_gpu_takes(device):
    @simt.jit
    def kernel(x, y):
        i, j = simt.grid(2)
        y[i, j] = x[i, j] * x[i, 0]

    x = torch.rand(2_200_000, 2, device=device, requires_grad=True)
    y = writing(kernel.forall(x.shape))(x)
    expected = x * x[:, :1]
    torch.testing.assert_close(*((z, torch.autograd.grad(z.sum(), x)) for z in (y, expected)))


def test_a_debug_launch_keeps_a_tensors_strides(device):
    @simt.jit(debug=True)
    def kernel(x, y):
        i, j = simt.grid(2)
        y[i, j] = 2 * x[i, j]

    x, buffer = torch.rand(6, 5, device=device)[::2, 1:], torch.zeros(4, 7, device=device)
    kernel.forall(x.shape)(x, buffer.T[1::2])
    assert torch.equal(buffer.T[1::2], 2 * x) and not buffer.T[::2].any()
