"""A launch as an in-place PyTorch operation."""

import gc
import math
import weakref

import pytest
import torch
from support.kernels import check_derivatives, doubles
from torch.func import jacfwd
from torch.utils.checkpoint import checkpoint

from refluent import simt
from refluent.simt import Duplicated


@simt.jit
def advance(old, rate, new):
    i = simt.grid(1)
    new[i] = old[i] + rate * math.sin(old[i - 1]) * old[i]


def advanced(u, rate, steps=1):
    for _ in range(steps):
        u = u + rate * u.roll(1).sin() * u
    return u


def step(u, rate):
    new = torch.empty_like(u)
    advance.forall(len(u))(u, rate, new)
    return new


def swapping(u, rate):
    a, b = u.clone(), torch.empty_like(u)
    for _ in range(5):
        advance.forall(len(u))(a, rate, b)
        a, b = b, a
    return a


def test_two_buffers_swapped_across_launches_with_a_0d_parameter(device):
    check_derivatives(swapping, lambda *x: advanced(*x, 5), doubles(6), doubles(), device=device)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    u, rate = (x.to(device).requires_grad_() for x in (doubles(6), doubles()))
    expected = torch.autograd.grad(advanced(u, rate, 5).square().sum(), (u, rate))
    checkpoint(swapping, u, rate, use_reentrant=reentrant).square().sum().backward()
    torch.testing.assert_close((u.grad, rate.grad), expected)


def test_each_row_of_a_buffer_from_the_one_before(device):
    def run(u, rate):
        buffer = u.new_empty(4, 6)
        buffer[0] = u
        for t in range(3):
            advance.forall(6)(buffer[t], rate, buffer[t + 1])
        return buffer

    def reference(u, rate):
        return [advanced(u, rate, t) for t in range(4)]

    check_derivatives(run, reference, doubles(6), doubles(), device=device)


def test_several_written_views_of_one_workspace(device):
    @simt.jit
    def both(x, a, b):
        i = simt.grid(1)
        a[i], b[i] = x[i] * x[i] + a[i], math.exp(x[i]) * b[i]

    def run(x):
        workspace = x.new_ones(4, 3)
        a, b, c = workspace[:, 0], workspace[:, 1], workspace[:, 2]
        both.forall(4)(x, a, b)
        both.forall(4)(b, c, a)
        return workspace

    def reference(x):
        return torch.stack([(x * x + 1) * x.exp().exp(), x.exp(), x.exp() ** 2 + 1], 1)

    check_derivatives(run, reference, doubles(4), device=device)


def test_a_launch_without_gradients_cannot_spoil_a_saved_tensor(device):
    u, rate = doubles(6).to(device), doubles().to(device).requires_grad_()
    expected = torch.autograd.grad(advanced(u, rate).sum(), rate)
    ours, pytorchs = step(u, rate), u * rate
    with torch.no_grad():
        advance.forall(6)(torch.ones_like(u), rate, u)
    torch.testing.assert_close(torch.autograd.grad(ours.sum(), rate), expected)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        pytorchs.sum().backward()


def test_pytorch_overwriting_a_saved_input_raises_even_if_a_launch_follows(device):
    u, rate = doubles(6).to(device), doubles().to(device).requires_grad_()
    result = step(u, rate)
    u.add_(1)
    advance.forall(6)(torch.ones_like(u), 0.5, u)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_saved_inputs_are_not_copied_and_are_freed_by_backward(device):
    u, rate = doubles(6).to(device), doubles().to(device).requires_grad_()
    result = step(u, rate)
    assert u.data_ptr() in [x.data_ptr() for x in result.grad_fn.saved_tensors]
    storage = weakref.ref(u.untyped_storage())
    del u
    result.sum().backward()
    gc.collect()
    assert storage() is None


