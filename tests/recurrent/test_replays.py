"""A call that is like an earlier one is replayed, and must notice all that differs."""

import copy
import gc
import threading
import weakref
from unittest import mock

import pytest
import torch
from support.recurrences import by_definition, tensors, values_and_gradients
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import refluent as rf
from refluent.recurrent import fused
from refluent.runtime import graphs, node


@pytest.fixture(autouse=True)
def _no_tf32_and_no_records(monkeypatch):
    monkeypatch.setattr(node, "_families", {})
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def pair(device, kind="LSTM", **options):
    theirs = getattr(nn, kind)(4, 6, device=device, **{"num_layers": 2} | options)
    return rf.swap_recurrent(copy.deepcopy(theirs)), theirs


def everything(layer, xs, *state):
    return values_and_gradients(layer(xs, *state), (xs, state, [*layer.parameters()]))


def assert_agree(ours, theirs, *arguments):
    expected = everything(theirs, *arguments)
    assert_close(everything(ours, *arguments), expected, rtol=1e-3, atol=1e-4)


def sequence(device, steps=5):
    return torch.randn(steps, 3, 4, device=device, requires_grad=True)


@pytest.mark.parametrize("steps", [1, 5])
@pytest.mark.parametrize("options", [{}, {"bidirectional": True, "batch_first": True}])
def test_a_whole_layer_is_one_node_and_its_python_runs_once(options, steps, device):
    (ours, theirs), xs = pair(device, **options), sequence(device, steps)
    ys, (h, c) = ours(xs)
    assert ys.grad_fn is h.grad_fn is c.grad_fn
    leaves = {id(edge.variable) for edge, _ in ys.grad_fn.next_functions}
    assert leaves == set(map(id, [xs, *ours.parameters()]))
    assert_agree(ours, theirs, xs)
    with (
        mock.patch("refluent.recurrent.stack.Stack.run", side_effect=AssertionError),
        mock.patch.object(fused, "needs_plain_backward", side_effect=AssertionError),
    ):
        assert_agree(ours, theirs, sequence(device, steps))


def test_weights_are_read_afresh_though_their_versions_stay(device):
    ours, theirs = pair(device)
    optimizers = [torch.optim.Adam(x.parameters(), 0.1, fused=True) for x in (ours, theirs)]
    for step in range(4):
        assert_agree(ours, theirs, sequence(device))
        for layer, optimizer in zip((ours, theirs), optimizers, strict=True):
            for weight in layer.parameters():
                weight.grad = torch.ones_like(weight)
            optimizer.step()
            layer.weight_hh_l0.data.mul_(0.5)
            if step == 2:
                layer.bias_ih_l1.data = layer.bias_ih_l1.data + 1
                layer.flatten_parameters()


def test_calls_keep_their_own_results_and_saved_tensors(device):
    (ours, theirs), inputs = pair(device, "GRU"), [sequence(device) for _ in range(3)]
    results = [ours(xs) for xs in inputs]
    assert len({x.data_ptr() for x in tensors(results)}) == 6
    for xs, result in zip(inputs, results, strict=True):
        expected = values_and_gradients(theirs(xs), xs)
        assert_close(values_and_gradients(result, xs), expected, rtol=1e-3, atol=1e-4)


def test_any_outputs_may_be_used_and_any_inputs_frozen(device):
    (ours, theirs), xs = pair(device), sequence(device)
    h = torch.randn(2, 3, 6, device=device, requires_grad=True)
    for frozen in (False, True, False):
        for layer in (ours, theirs):
            layer.weight_ih_l1.requires_grad_(not frozen)
        for used in ([0], [1], [2], [0, 2], [0], [1]):
            found = []
            for layer in (ours, theirs):
                outputs = tensors(layer(xs, (h, h)))
                loss = sum(outputs[k].sum() for k in used)
                wanted = [x for x in (xs, h, *layer.parameters()) if x.requires_grad]
                found.append(torch.autograd.grad(loss, wanted))
            assert_close(*found, rtol=1e-3, atol=1e-4)


