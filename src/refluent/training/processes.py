"""The processes that train one model together. Alone, every exchange is trivial."""

import atexit
import functools
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


class Processes:
    """Joins the default process group, which under `torchrun` it starts if need be."""

    def __init__(self, device: torch.device) -> None:
        launched = int(os.environ.get("WORLD_SIZE", "1")) > 1 and "RANK" in os.environ
        if launched and not dist.is_initialized():
            _start_process_group(device)
        joined = dist.is_available() and dist.is_initialized()
        self.count = dist.get_world_size() if joined else 1
        self.rank = dist.get_rank() if joined else 0
        # Small values pass between the CPUs, which the GPU's own transport cannot do.
        needs_own = self.count > 1 and "gloo" not in dist.get_backend()
        self._host_group = dist.new_group(backend="gloo") if needs_own else None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum(self, *numbers: float) -> list[float]:
        if self.count == 1:
            return list(numbers)
        totals = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        dist.all_reduce(totals, group=self._host_group)
        return totals.tolist()

    def gather(self, value: T) -> list[T]:
        """Every process's `value`, in every process."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, group=self._host_group)
        return values

    def agree_on(self, value: Any) -> bool:
        return all(other == value for other in self.gather(value))

    def from_main(self, value: T) -> T:
        values = [value]
        if self.count > 1:
            dist.broadcast_object_list(values, src=0, group=self._host_group)
        return values[0]

    def copy_from_main(self, tensors: Iterable[Tensor]) -> None:
        if self.count > 1:
            dense = [tensor for tensor in tensors if tensor.layout == torch.strided]
            _exchange_flat(dense, functools.partial(dist.broadcast, src=0))

    def average_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Gives each parameter the mean gradient. One that no process used keeps none.

        Unlike `DistributedDataParallel`, this follows parameters that are thawed in mid-run, and
        tensors that belong to no module.
        """
        if self.count == 1:
            return
        grads = [p.grad for p in parameters]
        present = [grad is not None for grad in grads]
        counts = self.sum(*present, *(grad is not None and grad.is_sparse for grad in grads))
        users, sparse_users = counts[: len(grads)], counts[len(grads) :]
        dense = {
            index: torch.zeros_like(parameters[index]) if grad is None else grad.to_dense()
            for index, grad in enumerate(grads)
            if users[index]
        }
        _exchange_flat(dense.values(), lambda flat: dist.all_reduce(flat.div_(self.count)))
        for index, grad in dense.items():
            parameters[index].grad = grad.to_sparse(1) if sparse_users[index] else grad


def _start_process_group(device: torch.device) -> None:
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    # The GPU's own transport needs a GPU for each process.
    own_gpu = device.type == "cuda" and neighbours <= torch.cuda.device_count()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group(dist.get_default_backend_for_device(device) if own_gpu else "gloo")
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


@torch.no_grad()
def _exchange_flat(tensors: Iterable[Tensor], exchange: Callable[[Tensor], Any]) -> None:
    """Runs an in-place collective once for each device and dtype, not once for each tensor."""
    groups = defaultdict(list)
    for tensor in tensors:
        groups[tensor.device, tensor.dtype].append(tensor)
    for group in groups.values():
        flat = torch.cat([tensor.reshape(-1) for tensor in group])
        exchange(flat)
        for tensor, part in zip(group, flat.split([t.numel() for t in group]), strict=True):
            tensor.copy_(part.view_as(tensor))
