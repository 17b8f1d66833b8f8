"""The soft dynamic time warping loss (Cuturi and Blondel, 2017), as a forward kernel only.

It averages series that have one shape but different timing, which their plain mean smears out.
"""

import math

import torch

from refluent import simt


@simt.jit
def soft_minimum(a, b, c, gamma):
    low = min(a, b, c)
    weights = (
        math.exp((low - a) / gamma) + math.exp((low - b) / gamma) + math.exp((low - c) / gamma)
    )
    return low - gamma * math.log(weights)


@simt.jit
def wavefront(costs, gamma, totals):
    """A block for each pair of series. The cells of one antidiagonal need only earlier ones."""
    cost, total = costs[simt.blockIdx.x], totals[simt.blockIdx.x]
    rows, columns = cost.shape
    for diagonal in range(rows + columns - 1):
        for i in range(simt.threadIdx.x, rows, simt.blockDim.x):
            j = diagonal - i
            if 0 <= j < columns:
                before = soft_minimum(total[i, j], total[i, j + 1], total[i + 1, j], gamma)
                total[i + 1, j + 1] = cost[i, j] + before
        simt.syncthreads()


def squared_distances(x, y):
    return (x.unsqueeze(-2) - y.unsqueeze(-3)).square().sum(-1)


def soft_dtw(x, y, gamma=0.1):
    """From series `(batch, rows, features)` and `(batch, columns, features)` to `(batch,)`."""
    costs = squared_distances(x, y)
    batch, rows, columns = costs.shape
    totals = costs.new_full((batch, rows + 1, columns + 1), math.inf)
    totals[:, 0, 0] = 0
    wavefront[batch, 64](costs, gamma, totals)
    return totals[:, -1, -1]


def plain_soft_dtw(x, y, gamma=0.1):
    """The same in plain PyTorch, one cell at a time."""
    costs, total = squared_distances(x, y), {}
    for i in range(costs.shape[1]):
        for j in range(costs.shape[2]):
            before = [total[x] for x in ((i - 1, j - 1), (i - 1, j), (i, j - 1)) if x in total]
            soft = -gamma * torch.logsumexp(-torch.stack(before) / gamma, 0) if before else 0
            total[i, j] = costs[:, i, j] + soft
    return total[i, j]


def main(steps=60):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    time, centres = torch.linspace(0, 1, 48), 0.25 + 0.5 * torch.rand(16, 1)
    series = torch.exp(-(((time - centres) / 0.06) ** 2)).unsqueeze(-1).to(device)
    mean = series.mean(0, keepdim=True)
    average = mean.clone().requires_grad_()

    losses = [function(average, series, 0.01) for function in (soft_dtw, plain_soft_dtw)]
    ours, plain = (torch.autograd.grad(loss.sum(), average)[0] for loss in losses)
    torch.testing.assert_close(*losses, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(ours, plain, rtol=1e-3, atol=1e-3)
    print(
        f"on {device}, the gradient is within {(ours - plain).abs().max():.1e} of plain PyTorch's"
    )

    optimizer = torch.optim.Adam([average], lr=0.03)
    for _ in range(steps):
        optimizer.zero_grad()
        soft_dtw(average, series, 0.01).mean().backward()
        optimizer.step()
    height = average.max().item()
    print(
        f"every series peaks at 1; their mean at {mean.max():.2f}, and this average at {height:.2f}"
    )
    return height


if __name__ == "__main__":
    main()
