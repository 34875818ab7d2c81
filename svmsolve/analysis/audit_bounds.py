"""The certificate of a given model: the primal of its score functions, and the dual of a feasible β."""

import time
from dataclasses import dataclass, replace

import numpy as np

from svmsolve.analysis.audit_support import SupportMatch
from svmsolve.certificate.bounds import (
    Certificate,
    KernelProducts,
    add_loss_rounding,
    compute_certificate,
    compute_kernel_products,
    compute_primal,
)
from svmsolve.certificate.formulations import get_formulation
from svmsolve.certificate.postprocessing import optimize_intercept
from svmsolve.certificate.rounding import compute_margin_tolerance
from svmsolve.compute.arrays import Floats
from svmsolve.engine.reporting import SolveInfo, warn_unless_converged
from svmsolve.engine.solve import solve_problem
from svmsolve.problem.problem import Problem
from svmsolve.problem.qp_terms import QPTerms
from svmsolve.results.model import Model
from svmsolve.results.scorers import KernelScorer, OutputView
from svmsolve.results.solution import Solution
from svmsolve.solvers.protocol import Settings
from svmsolve.tasks.binary import BinaryTask
from svmsolve.tasks.problem_set import ProblemSet, Subproblem
from svmsolve.tasks.task import Task

BOUND_TOL_FRACTION = 0.01  # of tol, for the dual bound, so that the model's own error dominates the gap
NEAR_OPTIMAL_GAP = 1e-3  # below this, the optimal α may determine which rows are on the margin
BOX_TOLERANCE = 1e-6  # relative; a matched β that exceeds its bound by more is on the wrong repeated row


@dataclass(frozen=True, eq=False)
class ModelAudit:
    """A model, and the problems that its outputs are measured against."""

    model: Model
    problem_set: ProblemSet
    match: SupportMatch | None  # None if the model has no α
    settings: Settings
    name: str  # for `Solution.solver`

    def certify_output(self, output: int, limit_C: float | None) -> Solution:
        """`limit_C` is set for the limit model of a ν-SVC with no margin, which is a C-SVC at that C."""
        start_time = time.perf_counter()
        subproblem = self._create_subproblem(output, limit_C)
        task = subproblem.task
        problem = task.problem
        beta = self._match_beta(output, subproblem)
        certificate = self._evaluate_model(output, subproblem, beta)
        has_zero_w = certificate.norm_squared == 0
        if isinstance(task, BinaryTask) and task.constant_label is not None:  # the optimum is 0
            certificate = replace(certificate, dual=0.0)
        elif beta is None or has_zero_w:  # only a solve detects a one-class optimum of exactly 0
            optimum = self._solve_bound(problem)
            certificate = replace(certificate, beta=optimum.beta, dual=optimum.dual)
            certificate = replace(certificate, degenerate=has_zero_w and optimum.degenerate)
        else:
            is_cached = self.match is not None and self.match.is_exact
            cached_products = certificate.cached_products if is_cached else None
            certificate = replace(certificate, dual=_compute_dual(problem, beta, cached_products))
        if not has_zero_w:
            margin = certificate.margin_parameter if problem.signs is None else 1.0  # on the scores' scale
            certificate = add_loss_rounding(problem.data, problem.get_terms_at(margin), certificate)
        seconds = time.perf_counter() - start_time
        run = SolveInfo.from_gap("audited", self.name, self.settings.tol, certificate.gap, seconds)
        solution = task.create_solution(certificate, run)
        if beta is None and certificate.gap > NEAR_OPTIMAL_GAP:
            tolerance = compute_margin_tolerance(problem, certificate.point)
            solution = solution.with_zone_tolerance(task.scale.unscale_tolerance(tolerance))
        data, scorer = self.problem_set.data, self.model.scorer
        return replace(
            solution,
            b=float(scorer.b[output]),
            scorer=OutputView(scorer, output) if self.problem_set.count > 1 else scorer.select_output(0),
            n_features=data.rows.d,
            columns=data.columns,
            index=data.index,
            row_indices=subproblem.rows if self.model.scheme == "ovo" else None,
        )

    def _create_subproblem(self, output: int, limit_C: float | None) -> Subproblem[Task]:
        subproblem = self.problem_set.create_subproblem(output, self.problem_set.data.weights)
        task = subproblem.task
        if not isinstance(task, BinaryTask):
            return subproblem
        form = task.form
        if limit_C is not None or task.constant_label is not None:
            form = replace(form, nu=None, C=limit_C or form.C)
        classes = self.model.pairing.select_labels(output, self.model.classes)
        return replace(subproblem, task=replace(task, form=form, classes=classes))

    def _match_beta(self, output: int, subproblem: Subproblem[Task]) -> Floats | None:
        """The model's own β on the solvers' scale, or None if it is unknown."""
        if self.match is None:
            return None
        problem = subproblem.task.problem
        beta = self.match.build_beta(output, subproblem.rows, problem.terms) / subproblem.task.scale.unit
        if self.match.is_exact:
            return beta
        bounds = problem.terms.upper_bound - problem.terms.lower_bound
        bounds = bounds / 2 if problem.is_regression else bounds
        return (
            beta if (abs(_scale_to_nu_bound(problem, beta)) <= (1 + BOX_TOLERANCE) * bounds).all() else None
        )

    def _evaluate_model(self, output: int, subproblem: Subproblem[Task], beta: Floats | None) -> Certificate:
        """The model's scores and primal objective on the solvers' scale, with no dual bound yet."""
        problem = subproblem.task.problem
        center, unit = subproblem.task.scale
        scorer = self.model.scorer.select_output(output)
        b = (float(scorer.b[0]) - center) / unit
        w = None
        if not isinstance(scorer, KernelScorer):
            full_w = scorer.w[0] / unit
            w = full_w if subproblem.columns is None else full_w[subproblem.columns]
            products = problem.linear.rows.dot(w)
            norm_squared, penalty = float(full_w @ full_w), problem.compute_penalty(full_w)
        else:
            if beta is not None and self.match is not None and self.match.is_exact:
                products = compute_kernel_products(problem.data.gram, beta)
                norm_squared = float(beta @ products)
            else:  # the model's vectors differ from the rows, if only by rounding
                scorer = replace(scorer, coef=scorer.coef / unit, b=np.zeros(1))
                products = scorer.compute_scores(self.problem_set.data.rows.take(subproblem.rows))[0]
                vector_products = (
                    np.empty(0) if scorer.vectors is None else scorer.compute_scores(scorer.vectors)[0]
                )
                norm_squared = float(scorer.coef[:, 0] @ vector_products)
            penalty = norm_squared / 2
        primal, margin_parameter = _compute_model_primal(problem, products, b, penalty)
        beta = np.zeros(problem.n) if beta is None else beta
        return Certificate(
            beta, w, b, products, norm_squared, primal, -np.inf, margin_parameter=margin_parameter
        )

    def _solve_bound(self, problem: Problem) -> Certificate:
        settings = self.settings
        optimum, run = solve_problem(problem, replace(settings, tol=BOUND_TOL_FRACTION * settings.tol))
        if optimum.gap > settings.tol:
            warn_unless_converged(run, "the solve for the dual bound", columns=self.problem_set.data.columns)
        return optimum


