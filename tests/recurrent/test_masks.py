"""`lengths`, `resets`, `reset_state` and `reverse`, fused and in the loop."""

import pytest
import torch
from support.cells import CELLS, Gated
from support.recurrences import check_cell, each

import refluent as rf

pytestmark = pytest.mark.usefixtures("interpreted")
both_ways = pytest.mark.parametrize("schedule", [None, "loop"])
LENGTHS = [5, 0, 3, 1]


def padded_with(value, features=3):
    xs = torch.rand(5, 4, features, dtype=torch.float64) + 0.5
    return xs.masked_fill(torch.arange(5)[:, None, None] >= torch.tensor(LENGTHS)[:, None], value)


def random_state(cell):
    return each(torch.randn_like, cell(torch.ones(4, 3, dtype=torch.float64), None))


@both_ways
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", ["LSTMCell", "LearntStart", "UnitSphere"])
@pytest.mark.parametrize(
    "given",
    [
        "lengths",
        "lengths state",
        "resets",
        "resets state",
        "resets reset_state",
        "lengths resets",
        "lengths resets reset_state",
        "lengths resets state reset_state",
    ],
)
def test_every_combination(given, name, reverse, schedule):
    cell = CELLS[name](3, 4).double()
    arguments = {
        "lengths": LENGTHS,
        "resets": torch.rand(5, 4) < 0.35,
        "state": random_state(cell),
        "reset_state": random_state(cell),
    }
    xs = padded_with(torch.nan if "lengths" in given else 1.0)
    chosen = {key: arguments[key] for key in given.split()}
    check_cell(cell, xs, reverse=reverse, schedule=schedule, **chosen)


class Logarithmic(Gated):
    def forward(self, x, h):
        return torch.tanh(self.from_input(x).abs().log() + x[:, :1].log() * self.start(x, h))


@both_ways
@pytest.mark.parametrize("padding", [0.0, torch.nan, torch.inf])
def test_padding_reaches_no_gradient_even_where_zero_is_no_valid_input(padding, schedule):
    check_cell(Logarithmic(3, 4).double(), padded_with(padding), lengths=LENGTHS, schedule=schedule)


@both_ways
def test_outputs_computed_after_the_loop_are_zero_past_the_end(schedule):
    head = torch.nn.Sequential(torch.nn.LayerNorm(4), torch.nn.Linear(4, 2)).double()
    cell, xs = CELLS["GRUCell"](3, 4).double(), padded_with(torch.nan)
    check_cell(cell, xs, lengths=LENGTHS, output=head, reverse=True, schedule=schedule)


@both_ways
def test_all_rows_empty(schedule):
    layer = rf.Recurrence(CELLS["LearntStart"](3, 4), schedule=schedule)
    ys, state = layer(torch.full((3, 2, 3), torch.nan), lengths=[0, 0])
    (ys.sum() + state.sum()).backward()
    assert not ys.any() and not state.any()
    assert not any(parameter.grad.any() for parameter in layer.parameters())


@both_ways
def test_one_reset_state_serves_all_rows(schedule):
    layer = rf.Recurrence(CELLS["GRUCell"](3, 4), schedule=schedule)
    xs, resets, start = torch.randn(5, 4, 3), torch.rand(5, 4) < 0.4, torch.randn(4)
    expected = layer(xs, resets=resets, reset_state=start.expand(4, 4))
    torch.testing.assert_close(layer(xs, resets=resets, reset_state=start), expected)


@both_ways
def test_padded_tokens_may_be_out_of_range(schedule):
    class Embedding(Gated):
        def add_parts(self, inputs, hidden):
            self.table = torch.nn.Embedding(10, hidden)

        def forward(self, token, h):
            x = self.table(token)
            return torch.tanh(x + self.from_state(self.start(x, h)))

    tokens = (padded_with(-1.0, 1)[..., 0] * 6).long()
    check_cell(Embedding(3, 4).double(), tokens, lengths=LENGTHS, schedule=schedule)
