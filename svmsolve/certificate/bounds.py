"""The certificate: both objectives in float64, computed from the data and the returned solution.

It is stateless, and never uses a solver's status, objective or kernel values. It can also prove that the
classes are not separable. The compiled executor evaluates the same objectives on its own float64 Kβ.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from svmsolve.certificate.feasibility import to_feasible
from svmsolve.certificate.objectives import (
    KERNEL_ROUNDING,
    bound_loss_rounding,
    bound_norm_rounding,
    compute_dual_objective,
    compute_min_margin,
    compute_primal_objective,
    compute_relative_gap,
    compute_separable_dual,
    compute_stationarity_gap,
    compute_total_loss,
    estimate_kernel_rounding,
    estimate_kernel_score_error,
    fill_residuals,
    is_norm_rounding_negligible,
)
from svmsolve.compute.arrays import Floats
from svmsolve.compute.kernel.gram import Gram
from svmsolve.errors import NotSeparableError
from svmsolve.problem.data import LinearData, PreparedData
from svmsolve.problem.problem import Iterate, Problem
from svmsolve.problem.qp_terms import QPTerms

NEGLIGIBLE_NORM_FRACTION = 1e-12  # of ‖w‖², which is at most twice the magnitude of the objective
MAX_CANCELLATION = 16.0  # ratio of cached to updated products, above which they are recomputed
# The relative distance below which the classes' convex hulls are considered to intersect. A kernel gives
# only squared distances, and so half the digits.
LINEAR_HULL_TOLERANCE = 1e-11
KERNEL_HULL_TOLERANCE = 1e-7
# For the one-class SVM and ν-SVC, with any kernel. Their objective, −½‖w‖², is then 0 to 14 digits.
ZERO_WEIGHTS_TOLERANCE = 1e-7
STALLED_ZERO_WEIGHTS_TOLERANCE = 1e-4  # the same, if the solve has stalled without finding a margin


class KernelProducts(NamedTuple):
    """β and its Kβ in float64, from which Kβ for a nearby β is a cheap update."""

    beta: Floats
    products: Floats


class DualWeights(NamedTuple):
    """β and its Σβx over the centered rows."""

    beta: Floats
    values: Floats


@dataclass(frozen=True, eq=False)
class Certificate:
    """A model, a feasible β, and their objectives."""

    beta: Floats
    w: Floats | None
    b: float
    products: Floats  # each row's w·φ(x), without b, which would absorb it at a tiny C
    norm_squared: float  # ‖w‖²
    primal: float
    dual: float
    exact: bool = False  # whether every row satisfies the KKT conditions, up to rounding
    degenerate: bool = False  # whether many rows of both classes, or all one-class rows, have equal scores
    tie_width: float = 0.0  # how far tie-breaking may have moved those rows off the margin
    margin_parameter: float | None = None  # ε or ρ, for a ν problem
    cached_weights: DualWeights | None = None  # for a linear model, at the β of the objectives
    stationarity_gap: float = 0.0  # the penalty's part of primal − dual; it is 0 if w = Σβφ(x)

    @property
    def gap(self) -> float:
        return compute_relative_gap(self.primal, self.dual)

    @property
    def point(self) -> Iterate:
        return Iterate(self.beta, self.w, self.b)

    @property
    def scores(self) -> Floats:
        return self.products + self.b

    @property
    def cached_products(self) -> KernelProducts | None:
        """None for a linear model, whose products come from w and not from β."""
        return KernelProducts(self.beta, self.products) if self.w is None else None


def certify_iterate(
    problem: Problem, point: Iterate, cached_products: KernelProducts | None = None
) -> Certificate:
    """Make β feasible, and compute both objectives. By weak duality the optimum lies between them."""
    return compute_certificate(
        problem, point._replace(beta=to_feasible(problem.terms, point.beta)), cached_products
    )


def compute_certificate(
    problem: Problem, point: Iterate, cached_products: KernelProducts | None = None
) -> Certificate:
    """Compute both objectives at `point`, without making β feasible."""
    beta, w, _ = point
    if w is not None:
        return compute_linear_certificate(problem, point, problem.linear.rows.dot(w))
    products = compute_kernel_products(problem.data.gram, beta, cached_products)
    norm_squared = float(beta @ products)
    dual_norm_squared = norm_squared + 2 * _estimate_dual_rounding(problem.data, beta, norm_squared)
    certificate = _build_certificate(problem.terms, point, products, norm_squared, dual_norm_squared, None)
    return add_loss_rounding(problem.data, problem.terms, certificate)


def compute_linear_certificate(problem: Problem, point: Iterate, products: Floats) -> Certificate:
    """`compute_certificate` for a linear model, given the float64 `products` x·w of the uncentered rows."""
    assert point.w is not None
    cached_weights = DualWeights(point.beta, problem.linear.compute_dual_weights(point.beta))
    dual_norm_squared = _bound_dual_norm_squared(problem.linear, cached_weights)
    return _build_certificate(
        problem.terms, point, products, float(point.w @ point.w), dual_norm_squared, cached_weights
    )


def _build_certificate(
    terms: QPTerms,
    point: Iterate,
    products: Floats,
    norm_squared: float,
    dual_norm_squared: float,
    cached_weights: DualWeights | None,
) -> Certificate:
    beta, w, b = point
    primal = compute_primal(terms, products, norm_squared, b)
    dual = compute_dual_objective(compute_separable_dual(terms, beta), dual_norm_squared)
    stationarity_gap = (
        0.0 if cached_weights is None or w is None else compute_stationarity_gap(w, cached_weights.values)
    )
    return Certificate(
        beta,
        w,
        float(b),
        products,
        norm_squared,
        primal,
        dual,
        cached_weights=cached_weights,
        stationarity_gap=stationarity_gap,
    )


def get_dual_weights(problem: Problem, certificate: Certificate) -> Floats:
    """Σβx for a linear model. It takes a pass over the data only if the cached value is for another β."""
    cached_weights = certificate.cached_weights
    if cached_weights is not None and cached_weights.beta is certificate.beta:
        return cached_weights.values
    return problem.linear.compute_dual_weights(certificate.beta)


def _bound_dual_norm_squared(data: LinearData, cached_weights: DualWeights) -> float:
    """An upper bound on ‖Σβx‖²."""
    beta, dual_weights = cached_weights
    if is_norm_rounding_negligible(beta, data.kernel_scale):
        return float(dual_weights @ dual_weights)
    rows, scratch = np.arange(len(beta)), np.empty(len(dual_weights))
    return float(dual_weights @ dual_weights) + bound_norm_rounding(
        data.centered.data, rows, beta, dual_weights, data.kernel_scale, scratch
    )


def _estimate_dual_rounding(data: PreparedData, beta: Floats, norm_squared: float) -> float:
    """`estimate_kernel_rounding`, or 0 if it is too small to justify computing the diagonal."""
    if KERNEL_ROUNDING * data.kernel_scale * (beta @ beta) <= NEGLIGIBLE_NORM_FRACTION * norm_squared:
        return 0.0
    support = np.flatnonzero(beta)
    return estimate_kernel_rounding(beta[support], data.compute_diagonal(support))


def add_loss_rounding(data: PreparedData, terms: QPTerms, certificate: Certificate) -> Certificate:
    """Add `bound_loss_rounding` to a kernel model's primal, unless it is negligible."""
    if certificate.w is not None or certificate.primal == math.inf:
        return certificate
    beta = certificate.beta
    residuals = compute_residuals(terms, certificate.products, certificate.b)
    approximate_error = KERNEL_ROUNDING * data.kernel_scale * math.sqrt(beta @ beta)
    if (
        bound_loss_rounding(terms, residuals, approximate_error)
        <= NEGLIGIBLE_NORM_FRACTION * certificate.norm_squared
    ):
        return certificate
    support = np.flatnonzero(beta)
    error = estimate_kernel_score_error(beta[support], data.compute_diagonal(support))
    return replace(certificate, primal=certificate.primal + bound_loss_rounding(terms, residuals, error))


