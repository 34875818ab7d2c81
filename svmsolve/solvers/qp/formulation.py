"""What the cvxpy primal and dual share: their named variables, scaling, and cleanup of a solution."""

from dataclasses import dataclass, fields
from typing import Any

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from svmsolve.compute.arrays import Floats, Matrix
from svmsolve.errors import TooLargeError
from svmsolve.problem.problem import Problem
from svmsolve.problem.qp_terms import QPTerms

MAX_ENTRIES = 25_000_000  # in X or the kernel matrix; cvxpy and its backend need over 150 bytes per entry
SNAP_TOLERANCE = 1e-9  # an interior-point method leaves this fraction of the largest α where α should be 0

type Expression = Any  # cvxpy has no usable type annotations


@dataclass(frozen=True, eq=False, repr=False)
class Formulation:
    """A cvxpy problem and its named expressions. Those that do not occur in the problem are None."""

    problem: Expression
    constraints: dict[str, Expression]
    w: Expression = None
    b: Expression = None
    xi: Expression = None
    alpha: Expression = None
    beta: Expression = None  # αy, or α − α*
    xi_star: Expression = None  # in regression, for the lower boundary of the tube
    alpha_star: Expression = None
    rho: Expression = None  # for one class and ν-SVC
    epsilon: Expression = None  # for ν-SVR

    @property
    def parts(self) -> dict[str, Expression]:
        """The named expressions that occur in the problem."""
        values = {field.name: getattr(self, field.name) for field in fields(Formulation)}
        return {name: value for name, value in values.items() if isinstance(value, cp.Expression)}

    @property
    def variables(self) -> dict[str, Expression]:
        """The parts that are variables, and not expressions of other variables."""
        return {name: part for name, part in self.parts.items() if isinstance(part, cp.Variable)}

    def set_values(self, **values: Floats | float | None) -> None:
        """Assign each variable its value. Names that are not among `variables` are ignored."""
        for name, variable in self.variables.items():
            variable.value = values[name]


@dataclass(frozen=True)
class VariableScales:
    """A change of variables that improves the backend's conditioning and leaves the solution unchanged."""

    column: Floats | float = 1.0  # the magnitude of each feature
    alpha: float = 1.0  # the magnitude of α, and so of the objective


def choose_initial_scales(problem: Problem) -> VariableScales:
    """Scale by the columns' magnitudes, and by C if it is finite."""
    column_scales = np.maximum(problem.linear.column_scales, 1.0) if problem.is_linear else 1.0
    if problem.is_hard_margin:
        return VariableScales(column_scales, 1 / problem.data.kernel_scale)
    return VariableScales(column_scales, float(np.median(problem.terms.cost[problem.weighted_indices])))


def get_label_signs(problem: Problem) -> Floats:
    """Return y, as ±1. In a one-class problem every y is +1."""
    if problem.signs is not None:
        return problem.signs
    return np.where(problem.terms.target < 0, -1.0, 1.0)


def check_memory_limit(problem: Problem) -> None:
    entry_count = problem.linear.rows.entry_count + problem.n if problem.is_linear else problem.n**2
    if entry_count <= MAX_ENTRIES:
        return
    if problem.is_linear:
        hint = "use solver='newton'"
    elif problem.terms.power is None:
        hint = "use solver='smo'"
    else:  # smo does not support a power
        hint = "use power=1, or solver='newton' with a cache_size that holds the kernel matrix three times"
    raise TooLargeError(
        f"this QP has {entry_count:,} matrix entries, and the memory limit allows {MAX_ENTRIES:,}; {hint}"
    )


def scale_expression(factor: Floats | float, expression: Expression) -> Expression:
    """Multiply elementwise. A factor of 1 is omitted, so that it does not appear in the formula."""
    return expression if np.all(factor == 1) else cp.multiply(factor, expression)


def raise_to_power(base: Expression, exponent: float) -> Expression:
    return cp.square(base) if exponent == 2 else cp.power(base, exponent, approx=False)


def scale_columns(X: Matrix, scales: VariableScales) -> Matrix:
    """Return X in float64, with each column divided by its scale."""
    rows = X.astype(np.float64)
    return rows @ sp.diags(np.ones(X.shape[1]) / scales.column) if sp.issparse(X) else rows / scales.column


def snap_to_bounds(beta: Floats, terms: QPTerms) -> Floats:
    """Round each β within SNAP_TOLERANCE of 0 or of a bound to that value."""
    beta = np.where(abs(beta) < SNAP_TOLERANCE * abs(beta).max(), 0.0, beta)
    beta = np.where(beta > (1 - SNAP_TOLERANCE) * terms.upper_bound, terms.upper_bound, beta)
    return np.where(beta < (1 - SNAP_TOLERANCE) * terms.lower_bound, terms.lower_bound, beta)


def snap_weights_to_zero(
    problem: Problem, w: Floats, beta: Floats, dual_weights: Floats | None = None
) -> Floats:
    """Under an L1 penalty, set the weights that are only numerical noise to 0.

    By complementary slackness, w_j = 0 or |dual_weights_j| ≥ λ. A weight is zeroed if the first is closer to
    holding. `dual_weights` defaults to Σβx.
    """
    if not problem.l1:
        return w
    data = problem.linear
    dual_slack = (
        1 - abs(data.compute_dual_weights(beta) if dual_weights is None else dual_weights) / problem.l1
    )
    return np.where(data.estimate_score_effects(w) > dual_slack, w, 0.0)
