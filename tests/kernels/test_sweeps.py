"""What makes the reverse of a loop lean: branches, projections, outer and plain products."""

import math
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.kernels import FEW_CHECKPOINTS, check_derivatives, doubles, writing

from refluent import backends, simt
from refluent.compiler import pipeline
from refluent.compiler.analysis.flow import nested
from refluent.compiler.capabilities import GPU
from refluent.compiler.derivatives import overwriting
from refluent.compiler.pipeline import arrange_accesses
from refluent.simt import differentiation, privatisation, taping


def attention(width):
    @simt.jit
    def attend(q, k, v, y):
        i = simt.grid(1)
        if i >= q.shape[0]:
            return
        total, most, weight = simt.local.array(width, q.dtype), -math.inf, 0.0
        total[:] = 0
        for j in range(k.shape[0]):
            score = 0.0
            for d in range(width):
                score += q[i, d] * k[j, d]
            if j <= i:
                higher = max(most, score)
                old, new = math.exp(most - higher), math.exp(score - higher)
                for d in range(width):
                    total[d] = total[d] * old + new * v[j, d]
                most, weight = higher, weight * old + new
        for d in range(width):
            y[i, d] = total[d] / weight

    return writing(attend[1, 64])


def attended(q, k, v):
    is_hidden = torch.arange(len(k)) > torch.arange(len(q))[:, None]
    return (q @ k.T).masked_fill(is_hidden.to(q.device), -math.inf).softmax(1) @ v


@pytest.mark.usefixtures("summing")
def test_causal_attention_tapes_no_vector_and_sums_as_a_matrix_product(device, gradients):
    inputs = doubles(45, 9), doubles(13, 9), doubles(13, 9)
    check_derivatives(attention(9), attended, *inputs, device=device, smooth=False)
    assert sum(x.name == "<tape>" for x in gradients[0].arrays()) <= 3
    assert "factors" in [x.name for x in arrange_accesses(gradients[0], GPU).arrays()]


@pytest.mark.parametrize("spans", [False, True])
@pytest.mark.parametrize("width", [9, 70])
def test_a_long_sum_is_taped_beside_the_state_that_it_feeds(
    width, spans, device, gradients, monkeypatch
):
    for name, value in FEW_CHECKPOINTS.items() if spans else ():
        monkeypatch.setattr(taping, name, value)

    @simt.jit
    def gate(q, k, y):
        i, state = simt.grid(1), 0.5
        for head in range(k.shape[0]):
            for j in range(min(20, k.shape[1])):
                if j != i:
                    score = 0.0
                    for d in range(width):
                        score += q[i, d] * k[head, j, d]
                    state = math.sin(state * score + 1)
        y[i] = state

    def gated(q, k):
        state = q.new_full((3,), 0.5)
        for scores in k @ q.T:
            for j, score in enumerate(scores):
                state = torch.where(
                    torch.arange(3).to(q.device) != j, (state * score + 1).sin(), state
                )
        return state

    run = writing(gate[1, 3], (3,))
    inputs = doubles(3, width) / 4, doubles(2, 5, width)
    check_derivatives(run, gated, *inputs, device=device, smooth=False)
    if width == 9:
        # The block that adds to the gradient of `k` does not sum its products with `q` again.
        (sweep,) = (
            block
            for op in gradients[0].body.walk()
            for block in op.blocks
            if any(x.name == "atomic" and x.array.name == "d_k" for x in block.ops)
        )
        assert sum(op.name == "fma" for op in sweep.walk()) < width


@pytest.mark.parametrize("reads_leftovers", [False, True])
def test_a_local_array_that_each_iteration_fills_is_filled_again(
    reads_leftovers, device, gradients
):
    @simt.jit
    def chunked(x, y):
        i, total = simt.grid(1), 0.0
        squares = simt.local.array(50, x.dtype)
        for start in range(0, x.shape[1], 50):
            count = min(50, x.shape[1] - start)
            for j in range(count):
                squares[j] = x[i, start + j] ** 2
            for j in range(50 if reads_leftovers else count):
                total += math.sin(squares[j])
        y[i] = total

    def whole(x):
        read = torch.cat([x, x[:, 7:50]], 1) if reads_leftovers else x
        return read.square().sin().sum(1)

    check_derivatives(writing(chunked[1, 2], (2,)), whole, doubles(2, 57), device=device)
    assert any(x.name == "<tape>" for x in gradients[0].arrays()) == reads_leftovers


