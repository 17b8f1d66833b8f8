"""Reads handwritten digits with a kernel and a recurrent cell that have only forward passes.

The data is the UCI set of 1,797 digits, by E. Alpaydin and C. Kaynak, from scikit-learn.
"""

import math
import time

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import refluent as rf
from refluent import simt


@simt.jit
def pixel(image, row, column):
    inside = 0 <= row < image.shape[0] and 0 <= column < image.shape[1]
    return image[row, column] if inside else 0.0


@simt.jit
def resample(images, offsets, out):
    """Reads each pixel from a place near it, between four others."""
    n, i, j = simt.grid(3)
    y, x = i + offsets[0, i, j], j + offsets[1, i, j]
    top, left, down, across = math.floor(y), math.floor(x), y % 1, x % 1
    value = 0.0
    for row, weight in ((top, 1 - down), (top + 1, down)):
        near, far = pixel(images[n], row, left), pixel(images[n], row, left + 1)
        value += weight * (near + across * (far - near))
    out[n, i, j] = value


class Warp(nn.Module):
    def __init__(self):
        super().__init__()
        self.offsets = nn.Parameter(0.1 * torch.randn(2, 8, 8))

    def forward(self, images):
        out = torch.empty_like(images)
        resample.forall(images.shape)(images, self.offsets, out)
        return out.unsqueeze(1)


class PeepholeCell(nn.Module):
    """An LSTM whose gates also see its memory. It is plain PyTorch."""

    def __init__(self, inputs, hidden):
        super().__init__()
        self.from_input = nn.Linear(inputs, 4 * hidden)
        self.from_state = nn.Linear(hidden, 4 * hidden, bias=False)
        self.peep = nn.Parameter(torch.zeros(3, hidden))

    def forward(self, x, state):
        h, c = state or (x.new_zeros(len(x), self.peep.shape[1]),) * 2
        i, f, g, o = (self.from_input(x) + self.from_state(h)).chunk(4, dim=1)
        c = (f + self.peep[0] * c + 3).sigmoid() * c + (i + self.peep[1] * c).sigmoid() * g.tanh()
        return (o + self.peep[2] * c).sigmoid() * c.tanh(), c


def loss(model, images, labels):
    return F.cross_entropy(model(images), labels, label_smoothing=0.1)


def step_milliseconds(model, batch, repeats=10):
    for repeat in range(repeats + 1):
        if repeat == 1:
            start = time.perf_counter()
        loss(model, *batch).backward()
        simt.synchronize()
    return (time.perf_counter() - start) / repeats * 1e3


def main(epochs=15):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    digits = load_digits()
    parts = train_test_split(digits.images / 16, digits.target, test_size=0.2, random_state=0)
    images, test_images, labels, test_labels = rf.to(rf.f32([*map(torch.tensor, parts)]), device)

    model = rf.Chain(
        warp=Warp(),
        conv=rf.Conv(1, 32, (3, 3), F.relu, padding="same"),
        norm=rf.BatchNorm(32),
        positions=lambda features: features.flatten(2).permute(2, 0, 1),
        memory=rf.Recurrence(PeepholeCell(32, 64)),
        last=lambda result: rf.outputs(result)[-1],
        scores=rf.Dense(64, 10),
    )
    model = rf.to(model, device)
    data = torch.utils.data.DataLoader(list(zip(images, labels, strict=True)), 32, shuffle=True)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, epochs * len(data))
    rf.train(loss, model, data, optimizer, epochs=epochs, scheduler=scheduler, clip_norm=1.0)

    accuracy = (model.eval()(test_images).argmax(1) == test_labels).float().mean().item()
    batch = images[:32], labels[:32]
    print(f"schedule on {device}: {model['memory'].explain(model[:4](batch[0])).schedule}")
    print(f"test accuracy: {accuracy:.1%} of {len(test_labels)} held-out digits")
    fused = step_milliseconds(model, batch)
    model["memory"].schedule = "loop"
    plain = step_milliseconds(model, batch)
    print(f"forward and backward: {fused:.1f} ms, and {plain:.1f} ms with a plain PyTorch loop")
    return accuracy


if __name__ == "__main__":
    main()
