"""Certification and polishing under an L1 or elastic-net penalty, which problem/problem.py defines."""

from dataclasses import replace

import numpy as np

from svmsolve.certificate.bounds import Certificate, compute_primal, compute_residuals
from svmsolve.certificate.feasibility import to_feasible
from svmsolve.certificate.kkt import bound_dual_weights
from svmsolve.certificate.objectives import compute_separable_dual
from svmsolve.certificate.polish.active_set import solve_active_set
from svmsolve.certificate.polish.column_system import ColumnSystem
from svmsolve.certificate.polish.solution import is_optimal
from svmsolve.certificate.postprocessing import choose_midpoint_intercept
from svmsolve.certificate.rounding import MARGIN_TOLERANCE, compute_margin_tolerance
from svmsolve.problem.problem import Iterate, Problem

MIN_SCORE_EFFECT = 1e-11  # a weight with a smaller effect on the scores is rounding error, and is set to 0


def certify_l1(problem: Problem, point: Iterate) -> Certificate:
    """Make β feasible, and compute both objectives."""
    terms = problem.terms
    data = problem.linear
    assert point.w is not None
    w = np.where(data.estimate_score_effects(point.w) > MIN_SCORE_EFFECT, point.w, 0.0)
    beta = to_feasible(terms, point.beta)
    products = data.rows.dot(w)
    b = (
        choose_midpoint_intercept(terms, beta, products, point.b)
        if terms.has_intercept and not terms.smoothing_width
        else point.b
    )
    dual_weights = bound_dual_weights(data.centered, beta)
    beta *= problem.compute_dual_scaling(dual_weights)
    penalty, conjugate = problem.compute_penalty(w), problem.compute_penalty_conjugate(dual_weights)
    primal = penalty + compute_primal(terms, products, 0.0, b)
    dual = compute_separable_dual(terms, beta) - conjugate
    stationarity_gap = penalty + conjugate - float(beta @ (products + b))
    return Certificate(
        beta, w, float(b), products, float(w @ w), primal, dual, stationarity_gap=stationarity_gap
    )


def polish_l1_solution(problem: Problem, point: Iterate) -> Certificate | None:
    """The exact hinge solution whose w has the same sparsity pattern and signs as `point`, or None."""
    assert point.w is not None
    nonzero_columns = np.flatnonzero(point.w)
    w = np.zeros(len(point.w))
    beta = point.beta.copy()
    b = point.b
    if len(nonzero_columns):
        reduced = Problem(problem.linear.take_columns(nonzero_columns), problem.terms)
        l1_gradient = problem.l1 * np.sign(point.w[nonzero_columns])
        system = ColumnSystem(reduced, point.w[nonzero_columns], point.b, problem.l2, l1_gradient)
        residuals = compute_residuals(problem.terms, reduced.linear.rows.dot(system.w), point.b)
        free_signs = np.empty(problem.n, np.int8)
        if not solve_active_set(
            system, problem.terms, free_signs, beta, residuals, compute_margin_tolerance(problem, point)
        ):
            return None
        w[nonzero_columns] = system.w
        b = system.b
    certificate = certify_l1(problem, Iterate(beta, w, b))
    # The gap verifies the columns. The rows are checked with β before its dual scaling.
    unscaled = replace(certificate, beta=to_feasible(problem.terms, beta))
    is_exact = certificate.gap <= MARGIN_TOLERANCE and is_optimal(problem, unscaled)
    return replace(certificate, exact=True) if is_exact else None
