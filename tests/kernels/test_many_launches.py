"""Launches over a batch, and over the steps of a history, cost no more than their work."""

import math
import sys

import pytest
import torch
from torch.func import grad, jacfwd, jacrev, vmap
from torch.utils._python_dispatch import TorchDispatchMode

from refluent import _torch_private, simt
from refluent.compiler.errors import DerivativeError
from refluent.simt import history
from refluent.simt.executable import Executable


@pytest.fixture
def launches(monkeypatch):
    seen, launch = [], Executable.launch
    monkeypatch.setattr(Executable, "launch", lambda *a, **k: seen.append(0) or launch(*a, **k))
    return seen


@simt.jit
def weigh(x, w, y):
    i = simt.grid(1)
    y[i] = math.sin(x[i] * w[i % w.size])


@simt.jit
def weigh_in_blocks(x, w, y):
    tile = simt.shared.array(2, x.dtype)
    t = simt.threadIdx.x
    i = (simt.blockIdx.z * simt.gridDim.x + simt.blockIdx.x) * 2 + t
    tile[1 - t] = x[i] * w[i % w.size]
    simt.syncthreads()
    if simt.gridDim.z * simt.gridDim.x * 2 == x.size:
        y[i] = math.sin(tile[1 - t])


LAUNCHES = [weigh.forall(12), weigh_in_blocks[6, 2], weigh_in_blocks[(2, 1, 3), 2]]


@pytest.mark.parametrize("launch", LAUNCHES, ids=["forall", "blocks", "blocks along z"])
def test_vmap_is_one_launch(launch, device, launches):
    def ours(x, w):
        launch(x, w, y := torch.empty_like(x))
        return y

    def plain(x, w):
        return (x * w.repeat(4)).sin()

    x, w = torch.randn(12, 50).to(device).double(), torch.randn(3).to(device).double()
    transforms = [
        lambda f: vmap(grad(lambda x, w: f(x, w).square().sum(), (0, 1)), (1, None))(x, w),
        lambda f: grad(lambda w: vmap(f, (1, None))(x, w).square().sum())(w),
        lambda f: vmap(vmap(f, (1, None)), (1, None))(x.view(12, 5, 10), w),
        lambda f: jacrev(f, (0, 1))(x[:, 0], w),
        lambda f: jacfwd(jacrev(lambda x: f(x, w).sum()))(x[:, 0]),
    ]
    for transform in transforms:
        launches.clear()
        torch.testing.assert_close(transform(ours), transform(plain))
        assert len(launches) <= 6


def test_a_race_in_one_sample_is_refused(device):
    @simt.jit
    def scatter(x, index, y):
        i = simt.grid(1)
        y[index[i]] = x[i] ** 2

    def loss(x, index):
        scatter.forall(4)(x, index, y := torch.zeros_like(x))
        return (y * torch.arange(4, device=device)).sum()

    x = torch.randn(3, 4, device=device)
    index = torch.stack([torch.randperm(4, device=device) for _ in x])
    racing = index.clone()
    racing[1, 0] = racing[1, 1]
    with pytest.raises(DerivativeError, match="data race"):
        vmap(grad(loss))(x, racing)
    torch.testing.assert_close(vmap(grad(loss))(x, index), 2 * x * index)


@simt.jit
def by_index(u, gains, t):
    i = simt.grid(1)
    before = u[t - 1, i] if t > 0 else 0.0
    u[t + 1, i] = math.sin(u[t, i - 1]) * gains[t] - 0.5 * before + 0.01 * u.shape[0]


@simt.jit
def by_slices(before, now, gains, t, steps, after):
    i = simt.grid(1)
    after[i] = math.sin(now[i - 1]) * gains[t] - 0.5 * before[i] * (t > 0) + 0.01 * (steps + 1)


@simt.jit
def push(u, gains, t, force):
    i = simt.grid(1)
    force[i, t] = math.sin(u[t, i - 1]) * gains[t]


