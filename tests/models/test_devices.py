"""A model means the same on every device, in every precision."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import refluent as rf

TOLERANCES = {torch.float32: 2e-5, torch.float16: 6e-3, torch.bfloat16: 5e-2}
CASES = {
    "3 to 64 channels on one 3x3 image": (lambda: rf.Conv(3, 64, (3, 3)), (1, 3, 3, 3)),
    "1-D": (lambda: rf.Conv(4, 6, (4,), torch.tanh, stride=2, padding="same"), (3, 4, 11)),
    "depthwise": (lambda: rf.Conv(4, 8, (3, 2), groups=4, padding=((2, 0), 1)), (2, 4, 6, 7)),
    "3-D": (lambda: rf.CrossCor(2, 3, (2, 3, 2), dilation=2, padding="same"), (2, 2, 5, 6, 5)),
    "transposed": (
        lambda: rf.ConvTranspose(4, 6, (3, 2), stride=2, padding=(1, (0, 1)), output_padding=1),
        (2, 4, 5, 4),
    ),
    "transposed 3-D": (
        lambda: rf.ConvTranspose(4, 2, (2, 3, 4), stride=2, padding="same", groups=2),
        (2, 4, 3, 3, 3),
    ),
    "network": (
        lambda: rf.Chain(
            rf.Conv(3, 8, (3, 3), padding="same", bias=False),
            rf.BatchNorm(8),
            torch.tanh,
            rf.MeanPool((2, 2), padding="same"),
            nn.Flatten(),
            rf.Scale(72),
            rf.Dense(72, 5),
        ),
        (8, 3, 6, 6),
    ),
}


@pytest.fixture(autouse=True)
def _full_precision_products():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def two_steps(model, optimizer, x):
    for _ in range(2):
        optimizer.zero_grad()
        y = model(x)
        (y.double().square().mean() * 16).backward()
        optimizer.step()
    parameters = list(model.parameters())
    momenta = [optimizer.state[p]["momentum_buffer"] for p in parameters]
    return [y, x.grad, *parameters, *(p.grad for p in parameters), *momenta]


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("case", CASES)
def test_values_gradients_and_optimiser_state_agree(case, dtype, device):
    build, shape = CASES[case]
    model = build()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    start = rf.to((model, optimizer, torch.randn(shape, requires_grad=True)), dtype)
    actual = rf.cpu(two_steps(*rf.to(start, device)))
    for reference in (two_steps(*rf.f64(start)), two_steps(*rf.cpu(start))):
        for got, expected in zip(actual, reference, strict=True):
            error = (got.double() - expected.double()).norm()
            assert error <= TOLERANCES[dtype] * expected.double().norm()


@pytest.mark.parametrize("optimizer_type", [torch.optim.Adam, torch.optim.NAdam, torch.optim.ASGD])
def test_training_that_travels_matches_training_that_stays(optimizer_type, device, tmp_path):
    build, shape = CASES["network"]
    data = DataLoader(TensorDataset(torch.randn(24, *shape[1:]), torch.randn(24, 5)), 8)

    def fresh():
        model = build()
        optimizer = optimizer_type(model.parameters(), lr=1e-3)
        return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def train(run, data, epochs):
        def loss(model, x, y):
            return (model(x) - y).square().mean()

        rf.train(loss, run[0], data, run[1], epochs=epochs, scheduler=run[2], progress=False)
        return run

    start = fresh()
    stayed = train(rf.cpu(start), data, epochs=3)
    away = train(rf.to(train(start, data, 1), device), rf.to(data, device), 1)
    rf.save(tmp_path / "run", away)
    back = train(rf.load(tmp_path / "run", fresh()), data, 1)
    for travelled, expected in zip(back, stayed, strict=True):
        assert_close(travelled.state_dict(), expected.state_dict(), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"fused": True}])
def test_step_counts_go_where_the_optimiser_reads_them(options, device):
    model = rf.Dense(2, 2)
    optimizer = torch.optim.Adam(model.parameters(), **options)
    for _ in range(2):
        model(torch.ones(2, device=model.weight.device)).sum().backward()
        optimizer.step()
        model, optimizer = rf.to((model, optimizer), device)
    step = optimizer.state[model.weight]["step"]
    assert (step.item(), step.device.type) == (2, device.type if options else "cpu")


@pytest.mark.filterwarnings("error:RNN module weights")
def test_packed_sequences_and_torchs_recurrent_layers_move(device):
    lstm = nn.LSTM(2, 3)
    packed = pack_padded_sequence(torch.randn(4, 2, 2), [2, 4], enforce_sorted=False)
    moved_lstm, moved_packed = rf.to((lstm, packed), device)
    assert_close(rf.cpu(moved_lstm(moved_packed)), lstm(packed))


def test_a_moved_loader_gives_usable_lengths(device):
    xs, lengths = torch.randn(4, 5, 2), torch.tensor([5, 2, 3, 1])
    layer = rf.GRU(2, 3, batch_first=True)
    loader = rf.to(DataLoader(TensorDataset(xs, lengths), batch_size=4), device)
    assert (len(loader), loader.batch_size) == (1, 4)
    ((moved_xs, moved_lengths),) = loader
    assert moved_xs.device.type == device.type
    actual = rf.to(layer, device)(moved_xs, lengths=moved_lengths)
    assert_close(rf.cpu(actual), layer(xs, lengths=lengths), rtol=1e-3, atol=1e-3)
