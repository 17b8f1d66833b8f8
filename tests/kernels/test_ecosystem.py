"""Kernels among PyTorch's other machinery, and with other libraries' arrays."""

import copy
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from refluent import simt
from refluent.compiler.errors import LaunchError


@simt.jit
def bend(x, weight, shift, power, y):
    i = simt.grid(1)
    if i < x.size:
        y[i] = math.sin(x[i] * weight + shift) ** power


@simt.jit
def largest(x, count, order, y):
    i = simt.grid(1)
    order[simt.atomic.add(count, 0, 1)] = x[i]
    simt.atomic.max(y, 0, x[i])


class Bend(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor(1.5))
        self.kernel = bend

    def forward(self, x):
        y = torch.empty_like(x)
        self.kernel.forall(x.numel())(x, self.weight, 0.25, 2, y)
        bend[(x.numel() + 31) // 32, 32](y, self.weight, 0.5, 3, y)
        return y * 2

    def reference(self, x):
        return ((x * self.weight + 0.25).sin() ** 2 * self.weight + 0.5).sin() ** 3 * 2


def assert_agrees(function, model, x):
    x = x.requires_grad_()
    found, expected = (
        (y, *torch.autograd.grad(y.square().sum(), (x, model.weight)))
        for y in (function(x), model.reference(x))
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_compile_with_one_graph_and_changing_sizes(device, backend):
    torch.compiler.reset()
    model = Bend().to(device)
    compiled = torch.compile(model, fullgraph=True, backend=backend, dynamic=True)
    for n in (40, 300):
        assert_agrees(compiled, model, torch.randn(n, device=device))


def test_compile_keeps_what_atomics_noted_and_writes_views(device):
    def function(x):
        results = x.new_zeros(len(x) + 1)
        largest.forall(len(x))(x, x.new_zeros(1, dtype=torch.int64), results[1:], results[:1])
        return results[0] + results[1:].square().sum()

    x = torch.rand(50, device=device, requires_grad=True)
    found = torch.compile(function, fullgraph=True, backend="aot_eager")(x)
    torch.testing.assert_close(torch.autograd.grad(found, x)[0], 2 * x + (x == x.max()))


def test_forward_mode_inside_compile_is_not_lost(device):
    model, x = Bend().to(device), torch.randn(8, device=device)
    found = torch.compile(lambda x: torch.func.jvp(model, (x,), (x,)), backend="aot_eager")(x)
    torch.testing.assert_close(found, torch.func.jvp(model.reference, (x,), (x,)))


@pytest.mark.parametrize(
    "trace",
    [lambda f, x: make_fx(f)(x), lambda f, x: torch.export.export(f, (x,)).module()],
    ids=["make_fx", "export"],
)
def test_tracers_see_the_launch(device, trace):
    model = Bend().to(device)
    traced, x = trace(model, torch.randn(8, device=device)), torch.randn(8, device=device)
    torch.testing.assert_close(traced(x), model.reference(x))


def test_autocast_inference_mode_and_copies(device):
    model, x = Bend().to(device), torch.randn(8, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        assert_agrees(model, model, x)
    with torch.inference_mode():
        torch.testing.assert_close(model(x * 1), model.reference(x))
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_agrees(twin, twin, x)


def test_several_threads_at_a_first_launch(device):
    model = Bend().to(device)
    model.kernel = simt.jit(bend.py_func)
    inputs = [torch.randn(50 + k, device=device) for k in range(8)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda x: assert_agrees(model, model, x), inputs))


def test_the_profiler_shows_the_kernels_name(device):
    with torch.profiler.profile() as profile:
        Bend().to(device)(torch.randn(8, device=device)).sum().backward()
    assert sum(event.name == "bend" and event.cpu_time > 0 for event in profile.events()) >= 4


def test_graph_capture_and_side_streams(gpu):
    model, side = Bend().to(gpu), torch.cuda.Stream()
    x = torch.randn(5000, device=gpu, requires_grad=True)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        assert_agrees(model, model, x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        (gradient,) = torch.autograd.grad(model(x).sum(), x)
    x.detach().normal_()
    graph.replay()
    expected = torch.autograd.grad(model.reference(x).sum(), x)[0]
    torch.testing.assert_close(gradient, expected, rtol=1e-4, atol=1e-4)

    x, y = x.detach(), torch.zeros_like(x)
    torch.cuda.synchronize()
    bend[20, 256, side](x, 1.0, 0.0, 1, y)
    side.synchronize()
    torch.testing.assert_close(y, x.sin())


def test_numpy_arrays_forwards_backwards_and_read_only():
    x, y = np.linspace(0, 1, 6), np.zeros(6)
    x.flags.writeable = False
    bend.forall(6)(x, 2.0, 0.0, 1, y[::-1])
    np.testing.assert_allclose(y[::-1], np.sin(2 * x))
    with pytest.raises(LaunchError, match="read-only"):
        bend.forall(6)(y, 2.0, 0.0, 1, x)
    dx = np.ones(6)
    bend.vjp.forall(6)(simt.Duplicated(x, dx), 2.0, 0.0, 1, simt.Duplicated(y, np.ones(6)))
    np.testing.assert_allclose(dx, 1 + 2 * np.cos(2 * x))


def test_cupy_arrays(gpu):
    cupy = pytest.importorskip("cupy")
    x = cupy.linspace(0, 1, 6)
    y, dy = cupy.zeros(6), cupy.zeros(6)
    bend.jvp.forall(6)(simt.Duplicated(x, cupy.ones(6)), 2.0, 0.0, 1, simt.Duplicated(y, dy))
    np.testing.assert_allclose(dy.get(), 2 * np.cos(2 * x.get()))


def test_a_numba_program_with_its_import_changed():
    from refluent import simt as cuda

    assert cuda.is_available()
    x, stream = np.linspace(0, 1, 100, dtype=np.float32), cuda.stream()
    on_device = cuda.to_device(x, stream=stream)
    result, on_host = cuda.device_array(on_device.shape, dtype=np.float32), np.zeros_like(x)
    bend[(on_device.size + 31) // 32, 32, stream](on_device, 1.0, 0.0, 1, result)
    bend[4, 32](result[50:], 0.0, 1.0, 1, on_host)
    cuda.synchronize()
    np.testing.assert_allclose(result.copy_to_host(), np.sin(x), atol=1e-6)
    np.testing.assert_allclose(on_host, [math.sin(1)] * 50 + [0] * 50, atol=1e-6)
    assert (result.dtype, cuda.device_array_like(x).shape) == (np.float32, (100,))
    tracked = torch.ones(3, requires_grad=True) * 2
    assert cuda.as_cuda_array(tracked).grad_fn is tracked.grad_fn


@pytest.mark.parametrize("mode", ["primal", "vjp", "jvp"])
def test_compiling_without_launching(mode):
    x = simt.Duplicated(torch.ones(3), torch.ones(3))
    compiled = bend.compile(x, 1.0, 0.5, 2, x, mode=mode)
    assert compiled.binary and compiled.source
    assert ("= cos" in compiled.ir) == (mode != "primal")


def test_a_changed_global_is_noticed(device):
    factor = 2

    @simt.jit
    def times(x):
        x[0] *= factor

    x = torch.ones(1, device=device)
    times[1, 1](x)
    factor = 5
    times[1, 1](x)
    assert x.item() == 10


class BendWeights(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.linspace(0, 1, 8))

    def forward(self, x):
        y = torch.empty_like(self.weights)
        bend.forall(8)(self.weights, x, 0.0, 1, y)
        return y


@pytest.mark.parametrize("wrapper", ["DDP", "FSDP"])
def test_distributed_wrappers(wrapper, device, tmp_path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, x = BendWeights().to(device), torch.tensor(2.0, device=device)
    expected = 2 * x * (model.weights.detach() * x).cos()
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        if wrapper == "DDP":
            model = torch.nn.parallel.DistributedDataParallel(model)
        else:
            mesh = init_device_mesh(device.type, (1,))
            model = fully_shard(model, mesh=mesh, reshard_after_forward=True)
        for _ in range(2):
            model(x).sum().backward()
        (found,) = (x.grad if wrapper == "DDP" else x.grad.to_local() for x in model.parameters())
        torch.testing.assert_close(found, expected)
    finally:
        torch.distributed.destroy_process_group()
