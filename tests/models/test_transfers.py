import gc
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close
from torch.utils.data import DataLoader

import refluent as rf
from refluent.tree import transfers


def step(model, optimizer, scheduler=None):
    def closure():
        optimizer.zero_grad()
        x = torch.arange(8.0).view(4, 2).to(model[0].weight)
        loss = model(x).sub(1).pow(4).mean()
        loss.backward()
        return loss

    optimizer.step(closure)
    if scheduler:
        scheduler.step()


def test_a_transfer_always_copies():
    model = rf.Dense(2, 2)
    model(torch.ones(2)).sum().backward()
    for twin in (rf.cpu(model), rf.f32(model)):
        assert_close((twin.weight, twin.weight.grad), (model.weight, model.weight.grad))
        assert twin.weight.data_ptr() != model.weight.data_ptr()
        assert twin.weight.grad.data_ptr() != model.weight.grad.data_ptr()


def test_a_copy_is_freed_without_the_collector():
    gc.disable()
    try:
        reference = weakref.ref(rf.cpu({"x": [torch.ones(2)]})["x"][0])
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("optimizer_type", [torch.optim.AdamW, torch.optim.LBFGS])
def test_a_copied_optimiser_and_scheduler_drive_the_copy(optimizer_type, steps_before):
    model = rf.Chain(rf.Dense(2, 2, torch.tanh))
    optimizer = optimizer_type(model.parameters(), lr=0.01)
    phases = [lr_scheduler.LinearLR(optimizer), lr_scheduler.LambdaLR(optimizer, lambda n: 0.5**n)]
    run = model, optimizer, lr_scheduler.SequentialLR(optimizer, phases, [3])
    for _ in range(steps_before):
        step(*run)
    before = model[0].weight.clone(), optimizer.param_groups[0]["lr"]
    twin = rf.cpu(run[::-1])[::-1]
    for _ in range(3):
        step(*twin)
    assert_close((model[0].weight, optimizer.param_groups[0]["lr"]), before, rtol=0, atol=0)
    for _ in range(3):
        step(*run)
    assert torch.equal(twin[0][0].weight, model[0].weight)
    assert twin[1].param_groups[0]["lr"] == optimizer.param_groups[0]["lr"] != before[1]


def test_an_optimiser_of_plain_tensors_follows_them():
    weights = {"w": torch.ones(2, requires_grad=True)}
    for copy in (rf.f64, lambda nest: rf.fmap(torch.clone, nest)):
        twin, optimizer = copy((weights, torch.optim.SGD(weights.values(), lr=1)))
        twin["w"].sum().backward()
        optimizer.step()
        assert twin["w"].tolist() == [0, 0] and weights["w"].tolist() == [1, 1]


@pytest.mark.parametrize(("cast", "dtype"), [(rf.f16, torch.float16), (rf.bf16, torch.bfloat16)])
def test_half_precision_spares_statistics_counters_and_integers(cast, dtype, device):
    norms = rf.BatchNorm(2), nn.LayerNorm(2), nn.BatchNorm1d(2)
    model = rf.Chain(rf.Dense(2, 2), *norms).to(device)
    optimizer = torch.optim.Adam(model.parameters(), eps=1e-3)
    step(model, optimizer)
    optimizer.state[model[0].weight]["step"].fill_(4097)
    model, optimizer, integers = cast((model, optimizer, [torch.arange(2), torch.tensor(True)]))
    step(model, optimizer)
    assert [t.dtype for t in integers] == [torch.int64, torch.bool]
    assert [layer.weight.dtype for layer in model] == [dtype, torch.float32] * 2
    assert model[1].running_var.dtype == torch.float32
    assert all(optimizer.state[p]["exp_avg"].dtype == p.dtype for p in model.parameters())
    assert optimizer.state[model[0].weight]["step"] == 4098
    assert rf.f64(model)[1].running_var.dtype == torch.float64


def test_casts_keep_complex_numbers_complex():
    z = torch.tensor([1j])
    assert (rf.f64(z).dtype, rf.bf16(z).dtype) == (torch.complex128, torch.complex64)


def test_sparse_tensors_are_cast():
    assert torch.equal(rf.f64(torch.eye(2).to_sparse()).to_dense(), torch.eye(2).double())


def test_with_no_gpu_it_warns_once_and_carries_on(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    transfers._warn_of_no_gpu.cache_clear()
    x = torch.ones(2)
    with warnings.catch_warnings(record=True, action="always") as caught:
        copies = [rf.gpu(x), rf.gpu(x)]
    assert [(w.filename, "no GPU" in str(w.message)) for w in caught] == [(__file__, True)]
    assert all(torch.equal(c, x) and c.data_ptr() != x.data_ptr() for c in copies)


def test_loaders_and_generators_convert_each_batch():
    loader = DataLoader([{"x": torch.ones(2), "y": 1}] * 4, batch_size=2)
    moved = rf.to(rf.f64(loader), "meta")
    for batches in (moved, moved, rf.to(rf.f64(batch for batch in loader), "meta")):
        kinds = [(b["x"].dtype, b["y"].dtype, b["y"].is_meta) for b in batches]
        assert kinds == [(torch.float64, torch.int64, True)] * 2


def test_any_iterator_converts_each_batch():
    assert next(rf.f64(zip([torch.ones(1)], [torch.ones(1)], strict=True)))[1].dtype == torch.double


@pytest.mark.parametrize(("device", "message"), [("gpu", "'cuda'"), (nn.Tanh(), "in a tuple")])
def test_what_is_no_device(device, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rf.to(torch.ones(1), device)
