"""SMO's middle loop: optimize the active set, one working set at a time.

A working set holds the rows of largest violation, and free rows to absorb their change. pair_steps.py
optimizes it on its own small kernel matrix. One product then updates the gradient of the other active rows.
"""

from collections.abc import Callable, Generator
from functools import cached_property

import numpy as np

from svmsolve.compute.arrays import Array, Floats, Indices
from svmsolve.compute.cuda.gram import DeviceGram
from svmsolve.compute.jit import compiled
from svmsolve.compute.kernel.caches import CacheBuffer
from svmsolve.compute.kernel.gram import Gram, combine_rows
from svmsolve.compute.matrix.row_loops import unsigned
from svmsolve.problem.qp_terms import QPTerms
from svmsolve.solvers.smo.cuda.working_sets import DeviceWorkingSets
from svmsolve.solvers.smo.state import DualState
from svmsolve.solvers.smo.tolerances import STEP_WORK, STEPS_PER_ROW, TARGET_FRACTION, WORKING_SET_REDUCTION

WORKING_SET_SIZE = 1024  # its matrix stays in the CPU cache, and is large enough to amortize its cost
MAX_SINGLE_SET_ROWS = 2000  # an active set this small is one working set; pair_steps.py allows 2047
# With more free rows than this, a working set is selected by similarity. On covtype that saves two thirds.
MIN_NEIGHBOR_FREE_ROWS = 1536
MAX_NEIGHBOR_COST = 120  # multiply-adds per kernel value; wider rows are nearly equidistant, and it adds 25%
NEIGHBOR_COUNT = WORKING_SET_SIZE * 3 // 4  # selected by similarity; the rest of the set is other violators
RETAINED_COUNT = WORKING_SET_SIZE // 2  # free rows that are otherwise kept from the previous working set
# A sweep is as many working sets as would cover the active set.
MAX_SWEEPS = 2500  # per outer iteration, so that one that cannot converge still ends
MAX_STALL_SWEEPS = 25  # without a new minimum violation; slow convergence has half as many, so this is noise


def optimize_active_set(
    gram: Gram,
    active: DualState,
    target: float,
    cache_memory: CacheBuffer,
    record_work: Callable[[float], bool],
) -> Generator[None, object, bool]:
    """Reduce the violation of `active` to `target`, in place. Return False if rounding prevents that.

    `record_work` receives the work of each iteration, and returns whether to stop.
    """
    optimizer: SingleWorkingSet | MultipleWorkingSets | DeviceWorkingSets
    if isinstance(gram, DeviceGram):
        optimizer = DeviceWorkingSets(gram, active)
    elif len(active.rows) <= MAX_SINGLE_SET_ROWS:
        optimizer = SingleWorkingSet(gram, active)
    else:
        optimizer = MultipleWorkingSets(gram, active, cache_memory)
    sweep_length = 1 + len(active.rows) // WORKING_SET_SIZE
    min_violation = np.inf
    stall_count = 0
    try:
        for _ in range(MAX_SWEEPS * sweep_length):
            violation, b = optimizer.get_violation()
            stall_count = 0 if violation < min_violation else stall_count + 1
            min_violation = min(violation, min_violation)
            if violation <= target or stall_count > MAX_STALL_SWEEPS * sweep_length:
                return violation <= target
            work = optimizer.optimize_working_set(violation, b, target)
            if not work:  # no β moved
                return False
            if record_work(work):
                return True
            yield None
        return False
    finally:
        optimizer.store_state()


def _update_beta(
    K: Array, working_set: DualState, b: float, tolerance: float
) -> tuple[Indices, Floats, float]:
    """Update `working_set.beta`. Return the rows that moved, their changes, and the work."""
    beta, step_count = working_set.solve_subproblem(K, b, tolerance, STEPS_PER_ROW * len(K))
    moved = np.flatnonzero(beta != working_set.beta)
    change = beta[moved] - working_set.beta[moved]
    working_set.beta = beta
    return moved, change, STEP_WORK * len(K) * step_count if len(moved) else 0.0


