"""Polishing: once the zones are known, the exact hinge solution is one linear system over zone 2.

active_set.py finds the zones. This module chooses the form of the linear system, and certifies the result.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from svmsolve.certificate.bounds import (
    Certificate,
    KernelProducts,
    certify_iterate,
    compute_kernel_products,
    compute_residuals,
)
from svmsolve.certificate.kkt import compute_violations
from svmsolve.certificate.polish.active_set import solve_active_set
from svmsolve.certificate.polish.column_system import ColumnSystem
from svmsolve.certificate.polish.kernel_system import KernelSystem, KernelWorkspace, compute_system_tolerance
from svmsolve.certificate.postprocessing import postprocess_solution
from svmsolve.certificate.rounding import compute_margin_tolerance
from svmsolve.compute.arrays import Array, Floats, Indices
from svmsolve.compute.jit import jitable
from svmsolve.compute.kernel.gram import Gram
from svmsolve.compute.linalg import factorize_in_parallel
from svmsolve.problem.problem import Iterate, Problem

MAX_POLISH_ROWS = 5000  # with a kernel, nearly all rows may be free, and the cost is cubic in their count
MAX_POLISH_RANK = 512  # min(rows, columns) for the linear kernel; the cost is cubic in it
SMALL_COLUMN_COUNT = 64  # solving for w takes 0.1 ms
MAX_COLUMN_COUNT = 2000  # solving for w takes 0.5 s
MAX_COLUMN_SCALE_RATIO = 300.0  # largest over median; above it, the Gram matrix loses too many digits
MAX_EXACT_GAP = 1e-6  # on extreme scales, a point can pass the KKT check with a larger gap
TUBE_REDUCTION_FRACTION = 0.75  # of the tolerance: forces a new solve, yet keeps the rows in zone 2
MAX_WORK_FRACTION = 0.25  # of a fit's work, that cost-limited polishing may add
NEGLIGIBLE_WORK = 1e7  # multiply-adds (0.1 ms) that it may always add
FACTORIZATION_WORK = 3.0  # multiply-adds per free_count³: two or three factorizations, below peak speed


@jitable
def is_polish_affordable(free_count: int, fit_work: float) -> bool:
    """Whether polishing a kernel model is cheap relative to a fit of `fit_work` multiply-adds."""
    return FACTORIZATION_WORK * float(free_count) ** 3 <= MAX_WORK_FRACTION * fit_work + NEGLIGIBLE_WORK


def is_polish_cheap(problem: Problem) -> bool:
    """Whether the problem is small enough to be solved exactly."""
    n = len(problem.weighted_indices)
    return n <= MAX_POLISH_ROWS and (
        not problem.is_linear or min(n, problem.linear.rows.d) <= MAX_POLISH_RANK
    )


def polish_solution(
    problem: Problem, point: Iterate, cached_products: KernelProducts | None, max_free_rows: int
) -> Certificate | None:
    """The exact hinge solution near `point`, or None. Zone 2 may have up to `max_free_rows` rows."""
    certificate = _solve_near(problem, point, cached_products, max_free_rows)
    if certificate is None:
        return None
    certificate = _remove_tube_slack(problem, postprocess_solution(problem, certificate), max_free_rows)
    return replace(certificate, exact=True) if is_optimal(problem, certificate) else None


def _solve_near(
    problem: Problem, point: Iterate, cached_products: KernelProducts | None, max_free_rows: int
) -> Certificate | None:
    if point.w is not None and should_use_column_system(problem):
        return _solve_column_system(problem, point)
    return _solve_kernel_system(problem, point, cached_products, max_free_rows)


def _remove_tube_slack(problem: Problem, certificate: Certificate, max_free_rows: int) -> Certificate:
    """Remove slack that is only rounding error, which a huge C magnifies if the tube contains every row.

    The solution for a slightly narrower tube has none, and its objective is higher by Σ|β|·reduction.
    """
    epsilon = problem.terms.epsilon
    if not epsilon:
        return certificate
    reduction = TUBE_REDUCTION_FRACTION * compute_margin_tolerance(problem, certificate.point)
    if (
        reduction >= epsilon
        or certificate.primal - certificate.dual <= reduction * abs(certificate.beta).sum()
    ):
        return certificate
    narrower = Problem(problem.data, problem.terms._replace(epsilon=epsilon - reduction))
    narrower_solution = _solve_near(narrower, certificate.point, certificate.cached_products, max_free_rows)
    return (
        certificate
        if narrower_solution is None
        else certify_iterate(problem, narrower_solution.point, narrower_solution.cached_products)
    )


def is_optimal(problem: Problem, certificate: Certificate) -> bool:
    """Whether every row of a hinge solution satisfies the KKT conditions, up to rounding."""
    residuals = compute_residuals(problem.terms, certificate.products, certificate.b)
    max_violation = compute_violations(problem.terms, certificate.beta, residuals).max()
    return bool(
        certificate.gap <= MAX_EXACT_GAP
        and max_violation <= compute_margin_tolerance(problem, certificate.point)
    )


def should_use_column_system(problem: Problem) -> bool:
    column_count = problem.linear.rows.d
    if column_count <= max(SMALL_COLUMN_COUNT, min(problem.n, MAX_POLISH_RANK)):
        return True
    scales = problem.linear.column_scales
    nonzero_scales = scales[scales > 0]
    return (
        column_count <= MAX_COLUMN_COUNT
        and len(nonzero_scales) > 0
        and bool(nonzero_scales.max() > MAX_COLUMN_SCALE_RATIO * np.median(nonzero_scales))
    )


def _solve_column_system(problem: Problem, point: Iterate) -> Certificate | None:
    assert point.w is not None
    beta = point.beta.copy()
    system = ColumnSystem(problem, point.w, point.b)
    residuals = compute_residuals(problem.terms, problem.linear.rows.dot(point.w), point.b)
    free_signs = np.empty(problem.n, np.int8)
    if not solve_active_set(
        system, problem.terms, free_signs, beta, residuals, compute_margin_tolerance(problem, point)
    ):
        return None
    return certify_iterate(problem, Iterate(beta, system.w, system.b))


class _GramMatrix(NamedTuple):
    """Adapts a `Gram` to the `KernelMatrix` protocol."""

    gram: Gram

    def load_block(self, rows: Indices) -> tuple[Floats, Floats]:
        return self.gram.compute_square_block(rows), np.empty((len(rows), len(rows)))

    def factorize_block(self, K: Floats, ridge: Floats, factor: Floats, status: Array) -> bool:
        return factorize_in_parallel(K, ridge, factor, status)

    def add_product(self, sources: Indices, coef: Floats, out: Floats) -> None:
        out += self.gram.compute_product(sources, coef, np.arange(len(out)))


def build_kernel_system(
    problem: Problem, beta: Floats, b: float, cached_products: KernelProducts | None, max_free_rows: int
) -> KernelSystem:
    data = problem.data
    return KernelSystem(
        matrix=_GramMatrix(data.gram),
        kernel_scale=data.kernel_scale,
        max_free_rows=max_free_rows,
        cached_beta=beta.copy(),
        products=compute_kernel_products(data.gram, beta, cached_products),
        b=np.array([b]),
        workspace=KernelWorkspace.allocate(problem.n),
    )


def _solve_kernel_system(
    problem: Problem, point: Iterate, cached_products: KernelProducts | None, max_free_rows: int
) -> Certificate | None:
    beta = point.beta.copy()
    b = point.b if point.w is None else problem.linear.to_centered_intercept(point.w, point.b)
    system = build_kernel_system(problem, beta, b, cached_products, max_free_rows)
    residuals = compute_residuals(problem.terms, system.products, b)
    free_signs = np.empty(problem.n, np.int8)
    if not solve_active_set(
        system, problem.terms, free_signs, beta, residuals, compute_system_tolerance(system, beta)
    ):
        return None
    solution = problem.build_iterate(beta, float(system.b[0]))
    return certify_iterate(problem, solution, KernelProducts(system.cached_beta, system.products))
