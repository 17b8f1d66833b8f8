"""The meaning of a recurrence, row by row in float64, and a comparison with it."""

import copy
from functools import partial

import torch
from support.step_reference import run_reference
from torch.utils._pytree import tree_leaves, tree_map

import refluent as rf
from refluent import runtime
from refluent.recurrent import cache, choice
from refluent.recurrent.schedules.base import one_way_at_a_time
from refluent.runtime import node

TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}


def tensors(nest):
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, torch.Tensor)]


def each(function, nest, *others):
    return tree_map(lambda x, *ys: function(x, *ys) if torch.is_tensor(x) else x, nest, *others)


def by_definition(
    cell, xs, state=None, lengths=None, resets=None, reset_state=None, reverse=False, output=None
):
    """Runs each row on its own, over its real steps only, so that it needs no mask."""
    steps, batch = tensors(xs)[0].shape[:2]
    output = output or (lambda state: tensors(state)[0])
    if lengths is None and resets is None:
        ys = {}
        for t in reversed(range(steps)) if reverse else range(steps):
            state = cell(each(lambda x, t=t: x[t], xs), state)
            ys[t] = output(state)
        return each(lambda *y: torch.stack(y), *[ys[t] for t in range(steps)]), state

    def row_of(nest, row):
        return each(lambda x: x[row : row + 1], nest)

    example = cell(each(lambda x: torch.ones_like(x[0, :1]), xs), row_of(state, 0))
    no_state, no_output = each(torch.zeros_like, (example, output(example)))
    rows = []
    for row in range(batch):
        own, ys = row_of(state, row), [no_output] * steps
        times = range(steps if lengths is None else lengths[row])
        for t in reversed(times) if reverse else times:
            if resets is not None and resets[t, row]:
                own = row_of(reset_state, row)
            own = cell(row_of(each(lambda x, t=t: x[t], xs), row), own)
            ys[t] = output(own)
        rows.append((each(lambda *y: torch.stack(y), *ys), no_state if own is None else own))
    ys, states = zip(*rows, strict=True)
    return each(lambda *y: torch.cat(y, 1), *ys), each(lambda *s: torch.cat(s), *states)


def values_and_gradients(results, inputs):
    """The results, and the gradients of a fixed random mix of them all."""
    results, generator = tensors(results), torch.Generator().manual_seed(1)
    loss = sum((x * torch.randn(x.shape, generator=generator).to(x.device)).sum() for x in results)
    inputs = [x for x in tensors(inputs) if x.requires_grad]
    return [*results, *torch.autograd.grad(loss, inputs, allow_unused=True, materialize_grads=True)]


def assert_all_close(actual, expected, tolerance):
    assert [x.shape for x in actual] == [x.shape for x in expected]
    for index, (mine, theirs) in enumerate(zip(actual, expected, strict=True)):
        mine, theirs = (x.detach().cpu().double() for x in (mine, theirs))
        error = (mine - theirs).norm() / theirs.norm().clamp(min=1e-3)
        assert error <= tolerance, f"result {index} of shape {mine.shape} is off by {error:.1e}"


def check_cell(cell, xs, *, state=None, reset_state=None, lengths=None, resets=None, **options):
    """Compares `rf.Recurrence` with the definition, in every result and every gradient."""

    def leaves(nest, dtype=None):
        def leaf(x):
            return x.detach().to(dtype).requires_grad_() if x.is_floating_point() else x

        return each(leaf, nest)

    layer = rf.Recurrence(cell, **{"strict": True} | options)
    masks = {"lengths": lengths, "resets": resets}
    given = leaves((xs, state, reset_state))
    results = layer(given[0], given[1], reset_state=given[2], **masks)
    actual = values_and_gradients(results, (given, list(layer.parameters())))

    exact, given = copy.deepcopy(layer).double(), leaves(given, torch.float64)
    meaning = {"reverse": exact.reverse, "output": exact.output, "reset_state": given[2]}
    results = by_definition(exact.cell, given[0], given[1], **masks, **meaning)
    expected = values_and_gradients(results, (given, list(exact.parameters())))
    assert_all_close(actual, expected, TOLERANCES[actual[0].dtype])
    return layer


class Interpreted:
    """A schedule that compiles nothing, for tests of what comes before the schedules.

    It runs a program that has layers as those, one after another.
    """

    def __init__(self, name):
        self.name = name

    def refusal(self, program, device):
        return None

    def prepare(self, program, device):
        return one_way_at_a_time(lambda own: partial(runtime.call, _run_in_layers, own), program)


def _run_in_layers(program, tensors, steps, batch):
    relay = tensors[0].new_full((steps, batch, program.relay_width), torch.nan, dtype=program.dtype)
    for layer in program.layers or (program,):
        run_reference(layer, [*tensors, relay], steps, batch)


def interpret_programs(monkeypatch, name="interpreted"):
    monkeypatch.setattr(cache, "_entries", type(cache._entries)())
    monkeypatch.setattr(node, "_families", {})
    monkeypatch.setattr(choice, "_candidates", lambda *_, **__: [Interpreted(name)])


def like_the_loop(cell, *given, device="cpu", tolerance=1e-9, call=None, **options):
    """Compares a layer with the Python loop, in every result and gradient. Gives both layers.

    `given` and `call` are the arguments of the call.
    """

    def leaf(x):
        x = x.detach().to(device)
        return x.requires_grad_() if x.is_floating_point() or x.is_complex() else x

    found, layers = [], []
    for own in ({"strict": True} | options, options | {"schedule": "loop"}):
        layers.append(layer := rf.Recurrence(copy.deepcopy(cell), **own).to(device))
        arguments, named = each(leaf, (given, call or {}))
        inputs, values = (arguments, named, list(layer.parameters())), []
        for _ in range(3):  # The second call is recorded, and the third replayed.
            results = each(as_real, layer(*arguments, **named))
            values += map(as_real, values_and_gradients(results, inputs))
        found.append(values)
    assert [x.dtype for x in found[0]] == [x.dtype for x in found[1]]
    assert_all_close(*found, tolerance)
    return layers


def as_real(x):
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
