"""The polishing system for the linear kernel, solved first for w and b, and then for β.

Both the Gram matrix and Σβx lose a small-scale column next to a large one. This form does not depend on them.

The matrix A maps w and the multipliers to the free rows' scores. It is usually rank-deficient: rows repeat,
and one-hot columns sum to the intercept's column. A pivoted Cholesky factorization of AᵀA finds the rank
quickly (Higham, 1990). It keeps only half the digits, so a nearly singular A falls back to the SVD, which is
at least ten times slower.
"""

import math
from typing import NamedTuple, Protocol

import numpy as np
from scipy.linalg import blas, lapack

from svmsolve.certificate.bounds import compute_residuals
from svmsolve.certificate.kkt import compute_max_violation
from svmsolve.certificate.rounding import SCORE_ROUNDING, compute_margin_tolerance
from svmsolve.compute.arrays import Array, Floats, Indices
from svmsolve.compute.linalg import Cholesky, solve_in_place
from svmsolve.compute.matrix.rows import Rows
from svmsolve.problem.data import LinearData
from svmsolve.problem.problem import Iterate, Problem
from svmsolve.problem.qp_terms import QPTerms

RANK_TOLERANCE = 1e-11  # of the largest singular value; smaller ones come from repeated rows or columns
PIVOT_TOLERANCE = 1e-11  # relative to the first pivot; each solve then gains at least four digits
REFINEMENT_STEPS = 3  # iterative refinement recovers the digits that AᵀA loses
MIN_CHOLESKY_SIZE = 24  # min(rows, columns); below it the SVD is as fast


class MarginMatrix(NamedTuple):
    """A = [rows, indicators]."""

    rows: Rows
    indicators: Floats

    def multiply_vector(self, z: Floats) -> Floats:
        return self.rows.dot(z) + self.indicators @ z[self.rows.d :]

    def multiply_transposed(self, beta: Floats) -> Floats:
        return np.append(self.rows.combine_rows(beta)[:-1], beta @ self.indicators)

    def compute_normal_matrix(self) -> Floats:
        """The upper triangle of AᵀA."""
        d = self.rows.d
        outer_products = np.zeros((d + 1, d + 1))
        self.rows.add_outer_products(np.ones(self.rows.n), 0.0, outer_products)
        size = d + self.indicators.shape[1]
        normal_matrix = np.zeros((size, size))
        normal_matrix[:d, :d] = outer_products[:d, :d]
        for index, column in enumerate(self.indicators.T):
            normal_matrix[:, d + index] = self.multiply_transposed(np.ascontiguousarray(column))
        return normal_matrix

    def to_dense(self) -> Floats:
        return np.hstack([self.rows.to_dense(), self.indicators])


class Inverse(Protocol):
    null_space: Floats  # its rows span the z for which A z = 0

    def solve(self, scores: Floats) -> Floats:
        """A least-squares solution z of A z = scores."""

    def solve_transposed(self, right_side: Floats) -> Floats:
        """The minimum-norm β with Aᵀβ = right_side."""


def invert_margin_matrix(A: MarginMatrix, scale: Floats) -> Inverse:
    """The rank is determined with each column divided by its `scale`."""
    if min(A.rows.n, A.rows.d) >= MIN_CHOLESKY_SIZE:
        pivoted = PivotedInverse(A, scale)
        if pivoted.has_clear_rank():
            return pivoted
    return SVDInverse(A, scale)


class PivotedInverse:
    """Solves in the *basic* columns, which are independent. The others are linear combinations of them."""

    def __init__(self, A: MarginMatrix, scale: Floats) -> None:
        self._A = A
        normal_matrix = A.compute_normal_matrix() / np.outer(scale, scale)
        first_pivot = normal_matrix.diagonal().max()
        self._max_column_norm = np.sqrt(first_pivot)
        # LAPACK is column-major, so its lower triangle is this upper one. Its pivot indices start at 1.
        lower, order, rank, _ = lapack.dpstrf(
            normal_matrix.T, PIVOT_TOLERANCE * first_pivot, lower=1, overwrite_a=1
        )
        self._basic = order[:rank] - 1
        dependent = order[rank:] - 1
        basic_lower = np.asfortranarray(lower[:rank, :rank])
        self._factor = basic_lower.T * scale[self._basic]

        self.null_space = np.zeros((len(dependent), len(scale)))
        self.null_space[np.arange(len(dependent)), dependent] = 1
        if rank and len(dependent):
            self.null_space[:, self._basic] = blas.dtrsm(-1.0, basic_lower, lower[rank:, :rank], 1, 1)
        self.null_space /= scale

    def has_clear_rank(self) -> bool:
        """Whether the nonbasic columns are exactly dependent, and not just nearly so."""
        weights = np.cos(np.arange(len(self.null_space)))  # irregular, so that errors cannot cancel
        error = np.linalg.norm(self._A.multiply_vector(weights @ self.null_space))
        return len(self._basic) > 0 and bool(error <= RANK_TOLERANCE * self._max_column_norm)

    def solve(self, scores: Floats) -> Floats:
        z = np.zeros(self.null_space.shape[1])
        for _ in range(REFINEMENT_STEPS):
            z += self._solve_normal_equations(
                self._A.multiply_transposed(scores - self._A.multiply_vector(z))
            )
        return z

    def solve_transposed(self, right_side: Floats) -> Floats:
        beta = np.zeros(self._A.rows.n)
        for _ in range(REFINEMENT_STEPS):
            beta += self._A.multiply_vector(
                self._solve_normal_equations(right_side - self._A.multiply_transposed(beta))
            )
        return beta

    def _solve_normal_equations(self, right_side: Floats) -> Floats:
        """Solve AᵀA z = right_side in the basic columns."""
        basic = right_side[self._basic]
        solve_in_place(self._factor, basic)
        z = np.zeros(len(right_side))
        z[self._basic] = basic
        return z


