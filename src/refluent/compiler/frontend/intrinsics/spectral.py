"""Matrix decompositions with their derivatives, and functions of a matrix through its spectrum."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from refluent.compiler.derivatives import inner
from refluent.compiler.dtypes import BOOL
from refluent.compiler.frontend import arithmetic, gradients, slopes, small
from refluent.compiler.frontend.emitter import Emitter
from refluent.compiler.frontend.intrinsics import jacobi
from refluent.compiler.frontend.intrinsics.linear_algebra import (
    determinant,
    identity,
    of,
    require_matrix,
    result,
    terms,
)
from refluent.compiler.frontend.intrinsics.registry import intrinsic
from refluent.compiler.frontend.items import Item, Static
from refluent.compiler.frontend.numbers import as_float, constant
from refluent.compiler.ir import TRUE, Block, Const, Function, Value
from refluent.compiler.passes.optimise import optimise
from refluent.compiler.terms import Term

_ROUNDINGS = 16  # Values this many roundings apart count as equal.
_GAUSS_POINTS = 0.5 - 12**-0.5, 0.5 + 12**-0.5
_LARGEST_MAPPED = 4
_AT_A_TIE = (
    "singular vectors and eigenvectors have no derivative where two of their values are equal",
    "Use simt.polar, simt.map_singular_values or simt.map_eigenvalues, which have one there.",
)

Vector = Any  # A list or an array of `Term`s.


def _eps(x: Term) -> float:
    return float(np.finfo(x.type.value).eps)


def _largest(values: Any) -> Term:
    first, *others = (x.apply("abs") for x in of(values).flat)
    return first if not others else first.apply("max", _largest(others))


def _flat(*arrays: np.ndarray) -> list[Any]:
    return [x for array in arrays for x in array.flat]


def _values(*arrays: np.ndarray) -> list[Value]:
    return [x.value for x in _flat(*arrays)]


def _computed(e: Emitter, routine: Any, matrix: np.ndarray) -> list[np.ndarray]:
    """The routine's results, with no derivative."""
    given = result(e, np.vectorize(lambda x: x.apply("detach"), otypes="O")(matrix))
    with e.visiting((routine, e.occurrence(routine))):
        found = e.frame.call(Static(routine), [given], {})
    return terms(e, *(found if isinstance(found, tuple) else [found]))


def _with_rule(
    e: Emitter, matrix: np.ndarray, results: Sequence[np.ndarray], rule: Callable[..., Any]
) -> list[np.ndarray]:
    def split(flat: list[Term]) -> list[np.ndarray]:
        supply = iter(flat)
        return [of([next(supply) for _ in x.flat]).reshape(x.shape) for x in results]

    def flat_rule(current: list[Term]) -> list[Term]:
        return _flat(*rule(*split(current)))

    return split(slopes.with_rule(e, _values(matrix), _values(*results), flat_rule))


