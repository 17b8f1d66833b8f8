import math
import time

import pytest
import torch
from support.training import noisy_run, squared_error
from torch import nn
from torch.optim import SGD, lr_scheduler
from torch.testing import assert_close

import refluent as rf


def batches(count=4, device="cpu"):
    return [(x, x.sum(1, keepdim=True)) for x in torch.randn(count, 8, 2, device=device)]


def train(model, data, loss=squared_error, optimizer=None, **options):
    optimizer = optimizer or SGD(model.parameters(), lr=0.1)
    return rf.train(loss, model, data, optimizer, progress=False, **options)


def test_it_is_the_loop_one_would_write(device):
    run, losses = noisy_run(device=device), []
    for _ in range(3):
        for batch in run["data"]:
            run["optimizer"].zero_grad()
            loss = run["loss"](run["model"], *batch)
            loss.backward()
            nn.utils.clip_grad_norm_(run["optimizer"].param_groups[0]["params"], 0.5)
            run["optimizer"].step()
            run["scheduler"].step()
            losses.append(loss.item())
        run["epoch_scheduler"].step(sum(losses[-6:]) / 6)
    same = noisy_run(device=device)
    history = rf.train(**same, clip_norm=0.5)
    assert history.losses == losses
    assert history.epoch_losses == pytest.approx([sum(losses[i : i + 6]) / 6 for i in (0, 6, 12)])
    assert_close(same["model"].state_dict(), run["model"].state_dict(), rtol=0, atol=0)


def test_the_progress_bar(capsys):
    model = rf.Dense(2, 1)
    history = rf.train(squared_error, model, batches(), SGD(model.parameters()), epochs=2)
    last = capsys.readouterr().err.split("\r")[-1]
    assert "Epoch 2/2" in last and "8/8" in last and f"loss={history.losses[-1]:.4g}" in last


def test_a_batch_that_is_no_tuple_is_one_argument():
    model, x = rf.Dense(2, 1), torch.ones(3, 2)
    assert len(train(model, iter([x, x]), lambda m, x: m(x).sum()).losses) == 2
    assert len(train(model, [{"x": x}], lambda m, batch: m(batch["x"]).sum()).losses) == 1


def test_a_model_can_be_any_nest():
    weights = {"w": torch.zeros(2, 1, requires_grad=True)}

    def loss(weights, x, y):
        return (x @ weights["w"] - y).square().mean()

    train(weights, batches(), loss, SGD(weights.values(), lr=0.2), epochs=20)
    assert_close(weights["w"], torch.ones(2, 1), rtol=0, atol=1e-3)


def test_callbacks():
    seen, ticks = [], []
    callbacks = [
        lambda run: seen.append((run.epoch, run.batch, run.step)),
        lambda: ticks.append(1),
        rf.every_epoch(lambda run: seen.append(run.epoch)),
        lambda run: run.step == 3 and run.stop(),
    ]
    history = train(rf.Dense(2, 1), batches(2), epochs=5, callbacks=callbacks)
    assert seen == [(0, 1, 1), (0, 2, 2), 1, (1, 1, 3)]
    assert len(ticks) == len(history.losses) == 3


def test_throttle(monkeypatch):
    now, calls = [0.0], []
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    throttled = rf.throttle(lambda value: calls.append(value) or value, 10)
    results = []
    for now[0] in (0, 5, 10, 19, 25):
        results.append(throttled(now[0]))
    assert (calls, results) == ([0, 10, 25], [0, 0, 10, 10, 25])
    train(rf.Dense(2, 1), batches(), callbacks=rf.throttle(lambda: calls.append("once"), 10))
    assert calls[3:] == ["once"]


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_early_stopping(mode, sign):
    scores = iter([5, 4, 4.5, 3, 2.95, math.nan, 0])
    stopper = rf.EarlyStopping(lambda: sign * next(scores), 2, min_delta=0.1, mode=mode)
    history = train(rf.Dense(2, 1), batches(1), epochs=20, callbacks=[stopper])
    assert (len(history.epoch_losses), history.stopped_early, stopper.best) == (6, True, sign * 3)


def test_modes():
    model, modes = rf.Chain(nn.Dropout(), rf.Dense(2, 1)), []
    model[0].register_forward_hook(lambda module, *_: modes.append(module.training))
    train(model.eval(), batches(2), callbacks=[model.eval])
    assert modes == [True, True] and not model[0].training
    model.train()[0].eval()
    train(model, batches(1))
    assert modes[2:] == [False]


