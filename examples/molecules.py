"""Melts a Lennard-Jones crystal, with a cell list, and forces from `simt.grad` of an energy."""

import math

import numpy as np
import torch
from matplotlib.figure import Figure

from refluent import simt

CUTOFF, DENSITY, DT = 2.5, 0.8, 0.004


@simt.jit
def pair_energy(d):
    """It falls smoothly to zero at the cutoff, so that the total energy is conserved."""
    square = d @ d
    return 4 * (square**-6 - square**-3) * (1 - (square / CUTOFF**2) ** 4) ** 2


@simt.jit
def interact(x, box, cells, order, starts, forces, energies):
    """Cell c holds the atoms `order[starts[c]:starts[c + 1]]`."""
    i = simt.grid(1)
    home = np.floor(x[i] / box * cells).astype(np.int64)
    force, total = np.zeros(3), 0.0
    for near in range(27):
        a, b, c = (home + np.array([near // 9, near // 3 % 3, near % 3]) - 1) % cells
        cell = (a * cells + b) * cells + c
        for j in order[starts[cell] : starts[cell + 1]]:
            d = x[i] - x[j]
            d -= box * np.rint(d / box)
            if j != i and d @ d < CUTOFF**2:
                energy, slope = simt.value_and_grad(pair_energy)(d)
                force, total = force - slope, total + energy / 2
    forces[i], energies[i] = force, total


def forces_and_energy(x, box):
    cells = int(box / CUTOFF)
    assert cells >= 3, "With fewer cells along an edge, a neighbour would be visited twice."
    a, b, c = ((x / box * cells).floor().long() % cells).T
    cell, order = ((a * cells + b) * cells + c).sort()
    starts = torch.searchsorted(cell, torch.arange(cells**3 + 1, device=x.device))
    forces, energies = torch.empty_like(x), x.new_empty(len(x))
    interact.forall(len(x))(x, box, cells, order, starts, forces, energies)
    return forces, energies.mean()


def pair_distribution(x, box, bins=80):
    d = x[:, None] - x
    distances = (d - box * (d / box).round()).norm(dim=-1).cpu()
    counts, edges = torch.histogram(distances, bins, range=(0.5, box / 2))
    return edges[1:], counts / (len(x) * DENSITY * 4 / 3 * math.pi * (edges**3).diff())


def main(side=10, steps=1000, temperature=1.5, picture="molecules.png"):
    """Gives how far the energy of an atom drifts, and how far its kinetic part moves."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    box, axis = side / DENSITY ** (1 / 3), torch.arange(side, device=device) + 0.5
    x = torch.cartesian_prod(axis, axis, axis).contiguous() * (box / side)
    v = math.sqrt(temperature) * torch.randn_like(x)
    (forces, _), history = forces_and_energy(x, box), []
    for _ in range(steps):  # Velocity Verlet.
        x = x + DT * (v + DT / 2 * forces)
        before, (forces, potential) = forces, forces_and_energy(x, box)
        v = v + DT / 2 * (before + forces)
        history.append(torch.stack([v.square().sum(1).mean() / 2, potential]))
    kinetic, potential = torch.stack(history).cpu().T
    drift, exchange = ((e.max() - e.min()).item() for e in (kinetic + potential, kinetic))
    print(f"the kinetic energy of an atom moves by {exchange:.3f}, and the total by {drift:.5f}")

    figure = Figure(figsize=(10, 3.5), layout="constrained")
    energies, structure = figure.subplots(1, 2)
    for name, e in {
        "kinetic": kinetic,
        "potential": potential,
        "total": kinetic + potential,
    }.items():
        energies.plot(e, label=name)
    energies.set(title="the energy of an atom", xlabel="step")
    energies.legend()
    structure.plot(*pair_distribution(x, box))
    structure.set(title="the liquid's pair distribution", xlabel="distance")
    figure.savefig(picture)
    print(f"saved {picture}")
    return drift, exchange


if __name__ == "__main__":
    main()
