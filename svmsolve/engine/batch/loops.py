"""The compiled loops: one that solves a problem, and those over problems, weightings and values of C.

`solve_subproblem` does what the driver does in Python. It decides when to polish, certify and stop.
"""

import math
from typing import Any, NamedTuple

from svmsolve.certificate.kkt import is_free
from svmsolve.certificate.objectives import (
    bound_loss_rounding,
    estimate_kernel_rounding,
    estimate_kernel_score_error,
)
from svmsolve.certificate.polish.kernel_system import KernelSystem, KernelWorkspace, compute_system_tolerance
from svmsolve.certificate.polish.solution import is_polish_affordable
from svmsolve.certificate.zones import adjust_zone_tolerance
from svmsolve.compute.arrays import Array, Floats, Indices
from svmsolve.compute.jit import compiled, inlined
from svmsolve.compute.kernel.group_rows import GroupRows, load_group
from svmsolve.compute.linalg import compute_l1_norm, copy_vector
from svmsolve.compute.llvm.concurrency import atomic_load
from svmsolve.engine.batch.formulations import (
    CompiledFormulation,
    compute_bounds,
    compute_kkt_violation,
    convert_solution,
    convert_terms,
    get_dual_terms,
    has_margin,
    polish_solution,
    project_feasible,
)
from svmsolve.engine.batch.state import (
    BatchResults,
    IterationState,
    PackedProblems,
    Status,
    StoppingCriteria,
    fill_terms,
    get_terms_view,
    record_gap,
)
from svmsolve.engine.ties import detect_ties
from svmsolve.engine.warm_start import MAX_GROWTH, estimate_growth_factor
from svmsolve.problem.qp_terms import QPTerms, with_epsilon
from svmsolve.solvers.protocol import CompiledSolver, IterationInput, run_iteration
from svmsolve.solvers.smo.tolerances import ROUNDING_TOLERANCE

VECTOR_COUNT = 11  # that `_load_problem` assigns
INITIAL_KKT_TOLERANCE = 3e-3  # the polish usually succeeds from here, and the gap is near 1e-4
MAX_POLISH_ATTEMPTS = 3  # each from a tenth of the last violation
MAX_STAGE_ITERATIONS = 60  # for iterations that cost little work, as where float32 cannot resolve the steps
MAX_ITERATION_WORK = 5e9  # multiply-adds, about 0.2 s. The cancel flag is read between iterations


class Workspace(NamedTuple):
    """One thread's memory, since compiled loops allocate none."""

    kernel_rows: GroupRows
    vectors: Floats  # VECTOR_COUNT rows, as long as the largest problem
    system: KernelWorkspace
    sides: Array
    max_free_rows: int  # in the polish
    source_indices: Indices
    formulation: CompiledFormulation
    solver: CompiledSolver
    is_newton: bool


@compiled
def solve_subproblem(
    workspace: Workspace, state: IterationState, criteria: StoppingCriteria, result: Any
) -> Status:
    """Solve from the state's β, and fill in `result`."""
    formulation = workspace.formulation
    kernel_rows = workspace.kernel_rows
    terms = get_dual_terms(formulation, state.terms)
    kkt_tolerance = INITIAL_KKT_TOLERANCE
    polish_attempts = 0 if terms.smoothing_width else MAX_POLISH_ATTEMPTS
    work = 0.0
    iteration = 0
    is_exact = False
    limit = Status.PENDING  # until one is reached
    result.gap = 1.0
    while True:
        if not project_feasible(formulation, state):
            return Status.NO_MARGIN
        kkt = compute_kkt_violation(formulation, state)
        if kkt.violation > kkt_tolerance and limit == Status.PENDING:
            max_work = min(criteria.max_work - work, MAX_ITERATION_WORK)
            progress = IterationInput(
                state.gradient, kkt.b, kkt.violation, kkt_tolerance, kkt.scale, iteration, max_work
            )
            step_terms = with_epsilon(terms, kkt.epsilon)
            added_work = run_iteration(workspace.solver, kernel_rows, step_terms, state.beta, progress)
            work += added_work
            iteration += 1
            result.iteration_count += 1
            limit = _check_limits(criteria, result, work, iteration) if added_work else Status.PRECISION_LOSS
            continue
        if not has_margin(formulation, kkt, math.inf):
            return Status.NO_MARGIN if limit == Status.PENDING else limit

        if not _is_polish_affordable(state, with_epsilon(terms, kkt.epsilon), criteria, work):
            polish_attempts = 0
        if polish_attempts:
            polish_attempts -= 1
            is_exact, kkt = polish_solution(formulation, state, kkt)

        compute_bounds(formulation, state, kkt, result)
        gap = _add_kernel_rounding(kernel_rows, state, with_epsilon(terms, max(kkt.epsilon, 0.0)), result)
        # The gap falls about in proportion to the violation.
        kkt_tolerance = kkt.violation * (0.1 if polish_attempts else max(0.01, criteria.tol / gap / 2))
        can_continue = (
            limit == Status.PENDING and not is_exact and ROUNDING_TOLERANCE < kkt.violation > kkt_tolerance
        )
        if gap <= criteria.tol and not (can_continue and polish_attempts):
            break
        if not can_continue:
            return Status.PRECISION_LOSS if limit == Status.PENDING else limit

    if not has_margin(formulation, kkt, result.norm_squared):
        return Status.NO_MARGIN
    result.is_exact = is_exact
    convert_solution(formulation, state, result)
    return _check_ties(state, convert_terms(formulation, state.terms, result), criteria, result)


