"""Copies of nests on another device or in another precision."""

import functools
import io
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from refluent._torch_private import NormWithStatistics
from refluent.tree.mapping import (
    arrays_as_tensors,
    foreign_objects,
    map_tensors,
    optimized_tensors,
    warn_of_hidden_tensors,
    warn_of_shared_weights,
)
from refluent.tree.nest import Nest
from refluent.tree.views import find_views

T = TypeVar("T")


def to(tree: T, device: torch.device | str | int | torch.dtype) -> T:
    """A copy of any nest on `device` (or, given a floating-point dtype, in that precision).

    It always copies, and keeps ties as `fmap` does. Move a model together with its optimiser and
    scheduler, and their copies drive the model's copy. A data loader gives moved batches.

    >>> model, optimizer = to((model, optimizer), "cpu")
    """
    target = _target(device)
    nest = Nest(tree)
    nest.adopt_from_closures()
    tensors = arrays_as_tensors(nest)
    exceptions = _exceptions(nest, target)

    def convert(key: int, tensor: Tensor) -> Tensor:
        destination = exceptions.get(key, target)
        if isinstance(destination, torch.dtype):
            destination = _cast_dtype(tensor.dtype, destination)
        return tensor.to(destination, copy=True)

    # A tensor that autograd computed stays part of its graph; one that began a graph begins anew.
    leaves = {
        key
        for key, tensor in tensors.items()
        if isinstance(tensor, nn.Parameter) or (tensor.is_leaf and tensor.requires_grad)
    }
    ordinary = {key: tensor for key, tensor in tensors.items() if key not in exceptions}
    results = map_tensors(convert, tensors, find_views(ordinary, invent_owners=True), leaves)
    for key in leaves:
        if not nn.parameter.is_lazy(tensors[key]) and (grad := tensors[key].grad) is not None:
            results[key].grad = convert(key, grad.detach())
    foreign = foreign_objects(nest)
    for key, leaf in nest.leaves.items():
        if isinstance(leaf.node, DataLoader | MovedLoader):
            results[key] = MovedLoader(leaf.node, functools.partial(to, device=target))
        elif key in foreign and _is_stream(leaf.node):
            results[key] = (to(batch, target) for batch in leaf.node)
    warn_of_hidden_tensors(leaf for key, leaf in foreign.items() if key not in results)
    copy = nest.rebuild(results)
    warn_of_shared_weights(nest, copy)
    if nest.instances(nn.RNNBase):
        for layer in Nest(copy).instances(nn.RNNBase):
            layer.flatten_parameters()
    return copy


def gpu(tree: T) -> T:
    """A copy of any nest on the current GPU, or under `torchrun` on this process's.

    With no GPU it warns once, and copies to the CPU.

    >>> model, data = gpu((rf.Dense(3, 5), torch.randn(4, 3)))
    """
    if not torch.cuda.is_available():
        _warn_of_no_gpu()
        return cpu(tree)
    rank = os.environ.get("LOCAL_RANK")
    index = torch.cuda.current_device() if rank is None else int(rank) % torch.cuda.device_count()
    return to(tree, torch.device("cuda", index))


def cpu(tree: T) -> T:
    """A copy of any nest on the CPU.

    >>> cpu({"x": torch.ones(2)})["x"].device.type
    'cpu'
    """
    return to(tree, "cpu")


def f16(tree: T) -> T:
    """A copy of any nest in float16, but for integers, and batch and instance normalisation.

    >>> f16(rf.Dense(3, 5)).weight.dtype
    torch.float16
    """
    return to(tree, torch.float16)


def bf16(tree: T) -> T:
    """A copy of any nest in bfloat16, but for integers, and batch and instance normalisation.

    >>> bf16(rf.Dense(3, 5)).weight.dtype
    torch.bfloat16
    """
    return to(tree, torch.bfloat16)


def f32(tree: T) -> T:
    """A copy of any nest in float32, but for integers.

    >>> [x.dtype for x in f32([torch.ones(2).half(), torch.arange(2)])]
    [torch.float32, torch.int64]
    """
    return to(tree, torch.float32)


