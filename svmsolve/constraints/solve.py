"""Solves a formulation with user-added constraints on a cvxpy backend, and certifies the result."""

import math
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import cvxpy as cp
import numpy as np

from svmsolve.certificate.bounds import (
    ZERO_WEIGHTS_TOLERANCE,
    Certificate,
    compute_certificate,
    has_zero_weights,
    make_not_separable_error,
)
from svmsolve.certificate.kkt import compute_stationarity_residual
from svmsolve.certificate.nu import rescale_nu_certificate
from svmsolve.certificate.objectives import compute_separable_dual
from svmsolve.certificate.rounding import compute_margin_tolerance, estimate_score_rounding
from svmsolve.certificate.zones import MAX_ZONE_TOLERANCE, adjust_zone_tolerance
from svmsolve.compute.arrays import Floats
from svmsolve.constraints.bounds import (
    ConstraintGradients,
    compute_primal_with_slack,
    compute_shifted_dual,
    shift_problem,
)
from svmsolve.constraints.user_constraints import (
    FEASIBILITY_TOLERANCE,
    LOOSE_FEASIBILITY_TOLERANCE,
    LinkedConstraints,
    UserConstraints,
)
from svmsolve.engine.reporting import SolveInfo, SolveStatus
from svmsolve.errors import InputError, NotSeparableError
from svmsolve.problem.problem import Iterate, Problem
from svmsolve.results.row_results import KKTShifts
from svmsolve.results.solution import Solution
from svmsolve.results.summary import ConstraintReport
from svmsolve.solvers.protocol import Settings
from svmsolve.solvers.qp import backends, dual, primal
from svmsolve.solvers.qp.backends import CLARABEL_DEFAULT_TOLERANCE, CLARABEL_TOLERANCE
from svmsolve.solvers.qp.formulation import (
    SNAP_TOLERANCE,
    Formulation,
    VariableScales,
    choose_initial_scales,
    get_label_signs,
    snap_to_bounds,
    snap_weights_to_zero,
)
from svmsolve.tasks.task import IDENTITY_SCALE, ScoreScale, Task

DEFAULT_BACKEND = "CLARABEL"  # it supports every cone, and is accurate enough without a polish