@inlined
def _check_limits(criteria: StoppingCriteria, result: Any, work: float, iteration: int) -> Status:
    if atomic_load(criteria.cancel_flag, 0):
        return Status.CANCELLED
    if result.iteration_count >= criteria.max_iterations:
        return Status.ITERATION_LIMIT
    if work > criteria.max_work or iteration >= MAX_STAGE_ITERATIONS:
        return Status.WORK_LIMIT
    return Status.PENDING


@inlined
def _is_polish_affordable(
    state: IterationState, terms: QPTerms, criteria: StoppingCriteria, work: float
) -> bool:
    beta = state.beta
    free_count = 0
    support_count = 0
    for i in range(len(beta)):
        free_count += is_free(beta[i], terms.lower_bound[i], terms.upper_bound[i], terms.epsilon)
        support_count += beta[i] != 0
    fit_work = work + support_count * len(beta) * criteria.value_cost
    return free_count <= state.system.max_free_rows and is_polish_affordable(free_count, fit_work)


@inlined
def _add_kernel_rounding(kernel_rows: GroupRows, state: IterationState, terms: QPTerms, result: Any) -> float:
    """Widen both objectives by the rounding error of the kernel values, and return the stopping gap."""
    result.primal += bound_loss_rounding(
        terms, state.residuals, estimate_kernel_score_error(state.beta, kernel_rows.diagonal)
    )
    result.dual -= estimate_kernel_rounding(state.beta, kernel_rows.diagonal)
    return record_gap(terms, state.beta, state.residuals, 0.0, result)


@inlined
def _check_ties(state: IterationState, terms: QPTerms, criteria: StoppingCriteria, result: Any) -> Status:
    """Also records the zone tolerance."""
    beta = state.beta
    tolerance = adjust_zone_tolerance(
        terms, beta, state.residuals, compute_system_tolerance(state.system, beta), result.is_exact
    )
    result.zone_tolerance = tolerance
    absolute_gap = result.primal - result.dual
    has_ties = detect_ties(terms, beta, state.residuals, tolerance, absolute_gap, criteria.is_distance_kernel)
    return Status.TIES if has_ties else Status.CONVERGED


@inlined
def _run_stage(workspace: Workspace, state: IterationState, criteria: StoppingCriteria, result: Any) -> None:
    result.status = solve_subproblem(workspace, state, criteria, result).value
    result.iteration_count = max(result.iteration_count, 1)
    result.is_newton = workspace.is_newton


@compiled
def solve_paths(
    problems: PackedProblems,
    source_index: Indices,
    selected: Indices,
    weights: Floats,
    Cs: Floats,
    criteria: StoppingCriteria,
    workspace: Workspace,
    out: BatchResults,
) -> None:
    """Solve each selected problem with each row of `weights`, at each of the ascending `Cs`.

    `source_index` maps the data's rows to those of the kernel source. The first C starts from the β in
    `out`, and each other from the last. A path ends at its first solve that does not converge. Results of an
    earlier stage are kept if they are certified.
    """
    for problem in selected:
        start = problems.starts[problem]
        stop = problems.starts[problem + 1]
        state = _load_problem(problems, source_index, problem, workspace)
        for weighting in range(len(weights)):
            factor = 0.0
            for c in range(len(Cs)):
                if atomic_load(criteria.cancel_flag, 0):
                    return
                result = out.records[weighting, c, problem]
                beta = out.beta[weighting, c, start:stop]
                products = out.products[weighting, c, start:stop]
                if result.status == Status.CONVERGED:
                    _restore_solution(state, beta, products)
                elif result.status != Status.TIES and result.iteration_count < criteria.max_iterations:
                    fill_terms(problems, problem, weights[weighting], Cs[c], state.terms)
                    _scale_warm_start(state, factor)
                    if c == 0 and result.status == Status.PENDING:
                        copy_vector(beta, state.beta)
                    _run_stage(workspace, state, criteria, result)
                    copy_vector(state.beta, beta)
                    copy_vector(state.system.products, products)
                if result.status != Status.CONVERGED or c + 1 == len(Cs):
                    break
                factor = estimate_growth_factor(
                    compute_l1_norm(state.beta), result.norm_squared, Cs[c], Cs[c + 1]
                )


