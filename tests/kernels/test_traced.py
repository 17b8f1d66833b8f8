"""Kernels in compiled and traced graphs: each derivative is right or refused."""

import gc
import math
import weakref

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from refluent import simt
from refluent.compiler.errors import DerivativeError, LaunchError
from refluent.simt import carried
from refluent.simt.differentiation import Differentiation


@simt.jit
def wave(x, weight, y):
    i = simt.grid(1)
    y[i] = math.sin(x[i] * weight[i])


@simt.jit
def wave_in_place(x, weight):
    i = simt.grid(1)
    x[i] = math.sin(x[i] * weight[i])


def waved(x, weight):
    y = torch.empty_like(x)
    wave.forall(x.shape[0])(x, weight, y)
    return y


def overwriting_an_input(x, weight):
    wave_in_place.forall(len(x))(x, weight)
    return x * 2


def overwriting_what_was_read(x, weight):
    y = waved(x, weight)
    wave.forall(len(x))(y, weight, x)
    return x * 2


def compiled_gradients(function, x, weight):
    torch.compiler.reset()
    result = torch.compile(function, fullgraph=True)(x * 1, weight)
    return torch.autograd.grad(result.sum(), (x, weight))


def test_a_compiled_graph_that_overwrites_its_input(device):
    x, weight = (torch.randn(8, device=device, requires_grad=True) for _ in range(2))
    expected = torch.autograd.grad(2 * (x * weight).sin().sum(), (x, weight))
    torch.testing.assert_close(compiled_gradients(overwriting_an_input, x, weight), expected)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        compiled_gradients(overwriting_what_was_read, x, weight)


def tangent(function, x, weight):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, weight), weight)).tangent


def curvature(function, x, weight):
    (slope,) = torch.autograd.grad(function(x, weight).sum(), x, create_graph=True)
    return torch.autograd.grad((slope * x).sum(), x)


@pytest.mark.parametrize(
    ("derivative", "message"),
    [
        (tangent, "no forward mode"),
        (curvature, "no second derivative"),
    ],
)
def test_derivatives_that_a_traced_graph_lacks(derivative, message):
    x, weight = torch.randn(8, requires_grad=True), torch.randn(8)
    with pytest.raises(DerivativeError, match=f"kernel wave .*{message}"):
        derivative(make_fx(waved)(x, weight), x, weight)


def test_linearize_does_not_leave_the_launch_out():
    with pytest.raises(DerivativeError, match="cannot record kernel wave"):
        torch.func.linearize(lambda x: waved(x, x), torch.randn(8))


@pytest.mark.parametrize("traced_with_gradients", [False, True])
def test_a_gradient_that_the_trace_did_not_require(traced_with_gradients):
    x, weight = torch.randn(8, requires_grad=traced_with_gradients), torch.randn(8)
    y = make_fx(waved)(x, weight)(x, weight.requires_grad_())
    torch.testing.assert_close(torch.autograd.grad(y.sum(), weight)[0], x * (x * weight).cos())


def test_other_sizes_are_right_or_refused():
    small, large = torch.randn(4), torch.randn(6)
    symbolic = make_fx(waved, tracing_mode="symbolic")(small, small + 1)
    torch.testing.assert_close(symbolic(large, large), large.square().sin())
    for function, mode in (waved, "real"), (waved, "fake"), (overwriting_an_input, "symbolic"):
        with pytest.raises(LaunchError, match="for other sizes"):
            make_fx(function, tracing_mode=mode)(small.clone(), small)(large.clone(), large)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_tracers_that_cannot_follow_a_launch():
    x = torch.randn(4)
    for function in waved, make_fx(waved)(x, x + 1):
        function(x, x + 1)  # A warm launch takes a shortcut.
        with pytest.raises(LaunchError, match=r"torch.jit.trace cannot record .* kernel wave"):
            torch.jit.trace(function, (x, x + 1))
    for function in waved, lambda x, y: wave[1, 4](x, x, y):
        with pytest.raises(LaunchError, match=r"torch\.fx\.wrap"):
            torch.fx.symbolic_trace(function)


def compiled(function, fullgraph=True):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=fullgraph)


@simt.jit
def apply(function, x, y):
    i = simt.grid(1)
    y[i] = function(x[i])


def applied(function, x):
    y = torch.empty_like(x)
    apply.forall(x.shape[0])(function, x, y)
    return y


