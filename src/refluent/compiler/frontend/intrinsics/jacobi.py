"""The values of the matrix decompositions, by Jacobi's rotations. `spectral` adds derivatives.

All orthogonal factors here are rotations. Loops over tuples are unrolled, so indices are constant.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from refluent.compiler.frontend.intrinsics.arrays import copy_to_write
from refluent.compiler.frontend.intrinsics.registry import routine

MOST_SWEEPS = 40


@routine()
def pairs(n: int) -> Any:
    return [(p, q) for p in range(n) for q in range(n) if p < q]


@routine()
def rotation(first: float, second: float, between: float) -> tuple[float, float]:
    """The cosine and sine that make the symmetric 2 × 2 matrix with these entries diagonal."""
    half = 0.5 * (second - first)
    tangent = between / (half + math.copysign(math.hypot(half, between), half))
    cosine = 1 / math.sqrt(1 + tangent * tangent)
    return cosine, tangent * cosine


@routine()
def turn(A: Any, p: int, q: int, cosine: float, sine: float) -> None:
    """Rotates two columns."""
    A[:, p], A[:, q] = cosine * A[:, p] - sine * A[:, q], sine * A[:, p] + cosine * A[:, q]


@routine()
def swap(A: Any, p: int, q: int) -> None:
    A[:, p], A[:, q] = A[:, q].copy(), -A[:, p]


@routine()
def eigenvectors(matrix: Any) -> Any:
    """The eigenvalues of a symmetric matrix, ascending, and its eigenvectors."""
    n, eps = len(matrix), np.finfo(matrix.dtype).eps
    A, V = copy_to_write(matrix), copy_to_write(np.eye(n, dtype=matrix.dtype))
    for _ in range(MOST_SWEEPS):
        has_turned = False
        for p, q in pairs(n):
            if abs(A[p, q]) > 0.25 * eps * (abs(A[p, p]) + abs(A[q, q])):
                cosine, sine = rotation(A[p, p], A[q, q], A[p, q])
                turn(A, p, q, cosine, sine)
                turn(A.T, p, q, cosine, sine)
                turn(V, p, q, cosine, sine)
                A[p, q], A[q, p], has_turned = 0, 0, True
        if not has_turned:
            break
    values = copy_to_write(np.diag(A) + np.sum(0 * matrix))  # A NaN anywhere reaches them all.
    for p, q in pairs(n):
        if values[p] > values[q]:
            values[p], values[q] = values[q], values[p]
            swap(V, p, q)
    return values.copy(), V.copy()


@routine()
def singular_vectors(matrix: Any) -> Any:
    """U, s and V, for at least as many rows as columns. The last of s may be negative."""
    (m, n), eps = matrix.shape, np.finfo(matrix.dtype).eps
    scale = np.max(np.abs(matrix))
    scale = scale if scale else scale + 1
    A, V = copy_to_write(matrix / scale), copy_to_write(np.eye(n, dtype=matrix.dtype))
    for _ in range(MOST_SWEEPS):
        has_turned = False
        for p, q in pairs(n):
            first, second, between = A[:, p] @ A[:, p], A[:, q] @ A[:, q], A[:, p] @ A[:, q]
            if abs(between) > eps * max(math.sqrt(first * second), eps * eps):
                cosine, sine = rotation(first, second, between)
                turn(A, p, q, cosine, sine)
                turn(V, p, q, cosine, sine)
                has_turned = True
        if not has_turned:
            break
    for p, q in pairs(n):
        if A[:, p] @ A[:, p] < A[:, q] @ A[:, q]:
            swap(A, p, q)
            swap(V, p, q)
    # The columns are orthogonal, but some may be zero. Givens's QR gives a whole U all the same.
    U = copy_to_write(np.eye(m, dtype=matrix.dtype))
    for p, q in [(p, q) for p, q in pairs(m) if p < n]:
        length = math.hypot(A[p, p], A[q, p])
        if length:
            cosine, sine = A[p, p] / length, -A[q, p] / length
            turn(A.T, p, q, cosine, sine)
            turn(U, p, q, cosine, sine)
    return U.copy(), np.diag(A) * scale, V.copy()


@routine()
def nearest_rotation(F: Any) -> Any:
    """Newton's iteration takes a few steps where F is far from singular, as it usually is."""
    if len(F) == 2:
        cosine, sine = F[0, 0] + F[1, 1], F[1, 0] - F[0, 1]
        length = math.hypot(cosine, sine)
        cosine, sine = (cosine / length, sine / length) if length else (length + 1, length)
        return np.array([[cosine, -sine], [sine, cosine]])
    R = F * math.sqrt(3 / np.sum(F * F))
    if not np.linalg.det(R) > 0.05:
        U, _, V = singular_vectors(F)
        return U @ V.T
    for _ in range(MOST_SWEEPS):
        cofactors = np.cross(np.roll(R, -1, 0), np.roll(R, -2, 0))
        change = cofactors * (0.5 / (R[0] @ cofactors[0])) - 0.5 * R
        R = R + change
        if np.sum(change * change) < np.finfo(F.dtype).eps:
            break
    return R
