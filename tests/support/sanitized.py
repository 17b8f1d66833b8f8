"""Runs the persistent kernels of several cells, forward and backward, for compute-sanitizer.

PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck --kernel-name kns=refluent \\
    python -m support.sanitized
"""

import itertools

import torch
from torch import nn

import refluent as rf


class Normalised(nn.Module):
    """Two products in sequence, with reductions between them."""

    def __init__(self, size):
        super().__init__()
        self.first, self.second = nn.Linear(size, size), nn.Linear(size, size)
        self.norm = nn.LayerNorm(size)

    def forward(self, x, h):
        h = torch.zeros_like(x) if h is None else h
        return self.second(self.norm(self.first(h) + x).sigmoid() * h + x).tanh()


def main():
    cells = [(nn.LSTMCell(100, 100), 100), (nn.GRUCell(256, 256), 256), (Normalised(72), 72)]
    cases = itertools.product(cells, ("cluster", "grid"), (torch.bfloat16, torch.float32))
    for (cell, size), schedule, dtype in cases:
        layer = rf.Recurrence(cell, schedule=schedule).to("cuda", dtype)
        xs = torch.randn(4, 19, size, device="cuda", dtype=dtype, requires_grad=True)
        layer(xs, lengths=torch.arange(19) % 5)[0].sum().backward()
        assert xs.grad.isfinite().all()
        print(type(cell).__name__, schedule, dtype, flush=True)


if __name__ == "__main__":
    main()
