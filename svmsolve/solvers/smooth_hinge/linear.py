"""The augmented Lagrangian method of smoothing.py for the linear kernel, on centered rows.

Rennie (Smooth Hinge Classification, 2005) minimizes

    J = 1ᵀ h(y ∗ Xw) + (λ/2) wᵀw        (4)
    ∂J/∂w = Xᵀ(y ∗ h′(y ∗ Xw)) + λw      (5)

With C = 1/λ, our objective is C·J, and β̂ = −C y ∗ h′ is the smoothed loss's slope. So the gradient is
w − Xᵀβ̂. We add an intercept, as the weight of a constant last feature: z = (w, b) and x̃ = (x, 1).

A large problem starts from the solution of a sample. Each outer iteration then optimizes an active set of
rows near the margin, while the others keep their β. That is a proximal step on a block of the dual.
"""

import math
from collections.abc import Callable, Generator
from typing import NamedTuple, Protocol

import numpy as np

from svmsolve.certificate.kkt import compute_dual_gradient, compute_free_mask, compute_violations
from svmsolve.certificate.stopping import estimate_bounds
from svmsolve.compute.arrays import Floats, Indices
from svmsolve.compute.matrix.rows import Rows
from svmsolve.problem.problem import Iterate, Problem
from svmsolve.problem.qp_terms import QPTerms
from svmsolve.solvers.protocol import Candidate, CandidateGenerator, Interruptible
from svmsolve.solvers.smooth_hinge.lagrangian import PenaltySchedule, solve_subproblem
from svmsolve.solvers.smooth_hinge.smoothing import Direction, SmoothedLoss

MAX_FACTORIZED_COLUMNS = 4000  # the Hessian and its factor then take 256 MB
FACTOR_WORK_PER_ENTRY = 2000  # multiply-adds allowed for a factorization, per stored entry: about 50 passes
MIN_BUDGET_ENTRIES = 170_000  # smaller data gets the same budget, which is 1,000 columns and 10 ms

INTERCEPT_PENALTY = 1e-6  # on a change of b within an outer iteration, as a fraction of a typical |β|
MIN_SHRINKING_ROWS = 3000  # with fewer, sampling and shrinking cost more than they save
SAMPLE_FRACTION = 1 / 12  # its solve is cheap relative to the full one, and puts most rows in the right zone
SAMPLE_ERROR = 2.0  # a sample of k rows puts about this many times √(dk) of them in the wrong zone
MAX_SAMPLE_ITERATIONS = 5  # ties can keep a sample from ever reaching that error
SAMPLE_TOLERANCE = 100.0  # for `solve_subproblem`, whose last steps would only fit the sample's noise
MIN_ROWS_PER_COLUMN = 8  # a smaller sample says little about the model
ACTIVE_PER_MOVING_ROW = 2.0  # active rows for each whose β is moving, since the scores will shift
MAX_ACTIVE_FRACTION = 0.4  # a larger active set would save too little
# Limits on the number of inactive rows that cross the margin during an outer iteration:
MAX_ACCEPTED_CROSSING = 0.2  # of the curved rows, to accept the iteration and leave them to the next
MAX_RETAINED_CROSSING = 0.25  # of the active rows, for the retry to start from the new model


def can_factorize(rows: Rows) -> bool:
    """Whether factorizing the d × d Hessian is affordable."""
    max_work = FACTOR_WORK_PER_ENTRY * max(rows.entry_count, MIN_BUDGET_ENTRIES)
    return rows.d <= MAX_FACTORIZED_COLUMNS and rows.d**3 / 3 <= max_work


