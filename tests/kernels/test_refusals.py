"""What is refused, and what each message says."""

import pytest
import torch

from refluent import simt
from refluent.compiler.errors import DerivativeError, LaunchError


@simt.jit
def double(x, y):
    i = simt.grid(1)
    y[i] = 2 * x[i]


def test_a_spin_lock_runs_but_has_no_derivative(device):
    @simt.jit
    def locked(x, lock, y):
        while simt.atomic.cas(lock, 0, 0, 1) != 0:
            pass
        y[0] = y[0] * x[simt.grid(1)]
        simt.threadfence()
        simt.atomic.exch(lock, 0, 0)

    x = torch.full((4,), 2.0, device=device, requires_grad=True)
    y = torch.ones(1, device=device)
    locked[4, 1](x, torch.zeros(1, dtype=torch.int32, device=device), y)
    assert y.item() == 16
    with pytest.raises(DerivativeError, match=r"(?s)no barrier.*test_refusals.*y\[0\] \* x.*split"):
        y.sum().backward()


def test_the_last_block_summing_up(device):
    @simt.jit
    def total(x, partial, done, y):
        partial[simt.blockIdx.x] = x[simt.blockIdx.x] ** 2
        simt.threadfence()
        if simt.atomic.add(done, 0, 1) == simt.gridDim.x - 1:
            for value in partial:
                y[0] += value

    x = torch.arange(4.0, device=device, requires_grad=True)
    y = x.new_zeros(1)
    total[4, 1](x, x.new_empty(4), x.new_zeros(1, dtype=torch.int32), y)
    assert y.item() == 14
    with pytest.raises(DerivativeError, match="`partial`"):
        y.sum().backward()


@simt.jit
def running_total(x, y):
    i = simt.grid(1)
    y[i + 1] = simt.atomic.add(y, 0, x[i])


@simt.jit
def reads_a_neighbour(x, y):
    i = simt.grid(1)
    if 0 < i < x.size:
        y[i] = x[i] + y[i - 1]


@simt.jit
def maximum_and_sum(x, y):
    i = simt.grid(1)
    simt.atomic.max(y, i % 2, x[i])
    simt.atomic.add(y, i % 3, x[i])


@pytest.mark.parametrize("kernel", [running_total, reads_a_neighbour, maximum_and_sum])
@pytest.mark.parametrize("mode", ["vjp", "jvp"])
def test_results_that_depend_on_the_order_of_threads(kernel, mode):
    x, y = (simt.Duplicated(torch.ones(9), torch.ones(9)) for _ in range(2))
    with pytest.raises(DerivativeError, match=kernel.__name__):
        getattr(kernel, mode).forall(8)(x, y)
    assert torch.equal(y.value, torch.ones(9))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sum_across_threads_without_an_atomic(dtype):
    @simt.jit
    def total(x, y):
        i = simt.grid(1)
        if i < x.size:
            y[0] += x[i] * x[i]

    @simt.jit
    def row_maxima(x, y):
        row, column = simt.grid(2)
        y[row] = max(y[row], x[row, column])

    for launch, shape in ((total[2, 32], (40,)), (row_maxima.forall((9, 40)), (9, 40))):
        x, y = torch.ones(shape, dtype=dtype, requires_grad=True), torch.zeros(9, dtype=dtype)
        launch(x, y)
        with pytest.raises(DerivativeError, match=r"(?s)`y`.*simt\.atomic\.add"):
            y.sum().backward()


def test_an_update_by_one_thread_is_not_refused(device):
    @simt.jit
    def ends(x, y):
        i = simt.grid(1)
        if i < 1:
            y[0] += x[i]
        if i >= x.size - 1:
            y[1] += 2 * x[i]

    @simt.jit
    def serial(x, y):
        y[0] += x[1] * y[1]

    x, y = torch.ones(4, device=device, requires_grad=True), torch.zeros(2, device=device)
    ends.forall(4)(x, y)
    serial.forall(1)(x, y)
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [1, 2, 0, 4]


def test_a_launch_with_one_thread_along_the_contested_axis_is_not_refused(device):
    @simt.jit
    def row_products(x, y):
        row, column = simt.grid(2)
        y[row] *= x[row, column]

    def gradient(rows, columns):
        x = torch.ones(rows, columns, device=device, requires_grad=True)
        y = torch.full((rows,), 3.0, device=device)
        row_products.forall(x.shape)(x, y)
        return torch.autograd.grad(y.sum(), x)[0].tolist()

    assert gradient(1, 1) == [[3]]
    assert gradient(40, 1) == [[3]] * 40
    for rows in (1, 40):
        with pytest.raises(DerivativeError, match="`y`"):
            gradient(rows, 2)


def test_a_guard_that_lets_one_thread_through_is_not_refused(device):
    @simt.jit
    def add_norms(x, y):
        i = simt.grid(1)
        if i < x.shape[0]:
            for k in range(x.shape[1]):
                square = 0.0
                for j in range(x.shape[1]):
                    square += x[i, j] ** 2
                y[k] += square

    def gradient(rows):
        x = torch.full((rows, 3), 5.0, device=device, requires_grad=True)
        y = torch.zeros(3, device=device)
        add_norms[2, 32](x, y)
        return torch.autograd.grad(y.sum(), x)[0].tolist()

    for _ in range(3):
        assert gradient(1) == [[30, 30, 30]]
        with pytest.raises(DerivativeError, match="`y`"):
            gradient(2)


