"""Smoothing that converges to the true hinge: the augmented Lagrangian method (Rockafellar, 1976).

Fix a proximal center β and a step σ_i = penalty_parameter × C_i, and minimize ½‖w‖² + Σψ_i(u_i) + s·b over
the model, where u_i is row i's residual and ψ_i is the smooth function with slope

    β̂_i = clip(soft(β_i + σ_i u_i, σ_i ε) / (1 + σ_i r_i), lower_bound_i, upper_bound_i).

soft(v, e) is soft thresholding by e, and the other symbols are those of the problem's terms. That subproblem
is one outer iteration. Then β̂ becomes the proximal center, and the penalty parameter increases. Each outer
iteration is a proximal step on the dual, so β converges to the QP's solution for any penalty parameter. A
larger one only needs fewer outer iterations.

ψ is the problem's own loss, with its curved piece widened by 1/penalty_parameter and shifted by β_i/σ_i. A
row is *curved* while its residual lies on that piece. For the hinge with β = 0 and a penalty parameter of 1,
ψ is C_i times Rennie's Smooth Hinge (Smooth Hinge Classification, 2005).
"""

from typing import NamedTuple, Protocol

import numpy as np

from svmsolve.certificate.objectives import compute_total_loss
from svmsolve.compute.arrays import Floats
from svmsolve.compute.jit import compiled, jitable, jitable_method
from svmsolve.problem.losses import compute_loss_derivatives
from svmsolve.problem.qp_terms import QPTerms

LINE_SEARCH_TOLERANCE = 0.01  # it ends when the slope has fallen to this fraction of its initial value
MAX_LINE_SEARCH_STEPS = 80  # enough to find the step's order of magnitude, and bisect to machine precision


class Direction(NamedTuple):
    """What the line search needs to know about a search direction."""

    score_change: Floats  # for a step of 1
    slope: float  # of the objective, at a step of 0
    curvature: float  # of the penalty ½‖w‖²
    weight_change: Floats | None = None  # for a step of 1; only under an L1 penalty


class LineFunction(Protocol):
    def compute_derivatives(self, step: float) -> tuple[float, float]:
        """Return the increase in slope from 0 to `step`, and the curvature at `step`."""


@jitable_method
def compute_derivatives(self: LineFunction, step: float) -> tuple[float, float]:
    return self.compute_derivatives(step)


class LossLine(NamedTuple):
    """Σψ along a direction."""

    terms: QPTerms
    shift: Floats
    beta: Floats  # at a step of 0
    residuals: Floats  # likewise
    score_change: Floats

    def compute_derivatives(self, step: float) -> tuple[float, float]:
        return _compute_line_derivatives(self, step)


class LossDerivatives(NamedTuple):
    """Each row's ψ′ and ψ″, and their changes in the last update."""

    beta: Floats
    curvature: Floats
    beta_change: Floats
    curvature_change: Floats


class SmoothedLoss:
    """ψ for one outer iteration, with its derivatives at the residuals last passed to `set_residuals`."""

    def __init__(self, terms: QPTerms, proximal_center: Floats, penalty_parameter: float) -> None:
        n = len(proximal_center)
        self.proximal_center = proximal_center
        if terms.power is None:
            self.terms = terms._replace(smoothing_width=terms.smoothing_width + 1 / penalty_parameter)
            self.shift = _compute_shifts(proximal_center, terms.cost, penalty_parameter)
        else:  # a power has no closed-form proximal step, so use continuation in C, and then in the width
            width = max(terms.smoothing_width, min(1.0, 1 / penalty_parameter))
            self.terms = terms.scale_costs(min(penalty_parameter, 1.0))._replace(smoothing_width=width)
            self.shift = np.zeros(n)
        self.beta = np.zeros(n)  # ψ′, which is β̂
        self.curvature = np.zeros(n)  # ψ″
        self.beta_change = np.empty(n)  # in the last update
        self.curvature_change = np.empty(n)
        self.curved_count = 0
        self.switched_count = 0  # rows that the last update moved to another piece of ψ

    @property
    def mean_curvature(self) -> float:
        """The curvature of a typical curved row."""
        return float(self.terms.cost.mean()) / self.terms.smoothing_width

    def set_residuals(self, residuals: Floats) -> float:
        """Update the derivatives. Return the outer iteration's progress on the dual, Σ(β̂ − β)²(1/σ + r)."""
        derivatives = LossDerivatives(self.beta, self.curvature, self.beta_change, self.curvature_change)
        self.curved_count, self.switched_count, progress = update_derivatives(
            self.terms, self.shift, self.proximal_center, residuals, derivatives
        )
        return progress

    def search_line(self, residuals: Floats, direction: Direction) -> tuple[float, float]:
        """Move `residuals` to the minimum along `direction`. Return the step, and their mean |change|."""
        return _search_line(
            self.build_line(residuals, direction.score_change), direction.slope, direction.curvature
        )

    def compute_value(self, residuals: Floats) -> float:
        """Return Σψ, up to a constant."""
        return compute_total_loss(self.terms, residuals + self.shift)

    def build_line(self, residuals: Floats, score_change: Floats) -> LossLine:
        return LossLine(self.terms, self.shift, self.beta, residuals, score_change)