def _between(e: Emitter, left: np.ndarray, matrix: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The tangent `left' dA right`."""
    return slopes.product(e, right.T, slopes.product(e, left.T, matrix).T).T


def _turned(e: Emitter, basis: np.ndarray, spin: dict[tuple[int, int], Term]) -> np.ndarray:
    """The tangent `basis @ W`, where W is antisymmetric and `spin` has entries of one triangle."""
    turned = np.full(basis.shape, None)
    for row, j in np.ndindex(basis.shape):
        parts = [(w, basis[row, i]) for (i, k), w in spin.items() if k == j]
        parts += [(w, -basis[row, k]) for (i, k), w in spin.items() if i == j]
        turned[row, j] = slopes.linear(e, parts) if parts else None
    return turned


def _over_gap(e: Emitter, gap: Term, scale: Term, *message: str) -> Term:
    is_tie = gap.apply("abs") <= scale * (_ROUNDINGS * _eps(gap))
    return slopes.only_if(e, ~is_tie, 1 / gap, *(message or _AT_A_TIE))


@intrinsic("numpy.linalg.eigh")
def eigh(e: Emitter, a: Item) -> Item:
    """From the lower triangle. The eigenvalues ascend."""
    given = require_matrix(e, terms(e, a)[0])
    matrix = np.where(np.tri(len(given), dtype=bool), given, given.T)

    def rule(values: np.ndarray, vectors: np.ndarray) -> Any:
        change, scale = _between(e, vectors, matrix, vectors), _largest(values)
        spin = {
            (i, j): slopes.linear(e, [(change[i, j], _over_gap(e, values[j] - values[i], scale))])
            for i, j in itertools.combinations(range(len(values)), 2)
        }
        return change.diagonal(), _turned(e, vectors, spin)

    found = _with_rule(e, matrix, _computed(e, jacobi.eigenvectors, matrix), rule)
    return tuple([result(e, x) for x in found])


@intrinsic("numpy.linalg.eigvalsh")
def eigvalsh(e: Emitter, a: Item) -> Item:
    return eigh(e, a)[0]  # type: ignore[index]


@intrinsic("numpy.linalg.svd")
def svd(e: Emitter, a: Item, full_matrices: Item = TRUE, compute_uv: Item = TRUE) -> Item:
    options = [constant(arithmetic.truth(e, x)) for x in (full_matrices, compute_uv)]
    if None in options:
        raise e.error("The options of np.linalg.svd must be constants.", "Write True or False.")
    matrix = require_matrix(e, terms(e, a)[0], is_square=False)
    matrix = matrix.T if (is_wide := len(matrix) < len(matrix.T)) else matrix
    (m, n), (left, values, right) = matrix.shape, _computed(e, jacobi.singular_vectors, matrix)
    sign = (values[-1] < 0).select(e.term(Const(values[-1].type, -1)), 1)
    values[-1], left[:, n - 1] = values[-1] * sign, left[:, n - 1] * sign

    def rule(left: np.ndarray, s: np.ndarray, right: np.ndarray) -> Any:
        p, of_left, of_right = _between(e, left, matrix, right), {}, {}
        for i, j in itertools.combinations(range(m), 2):
            if j < n:
                factor = _over_gap(e, s[j] - s[i], s[0]) / (s[i] + s[j])
                of_left[i, j] = slopes.linear(
                    e, [(p[i, j], s[j] * factor), (p[j, i], s[i] * factor)]
                )
                of_right[i, j] = slopes.linear(
                    e, [(p[i, j], s[i] * factor), (p[j, i], s[j] * factor)]
                )
            elif i < n:
                of_left[i, j] = slopes.linear(e, [(p[j, i], -_over_gap(e, s[i], s[0]))])
        return _turned(e, left, of_left), p.diagonal(), _turned(e, right, of_right)

    left, values, right = _with_rule(e, matrix, (left, values, right), rule)
    if options[0] and m - n > 1:  # These columns are any basis of what is left.
        slope = slopes.only_if(e, e.term(Const(BOOL, False)), values[0], *_AT_A_TIE)
        for i, j in itertools.product(range(m), range(n, m)):
            left[i, j] = slopes.linear(e, [(values[0], slope)], left[i, j].value)
    left = left if options[0] else left[:, :n]
    parts = (right, values, left.T) if is_wide else (left, values, right.T)
    return tuple([result(e, x) for x in parts]) if options[1] else result(e, values)


@intrinsic("numpy.linalg.svdvals")
def svdvals(e: Emitter, a: Item) -> Item:
    return svd(e, a, compute_uv=Const(BOOL, False))


def _polar(e: Emitter, item: Item) -> tuple[np.ndarray, np.ndarray]:
    F = require_matrix(e, terms(e, item)[0])
    if (n := len(F)) not in (2, 3):
        raise e.error(f"This takes a 2 × 2 or 3 × 3 matrix, not {n} × {n}.", "Use np.linalg.svd.")
    planes = [(1, 0)] if n == 2 else [(2, 1), (0, 2), (1, 0)]
    message = (
        "the nearest rotation has no derivative where two signed singular values sum to zero",
        "The matrix has collapsed to a line, or is inverted with two equal singular values.",
    )

    def rule(R: np.ndarray) -> Any:
        """With dR = R W, the axis w of W solves (trace(S) - S) w = that of R' dF - dF' R."""
        S = R.T @ F
        axis = [
            slopes.linear(
                e, [*zip(F[:, j], R[:, i], strict=True), *zip(F[:, i], -R[:, j], strict=True)]
            )
            for i, j in planes
        ]
        trace = S.diagonal().sum()
        system, adjugate, scale = of([[trace]]), identity(e, 1, trace.type), _largest(F)
        if n == 3:
            system = -S
            system[np.diag_indices(3)] += trace
            rolled = [
                np.roll(system, shift, (0, 1)) for shift in ((-1, -1), (-2, -2), (-1, -2), (-2, -1))
            ]
            adjugate, scale = (
                (rolled[0] * rolled[1] - rolled[2] * rolled[3]).T,
                scale * _largest(system) * _largest(system),
            )
        inverse = adjugate * _over_gap(e, determinant(system), scale, *message)
        spins = slopes.product(e, inverse, of(axis)[:, None])[:, 0]
        return [_turned(e, R, dict(zip(planes, spins, strict=True)))]

    (R,) = _with_rule(e, F, _computed(e, jacobi.nearest_rotation, F), rule)
    return R, _symmetric(R.T @ F)


def _symmetric(matrix: np.ndarray) -> np.ndarray:
    matrix = matrix.copy()
    for i, j in itertools.combinations(range(len(matrix)), 2):
        matrix[i, j] = matrix[j, i] = (matrix[i, j] + matrix[j, i]) * 0.5
    return matrix


@intrinsic("simt.polar")
def polar(e: Emitter, F: Item) -> Item:
    """`R, S = polar(F)`: a rotation and a symmetric matrix with `F = R @ S`, in 2 or 3 dimensions.

    Where `det(F) < 0`, the eigenvalue of S that is smallest in size is negative.
    """
    return tuple([result(e, x) for x in _polar(e, F)])


@intrinsic("simt.map_eigenvalues")
def map_eigenvalues(e: Emitter, f: Item, A: Item) -> Item:
    """`map_eigenvalues(f, A)`: `V @ diag(f(w)) @ V.T`, for a symmetric matrix of up to 4 rows.

    `f` takes the vector of eigenvalues, ascending, and must treat its entries alike.
    """
    matrix = require_matrix(e, terms(e, A)[0])
    if len(matrix) > _LARGEST_MAPPED:
        raise e.error(f"This takes at most {_LARGEST_MAPPED} rows.", "Use np.linalg.eigh.")
    return result(e, _IsotropicFunction(e, f, _symmetric(matrix), descending=False).value())


@intrinsic("simt.map_singular_values")
def map_singular_values(e: Emitter, f: Item, F: Item) -> Item:
    """`map_singular_values(f, F)`: `U @ diag(f(s)) @ Vt`, with the signs of `polar`.

    `f` takes the vector of singular values, descending, and must treat its entries alike.
    """
    R, S = _polar(e, F)
    return result(e, R @ _IsotropicFunction(e, f, S, descending=True).value())


class _IsotropicFunction:
    """In the eigenvectors' basis the matrix is `diag(d) + E`, with E zero and only a tangent.

    The result is expanded to second order in E, as Daleckii and Krein do. Its coefficients are
    divided differences of f, which stay finite at a tie where the eigenvectors' derivatives do not.
    """

    def __init__(self, e: Emitter, f: Item, matrix: np.ndarray, descending: bool) -> None:
        self.e, self.matrix, self.n = e, matrix, len(matrix)
        values, vectors = _computed(e, jacobi.eigenvectors, matrix)
        self.values, self.vectors = (
            (values[::-1], vectors[:, ::-1]) if descending else (values, vectors)
        )
        dtype = values[0].type
        inputs = [Value(dtype) for _ in values]

        def write() -> list[Value]:
            found = small.values(e, e.frame.call(f, [small.new(e, [self.n], inputs)], {}))
            if found.shape != (self.n,):
                raise e.error(
                    f"The function gives the shape {found.shape} for a vector of {self.n} values.",
                    "Return one number for each value.",
                )
            return [as_float(e, x, dtype) for x in found.elements]

        self._f = gradients.traced(e, inputs, write)

    def f(self, d: Vector) -> list[Term]:
        return [
            *map(self.e.term, gradients.spliced(self.e, self._f, optimise, [x.value for x in d]))
        ]

    def slope(self, g: Callable[[Vector], Vector], d: Vector, i: int, j: int) -> list[Term]:
        """The derivative of `g` as `d[i] - d[j]` grows and their sum stays."""
        e, inputs = self.e, [Value(x.type) for x in d]
        with e.nested(Block()) as block:
            block.results = tuple([x.value for x in g([*map(e.term, inputs)])])
        direction = {inputs[i]: Const(d[i].type, 0.5), inputs[j]: Const(d[j].type, -0.5)}
        change = partial(inner.with_tangents, direction=direction)
        found = gradients.spliced(
            e, Function("inner", tuple(inputs), block), change, [x.value for x in d]
        )
        return [*map(e.term, found[len(block.results) :])]

    def divided(
        self,
        g: Callable[[Vector], list[tuple[Term, Term]]],
        d: Vector,
        pair: tuple[int, int],
        points: Sequence[float],
        noise: float,
    ) -> list[Term]:
        """`(a - b) / (d[i] - d[j])` for each pair from `g`, whose parts are equal at a tie.

        That is also the mean slope on the way from the tie, which is taken at these `points` and
        preferred where the quotient's own rounding errors could explain the difference.
        """
        (i, j), found = pair, []
        gap, size = d[i] - d[j], _largest([d[i], d[j]])
        samples = [
            self.slope(lambda x: [a - b for a, b in g(x)], _apart(d, i, j, gap * t), i, j)
            for t in points
        ]
        is_close = gap.apply("abs") <= size.apply("max", 1) * 0.1
        for (a, b), total in zip(g(d), of(samples).sum(0), strict=True):
            mean = total * (1 / len(points))
            error = (_largest([a, b]) + mean.apply("abs") * size) * noise
            agrees = is_close & ((mean * gap - (a - b)).apply("abs") <= error) | gap.eq(0)
            found.append(agrees.select(mean, (a - b) / gap))
        return found

    def first(self, d: Vector, i: int, j: int) -> Term:
        def g(x: Vector) -> list[tuple[Term, Term]]:
            y = self.f(x)
            return [(y[i], y[j])]

        return self.divided(g, d, (i, j), _GAUSS_POINTS, 4 * _eps(d[0]))[0]

    def second(self, i: int, j: int) -> list[Term]:
        """The factors of `E[i, j] ** 2` on the diagonal, then of `E[i, k] E[k, j]` in (i, j)."""

        def g(x: Vector) -> list[tuple[Term, Term]]:
            own, zero = self.first(x, i, j), self.e.term(Const(x[0].type, 0))
            turning = {i: own, j: -own}
            pairs = [
                (2 * y, turning.get(k, zero)) for k, y in enumerate(self.slope(self.f, x, i, j))
            ]
            others = (k for k in range(self.n) if k not in (i, j))
            return pairs + [(self.first(x, i, k), self.first(x, j, k)) for k in others]

        return self.divided(g, self.values, (i, j), [0.5], 4 * _eps(self.values[0]) ** 0.8)

    def is_alike(self, i: int, j: int) -> Term:
        """Whether there is no tie here, or swapping the two values near it swaps the results."""
        d, eps = self.values, _eps(self.values[0])
        step = (size := _largest(d)).eq(0).select(1, size) * 0.01
        ours, swapped = (self.f(_apart(d, i, j, gap)) for gap in (step, -step))
        swapped[i], swapped[j] = swapped[j], swapped[i]
        differs = _largest(of(ours) - of(swapped)) > _largest(ours) * (
            eps**0.5 * 0.01 + _ROUNDINGS * 100 * eps
        )
        return ~(differs & ((d[i] - d[j]).apply("abs") <= size * (_ROUNDINGS * eps)))

    def value(self) -> np.ndarray:
        e, V, n = self.e, self.vectors, self.n
        B, nothing = _between(e, V, self.matrix, V), Const(V[0, 0].type, 0)
        d = [slopes.linear(e, [(B[k, k], 1)], x.value) for k, x in enumerate(self.values)]
        diagonal, extra = self.f(d), {}
        message = (
            "a function of eigenvalues or singular values treats two equal ones differently",
            "Treat all its entries alike, as elementwise operations and sums do.",
        )
        on_diagonal: list[list[tuple[Term, Any]]] = [[] for _ in range(n)]

        def both(x: Term, y: Term, factor: Term) -> list[tuple[Term, Term]]:
            """The term `factor * x * y`, which a first derivative does not even evaluate."""
            return [(a, slopes.linear(e, [(b, factor)])) for a, b in ((x, y), (y, x))]

        for i, j in itertools.combinations(range(n), 2):
            factor = slopes.only_if(e, self.is_alike(i, j), self.first(d, i, j), *message)
            second, parts = self.second(i, j), list[Any]([(factor * B[i, j], 1)])
            others = (k for k in range(n) if k not in (i, j))
            for k, coefficient in zip(others, second[n:], strict=True):
                parts += both(B[i, k], B[k, j], coefficient)
            extra[i, j] = slopes.linear(e, parts)
            for k in range(n):
                on_diagonal[k] += both(B[i, j], B[i, j], second[k])
        guard = e.term(slopes.refused(e, nothing, _values(self.matrix), after=2))
        diagonal = [
            slopes.linear(e, [*parts, (guard, 1)], x.value)
            for x, parts in zip(diagonal, on_diagonal, strict=True)
        ]
        Y = V * of(diagonal) @ V.T
        for a, b in np.ndindex(n, n):
            turns = [(x, V[a, i] * V[b, j] + V[a, j] * V[b, i]) for (i, j), x in extra.items()]
            Y[a, b] = slopes.linear(e, turns, Y[a, b].value)
        return Y


def _apart(d: Vector, i: int, j: int, gap: Term) -> list[Term]:
    """`d`, with two entries this far apart about their mean."""
    moved, mean = list(d), (d[i] + d[j]) * 0.5
    moved[i], moved[j] = mean + gap * 0.5, mean - gap * 0.5
    return moved
