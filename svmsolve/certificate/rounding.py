"""Estimates of the float64 rounding error in scores, and whether it explains a stalled gap."""

import math
from typing import NamedTuple

import numpy as np

from svmsolve.certificate.bounds import Certificate
from svmsolve.compute.arrays import EPSILON, Floats
from svmsolve.compute.jit import compiled, jitable
from svmsolve.problem.problem import Iterate, Problem

SCORE_ROUNDING = 32 * EPSILON  # a score's error, relative to the magnitude of its terms
MARGIN_TOLERANCE = 1e-9  # a residual below this, or below the rounding error, satisfies the KKT conditions


@jitable
def compute_score_tolerance(score_scale: float, offset: float) -> float:
    """The residual tolerance, given the magnitudes of a score's row-dependent terms and constant terms.

    At a tiny C all scores are nearly equal, and the tolerance shrinks with their spread.
    """
    return max(MARGIN_TOLERANCE * min(1.0, score_scale), 4 * SCORE_ROUNDING * (score_scale + offset + 1))


@compiled
def estimate_kernel_score_scale(beta: Floats, kernel_size: float) -> float:
    squared_sum = 0.0
    for i in range(len(beta)):
        squared_sum += beta[i] * beta[i]
    return math.sqrt(squared_sum) * kernel_size


def _estimate_score_scales(problem: Problem, point: Iterate) -> tuple[float, float]:
    """The magnitudes of a score's row-dependent terms and of its constant terms."""
    if point.w is None:
        return estimate_kernel_score_scale(point.beta, problem.data.kernel_scale), abs(point.b)
    data = problem.linear
    absolute_w = abs(point.w)
    offset = float(absolute_w @ abs(data.centered.center)) + abs(point.b)
    return float(absolute_w @ data.column_scales), offset


def estimate_score_rounding(problem: Problem, point: Iterate) -> float:
    return SCORE_ROUNDING * (sum(_estimate_score_scales(problem, point)) + 1)


def compute_margin_tolerance(problem: Problem, point: Iterate) -> float:
    """The residual within which a row of an exact solution is on the margin."""
    return compute_score_tolerance(*_estimate_score_scales(problem, point))


class PrecisionLimit(NamedTuple):
    """Values so large that their rounding error keeps the gap above `tol`."""

    scale: float  # of the column's values, or of the kernel values
    column: int | None  # the column that dominates, if there is one


def find_precision_limit(problem: Problem, certificate: Certificate, tol: float) -> PrecisionLimit | None:
    """The source of a rounding error that could keep the gap above `tol`, or None."""
    data = problem.data
    allowed_error = tol * abs(certificate.primal)
    if certificate.w is None:
        # A stalled β may be far smaller than the optimal β, so the box size is considered too.
        cost = 0.0 if problem.is_hard_margin else problem.mean_cost
        beta_norm = max(float(np.linalg.norm(certificate.beta)), cost)
        score_error = SCORE_ROUNDING * beta_norm * data.kernel_scale
        support_count = max(1, int(np.count_nonzero(certificate.beta)))
        objective_error = score_error * max(cost * support_count, float(abs(certificate.beta).sum()))
        return PrecisionLimit(data.kernel_scale, None) if objective_error > allowed_error else None
    # Each entry of Σβx has this rounding error, and the dual decreases by half its square.
    column_scales = problem.linear.column_scales
    beta_norm = max(
        float(np.linalg.norm(certificate.beta)), 0.0 if problem.is_hard_margin else problem.mean_cost
    )
    column = int(np.argmax(column_scales))
    if (SCORE_ROUNDING * beta_norm * column_scales[column]) ** 2 / 2 > allowed_error:
        is_dominant = 2 * column_scales[column] ** 2 > data.kernel_scale
        return (
            PrecisionLimit(float(column_scales[column]), column)
            if is_dominant
            else PrecisionLimit(data.kernel_scale, None)
        )
    score_error = estimate_score_rounding(problem, certificate.point)
    if score_error * float(abs(certificate.beta).sum()) > allowed_error:
        return PrecisionLimit(data.kernel_scale, None)
    return None