def test_strides_settings_and_masks_may_change(device):
    ours, theirs = pair(device, "GRU")
    whole = torch.randn(5, 3, 8, device=device, requires_grad=True)
    for xs in [
        whole[..., :4],
        whole[..., 4:],
        whole[..., ::2],
        whole[:, :1, :4].expand(5, 3, 4),
    ] * 2:
        assert_agree(ours, theirs, xs)
    ours.batch_first = theirs.batch_first = True
    assert_agree(ours, theirs, whole[..., :4])
    ours.batch_first, xs = False, sequence(device)
    for lengths in ([5, 2, 3], [1, 5, 0], [4, 4, 4]):
        ys = ours(xs, lengths=torch.tensor(lengths))[0]
        live = torch.arange(5)[:, None] < torch.tensor(lengths)
        assert_close(ys, ours(xs)[0] * live[..., None].to(device))
    with pytest.raises(rf.RecurrenceError, match="between 0 and the number of steps"):
        ours(xs, lengths=torch.tensor([9, 2, 3]))


def test_changing_an_output_in_place_is_right_or_refused(device):
    (ours, theirs), xs = pair(device, "RNN", num_layers=1), sequence(device)
    expected = torch.autograd.grad(theirs(xs)[0].relu().sum(), xs)
    for _ in range(3):
        try:
            found = torch.autograd.grad(ours(xs)[0].relu_().sum(), xs)
        except RuntimeError as error:
            assert "modified by an inplace operation" in str(error)
        else:
            assert_close(found, expected, rtol=1e-3, atol=1e-4)


def test_a_weight_whose_data_was_replaced_before_backward_is_refused(device):
    (ours, _), xs = pair(device), sequence(device)
    everything(ours, xs)
    ys = ours(xs)[0]
    ours.weight_hh_l0.data = ours.weight_hh_l0.data[:2].clone()
    with pytest.raises(RuntimeError, match=r"assigning to `\.data`"):
        ys.sum().backward()