@compiled
def solve_leave_one_out(
    problems: PackedProblems,
    source_index: Indices,
    problem: int,
    weights: Floats,
    C: float,
    solution: tuple[Floats, Floats],
    held_out_rows: Indices,
    criteria: StoppingCriteria,
    workspace: Workspace,
    out: tuple[Floats, Array],
) -> None:
    """Solve one problem without each of its `held_out_rows` in turn, from its `solution`, which is β and Kβ.

    `out` gets each held row's score and result. Only those that converge are valid, and are kept.
    """
    scores, results = out
    state = _load_problem(problems, source_index, problem, workspace)
    terms = state.terms
    for k in range(len(held_out_rows)):
        result = results[k]
        if _check_limits(criteria, result, 0.0, 0) != Status.PENDING or result.status == Status.CONVERGED:
            continue
        i = held_out_rows[k]
        fill_terms(problems, problem, weights, C, terms)
        terms.lower_bound[i] = terms.upper_bound[i] = terms.cost[i] = 0.0
        _restore_solution(state, solution[0], solution[1])
        _run_stage(workspace, state, criteria, result)
        scores[k] = state.system.products[i] + result.b


@inlined
def _load_problem(
    problems: PackedProblems, source_index: Indices, problem: int, workspace: Workspace
) -> IterationState:
    start = problems.starts[problem]
    n = problems.starts[problem + 1] - start
    for i in range(n):
        workspace.source_indices[i] = source_index[problems.rows[start + i]]
    load_group(workspace.kernel_rows, workspace.source_indices[:n])
    max_diagonal = 1e-300
    for i in range(n):
        max_diagonal = max(max_diagonal, abs(workspace.kernel_rows.diagonal[i]))
    vectors = workspace.vectors  # the first three are for the terms, and the others for the fields in order
    system = KernelSystem(
        workspace.kernel_rows,
        max_diagonal,
        workspace.max_free_rows,
        vectors[3, :n],
        vectors[4, :n],
        vectors[5, :1],
        workspace.system,
    )
    return IterationState(
        get_terms_view(problems, problem, vectors),
        system,
        vectors[6, :n],
        vectors[7, :n],
        vectors[8, :n],
        vectors[9, :n],
        vectors[10, :n],
        workspace.sides[:n],
    )


@inlined
def _restore_solution(state: IterationState, beta: Floats, products: Floats) -> None:
    copy_vector(beta, state.beta)
    copy_vector(beta, state.system.cached_beta)
    copy_vector(products, state.system.products)
    state.system.workspace.peak_norm_ratio[0] = 1.0


@inlined
def _scale_warm_start(state: IterationState, factor: float) -> None:
    """Start from a multiple of the last β, or from 0 where that would magnify the rounding error of Kβ."""
    terms = state.terms
    is_warm = 0 < factor <= MAX_GROWTH
    for i in range(len(state.beta)):
        beta = factor * state.beta[i] if is_warm else 0.0
        state.system.cached_beta[i] = beta
        state.system.products[i] = factor * state.system.products[i] if is_warm else 0.0
        # Snap to a bound that β misses only by rounding.
        if beta > (1 - ROUNDING_TOLERANCE) * terms.upper_bound[i]:
            beta = terms.upper_bound[i]
        elif beta < (1 - ROUNDING_TOLERANCE) * terms.lower_bound[i]:
            beta = terms.lower_bound[i]
        if abs(beta - state.system.cached_beta[i]) <= ROUNDING_TOLERANCE * abs(beta) / 100:
            state.system.cached_beta[i] = beta
        state.beta[i] = beta
