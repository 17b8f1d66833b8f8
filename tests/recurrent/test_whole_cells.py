"""Cells that are more than work on rows of features, beside the Python loop in float64."""

import copy
import importlib
import logging
import math
import sys

import pytest
import torch
from support import random_steps
from support.recurrences import assert_all_close, each, like_the_loop, tensors, values_and_gradients
from torch import nn
from torch.nn import functional as F

import refluent as rf
from benchmarks import real_cells, timing
from refluent import simt
from refluent.compiler.printer import format_function
from refluent.shaped import few_rows, kernels, replaying
from refluent.shaped.kernels import Placement

pytestmark = pytest.mark.usefixtures("doubles")

ALL_GENERATED = "crf_forward spiking_lif mamba lru_complex ppo_lstm gated_deltanet rwkv7"


def real_cell(name):
    return (real_cells.CELLS | real_cells.REWRITES)[name]("cpu", torch.float64)[:3]


@pytest.mark.parametrize(
    "name", sorted({*real_cells.CELLS, "rssm_given_noise"} - real_cells.RANDOM)
)
def test_cells_from_real_work(name, device):
    cell, *given = real_cell(name)
    layer, _ = like_the_loop(cell, *given, device=device)
    calls = layer.explain(*each(lambda x: x.to(device), given)).library_calls
    assert not (calls and name in ALL_GENERATED.split())
    assert "convolution_backward" in calls or not name.startswith("conv")


@pytest.mark.parametrize("name", ["mamba", "rwkv7", "lru_complex", "bahdanau", "hbv_buckets"])
def test_the_kernels_for_a_gpu_on_the_cpu(name, tiled_for_warps):
    like_the_loop(*real_cell(name), checkpoint_every=100)


def test_a_block_takes_fewer_slices_where_shared_memory_is_small(tiled_for_warps, monkeypatch):
    monkeypatch.setattr(Placement, "shared_bytes", 64 << 10)
    like_the_loop(*real_cell("tacotron2"))


def test_what_needs_no_gradient_in_the_loop_needs_none_fused(device):
    norm = nn.BatchNorm1d(3, device=device)

    def step(x, state):
        h, count, mean = state
        h = torch.tanh(norm(x + h) / count)
        return h, count + 1, 0.9 * mean + 0.1 * h.detach()

    def counting(x, state):
        return torch.tanh(x + state[0].flip(0)), state[1] + 1, state[2] + state[0].detach()

    for layer in (rf.Recurrence(cell, strict=True) for cell in (step, counting)):
        state = tuple(torch.ones(4, 3, device=device) for _ in range(3))
        for _ in range(4):
            ys, state = layer(torch.randn(5, 4, 3, device=device, requires_grad=True), state)
            assert [x.requires_grad for x in (*state, norm.running_mean)] == [True] + [False] * 3
            ys.sum().backward()
            state = state[0].detach(), *state[1:]


def test_a_state_that_is_also_an_output_keeps_its_checkpoints(tiled_for_warps):
    def step(x, h):
        return h, torch.tanh(x + h * h.sum(1, keepdim=True))

    like_the_loop(
        step, torch.randn(40, 3, 5), torch.randn(3, 5), returns_output=True, schedule="resident"
    )


@pytest.mark.parametrize("seed", range(6))
def test_random_steps(seed, device):
    random_steps.check(seed, device)


@pytest.mark.parametrize("seed", [11, 14])
def test_random_steps_tiled_for_warps(seed, tiled_for_warps):
    random_steps.check(seed)


@pytest.mark.parametrize("shape", [(16, 1024, 64), (3, 33, 7), (20, 200, 130), (64, 515, 9)])
def test_a_product_of_few_rows(shape, device):
    m, k, n = shape
    left, right = (torch.randn(size, k, device=device) for size in (m, n))
    out = torch.empty(m, n, device=device, dtype=torch.float32)
    few_rows.multiply(left.float(), right.float(), out)
    assert_all_close([out], [left @ right.T], 1e-6)


