"""Newton's method on a small linear problem, entirely in compiled code. newton.py is for large ones.

A subproblem is solved by the finite Newton method of Keerthi and DeCoste (2005). The smoothed objective is
piecewise quadratic in z = (w, b), so a full step that leaves every row on its piece ends at the minimum.
"""

from typing import NamedTuple

import numpy as np

from svmsolve.compute.arrays import Array, Floats, Indices
from svmsolve.compute.jit import compiled, inlined, jitable
from svmsolve.compute.kernel.group_rows import GroupRows
from svmsolve.compute.linalg import (
    add_scaled,
    compute_l1_norm,
    copy_vector,
    factorize_cholesky,
    fill_vector,
    solve_in_place,
)
from svmsolve.compute.matrix.row_loops import RowData, add_outer_blocks, add_rows, compute_dots
from svmsolve.compute.matrix.rows import BLAS_ROWS
from svmsolve.problem.qp_terms import QPTerms
from svmsolve.solvers.protocol import IterationInput
from svmsolve.solvers.smooth_hinge.lagrangian import INITIAL_SIGMA, PENALTY_GROWTH, WARM_START_FACTOR
from svmsolve.solvers.smooth_hinge.smoothing import (
    LossDerivatives,
    LossLine,
    find_step_length,
    update_derivatives,
)

MAX_COLUMNS = 100  # with more, the Hessian costs more than the driver's Python overhead
MAX_ENTRIES = 200_000  # rows × columns; above this the driver's sampling and threads are faster
MAX_STEPS = 100  # per subproblem, which typically takes under ten
MAX_ITERATIONS = 20  # the penalty parameter is then so large that β̂ is mostly rounding error
CURVATURE_TOLERANCE = 1e-9  # of one row's curvature: the rounding error left when the last row is subtracted
FAILED = -1

# The cost of a step, in multiply-adds at the speed of float32 BLAS.
STEP_WORK = 1e5  # for its BLAS calls
ROW_WORK = 1000  # for each row's slope in the line search
ENTRY_WORK = 30  # for the passes over the rows


def supports_shape(row_count: int, column_count: int) -> bool:
    return column_count <= MAX_COLUMNS and row_count * column_count <= MAX_ENTRIES


@jitable
def estimate_step_work(row_count: int, column_count: int) -> float:
    return STEP_WORK + row_count * (ROW_WORK + ENTRY_WORK * column_count) + 2 * column_count**3


class NewtonWorkspace(NamedTuple):
    """One thread's arrays."""

    z: Floats
    penalty: Floats  # 1 for each weight in ½‖w‖², and 0 for any other
    target_sums: Floats  # that Σβx̃ must reach in the unpenalized columns
    dual_weights: Floats  # Σβx̃ − target_sums
    residuals: Floats
    shift: Floats
    row_scratch: Floats  # five vectors
    column_scratch: Floats  # two vectors
    hessian: Floats  # Σ curvature_i x̃_i x̃_iᵀ
    factor: Floats
    blas_buffer: Floats
    lapack_status: Array

    @classmethod
    def from_size(cls, n: int, d: int) -> "NewtonWorkspace":
        row_vectors = np.zeros((7, n))
        column_vectors = np.zeros((6, d + 1))
        column_vectors[1, :d] = 1
        hessian, factor = np.empty((2, d + 1, d + 1))
        return cls(
            z=column_vectors[0],
            penalty=column_vectors[1],
            target_sums=column_vectors[2],
            dual_weights=column_vectors[3],
            residuals=row_vectors[0],
            shift=row_vectors[1],
            row_scratch=row_vectors[2:],
            column_scratch=column_vectors[4:],
            hessian=hessian,
            factor=factor,
            blas_buffer=np.empty((min(n, BLAS_ROWS), d + 1)),
            lapack_status=np.empty(1, np.int64),
        )


