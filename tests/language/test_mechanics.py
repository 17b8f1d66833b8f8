"""Decompositions, quaternions, and derivatives taken inside a kernel."""

import math

import numpy as np
import pytest
import torch
from support.rows import as_python, check_by_differences, check_rows, in_a_kernel

from refluent import simt
from refluent.compiler.errors import CompileError, DerivativeError


def normal(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def with_singular_values(*rows):
    """The first is diagonal, and the others are turned both ways."""
    values = torch.tensor(rows, dtype=torch.float64)
    left, right = (
        torch.matrix_exp((W := normal(*values.shape, len(rows[0]))) - W.mT) for _ in "uv"
    )
    return torch.cat([values[:1].diag_embed(), (left @ values.diag_embed() @ right)[1:]])


TIES = (1, 1, 1), (1, 1, 1), (2, 2, 0.5), (2, 1, 1), (3, 3 + 1e-9, 3.001), (2, 2, -1), (2, 1, 0)


def signed_svd(F):
    U, s, Vt = np.linalg.svd(F)
    sign = np.sign(np.linalg.det(U @ Vt))
    U[:, -1], s[-1] = sign * U[:, -1], sign * s[-1]
    return U, s, Vt


@pytest.mark.parametrize("n", [2, 3])
def test_polar(n, device):
    def reference(F):
        U, s, Vt = signed_svd(F)
        return np.stack([U @ Vt, Vt.T * s @ Vt])

    special = (
        with_singular_values(*TIES) if n == 3 else with_singular_values((1, 1), (2, -1), (1, 0))
    )
    F = torch.cat([special, normal(6, n, n)])
    check_rows(lambda F: simt.polar(F), F, reference=reference, order=2, device=device)


def test_polar_of_a_collapsed_matrix_is_a_rotation_with_no_derivative():
    F = with_singular_values((0, 0, 0), (1, 0, 0), (1e-200, 1e-200, 1e-200), (1e200, 1e200, 0))
    R = in_a_kernel(lambda F: simt.polar(F)[0], (3, 3))(F.requires_grad_())
    torch.testing.assert_close(
        R @ R.mT * R.det()[:, None, None], torch.eye(3).expand_as(R).double()
    )
    with pytest.raises(DerivativeError, match="collapsed"):
        R.sum().backward()


def coupled(s):
    return np.sin(s) * np.sum(s * s) + np.prod(s)


def test_map_singular_values(device):
    def reference(F):
        U, s, Vt = signed_svd(F)
        return U * coupled(s) @ Vt

    F = torch.cat([with_singular_values(*TIES), normal(3, 3, 3)])
    function = lambda F: simt.map_singular_values(coupled, F)  # noqa: E731
    check_rows(function, F, reference=reference, order=2, device=device)


def test_map_eigenvalues_with_a_parameter(device):
    def reference(A, rate):
        w, V = np.linalg.eigh(0.5 * (A + A.T))
        return V * np.exp(rate * w) @ V.T

    def function(A, rate):
        return simt.map_eigenvalues(lambda w: np.exp(rate * w), A)

    A = torch.cat(
        [torch.eye(2)[None], torch.zeros(1, 2, 2), 1e-9 * normal(1, 2, 2), normal(3, 2, 2)]
    )
    check_rows(function, A, normal(6), reference=reference, order=2, device=device)


def test_a_kink_between_close_values_in_float32():
    run = in_a_kernel(lambda A: simt.map_eigenvalues(lambda w: np.minimum(w, 1.0), A), (2, 2))
    A = torch.tensor([[[0.999, 0], [0, 1.003]]], requires_grad=True)
    (gradient,) = torch.autograd.grad(run(A)[0, 0, 1], A)
    torch.testing.assert_close(gradient[0], 0.125 * (1 - torch.eye(2)), rtol=1e-3, atol=1e-6)


def test_a_function_that_tells_equal_values_apart_has_no_derivative_at_a_tie():
    run = in_a_kernel(lambda A: simt.map_eigenvalues(lambda w: w + (w - 1) * (0, 1), A), (2, 2))
    check_by_differences(run, normal(3, 2, 2))
    with pytest.raises(DerivativeError, match="treats two equal ones differently"):
        run(torch.eye(2, dtype=torch.float64)[None].requires_grad_()).sum().backward()


def from_eigh(A):
    w, V = np.linalg.eigh(A)
    return V * V * w


def from_svd(A):
    U, s, Vt = np.linalg.svd(A, full_matrices=False)
    return U * np.arange(len(s)) * s @ Vt + s[-1]


@pytest.mark.parametrize(
    ("function", "shape"),
    [(from_eigh, (3, 3)), (from_svd, (3, 2)), (from_svd, (2, 2)), (from_svd, (2, 4))],
)
def test_decompositions(function, shape, device):
    check_rows(function, normal(6, *shape), order=1 + (shape == (2, 2)), device=device)


def test_at_a_tie_values_have_a_derivative_and_vectors_do_not():
    def remade(A):
        U, s, Vt = np.linalg.svd(A)
        return U * s @ Vt, U @ U.T

    A = with_singular_values(*TIES, (0, 0, 0), (1, 0, 0)).requires_grad_()
    found = in_a_kernel(remade, (2, 3, 3))(A)
    torch.testing.assert_close(found, as_python(remade, A))
    with pytest.raises(DerivativeError, match="map_singular_values"):
        found.sum().backward()
    squares = in_a_kernel(lambda A: np.sum(np.linalg.svd(A)[1] ** 2), ())(A)
    torch.testing.assert_close(torch.autograd.grad(squares.sum(), A)[0], 2 * A)


def rotation_matrix(v):
    return torch.matrix_exp(torch.tensor(np.cross(np.eye(3), v))).numpy()


def test_quaternions(device):
    Q = simt.quaternion

    def function(u, v):
        p, q = Q.from_rotvec(u), Q.from_rotvec(v)
        R = Q.to_matrix(Q.multiply(p, Q.conjugate(q)))
        return R + Q.rotate(p, v) + Q.to_rotvec(Q.from_matrix(Q.to_matrix(p)))[:, None]

    def reference(u, v):
        return rotation_matrix(u) @ rotation_matrix(v).T + rotation_matrix(u) @ v + u[:, None]

    u = torch.cat(
        [torch.zeros(1, 3), 0.1 * normal(3, 3), 3 * torch.eye(3) - 0.1, -torch.ones(1, 3)]
    )
    v = torch.cat([torch.zeros(2, 3), normal(6, 3)])
    check_rows(function, u, v, reference=reference, order=2, device=device)


def energy(F, mu):
    return mu * np.sum((F - simt.polar(F)[0]) ** 2) + np.linalg.det(F)


def test_stress_from_an_energy(device):
    def reference(F, mu):
        U, _, Vt = signed_svd(F)
        return 2 * mu * (F - U @ Vt) + np.cross(np.roll(F, -1, 0), np.roll(F, -2, 0))

    stress = simt.grad(energy)
    F = with_singular_values(*TIES)
    check_rows(lambda F, mu: stress(F, mu), F, normal(7), reference=reference, device=device)


def test_a_gradient_through_loops_and_branches(device):
    def field(p, scale):
        total, q = 0.0, p * scale
        while total < 2:
            q[int(total * 9) % 2] += math.sin(q[2])
            total += 0.3 + (q @ q if q[0] > 0 else abs(q[1])) * 0.1
        return total

    def function(p, scale):
        value, (dp, dscale) = simt.value_and_grad(field, argnums=(0, 1))(p, scale)
        return np.array([value, *dp, dscale])

    def reference(p, scale):
        x = np.array([*p, scale])
        ends = [[field(y[:3], y[3]) for y in x + step * np.eye(4)] for step in (1e-6, -1e-6)]
        return [field(p, scale), *np.subtract(*ends) / 2e-6]

    run, inputs = in_a_kernel(function, (5,)), (normal(6, 3).to(device), normal(6).to(device))
    torch.testing.assert_close(run(*inputs), as_python(reference, *inputs), rtol=1e-6, atol=1e-7)
    check_by_differences(run, *inputs)


def test_nested_gradients_do_not_confuse_their_variables():
    def outer(x):
        return x * simt.grad(lambda y: x + y * y * x)(x)

    check_rows(lambda x: simt.grad(outer)(x), normal(4), reference=lambda x: 6 * x * x)


def test_a_function_with_an_effect_has_no_inner_gradient():
    def function(row):
        def noisy(x):
            row[1] = x
            return x

        return simt.grad(noisy)(row[0])

    with pytest.raises(CompileError, match="writes to a"):
        in_a_kernel(function, ())(normal(2, 2))


@simt.jit
def fixed_point(A, b, guess):
    x = guess
    while np.max(np.abs(np.tanh(A @ x + b) - x)) > 1e-14:
        x = np.tanh(A @ x + b)
    return x


@fixed_point.adjoint
def fixed_point_adjoint(dx, x, A, b, guess):
    slope = 1 - x * x
    db = slope * np.linalg.solve(np.eye(2) - A.T * slope, dx)
    return np.outer(db, x), db, None


def test_an_adjoint_serves_every_mode_from_a_warm_start(device):
    def warm(A, b):
        return fixed_point(A, b, simt.detach(fixed_point(A, b, np.zeros(2))))

    A, b = 0.2 * normal(4, 2, 2).to(device), normal(4, 2).to(device)
    reference = lambda A, b: fixed_point.py_func(A, b, np.zeros(2))  # noqa: E731
    run = check_rows(warm, A, b, reference=reference, order=2, device=device)
    tangent = torch.func.jvp(lambda b: run(A, b), (b,), (b,))[1]
    torch.testing.assert_close(tangent, (run(A, b * (1 + 1e-6)) - run(A, b * (1 - 1e-6))) / 2e-6)
