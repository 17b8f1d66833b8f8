"""Kernels that carry a state through time, in the ways that people write them."""

import math

import pytest
import torch
from support.kernels import FEW_CHECKPOINTS, check_derivatives, doubles, writing

from refluent import simt
from refluent.compiler.capabilities import GPU
from refluent.compiler.passes.sinking import sink_loads
from refluent.compiler.passes.warp_copies import WARP_COPIES
from refluent.compiler.pipeline import arrange_accesses
from refluent.simt import taping
from refluent.simt.differentiation import Differentiation


@pytest.fixture(params=["whole tapes", "checkpoints"])
def _taping(request, monkeypatch):
    for name, value in FEW_CHECKPOINTS.items() if request.param == "checkpoints" else ():
        monkeypatch.setattr(taping, name, value)


@pytest.fixture
def _never_counting(monkeypatch):
    monkeypatch.setattr(Differentiation, "_count", lambda *_: pytest.fail("The host waited."))


def tapes_of(function):
    return [x for x in function.arrays() if x.name == "<tape>" and x.dtype.is_float]


def wkv(size):
    @simt.jit
    def kernel(r, k, w, v, y):
        b, i = simt.blockIdx.x, simt.threadIdx.x
        shared, state = simt.shared.array((3, size), v.dtype), simt.local.array(size, v.dtype)
        for j in range(size):
            state[j] = 0
        for t in range(v.shape[1]):
            simt.syncthreads()
            if i < size:
                shared[0, i], shared[1, i], shared[2, i] = r[b, t, i], k[b, t, i], w[b, t, i]
            simt.syncthreads()
            total = 0.0
            for j in range(size):
                state[j] = state[j] * shared[2, j] + shared[1, j] * v[b, t, i]
                total += shared[0, j] * state[j]
            y[b, t, i] = total

    return writing(kernel[2, 64], (2, 5, 64))


def plain_wkv(r, k, w, v):
    state, outputs = 0, []
    for t in range(v.shape[1]):
        state = state * w[:, t, :, None] + k[:, t, :, None] * v[:, t, None]
        outputs.append((r[:, t, :, None] * state).sum(1))
    return torch.stack(outputs, 1)


@pytest.mark.usefixtures("summing")
def test_a_matrix_of_state_is_carried_and_summed_by_warps(device, gradients, monkeypatch):
    for name, value in FEW_CHECKPOINTS.items():
        monkeypatch.setattr(taping, name, value)
    inputs = [*doubles(3, 2, 5, 34), doubles(2, 5, 64)]
    leaves = [x.to(device).requires_grad_() for x in inputs]
    seed = doubles(2, 5, 64).to(device)
    found, expected = (torch.autograd.grad(f(*leaves), leaves, seed) for f in (wkv(34), plain_wkv))
    torch.testing.assert_close(found, expected)
    (gradient,) = gradients
    assert len(tapes_of(gradient)) >= 34  # One for each carried value.
    assert sink_loads(gradient) is not gradient
    assert WARP_COPIES in [x.name for x in arrange_accesses(gradient, GPU).arrays()]


@pytest.mark.usefixtures("summing")
def test_an_infinity_without_a_cotangent_between_barriers(device):
    leaves = [x.to(device).requires_grad_() for x in (*doubles(3, 2, 5, 16), doubles(2, 5, 64))]
    seed = doubles(2, 5, 64).to(device)
    seed[1, 3:] = 0
    expected = torch.autograd.grad(plain_wkv(*leaves), leaves, seed)
    leaves[3].detach()[1, 3, 40] = math.inf
    torch.testing.assert_close(torch.autograd.grad(wkv(16)(*leaves), leaves, seed), expected)


@pytest.mark.usefixtures("_taping")
def test_a_state_that_lanes_share_tapes_no_shuffle(device, gradients):
    @simt.jit
    def scan(x, decays, y):
        lane, state = simt.threadIdx.x, 0.0
        for t in range(x.shape[0]):
            state = decays[lane] * state + x[t, lane]
            total = state
            for distance in (2, 1):
                total += simt.shfl_xor_sync(-1, total, distance)
            y[t, lane] = math.sin(total)

    def plain(x, decays):
        states = [x[0]]
        for row in x[1:]:
            states.append(decays * states[-1] + row)
        return torch.stack(states).view(-1, 8, 4).sum(2).sin().repeat_interleave(4, 1)

    check_derivatives(writing(scan[1, 32]), plain, doubles(9, 32), doubles(32), device=device)
    assert len(tapes_of(gradients[0])) <= 2  # The state's, and with checkpoints that of a span.