@compiled
def run_newton(rows: RowData, terms: QPTerms, beta: Floats, workspace: NewtonWorkspace) -> int:
    """Move `workspace.z` to the minimum for smooth `terms` and `workspace.shift`, and store β̂ in `beta`.

    Return the step count, or FAILED.
    """
    n = len(beta)
    constant = 1.0 if terms.has_intercept else 0.0
    z = workspace.z
    residuals = workspace.residuals[:n]
    shift = workspace.shift[:n]
    scratch = workspace.row_scratch
    score_change = scratch[0, :n]
    derivatives = LossDerivatives(scratch[1, :n], scratch[2, :n], scratch[3, :n], scratch[4, :n])
    dual_weights = workspace.dual_weights
    direction = workspace.column_scratch[0]
    fill_vector(derivatives.beta, 0.0)
    fill_vector(derivatives.curvature, 0.0)
    for column in range(len(z)):
        dual_weights[column] = -workspace.target_sums[column]
    compute_dots(rows, 0, n, z, z[-1], residuals)
    for i in range(n):
        residuals[i] = terms.target[i] - residuals[i]

    step = 0.0
    for step_count in range(MAX_STEPS):
        curved_count, switched_count, _ = update_derivatives(terms, shift, beta, residuals, derivatives)
        add_rows(rows, 0, n, derivatives.beta_change, constant, dual_weights)
        if step == 1 and not switched_count:
            break
        should_rebuild = step_count == 0 or switched_count >= curved_count
        if not _factorize_hessian(rows, terms, derivatives, should_rebuild, workspace):
            return FAILED
        for column in range(len(z)):
            direction[column] = dual_weights[column] - workspace.penalty[column] * z[column]
        solve_in_place(workspace.factor, direction)
        slope = 0.0
        curvature = 0.0
        for column in range(len(z)):
            slope += direction[column] * (workspace.penalty[column] * z[column] - dual_weights[column])
            curvature += workspace.penalty[column] * direction[column] ** 2
        if not slope < 0:
            break
        compute_dots(rows, 0, n, direction, direction[-1], score_change)
        step = find_step_length(
            LossLine(terms, shift, derivatives.beta, residuals, score_change), slope, curvature
        )
        add_scaled(z, step, direction)
        add_scaled(residuals, -step, score_change)
    else:
        return FAILED
    copy_vector(derivatives.beta, beta)
    return step_count + 1


@inlined
def _factorize_hessian(
    rows: RowData,
    terms: QPTerms,
    derivatives: LossDerivatives,
    should_rebuild: bool,
    workspace: NewtonWorkspace,
) -> bool:
    n = len(derivatives.beta)
    constant = 1.0 if terms.has_intercept else 0.0
    if should_rebuild:
        for column in range(len(workspace.hessian)):
            fill_vector(workspace.hessian[column], 0.0)
    weights = derivatives.curvature if should_rebuild else derivatives.curvature_change
    add_outer_blocks(rows, 0, n, weights, constant, workspace.blas_buffer, workspace.hessian)
    ridge = workspace.column_scratch[1]
    row_curvature = compute_l1_norm(terms.cost) / n / terms.smoothing_width
    for column in range(len(ridge)):
        # With no curved row, b has no curvature. It is then damped as if one row were curved.
        is_singular = (
            workspace.penalty[column] == 0
            and workspace.hessian[column, column] < CURVATURE_TOLERANCE * row_curvature
        )
        ridge[column] = row_curvature if is_singular else workspace.penalty[column]
    return factorize_cholesky(workspace.hessian, ridge, workspace.factor, workspace.lapack_status)


class CompiledNewton(NamedTuple):
    """A `CompiledSolver` for a group whose kernel is linear, and whose source holds its feature vectors."""

    X: Floats  # a buffer for the group's rows
    origin: Floats
    penalty_parameter: Floats  # one element, in an array so that it is mutable
    workspace: NewtonWorkspace

    @classmethod
    def from_size(cls, n: int, d: int) -> "CompiledNewton":
        return cls(np.empty((n, d)), np.zeros(d), np.empty(1), NewtonWorkspace.from_size(n, d))

    def run_iteration(self, group: GroupRows, terms: QPTerms, beta: Floats, state: IterationInput) -> float:
        return _run_iteration(self, group, terms, beta, state)


@compiled
def _run_iteration(
    newton: CompiledNewton, group: GroupRows, terms: QPTerms, beta: Floats, state: IterationInput
) -> float:
    if state.iteration == 0:
        _initialize_solver(newton, group, terms, beta, state.b)
    return _take_proximal_step(newton, terms, beta, state)


@compiled
def _take_proximal_step(newton: CompiledNewton, terms: QPTerms, beta: Floats, state: IterationInput) -> float:
    """Solve the subproblem around `beta`, and overwrite it. Return the work, or 0 on failure."""
    if state.iteration >= MAX_ITERATIONS:
        return 0.0
    n = len(beta)
    workspace = newton.workspace
    rows = newton.X[:n], newton.origin
    penalty_parameter = newton.penalty_parameter[0]
    newton.penalty_parameter[0] = PENALTY_GROWTH * penalty_parameter
    added_width = 0.0 if terms.smoothing_width else 1 / penalty_parameter
    for i in range(n):
        workspace.shift[i] = added_width * beta[i] / terms.cost[i] if beta[i] != 0 else 0.0
    target, lower_bound, upper_bound, cost, width, power, epsilon, total, has_intercept = terms
    smoothed_terms = QPTerms(
        target, lower_bound, upper_bound, cost, width + added_width, power, epsilon, total, has_intercept
    )
    step_count = run_newton(rows, smoothed_terms, beta, workspace)
    return 0.0 if step_count == FAILED else step_count * estimate_step_work(n, len(newton.origin))