def graph_of(function, x):
    """What PyTorch's caches go by: the graph that Dynamo hands to a back end."""
    codes = []
    torch.compiler.reset()
    torch.compile(applied, backend=lambda graph, _: codes.append(graph.code) or graph)(function, x)
    return codes[0]


def multiplier(factor):
    return lambda v: factor * v


def with_slope(slope):
    function = simt.jit(lambda v: v)
    function.derivative(lambda v: slope)
    return function


@pytest.mark.parametrize("make", [multiplier, with_slope])
def test_a_graph_names_a_kernel_by_its_content(make):
    x = torch.ones(3)
    assert graph_of(make(2.0), x) == graph_of(make(2.0), x) != graph_of(make(3.0), x)


def test_inductors_cache_tells_active_arguments_apart(device):
    """`reset` forgets all but the disk caches, as a new process does."""
    for active in 0, 1, 0:
        torch.compiler.reset()
        inputs = [torch.tensor([2.0], device=device), torch.tensor([3.0], device=device)]
        inputs[active].requires_grad_()
        torch.compile(waved, fullgraph=True)(*inputs).backward()
        torch.testing.assert_close(inputs[active].grad, inputs[1 - active] * math.cos(6))


def test_functions_with_the_same_code_are_told_apart():
    function = compiled(applied)
    assert [function(multiplier(c), torch.ones(1)).item() for c in (2, 3)] == [2, 3]
    function = compiled(lambda x, c: applied(lambda v: c * v, x), fullgraph=False)
    assert [function(torch.ones(1), c).item() for c in (2.0, 3.0, 4.0)] == [2, 3, 4]


FACTOR = 1.0


def in_a_global():
    def change(value):
        global FACTOR
        FACTOR = value

    return lambda v: FACTOR * v**2, change


def in_a_closure():
    factor = 1.0

    def change(value):
        nonlocal factor
        factor = value

    return lambda v: factor * v**2, change


class Settings:
    factor = 1.0


def in_an_attribute():
    settings = Settings()
    return lambda v: settings.factor * v**2, lambda value: setattr(settings, "factor", value)


def in_an_array():
    table = np.ones(1)

    def change(value):
        table[0] = value

    return lambda v: table[0] * v**2, change


def in_a_rule():
    square = simt.jit(lambda v: v**2)
    return square, lambda value: square.derivative(lambda v: 2 * value * v)


VARIABLES = [in_a_global, in_a_closure, in_an_attribute, in_an_array]


def slope(y, x, **options):
    return torch.autograd.grad(y, x, **options)[0]


@pytest.mark.parametrize("variable", [*VARIABLES, in_a_rule])
def test_a_backward_pass_uses_what_its_forward_pass_used(variable):
    (function, change), x = variable(), torch.ones(1, requires_grad=True)
    in_a_graph, outputs = compiled(lambda x: applied(function, x)), {}
    for factor in 2.0, 3.0:
        change(factor)
        pullback = torch.func.vjp(lambda x: applied(function, x), x)[1]
        outputs[factor] = applied(function, x), in_a_graph(x), pullback
    change(5.0)
    applied(function, x)
    gc.collect()
    for factor, (eager, traced, pullback) in outputs.items():
        first = slope(eager, x, create_graph=True)
        assert first == slope(first, x) == slope(traced, x) == pullback(x)[0] == 2 * factor


@pytest.mark.parametrize("variable", VARIABLES)
def test_compiled_code_that_changes_what_its_kernel_reads(variable):
    function, change = variable()

    def twice(x):
        change(5.0)
        y = applied(function, x)
        change(1.0)
        return y + applied(function, x)

    change(1.0)
    assert compiled(twice, fullgraph=False)(torch.ones(1)) == 6
    with pytest.raises(RuntimeError, match="assigns to a variable that the kernel reads"):
        compiled(twice)(torch.ones(1))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("how", ["eager", "detached", "nested", "compiled"])