def compute_primal(terms: QPTerms, products: Floats, norm_squared: float, b: float) -> float:
    loss = compute_total_loss(terms, compute_residuals(terms, products, b))
    primal = float(compute_primal_objective(terms, loss, norm_squared, b))
    return math.inf if math.isnan(primal) else primal


def compute_residuals(terms: QPTerms, products: Floats, b: float) -> Floats:
    residuals = np.empty(len(products))
    fill_residuals(terms.target, products, float(b), residuals)
    return residuals


def compute_kernel_products(
    gram: Gram, beta: Floats, cached_products: KernelProducts | None = None
) -> Floats:
    """Kβ, as an update of `cached_products` if few coefficients differ."""
    all_rows = np.arange(len(beta))
    if cached_products is not None:
        change = beta - cached_products.beta
        # An update much larger than the result would leave a large rounding error. If the diagonal of K
        # varies widely, that shows only in the products.
        if np.count_nonzero(change) < np.count_nonzero(beta) and change @ change < 4 * (beta @ beta):
            products = cached_products.products + gram.multiply_symmetric(change, all_rows)
            if abs(cached_products.products).max() <= MAX_CANCELLATION * abs(products).max():
                return products
    return gram.multiply_symmetric(beta, all_rows)


def has_zero_weights(problem: Problem, certificate: Certificate, tolerance: float | None = None) -> bool:
    """Whether Σβφ(x) cancels to `tolerance` times the scale of its terms; by default, to rounding error.

    A hard margin or ν-SVC then has no solution, and the rows of a one-class SVM surround the origin.
    """
    alpha = abs(certificate.beta)
    alpha_sum = alpha.sum()
    if certificate.w is None:
        max_norm = (tolerance or KERNEL_HULL_TOLERANCE) * alpha_sum
        return bool(abs(certificate.norm_squared) <= max_norm**2 * problem.data.kernel_scale)
    term_scales = np.sqrt(problem.linear.centered.sum_column_squares(alpha)[:-1] * alpha_sum)
    if tolerance:  # a tiny β on a column's only nonzero row does not indicate a margin
        term_scales = np.maximum(term_scales, alpha_sum * problem.linear.column_scales)
    return bool(
        (
            abs(problem.linear.compute_dual_weights(certificate.beta))
            <= (tolerance or LINEAR_HULL_TOLERANCE) * term_scales
        ).all()
    )


def require_separable(problem: Problem, certificate: Certificate) -> None:
    """Σβφ(x) / Σ|β| connects the classes' convex hulls, so the margin is at most twice its norm."""
    terms = problem.terms
    residuals = compute_residuals(terms, certificate.products, certificate.b)
    if (
        certificate.beta.any()
        and compute_min_margin(terms, residuals) <= 0
        and has_zero_weights(problem, certificate)
    ):
        raise make_not_separable_error()


def make_not_separable_error(reason: str = "") -> NotSeparableError:
    return NotSeparableError(
        f"the classes are not separable{reason}, so C=inf has no solution; use a finite C"
    )
