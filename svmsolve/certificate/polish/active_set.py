"""The primal-dual active-set method (Hintermüller, Ito and Kunisch, 2002) that finds the exact zones.

Guess the free rows, and solve the linear system that puts them on the margin, with every other β fixed at
its bound. Reassign the rows that violate the KKT conditions, and repeat. This converges only near the
optimum, and otherwise reports failure.

It runs in both Python and compiled code. `free_signs` stores the guess: the sign of β for a free row, and 0
for a fixed row.
"""

from typing import Protocol

from svmsolve.certificate.kkt import compute_row_violation, is_free
from svmsolve.compute.arrays import Array, Floats
from svmsolve.compute.jit import compiled, inlined, jitable, jitable_method
from svmsolve.problem.qp_terms import QPTerms

MAX_ITERATIONS = 8  # two or three suffice near the optimum; more indicate cycling
MAX_MARGIN_TOLERANCE = 1e-6  # if the rounding error exceeds this, no solution is reported as exact
NOISE_FACTOR = 1e3  # times the tolerance; a smaller solver residual does not indicate a row's zone
BOUND_TOLERANCE = 1e-11  # relative to the largest |β|; a β this close to a bound is at the bound
FAILED = -1


class MarginSystem(Protocol):
    def solve_free_rows(self, terms: QPTerms, free_signs: Array, beta: Floats, residuals: Floats) -> float:
        """Solve for the free rows' β and the model, and update `beta` and `residuals`.

        Returns the residual tolerance, or NaN if there is no solution.
        """


@jitable_method
def solve_free_rows(
    self: MarginSystem, terms: QPTerms, free_signs: Array, beta: Floats, residuals: Floats
) -> float:
    return self.solve_free_rows(terms, free_signs, beta, residuals)


@jitable
def solve_active_set(
    system: MarginSystem, terms: QPTerms, free_signs: Array, beta: Floats, residuals: Floats, tolerance: float
) -> bool:
    """Refine a nearly optimal hinge solution to the exact one, in place. Returns False on failure."""
    max_beta = _initialize_active_set(terms, free_signs, beta, residuals, NOISE_FACTOR * tolerance)
    max_change_count = len(beta)
    for _ in range(MAX_ITERATIONS):
        tolerance = solve_free_rows(system, terms, free_signs, beta, residuals)
        if not tolerance <= MAX_MARGIN_TOLERANCE:
            return False
        change_count = _update_active_set(
            terms, free_signs, beta, residuals, tolerance, BOUND_TOLERANCE * max_beta
        )
        if change_count == 0:
            return True
        if change_count == FAILED or change_count > max_change_count:
            return False
        max_change_count = 2 * change_count + 2
    return False


@inlined
def _get_free_interval(terms: QPTerms, i: int, sign: int) -> tuple[float, float]:
    """The range of a free row's β. If ε > 0, it also ends at the objective's kink at 0."""
    lower = 0.0 if sign > 0 and terms.epsilon > 0 else terms.lower_bound[i]
    upper = 0.0 if sign < 0 and terms.epsilon > 0 else terms.upper_bound[i]
    return lower, upper


@compiled
def _initialize_active_set(
    terms: QPTerms, free_signs: Array, beta: Floats, residuals: Floats, noise: float
) -> float:
    """Mark the rows that appear free, and move every other β to a bound. Returns the largest |β|.

    An interior-point β never reaches a bound, so its distance to the bound is compared with its residual.
    """
    max_beta = 0.0
    for i in range(len(beta)):
        max_beta = max(max_beta, abs(beta[i]))
    for i in range(len(beta)):
        free_signs[i] = 0
        sign = 1 if beta[i] > 0 else -1
        lower, upper = _get_free_interval(terms, i, sign)
        margin_residual = residuals[i] - sign * terms.epsilon
        stepped_beta = beta[i] + max_beta * margin_residual if abs(margin_residual) > noise else beta[i]
        if beta[i] <= lower or (stepped_beta <= lower and beta[i] < upper):
            beta[i] = lower
        elif beta[i] >= upper or stepped_beta >= upper:
            beta[i] = upper
        elif is_free(beta[i], terms.lower_bound[i], terms.upper_bound[i], terms.epsilon):
            free_signs[i] = sign
    return max_beta


@compiled
def _update_active_set(
    terms: QPTerms,
    free_signs: Array,
    beta: Floats,
    residuals: Floats,
    tolerance: float,
    bound_tolerance: float,
) -> int:
    """Free the fixed rows that violate the KKT conditions, and fix the free rows that reached a bound.

    Returns the number of rows that were in the wrong zone, or FAILED if the system was not solved.
    """
    change_count = 0
    excess = -terms.total
    l1_norm = 0.0
    for i in range(len(beta)):
        excess += beta[i]
        l1_norm += abs(beta[i])
        if free_signs[i] == 0:
            if (
                compute_row_violation(
                    beta[i], terms.lower_bound[i], terms.upper_bound[i], terms.epsilon, residuals[i]
                )
                > tolerance
            ):
                direction = beta[i] if beta[i] != 0 else residuals[i]
                free_signs[i] = 1 if direction > 0 else -1
                change_count += 1
            continue
        if not abs(residuals[i] - free_signs[i] * terms.epsilon) <= tolerance:
            return FAILED
        lower, upper = _get_free_interval(terms, i, free_signs[i])
        change_count += beta[i] < lower - bound_tolerance or beta[i] > upper + bound_tolerance
        if beta[i] <= lower + bound_tolerance or beta[i] >= upper - bound_tolerance:
            beta[i] = lower if beta[i] <= lower + bound_tolerance else upper
            free_signs[i] = 0
    return FAILED if terms.has_intercept and abs(excess) > BOUND_TOLERANCE * l1_norm else change_count
