"""Solves one problem in memory: builds its stages, runs the driver, and then breaks ties or explains a stall.

A few extreme costs C_i, as from one huge sample weight, make the solvers' linear systems singular in float64,
because their step sizes scale with the costs. Such a row's β is rarely near its bound, since Σβ = 0 limits
its |β| to the total cost of the other rows. The problem with capped costs then has the same solution, so it
is the first stage. Its solution is certified under the true costs, or otherwise is the warm start.
"""

import itertools
import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from svmsolve.certificate.bounds import Certificate
from svmsolve.certificate.postprocessing import optimize_intercept, solve_trivial_problem
from svmsolve.certificate.rounding import find_precision_limit
from svmsolve.engine import fallbacks
from svmsolve.engine.aggregation import in_memory
from svmsolve.engine.aggregation.reduction import MAX_STALL_ITERATIONS, derive_inner_settings
from svmsolve.engine.driver import Driver, SolverStage
from svmsolve.engine.monitor import CertifyingMonitor
from svmsolve.engine.reporting import ProgressBar, SolveInfo, SolveStatus
from svmsolve.engine.ties import break_ties, has_ties
from svmsolve.problem.problem import Problem
from svmsolve.solvers.protocol import Candidate, CandidateGenerator, Settings, TimeLimitError
from svmsolve.solvers.registry import SolverSpec

MIN_SEPARABILITY_CHECK_ROWS = 2000  # above this, a sample costs little relative to the full problem
SEPARABILITY_SAMPLE_FRACTION = 1 / 6
SEPARABILITY_TOL = 0.9  # any gap below 1 proves that the rows are separable

COST_CAP_FACTOR = 10.0  # the cap is this times the row count and the median cost
MIN_COST_RATIO = 100.0  # of the largest cost to the cap; a smaller ratio does not justify a second solve
MAX_COST = 1e60  # the solvers square and sum the costs, and float64 overflows at 1e308


def solve_problem(problem: Problem, settings: Settings) -> tuple[Certificate, SolveInfo]:
    if not _has_overflowing_costs(problem):
        return _solve_and_postprocess(problem, settings)
    with np.errstate(over="ignore", invalid="ignore"):  # an objective that overflows gives a gap of 1
        return _solve_and_postprocess(problem, settings)


def _solve_and_postprocess(problem: Problem, settings: Settings) -> tuple[Certificate, SolveInfo]:
    solver = fallbacks.select_solver(problem, settings)
    if direct := solve_trivial_problem(problem):
        status: SolveStatus = "converged" if direct.gap <= settings.tol else "stalled"
        return direct, SolveInfo.from_gap(status, "direct", settings.tol, direct.gap)
    if problem.is_hard_margin:
        _require_separable_sample(problem, settings)
    certificate, info = _run_driver(problem, solver, settings, may_aggregate=True)
    if info.status == "stalled":
        limit = find_precision_limit(problem, certificate, settings.tol)
        return certificate, replace(info, precision_limit=limit, indefinite_reason=problem.data.doubt)
    if info.status == "converged" and settings.break_ties and has_ties(problem, certificate):
        return break_ties(problem, certificate, info, settings, solve_problem)
    return certificate, info


def _require_separable_sample(problem: Problem, settings: Settings) -> None:
    """Raise early if a sample has no hard margin, since the full problem then has none either."""
    if len(problem.weighted_indices) <= MIN_SEPARABILITY_CHECK_ROWS:
        return
    sample = problem.take_sample(SEPARABILITY_SAMPLE_FRACTION)
    if sample.terms.lower_bound.any() and sample.terms.upper_bound.any():
        inner = Settings(SEPARABILITY_TOL, deadline=settings.deadline, cache_bytes=settings.cache_bytes)
        solve_problem(sample, replace(inner, should_polish=False))


def _run_driver(
    problem: Problem, solver: SolverSpec, settings: Settings, *, may_aggregate: bool
) -> tuple[Certificate, SolveInfo]:
    monitor = CertifyingMonitor(problem, settings, solver.name)
    stages: Iterable[SolverStage]
    if may_aggregate and solver.uses_cvxpy and in_memory.should_aggregate(problem):
        candidates = _generate_aggregated_candidates(problem, solver, settings)
        stages = [SolverStage(candidates, MAX_STALL_ITERATIONS, math.inf)]
    else:
        specs = fallbacks.list_stages(problem, solver, settings, solve_problem)
        stages = fallbacks.start_stages(problem, specs, settings, monitor)
    if capped := _cap_costs(problem):
        first = SolverStage(_generate_capped_candidates(problem, capped, settings), max_stall_iterations=2)
        stages = [first] if _has_overflowing_costs(problem) else itertools.chain([first], stages)
    with ProgressBar(settings.progress) as progress:
        driver = Driver(monitor, settings, progress)
        status = driver.run_stages(stages)
    result = monitor.create_result(is_at_limit=status in ("max_iter", "time_limit"))
    return result.certificate, driver.create_info(status, result.bounds, result.solver, result.backend)


def _generate_aggregated_candidates(
    problem: Problem, solver: SolverSpec, settings: Settings
) -> CandidateGenerator:
    backend = settings.backend

    def solve_reduced(reduced: Problem, inner: Settings) -> tuple[Certificate, SolveInfo]:
        nonlocal backend
        if inner.solver == "newton":  # a smoothed problem, which only guides the aggregation
            return solve_problem(reduced, inner)
        certificate, info = _run_driver(reduced, solver, replace(inner, backend=backend), may_aggregate=False)
        if info.timeout_reason:
            raise TimeLimitError(info.timeout_reason)
        if info.backend == "CLARABEL":  # the reduced problems only grow, so OSQP would fail again
            backend = info.backend
        return certificate, info

    return in_memory.generate_candidates(problem, solve_reduced, settings)


def _has_overflowing_costs(problem: Problem) -> bool:
    """Whether the costs would overflow in the solvers, so that only the capped problem is solved."""
    return float(problem.terms.cost.max()) > MAX_COST


def _cap_costs(problem: Problem) -> Problem | None:
    """The problem with its extreme costs capped, or None if it has none."""
    terms = problem.terms
    if problem.has_nu:  # its constraint on Σ|β| depends on the costs
        return None
    if _has_overflowing_costs(problem):
        return _clip_costs(problem, MAX_COST / 2)
    if terms.smoothing_width:
        return None
    costs = terms.cost[problem.weighted_indices]
    cap_ratio = COST_CAP_FACTOR * len(costs)
    max_median_cost = float(costs.max()) / MIN_COST_RATIO / cap_ratio
    if 2 * np.count_nonzero(costs < max_median_cost) <= len(costs):  # tests the median without a sort
        return None
    return _clip_costs(problem, cap_ratio * float(np.median(costs)))


def _clip_costs(problem: Problem, cap: float) -> Problem:
    return replace(problem, terms=problem.terms.scale_costs(cap / np.maximum(problem.terms.cost, cap)))


def _generate_capped_candidates(problem: Problem, capped: Problem, settings: Settings) -> CandidateGenerator:
    """Yield the solution of `capped`, and then its model with the intercept that is optimal for `problem`.

    That intercept removes the slack of a capped row, which its true cost would magnify.
    """
    certificate, info = solve_problem(
        capped, replace(derive_inner_settings(settings), start=None, cached_products=None)
    )
    yield Candidate(certificate.point, None, info.solver, info.backend)
    b = optimize_intercept(problem.terms, problem.terms.target - certificate.products)
    yield Candidate(certificate.point._replace(b=b), None, info.solver, info.backend)