def test_a_projected_loop_fills_its_local_arrays_again(device):
    @simt.jit
    def blend(x, y):
        i, total, row = simt.grid(1), np.arange(4) * x[0, 1], simt.local.array(50, x.dtype)
        for t in range(x.shape[0]):
            for j in range(3 - t % 3):
                row[j] = x[t, j] * (i + 1)
            new = 0.0
            for j in range(3 - t % 3):
                new += row[j] ** 2
            total = total * x[t, 0] + new
        y[i] = np.sum(np.sin(total * np.arange(1, 5)))

    def blended(x):
        total, scales = x.new_tensor([0, 1, 2, 3]) * x[0, 1], x.new_tensor([[1], [2]])
        for t, row in enumerate(x):
            total = total * row[0] + (row[: 3 - t % 3] * scales).square().sum(1, keepdim=True)
        return (total * x.new_tensor([1, 2, 3, 4])).sin().sum(1)

    check_derivatives(writing(blend[1, 2], (2,)), blended, doubles(5, 3), device=device)


def test_second_derivatives_of_projected_accumulators(device):
    check_derivatives(attention(4), attended, *(doubles(3, 4) for _ in range(3)), device=device)


def test_a_projection_ignores_an_infinity_that_has_no_cotangent(device):
    q, k, v = (doubles(5, 4).to(device) for _ in range(3))
    expected = torch.autograd.grad(attended(q.requires_grad_(), k, v)[:, 1:].sum(), q)
    v[2, 0] = math.inf
    torch.testing.assert_close(torch.autograd.grad(attention(4)(q, k, v)[:, 1:].sum(), q), expected)


def test_pairs_beyond_a_cut_off_add_nothing(device, gradients):
    @simt.jit
    def energy(x, partners, y):
        i, total = simt.grid(1), 0.0
        for s in range(partners.shape[1]):
            gap = x[i] - x[partners[i, s]]
            if gap * gap < 0.3:
                total += math.exp(gap)
        y[i] = total

    def reference(x, partners):
        gaps = x[:, None] - x[partners]
        return (gaps.exp() * (gaps**2 < 0.3)).sum(1)

    inputs = doubles(20), torch.randint(20, (20, 11))
    check_derivatives(writing(energy.forall(20)), reference, *inputs, device=device)
    loops = [
        around[-1] for op, around in nested(gradients[0].body) if around and op.name == "atomic"
    ]
    assert loops and all(op.name != "atomic" for x in loops for op in x.blocks[0].ops)


@pytest.mark.usefixtures("summing")
def test_a_product_of_zero_and_infinity_midway_loses_and_repeats_no_add(device):
    @simt.jit
    def distances(x, y):
        i, state = simt.grid(1), 1.0
        tally = simt.local.array(5, x.dtype)
        for s in range(5):
            tally[s] = x[i, 0] * s
        for j in range(x.shape[0]):
            a, b = x[i, 0] - x[j, 0], x[i, 1] - x[j, 1]
            length = math.sqrt(a * a + b * b)  # It is zero in one iteration of each thread.
            for _ in range(3):
                state = math.sin(state * length + tally[j % 5]) * math.cos(length * state)
        y[i] = state

    def reference(x):
        state = torch.ones_like(x[:, 0])
        for j, length in enumerate(torch.linalg.vector_norm(x - x[:, None], dim=-1)):
            for _ in range(3):
                state = (state * length + x[:, 0] * (j % 5)).sin() * (length * state).cos()
        return state

    x = (doubles(32, 2) / 4).to(device).requires_grad_()
    found = torch.autograd.grad(writing(distances[1, 32], (32,))(x).sum(), x)
    torch.testing.assert_close(found, torch.autograd.grad(reference(x).sum(), x))