@inlined
def _initialize_solver(
    newton: CompiledNewton, group: GroupRows, terms: QPTerms, beta: Floats, b: float
) -> None:
    """Gather the group's rows, and start from the model of `beta`, as `PenaltySchedule` does."""
    n = len(beta)
    z = newton.workspace.z
    for i in range(n):
        copy_vector(group.source.points[group.members[i]], newton.X[i])
    fill_vector(z, 0.0)
    add_rows((newton.X[:n], newton.origin), 0, n, beta, 0.0, z)
    z[-1] = b
    cold_parameter = min(1.0, _compute_max_initial_penalty(group, terms))
    newton.penalty_parameter[0] = (
        WARM_START_FACTOR * cold_parameter if compute_l1_norm(beta) else cold_parameter
    )


@inlined
def _compute_max_initial_penalty(group: GroupRows, terms: QPTerms) -> float:
    """Return the largest penalty parameter for the first outer iteration. It decreases as C grows."""
    n = len(terms.cost)
    mean_squared_norm = compute_l1_norm(group.diagonal[:n]) / n
    mean_cost = compute_l1_norm(terms.cost) / n
    return INITIAL_SIGMA / (mean_squared_norm * mean_cost)


class CompiledNuNewton(NamedTuple):
    """The `CompiledSolver` for a linear ν problem.

    Each side's multiplier is an unpenalized weight, on an indicator column of that side's rows. A regression
    row may be on either side, so it has a *copy* for each.
    """

    newton: CompiledNewton  # on the copies
    source_rows: Indices  # of each copy
    copies: Floats  # five rows: their targets, lower bounds, upper bounds, costs and β
    copy_count: Indices  # one element, in an array so that it is mutable

    @classmethod
    def from_size(cls, n: int, d: int) -> "CompiledNuNewton":
        newton = CompiledNewton.from_size(2 * n, d + 2)
        newton.workspace.penalty[d:] = 0
        return cls(newton, np.empty(2 * n, np.intp), np.empty((5, 2 * n)), np.empty(1, np.intp))

    def run_iteration(self, group: GroupRows, terms: QPTerms, beta: Floats, state: IterationInput) -> float:
        return _run_nu_iteration(self, group, terms, beta, state)


@compiled
def _run_nu_iteration(
    solver: CompiledNuNewton, group: GroupRows, terms: QPTerms, beta: Floats, state: IterationInput
) -> float:
    if state.iteration == 0:
        _initialize_nu_solver(solver, group, terms, compute_l1_norm(beta), state.score_scale)
    count = solver.copy_count[0]
    copies = solver.copies
    copy_terms = QPTerms(
        copies[0, :count], copies[1, :count], copies[2, :count], copies[3, :count], 0.0, None, 0.0, 0.0, False
    )
    copy_beta = copies[4, :count]
    work = _take_proximal_step(solver.newton, copy_terms, copy_beta, state)
    fill_vector(beta, 0.0)
    for k in range(count):
        beta[solver.source_rows[k]] += copy_beta[k]
    return work


@inlined
def _initialize_nu_solver(
    solver: CompiledNuNewton, group: GroupRows, terms: QPTerms, beta_l1_norm: float, score_scale: float
) -> None:
    """Create the copies, and start from w = 0: only the sums of the initial β are known to be right."""
    newton = solver.newton
    d = group.source.points.shape[1]
    count = 0
    for i in range(len(terms.cost)):
        for is_upper in (True, False):
            if (terms.upper_bound[i] if is_upper else terms.lower_bound[i]) == 0:
                continue
            copy_vector(group.source.points[group.members[i]], newton.X[count])
            newton.X[count, d] = is_upper
            newton.X[count, d + 1] = not is_upper
            solver.source_rows[count] = i
            solver.copies[0, count] = terms.target[i]
            solver.copies[1, count] = 0.0 if is_upper else terms.lower_bound[i]
            solver.copies[2, count] = terms.upper_bound[i] if is_upper else 0.0
            solver.copies[3, count] = terms.cost[i]
            solver.copies[4, count] = 0.0
            count += 1
    solver.copy_count[0] = count
    fill_vector(newton.workspace.z, 0.0)
    newton.workspace.target_sums[d] = beta_l1_norm / 2
    newton.workspace.target_sums[d + 1] = -beta_l1_norm / 2
    newton.penalty_parameter[0] = min(1 / score_scale, _compute_max_initial_penalty(group, terms))
