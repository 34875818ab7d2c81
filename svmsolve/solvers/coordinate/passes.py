"""The compiled loop of dual coordinate ascent, and the column damping that it applies. See ascent.py.

A row is *hot* if its last step gained more than the mean, and is revisited until it no longer does. At a
large C most of the work is in a few such rows, often near-duplicates with opposite labels.
"""

from typing import Any, NamedTuple

import numpy as np

from svmsolve.certificate.kkt import compute_row_violation, is_free
from svmsolve.compute.arrays import Array, Floats, Indices
from svmsolve.compute.jit import compiled, inlined
from svmsolve.compute.llvm.intrinsics import prefetch
from svmsolve.compute.matrix.row_loops import RowData, add_row, compute_row_dot, prefetch_row, unsigned
from svmsolve.compute.matrix.rows import Rows
from svmsolve.problem.losses import apply_soft_threshold, clip

SHRINKING_FRACTION = 0.5  # the shrinking threshold, as a fraction of the maximum violation
MAX_HOT_FRACTION = 0.3  # of the active rows; with more hot rows, a full pass does as well
SMALL_ACTIVE_FRACTION = 0.02  # of all rows; passes over fewer are cheap, so they get a tighter target gap
PREFETCH_DISTANCE = 4  # visits; needed because the order is random

# A column whose sum of squares, over normalized rows, exceeds this dominates the kernel matrix. Damping it to
# much less makes its weight converge slowly.
MAX_COLUMN_SQUARED_NORM = 2.5
DAMPING_ITERATIONS = 3  # damping reduces the rows' norms, which makes further columns dominant
MIN_SQUARED_NORM = 1e-300  # a row with a smaller ‖x‖² counts as empty, since the inverse could overflow

# Rows are visited in random order, so each row's fields are contiguous and cost one cache miss.
ROW_DTYPE = np.dtype(
    [(name, np.float64) for name in ("beta", "target", "lower_bound", "upper_bound", "ridge", "step_size")]
)
STATE_DTYPE = np.dtype(
    [
        ("b", np.float64),
        ("imbalance", np.float64),  # Σβ − s
        ("shrinking_threshold", np.float64),  # a row whose violation is below minus this is deactivated
        ("mean_gain", np.float64),  # per visit, in the last full pass
        ("active_count", np.int64),
        ("random_state", np.uint64),
    ]
)


class Damping(NamedTuple):
    """Damping of dominant columns, such as common words in raw counts, which correlate the rows.

    A dominant column is treated like the intercept. With v = Σβx, its weight follows a fraction ρ of v:

        w_j = ρ_j v_j + (1 − ρ_j) c_j,        and after each pass c_j ← w_j.

    That is a proximal step in the primal with a diagonal metric, so the optimum is unchanged. The passes see
    the usual problem on the columns x_j √ρ_j, whose weights u_j = w_j / √ρ_j have a small offset.
    """

    columns: Indices  # the dominant ones
    rho: Floats  # for each of `columns`
    offset: Floats  # u_j minus Σβx over the damped column

    @classmethod
    def create_empty(cls) -> "Damping":
        return cls(np.empty(0, np.intp), np.empty(0), np.empty(0))

    @classmethod
    def from_rows(cls, rows: Rows) -> "Damping":
        """`rows` are the sparse rows whose β is free, since only they constrain a damped weight.

        A step divides by ‖x‖², so the columns are measured on normalized rows.
        """
        squared_rows = rows.with_values(np.square(rows.values, dtype=np.float64))
        squared_norms = rows.squared_norms
        for _ in range(DAMPING_ITERATIONS):
            weights = np.divide(
                1, squared_norms, out=np.zeros(rows.n), where=squared_norms > MIN_SQUARED_NORM
            )
            rho = MAX_COLUMN_SQUARED_NORM / np.maximum(
                squared_rows.combine_rows(weights)[:-1], MAX_COLUMN_SQUARED_NORM
            )
            squared_norms = squared_rows.dot(rho)
        columns = np.flatnonzero(rho < 1)
        return cls(columns, rho[columns], np.zeros(len(columns)))

    def scale_columns(self, rows: Rows) -> Rows:
        if not len(self.columns):
            return rows
        _, indices, values = rows.data
        return rows.with_values(values * self.compute_weights(np.ones(rows.d))[indices])

    def compute_weights(self, u: Floats) -> Floats:
        w = u.copy()
        w[self.columns] *= np.sqrt(self.rho)
        return w

    def compute_dual_weights(self, u: Floats) -> Floats:
        """Return v, whose norm appears in the dual objective."""
        v = u.copy()
        v[self.columns] = (u[self.columns] - self.offset) / np.sqrt(self.rho)
        return v

    def initialize_offsets(self, v: Floats, w: Floats) -> Floats:
        """Set the offsets so that the dominant columns keep their weights in `w`. Return u."""
        sqrt_rho = np.sqrt(self.rho)
        u = v.copy()
        u[self.columns] = w[self.columns] / sqrt_rho
        self.offset[:] = u[self.columns] - sqrt_rho * v[self.columns]
        return u


