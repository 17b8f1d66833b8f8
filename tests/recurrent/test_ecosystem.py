"""Recurrent layers among PyTorch's other tools."""

import copy
import gc
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as distributed
from support.cells import CELLS
from support.recurrences import assert_all_close, by_definition, tensors, values_and_gradients
from torch import func, nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import refluent as rf

pytestmark = pytest.mark.filterwarnings("error::refluent.recurrent.FusionWarning")


class Defined(nn.Module):
    """The plain loop over a cell, with parameters named as in `rf.Recurrence`."""

    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, xs, **arguments):
        return by_definition(self.cell, xs, **arguments)


@pytest.fixture
def case(device):
    """A layer, the same as a plain loop, and an input. One cell serves all, to compile once."""
    cell = CELLS["Peephole"](6, 20).to(device)
    return rf.Recurrence(cell), Defined(cell), torch.randn(6, 5, 6).to(device).requires_grad_()


def everything(forward, module, xs, **arguments):
    return values_and_gradients(forward(xs, **arguments), [xs, *module.parameters()])


def assert_same(forward, plain, xs, tolerance=2e-4, **arguments):
    actual, expected = (everything(f, plain, xs, **arguments) for f in (forward, plain))
    assert_all_close(actual, expected, tolerance)


def test_gradient_penalty(case):
    layer, plain, xs = case

    def slopes(module):
        def forward(xs):
            return torch.autograd.grad(module(xs)[0].square().sum(), xs, create_graph=True)

        return forward

    actual, expected = (everything(slopes(module), plain, xs) for module in (layer, plain))
    assert_all_close(actual, expected, 2e-4)