@dataclass(frozen=True, eq=False)
class _BackendResult(ABC):
    """`task` and the expressions of `solved` are in user units. The multipliers of `solved` are not."""

    task: Task
    added: UserConstraints
    solved: Formulation
    units: VariableScales
    scale: ScoreScale
    linked: LinkedConstraints

    @property
    def problem(self) -> Problem:
        return self.task.problem

    @cached_property
    def gradients(self) -> ConstraintGradients:
        return self.linked.read_gradients()

    @cached_property
    def certificate(self) -> Certificate:
        return self._build_certificate()

    @abstractmethod
    def _build_certificate(self) -> Certificate:
        """Also assigns the returned point to the user's variables, where violations are measured."""

    @cached_property
    def is_feasible(self) -> bool:
        """Whether the returned point meets the added constraints."""
        return self._satisfies_constraints(self.certificate.beta)

    @cached_property
    def is_nearly_feasible(self) -> bool:
        return self.is_feasible or self._satisfies_constraints(
            self.certificate.beta, LOOSE_FEASIBILITY_TOLERANCE
        )

    def _satisfies_constraints(self, beta: Floats, tolerance: float = FEASIBILITY_TOLERANCE) -> bool:
        """At the current values of the user's variables."""
        score_unit = self.scale.unit
        alpha = float(abs(beta).max()) or self.units.alpha * score_unit
        magnitudes: dict[str, Floats | float] = dict.fromkeys(
            ("b", "xi", "xi_star", "rho", "epsilon"), score_unit
        )
        magnitudes |= {"alpha": alpha, "alpha_star": alpha}
        if self.problem.is_linear:
            linear = self.problem.linear
            magnitudes["w"] = score_unit / linear.estimate_score_effects(np.ones(linear.rows.d))
        return self.added.are_satisfied(magnitudes, tolerance)

    def create_solution(self, run: SolveInfo) -> Solution:
        problem = self.problem
        certificate = self.certificate
        shifts = self._compute_shifts()
        tolerance = self._compute_zone_tolerance(shifts)
        stationarity = self._compute_stationarity()
        if problem.signs is not None:
            assert certificate.margin_parameter is not None
            is_below_accuracy = (
                certificate.margin_parameter * problem.nu_bound
                <= CLARABEL_DEFAULT_TOLERANCE * self.units.alpha
            )
            is_zero = is_below_accuracy and certificate.gap > run.tol  # ρ is 0 to the backend's accuracy
            if (
                certificate.margin_parameter <= 0
                or is_zero
                or has_zero_weights(problem, certificate, ZERO_WEIGHTS_TOLERANCE)
            ):
                raise NotSeparableError("nu and the added constraints leave no margin (rho <= 0); raise nu")
            factor = problem.compute_scale_factor(certificate.margin_parameter)
            certificate = rescale_nu_certificate(problem, certificate)
            shifts = KKTShifts._make(factor * shift for shift in shifts)
            tolerance = min(factor * tolerance, MAX_ZONE_TOLERANCE)
            stationarity *= factor
        fit = self.task.create_solution(certificate, run).with_zone_tolerance(tolerance)
        return replace(fit, shifts=shifts, stationarity=stationarity)

    @abstractmethod
    def _compute_shifts(self) -> KKTShifts: ...

    def _compute_dual_weights(self, beta: Floats) -> Floats:
        """The dual weights, which the penalty's gradient must equal."""
        return self.problem.linear.rows.combine_rows(beta)[:-1]

    def _compute_stationarity(self) -> float:
        beta, w, _ = self.certificate.point
        if w is None:
            return 0.0
        return compute_stationarity_residual(w, self._compute_dual_weights(beta), self.task.form.l1_ratio)

    def _compute_zone_tolerance(self, shifts: KKTShifts) -> float:
        """Wide enough for the rows that β puts on the margin, after any shift of that margin."""
        certificate = self.certificate
        sides = np.sign(certificate.beta)
        distances = self._select_by_side(*self._compute_violations(certificate)) - shifts.margin
        terms = shift_problem(self.problem, self.gradients).terms._replace(epsilon=0.0)
        tolerance = compute_margin_tolerance(self.problem, certificate.point)
        return adjust_zone_tolerance(terms, certificate.beta, sides * distances, tolerance, False)

    def _compute_violations(self, model: Certificate) -> list[Floats]:
        """Each row's signed margin violation. Regression has two arrays: upper, then lower."""
        problem = self.problem
        terms = problem.get_terms_at(model.margin_parameter or 0.0)
        residuals = terms.target - model.scores
        if problem.is_regression:
            return [residuals - terms.epsilon, -residuals - terms.epsilon]
        return [get_label_signs(problem) * residuals]

    def _select_by_side(self, upper: Floats | float, lower: Floats | float = 0.0) -> Floats | float:
        """In regression, select the value for the side of the tube that each row's β belongs to."""
        if not self.problem.is_regression:
            return upper
        beta = self.certificate.beta
        is_upper = np.where(beta == 0, self.problem.terms.target - self.certificate.scores, beta) >= 0
        return np.where(is_upper, upper, lower)

    def _compute_objective(self, model: Certificate, slacks: list[Floats]) -> float:
        margin_parameter = -model.b if self.problem.is_one_class else model.margin_parameter or 0.0
        return compute_primal_with_slack(
            self.problem, self.task.form.loss, model.w, model.norm_squared, slacks, margin_parameter
        )

    def _zero_small_weights(self, w: Floats, beta: Floats) -> Floats:
        """Set negligible weights to 0, which an interior-point method only approaches."""
        effects = self.problem.linear.estimate_score_effects(w)
        w = np.where(effects > SNAP_TOLERANCE * effects.max(), w, 0.0)
        return snap_weights_to_zero(self.problem, w, beta, self._compute_dual_weights(beta))

    def _enforce_hard_margin(self, model: Certificate, shift: Floats | float = 0.0) -> Certificate:
        """A hard margin allows no slack, so scale up a model that violates it slightly."""
        problem = self.problem
        if not problem.is_hard_margin:
            return model
        max_violation = float((self._compute_violations(model)[0] - shift)[problem.weighted_indices].max())
        if max_violation <= 0:
            return model
        factor = 1 + 2 * (max_violation + estimate_score_rounding(problem, model.point))
        if model.w is None:
            return compute_certificate(problem, Iterate(factor * model.beta, None, factor * model.b))
        return compute_certificate(problem, Iterate(model.beta, factor * model.w, factor * model.b))


