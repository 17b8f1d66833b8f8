"""Lists of cells, wavefronts, both directions in one loop, and rows folded end to end."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.cells import CELLS
from support.planning import programs_of
from support.recurrences import (
    TOLERANCES,
    assert_all_close,
    by_definition,
    each,
    tensors,
    values_and_gradients,
)
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import refluent as rf
from refluent.backends import device_for
from refluent.compiler.errors import ResidencyError
from refluent.recurrent import cache, folding, launch
from refluent.recurrent.cell import Cells
from refluent.recurrent.gathering import copy_rows
from refluent.recurrent.schedules.persistent import launching
from refluent.runtime import node

STEPS = 6
MASKS = {
    "plain": {},
    "lengths": {"lengths": torch.tensor([6, 0, 3, 1, 5])},
    "resets": {"resets": torch.arange(30).view(6, 5) % 4 == 1},
}


def stack_by_definition(cells, xs, state=None, **options):
    states = []
    for cell, own in zip(cells, state or [None] * len(cells), strict=True):
        xs, own = by_definition(cell, xs, own, **options)
        states.append(own)
    return xs, tuple(states)


def check_stack(cells, xs, state=None, masks=None, calls=1, **options):
    layer, masks = rf.Recurrence(cells, strict=True, **options), masks or {}
    exact, given = copy.deepcopy(nn.ModuleList(cells)).double(), (xs, state)
    doubles = each(lambda x: x.detach().double().requires_grad_(), given)
    results = stack_by_definition(exact, *doubles, reverse=layer.reverse, **masks)
    expected = values_and_gradients(results, (doubles, list(exact.parameters())))
    given = each(lambda x: x.requires_grad_(), given)
    for _ in range(calls):
        actual = values_and_gradients(layer(*given, **masks), (given, list(layer.parameters())))
        assert_all_close(actual, expected, TOLERANCES[xs.dtype])
    return layer


def three_cells(inputs=3, size=8):
    return [nn.LSTMCell(inputs, size), nn.GRUCell(size, size - 1), nn.RNNCell(size - 1, size)]


# Lists of cells


@pytest.mark.parametrize("masks", MASKS.values(), ids=MASKS)
def test_a_list_feeds_each_cell_to_the_next(masks, interpreted, doubles):
    check_stack(three_cells(), torch.randn(STEPS, 5, 3), masks=masks, reverse=bool(masks))


def test_a_list_may_mix_functions_and_schedules(device):
    cell, xs = nn.GRUCell(3, 4).to(device), torch.randn(STEPS, 5, 3, device=device)
    cells = [cell, lambda x, h: x if h is None else 0.5 * h + x]
    layer = rf.Recurrence(cells, strict=True, batch_first=True)
    ys, state = layer(xs.transpose(0, 1))
    torch.testing.assert_close((ys.transpose(0, 1), state), stack_by_definition(cells, xs))
    torch.testing.assert_close(layer(xs[:1].transpose(0, 1))[0], ys[:, :1])
    torch.testing.assert_close(layer(xs[:, 0])[0], ys[0])
    assert "cell.0.weight_ih" in layer.state_dict()
    assert layer.explain(xs).fused


def test_a_list_compiles_and_pickles(interpreted):
    layer, xs = rf.Recurrence(three_cells()[:2]), torch.randn(STEPS, 5, 3)
    expected = stack_by_definition(list(layer.cell), xs)
    torch.testing.assert_close(pickle.loads(pickle.dumps(layer))(xs), expected)
    torch.testing.assert_close(torch.compile(layer, fullgraph=True, backend="eager")(xs), expected)


def test_mistakes_with_lists_are_named(interpreted):
    xs = torch.randn(STEPS, 5, 3)
    for cells in ([], [nn.GRUCell(3, 4), 7], [nn.GRU(3, 4)]):
        with pytest.raises(rf.RecurrenceError, match="or a list of them"):
            rf.Recurrence(cells)
    with pytest.raises(rf.RecurrenceError, match="list of 3 cells, state must be a tuple"):
        rf.Recurrence(three_cells())(xs, torch.zeros(5, 8))
    with pytest.raises(rf.RecurrenceError, match="Cell 0 gives no output"):
        rf.Recurrence(three_cells(), output=lambda state: None, schedule="loop")(xs)


# Wavefronts


@pytest.mark.parametrize("masks", MASKS.values(), ids=MASKS)
def test_the_layers_of_a_stack_give_its_results(masks, planned_for_a_gpu, doubles):
    state = ((torch.randn(5, 8),) * 2, torch.randn(5, 7), torch.randn(5, 8)) if masks else None
    xs = torch.randn(STEPS, 5, 3)
    check_stack(three_cells(), xs, each(torch.clone, state), masks, schedule="wavefront")


@pytest.mark.parametrize("name", [*CELLS][::3])
def test_stacks_of_published_cells(name, planned_for_a_gpu, doubles):
    first = CELLS[name](6, 8)
    width = tensors(first(torch.randn(1, 6), None))[0].shape[1]
    cells = [first, nn.GRUCell(width, 6), CELLS[name](6, 8)]
    check_stack(cells, torch.randn(4, 5, 6), schedule="wavefront")


def test_only_the_outputs_pass_between_layers(planned_for_a_gpu):
    cells = Cells([nn.LSTMCell(20, 8), nn.LSTMCell(8, 12), nn.GRUCell(12, 9)])
    for program in programs_of(cells, torch.randn(3, 2, 20)):
        assert (len(program.layers), program.relay_width) == (3, 8 + 12)


def needs(schedule, layer, xs):
    if (found := layer.explain(xs)).schedule != schedule:
        assert device_for(xs.device).capability < (9, 0) or "refuses" in found.reason, found
        pytest.skip(found.reason)


@pytest.mark.parametrize("masks", MASKS.values(), ids=MASKS)
@pytest.mark.parametrize("size", [24, 150])
def test_a_wavefront_of_users_cells(gpu, size, masks):
    cells, xs = [x.to(gpu) for x in three_cells(3, size)], torch.randn(STEPS, 5, 3, device=gpu)
    needs("wavefront", rf.Recurrence(cells, schedule="wavefront"), xs)
    check_stack(cells, xs, masks=each(torch.Tensor.cuda, masks), calls=12, schedule="wavefront")


def stock_pair(kind, *sizes, device, dtype=torch.float32, schedule=None, **options):
    ours = getattr(rf, kind)(*sizes, **options, schedule=schedule).to(device, dtype)
    theirs = getattr(nn, kind)(*sizes, **options).to(device, torch.float64)
    theirs.load_state_dict(ours.state_dict())
    return ours, theirs


def results_of(layer, xs, *others, **masks):
    dtype = layer.weight_hh_l0.dtype
    given = each(lambda x: x.detach().to(dtype).requires_grad_(), (xs, *others))
    return values_and_gradients(layer(*given, **masks), (given, list(layer.parameters())))


@pytest.mark.parametrize(("kind", "size", "batch"), [("LSTM", 40, 64), ("GRU", 160, 700)])
def test_a_wavefront_of_stock_layers(gpu, kind, size, batch):
    ours, theirs = stock_pair(kind, 8, size, 3, device=gpu, dtype=torch.half, schedule="wavefront")
    xs = torch.randn(70, batch, 8, device=gpu, dtype=torch.half)
    needs("wavefront", ours, xs)
    assert_all_close(results_of(ours, xs), results_of(theirs, xs), 3e-3)
    xs[3, 1] = torch.tensor(-1, dtype=torch.int16).view(torch.half)  # The NaN with all bits set.
    assert ours(xs)[0][-1].isnan().any(1).nonzero().tolist() == [[1]]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputed_stack_drops_the_same_features(gpu, reentrant):
    layer = rf.LSTM(8, 32, 3, dropout=0.4).to(gpu)
    xs = torch.randn(50, 16, 8, device=gpu, requires_grad=True)

    def gradient(run):
        torch.manual_seed(1)
        xs.grad = None
        run(lambda x: layer(x)[0]).square().sum().backward()
        return xs.grad

    checkpoint = torch.utils.checkpoint.checkpoint
    again = gradient(lambda f: checkpoint(f, xs, use_reentrant=reentrant))
    torch.testing.assert_close(again, gradient(lambda f: f(xs)), rtol=1e-2, atol=1e-5)
    assert (layer(xs)[0] - layer.eval()(xs)[0]).abs().max() > 1e-3


# Both directions


@pytest.fixture
def launches(monkeypatch):
    """The number of directions in each launch of a loop."""
    seen, run = [], launch.StepLaunch.run
    monkeypatch.setattr(node, "_families", {})
    monkeypatch.setattr(
        launch.StepLaunch, "run", lambda self, *x: seen.append(self.program.ways) or run(self, *x)
    )
    return seen


@pytest.mark.parametrize("masks", MASKS.values(), ids=MASKS)
def test_both_directions_share_a_launch(device, launches, masks):
    cells = [nn.GRUCell(3, 4).to(device) for _ in range(2)]
    layer, xs = rf.Bidirectional(*cells), torch.randn(STEPS, 5, 3, device=device)
    masks, inputs = each(lambda x: x.to(device), masks), list(layer.parameters())
    ahead, back = (by_definition(cells[n], xs, reverse=bool(n), **masks) for n in range(2))
    results = torch.cat([ahead[0], back[0]], -1), (ahead[1], back[1])
    expected = values_and_gradients(results, inputs)
    for _ in range(3):
        assert_all_close(values_and_gradients(layer(xs, **masks), inputs), expected, 1e-4)
    assert launches == [2, 2]


def test_compiled_stock_layers_share_a_launch_too(device, launches):
    ours, theirs = stock_pair("LSTM", 3, 4, bidirectional=True, device=device)
    xs, state = torch.randn(STEPS, 5, 3, device=device), torch.randn(2, 2, 5, 4, device=device)
    ours.compile(fullgraph=True, backend="aot_eager")
    assert_all_close(*(results_of(x, xs, tuple(state)) for x in (ours, theirs)), 2e-3)
    assert launches == [2, 2]


def test_both_directions_have_second_derivatives(interpreted, doubles):
    layer, xs = rf.Bidirectional(nn.RNNCell(2, 2)), torch.randn(3, 2, 2, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: layer(x)[0], [xs], fast_mode=True)


def test_directions_that_differ_or_have_hooks_run_apart(interpreted, launches):
    xs, calls = torch.randn(STEPS, 5, 3), []
    cells = nn.RNNCell(3, 4), nn.RNNCell(3, 4, nonlinearity="relu")
    expected = [by_definition(cells[n], xs, reverse=bool(n))[0] for n in range(2)]
    torch.testing.assert_close(rf.Bidirectional(*cells)(xs)[0], torch.cat(expected, -1))
    layer = rf.Bidirectional(nn.GRUCell(3, 4))
    layer.backwards.register_forward_hook(lambda *_: calls.append(1))
    layer(xs)
    assert calls == [1]
    assert set(launches) == {1}


# Folding


@pytest.fixture
def folds(monkeypatch):
    """Folds whatever has enough padding. It gives the shapes of the folded inputs."""
    shapes, folded = [], folding.Fold.folded
    monkeypatch.setattr(node, "_families", {})
    for name in ("_LEAST_ON_CPU", "_LEAST_ON_GPU"):
        monkeypatch.setattr(folding, name, 0)
    monkeypatch.setattr(folding, "_busy_rows", lambda *_: 1)

    def note(*arguments):
        shapes.append((result := folded(*arguments)).inputs[0].shape[:2])
        return result

    monkeypatch.setattr(folding.Fold, "folded", note)
    return shapes


def padded(device, batch=13, steps=9):
    """Its padding is NaN."""
    lengths = torch.randint(1, steps - 2, (batch,))
    xs = torch.randn(steps, batch, 3)
    xs[torch.arange(steps)[:, None] >= lengths] = torch.nan
    return xs.to(device), lengths


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_folded_stock_layers_match_packed_ones(device, folds, kind, batch_first):
    options = {"bidirectional": True, "batch_first": batch_first, "device": device}
    ours, theirs = stock_pair(kind, 3, 4, 2, **options)
    xs, lengths = padded(device)
    xs = xs.transpose(0, 1).contiguous() if batch_first else xs
    h = torch.randn(4, 13, 4, device=device)
    state = [] if batch_first else [(h, -h) if kind == "LSTM" else h]
    forward = theirs.forward

    def packed(x, *others):
        ys, ends = forward(pack_padded_sequence(x, lengths, batch_first, False), *others)
        return pad_packed_sequence(ys, batch_first, total_length=9)[0], ends

    theirs.forward = packed
    for _ in range(3):  # The same lengths in another order replay the record.
        expected = results_of(theirs, xs, *state)
        assert_all_close(results_of(ours, xs, *state, lengths=lengths), expected, 2e-3)
        xs, lengths = xs.roll(1, int(not batch_first)), lengths.roll(1)
    assert len(folds) == 1
    assert folds[0].numel() < 0.75 * 9 * 13


class LearntStart(nn.GRUCell):
    def forward(self, x, h):
        return super().forward(
            x.abs().log(), self.bias_hh[:4].expand(len(x), 4) if h is None else h
        )


@pytest.mark.parametrize("reverse", [False, True])
def test_folded_cells_match_each_row_alone(interpreted, doubles, folds, reverse):
    xs, lengths = padded("cpu")
    cells = [LearntStart(3, 4), LearntStart(4, 4)]
    state = (torch.randn(13, 4), None) if reverse else None
    check_stack(cells, xs, state, {"lengths": lengths}, reverse=reverse)
    assert len(folds) == 1


def test_folding_has_second_derivatives(interpreted, doubles, folds):
    layer, (xs, lengths) = rf.Recurrence(nn.RNNCell(3, 2)), padded("cpu")
    xs = xs.nan_to_num().requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x: layer(x, lengths=lengths), [xs], fast_mode=True)
    assert folds


def test_what_cannot_be_folded_is_not(interpreted, doubles, folds):
    (xs, lengths), cell = padded("cpu"), nn.GRUCell(3, 4)
    xs = xs.nan_to_num()

    def centred(x, h):
        return cell(x - x.mean(0), h)

    calls = [(centred, None, lengths), (cell, None, lengths - 1), (cell, torch.randn(4), lengths)]
    for step, state, own in calls:
        results = [rf.Recurrence(step, schedule=x)(xs, state, lengths=own) for x in (None, "loop")]
        torch.testing.assert_close(*results)
    rf.Recurrence(lambda x, h: cell(x + torch.randn(3), h))(xs, lengths=lengths)
    assert len(folds) == 1  # The state that all rows share stops that one later.


@pytest.mark.parametrize(("dtype", "width"), [(torch.half, 12), (torch.half, 7), (torch.int8, 5)])
def test_rows_are_gathered_at_any_alignment(device, dtype, width):
    memory = torch.randint(-99, 99, (50 * width + 2,), device=device).to(dtype)
    indices = torch.randint(50, (700,), device=device)
    for start in range(3):
        rows = memory[start:][: 50 * width].view(50, width)
        result = rows.new_zeros(701, width)
        addresses = [x.data_ptr() for x in (rows, indices, result)]
        copy_rows(device_for(device), addresses, 700, width * dtype.itemsize)
        assert torch.equal(result[:700], rows[indices])
        assert not result[700].any()


# On a GPU


def training_step(layer, xs):
    inputs = [xs.requires_grad_(), *layer.parameters()]
    return lambda: [ys := layer(xs)[0], *torch.autograd.grad(ys, inputs, ys.detach())]


LAYERS = {
    "small": (8, 24, 1, False),
    "stacked": (8, 40, 3, False),
    "both ways": (300, 200, 2, True),
    "large and odd": (1150, 1150, 1, False),
}


@pytest.mark.parametrize("name", LAYERS)
def test_streams_and_graphs_give_the_same_bits(gpu, name):
    *sizes, both = LAYERS[name]
    ours, theirs = stock_pair("LSTM", *sizes, device=gpu, dtype=torch.half, bidirectional=both)
    xs = torch.randn(24, 80, sizes[0], device=gpu, dtype=torch.half)
    step = training_step(ours, xs)
    first = [x.detach() for x in step()]
    assert_all_close(first, training_step(theirs, xs.detach().double())(), 3e-3)
    torch.cuda.synchronize()

    def on_a_stream(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            return all(all(map(torch.equal, step(), first)) for _ in range(10))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(on_a_stream, range(4)))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = [x.detach() for x in step()]
    for _ in range(50):
        each(torch.Tensor.zero_, results)
        graph.replay()
        assert all(map(torch.equal, results, first))


def test_a_launch_that_does_not_fit_gives_way_to_the_next_schedule(gpu, monkeypatch):
    monkeypatch.setattr(cache, "_entries", type(cache._entries)())
    monkeypatch.setattr(node, "_families", {})
    is_partitioned, launcher = [False], launching.SourceKernel.launcher

    def limited(kernel, **options):
        def run(*arguments):
            if is_partitioned[0] and (options.get("cooperative") or options.get("cluster")):
                raise ResidencyError("It does not fit.")
            whole(*arguments)

        whole = launcher(kernel, **options)
        return run

    monkeypatch.setattr(launching.SourceKernel, "launcher", limited)
    ours, theirs = stock_pair("GRU", 8, 300, device=gpu)
    xs = torch.randn(9, 4, 8, device=gpu)
    results_of(ours, xs)
    started = tensors(ours(xs))
    is_partitioned[0] = True
    started[0].sum().backward()
    assert_all_close(results_of(ours, xs), results_of(theirs, xs), 2e-3)
    assert ours.explain(xs).schedule == "stepwise"


@pytest.mark.parametrize("is_stock", [True, False])
def test_a_call_that_was_warmed_up_folded_can_be_captured(gpu, folds, is_stock):
    layer = (rf.GRU(3, 11) if is_stock else rf.Recurrence(nn.GRUCell(3, 11))).to(gpu)
    xs, lengths = each(torch.Tensor.cuda, padded(gpu))

    def step():
        ys = layer(xs, lengths=lengths)[0]
        return [ys.detach(), *torch.autograd.grad(ys.sum(), list(layer.parameters()))]

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step()
    lengths.clamp_(max=3)
    graph.replay()
    assert_all_close(results, step(), 2e-3)
    assert folds


def test_a_green_context_gives_the_right_results(gpu, monkeypatch):
    from torch.cuda.green_contexts import GreenContext

    monkeypatch.setattr(cache, "_entries", type(cache._entries)())
    monkeypatch.setattr(node, "_families", {})
    ours, theirs = stock_pair("LSTM", 64, 1024, device=gpu, dtype=torch.half)
    xs, busy = torch.randn(8, 32, 64, device=gpu).half(), torch.randn(4096, 4096, device=gpu)
    expected = results_of(theirs, xs)
    torch.cuda.synchronize()
    part = GreenContext.create(num_sms=16, device_id=0)
    part.set_context()
    try:
        busy @ busy  # A launch outside the context would overtake this.
        with torch.autograd.set_multithreading_enabled(True):  # It restores the thread's setting.
            assert_all_close(results_of(ours, xs.clone()), expected, 3e-3)
    finally:
        torch.cuda.synchronize()
        part.pop_context()
