import dataclasses

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import refluent as rf


@dataclasses.dataclass
class Line:
    slope: torch.Tensor
    power: int


def test_the_gradient_is_shaped_like_the_arguments(device):
    x = torch.tensor([1.0, 2.0], device=device)
    nest = {"line": Line(x + 2, 2), "unused": [x + 1, torch.arange(2)], "name": "a"}
    d_nest, d_x, d_function = rf.gradient(
        lambda n, x, f: f(n["line"].slope * x ** n["line"].power), nest, x, torch.sum
    )
    assert d_nest["line"].slope.tolist() == [1, 4] and d_x.tolist() == [6, 16]
    assert d_nest["unused"][0].tolist() == [0, 0]
    assert [d_nest["line"].power, d_nest["unused"][1], d_nest["name"], d_function] == [None] * 4
    assert not x.requires_grad and not d_x.requires_grad


def test_a_modules_part_is_keyed_like_its_parameters_and_grad_is_left_alone():
    model, x = rf.Chain(rf.Dense(2, 2, torch.tanh), rf.Dense(2, 2), rf.Dense(2, 2)), torch.ones(2)
    model[1].weight = model[0].weight
    model[2].bias.requires_grad_(False)
    (grads,) = rf.gradient(lambda m: m(x).square().sum(), model)
    assert all(p.grad is None for p in model.parameters())
    model(x).square().sum().backward()
    assert_close(grads, {name: p.grad for name, p in model.named_parameters()})


def test_a_tied_tensor_has_its_whole_gradient_at_each_place():
    w = torch.randn(2, 3)
    (grads,) = rf.gradient(lambda n: n[0].sum() + 2 * n[1].sum() + 4 * n[2].sum(), [w, w, w.T])
    assert_close(grads, [torch.full((2, 3), 7.0)] * 2 + [torch.full((3, 2), 7.0)])
    stepped = rf.fmap(torch.sub, [w, w, w.T], grads)
    assert_close(stepped, [w - 7, w - 7, w.T - 7])


def test_a_view_of_a_modules_parameter_is_tied_to_it():
    layer = nn.Linear(3, 2, bias=False)
    (grads,) = rf.gradient(lambda n: n[0].weight.sum() + n[1].sum(), (layer, layer.weight.T))
    assert_close(grads, ({"weight": torch.full((2, 3), 2.0)}, torch.full((3, 2), 2.0)))


@pytest.mark.parametrize("requires_grad", [False, True])
def test_separate_arguments_and_closures_are_separate(requires_grad):
    x = torch.tensor(3.0, requires_grad=requires_grad)
    assert rf.gradient(lambda a, b: a * b**2 * x, x, x) == (27, 54)
    assert x.grad is None


def test_auxiliary_results():
    x = torch.tensor([1.0, 2.0])
    (loss, extra), (grad,) = rf.value_and_gradient(lambda x: (x @ x, {"twice": 2 * x}), x)
    assert (loss.item(), extra["twice"].numpy().tolist(), grad.tolist()) == (5, [2, 4], [2, 4])
    assert not loss.requires_grad


def test_gradients_nest():
    x = torch.tensor(2.0)
    assert rf.gradient(lambda x: rf.gradient(lambda y: y**3, x)[0], x) == (12,)
    assert rf.gradient(lambda x: x * rf.gradient(lambda y: x + y, x)[0], x) == (1,)
    (slope,) = rf.gradient(lambda y: y**3, x.requires_grad_(), create_graph=True)
    assert torch.autograd.grad(slope, x) == (12,)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_works_where_gradients_are_off(mode):
    with mode():
        assert rf.gradient(lambda x: rf.f64(x) ** 2, torch.tensor(3.0)) == (6,)


def test_jacobian():
    model, x = rf.Dense(3, 4, torch.tanh), torch.randn(2, 3)
    actual = rf.jacobian(lambda m, x, _: m(x), model, x, "constant")
    expected = torch.func.jacrev(lambda p, x: torch.func.functional_call(model, p, x), (0, 1))(
        dict(model.named_parameters()), x
    )
    assert_close(actual, (*expected, None))


def test_jacobians_of_ties_scalars_and_gradients():
    w = torch.randn(2, 3)
    ((of_w, of_transposed),) = rf.jacobian(lambda n: n[0] @ n[1], [w, w.T])
    assert_close(of_w, torch.func.jacrev(lambda w: w @ w.T)(w))
    assert_close(of_transposed, of_w.mT)
    assert rf.jacobian(torch.square, torch.tensor(3.0)) == (6,)
    assert rf.jacobian(lambda w: w[:0], w)[0].shape == (0, 3, 2, 3)
    (hessian,) = rf.jacobian(lambda x: rf.gradient(lambda y: y.pow(3).sum(), x)[0], w[0])
    assert_close(hessian, torch.diag(6 * w[0]))


def test_a_constant_row_of_a_jacobian_is_zero():
    (jacobian,) = rf.jacobian(lambda x: torch.cat([x, torch.ones(1)]), torch.ones(1))
    assert jacobian.tolist() == [[1], [0]]


@pytest.mark.parametrize(
    ("f", "argument", "message"),
    [
        (lambda x: x, torch.ones(2), r"one real number.*shape \(2,\)"),
        (lambda x: x.sum().item(), torch.ones(2), "got float"),
        (lambda x: (x.sum(), x), torch.ones(2), "value_and_gradient"),
        (lambda x: x.sum().detach(), torch.ones(2), "No differentiable operation"),
        (lambda m: rf.f64(m).weight.sum(), nn.Linear(1, 1), "a copy of the model"),
        (lambda x: x * x, 3.0, "wrap them in torch.tensor"),
    ],
)
def test_what_has_no_gradient_is_refused(f, argument, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        rf.gradient(f, argument)


@pytest.mark.parametrize("tracked", [False, True])
def test_an_argument_that_is_overwritten_is_refused(tracked):
    x = torch.ones(2, requires_grad=tracked) * 3
    with pytest.raises(RuntimeError, match="clone it inside f"):
        rf.gradient(lambda x: x.mul_(2).square().sum(), x)


def test_a_transfer_inside_the_function_is_differentiated():
    x = torch.tensor([1.0, 2.0])
    assert rf.gradient(lambda x: rf.f64(x).square().sum(), x)[0].tolist() == [2, 4]
