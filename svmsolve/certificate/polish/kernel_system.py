"""The polishing system in terms of the kernel matrix. It runs in both Python and compiled code.

With F the free rows, the step in their β and the new b solve

    K_FF dβ + b = t_F − ε·sign − (Kβ)_F,        Σ(β + dβ) = s.
"""

import math
from typing import NamedTuple, Protocol

import numpy as np

from svmsolve.certificate.kkt import compute_max_violation
from svmsolve.certificate.objectives import fill_residuals
from svmsolve.certificate.rounding import compute_score_tolerance, estimate_kernel_score_scale
from svmsolve.compute.arrays import Array, Floats, Indices
from svmsolve.compute.jit import compiled, jitable, jitable_method
from svmsolve.compute.linalg import compute_dot, fill_vector, solve_bordered, solve_in_place
from svmsolve.problem.qp_terms import QPTerms

RIDGE = 1e-12  # relative to the diagonal; selects the minimum-norm step if rows repeat
REFINEMENT_STEPS = 3  # with one factorization; they remove the ridge's bias
MAX_PEAK_NORM_RATIO = 16.0  # above it Kβ is recomputed, since it retains the rounding error of the larger β


class KernelMatrix(Protocol):
    def load_block(self, rows: Indices) -> tuple[Floats, Floats]:
        """K[rows][:, rows], and a buffer of the same shape for its Cholesky factor."""

    def factorize_block(self, K: Floats, ridge: Floats, factor: Floats, status: Array) -> bool:
        """The Cholesky factorization of compute/linalg.py."""

    def add_product(self, sources: Indices, coef: Floats, out: Floats) -> None:
        """out += coef @ K[sources]."""


@jitable_method
def load_block(self: KernelMatrix, rows: Indices) -> tuple[Floats, Floats]:
    return self.load_block(rows)


@jitable_method
def factorize_block(self: KernelMatrix, K: Floats, ridge: Floats, factor: Floats, status: Array) -> bool:
    return self.factorize_block(K, ridge, factor, status)


@jitable_method
def add_product(self: KernelMatrix, sources: Indices, coef: Floats, out: Floats) -> None:
    self.add_product(sources, coef, out)


class KernelWorkspace(NamedTuple):
    """Preallocated buffers, since compiled loops cannot allocate. Each vector has an entry for every row."""

    rows: Indices
    vectors: Floats
    status: Array
    peak_norm_ratio: Floats  # one element: the largest ‖β‖² accumulated in the products, over the current one

    @classmethod
    def allocate(cls, n: int) -> "KernelWorkspace":
        return cls(np.empty(n, np.intp), np.empty((3, n)), np.empty(1, np.int64), np.ones(1))


class KernelSystem(NamedTuple):
    matrix: KernelMatrix
    kernel_scale: float
    max_free_rows: int
    cached_beta: Floats  # the β that `products` is for
    products: Floats  # Kβ
    b: Floats  # one element, in an array so that it is mutable
    workspace: KernelWorkspace

    def solve_free_rows(self, terms: QPTerms, free_signs: Array, beta: Floats, residuals: Floats) -> float:
        update_products(self, terms, beta, residuals)
        count = list_free_rows(
            terms.epsilon, free_signs, residuals, self.workspace.rows, self.workspace.vectors[0]
        )
        free_rows = self.workspace.rows[:count]
        score_changes = self.workspace.vectors[0, :count]
        if count > self.max_free_rows:
            return math.nan
        if count == 0:
            self.b[0] += compute_max_violation(terms, beta, residuals)[1]
        elif not _is_within_tolerance(score_changes, compute_system_tolerance(self, beta) / 2):
            # If the rows are already on the margin, a nearly singular solve could only add error.
            K, factor, is_factored = factorize_free_block(self, free_rows)
            if not is_factored:
                return math.nan
            self.b[0] += _solve_step(terms, K, factor, free_rows, score_changes, beta, self.workspace)
        update_products(self, terms, beta, residuals)
        return compute_system_tolerance(self, beta)


