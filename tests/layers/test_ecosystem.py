"""The layers under PyTorch's compilers, transforms and copies."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import refluent as rf


def every_layer():
    return rf.Chain(
        rf.Conv(2, 4, (2, 3), torch.tanh, padding="same"),
        rf.BatchNorm(4),
        rf.SkipConnection(rf.CrossCor(4, 4, (3, 3), nn.SiLU(), padding=1, groups=2)),
        rf.Parallel(torch.add, rf.MaxPool((2, 2)), rf.MeanPool((2, 2))),
        rf.ConvTranspose(4, 3, (4, 3), stride=2, padding="same"),
        rf.Maxout(rf.GlobalMaxPool(), rf.GlobalMeanPool()),
        nn.Flatten(),
        torch.sin,
        rf.Scale(3),
        head=rf.Dense(3, 2),
    )


def images(*shape, **options):
    return torch.randn(*shape, 2, 6, 6, **options)


def value_and_gradient(call, model, x):
    y = call(x)
    return y, torch.autograd.grad(y.square().sum(), list(model.parameters()))


def test_compiles_as_one_graph(device):
    model, x = every_layer().to(device), images(3, device=device)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(value_and_gradient(compiled, model, x), value_and_gradient(model, model, x))


def test_a_copy_of_a_compiled_model_uses_its_own_weights():
    in_place, x = rf.Dense(2, 2), torch.randn(2)
    in_place.compile(backend="eager")
    for model in (in_place, torch.compile(rf.Dense(2, 2), backend="eager")):
        before = model(x)
        assert_close(rf.fmap(torch.neg, model)(x), -before)


def test_traces_with_fx():
    model, x = nn.Sequential(every_layer()[:1]), images(3)
    assert_close(torch.fx.symbolic_trace(model)(x), model(x))


def test_torch_func(device):
    model = rf.f64(every_layer().eval().to(device))
    x, parameters = images(3, device=device).double(), dict(model.named_parameters())

    def loss(parameters, image):
        return torch.func.functional_call(model, parameters, image[None]).square().sum()

    per_image = torch.func.vmap(torch.func.grad(loss), (None, 0))(parameters, x)
    (expected,) = rf.gradient(lambda model: model(x[1:2]).square().sum(), model)
    assert_close({name: rows[1] for name, rows in per_image.items()}, expected)

    direction, step = torch.randn_like(x), 1e-6
    _, tangent = torch.func.jvp(model, (x,), (direction,))
    assert_close(tangent, (model(x + step * direction) - model(x - step * direction)) / (2 * step))
    assert_close(torch.func.jacrev(model)(x).flatten(2) @ direction.flatten(), tangent)


def test_autocast(device):
    model, x = every_layer().to(device), images(3, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        y, gradients = value_and_gradient(model, model, x)
    assert y.dtype == torch.bfloat16
    assert all(gradient.dtype == torch.float32 for gradient in gradients)
    assert_close(y.float(), model(x), rtol=0.05, atol=0.05)


def test_builds_on_the_meta_device_and_materialises():
    with torch.device("meta"):
        model = every_layer()
        assert model(images(3)).shape == (3, 2)
    model.to_empty(device="cpu")
    torch.manual_seed(1)
    for module in model.modules():
        getattr(module, "reset_parameters", lambda: None)()
    torch.manual_seed(1)
    assert_close(model.state_dict(), every_layer().state_dict())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies(duplicate):
    model, x = every_layer(), images(3)
    twin = duplicate(model)
    assert torch.equal(twin(x), model(x))
    assert twin[0].kernel.data_ptr() != model[0].kernel.data_ptr()
    assert repr(twin) == repr(model)
