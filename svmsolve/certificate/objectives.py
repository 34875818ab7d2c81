"""The primal and dual objectives, as pure functions that run in both Python and compiled code.

    primal = ½‖w‖² + Σ L_i(u_i) + s·b            dual = Σ (t_i β_i − L_i*(β_i)) − ½‖Σ β_i φ(x_i)‖²

By weak duality, any model's primal is at least the optimum, and any feasible β's dual is at most the optimum.
"""

import math
from typing import NamedTuple

from svmsolve.compute.arrays import EPSILON, Floats, Indices
from svmsolve.compute.jit import compiled, compiled_strict, jitable
from svmsolve.compute.matrix.row_loops import RowData, get_entry, get_row_range
from svmsolve.problem.losses import compute_conjugate, compute_row_loss
from svmsolve.problem.nu import NuConstraint, compute_margin_cost
from svmsolve.problem.qp_terms import QPTerms, with_epsilon

KERNEL_ROUNDING = 2 * EPSILON  # relative error of a kernel value and of its addition to a sum
NEGLIGIBLE_NORM_ROUNDING = 1e-18  # relative to Σ|β|, which is near the objective; not worth a pass


class ObjectiveBounds(NamedTuple):
    """Upper (primal) and lower (dual) bounds on the optimum."""

    primal: float
    dual: float
    scaled_gap: float = 0.0  # from stopping.py, if the scores are known

    @property
    def gap(self) -> float:
        return compute_relative_gap(self.primal, self.dual)

    @property
    def stopping_gap(self) -> float:
        """The value that is compared with `tol`."""
        return max(self.gap, self.scaled_gap)


UNKNOWN_BOUNDS = ObjectiveBounds(math.inf, -math.inf)


@jitable
def compute_relative_gap(primal: float, dual: float) -> float:
    """(primal − dual) / |primal|, or 1 if that is undefined."""
    if not (math.isfinite(primal) and math.isfinite(dual)):
        return 1.0
    if dual >= primal:
        return 0.0
    return (primal - dual) / abs(primal) if primal != 0 else 1.0


@compiled_strict
def fill_residuals(target: Floats, products: Floats, b: float, out: Floats) -> None:
    """u = t − f, with the scores f rounded exactly as in prediction."""
    for i in range(len(out)):
        out[i] = target[i] - (products[i] + b)


@compiled
def compute_total_loss(terms: QPTerms, residuals: Floats) -> float:
    """Σ L_i(u_i)."""
    total = 0.0
    for i in range(len(residuals)):
        total += compute_row_loss(terms, i, residuals[i])
    return total


@compiled
def compute_separable_dual(terms: QPTerms, beta: Floats) -> float:
    """Σ (t_i β_i − L_i*(β_i)): the dual objective without its quadratic term. For the hinge it is Σα."""
    total = 0.0
    for i in range(len(beta)):
        total += terms.target[i] * beta[i] - compute_conjugate(terms, i, beta[i])
    return total


@jitable
def compute_primal_objective(terms: QPTerms, loss: float, norm_squared: float, b: float) -> float:
    """`loss` is from `compute_total_loss`, possibly summed over partitions, and `norm_squared` is ‖w‖²."""
    return norm_squared / 2 + loss + terms.total * b


@jitable
def compute_dual_objective(separable_dual: float, norm_squared: float) -> float:
    """`separable_dual` is from `compute_separable_dual`, and `norm_squared` is βᵀKβ."""
    return separable_dual - norm_squared / 2


@jitable
def compute_nu_primal(
    nu: NuConstraint,
    terms: QPTerms,
    residuals: Floats,
    norm_squared: float,
    b: float,
    margin_parameter: float,
    scale: float,
) -> float:
    """The primal objective of a ν problem, from the residuals at `margin_parameter`.

    The model, the residuals and the costs may have been multiplied by `scale`, which this undoes.
    """
    loss = compute_total_loss(with_epsilon(terms, margin_parameter if nu.is_regression else 0.0), residuals)
    return compute_primal_objective(terms, loss, norm_squared, b) / scale**2 + compute_margin_cost(
        nu, margin_parameter
    )