class _PrimalResult(_BackendResult):
    """The model meets the constraints, and β gives the bound."""

    def _build_certificate(self) -> Certificate:
        problem = self.problem
        solved = self.solved
        beta = self.units.alpha * self.scale.unit * primal.extract_beta(problem, solved.constraints)
        beta = snap_to_bounds(beta, shift_problem(problem, self.gradients).terms)
        point = Iterate(beta, self._zero_small_weights(solved.w.value, beta), float(solved.b.value))
        model = self._enforce_hard_margin(compute_certificate(problem, point))
        if problem.has_margin_parameter:
            margin_parameter = float((solved.epsilon if problem.is_regression else solved.rho).value)
            is_positive = margin_parameter > SNAP_TOLERANCE * float(abs(model.products).max())
            model = replace(model, margin_parameter=margin_parameter if is_positive else 0.0)
        slacks = [np.maximum(0, violation) for violation in self._compute_violations(model)]
        for index, name in enumerate(("xi", "xi_star")):
            if name in self.added.variables:  # a constraint may require more slack than the margin does
                slacks[index] = np.maximum(slacks[index], getattr(solved, name).value)
        rho = -model.b if problem.is_one_class else model.margin_parameter
        values = {"w": model.w, "b": model.b, "xi": slacks[0], "xi_star": slacks[-1]}
        self.added.formulation.set_values(**values, rho=rho, epsilon=model.margin_parameter)
        bound = compute_shifted_dual(problem, beta, self.linked.compute_tangent()).objective
        return replace(model, primal=self._compute_objective(model, slacks), dual=bound)

    def _compute_dual_weights(self, beta: Floats) -> Floats:
        return super()._compute_dual_weights(beta) - self.gradients.w

    def _compute_shifts(self) -> KKTShifts:
        gradients = self.gradients
        mu_shift = self._select_by_side(gradients.xi, gradients.xi_star)
        return KKTShifts(mu=mu_shift, beta_sum=gradients.b, alpha_sum=gradients.epsilon - gradients.rho)