class AscentWorkspace(NamedTuple):
    """Everything that the passes read or write, except the features."""

    rows: Array  # of ROW_DTYPE
    state: Array  # one record of STATE_DTYPE
    w: Floats
    active: Indices  # the first `active_count` entries are the active set
    rho: float  # the penalty parameter for the imbalance
    epsilon: float
    damping: Damping


@compiled
def run_passes(data: RowData, workspace: AscentWorkspace, target_gap: float, visit_budget: int) -> bool:
    """Make about `visit_budget` visits to the active rows. Return True once their gap is `target_gap`."""
    rows, _, w, active, rho, epsilon, damping = workspace
    state = workspace.state[0]
    b = state.b
    imbalance = state.imbalance
    has_converged = False
    hot_count = 0
    while hot_count or (visit_budget > 0 and not has_converged):
        # A pass covers all the active rows, or only the hot ones, which come first.
        is_full_pass = hot_count == 0
        row_count = state.active_count if is_full_pass else hot_count
        shrinking_threshold = state.shrinking_threshold if is_full_pass else np.inf
        min_hot_gain = state.mean_gain
        state.random_state = _shuffle_indices(active, row_count, state.random_state)
        kept_count = 0
        hot_count = 0
        max_violation = 0.0
        gap = 0.0
        total_gain = 0.0
        for k in range(row_count):
            if k + 2 * PREFETCH_DISTANCE < row_count:
                prefetch(data[0], active[k + 2 * PREFETCH_DISTANCE])  # for CSR, the row pointer
                prefetch_row(data, active[k + PREFETCH_DISTANCE])
                prefetch(rows, active[k + PREFETCH_DISTANCE])
                prefetch(rows, active[k + PREFETCH_DISTANCE] + 1)  # a record may span two cache lines
            i = active[k]
            row = rows[unsigned(i)]
            score = compute_row_dot(data, i, w) + b + rho * imbalance
            gradient = row.target - score - row.ridge * row.beta
            row_violation = compute_row_violation(
                row.beta, row.lower_bound, row.upper_bound, epsilon, gradient
            )
            if row_violation < -shrinking_threshold:
                continue
            active[kept_count] = i
            kept_count += 1
            if not row_violation > 0:
                continue

            unclipped = apply_soft_threshold(row.beta + row.step_size * gradient, row.step_size * epsilon)
            beta = clip(unclipped, row.lower_bound, row.upper_bound)
            change = beta - row.beta
            gain = row_violation * abs(change)
            gap += _compute_row_gap(row, row_violation, beta)
            max_violation = row_violation if row_violation > max_violation else max_violation
            total_gain += gain
            row.beta = beta
            imbalance += change
            add_row(data, i, change, w)
            if gain > min_hot_gain and is_free(beta, row.lower_bound, row.upper_bound, epsilon):
                active[kept_count - 1] = active[hot_count]
                active[hot_count] = i
                hot_count += 1
        visit_budget -= row_count + 1
        if is_full_pass:
            state.active_count = kept_count
            state.shrinking_threshold = SHRINKING_FRACTION * max_violation
            state.mean_gain = total_gain / (row_count + 1)
            has_converged = gap <= target_gap * min(
                1.0, (kept_count / (SMALL_ACTIVE_FRACTION * len(rows))) ** 2
            )
            b += rho * imbalance
            _update_proximal_center(damping, w)
        if (
            has_converged
            or hot_count >= MAX_HOT_FRACTION * state.active_count
            or visit_budget <= -state.active_count
        ):
            hot_count = 0
    state.b = b
    state.imbalance = imbalance
    return has_converged


@inlined
def _compute_row_gap(row: Any, row_violation: float, new_beta: float) -> float:
    """Return this row's term of the duality gap: its maximum gain with w and the other rows fixed."""
    bound_distance = row.upper_bound - row.beta if new_beta > row.beta else row.beta - row.lower_bound
    if row.ridge * bound_distance > row_violation:
        return row_violation * row_violation / (2 * row.ridge)  # type: ignore[no-any-return]
    return row_violation * (bound_distance if bound_distance < np.inf else abs(new_beta))


@inlined
def _update_proximal_center(damping: Damping, u: Floats) -> None:
    """c ← w."""
    for k in range(len(damping.columns)):
        column = damping.columns[k]
        offset = (1 - damping.rho[k]) * u[column]
        u[column] += offset - damping.offset[k]
        damping.offset[k] = offset


@inlined
def _shuffle_indices(indices: Indices, count: int, random_state: Any) -> Any:
    """The Fisher-Yates shuffle, with Knuth's linear congruential generator. Return its new state."""
    for i in range(count - 1, 0, -1):
        random_state = random_state * unsigned(6364136223846793005) + unsigned(1442695040888963407)
        j = ((random_state >> unsigned(32)) * unsigned(i + 1)) >> unsigned(32)
        indices[i], indices[j] = indices[j], indices[i]
    return random_state
