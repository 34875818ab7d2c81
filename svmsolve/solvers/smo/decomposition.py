"""The `smo` solver: decomposition of the dual (Platt, 1998; Joachims, 1999), for any kernel.

There are three nested loops:

1. An outer iteration, here, shrinks the problem to an active set of rows near the margin, and reduces their
   KKT violation. The other rows keep their β, and gradient.py reconstructs their gradient only on demand.
2. working_sets.py optimizes the active set in working sets of about a thousand rows.
3. pair_steps.py optimizes one working set, two rows at a time.

The driver needs a small duality gap, but the loops measure violations. `_choose_target` relates the two.

A cold start first solves samples of increasing size, so that most rows are first scored by a good model and
never become support vectors. The loops use float32 kernel values, and gradient.py controls their error.
"""

from collections.abc import Callable, Generator, Sequence
from itertools import pairwise

import numpy as np

from svmsolve.certificate.bounds import Certificate, get_dual_weights
from svmsolve.certificate.formulations import get_formulation
from svmsolve.certificate.nu import to_feasible_sides
from svmsolve.certificate.objectives import UNKNOWN_BOUNDS, ObjectiveBounds
from svmsolve.certificate.rounding import SCORE_ROUNDING
from svmsolve.certificate.stopping import compute_bounds
from svmsolve.compute.arrays import Array, Floats, Indices
from svmsolve.compute.kernel.caches import CacheBuffer
from svmsolve.compute.kernel.gram import Gram
from svmsolve.compute.matrix.sampling import sample_rows
from svmsolve.problem.problem import Problem
from svmsolve.problem.qp_terms import QPTerms
from svmsolve.solvers.protocol import Candidate, CandidateGenerator, Interruptible, Settings
from svmsolve.solvers.smo.gradient import LazyGradient, MixedPrecision, multiply_in_slices
from svmsolve.solvers.smo.state import DualState, create_zero_state
from svmsolve.solvers.smo.tolerances import (
    OUTER_REDUCTION,
    ROUNDING_TOLERANCE,
    compute_shrinking_threshold,
    compute_target_violation,
)
from svmsolve.solvers.smo.working_sets import MAX_SINGLE_SET_ROWS, WORKING_SET_SIZE, optimize_active_set

SAMPLE_GROWTH = 4  # from one sample to the next
MAX_SAMPLE_SOLVES = 3  # per sample, since its tolerance may tighten as it is solved
ACTIVE_PER_MOVING_ROW = 1.6  # a cap on the active set, since scores may cluster near the margin
EXTRA_ACTIVE_ROWS = WORKING_SET_SIZE // 8  # allowed beyond that cap, for when few rows are moving
MAX_ACTIVE_FRACTION = 0.8  # a larger active set takes all rows, and so reuses the cached kernel values
COUNT_INTERVAL = 1.05  # growth of the work between counts of the moving rows, which cost a pass
MIN_LOOSE_MAX_ITER = 10  # a smaller max_iter asks for a partial solve, so one iteration must not complete it
FALLBACK_PASSES = 2  # Newton's method makes one to start, and one after each outer iteration

type WorkLimit = Callable[[int], float]  # multiply-adds, given the number of moving rows


