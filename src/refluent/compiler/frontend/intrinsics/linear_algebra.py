"""`np.linalg`'s determinants and solvers. They choose pivots with `select`, and have no loops."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from refluent.compiler.dtypes import DType
from refluent.compiler.frontend import slopes, small
from refluent.compiler.frontend.emitter import Emitter
from refluent.compiler.frontend.intrinsics.registry import intrinsic
from refluent.compiler.frontend.items import Complex, Item
from refluent.compiler.frontend.numbers import as_float, float_type
from refluent.compiler.ir import Const
from refluent.compiler.terms import Term

_LARGEST_EXPANSION = 4


def terms(e: Emitter, *items: Item) -> list[np.ndarray]:
    """Each as a NumPy array of `Term`s, all in one precision."""
    arrays = [small.values(e, x) for x in items]
    elements = [x for array in arrays for x in array.elements]
    if any(isinstance(x, Complex) for x in elements):
        raise e.error(
            "Linear algebra in a kernel takes real matrices.",
            "Write A + iB as the real matrix [[A, -B], [B, A]].",
        )
    dtype = float_type(e, *elements)
    return [
        of([e.term(as_float(e, x, dtype)) for x in a.elements]).reshape(a.shape) for a in arrays
    ]


def of(rows: Any) -> np.ndarray:
    return np.array(rows, dtype=object)


def result(e: Emitter, array: Any) -> Item:
    return small.new(e, np.shape(array), [x.value for x in of(array).flat])


def require_matrix(e: Emitter, a: np.ndarray, is_square: bool = True) -> np.ndarray:
    if a.ndim != 2 or (is_square and len(a) != len(a.T)):
        raise e.error(
            f"A {'square ' * is_square}matrix is needed here, not an array of shape {a.shape}.",
            "Index it to get one matrix, as in A[i].",
        )
    return a


def identity(e: Emitter, n: int, dtype: DType) -> np.ndarray:
    return of([[e.term(Const(dtype, i == j)) for j in range(n)] for i in range(n)])


def _eliminated(a: np.ndarray) -> tuple[np.ndarray, Any]:
    """Gaussian elimination with partial pivoting. Also gives the sign of the rows' permutation."""
    a, sign = a.copy(), 1
    for k in range(len(a)):
        for row in range(k + 1, len(a)):
            swaps = a[row, k].apply("abs") > a[k, k].apply("abs")
            for j in range(k, len(a.T)):
                a[k, j], a[row, j] = (
                    swaps.select(a[row, j], a[k, j]),
                    swaps.select(a[k, j], a[row, j]),
                )
            sign = swaps.cast(a[k, k].type) * -2 * sign + sign
        for row in range(k + 1, len(a)):
            factor = a[row, k] / a[k, k].eq(0).select(1, a[k, k])
            a[row, k + 1 :] -= a[k, k + 1 :] * factor
    return a, sign


def _solved(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    n, (u, _) = len(a), _eliminated(np.hstack([a, b]))
    x = u[:, n:]
    for k in reversed(range(n)):
        x[k] /= u[k, k]
        for row in range(k):
            x[row] -= x[k] * u[row, k]
    return x


def determinant(a: np.ndarray) -> Term:
    """A small one is a polynomial, whose derivatives hold at singular matrices too."""
    if len(a) > _LARGEST_EXPANSION:
        u, sign = _eliminated(a)
        return math.prod(u.diagonal(), start=sign)
    total = a[0, 0] * determinant(a[1:, 1:]) if len(a) > 1 else a[0, 0]
    for j in range(1, len(a)):
        term = a[0, j] * determinant(np.delete(a[1:], j, 1))
        total = total - term if j % 2 else total + term
    return total


@intrinsic("numpy.linalg.det")
def det(e: Emitter, a: Item) -> Item:
    matrix = require_matrix(e, terms(e, a)[0])
    value = determinant(matrix)
    if len(matrix) > _LARGEST_EXPANSION:
        reason = "a singular matrix of more than 4 rows has no derivative of its determinant here"
        slope = slopes.only_if(
            e, value.ne(0), e.term(Const(value.type, 1)), reason, "Regularise it."
        )
        value = slopes.linear(e, [(value, slope)], value.apply("detach").value)
    return value.value


@intrinsic("numpy.linalg.solve")
def solve(e: Emitter, a: Item, b: Item) -> Item:
    matrix, right = terms(e, a, b)
    if right.ndim not in (1, 2) or len(right) != len(require_matrix(e, matrix)):
        raise e.error(
            f"A system of shape {matrix.shape} cannot be solved for the shape {right.shape}.",
            "Give a vector or a matrix with as many rows.",
        )
    return result(e, _solved(matrix, right.reshape(len(right), -1)).reshape(right.shape))


@intrinsic("numpy.linalg.inv")
def inv(e: Emitter, a: Item) -> Item:
    matrix = require_matrix(e, terms(e, a)[0])
    return result(e, _solved(matrix, identity(e, len(matrix), matrix[0, 0].type)))


@intrinsic("numpy.linalg.cholesky")
def cholesky(e: Emitter, a: Item) -> Item:
    """From the lower triangle. It has NaNs unless the matrix is positive definite."""
    matrix = require_matrix(e, terms(e, a)[0])
    lower = identity(e, len(matrix), matrix[0, 0].type)
    for i, j in zip(*np.tril_indices(len(matrix)), strict=True):
        rest = matrix[i, j] - lower[i, :j] @ lower[j, :j] if j else matrix[i, j]
        lower[i, j] = (
            rest / lower[j, j] if i > j else (rest > 0).select(rest, math.nan).apply("sqrt")
        )
    return result(e, lower)
