"""Newton's method for a linear problem with a smooth loss, with one pass for each step.

Each block returns its part of the objective, the gradient and the Hessian at z = (w, b), for centered rows.
The loss's slopes are the dual's β. They sum to 0 only at the optimum, so the certificate scales down those of
the sign with the larger sum.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from svmsolve.certificate.bounds import Certificate
from svmsolve.certificate.objectives import (
    ObjectiveBounds,
    compute_dual_objective,
    compute_separable_dual,
    compute_stationarity_gap,
    compute_total_loss,
)
from svmsolve.certificate.rounding import compute_margin_tolerance
from svmsolve.certificate.stopping import OBJECTIVE_ROUNDING, ScoreSpread, compute_score_spread, scale_gap
from svmsolve.compute.arrays import Floats
from svmsolve.engine.aggregation.blocks import RowBlock
from svmsolve.engine.aggregation.reduction import PILOT_TOL, PassResult, derive_inner_settings
from svmsolve.engine.driver import SolveFunction
from svmsolve.problem.losses import compute_loss_slopes
from svmsolve.problem.problem import Problem
from svmsolve.solvers.protocol import Settings
from svmsolve.solvers.smooth_hinge.smoothing import LossDerivatives, update_derivatives

HESSIAN_RIDGE = 1e-14  # on a unit diagonal, for columns that are collinear in float64
STEP_REDUCTION_RANGE = (0.01, 0.9)  # the factor on a rejected step


class NewtonReport(NamedTuple):
    """Sums over a block's rows. A first axis of length 2 is for the positive and the negative β."""

    loss_sum: float
    gain_sums: Floats  # of the dual objective
    dual_weights: Floats  # Σβ(x − center, 1)
    hessian: Floats  # the upper triangle, without the penalty
    spread: Floats  # a `ScoreSpread` about each block's own mean

    @classmethod
    def from_reports(cls, reports: Sequence["NewtonReport"]) -> "NewtonReport":
        return cls._make(sum(values) for values in zip(*reports, strict=True))


@dataclass(frozen=True)
class NewtonPlan:
    center: Floats
    w: Floats
    b: float  # for the original rows
    zone_tolerance: float
    side_factors: tuple[float, float] = (1.0, 1.0)  # on the positive and the negative β, so that Σβ = 0

    def evaluate_block(self, block: RowBlock) -> tuple[NewtonReport, Floats, Floats]:
        """Return the report, and each row's β and score."""
        rows, terms = block
        scores = rows.dot(self.w, self.b)
        residuals = terms.target - scores
        zeros = np.zeros(rows.n)
        derivatives = LossDerivatives(*np.zeros((4, rows.n)))
        update_derivatives(terms, zeros, zeros, residuals, derivatives)
        beta = derivatives.beta
        sides = np.maximum(beta, 0), np.minimum(beta, 0)
        centered = rows.subtract_center(self.center)
        hessian = np.zeros((rows.d + 1, rows.d + 1))
        if rows.n:
            centered.add_outer_products(derivatives.curvature, 1.0, hessian)
        report = NewtonReport(
            compute_total_loss(terms, residuals),
            np.array([compute_separable_dual(terms, side) for side in sides]),
            np.array([centered.combine_rows(side) for side in sides]),
            hessian,
            np.array(compute_score_spread(terms, beta, residuals)),
        )
        return report, beta, scores

    def expand_beta(self, block: RowBlock) -> Floats:
        beta = compute_loss_slopes(block.terms, block.terms.target - block.rows.dot(self.w, self.b))
        return np.asarray(beta * np.where(beta > 0, *self.side_factors))


class _Line(NamedTuple):
    """The last accepted point, and the Newton direction from it."""

    z: Floats
    primal: float
    direction: Floats
    decrement: float  # minus the objective's slope along the direction, and also its curvature