class SVDInverse:
    def __init__(self, A: MarginMatrix, scale: Floats) -> None:
        left, singular_values, right, status = lapack.dgesdd(
            A.to_dense() / scale, full_matrices=A.rows.n < len(scale)
        )
        if status:
            raise np.linalg.LinAlgError("the singular value decomposition did not converge")
        rank = np.count_nonzero(singular_values > RANK_TOLERANCE * singular_values[0])
        self._left = left[:, :rank] / singular_values[:rank]
        self._right = right[:rank] / scale
        self.null_space = right[rank:] / scale

    def solve(self, scores: Floats) -> Floats:
        return np.asarray((scores @ self._left) @ self._right)

    def solve_transposed(self, right_side: Floats) -> Floats:
        return np.asarray(self._left @ (self._right @ right_side))


class SumConstraints(NamedTuple):
    """The constraints on sums of β. Their multipliers are b, or one for each side of a ν problem."""

    indicators: Floats  # free rows by constraints: 1 if the row's β is in that sum
    deficits: Floats  # each required sum minus its current value


class ColumnSystem:
    def __init__(
        self, problem: Problem, w: Floats, b: float, l2: float = 1.0, l1_gradient: Floats | float = 0.0
    ) -> None:
        """The penalty's gradient is l2·w + l1_gradient, which is that of λ‖w‖₁ with the signs of w fixed."""
        self.l2 = l2
        self.l1_gradient = l1_gradient
        self.problem = problem
        self.data = problem.linear
        self.w = w
        self.b = b

    def solve_free_rows(self, terms: QPTerms, free_signs: Array, beta: Floats, residuals: Floats) -> float:
        free_rows = np.flatnonzero(free_signs)
        if len(free_rows):
            try:
                self._solve_weights(
                    terms, free_rows, terms.target[free_rows] - terms.epsilon * free_signs[free_rows], beta
                )
            except np.linalg.LinAlgError:
                return math.nan
            products = self.data.rows.dot(self.w)
        else:
            if not self.l2:  # without an L2 term, only free rows determine w
                return math.nan
            self.w = (self.data.compute_dual_weights(beta) - self.l1_gradient) / self.l2
            products = self.data.rows.dot(self.w)
            _, self.b = compute_max_violation(terms, beta, terms.target - products)
        residuals[:] = compute_residuals(terms, products, self.b)
        return compute_margin_tolerance(self.problem, Iterate(beta, self.w, self.b))

    def _solve_weights(self, terms: QPTerms, free_rows: Indices, scores: Floats, beta: Floats) -> None:
        intercept_count = int(terms.has_intercept)
        intercept = SumConstraints(
            np.ones((len(free_rows), intercept_count)), np.full(intercept_count, terms.total - beta.sum())
        )
        initial_multipliers = np.full(intercept_count, self.data.to_centered_intercept(self.w, self.b))
        self.w, b = solve_column_system(
            self.data,
            free_rows,
            scores,
            beta,
            self.w,
            intercept,
            initial_multipliers,
            self.l2,
            self.l1_gradient,
        )
        self.b = self.data.to_original_intercept(self.w, b[0]) if terms.has_intercept else 0.0


def solve_column_system(
    data: LinearData,
    free_rows: Indices,
    scores: Floats,
    beta: Floats,
    w: Floats,
    constraints: SumConstraints,
    initial_multipliers: Floats,
    l2: float = 1.0,
    l1_gradient: Floats | float = 0.0,
) -> tuple[Floats, Floats]:
    """Give `free_rows` these `scores` by the minimum-norm change in `beta`. Returns w and the multipliers.

    The unknown z is w followed by the multipliers, and A z is the free rows' scores. `beta` is mutated.
    """
    rows = data.centered
    column_scales = data.column_scales
    A = MarginMatrix(rows.take(free_rows), constraints.indicators)
    z = np.append(w, initial_multipliers)
    unknown_count = len(z)
    scale = np.ones(unknown_count)
    scale[: rows.d] = np.maximum(column_scales, min(1.0, column_scales.max()) or 1.0)
    penalty = np.full(unknown_count, l2)
    penalty[rows.d :] = 0
    # At the optimum, right_side = penalty·z.
    right_side = np.append(data.compute_dual_weights(beta) - l1_gradient, -constraints.deficits)

    inverse = invert_margin_matrix(A, scale)
    z += inverse.solve(scores - A.multiply_vector(z))
    directions = inverse.null_space
    if len(directions) and l2:
        # Minimize ½ l2 ‖w‖² − right_side·z over the null space of A.
        curvature = Cholesky((directions * penalty) @ directions.T, np.zeros(len(directions)))
        z += curvature.solve(directions @ (right_side - penalty * z)) @ directions
    beta[free_rows] += inverse.solve_transposed(penalty * z - right_side)

    w = z[: rows.d].copy()
    has_no_effect = abs(w) @ column_scales < SCORE_ROUNDING
    if has_no_effect and (abs(w) <= SCORE_ROUNDING * abs(beta).sum() * column_scales).all():
        w[:] = 0  # Σβx has canceled to rounding error
    return w, z[rows.d :]
