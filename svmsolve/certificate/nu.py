"""Feasibility, KKT conditions and certification for the ν problems of problem/nu.py.

The functions that take `scratch`, three vectors as long as β, run in both Python and compiled code.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from svmsolve.certificate.bounds import (
    Certificate,
    KernelProducts,
    add_loss_rounding,
    compute_certificate,
    compute_residuals,
)
from svmsolve.certificate.feasibility import (
    SUM_ROUNDING,
    SUM_TOLERANCE,
    clip_to_box,
    make_feasible,
    to_feasible,
)
from svmsolve.certificate.kkt import compute_max_violation
from svmsolve.certificate.objectives import (
    ObjectiveBounds,
    compute_dual_objective,
    compute_nu_primal,
    compute_separable_dual,
)
from svmsolve.certificate.postprocessing import compute_hinge_intercept
from svmsolve.certificate.rounding import estimate_score_rounding
from svmsolve.certificate.stopping import compute_stopping_gap
from svmsolve.compute.arrays import Floats
from svmsolve.compute.jit import compiled, inlined, jitable
from svmsolve.compute.linalg import compute_l1_norm
from svmsolve.problem.nu import compute_margin_parameter
from svmsolve.problem.problem import Iterate, Problem
from svmsolve.problem.qp_terms import QPTerms

SCRATCH_VECTOR_COUNT = 3


class Side(NamedTuple):
    terms: QPTerms
    beta: Floats


@inlined
def _extract_side(terms: QPTerms, beta: Floats, sign: float, nu_bound: float, scratch: Floats) -> Side:
    """The β with this `sign`, as a separate problem. Rows of the other side get the box [0, 0]."""
    n = len(beta)
    lower_bound = scratch[0, :n]
    upper_bound = scratch[1, :n]
    side_beta = scratch[2, :n]
    for i in range(n):
        is_on_side = sign * beta[i] >= 0
        lower_bound[i] = terms.lower_bound[i] if is_on_side & (sign < 0) else 0.0
        upper_bound[i] = terms.upper_bound[i] if is_on_side & (sign > 0) else 0.0
        side_beta[i] = beta[i] if is_on_side else 0.0
    total = (terms.total + sign * nu_bound) / 2
    return Side(
        QPTerms(terms.target, lower_bound, upper_bound, terms.cost, 0.0, None, 0.0, total, True), side_beta
    )


@compiled
def make_sides_feasible(terms: QPTerms, nu_bound: float, beta: Floats, scratch: Floats) -> bool:
    """Make β feasible, with half of `nu_bound` on each side. Returns False if a side's box is too small."""
    clip_to_box(terms, beta)
    for sign in (1.0, -1.0):
        side = _extract_side(terms, beta, sign, nu_bound, scratch)
        make_feasible(side.terms, side.beta)
        for i in range(len(beta)):
            beta[i] = side.beta[i] if sign * beta[i] >= 0 else beta[i]
    make_feasible(terms, beta)
    return abs(compute_l1_norm(beta) - nu_bound) <= SUM_ROUNDING * nu_bound


@compiled
def compute_side_violation(
    terms: QPTerms, beta: Floats, gradient: Floats, sign: float, scratch: Floats
) -> tuple[float, float]:
    """The maximal violation among the β with this `sign`, and that side's multiplier."""
    side = _extract_side(terms, beta, sign, 0.0, scratch)
    return compute_max_violation(side.terms, side.beta, gradient)


@compiled
def compute_nu_violation(
    terms: QPTerms, beta: Floats, gradient: Floats, scratch: Floats
) -> tuple[float, float, float]:
    """The maximal violation on either side, and the b and ε of their multipliers. For ν-SVC, ε is −ρ."""
    upper = compute_side_violation(terms, beta, gradient, 1.0, scratch)
    return combine_sides(upper, compute_side_violation(terms, beta, gradient, -1.0, scratch))


