"""Checks a kernel's values and derivatives against plain PyTorch code in float64."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.autograd import forward_ad

from refluent import simt
from refluent.simt import taping


def doubles(*shape, low=-1.0, high=1.0):
    return torch.rand(shape, dtype=torch.float64) * (high - low) + low


def check_derivatives(run, reference, *inputs, device, smooth=True, tolerance=1e-9):
    """`run` launches kernels and `reference` is PyTorch code; each gives a tensor or several.

    Compares values, gradients and tangents, and if `smooth` also runs `gradgradcheck`. Both
    functions get copies, which they may overwrite.
    """
    floats = [k for k, x in enumerate(inputs) if x.is_floating_point()]

    def on(device, function):
        def wrapped(*differentiated):
            arguments = [x.to(device, copy=True) for x in inputs]
            for place, x in zip(floats, differentiated, strict=True):
                arguments[place] = x.to(device, copy=True)
            results = function(*arguments)
            results = (results,) if isinstance(results, torch.Tensor) else results
            return torch.cat([x.flatten() for x in results]).cpu()

        return wrapped

    def close(actual, expected):
        torch.testing.assert_close(
            actual, expected.to(actual.dtype), rtol=tolerance, atol=tolerance
        )

    ours, theirs = on(device, run), on("cpu", reference)
    xs = [inputs[k].clone().requires_grad_() for k in floats]
    exact = [x.detach().double().requires_grad_() for x in xs]
    actual, expected = ours(*xs), theirs(*exact)
    close(actual, expected)

    cotangent = torch.randn_like(actual)
    options = {"materialize_grads": True, "create_graph": True}
    seed = cotangent.double().requires_grad_()
    wanted = torch.autograd.grad(expected, exact, seed, **options)
    for found, gradient in zip(torch.autograd.grad(actual, xs, cotangent), wanted, strict=True):
        close(found, gradient)

    # The reference's tangent is the derivative of its gradient in the cotangent.
    tangents = [torch.randn_like(x) for x in xs]
    paired = sum((g * t).sum() for g, t in zip(wanted, tangents, strict=True)) + 0 * seed.sum()
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(x.detach(), t) for x, t in zip(xs, tangents, strict=True)]
        close(forward_ad.unpack_dual(ours(*duals)).tangent, torch.autograd.grad(paired, seed)[0])

    if smooth:
        assert torch.autograd.gradgradcheck(ours, xs, fast_mode=True, nondet_tol=1e-10)
    simt.synchronize()


def elementwise(function):
    """Runs a device function of some numbers on each element."""
    function = simt.jit(function)

    @simt.jit
    def apply(inputs, y):
        i = simt.grid(1)
        y[i] = function(*[x[i] for x in inputs])

    def run(*inputs):
        y = torch.empty_like(inputs[0])
        apply.forall(len(y))(inputs, y)
        return y

    return run


def writing(launch, shape=None):
    """Launches with a last argument of zeros, shaped like the first unless `shape` says."""

    def run(*inputs):
        y = inputs[0].new_zeros(inputs[0].shape if shape is None else shape)
        launch(*inputs, y)
        return y

    return run


# For `simt.taping`, so that even short loops run out of slots.
FEW_CHECKPOINTS = {
    "MOST_BYTES": {"cpu": 0, "cuda": 0},
    "SMALL_SHARE": {"cpu": 0, "cuda": 0},
    "SHORT_LOOP": 1,
    "LONGEST_SPAN": 2,
    "USUAL_SLOTS": (3, 3),
}


@contextmanager
def leaving_residuals():
    """Even small launches then leave them, however large they are."""
    with (
        mock.patch.object(taping, "work_to_repeat", lambda *_: 2**60),
        mock.patch.object(taping, "MOST_RESIDUALS", 2**20),
    ):
        yield
