"""Solver selection, and every fallback of the driver. tasks/planner.py lists those of the compiled stages.

| from                         | if it                                          | to                         |
|------------------------------|------------------------------------------------|----------------------------|
| smo                          | stalls, or has done the work that newton would | newton                     |
| smo, on a low-rank kernel    | meets tol in the gap, but not the stopping gap | newton                     |
| newton, on low-rank features | stalls, or finds that the rank is not low      | newton, on the kernel      |
| newton, after smo            | stalls, or cannot factor its matrix            | smo, with a larger budget  |
| coordinate                   | stalls; sooner under `auto` or at C = inf      | newton                     |
| newton, on a linear kernel   | stalls, as on unevenly scaled columns          | newton, on the columns     |
| newton, with a power or ‖w‖₁ | stalls, under `auto` on a linear problem       | primal, on Clarabel        |
| primal or dual, on OSQP      | gives no certified or no exact solution        | the same, on Clarabel      |
| smo, on a ν problem          | stalls, reaches its work limit, or finds ε = 0 | nu_search.py               |
| in solve.py:                 |                                                |                            |
| a solve with capped costs    | does not converge under the true costs         | the selected solver        |
| OSQP, on reduced problems    | has fallen back on one of them                 | Clarabel, for all the rest |
| any solver                   | converges with tied scores                     | newton, smoothed (ties.py) |
| in nu_search.py:             |                                                |                            |
| the solver of the trials     | ends one trial in newton                       | newton, for all the rest   |
| a secant step                | reduces the error too little                   | the tangents' intersection |
| in aggregation/in_memory.py: |                                                |                            |
| aggregation by a smoothed β  | does not converge                              | aggregation by a sample    |

A large linear hinge QP is aggregated, and `newton` solves the smoothed problems that guide the aggregation.
`StallDetector` in driver.py defines a stall. If the last stage stalls, monitor.py returns the best model.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from svmsolve.certificate.feasibility import to_feasible
from svmsolve.certificate.objectives import ObjectiveBounds
from svmsolve.certificate.polish.solution import SMALL_COLUMN_COUNT, is_polish_cheap
from svmsolve.compute.matrix.rows import Rows
from svmsolve.engine import nu_search
from svmsolve.engine.driver import SolveFunction, SolverStage
from svmsolve.engine.monitor import CertifyingMonitor
from svmsolve.problem.problem import Problem
from svmsolve.problem.spec import ProblemSpec
from svmsolve.solvers.protocol import CLARABEL_MAX_ITERATIONS, CandidateGenerator, Settings
from svmsolve.solvers.registry import SOLVERS, SolverSpec, get_requested_solver, list_applicable_solvers
from svmsolve.solvers.smo.working_sets import MAX_SINGLE_SET_ROWS
from svmsolve.solvers.smooth_hinge.kernel_newton import find_low_rank_features
from svmsolve.solvers.smooth_hinge.linear import can_factorize

MAX_COORDINATE_C = 3.0  # C‖x‖², below which most rows converge in a few passes of coordinate ascent
MIN_COORDINATE_COLUMNS = 100  # from here, those passes are faster than Newton's method on any rows
MIN_SMO_COLUMNS = 512  # with fewer, Newton's d × d factorization takes a millisecond
MAX_SMO_ROWS_PER_COLUMN = 10  # with more, about d rows are on the margin, and SMO converges slowly

# Outer iterations without progress.
FALLBACK_STALL_ITERATIONS = 8  # before switching to a more robust solver
INDEFINITE_STALL_ITERATIONS = 1000  # a nonconcave dual can increase for long without reducing the gap

# Work estimates, in multiply-adds unless they count steps.
NEWTON_STEPS = 80  # of Newton's method, from an iterate at which SMO converges slowly
NEWTON_STEP_OVERHEAD = 1e7  # the fixed cost of one such step
FINAL_SMO_WORK_FACTOR = 10  # times Newton's work: SMO's limit after Newton's method has failed too
LINEAR_NEWTON_STEPS = 30  # on a small linear problem; a smooth loss needs a third as many
LINEAR_STEP_OVERHEAD = 7e5  # the Python in one such step
WORK_PER_ENTRY = 20  # of a linear step, for each stored entry of X

# OSQP's iterations are limited to about the cost of a Clarabel solve, and are cheap on a small problem.
OSQP_WORK = 2e7  # iterations times matrix entries
OSQP_ITERATION_RANGE = (200, 4000)
EXPLICIT_OSQP_ITERATIONS = 200_000  # backend="OSQP" has no fallback, so it runs for as long as it might help
MAX_CLARABEL_ENTRIES = 2_000_000  # in X, for a fallback to Clarabel; more would take minutes
SCALING_COUNT = 3  # a backend may try each of the scalings of the QP's variables


class StageSpec(NamedTuple):
    """A `SolverStage` that has not been started."""

    generate_candidates: Callable[[Problem, Settings], CandidateGenerator]
    max_stall_iterations: int
    max_backend_iterations: float = 0


def select_solver(problem: Problem, settings: Settings) -> SolverSpec:
    """The solver that runs first."""
    if settings.solver != "auto":
        return get_requested_solver(problem, settings)
    if not problem.is_linear:
        preferred = ["smo", "newton", "dual"]
    elif _should_use_coordinate(problem):
        preferred = ["coordinate", "newton", "primal"]
    elif _should_use_smo(problem):
        preferred = ["smo", "newton", "primal"]
    else:
        preferred = ["newton", "primal"]
    supported = list_applicable_solvers(problem, settings)
    return SOLVERS[next(name for name in preferred if name in supported)]


def _should_use_coordinate(problem: Problem) -> bool:
    rows = problem.linear.rows
    if rows.is_sparse and not can_factorize(rows):
        return True
    if rows.d < MIN_COORDINATE_COLUMNS or problem.is_hard_margin:
        return False
    if problem.has_nu and not rows.is_sparse:  # it would converge slowly to the w = 0 that centered rows give
        return False
    return bool(problem.terms.cost.mean() * problem.data.kernel_scale <= MAX_COORDINATE_C)


def _should_use_smo(problem: Problem) -> bool:
    """On wide dense rows, the active set's kernel matrix is smaller than Newton's d × d matrix."""
    rows = problem.linear.rows
    if (
        rows.is_sparse
        or problem.is_hard_margin
        or problem.has_nu
        or problem.is_regression
        or is_polish_cheap(problem)
    ):
        return False
    return rows.d >= MIN_SMO_COLUMNS and len(problem.weighted_indices) <= MAX_SMO_ROWS_PER_COLUMN * rows.d


def _should_use_kernel_matrix(problem: Problem) -> bool:
    """With few columns a step is cheap anyway, and X is better conditioned than its kernel matrix."""
    if problem.l1:  # w is not Σβx
        return False
    return problem.linear.has_few_rows and problem.linear.rows.d >= SMALL_COLUMN_COUNT


def _should_use_features(problem: Problem, settings: Settings, estimate: ObjectiveBounds) -> bool:
    """Whether the kernel has low rank, and only the stopping gap, by up to five digits, is above tol."""
    is_nearly_constant = estimate.gap <= settings.tol < estimate.stopping_gap
    return (
        is_nearly_constant and not problem.is_linear and find_low_rank_features(problem, settings) is not None
    )


def _may_need_clarabel(problem: Problem) -> bool:
    """Newton's steps can oscillate under a power below 1, or be lost to rounding under ‖w‖₁."""
    may_stall = problem.terms.power is not None or problem.l1 > 0
    return may_stall and problem.is_linear and problem.linear.rows.entry_count <= MAX_CLARABEL_ENTRIES


