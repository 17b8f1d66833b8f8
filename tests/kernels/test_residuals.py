"""Launches that leave what their gradients need, so that those do not run them again."""

import math

import pytest
import torch
from support.kernels import FEW_CHECKPOINTS, check_derivatives, doubles, leaving_residuals, writing

from refluent import simt
from refluent.compiler.passes import software_pipeline
from refluent.simt import taping


def settle(x, steps, y):
    i, state = simt.grid(1), 0.3
    for t in range(steps):
        if x[t, i] > 0.97:
            break
        state = math.sin(state * x[t, i] + 0.5)
    y[i] = state**2


def settled(x, steps):
    state, is_open = torch.full_like(x[0], 0.3), torch.ones_like(x[0], dtype=torch.bool)
    for row in x[:steps]:
        is_open = is_open & (row <= 0.97)
        state = torch.where(is_open, (state * row + 0.5).sin(), state)
    return state**2


def residual_bytes(y):
    return sum(x.nbytes for x in y.grad_fn.saved_tensors[1:])


@pytest.mark.parametrize("slots", [None, 3, 64])
def test_every_order_of_derivative_with_each_kind_of_tape(slots, device, monkeypatch):
    for name, value in (FEW_CHECKPOINTS | {"USUAL_SLOTS": (slots,) * 2} if slots else {}).items():
        monkeypatch.setattr(taping, name, value)
    kernel = simt.jit(settle)
    run = writing(lambda x, y: kernel.forall(5)(x, 23, y), (5,))
    with leaving_residuals():
        check_derivatives(run, lambda x: settled(x, 23), doubles(23, 5), device=device)
        # A tape with too few slots is overwritten by the gradient, so it is never a residual.
        assert bool(residual_bytes(run(doubles(23, 5).to(device).requires_grad_()))) == (slots != 3)


def test_each_launch_has_its_own_and_they_serve_any_number_of_gradients(device):
    kernel, x = simt.jit(settle), doubles(40, 7).to(device).requires_grad_()
    counts = [30, 30, 30, 30, 40, 9, 0, 30]
    with leaving_residuals():
        ys = [
            writing(lambda x, y, n=n: kernel.forall(7)(x, n, y), (7,))(x * n / 40) for n in counts
        ]
        for y, n in [*zip(ys, counts, strict=True)] * 2:
            (expected,) = torch.autograd.grad(settled(x * n / 40, n).sum() + 0 * x.sum(), x)
            torch.testing.assert_close(
                torch.autograd.grad(y.sum(), x, retain_graph=True)[0], expected
            )
        rows = torch.eye(7, dtype=x.dtype, device=device)
        batched = torch.autograd.grad(ys[0], x, rows, is_grads_batched=True, retain_graph=True)[0]
        mapped = torch.vmap(lambda row: torch.autograd.grad(ys[0], x, row)[0])(rows)
    expected = torch.autograd.functional.jacobian(lambda x: settled(x * 30 / 40, 30), x)
    torch.testing.assert_close((batched, mapped), (expected, expected))


def test_they_are_never_larger_than_the_launchs_own_tensors(device):
    @simt.jit
    def iterate(x, steps, y):
        i = simt.grid(1)
        state = x[i]
        for _ in range(steps):
            state = math.sin(state)
        y[i] = state

    x = torch.rand(2**14, device=device, requires_grad=True)
    assert not residual_bytes(writing(lambda x, y: iterate.forall(len(x))(x, 200, y))(x))
    x = torch.rand(200, 2**14, device=device, requires_grad=True)
    y = writing(lambda x, y: simt.jit(settle).forall(2**14)(x, 150, y), (2**14,))(x)
    assert 0 < residual_bytes(y) <= x.nbytes + y.nbytes


@pytest.mark.parametrize("rounds", [1, 64])
def test_the_cpu_leaves_them_only_where_they_spare_enough_work(rounds):
    @simt.jit
    def stir(x, y):
        i, state = simt.grid(1), 0.3
        for t in range(len(x)):
            state *= x[t, i]
            for _ in range(rounds):
                state = state * 0.5 + x[t, i]
        y[i] = state

    x = doubles(256, 512).requires_grad_()
    y = writing(stir.forall(512), (512,))(x)
    assert bool(residual_bytes(y)) == (rounds > 1)


@pytest.mark.parametrize("keeps_checkpoints", [False, True])
def test_a_gradient_reads_no_input_that_the_plain_one_does_without(
    keeps_checkpoints, device, monkeypatch
):
    for name, value in FEW_CHECKPOINTS.items() if keeps_checkpoints else ():
        monkeypatch.setattr(taping, name, value)

    @simt.jit
    def restart(x, forgotten, y):
        i = simt.grid(1)
        state, k = math.sin(forgotten[i]), 0
        while k < 3:
            k += 1
            state = x[k, i]
            for t in range(len(x)):
                state = math.sin(state * x[t, i])
        y[i] = state**2

    def restarted(x, forgotten):
        state = x[3] + 0 * forgotten
        for row in x:
            state = (state * row).sin()
        return state**2

    run = writing(restart.forall(5), (5,))
    with leaving_residuals():
        check_derivatives(run, restarted, doubles(6, 5), doubles(5), device=device, smooth=False)


def test_a_launch_that_is_checked_for_races_updates_its_output_once(device):
    @simt.jit
    def sweep(x, table):
        t = simt.threadIdx.x
        for diagonal in range(table.shape[0] + table.shape[1]):
            if 0 < diagonal - t < table.shape[0] and t:
                table[diagonal - t, t] += math.sin(table[diagonal - t - 1, t - 1]) * x[t]
            simt.syncthreads()

    def run(x, start):
        table = start.new_zeros(6, 8)[:, ::2].copy_(start)
        sweep[1, 4](x, table)
        return table

    def reference(x, start):
        rows = [start[0]]
        for row in start[1:]:
            rows.append(row + torch.cat([x.new_zeros(1), rows[-1][:-1].sin() * x[1:]]))
        return torch.stack(rows)

    with leaving_residuals():
        check_derivatives(run, reference, doubles(4), doubles(6, 4), device=device)


def test_a_bad_index_that_no_gradient_depends_on_still_raises(device):
    @simt.jit
    def careless(x, unused, y):
        i, total = simt.grid(1), 0.0
        for t in range(x.shape[0]):
            total += x[t, i]
        y[i], _ = math.exp(total), unused[i]

    x = doubles(9, 4).to(device).requires_grad_()
    with leaving_residuals(), pytest.raises(IndexError):
        careless.forall(4)(x, x.new_zeros(3), x.new_zeros(4))
        simt.synchronize()


@pytest.mark.usefixtures("summing")
@pytest.mark.parametrize("is_journal", [False, True])
def test_notes_are_loaded_early_in_every_block_of_a_grid_with_rows(is_journal, device, monkeypatch):
    @simt.jit
    def walk(x, tickets, y):
        a, b = simt.grid(2)
        state = x[b, a]
        for _ in range(x.shape[0] * 3):
            turn = simt.atomic.add(tickets, 0, 0) if is_journal else 1
            state = math.sin(state) * turn + 0.5
        y[b, a] = state

    def reference(x):
        for _ in range(12):
            x = x.sin() + 0.5
        return x

    monkeypatch.setattr(software_pipeline, "SMALLEST_BODY", 1)
    tickets = torch.ones(1, dtype=torch.int64, device=device)
    run = writing(lambda x, y: walk[(2, 2), (4, 2)](x, tickets, y))
    with leaving_residuals():
        check_derivatives(run, reference, doubles(4, 8), device=device, smooth=False)