@dataclass(frozen=True, eq=False)
class _DualResult(_BackendResult):
    """β meets the constraints, and the model gives the bound. A gradient in α shifts its row's margin."""

    kernel_means: Floats | float = 0.0

    def _build_certificate(self) -> Certificate:
        problem = self.problem
        solved = self.solved
        multipliers = {name: self.scale.unit * each.dual_value for name, each in solved.constraints.items()}
        beta, objective = compute_shifted_dual(
            problem, snap_to_bounds(solved.beta.value, problem.terms), ConstraintGradients()
        )
        dual_weights = self._compute_dual_weights(beta) if problem.is_linear else None
        w = dual_weights
        if self.task.form.l1_ratio:
            w = self._zero_small_weights(multipliers["w"] / self.units.column, beta)
        alpha = np.maximum(0, beta) if problem.is_regression else abs(beta)
        self.added.formulation.set_values(alpha=alpha, alpha_star=np.maximum(0, -beta), w=dual_weights)
        if problem.is_regression and not self._satisfies_constraints(beta):
            objective += self._keep_alpha_overlap(beta, dual_weights)

        b = (
            self.scale.center
            + float(multipliers.get("balance", 0.0))
            - float(np.sum(self.kernel_means * beta))
        )
        model = compute_certificate(problem, Iterate(beta, w, b))
        if problem.has_margin_parameter:
            model = replace(model, margin_parameter=self._choose_margin_parameter(float(multipliers["nu"])))
        tangent = self.linked.compute_tangent()
        margin_shifts = self._compute_margin_shifts(tangent)
        # Used only for the bound, since β must not change.
        bound_model = self._enforce_hard_margin(model, margin_shifts[0])
        pairs = zip(self._compute_violations(bound_model), margin_shifts, strict=False)
        slacks = [np.maximum(0, violation - shift) for violation, shift in pairs]
        bound = self._compute_objective(bound_model, slacks) - tangent.constant
        return replace(model, primal=bound if math.isfinite(objective) else math.inf, dual=objective)

    def _keep_alpha_overlap(self, beta: Floats, dual_weights: Floats | None) -> float:
        """A constraint may require α > 0 and α* > 0 in one row. Returns the change in the objective."""
        problem = self.problem
        terms = problem.terms
        overlap = np.minimum(self.solved.alpha.value, self.solved.alpha_star.value)
        overlap = np.clip(overlap, 0, terms.upper_bound - abs(beta))
        if problem.has_margin_parameter and overlap.any():
            unused = max(0.0, problem.nu_bound - abs(beta).sum())
            overlap *= min(1.0, unused / (2 * overlap.sum()))
        alpha = np.maximum(0, beta) + overlap
        alpha_star = np.maximum(0, -beta) + overlap
        self.added.formulation.set_values(alpha=alpha, alpha_star=alpha_star, w=dual_weights)
        return (
            compute_separable_dual(terms, alpha)
            + compute_separable_dual(terms, -alpha_star)
            - compute_separable_dual(terms, beta)
        )

    def _choose_margin_parameter(self, multiplier: float) -> float:
        """Either ε = 0 or the ν constraint is active. Choose the one that is closer to holding."""
        problem = self.problem
        if problem.is_regression and multiplier / self.scale.unit < 1 - self._sum_alphas() / problem.nu_bound:
            return 0.0
        return max(0.0, multiplier)

    def _sum_alphas(self) -> float:
        """Σ(α + α*), in regression."""
        formulation = self.added.formulation
        return float(formulation.alpha.value.sum() + formulation.alpha_star.value.sum())

    def _compute_margin_shifts(self, gradients: ConstraintGradients) -> tuple[Floats | float, Floats | float]:
        """The gradients in α and α*, including the contribution through w = Σβx."""
        through_w = self.problem.linear.rows.dot(np.asarray(gradients.w)) if np.any(gradients.w) else 0.0
        signs = 1.0 if self.problem.is_regression else get_label_signs(self.problem)
        return gradients.alpha + signs * through_w, gradients.alpha_star - through_w

    def _compute_shifts(self) -> KKTShifts:
        margin_shift = self._select_by_side(*self._compute_margin_shifts(self.gradients))
        if not self.problem.is_regression:
            return KKTShifts(margin=margin_shift)
        formulation = self.added.formulation
        overlap = np.minimum(formulation.alpha.value, formulation.alpha_star.value)
        return KKTShifts(margin=margin_shift, alpha_sum=-float(overlap.sum()), alpha=overlap)


class _StalledSolve(NamedTuple):
    fit: Solution
    is_feasible: bool
    values: dict[str, Floats]  # of the user's variables, which the next attempt overwrites


def solve_constrained(task: Task, side: str, added: UserConstraints, settings: Settings) -> Solution:
    """After a stall, retry at lower accuracy, and then without scaling. Returns the best attempt."""
    start_time = time.perf_counter()
    backend = backends.validate_backend(settings.backend or DEFAULT_BACKEND, settings)
    stalled: list[_StalledSolve] = []
    statuses = []
    initial_units = choose_initial_scales(task.problem)
    attempts = [
        (initial_units, CLARABEL_TOLERANCE),
        (initial_units, CLARABEL_DEFAULT_TOLERANCE),
        (VariableScales(), CLARABEL_DEFAULT_TOLERANCE),
    ]
    for units, accuracy in attempts:
        backend_status, result = _run_backend(task, side, added, backend, units, accuracy, settings)
        statuses.append(backend_status)
        if result is None:
            continue
        if _has_infeasible_status(statuses) and not result.is_feasible:
            continue  # a less accurate attempt may miss the conflict
        fit = _evaluate_result(result, side, backend_status, backend, settings, start_time)
        if fit.status != "stalled":
            return fit
        values = {name: each.value for name, each in added.formulation.variables.items()}
        stalled.append(_StalledSolve(fit, result.is_feasible, values))
    if not stalled or (_has_infeasible_status(statuses) and not any(each.is_feasible for each in stalled)):
        raise _create_error(task, side, backend, statuses)
    best = min(stalled, key=lambda each: (not each.is_feasible, each.fit.gap))
    added.formulation.set_values(**best.values)
    return best.fit