def list_stages(
    problem: Problem, solver: SolverSpec, settings: Settings, solve: SolveFunction
) -> list[StageSpec]:
    """`solver`, followed by its fallbacks. `solve` solves inner problems."""
    generate = solver.load_function()
    is_indefinite = problem.data.kernel.is_indefinite
    standalone = StageSpec(
        generate, INDEFINITE_STALL_ITERATIONS if is_indefinite else solver.max_stall_iterations
    )
    if solver.uses_cvxpy:
        specs = _list_backend_stages(problem, solver, settings)
    elif problem.has_margin_parameter:
        return _list_nu_stages(problem, solver, settings, solve)
    elif solver.name == "newton":
        specs = _list_newton_stages(problem, settings)
        if settings.solver == "auto" and _may_need_clarabel(problem):
            specs.append(
                StageSpec(
                    _run_clarabel_primal, SOLVERS["primal"].max_stall_iterations, CLARABEL_MAX_ITERATIONS
                )
            )
    elif solver.name == "coordinate":
        # Only Newton's method can prove that there is no hard margin.
        falls_back_early = settings.solver == "auto" or problem.is_hard_margin
        specs = [
            StageSpec(generate, FALLBACK_STALL_ITERATIONS) if falls_back_early else standalone,
            *_list_newton_stages(problem, settings),
        ]
    elif solver.name == "smo" and not is_indefinite:
        newton_work = partial(_estimate_newton_work, problem, settings)
        first = partial(
            generate, work_limit=newton_work, should_stop=partial(_should_use_features, problem, settings)
        )
        last = partial(generate, work_limit=lambda row_count: FINAL_SMO_WORK_FACTOR * newton_work(row_count))
        specs = [
            StageSpec(first, FALLBACK_STALL_ITERATIONS),
            *_list_newton_stages(problem, settings),
            StageSpec(last, solver.max_stall_iterations),
        ]
    else:
        specs = [standalone]
    if settings.allows_fallback:
        return specs
    return [standalone] if solver.name in ("smo", "coordinate") else specs[:1]


