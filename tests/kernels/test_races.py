"""A derivative of a launch with a data race is refused, and one without is not."""

import itertools
import math

import pytest
import torch
from support.kernels import check_derivatives, doubles, writing
from torch.utils.checkpoint import checkpoint

from refluent import simt
from refluent.compiler.errors import DerivativeError
from refluent.simt import differentiation

N = 96
PERMUTATION = torch.randperm(N, generator=torch.Generator().manual_seed(1))
ONE_REPEAT = torch.cat([PERMUTATION[:-1], PERMUTATION[:1]])


@simt.jit
def scatter(x, index, y):
    i = simt.grid(1)
    y[index[i]] = x[i] ** 2


@simt.jit
def scatter_add(x, index, y):
    i = simt.grid(1)
    y[index[i]] += x[i] ** 2


@simt.jit
def scatter_in_strides(x, index, y):
    for i in range(simt.grid(1), x.size, simt.gridsize(1)):
        y[index[i]] = x[i] ** 2


@simt.jit
def scatter_through_a_tile(x, index, y):
    tile = simt.shared.array(N, x.dtype)
    t = simt.threadIdx.x
    tile[t] = 0
    simt.syncthreads()
    tile[index[t]] = x[t] ** 2
    simt.syncthreads()
    y[t] = tile[t]


@simt.jit
def scatter_through_dynamic_memory(x, index, y):
    tile = simt.shared.array(0, x.dtype)
    t = simt.threadIdx.x
    tile[t] = 0
    simt.syncthreads()
    tile[index[t]] += x[t] ** 2
    simt.syncthreads()
    y[t] = tile[t]


@simt.jit
def gather_by_a_scattered_index(x, index, inverse, y):
    t = simt.threadIdx.x
    inverse[index[t]] = t
    simt.syncthreads()
    y[t] = x[inverse[t]] ** 2


SCATTERS = {
    "store": scatter[3, 32],
    "add": scatter_add.forall(N),
    "strides": scatter_in_strides[2, 8],
    "shared": scatter_through_a_tile[1, N],
    "dynamic": scatter_through_dynamic_memory[1, N, 0, 8 * N],
    "integers": lambda x, k, y: gather_by_a_scattered_index[1, N](x, k, torch.zeros_like(k), y),
}


def gradient(launch, x, *rest):
    x = x.clone().requires_grad_()
    (found,) = torch.autograd.grad(writing(launch)(x, *rest).sum(), x)
    simt.synchronize()
    return found


@pytest.mark.parametrize("name", ["store", "add", "strides"])
def test_large_scatters_that_are_screened_first(name, device):
    n = differentiation.FEWEST_SCREENED + 5
    launches = scatter.forall(n), scatter_add.forall(n), scatter_in_strides[64, 128]
    launch = dict(zip(SCATTERS, launches, strict=False))[name]
    x, index = torch.randn(n, device=device), torch.randperm(n, device=device)
    for _ in range(3):
        torch.testing.assert_close(gradient(launch, x, index), 2 * x)
        repeated = torch.cat([index[:-1], index[:1]])
        with pytest.raises(DerivativeError, match=f"(?s)data race.* element {index[0]} of `y`"):
            gradient(launch, x, repeated)
    if name != "add":  # Equal stores count once.
        x[-1] = x[0]
        found = gradient(launch, x, repeated)
        torch.testing.assert_close(found[0] + found[-1], 2 * x[0])
        torch.testing.assert_close(found[1:-1], 2 * x[1:-1])


@pytest.mark.parametrize("name", SCATTERS)
def test_a_permutation_passes_and_a_repeated_index_does_not(name, device):
    def reference(x, index):
        return torch.zeros_like(x).index_copy(0, index, x**2)

    launch, x = SCATTERS[name], doubles(N)
    check_derivatives(writing(launch), reference, x, PERMUTATION, device=device)
    x = x.to(device)
    for _ in range(3):  # Later launches take shorter ways.
        with pytest.raises(DerivativeError, match="data race"):
            gradient(launch, x, ONE_REPEAT.to(device))
        torch.testing.assert_close(gradient(launch, x, PERMUTATION.to(device)), 2 * x)


