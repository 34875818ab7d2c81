"""The `dual` solver: the dual of the soft-margin problem (Cortes and Vapnik, 1995), written in cvxpy.

With 0 ≤ α_i ≤ C_i, and likewise α*_i:

    classification  maximize  Σ α_i − ½ ΣΣ α_i α_j y_i y_j K_ij         subject to  Σ α_i y_i = 0
    regression      maximize  Σ y_i β_i − ε Σ (α_i + α*_i) − ½ βᵀKβ     subject to  Σ β_i = 0,  β = α − α*
    one class       maximize  −½ ΣΣ α_i α_j K_ij                        subject to  Σ α_i = M

M is ν Σ C_i. ν-SVC replaces the term Σ α_i by the constraint Σ α_i ≥ M. ν-SVR replaces the term with ε by
the constraint Σ (α_i + α*_i) ≤ M.

Under the penalty λ‖w‖₁ + ½μ‖w‖², the double sum becomes Σ_j max(0, |Σ β_i x_ij| − λ)² / μ. For μ = 0 it is
replaced by the constraints |Σ β_i x_ij| ≤ λ.

b is the Lagrange multiplier of the equality constraint.
"""

from typing import NamedTuple

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from svmsolve.compute.arrays import EPSILON, Floats, Matrix
from svmsolve.errors import UnsupportedError
from svmsolve.problem.data import estimate_eigenvalue_error, is_semidefinite
from svmsolve.problem.problem import Iterate, Problem
from svmsolve.problem.qp_terms import QPTerms
from svmsolve.solvers.protocol import CandidateGenerator, Settings
from svmsolve.solvers.qp.backends import check_backend_limits, solve_with_rescaling
from svmsolve.solvers.qp.formulation import (
    Expression,
    Formulation,
    VariableScales,
    get_label_signs,
    raise_to_power,
    scale_columns,
    scale_expression,
    snap_to_bounds,
    snap_weights_to_zero,
)

# The objective without the double sum, and the variables by name.
type TaskTerms = tuple[Expression, dict[str, Expression]]


def formulate(problem: Problem, X: Matrix, scales: VariableScales, C: Expression = None) -> Formulation:
    """Build the dual. `X` holds the rows for the linear kernel, and the kernel matrix for any other.

    `C`, if given, is a cvxpy parameter that multiplies every C_i.
    """
    constraints: dict[str, Expression] = {}
    formulate_task = _formulate_regression if problem.is_regression else _formulate_classification
    separable_term, variables = formulate_task(problem, scales, 1.0 if C is None else C, constraints)
    beta = variables["beta"]
    if problem.terms.has_intercept:
        constraints["balance"] = cp.sum(beta) == problem.terms.total / scales.alpha

    if problem.is_linear:  # the double sum is ‖w‖² for w = Σβx, which needs no n × n matrix
        scaled_w = cp.Variable(X.shape[1], name="w")
        constraints["w"] = scale_columns(X, scales).T @ beta == scaled_w
        w = scale_expression(scales.column * scales.alpha, scaled_w)
        squared_norm = cp.sum_squares(w)
        if problem.l1:
            squared_norm = _formulate_l1_conjugate(problem, w, constraints)
            w = None  # the primal w is now the multiplier of constraints["w"], and not Σβx
        double_sum = scale_expression(1 / scales.alpha, squared_norm)
    else:
        w = None
        K = scales.alpha * X
        K[abs(K) < EPSILON**2 * abs(K).max()] = 0
        if problem.is_regression:
            double_sum = cp.quad_form(beta, sp.csc_matrix(K), assume_PSD=True)
        else:
            y = get_label_signs(problem)
            double_sum = cp.quad_form(variables["alpha"], sp.csc_matrix(y[:, None] * K * y), assume_PSD=True)

    qp = cp.Problem(cp.Maximize(separable_term - double_sum / 2), list(constraints.values()))
    unscaled = {name: scale_expression(scales.alpha, variable) for name, variable in variables.items()}
    return Formulation(qp, constraints, w=w, **unscaled)


def _formulate_classification(
    problem: Problem, scales: VariableScales, C_factor: Expression, constraints: dict[str, Expression]
) -> TaskTerms:
    """Add to `constraints`. This covers one class too, with every y = 1."""
    terms = problem.terms
    alpha = _create_alpha("", (terms.upper_bound - terms.lower_bound) / scales.alpha, C_factor, constraints)
    if problem.has_margin_parameter:  # ν-SVC
        constraints["nu"] = cp.sum(alpha) >= problem.nu_bound / scales.alpha
    objective = 0.0 if problem.has_nu else cp.sum(alpha)
    if terms.smoothing_width:
        objective -= _formulate_smoothing_term(terms, alpha, terms.cost / scales.alpha, C_factor)
    return objective, {"alpha": alpha, "beta": cp.multiply(get_label_signs(problem), alpha)}