class Decomposition:
    """The outer loop."""

    def __init__(self, problem: Problem, settings: Settings, work_limit: WorkLimit | None) -> None:
        self.problem = problem
        self.settings = settings
        terms = problem.terms
        self.ridge = terms.compute_ridge()
        self.state = create_zero_state(problem)
        cache_bytes = settings.cache_bytes / settings.concurrent_solve_count
        self.cache_memory = CacheBuffer(cache_bytes)
        self.precision = MixedPrecision(problem, cache_bytes)

        self.work_limit = work_limit
        self.work = 0.0
        self._next_count_work = 0.0
        self.is_over_limit = False
        # True for the first outer iteration from a cold start, if the rows fit in one working set.
        self.skips_shrinking = len(problem.weighted_indices) <= MAX_SINGLE_SET_ROWS and settings.start is None
        if problem.has_margin_parameter and problem.is_regression:
            self.skips_shrinking = False  # a ν-SVR needs too many steps to take them all on every row

    def generate_candidates(self, should_stop: Callable[[ObjectiveBounds], bool]) -> CandidateGenerator:
        yield from self._initialize_state()
        if self.is_over_limit:
            return
        self.lazy_gradient = LazyGradient(self.state)
        target_gap = self.settings.tol
        gap = 1.0
        while True:
            yield from self._run_iteration(self._choose_target(gap, target_gap))
            self.skips_shrinking = False
            estimate = self._estimate_bounds()
            certificate = yield self._build_candidate(estimate)
            if self.is_over_limit or self.state.is_optimum_unreachable() or should_stop(estimate):
                return
            gap = estimate.stopping_gap
            if certificate is not None:
                self._load_certificate(certificate)
                gap = compute_bounds(self.problem, certificate).stopping_gap
            if gap <= target_gap:  # the driver resumed, so it needs a smaller gap, such as for the polish
                gap = max(gap, ROUNDING_TOLERANCE)
                target_gap = OUTER_REDUCTION * gap

    def _initialize_state(self) -> CandidateGenerator:
        """Set β, and every row's gradient."""
        state = self.state
        start = self.settings.start
        cached = self.settings.cached_products
        if start is not None and not start.beta.any():  # equivalent to a cold start
            start = None
        if start is not None:
            state.beta = (start.beta if cached is None else cached.beta).copy()
            if self.problem.has_margin_parameter:
                state.beta = to_feasible_sides(self.problem, state.beta)
            cached = cached or self.settings.estimated_products
            if cached is not None and np.allclose(state.beta, cached.beta, rtol=SCORE_ROUNDING, atol=0):
                state.gradient = self._convert_to_gradient(cached.products, state.rows)
            else:
                yield from self._update_gradient(self.problem.weighted_indices)
        elif self.problem.has_nu:
            yield from self._start_by_allocation()
        else:
            yield from self._start_from_samples()

    def _draw_samples(self) -> list[Indices]:
        """Return samples of increasing size, from one that fits in a working set up to all rows."""
        indices = self.problem.weighted_indices
        samples = [indices]
        while len(samples[0]) > MAX_SINGLE_SET_ROWS:
            samples.insert(0, sample_rows(indices, SAMPLE_GROWTH ** -len(samples)))
        return samples

    def _start_by_allocation(self) -> CandidateGenerator:
        """Start a one-class or ν problem, whose nonzero sums make β = 0 infeasible.

        Each sample, and finally the full set, allocates the sums by the gradient of the previous one's model.
        """
        state = self.state
        terms = self.problem.terms
        samples = self._draw_samples()
        for rows in samples:
            factor = float(terms.cost.sum() / terms.cost[rows].sum())  # the sample represents all rows
            sides = [side.take(rows).scale_costs(factor) for side in self.problem.sides]
            if rows is samples[0]:
                state.beta[rows] = _allocate_proportionally(sides)
            yield from self._update_gradient(rows)
            state.beta[rows] = allocate_greedily(sides, state.gradient[rows])
            yield from self._update_gradient(rows)
            sample = state.take_subset(rows)
            sample.terms = sample.terms.scale_costs(factor)
            if len(samples) > 1:
                yield from self._solve_sample(sample, np.ones(len(rows), bool))
            if rows is not samples[-1]:
                yield from self._solve_sample(sample, _select_active_set(sample))
            state.store_subset(rows, sample)

    def _start_from_samples(self) -> CandidateGenerator:
        """Solve each sample coarsely, starting from the previous one. The outer loop solves the full set."""
        for rows, next_rows in pairwise(self._draw_samples()):
            sample = self.state.take_subset(rows)
            yield from self._solve_sample(sample, _select_active_set(sample))
            self.state.store_subset(rows, sample)
            yield self._build_candidate(UNKNOWN_BOUNDS, sample)
            yield from self._update_gradient(np.setdiff1d(next_rows, rows, assume_unique=True))

    def _solve_sample(self, sample: DualState, is_active: Array) -> Interruptible:
        """Run one coarse outer iteration, and then update the gradient of every row of the sample."""
        active = sample.take_subset(np.flatnonzero(is_active))
        old_beta = active.beta.copy()
        for _ in range(MAX_SAMPLE_SOLVES):
            violation, b = active.find_max_violation()
            if violation <= active.get_sample_tolerance(violation, b):
                break
            yield from self._optimize_active_set(active, active.get_sample_tolerance(violation, b))
        change = active.beta - old_beta
        sample.store_subset(np.flatnonzero(is_active), active)
        moved = np.flatnonzero(change)
        sample.gradient[~is_active] -= self.precision.gram.compute_product(
            active.rows[moved], change[moved], sample.rows[~is_active]
        )

    def _choose_target(self, gap: float, target_gap: float) -> float:
        """Return the violation for the next outer iteration to reach, given the current and final gaps."""
        violation, b = self.state.find_max_violation()
        scale = self.state.get_score_scale(violation, b)
        if self.skips_shrinking and (self.settings.max_iter or MIN_LOOSE_MAX_ITER) >= MIN_LOOSE_MAX_ITER:
            # No inactive row can undo this iteration, so it can solve the problem completely.
            return scale * target_gap  # this violation gives a gap of about the same size
        # The gap is roughly proportional to the violation. Aim at half of the violation that this predicts.
        kkt_tolerance = violation / scale * target_gap / min(gap, 1.0) / 2
        return scale * compute_target_violation(violation / scale, kkt_tolerance)

    def _run_iteration(self, target: float) -> Interruptible:
        """Select an active set, and reduce its violation to `target`."""
        state = self.state
        violation, old_b = state.find_max_violation()
        yield from self.lazy_gradient.reconstruct_gradient(
            self.precision.gram, old_b, _get_shrinking_threshold(state, violation, old_b)
        )
        indices = np.flatnonzero(_select_active_set(state))
        max_active_count = max(MAX_ACTIVE_FRACTION * len(self.problem.weighted_indices), MAX_SINGLE_SET_ROWS)
        if self.skips_shrinking or len(indices) > max_active_count:
            indices = self.problem.weighted_indices
        active = state.take_subset(indices)
        if self.precision.needs_correction(state.beta, active, target):
            exact_gradient = yield from self._compute_gradient(self.precision.exact_gram, active.rows)
            self.precision.replace_gradient(state.beta, active, exact_gradient)
        old_gradient = active.gradient.copy()
        old_epsilon = active.terms.epsilon

        if not (yield from self._optimize_active_set(active, target)):  # the limit of float32's resolution
            self.precision.disable_float32()

        state.store_subset(indices, active)
        if len(indices) == len(self.problem.weighted_indices):  # every row was active, so none is stale
            self.lazy_gradient = LazyGradient(state)
            return
        _, b = active.find_max_violation()
        max_change = abs(active.gradient - old_gradient).max(initial=0) + abs(b - old_b)
        max_change += abs(active.terms.epsilon - old_epsilon)  # nonzero in a ν problem
        self.lazy_gradient.record_iteration(indices, max_change)
        # The gap estimate needs the true gradient only for the rows that may now be moving.
        yield from self.lazy_gradient.reconstruct_gradient(self.precision.gram, b, shrinking_threshold=0.0)

    def _optimize_active_set(self, active: DualState, target: float) -> Generator[None, object, bool]:
        support_count = int(np.count_nonzero(self.state.beta))

        def record_work(work: float) -> bool:
            self.work += work
            self.is_over_limit = self._has_exceeded_limit(active, support_count)
            return self.is_over_limit

        return optimize_active_set(self.precision.gram, active, target, self.cache_memory, record_work)

    def _has_exceeded_limit(self, active: DualState, support_count: int) -> bool:
        if self.work_limit is None:
            return False
        # A fallback solver must begin with passes over all the support vectors.
        value_count = 0 if self.precision.exact_gram.has_cheap_products else self.problem.n * support_count
        fallback_work = FALLBACK_PASSES * self.precision.exact_gram.cost * value_count
        # Skip counting the moving rows below the lowest possible limit, and soon after the last count.
        if self.work <= max(fallback_work + self.work_limit(0), self._next_count_work):
            return False
        self._next_count_work = COUNT_INTERVAL * self.work
        return self.work > fallback_work + self.work_limit(active.count_moving())

    def _convert_to_gradient(self, products: Floats, rows: Indices) -> Floats:
        """Return the gradient of `rows`, given their Kβ."""
        return self.state.terms.target[rows] - products - self.ridge[rows] * self.state.beta[rows]

    def _compute_gradient(self, gram: Gram, rows: Indices) -> Generator[None, object, Floats]:
        products = yield from multiply_in_slices(gram, self.state.beta, rows)
        return self._convert_to_gradient(products, rows)

    def _update_gradient(self, rows: Indices) -> Interruptible:
        self.state.gradient[rows] = yield from self._compute_gradient(self.precision.gram, rows)

    def _load_certificate(self, certificate: Certificate) -> None:
        """Continue from a certificate's β and its float64 scores."""
        state = self.state
        state.beta = certificate.beta.copy()
        products = certificate.products
        if certificate.w is not None:
            # A linear certificate's products come from its own w and the uncentered rows. SMO needs Kβ.
            products = self.problem.linear.centered.dot(get_dual_weights(self.problem, certificate))
        self.precision.replace_gradient(state.beta, state, self._convert_to_gradient(products, state.rows))
        self.lazy_gradient = LazyGradient(state)

    def _estimate_bounds(self) -> ObjectiveBounds:
        state = self.state
        _, b = state.find_max_violation()
        residuals = state.gradient + self.ridge * state.beta
        norm_squared = float(state.beta @ (state.terms.target - residuals))
        margin_parameter = abs(state.terms.epsilon)
        return get_formulation(self.problem).estimate_bounds(
            state.beta, residuals - b, b, margin_parameter, norm_squared
        )

    def _build_candidate(self, estimate: ObjectiveBounds, sample: DualState | None = None) -> Candidate:
        """Return the current iterate. Its b comes from the rows of `sample`, or by default from all rows."""
        _, b = (sample or self.state).find_max_violation()
        return Candidate(self.problem.build_iterate(self.state.beta.copy(), b), estimate, "smo")


