"""Launches that read one tensor share a buffer for its gradient, and nobody can tell."""

import gc
import math
import random
import weakref

import pytest
import torch
from support.kernels import check_derivatives, doubles

from refluent import simt
from refluent.simt import accumulation, auxiliary


@pytest.fixture(autouse=True)
def _of_any_size(monkeypatch):
    monkeypatch.setattr(accumulation, "FEWEST_BYTES", 0)


@simt.jit
def advance(now, before, gains, partner, after):
    i = simt.grid(1)
    after[i] = math.sin(now[partner[i]]) * gains[i % gains.size] - 0.5 * before[i]


def partners(x):
    return torch.arange(len(x), device=x.device) ** 2 % len(x)


def launched(now, before, gains):
    advance.forall(len(now))(now, before, gains, partners(now), after := torch.empty_like(now))
    return after


def plain(now, before, gains):
    return now[partners(now)].sin() * gains.repeat(len(now) // len(gains)) - 0.5 * before


def states(step, x, gains, steps=20):
    found = [x, x]
    for _ in range(steps):
        found.append(step(found[-1], found[-2], gains))
    return found


def leaves(device, dtype=torch.float64):
    return [doubles(n).to(device, dtype).requires_grad_() for n in (12, 4)]


def agree(run, device):
    """`run(step, x, gains)` gives gradients. Later runs are replays."""
    given = leaves(device)
    expected = run(plain, *given)
    for _ in range(3):
        torch.testing.assert_close(run(launched, *given), expected)


def test_every_order_and_mode(device):
    ours, theirs = (lambda x, w, f=f: states(f, x, w)[-1] for f in (launched, plain))
    check_derivatives(ours, theirs, doubles(12), doubles(4), device=device)


def test_few_buffers_are_zeroed(device, monkeypatch):
    @simt.jit
    def fresh(x, gains, y):
        i = simt.grid(1)
        y[i] = x[i] * gains[i % gains.size]

    made, zeros = [], auxiliary.zeros
    monkeypatch.setattr(
        auxiliary, "zeros", lambda shape, *a: made.append(shape) or zeros(shape, *a)
    )
    y, gains = leaves(device)
    for _ in range(2 * accumulation.MOST_ADDENDS):
        fresh.forall(12)(y, gains, y := torch.empty_like(y))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):  # No replays.
        y.sum().backward()
    assert made.count(gains.shape) == 2


@pytest.mark.parametrize("seed", range(8))
def test_random_graphs_among_other_operations(seed, device):
    def run(step, x, gains):
        choose, found = random.Random(seed), [x, x.cos()]
        for _ in range(30):
            a, b = (choose.choice(found[-3:]) for _ in "ab")
            found.append(a * b if choose.random() < 0.2 else step(a, b, choose.choice([gains, a])))
        loss = sum(y.sum() for y in choose.sample(found, 3)) + found[-1].square().sum()
        asked = [x, gains], choose.sample(found, 2), found[-4:-3], [gains]
        options = {"retain_graph": True, "materialize_grads": True}
        return [torch.autograd.grad(loss, wanted, **options) for wanted in asked]

    agree(run, device)


def test_hooks_on_tensors_see_whole_gradients(device):
    def run(step, x, gains):
        found, seen = states(step, x, gains), []
        found[9].register_hook(lambda g: seen.append(g) or 2 * g)
        found[5].register_hook(seen.append)
        return torch.autograd.grad(found[-1].sum(), (x, gains)), seen

    agree(run, device)


def test_a_hook_on_a_node_sees_its_own_gradients(device):
    def run(step, x, gains):
        found = states(step, x, gains, 3 if step is plain else 6)
        if step is plain:
            found.append(plain(found[-1], found[-2], gains.detach()))
            for _ in range(2):
                found.append(plain(found[-1], found[-2], gains))
        else:
            found[5].grad_fn.register_hook(lambda given, _: (*given[:3], 0 * given[3]))
        return torch.autograd.grad(found[-1].sum(), (x, gains))

    agree(run, device)


def test_a_node_that_is_called_by_hand(device):
    x, gains = leaves(device)
    *_, before, now, after = states(launched, x, gains, 3)
    expected = torch.autograd.grad(plain(now.detach(), before.detach(), gains).sum(), gains)
    with torch.no_grad():
        torch.testing.assert_close(after.grad_fn.apply(torch.ones_like(x))[3], expected[0])


def test_batched_gradients(device):
    def run(step, x, gains):
        seeds = torch.eye(12, dtype=x.dtype, device=device)[:3]
        last = states(step, x, gains, 4)[-1]
        return torch.autograd.grad(last, (x, gains), seeds, is_grads_batched=True)

    agree(run, device)


def test_a_pass_that_failed_leaves_no_trace(device):
    def run(step, x, gains):
        found = states(step, x, gains)
        hook = found[10].register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            torch.autograd.grad(found[-1].sum(), (x, gains), retain_graph=True)
        hook.remove()
        return torch.autograd.grad(found[-1].sum(), (x, gains))

    agree(run, device)


def test_an_unwanted_gradient_is_freed(device, monkeypatch):
    totals, handed = [], accumulation.Handed
    watched = lambda x, *rest: totals.append(weakref.ref(x)) or handed(x, *rest)  # noqa: E731
    monkeypatch.setattr(accumulation, "Handed", watched)
    found = states(launched, *leaves(device))
    torch.autograd.grad(found[-1].sum(), found[-3], retain_graph=True)
    gc.collect()
    assert totals
    assert not any(x() is not None for x in totals)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_narrower_types(dtype, device):
    given = leaves(device, dtype)
    exact = [x.detach().double().requires_grad_() for x in given]
    found = torch.autograd.grad(states(launched, *given, 3)[-1].sum(), given)
    expected = torch.autograd.grad(states(plain, *exact, 3)[-1].sum(), exact)
    tolerance = 16 * torch.finfo(dtype).eps
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, check_dtype=False)


def test_launches_on_two_streams(gpu):
    side = torch.cuda.Stream()

    def run(step, x, gains):
        first = step(x, x, gains)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            second = step(first, x, gains)
        torch.cuda.current_stream().wait_stream(side)
        second.register_hook(lambda _: torch.cuda._sleep(10**7))
        return torch.autograd.grad(step(second, first, gains).sum(), (x, gains))

    agree(run, gpu)
