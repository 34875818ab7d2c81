"""The augmented Lagrangian method of smoothing.py under the penalty λ‖w‖₁ + ½μ‖w‖².

λ|w_j| is itself a loss of the general form: that of a row whose residual is w_j, with the box [−λ, λ]. So it
is smoothed like the hinge, with a proximal center v_j in place of β. A weight on the curved piece of its
smoothed penalty is converging to 0. The gradient is Rennie's, with v̂ + μw in place of w:

    gradient = v̂ + μw + δ(w − w₀) − Xᵀβ̂

δ is a weak proximal term around the subproblem's initial w₀, since with μ = 0 its minimum might not be
unique. This is the proximal method of multipliers (Rockafellar, 1976).

Each outer iteration uses a working set of columns: those with a nonzero weight, and those with the largest
dual weights |Xᵀβ|. The other weights stay at 0, which is optimal once none of their dual weights exceeds λ.
This is a simple form of the working sets of Johnson and Guestrin (2015). The penalty parameter increases only
when the set is stable.

Until then, a wide problem takes proximal Newton steps by coordinate descent (Friedman, Hastie and Tibshirani,
2010). A Newton step on the smoothed penalty changes the support of w by a few columns, and a pass of soft
thresholding by thousands. So coordinate descent finds the support, and Newton's method the last digits.
"""

from collections.abc import Callable
from itertools import count
from typing import NamedTuple

import numpy as np

from svmsolve.certificate.objectives import compute_separable_dual, compute_total_loss
from svmsolve.certificate.stopping import build_estimate
from svmsolve.compute.arrays import Floats, Indices
from svmsolve.compute.jit import compiled
from svmsolve.compute.matrix.row_loops import RowData, compute_row_dot, get_entry, get_row_range
from svmsolve.compute.matrix.rows import Rows
from svmsolve.problem.losses import apply_soft_threshold
from svmsolve.problem.problem import Iterate, Problem
from svmsolve.problem.qp_terms import QPTerms
from svmsolve.solvers.protocol import Candidate, CandidateGenerator, Interruptible
from svmsolve.solvers.smooth_hinge.lagrangian import (
    MAX_PENALTY_PARAMETER,
    PENALTY_GROWTH,
    PenaltySchedule,
    solve_subproblem,
)
from svmsolve.solvers.smooth_hinge.linear import (
    INTERCEPT_PENALTY,
    DesignMatrix,
    LinearSubproblem,
    RuleFactory,
    can_factorize,
)
from svmsolve.solvers.smooth_hinge.smoothing import Direction, LossLine, SmoothedLoss, find_step_length

MIN_WORKING_SET_SIZE = 64  # columns; a step on fewer costs no less
INITIAL_COLUMNS_PER_ROW = 1 / 16  # a first estimate of the support's size, which is at most the row count
COLUMNS_PER_NONZERO = 2.0  # in the working set, per nonzero weight
SCREENING_FRACTION = 0.7  # of λ; a column with a smaller dual weight is unlikely to enter next
MAX_ENTERING_FRACTION = 0.02  # of the support; if more columns would enter, the set is not stable,
MAX_ENTERING_COUNT = 3  # unless they are this few, which Newton's method adds as fast as coordinate descent
MAX_COORDINATE_ITERATIONS = 12  # the set can double in each, so one that is still unstable needs better steps
MIN_WIDE_RATIO = 0.5  # columns per row. With fewer, most are likely to be used, and the set has no limit
INITIAL_PENALTY_CURVATURE = 2.0  # of a column's smoothed penalty, relative to the curvature from the rows
PROXIMAL_FRACTION = 0.01  # the initial δ: moving a score by 1 adds this fraction of λ to the gradient

# Coordinate descent.
MAX_PROXIMAL_STEPS = 4  # per outer iteration, each on a new quadratic model of the loss
MAX_PASSES = 10  # per step; the quadratic model is then out of date
MIN_STEP_ENTRIES = 3e5  # but a step may always read this many: small problems need many cheap passes
PASS_REDUCTION = 0.1  # of the maximum violation, at which a step ends
FULL_PASS_INTERVAL = 4  # the other passes skip the weights that are 0
MIN_CURVATURE_FRACTION = 1e-3  # of the mean; a floor for every row, so that no step is unbounded
SUPPORT_TOLERANCE = 0.02  # of λ; with no larger violation, few weights are still on the wrong side of 0
MAX_BACKTRACKS = 20  # halvings of a step that increases the objective, before it is discarded


