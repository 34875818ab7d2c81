"""Runs the stages that planner.py chooses. Every entry point for data in memory calls `run_jobs`."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from svmsolve.certificate.bounds import compute_certificate
from svmsolve.compute.threads import (
    count_threads,
    get_cancel_flag,
    limit_threads,
    map_in_threads,
    run_cancellable,
)
from svmsolve.engine.batch.executor import BatchExecutor, BatchStage
from svmsolve.engine.batch.kernel_storage import create_storage
from svmsolve.engine.batch.linear import LinearProblems, solve_smooth
from svmsolve.engine.batch.state import Status
from svmsolve.engine.reporting import SolveInfo
from svmsolve.engine.solution_path import PathPoint, solve_path
from svmsolve.errors import NotSeparableError
from svmsolve.problem.problem import Iterate
from svmsolve.solvers.protocol import Settings
from svmsolve.tasks.assembly import find_precise_sums
from svmsolve.tasks.binary import BinaryTask, solve_limit_model
from svmsolve.tasks.job import FitJob, ResultIndex, finalize_pending, find_pending, record_solution
from svmsolve.tasks.planner import Stage
from svmsolve.tasks.problem_set import ProblemSet
from svmsolve.tasks.task import Task

WORK_PER_SECOND = 4e10  # multiply-adds, roughly
MAX_UNINTERRUPTED_SECONDS = 1.0  # if every solve used its whole budget. A cancellable call costs 0.4 ms more
OVERRUN_SECONDS = 0.1  # past the deadline, after which no further problem of a set goes to the driver
# Smaller problems spend most of the driver's time in Python, where threads only queue for the GIL.
MIN_THREADED_ENTRIES = 100_000  # in one linear problem's X
MIN_THREADED_WORK = 1e7  # multiply-adds in one problem's kernel matrix
MAX_DEVICE_STREAMS = 4  # concurrent solves on a GPU, whose host code shares the GIL


def run_jobs(jobs: Sequence[FitJob]) -> None:
    """Run each job's stages. The compiled solvers come first in every plan, and the driver last.

    The jobs share their deadline, and the threads of those two phases.
    """

    def run_compiled_solvers() -> None:
        # The threads divide the jobs where those outnumber a job's problems, and else each job's problems.
        if len(jobs) > jobs[0].problem_set.count:
            map_in_threads(_run_compiled_solvers, jobs)
        else:
            for job in jobs:
                _run_compiled_solvers(job)

    run_compiled(run_compiled_solvers, jobs)
    for job in jobs:
        if Stage.CERTIFY_WEIGHTS in job.stages and job.executors:
            _certify_weights(job)
    _run_driver(jobs)


def run_compiled(function: Callable[[], object], jobs: Sequence[FitJob]) -> None:
    """Run compiled stages of these jobs, so that the deadline and Ctrl-C end them promptly."""
    max_seconds = sum(job.estimate_max_compiled_work() for job in jobs) / WORK_PER_SECOND
    if max_seconds > min(MAX_UNINTERRUPTED_SECONDS, jobs[0].settings.remaining_seconds + OVERRUN_SECONDS):
        run_cancellable(function, jobs[0].settings.deadline)
    else:
        function()


def _run_compiled_solvers(job: FitJob) -> None:
    start_time = time.perf_counter()
    statuses = job.results.records["status"]
    for stage in job.stages:
        if stage is Stage.SMOOTH_NEWTON:
            assert job.W is not None
            solve_smooth(_pack_linear_problems(job), get_cancel_flag(), job.W)
            job.report(int(np.count_nonzero(statuses)))
        elif isinstance(stage, BatchStage):
            executor = _create_executor(job, stage)
            job.executors.append(executor)
            if len(job.executors) == 1:
                executor.solve_paths(job.weights, np.array(job.Cs), job.results, job.report)
            elif (statuses != Status.CONVERGED.value).any():
                executor.solve_paths(job.weights, np.array(job.Cs), job.results, lambda solve_count: None)
    job.compiled_seconds = time.perf_counter() - start_time


def _create_executor(job: FitJob, stage: BatchStage) -> BatchExecutor:
    problem_set = job.problem_set
    form = problem_set.form
    rows = job.centered_rows
    storage = create_storage(
        stage.storage_kind, rows, form.kernel, problem_set.grouped_rows, problem_set.class_pairs
    )
    return BatchExecutor(stage, storage, problem_set.packed, form, rows, problem_set.max_size, job.settings)


def _pack_linear_problems(job: FitJob) -> LinearProblems:
    problem_set = job.problem_set
    inputs = problem_set.packed, job.weights[0], job.Cs[0], job.settings.tol
    return LinearProblems.from_results(*inputs, problem_set.solver_rows, job.centered_rows, job.results)


def _certify_weights(job: FitJob) -> None:
    job.executors[0].certify_weights(_pack_linear_problems(job), job.W)
    records = job.results.records[0, 0]

    statuses = records["status"]
    if job.W is None:
        beta = job.results.beta[0, 0]
        is_precise = find_precise_sums(job.problem_set, job.weights[0], beta, records, job.settings.tol)
        statuses[~is_precise & np.isin(statuses, (Status.CONVERGED, Status.TIES))] = Status.PRECISION_LOSS
    if job.settings.should_polish and not job.problem_set.form.loss.smoothing_width:
        # Newton's method certifies unscaled columns, whose kernel values keep too few digits for the
        # compiled polish. The driver's polish works on the columns themselves.
        is_inexact = records["is_newton"] & ~records["is_exact"] & (statuses == Status.CONVERGED.value)
        statuses[is_inexact] = Status.INEXACT


def _run_driver(jobs: Sequence[FitJob]) -> None:
    """Solve the pending problems, concurrently where they are large enough to benefit."""
    paths = [(job, index) for job in jobs for index in _list_pending_paths(job)]
    if not paths:
        return
    settings = jobs[0].settings if len(paths) == 1 else divide_settings(jobs[0].settings, len(paths))
    for job in dict.fromkeys(job for job, _ in paths):
        if not _is_past_deadline(job):
            job.problem_set.prepare_data(settings.deadline)  # once, and on all threads

    def solve_pending_path(path: tuple[FitJob, ResultIndex]) -> None:
        _solve_pending_path(*path, settings)

    problem_set = paths[0][0].problem_set
    if len(paths) > 1 and problem_set.uses_device:
        with limit_threads(count_threads(MAX_DEVICE_STREAMS)):
            map_in_threads(solve_pending_path, paths)
    elif len(paths) > 1 and _should_use_threads(problem_set):
        map_in_threads(solve_pending_path, paths)
    else:
        for path in paths:
            solve_pending_path(path)
    for job in jobs:
        if _is_past_deadline(job):
            finalize_pending(job)


def _list_pending_paths(job: FitJob) -> list[ResultIndex]:
    """The first pending C of each weighting and problem. Cancelled solves come first, to keep their work."""
    is_pending = find_pending(job)
    if not is_pending.any():
        return []
    weightings, problems = np.nonzero(is_pending.any(axis=1))
    indices = np.column_stack([weightings, is_pending.argmax(axis=1)[weightings, problems], problems])
    is_cancelled = job.results.records["status"][tuple(indices.T)] == Status.CANCELLED.value
    return [ResultIndex(*index) for index in indices[np.argsort(~is_cancelled, kind="stable")].tolist()]


def _is_past_deadline(job: FitJob) -> bool:
    """A single solve always reaches the driver, which then only certifies its start."""
    return job.results.records.size > 1 and job.settings.remaining_seconds < -OVERRUN_SECONDS


def _should_use_threads(problem_set: ProblemSet) -> bool:
    rows = problem_set.solver_rows
    size = problem_set.mean_size
    if problem_set.is_linear:
        return size * rows.entry_count / rows.n >= MIN_THREADED_ENTRIES
    return size**2 * problem_set.prepared.gram.cost >= MIN_THREADED_WORK


def divide_settings(settings: Settings, task_count: int) -> Settings:
    """The settings for one of several solves that run concurrently."""
    return replace(settings, progress=False, concurrent_solve_count=count_threads(task_count))


def _solve_pending_path(job: FitJob, first: ResultIndex, settings: Settings) -> None:
    """Solve at this C and each larger one. The first solve continues from any compiled stage."""
    if _is_past_deadline(job):
        return
    problem_set = job.problem_set
    subproblem = problem_set.create_subproblem(first.problem, job.weights[first.weighting])
    record = job.results.records[first]
    if record["status"] == Status.PENDING.value:
        is_constant = isinstance(subproblem.task, BinaryTask) and subproblem.task.constant_label is not None
        first_settings = settings if is_constant else job.add_warm_start(first, subproblem, settings)
    else:
        first_settings = settings.subtract_iterations(int(record["iteration_count"]))
        beta = job.results.beta[first.weighting, first.c, problem_set.get_entries(first.problem)].copy()
        start = Iterate(beta, None, float(record["b"]))
        is_at_limit = first_settings.max_iter == 0 or settings.remaining_seconds <= 0
        if not problem_set.is_linear:
            first_settings = replace(first_settings, start=start)
        elif is_at_limit and record["status"] != Status.NO_MARGIN.value:
            # With iterations left, the driver's Newton method does better from its own start.
            start = subproblem.task.get_problem(job.Cs[first.c]).build_iterate(beta, start.b)
            first_settings = replace(first_settings, start=start)
    with problem_set.annotate_errors(first.problem):
        for path_point in solve_task_path(subproblem.task, job.Cs[first.c :], settings, first_settings):
            record_solution(job, first._replace(c=first.c + path_point.C_index), subproblem, path_point)
            if _is_past_deadline(job):
                return


def solve_task_path(
    task: Task, Cs: Sequence[float], settings: Settings, first_settings: Settings
) -> Iterator[PathPoint]:
    """Solve along the C path, allowing a class with zero weight or a ν-SVC with no margin."""
    if isinstance(task, BinaryTask):
        if task.constant_label is not None:
            return _solve_constant(task, task.constant_label, len(Cs), settings)
        if task.form.nu is not None and settings.allows_limit_model:
            try:
                return iter(list(solve_path(task.get_problem, Cs, settings, first_settings)))
            except NotSeparableError:
                return iter([solve_limit_model(task, settings)])
    return solve_path(task.get_problem, Cs, settings, first_settings)


def _solve_constant(task: BinaryTask, b: float, C_count: int, settings: Settings) -> Iterator[PathPoint]:
    """Where only one class has weight, w = 0 and b = ±1 leave no loss."""
    problem = replace(task, form=replace(task.form, nu=None)).build_problem(1.0)
    point = problem.build_iterate(np.zeros(problem.n), b)
    run = SolveInfo.from_gap("converged", "constant", settings.tol, 0.0)
    for c in range(C_count):
        yield PathPoint(c, problem, replace(compute_certificate(problem, point), exact=True), run)
