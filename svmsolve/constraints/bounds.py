"""Objective bounds for a problem with user-added constraints, on the unscaled data.

With multipliers λ, the constraints g(z) ≤ 0 add λ·g(z) to the Lagrangian. If that term is affine, the result
is an ordinary SVM with shifted terms, and any bound on its optimum also bounds the constrained problem.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from svmsolve.certificate.bounds import compute_kernel_products
from svmsolve.certificate.feasibility import SUM_ROUNDING
from svmsolve.certificate.formulations import get_formulation
from svmsolve.certificate.kkt import bound_dual_weights
from svmsolve.certificate.objectives import compute_separable_dual
from svmsolve.compute.arrays import Floats
from svmsolve.problem.losses import Loss
from svmsolve.problem.nu import compute_margin_cost
from svmsolve.problem.problem import Problem


class ConstraintGradients(NamedTuple):
    """λ·g(z) as an affine function: its gradient in each variable of a formulation, and its constant."""

    w: Floats | float = 0.0
    b: float = 0.0
    xi: Floats | float = 0.0
    xi_star: Floats | float = 0.0
    alpha: Floats | float = 0.0
    alpha_star: Floats | float = 0.0
    rho: float = 0.0
    epsilon: float = 0.0
    constant: float = 0.0

    @property
    def affects_slack(self) -> bool:
        return bool(np.any(self.xi) or np.any(self.xi_star))


def shift_problem(problem: Problem, gradients: ConstraintGradients) -> Problem:
    """Shift the dual's constraints by the gradients of constraints on the primal.

    A gradient in ξ changes that row's C, one in b changes Σβ, and one in ρ or ε changes Σα.
    """
    terms = problem.terms
    if gradients.affects_slack:
        lower_gradient = gradients.xi_star if problem.is_regression else gradients.xi
        # A zero-cost row's bounds do not show its sign, which a gradient in ξ makes relevant.
        has_zero_cost = terms.cost == 0
        is_negative = (terms.target if problem.signs is None else problem.signs) < 0
        has_upper_bound = (terms.upper_bound > 0) | (has_zero_cost & (problem.is_regression | ~is_negative))
        has_lower_bound = (terms.lower_bound < 0) | (has_zero_cost & (problem.is_regression | is_negative))
        terms = terms._replace(
            upper_bound=np.where(has_upper_bound, np.maximum(terms.upper_bound + gradients.xi, 0), 0.0),
            lower_bound=np.where(has_lower_bound, np.minimum(terms.lower_bound - lower_gradient, 0), 0.0),
        )
    if problem.has_margin_parameter:
        alpha_sum = problem.nu_bound + gradients.epsilon - gradients.rho
        return replace(problem, terms=terms._replace(total=gradients.b), nu_bound=alpha_sum)
    return replace(problem, terms=terms._replace(total=terms.total + gradients.b - gradients.rho))


class DualPoint(NamedTuple):
    beta: Floats
    objective: float  # −∞ if β could not be made feasible


def compute_shifted_dual(problem: Problem, beta: Floats, gradients: ConstraintGradients) -> DualPoint:
    """A feasible β near this one, and its dual objective given the gradients of primal constraints."""
    terms = problem.terms
    if gradients.affects_slack:
        if terms.smoothing_width:  # the shifted loss is not one of the supported losses
            return DualPoint(beta, -math.inf)
        gradients = _limit_to_costs(gradients, terms.cost)
        terms = terms._replace(cost=np.ones(problem.n))  # the hinge's gain divides 0 by it, and some are 0
    shifted = shift_problem(problem, gradients)
    beta = get_formulation(shifted).project_feasible(beta)
    if not _meets_sum_constraints(shifted, beta):
        return DualPoint(beta, -math.inf)
    factor = 1.0
    if not problem.is_linear:
        conjugate = float(beta @ compute_kernel_products(problem.data.gram, beta)) / 2
    else:
        dual_weights = bound_dual_weights(problem.linear.rows, beta, gradients.w)
        factor = problem.compute_dual_scaling(dual_weights)  # scales λ too
        conjugate = problem.compute_penalty_conjugate(dual_weights)
    return DualPoint(
        factor * beta, compute_separable_dual(terms, factor * beta) + factor * gradients.constant - conjugate
    )


def _limit_to_costs(gradients: ConstraintGradients, costs: Floats) -> ConstraintGradients:
    """Scale λ down if a row's ξ would have a negative cost, which would make the bound −∞."""
    cost_reductions = -np.minimum(gradients.xi, gradients.xi_star) * np.ones(len(costs))
    exceeds_cost = cost_reductions > costs
    factor = float((costs[exceeds_cost] / cost_reductions[exceeds_cost]).min(initial=1.0))
    return ConstraintGradients._make(factor * gradient for gradient in gradients)


def _meets_sum_constraints(problem: Problem, beta: Floats) -> bool:
    alpha_sum = float(abs(beta).sum())
    errors = [abs(float(beta.sum()) - problem.terms.total)] if problem.terms.has_intercept else []
    if problem.has_margin_parameter:
        errors.append(
            alpha_sum - problem.nu_bound if problem.signs is None else abs(alpha_sum - problem.nu_bound)
        )
    return all(error <= SUM_ROUNDING * alpha_sum for error in errors)


def compute_primal_with_slack(
    problem: Problem,
    loss: Loss,
    w: Floats | None,
    norm_squared: float,
    slacks: list[Floats],
    margin_parameter: float,
) -> float:
    """The primal objective at given ξ, and ξ* in regression. `margin_parameter` is a variable ρ or ε."""
    penalty = norm_squared / 2 if w is None else problem.compute_penalty(w)
    if problem.is_hard_margin:
        return math.inf if slacks[0][problem.weighted_indices].any() else penalty
    losses = sum(loss.compute_values(1 - slack) if loss.smoothing_width else slack for slack in slacks)
    margin_cost = (
        compute_margin_cost(problem.nu_constraint, margin_parameter)
        if problem.has_margin_parameter
        else -problem.terms.total * margin_parameter
    )
    return penalty + float(problem.terms.cost @ losses) + margin_cost
