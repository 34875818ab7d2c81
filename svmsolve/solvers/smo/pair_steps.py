"""SMO's inner loop on one working set, with second-order selection of pairs (Fan, Chen and Lin, 2005).

A step increases one β_i and decreases one β_j by the same amount, which preserves Σβ. i is the row that gains
most by increasing. j is then the row whose exact step with i would increase the dual most: it maximizes
slope² / curvature, where slope = g_i − g_j minus the two rows' costs of moving, and
curvature = K_ii + K_jj − 2K_ij.

Each argmax is one vectorized maximum: the row's index is packed into the low bits of its score.
"""

from typing import NamedTuple, Protocol

import numpy as np

from svmsolve.certificate.kkt import compute_decrease_cost, compute_increase_cost
from svmsolve.compute.arrays import Array, Floats
from svmsolve.compute.jit import compiled, inlined, jitable_method
from svmsolve.compute.llvm.intrinsics import cast_like, to_float_bits
from svmsolve.problem.qp_terms import QPTerms

INDEX_MASK = 2047  # an index takes 11 bits, which leaves a float32 score 12 bits of mantissa
INFEASIBLE_COST = 1e30  # of a move that the box forbids; it is finite in float32
MIN_RELATIVE_CURVATURE = 1e-12  # of the diagonal, for a flat or concave pair: LIBSVM's τ
MIN_CURVATURE = 1e-25  # for rows of zeros; a slope divided by it still fits in float32
STEPS_PER_SIDE = 32  # before a ν problem switches sides, which costs several passes
CHECK_INTERVAL = 16  # steps between convergence tests, which cost a pass


class MatrixLayout(Protocol):
    def get_row_offset(self, i: int) -> int:
        """Return the offset of row i in the flat kernel matrix. This may compute the row on demand."""


@jitable_method
def get_row_offset(self: MatrixLayout, i: int) -> int:
    return self.get_row_offset(i)


class DenseLayout(NamedTuple):
    """The layout of a fully computed, row-major matrix."""

    width: int

    def get_row_offset(self, i: int) -> int:
        return i * self.width


class WorkingSet(NamedTuple):
    """The dual, restricted to a few rows. The last four arrays have K's dtype."""

    K: Array  # flat, with any ridge added to its diagonal
    layout: MatrixLayout
    beta: Floats
    lower_bound: Floats
    upper_bound: Floats
    epsilon: float
    gradient: Array
    diagonal: Array
    up_costs: Array  # per unit increase of each β: ±ε, or INFEASIBLE_COST at the bound
    down_costs: Array  # likewise, per unit decrease


def solve_working_set(
    K: Array,
    terms: QPTerms,
    beta: Floats,
    gradient: Floats,
    tolerance: float,
    max_steps: int,
    *,
    has_two_sides: bool = False,
) -> tuple[Floats, int]:
    """Reduce the violation to `tolerance` in at most `max_steps`. Return the new β and the step count.

    With `has_two_sides`, the sum of the positive β and the sum of the negative β are each preserved.
    """
    n = len(beta)
    lower_bound, upper_bound = terms.lower_bound, terms.upper_bound
    if not terms.has_intercept:
        # Σβ is unconstrained, so a row may pair with a dummy row that has no bounds, gradient or effect.
        K = np.pad(K, (0, 1))
        gradient = np.append(gradient, 0.0)
        beta = np.append(beta, 0.0)
        lower_bound = np.append(lower_bound, -np.inf)
        upper_bound = np.append(upper_bound, np.inf)
    vectors = np.empty((4, len(beta)), K.dtype)
    working_set = WorkingSet(
        K.ravel(), DenseLayout(len(K)), beta.copy(), lower_bound, upper_bound, terms.epsilon, *vectors
    )
    working_set.gradient[:] = gradient
    working_set.diagonal[:] = K.diagonal()
    if has_two_sides:
        step_count = take_nu_steps(working_set, np.empty(n), np.empty(n), tolerance, max_steps)
    else:
        step_count = take_steps(working_set, n, tolerance, max_steps)
    return working_set.beta[:n], step_count


@compiled
def take_steps(working_set: WorkingSet, row_count: int, tolerance: float, max_steps: int) -> int:
    """Optimize `working_set` in place, and return the step count. Rows from `row_count` on are dummies."""
    for t in range(len(working_set.beta)):
        _update_move_costs(working_set, t, row_count)
    i = 0
    min_down = cast_like(working_set.gradient, 0)
    for step_count in range(max_steps):
        if step_count % CHECK_INTERVAL == 0:
            i, max_up, min_down = _find_extreme_gradients(working_set)
            if not max_up - min_down > tolerance:
                return step_count
        j = _select_second_index(working_set, i)
        if j != i:
            step = _update_pair(working_set, i, j, row_count)
            i = _update_gradient(working_set, i, j, step, min_down)
    return max_steps


@compiled
def take_nu_steps(
    working_set: WorkingSet, lower_bound: Floats, upper_bound: Floats, tolerance: float, max_steps: int
) -> int:
    """Alternate between the two sides. `lower_bound` and `upper_bound` are scratch for one side's box."""
    K, layout, betas, _, _, _, gradient, diagonal, up_costs, down_costs = working_set
    side = WorkingSet(
        K, layout, betas, lower_bound, upper_bound, 0.0, gradient, diagonal, up_costs, down_costs
    )
    step_count = 0
    converged_sides = 0
    is_upper = True
    while converged_sides < 2 and step_count < max_steps:
        for t in range(len(lower_bound)):
            beta = side.beta[t]
            is_fixed = beta < 0 if is_upper else beta > 0
            lower_bound[t] = beta if is_fixed else (0.0 if is_upper else working_set.lower_bound[t])
            upper_bound[t] = beta if is_fixed else (working_set.upper_bound[t] if is_upper else 0.0)
        side_steps = take_steps(side, len(lower_bound), tolerance, STEPS_PER_SIDE)
        step_count += side_steps
        converged_sides = 0 if side_steps else converged_sides + 1
        is_upper = not is_upper
    return step_count


