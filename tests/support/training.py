"""A small run that draws on every source of randomness, for tests of resuming."""

import random

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

import refluent as rf


class NoisyPoints(torch.utils.data.Dataset):
    def __len__(self):
        return 22

    def __getitem__(self, index):
        noise = random.random() + np.random.rand() + torch.rand(2)
        return torch.tensor([index / 10, index % 3]) + 0.1 * noise, torch.tensor([index % 2.0])


def squared_error(model, x, y):
    return (model(x) - y).square().mean()


def noisy_run(seed=0, device="cpu", own_generator=False, **loader_options):
    """The keyword arguments of `rf.train` for three epochs of six steps."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    model = rf.Chain(rf.Dense(2, 8), rf.BatchNorm(8), nn.Dropout(0.3), rf.Dense(8, 1)).to(device)
    offset = torch.zeros((), device=device, requires_grad=True)
    optimizer = torch.optim.Adam([*model.parameters(), offset], lr=0.01)
    generator = torch.Generator().manual_seed(seed) if own_generator else None
    loader = DataLoader(NoisyPoints(), 4, shuffle=True, generator=generator, **loader_options)
    return {
        "loss": lambda model, x, y: squared_error(model, x, y + offset),
        "model": model,
        "data": rf.to(loader, device),
        "optimizer": optimizer,
        "epochs": 3,
        "scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95),
        "epoch_scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0),
        "progress": False,
    }