@pytest.mark.parametrize("name", ["ExponentialLSTM", "UnitSphere"])
def test_second_derivatives_match_finite_differences(name, interpreted):
    layer = rf.Recurrence(CELLS[name](2, 4).double(), strict=True, reverse=True)
    xs = torch.randn(3, 2, 2, dtype=torch.float64, requires_grad=True)
    names, parameters = zip(*layer.named_parameters(), strict=True)

    def forward(xs, *values):
        weights = dict(zip(names, values, strict=True))
        return func.functional_call(layer, weights, xs, {"lengths": [2, 3]})[0]

    assert torch.autograd.gradgradcheck(forward, (xs, *parameters), fast_mode=True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", ["Recurrence", "LSTM"])
def test_transforms(kind, device):
    stock = rf.LSTM(3, 4, device=device, dtype=torch.float64)
    cell = nn.LSTMCell(3, 4).to(device, torch.float64)
    cell.load_state_dict({k.removesuffix("_l0"): v for k, v in stock.state_dict().items()})
    layer = stock if kind == "LSTM" else rf.Recurrence(cell)
    xs = torch.randn(3, 2, 3, device=device, dtype=torch.float64)

    def loss(xs, module=layer):
        return module(xs)[0].square().sum()

    def plain(xs):
        return loss(xs, Defined(cell))

    slope = torch.autograd.functional.jacobian(plain, xs)
    torch.testing.assert_close(func.grad(loss)(xs), slope)
    torch.testing.assert_close(func.jacrev(loss)(xs), slope)
    torch.testing.assert_close(func.jvp(loss, (xs,), (xs,))[1], (slope * xs).sum())
    torch.testing.assert_close(func.hessian(loss)(xs), torch.autograd.functional.hessian(plain, xs))
    both = func.vmap(loss)(torch.stack([xs, -xs]))
    torch.testing.assert_close(both, torch.stack([plain(xs), plain(-xs)]))
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(loss(forward_ad.make_dual(xs, xs))).tangent
    torch.testing.assert_close(tangent, (slope * xs).sum())


def test_batched_gradients(case):
    layer, plain, xs = case
    jacobians = [
        torch.autograd.functional.jacobian(
            lambda xs, m=m: m(xs)[0][-1, 0], xs, vectorize=m is layer
        )
        for m in (layer, plain)
    ]
    assert_all_close(jacobians[:1], jacobians[1:], 2e-4)


def compiled(module, **options):
    """A compiled module, and the list of the graphs that reach the compiler."""
    from torch._dynamo.backends.common import aot_autograd

    graphs = []
    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=lambda graph, _: graphs.append(graph.code) or graph)
    return torch.compile(module, fullgraph=True, backend=backend, **options), graphs


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_compile_keeps_the_loop_fused_for_any_length(case):
    layer, plain, xs = case
    fast, graphs = compiled(layer, dynamic=True)
    for steps, batch in ((7, 5), (9, 4)):
        assert_same(fast, plain, xs.new_empty(steps, batch, 6).normal_().requires_grad_())
    assert len(graphs) == 2 and all("refluent.run_steps" in graph for graph in graphs)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_compile_follows_attributes_and_masks(interpreted):
    class Leaky(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.leak = CELLS["OrderedNeurons"](3, 4), 0.5

        def forward(self, x, h):
            assert len(x) < 100
            return self.inner(x, h) * self.leak

    cell, xs = Leaky(), torch.randn(4, 3, 3, requires_grad=True)
    layer = rf.Recurrence(cell)
    masks = {"lengths": torch.tensor([4, 0, 2]), "resets": torch.rand(4, 3) < 0.3}
    fast, graphs = compiled(layer)
    for cell.leak in (0.5, 0.9):
        assert_same(fast, Defined(cell), xs, **masks)
    assert all("refluent.run_steps" in graph for graph in graphs)

    def changes_it_first(xs):
        cell.leak = 0.1
        return layer(xs)

    assert_same(compiled(changes_it_first)[0], Defined(cell), xs[:2])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_compile_a_stock_layer(interpreted):
    theirs = nn.GRU(3, 4, num_layers=2, bidirectional=True, batch_first=True)
    ours, xs = rf.swap_recurrent(copy.deepcopy(theirs)), torch.randn(2, 5, 3, requires_grad=True)
    fast, graphs = compiled(ours)
    assert_all_close(everything(fast, ours, xs), everything(theirs, theirs, xs), 2e-4)
    assert graphs[0].count("torch.ops.refluent.run_steps") == 2


def test_inductor(gpu):
    cell = CELLS["LayerNormLSTM"](6, 20).to(gpu)
    fast = torch.compile(rf.Recurrence(cell), fullgraph=True)
    assert_same(fast, Defined(cell), torch.randn(6, 5, 6, device=gpu, requires_grad=True))


@pytest.mark.parametrize("name", ["LSTMCell", "GRUCell", "LayerNormLSTM", "OriginalGRU"])
def test_autocast(name, device, interpreted):
    cell, xs = CELLS[name](6, 8).to(device), torch.randn(4, 3, 6).to(device).requires_grad_()
    layer = rf.Recurrence(cell, strict=True)
    with torch.autocast(device.type, torch.bfloat16):
        results, expected = layer(xs), by_definition(cell, xs)
    assert [x.dtype for x in tensors(results)] == [x.dtype for x in tensors(expected)]
    actual = values_and_gradients(results, [xs, *cell.parameters()])
    assert_all_close(actual, everything(Defined(cell), cell, xs), 5e-2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_even_when_the_first_call_traces(reentrant, interpreted):
    cell, xs = CELLS["Peephole"](3, 4), torch.randn(4, 2, 3, requires_grad=True)
    layer = rf.Recurrence(cell)
    checkpoint(lambda xs: layer(xs)[0], xs, use_reentrant=reentrant).square().sum().backward()
    inputs = [xs, *cell.parameters()]
    expected = torch.autograd.grad(by_definition(cell, xs)[0].square().sum(), inputs)
    assert_all_close([x.grad for x in inputs], expected, 2e-4)


def test_inference_saves_nothing_and_leaves_training_intact(interpreted):
    cell, xs = CELLS["Mixture"](3, 4), torch.randn(4, 2, 3, requires_grad=True)
    layer, saved = rf.Recurrence(cell), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, id), torch.inference_mode():
        ys = layer(xs.clone())[0]
    assert not saved
    torch.testing.assert_close(ys, by_definition(cell, xs)[0])
    assert_same(layer, Defined(cell), xs)


def test_results_may_be_changed_in_place_and_backward_may_be_repeated(case):
    layer, plain, xs = case
    loss = layer(xs)[0].relu_().sum()
    expected = torch.autograd.grad(plain(xs)[0].relu().sum(), xs)
    for _ in range(2):
        assert_all_close(torch.autograd.grad(loss, xs, retain_graph=True), expected, 2e-4)


@pytest.mark.parametrize("name", ["LSTMCell", "LayerNormLSTM", "UnitSphere"])
def test_no_graph_outlives_a_call(name, interpreted):
    """One that did would tie the parameters to its stream, and so break a later graph capture."""
    cell = CELLS[name](3, 4)
    weight = next(cell.parameters())
    accumulator = torch.autograd.graph.get_gradient_edge(weight).node
    accumulator.metadata["is_old"] = True
    gc.disable()
    try:
        rf.Recurrence(cell)(torch.randn(4, 2, 3))[0].sum().backward()
        del accumulator
        assert not torch.autograd.graph.get_gradient_edge(weight).node.metadata
    finally:
        gc.enable()


def test_tensors_whose_values_are_not_in_their_memory(case):
    layer, plain, xs = case
    assert not torch.autograd.grad(layer(xs)[0].sgn().sum(), xs)[0].any()
    negated = torch.randn(5, 20, device=xs.device)._neg_view()
    assert_same(layer, plain, xs, state=(negated, negated))


def test_equal_gradients_do_not_share_memory(interpreted):
    cell = nn.LSTMCell(3, 4)
    rf.Recurrence(cell)(torch.randn(4, 2, 3))[0].sum().backward()
    before = cell.bias_hh.grad.clone()
    cell.bias_ih.grad.zero_()
    assert before.any() and torch.equal(cell.bias_hh.grad, before)


@pytest.mark.parametrize("make", [lambda: rf.Recurrence(nn.GRUCell(3, 4)), lambda: rf.GRU(3, 4)])
def test_copies_and_the_meta_device(make, interpreted):
    layer, xs = make(), torch.randn(4, 2, 3)
    expected = layer(xs)
    torch.save(layer, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), loaded):
        torch.testing.assert_close(twin(xs), expected)
        nn.init.zeros_(next(twin.parameters()))
        assert not torch.equal(twin(xs)[0], expected[0])
    ys = layer.to("meta")(xs.to("meta"), lengths=torch.tensor([4, 1]))[0]
    assert ys.is_meta and ys.shape == (4, 2, 4)


