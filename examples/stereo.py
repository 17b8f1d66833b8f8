"""Finds depth in a real stereo pair: a search, then gradient descent on an energy kernel.

The pair and its true disparity are from the Middlebury 2014 set, by D. Scharstein and others, as
shipped in scikit-image. `left[y, x]` shows the same point as `right[y, x - disparity[y, x]]`.
"""

import math

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from skimage.data import stereo_motorcycle

from refluent import simt

MOST_DISPARITY = 64
RADIUS = 2
SMOOTHNESS = 0.6


@simt.jit
def search(left, right, most, disparity):
    """The whole shift at which the window around each pixel matches best."""
    y, x = simt.grid(2)
    channels, height, width = left.shape
    least = math.inf
    for shift in range(min(most, x + 1)):
        cost = 0.0
        for row in range(max(y - RADIUS, 0), min(y + RADIUS + 1, height)):
            for offset in range(-RADIUS, RADIUS + 1):
                column = min(max(x + offset, shift), width - 1)
                for c in range(channels):
                    cost += min(abs(left[c, row, column] - right[c, row, column - shift]), 0.1)
        if cost < least:
            least, disparity[y, x] = cost, shift


@simt.jit
def between(row, x):
    x = min(max(x, 0), row.size - 1)
    first, fraction = math.floor(x), x % 1
    return row[first] * (1 - fraction) + row[min(first + 1, row.size - 1)] * fraction


@simt.jit
def energy(left, right, disparity, out):
    """How badly a pixel matches, and how far it is from the neighbours that look like it."""
    y, x = simt.grid(2)
    channels, height, width = left.shape
    d, total = disparity[y, x], 0.0
    for c in range(channels):
        total += math.log1p(((left[c, y, x] - between(right[c, y], x - d)) / 0.03) ** 2)
    for row, column in ((y + 1, x), (y, x + 1), (y + 3, x), (y, x + 3)):
        if row < height and column < width:
            likeness = math.exp(-10 * abs(left[0, y, x] - left[0, row, column]))
            total += SMOOTHNESS * likeness * math.hypot(d - disparity[row, column], 0.05)
    out[y, x] = total


def features(image, scale, device):
    """Brightness and its slopes, `(3, height / scale, width / scale)`."""
    grey = F.avg_pool2d(torch.tensor(image, device=device).float().mean(-1)[None] / 255, scale)[0]
    return torch.stack((grey, *(2 * slope for slope in torch.gradient(grey))))


def refine(left, right, start, steps):
    disparity = start.clone().requires_grad_()
    optimizer = torch.optim.Adam([disparity], lr=0.5)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        out = torch.empty_like(start)
        energy.forall(out.shape)(left, right, disparity, out)
        optimizer.zero_grad()
        out.sum().backward()
        optimizer.step()
        scheduler.step()
    return disparity.detach()


def main(scale=2, steps=200, picture="stereo.png"):
    """Works on images `scale` times smaller, and gives each stage's mean error at full size."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    *pair, truth = stereo_motorcycle()
    left, right = (features(image, scale, device) for image in pair)
    searched = torch.zeros_like(left[0])
    search.forall(searched.shape)(left, right, MOST_DISPARITY // scale, searched)
    stages = {"search": searched, "gradient descent": refine(left, right, searched, steps)}

    truth, maps, errors = torch.tensor(truth), {}, {}
    for name, small in stages.items():
        maps[name] = (
            scale * F.interpolate(small[None, None], truth.shape, mode="bilinear")[0, 0].cpu()
        )
        error = (maps[name] - truth)[truth.isfinite()].abs()
        errors[name] = error.mean().item()
        wrong = (error > 2).float().mean()
        print(f"after {name}: mean error {errors[name]:.2f} pixels; {wrong:.1%} are over 2 out")

    figure = Figure(figsize=(10, 7.4), layout="constrained")
    panels = {"left image": torch.tensor(pair[0]), "true disparity": truth, **maps}
    for axes, (title, image) in zip(figure.subplots(2, 2).flat, panels.items(), strict=True):
        axes.imshow(image.numpy(), vmin=0, vmax=MOST_DISPARITY)
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig(picture)
    print(f"saved {picture}")
    return errors


if __name__ == "__main__":
    main()