def _add_ridge(K: Array, working_set: DualState) -> None:
    if working_set.terms.smoothing_width:
        K.ravel()[:: len(K) + 1] += working_set.terms.compute_ridge()


class HostWorkingSets:
    """The base of the CPU optimizers, which update the active set in place."""

    _active: DualState

    def get_violation(self) -> tuple[float, float]:
        return self._active.find_max_violation()

    def store_state(self) -> None:
        """The active set is up to date already."""


class SingleWorkingSet(HostWorkingSets):
    """For an active set that is small enough to be one working set."""

    def __init__(self, gram: Gram, active: DualState) -> None:
        self._gram = gram.cache_submatrix(active.rows)
        self._active = active

    @cached_property
    def _K(self) -> Array:
        K = self._gram.compute_square_block(self._active.rows)
        _add_ridge(K, self._active)
        return K

    def optimize_working_set(self, violation: float, b: float, target: float) -> float:
        moved, change, work = _update_beta(self._K, self._active, b, tolerance=TARGET_FRACTION * target)
        self._active.gradient -= combine_rows(self._K, moved, change)
        return work


class MultipleWorkingSets(HostWorkingSets):
    """For a larger active set. Kernel rows that are likely to be needed again are cached."""

    def __init__(self, gram: Gram, active: DualState, cache_memory: CacheBuffer) -> None:
        self._uses_neighbors = gram.cost <= MAX_NEIGHBOR_COST and not active.terms.smoothing_width
        self._gram = gram.cache_submatrix(active.rows)
        self._active = active
        self._cache = cache_memory.get_cache(self._gram, active.rows)
        self._random = np.random.default_rng(0)
        self._previous_indices = np.empty(0, np.intp)

    def optimize_working_set(self, violation: float, b: float, target: float) -> float:
        active = self._active
        indices, K = self._cache.compute_block(self._select_working_set(violation, b))
        self._previous_indices = indices
        working_set = active.take_subset(indices)
        _add_ridge(K, working_set)
        tolerance = max(target / 2, WORKING_SET_REDUCTION * violation)
        moved, change, work = _update_beta(K, working_set, b, tolerance)
        if not len(moved):
            return 0.0
        active.beta[indices] = working_set.beta
        # A row that is still free will move again, so the cache keeps its kernel values.
        active.gradient -= self._cache.compute_product(
            indices[moved], change, should_cache=working_set.free_mask[moved]
        )
        if active.terms.smoothing_width:
            active.gradient[indices[moved]] -= working_set.terms.compute_ridge()[moved] * change
        return work + self._cache.cost * (K.size + len(moved) * len(active.rows))

    def _select_working_set(self, violation: float, b: float) -> Indices:
        """Select partner rows to absorb a change, and the largest violators in each direction."""
        active = self._active
        score_scale = active.get_score_scale(violation, b)
        priority = active.compute_row_violations(b) / score_scale
        free_mask = active.free_mask
        if self._uses_neighbors and np.count_nonzero(free_mask) > MIN_NEIGHBOR_FREE_ROWS:
            # Rows that interact should share a working set, so take the largest violator's neighbors.
            moving = np.flatnonzero(priority >= 0)
            similarity = self._gram.compute_similarity(active.rows[priority.argmax()], active.rows[moving])
            partners = _select_largest(similarity, moving, NEIGHBOR_COUNT)
        else:
            still_free = self._previous_indices[free_mask[self._previous_indices]]
            partners = self._random.permutation(still_free)[:RETAINED_COUNT]
        if violation > score_scale:
            # The largest violators are similar outliers. Early on, a random sample of violators gains more.
            priority = np.minimum(priority, np.minimum(priority, 1) * self._random.random(len(priority)))
        priority[_find_max_violators(active)] = np.inf
        priority[partners] = -np.inf  # they are selected already
        up_rows, down_rows = _split_by_direction(active, b)
        count = (WORKING_SET_SIZE - len(partners)) // 2
        if not len(down_rows):  # a step needs a row in each direction, even one with no violation
            down_rows = np.flatnonzero(active.beta > active.terms.lower_bound)
        is_selected = np.zeros(len(priority), bool)
        is_selected[partners] = True
        is_selected[_select_largest(priority[up_rows], up_rows, count)] = True
        is_selected[_select_largest(priority[down_rows], down_rows, count)] = True
        return np.flatnonzero(is_selected)


