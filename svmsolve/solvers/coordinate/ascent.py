"""The `coordinate` solver: dual coordinate ascent with shrinking, for wide sparse data.

The method is that of Hsieh, Chang, Lin, Keerthi and Sundararajan (2008): maximize the dual in one β_i at a
time, keeping w = Σβx up to date. Theirs has no unregularized intercept. Here the method of multipliers drives
the imbalance e = Σβ − s to zero, and its multiplier is b: a pass maximizes dual − b·e − ρe²/2, then b += ρe.

An outer iteration makes passes over a shrinking active set, and then checks all rows. Later ones end with SMO
steps on the rows of largest violation. passes.py has the inner loop, and the damping of dominant columns.
"""

import math
from itertools import count

import numpy as np

from svmsolve.certificate.kkt import compute_dual_gradient, compute_free_mask, compute_violations
from svmsolve.certificate.objectives import ObjectiveBounds, compute_dual_objective, compute_separable_dual
from svmsolve.certificate.postprocessing import optimize_intercept
from svmsolve.certificate.stopping import estimate_bounds
from svmsolve.compute.arrays import Floats, Indices
from svmsolve.compute.matrix.rows import SAMPLE_ROWS
from svmsolve.problem.data import compute_linear_gram
from svmsolve.problem.problem import Iterate, Problem
from svmsolve.solvers.coordinate.passes import ROW_DTYPE, STATE_DTYPE, AscentWorkspace, Damping, run_passes
from svmsolve.solvers.protocol import Candidate, CandidateGenerator, Settings
from svmsolve.solvers.smo.pair_steps import solve_working_set
from svmsolve.solvers.smo.tolerances import STEPS_PER_ROW, WORKING_SET_REDUCTION

PENALTY_FRACTION = 0.05  # ρ over a row's curvature; more shortens every step, and less makes b lag
HINGE_WIDTH = 0.05  # the smoothing width assumed in choosing ρ, since clipping a step acts like smoothing
RELAXATION = 1.5  # over-relaxation, which saves a third of the passes on text
SMOOTH_RELAXATION = 1.1  # under a smooth loss the rows interact less
PASSES_PER_ITERATION = 8  # an outer iteration's visit budget is this many times n,
MIN_ITERATION_VISITS = 20_000  # and at least this, so that tiny problems spend their time in compiled code
SLICE_ENTRIES = 50_000_000  # read between returns to Python, which handles Ctrl-C
MIN_CURVATURE = 1e-50  # for an empty row, whose β goes straight to a bound
MIN_DAMPING_GAP = 0.01  # after an outer iteration; with a smaller gap, damping costs more than it saves
REDAMPING_FRACTION = 0.5  # the damping is recomputed when the number of free rows falls to this fraction
TINY_C = 0.05  # C‖x‖², under which it pays to test whether most β end at a bound
MIN_BOUND_FRACTION = 0.85  # of the rows, for that test to pass
INITIAL_SHRINKING_THRESHOLD = 0.05  # after a start at the bounds
FIRST_SMO_ITERATION = 3  # most solves end sooner, and need no SMO steps
WORKING_SET_SIZE = 128  # for those steps; its kernel matrix is cheap relative to an outer iteration


