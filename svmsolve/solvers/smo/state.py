"""SMO's β and gradient on a subset of the rows, for standard, one-class and ν problems.

A row's KKT violation is signed. At zero or above the row is *moving*: its β is free, or would gain by leaving
its bound. Below zero, its magnitude is the change in score that would make the row move.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from svmsolve.certificate.kkt import compute_free_mask, compute_max_violation, compute_violations
from svmsolve.certificate.nu import SCRATCH_VECTOR_COUNT, compute_nu_violation
from svmsolve.compute.arrays import Array, Floats, Indices
from svmsolve.problem.problem import Problem
from svmsolve.problem.qp_terms import QPTerms
from svmsolve.solvers.smo.pair_steps import solve_working_set
from svmsolve.solvers.smo.tolerances import COARSE_TOLERANCE

SAMPLE_TOLERANCE_FRACTION = 0.2  # of the score scale; the sampling error exceeds such a violation


@dataclass
class DualState:
    has_two_sides: ClassVar[bool] = False  # whether the positive and the negative β each keep their sum

    rows: Indices  # indices into the problem
    terms: QPTerms
    beta: Floats
    gradient: Floats  # t − Kβ − rβ, where Kβ sums over all the problem's rows

    def take_subset(self, indices: Indices) -> Self:
        """Return a copy of these rows."""
        terms = self.terms.take(indices)
        return replace(
            self,
            rows=self.rows[indices],
            terms=terms,
            beta=self.beta[indices],
            gradient=self.gradient[indices],
        )

    def store_subset(self, indices: Indices, subset: "DualState") -> None:
        """Write back a copy from `take_subset`."""
        self.beta[indices] = subset.beta
        self.gradient[indices] = subset.gradient

    @property
    def free_mask(self) -> Array:
        return compute_free_mask(self.terms, self.beta)

    def find_max_violation(self) -> tuple[float, float]:
        """Return the maximum KKT violation among these rows, and their best b."""
        return compute_max_violation(self.terms, self.beta, self.gradient)

    def compute_row_violations(self, b: float) -> Floats:
        return compute_violations(self.terms, self.beta, self.gradient, b)

    def get_score_scale(self, violation: float, b: float) -> float:
        """Return the magnitude of score to which violations are compared."""
        return 1.0

    def get_sample_tolerance(self, violation: float, b: float) -> float:
        return COARSE_TOLERANCE

    def is_optimum_unreachable(self) -> bool:
        """Whether pair steps cannot reach the optimum from this state."""
        return False

    def solve_subproblem(self, K: Array, b: float, tolerance: float, max_steps: int) -> tuple[Floats, int]:
        """Return β after pair steps on these rows' kernel matrix `K`, and the step count."""
        gradient = self.gradient - b  # small, so it keeps its precision in float32
        return solve_working_set(
            K, self.terms, self.beta, gradient, tolerance, max_steps, has_two_sides=self.has_two_sides
        )

    def count_moving(self) -> int:
        _, b = self.find_max_violation()
        return int(np.count_nonzero(self.compute_row_violations(b) >= 0))


@dataclass
class OneClassState(DualState):
    def get_score_scale(self, violation: float, b: float) -> float:
        """Scores on the boundary are −b."""
        return max(abs(b), violation) or 1.0

    def get_sample_tolerance(self, violation: float, b: float) -> float:
        return SAMPLE_TOLERANCE_FRACTION * self.get_score_scale(violation, b)


@dataclass
class NuState(DualState):
    """Both indices of a pair are on one side, which preserves both sums (Chang and Lin, 2001).

    `terms.epsilon` tracks the multipliers of the two sides. For ν-SVC it is −ρ.
    """

    has_two_sides: ClassVar[bool] = True

    is_regression: bool

    def find_max_violation(self) -> tuple[float, float]:
        scratch = np.empty((SCRATCH_VECTOR_COUNT, len(self.beta)))
        violation, b, epsilon = compute_nu_violation(self.terms, self.beta, self.gradient, scratch)
        self.terms = self.terms._replace(epsilon=epsilon)
        return violation, b

    def store_subset(self, indices: Indices, subset: DualState) -> None:
        super().store_subset(indices, subset)
        self.terms = self.terms._replace(epsilon=subset.terms.epsilon)

    def get_score_scale(self, violation: float, b: float) -> float:
        return 1.0 if self.is_regression else max(-self.terms.epsilon, violation) or 1.0

    def get_sample_tolerance(self, violation: float, b: float) -> float:
        return SAMPLE_TOLERANCE_FRACTION * self.get_score_scale(violation, b)

    def is_optimum_unreachable(self) -> bool:
        """A negative ε means that the optimal ε is 0, and that the constraint on Σ|β| is inactive."""
        return self.is_regression and self.find_max_violation()[0] < -self.terms.epsilon


def create_zero_state(problem: Problem) -> DualState:
    """Return the state of all rows at β = 0."""
    terms = problem.terms
    fields = np.arange(problem.n), terms, np.zeros(problem.n), terms.target.copy()
    if problem.has_margin_parameter:
        return NuState(*fields, is_regression=problem.is_regression)
    return OneClassState(*fields) if terms.total else DualState(*fields)