@pytest.mark.usefixtures("summing", "_taping")
def test_a_tile_that_changes_in_place_is_filled_again(device, gradients):
    @simt.jit
    def mix(x, v, y):
        t, tile = simt.threadIdx.x, simt.shared.array((4, 9), x.dtype)
        for s in range(x.shape[0]):
            for j in range(v.shape[1]):
                tile[t, j] = x[s, t, j] ** 2
            for j in range(v.shape[1]):
                tile[t, j] = math.exp(-tile[t, j])
            simt.syncthreads()
            for d in range(v.shape[0]):
                for j in range(v.shape[1]):
                    y[t, d] += tile[3 - t, j] * v[d, j]
            simt.syncthreads()

    def plain(x, v):
        return (-x.square()).exp().sum(0).flip(0) @ v.T

    run = writing(mix[1, 4], (4, 11))
    check_derivatives(run, plain, doubles(5, 4, 9), doubles(11, 9), device=device, smooth=False)
    assert len(tapes_of(gradients[0])) == 1  # For the second loop alone.


@simt.jit
def ragged_lattice(x, lengths, table, y):
    b, u = simt.blockIdx.x, simt.threadIdx.x
    for diagonal in range(lengths[b] + 3):
        t = diagonal - u
        if 0 <= t < lengths[b]:
            before = (table[b, t - 1, u] if t else 0.0) + (table[b, t, u - 1] if u else 0.0)
            table[b, t, u] = math.sin(before + x[b, t, u])
        simt.syncthreads()
    if u == 0:
        y[b] = table[b, lengths[b] - 1, 3]


def launched_lattice(x, lengths):
    ragged_lattice[len(x), 4](x, lengths, torch.empty_like(x), y := x.new_empty(len(x)))
    return y


def plain_lattice(x, lengths):
    cells = {}
    for t in range(x.shape[1]):
        for u in range(4):
            cells[t, u] = (cells.get((t - 1, u), 0) + cells.get((t, u - 1), 0) + x[:, t, u]).sin()
    return torch.stack([cells[n - 1, 3][b] for b, n in enumerate(lengths.tolist())])


@pytest.mark.usefixtures("_never_counting")
def test_lengths_from_data_are_bounded_by_the_arrays(device):
    for longest in (5, 14, 9):  # One compiled kernel, with longer tapes and then shorter.
        inputs = doubles(3, longest, 4), torch.tensor([longest, 1, 3])
        check_derivatives(launched_lattice, plain_lattice, *inputs, device=device, smooth=False)


@pytest.mark.usefixtures("_never_counting")
@pytest.mark.parametrize("start", [0, 2, -3])
def test_a_scan_as_long_as_its_rows_allow(start, device):
    @simt.jit
    def scan(x, ends, y):
        i, state = simt.grid(1), simt.local.array(70, x.dtype)
        state[:] = 0.5
        for t in range(start, ends[i]):
            state[t % 2] = math.sin(state[0] * state[1] + x[i, t])
        y[i] = state[0] + 2 * state[1]

    def plain(x, ends):
        found = []
        for row, end in zip(x, ends.tolist(), strict=True):
            state = [row.new_tensor(0.5)] * 2
            for t in range(start, end):
                state[t % 2] = (state[0] * state[1] + row[t]).sin()
            found.append(state[0] + 2 * state[1])
        return torch.stack(found)

    run, ends = writing(scan.forall(3), (3,)), torch.tensor([40, 0, 17])
    check_derivatives(run, plain, doubles(3, 40), ends, device=device, smooth=False)
    with pytest.raises(IndexError):
        run(doubles(3, 40).to(device).requires_grad_(), (ends + 9).to(device))
        simt.synchronize()


def test_a_long_table_does_not_make_a_short_loops_journal_long(device):
    @simt.jit
    def enqueue(weights, counts, end, queue):
        for k in range(counts[simt.grid(1)]):
            queue[simt.atomic.add(end, 0, 1)] = weights[k] ** 2

    weights = torch.ones(4000, device=device, requires_grad=True)
    counts, queue = torch.full((256,), 2, device=device), torch.zeros(512, device=device)
    enqueue[2, 128](weights, counts, counts.new_zeros(1), queue)
    assert sum(x.nbytes for x in queue.grad_fn.saved_tensors) < 2**17
    assert torch.autograd.grad(queue.sum(), weights)[0][:3].tolist() == [512, 512, 0]


def test_a_graph_serves_other_lengths(gpu):
    x, lengths = doubles(3, 9, 4).to(gpu).requires_grad_(), torch.tensor([2, 1, 3], device=gpu)

    def step():
        return torch.autograd.grad(launched_lattice(x, lengths).sum(), x)

    with torch.cuda.stream(side := torch.cuda.Stream()):
        torch.cuda.synchronize()
        for _ in range(3):
            step()
            side.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        found = step()
    lengths.copy_(torch.tensor([9, 4, 8]))
    graph.replay()
    torch.testing.assert_close(found, torch.autograd.grad(plain_lattice(x, lengths).sum(), x))