def _list_nu_stages(
    problem: Problem, solver: SolverSpec, settings: Settings, solve: SolveFunction
) -> list[StageSpec]:
    """SMO maintains the constraint on Σ|β| itself. The other solvers need nu_search.py."""

    def create_search_stage(name: str) -> StageSpec:
        generate = partial(nu_search.generate_candidates, solver=name, solve=solve)
        return StageSpec(generate, nu_search.MAX_STALL_TRIALS)

    if solver.name == "smo" and problem.data.kernel.is_indefinite:
        # Trials reach unrelated local optima, so the search is only for a ν-SVR whose ε turns out to be 0.
        direct = StageSpec(solver.load_function(), INDEFINITE_STALL_ITERATIONS)
        return (
            [direct, create_search_stage("smo")]
            if problem.is_regression and settings.allows_fallback
            else [direct]
        )
    # In a narrow tube the rows of the two sides are neighbors, so steps on one side at a time oscillate.
    is_large_regression = problem.is_regression and len(problem.weighted_indices) > MAX_SINGLE_SET_ROWS
    if solver.name != "smo" or is_large_regression:
        return [create_search_stage(settings.solver)]
    if not settings.allows_fallback:
        return [StageSpec(solver.load_function(), solver.max_stall_iterations)]
    limited = partial(solver.load_function(), work_limit=partial(_estimate_newton_work, problem, settings))
    return [StageSpec(limited, FALLBACK_STALL_ITERATIONS), create_search_stage("smo")]


def _list_newton_stages(problem: Problem, settings: Settings) -> list[StageSpec]:
    solver = SOLVERS["newton"]
    on_kernel = partial(solver.load_function(), uses_kernel_matrix=True)
    on_columns = partial(solver.load_function(), uses_kernel_matrix=False)
    if not problem.is_linear:
        feature_stages = (
            [StageSpec(on_columns, FALLBACK_STALL_ITERATIONS)] if settings.allows_fallback else []
        )
        return [*feature_stages, StageSpec(on_kernel, solver.max_stall_iterations)]
    kernel_stages = (
        [StageSpec(on_kernel, 2 * FALLBACK_STALL_ITERATIONS)] if _should_use_kernel_matrix(problem) else []
    )
    return [*kernel_stages, StageSpec(on_columns, solver.max_stall_iterations)]