class _CombinedLine(NamedTuple):
    loss_line: LossLine
    penalty_line: LossLine

    def compute_derivatives(self, step: float) -> tuple[float, float]:
        loss_slope, loss_curvature = self.loss_line.compute_derivatives(step)
        penalty_slope, penalty_curvature = self.penalty_line.compute_derivatives(step)
        return loss_slope + penalty_slope, loss_curvature + penalty_curvature


class PenalizedLoss(SmoothedLoss):
    """The smoothed loss plus the smoothed λ‖w‖₁. It tracks w through the line searches."""

    def __init__(
        self,
        terms: QPTerms,
        proximal_center: Floats,
        penalty_parameter: float,
        penalty: SmoothedLoss,
        w: Floats,
    ) -> None:
        super().__init__(terms, proximal_center, penalty_parameter)
        self.penalty = penalty
        self._w = w.copy()

    def set_residuals(self, residuals: Floats) -> float:
        progress = super().set_residuals(residuals) + self.penalty.set_residuals(self._w)
        self.switched_count += self.penalty.switched_count
        return progress

    def search_line(self, residuals: Floats, direction: Direction) -> tuple[float, float]:
        assert direction.weight_change is not None
        line = _CombinedLine(
            self.build_line(residuals, direction.score_change),
            self.penalty.build_line(self._w, -direction.weight_change),
        )
        step = find_step_length(line, direction.slope, direction.curvature)
        self._w += step * direction.weight_change
        residuals -= step * direction.score_change
        return step, step * float(abs(direction.score_change).mean())


class L1Subproblem(LinearSubproblem):
    """The weights of the working set. `design.penalty` starts as μ + δ, and then includes v̂'s derivative."""

    def __init__(self, design: DesignMatrix, create_rule: RuleFactory, z: Floats, l2: float) -> None:
        super().__init__(design, create_rule, z, np.zeros(len(z)))
        self._initial_z = z.copy()
        self._quadratic = design.penalty.copy()
        self._initial_gradient = l2 * np.append(z[:-1], 0.0)

    def update_gradient(self, loss: SmoothedLoss) -> float:
        assert isinstance(loss, PenalizedLoss)
        design = self._design
        design.rows.combine_rows(loss.beta_change, design.constant, self.dual_weights)
        np.add(self._quadratic[:-1], loss.penalty.curvature, out=design.penalty[:-1])
        self._gradient = (
            self._initial_gradient + self._quadratic * (self.z - self._initial_z) - self.dual_weights
        )
        self._gradient[:-1] += loss.penalty.beta
        w_gradient = self._gradient[:-1]
        return float(w_gradient.dot(w_gradient / design.penalty[:-1])) + float(self._gradient[-1]) ** 2

    def compute_direction(self, loss: SmoothedLoss) -> Direction:
        self._dz = dz = self._rule.compute_direction(loss, self._gradient, self.z)
        score_change = self._design.rows.dot(dz, dz[-1])
        return Direction(score_change, self._gradient.dot(dz), dz.dot(dz * self._quadratic), dz[:-1])


