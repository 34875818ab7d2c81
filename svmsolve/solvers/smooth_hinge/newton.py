"""The `newton` solver: Newton's method on the smoothed objective of smoothing.py.

The method is the semismooth Newton augmented Lagrangian of Yan and Li (2020). For the linear kernel, the
Hessian is I + Σ h_i x̃_i x̃_iᵀ, over the rows where the smoothed loss has a curvature h_i. The Newton system
is solved in one of three ways:

- With few columns, this module stores the Hessian, and updates it as rows enter and leave the curved piece.
  If those are few, it updates only the Cholesky factor. compiled.py does the same for a small problem.
- With few rows, or with a kernel, kernel_newton.py uses the kernel matrix of the curved rows.
- With many of both, conjugate_gradient.py iterates.

A kernel matrix of low rank is equivalent to a few columns, which kernel_newton.py finds. The engine decides
whether to use the kernel matrix, and `generate_candidates` chooses between the other two.
"""

from functools import cached_property, partial

import numpy as np

from svmsolve.compute.arrays import Floats
from svmsolve.compute.linalg import Cholesky
from svmsolve.compute.matrix.rows import SPARSE_OUTER_DENSITY, Rows
from svmsolve.problem.problem import Problem
from svmsolve.solvers.protocol import CandidateGenerator, Interruptible, Settings
from svmsolve.solvers.smooth_hinge import compiled, kernel_newton
from svmsolve.solvers.smooth_hinge.conjugate_gradient import ConjugateGradients
from svmsolve.solvers.smooth_hinge.l1 import L1Solver
from svmsolve.solvers.smooth_hinge.linear import (
    MIN_SHRINKING_ROWS,
    DesignMatrix,
    LinearSolver,
    RuleFactory,
    can_factorize,
)
from svmsolve.solvers.smooth_hinge.smoothing import SmoothedLoss

# The Hessian is rebuilt once the number of curved rows has fallen by this factor. Subtracting still more rows
# would leave mostly rounding error.
MAX_DOWNDATE_RATIO = 20
MIN_UPDATE_COLUMNS = 64  # a smaller factor is recomputed in the time that an update takes to start
UPDATES_PER_COLUMN = 0.15  # this many rank-one updates per further column cost as much as a new factor


class CholeskyNewton:
    has_exact_steps = True
    max_steps = 200

    def __init__(self, design: DesignMatrix) -> None:
        self._design = design
        self._hessian = np.zeros((design.rows.d + 1, design.rows.d + 1))  # Σ h_i x̃_i x̃_iᵀ
        self._max_curved_count = 0  # since the Hessian was last rebuilt
        self._factor: Cholesky | None = None
        self._pending_curvature = np.zeros(design.rows.n)  # changes in the factor, but not yet the Hessian

    def compute_direction(self, loss: SmoothedLoss, gradient: Floats, z: Floats) -> Floats:
        is_update_cheaper = loss.switched_count < loss.curved_count
        if is_update_cheaper and 0 < self._max_curved_count < MAX_DOWNDATE_RATIO * loss.curved_count:
            self._max_curved_count = max(self._max_curved_count, loss.curved_count)
            self._pending_curvature += loss.curvature_change
            self._factor = self._update_factor(loss) or self._update_hessian()
        else:
            self._factor = None
        self._factor = self._factor or self._rebuild_hessian(loss)
        return self._factor.solve(-gradient)

    def _update_factor(self, loss: SmoothedLoss) -> Cholesky | None:
        """Apply rank-one updates to the last factor. Return None if too many rows switched, or one fails."""
        rows, constant, _, has_unit_penalty = self._design
        max_updates = UPDATES_PER_COLUMN * (rows.d - MIN_UPDATE_COLUMNS)
        if self._factor is None or not has_unit_penalty or loss.switched_count > max_updates:
            return None
        switched = np.flatnonzero(loss.curvature_change != 0)
        is_valid = self._factor.add_outer_products(
            rows.take_augmented(switched, constant), loss.curvature_change[switched]
        )
        return self._factor if is_valid else None

    def _update_hessian(self) -> Cholesky | None:
        """Return its factor, or None if rounding error from subtracted rows made it indefinite."""
        rows, constant, penalty, _ = self._design
        rows.add_outer_products(self._pending_curvature, constant, self._hessian)
        self._pending_curvature.fill(0)
        try:
            return Cholesky(self._hessian, penalty)
        except np.linalg.LinAlgError:
            return None

    def _rebuild_hessian(self, loss: SmoothedLoss) -> Cholesky:
        rows, constant, _, _ = self._design
        self._hessian.fill(0)
        self._pending_curvature.fill(0)
        self._max_curved_count = loss.curved_count
        rows.add_outer_products(loss.curvature, constant, self._hessian)
        return Cholesky(self._hessian, self._design.get_damped_penalty(loss))


class SmallLinearSolver(LinearSolver):
    """Solves each subproblem in one call of compiled code, since Python would take half of its time."""

    @staticmethod
    def supports_problem(problem: Problem) -> bool:
        rows = problem.linear.rows
        is_standard = (
            problem.terms.power is None
            and not problem.is_hard_margin
            and rows.density >= SPARSE_OUTER_DENSITY
        )
        return is_standard and rows.n < MIN_SHRINKING_ROWS and compiled.supports_shape(rows.n, rows.d)

    @cached_property
    def _workspace(self) -> compiled.NewtonWorkspace:
        workspace = compiled.NewtonWorkspace.from_size(self.rows.n, self.rows.d)
        workspace.target_sums[-1] = self.terms.total
        return workspace

    def _run_iteration(self) -> Interruptible:
        workspace = self._workspace
        loss = SmoothedLoss(self.terms, self.beta, self.schedule.penalty_parameter)
        workspace.z[:] = self.z
        workspace.shift[:] = loss.shift
        beta = self.beta.copy()
        if compiled.run_newton(self.rows.data, loss.terms, beta, workspace) == compiled.FAILED:
            yield from super()._run_iteration()  # which has more safeguards against rounding error
            return
        self.z = workspace.z.copy()
        self.dual_weights = workspace.dual_weights.copy()
        self.residuals[:] = workspace.residuals
        self.beta = beta


def generate_candidates(
    problem: Problem, settings: Settings, *, uses_kernel_matrix: bool
) -> CandidateGenerator:
    if uses_kernel_matrix:
        return kernel_newton.generate_candidates(problem, settings)
    if not problem.is_linear:
        return kernel_newton.generate_low_rank_candidates(problem, settings, CholeskyNewton)

    def select_rule(rows: Rows) -> RuleFactory:
        return CholeskyNewton if can_factorize(rows) else partial(ConjugateGradients, settings.max_block_rows)

    if problem.l1:
        return L1Solver(problem, select_rule, settings.start).generate_candidates("newton")
    solver_type = SmallLinearSolver if SmallLinearSolver.supports_problem(problem) else LinearSolver
    solver = solver_type(problem, select_rule(problem.linear.rows), settings.start)
    return solver.generate_candidates("newton")
