"""Published and random cells equal the float64 loop, on every schedule that takes them."""

import pytest
import torch
from support.cells import CELLS, Gated
from support.planning import programs_of
from support.random_cells import RandomCell
from support.recurrences import Interpreted, check_cell, interpret_programs
from torch.nn import functional as F

import refluent as rf
from refluent.recurrent import cache
from refluent.recurrent.choice import BY_ROWS_ONLY
from refluent.recurrent.schedules.stepwise import STEPWISE

ON_GPUS = ["block", "cluster", "grid", "stepwise"]
LENGTHS = [6, 0, 3, 1, 5]


@pytest.fixture(params=["cpu", *ON_GPUS])
def target(request):
    """A schedule, and a device for it."""
    if request.param in ON_GPUS and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param, "cuda" if request.param in ON_GPUS else "cpu"


def check_on(target, cell, dtype, inputs=6, **options):
    schedule, device = target
    cell, xs = cell.to(device, dtype), torch.randn(6, 5, inputs).to(device, dtype)
    explanation = rf.Recurrence(cell, schedule=schedule).explain(xs)
    if schedule in BY_ROWS_ONLY and "schedule refuses it" in explanation.reason:
        pytest.skip(explanation.reason)
    assert explanation.schedule == schedule, explanation
    check_cell(cell, xs, schedule=schedule, **options)


@pytest.mark.parametrize("name", CELLS)
def test_published_cell(name, target):
    check_on(target, CELLS[name](6, 20), torch.float32)


@pytest.fixture
def inlined(monkeypatch):
    monkeypatch.setattr(cache, "keeps_weights_busy", lambda batch, weight_bytes: True)


@pytest.mark.parametrize("name", CELLS)
def test_input_products_inside_the_loop(name, inlined, interpreted):
    masks = {"lengths": LENGTHS, "resets": torch.rand(6, 5) < 0.3}
    cell, xs = CELLS[name](6, 8).double(), torch.randn(6, 5, 6, dtype=torch.float64)
    check_cell(cell, xs)
    check_cell(cell, xs, reverse=True, **masks)


@pytest.mark.parametrize("seed", range(44, 54))
def test_random_cell_with_input_products_inside_the_loop(seed, inlined, interpreted):
    check_cell(RandomCell(seed, 3, 4).double(), torch.randn(6, 5, 3, dtype=torch.float64))


def test_attention_and_a_hard_choice(target):
    class Choosing(Gated):
        def forward(self, x, h):
            h = self.from_input(x) + self.from_state(self.start(x, h))
            tokens = h.view(-1, 1, 2, 4)
            mixed = F.scaled_dot_product_attention(tokens, tokens, tokens).flatten(1)
            return (mixed + h * F.one_hot(h.argmax(1), 8)).tanh()

    check_on(target, Choosing(6, 8), torch.float32)


def test_a_large_batch_on_the_cpu():
    check_cell(CELLS["LSTMCell"](6, 20), torch.randn(3, 8 * torch.get_num_threads(), 6))


@pytest.mark.parametrize("name", ["GRUCell", "LayerNormLSTM"])
def test_stepwise_kernels_on_the_cpu_back_end(name, monkeypatch):
    interpret_programs(monkeypatch)
    monkeypatch.setattr(Interpreted, "prepare", STEPWISE.prepare)
    check_cell(CELLS[name](6, 8), torch.randn(3, 2, 6))


@pytest.mark.parametrize("seed", range(4))
def test_random_cell_with_masks(seed, target):
    resets = torch.rand(6, 5) < 0.3
    options = {"lengths": LENGTHS, "resets": resets, "reverse": seed % 2 == 1}
    check_on(target, RandomCell(seed, 6, 12), torch.float32, **options)


@pytest.mark.parametrize("seed", range(4, 44))
def test_random_cell_is_planned_right(seed, interpreted):
    masks = {"lengths": LENGTHS, "resets": torch.rand(6, 5) < 0.3} if seed % 3 == 0 else {}
    xs = torch.randn(6, 5, 3, dtype=torch.float64)
    check_cell(RandomCell(seed, 3, 4).double(), xs, reverse=seed % 2 == 1, **masks)


@pytest.mark.parametrize(
    ("name", "hidden", "dtype"),
    [
        ("LSTMCell", 100, torch.float16),
        ("LayerNormLSTM", 100, torch.bfloat16),
        ("GRUCell", 650, torch.bfloat16),
        ("OriginalGRU", 33, torch.float64),
    ],
)
def test_other_sizes_and_dtypes(name, hidden, dtype, target):
    check_on(target, CELLS[name](6, hidden), dtype)


@pytest.mark.parametrize("name", ["LSTMCell", "GRUCell", "LayerNormLSTM", "OriginalGRU"])
def test_starting_from_none_is_proved_to_be_starting_from_zeros(name, device):
    for casts in (False, True):
        with torch.autocast(device.type, torch.bfloat16, enabled=casts):
            forward, _ = programs_of(CELLS[name](6, 8).to(device), torch.randn(2, 3, 6).to(device))
        assert all(state.initial is None for state in forward.states)
        assert all(tensor.dtype != torch.bool for tensor in forward.tensors)