def _get_shrinking_threshold(state: DualState, violation: float, b: float) -> float:
    scale = state.get_score_scale(violation, b)
    return scale * compute_shrinking_threshold(violation / scale)


def _select_active_set(state: DualState) -> Array:
    """Shrinking: return a mask of the rows for the next outer iteration to optimize."""
    if not state.beta.any():
        return state.terms.cost > 0
    violation, b = state.find_max_violation()
    row_violations = state.compute_row_violations(b)
    is_active = row_violations > -_get_shrinking_threshold(state, violation, b)
    max_count = int(ACTIVE_PER_MOVING_ROW * np.count_nonzero(row_violations >= 0)) + EXTRA_ACTIVE_ROWS
    if np.count_nonzero(is_active) > max_count:
        is_active = row_violations >= np.partition(row_violations, -max_count)[-max_count]
    return is_active


def _allocate_proportionally(sides: Sequence[QPTerms]) -> Floats:
    """Initialize β by dividing each `side.total` among its rows, in proportion to their bounds."""
    side_bounds = [side.upper_bound + side.lower_bound for side in sides]
    return np.asarray(
        sum(
            bounds * (side.total / (bounds.sum() or 1.0))
            for side, bounds in zip(sides, side_bounds, strict=True)
        )
    )


def allocate_greedily(sides: Sequence[QPTerms], gradient: Floats) -> Floats:
    """Initialize β by filling rows to their bounds in gradient order, until the sum equals `side.total`."""
    beta = np.zeros(len(gradient))
    ascending = np.argsort(gradient)
    for side in sides:
        order = ascending[::-1] if side.total > 0 else ascending
        capacity = (side.upper_bound - side.lower_bound)[order]
        remaining = abs(side.total) - (np.cumsum(capacity) - capacity)
        beta[order] += np.sign(side.total) * np.clip(remaining, 0, capacity)
    return beta


def generate_candidates(
    problem: Problem,
    settings: Settings,
    work_limit: WorkLimit | None = None,
    should_stop: Callable[[ObjectiveBounds], bool] = lambda estimate: False,
) -> CandidateGenerator:
    """The generator ends when its work exceeds `work_limit`, or when `should_stop(estimate)` is true."""
    return Decomposition(problem, settings, work_limit).generate_candidates(should_stop)
