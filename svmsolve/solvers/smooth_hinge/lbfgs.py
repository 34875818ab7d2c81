"""The `smooth` solver: a gradient method on Rennie's Smooth Hinge (Smooth Hinge Classification, 2005).

It minimizes his objective, and needs only its gradient:

    J = 1ᵀ h(y ∗ Xw) + (λ/2) wᵀw        (4)
    ∂J/∂w = Xᵀ(y ∗ h′(y ∗ Xw)) + λw      (5)

linear.py computes that gradient. For the hinge, smoothing.py narrows h's curve in each outer iteration.
This module turns gradients into directions by L-BFGS (Nocedal, 1980). Its initial Hessian approximation is
computed at the start of each subproblem, which makes it robust to unscaled columns.
"""

from collections import deque
from typing import NamedTuple

import numpy as np

from svmsolve.compute.arrays import Floats
from svmsolve.compute.linalg import Cholesky
from svmsolve.problem.problem import Problem
from svmsolve.solvers.protocol import CandidateGenerator, Settings
from svmsolve.solvers.smooth_hinge.conjugate_gradient import HessianOperator, Preconditioner
from svmsolve.solvers.smooth_hinge.l1 import L1Solver
from svmsolve.solvers.smooth_hinge.linear import DesignMatrix, LinearSolver, can_factorize
from svmsolve.solvers.smooth_hinge.smoothing import SmoothedLoss

HISTORY_SIZE = 20  # correction pairs; more hardly reduces the step count
BASE_CURVATURE = 1e-3  # added for every row, as a fraction of its cost, since any row may become curved


class CorrectionPair(NamedTuple):
    z_change: Floats
    gradient_change: Floats
    curvature: float  # their dot product


class LimitedMemoryBFGS:
    has_exact_steps = False
    max_steps = 1000

    def __init__(self, design: DesignMatrix) -> None:
        self._design = design
        self._history: deque[CorrectionPair] = deque(maxlen=HISTORY_SIZE)
        self._last_z: Floats | None = None
        self._scale = 1.0

    def compute_direction(self, loss: SmoothedLoss, gradient: Floats, z: Floats) -> Floats:
        if self._last_z is None:
            self._precondition = self._build_preconditioner(loss)
        else:
            self._add_correction(z - self._last_z, gradient - self._last_gradient)
        self._last_z = z.copy()
        self._last_gradient: Floats = gradient

        # The two-loop recursion.
        direction = -gradient
        weights = []
        for pair in reversed(self._history):
            weights.append(pair.z_change.dot(direction) / pair.curvature)
            direction -= weights[-1] * pair.gradient_change
        direction = self._scale * self._precondition(direction)
        for pair in self._history:
            direction += (
                weights.pop() - pair.gradient_change.dot(direction) / pair.curvature
            ) * pair.z_change
        return direction

    def _add_correction(self, z_change: Floats, gradient_change: Floats) -> None:
        curvature = float(z_change @ gradient_change)
        if curvature > 0:
            self._history.append(CorrectionPair(z_change, gradient_change, curvature))
            self._scale = curvature / float(gradient_change @ self._precondition(gradient_change))

    def _build_preconditioner(self, loss: SmoothedLoss) -> Preconditioner:
        rows, constant, _, has_unit_penalty = self._design
        terms = loss.terms
        base_curvature = BASE_CURVATURE * np.minimum(
            terms.cost / terms.smoothing_width, terms.upper_bound - terms.lower_bound
        )
        curvature = loss.curvature + base_curvature
        penalty = self._design.get_damped_penalty(loss)
        if not can_factorize(rows):
            hessian = HessianOperator(rows, curvature, constant, penalty)
            return hessian.build_diagonal_preconditioner(has_unit_penalty)
        matrix = np.zeros((rows.d + 1, rows.d + 1))
        rows.add_outer_products(curvature, constant, matrix)
        return Cholesky(matrix, penalty).solve


def generate_candidates(problem: Problem, settings: Settings) -> CandidateGenerator:
    if problem.l1:
        return L1Solver(problem, lambda rows: LimitedMemoryBFGS, settings.start).generate_candidates("smooth")
    return LinearSolver(problem, LimitedMemoryBFGS, settings.start).generate_candidates("smooth")
