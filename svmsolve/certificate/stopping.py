"""The stopping criterion that every executor compares with `tol`.

The relative gap divides primal − dual by the primal objective. An extreme target or a rare class makes that
objective mostly a constant, which no model can change, and a poor model then has a small relative gap. So the
absolute gap must also be small relative to the part of the objective that depends on the scores f:

    stopping_gap = (primal − dual) / min(|primal|, SPREAD_FACTOR · Σ |β_i| |f_i − f̄|)

f̄ is the mean score, weighted by |β|. docs/maths.md has the derivation and the floor.
"""

import math
from typing import NamedTuple

from svmsolve.certificate.bounds import Certificate, compute_residuals
from svmsolve.certificate.objectives import (
    ObjectiveBounds,
    compute_dual_objective,
    compute_min_margin,
    compute_primal_objective,
    compute_relative_gap,
    compute_separable_dual,
    compute_total_loss,
)
from svmsolve.compute.arrays import Floats
from svmsolve.compute.jit import compiled, jitable
from svmsolve.problem.losses import clip, compute_conjugate, compute_row_loss
from svmsolve.problem.problem import Problem
from svmsolve.problem.qp_terms import QPTerms

SPREAD_FACTOR = 10.0  # the primal is then the smaller denominator on ordinary data
GAP_FLOOR = 1e-9  # times Σ|β|. A smaller absolute gap always suffices, since the spread is 0 if w = 0
OBJECTIVE_ROUNDING = 1e-12  # times |primal|. The rounding error of primal − dual is less than this
MAX_RESIDUAL = 1e4  # beyond the tube, in units of the scores; see `compute_row_gap`


class ScoreSpread(NamedTuple):
    deviation_sum: float  # Σ |β_i| |f_i − f̄|
    beta_sum: float  # Σ |β_i|


@compiled
def compute_score_spread(terms: QPTerms, beta: Floats, residuals: Floats) -> ScoreSpread:
    beta_sum = 0.0
    score_sum = 0.0
    for i in range(len(beta)):
        beta_sum += abs(beta[i])
        score_sum += abs(beta[i]) * (terms.target[i] - residuals[i])
    mean_score = score_sum / beta_sum if beta_sum > 0 else 0.0
    deviation_sum = 0.0
    for i in range(len(beta)):
        deviation_sum += abs(beta[i] * (terms.target[i] - residuals[i] - mean_score))
    return ScoreSpread(deviation_sum, beta_sum)


@compiled
def compute_row_gap(terms: QPTerms, beta: Floats, residuals: Floats) -> float:
    """The rows' part of primal − dual, as a sum of Fenchel-Young gaps L_i(u_i) + L_i*(β_i) − β_i u_i.

    Each term is 0 at the optimum, however large the row's loss. A loss with a bounded slope is linear far
    from the tube, so its residual is clipped there. An extreme target then cannot magnify the rounding in β.
    """
    max_residual = MAX_RESIDUAL + terms.epsilon + terms.smoothing_width
    total = 0.0
    for i in range(len(beta)):
        limit = max_residual if terms.upper_bound[i] - terms.lower_bound[i] < math.inf else math.inf
        residual = clip(residuals[i], -limit, limit)
        total += (
            compute_row_loss(terms, i, residual) + compute_conjugate(terms, i, beta[i]) - beta[i] * residual
        )
    return total


@jitable
def scale_gap(primal: float, dual: float, summed_gap: float, spread: ScoreSpread) -> float:
    """The stopping gap. `summed_gap` is primal − dual summed by row, so that large losses cancel."""
    gap = compute_relative_gap(primal, dual)
    scale = SPREAD_FACTOR * spread.deviation_sum
    absolute_gap = min(summed_gap, primal - dual + OBJECTIVE_ROUNDING * primal)
    excess = absolute_gap - GAP_FLOOR * spread.beta_sum
    return max(gap, excess / max(scale, excess)) if scale < primal and excess > 0 else gap


@compiled
def compute_stopping_gap(
    terms: QPTerms, beta: Floats, residuals: Floats, primal: float, dual: float, stationarity_gap: float
) -> float:
    """`stationarity_gap` is the penalty's part of primal − dual: ½‖w − Σβx‖², or 0 for a kernel model.

    One-class and ν-SVC objectives are −½‖w‖² at the optimum. They have no constant, and are never scaled.
    """
    spread = compute_score_spread(terms, beta, residuals)
    if not SPREAD_FACTOR * spread.deviation_sum < primal:  # the usual case, which needs no further pass
        return compute_relative_gap(primal, dual)
    return scale_gap(primal, dual, stationarity_gap + compute_row_gap(terms, beta, residuals), spread)


def compute_bounds(problem: Problem, certificate: Certificate) -> ObjectiveBounds:
    """A certificate's objectives, with its stopping gap. An exact solution needs no scaling."""
    primal, dual = certificate.primal, certificate.dual
    if certificate.exact:
        return ObjectiveBounds(primal, dual)
    terms = problem.get_terms_at(certificate.margin_parameter)
    residuals = compute_residuals(terms, certificate.products, certificate.b)
    gap = compute_stopping_gap(terms, certificate.beta, residuals, primal, dual, certificate.stationarity_gap)
    return ObjectiveBounds(primal, dual, gap)


def build_estimate(
    terms: QPTerms, beta: Floats, residuals: Floats, primal: float, dual: float
) -> ObjectiveBounds:
    """A solver's own objectives, with their stopping gap.

    β may be infeasible, so a dual above the primal gives the same gap as one equally far below it.
    """
    dual = min(dual, 2 * primal - dual)
    return ObjectiveBounds(primal, dual, compute_stopping_gap(terms, beta, residuals, primal, dual, 0.0))


def estimate_bounds(
    terms: QPTerms, beta: Floats, residuals: Floats, b: float, norm_squared: float, dual_norm_squared: float
) -> ObjectiveBounds:
    """Estimate the objectives from a solver's own ‖w‖² and βᵀKβ. This only decides when to certify."""
    primal = compute_primal_objective(terms, compute_total_loss(terms, residuals), norm_squared, b)
    margin = compute_min_margin(terms, residuals)
    if 0 < margin < 1:
        primal = min(primal, norm_squared / 2 / margin**2)
    dual = compute_dual_objective(compute_separable_dual(terms, beta), dual_norm_squared)
    return build_estimate(terms, beta, residuals, primal, dual)
