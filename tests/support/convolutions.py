"""Seeded random geometries, and references that share no code with the layers."""

import itertools
import random

import numpy as np
import scipy.signal
import torch


def random_options(rng: random.Random):
    """Keyword arguments for a convolution, with padding in each of its forms."""
    rank, groups = rng.randint(1, 3), rng.choice([1, 1, 2, 3])

    def per_axis(low, high):
        return tuple(rng.randint(low, high) for _ in range(rank))

    pairs = tuple(zip(per_axis(0, 3), per_axis(0, 3), strict=True))
    mixed = (rng.randint(0, 2), *pairs[1:])
    return {
        "in_channels": groups * rng.randint(1, 2),
        "out_channels": groups * rng.randint(1, 2),
        "kernel_size": per_axis(1, 4),
        "stride": per_axis(1, 3),
        "dilation": per_axis(1, 2),
        "groups": groups,
        "padding": rng.choice(["same", "same", "valid", 1, per_axis(0, 2), pairs, pairs, mixed]),
    }


def spans(options):
    return [
        d * (k - 1) + 1 for k, d in zip(options["kernel_size"], options["dilation"], strict=True)
    ]


def padding_pairs(options, odd_cell_first=True):
    padding = options["padding"]
    if padding == "same":
        pairs = [(span // 2, (span - 1) // 2) for span in spans(options)]
        return pairs if odd_cell_first else [pair[::-1] for pair in pairs]
    if padding == "valid" or isinstance(padding, int):
        padding = [0 if padding == "valid" else padding] * len(options["kernel_size"])
    return [entry if isinstance(entry, tuple) else (entry, entry) for entry in padding]


def randomized(layer):
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    return layer


def with_scipy(x, weight, bias, options, *, flip):
    x, weight, bias = (tensor.detach().cpu().numpy() for tensor in (x, weight, bias))
    x = np.pad(x, [(0, 0), (0, 0), *padding_pairs(options, odd_cell_first=flip)])
    dilated = np.zeros([*weight.shape[:2], *spans(options)])
    dilated[(..., *(slice(None, None, d) for d in options["dilation"]))] = weight
    slide = scipy.signal.convolve if flip else scipy.signal.correlate
    strided = tuple(slice(None, None, stride) for stride in options["stride"])
    outputs, per_group = weight.shape[:2]
    planes = []
    for image, output in itertools.product(x, range(outputs)):
        first = output // (outputs // options["groups"]) * per_group
        channels = zip(image[first : first + per_group], dilated[output], strict=True)
        planes.append(
            sum(slide(c, k, "valid", "direct") for c, k in channels)[strided] + bias[output]
        )
    return torch.tensor(np.reshape(planes, (len(x), outputs, *planes[0].shape)))