def _compute_model_primal(
    problem: Problem, products: Floats, b: float, penalty: float
) -> tuple[float, float | None]:
    """The primal objective, and a ν problem's ε or ρ. No prediction depends on those, so they are optimal."""
    terms = problem.terms
    if not problem.has_margin_parameter:
        return penalty + compute_primal(terms, products, 0.0, b), None
    if problem.is_regression:  # the subproblem in ε has the form of a one-class intercept
        deviations = abs(terms.target - (products + b))
        epsilon_terms = QPTerms(
            deviations, np.zeros(problem.n), terms.cost, terms.cost, total=problem.nu_bound
        )
        epsilon = max(optimize_intercept(epsilon_terms, deviations), 0.0)
        loss = compute_primal(problem.get_terms_at(epsilon), products, 0.0, b)
        return penalty + loss + problem.nu_bound * epsilon, epsilon
    # A ν-SVC is stored divided by ρ, so its objective is a parabola in ρ.
    slope = compute_primal(problem.get_terms_at(1.0), products, 0.0, b) - problem.nu_bound
    rho = -slope / (2 * penalty) if slope < 0 < penalty else 1.0
    return rho**2 * penalty + rho * slope, rho


def _scale_to_nu_bound(problem: Problem, beta: Floats) -> Floats:
    """Undo a ν-SVC's division by ρ. Any other β is unchanged."""
    if problem.signs is None or not beta.any():
        return beta
    return beta * (problem.nu_bound / float(abs(beta).sum()))


def _compute_dual(problem: Problem, beta: Floats, cached_products: KernelProducts | None) -> float:
    """The dual objective at a feasible point near `beta`."""
    feasible = get_formulation(problem).project_feasible(_scale_to_nu_bound(problem, beta))
    return compute_certificate(problem, problem.build_iterate(feasible, 0.0), cached_products).dual