def _find_max_violators(active: DualState) -> Indices:
    """Return the maximal violating pair on each side of 0. A working set without them might take no step."""
    rows = np.zeros(4, np.intp)
    _fill_max_violators(active.terms, active.beta, active.gradient, rows)
    return rows


@compiled
def _fill_max_violators(terms: QPTerms, beta: Floats, gradient: Floats, rows: Indices) -> None:
    """Find the best row for each move: up from β ≥ 0, up from β < 0, down from β ≤ 0 and down from β > 0."""
    up_outward = up_inward = down_outward = down_inward = -np.inf
    for i in range(len(beta)):  # the maxima first, in a loop without branches
        up = gradient[i] if beta[i] != terms.upper_bound[i] else -np.inf
        down = -gradient[i] if beta[i] != terms.lower_bound[i] else -np.inf
        up_outward = max(up_outward, up if beta[i] >= 0 else -np.inf)
        up_inward = max(up_inward, up if beta[i] < 0 else -np.inf)
        down_outward = max(down_outward, down if beta[i] <= 0 else -np.inf)
        down_inward = max(down_inward, down if beta[i] > 0 else -np.inf)
    for i in range(len(beta) - 1, -1, -1):
        value = gradient[unsigned(i)]
        if (value == up_outward) | (value == up_inward) | (-value == down_outward) | (-value == down_inward):
            if beta[i] != terms.upper_bound[i] and value == (up_outward if beta[i] >= 0 else up_inward):
                rows[0 if beta[i] >= 0 else 1] = i
            if beta[i] != terms.lower_bound[i] and -value == (down_outward if beta[i] <= 0 else down_inward):
                rows[2 if beta[i] <= 0 else 3] = i


def _split_by_direction(active: DualState, b: float) -> tuple[Indices, Indices]:
    """Return the rows whose β would increase if it moved, and those whose β would decrease."""
    lists = np.empty((2, len(active.rows)), np.intp)
    up_count = _fill_direction_lists(active.terms, active.beta, active.gradient, b, lists[0], lists[1])
    return lists[0, :up_count], lists[1, : len(active.rows) - up_count]


@compiled
def _fill_direction_lists(
    terms: QPTerms, beta: Floats, gradient: Floats, b: float, up_rows: Indices, down_rows: Indices
) -> int:
    """Return the length of `up_rows`. Each row is written to both lists, which avoids a branch."""
    up_count = 0
    for i in range(len(beta)):
        multiplier = b + terms.epsilon * np.sign(beta[i])
        is_up = (beta[i] <= terms.lower_bound[i]) | (
            (beta[i] < terms.upper_bound[i]) & (gradient[i] >= multiplier)
        )
        up_rows[unsigned(up_count)] = i
        down_rows[unsigned(i - up_count)] = i
        up_count += is_up
    return up_count


def _select_largest(scores: Floats, rows: Indices, count: int) -> Indices:
    """Return up to `count` of `rows`, with the largest scores."""
    if len(rows) <= count:
        return rows
    # np.partition is vectorized and, unlike argpartition, is not slowed by ties.
    threshold = np.partition(scores, -count)[-count]
    selected = np.flatnonzero(scores >= threshold)
    return rows[selected[np.argsort(scores[selected] == threshold, kind="stable")[:count]]]