def test_a_replay_draws_afresh_and_its_second_derivative_sees_the_same_draws(device):
    layer = rf.Recurrence(lambda x, h: F.dropout(x * x, 0.5) + 0 * h, strict=True)
    xs = torch.ones(4, 3, 50, device=device, requires_grad=True)
    results = [layer(xs, torch.zeros(3, 50, device=device))[0] for _ in range(3)]
    assert not torch.equal(results[1], results[2])
    before = torch.get_rng_state()
    for ys in results:
        (slope,) = torch.autograd.grad(ys.sum(), xs, create_graph=True)
        assert_close(slope, 2 * ys)
        assert_close(torch.autograd.grad(slope.sum(), xs)[0], 2 * ys)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_cell_whose_gradient_cannot_be_recorded(device):
    class Embedding(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(7, 4, sparse=True)

        def forward(self, x, h):
            return torch.tanh(self.table(x).cumprod(1) + h)

    cell, h = Embedding().to(device), torch.zeros(3, 4, device=device)
    for _ in range(3):
        ids = torch.randint(7, (5, 3), device=device)
        results = rf.Recurrence(cell, strict=True)(ids, h), by_definition(cell, ids, h)
        found = [torch.autograd.grad(ys.sum(), cell.table.weight)[0] for ys, _ in results]
        assert_close(*(x.to_dense() for x in found))


def test_a_record_keeps_no_tensor_of_its_call():
    (ours, _), xs = pair("cpu"), sequence("cpu")
    ys = ours(xs)[0]
    ys.sum().backward()
    storages = [weakref.ref(x.untyped_storage()) for x in (xs, ys, ours.weight_hh_l0)]
    del ours, xs, ys
    gc.collect()
    assert [storage() for storage in storages] == [None] * 3


def test_lengths_that_never_repeat_are_soon_not_recorded(monkeypatch):
    monkeypatch.setattr(node, "_MOST_UNUSED", 2)
    ours, theirs = pair("cpu")
    for steps in range(2, 8):
        assert_agree(ours, theirs, sequence("cpu", steps))
    assert max(family.unused for family in node._families.values()) == 2


def test_threads_share_a_record(device):
    (ours, theirs), failures = pair(device, "GRU"), []

    def work(xs):
        try:
            for _ in range(5):
                assert_agree(ours, theirs, xs)
        except Exception as error:
            failures.append(error)

    threads = [threading.Thread(target=work, args=[sequence(device)]) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not failures


def test_results_stay_apart_and_right_once_a_call_is_a_graph(gpu):
    """Two layers share the record, and each has a graph for its own weights."""
    pairs = [pair(gpu, num_layers=3) for _ in range(2)]
    for steps in (1, 5):
        kept = []
        for turn in range(40):
            (ours, theirs), xs = pairs[turn % 2], sequence(gpu, steps)
            state = tuple(torch.randn(2, 3, 3, 6, device=gpu, requires_grad=True))
            for layer in (ours, theirs):
                layer.weight_hh_l1.data.mul_(0.9)
            inputs = xs, state, [*ours.parameters()]
            kept.append((ours(xs, state), inputs, everything(theirs, xs, state)))
            assert_agree(ours, theirs, xs, state)
            with torch.inference_mode():
                assert_close(ours(xs, state), theirs(xs, state), rtol=1e-3, atol=1e-4)
        for results, _, expected in kept:
            assert_close(tensors(results), expected[:3], rtol=1e-3, atol=1e-4)
        results, inputs, expected = kept[-2]
        assert_close(values_and_gradients(results, inputs), expected, rtol=1e-3, atol=1e-4)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        for _ in range(20):
            assert_agree(*pairs[0], sequence(gpu))
    assert len(graphs._graphs) >= 8 or not graphs._is_alone()


class Gain(nn.Module):
    power = 1

    def __init__(self):
        super().__init__()
        self.mix, self.factors, self.named = nn.Linear(4, 4), [1.0], {"shift": 0.0}

    def forward(self, x, h):
        scale = sum(self.factors) * getattr(self, "extra", 1) * OUTER
        return torch.tanh(self.mix(h) ** self.power * scale + x + self.named["shift"])


OUTER = 1.0
CHANGES = {
    "an item of a list": lambda cell, _: cell.factors.__setitem__(0, 2.0),
    "the length of a list": lambda cell, _: cell.factors.append(2.0),
    "an entry of a dict": lambda cell, _: cell.named.update(shift=0.5),
    "a new attribute": lambda cell, _: setattr(cell, "extra", 3),
    "an attribute that hides the class's": lambda cell, _: setattr(cell, "power", 2),
    "the class's attribute": lambda _, patch: patch.setattr(Gain, "power", 3),
    "a global": lambda _, patch: patch.setitem(globals(), "OUTER", 2.0),
    "a submodule": lambda cell, _: setattr(cell, "mix", nn.Linear(4, 4)),
    "a parameter": lambda cell, _: setattr(cell.mix, "bias", nn.Parameter(torch.ones(4))),
    "a parameter's data": lambda cell, _: setattr(cell.mix.weight, "data", torch.eye(4).T),
    "a parameter that is removed": lambda cell, _: setattr(cell.mix, "bias", None),
    "a hook": lambda cell, _: cell.mix.register_forward_hook(lambda *given: -given[-1]),
    "a function": lambda _, patch: patch.setattr(torch, "tanh", torch.sin),
}


@pytest.mark.filterwarnings("ignore::refluent.FusionWarning")
@pytest.mark.parametrize("name", CHANGES)
def test_a_warm_cell_notices_a_change(name, monkeypatch, interpreted):
    layer, xs, h = rf.Recurrence(Gain()), sequence("cpu"), torch.randn(3, 4)
    for _ in range(3):
        layer(xs, h)
    with mock.patch("refluent.recurrent.engine.Lookup", side_effect=AssertionError):
        before = layer(xs, h)
    CHANGES[name](layer.cell, monkeypatch)
    for _ in range(3):
        assert_close(after := layer(xs, h), by_definition(layer.cell, xs, h))
    assert not torch.allclose(before[0], after[0])


def test_a_warm_layer_copies_and_saves_as_a_new_one(tmp_path, interpreted):
    layer, xs, h = rf.Recurrence(Gain()), sequence("cpu"), torch.randn(3, 4)
    for _ in range(3):
        layer(xs, h)
    layer.cell.mix = nn.Linear(4, 4)
    rf.save(tmp_path / "layer", layer)
    fresh = rf.load(tmp_path / "layer", rf.Recurrence(Gain()))
    for twin in (fresh, copy.deepcopy(layer), rf.fmap(torch.clone, layer)):
        assert_close(twin(xs, h), by_definition(layer.cell, xs, h))
    zeroed = rf.fmap(torch.zeros_like, layer)
    assert_close(zeroed(xs, h), by_definition(zeroed.cell, xs, h))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("is_stock", [True, False])
def test_a_layer_trains_after_an_evaluation_of_the_same_shape(interpreted, is_stock, mode):
    layer = rf.GRU(3, 5) if is_stock else rf.Recurrence(nn.GRUCell(3, 5))
    xs = torch.randn(4, 2, 3)
    for _ in range(2):
        with mode():
            assert not layer(xs)[0].requires_grad
        assert layer(xs)[0].requires_grad