class L1Solver:
    """The outer loop: the model (w, b) on centered rows, the proximal centers β and v, and Xᵀβ."""

    def __init__(
        self, problem: Problem, select_rule: Callable[[Rows], RuleFactory], start: Iterate | None
    ) -> None:
        self.problem = problem
        self.terms = terms = problem.terms
        self.data = data = problem.linear
        self.select_rule = select_rule
        self.schedule = PenaltySchedule(problem, start)
        self.level = 1.0  # the penalty parameter for λ‖w‖₁, which stays finite even for a smooth loss
        self.w = np.zeros(data.rows.d)
        self.b = 0.0
        self.beta = np.zeros(problem.n)
        if start is not None and start.w is not None:
            self.w = start.w.copy()
            self.b = data.to_centered_intercept(start.w, start.b) if terms.has_intercept else 0.0
            self.beta = start.beta
        self.dual_weights = data.compute_dual_weights(
            self.beta if self.beta.any() else self._estimate_initial_beta()
        )
        self.v = np.where(self.w == 0, 0.0, problem.l1 * np.sign(self.w))
        self.columns = np.empty(0, np.intp)  # the working set
        self.is_wide = data.rows.d > MIN_WIDE_RATIO * problem.n or not can_factorize(data.rows)

    def generate_candidates(self, solver_name: str) -> CandidateGenerator:
        uses_coordinate_descent = self.is_wide
        for iteration in count():
            self._select_working_set()
            if uses_coordinate_descent:
                yield from self._run_coordinate_iteration()
            else:
                yield from self._run_iteration()
                self.level = min(PENALTY_GROWTH * self.level, MAX_PENALTY_PARAMETER)
            self.dual_weights = self.data.compute_dual_weights(self.beta)
            yield self._build_candidate(solver_name)
            max_entering = max(MAX_ENTERING_COUNT, MAX_ENTERING_FRACTION * np.count_nonzero(self.w))
            is_stable = len(self._find_entering_columns()) <= max_entering
            if is_stable and not uses_coordinate_descent:
                self.schedule.raise_level()
            if is_stable or iteration >= MAX_COORDINATE_ITERATIONS:
                uses_coordinate_descent = False

    def _run_coordinate_iteration(self) -> Interruptible:
        """This sets each v_j to its dual weight, clipped to [−λ, λ], or to λ sign(w_j) if w_j is nonzero."""
        problem = self.problem
        z = np.append(self.w[self.columns], self.b)
        residuals = self._compute_residuals(z[:-1])
        loss = SmoothedLoss(self.terms, self.beta, self.schedule.penalty_parameter)
        yield from _take_proximal_steps(problem, self.rows, loss, z, residuals)
        loss.set_residuals(residuals)
        self._set_model(z[:-1], z[-1])
        clipped_weights = self.rows.combine_rows(loss.beta)[:-1].clip(-problem.l1, problem.l1)
        self.v[self.columns] = np.where(z[:-1] == 0, clipped_weights, problem.l1 * np.sign(z[:-1]))
        self.beta = loss.beta

    def _set_model(self, w: Floats, b: float) -> None:
        self.w = np.zeros(len(self.w))  # the last candidate still holds the old array
        self.w[self.columns] = w
        self.b = float(b)

    def _estimate_initial_beta(self) -> Floats:
        """Approximate the β of a constant model, well enough to rank the columns."""
        terms = self.terms
        mean = float(terms.cost @ terms.target / terms.cost.sum()) if terms.has_intercept else 0.0
        return terms.cost * (terms.target - mean)

    def _find_entering_columns(self) -> Indices:
        """Return the columns outside the working set whose weights would become nonzero."""
        is_violated = abs(self.dual_weights) > self.problem.l1
        is_violated[self.columns] = False
        return np.flatnonzero(is_violated)

    def _select_working_set(self) -> None:
        nonzero_count = np.count_nonzero(self.w)
        if not self.is_wide:
            max_size = len(self.w)
        elif nonzero_count:
            max_size = max(MIN_WORKING_SET_SIZE, int(COLUMNS_PER_NONZERO * nonzero_count))
        else:
            max_size = max(MIN_WORKING_SET_SIZE, int(INITIAL_COLUMNS_PER_ROW * self.problem.n))
        entering_count = len(self._find_entering_columns())
        if len(self.columns) and not entering_count:
            return
        if entering_count > len(self.columns) - nonzero_count:  # the set was too small
            max_size = max(max_size, int(COLUMNS_PER_NONZERO * len(self.columns)))
        priority = np.where(self.w == 0, abs(self.dual_weights), np.inf)
        selected = np.flatnonzero(priority >= min(SCREENING_FRACTION * self.problem.l1, priority.max()))
        if len(selected) > max_size:
            selected = np.sort(selected[np.argpartition(priority[selected], -max_size)[-max_size:]])
        self.columns = selected
        self.rows = self.data.centered.take_columns(selected)
        squared_norms = self.rows.sum_column_squares(self.terms.cost)[:-1]
        self.column_curvature = np.where(squared_norms > 0, squared_norms, self.terms.cost.sum())

    def _run_iteration(self) -> Interruptible:
        problem = self.problem
        columns = self.columns
        w = self.w[columns]
        scales = np.sqrt(self.column_curvature / self.terms.cost.sum())
        b_penalty = INTERCEPT_PENALTY * min(self.schedule.typical_beta, problem.l1 / float(scales.min()))
        quadratic = np.append(problem.l2 + PROXIMAL_FRACTION * problem.l1 * scales / self.level, b_penalty)
        design = DesignMatrix(self.rows, float(self.terms.has_intercept), quadratic, has_unit_penalty=False)
        subproblem = L1Subproblem(design, self.select_rule(self.rows), np.append(w, self.b), problem.l2)

        bound = np.full(len(w), problem.l1)
        curvature = (
            INITIAL_PENALTY_CURVATURE * self.column_curvature * self.schedule.typical_beta / problem.mean_cost
        )
        curvature = np.maximum(curvature, problem.l1 * scales)  # at a tiny C the rows give almost none
        penalty = SmoothedLoss(
            QPTerms(np.zeros(len(w)), -bound, bound, curvature), self.v[columns], self.level
        )
        loss = PenalizedLoss(self.terms, self.beta, self.schedule.penalty_parameter, penalty, w)
        yield from solve_subproblem(subproblem, loss, self._compute_residuals(w), tolerance=1.0)

        self.beta = loss.beta
        self.v[columns] = penalty.beta
        self._set_model(np.where(penalty.curvature > 0, 0.0, subproblem.z[:-1]), subproblem.z[-1])

    def _compute_residuals(self, w: Floats) -> Floats:
        return self.terms.target - self.rows.dot(w, self.b)

    def _build_candidate(self, solver_name: str) -> Candidate:
        problem = self.problem
        w = self.w[self.columns]
        residuals = self._compute_residuals(w)
        primal = problem.compute_penalty(w) + compute_total_loss(self.terms, residuals)
        scaled_beta = problem.compute_dual_scaling(self.dual_weights) * self.beta
        dual = compute_separable_dual(self.terms, scaled_beta) - problem.compute_penalty_conjugate(
            self.dual_weights
        )
        dual -= self.b * float(self.beta.sum())  # the approximate cost of making β feasible
        iterate = Iterate(self.beta, self.w, self.data.to_original_intercept(self.w, self.b))
        return Candidate(iterate, build_estimate(self.terms, self.beta, residuals, primal, dual), solver_name)