@pytest.mark.usefixtures("summing")
def test_lanes_swap_the_adds_of_a_wide_stencil(device, monkeypatch):
    @simt.jit
    def smooth(x, y):
        i, j = simt.grid(2)
        if 3 <= i < x.shape[1] - 2 and 1 <= j < x.shape[0]:
            for row in range(2):
                for step in range(-3, 3):
                    y[j, i] += math.sin(x[j - row, i + step] * x[j, i])

    def reference(x):
        parts = (x[1 - j : len(x) - j, 3 + i : 68 + i] for j in range(2) for i in range(-3, 3))
        return F.pad(sum((part * x[1:, 3:68]).sin() for part in parts), (3, 2, 1, 0))

    monkeypatch.setattr(overwriting, "_MOST_WORK", 0)
    with mock.patch.object(pipeline, "privatise", wraps=pipeline.privatise) as privatise:
        run = writing(smooth[(3, 2), (32, 2)])
        check_derivatives(run, reference, doubles(4, 70), device=device, smooth=False)
    adds = [
        op for x in privatise.call_args_list for op in x.args[0].body.walk() if op.attr == "add"
    ]
    assert len(adds) == (
        4 if privatisation.takes_copies(backends.device_for(device).target) else 12
    )


def test_a_maximum_does_not_hide_a_plain_products_nan(device):
    @simt.jit
    def length(x):
        return math.sqrt(x * x)

    @simt.jit
    def steepest(x, y):
        i, most = simt.grid(1), -1.0
        for j in range(x.shape[0]):
            most = max(most, simt.grad(length)(x[j] - x[i]))
        y[i] = most

    x = torch.arange(9.0, device=device)
    assert writing(steepest.forall(9))(x).tolist() == [1] * 8 + [0]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16])
def test_the_cotangent_of_a_sum_is_not_spread_out(dtype, device, monkeypatch, gradients):
    @simt.jit
    def square(x, y):
        j, i = simt.grid(2)
        y[i, j] = x[i, j] ** 2

    monkeypatch.setattr(differentiation, "FEWEST_EXPANDED", 1)
    x = torch.randint(9, (6, 5), device=device).to(dtype).requires_grad_()
    seeds = [x.new_tensor(k).expand(6, 5) for k in (1, 2, 3, 4)]
    for seed in (*seeds, x.detach(), x.detach()[0].expand(6, 5), seeds[1]):
        (found,) = torch.autograd.grad(writing(square.forall((5, 6)))(x), x, seed)
        assert torch.equal(found, 2 * x * seed)
    assert [any(x.strides for x in f.arrays() if x.shadow_of) for f in gradients] == [True, False]


def names_on_a_gpu(function):
    function = pipeline.for_launch(function, sums=(), any_grid=False, compact=False).function
    kernel = pipeline.lower(function, GPU).kernel
    return [(op.name, op.attr if op.name == "atomic" else None) for op in kernel.body.walk()]


@pytest.mark.usefixtures("summing")
@pytest.mark.parametrize("odd", [1.0, math.inf, math.nan])
def test_a_kernel_without_loops_tries_plain_products(device, gradients, odd):
    @simt.jit
    def kernel(a, b, y):
        i = simt.grid(1)
        if 1 <= i < y.size - 1:
            y[i] = a[i - 1] * b[i] * a[i] * b[i + 1] + a[i + 1] * a[i] * b[i - 1] * b[i]

    def reference(a, b):
        return F.pad(
            a[:-2] * b[1:-1] * a[1:-1] * b[2:] + a[2:] * a[1:-1] * b[:-2] * b[1:-1], (1, 1)
        )

    a, b, seed = (doubles(100).to(device) for _ in range(3))
    seed[39:42] = 0  # So nothing depends on `a[40]`.
    inputs = [x.requires_grad_() for x in (a, b)]
    expected = torch.autograd.grad(reference(*inputs), inputs, seed)
    a.detach()[40] = odd
    found = torch.autograd.grad(writing(kernel[2, 64])(*inputs), inputs, seed)
    torch.testing.assert_close(found, expected)
    assert ("opaque", None) in names_on_a_gpu(gradients[0])


@pytest.mark.usefixtures("summing")
def test_a_dynamic_programme_takes_each_gradient_with_one_exchange(device, gradients):
    @simt.jit
    def kernel(x, table):
        j = simt.threadIdx.x
        for t in range(1, x.shape[0]):
            table[t, j] = x[t, j] + math.sin(table[t - 1, j]) * table[t - 1, (3 * j + t) % 40]
            simt.syncthreads()

    def reference(x):
        rows, j = [torch.zeros_like(x[0])], torch.arange(40)
        for t in range(1, len(x)):
            rows.append(x[t] + rows[-1].sin() * rows[-1][(3 * j + t) % 40])
        return torch.stack(rows)

    check_derivatives(
        writing(kernel[1, 40]), reference, doubles(6, 40), device=device, smooth=False
    )
    assert ("atomic", "exch") in names_on_a_gpu(gradients[0])
