"""TF32 and fast activation functions are used only where PyTorch would be no more precise."""

import copy
import threading

import pytest
import torch
from support.recurrences import values_and_gradients
from torch import nn

import refluent as rf
from refluent.backends import device_for
from refluent.recurrent import cublas as blas
from refluent.recurrent import passes, precision
from refluent.recurrent.planning import factors

# The relative errors of a small LSTM lie on either side of this, with and without TF32.
BETWEEN = 2e-5


@pytest.fixture
def switches(monkeypatch):
    """Sets PyTorch's switches for one test."""
    setter = torch._C._set_fp32_precision_setter
    before = {op: torch._C._get_fp32_precision_getter("cuda", op) for op in ("matmul", "rnn")}

    def set_switches(matmul, rnn):
        setter("cuda", "matmul", "tf32" if matmul else "ieee")
        setter("cuda", "rnn", "tf32" if rnn else "ieee")

    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    yield set_switches
    for op, value in before.items():
        setter("cuda", op, value)


@pytest.fixture
def tf32_gpu(gpu):
    if torch.version.hip or device_for(gpu).capability < (8, 0):
        pytest.skip("needs an NVIDIA GPU with TF32")
    return gpu


@pytest.mark.parametrize("matmul", [False, True])
@pytest.mark.parametrize("rnn", [False, True])
def test_which_switch_applies(matmul, rnn, switches, monkeypatch):
    def allowed():
        return precision.allows_tf32(is_stock=False), precision.allows_tf32(is_stock=True)

    switches(matmul, rnn)
    monkeypatch.setattr(torch.version, "hip", None)
    assert allowed() == (matmul, rnn)
    monkeypatch.setattr(torch.version, "hip", "7.1")
    assert allowed() == (matmul, False)
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    assert allowed() == (matmul, matmul)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert allowed() == (False, False)


@pytest.mark.parametrize("batch", [(), (1,), (3,)])
@pytest.mark.parametrize("sizes", [(5, 7, 6), (1, 7, 6), (5, 1, 6), (5, 7, 1), (1, 1, 1)])
def test_cublas_takes_any_strides(batch, sizes, tf32_gpu):
    def layouts(*shape):
        wide = torch.randn(*batch, 20, 20, device=tf32_gpu)
        views = wide, wide.mT, wide[..., ::2, ::2], wide[..., :1, :].expand_as(wide)
        return [view[..., : shape[0], : shape[1]] for view in views]

    rows, inner, columns = sizes
    for left in layouts(rows, inner):
        for right in layouts(inner, columns):
            out = layouts(rows, columns)[0]
            blas.multiply(left, right, out, tf32=False)
            torch.testing.assert_close(out, (left.double() @ right.double()).float())


class Errors:
    """The relative errors of an LSTM's outputs and gradients, against float64 on the CPU."""

    def __init__(self, device, steps=4, schedule=None):
        exact, xs = nn.LSTM(64, 64).double(), torch.randn(steps, 32, 64)
        state = torch.randn(2, 1, 32, 64)
        self.xs, self.state = xs.to(device).requires_grad_(), tuple(state.to(device))
        self.stock = rf.swap_recurrent(copy.deepcopy(exact)).to(device, torch.float32)
        self.stock.schedule = schedule
        xs = xs.double().requires_grad_()
        ys = exact(xs, tuple(state.double()))[0]
        self.expected = values_and_gradients(ys, [xs, exact.weight_ih_l0, exact.weight_hh_l0])

    def of(self, ys):
        inputs = [self.xs, self.stock.weight_ih_l0, self.stock.weight_hh_l0]
        pairs = zip(values_and_gradients(ys, inputs), self.expected, strict=True)
        return [((x.cpu() - y).norm() / y.norm()).item() for x, y in pairs]

    def use_tf32(self, layer):
        return {error > BETWEEN for error in self.of(layer(self.xs, self.state)[0])}


@pytest.mark.parametrize("schedule", [None, "grid", "stepwise"])
@pytest.mark.parametrize("compiles", [False, True])
def test_stock_layers_follow_cudnn_at_each_call(schedule, compiles, tf32_gpu, switches):
    errors = Errors(tf32_gpu, steps=6, schedule=schedule)
    torch.compiler.reset()
    layer = errors.stock
    if compiles:
        layer = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for matmul, rnn in [(False, True), (False, False), (True, False), (True, True)] * 2:
        switches(matmul, rnn)
        assert errors.use_tf32(layer) == {rnn}, (matmul, rnn)