def test_backward_leaves_the_cotangent_alone(device):
    @simt.jit
    def cube(x):
        x[simt.grid(1)] **= 3

    x = doubles(4).to(device).requires_grad_()
    y, cotangent = x.clone(), torch.ones_like(x)
    cube.forall(4)(y)
    y.backward(cotangent)
    assert torch.equal(cotangent, torch.ones_like(x))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: torch.func.grad(lambda u, r: f(u, r).square().sum(), (0, 1)),
        lambda f: torch.func.jacrev(f, (0, 1)),
        lambda f: torch.func.jacfwd(f, (0, 1)),
        lambda f: torch.func.hessian(lambda u, r: f(u, r).square().sum(), (0, 1)),
        lambda f: torch.func.jacrev(torch.func.jacfwd(f)),
        lambda f: lambda u, r: jacfwd(jacfwd(jacfwd(f, 1), 1), 1)(u, r),
        lambda f: lambda u, r: torch.func.vmap(f, (1, None))(torch.stack([u, u * 2], 1), r),
        lambda f: (
            lambda u, r: torch.func.vmap(torch.func.grad(lambda u: f(u, r).prod()))(u.view(2, 2))
        ),
    ],
    ids=[
        "grad",
        "jacrev",
        "jacfwd",
        "hessian",
        "reverse over forward",
        "third order",
        "vmap",
        "vmap of grad",
    ],
)
def test_torch_func(device, transform):
    u, rate = doubles(4).to(device), doubles().to(device)
    expected = transform(lambda u, rate: advanced(u, rate, 5))(u, rate)
    torch.testing.assert_close(transform(swapping)(u, rate), expected)


def test_vmap_asks_for_a_batched_output(device):
    def run(u):
        advance.forall(3)(u, 0.5, torch.empty(3, device=device))

    with pytest.raises(ValueError, match="empty_like"):
        torch.func.vmap(run)(torch.ones(2, 3, device=device))


def test_explicit_vjp_adds_to_what_was_read_and_consumes_what_was_written(device):
    u, rate, new = (x.to(device) for x in (doubles(6), doubles(), doubles(7)))
    du, drate, dnew = (torch.rand_like(x) for x in (u, rate, new))
    value, pull = torch.func.vjp(advanced, u, rate)
    expected = [a + b for a, b in zip((du, drate), pull(dnew[:6]), strict=True)]
    kept = dnew[6].item()
    advance.vjp[2, 3](Duplicated(u, du), Duplicated(rate, drate), Duplicated(new, dnew))
    torch.testing.assert_close([new[:6], du, drate], [value, *expected])
    assert dnew.tolist() == [0] * 6 + [kept]


def test_explicit_jvp_treats_plain_arguments_as_constants(device):
    u, rate, du = (x.to(device) for x in (doubles(6), doubles(), doubles(6)))
    new, dnew = torch.empty_like(u), torch.full_like(u, math.nan)
    advance.jvp.forall(6)(Duplicated(u, du), rate, Duplicated(new, dnew))
    torch.testing.assert_close(
        (new, dnew), torch.func.jvp(lambda u: advanced(u, rate), (u,), (du,))
    )


def test_a_derivative_passes_through_a_plain_workspace(device):
    @simt.jit
    def through(x, work, y):
        t = simt.threadIdx.x
        work[t] = x[t] * x[t]
        simt.syncthreads()
        y[t] = work[3 - t]

    x = doubles(4).to(device)
    dx, y = torch.zeros_like(x), torch.empty_like(x)
    through.vjp[1, 4](Duplicated(x, dx), torch.empty_like(x), Duplicated(y, torch.ones_like(x)))
    torch.testing.assert_close(dx, 2 * x)


def test_empty_tensors_and_the_meta_device(device):
    for place, n in ((device, 0), ("meta", 5)):
        u = torch.ones(n, device=place, requires_grad=True)
        step(u, 0.5).sum().backward()
        assert (u.grad.shape, u.grad.device) == (u.shape, u.device)


def test_gradients_that_are_batched_or_implicitly_zero(device):
    u, rate = doubles(4).to(device).requires_grad_(), doubles().to(device)
    assert not torch.autograd.grad(step(u, rate).sgn().sum(), u)[0].any()
    found, expected = (
        torch.autograd.functional.jacobian(f, (u, rate), vectorize=True) for f in (step, advanced)
    )
    torch.testing.assert_close(found, expected)


def test_a_buffer_kept_from_the_last_training_step_asks_to_be_detached():
    u, rate, new = doubles(4), doubles().requires_grad_(), doubles(4)
    advance.forall(4)(u, rate, new)
    new.sum().backward()
    advance.forall(4)(u, rate, new)
    with pytest.raises(RuntimeError, match=r"(?s)second time.*advance.*detach"):
        new.sum().backward()


def test_an_input_overwritten_between_the_first_derivative_and_the_second(device):
    u, rate = doubles(4).to(device), doubles().to(device).requires_grad_()

    def slope(f):
        return torch.autograd.grad(f(u, rate).square().sum(), rate, create_graph=True)[0]

    expected, first = torch.autograd.grad(slope(advanced), rate), slope(step)
    with torch.no_grad():
        advance.forall(4)(torch.ones_like(u), rate, u)
    torch.testing.assert_close(torch.autograd.grad(first, rate), expected)