def _formulate_regression(
    problem: Problem, scales: VariableScales, C_factor: Expression, constraints: dict[str, Expression]
) -> TaskTerms:
    """Add to `constraints`."""
    terms = problem.terms
    alpha = _create_alpha("", terms.upper_bound / scales.alpha, C_factor, constraints)
    alpha_star = _create_alpha("_star", -terms.lower_bound / scales.alpha, C_factor, constraints)
    beta = alpha - alpha_star
    objective = terms.target @ beta
    if problem.has_margin_parameter:  # ν-SVR
        constraints["nu"] = cp.sum(alpha + alpha_star) <= C_factor * problem.nu_bound / scales.alpha
    else:
        objective -= terms.epsilon * cp.sum(alpha + alpha_star)
    if terms.smoothing_width:
        C = terms.cost / scales.alpha
        objective -= _formulate_smoothing_term(terms, alpha, C, C_factor)
        objective -= _formulate_smoothing_term(terms, alpha_star, C, C_factor)
    return objective, {"alpha": alpha, "alpha_star": alpha_star, "beta": beta}


def _create_alpha(
    suffix: str, C: Floats, C_factor: Expression, constraints: dict[str, Expression]
) -> Expression:
    """Create a variable α, and add 0 ≤ α ≤ C_factor × C to `constraints`. `C` may be infinite."""
    alpha = cp.Variable(len(C), name=f"alpha{suffix}")
    constraints[f"lower{suffix}"] = alpha >= 0
    finite = np.flatnonzero(np.isfinite(C))
    if len(finite):
        bounded_alpha = alpha if len(finite) == len(C) else alpha[finite]
        constraints[f"upper{suffix}"] = bounded_alpha <= C_factor * C[finite]
    return alpha


def _formulate_smoothing_term(
    terms: QPTerms, alpha: Expression, C: Floats, C_factor: Expression
) -> Expression:
    """Return the term that a smooth loss subtracts from Σα. It comes from the loss's convex conjugate."""
    inverse_C = np.divide(1, C, out=np.zeros(len(C)), where=C > 0) / C_factor
    if terms.power is None:
        return terms.smoothing_width / 2 * inverse_C @ cp.square(alpha)
    p = terms.power
    concave_term = (
        p / (p + 1) * C_factor * C @ (1 - raise_to_power(1 - cp.multiply(inverse_C, alpha), (p + 1) / p))
    )
    return terms.smoothing_width * (cp.sum(alpha) - concave_term)


def _formulate_l1_conjugate(
    problem: Problem, dual_weights: Expression, constraints: dict[str, Expression]
) -> Expression:
    """Return twice the conjugate of λ‖w‖₁ + ½μ‖w‖², which replaces ‖Σβx‖². μ = 0 adds to `constraints`."""
    if problem.l2:
        return cp.sum_squares(cp.pos(cp.abs(dual_weights) - problem.l1)) / problem.l2
    constraints["pull_above"] = dual_weights <= problem.l1
    constraints["pull_below"] = dual_weights >= -problem.l1
    return 0.0


class ConvexKernel(NamedTuple):
    K: Floats  # positive semidefinite, with the same dual as the kernel matrix
    means: Floats  # subtracted in centering K; subtract means·β from its b to get the true b


def build_convex_kernel(problem: Problem) -> ConvexKernel:
    indices = problem.weighted_indices
    values = problem.data.gram.compute_block(indices, indices)
    tolerance = estimate_eigenvalue_error(values)
    values = (values + values.T) / 2
    means = np.zeros(problem.n)
    if problem.data.doubt is not None and not is_semidefinite(values, tolerance):
        # Convexity is needed only on the subspace Σαy = 0, where centering K changes nothing.
        if problem.terms.has_intercept and not problem.terms.total:
            means[indices] = values.mean(axis=1)
            values = values - means[indices] - means[indices, None] + means[indices].mean()
        if not is_semidefinite(
            values, max(tolerance, 16 * EPSILON * len(values) * problem.data.kernel_scale)
        ):
            hint = "solver='smo'" if problem.terms.power is None else "solver='smo' with power=1"
            raise UnsupportedError(
                f"the dual is not convex, because the {problem.data.kernel.name} kernel matrix is not "
                f"positive semidefinite; {hint} finds a local optimum"
            )
    K = np.zeros((problem.n, problem.n))
    K[np.ix_(indices, indices)] = values
    return ConvexKernel(K, means)


def generate_candidates(
    problem: Problem, settings: Settings, backend: str, max_iterations: int | None, scaling_count: int
) -> CandidateGenerator:
    backend = check_backend_limits(problem, settings, backend)
    if problem.is_linear:
        X = problem.linear.centered.to_matrix()
    else:
        X, means = build_convex_kernel(problem)

    def extract_iterate(solved: Formulation, scales: VariableScales) -> Iterate:
        beta = snap_to_bounds(solved.beta.value, problem.terms)
        b = float(solved.constraints["balance"].dual_value) if problem.terms.has_intercept else 0.0
        if not problem.is_linear:
            return Iterate(beta, None, b - float(means @ beta))
        # On badly scaled data Σαyx suffers cancellation, so w too is read from a multiplier.
        w = snap_weights_to_zero(problem, solved.constraints["w"].dual_value / scales.column, beta)
        return Iterate(beta, w, problem.linear.to_original_intercept(w, b))

    def build_qp(scales: VariableScales) -> Formulation:
        return formulate(problem, X, scales)

    yield from solve_with_rescaling(
        "dual", problem, settings, build_qp, extract_iterate, backend, max_iterations, scaling_count
    )