@jitable
def factorize_free_block(system: KernelSystem, free_rows: Indices) -> tuple[Floats, Floats, bool]:
    """K_FF, its Cholesky factor, and whether the factorization succeeded."""
    K, factor = load_block(system.matrix, free_rows)
    ridge = system.workspace.vectors[2, : len(free_rows)]
    _fill_ridge(K, ridge)
    return K, factor, factorize_block(system.matrix, K, ridge, factor, system.workspace.status)


@jitable
def compute_system_tolerance(system: KernelSystem, beta: Floats) -> float:
    """The residual within which a row is on the margin."""
    return compute_score_tolerance(estimate_kernel_score_scale(beta, system.kernel_scale), abs(system.b[0]))


@jitable
def update_products(system: KernelSystem, terms: QPTerms, beta: Floats, residuals: Floats) -> None:
    """Update `system.products` and `residuals` for the current `beta` and b."""
    changed_rows = system.workspace.rows
    change = system.workspace.vectors[0]
    _clear_if_shrunk(system.cached_beta, system.products, beta, system.workspace.peak_norm_ratio)
    count = _list_changes(system.cached_beta, beta, changed_rows, change)
    add_product(system.matrix, changed_rows[:count], change[:count], system.products)
    fill_residuals(terms.target, system.products, system.b[0], residuals)


@compiled
def list_free_rows(
    epsilon: float, free_signs: Array, residuals: Floats, free_rows: Indices, score_changes: Floats
) -> int:
    """Write the free rows' indices and the required change in each score. Returns their count."""
    count = 0
    for i in range(len(free_signs)):
        if free_signs[i] != 0:
            free_rows[count] = i
            score_changes[count] = residuals[i] - free_signs[i] * epsilon
            count += 1
    return count


@compiled
def _clear_if_shrunk(cached_beta: Floats, products: Floats, beta: Floats, peak_norm_ratio: Floats) -> None:
    peak = peak_norm_ratio[0] * compute_dot(cached_beta, cached_beta)
    squared_norm = compute_dot(beta, beta)
    if peak > MAX_PEAK_NORM_RATIO * squared_norm:
        fill_vector(cached_beta, 0.0)
        fill_vector(products, 0.0)
        peak = 0.0
    peak_norm_ratio[0] = peak / squared_norm if peak > squared_norm else 1.0


@compiled
def _list_changes(old: Floats, new: Floats, changed_rows: Indices, change: Floats) -> int:
    """Write the indices and values of new − old where it is nonzero, and update `old`. Returns the count."""
    count = 0
    for i in range(len(old)):
        if new[i] != old[i]:
            changed_rows[count] = i
            change[count] = new[i] - old[i]
            old[i] = new[i]
            count += 1
    return count


@compiled
def _is_within_tolerance(score_changes: Floats, tolerance: float) -> bool:
    violation_count = 0
    for k in range(len(score_changes)):
        violation_count += not abs(score_changes[k]) <= tolerance
    return violation_count == 0


@compiled
def _fill_ridge(K: Floats, ridge: Floats) -> None:
    max_diagonal = 0.0
    for k in range(len(K)):
        max_diagonal = max(max_diagonal, K[k, k])
    for k in range(len(K)):
        ridge[k] = RIDGE * (max_diagonal if max_diagonal > 0 else 1.0)


@compiled
def _solve_step(
    terms: QPTerms,
    K: Floats,
    factor: Floats,
    free_rows: Indices,
    score_changes: Floats,
    beta: Floats,
    workspace: KernelWorkspace,
) -> float:
    """Update the free rows' β to change their scores by `score_changes`. Returns the change in b."""
    count = len(free_rows)
    step = workspace.vectors[1, :count]
    scratch = workspace.vectors[2, :count]
    total_shift = 0.0
    for _ in range(REFINEMENT_STEPS):
        for k in range(count):
            step[k] = score_changes[k]
        shift = 0.0
        if terms.has_intercept:
            deficit = terms.total
            for i in range(len(beta)):
                deficit -= beta[i]
            shift = solve_bordered(factor, step, deficit, 0.0, scratch)
        else:
            solve_in_place(factor, step)
        total_shift += shift
        for k in range(count):
            beta[free_rows[k]] += step[k]
            achieved = shift
            for other in range(count):
                achieved += K[k, other] * step[other]
            score_changes[k] -= achieved
    return total_shift