class DesignMatrix(NamedTuple):
    """The rows x̃ of one subproblem, and the penalty ½ Σ penalty_j z_j² on their weights."""

    rows: Rows
    constant: float  # the last feature: 1, or 0 without an intercept
    penalty: Floats  # 1 for each w_j. b has a weak proximal term, so that every subproblem has a minimum
    has_unit_penalty: bool = True  # False under an L1 penalty, where the entries differ and change

    def get_damped_penalty(self, loss: SmoothedLoss) -> Floats:
        """With no curved row, b has no curvature. It is then damped as if one row were curved."""
        if loss.curved_count:
            return self.penalty
        return np.append(self.penalty[:-1], self.penalty[-1] + loss.mean_curvature)


class DirectionRule(Protocol):
    """Turns gradients into search directions, for one subproblem."""

    has_exact_steps: bool
    max_steps: int

    def compute_direction(self, loss: SmoothedLoss, gradient: Floats, z: Floats) -> Floats: ...


type RuleFactory = Callable[[DesignMatrix], DirectionRule]


class LinearSubproblem:
    """A `Subproblem` in the weights z.

    `dual_weights` is Σβ̂x̃ − (0, s). At the optimum it is (w, 0): its last entry is the imbalance Σβ̂ − s, not
    b. It starts as the sum over the inactive rows, and is updated in place as β̂ changes.
    """

    def __init__(
        self, design: DesignMatrix, create_rule: RuleFactory, z: Floats, dual_weights: Floats
    ) -> None:
        self.z = z.copy()
        self.dual_weights = dual_weights
        self._design = design
        self._initial_b = z[-1]
        self._rule = create_rule(design)
        self.has_exact_steps = self._rule.has_exact_steps
        self.max_steps = self._rule.max_steps

    def update_gradient(self, loss: SmoothedLoss) -> float:
        rows, constant, penalty, _ = self._design
        rows.combine_rows(loss.beta_change, constant, self.dual_weights)
        self._gradient = self.z - self.dual_weights  # equation 5
        self._gradient[-1] = penalty[-1] * (self.z[-1] - self._initial_b) - self.dual_weights[-1]
        return float(self._gradient.dot(self._gradient))

    def compute_direction(self, loss: SmoothedLoss) -> Direction:
        rows, _, penalty, _ = self._design
        self._dz = dz = self._rule.compute_direction(loss, self._gradient, self.z)
        return Direction(rows.dot(dz, dz[-1]), self._gradient.dot(dz), dz.dot(dz * penalty))

    def take_step(self, step: float) -> None:
        self.z += step * self._dz


