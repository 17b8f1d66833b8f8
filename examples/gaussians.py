"""Fits coloured Gaussians to a photograph, with a tile rasteriser whose gradient is generated.

The photograph is scikit-image's `astronaut`, which NASA has placed in the public domain.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from skimage.data import astronaut

from refluent import simt

TILE = 16
BATCH = TILE * TILE


@simt.jit
def rasterise(starts, ids, gaussians, image):
    """A block paints a tile, front to back. A Gaussian is a centre, a 2 × 2 matrix and RGBA."""
    x, y = simt.grid(2)
    t = simt.threadIdx.y * TILE + simt.threadIdx.x
    tile = simt.blockIdx.y * simt.gridDim.x + simt.blockIdx.x
    batch = simt.shared.array((BATCH, 10), gaussians.dtype)
    colour, light = np.zeros(3), 1.0
    for first in range(starts[tile], starts[tile + 1], BATCH):
        count = min(BATCH, starts[tile + 1] - first)
        if t < count:
            batch[t] = gaussians[ids[first + t]]
        simt.syncthreads()
        for g in batch[:count]:
            d = g[2:6].reshape(2, 2) @ (np.array([x, y]) - g[:2])
            alpha = g[9] * math.exp(-0.5 * d @ d)
            if alpha > 1 / 255:
                colour, light = colour + light * alpha * g[6:9], light * (1 - alpha)
        simt.syncthreads()
    image[y, x] = colour


def render(centres, log_widths, angles, colours, size):
    cos, sin, widths = angles.cos(), angles.sin(), log_widths.exp()
    shapes = torch.stack([cos, sin, -sin, cos], 1) / widths.repeat_interleave(2, 1)
    gaussians = torch.cat([centres * size, shapes, colours.sigmoid()], 1)
    tiles = size // TILE
    middles = (torch.arange(tiles, device=centres.device) + 0.5) * TILE
    reach = 3.4 * widths.amax(1) + TILE / 2
    across, down = ((middles[:, None] - c).abs() < reach for c in gaussians[:, :2].T)
    touches = (down[:, None] & across).flatten(0, 1)
    starts, ids = F.pad(touches.sum(1).cumsum(0), (1, 0)), touches.nonzero()[:, 1].contiguous()
    image = gaussians.new_empty(size, size, 3)
    rasterise[(tiles, tiles), (TILE, TILE)](starts, ids, gaussians, image)
    return image


def main(size=256, count=3000, steps=300, picture="gaussians.png"):
    """Gives the peak signal-to-noise ratio in decibels, at the first step and at the last."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    photograph = torch.tensor(astronaut(), device=device).permute(2, 0, 1) / 255
    photograph = F.adaptive_avg_pool2d(photograph, size).permute(1, 2, 0)
    centres = torch.rand(count, 2, device=device)
    log_widths = torch.full_like(centres, math.log(0.7 * size / math.sqrt(count)))
    angles, colours = 3 * torch.rand(count, device=device), torch.zeros(count, 4, device=device)
    rates = ((centres, 2e-3), (log_widths, 0.03), (angles, 0.05), (colours, 0.1))
    optimizer = torch.optim.Adam([{"params": [x.requires_grad_()], "lr": lr} for x, lr in rates])
    decibels = []
    for _ in range(steps):
        image = render(centres, log_widths, angles, colours, size)
        loss = F.mse_loss(image, photograph)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        decibels.append(-10 * math.log10(loss.item()))
    print(f"from {decibels[0]:.1f} dB to {decibels[-1]:.1f} dB")

    figure = Figure(figsize=(8, 4.2), layout="constrained")
    panels = {"the photograph": photograph, f"{count:,} Gaussians": image.detach()}
    for axes, (title, shown) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        axes.imshow(shown.cpu().clamp(0, 1))
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig(picture)
    print(f"saved {picture}")
    return decibels[0], decibels[-1]


if __name__ == "__main__":
    main()
