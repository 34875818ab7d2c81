"""Optimise an active set on the GPU, many working sets at a time. docs/gpu.md describes the method.

An iteration splits the rows into clusters, selects a working set from each, and runs SMO on each in a thread
block of its own. The sets' changes interact, so the dual is then maximised over one step length for each.
β and the gradient stay on the device. The host reads a few numbers for each set, and plans the next step.
"""

import math
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from svmsolve.certificate.kkt import resolve_violation
from svmsolve.certificate.nu import combine_sides
from svmsolve.compute.arrays import Floats
from svmsolve.compute.cuda.gram import DeviceGram
from svmsolve.compute.cuda.runtime import DeviceArray
from svmsolve.solvers.smo.cuda.step_lengths import optimize_step_lengths
from svmsolve.solvers.smo.state import DualState
from svmsolve.solvers.smo.tolerances import STEP_WORK, STEPS_PER_ROW, TARGET_FRACTION, WORKING_SET_REDUCTION

SOURCE = Path(__file__).with_name("working_sets.cu")
# These are fixed by that file.
SET_SIZE = 1024
SET_CAPACITY = SET_SIZE - 1
STEP_THREADS = SET_SIZE // 4
REPORT_WIDTH = 10
MAXIMUM_COUNT = 5  # the first columns of the report of `apply_steps`; the others are sums
LOW, HIGH, RIDGE, BETA, GRADIENT, PROPOSED = range(6)
MIN_WARP_REDUCE_CAPABILITY = 80

MIN_PARALLEL_ROWS = 4000  # moving rows; fewer converge sooner in one working set
SLOTS_PER_MOVING_ROW = 1.25  # since the clusters have unequal numbers of them
# A set reduces its own violation even below the target. Shallow solves all correct the same smooth error.
PARALLEL_REDUCTION = 0.1
PARALLEL_MIN_TOLERANCE = 0.03  # of the target
PARALLEL_STEPS = 2 * SET_SIZE  # every set waits for the slowest
CLEANUP_RATIO = 4.0  # see `_plan_iteration`


class IterationPlan(NamedTuple):
    set_count: int
    tolerance: float  # a set's pair steps end at this violation,
    reduction: float  # or at this fraction of its initial violation,
    max_steps: int  # or after this many


class WorkingSetChanges(NamedTuple):
    """The rows that each working set changed. The first three are sets by slots."""

    positions: DeviceArray  # in the active set
    row_ids: DeviceArray
    changes: DeviceArray  # of β, and 0 in unused slots
    counts: DeviceArray