def _compute_shifts(proximal_center: Floats, cost: Floats, penalty_parameter: float) -> Floats:
    """Return β_i/σ_i, or 0 for a row whose cost is 0."""
    shift = proximal_center / (cost + np.finfo(np.float64).tiny)
    shift /= penalty_parameter
    return shift


@compiled
def update_derivatives(
    terms: QPTerms, shift: Floats, proximal_center: Floats, residuals: Floats, derivatives: LossDerivatives
) -> tuple[int, int, float]:
    curved_count = 0
    switched_count = 0
    progress = 0.0
    for i in range(len(residuals)):
        beta, curvature = compute_loss_derivatives(terms, i, residuals[i] + shift[i])
        beta_change = beta - derivatives.beta[i]
        curvature_change = curvature - derivatives.curvature[i]
        derivatives.beta[i] = beta
        derivatives.curvature[i] = curvature
        derivatives.beta_change[i] = beta_change
        derivatives.curvature_change[i] = curvature_change
        curved_count += curvature != 0
        # The second case is a row that skipped the curved piece, from one linear piece to the other.
        switched_count += (curvature_change != 0) | ((curvature == 0) & (beta_change != 0))
        progress += (beta - proximal_center[i]) ** 2 / (terms.cost[i] + 1e-300)
    return curved_count, switched_count, progress * terms.smoothing_width


@compiled
def _compute_line_derivatives(line: LossLine, step: float) -> tuple[float, float]:
    terms, shift, beta, residuals, score_change = line
    slope = 0.0
    curvature = 0.0
    for i in range(len(residuals)):
        change = score_change[i]
        new_beta, row_curvature = compute_loss_derivatives(terms, i, residuals[i] - step * change + shift[i])
        slope += (beta[i] - new_beta) * change
        curvature += row_curvature * change * change
    return slope, curvature


@jitable
def find_step_length(line: LineFunction, initial_slope: float, penalty_curvature: float) -> float:
    """Minimize along `line`, by Newton's method on the objective's slope, safeguarded by a bracket."""
    min_step = 0.0
    max_step = np.inf
    step = 1.0
    backtrack_factor = 0.5
    for _ in range(MAX_LINE_SEARCH_STEPS):
        slope, curvature = compute_derivatives(line, step)
        slope += initial_slope + step * penalty_curvature
        curvature += penalty_curvature
        if not abs(slope) > -LINE_SEARCH_TOLERANCE * initial_slope:
            break
        if slope > 0:
            max_step = step
        else:
            min_step = step
        newton_step = step - slope / curvature if curvature > 0 else np.inf
        if min_step < newton_step < max_step:
            step = newton_step
        elif max_step == np.inf:
            step *= 2
        elif min_step == 0:  # a huge column can make the step too long by many orders of magnitude
            step = backtrack_factor * max_step
            backtrack_factor *= backtrack_factor
        else:
            step = np.sqrt(min_step) * np.sqrt(max_step)
    return step


@compiled
def _search_line(line: LossLine, initial_slope: float, penalty_curvature: float) -> tuple[float, float]:
    step = find_step_length(line, initial_slope, penalty_curvature)
    residuals = line.residuals
    score_change = line.score_change
    total_change = 0.0
    for i in range(len(residuals)):
        residuals[i] -= step * score_change[i]
        total_change += abs(step * score_change[i])
    return step, total_change / len(residuals)
