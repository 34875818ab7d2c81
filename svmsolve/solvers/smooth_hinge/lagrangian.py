"""The penalty schedule and the inner loop of the augmented Lagrangian method. See smoothing.py."""

import math
from typing import Protocol

from svmsolve.compute.arrays import Floats
from svmsolve.problem.problem import Iterate, Problem
from svmsolve.solvers.protocol import Interruptible
from svmsolve.solvers.smooth_hinge.smoothing import Direction, SmoothedLoss

PENALTY_GROWTH = 4.0  # faster growth saves outer iterations, but each then takes many more steps
MAX_PENALTY_PARAMETER = 1e7  # β̂ = β + σu amplifies a residual's rounding error by this many times C
MIN_PENALTY_PARAMETER = 1e-300  # the loss divides by it, and a C near 1e308 could make it underflow
WARM_START_FACTOR = 16.0  # on the penalty parameter, since most rows are in the right zone already
# On separable data |β| stays near 1/‖x‖², however large C is. An initial σ far above that makes Newton's
# method move one row at a time, so a very large C is approached from this many times 1/‖x‖².
INITIAL_SIGMA = 1e4
INITIAL_SIGMA_ITERATIVE = 3.0  # without a factorization, the cost of a direction grows with σ too
INITIAL_SIGMA_L1 = 0.3  # times λ/|x_ij|, which is the magnitude of β under an L1 penalty

MIN_SCORE_CHANGE = 1e-14  # a step with a smaller mean change in the scores is rounding error


class PenaltySchedule:
    """`level` grows in each outer iteration, and `penalty_parameter` is the value to use.

    They differ only for a loss that is smooth already. `is_factorized` says whether the directions come from
    a matrix factorization.
    """

    def __init__(self, problem: Problem, start: Iterate | None = None, *, is_factorized: bool = True) -> None:
        sigma = (
            INITIAL_SIGMA if is_factorized else INITIAL_SIGMA_ITERATIVE
        ) / problem.data.typical_squared_norm
        if problem.l1:
            column_scale = math.sqrt(problem.data.typical_squared_norm / problem.linear.rows.d)
            sigma = min(sigma, problem.l2 * sigma + INITIAL_SIGMA_L1 * problem.l1 / column_scale)
        self._loss_width = problem.terms.smoothing_width
        if problem.is_hard_margin:  # each cost is 1, so the penalty parameter is σ itself
            self.typical_beta = sigma
            self.level = sigma
            self._max_level = sigma * MAX_PENALTY_PARAMETER**2
        else:
            self.typical_beta = min(problem.mean_cost, sigma)
            self.level = self.typical_beta / problem.mean_cost
            self._max_level = MAX_PENALTY_PARAMETER
        if start is not None:
            start_level = float(abs(start.beta).max() / problem.terms.cost.max())
            self.level = WARM_START_FACTOR * max(self.level, start_level)

    @property
    def penalty_parameter(self) -> float:
        """Infinite (no smoothing) for a smooth loss, once smoothing would add at most twice its own width."""
        return math.inf if self.level * self._loss_width >= 0.5 else max(self.level, MIN_PENALTY_PARAMETER)

    def raise_level(self) -> None:
        self.level = min(PENALTY_GROWTH * self.level, self._max_level)

    def reduce_level(self) -> None:
        """Undo two increases, after an outer iteration that failed."""
        self.level = min(self.level / PENALTY_GROWTH**2, self._max_level)


class Subproblem(Protocol):
    """Holds the model, as weights or as kernel coefficients, and chooses the search directions."""

    has_exact_steps: bool  # whether a step of 1 reaches the minimum of the local quadratic model
    max_steps: int

    def update_gradient(self, loss: SmoothedLoss) -> float:
        """Apply the loss's last update, and return the squared norm of the objective's gradient."""

    def compute_direction(self, loss: SmoothedLoss) -> Direction: ...

    def take_step(self, step: float) -> None:
        """Move the model along the last direction."""


def solve_subproblem(
    subproblem: Subproblem, loss: SmoothedLoss, residuals: Floats, tolerance: float
) -> Interruptible:
    """Minimize by descent with exact line searches. `subproblem`, `loss` and `residuals` change in place.

    It may stop once ‖gradient‖² is at most `tolerance` times the progress on the dual. With a tolerance of 1
    or less, the remaining error cannot undo that progress.
    """
    step = 0.0
    score_change = math.inf
    for step_count in range(subproblem.max_steps + 1):
        progress = loss.set_residuals(residuals)
        gradient_squared = subproblem.update_gradient(loss)
        # If a full step left every row on its piece of the loss, the quadratic model was exact.
        is_exact = subproblem.has_exact_steps and step == 1 and loss.switched_count == 0
        has_converged = step_count > 0 and gradient_squared <= tolerance * progress
        if is_exact or has_converged or score_change < MIN_SCORE_CHANGE or step_count == subproblem.max_steps:
            return
        direction = subproblem.compute_direction(loss)
        if not direction.slope < 0:
            return
        step, score_change = loss.search_line(residuals, direction)
        subproblem.take_step(step)
        yield None