class CoordinateAscent:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.terms = terms = problem.terms
        self.rows = np.zeros(problem.n, ROW_DTYPE)
        self.rows["target"] = terms.target
        self.rows["lower_bound"] = terms.lower_bound
        self.rows["upper_bound"] = terms.upper_bound
        self.rows["ridge"] = terms.compute_ridge()
        self.state_array = np.zeros(1, STATE_DTYPE)
        self.state = self.state_array[0]
        self.state["imbalance"] = -terms.total
        self.state["shrinking_threshold"] = self.state["mean_gain"] = np.inf
        self.state["random_state"] = 1
        self.w = np.zeros(problem.linear.rows.d)  # for the damped columns
        self._set_damping(Damping.create_empty())
        self.damping_row_count = math.inf  # the number of free rows when the damping was last computed

    def _set_damping(self, damping: Damping) -> None:
        terms = self.terms
        self.damping = damping
        self.data = damping.scale_columns(self.problem.linear.centered)
        self.rho = self._choose_penalty_parameter() if terms.has_intercept else 0.0
        relaxation = SMOOTH_RELAXATION if terms.smoothing_width else RELAXATION
        # Over-relaxing the ρ term too would make b oscillate.
        curvature = (self.data.squared_norms + self.rows["ridge"]) / relaxation + self.rho
        self.rows["step_size"] = 1 / np.maximum(curvature, MIN_CURVATURE)

    def _choose_penalty_parameter(self) -> float:
        """Return ρ. A small C makes every β small, and so the imbalance. ρ must grow for b to keep moving."""
        problem = self.problem
        curvature = self._estimate_squared_norm()
        if self.terms.smoothing_width:
            curvature += self.terms.smoothing_width / problem.mean_cost
        elif not problem.is_hard_margin and not problem.has_nu:
            curvature = min(curvature + HINGE_WIDTH / problem.mean_cost, curvature / PENALTY_FRACTION)
        return PENALTY_FRACTION * curvature or 1 / float(self.terms.cost.max())

    def _estimate_squared_norm(self) -> float:
        """Return the median ‖x‖² of a sample. In raw counts a few long rows dominate the mean."""
        indices = self.problem.weighted_indices
        squared_norms = self.data.squared_norms[indices[:: 1 + len(indices) // SAMPLE_ROWS]]
        squared_norms = np.sort(squared_norms[squared_norms > 0])
        return float(squared_norms[len(squared_norms) // 2]) if len(squared_norms) else 0.0

    def generate_candidates(self, settings: Settings) -> CandidateGenerator:
        problem = self.problem
        active = problem.weighted_indices.copy()
        start = settings.start
        if start is not None and start.w is not None:
            b = problem.linear.to_centered_intercept(start.w, start.b) if self.terms.has_intercept else 0.0
            self._set_iterate(start.beta, problem.linear.compute_dual_weights(start.beta), b)
        elif self._has_tiny_cost():
            active = self._start_at_bounds()
        target_gap = settings.tol / 2  # a pass slightly underestimates the gap
        slice_visits = 1 + SLICE_ENTRIES * problem.n // max(1, self.data.entry_count)
        max_visits = max(PASSES_PER_ITERATION * problem.n, MIN_ITERATION_VISITS)
        for iteration in count():
            workspace = AscentWorkspace(
                self.rows, self.state_array, self.w, active, self.rho, self.terms.epsilon, self.damping
            )
            self.state["active_count"] = len(active)
            visit_count = 0
            has_converged = False
            while visit_count < max_visits and not has_converged:
                # The target is relative to the dual objective, which is recomputed as the visits double.
                gain = compute_separable_dual(self.terms, self.rows["beta"].copy())
                w = self.damping.compute_weights(self.w)
                dual = compute_dual_objective(gain, float(w @ w))
                doubling_visits = max(visit_count, 2 * problem.n, MIN_ITERATION_VISITS // 4)
                visit_budget = min(doubling_visits, slice_visits, max_visits - visit_count)
                has_converged = run_passes(self.data.data, workspace, target_gap * abs(dual), visit_budget)
                visit_count += visit_budget
                yield None
            beta = self.rows["beta"].copy()
            residuals = self._compute_residuals()
            iterate, estimate = self._evaluate_iterate(beta, residuals)
            yield Candidate(iterate, estimate, "coordinate")
            if has_converged:  # but the driver resumed, so it needs a smaller gap
                target_gap /= 2
            gradient = compute_dual_gradient(self.terms, beta, residuals)
            row_violations = compute_violations(self.terms, beta, gradient)
            if iteration >= FIRST_SMO_ITERATION:
                self._take_smo_steps(row_violations, gradient)
            if self.data.is_sparse and (len(self.damping.columns) or estimate.gap > MIN_DAMPING_GAP):
                self._update_damping()
            active = np.flatnonzero(
                (row_violations >= -self.state["shrinking_threshold"]) & (self.terms.cost > 0)
            )

    def _update_damping(self) -> None:
        free = np.flatnonzero(compute_free_mask(self.terms, self.rows["beta"]))
        if not 0 < len(free) < REDAMPING_FRACTION * self.damping_row_count:
            return
        self.damping_row_count = len(free)
        w = self.damping.compute_weights(self.w)
        dual_weights = self.damping.compute_dual_weights(self.w)
        self._set_damping(Damping.from_rows(self.problem.linear.centered.take(free)))
        self.w = self.damping.initialize_offsets(dual_weights, w)

    def _take_smo_steps(self, row_violations: Floats, gradient: Floats) -> None:
        """Optimize the rows of largest violation in pairs.

        Near-duplicate rows with different targets undo each other's coordinate steps, so the passes that they
        need to reach their bounds grow with C. One pair step gets there.
        """
        size = min(WORKING_SET_SIZE, len(row_violations))
        working_set = np.argpartition(row_violations, -size)[-size:]
        rows = self.data.take(working_set)
        terms = self.terms.take(working_set)
        K = compute_linear_gram(rows) + np.diag(terms.compute_ridge())
        old_beta = self.rows["beta"][working_set]
        tolerance = WORKING_SET_REDUCTION * row_violations[working_set].max()
        beta, _ = solve_working_set(
            K, terms, old_beta, gradient[working_set], tolerance, STEPS_PER_ROW * size
        )
        self.rows["beta"][working_set] = beta
        self.w += rows.combine_rows(beta - old_beta)[:-1]

    def _set_iterate(self, beta: Floats, w: Floats, b: float) -> None:
        self.rows["beta"] = beta
        self.w = w
        self.state["b"] = b
        self.state["imbalance"] = beta.sum() - self.terms.total

    def _compute_residuals(self) -> Floats:
        """For the hinge, this first sets b to its optimum, which the multiplier updates approach slowly."""
        terms = self.terms
        residuals = terms.target - self.data.dot(self.w, self.state["b"])
        if terms.has_intercept and not terms.smoothing_width and not self.problem.is_hard_margin:
            shift = optimize_intercept(terms, residuals)
            self.state["b"] += shift
            residuals -= shift
        return residuals

    def _evaluate_iterate(self, beta: Floats, residuals: Floats) -> tuple[Iterate, ObjectiveBounds]:
        b = float(self.state["b"])
        w = self.damping.compute_weights(self.w)
        dual_weights = self.damping.compute_dual_weights(self.w)
        # Making β feasible will lower the dual objective by about b × imbalance.
        dual_norm_squared = float(dual_weights @ dual_weights) + 2 * b * float(self.state["imbalance"])
        estimate = estimate_bounds(self.terms, beta, residuals, b, float(w @ w), dual_norm_squared)
        return Iterate(beta, w, self.problem.linear.to_original_intercept(w, b)), estimate

    def _has_tiny_cost(self) -> bool:
        if self.terms.smoothing_width or self.terms.epsilon or self.problem.is_hard_margin:
            return False
        return bool(self.problem.mean_cost * self.data.squared_norms.mean() < TINY_C)

    def _start_at_bounds(self) -> Indices:
        """At a tiny C most β end at a bound, so start there if the scores agree. Return the active set."""
        terms = self.terms
        bound = np.where(terms.target > 0, terms.upper_bound, terms.lower_bound)
        if abs(bound.sum() - terms.total) > (1 - MIN_BOUND_FRACTION) / 2 * terms.cost.sum():
            return self.problem.weighted_indices.copy()
        w = self.problem.linear.compute_dual_weights(bound)
        residuals = terms.target - self.data.dot(w)
        b = optimize_intercept(terms, residuals)
        residuals -= b
        is_at_bound = bound * residuals > 0
        if terms.cost @ is_at_bound < MIN_BOUND_FRACTION * terms.cost.sum():
            return self.problem.weighted_indices.copy()
        beta = bound * is_at_bound
        if terms.has_intercept:  # the row that b put on the margin absorbs the imbalance
            i = np.argmin(abs(residuals))
            beta[i] = np.clip(beta[i] + terms.total - beta.sum(), terms.lower_bound[i], terms.upper_bound[i])
        self._set_iterate(beta, w + self.problem.linear.compute_dual_weights(beta - bound), b)
        return np.flatnonzero(compute_violations(terms, beta, residuals) > -INITIAL_SHRINKING_THRESHOLD)


def generate_candidates(problem: Problem, settings: Settings) -> CandidateGenerator:
    return CoordinateAscent(problem).generate_candidates(settings)
