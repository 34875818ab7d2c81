"""An outer iteration of SMO on a small problem, in compiled code. decomposition.py is for large ones.

The active set is one working set. A kernel row is copied, as float32, when a step first needs it.
"""

from typing import NamedTuple

import numpy as np

from svmsolve.certificate.kkt import compute_row_violation, is_free
from svmsolve.compute.arrays import Array, Floats, Indices
from svmsolve.compute.jit import compiled, inlined
from svmsolve.compute.kernel.group_rows import NOT_CACHED, GroupRows, get_kernel_row
from svmsolve.compute.matrix.row_loops import unsigned
from svmsolve.problem.qp_terms import QPTerms
from svmsolve.solvers.protocol import IterationInput
from svmsolve.solvers.smo.pair_steps import WorkingSet, take_nu_steps, take_steps
from svmsolve.solvers.smo.tolerances import (
    STEP_WORK,
    TARGET_FRACTION,
    compute_shrinking_threshold,
    compute_target_violation,
)
from svmsolve.solvers.smo.working_sets import MAX_SINGLE_SET_ROWS

MAX_UNSHRUNK_ROWS = 128  # on so few rows, shrinking does not make a step cheaper
ROW_ALIGNMENT = 16  # float32 values in a cache line


class LazyLayout(NamedTuple):
    """The active set's kernel matrix, with the ridge added, whose rows are copied on demand."""

    group: GroupRows
    rows: Indices  # indices into the group
    diagonal: Array
    values: Array  # flat, float32
    offsets: Indices  # of each row in `values`. The last entry is the next unused offset

    def get_row_offset(self, i: int) -> int:
        if self.offsets[i] == NOT_CACHED:
            _copy_row(self, i)
        offset: int = self.offsets[i]
        return offset


@compiled
def _copy_row(layout: LazyLayout, i: int) -> None:
    count = len(layout.rows)
    full_row = get_kernel_row(layout.group, layout.rows[i])
    offset = layout.offsets[count]
    row = layout.values[offset : offset + count]
    for j in range(count):
        row[j] = full_row[unsigned(layout.rows[j])]
    row[i] = layout.diagonal[i]
    layout.offsets[i] = offset
    layout.offsets[count] = offset + (count + ROW_ALIGNMENT - 1) // ROW_ALIGNMENT * ROW_ALIGNMENT


class CompiledSmo(NamedTuple):
    """A `CompiledSolver`, with one thread's scratch arrays."""

    index_vectors: Indices
    float64_vectors: Floats
    float32_vectors: Array
    kernel_values: Array

    @classmethod
    def from_size(cls, max_rows: int) -> "CompiledSmo":
        size = min(max_rows, MAX_SINGLE_SET_ROWS) + ROW_ALIGNMENT
        buffer = np.empty((size + 4, size), np.float32)
        return cls(np.empty((2, size), np.intp), np.empty((5, size)), buffer[:4], buffer[4:].ravel())

    def run_iteration(self, group: GroupRows, terms: QPTerms, beta: Floats, state: IterationInput) -> float:
        return _run_iteration(self, group, terms, beta, state)


class CompiledNuSmo(NamedTuple):
    """The `CompiledSolver` for a ν problem."""

    smo: CompiledSmo

    def run_iteration(self, group: GroupRows, terms: QPTerms, beta: Floats, state: IterationInput) -> float:
        return _run_nu_iteration(self.smo, group, terms, beta, state)


@compiled
def _run_iteration(
    smo: CompiledSmo, group: GroupRows, terms: QPTerms, beta: Floats, state: IterationInput
) -> float:
    working_set = _build_working_set(smo, group, terms, beta, state)
    tolerance, max_steps = _choose_limits(working_set, len(beta), state)
    step_count = take_steps(working_set, len(working_set.beta), tolerance, max_steps)
    return _store_beta(smo, working_set, beta, step_count)


@compiled
def _run_nu_iteration(
    smo: CompiledSmo, group: GroupRows, terms: QPTerms, beta: Floats, state: IterationInput
) -> float:
    working_set = _build_working_set(smo, group, terms, beta, state)
    tolerance, max_steps = _choose_limits(working_set, len(beta), state)
    lower_bound = smo.float64_vectors[3, : len(working_set.beta)]
    upper_bound = smo.float64_vectors[4, : len(working_set.beta)]
    step_count = take_nu_steps(working_set, lower_bound, upper_bound, tolerance, max_steps)
    return _store_beta(smo, working_set, beta, step_count)