@compiled
def compute_stationarity_gap(w: Floats, dual_weights: Floats) -> float:
    """½‖w − Σβx‖², the penalty's part of primal − dual."""
    total = 0.0
    for column in range(len(w)):
        total += (w[column] - dual_weights[column]) ** 2
    return total / 2


@compiled
def is_norm_rounding_negligible(beta: Floats, squared_row_norm: float) -> bool:
    squared_sum = 0.0
    absolute_sum = 0.0
    for i in range(len(beta)):
        squared_sum += beta[i] * beta[i]
        absolute_sum += abs(beta[i])
    return EPSILON**2 * squared_sum * squared_row_norm <= NEGLIGIBLE_NORM_ROUNDING * absolute_sum


@compiled
def bound_norm_rounding(
    data: RowData, rows: Indices, beta: Floats, dual_weights: Floats, squared_row_norm: float, scratch: Floats
) -> float:
    """The increase in ‖Σβx‖² if each entry of `dual_weights` moves away from 0 by its rounding error.

    In a large-scale column the error can exceed the entry, and cancellation would then overstate the dual.
    """
    if is_norm_rounding_negligible(beta, squared_row_norm):
        return 0.0
    scratch[:] = 0.0
    for i in range(len(rows)):
        start, stop = get_row_range(data, rows[i])
        for k in range(start, stop if beta[i] != 0 else start):
            column, value = get_entry(data, rows[i], k)
            scratch[column] += (beta[i] * value) ** 2
    total = 0.0
    for column in range(len(dual_weights)):
        error = EPSILON / 2 * math.sqrt(scratch[column])
        total += error * (2 * abs(dual_weights[column]) + error)
    return total


@compiled
def estimate_kernel_rounding(beta: Floats, diagonal: Floats) -> float:
    """The objectives' error from the rounding of kernel values, whose errors have random signs.

    It is subtracted from the dual, so that a chance cancellation of large values cannot overstate the bound.
    """
    total = 0.0
    for i in range(len(beta)):
        total += beta[i] * beta[i] * abs(diagonal[i])
    return KERNEL_ROUNDING * total


@compiled
def estimate_kernel_score_error(beta: Floats, diagonal: Floats) -> float:
    """The error in a score from the rounding of kernel values, for a row similar to the support vectors."""
    max_diagonal = 0.0
    for i in range(len(beta)):
        max_diagonal = max(max_diagonal, abs(diagonal[i]) if beta[i] != 0 else 0.0)
    return math.sqrt(KERNEL_ROUNDING * max_diagonal) * math.sqrt(estimate_kernel_rounding(beta, diagonal))


@compiled
def bound_loss_rounding(terms: QPTerms, residuals: Floats, error: float) -> float:
    """The extra loss that a score error of `error` can cause at the kinks of the loss.

    A row on the margin has a computed loss of 0, and a true loss of up to C_i·error. Elsewhere, errors of
    opposite signs cancel. This is added to the primal, since on separable data it can exceed ‖w‖².
    """
    total = 0.0
    for i in range(len(residuals)):
        u = residuals[i]
        if abs(abs(u) - terms.epsilon) < error:
            total += max(compute_row_loss(terms, i, u + error), compute_row_loss(terms, i, u - error))
    return total


@compiled
def compute_min_margin(terms: QPTerms, residuals: Floats) -> float:
    """The minimum of f_i / t_i. If it is positive, dividing the model by it removes all slack.

    That requires each row's loss to be zero beyond its target, so any other problem gives −∞.
    """
    min_margin = math.inf if terms.total == 0 and terms.epsilon == 0 else -math.inf
    for i in range(len(residuals)):
        target = terms.target[i]
        is_one_sided = ((target > 0) & (terms.lower_bound[i] == 0)) | (
            (target < 0) & (terms.upper_bound[i] == 0)
        )
        margin = 1 - residuals[i] / target if is_one_sided else -math.inf
        if terms.cost[i] > 0 and margin < min_margin:
            min_margin = margin
            if min_margin <= 0:  # callers need only the sign of a nonpositive margin
                break
    return min_margin