class LinearSolver:
    """The outer loop: the model z with its residuals, and the proximal center β with its dual weights.

    z and β are independent: an outer iteration moves z, and computes the next β from its residuals.
    """

    def __init__(
        self, problem: Problem, create_rule: RuleFactory, start: Iterate | None = None, tolerance: float = 1.0
    ) -> None:
        self.problem = problem
        self.terms = problem.terms
        self.rows = problem.linear.centered
        self.create_rule = create_rule
        self.start = start
        self.tolerance = tolerance
        self.schedule = PenaltySchedule(problem, start, is_factorized=can_factorize(self.rows))
        self.constant = float(self.terms.has_intercept)
        self.penalty = np.ones(self.rows.d + 1)
        # For one class b is as large as the scores, which may be far above 1.
        self.b_scale = max(1.0, self.terms.total * problem.data.kernel_scale)
        self.penalty[-1] = INTERCEPT_PENALTY * self.schedule.typical_beta / self.b_scale
        self.z = np.zeros(self.rows.d + 1)
        self.residuals = self.terms.target.copy()
        self.beta = np.zeros(problem.n)
        self.dual_weights = self._create_dual_weights()

    def generate_candidates(self, solver_name: str) -> CandidateGenerator:
        if self.start is None:
            yield from self._start_from_sample()
        else:
            self._start_from_iterate(self.start)
        while True:
            yield from self._run_iteration()
            yield self._build_candidate(solver_name)
            self.schedule.raise_level()
            # On separable data |β| may be far below C, and a penalty on C's scale would then freeze b.
            max_beta = max(self.beta.max(), -self.beta.min())
            if max_beta > 0:
                self.penalty[-1] = min(self.penalty[-1], INTERCEPT_PENALTY * max_beta)

    def _build_candidate(self, solver_name: str) -> Candidate:
        w = self.z[:-1]
        b = self.z[-1]
        dual_w = self.dual_weights[:-1]
        imbalance = self.dual_weights[-1]
        # Making β feasible will lower the dual objective by about b × imbalance.
        dual_norm_squared = dual_w @ dual_w + 2 * b * imbalance
        estimate = estimate_bounds(self.terms, self.beta, self.residuals, b, float(w @ w), dual_norm_squared)
        iterate = Iterate(self.beta, w, self.problem.linear.to_original_intercept(w, b))
        return Candidate(iterate, estimate, solver_name)

    def _create_dual_weights(self) -> Floats:
        """Return the dual weights at β = 0."""
        dual_weights = np.zeros(self.rows.d + 1)
        dual_weights[-1] = -self.terms.total
        return dual_weights

    def _compute_residuals(self, z: Floats) -> Floats:
        scores = self.rows.dot(z, z[-1])
        return np.subtract(self.terms.target, scores, out=scores)

    def _set_model(self, z: Floats) -> None:
        self.z = z
        self.residuals = self._compute_residuals(z)

    def _set_proximal_center(self, beta: Floats) -> None:
        self.beta = beta
        self.dual_weights = self.rows.combine_rows(beta, self.constant, self._create_dual_weights())

    def _estimate_proximal_center(self, margin_fraction: float) -> None:
        """Set it to the smoothed loss's slope. A row on the margin gets `margin_fraction` of its bound."""
        terms = self.terms
        if terms.smoothing_width or self.problem.is_hard_margin:
            return
        penalty_parameter = self.schedule.penalty_parameter
        proximal_center = margin_fraction * (
            terms.lower_bound + terms.upper_bound
        )  # one of a classifier's bounds is 0
        loss = SmoothedLoss(terms, proximal_center, penalty_parameter)
        loss.set_residuals(self.residuals)
        self._set_proximal_center(loss.beta)

    def _start_from_iterate(self, start: Iterate) -> None:
        assert start.w is not None
        b = self.constant * self.problem.linear.to_centered_intercept(start.w, start.b)
        self._set_model(np.append(start.w, b))
        if start.beta.any():
            self._set_proximal_center(start.beta)
        else:  # the model was fitted on other rows
            self._estimate_proximal_center(margin_fraction=0.5)

    def _start_from_sample(self) -> Interruptible:
        """Solve a sample until its smoothing width is within its own statistical error.

        The sample may start from a sample of its own. Its model and penalty parameter are kept, not its β.
        """
        problem = self.problem
        n = len(problem.weighted_indices)
        sample_size = max(SAMPLE_FRACTION * n, MIN_ROWS_PER_COLUMN * self.rows.d)
        if n < max(MIN_SHRINKING_ROWS, 3 * sample_size):
            return
        sample = LinearSolver(
            problem.take_sample(sample_size / n), self.create_rule, tolerance=SAMPLE_TOLERANCE
        )
        yield from sample._start_from_sample()
        for iteration in range(MAX_SAMPLE_ITERATIONS):
            if iteration:
                sample.schedule.raise_level()
            yield from sample._run_iteration()
            free = compute_free_mask(sample.terms, sample.beta)
            max_free_count = SAMPLE_ERROR * math.sqrt(self.rows.d * sample_size)
            if self.terms.smoothing_width or np.count_nonzero(free) <= max_free_count:
                break
        self._set_model(sample.z)
        has_larger_penalty = sample.schedule.penalty_parameter > self.schedule.penalty_parameter
        if has_larger_penalty and not problem.is_hard_margin and free.any():
            self.schedule.level = sample.schedule.level / 2  # more smoothing, for the sampling error
            self._estimate_proximal_center(
                margin_fraction=float(abs(sample.beta[free]).sum() / sample.terms.cost[free].sum())
            )

    def _run_iteration(self) -> Interruptible:
        """Try an active set, and extend it while too many other rows cross the margin. Fall back to all."""
        active = self._select_active_set()
        while active is not None and len(active) <= MAX_ACTIVE_FRACTION * self.problem.n:
            missed = yield from self._try_active_set(active)
            if len(missed) == 0:
                return
            active = np.sort(np.concatenate([active, missed]))
        # This updates `self.residuals` in place.
        subproblem, loss = yield from self._solve_on_rows(
            self.rows, self.terms, self.beta, self.residuals, self._create_dual_weights()
        )
        self.z = subproblem.z
        self.dual_weights = subproblem.dual_weights
        self.beta = loss.beta

    def _solve_on_rows(
        self, rows: Rows, terms: QPTerms, proximal_center: Floats, residuals: Floats, inactive_weights: Floats
    ) -> Generator[None, object, tuple[LinearSubproblem, SmoothedLoss]]:
        """`inactive_weights` are the dual weights of the other rows, which keep their β."""
        design = DesignMatrix(rows, self.constant, self.penalty)
        subproblem = LinearSubproblem(design, self.create_rule, self.z, inactive_weights)
        loss = SmoothedLoss(terms, proximal_center, self.schedule.penalty_parameter)
        # If C is infinite and the classes overlap, β diverges. Only accurate subproblem solves prove that.
        tolerance = (
            1 / max(1.0, abs(proximal_center).sum()) if self.problem.is_hard_margin else self.tolerance
        )
        yield from solve_subproblem(subproblem, loss, residuals, tolerance)
        return subproblem, loss

    def _compute_row_violations(self, residuals: Floats) -> Floats:
        return compute_violations(
            self.terms, self.beta, compute_dual_gradient(self.terms, self.beta, residuals)
        )

    def _select_active_set(self) -> Indices | None:
        """Return the rows of largest signed violation, or None if the iteration should use all rows."""
        n = self.problem.n
        if n < MIN_SHRINKING_ROWS or not self.beta.any():
            return None
        row_violations = self._compute_row_violations(self.residuals)
        count = int(ACTIVE_PER_MOVING_ROW * np.count_nonzero(row_violations >= 0))
        if not 0 < count <= MAX_ACTIVE_FRACTION * n:
            return None
        return np.flatnonzero(row_violations >= np.partition(row_violations, -count)[-count])

    def _try_active_set(self, active: Indices) -> Generator[None, object, Indices]:
        """Try an outer iteration on `active`. Return the rows to add, which is none if it is accepted."""
        rows = self.rows.take(active)
        proximal_center = self.beta[active]
        if np.count_nonzero(proximal_center != 0) < np.count_nonzero(self.beta != 0):
            inactive_weights = rows.combine_rows(-proximal_center, self.constant, self.dual_weights.copy())
        else:
            inactive_weights = self._create_dual_weights()  # exact, unlike the subtraction
        terms = self.terms.take(active)
        subproblem, loss = yield from self._solve_on_rows(
            rows, terms, proximal_center, self.residuals[active], inactive_weights
        )

        residuals = self._compute_residuals(subproblem.z)
        row_violations = self._compute_row_violations(residuals)
        row_violations[active] = 0
        crossed = np.flatnonzero(row_violations > 0)
        is_accepted = len(crossed) <= MAX_ACCEPTED_CROSSING * loss.curved_count
        if is_accepted or len(crossed) <= MAX_RETAINED_CROSSING * len(active):
            self.z = subproblem.z
            self.residuals = residuals
        if not is_accepted:
            return crossed
        self.dual_weights = subproblem.dual_weights
        self.beta = self.beta.copy()  # the last candidate still holds the old array
        self.beta[active] = loss.beta
        return np.empty(0, np.intp)