@inlined
def _update_move_costs(working_set: WorkingSet, t: int, row_count: int) -> None:
    epsilon = working_set.epsilon if t < row_count else 0.0
    beta = working_set.beta[t]
    working_set.up_costs[t] = min(
        compute_increase_cost(beta, working_set.upper_bound[t], epsilon), INFEASIBLE_COST
    )
    working_set.down_costs[t] = min(
        compute_decrease_cost(beta, working_set.lower_bound[t], epsilon), INFEASIBLE_COST
    )


@inlined
def _find_extreme_gradients(working_set: WorkingSet) -> tuple[int, float, float]:
    """Return the row that gains most by increasing, that gain, and the minimum loss from any decrease."""
    best_index = 0
    max_up = cast_like(working_set.gradient, -INFEASIBLE_COST)
    min_down = cast_like(working_set.gradient, INFEASIBLE_COST)
    for t in range(len(working_set.beta)):
        up = working_set.gradient[t] - working_set.up_costs[t]
        down = working_set.gradient[t] + working_set.down_costs[t]
        if up > max_up:
            best_index = t
            max_up = up
        min_down = down if down < min_down else min_down
    return best_index, max_up, min_down


@inlined
def _pack_score(score: float, index: int) -> int:
    """Return an integer that sorts like the nonnegative `score`, with `index` in its low bits."""
    bits = to_float_bits(score)
    packed: int = cast_like(bits, (bits & ~INDEX_MASK) | index)
    return packed


@inlined
def _select_second_index(working_set: WorkingSet, i: int) -> int:
    """Return the row to decrease as row i increases, or i itself if no step gains."""
    gradient, diagonal, down_costs = working_set.gradient, working_set.diagonal, working_set.down_costs
    zero = cast_like(gradient, 0)
    up = gradient[i] - working_set.up_costs[i]
    row_i = working_set.K[get_row_offset(working_set.layout, i) :]
    K_ii = diagonal[i]
    min_curvature = cast_like(gradient, MIN_RELATIVE_CURVATURE * abs(K_ii) + MIN_CURVATURE)
    saved_cost = down_costs[i]
    down_costs[i] = INFEASIBLE_COST  # the pair (i, i) has no curvature, so rounding in its slope would win
    best = sentinel = _pack_score(zero, INDEX_MASK)
    for t in range(len(gradient)):
        down = gradient[t] + down_costs[t]  # rounded as `up` is, so a duplicate of row i has no slope
        slope = up - down if up > down else zero
        curvature = K_ii + diagonal[t] - (row_i[t] + row_i[t])
        curvature = curvature if curvature > min_curvature else min_curvature
        best = max(best, _pack_score(slope * slope / curvature, t))
    down_costs[i] = saved_cost
    return best & INDEX_MASK if best > sentinel else i


@inlined
def _update_pair(working_set: WorkingSet, i: int, j: int, row_count: int) -> float:
    """Increase β_i and decrease β_j to the dual's maximum, or until one reaches a bound or the kink at 0."""
    beta, gradient, diagonal = working_set.beta, working_set.gradient, working_set.diagonal
    slope = np.float64(gradient[i]) - working_set.up_costs[i] - gradient[j] - working_set.down_costs[j]
    K_ij = working_set.K[get_row_offset(working_set.layout, i) + j]
    curvature = np.float64(diagonal[i]) + diagonal[j] - 2.0 * K_ij
    min_curvature = MIN_RELATIVE_CURVATURE * max(abs(diagonal[i]), abs(diagonal[j])) + MIN_CURVATURE
    # A negative cost means that β is moving toward the kink at 0, where the step must end.
    limit_i = 0.0 if working_set.up_costs[i] < 0 else working_set.upper_bound[i]
    limit_j = 0.0 if working_set.down_costs[j] < 0 else working_set.lower_bound[j]
    step: float = min(slope / max(curvature, min_curvature), limit_i - beta[i], beta[j] - limit_j)
    beta[i] = limit_i if step == limit_i - beta[i] else beta[i] + step
    beta[j] = limit_j if step == beta[j] - limit_j else beta[j] - step
    _update_move_costs(working_set, i, row_count)
    _update_move_costs(working_set, j, row_count)
    return step


@inlined
def _update_gradient(working_set: WorkingSet, i: int, j: int, step: float, min_down: float) -> int:
    """Apply a step to the gradient, and return the row that now gains most by increasing."""
    gradient, up_costs = working_set.gradient, working_set.up_costs
    zero = cast_like(gradient, 0)
    step_length = cast_like(gradient, step)
    row_i = working_set.K[get_row_offset(working_set.layout, i) :]
    row_j = working_set.K[get_row_offset(working_set.layout, j) :]
    best = sentinel = _pack_score(zero, INDEX_MASK)
    for t in range(len(gradient)):
        gradient[t] -= step_length * (row_i[t] - row_j[t])
        score = gradient[t] - up_costs[t] - min_down  # relative to `min_down`, so that it is not negative
        best = max(best, _pack_score(score if score > zero else zero, t))
    return best & INDEX_MASK if best > sentinel else i