@simt.jit
def move(force, u, t):
    i = simt.grid(1)
    u[t + 1, i] = force[i, t] - (0.5 * u[t - 1, i] if t else 0.0) + 0.01 * u.shape[0]


def simulate(style, x, gains, watch=lambda u: None):
    steps, n = len(gains), len(x)
    u, force = x.new_zeros(steps + 1, n), x.new_zeros(n, steps)
    u[0], rows = x, [x * 0, x]
    for t in range(steps):
        if style == "plain":
            rows.append(rows[-1].roll(1).sin() * gains[t] - 0.5 * rows[-2] + 0.01 * (steps + 1))
        elif style == "index":
            by_index.forall(n)(u, gains, t)
        elif style == "slices":
            by_slices.forall(n)(u[max(t - 1, 0)], u[t], gains, t, steps, u[t + 1])
        else:
            push.forall(n)(u, gains, t, force)
            move.forall(n)(force, u, t)
        if t == steps // 2:
            watch(u)
    return torch.stack(rows[1:]) if style == "plain" else u


@pytest.fixture
def small_histories(monkeypatch):
    monkeypatch.setattr(history, "FEWEST_BYTES", {"cpu": 1024, "cuda": 1024})


def derivatives(style, x, gains):
    u = simulate(style, x, gains)
    loss = u[-1].square().sum() + u[::7].sin().sum()
    first = torch.autograd.grad(loss, (x, gains), retain_graph=True)
    again = torch.autograd.grad(loss, (x, gains), create_graph=True)
    return u, first, torch.autograd.grad(sum(g.square().sum() for g in again), (x, gains))


@pytest.mark.parametrize("style", ["index", "slices", "two kernels"])
def test_a_history_has_the_loop_s_derivatives(style, device, small_histories):
    x, gains = (torch.rand(n, device=device).double().requires_grad_() for n in (9, 40))
    torch.testing.assert_close(derivatives(style, x, gains), derivatives("plain", x, gains))


class Keeping(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.results = []

    def __torch_dispatch__(self, function, types, arguments, named=None):
        self.results.append(function(*arguments, **named or {}))
        return self.results[-1]


def while_debugging(run):
    def read_variables(frame, *_):
        dict(frame.f_locals)
        return read_variables

    before = sys.gettrace()
    sys.settrace(read_variables)
    try:
        run()
    finally:
        sys.settrace(before)


def while_keeping_results(run):
    with Keeping():
        run()


SURROUNDINGS = {
    "eager": lambda run: run(),
    "compiled": lambda run: torch.compile(lambda: run(), backend="eager")(),
    "debugged": while_debugging,
    "in a mode": while_keeping_results,
}


@pytest.fixture(params=SURROUNDINGS)
def first_pass(request, small_histories):
    """The first backward pass through a history learns what an unshared gradient is like."""
    _torch_private._references_of_unshared.cache_clear()
    x = torch.rand(9, requires_grad=True)
    SURROUNDINGS[request.param](simulate("index", x, torch.rand(40)).square().sum().backward)


@pytest.mark.parametrize("style", ["index", "slices", "two kernels"])
def test_a_history_is_not_copied_for_each_step(style, first_pass):
    x, gains = torch.rand(512, requires_grad=True), torch.rand(100)

    def step():
        torch.autograd.grad(simulate(style, x, gains)[-1].sum(), x)

    step()
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert allocated < 40 * x.nbytes * len(gains)


@pytest.mark.parametrize("later", SURROUNDINGS)
def test_a_gradient_that_something_else_holds_is_left_alone(later, device, first_pass):
    x, gains = torch.rand(9, device=device, requires_grad=True), torch.rand(40, device=device)
    kept = []
    u = simulate("index", x, gains, lambda u: u.register_hook(lambda g: kept.extend([g, g + 0])))
    seed = torch.ones_like(u)
    SURROUNDINGS[later](lambda: u.backward(seed))
    assert torch.equal(*kept) and bool((seed == 1).all())