@jitable
def combine_sides(upper: tuple[float, float], lower: tuple[float, float]) -> tuple[float, float, float]:
    """The result of `compute_nu_violation`, from each side's violation and multiplier."""
    return max(upper[0], lower[0]), (upper[1] + lower[1]) / 2, (upper[1] - lower[1]) / 2


def to_feasible_sides(problem: Problem, beta: Floats) -> Floats:
    """A copy of `beta` in which each side sums to its total, as far as its bounds allow."""
    result = np.array(beta, np.float64)
    make_sides_feasible(problem.terms, problem.nu_bound, result, np.empty((SCRATCH_VECTOR_COUNT, problem.n)))
    return result


def to_nu_feasible(problem: Problem, beta: Floats) -> Floats:
    """A feasible copy of `beta`, close to it. ν-SVR allows Σ|β| to be below its bound."""
    if problem.is_regression:
        beta = to_feasible(problem.terms, beta)
        if abs(beta).sum() <= (1 + SUM_TOLERANCE) * problem.nu_bound:
            return beta
    return to_feasible_sides(problem, beta)


def certify_nu(
    problem: Problem, point: Iterate, cached_products: KernelProducts | None = None
) -> Certificate:
    """Make β feasible, optimize b and the margin parameter, and compute both objectives."""
    beta = to_nu_feasible(problem, point.beta)
    certificate = compute_certificate(problem, Iterate(beta, point.w, 0.0), cached_products)
    upper, lower = (
        compute_hinge_intercept(side, np.clip(beta, side.lower_bound, side.upper_bound), certificate.products)
        for side in problem.sides
    )
    b = (upper + lower) / 2
    margin_parameter = compute_margin_parameter(problem.nu_constraint, upper, lower)
    if problem.is_regression:
        margin_parameter = (
            margin_parameter
            if margin_parameter > estimate_score_rounding(problem, Iterate(beta, point.w, b))
            else 0.0
        )
    elif not margin_parameter > 0:  # no margin yet; any ρ gives a bound, but scores are divided by it
        margin_parameter = float(np.ptp(certificate.products)) or 1.0
    terms = problem.get_terms_at(margin_parameter)
    residuals = compute_residuals(terms, certificate.products, b)
    primal = compute_nu_primal(
        problem.nu_constraint, terms, residuals, certificate.norm_squared, b, margin_parameter, 1.0
    )
    primal = math.inf if math.isnan(primal) else primal
    return add_loss_rounding(
        problem.data, terms, replace(certificate, b=b, margin_parameter=margin_parameter, primal=primal)
    )


def estimate_nu_bounds(
    problem: Problem, beta: Floats, residuals: Floats, margin_parameter: float, norm_squared: float
) -> ObjectiveBounds:
    """Estimate the objectives from a solver's own values. `residuals` are those of `problem.terms`."""
    terms = problem.get_terms_at(margin_parameter)
    residuals = residuals + (terms.target - problem.terms.target)
    primal = compute_nu_primal(
        problem.nu_constraint, terms, residuals, norm_squared, 0.0, margin_parameter, 1.0
    )
    dual = compute_dual_objective(compute_separable_dual(problem.terms, beta), norm_squared)
    return ObjectiveBounds(primal, dual, compute_stopping_gap(terms, beta, residuals, primal, dual, 0.0))


def rescale_nu_certificate(problem: Problem, certificate: Certificate) -> Certificate:
    """Rescale the solution to the equivalent C-SVC or ε-SVR. The objectives remain the ν problem's."""
    assert certificate.margin_parameter is not None
    factor = problem.compute_scale_factor(certificate.margin_parameter)
    return replace(
        certificate,
        beta=factor * certificate.beta,
        w=None if certificate.w is None else factor * certificate.w,
        b=factor * certificate.b,
        products=factor * certificate.products,
        norm_squared=factor**2 * certificate.norm_squared,
    )
