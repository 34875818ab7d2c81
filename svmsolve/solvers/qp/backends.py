"""Solve a cvxpy problem on a backend, with iteration and time limits, Ctrl-C handling and rescaled retries.

The default backend is OSQP (Stellato, Banjac, Goulart, Bemporad and Boyd, 2020).
"""

import math
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np

from svmsolve.certificate.bounds import make_not_separable_error
from svmsolve.errors import UnsupportedError
from svmsolve.problem.problem import Iterate, Problem
from svmsolve.solvers.protocol import (
    CLARABEL_MAX_ITERATIONS,
    Candidate,
    CandidateGenerator,
    Settings,
    TimeLimitError,
)
from svmsolve.solvers.qp.formulation import (
    Formulation,
    VariableScales,
    check_memory_limit,
    choose_initial_scales,
)

OSQP_TOLERANCE = 1e-7  # on its residuals; our polish supplies the remaining digits
# For the short run that has Clarabel as its fallback. After our scaling, α, the residuals and the best step
# size ρ are all of order 1. OSQP's own scaling, and its early updates of ρ, halve the success rate.
OSQP_SHORT_RUN_OPTIONS = {"scaling": 0, "rho": 1.0, "adaptive_rho_tolerance": 20.0, "alpha": 1.8}
CLARABEL_TOLERANCE = 1e-11  # near the best that it reaches; the zones need more than the default
CLARABEL_DEFAULT_TOLERANCE = 1e-8  # often the best that it reaches on a conic problem
MIN_INTERRUPTIBLE_ENTRIES = 100_000  # a smaller problem is solved too quickly to need Ctrl-C
MAX_ITERATIONS = 2**31 - 1  # the backends store this limit in 32 bits, and some reject 0
MIN_TIME_LIMIT = 1e-3  # seconds; the backends reject 0, or read it as no limit
MAX_WORK_PER_SECOND = 1e10  # as `_check_time_limit` counts work. Backends were measured at 4e8 to 2e9
MIN_REJECTED_SECONDS = 0.05  # a shorter step may overrun the deadline, as any other solver's may


class LimitOptions(NamedTuple):
    """A backend's option names for its limits."""

    iterations: str
    seconds: str


LIMIT_OPTIONS = {
    "OSQP": LimitOptions("max_iter", "time_limit"),
    "CLARABEL": LimitOptions("max_iter", "time_limit"),
    "SCS": LimitOptions("max_iters", "time_limit_secs"),
}

# These install their own SIGINT handler, and save the previous one in a global. Concurrent solves would lose
# Python's handler permanently, so a lock serializes them.
SIGINT_HANDLING_BACKENDS = ("OSQP", "SCS")
_handler_lock = threading.Lock()


def _reset_after_fork() -> None:
    """The thread that held the lock does not exist in the child, so restore the handler and the lock here."""
    global _handler_lock
    handler = signal.getsignal(signal.SIGINT)
    if _handler_lock.locked() and handler is not None:
        signal.signal(signal.SIGINT, handler)
    _handler_lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)


def validate_backend(name: str, settings: Settings) -> str:
    """Return cvxpy's name for the backend."""
    backend = str(name).upper()
    if backend not in cp.installed_solvers():
        raise UnsupportedError(f"backend {name!r} is not installed; cvxpy has {cp.installed_solvers()}")
    if backend not in LIMIT_OPTIONS and (settings.max_iter or math.isfinite(settings.deadline)):
        raise UnsupportedError(
            f"backend={name!r} does not support max_iter or time_limit; use one of {list(LIMIT_OPTIONS)}"
        )
    return backend


def check_backend_limits(problem: Problem, settings: Settings, name: str) -> str:
    """Return the validated name. Time is checked last, so that its warning cannot hide an error."""
    check_memory_limit(problem)
    backend = validate_backend(name, settings)
    _check_time_limit(problem, settings)
    return backend


def _check_time_limit(problem: Problem, settings: Settings) -> None:
    """A backend checks its time limit only between factorizations, so estimate the time for one."""
    if problem.is_linear:
        entries_per_row = problem.linear.rows.entry_count / problem.n
        work = problem.n * entries_per_row * min(entries_per_row, problem.n)
    else:
        work = float(problem.n) ** 3
    seconds = work / MAX_WORK_PER_SECOND
    if seconds > max(settings.remaining_seconds, MIN_REJECTED_SECONDS):
        raise TimeLimitError(
            f"time_limit is too short: the backend would need over {seconds:.2g} s to factor this problem; "
            "raise time_limit, or use solver='auto' with backend=None"
        )


def solve_with_rescaling(
    solver_name: str,
    problem: Problem,
    settings: Settings,
    build_qp: Callable[[VariableScales], Formulation],
    extract_iterate: Callable[[Formulation, VariableScales], Iterate],
    backend: str,
    max_iterations: int | None,
    scaling_count: int,
) -> CandidateGenerator:
    """Try the first `scaling_count` of three scalings: by C, by the first solution's α, and none."""
    initial_scales = choose_initial_scales(problem)
    default_alpha_scale = 1 / problem.data.kernel_scale
    alpha_scale = initial_scales.alpha
    was_infeasible = False
    was_separated = False
    for index in range(scaling_count):
        yield None  # building a large cvxpy problem is slow, so the deadline is checked first
        scales = VariableScales(initial_scales.column, alpha_scale) if index < 2 else VariableScales()
        formulation = build_qp(scales)
        status = run_backend(formulation.problem, backend, max_iterations, settings)
        was_infeasible |= status in cp.settings.INF_OR_UNB
        alpha_scale = default_alpha_scale
        if status not in cp.settings.SOLUTION_PRESENT:
            continue
        iterate = extract_iterate(formulation, scales)
        if not np.isfinite(iterate.beta).all() or not math.isfinite(iterate.b):
            continue
        alpha_scale = float(abs(iterate.beta).max()) or default_alpha_scale
        certificate = yield Candidate(iterate, None, solver_name, backend)
        was_separated |= certificate is not None and certificate.gap < 1
    # One scaling is not conclusive: a backend also reports a badly scaled problem as infeasible.
    if problem.is_hard_margin and scaling_count > 1 and was_infeasible and not was_separated:
        raise make_not_separable_error()


