"""The KKT conditions: those of each row, and stationarity in w.

`gradient` is that of the dual's smooth part: g_i = t_i − (Kβ)_i − r_i β_i. With b the multiplier of Σβ = s,
every row satisfies these at the optimum:

    g_i − b ≤ increase_cost_i          b − g_i ≤ decrease_cost_i

A cost is the directional derivative of ε|β|, ±ε, or infinite if β is at that bound. A row is *free* if its
β is strictly inside the box and not at the kink of ε|β|. For the hinge, a free row is on the margin.
"""

import math

import numpy as np

from svmsolve.compute.arrays import EPSILON, Array, Floats
from svmsolve.compute.jit import compiled, inlined, jitable
from svmsolve.compute.matrix.rows import Rows
from svmsolve.problem.qp_terms import QPTerms


@inlined
def compute_increase_cost(beta: float, upper_bound: float, epsilon: float) -> float:
    cost = epsilon if beta >= 0 else -epsilon
    return cost if beta < upper_bound else math.inf


@inlined
def compute_decrease_cost(beta: float, lower_bound: float, epsilon: float) -> float:
    cost = epsilon if beta <= 0 else -epsilon
    return cost if beta > lower_bound else math.inf


@inlined
def is_free(beta: float, lower_bound: float, upper_bound: float, epsilon: float) -> bool:
    return (beta > lower_bound) & (beta < upper_bound) & ((beta != 0) | (epsilon == 0))


@inlined
def compute_row_violation(
    beta: float, lower_bound: float, upper_bound: float, epsilon: float, gradient: float
) -> float:
    """The dual's steepest feasible slope in β, given `gradient` = g − b. If negative, β stays fixed."""
    increase_gain = gradient - compute_increase_cost(beta, upper_bound, epsilon)
    decrease_gain = -gradient - compute_decrease_cost(beta, lower_bound, epsilon)
    return increase_gain if increase_gain > decrease_gain else decrease_gain


@compiled
def _fill_violations(terms: QPTerms, beta: Floats, gradient: Floats, b: float, out: Floats) -> None:
    for i in range(len(out)):
        out[i] = compute_row_violation(
            beta[i], terms.lower_bound[i], terms.upper_bound[i], terms.epsilon, gradient[i] - b
        )


def compute_violations(terms: QPTerms, beta: Floats, gradient: Floats, b: float = 0.0) -> Floats:
    """Each row's KKT violation. Solvers also use it to measure how near a row is to the margin."""
    out = np.empty(len(beta))
    _fill_violations(terms, beta, gradient, b, out)
    return out


def compute_dual_gradient(terms: QPTerms, beta: Floats, residuals: Floats) -> Floats:
    """g − b, from the residuals t − Kβ − b. For the hinge it is the same array."""
    return residuals - terms.compute_ridge() * beta if terms.smoothing_width else residuals


def compute_free_mask(terms: QPTerms, beta: Floats) -> Array:
    is_interior = (beta > terms.lower_bound) & (beta < terms.upper_bound)
    return is_interior & (beta != 0) if terms.epsilon else is_interior


@compiled
def compute_max_violation(terms: QPTerms, beta: Floats, gradient: Floats) -> tuple[float, float]:
    """The maximal KKT violation over the rows, and the b that best satisfies the conditions.

    That b is the mean over the free rows. With none, an interval may be optimal, and b is its midpoint.
    """
    min_b = -math.inf  # below this, some row would gain by increasing its β
    max_b = math.inf
    free_sum = 0.0
    free_count = 0
    for i in range(len(gradient)):
        row_min_b = gradient[i] - compute_increase_cost(beta[i], terms.upper_bound[i], terms.epsilon)
        row_max_b = gradient[i] + compute_decrease_cost(beta[i], terms.lower_bound[i], terms.epsilon)
        min_b = row_min_b if row_min_b > min_b else min_b
        max_b = row_max_b if row_max_b < max_b else max_b
        is_row_free = is_free(beta[i], terms.lower_bound[i], terms.upper_bound[i], terms.epsilon)
        free_sum += row_min_b if is_row_free else 0.0
        free_count += is_row_free
    return resolve_violation(min_b, max_b, free_sum, free_count, terms.has_intercept)


@jitable
def resolve_violation(
    min_b: float, max_b: float, free_sum: float, free_count: float, has_intercept: bool
) -> tuple[float, float]:
    """The violation and b, from the bounds on b and the sum and count of the free rows' estimates of it."""
    if not has_intercept:
        b = 0.0
    elif free_count:
        b = free_sum / free_count
    elif min_b == -math.inf:
        b = max_b if max_b < math.inf else 0.0
    else:
        b = (min_b + max_b) / 2 if max_b < math.inf else min_b
    return max(min_b, b) - min(max_b, b), b


def bound_dual_weights(rows: Rows, beta: Floats, offset: Floats | float = 0.0) -> Floats:
    """An upper bound on each entry of |Σβx − offset|, including its rounding error.

    Under ‖w‖₁ the dual's error is proportional to this one, so the sums are compensated.
    """
    rounding = EPSILON * (np.sqrt(rows.sum_column_squares(beta * beta)[:-1]) + abs(offset))
    return np.asarray(abs(rows.combine_compensated(beta) - offset) + rounding)


def compute_stationarity_residual(w: Floats, dual_weights: Floats, l1_ratio: float) -> float:
    """The largest distance from an entry of `dual_weights`, Σβx, to the penalty's subdifferential at w.

    At a weight of 0, the subdifferential of ‖w‖₁ is [−1, 1].
    """
    if not l1_ratio:
        return float(abs(dual_weights - w).max())
    subgradient = (1 - l1_ratio) * w + l1_ratio * np.sign(w)
    return float((abs(dual_weights - subgradient) - l1_ratio * (w == 0)).max(initial=0.0))
