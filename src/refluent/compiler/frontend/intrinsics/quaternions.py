"""Rotations as unit quaternions `(x, y, z, w)`. Near zero angle, series replace the quotients."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from refluent.compiler.frontend.intrinsics.registry import routine

SMALL = 0.01  # For a square. The first term that a series leaves out is below float64's rounding.


@routine("simt.quaternion.multiply")
def multiply(p: Any, q: Any) -> Any:
    """`quaternion.multiply(p, q)`: the rotation by `q`, and then by `p`."""
    (a, b, c, s), (x, y, z, w) = p, q
    u, v = np.array([a, b, c]), np.array([x, y, z])
    return np.array([*(s * v + w * u + np.cross(u, v)), s * w - u @ v])


@routine("simt.quaternion.conjugate")
def conjugate(q: Any) -> Any:
    """`quaternion.conjugate(q)`: the inverse rotation."""
    x, y, z, w = q
    return np.array([-x, -y, -z, w])


@routine("simt.quaternion.rotate")
def rotate(q: Any, v: Any) -> Any:
    """`quaternion.rotate(q, v)`: the vector `v`, rotated."""
    x, y, z, w = q
    twice = 2 * np.cross((x, y, z), v)
    return np.asarray(v) + w * twice + np.cross((x, y, z), twice)


@routine("simt.quaternion.from_rotvec")
def from_rotvec(v: Any) -> Any:
    """`quaternion.from_rotvec(v)`: the rotation about `v` by its length, in radians."""
    x, y, z = v
    t = 0.25 * (x * x + y * y + z * z)
    if t < SMALL:
        sinc = 1 - t / 6 * (1 - t / 20 * (1 - t / 42 * (1 - t / 72 * (1 - t / 110))))
        w = 1 - t / 2 * (1 - t / 12 * (1 - t / 30 * (1 - t / 56 * (1 - t / 90))))
    else:
        half = math.sqrt(t)
        sinc, w = math.sin(half) / half, math.cos(half)
    return np.array([0.5 * sinc * x, 0.5 * sinc * y, 0.5 * sinc * z, w])


@routine("simt.quaternion.to_rotvec")
def to_rotvec(q: Any) -> Any:
    """`quaternion.to_rotvec(q)`: the axis times the angle, which is at most π."""
    x, y, z, w = q
    square = x * x + y * y + z * z
    if square < SMALL * w * w:
        t, series = square / (w * w), 0.0
        for n in (17, 15, 13, 11, 9, 7, 5, 3, 1):
            series = 1 / n - t * series
        factor = 2 * series / w
    else:
        sign, length = -1 if w < 0 else 1, math.sqrt(square)
        factor = 2 * sign * math.atan2(length, sign * w) / length
    return factor * np.array([x, y, z])


@routine("simt.quaternion.to_matrix")
def to_matrix(q: Any) -> Any:
    """`quaternion.to_matrix(q)`: the 3 × 3 matrix that rotates column vectors."""
    x, y, z, w = q
    K = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    return np.eye(3) + 2 * (
        w * K + np.outer((x, y, z), (x, y, z)) - (x * x + y * y + z * z) * np.eye(3)
    )


@routine("simt.quaternion.from_matrix")
def from_matrix(R: Any) -> Any:
    """`quaternion.from_matrix(R)`: by Shepperd's method, with its largest entry positive."""
    (a, b, c), (d, e, f), (g, h, i) = R
    trace = a + e + i
    if a >= max(e, i, trace):
        q = np.array([1 - trace + 2 * a, b + d, c + g, h - f])
    elif e >= max(i, trace):
        q = np.array([b + d, 1 - trace + 2 * e, f + h, c - g])
    elif i >= trace:
        q = np.array([c + g, f + h, 1 - trace + 2 * i, d - b])
    else:
        q = np.array([h - f, c - g, d - b, 1 + trace])
    return q / np.linalg.norm(q)