@pytest.mark.parametrize("name", ["sampling", "rssm"])
def test_a_cell_that_samples_is_the_loop_on_the_same_draws(name, device):
    cell, xs, state, parameters = real_cells.CELLS[name](device, torch.float64)
    layer = rf.Recurrence(cell, output=lambda state: state, strict=True, checkpoint_every=5)
    (hs, draws), _ = layer(xs, state)
    assert not torch.equal(draws, layer(xs, state)[0][1])
    expected, supply = [], iter(draws.detach())
    if name == "rssm":
        cell.sample = lambda probs, x: next(supply).round() + probs - probs.detach()
    for t in range(len(hs)):
        state = cell(each(lambda x, t=t: x[t], xs), state)
        state = state if name == "rssm" else (state[0], next(supply))
        expected.append(state[0])
    found = [values_and_gradients(x, (xs, parameters)) for x in (hs, torch.stack(expected))]
    assert_all_close(*found, 1e-9)


class Clipped(torch.autograd.Function):
    """Its backward pass is not linear, has two results, and reads its output."""

    @staticmethod
    def forward(ctx, x, gain, limit):
        y = (x * gain).tanh()
        ctx.save_for_backward(x, gain, y)
        ctx.limit = limit
        return y

    @staticmethod
    def backward(ctx, dy):
        x, gain, y = ctx.saved_tensors
        dy = dy * (1 - y * y)
        dy = dy.clamp(-ctx.limit, ctx.limit) if ctx.limit else dy
        return dy * gain, (dy * x).sum(0), None


