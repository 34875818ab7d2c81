"""Newton directions by conjugate gradients (Hestenes and Stiefel, 1952), for many rows and many columns.

A diagonal preconditioner suffices for well-scaled text. Where it fails, the rest of the subproblem inverts
the Hessian through the kernel matrix of the curved rows, by the Woodbury identity.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from svmsolve.compute.arrays import Floats
from svmsolve.compute.jit import compiled
from svmsolve.compute.linalg import Cholesky
from svmsolve.compute.matrix.rows import Rows
from svmsolve.problem.kernels import Kernel
from svmsolve.solvers.smooth_hinge.linear import DesignMatrix
from svmsolve.solvers.smooth_hinge.smoothing import SmoothedLoss

DIAGONAL_FRACTION = 0.01  # of the data's diagonal in the preconditioner; all of it slows well-scaled text
MAX_WOODBURY_CONDITION = 1e11  # h‖x‖², above which the identity's subtraction loses too many digits

type Preconditioner = Callable[[Floats], Floats]


class IterationLimits(NamedTuple):
    tolerance: float  # on the relative residual
    max_steps: int


DIAGONAL_LIMITS = IterationLimits(0.1, 200)  # an inexact direction suffices: the next step corrects it
WOODBURY_LIMITS = IterationLimits(1e-6, 10)  # with the exact inverse, steps only correct rounding error


class HessianOperator(NamedTuple):
    """diag(penalty) + Σ h_i x̃_i x̃_iᵀ, which is never formed."""

    rows: Rows
    curvature: Floats  # h
    constant: float
    penalty: Floats

    def build_diagonal_preconditioner(self, has_unit_penalty: bool) -> Preconditioner:
        fraction = DIAGONAL_FRACTION if has_unit_penalty else 1.0
        diagonal = self.penalty + fraction * self.rows.sum_column_squares(self.curvature, self.constant)
        inverse = 1 / diagonal
        return lambda residual: inverse * residual

    def build_woodbury_preconditioner(self) -> Preconditioner:
        """Return (I + Σ h x̃x̃ᵀ)⁻¹. The Hessian differs only in b's penalty, which costs one more iteration."""
        rows, curvature, constant, _ = self
        K = Kernel().create_cpu_gram(rows).compute_square_block(np.arange(rows.n))
        K += constant
        factor = Cholesky(K, 1 / curvature)

        def apply_inverse(residual: Floats) -> Floats:
            return residual - rows.combine_rows(
                factor.solve(rows.dot(residual, constant * residual[-1])), constant
            )

        return apply_inverse

    def solve(
        self, rhs: Floats, precondition: Preconditioner, limits: IterationLimits
    ) -> tuple[Floats, bool]:
        """Return an approximate solution, and whether it reached `limits.tolerance`."""
        solution = np.zeros(len(rhs))
        residual = rhs.copy()
        direction = precondition(residual)
        squared_norm = initial_squared_norm = float(residual @ direction)
        for _ in range(limits.max_steps):
            if not squared_norm > limits.tolerance**2 * initial_squared_norm:
                return solution, initial_squared_norm > 0
            product = self.rows.apply_outer_products(self.curvature, self.constant, direction)
            _take_step(solution, residual, direction, product, self.penalty, squared_norm)
            preconditioned = precondition(residual)
            previous_squared_norm = squared_norm
            squared_norm = float(residual @ preconditioned)
            direction *= squared_norm / previous_squared_norm
            direction += preconditioned
        return solution, False


@compiled
def _take_step(
    solution: Floats,
    residual: Floats,
    direction: Floats,
    product: Floats,
    penalty: Floats,
    squared_norm: float,
) -> None:
    """Step along `direction`. `product` is the Hessian times `direction`, without the penalty's term."""
    curvature = 0.0
    for k in range(len(solution)):
        product[k] += penalty[k] * direction[k]
        curvature += product[k] * direction[k]
    step = squared_norm / curvature
    for k in range(len(solution)):
        solution[k] += step * direction[k]
        residual[k] -= step * product[k]


class ConjugateGradients:
    has_exact_steps = False
    max_steps = 300

    def __init__(self, max_factorized_rows: int, design: DesignMatrix) -> None:
        self._max_factorized_rows = max_factorized_rows
        self._design = design
        self._has_diagonal_failed = False

    def compute_direction(self, loss: SmoothedLoss, gradient: Floats, z: Floats) -> Floats:
        design = self._design
        curved = np.flatnonzero(loss.curvature)
        rows = design.rows.take(curved)
        hessian = HessianOperator(
            rows, loss.curvature[curved], design.constant, design.get_damped_penalty(loss)
        )
        if not (self._has_diagonal_failed and self._supports_woodbury(hessian)):
            direction, has_converged = hessian.solve(
                -gradient, hessian.build_diagonal_preconditioner(design.has_unit_penalty), DIAGONAL_LIMITS
            )
            self._has_diagonal_failed = not has_converged
            if has_converged or not self._supports_woodbury(hessian):
                return direction
        return hessian.solve(-gradient, hessian.build_woodbury_preconditioner(), WOODBURY_LIMITS)[0]

    def _supports_woodbury(self, hessian: HessianOperator) -> bool:
        """Dot products of rows lose a small column next to a huge one, and the diagonal is then better."""
        if not self._design.has_unit_penalty or not 0 < hessian.rows.n <= self._max_factorized_rows:
            return False
        return bool((hessian.curvature * hessian.rows.squared_norms).max() < MAX_WOODBURY_CONDITION)