@inlined
def _estimate_step_work(working_set: WorkingSet) -> int:
    return STEP_WORK * (len(working_set.beta) + MAX_UNSHRUNK_ROWS)


@inlined
def _choose_limits(working_set: WorkingSet, row_count: int, state: IterationInput) -> tuple[float, int]:
    """Return the violation at which the outer iteration ends, and its maximum step count."""
    target = (
        state.kkt_tolerance
        if row_count <= MAX_UNSHRUNK_ROWS
        else compute_target_violation(state.max_violation, state.kkt_tolerance)
    )
    max_steps = 1 + int(state.max_work / _estimate_step_work(working_set))
    return TARGET_FRACTION * state.score_scale * target, max_steps


@inlined
def _build_working_set(
    smo: CompiledSmo, group: GroupRows, terms: QPTerms, beta: Floats, state: IterationInput
) -> WorkingSet:
    gradient = state.gradient
    b = state.b
    shrinking_threshold = (
        np.inf
        if len(beta) <= MAX_UNSHRUNK_ROWS
        else state.score_scale * compute_shrinking_threshold(state.max_violation)
    )
    count = _select_active_set(terms, beta, gradient, b, shrinking_threshold, smo.index_vectors[0])
    rows = smo.index_vectors[0, :count]
    layout = LazyLayout(
        group, rows, smo.float32_vectors[0, :count], smo.kernel_values, smo.index_vectors[1, : count + 1]
    )
    working_set = WorkingSet(
        layout.values,
        layout,
        smo.float64_vectors[0, :count],
        smo.float64_vectors[1, :count],
        smo.float64_vectors[2, :count],
        terms.epsilon,
        smo.float32_vectors[1, :count],
        layout.diagonal,
        smo.float32_vectors[2, :count],
        smo.float32_vectors[3, :count],
    )
    for k in range(count):
        i = rows[k]
        working_set.beta[k] = beta[i]
        working_set.lower_bound[k] = terms.lower_bound[i]
        working_set.upper_bound[k] = terms.upper_bound[i]
        working_set.gradient[k] = gradient[i] - b  # small, so it keeps its precision in float32
        working_set.diagonal[k] = group.diagonal[i] + terms.smoothing_width / terms.cost[i]
        layout.offsets[k] = NOT_CACHED
    layout.offsets[count] = 0
    return working_set


@inlined
def _store_beta(smo: CompiledSmo, working_set: WorkingSet, beta: Floats, step_count: int) -> float:
    """Copy the working set's β into `beta`, and return the work."""
    for k in range(len(working_set.beta)):
        beta[smo.index_vectors[0, k]] = working_set.beta[k]
    return step_count * _estimate_step_work(working_set)


@inlined
def _select_active_set(
    terms: QPTerms, beta: Floats, gradient: Floats, b: float, threshold: float, active: Indices
) -> int:
    """Fill `active` with the rows whose violation exceeds −`threshold`, and return their count.

    If they do not fit in one working set, take the free rows and an evenly spaced sample of the violators.
    """
    max_count = len(active) - ROW_ALIGNMENT
    eligible_count = 0
    moving_count = 0
    free_count = 0
    for i in range(len(beta)):
        distance = -compute_row_violation(
            beta[i], terms.lower_bound[i], terms.upper_bound[i], terms.epsilon, gradient[i] - b
        )
        eligible_count += distance < threshold
        moving_count += distance <= 0
        free_count += is_free(beta[i], terms.lower_bound[i], terms.upper_bound[i], terms.epsilon)
    fraction = 1.0
    if eligible_count > max_count:
        threshold = 1e-300
        fraction = min(1.0, (max_count - free_count) / max(1, moving_count - free_count))
    count = 0
    accumulator = 0.0
    for i in range(len(beta)):
        if (
            -compute_row_violation(
                beta[i], terms.lower_bound[i], terms.upper_bound[i], terms.epsilon, gradient[i] - b
            )
            < threshold
        ):
            accumulator += (
                1.0
                if is_free(beta[i], terms.lower_bound[i], terms.upper_bound[i], terms.epsilon)
                else fraction
            )
            if accumulator >= 1 and count < max_count:
                accumulator -= 1
                active[count] = i
                count += 1
    return count
