"""What differs between a standard problem and a ν problem in the compiled loop of loops.py.

The polish and the objectives are the functions that the driver calls too.
"""

import math
from typing import Any, NamedTuple, Protocol

from svmsolve.certificate.feasibility import make_feasible
from svmsolve.certificate.kkt import compute_max_violation
from svmsolve.certificate.nu import compute_nu_violation, make_sides_feasible
from svmsolve.certificate.objectives import (
    compute_dual_objective,
    compute_nu_primal,
    compute_primal_objective,
    compute_separable_dual,
    compute_total_loss,
    fill_residuals,
)
from svmsolve.certificate.polish.active_set import solve_active_set
from svmsolve.certificate.polish.kernel_system import compute_system_tolerance, update_products
from svmsolve.certificate.polish.nu_system import (
    NuKernelSystem,
    NuMarginSystem,
    NuWorkspace,
    compute_nu_tolerance,
    fill_nu_residuals,
)
from svmsolve.compute.arrays import Floats
from svmsolve.compute.jit import compiled, inlined, jitable_method
from svmsolve.compute.linalg import compute_dot, compute_l1_norm, copy_vector, scale_vector
from svmsolve.engine.batch.state import IterationState
from svmsolve.problem.nu import MIN_TUBE_WIDTH, NuConstraint, compute_nu_scale_factor
from svmsolve.problem.qp_terms import QPTerms, with_epsilon


class KKTState(NamedTuple):
    """The optimality conditions at the current β."""

    violation: float  # the largest, divided by `scale`
    scale: float  # of the scores: ρ for ν-SVC, and otherwise 1
    b: float
    epsilon: float  # the tube's half-width, or −ρ for ν-SVC


class EvaluatedModel(NamedTuple):
    """What the objectives need, beside the terms and the record's b and margin parameter."""

    beta: Floats
    residuals: Floats
    norm_squared: float  # ‖w‖²
    dual_norm_squared: float  # an upper bound on ‖Σβφ(x)‖²


class CompiledFormulation(Protocol):
    def get_dual_terms(self, terms: QPTerms) -> QPTerms:
        """The terms of the dual that is solved, from the packed ones."""

    def project_feasible(self, state: IterationState) -> bool:
        """Make β feasible, or return False. β = 0 becomes a sparse start if its sums must not be 0."""

    def compute_kkt_violation(self, state: IterationState) -> KKTState:
        """Also updates the products and the gradient."""

    def has_margin(self, kkt: KKTState, norm_squared: float) -> bool: ...

    def polish_solution(self, state: IterationState, kkt: KKTState) -> tuple[bool, KKTState]:
        """Make β exact, or else leave it unchanged. Returns whether it is exact, and its conditions."""

    def compute_bounds(self, state: IterationState, kkt: KKTState, result: Any) -> None:
        """Write b, the margin parameter and both objectives to `result`, and update the residuals."""

    def convert_solution(self, state: IterationState, result: Any) -> None:
        """Scale a converged solution to that of the equivalent C-SVC or ε-SVR."""

    def convert_terms(self, terms: QPTerms, result: Any) -> QPTerms:
        """The terms of that equivalent problem. The vectors of `terms` may change in place."""

    def record_objectives(self, terms: QPTerms, model: EvaluatedModel, result: Any) -> None:
        """Write the objectives of another model of the equivalent problem to `result`."""


@jitable_method
def get_dual_terms(self: CompiledFormulation, terms: QPTerms) -> QPTerms:
    return self.get_dual_terms(terms)


@jitable_method
def project_feasible(self: CompiledFormulation, state: IterationState) -> bool:
    return self.project_feasible(state)


@jitable_method
def compute_kkt_violation(self: CompiledFormulation, state: IterationState) -> KKTState:
    return self.compute_kkt_violation(state)


@jitable_method
def has_margin(self: CompiledFormulation, kkt: KKTState, norm_squared: float) -> bool:
    return self.has_margin(kkt, norm_squared)


@jitable_method
def polish_solution(self: CompiledFormulation, state: IterationState, kkt: KKTState) -> tuple[bool, KKTState]:
    return self.polish_solution(state, kkt)


@jitable_method
def compute_bounds(self: CompiledFormulation, state: IterationState, kkt: KKTState, result: Any) -> None:
    self.compute_bounds(state, kkt, result)


@jitable_method
def convert_solution(self: CompiledFormulation, state: IterationState, result: Any) -> None:
    self.convert_solution(state, result)


@jitable_method
def convert_terms(self: CompiledFormulation, terms: QPTerms, result: Any) -> QPTerms:
    return self.convert_terms(terms, result)


@jitable_method
def record_objectives(self: CompiledFormulation, terms: QPTerms, model: EvaluatedModel, result: Any) -> None:
    self.record_objectives(terms, model, result)