def halves(x, y):
    i = simt.grid(1)
    y[i // 2] = x[i]


def stencil_in_place(x, y):
    i = simt.grid(1)
    y[i] = x[i]
    y[i] = y[max(i - 1, 0)] + 2 * y[min(i + 1, y.size - 1)]


def no_barrier_after_filling(x, y):
    tile = simt.shared.array(N, x.dtype)
    t = simt.threadIdx.x
    tile[t] = x[t]
    y[t] = tile[t // 2]


def no_barrier_before_refilling(x, y):
    tile = simt.shared.array(N, x.dtype)
    t = simt.threadIdx.x
    for turn in range(y.size // 8):
        tile[t] = x[t] * turn
        simt.syncthreads()
        y[t] += tile[N - 1 - t]


def a_warp_barrier_between_warps(x, y):
    tile = simt.shared.array(N, x.dtype)
    t = simt.threadIdx.x
    tile[t] = x[t]
    simt.syncwarp()
    y[t] = tile[(t + 1) % N]


def a_barrier_between_blocks(x, y):
    i = simt.grid(1)
    y[i] = x[i]
    simt.syncthreads()
    value = y[(i + 32) % N]
    simt.syncthreads()
    y[i] = value * 2


def zeroing_beside_atomics(x, y):
    i = simt.grid(1)
    y[i] = 0
    simt.atomic.add(y, i // 2, x[i])


def reading_beside_atomics(x, y):
    total = simt.shared.array(1, x.dtype)
    t = simt.threadIdx.x
    if t == 0:
        total[0] = 1
    simt.syncthreads()
    simt.atomic.add(total, 0, x[t])
    y[t] = x[t] / total[0]


def many_readers_and_one_writer(x, y):
    tile = simt.shared.array(N, x.dtype)
    t = simt.threadIdx.x
    tile[t] = x[t]
    simt.syncthreads()
    y[t] = tile[5]
    if t == N - 1:
        tile[t - 90] = 2 * x[t]
    simt.syncthreads()
    y[t] += tile[t]


def a_flag_that_decides(x, y):
    flag = simt.shared.array(1, simt.int32)
    t = simt.threadIdx.x
    flag[0] = 0
    simt.syncthreads()
    if t == 40:
        flag[0] = 1
    y[t] = x[t] * (2 if flag[0] else 3)


@pytest.mark.parametrize(
    ("kernel", "blocks", "lines"),
    [
        (halves, 3, ["y[i // 2] = x[i]"]),
        (stencil_in_place, 3, ["y[i] = y[max"]),
        (no_barrier_after_filling, 1, ["tile[t] = x[t]", "y[t] = tile[t // 2]"]),
        (no_barrier_before_refilling, 1, ["tile[t] = x[t] * turn", "y[t] += tile"]),
        (a_warp_barrier_between_warps, 1, ["tile[t] = x[t]", "y[t] = tile[(t + 1) % N]"]),
        (a_barrier_between_blocks, 3, ["value = y[", "y[i] = "]),
        (zeroing_beside_atomics, 3, ["y[i] = 0", "simt.atomic.add(y"]),
        (reading_beside_atomics, 1, ["simt.atomic.add(total", "/ total[0]"]),
        (many_readers_and_one_writer, 1, ["y[t] = tile[5]", "tile[t - 90] ="]),
        (a_flag_that_decides, 1, ["flag[0] = 1", "if flag[0] else"]),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_a_race_is_refused_with_both_lines(kernel, blocks, lines, device):
    launch = simt.jit(kernel)[blocks, N // blocks]
    for _ in range(2):
        with pytest.raises(DerivativeError, match="data race") as refusal:
            gradient(launch, doubles(N).to(device))
        assert all(line in str(refusal.value) for line in lines), refusal.value


@pytest.mark.parametrize(
    "transform",
    [
        lambda f, x: torch.func.jvp(f, (x,), (x,)),
        lambda f, x: torch.func.vmap(torch.func.grad(f))(torch.stack([x, x])),
        lambda f, x: torch.autograd.grad(f(x.requires_grad_()), x, create_graph=True),
        lambda f, x: checkpoint(f, x.requires_grad_(), use_reentrant=False).backward(),
        lambda f, x: torch.compile(f, backend="aot_eager")(x.requires_grad_()).backward(),
    ],
    ids=["jvp", "vmap", "create_graph", "checkpoint", "compile"],
)
@pytest.mark.parametrize("by_data", [True, False])
def test_every_way_to_a_derivative_refuses(transform, by_data, device):
    @simt.jit
    def wrapping(x, step, y):
        i = simt.grid(1)
        y[i * step % y.size] = x[i]

    def loss(bad):
        index = (ONE_REPEAT if bad else PERMUTATION).to(device)
        kernel, argument = (scatter, index) if by_data else (wrapping, 2 if bad else 5)

        def function(x):
            y = torch.zeros_like(x)
            kernel.forall(N)(x, argument, y)
            return y.sum()

        return function

    for _ in range(2):
        transform(loss(bad=False), doubles(N).to(device))
    with pytest.raises(DerivativeError, match="data race"):
        transform(loss(bad=True), doubles(N).to(device))
        simt.synchronize()


def test_a_clearance_holds_only_for_its_own_numbers(device):
    @simt.jit
    def wrapping(x, step, y):
        i = simt.grid(1)
        y[i * step % y.size] = x[i] ** 2

    x = doubles(N).to(device)
    for step in (5, 5, 5, 2, 5, 7, 3, 3, 7, 7, 2):
        if step in (5, 7):
            torch.testing.assert_close(gradient(wrapping.forall(N), x, step), 2 * x)
        else:
            with pytest.raises(DerivativeError, match="data race"):
                gradient(wrapping.forall(N), x, step)


def test_a_launch_that_stops_at_a_bad_index_clears_nothing(device):
    @simt.jit
    def halves_of(x, index, y):
        i = simt.grid(1)
        y[i // 2] = x[index[i]]

    x, index = doubles(N).to(device), PERMUTATION.to(device)
    with pytest.raises(IndexError):
        writing(halves_of.forall(N))(x.clone().requires_grad_(), index + N)
        simt.synchronize()
    with pytest.raises(DerivativeError, match="data race"):
        gradient(halves_of.forall(N), x, index)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16])
@pytest.mark.parametrize("name", ["store", "strides", "shared"])
def test_equal_stores_count_once(name, dtype, device):
    index = torch.randint(N // 4, (N,), device=device)
    table = (torch.arange(N, device=device) % 8 + 1).to(dtype).requires_grad_()
    expected = 2 * table * torch.isin(torch.arange(N, device=device), index)
    for _ in range(3):
        y = writing(SCATTERS[name])(table[index], index)
        for _ in range(2):
            assert torch.equal(torch.autograd.grad(y.sum(), table, retain_graph=True)[0], expected)


def test_stores_that_are_equal_only_for_some_data(device):
    launch, same = simt.jit(halves).forall(N), torch.ones(N, device=device)
    for _ in range(3):
        assert gradient(launch, same).view(-1, 2).sum(1).tolist() == [1] * (N // 2)
    with pytest.raises(DerivativeError, match="data race"):
        gradient(launch, torch.rand_like(same))


def test_all_threads_store_one_value_and_read_it_back(device):
    @simt.jit
    def scaled(x, y):
        scale = simt.shared.array(1, simt.float32)
        scale[0] = x[0] * x[1]
        y[simt.grid(1)] = x[simt.grid(1)] * scale[0]

    x = torch.rand(N)
    run = writing(scaled[3, 32])
    check_derivatives(
        run, lambda x: x * x[0] * x[1], x, device=device, smooth=False, tolerance=1e-4
    )


def test_red_black_updates(device):
    @simt.jit
    def relax(u, colour):
        i, j = simt.grid(2)
        if 0 < i < u.shape[0] - 1 and 0 < j < u.shape[1] - 1 and (i + j) % 2 == colour:
            u[i, j] = 0.25 * (u[i - 1, j] * u[i + 1, j] + u[i, j - 1] + u[i, j + 1])

    def run(u):
        for colour in (0, 1, 0, 1):
            relax.forall(u.shape)(u, colour)
        return u

    def reference(u):
        parity = (torch.arange(5)[:, None] + torch.arange(7)) % 2
        for colour in (0, 1, 0, 1):
            new = 0.25 * (u[:-2, 1:-1] * u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
            u = u.clone()
            u[1:-1, 1:-1] = torch.where(parity == colour, new, u[1:-1, 1:-1])
        return u

    check_derivatives(run, reference, doubles(7, 9), device=device)


def test_a_thread_may_overwrite_its_own_store(device):
    index = torch.arange(N) % 16  # Each of the 16 threads comes back to one element.

    def reference(x, _):
        return torch.cat([x[-16:] ** 2, x.new_zeros(N - 16)])

    check_derivatives(writing(SCATTERS["strides"]), reference, doubles(N), index, device=device)


def test_a_race_that_no_derivative_depends_on(device):
    @simt.jit
    def square(x, last, y):
        i = simt.grid(1)
        last[0] = i
        last[1] += 1
        y[i] = x[i] ** 2

    x, last = doubles(N).to(device), torch.zeros(2, device=device)
    torch.testing.assert_close(gradient(square.forall(N), x, last), 2 * x)


def test_slots_from_a_counter_for_each_bin(device):
    @simt.jit
    def sort_into_bins(x, counts, y):
        i = simt.grid(1)
        y[i % 4 * spacing + simt.atomic.add(counts, i % 4, 1)] = x[i] ** 2

    x, spacing = doubles(N).to(device), N // 4
    counts = torch.zeros(4, dtype=torch.int32, device=device)
    torch.testing.assert_close(gradient(sort_into_bins.forall(N), x, counts.clone()), 2 * x)
    spacing -= 1
    with pytest.raises(DerivativeError, match="data race"):
        gradient(sort_into_bins.forall(N), x, counts.clone())


@pytest.mark.parametrize("as_graph", [False, True])
def test_a_gpu_that_is_not_waited_for_gives_nan_and_raises_later(as_graph, gpu):
    x, index = torch.rand(N, device=gpu, requires_grad=True), PERMUTATION.to(gpu)

    def step():
        return torch.autograd.grad(writing(scatter.forall(N))(x, index).sum(), x)[0]

    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            step()
    if as_graph:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = step()
    torch.cuda.synchronize()
    for given in (ONE_REPEAT, PERMUTATION):
        index.copy_(given)
        torch.cuda.set_sync_debug_mode("error")
        try:
            found = (graph.replay() or result) if as_graph else step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        if given is ONE_REPEAT:
            assert found.isnan().all()
            with pytest.raises(DerivativeError, match=r"y\[index\[i\]\] ="):
                simt.synchronize()
        else:
            torch.testing.assert_close(found, 2 * x)


def stepping(read, write, order):
    """Each step mixes a row of a table, by indices from data, into another."""

    @simt.jit
    def kernel(x, index, table):
        j, plane = simt.threadIdx.x, simt.blockIdx.x * (order != "one plane")
        for t in range(1, 6):
            if order == "barrier first":
                simt.syncthreads()
            value = table[plane, read(t, j), index[j]] * x[t, j] + x[0, j]
            if order == "barrier between":
                simt.syncthreads()
            table[plane, write(t, j), j] = value
            if order in ("barrier last", "one plane"):
                simt.syncthreads()

    return kernel[2, N]


ROWS = {
    "history": (lambda t, j: t - 1, lambda t, j: t),
    "backwards": (lambda t, j: 6 - t, lambda t, j: 5 - t),
    "two in turn": (lambda t, j: (t + 1) % 2, lambda t, j: t % 2),
    "four in turn": (lambda t, j: (t + 3) & 3, lambda t, j: t & 3),
    "one row": (lambda t, j: t, lambda t, j: t),
    "a whole period": (lambda t, j: (t + 2) % 2, lambda t, j: t % 2),
    "a mask with a gap": (lambda t, j: (t + 1) & 2, lambda t, j: t & 2),
    "two periods": (lambda t, j: (t + 1) % 2, lambda t, j: t % 3),
    "each thread's own time": (lambda t, j: (t + j + 1) % 2, lambda t, j: (t + j) % 2),
    "from the end": (lambda t, j: t - 6, lambda t, j: t),
}
IN_LOCKSTEP = "history", "backwards", "two in turn", "four in turn"


@pytest.mark.parametrize("order", ["barrier first", "barrier last"])
@pytest.mark.parametrize("rows", IN_LOCKSTEP)
def test_rows_that_a_barrier_keeps_apart_need_no_check(rows, order, device, monkeypatch):
    (read, write), index = ROWS[rows], PERMUTATION.to(device)
    launch = stepping(simt.jit(read), simt.jit(write), order)

    def reference(x):
        table = [torch.zeros_like(x[0])] * 6
        for t in range(1, 6):
            table[write(t, 0)] = table[read(t, 0)][index.to(x.device)] * x[t] + x[0]
        return torch.stack(table).expand(2, 6, N)

    monkeypatch.setattr(differentiation, "raise_race", lambda *_: pytest.fail("it was checked"))
    run = writing(lambda x, table: launch(x, index, table), (2, 6, N))
    check_derivatives(run, reference, doubles(6, N), device=device, smooth=False)


@pytest.mark.parametrize(
    ("rows", "order"),
    [("history", x) for x in ("barrier between", "no barrier", "one plane")]
    + [(x, "barrier last") for x in ROWS if x not in IN_LOCKSTEP],
)
def test_rows_that_only_seem_apart(rows, order, device):
    launch = stepping(*map(simt.jit, ROWS[rows]), order)
    x = doubles(6, N).to(device).requires_grad_()
    table = x.new_zeros(2, 6, N)
    launch(x, PERMUTATION.to(device), table)
    with pytest.raises(DerivativeError, match="data race"):
        table.sum().backward()


@pytest.mark.parametrize("back", [1, 0])
def test_a_lattice_by_diagonals_with_lengths_from_data(back, device, monkeypatch):
    @simt.jit
    def kernel(x, lengths, table):
        b, u = simt.blockIdx.x, simt.threadIdx.x
        for diagonal in range(10):
            t = diagonal - u
            if 0 <= t < lengths[b] and u > 0 and t + 1 - back < 6:
                above = table[b, t - 1, u] if t > 0 else 0.0
                table[b, t, u] = x[b, t, u] + math.sin(above + table[b, t + 1 - back, u - 1])
            simt.syncthreads()
        if u == 0:
            table[b, 0, 0] = table[b, lengths[b] - 1, 4]

    def reference(x):
        table = torch.zeros_like(x)
        for b, length in enumerate((6, 3)):
            for t, u in itertools.product(range(length), range(1, 5)):
                above = table[b, t - 1, u] if t else 0
                table[b, t, u] = x[b, t, u] + (above + table[b, t, u - 1]).sin()
            table[b, 0, 0] = table[b, length - 1, 4].clone()
        return table

    lengths = torch.tensor([6, 3], device=device)
    run = writing(lambda x, table: kernel[2, 5](x, lengths, table))
    if back:
        monkeypatch.setattr(differentiation, "raise_race", lambda *_: pytest.fail("it was checked"))
        check_derivatives(run, reference, doubles(2, 6, 5), device=device, smooth=False)
    else:  # It reads its own diagonal.
        with pytest.raises(DerivativeError, match="data race"):
            run(doubles(2, 6, 5).to(device).requires_grad_()).sum().backward()
