"""Vectors and matrices in kernels mean what they mean in NumPy."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
import pytest
import torch
from support.rows import as_python, check_by_differences, check_rows, in_a_kernel

from refluent import simt
from refluent.compiler.errors import CompileError


def normal(*shape, dtype=torch.float64):
    return torch.randn(5, *shape, dtype=dtype)


def arithmetic(A, v):
    B = (A - v) * v[:, None] / (2 + A**2) + np.eye(3) - np.outer(v, -v).T
    return np.where(B > 0, np.sin(B), np.maximum(abs(B), 0.3)) + A @ B @ A.T + v @ A * (v @ v)


def reductions(A, v):
    sums = A.sum(0) + np.mean(A * A, axis=1) + (A + v).max(-1) + np.prod(A, 0) + np.trace(A)
    norms = np.linalg.norm(A) + np.linalg.norm(v, 1) + np.linalg.norm(A, axis=1)
    chosen = A[np.argmax(v)] * (v > 0).any() + (v > 0).sum() + np.all(A < 2)
    return (
        sums + norms + chosen + np.cross(v, A[1]) + np.dot(A, v) + np.einsum("ij,j,jj->i", A, v, A)
    )


def arranging(A, v):
    stacked = np.concatenate([np.stack([v, 2 * v]), (A * 1)[::-1][1:]]).reshape(3, 4)
    listed = np.array([[x * k for k in range(len(v))] for x in v]) + np.diag(v) + np.tril(A)
    return stacked[:, 1:] + listed + np.roll(A, 1, 0) + A[[2, 0, 0]] + sum(x * x for x in v)


ROWS = [2, 0]


def rows_of(A, rows):
    return A[rows]


def lists_as_indices(A, v):
    pair, (_, *rest) = [0, 2], (0, 1, 1)
    chosen = pair if v[0] > 0 else [k + 1 for k in pair[:1]] * 2
    for _ in range(3):
        pair = pair[1:] + [pair[0]]  # noqa: RUF005
    rows = A[pair] + A[ROWS] * rows_of(A, rest) - (2 * A)[chosen] + A[list((1, 2))]  # noqa: C410
    return rows + A[pair, ROWS][:, None] + A[tuple(pair)] + isinstance(pair, list)


def scaled_in_place(w, factor):
    w *= factor


def aliases(A, v):
    B, total = A + 1, np.zeros(3)
    row, same, before = B[1], total, B * 1
    for k in range(3):
        total += B[k]
        row[k] = total[k] * v[k]
    scaled_in_place(B.T[2], 3.0)
    A[0] += v
    first = A[0]
    first -= same
    return A + B + before


def joined(A, v):
    R, w = A, v
    for k in range(4):
        if R[k % 3, 0] > 0:
            R, w = 0.5 * (R + R.T), R @ w
    A[0, 0], v[1] = 7, 9  # `R` and `w` see this only where they are still the arguments.
    return R * w


def sized_by_an_argument(A, v):
    own = simt.local.array(v.shape[0], v.dtype)
    own[:] = v
    cell = np.floor(v).astype(np.int64) % 3
    return A[tuple(cell[:2])] * own[1:] + np.zeros_like(v)[:2] + np.arange(2)


def overlapping(A, v):
    B, w = A + 1, v * 2
    B += B.T
    w[1:] = w[:-1]
    w[:] = w[::-1]
    B[:, 1] = B[0]
    A[1:] = A[:-1]
    return A + B * w


def statistics(A, v):
    tied = np.array([v[0], math.nan, -9, v[1], -9])
    ordered = np.sort(v) + np.argsort(tied)[2:] + np.argsort(tied)[:3] * np.sort(tied)[1:4]
    running = A.cumsum(1) + np.cumprod(A, axis=0) + np.cumsum(A)[-3:]
    return ordered + running + v.std() + np.var(A, 1, ddof=1, keepdims=True)


@pytest.mark.parametrize(
    "function",
    [arithmetic, reductions, arranging, lists_as_indices, aliases, joined, overlapping, statistics],
)
def test_as_in_numpy(function, device):
    check_rows(function, normal(3, 3), normal(3), device=device)


def test_sizes_are_compiled_in_where_they_are_needed(device):
    def reference(A, v):
        cell = np.floor(v).astype(int) % 3
        return A[cell[0], cell[1]] * v[1:] + np.arange(2)

    check_rows(sized_by_an_argument, normal(3, 3), normal(3), reference=reference, device=device)

    @simt.jit
    def distances(x, y):
        i = simt.grid(1)
        y[i] = np.linalg.norm(x[i] - x[0])

    def run(x):
        distances.forall(len(x))(x, y := x.new_empty(len(x)))
        return y

    for call in (run, torch.compile(run, backend="aot_eager", fullgraph=True)):
        for width in (2, 5, 2):
            x = normal(width).to(device).requires_grad_()
            both = call(x), (x - x[0]).norm(dim=1)
            torch.testing.assert_close(*((y, torch.autograd.grad(y.sum(), x)) for y in both))


def test_constructors_leave_float32_as_it_is():
    @simt.jit
    def kernel(F, wide):
        wide[0] = (F[0] + np.eye(2) * 0.1 + np.array([1e-9, 0]))[0, 0]

    kernel[1, 1](torch.ones(1, 2, 2), wide := torch.zeros(1, dtype=torch.float64))
    assert wide.item() == np.float32(1) + np.float32(0.1)


def test_atomics_on_rows(device):
    @simt.jit
    def kernel(x, index, y):
        i = simt.grid(1)
        simt.atomic.add(y, index[i], np.outer(x[i], x[i]))

    x, index = normal(2).to(device), torch.tensor([1, 0, 1, 1, 0], device=device)

    def run(x):
        kernel.forall(5)(x, index, y := x.new_zeros(2, 2, 2))
        return y

    expected = x.new_zeros(2, 2, 2).index_add(0, index, x[:, None] * x[..., None])
    torch.testing.assert_close(run(x), expected)
    check_by_differences(run, x)


def spin(z, w):
    total = np.zeros(2, dtype=z.dtype)
    total += np.exp(1j * z.real) * w.conj() + np.sqrt(w) * abs(z)
    z.imag[0] = 2
    return total * (z @ w) + np.linalg.norm(z) + z


def test_complex_arrays(device):
    check_rows(spin, *(normal(2, dtype=torch.complex128) for _ in "zw"), device=device)


class Body(NamedTuple):
    x: torch.Tensor
    mass: float


@dataclasses.dataclass(frozen=True)
class Spring:
    ends: Body
    stiffness: float = 2.0

    @property
    def weight(self):
        return self.ends.mass * self.stiffness

    def __neg__(self):
        return dataclasses.replace(self, stiffness=-self.stiffness)


def test_dataclasses_are_arguments_and_values(device):
    @simt.jit
    def kernel(spring, y):
        i = simt.grid(1)
        own = Spring(Body(spring.ends.x[i] * spring.weight, 3.0))
        if i % 2:
            own = -own
        y[i] = own.ends.x * own.weight + (Spring(1.0) == Spring(1.0, 2.0))

    def run(x):
        kernel.forall(5)(Spring(Body(x, 0.5), 4.0), y := torch.empty_like(x))
        return y

    x = normal(3).to(device)
    torch.testing.assert_close(run(x), 12 * x * x.new_tensor([[1], [-1], [1], [-1], [1]]) + 1)
    check_by_differences(run, x)


def solvers(A, b):
    lower = np.linalg.cholesky(A @ A.T + np.eye(len(b)))
    return np.linalg.solve(A, b) + np.linalg.inv(A)[0] * np.linalg.det(A) + lower @ b


@pytest.mark.parametrize("n", [2, 3, 5])
def test_solvers_pivot(n, device):
    A = normal(n, n)
    A[0, 0, 0] = 0
    check_rows(solvers, A, normal(n), device=device)


def test_where_numpy_raises_the_result_is_not_finite():
    singular = torch.tensor([[[1.0, 2], [2, 4]], [[0, 0], [0, 0]]])
    for function in (np.linalg.inv, np.linalg.cholesky):
        assert not in_a_kernel(function, (2, 2))(singular).flatten(1).isfinite().all(1).any()
    determinant = in_a_kernel(np.linalg.det, ())
    torch.testing.assert_close(determinant(singular), as_python(np.linalg.det, singular))
    check_by_differences(determinant, singular.double())


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: (x * 2)[0], r"shape \(300,\).*256"),
        (lambda x: np.sum(x[: int(x[0])] * 2), "not known until the kernel runs"),
        (lambda x: (x[:2] + x[:3])[0], r"\(2,\) and \(3,\) cannot be broadcast"),
        (lambda x: np.eye(2) @ x[:3], "no matrix product"),
        (lambda x: 1 if x[:2] > 0 else 0, "ambiguous"),
        (lambda x: math.sin(x[:2] + 1), "NumPy's function"),
        (lambda x: len([v for v in x[:2] if v > 0]), "length of a comprehension"),
        (lambda x: np.sum(x[[0] if x[0] > 0 else (0,)]), "a list on one path and a tuple"),
        (lambda x: np.sum(x[:2][x[:2] > 0]), "np.where in place of a mask"),
    ],
)
def test_what_is_refused(function, message):
    with pytest.raises(CompileError, match=message):
        in_a_kernel(function, ())(normal(300))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: np.add(x[:2], 1, out=x[2:], where=x[:2] > 0), "`where` together with `out`"),
        (lambda x: np.round(x[:2], decimals=2, out=x[2:]), "`decimals` together with `out`"),
        (lambda x: np.sum(x.reshape(2, 2), 1, keepdims=x[0] > 0), "keepdims must be a constant"),
    ],
)
def test_no_option_is_silently_dropped(function, message):
    with pytest.raises(CompileError, match=message):
        in_a_kernel(function, (2,))(normal(4))