class CompiledStandardFormulation(NamedTuple):
    """C-SVC, ε-SVR and one-class SVM, with any loss whose curved part is a parabola."""

    def get_dual_terms(self, terms: QPTerms) -> QPTerms:
        return terms

    def project_feasible(self, state: IterationState) -> bool:
        if state.terms.total and not compute_l1_norm(state.beta):
            _initialize_sparse_beta(state.terms, state.terms.total, state.beta)
        make_feasible(state.terms, state.beta)
        return True

    def compute_kkt_violation(self, state: IterationState) -> KKTState:
        terms = state.terms
        beta = state.beta
        state.system.b[0] = 0.0
        update_products(state.system, terms, beta, state.residuals)
        for i in range(len(beta)):
            ridge_term = terms.smoothing_width * beta[i] / terms.cost[i] if beta[i] != 0 else 0.0
            state.gradient[i] = state.residuals[i] - ridge_term
        violation, b = compute_max_violation(terms, beta, state.gradient)
        return KKTState(violation, 1.0, b, terms.epsilon)

    def has_margin(self, kkt: KKTState, norm_squared: float) -> bool:
        return True

    def polish_solution(self, state: IterationState, kkt: KKTState) -> tuple[bool, KKTState]:
        terms = state.terms
        system = state.system
        beta = state.beta
        _set_intercept(state, kkt.b)
        _save_iterate(state)
        if not solve_active_set(
            system, terms, state.sides, beta, state.residuals, compute_system_tolerance(system, beta)
        ):
            _restore_iterate(state)
            return False, kkt
        make_feasible(terms, beta)
        # If the last free row reached a bound, b is at one end of its interval. Move it to the midpoint.
        b = system.b[0] + compute_max_violation(terms, beta, state.residuals)[1]
        update_products(system, terms, beta, state.residuals)
        return True, KKTState(kkt.violation, kkt.scale, b, kkt.epsilon)

    def compute_bounds(self, state: IterationState, kkt: KKTState, result: Any) -> None:
        _set_intercept(state, kkt.b)
        result.b = kkt.b
        record_objectives(self, state.terms, _evaluate_model(state), result)

    def convert_solution(self, state: IterationState, result: Any) -> None:
        pass

    def convert_terms(self, terms: QPTerms, result: Any) -> QPTerms:
        return terms

    def record_objectives(self, terms: QPTerms, model: EvaluatedModel, result: Any) -> None:
        result.norm_squared = model.norm_squared
        result.primal = compute_primal_objective(
            terms, compute_total_loss(terms, model.residuals), model.norm_squared, result.b
        )
        result.dual = compute_dual_objective(
            compute_separable_dual(terms, model.beta), model.dual_norm_squared
        )


class CompiledNuFormulation(NamedTuple):
    """ν-SVC and ν-SVR, which problem/nu.py describes."""

    nu: float
    is_regression: bool
    zeros: Floats  # the targets of a ν-SVC dual. The packed terms have the C-SVC's ±1
    workspace: NuWorkspace

    def get_dual_terms(self, terms: QPTerms) -> QPTerms:
        target = terms.target if self.is_regression else self.zeros[: len(terms.target)]
        return QPTerms(target, terms.lower_bound, terms.upper_bound, terms.cost, 0.0, None, 0.0, 0.0, True)

    def project_feasible(self, state: IterationState) -> bool:
        size = _get_constraint(self, state.terms, 1.0).bound
        if not compute_l1_norm(state.beta):
            _initialize_sparse_beta(state.terms, size / 2, state.beta)
            _initialize_sparse_beta(state.terms, -size / 2, state.beta)
        return make_sides_feasible(
            get_dual_terms(self, state.terms), size, state.beta, self.workspace.scratch
        )

    def compute_kkt_violation(self, state: IterationState) -> KKTState:
        return _compute_nu_violation(self, state)

    def has_margin(self, kkt: KKTState, norm_squared: float) -> bool:
        return kkt.epsilon > MIN_TUBE_WIDTH if self.is_regression else kkt.epsilon < 0 < norm_squared

    def polish_solution(self, state: IterationState, kkt: KKTState) -> tuple[bool, KKTState]:
        terms = get_dual_terms(self, state.terms)
        constraint = _get_constraint(self, terms, 1.0)
        margin_parameter = abs(kkt.epsilon)
        scale = compute_nu_scale_factor(constraint, margin_parameter)
        system = NuKernelSystem(state.system, state.system.products)
        _save_iterate(state)
        fill_nu_residuals(constraint, terms, system.products, kkt.b, margin_parameter, scale, state.residuals)
        is_exact = solve_active_set(
            NuMarginSystem(system, constraint, self.workspace),
            with_epsilon(terms, max(kkt.epsilon, 0.0)),
            state.sides,
            state.beta,
            state.residuals,
            compute_nu_tolerance(system, state.beta, kkt.b, scale),
        ) and make_sides_feasible(terms, constraint.bound, state.beta, self.workspace.scratch)
        if not is_exact:
            _restore_iterate(state)
        polished = _compute_nu_violation(self, state)
        return is_exact, KKTState(kkt.violation, polished.scale, polished.b, polished.epsilon)

    def compute_bounds(self, state: IterationState, kkt: KKTState, result: Any) -> None:
        terms = get_dual_terms(self, state.terms)
        constraint = _get_constraint(self, terms, 1.0)
        result.b = kkt.b
        result.margin_parameter = kkt.epsilon if self.is_regression else -kkt.epsilon
        fill_nu_residuals(
            constraint, terms, state.system.products, kkt.b, result.margin_parameter, 1.0, state.residuals
        )
        _record_nu_objectives(self, terms, _evaluate_model(state), 1.0, result)

    def convert_solution(self, state: IterationState, result: Any) -> None:
        scale = _get_scale(self, result)
        scale_vector(state.beta, scale)
        scale_vector(state.system.cached_beta, scale)
        scale_vector(state.system.products, scale)
        result.b *= scale
        result.norm_squared *= scale**2
        _set_intercept(state, result.b)

    def convert_terms(self, terms: QPTerms, result: Any) -> QPTerms:
        scale = _get_scale(self, result)
        scale_vector(terms.lower_bound, scale)
        scale_vector(terms.upper_bound, scale)
        scale_vector(terms.cost, scale)
        return with_epsilon(terms, result.margin_parameter if self.is_regression else 0.0)

    def record_objectives(self, terms: QPTerms, model: EvaluatedModel, result: Any) -> None:
        _record_nu_objectives(self, get_dual_terms(self, terms), model, _get_scale(self, result), result)