class Boxcar(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        ctx.save_for_backward(v)
        return (v > 0).to(v.dtype)

    @staticmethod
    def backward(ctx, dy):
        dy = dy.clone()
        dy[ctx.saved_tensors[0].abs() > 0.5] = 0
        return dy


class Using(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.linear = function, nn.Linear(4, 4)
        self.gain = nn.Parameter(torch.rand(4) + 0.5)

    def forward(self, x, h):
        return self.function(self, x + self.linear(torch.zeros_like(x) if h is None else h))


TWISTS = {
    "clipping rule": lambda cell, h: Clipped.apply(h, cell.gain, 0.3),
    "linear rule": lambda cell, h: Clipped.apply(h, cell.gain, None),
    "surrogate": lambda cell, h: h.tanh() * Boxcar.apply(h),
    "cholesky": lambda cell, h: (
        torch.linalg.cholesky(h[..., None] * h[:, None] + torch.eye(4, device=h.device))
        .sum(1)
        .tanh()
    ),
    "grid_sample": lambda cell, h: (
        F.grid_sample(h.view(-1, 1, 2, 2), h.tanh().view(-1, 1, 2, 2), align_corners=False)
        .flatten(1)
        .repeat(1, 2)
    ),
    "fft": lambda cell, h: torch.fft.irfft(torch.fft.rfft(h) * 1j + 0.5).tanh(),
    "topk": lambda cell, h: h.scatter(1, h.topk(2).indices, 0.0).tanh(),
    "list of places": lambda cell, h: h[:, [2, 0, 0, 3]].tanh(),
    "stencil": lambda cell, h: F.conv1d(h[:, None], cell.gain[None, None, :3], padding=1)[
        :, 0
    ].sin(),
}


@pytest.mark.parametrize("name", TWISTS)
@pytest.mark.parametrize("masked", [False, True])
def test_any_operation(name, masked, device):
    masks = {"lengths": torch.tensor([6, 0, 3]), "resets": torch.rand(6, 3) < 0.3} if masked else {}
    like_the_loop(Using(TWISTS[name]), torch.randn(6, 3, 4), call=masks, device=device)


@pytest.mark.parametrize("name", ["linear rule", "surrogate", "topk"])
def test_second_derivatives(name, device):
    cell, xs = (
        Using(TWISTS[name]).to(device),
        torch.randn(5, 3, 4, device=device, requires_grad=True),
    )
    found = []
    for options in ({"strict": True}, {"schedule": "loop"}):
        (slope,) = torch.autograd.grad(
            rf.Recurrence(cell, **options)(xs)[0].square().sum(), xs, create_graph=True
        )
        found.append(values_and_gradients(slope, (xs, [*cell.parameters()])))
    assert_all_close(*found, 1e-9)


def test_a_rule_that_clips_has_no_fused_second_derivative():
    xs = torch.randn(5, 3, 4, requires_grad=True)
    with pytest.raises(rf.DerivativeError, match="not linear"):
        torch.autograd.grad(
            rf.Recurrence(Using(TWISTS["clipping rule"]))(xs)[0].sum(), xs, create_graph=True
        )


def test_bad_values_raise_as_in_the_loop():
    table, xs = torch.randn(5, 4), torch.randn(3, 2, 4)
    with pytest.raises(IndexError, match="Index 5 is out of range"):
        rf.Recurrence(lambda x, s: (s[0] + table[s[1]], s[1] + 1))(
            xs, (xs[0], torch.tensor([0, 3]))
        )
    with pytest.raises(RuntimeError, match="solve"):
        rf.Recurrence(lambda x, P: torch.linalg.solve(P, P + x[..., None]))(
            xs, torch.zeros(2, 4, 4)
        )


def test_integer_boolean_and_complex_states_with_no_batch_axis(device):
    def cell(x, state):
        z, count, flag = state
        count = (count * 7 + (x.real > 0).to(torch.int8)) * 3
        return (
            z * (0.6 + 0.7j) / (2 + x.conj()) + torch.where(flag, x, count),
            count,
            flag ^ (count % 2 == 0),
        )

    state = (
        torch.randn(3, dtype=torch.complex128),
        torch.tensor([1, 2, 3], dtype=torch.int8),
        torch.rand(3) < 0.5,
    )
    like_the_loop(cell, torch.randn(9, 3, dtype=torch.complex128) * 0.3, state, device=device)


class Neuron(nn.Module):
    """Keeps its own potential, a number at first, statistics, and a log that it never uses."""

    def __init__(self, file):
        super().__init__()
        self.v, self.norm, self.linear = 0.0, nn.BatchNorm1d(4), nn.Linear(4, 4)
        self.register_buffer("spikes", torch.zeros(()))
        self.logger, self.file, self.verbose = logging.getLogger("neuron"), [file], False

    def forward(self, x, h):
        self.v = 0.8 * self.v + self.norm(x + self.linear(h))
        self.last = spikes = Boxcar.apply(self.v)
        self.spikes += spikes.detach().sum()
        if self.verbose:
            self.logger.warning("%s", self.file[0].write("step"))
        return spikes


class Logging(nn.Module):
    """It keeps tensors on which its results do not depend, and detaches none of them."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)
        self.last, self.before, self.mean, self.gate = torch.zeros(4, 2, 3)

    def forward(self, x, h):
        h = torch.tanh(self.linear(h) + x + self.gate.detach())
        self.last, self.before, self.gate = h, self.last, h.sigmoid()
        self.mean = 0.9 * self.mean + 0.1 * h
        return h


def test_hidden_state_leads_no_backward_pass_into_the_last_calls_graph(device):
    cell, xs, found = Logging(), torch.randn(5, 2, 3, device=device), []
    for options in ({"strict": True}, {"schedule": "loop"}):
        layer = rf.Recurrence(own := copy.deepcopy(cell), **options).to(device)
        for name in ("last", "before", "mean", "gate"):
            setattr(own, name, getattr(own, name).to(device))
        inputs, values = [xs.requires_grad_(), *own.parameters()], []
        for _ in range(2):  # The running mean has the gradient of both calls.
            layer(xs.exp(), xs[0])
        values += values_and_gradients([own.mean, own.before], inputs)
        for _ in range(3):
            values += [*values_and_gradients(layer(xs.exp(), xs[0]), inputs), own.mean]
        found.append(values)
    assert_all_close(*found, 1e-9)


@pytest.mark.parametrize("every", [None, 2])
def test_hidden_state_is_left_as_the_loop_leaves_it(every, device, tmp_path):
    xs, h = (
        torch.randn(7, 5, 4, device=device, requires_grad=True),
        torch.randn(5, 4, device=device),
    )
    found = []
    with open(tmp_path / "log", "w") as file:
        for options in ({"strict": True, "checkpoint_every": every}, {"schedule": "loop"}):
            torch.manual_seed(1)
            layer = rf.Recurrence(cell := Neuron(file).to(device), **options)
            layer.explain(xs, h)
            results = [layer(xs, h), layer(xs[:3], h), layer(xs, h), cell.v, cell.last]
            found.append(
                [*values_and_gradients(results, (xs, [*cell.parameters()])), *cell.buffers()]
            )
        assert_all_close(*found, 1e-9)
        cell.verbose = True
        assert not rf.Recurrence(cell).explain(xs, h).fused


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRUCell(8, 4)

    def forward(self, x, h, context):
        h = x.new_zeros(x.shape) if h is None else h
        scores = (context["memory"] @ h[..., None]).masked_fill(context["padding"], -math.inf)
        return self.rnn(torch.cat([x, (scores.softmax(1) * context["memory"]).sum(1)], -1), h)


def context_of(length):
    padding = torch.arange(length)[:, None] > torch.tensor([length, 2, 5])[:, None, None]
    return {"memory": torch.randn(3, length, 4), "padding": padding}


@pytest.mark.parametrize("options", [{}, {"batch_first": True, "reverse": True}])
def test_context(options, device):
    xs = torch.randn(6, 3, 4).transpose(0, int(bool(options)))
    call = {"context": context_of(7), "lengths": torch.tensor([2, 6, 0])}
    like_the_loop(Attending(), xs, call=call, device=device, **options)


def test_context_with_packed_input_in_both_directions():
    layer, context, xs = (
        rf.Bidirectional(Attending(), strict=True),
        context_of(7),
        torch.randn(6, 3, 4),
    )
    lengths = torch.tensor([2, 6, 4])
    packed = nn.utils.rnn.pack_padded_sequence(xs, lengths, enforce_sorted=False)
    ys = nn.utils.rnn.pad_packed_sequence(layer(packed, context=context)[0])[0]
    layer.forwards.schedule = layer.backwards.schedule = "loop"
    torch.testing.assert_close(ys, layer(xs, lengths=lengths, context=context)[0])


def test_a_context_of_changing_length_soon_needs_no_more_kernels(monkeypatch):
    cell, xs, compiled = Attending(), torch.randn(4, 3, 4), []
    lower = kernels.memoised

    def noting(*arguments):
        compiled.append(format_function((lowered := lower(*arguments)).kernel))
        return lowered

    monkeypatch.setattr(kernels, "memoised", noting)
    counts = []
    for length in (43, 61, 51, 45, 50, 53):
        like_the_loop(cell, xs, call={"context": context_of(length)})
        counts.append(len({*compiled}))
    assert counts[-1] == counts[3] > 0


@simt.jit
def spread(u, speed, out):
    i, j = simt.grid(2)
    if 0 < i < u.shape[0] - 1 and 0 < j < u.shape[1] - 1:
        around = u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]
        out[i, j] = u[i, j] + speed[i, j] * (around - 4 * u[i, j])


def diffuse(_, u, speed):
    out = torch.zeros_like(u)
    spread.forall(u.shape)(u, speed, out)
    return out


def test_a_simulation_made_of_kernels(device):
    call = {"context": 0.2 * torch.rand(9, 7), "steps": 10}
    options = {"output": lambda u: u[4], "checkpoint_every": 3}
    layer, _ = like_the_loop(diffuse, None, torch.randn(9, 7), call=call, device=device, **options)
    ys, u = rf.Recurrence(diffuse, output=lambda u: None, strict=True)(
        None, torch.ones(9, 7), **call
    )
    assert ys is None and u.shape == (9, 7)
    assert layer(None, u, context=call["context"], steps=0)[0].shape == (0, 7)


def test_two_buffers_that_take_turns(device):
    def leapfrog(x, state):
        u, old = state
        old.mul_(-0.5).add_(u.roll(1, 1) + x).pow_(1)
        return u.sum(1), (old, u)

    xs, found = torch.randn(7, 2, 3, device=device), []
    for options in ({"strict": True}, {"schedule": "loop"}):
        u, old = xs[0].clone(), xs[1].clone()
        ys, last = rf.Recurrence(leapfrog, returns_output=True, **options)(xs, (u, old))
        assert last[0] is old and last[1] is u
        found.append([ys, u, old])
    assert_all_close(*found, 1e-12)
    assert "earlier outputs" in rf.Recurrence(lambda x, h: h.add_(x)).explain(xs, u).reason


def test_a_long_simulation_keeps_a_small_part_of_its_history(device):
    def wave(_, state, speed):
        u, old = state
        return 2 * u - old + speed * (u.roll(1, 0) + u.roll(1, 1) - 2 * u).tanh(), u

    layer, steps = rf.Recurrence(wave, output=lambda state: None, strict=True), 4000
    u, speed = (torch.rand(64, 64, device=device, requires_grad=True) for _ in range(2))

    def run():
        final = layer(None, (u, u), context=0.01 * speed, steps=steps)[1][0]
        return final.sum().backward() if final.requires_grad else None

    assert timing.peak_megabytes(run, device) < 0.1 * steps * u.nbytes / 2**20
    assert timing.peak_megabytes(torch.no_grad()(run), device) < 20 * u.nbytes / 2**20


def test_wrong_arguments():
    layer, h = rf.Recurrence(lambda x, h: h * 2), torch.ones(2, 3)
    for arguments, named in [
        ((None, h), {}),
        ((None, h), {"steps": -1}),
        ((h[None], h), {"steps": 1}),
    ]:
        with pytest.raises(rf.RecurrenceError, match="steps"):
            layer(*arguments, **named)
    with pytest.raises(rf.RecurrenceError, match="checkpoint_every"):
        rf.Recurrence(layer.cell, checkpoint_every=0)
    with pytest.raises(rf.RecurrenceError, match="batch"):
        rf.Recurrence(lambda x, h: h + x.T @ x)(
            torch.ones(4, 2, 3), torch.ones(3, 3), lengths=[1, 2]
        )


def transformed(layer, xs):
    parameters, func = dict(layer.named_parameters()), torch.func

    def loss(parameters, xs):
        return func.functional_call(layer, parameters, (xs,))[0].square().sum()

    def along(f):
        return lambda xs: func.jvp(f, (xs,), (xs.cos(),))[1]

    outputs = lambda xs: layer(xs)[0]  # noqa: E731
    per_sample = func.vmap(func.grad(loss), (None, 1))(parameters, xs[:, :, None])
    return tensors(
        [
            per_sample,
            along(outputs)(xs),
            along(along(outputs))(xs),
            func.hessian(loss, 1)(parameters, xs[:3, :1]),
        ]
    )


def test_transforms_stay_fused(device, monkeypatch):
    cell, xs = nn.LSTMCell(3, 4).to(device), torch.randn(5, 2, 3, device=device)
    expected = transformed(rf.Recurrence(cell, schedule="loop"), xs)
    monkeypatch.delattr("refluent.recurrent.engine.run_loop")
    monkeypatch.delattr("refluent.shaped.scan._plainly")
    assert_all_close(transformed(rf.Recurrence(cell), xs), expected, 1e-9)


def test_outputs_may_be_changed_in_place_and_parameters_frozen():
    cell, xs, state = real_cell("crf_forward")
    found = []
    for schedule in (None, "loop"):
        ys, last = rf.Recurrence(cell.requires_grad_(False), schedule=schedule)(xs, state)
        found.append(values_and_gradients(ys.mul_(2)[-1] + last, (xs, state)))
    assert_all_close(*found, 1e-9)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["mamba", "conv_gru", "bahdanau"])
def test_autocast(name, dtype, device):
    torch.set_default_dtype(torch.float32)
    cell, *given = real_cells.CELLS[name]("cpu")[:3]
    with torch.autocast(device.type, dtype):
        like_the_loop(cell, *given, device=device, tolerance=20 * torch.finfo(dtype).eps)


def test_compiled_with_one_graph_for_any_length(device):
    torch.compiler.reset()  # Dynamo remembers which sizes it has seen change in other tests.
    layer, twin = (
        rf.Recurrence(cell := Attending().to(device), strict=True),
        rf.Recurrence(cell, schedule="loop"),
    )
    context, graphs = {k: x.to(device) for k, x in context_of(7).items()}, []

    def backend(graph, inputs):
        graphs.append(len(graph.graph.nodes))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    for steps in (5, 9, 30):
        xs = torch.randn(steps, 3, 4, device=device, requires_grad=True)
        found = [
            values_and_gradients(f(xs, context=context), (xs, [*cell.parameters()]))
            for f in (compiled, twin)
        ]
        assert_all_close(*found, 1e-9)
    assert len(graphs) == 2 and max(graphs) < 30
    cell.rnn = copy.deepcopy(cell.rnn)
    cell.rnn.forward = lambda x, h: x[:, 4:] - h
    torch.testing.assert_close(compiled(xs, context=context), twin(xs, context=context))


@pytest.mark.parametrize("name", ["bahdanau", "kalman", "conv_gru"])
def test_steps_replayed_as_graphs(name, gpu):
    cell, xs, state, parameters = real_cells.CELLS[name](gpu, torch.float64)
    layer = rf.Recurrence(cell, reverse=name == "kalman", schedule="stepwise")
    twin = rf.Recurrence(cell, reverse=layer.reverse, schedule="loop")
    for steps in (70, 21, 70):
        xs = torch.randn(steps, *xs.shape[1:], device=gpu, requires_grad=True)
        found = [values_and_gradients(f(xs, state), (xs, state, parameters)) for f in (layer, twin)]
        assert_all_close(*found, 1e-8)
    assert any(x._graphs for x in replaying._workspaces.values())


@pytest.mark.parametrize("name", ["mamba", "spiking_lif"])
def test_a_warm_call_of_a_resident_cell_is_one_node(name, tiled_for_warps):
    cell, *given = real_cell(name)
    layer = rf.Recurrence(cell, schedule="resident")
    nodes = [tensors(layer(*given))[0].grad_fn for _ in range(3)]
    assert type(nodes[-1]).__name__ == "_NodeBackward"


GAIN = 0.5


def leak(x, h):
    return torch.tanh(x + GAIN * h.flip(0))


def test_an_operator_that_a_package_implements_in_python(device, monkeypatch):
    """As SpikingJelly's neurons are. The cell names the operator, and never the function."""
    name = f"leak_on_{device.type}"
    library = torch.library.Library("neurons", "FRAGMENT")
    library.define(f"{name}(Tensor x, Tensor h) -> Tensor")
    library.impl(name, leak, "Autograd")
    operator = getattr(torch.ops.neurons, name).default
    xs = torch.randn(5, 2, 3, device=device)
    layers = like_the_loop(lambda x, h: operator(x, h), xs, xs[0], device=device)
    monkeypatch.setitem(globals(), "GAIN", 2.0)
    assert_all_close(*(tensors(layer(xs, xs[0])) for layer in layers), 1e-9)


SURROGATE = """
import torch
GAIN = 2.0

class Spike(torch.autograd.Function):
    forward = staticmethod(lambda x: (x > 0).to(x.dtype))
    setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
    backward = staticmethod(lambda ctx, slope: slope * GAIN * ctx.saved_tensors[0].cos())

def fire(h):
    return Spike.apply(h)
"""


def test_a_package_that_imports_its_surrogate_at_the_first_step(device, monkeypatch, tmp_path):
    """As SpikingJelly does in float64. No argument of this `forward` tells its class."""
    name, folder = f"neuron_on_{device.type}", tmp_path / "site-packages"
    folder.mkdir()
    (folder / f"{name}_surrogate.py").write_text(SURROGATE)
    step = f"def step(x, h):\n from {name}_surrogate import fire\n return x + h / 2 - fire(h)"
    (folder / f"{name}.py").write_text(step)
    monkeypatch.syspath_prepend(folder)
    step = importlib.import_module(name).step
    layers = [rf.Recurrence(step, strict=True), rf.Recurrence(step, schedule="loop")]
    xs = torch.randn(5, 2, 3, device=device, requires_grad=True)
    for gain in (2.0, 3.0):
        assert_all_close(*(values_and_gradients(x(xs, xs[0]), xs) for x in layers), 1e-9)
        sys.modules[f"{name}_surrogate"].GAIN += gain