def _run_backend(
    task: Task,
    side: str,
    added: UserConstraints,
    backend: str,
    units: VariableScales,
    accuracy: float,
    settings: Settings,
) -> tuple[str, _BackendResult | None]:
    """cvxpy's status, and the result if there is one."""
    problem = task.problem
    X, means = (
        (problem.linear.rows.to_matrix(), 0.0) if problem.is_linear else dual.build_convex_kernel(problem)
    )
    formulation = _unscale_formulation(
        (primal if side == "primal" else dual).formulate(problem, X, units), task.scale
    )
    unit = task.scale.unit
    linked = LinkedConstraints(
        added, formulation, unit, units.alpha * unit**2, units.column if side == "primal" else 1.0
    )
    base = formulation.problem
    constrained = cp.Problem(base.objective, [*base.constraints, *linked.constraints])
    backend_status = backends.run_backend(constrained, backend, None, settings, accuracy)
    if backend_status not in cp.settings.SOLUTION_PRESENT:
        return backend_status, None
    unscaled_task = replace(task, scale=IDENTITY_SCALE)
    if side == "primal":
        return backend_status, _PrimalResult(unscaled_task, added, formulation, units, task.scale, linked)
    return backend_status, _DualResult(unscaled_task, added, formulation, units, task.scale, linked, means)


def _unscale_formulation(scaled: Formulation, scale: ScoreScale) -> Formulation:
    """The same problem, with its named expressions in user units."""
    parts = {name: scale.unit * part for name, part in scaled.parts.items()}
    if "b" in parts:
        parts["b"] += scale.center
    return replace(scaled, **parts)


def _evaluate_result(
    result: _BackendResult,
    side: str,
    backend_status: str,
    backend: str,
    settings: Settings,
    start_time: float,
) -> Solution:
    certificate = result.certificate
    # An objective beyond its own bound means that the point benefits from its violations.
    is_close = np.isclose(certificate.dual, certificate.primal, rtol=settings.tol, atol=0)
    doubt = None
    if not result.is_feasible:
        doubt = f"an added constraint is violated by more than {FEASIBILITY_TOLERANCE:g} of its magnitude"
    elif not (is_close and certificate.gap <= settings.tol):
        doubt = "the bound from the multipliers is not within tol of the objective"
    status: SolveStatus = "stalled"
    if doubt is None or (backend_status == cp.OPTIMAL and result.is_nearly_feasible):
        status = "converged"
    elif backend_status == cp.USER_LIMIT and (
        settings.remaining_seconds <= 0 or settings.max_iter is not None
    ):
        status = "time_limit" if settings.remaining_seconds <= 0 else "max_iter"
    seconds = time.perf_counter() - start_time
    run = SolveInfo.from_gap(status, side, settings.tol, certificate.gap, seconds)
    fit = result.create_solution(replace(run, backend=backend))
    report = ConstraintReport(side, tuple(result.added.compute_violations()))
    return replace(fit, doubt=fit.doubt or doubt, extension=report)


def _has_infeasible_status(statuses: list[str]) -> bool:
    return any(status in (cp.INFEASIBLE, cp.INFEASIBLE_INACCURATE) for status in statuses)


def _create_error(task: Task, side: str, backend: str, statuses: list[str]) -> InputError:
    if _has_infeasible_status(statuses):
        others = (
            "the hard margin" if task.problem.is_hard_margin and side == "primal" else f"those of the {side}"
        )
        return InputError(
            f"the added constraints are infeasible: {backend} finds that they conflict with each other, "
            f"or with {others}"
        )
    if task.problem.is_hard_margin and cp.UNBOUNDED in statuses:
        return make_not_separable_error()
    return InputError(
        f"{backend} failed on these constraints; scale them and the features, or change backend"
    )
