import math
from dataclasses import replace

import pytest
import torch
from support.kernels import FEW_CHECKPOINTS, check_derivatives, doubles, writing

from refluent import backends, simt
from refluent.simt import taping


def test_a_lone_threads_atomics_keep_their_place_among_its_other_accesses(device, summing):
    @simt.jit
    def kernel(x, total, y):
        if simt.threadIdx.x % 32 == 5:
            for j in range(x.size):
                simt.atomic.add(total, 0, x[j])
                y[j] = total[0] ** 2

    def run(x):
        y = torch.empty_like(x)
        kernel[1, 32](x, x.new_zeros(1), y)
        return y

    check_derivatives(run, lambda x: x.cumsum(0) ** 2, doubles(9), device=device)


def test_a_lone_threads_gradient_takes_what_it_has_just_added(device, summing):
    @simt.jit
    def kernel(x, state, y):
        if simt.threadIdx.x % 32 == 5:
            for j in range(x.size):
                state[j % 2] = x[j]
                y[j] = state[0] * 2 + state[1]

    def run(x):
        y = torch.empty_like(x)
        kernel[1, 32](x, x.new_zeros(2), y)
        return y

    def reference(x):
        even = x[torch.arange(9) // 2 * 2]
        return even * 2 + torch.cat([x[:1] * 0, x[torch.arange(8) // 2 * 2 + 1]])

    check_derivatives(run, reference, doubles(9), device=device)


def test_a_loop_that_some_threads_skip_uses_each_ones_own_index(device, summing):
    @simt.jit
    def kernel(x, y):
        t = simt.threadIdx.x
        if t % 3 == 1:
            total = 0.0
            for j in range(x.size):
                total += x[j] * ((t + j) % 5)
            y[t] = total

    def reference(x):
        t = torch.arange(32)
        return (x * ((t[:, None] + torch.arange(9)) % 5)).sum(1) * (t % 3 == 1)

    check_derivatives(writing(kernel[1, 32], 32), reference, doubles(9), device=device)


def test_a_product_reduced_in_shared_memory(device):
    @simt.jit
    def kernel(x, y):
        part = simt.shared.array(16, simt.float64)
        t = simt.threadIdx.x
        part[t] = x[simt.grid(1)]
        simt.syncthreads()
        half = simt.blockDim.x // 2
        while half > 0:
            if t < half:
                part[t] *= part[t + half]
            simt.syncthreads()
            half //= 2
        if t == 0:
            y[simt.blockIdx.x] = part[0]

    x = doubles(48, low=0.5, high=1.5)
    check_derivatives(writing(kernel[3, 16], 3), lambda x: x.view(3, 16).prod(1), x, device=device)


def test_a_scan_in_dynamic_shared_memory_with_swapped_halves(device):
    @simt.jit
    def kernel(x, y):
        memory, t, n = simt.shared.array(0, simt.float64), simt.threadIdx.x, simt.blockDim.x
        old, new = memory[:n], memory[n:]
        old[t], step = x[t], 1
        while step < n:
            simt.syncthreads()
            new[t] = old[t] * old[t - step] if t >= step else old[t]
            old, new, step = new, old, step * 2
        y[t] = old[t]

    x = doubles(13, low=0.5, high=1.5)
    check_derivatives(writing(kernel[1, 13, 0, 208]), lambda x: x.cumprod(0), x, device=device)


@pytest.mark.parametrize("tile", [3, 8])
def test_a_tiled_product(device, summing, tile):
    @simt.jit
    def kernel(a, b, c):
        left = simt.shared.array((tile, tile), simt.float64)
        right = simt.shared.array((tile, tile), simt.float64)
        x, y = simt.grid(2)
        tx, ty, total = simt.threadIdx.x, simt.threadIdx.y, 0.0
        for start in range(0, a.shape[1], tile):
            left[ty, tx] = 0
            if y < a.shape[0] and start + tx < a.shape[1]:
                left[ty, tx] = a[y, start + tx]
            right[ty, tx] = b[start + ty, x] if x < b.shape[1] and start + ty < len(b) else 0
            simt.syncthreads()
            for k in range(tile):
                total += left[ty, k] * right[k, tx]
            simt.syncthreads()
        if y < c.shape[0] and x < c.shape[1]:
            c[y, x] = math.tanh(total)

    run = writing(kernel[(-(-11 // tile), -(-10 // tile)), (tile, tile)], (10, 11))
    check_derivatives(
        run, lambda a, b: (a @ b).tanh(), doubles(10, 19), doubles(19, 11), device=device
    )


def test_a_tile_that_keeps_elements_from_earlier_iterations(device):
    @simt.jit
    def kernel(x, y):
        tile, t = simt.shared.array(4, simt.float64), simt.threadIdx.x
        for k in range(x.shape[0]):
            if k == 0 or x[k, t] > 0:
                tile[t] = x[k, t]
            simt.syncthreads()
            y[t] += tile[3 - t] ** 2
            simt.syncthreads()

    def reference(x):
        tile, y = x[0], 0
        for row in x:
            tile = torch.where(row > 0, row, tile)
            y = y + tile.flip(0) ** 2
        return y

    check_derivatives(writing(kernel[1, 4], 4), reference, doubles(6, 4), device=device)


def test_a_wavefront_through_global_memory(device):
    @simt.jit
    def kernel(cost, table):
        i = simt.threadIdx.x
        for diagonal in range(cost.shape[0] + cost.shape[1] - 1):
            j = diagonal - i
            if 0 <= j < cost.shape[1]:
                table[i + 1, j + 1] = cost[i, j] + math.sin(table[i, j + 1]) * table[i + 1, j]
            simt.syncthreads()

    def run(cost, table):
        kernel[1, 4](cost, table)
        return table

    def reference(cost, table):
        rows = [list(row) for row in table]
        for i in range(4):
            for j in range(5):
                rows[i + 1][j + 1] = cost[i, j] + rows[i][j + 1].sin() * rows[i + 1][j]
        return [x for row in rows for x in row]

    check_derivatives(run, reference, doubles(4, 5), doubles(5, 6), device=device)


def test_threads_that_return_before_a_barrier_at_different_times(device):
    @simt.jit
    def kernel(x, y):
        row, t = simt.shared.array(64, simt.float64), simt.threadIdx.x
        if t >= x.size:
            return
        row[t] = x[t]
        for step in range(x.size):
            simt.syncthreads()
            mine = math.sin(row[t] * row[step])
            simt.syncthreads()
            row[t] = mine + 1
            if t == step:
                y[t] = mine
                return

    def reference(x):
        results = []
        for step in range(40):
            x = (x * x[step]).sin() + 1
            results.append(x[step] - 1)
        return results

    check_derivatives(writing(kernel[1, 64]), reference, doubles(40), device=device, smooth=False)


def test_softmax_with_atomics_in_shared_memory(device):
    @simt.jit
    def kernel(x, y):
        both, t = simt.shared.array(2, simt.float64), simt.threadIdx.x
        for row in range(x.shape[0]):
            if t == 0:
                both[0], both[1] = -math.inf, 0
            simt.syncthreads()
            simt.atomic.max(both, 0, x[row, t])
            simt.syncthreads()
            weight = math.exp(x[row, t] - both[0])
            simt.atomic.add(both, 1, weight)
            simt.syncthreads()
            y[row, t] = weight / both[1] + both[0] ** 2
            simt.syncthreads()

    def reference(x):
        return x.softmax(1) + x.amax(1, keepdim=True) ** 2

    check_derivatives(writing(kernel[1, 37]), reference, doubles(3, 37), device=device)


def test_shuffles_of_every_kind(device):
    @simt.jit
    def kernel(x, source, y):
        i = simt.grid(1)
        v = x[i]
        for distance in (16, 4, 1):
            v = v * simt.shfl_xor_sync(-1, v, distance) + simt.shfl_down_sync(-1, v, distance)
        v = simt.shfl_up_sync(-1, v, 3) * simt.shfl_sync(-1, v, 5)
        y[i] = v * simt.shfl_sync(-1, v, source[i])

    def reference(x, source):
        v, lane = x.view(2, 32), torch.arange(32)
        for d in (16, 4, 1):
            v = v * v[:, lane ^ d] + v[:, torch.where(lane + d < 32, lane + d, lane)]
        v = v[:, torch.where(lane >= 3, lane - 3, lane)] * v[:, 5:6]
        return v * v.gather(1, source.view(2, 32))

    source = torch.randint(32, (64,))
    check_derivatives(writing(kernel[1, 64]), reference, doubles(64) / 2, source, device=device)


def test_a_loop_that_ends_by_a_vote(device):
    @simt.jit
    def kernel(x, y):
        t = simt.threadIdx.x
        v = x[t]
        while simt.syncthreads_or(abs(v) > 0.3):
            v = math.sin(v) * 0.8
        y[t] = v

    def reference(x):
        while (x.abs() > 0.3).any():
            x = x.sin() * 0.8
        return x

    check_derivatives(writing(kernel[1, 50]), reference, doubles(50), device=device)


def test_a_fence_before_a_barrier_is_no_signal(device):
    @simt.jit
    def mirror(x, work, y):
        t = simt.threadIdx.x
        work[t] = x[t] * x[t]
        simt.threadfence()
        simt.syncthreads()
        y[t] = work[3 - t] * x[t]

    run = writing(lambda x, y: mirror[1, 4](x, torch.empty_like(x), y))
    check_derivatives(run, lambda x: x.square().flip(0) * x, doubles(4), device=device)


def test_a_cell_beside_another_threads_is_no_race(device):
    @simt.jit
    def pairs(x, y):
        i = simt.grid(1)
        y[i, 0] = x[i] * x[i]
        y[i, 1] = y[i, 0] * x[i]
        if i >= x.size - 1:
            y[i + 1, 0] = y[i, 0] * 2

    def reference(x):
        last = torch.stack([2 * x[-1] ** 2, 0 * x[-1]])
        return [torch.stack([x**2, x**3], 1), last]

    check_derivatives(writing(pairs.forall(4), (5, 2)), reference, doubles(4), device=device)


def test_a_maximum_and_a_sum_in_rows_of_one_array(device):
    @simt.jit
    def statistics(x, y):
        largest, total = y[0], y[1]
        simt.atomic.max(largest, 0, x[simt.grid(1)])
        simt.atomic.add(total, 0, x[simt.grid(1)] ** 2)

    run, x = writing(statistics.forall(5), (2, 1)), doubles(5, low=0.1)
    check_derivatives(run, lambda x: [x.max(), x.square().sum()], x, device=device)


@pytest.mark.parametrize("size", [0, 96])
def test_a_kernel_that_fills_shared_memory_can_be_differentiated(size, device, monkeypatch):
    @simt.jit
    def mirror(x, y):
        tile = simt.shared.array(size, x.dtype)
        tile[simt.threadIdx.x] = x[simt.grid(1)] ** 2
        simt.syncthreads()
        y[simt.grid(1)] = tile[95 - simt.threadIdx.x] * tile[3]

    backend = backends.device_for(device)
    monkeypatch.setattr(backend, "limits", replace(backend.limits, shared_bytes=96 * 8))
    x = torch.randn(5, 96, dtype=torch.float64, device=device, requires_grad=True)
    y, expected = x.new_empty(480), (x.flip(1) * x[:, 3:4]).square().flatten()
    mirror[5, 96, 0, 768 * (not size)](x.flatten(), y)
    gradients = (torch.autograd.grad(z.sin().sum(), x) for z in (y, expected))
    torch.testing.assert_close(*gradients)


def test_memory_that_no_thread_has_set_is_zero_in_a_launch_that_is_differentiated(device):
    @simt.jit
    def kernel(x, y):
        tile, own = simt.shared.array(8, x.dtype), simt.local.array(40, x.dtype)
        i, t = simt.grid(1), simt.threadIdx.x
        if (simt.blockIdx.x + t) % 2:
            tile[t] = x[i]
        own[i % 40] = x[i]
        simt.syncthreads()
        y[i] = x[i] * (1 + tile[7 - t] + own[(i - 8) % 40])

    x = torch.randn(600, 8, dtype=torch.float64, device=device, requires_grad=True)
    is_set = (torch.arange(600, device=device)[:, None] + torch.arange(8, device=device)) % 2
    y, expected = x.new_empty(x.numel()), (x * (1 + (x * is_set).flip(1))).flatten()
    kernel[600, 8](x.flatten(), y)
    torch.testing.assert_close(*((z, torch.autograd.grad(z.sum(), x)) for z in (y, expected)))


@pytest.mark.parametrize("slots", ["enough", "too few"])
def test_what_a_tile_keeps_from_earlier_iterations(slots, device, monkeypatch):
    @simt.jit
    def kernel(x, steps, y):
        tile, t, total = simt.shared.array(8, x.dtype), simt.threadIdx.x, 1.0
        for k in range(steps[0]):
            if k % (t + 1) == 0:
                tile[t] = x[k, t]
            simt.syncthreads()
            for j in range(8):
                total = math.sin(total * tile[j] + t)
            simt.syncthreads()
        y[t] = total

    for name, value in FEW_CHECKPOINTS.items() if slots == "too few" else ():
        monkeypatch.setattr(taping, name, value)
    x = torch.randn(23, 8, dtype=torch.float64, device=device, requires_grad=True)
    y, t, expected = x.new_empty(8), torch.arange(8, device=device), 1.0
    kernel[1, 8](x, torch.tensor([23], device=device), y)
    for k in range(23):
        for j in range(8):
            expected = (expected * x[k - k % (j + 1), j] + t).sin()
    gradients = (torch.autograd.grad(z.sum(), x) for z in (y, expected))
    torch.testing.assert_close(*gradients, rtol=1e-9, atol=1e-200)