def test_a_race_along_a_diagonal():
    @simt.jit
    def diagonal(x, y):
        i = simt.grid(1)
        if 0 < i < x.shape[0]:
            y[i, i] = x[i, i] + y[i - 1, i - 1]

    x, y = (simt.Duplicated(torch.ones(4, 4), torch.ones(4, 4)) for _ in range(2))
    with pytest.raises(DerivativeError, match="diagonal"):
        diagonal.vjp.forall(4)(x, y)


def test_a_partial_overlap_runs_but_has_no_derivative(device):
    @simt.jit
    def chain(x, y):
        for i in range(x.size):
            y[i] = x[i] + x[0]

    buffer = torch.ones(5, device=device)
    chain[1, 1](buffer[:4], buffer[1:])
    assert buffer.tolist() == [1, 2, 3, 4, 5]
    buffer = buffer.requires_grad_().clone()
    with pytest.raises(DerivativeError, match="partly overlaps"):
        chain[1, 1](buffer[:4], buffer[1:])


def test_a_detached_alias_of_what_is_written():
    x = torch.ones(4, requires_grad=True).clone()
    with pytest.raises(DerivativeError, match="another history"):
        double.forall(4)(x.detach(), x)


def test_a_tape_that_would_not_fit():
    @simt.jit
    def long(x, steps, y):
        value = x[0]
        for _ in range(steps):
            if value > 100:
                break
            value *= value
        y[0] = value

    @simt.jit
    def endless(x, steps, y):
        if x[0] < 0:
            values = simt.local.array(2, x.dtype)
            values[:] = x[0]
            for k in range(steps):
                values[k % 2] = values[(k + 1) % 2] ** 2
            y[0] = values[0]

    x, y = torch.tensor([2.0], requires_grad=True), torch.zeros(1)
    long[1, 1](x, 10**12, y)
    assert torch.autograd.grad(y, x)[0].item() == 8 * 2**7
    y = torch.zeros(1)
    endless[1, 1](x, 10**12, y)
    with pytest.raises(DerivativeError, match=r"3,725.3 GiB"):
        y.backward()


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (lambda: torch.zeros(4, requires_grad=True), r"(?s)leaf.*y\[i\] = 2.*no_grad"),
        (lambda: torch.zeros(2, 4, requires_grad=True)[0], "leaf"),
        (lambda: torch.zeros(2, 4).unbind()[0], "unbind"),
        (lambda: torch.zeros(1).expand(4), "expand"),
        (lambda: torch.zeros(4, device="meta"), "`x` on cpu and `y` on meta"),
        (lambda: torch.zeros(4).to_sparse(), "to_dense"),
        (lambda: [0.0] * 4, "`y` is a list"),
    ],
)
def test_an_output_that_cannot_be_written(output, message):
    y = output()
    with pytest.raises(LaunchError, match=message):
        double.forall(4)(torch.ones(4, requires_grad=True), y)
    assert isinstance(y, list) or y.is_meta or not y.to_dense().any()


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        (lambda x: double(x, x), "forall"),
        (lambda x: double[4](x, x), r"\[blocks, threads\]"),
        (lambda x: double[4 / 2, 2](x, x), "integer"),
        (lambda x: double[-1, 2](x, x), "not negative"),
        (lambda x: double[1, 2048](x, x), "1 to 1024"),
        (lambda x: double[(1, 2**31), 1](x, x), "beyond the device"),
        (lambda x: double[1, 1, 0, 2**40](x, x), "shared memory"),
        (lambda x: double[1, 4](x), "missing a required argument: 'y'"),
        (lambda x: double.vjp[1, 4](simt.Duplicated(x, x[:2]), x), "shape"),
        (lambda x: double.vjp[1, 4](simt.Duplicated(x, x), x.clone()), "shares memory"),
        (
            lambda x: double.vjp[1, 4](*[simt.Duplicated(x.clone(), x) for _ in range(2)]),
            "shadow of `y` shares memory",
        ),
    ],
)
def test_a_launch_that_is_not_possible(device, launch, message):
    with pytest.raises(LaunchError, match=message):
        launch(torch.ones(4, device=device))


def test_a_bad_index_is_reported_and_the_device_carries_on(device):
    x, y = torch.ones(5, device=device, requires_grad=True), torch.zeros(9, device=device)
    with pytest.raises(IndexError, match=r"(?s)5.*\(5,\).*double.*y\[i\] = 2"):
        double[1, 6](x, y)
        y.sum().backward()
        simt.synchronize()
    try:
        simt.synchronize()
    except IndexError:
        assert device.type == "cuda"  # The reverse kernel met the same index.
    y = torch.zeros(5, device=device)
    double[1, 5](x, y)
    assert y.tolist() == [2] * 5