def f64(tree: T) -> T:
    """A copy of any nest in float64, but for integers.

    >>> f64(rf.Dense(3, 5)).weight.dtype
    torch.float64
    """
    return to(tree, torch.float64)


class MovedLoader:
    """A data loader whose batches are moved or cast as they come. Its attributes show through."""

    def __init__(self, loader: Any, move: Callable[[Any], Any]) -> None:
        self.loader = loader
        self.move = move

    def __iter__(self) -> Iterator[Any]:
        return map(self.move, self.loader)

    def __len__(self) -> int:
        return len(self.loader)

    def __getattr__(self, name: str) -> Any:
        if name == "loader" or name.startswith("_"):  # Asked for while a copy is still empty.
            raise AttributeError(name)
        return getattr(self.loader, name)


@functools.cache
def _warn_of_no_gpu() -> None:
    warnings.warn("rf.gpu found no GPU that PyTorch can use; staying on the CPU.", stacklevel=3)


def _target(device: Any) -> torch.device | torch.dtype:
    if isinstance(device, torch.dtype):
        if not device.is_floating_point:
            raise TypeError(f"rf.to casts only between floating-point dtypes, got {device}.")
        return device
    if not isinstance(device, torch.device | str | int):
        raise TypeError(
            f"rf.to expected the nest and then a device, got {type(device).__name__} for the "
            "device. To move several things, put them in a tuple."
        )
    if device in ("gpu", "rocm", "hip"):
        raise ValueError("PyTorch calls NVIDIA and AMD GPUs 'cuda'. Pass that, or call rf.gpu.")
    return torch.device(device)


def _is_stream(node: Any) -> bool:
    return isinstance(node, Iterator) and not isinstance(node, io.IOBase)


def _cast_dtype(current: torch.dtype, wanted: torch.dtype) -> torch.dtype:
    if current.is_complex and wanted.itemsize >= 4:
        return wanted.to_complex()
    return wanted if current.is_floating_point else current


def _exceptions(nest: Nest, target: torch.device | torch.dtype) -> dict[int, Any]:
    """The tensors that go somewhere else than `target`, and where."""
    exceptions: dict[int, Any] = {}
    optimizers = nest.instances(Optimizer)
    if isinstance(target, torch.device):
        on_host = [packed.batch_sizes for packed in nest.instances(PackedSequence)]
        for optimizer in optimizers:
            on_host += _counters(optimizer, _host_driven_groups(optimizer))
        return {id(tensor): torch.device("cpu") for tensor in on_host}
    if target.itemsize < 4:
        for norm in nest.instances(NormWithStatistics):
            kept = [*norm.parameters(recurse=False), *norm.buffers(recurse=False)]
            exceptions |= dict.fromkeys(map(id, kept), torch.float32)
    for optimizer in optimizers:
        for parameter in optimized_tensors(optimizer):
            state = optimizer.state.get(parameter, {}).values()
            for tensor in Nest(list(state)).tensors():
                if tensor.shape != parameter.shape and tensor.ndim == 0:
                    exceptions[id(tensor)] = tensor.dtype
                elif id(parameter) in exceptions:
                    exceptions[id(tensor)] = torch.float32
        # A count of steps would stop at 256 in bfloat16.
        exceptions |= {id(t): t.dtype for t in _counters(optimizer, optimizer.param_groups)}
    return exceptions


def _host_driven_groups(optimizer: Optimizer) -> list[dict[str, Any]]:
    """The groups whose counters PyTorch reads on the CPU, wherever their parameters are."""
    return [g for g in optimizer.param_groups if not (g.get("capturable") or g.get("fused"))]


def _counters(optimizer: Optimizer, groups: Iterable[dict[str, Any]]) -> list[Tensor]:
    """The step counts of some groups, and those of their settings that are tensors."""
    counters = []
    for group in groups:
        counters += [optimizer.state.get(p, {}).get("step") for p in group["params"]]
        counters += group.values()
    return [counter for counter in counters if isinstance(counter, Tensor)]