def _list_backend_stages(problem: Problem, solver: SolverSpec, settings: Settings) -> list[StageSpec]:
    def create_stage(backend: str, iterations: int | None, scaling_count: int) -> StageSpec:
        generate = partial(
            solver.load_function(), backend=backend, max_iterations=iterations, scaling_count=scaling_count
        )
        max_iterations = iterations or (
            CLARABEL_MAX_ITERATIONS if str(backend).upper() == "CLARABEL" else math.inf
        )
        return StageSpec(generate, solver.max_stall_iterations, max_iterations)

    if settings.backend is not None:  # an explicit backend has no fallback
        is_osqp = str(settings.backend).upper() == "OSQP"
        return [create_stage(settings.backend, EXPLICIT_OSQP_ITERATIONS if is_osqp else None, SCALING_COUNT)]
    clarabel = create_stage("CLARABEL", None, SCALING_COUNT)
    if problem.terms.power is not None:  # OSQP has no power cone
        return [clarabel]
    entry_count = problem.linear.rows.entry_count + 4 * problem.n if problem.is_linear else problem.n**2
    osqp_iterations = int(np.clip(OSQP_WORK / entry_count, *OSQP_ITERATION_RANGE))
    return [create_stage("OSQP", osqp_iterations, scaling_count=1), clarabel]


def _run_clarabel_primal(problem: Problem, settings: Settings) -> CandidateGenerator:
    """This is a generator, so that cvxpy is imported only if the stage runs."""
    yield from SOLVERS["primal"].load_function()(
        problem, settings, backend="CLARABEL", max_iterations=None, scaling_count=SCALING_COUNT
    )


def start_stages(
    problem: Problem, specs: list[StageSpec], settings: Settings, monitor: CertifyingMonitor
) -> Iterator[SolverStage]:
    """Start each stage when the driver requests it, warm-started from the last candidate."""
    for spec in specs:
        last = monitor.last_candidate
        if last is not None and not spec.max_backend_iterations:
            start = last.point._replace(beta=to_feasible(problem.terms, last.point.beta))
            settings = replace(settings, start=start, cached_products=None)
        yield SolverStage(
            spec.generate_candidates(problem, settings),
            spec.max_stall_iterations,
            spec.max_backend_iterations,
        )


def _estimate_newton_work(problem: Problem, settings: Settings, moving_row_count: int) -> float:
    """Multiply-adds that Newton's method would need from SMO's iterate. This is SMO's work limit."""
    step_work: float
    if problem.is_linear:
        rows = problem.linear.rows
        step_work = WORK_PER_ENTRY * rows.entry_count + (
            min(rows.d, problem.n) ** 3 / 3 if can_factorize(rows) else 0
        )
    elif moving_row_count > settings.max_newton_rows:
        return math.inf
    else:
        kernel_work = problem.data.gram.cost * moving_row_count * (problem.n + moving_row_count)
        step_work = moving_row_count**3 / 3 + kernel_work
    return NEWTON_STEPS * (NEWTON_STEP_OVERHEAD + step_work)


def estimate_driver_work(rows: Rows, row_count: int, spec: ProblemSpec) -> float:
    """Multiply-adds that the driver would need on `row_count` of `rows`. This is a batch's limit for SMO."""
    if spec.kernel.name != "linear":
        return NEWTON_STEPS * (NEWTON_STEP_OVERHEAD + WORK_PER_ENTRY * row_count**2)
    entry_count = row_count * rows.entry_count / rows.n
    factor_size = 0 if rows.is_sparse else min(row_count, rows.d)
    step_count = LINEAR_NEWTON_STEPS / 3 if spec.loss.smoothing_width else LINEAR_NEWTON_STEPS
    return step_count * (LINEAR_STEP_OVERHEAD + entry_count * (WORK_PER_ENTRY + factor_size / 4))
