"""The `primal` solver: the soft-margin problem with slacks (Cortes and Vapnik, 1995), written in cvxpy.

With f_i = w·x_i + b, and every ξ ≥ 0:

    classification  minimize  ½‖w‖² + Σ C_i ξ_i            subject to  y_i f_i ≥ 1 − ξ_i
    regression      minimize  ½‖w‖² + Σ C_i (ξ_i + ξ*_i)   subject to  −ε − ξ*_i ≤ y_i − f_i ≤ ε + ξ_i
    one class       minimize  ½‖w‖² + Σ C_i ξ_i − Mρ       subject to  w·x_i ≥ ρ − ξ_i

M is ν Σ C_i. ν-SVC replaces the 1 by a variable ρ, and adds −Mρ. ν-SVR makes ε a variable, and adds Mε.
The L1 and elastic-net penalties replace ½‖w‖² by λ‖w‖₁ + ½μ‖w‖².

α is the Lagrange multiplier of the margin constraints.
"""

import cvxpy as cp
import numpy as np

from svmsolve.compute.arrays import Floats, Matrix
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

# The objective without the penalty on w; the constraints by name; the variables other than w by name.
type TaskTerms = tuple[Expression, dict[str, Expression], dict[str, Expression]]


def formulate(problem: Problem, X: Matrix, scales: VariableScales, C: Expression = None) -> Formulation:
    """Build the primal. `C`, if given, is a cvxpy parameter that multiplies every C_i."""
    scaled_w = cp.Variable(X.shape[1], name="w")
    w = scale_expression(1 / scales.column, scaled_w)
    Xw = scale_columns(X, scales) @ scaled_w
    b = cp.Variable(name="b") if problem.terms.has_intercept else cp.Constant(0.0)
    if problem.is_regression:
        loss, constraints, variables = _formulate_regression(problem, Xw, b)
    elif problem.is_one_class:
        loss, constraints, variables = _formulate_one_class(problem, Xw)
    else:
        loss, constraints, variables = _formulate_classification(problem, Xw, b)
    if C is not None:
        loss = C * loss
    objective = cp.Minimize(scale_expression(1 / scales.alpha, _formulate_penalty(problem, w) + loss))
    return Formulation(cp.Problem(objective, list(constraints.values())), constraints, w=w, **variables)


def _formulate_penalty(problem: Problem, w: Expression) -> Expression:
    if not problem.l1:
        return cp.sum_squares(w) / 2
    lasso = problem.l1 * cp.norm1(w)
    return lasso + problem.l2 * cp.sum_squares(w) / 2 if problem.l2 else lasso


def _formulate_classification(problem: Problem, Xw: Expression, b: Expression) -> TaskTerms:
    y = get_label_signs(problem)
    C = problem.terms.cost
    margin = cp.multiply(y, Xw + b)
    if problem.is_hard_margin:
        return 0.0, {"margin": margin[problem.weighted_indices] >= 1}, {"b": b}
    xi = cp.Variable(problem.n, name="xi")
    if problem.has_margin_parameter:  # ν-SVC
        rho = cp.Variable(name="rho")
        constraints = {"margin": margin >= rho - xi, "slack": xi >= 0}
        return C @ xi - problem.nu_bound * rho, constraints, {"b": b, "xi": xi, "rho": rho}
    constraints = {"margin": margin >= 1 - xi, "slack": xi >= 0}
    return C @ _formulate_loss(problem.terms, xi, constraints), constraints, {"b": b, "xi": xi}


def _formulate_regression(problem: Problem, Xw: Expression, b: Expression) -> TaskTerms:
    y = problem.terms.target
    C = problem.terms.cost
    xi = cp.Variable(problem.n, name="xi")
    xi_star = cp.Variable(problem.n, name="xi_star")
    variables = {"b": b, "xi": xi, "xi_star": xi_star}
    epsilon: Expression = problem.terms.epsilon
    tube_cost = 0.0
    if problem.has_margin_parameter:  # ν-SVR
        epsilon = variables["epsilon"] = cp.Variable(name="epsilon", nonneg=True)
        tube_cost = problem.nu_bound * epsilon
    constraints = {
        "above": y - (Xw + b) <= epsilon + xi,
        "below": (Xw + b) - y <= epsilon + xi_star,
        "slack": xi >= 0,
        "slack_star": xi_star >= 0,
    }
    loss_above = _formulate_loss(problem.terms, xi, constraints)
    loss_below = _formulate_loss(problem.terms, xi_star, constraints, suffix="_star")
    return C @ (loss_above + loss_below) + tube_cost, constraints, variables


def _formulate_one_class(problem: Problem, Xw: Expression) -> TaskTerms:
    xi = cp.Variable(problem.n, name="xi")
    rho = cp.Variable(name="rho")
    constraints = {"margin": Xw >= rho - xi, "slack": xi >= 0}
    return problem.terms.cost @ xi - problem.terms.total * rho, constraints, {"b": -rho, "xi": xi, "rho": rho}


def _formulate_loss(
    terms: QPTerms, xi: Expression, constraints: dict[str, Expression], suffix: str = ""
) -> Expression:
    """Return each row's loss as a function of its slack. The smooth hinge adds to `constraints`."""
    width = terms.smoothing_width
    if width == 0:  # the hinge
        return xi
    if np.isinf((terms.upper_bound - terms.lower_bound).max()):  # the squared hinge
        return scale_expression(1 / (2 * width), cp.square(xi))
    # The smooth hinge: curved over the first `width` of slack, and linear beyond.
    p = terms.power or 1.0
    curved_slack = cp.Variable(xi.size, name=f"curved{suffix}")
    constraints[f"curve_start{suffix}"] = curved_slack >= 0
    constraints[f"curve_end{suffix}"] = curved_slack <= width
    constraints[f"curve{suffix}"] = curved_slack <= xi
    return xi + width * (raise_to_power(1 - curved_slack / width, p + 1) - 1) / (p + 1)


def extract_beta(problem: Problem, constraints: dict[str, Expression]) -> Floats:
    """Return β = αy, or α − α*, from the multipliers of the solved `constraints`."""
    if problem.is_regression:
        return np.asarray(constraints["above"].dual_value - constraints["below"].dual_value)
    alpha = np.zeros(problem.n)
    alpha[problem.weighted_indices if problem.is_hard_margin else slice(None)] = constraints[
        "margin"
    ].dual_value
    return alpha * get_label_signs(problem)


def generate_candidates(
    problem: Problem, settings: Settings, backend: str, max_iterations: int | None, scaling_count: int
) -> CandidateGenerator:
    backend = check_backend_limits(problem, settings, backend)
    X = problem.linear.centered.to_matrix()

    def extract_iterate(solved: Formulation, scales: VariableScales) -> Iterate:
        beta = snap_to_bounds(scales.alpha * extract_beta(problem, solved.constraints), problem.terms)
        w = snap_weights_to_zero(problem, solved.w.value, beta)
        return Iterate(beta, w, problem.linear.to_original_intercept(w, float(solved.b.value)))

    def build_qp(scales: VariableScales) -> Formulation:
        return formulate(problem, X, scales)

    yield from solve_with_rescaling(
        "primal", problem, settings, build_qp, extract_iterate, backend, max_iterations, scaling_count
    )