class DeviceWorkingSets:
    """The device counterpart of `MultipleWorkingSets`. `active` is stale until `store_state` is called."""

    def __init__(self, gram: DeviceGram, active: DualState) -> None:
        self._gram = gram
        self._runtime = runtime = gram.runtime
        self._active = active
        self._random = np.random.default_rng(0)
        self._iteration_count = 0
        row_count = len(active.rows)
        self._update_block_count = min(runtime.multiprocessor_count, math.ceil(row_count / SET_CAPACITY))
        # A set needs its kernel block, its products, and temporary copies of those for the curvatures.
        set_values = SET_SIZE**2 + row_count + 3 * self._update_block_count * SET_SIZE
        affordable_set_count = gram.workspace_bytes // (gram.dtype.itemsize * set_values)
        self._max_set_count = max(1, min(self._update_block_count, affordable_set_count))

        macros: dict[str, str | int] = {
            "REAL": "float" if gram.dtype == np.float32 else "double",
            "HAS_WARP_REDUCE": int(runtime.compute_capability >= MIN_WARP_REDUCE_CAPABILITY),
        }
        terms = active.terms
        with runtime.activate():
            self._select_kernel = runtime.load_function(SOURCE, "select_working_sets", **macros)
            self._step_kernel = runtime.load_function(SOURCE, "take_pair_steps", **macros)
            self._apply_kernel = runtime.load_function(SOURCE, "apply_steps", **macros)
            columns = (
                terms.lower_bound,
                terms.upper_bound,
                terms.compute_ridge(),
                active.beta,
                active.gradient,
                active.beta,
            )
            self._state = runtime.to_device(np.stack(columns))
            self._row_ids = gram.matrix.upload_index(gram.row_ids[active.rows])
            self._keys, self._owners = runtime.xp.empty((2, row_count), np.int32)
            # One array for the reports of both kernels, so that an iteration needs one transfer.
            self._report = runtime.xp.empty((self._update_block_count + self._max_set_count, REPORT_WIDTH))
            self._set_report = self._report[self._update_block_count :]
            self._full_step = runtime.to_device(np.ones(1))

        self._violation, self._b = active.find_max_violation()
        self._moving_count = active.count_moving()
        self._untruncated_violation = self._violation  # one-sided; see `_plan_iteration`

    def get_violation(self) -> tuple[float, float]:
        return self._violation, self._b

    def store_state(self) -> None:
        """Copy β and the gradient back to the active set."""
        with self._runtime.activate():
            self._active.beta, self._active.gradient = self._runtime.to_host(self._state[BETA : GRADIENT + 1])

    def optimize_working_set(self, violation: float, b: float, target: float) -> float:
        """One iteration. Returns its work, or 0 if no β moved."""
        set_count = 1
        if self._moving_count > MIN_PARALLEL_ROWS:
            needed_count = math.ceil(SLOTS_PER_MOVING_ROW * self._moving_count / SET_CAPACITY)
            set_count = min(needed_count, self._max_set_count)
        with self._runtime.activate():
            work = self._run_iteration(self._plan_iteration(set_count, target))
            if not work and set_count > 1:  # every violating pair spans two clusters
                work = self._run_iteration(self._plan_iteration(1, target))
        return work

    def _plan_iteration(self, set_count: int, target: float) -> IterationPlan:
        if set_count == 1:
            tolerance = max(target / 2, WORKING_SET_REDUCTION * self._violation)
            if len(self._active.rows) <= SET_CAPACITY:
                tolerance = TARGET_FRACTION * target
            return IterationPlan(1, tolerance, 0.0, STEPS_PER_ROW * SET_SIZE)
        # A step length under 1 truncates a move to a bound, and that row keeps its violation however near it
        # gets. When such rows dominate, only they are moved. Their small steps then get a length of 1.
        if self._violation > CLEANUP_RATIO * self._untruncated_violation:
            return IterationPlan(
                set_count, max(2 * self._untruncated_violation, target / 2), 0.0, PARALLEL_STEPS
            )
        return IterationPlan(set_count, PARALLEL_MIN_TOLERANCE * target, PARALLEL_REDUCTION, PARALLEL_STEPS)

    def _run_iteration(self, plan: IterationPlan) -> float:
        runtime = self._runtime
        active = self._active
        row_count = len(active.rows)
        problem = self._state, row_count, self._b, float(active.terms.epsilon), active.has_two_sides
        moved = self._solve_working_sets(problem, plan)
        products = self._gram.matrix.compute_products(
            self._row_ids, moved.row_ids, moved.changes, moved.counts
        )
        lengths = self._full_step if plan.set_count == 1 else self._compute_step_lengths(moved, products)
        arguments = (*problem, self._owners, products, lengths, plan.set_count, self._report)
        self._apply_kernel((self._update_block_count,), (SET_SIZE,), arguments)

        report = runtime.to_host(self._report)
        self._update_violations(report[: self._update_block_count])
        _, _, step_counts, moved_counts = report[self._update_block_count :][: plan.set_count, :4].T
        value_count = row_count * float(moved_counts.sum())
        if not value_count:
            return 0.0
        return STEP_WORK * SET_SIZE * float(step_counts.max()) + self._gram.cost * value_count

    def _solve_working_sets(self, problem: tuple[object, ...], plan: IterationPlan) -> WorkingSetChanges:
        xp = self._runtime.xp
        active = self._active
        grid = (plan.set_count,)
        shape = plan.set_count, SET_SIZE
        members, member_rows, positions, row_ids = xp.empty((4, *shape), np.int32)
        order = self._row_ids  # which a single cluster does not read
        if plan.set_count > 1:  # the orders alternate, so that the boundaries between clusters change
            order = self._orders[self._iteration_count % len(self._orders)]
        self._iteration_count += 1
        ranking = (
            int(self._random.integers(2**31)),
            self._violation,
            active.get_score_scale(self._violation, self._b),
        )
        selection = self._row_ids, order, *ranking, self._keys, members, member_rows
        self._select_kernel(grid, (SET_SIZE,), (*problem, *selection))

        blocks = self._gram.matrix.compute_blocks(member_rows, member_rows)
        moved = WorkingSetChanges(
            positions, row_ids, xp.empty(shape, self._gram.dtype), xp.empty(grid, np.int32)
        )
        inputs = bool(active.terms.has_intercept), blocks, members, member_rows
        limits = float(plan.tolerance), plan.reduction, plan.max_steps
        self._step_kernel(
            grid, (STEP_THREADS,), (*problem, *inputs, *limits, self._owners, *moved, self._set_report)
        )
        return moved

    def _compute_step_lengths(self, moved: WorkingSetChanges, products: DeviceArray) -> DeviceArray:
        runtime = self._runtime
        set_count = len(products)
        curvatures = runtime.to_host(
            (products[:, moved.positions] * moved.changes).sum(axis=2, dtype=np.float64)
        )
        slopes, ridge_curvatures = runtime.to_host(self._set_report)[:set_count, :2].T
        curvatures = (curvatures + curvatures.T) / 2 + np.diag(ridge_curvatures)
        lengths = np.zeros(set_count)
        optimize_step_lengths(curvatures, slopes.copy(), lengths)
        return runtime.to_device(lengths)

    def _update_violations(self, report: Floats) -> None:
        """From the report of `apply_steps`, which working_sets.cu describes."""
        *extremes, self._untruncated_violation = report[:, :MAXIMUM_COUNT].max(axis=0).tolist()
        *free_sums, moving_count = report[:, MAXIMUM_COUNT:].sum(axis=0).tolist()
        terms = self._active.terms
        upper, lower = (
            resolve_violation(
                extremes[side], -extremes[2 + side], free_sums[side], free_sums[2 + side], terms.has_intercept
            )
            for side in range(2)
        )
        self._violation, self._b = upper
        if self._active.has_two_sides:
            self._violation, self._b, epsilon = combine_sides(upper, lower)
            self._active.terms = terms._replace(epsilon=epsilon)
        self._moving_count = int(moving_count)

    @cached_property
    def _orders(self) -> DeviceArray:
        """Positions in the active set, in each of the data's similarity orders."""
        return self._gram.similarity_ranks.get_ranks()[:, self._row_ids].argsort(axis=1).astype(np.int32)
