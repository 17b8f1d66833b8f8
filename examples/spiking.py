"""Trains a spiking network on handwritten digits, with neurons that keep their own potentials.

The data is the UCI set of 1,797 digits, by E. Alpaydin and C. Kaynak, from scikit-learn. At each
step a pixel fires with a probability that is its brightness.
"""

import math

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import refluent as rf

STEPS = 25


class Spike(torch.autograd.Function):
    """A step function, with the slope of an arctangent as its surrogate gradient."""

    @staticmethod
    def forward(ctx, excess):
        ctx.save_for_backward(excess)
        return (excess > 0).to(excess.dtype)

    @staticmethod
    def backward(ctx, gradient):
        (excess,) = ctx.saved_tensors
        return gradient / (1 + (math.pi * excess) ** 2)


class Neurons(nn.Module):
    """Leaky integrate-and-fire. The potential is an attribute, as in most spiking libraries."""

    def __init__(self, size):
        super().__init__()
        self.leak = nn.Parameter(torch.full((size,), 2.0))
        self.potential = None

    def rest(self, rows):
        self.potential = self.leak.new_zeros(rows, len(self.leak))

    def forward(self, current):
        potential = self.leak.sigmoid() * self.potential + current
        spikes = Spike.apply(potential - 1)
        self.potential = potential * (1 - spikes.detach())
        return spikes


class SpikingCell(nn.Module):
    def __init__(self, inputs, size):
        super().__init__()
        self.feed, self.recur = nn.Linear(inputs, size), nn.Linear(size, size, bias=False)
        self.neurons = Neurons(size)

    def forward(self, x, spikes):
        return self.neurons(self.feed(x) + self.recur(spikes))


class Network(nn.Module):
    def __init__(self, size=96):
        super().__init__()
        self.layer = rf.Recurrence(SpikingCell(64, size), strict=True)
        self.readout = nn.Linear(size, 10)

    def forward(self, pixels):
        neurons = self.layer.cell.neurons
        neurons.rest(len(pixels))
        fired = torch.bernoulli(pixels.expand(STEPS, -1, -1))
        spikes, _ = self.layer(fired, torch.zeros_like(neurons.potential))
        return self.readout(spikes.mean(0))


def main(epochs=12):
    """Gives the accuracy on digits that it was not trained on."""
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    digits = load_digits()
    parts = train_test_split(digits.data / 16, digits.target, test_size=0.2, random_state=0)
    images, test_images, labels, test_labels = rf.to(rf.f32([*map(torch.tensor, parts)]), device)

    network = Network().to(device)
    optimizer = torch.optim.Adam(network.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in range(epochs):
        for batch in torch.randperm(len(images), device=device).split(64)[:-1]:
            optimizer.zero_grad()
            F.cross_entropy(network(images[batch]), labels[batch]).backward()
            optimizer.step()
        schedule.step()

    with torch.no_grad():
        accuracy = (network(test_images).argmax(1) == test_labels).float().mean().item()
    print(f"test accuracy: {accuracy:.1%} of {len(test_labels)} held-out digits")
    return accuracy


if __name__ == "__main__":
    main()
