"""Solves a ν problem by a scalar search over its margin parameter, ε or ρ, for solvers that have no ν form.

Each trial fixes the margin parameter, and solves the implied ε-SVR or C-SVC, warm-started from the last
trial. Σ|β| decreases with ε, and increases with ρ. Secant steps find the value at which it equals its target,
ν Σ C_i. With the linear kernel Σ|β| often jumps past the target at a kink of the objective, which is found by
intersecting tangents (Kelley, 1960). Once two trials bracket the target, the candidate is the convex
combination of them that meets it.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from svmsolve.certificate.bounds import Certificate, KernelProducts, compute_certificate
from svmsolve.certificate.nu import certify_nu
from svmsolve.certificate.objectives import UNKNOWN_BOUNDS
from svmsolve.certificate.polish.solution import is_polish_cheap
from svmsolve.certificate.rounding import SCORE_ROUNDING
from svmsolve.certificate.stopping import compute_bounds
from svmsolve.engine.driver import SolveFunction
from svmsolve.engine.warm_start import project_warm_start, scale_cached_products
from svmsolve.problem.nu import compute_margin_cost
from svmsolve.problem.problem import Iterate, Problem
from svmsolve.solvers.protocol import Candidate, CandidateGenerator, Settings
from svmsolve.solvers.registry import SOLVERS

MAX_STALL_TRIALS = 12
MAX_TRIALS = 60  # in each phase; bisection alone would reach rounding error in as many

SMALL_ERROR = 0.02  # a combination of such trials has at most this fraction of extra support vectors
SMALL_BRACKET = 1e-3  # the corresponding bracket width at a kink, where the errors stay large
COARSE_ERROR = 0.1  # a trial with a larger error only gives a direction, so COARSE_TOL suffices
COARSE_TOL = 1e-3
TOL_FRACTION = 0.2  # of tol, for the other trials; the rest is for the error in the margin parameter
GAP_REDUCTION = 0.1  # the factor on a gap from which the polish has failed

MIN_EPSILON_STEP = 0.5  # relative to ε, per unit of error; uniform residuals at ν = ½ need 1
LOG_RHO_PER_ERROR = 4.0  # for the first step: if the classes overlap, Σ|β| is about proportional to ρ^¼
MAX_LOG_RHO_STEP = 3.0  # a warm start from a more distant C gains little
MAX_STEP_GROWTH = 4.0  # over the previous step, until the target is bracketed
MAX_SECANT_ERROR_RATIO = 0.3  # a trial that leaves more of its side's error indicates a jump in Σ|β|
OVERSHOOT_FACTOR = 1.5  # on the secant step from a small error, so that the next error has the opposite sign
BRACKET_MARGIN = 0.01  # of the bracket; if the root is at one end, a trial shrinks the bracket to this
EPSILON_OFFSET_FRACTION = 0.2  # of the first ε; added before the logarithm, so that a step can reach ε = 0
MAX_EXPONENT = 700.0  # exp overflows at 709
MIN_SUM_RATIO = 1e-3  # a floor on Σ|β| over its target, since a smaller one's logarithm is uninformative


class Trial(NamedTuple):
    position: float  # ε, or log ρ
    error: float  # of Σ|β|, relative to its target, and signed so that it increases with `position`
    objective: float  # the ν problem's primal, whose slope in ε or ρ is `error` times the target
    iterate: Iterate  # on the ν problem's scale
    cached: KernelProducts | None
    solver: str


def generate_candidates(
    problem: Problem, settings: Settings, solver: str, solve: SolveFunction
) -> CandidateGenerator:
    """`solver` solves the trials."""
    return _MarginSearch(problem, replace(settings, solver=solver), solve).find_bracket()


def _are_close(first: Trial, second: Trial) -> bool:
    """A combination with a distant trial may be within tol, but has small β on rows whose optimal β is 0."""
    return (
        max(abs(first.error), abs(second.error)) < SMALL_ERROR
        or abs(first.position - second.position) < SMALL_BRACKET
    )


def _clip_to_bracket(position: float, first: Trial, second: Trial) -> float:
    """A position strictly between the two trials, so that it repeats neither."""
    lower, upper = sorted((first.position, second.position))
    if not lower <= position <= upper:
        return (lower + upper) / 2
    margin = BRACKET_MARGIN * (upper - lower)
    return min(max(position, lower + margin), upper - margin)


class _MarginSearch:
    def __init__(self, problem: Problem, settings: Settings, solve: SolveFunction) -> None:
        self.problem = problem
        self.settings = settings
        self.solve = solve
        self.is_regression = problem.is_regression
        self.target_gap = settings.tol
        self.tol = max(COARSE_TOL, settings.tol)
        self.epsilon_offset = 0.0

    def find_bracket(self) -> CandidateGenerator:
        """Extrapolate from the first trial until the error changes sign, and then refine that bracket."""
        trial = self._run_first_trial()
        self.epsilon_offset = EPSILON_OFFSET_FRACTION * (trial.position or 1.0)
        step = self._compute_first_step(trial)
        for _ in range(MAX_TRIALS):
            yield self._create_candidate(trial)
            if trial.error == 0:
                return
            previous = trial
            trial = self._run_trial(
                max(trial.position + step, 0.0) if self.is_regression else trial.position + step, trial
            )
            if previous.error * trial.error <= 0:
                yield from self._refine_bracket(previous, trial)
                return
            step = self._extrapolate_step(previous, trial)

    def _refine_bracket(self, previous: Trial, trial: Trial) -> CandidateGenerator:
        """The two trials always bracket the target, and `trial` is the more recent."""
        is_at_kink = False
        for _ in range(MAX_TRIALS):
            are_close = _are_close(previous, trial) or trial.error == 0
            candidate = self._combine_trials(previous, trial)
            if not are_close and not is_polish_cheap(self.problem):
                candidate = candidate._replace(estimate=UNKNOWN_BOUNDS)
            certificate = yield candidate
            gap = math.inf if certificate is None else compute_bounds(self.problem, certificate).stopping_gap
            if gap <= self.target_gap:
                # The driver resumed the search, so it needs a smaller gap, as for the polish.
                self.target_gap = GAP_REDUCTION * gap
            if trial.error == 0:
                return
            position = (
                self._intersect_tangents(previous, trial)
                if is_at_kink
                else self._find_secant_root(previous, trial)
            )
            if not are_close and abs(trial.error) < SMALL_ERROR <= abs(previous.error):
                # Overshoot, to replace the distant trial.
                position = trial.position + OVERSHOOT_FACTOR * (position - trial.position)
            new = self._run_trial(_clip_to_bracket(position, previous, trial), trial)
            if new.error * trial.error < 0:
                previous, trial = trial, previous
            # `trial` is now the end of the bracket that `new` replaces.
            is_at_kink = abs(new.error) > MAX_SECANT_ERROR_RATIO * abs(trial.error)
            trial = new

    def _find_secant_root(self, first: Trial, second: Trial) -> float:
        """The position at which the line through two trials has zero error, or inf if its slope is 0."""
        (x1, y1), (x2, y2) = map(self._to_secant_coordinates, (first, second))
        if y1 == y2:
            return math.inf
        root = x1 + y1 / (y1 - y2) * (x2 - x1)
        return math.exp(min(root, MAX_EXPONENT)) - self.epsilon_offset if self.is_regression else root

    def _to_secant_coordinates(self, trial: Trial) -> tuple[float, float]:
        """Coordinates in which the trials are nearly collinear. In regression Σ|β| is about a power of ε."""
        if not self.is_regression:
            return trial.position, trial.error
        return math.log(trial.position + self.epsilon_offset), math.log(max(1 - trial.error, MIN_SUM_RATIO))

    def _to_margin_parameter(self, position: float) -> float:
        return position if self.is_regression else math.exp(position)

    def _intersect_tangents(self, first: Trial, second: Trial) -> float:
        """The position at which the objective's tangents at two trials intersect."""
        margin_parameter = self._to_margin_parameter(first.position)
        width = self._to_margin_parameter(second.position) - margin_parameter
        increase = (second.objective - first.objective) / self.problem.nu_bound
        fraction = (increase / width - second.error) / (first.error - second.error) if width else 0.0
        # The trials' own gaps can put the intersection outside the bracket.
        margin_parameter += width * (fraction if 0 < fraction < 1 else 0.5)
        return margin_parameter if self.is_regression else math.log(margin_parameter)

    def _run_first_trial(self) -> Trial:
        problem = self.problem
        start = self.settings.start
        if start is None and not self.is_regression:
            return self._run_trial(math.log(problem.mean_cost * problem.data.typical_squared_norm), None)
        certificate = certify_nu(problem, start or problem.build_iterate(np.zeros(problem.n), 0.0))
        assert certificate.margin_parameter is not None
        position = (
            certificate.margin_parameter if self.is_regression else math.log(certificate.margin_parameter)
        )
        if start is None:
            return self._run_trial(position / 2, None)  # the ε of a constant model is too large
        return self._run_trial(
            position,
            Trial(position, math.inf, certificate.primal, certificate.point, certificate.cached_products, ""),
        )

    def _compute_first_step(self, trial: Trial) -> float:
        if self.is_regression:
            return self._compute_first_epsilon_step(trial)
        return float(np.clip(-LOG_RHO_PER_ERROR * trial.error, -MAX_LOG_RHO_STEP, MAX_LOG_RHO_STEP))

    def _compute_first_epsilon_step(self, trial: Trial) -> float:
        """The step to the optimal ε for the trial's model, or a longer one if free rows make that short."""
        problem = self.problem
        terms = problem.terms
        distances = abs(terms.target - compute_certificate(problem, trial.iterate, trial.cached).scores)
        inside_fraction = max(0.0, 1 - problem.nu_bound / terms.cost.sum())
        epsilon = float(np.quantile(distances, inside_fraction, weights=terms.cost, method="inverted_cdf"))
        # The targets have unit scale.
        min_step = MIN_EPSILON_STEP * min(abs(trial.error), 1.0) * (trial.position or 1.0)
        return -math.copysign(max(abs(epsilon - trial.position), min_step), trial.error)

    def _extrapolate_step(self, previous: Trial, trial: Trial) -> float:
        """The secant step, limited by MAX_STEP_GROWTH and MAX_LOG_RHO_STEP."""
        last_step = trial.position - previous.position
        step = MAX_STEP_GROWTH * last_step
        if abs(trial.error) < abs(previous.error):
            overshoot = OVERSHOOT_FACTOR if abs(trial.error) < SMALL_ERROR else 1.0
            step = min(step, overshoot * (self._find_secant_root(previous, trial) - trial.position), key=abs)
        return step if self.is_regression else float(np.clip(step, -MAX_LOG_RHO_STEP, MAX_LOG_RHO_STEP))

    def _run_trial(self, position: float, last: Trial | None) -> Trial:
        problem = self.problem
        margin_parameter = self._to_margin_parameter(position)
        implied = problem.to_equivalent_problem(margin_parameter)
        scale = problem.compute_scale_factor(margin_parameter)
        inner = replace(self.settings, start=None, cached_products=None, progress=False, break_ties=False)
        inner = replace(
            inner, should_polish=inner.should_polish and problem.is_linear
        )  # a kernel polish is expensive
        if last is not None:  # rows at their bounds stay there, and the model keeps its margins
            last_scale = problem.compute_scale_factor(self._to_margin_parameter(last.position))
            beta = project_warm_start(implied.terms, scale * last.iterate.beta)
            w = None if last.iterate.w is None else last_scale * last.iterate.w
            cached = None if last.cached is None else scale_cached_products(last.cached, scale, beta)
            inner = replace(
                inner, start=Iterate(beta, w, last_scale * last.iterate.b), cached_products=cached
            )
        solution, info = self.solve(implied, replace(inner, tol=self.tol))
        if abs(self._compute_error(solution, margin_parameter)) < COARSE_ERROR:
            self.tol = self._compute_trial_tol(solution)
            gap = compute_bounds(implied, solution).stopping_gap
            if gap > self.tol / TOL_FRACTION / 2 and info.status == "converged":
                solution, info = self.solve(
                    implied,
                    replace(
                        inner, tol=self.tol, start=solution.point, cached_products=solution.cached_products
                    ),
                )
        if info.solver == "newton" and not SOLVERS["newton"].find_unsupported_option(implied, inner):
            self.settings = replace(self.settings, solver="newton")  # the next trial would fall back too
        beta = project_warm_start(problem.terms, solution.beta / scale)
        iterate = Iterate(beta, None if solution.w is None else solution.w / scale, solution.b / scale)
        cached = (
            None
            if solution.cached_products is None
            else scale_cached_products(solution.cached_products, 1 / scale, beta)
        )
        objective = solution.primal / scale**2 + compute_margin_cost(problem.nu_constraint, margin_parameter)
        return Trial(
            position, self._compute_error(solution, margin_parameter), objective, iterate, cached, info.solver
        )

    def _compute_error(self, solution: Certificate, margin_parameter: float) -> float:
        excess = (
            float(abs(solution.beta).sum())
            / self.problem.compute_scale_factor(margin_parameter)
            / self.problem.nu_bound
            - 1
        )
        if abs(excess) <= SCORE_ROUNDING or (margin_parameter == 0 and excess < 0):
            return 0.0
        return -excess if self.is_regression else excess

    def _compute_trial_tol(self, solution: Certificate) -> float:
        """A ν-SVC's objective is −½‖w‖², which may be far smaller than that of the C-SVC."""
        ratio = 1.0 if self.is_regression else solution.norm_squared / 2 / solution.primal
        return max(TOL_FRACTION * self.target_gap * ratio, SCORE_ROUNDING)

    def _create_candidate(self, trial: Trial) -> Candidate:
        """A ν-SVC whose Σ|β| exceeds the target is scaled down, which preserves Σβφ(x) = 0."""
        if self.is_regression and abs(trial.error) > COARSE_ERROR:  # projecting it would waste a pass
            return Candidate(trial.iterate, UNKNOWN_BOUNDS, trial.solver, cached_products=trial.cached)
        if self.is_regression or trial.error <= 0:
            return Candidate(trial.iterate, None, trial.solver, cached_products=trial.cached)
        factor = 1 / (1 + trial.error)
        beta, w, b = trial.iterate
        cached = (
            None if trial.cached is None else KernelProducts(factor * beta, factor * trial.cached.products)
        )
        iterate = Iterate(factor * beta, None if w is None else factor * w, factor * b)
        return Candidate(iterate, None, trial.solver, cached_products=cached)

    def _combine_trials(self, first: Trial, second: Trial) -> Candidate:
        """The convex combination that has zero error."""
        fraction = first.error / (first.error - second.error)
        iterate = first.iterate.interpolate_to(second.iterate, fraction)
        cached = None
        if first.cached is not None and second.cached is not None:
            products = first.cached.products + fraction * (second.cached.products - first.cached.products)
            cached = KernelProducts(iterate.beta, products)
        return Candidate(iterate, None, second.solver, cached_products=cached)