@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16])
def test_mixed_precision(precision, device):
    model, dtypes = rf.Dense(2, 1, device=device), set()
    model.register_forward_hook(lambda _, __, y: dtypes.add(y.dtype))
    history = train(model, batches(device=device), epochs=15, precision=precision, clip_norm=5)
    assert dtypes == {precision} and model.weight.dtype == torch.float32
    assert history.epoch_losses[-1] < 1e-3


def test_lbfgs():
    model = rf.Dense(2, 1)
    history = train(model, batches(1), optimizer=torch.optim.LBFGS(model.parameters()), epochs=2)
    assert history.losses[1] < 1e-6


def test_sparse_gradients_are_clipped():
    model = nn.Embedding(5, 2, sparse=True)
    before = model.weight.clone()
    train(model, [torch.tensor([1, 1, 3])], lambda m, i: m(i).sum(), clip_norm=1)
    assert (model.weight - before).norm().item() == pytest.approx(0.1, rel=1e-4)


def test_a_gradient_penalty_is_differentiated():
    model = rf.Dense(1, 1, bias=False, init=nn.init.ones_)
    train(model, [torch.ones(1)], lambda m, x: rf.gradient(lambda x: m(x).sum(), x)[0].square())
    assert model.weight.item() == pytest.approx(0.8)


@pytest.mark.parametrize("precision", [None, torch.float16])
def test_a_non_finite_loss_stops_it_before_the_update(precision, device):
    model, data = rf.Chain(rf.Dense(2, 1), rf.BatchNorm(1)).to(device), batches(device=device)
    data[2][0][0] = math.nan
    expected = rf.to(model, device)
    train(expected, data[:2], precision=precision)
    with pytest.raises(rf.NonFiniteError, match=r"loss is nan at step 3 \(epoch 1, batch 3\)"):
        train(model, data, precision=precision)
    assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("factor", [0.0, 1.0], ids=["NaN", "infinite"])
def test_a_non_finite_gradient_stops_it_too(factor, device):
    model = rf.Dense(2, 1, device=device)
    with pytest.raises(rf.NonFiniteError, match="gradient is not finite at step 1") as caught:
        train(model, batches(), lambda m, x, y: m.weight.sum() + factor * m.bias.sqrt().sum())
    assert caught.value.step == 1 and model.bias.item() == 0


def test_mistakes_are_named():
    model, data = rf.Dense(2, 1), batches()
    optimizer = SGD(model.parameters())
    with pytest.raises(ValueError, match=r"rf\.gpu\(\(model, optimizer\)\)"):
        train(rf.cpu(model), data, optimizer=optimizer)
    with pytest.raises(ValueError, match="belongs to another optimiser"):
        train(model, data, scheduler=lr_scheduler.StepLR(optimizer, 1))
    with pytest.raises(TypeError, match="one pass uses up"):
        train(model, iter(data), epochs=2)
    with pytest.raises(ValueError, match="no batches"):
        train(model, [])
    with pytest.raises(TypeError, match=r"one real number.*\(8, 1\)"):
        train(model, data, lambda m, x, y: m(x))
    for loss in (nn.MSELoss(), nn.functional.mse_loss):
        with pytest.raises(TypeError, match=r"takes \(input, target\)"):
            train(model, data, loss)


def test_a_callback_that_leaves_the_model_in_eval_mode():
    model, modes = rf.Chain(rf.Dense(2, 1), nn.Dropout()), []
    model.register_forward_hook(lambda module, *_: modes.append(module[1].training))
    train(model, batches(), callbacks=lambda: model.eval())
    assert modes == [True] * 4


def test_float16_does_not_skip_bad_gradients_for_ever():
    def loss(model, x, y):
        return (model(x) * 0).abs().sqrt().sum()

    with pytest.raises(rf.NonFiniteError):
        train(rf.Dense(2, 1), batches(40), loss, precision=torch.float16)


def test_an_optimiser_of_another_copy_is_refused():
    model = rf.Dense(2, 1)

    def loss(_, x, y):
        return squared_error(model, x, y)

    with pytest.raises(ValueError, match="another copy"):
        train(rf.cpu(model), batches(), loss, SGD(model.parameters()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": SGD}, "got its class"),
        ({"data": {"x": torch.ones(2)}}, "list of batches"),
        ({"checkpoint": True}, "path of a file"),
        ({"checkpoint": "."}, "is a folder"),
        ({"checkpoint_every": 0.5}, "whole steps"),
        ({"scheduler": lr_scheduler.StepLR}, "such as StepLR"),
        ({"callbacks": rf.EarlyStopping}, "got the class"),
        ({"callbacks": lambda model, loss: None}, "Run or nothing"),
    ],
)
def test_an_argument_of_the_wrong_kind(options, message):
    with pytest.raises((TypeError, ValueError, OSError), match=message):
        train(rf.Dense(2, 1), **{"data": batches()} | options)
