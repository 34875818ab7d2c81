"""Adjustments of b and of the model's scale that lower the objective or select among equal optima.

It also has the closed-form solutions of trivial problems. Each returned certificate is for the changed model.
"""

from dataclasses import replace

import numpy as np

from svmsolve.certificate.bounds import (
    ZERO_WEIGHTS_TOLERANCE,
    Certificate,
    KernelProducts,
    add_loss_rounding,
    compute_certificate,
    compute_primal,
    compute_residuals,
    has_zero_weights,
)
from svmsolve.certificate.feasibility import SUM_TOLERANCE, build_sparse_feasible_beta
from svmsolve.certificate.kkt import compute_free_mask, compute_max_violation
from svmsolve.certificate.objectives import compute_min_margin
from svmsolve.certificate.rounding import SCORE_ROUNDING, compute_margin_tolerance, estimate_score_rounding
from svmsolve.compute.arrays import EPSILON, Floats
from svmsolve.compute.jit import compiled
from svmsolve.problem.losses import compute_loss_slope
from svmsolve.problem.problem import Iterate, Problem
from svmsolve.problem.qp_terms import QPTerms

PREDICTION_ERROR_FACTOR = 30  # times a score's rounding error; prediction computes kernel values differently
MAX_INLIER_SHIFT_GAP = 1e-7  # the gap that a one-class model may add to keep its boundary rows inliers
MAX_BISECTION_STEPS = 2100  # sufficient for any float64 bracket


def postprocess_solution(problem: Problem, certificate: Certificate) -> Certificate:
    terms = problem.terms
    if terms.total:
        return _postprocess_one_class(problem, certificate)
    if terms.has_intercept and not terms.smoothing_width:
        b = choose_midpoint_intercept(terms, certificate.beta, certificate.products, certificate.b)
        certificate = certificate if b == certificate.b else _replace_intercept(problem, certificate, b)
    return _remove_slack(problem, certificate)


def compute_hinge_intercept(terms: QPTerms, beta: Floats, products: Floats) -> float:
    """The optimal b for a hinge model with these `products`."""
    return choose_midpoint_intercept(
        terms, beta, products, optimize_intercept(terms, terms.target - products)
    )


def choose_midpoint_intercept(terms: QPTerms, beta: Floats, products: Floats, b: float) -> float:
    """Without a free row, an interval of b is optimal for the hinge. All solvers return its midpoint."""
    if compute_free_mask(terms, beta).any():
        return b
    _, middle = compute_max_violation(terms, beta, terms.target - products)
    old_primal = compute_primal(terms, products, 0.0, b)
    new_primal = compute_primal(terms, products, 0.0, middle)
    rounding = SCORE_ROUNDING * (abs(old_primal) + abs(beta) @ abs(products))
    return middle if new_primal <= old_primal + rounding else b


def _postprocess_one_class(problem: Problem, certificate: Certificate) -> Certificate:
    """Choose b so that at most a fraction ν are outliers, even after rounding at the boundary."""
    if can_have_zero_weights(problem) and has_zero_weights(problem, certificate, ZERO_WEIGHTS_TOLERANCE):
        w = None if certificate.w is None else np.zeros(len(certificate.w))
        return Certificate(certificate.beta, w, 0.0, np.zeros(problem.n), 0.0, 0.0, 0.0, degenerate=True)
    terms = problem.terms
    b = compute_hinge_intercept(terms, certificate.beta, certificate.products)
    tolerance = compute_margin_tolerance(problem, certificate.point)
    deficit = -b - float(certificate.products[certificate.beta < terms.upper_bound].min(initial=np.inf))
    if 0 < deficit < tolerance / 4:  # the solution is exact, and those rows are on the boundary
        b += deficit
    max_shift = MAX_INLIER_SHIFT_GAP * abs(certificate.norm_squared) / 2 / terms.total
    b += min(
        PREDICTION_ERROR_FACTOR * estimate_score_rounding(problem, certificate.point),
        tolerance / 2,
        max_shift,
    )
    return _replace_intercept(problem, certificate, b)


def can_have_zero_weights(problem: Problem) -> bool:
    """Whether one-class rows could surround the origin. Positive kernel values rule that out."""
    return problem.is_one_class and not problem.data.kernel.is_distance_based


def _remove_slack(problem: Problem, certificate: Certificate) -> Certificate:
    """Scale the model up to remove slack that is only rounding error, which a huge C would magnify."""
    terms = problem.terms
    margin = compute_min_margin(terms, compute_residuals(terms, certificate.products, certificate.b))
    if not margin > 0:
        return certificate
    margin -= estimate_score_rounding(problem, certificate.point)
    if not 0 < margin < 1 or not 0 < certificate.norm_squared / 2 / margin**2 < certificate.primal:
        return certificate
    scaled = _scale_model(problem, certificate, 1 / margin)
    is_feasible = ((scaled.beta >= terms.lower_bound) & (scaled.beta <= terms.upper_bound)).all()
    return scaled if is_feasible and scaled.gap < certificate.gap else certificate