@inlined
def _get_constraint(formulation: CompiledNuFormulation, terms: QPTerms, scale: float) -> NuConstraint:
    """Σ|β| = ν Σ C_i, for `terms` whose costs have been multiplied by `scale`."""
    return NuConstraint(formulation.nu * compute_l1_norm(terms.cost) / scale, formulation.is_regression)


@inlined
def _get_scale(formulation: CompiledNuFormulation, result: Any) -> float:
    return compute_nu_scale_factor(NuConstraint(0.0, formulation.is_regression), result.margin_parameter)


@compiled
def _compute_nu_violation(formulation: CompiledNuFormulation, state: IterationState) -> KKTState:
    terms = get_dual_terms(formulation, state.terms)
    state.system.b[0] = 0.0
    update_products(state.system, terms, state.beta, state.gradient)
    violation, b, epsilon = compute_nu_violation(
        terms, state.beta, state.gradient, formulation.workspace.scratch
    )
    scale = max(-epsilon, violation)
    if formulation.is_regression or not scale > 0:
        scale = 1.0
    return KKTState(violation / scale, scale, b, epsilon)


@compiled
def _record_nu_objectives(
    formulation: CompiledNuFormulation, terms: QPTerms, model: EvaluatedModel, scale: float, result: Any
) -> None:
    """The model and the costs have been multiplied by `scale`. The objectives are the unscaled problem's."""
    constraint = _get_constraint(formulation, terms, scale)
    result.norm_squared = model.norm_squared
    result.primal = compute_nu_primal(
        constraint, terms, model.residuals, model.norm_squared, result.b, result.margin_parameter, scale
    )
    result.dual = (
        compute_dual_objective(compute_separable_dual(terms, model.beta), model.dual_norm_squared) / scale**2
    )


@compiled
def _initialize_sparse_beta(terms: QPTerms, total: float, beta: Floats) -> None:
    """Put evenly spaced rows at their bounds until Σβ is about `total`, which needs few kernel rows.

    Rows whose target has the opposite sign are skipped.
    """
    sign = math.copysign(1.0, total)
    capacity = 0.0
    for i in range(len(beta)):
        capacity += terms.cost[i] if sign * terms.target[i] >= 0 else 0.0
    accumulator = 1.0
    for i in range(len(beta)):
        if sign * terms.target[i] >= 0:
            accumulator += abs(total) / capacity
            if accumulator >= 1:
                accumulator -= 1
                beta[i] = sign * terms.cost[i]


@inlined
def _evaluate_model(state: IterationState) -> EvaluatedModel:
    norm_squared = compute_dot(state.beta, state.system.products)
    return EvaluatedModel(state.beta, state.residuals, norm_squared, norm_squared)


@inlined
def _set_intercept(state: IterationState, b: float) -> None:
    state.system.b[0] = b
    fill_residuals(state.terms.target, state.system.products, b, state.residuals)


@inlined
def _save_iterate(state: IterationState) -> None:
    copy_vector(state.beta, state.saved_beta)
    copy_vector(state.system.products, state.saved_products)


@inlined
def _restore_iterate(state: IterationState) -> None:
    copy_vector(state.saved_beta, state.beta)
    copy_vector(state.saved_beta, state.system.cached_beta)
    copy_vector(state.saved_products, state.system.products)