class PassNewton:
    """Starts from the solution of a sample."""

    def __init__(self, sample: Problem, block_count: int, solve: SolveFunction, settings: Settings) -> None:
        inner = replace(derive_inner_settings(settings), tol=PILOT_TOL, should_polish=False)
        pilot, self._info = solve(sample, inner)
        assert pilot.w is not None
        self._block_count = block_count
        self._has_intercept = sample.terms.has_intercept
        self._min_curvature = sample.mean_cost / sample.terms.smoothing_width / sample.n
        self._z = np.append(pilot.w, sample.linear.to_centered_intercept(pilot.w, pilot.b))
        self._plan = NewtonPlan(
            sample.linear.centered.center, pilot.w, pilot.b, compute_margin_tolerance(sample, pilot.point)
        )
        self._line: _Line | None = None
        self._step = 1.0
        self.is_finished = False

    def create_plans(self) -> list[NewtonPlan]:
        w = self._z[:-1]
        self._plan = replace(self._plan, w=w, b=float(self._z[-1] - self._plan.center @ w))
        return [self._plan] * self._block_count

    def evaluate_reports(self, reports: Sequence[NewtonReport]) -> PassResult:
        """Certify the plan's model, and choose the next."""
        report = NewtonReport.from_reports(reports)
        result = self._certify_model(report)
        gradient = np.append(self._plan.w, 0.0) - report.dual_weights.sum(axis=0)
        primal = result.bounds.primal
        line = self._line
        if line is None or gradient @ line.direction <= 0 or primal <= (1 + OBJECTIVE_ROUNDING) * line.primal:
            direction = self._solve_newton_system(report.hessian, gradient)
            line = self._line = _Line(self._z, primal, direction, -float(gradient @ direction))
            self._step = 1.0
        else:
            self._step = _reduce_step(line, self._step, primal, float(gradient @ line.direction))
        next_z = line.z + self._step * line.direction
        self.is_finished = np.array_equal(next_z, line.z)
        self._z = next_z
        return result

    def _solve_newton_system(self, upper: Floats, gradient: Floats) -> Floats:
        size = len(gradient) - (not self._has_intercept)
        hessian = np.triu(upper) + np.triu(upper, 1).T + np.diag(np.append(np.ones(len(upper) - 1), 0.0))
        hessian[-1, -1] = hessian[-1, -1] or self._min_curvature
        scales = np.sqrt(hessian.diagonal()[:size])
        scaled = hessian[:size, :size] / np.outer(scales, scales) + HESSIAN_RIDGE * np.eye(size)
        direction = np.zeros(len(gradient))
        direction[:size] = -np.linalg.solve(scaled, gradient[:size] / scales) / scales
        return direction

    def _certify_model(self, report: NewtonReport) -> PassResult:
        """The dual's sum over rows is concave and 0 at β = 0, so scaling it with β gives a lower bound."""
        plan = self._plan
        sums = abs(report.dual_weights[:, -1])
        factors = np.ones(2)
        if self._has_intercept and sums.any():
            factors[sums.argmax()] = sums.min() / sums.max()
        dual_weights = factors @ report.dual_weights[:, :-1]
        norm_squared = float(plan.w @ plan.w)
        primal = norm_squared / 2 + report.loss_sum
        dual = compute_dual_objective(float(factors @ report.gain_sums), float(dual_weights @ dual_weights))
        summed_gap = compute_stationarity_gap(plan.w, dual_weights) + float(sums @ (1 - factors))
        bounds = ObjectiveBounds(
            primal, dual, scale_gap(primal, dual, summed_gap, ScoreSpread(*report.spread))
        )
        certificate = Certificate(np.empty(0), plan.w, plan.b, np.empty(0), norm_squared, primal, dual)
        plans = [replace(plan, side_factors=(factors[0], factors[1]))] * self._block_count
        return PassResult(certificate, replace(self._info, solver="newton", backend=None), plans, bounds)


def _reduce_step(line: _Line, step: float, primal: float, slope: float) -> float:
    """Minimize Newton's quadratic plus a second one that starts at a kink, fitted to the rejected point."""
    decrement = line.decrement
    slope_excess = slope + decrement * (1 - step)
    value_excess = primal - line.primal + decrement * step * (1 - step / 2)
    width = min(step, 2 * value_excess / slope_excess)
    curvature = slope_excess / width
    minimum = (decrement + curvature * (step - width)) / (decrement + curvature)
    return step * float(np.clip(minimum / step, *STEP_REDUCTION_RANGE))
