"""An autoencoder for scikit-learn's handwritten digits, which saves a picture of its results.

python examples/autoencoder.py [--epochs 30] [--picture autoencoder.png]
"""

import argparse

import matplotlib.image
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import refluent as rf


def autoencoder(code_size=10):
    halve_or_double = {"stride": 2, "padding": "same"}
    return rf.Chain(
        encoder=rf.Chain(
            rf.Conv(1, 16, (3, 3), F.silu, **halve_or_double),
            rf.Conv(16, 32, (3, 3), F.silu, **halve_or_double),
            nn.Flatten(),
            rf.Dense(32 * 2 * 2, code_size),
        ),
        decoder=rf.Chain(
            rf.Dense(code_size, 32 * 2 * 2, F.silu),
            nn.Unflatten(1, (32, 2, 2)),
            rf.ConvTranspose(32, 16, (4, 4), F.silu, **halve_or_double),
            rf.ConvTranspose(16, 1, (4, 4), torch.sigmoid, **halve_or_double),
        ),
    )


def reconstruction_error(model, images):
    return F.mse_loss(model(images), images)


def save_picture(path, *rows):
    """Lays out each row's `(N, 1, 8, 8)` images side by side, enlarged."""
    framed = F.pad(torch.stack(rows)[:, :, 0], (1, 1, 1, 1))
    sheet = framed.transpose(1, 2).flatten(0, 1).flatten(1, 2)
    matplotlib.image.imsave(path, sheet.kron(torch.ones(6, 6)), cmap="gray_r", vmin=0, vmax=1)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--picture", default="autoencoder.png")
    options = parser.parse_args(arguments)

    torch.manual_seed(0)
    images = rf.f32(load_digits().images)[:, None] / 16
    training, held_out = images[:1500], rf.gpu(images[1500:])
    model = rf.gpu(autoencoder())
    print(model)

    loader = rf.gpu(DataLoader(training, batch_size=32, shuffle=True))
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.epochs)
    rf.train(
        reconstruction_error,
        model,
        loader,
        optimizer,
        epochs=options.epochs,
        epoch_scheduler=schedule,
    )

    with torch.no_grad():
        error = reconstruction_error(model, held_out).item()
        save_picture(options.picture, *rf.cpu([held_out[:12], model(held_out[:12])]))
    baseline = held_out.var(0, correction=0).mean().item()
    print(f"Held-out squared error: {error:.4f} (the mean image gives {baseline:.4f})")
    print(f"Saved {options.picture}: held-out digits above, their reconstructions below")
    return error, baseline


if __name__ == "__main__":
    main()