class _QuadraticModel(NamedTuple):
    """The loss's second-order approximation."""

    beta: Floats  # each row's slope, which the steps update
    curvature: Floats  # each row's
    column_curvature: Floats  # Σ curvature·x²
    b_curvature: float  # Σ curvature, or 0 without an intercept


def _take_proximal_steps(
    problem: Problem, rows: Rows, loss: SmoothedLoss, z: Floats, residuals: Floats
) -> Interruptible:
    """Take proximal Newton steps, updating z = (w, b) and `residuals` in place."""
    columns = rows.to_transposed()
    max_passes = max(MAX_PASSES, int(MIN_STEP_ENTRIES / (rows.entry_count + rows.n)))
    objective = loss.compute_value(residuals) + problem.compute_penalty(z[:-1])
    for _ in range(MAX_PROXIMAL_STEPS):
        loss.set_residuals(residuals)
        curvature = np.maximum(
            loss.curvature, MIN_CURVATURE_FRACTION * loss.mean_curvature * (loss.terms.cost > 0)
        )
        diagonal = rows.sum_column_squares(curvature, float(problem.terms.has_intercept))
        model = _QuadraticModel(loss.beta.copy(), curvature, diagonal[:-1], float(diagonal[-1]))
        new_z = z.copy()
        violation = _run_coordinate_descent(columns.data, model, problem.l1, problem.l2, new_z, max_passes)
        change = new_z - z
        score_change = rows.dot(change, change[-1])
        for _ in range(MAX_BACKTRACKS):
            trial = loss.compute_value(residuals - score_change) + problem.compute_penalty(
                z[:-1] + change[:-1]
            )
            if trial <= objective:
                break
            change /= 2
            score_change /= 2
        else:
            return
        objective = trial
        z += change
        residuals -= score_change
        yield None
        if violation <= SUPPORT_TOLERANCE * problem.l1:
            return


@compiled
def _run_coordinate_descent(
    columns: RowData, model: _QuadraticModel, l1: float, l2: float, z: Floats, max_passes: int
) -> float:
    """Minimize `model` plus the penalty, in place. Return the maximum violation of the first pass."""
    beta, curvature, column_curvature, b_curvature = model
    initial_violation = 0.0
    for pass_index in range(max_passes):
        is_full_pass = pass_index % FULL_PASS_INTERVAL == 0
        if b_curvature > 0:
            shift = 0.0
            for i in range(len(beta)):
                shift += beta[i] / b_curvature
            for i in range(len(beta)):
                beta[i] -= shift * curvature[i]
            z[-1] += shift
        max_violation = 0.0
        for j in range(len(column_curvature)):
            if column_curvature[j] == 0 or (z[j] == 0 and not is_full_pass):
                continue
            w = apply_soft_threshold(column_curvature[j] * z[j] + compute_row_dot(columns, j, beta), l1) / (
                column_curvature[j] + l2
            )
            change = w - z[j]
            if change != 0:
                z[j] = w
                max_violation = max(max_violation, abs(change) * column_curvature[j])
                start, stop = get_row_range(columns, j)
                for k in range(start, stop):
                    i, x = get_entry(columns, j, k)
                    beta[i] -= change * x * curvature[i]
        if pass_index == 0:
            initial_violation = max_violation
        elif is_full_pass and max_violation <= PASS_REDUCTION * min(initial_violation, l1):
            break
    return initial_violation