def test_a_single_step_is_as_precise_as_cudnn(tf32_gpu, switches):
    errors = Errors(tf32_gpu, steps=1)
    switches(matmul=True, rnn=False)
    assert errors.use_tf32(errors.stock) == {False}


def test_cells_follow_matmul(tf32_gpu, switches):
    errors = Errors(tf32_gpu)
    layer = rf.Recurrence(lambda x, state: torch.lstm_cell(x, state, *errors.stock.all_weights[0]))
    for matmul in (False, True, False):
        switches(matmul, rnn=not matmul)
        assert errors.use_tf32(lambda xs, s: layer(xs, (s[0][0], s[1][0]))) == {matmul}


@pytest.mark.parametrize("schedule", [None, "stepwise"])
def test_a_captured_training_step(schedule, tf32_gpu, switches):
    switches(matmul=False, rnn=True)
    layer = rf.LSTM(64, 64, device=tf32_gpu, schedule=schedule)
    xs = torch.randn(6, 32, 64, device=tf32_gpu)

    def step():
        return torch.autograd.grad(layer(xs)[0].square().sum(), list(layer.parameters()))

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    xs.normal_()
    graph.replay()
    torch.testing.assert_close(captured, step())


def test_other_products_stay_exact_beside_a_stock_layer(tf32_gpu, switches):
    switches(matmul=False, rnn=True)
    errors, matrix = Errors(tf32_gpu), torch.randn(256, 256, device=tf32_gpu)
    expected, used = matrix @ matrix, []

    def train():
        used.extend(errors.use_tf32(errors.stock) for _ in range(20))

    thread = threading.Thread(target=train)
    thread.start()
    while thread.is_alive():
        assert torch.equal(matrix @ matrix, expected)
    train()
    assert torch.equal(matrix @ matrix, expected) and used == [{True}] * 40


@pytest.mark.parametrize("widens", [False, True])
def test_fast_activations_are_for_cells_wholly_in_half_precision(widens, monkeypatch, interpreted):
    linear, seen, choose = nn.Linear(8, 8).bfloat16(), [], passes.Choice
    monkeypatch.setattr(passes, "Choice", lambda *args: seen.extend(args[0]) or choose(*args))

    def cell(x, h):
        total = x + linear(h)
        return total.float().tanh().bfloat16() if widens else total.tanh()

    rf.Recurrence(cell, strict=True)(torch.randn(3, 2, 8).bfloat16(), torch.zeros(2, 8).bfloat16())
    assert [program.approximate for program in seen] == [not widens] * 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("scale", [1e-2, 1, 8])
def test_half_precision_is_as_accurate_as_the_loop(dtype, scale, device):
    cell, xs = nn.LSTMCell(32, 32).to(device, dtype), torch.randn(20, 16, 32) * scale

    def results(cell, **options):
        inputs = xs.to(dtype).to(cell.weight_hh).requires_grad_()
        ys = rf.Recurrence(cell, **options)(inputs)[0]
        return values_and_gradients(ys, [inputs, cell.weight_hh])

    exact = results(copy.deepcopy(cell).double(), schedule="loop")
    fused, loop = results(cell, strict=True), results(cell, schedule="loop")
    for mine, theirs, truth in zip(fused, loop, exact, strict=True):
        assert (mine - truth).norm() <= 1.25 * (theirs - truth).norm()


@pytest.mark.parametrize("by_columns", [(a, b) for a in (False, True) for b in (False, True)])
@pytest.mark.parametrize("sizes", [(7, 12, 5), (8, 9, 12), (3, 4, 1)])
def test_factors_keep_their_product_when_padded_or_transposed(monkeypatch, sizes, by_columns):
    monkeypatch.setattr(factors, "_WORTH_COPIES", 0)
    monkeypatch.setattr(factors, "_WORTH_TRANSPOSING", 0)
    monkeypatch.setattr(factors, "_is_hopper", lambda _: True)
    given = [torch.randn(sizes[:2]), torch.randn(sizes[1:])]
    given = [
        x.T.contiguous().T if turned else x for x, turned in zip(given, by_columns, strict=True)
    ]
    for tf32 in (False, True):
        left, right = factors.suited_to_library(*given, tf32)
        assert all(max(x.stride()) % 4 == 0 for x in (left, right))
        torch.testing.assert_close((left @ right)[: sizes[0], : sizes[2]], given[0] @ given[1])