def test_checkpointing_recomputes_with_the_same_globals_or_raises(reentrant, how):
    function, change = in_a_closure()

    def step(x):
        return applied(function, x.detach() if how == "detached" else x) * x

    inner = compiled(step) if how == "compiled" else step
    region = (lambda x: checkpoint(step, x, use_reentrant=False) * 1) if how == "nested" else inner

    def forward(factor):
        change(factor)
        x = torch.ones(1, requires_grad=True)
        return x, checkpoint(region, x, use_reentrant=reentrant)

    # The factors of the forward pass, of another launch, and of the backward pass.
    for first, between, last in (2, 2, 3), (4, 4, 4), (5, 2, 5), (2, 3, 3), (3, 3, 2), (2, 2, 2):
        x, y = forward(first)
        forward(between)
        change(last)
        if first == last:
            y.backward()
            assert x.grad == first * (1 if how == "detached" else 3)
        else:
            with pytest.raises(RuntimeError, match="has changed since the forward pass"):
                y.backward()
    # After an error, PyTorch 2.11 leaves a checkpoint open. Collected during some later test, it
    # would remove that test's hooks for saved tensors.
    gc.collect()


@simt.jit
def shuffle_views(a, b, c):
    c[0] = a[0] + 1
    c[0] += a[0] * b[0]


def test_views_of_one_tensor_in_a_graph():
    def three_names(x):
        y = x * 1
        shuffle_views[1, 1](y[:1], y[:1], y[:1])
        return y[0]

    x = torch.full((2,), 2.0, requires_grad=True)
    y = compiled(three_names)(x)
    assert (y, slope(y, x).tolist()) == (12, [7, 0])
    for other in lambda y: y[:1], lambda y: y.detach().requires_grad_():
        with pytest.raises(LaunchError, match="writes `c`, which overlaps `a`"):
            make_fx(lambda x: shuffle_views[1, 1](other(y := x * 1), x, y))(x)  # noqa: B023


@simt.jit
def total(x, y):
    simt.atomic.add(y, 0, x[simt.grid(1)])


def test_half_precision_sums_in_a_graph_are_rounded_once(device):
    def summed(x):
        y = x.new_zeros(1)
        total.forall(x.shape[0])(x, y)
        return y

    x = torch.ones(1000, device=device, dtype=torch.bfloat16, requires_grad=True)
    y = compiled(summed)(x)
    assert (y, slope(y, x).tolist()) == (1000, [1] * 1000)


def test_a_lost_verdict_is_not_taken_for_a_good_one(monkeypatch):
    @simt.jit
    def scatter(x, index, y):
        y[index[simt.grid(1)]] = x[simt.grid(1)]

    record = Differentiation.record
    monkeypatch.setattr(Differentiation, "record", lambda *given: record(*given) and {})
    x, y = torch.ones(2, requires_grad=True), torch.zeros(2)
    with torch.autograd.graph.save_on_cpu():
        scatter.forall(2)(x, torch.tensor([0, 0]), y)
    with pytest.raises(DerivativeError, match="the check for one was not kept"):
        y.sum().backward()


class Negative(ValueError):
    pass


@simt.jit
def require_positive(x):
    if x[simt.grid(1)] < 0:
        raise Negative("a value is negative")


def test_a_kernel_that_only_checks_stays_in_the_graph():
    def checked(x):
        require_positive.forall(x.shape[0])(x)
        return x + 1

    function = compiled(checked)
    assert function(torch.ones(1)) == 2
    with pytest.raises(Negative, match=r'raise Negative\("a value is negative"\)'):
        function(-torch.ones(1))


@simt.jit
def keep(number, y):
    y[0] = number


def test_numbers_of_every_kind_in_a_graph():
    def kept(number, y):
        keep[1, 1](number, y)
        return y

    function, y = compiled(kept), torch.zeros(1, dtype=torch.float64)
    for number in True, -3, 2**40, 2**64 - 1, 0.1:
        assert function(number, y).item() == float(number)
    for number in np.float32(0.1), np.uint64(2**63), np.int8(-3), np.True_:
        assert make_fx(lambda y: kept(number, y))(y)(y * 0).item() == float(number)  # noqa: B023


def test_a_redefined_kernel_is_forgotten():
    def define(factor):
        @simt.jit
        def scale(x):
            x[0] *= factor

        graph = make_fx(lambda x: scale[1, 1](x))(torch.ones(1))
        (node,) = graph.graph.find_nodes(op="call_function", target=torch.ops.refluent.run.default)
        return graph, weakref.ref(scale), weakref.ref(carried.find(node.args[1]))

    (graph, *references), x = define(3), torch.ones(1)
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    graph(x)
    assert x == 3