def run_backend(
    problem: Any,
    backend: str,
    max_iterations: int | None,
    settings: Settings,
    tolerance: float = CLARABEL_TOLERANCE,
) -> str:
    """Solve, store the values in the problem's variables, and return cvxpy's status.

    `tolerance` applies to Clarabel only.
    """
    try:
        options = _build_options(backend, max_iterations, settings, tolerance)
        data, chain, inverse_data = problem.get_problem_data(backend, solver_opts=options)
    except cp.SolverError as error:
        raise UnsupportedError(
            f"backend={backend!r} does not support this problem; use backend='CLARABEL'"
        ) from error
    try:
        with _lock_backend(backend, settings):
            options = _build_options(backend, max_iterations, settings, tolerance)  # less time remains now
            if backend == "CLARABEL" and _needs_interrupt_callback(data):
                result = _solve_interruptibly(chain.solver, data, options)
            else:
                result = chain.solve_via_data(problem, data, False, False, options)
    except (cp.SolverError, TimeoutError):
        return str(cp.SOLVER_ERROR)
    if _is_interrupted(backend, result):
        raise KeyboardInterrupt

    # cvxpy's `unpack_results` warns about an inaccurate solution, but the certificate evaluates accuracy.
    # A warning filter would affect every thread, so the solution is unpacked here.
    with np.errstate(all="ignore"):
        solution = chain.invert(result, inverse_data)
        if solution.status not in cp.settings.ERROR:
            problem.unpack(solution)
    return str(solution.status)


def _build_options(
    backend: str, max_iterations: int | None, settings: Settings, tolerance: float
) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if backend == "OSQP":
        # Our polish replaces OSQP's, which also prints to standard output.
        options = {"eps_abs": OSQP_TOLERANCE, "eps_rel": OSQP_TOLERANCE, "polishing": False}
        if settings.backend is None:
            options |= OSQP_SHORT_RUN_OPTIONS
    elif backend == "SCS":
        options = {"eps_abs": OSQP_TOLERANCE, "eps_rel": OSQP_TOLERANCE}
    elif backend == "CLARABEL":
        options = dict.fromkeys(("tol_gap_abs", "tol_gap_rel", "tol_feas"), tolerance)
        options |= {"max_threads": 1, "presolve_enable": False, "accept_unknown": True}
    limits = [limit for limit in (max_iterations, settings.max_iter) if limit is not None]
    if limits:
        options[LIMIT_OPTIONS[backend].iterations] = max(1, min(*limits, MAX_ITERATIONS))
    if math.isfinite(settings.deadline):
        options[LIMIT_OPTIONS[backend].seconds] = max(settings.remaining_seconds, MIN_TIME_LIMIT)
    return options


@contextmanager
def _lock_backend(backend: str, settings: Settings) -> Iterator[None]:
    """Hold the handler lock if the backend needs it. Raise TimeoutError if the deadline comes first."""
    if backend not in SIGINT_HANDLING_BACKENDS:
        yield
        return
    lock = _handler_lock
    if not lock.acquire(timeout=min(max(settings.remaining_seconds, 0), threading.TIMEOUT_MAX)):
        raise TimeoutError
    try:
        yield
    finally:
        lock.release()


@contextmanager
def _defer_interrupts() -> Iterator[list[int]]:
    """Record SIGINT, and raise it on exit. Clarabel would discard an exception raised in its callback."""
    received: list[int] = []
    previous_handler = signal.signal(signal.SIGINT, lambda number, frame: received.append(number))
    try:
        yield received
    finally:
        signal.signal(signal.SIGINT, previous_handler)
        if received:
            signal.raise_signal(signal.SIGINT)


def _needs_interrupt_callback(data: Any) -> bool:
    """Whether a Clarabel solve is long enough to need Ctrl-C. Only the main thread receives signals."""
    entry_count = data["A"].nnz + data.get("P", data["A"]).nnz
    return entry_count > MIN_INTERRUPTIBLE_ENTRIES and threading.current_thread() is threading.main_thread()


def _solve_interruptibly(solver: Any, data: Any, options: dict[str, Any]) -> Any:
    """cvxpy exposes Clarabel's solver object only through its cache, after a first solve of 0 iterations.

    That solve overwrites the iteration limit, so the second sets it again.
    """
    cache: dict[str, Any] = {}
    solver.solve_via_data(data, False, False, options | {"max_iter": 0}, cache)
    with _defer_interrupts() as received:
        cache["CLARABEL"].set_termination_callback(lambda info: bool(received))
        return solver.solve_via_data(
            data, True, False, {"max_iter": CLARABEL_MAX_ITERATIONS} | options, cache
        )


def _is_interrupted(backend: str, result: Any) -> bool:
    """OSQP and SCS catch SIGINT themselves, and cvxpy would report that as a solver failure."""
    if backend == "OSQP":
        return "interrupted" in result.info.status
    if backend == "SCS":
        return "interrupted" in result["info"]["status"]
    return False
