"""Recovers the stiffness of a soft beam from how its tip swings.

The beam is a mesh of tetrahedra, clamped at one end. Each one's stress is `simt.grad` of an elastic
energy, and the loss is differentiated through that and through every step of the simulation.
"""

import itertools
from dataclasses import dataclass

import numpy as np
import torch
from matplotlib.figure import Figure

from refluent import simt

CELLS, SPACING, DT, GRAVITY = (8, 2, 2), 0.1, 1.5e-3, 2.0


@dataclass
class Mesh:
    corners: torch.Tensor  # (tetrahedra, 4)
    rest_inverse: torch.Tensor  # (tetrahedra, 3, 3): of the edges from the first corner, at rest.
    volume: float


@simt.jit
def energy(F, stiffness):
    """Fixed corotated elasticity. At rest F is the identity, whose singular values are equal."""
    R, _ = simt.polar(F)
    return stiffness * (np.sum((F - R) ** 2) + 0.5 * (np.linalg.det(F) - 1) ** 2)


@simt.jit
def add_forces(mesh, x, stiffness, forces):
    t = simt.grid(1)
    first, *others = mesh.corners[t]
    F = np.stack([x[k] - x[first] for k in others], 1) @ mesh.rest_inverse[t]
    pulls = -mesh.volume * mesh.rest_inverse[t] @ simt.grad(energy)(F, stiffness[()]).T
    for k, pull in zip(others, pulls, strict=True):
        simt.atomic.add(forces, k, pull)
    simt.atomic.add(forces, first, -pulls.sum(0))


def beam(device):
    """Each cube is cut into six tetrahedra, one for each order of the axes."""
    numbers = np.arange(np.prod(np.add(CELLS, 1))).reshape(np.add(CELLS, 1))
    corners = [
        [numbers[tuple(cell + np.eye(3, dtype=int)[list(order[:k])].sum(0))] for k in range(4)]
        for cell in itertools.product(*map(range, CELLS))
        for order in itertools.permutations(range(3))
    ]
    corners = torch.tensor(np.array(corners), device=device)
    x = SPACING * torch.tensor(np.indices(numbers.shape).reshape(3, -1).T, device=device).float()
    edges = (x[corners[:, 1:]] - x[corners[:, :1]]).mT
    return Mesh(corners, edges.inverse().contiguous(), SPACING**3 / 6), x.contiguous()


def simulate(mesh, x, stiffness, steps):
    """The height of the tip at each step, and the last positions."""
    v, free, heights = torch.zeros_like(x), x[:, :1] > 0, []
    down = x.new_tensor([0, 0, -GRAVITY])
    for _ in range(steps):
        forces = torch.zeros_like(x)
        add_forces.forall(len(mesh.corners))(mesh, x, stiffness, forces)
        v = v + DT * free * (forces / SPACING**3 + down)
        x = x + DT * v
        heights.append(x[-1, 2])
    return torch.stack(heights), x


def main(true=300.0, guess=100.0, steps=400, iterations=6, picture="soft_body.png"):
    """Gives the stiffness that it finds."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    mesh, rest = beam(device)
    observed, bent = simulate(mesh, rest, torch.tensor(true, device=device), steps)
    logarithm = torch.tensor(guess, device=device).log().requires_grad_()
    swings = []
    for _ in range(iterations):
        heights, _ = simulate(mesh, rest, logarithm.exp(), steps)
        loss = (heights - observed).square().sum()
        (slope,) = torch.autograd.grad(loss, logarithm)
        print(f"stiffness {logarithm.exp().item():6.1f}: loss {loss.item():.2e}")
        swings.append(heights.detach().cpu())
        with torch.no_grad():  # Newton's step for the root of the loss, which falls to zero.
            logarithm -= (2 * loss / slope).nan_to_num().clamp(-0.5, 0.5)

    figure = Figure(figsize=(10, 3.5), layout="constrained")
    side, swing = figure.subplots(1, 2)
    for x, colour in ((rest, "lightgrey"), (bent, "tab:blue")):
        points = x[mesh.corners[:, [0, 1, 2, 3, 0]]].cpu()
        side.plot(points[..., 0].T, points[..., 2].T, color=colour, linewidth=0.5)
    side.set(title="the beam, at rest and at the end", aspect="equal")
    swing.plot(observed.cpu(), "k", linewidth=4, alpha=0.3, label="observed")
    swing.plot(swings[0], label=f"first guess, {guess:.0f}")
    swing.plot(swings[-1], "--", label=f"recovered, {logarithm.exp().item():.0f}")
    swing.set(title="the height of its tip", xlabel="step")
    swing.legend()
    figure.savefig(picture)
    print(f"saved {picture}")
    return logarithm.exp().item()


if __name__ == "__main__":
    main()