def optimize_scale(problem: Problem, certificate: Certificate) -> Certificate:
    """For an unconverged solve: the best scaling of the model by 2⁻ᵏ, each with its optimal b.

    Far from the optimum, a dual method's scores are often much too large, but already well ordered.
    """
    terms = problem.terms
    if problem.is_hard_margin or terms.total:
        return certificate
    best_factor = 1.0
    best_primal = certificate.primal
    best_b = certificate.b
    factor = 1.0
    while factor > EPSILON:
        products = factor * certificate.products
        b = optimize_intercept(terms, terms.target - products)
        primal = compute_primal(terms, products, factor**2 * certificate.norm_squared, b)
        if primal < best_primal:
            best_factor, best_primal, best_b = factor, primal, b
        elif factor < 1:  # the objective is convex in the factor
            break
        factor /= 2
    return _replace_intercept(problem, _scale_model(problem, certificate, best_factor), best_b)


def fit_constant_model(problem: Problem) -> Certificate:
    """The best model with w = 0. If β = 0 is infeasible, a model with few support vectors."""
    if problem.is_one_class:
        return postprocess_solution(
            problem,
            compute_certificate(
                problem, problem.build_iterate(build_sparse_feasible_beta(problem.terms), 0.0)
            ),
        )
    b = 0.0 if problem.is_hard_margin else optimize_intercept(problem.terms, problem.terms.target)
    return compute_certificate(problem, problem.build_iterate(np.zeros(problem.n), b))


def solve_trivial_problem(problem: Problem) -> Certificate | None:
    """The closed-form solution, if there is one. Iterative solvers converge slowly on these problems."""
    if problem.is_regression:
        return _solve_constant_regression(problem)
    terms = problem.terms
    # At ν = 1 only one β is feasible.
    if terms.total and terms.total >= (1 - SUM_TOLERANCE) * terms.upper_bound.sum():
        return replace(
            postprocess_solution(
                problem, compute_certificate(problem, problem.build_iterate(terms.upper_bound, 0.0))
            ),
            exact=True,
        )
    return None


def _solve_constant_regression(problem: Problem) -> Certificate | None:
    """If the tube can contain every target, w = 0 and b is the midpoint of their range."""
    terms = problem.terms
    targets = (
        terms.target if len(problem.weighted_indices) == problem.n else terms.target[problem.weighted_indices]
    )
    min_target = float(targets.min())
    max_target = float(targets.max())
    b = (min_target + max_target) / 2 if terms.has_intercept else 0.0
    if max(max_target - b, b - min_target) > terms.epsilon:
        return None
    certificate = compute_certificate(problem, problem.build_iterate(np.zeros(problem.n), b))
    return replace(certificate, exact=True, margin_parameter=0.0 if problem.has_nu else None)


def _scale_model(problem: Problem, certificate: Certificate, factor: float) -> Certificate:
    beta, w, b = certificate.point
    if w is not None:
        return compute_certificate(problem, Iterate(beta, factor * w, factor * b))
    cached_products = KernelProducts(factor * beta, factor * certificate.products)
    return compute_certificate(problem, Iterate(cached_products.beta, None, factor * b), cached_products)


def _replace_intercept(problem: Problem, certificate: Certificate, b: float) -> Certificate:
    primal = compute_primal(problem.terms, certificate.products, certificate.norm_squared, b)
    return add_loss_rounding(problem.data, problem.terms, replace(certificate, b=b, primal=primal))


def optimize_intercept(terms: QPTerms, residuals: Floats) -> float:
    """The shift of all scores that minimizes the objective, by bisection on its derivative."""
    if not terms.has_intercept:
        return 0.0
    padding = terms.epsilon + terms.smoothing_width
    return _bisect_intercept(
        terms, residuals, float(residuals.min()) - padding, float(residuals.max()) + padding
    )


@compiled
def _bisect_intercept(terms: QPTerms, residuals: Floats, lower: float, upper: float) -> float:
    for _ in range(MAX_BISECTION_STEPS):
        if not upper - lower > EPSILON * (1 + abs(lower) + abs(upper)):
            break
        middle = (lower + upper) / 2
        descent_rate = -terms.total  # the negative derivative with respect to b
        for i in range(len(residuals)):
            descent_rate += compute_loss_slope(terms, i, residuals[i] - middle)
        if descent_rate > 0:
            lower = middle
        elif descent_rate < 0:
            upper = middle
        else:
            return middle
    return (lower + upper) / 2
