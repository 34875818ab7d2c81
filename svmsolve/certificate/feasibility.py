"""Restoring dual feasibility, without which the dual objective is not a lower bound."""

import numpy as np

from svmsolve.compute.arrays import EPSILON, Floats
from svmsolve.compute.jit import compiled, inlined
from svmsolve.compute.matrix.sampling import sample_rows
from svmsolve.problem.losses import clip
from svmsolve.problem.qp_terms import QPTerms

OVERSAMPLING_FACTOR = 1.2  # times the expected row count, so that the sample's bounds nearly always suffice
SUM_TOLERANCE = 8 * EPSILON  # |Σβ − s| / Σ|β| that is only rounding error
SUM_ROUNDING = 4 * SUM_TOLERANCE  # the same, if the sum is recomputed in another order
# The phases that absorb an excess in Σβ, in order of their cost to the objective. Moving a free row's β
# costs nothing to first order. Only a problem with s ≠ 0 can need the last two.
FREE_SHRINK, ALL_SHRINK, FREE_GROW, ALL_GROW = range(4)


def to_feasible(terms: QPTerms, beta: Floats) -> Floats:
    """A feasible copy of `beta`, close to it."""
    result = np.array(beta, np.float64)
    make_feasible(terms, result)
    return result


def build_sparse_feasible_beta(terms: QPTerms) -> Floats:
    """A feasible β for a one-sided box, on an evenly spaced sample just large enough to reach the sum."""
    bounds = terms.lower_bound + terms.upper_bound
    indices = sample_rows(np.flatnonzero(bounds), OVERSAMPLING_FACTOR * terms.total / bounds.sum())
    beta = np.zeros(len(bounds))
    beta[indices] = bounds[indices]
    return to_feasible(terms, beta)


@inlined
def clip_to_box(terms: QPTerms, beta: Floats) -> None:
    """A NaN becomes 0."""
    for i in range(len(beta)):
        beta[i] = clip(beta[i], terms.lower_bound[i], terms.upper_bound[i]) if beta[i] == beta[i] else 0.0


@compiled
def make_feasible(terms: QPTerms, beta: Floats) -> None:
    """Clip β to its box, and move it within the box until Σβ = s."""
    clip_to_box(terms, beta)
    phase = FREE_SHRINK
    while terms.has_intercept and phase <= ALL_GROW:
        excess = -terms.total
        l1_norm = 0.0
        for i in range(len(beta)):
            excess += beta[i]
            l1_norm += abs(beta[i])
        if abs(excess) <= SUM_TOLERANCE * l1_norm:
            return
        capacity = 0.0
        for i in range(len(beta)):
            capacity += _compute_capacity(terms, i, beta[i], excess, phase)
        is_sufficient = abs(capacity) >= abs(excess)
        uses_all_rows = (phase == ALL_SHRINK) | (phase == ALL_GROW)
        if is_sufficient or uses_all_rows:
            fraction = excess / capacity if is_sufficient else 1.0
            for i in range(len(beta)):
                new_beta = beta[i] - fraction * _compute_capacity(terms, i, beta[i], excess, phase)
                beta[i] = clip(new_beta, terms.lower_bound[i], terms.upper_bound[i])
        # Removing most of β leaves a relatively large rounding error, so the phase is repeated.
        has_cancellation = l1_norm / 2 < abs(excess) <= l1_norm
        if not is_sufficient:
            phase += 1
        elif not has_cancellation:
            return


@inlined
def _compute_capacity(terms: QPTerms, i: int, beta: float, excess: float, phase: int) -> float:
    """How much of `excess` row i can absorb in this `phase`, with the sign of `excess`."""
    is_interior = (beta > terms.lower_bound[i]) & (beta < terms.upper_bound[i])
    is_eligible = is_interior | (phase == ALL_SHRINK) | (phase == ALL_GROW)
    if phase <= ALL_SHRINK:
        capacity = beta if (beta > 0) == (excess > 0) else 0.0
    else:
        capacity = clip(
            beta - (terms.lower_bound[i] if excess > 0 else terms.upper_bound[i]), -abs(excess), abs(excess)
        )
    return capacity if is_eligible else 0.0