def test_threads(case):
    layer, plain, xs = case
    layer.eval()  # A mode not yet traced, so that the threads race to plan it.
    batches = [torch.randn_like(xs).requires_grad_() for _ in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda xs: everything(layer, layer, xs), batches))
    for batch, actual in zip(batches, results, strict=True):
        assert_all_close(actual, everything(plain, plain, batch), 2e-4)


@pytest.mark.parametrize("wrapper", ["DDP", "FSDP"])
def test_distributed_wrappers(wrapper, case, tmp_path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    layer, plain, xs = case
    layer = copy.deepcopy(layer)
    distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        if wrapper == "DDP":
            model = nn.parallel.DistributedDataParallel(layer)
        else:
            model = fully_shard(layer, mesh=init_device_mesh(xs.device.type, (1,)))
        for _ in range(2):
            model(xs)[0].square().sum().backward()
            plain(xs)[0].square().sum().backward()
        gradients = [p.grad if wrapper == "DDP" else p.grad.to_local() for p in model.parameters()]
        assert_all_close(gradients, [p.grad for p in plain.parameters()], 2e-4)
    finally:
        distributed.destroy_process_group()


def test_the_profiler_names_the_loop(case):
    layer, _, xs = case
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        layer(xs)
    assert f"refluent {layer.explain(xs).schedule} loop, forward" in {
        e.name for e in profile.events()
    }


@pytest.mark.parametrize("schedule", ["block", "cluster", "grid", "stepwise"])
def test_graph_capture_on_a_side_stream(schedule, gpu):
    cell = CELLS["Peephole"](6, 20).to(gpu)
    layer, lengths = rf.Recurrence(cell, schedule=schedule), torch.full((5,), 6, device=gpu)
    xs = torch.randn(6, 5, 6, device=gpu, requires_grad=True)
    if not layer.explain(xs).fused:
        pytest.skip(f"this GPU has no {schedule} schedule")

    def step(module):
        ys = module(xs, lengths=lengths)[0]
        return [ys.detach(), *torch.autograd.grad(ys.square().sum(), [xs, *cell.parameters()])]

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(layer)
    with torch.cuda.graph(graph, stream=side):
        results = step(layer)
    xs.data.normal_()
    lengths.copy_(torch.tensor([6, 0, 3, 1, 5]))
    graph.replay()
    assert_all_close(results, step(Defined(cell)), 2e-4)
