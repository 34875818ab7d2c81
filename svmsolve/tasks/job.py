"""A set of problems with its planned stages, and the results that those stages record."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from svmsolve.certificate.bounds import Certificate
from svmsolve.certificate.stopping import compute_bounds
from svmsolve.certificate.zones import compute_zone_tolerance
from svmsolve.compute.arrays import Array, Floats
from svmsolve.compute.kernel.gram import Gram
from svmsolve.compute.matrix.rows import Rows
from svmsolve.engine.batch.executor import BatchExecutor, BatchStage
from svmsolve.engine.batch.state import RESULT, BatchResults, Status
from svmsolve.engine.reporting import IterationRecord, SolveInfo, get_solver_name
from svmsolve.engine.solution_path import PathPoint
from svmsolve.problem.losses import compute_row_losses
from svmsolve.solvers.protocol import Settings
from svmsolve.solvers.smooth_hinge import compiled
from svmsolve.tasks.planner import NEWTON_BUDGET, Stage, WeightOutput, plan_stages
from svmsolve.tasks.problem_set import ProblemSet, Subproblem
from svmsolve.tasks.task import Task
from svmsolve.tasks.warm_start import WarmStart

CERTIFIED_STATUSES = Status.TIES.value, Status.INEXACT.value  # the driver can only refine these results


class ResultIndex(NamedTuple):
    """One solve's index in the arrays of `BatchResults`."""

    weighting: int
    c: int
    problem: int


class FitJob:
    """A problem set to solve with several weightings and values of C, and the results so far.

    A subclass can supply warm starts to the driver, and can inspect each of its solutions.
    """

    def __init__(
        self,
        problem_set: ProblemSet,
        weights: Floats,
        Cs: Sequence[float],
        settings: Settings,
        report: Callable[[int], None] = lambda solve_count: None,
        weight_output: WeightOutput = WeightOutput.NONE,
    ) -> None:
        """`weights` is weightings by the data's rows, and `Cs` ascend. `report` counts finished solves.

        Any `weight_output` needs one weighting and one C.
        """
        self.problem_set = problem_set
        self.weights = weights
        self.Cs = Cs
        self.settings = settings
        self.report = report
        self.stages = plan_stages(problem_set, Cs[-1], weight_output, settings)
        self.results = BatchResults.allocate(len(weights), len(Cs), len(problem_set.rows), problem_set.count)
        is_dense = weight_output is WeightOutput.DENSE
        self.W = np.zeros((problem_set.count, problem_set.data.rows.d)) if is_dense else None
        self.runs: dict[ResultIndex, SolveInfo] = {}  # of the solves that no compiled stage finished
        self.executors: list[BatchExecutor] = []
        self.compiled_seconds = 0.0
        self._start: WarmStart | None = None

    def set_start(self, start: WarmStart | None) -> None:
        """Start the solves of the first weighting and the first C from `start`."""
        self._start = start
        if start is not None:
            self.results.beta[0, 0] = start.expand_beta(self.problem_set)

    def add_warm_start(
        self, index: ResultIndex, subproblem: Subproblem[Task], settings: Settings
    ) -> Settings:
        """The driver's settings for a problem that no stage has started."""
        start = self._start
        if start is None or index.weighting or index.c:
            return settings
        beta = self.results.beta[0, 0, self.problem_set.get_entries(index.problem)].copy()
        return start.add_to_settings(settings, self.problem_set, index.problem, subproblem, beta)

    def accept_solution(
        self, index: ResultIndex, subproblem: Subproblem[Task], certificate: Certificate
    ) -> Certificate:
        """Receives a driver solution while its w is in memory. Returns the certificate to record."""
        if self.W is not None:
            assert certificate.w is not None
            self.W[index.problem] = subproblem.expand_weights(certificate.w, self.W.shape[1])
        return certificate

    def store_solution(self, index: ResultIndex, path_point: PathPoint) -> None:
        """Write a driver solution to `results`, as a compiled stage would."""
        certificate = path_point.certificate
        entries = self.problem_set.get_entries(index.problem)
        self.results.beta[index.weighting, index.c, entries] = certificate.beta
        self.results.products[index.weighting, index.c, entries] = certificate.products
        record = self.results.records[index]
        for name in "b", "primal", "dual", "gap", "norm_squared":
            record[name] = getattr(certificate, name)
        record["zone_tolerance"] = compute_zone_tolerance(path_point.problem, certificate)
        record["margin_parameter"] = certificate.margin_parameter or 0.0
        record["is_exact"] = certificate.exact
        record["is_degenerate"] = certificate.degenerate
        iteration_count = int(record["iteration_count"]) + len(path_point.info.history)
        # The last record of the history may be only a certificate.
        record["iteration_count"] = min(iteration_count, self.settings.max_iter or iteration_count)

    def get_stored_gram(self) -> Gram | None:
        """The kernel matrix, if a batch has stored it."""
        return self.executors[0].storage.get_stored_gram() if self.executors else None

    def list_unconverged(self) -> list[tuple[ResultIndex, SolveInfo]]:
        """In a fixed order."""
        return sorted((index, run) for index, run in self.runs.items() if run.status != "converged")

    @cached_property
    def centered_rows(self) -> Rows:
        """The rows that the compiled stages read."""
        rows = self.problem_set.solver_rows
        return (
            rows.to_centered() if self.problem_set.is_linear and self.problem_set.form.fit_intercept else rows
        )

    def estimate_max_compiled_work(self) -> float:
        """An upper bound, in multiply-adds."""
        size = self.problem_set.max_size
        work = sum(
            each.max_work + size**2 * each.value_cost for each in self.stages if isinstance(each, BatchStage)
        )
        if Stage.SMOOTH_NEWTON in self.stages:
            work += NEWTON_BUDGET * compiled.estimate_step_work(size, self.problem_set.data.rows.d)
        return work * self.problem_set.count * self.problem_set.solve_count


def find_pending(job: FitJob) -> Array:
    is_pending: Array = job.results.records["status"] != Status.CONVERGED.value
    for index in job.runs:
        is_pending[index] = False
    return is_pending


def record_solution(
    job: FitJob, index: ResultIndex, subproblem: Subproblem[Task], path_point: PathPoint
) -> None:
    """Store a result of the driver."""
    record = job.results.records[index]
    if record["status"] in CERTIFIED_STATUSES and path_point.info.status != "converged":
        _accept_certified(job, index)
        return
    certificate = job.accept_solution(index, subproblem, path_point.certificate)
    earlier_history: tuple[IterationRecord, ...] = ()
    if record["status"] != Status.PENDING.value:
        earlier_history = (IterationRecord(0.0, float(record["gap"]), get_solver_name(record)),)
    elif not job.executors:
        job.report(1)
    job.runs[index] = _amend_run(path_point, subproblem, certificate, earlier_history)
    job.store_solution(index, path_point._replace(certificate=certificate))


def _accept_certified(job: FitJob, selection: ResultIndex | Array) -> None:
    records = job.results.records
    records["is_degenerate"][selection] = records["status"][selection] == Status.TIES.value
    records["status"][selection] = Status.CONVERGED.value


def _amend_run(
    path_point: PathPoint,
    subproblem: Subproblem[Task],
    certificate: Certificate,
    earlier_history: tuple[IterationRecord, ...],
) -> SolveInfo:
    """The run with the earlier steps, the recorded certificate's gap, and columns numbered as in X."""
    run = path_point.info
    precision_limit = run.precision_limit
    if precision_limit is not None and precision_limit.column is not None and subproblem.columns is not None:
        precision_limit = precision_limit._replace(column=int(subproblem.columns[precision_limit.column]))
    history = (*earlier_history, *run.history[:-1], run.history[-1]._replace(gap=certificate.gap))
    status = run.status
    may_have_converged = status != "converged" and certificate is not path_point.certificate
    if may_have_converged and compute_bounds(path_point.problem, certificate).stopping_gap <= run.tol:
        status = "converged"
    return replace(run, status=status, history=history, precision_limit=precision_limit)


def create_timeout_run(tol: float, solver: str = "constant", gap: float = 1.0) -> SolveInfo:
    """The run of a solve that the time limit kept from the driver."""
    return SolveInfo.from_gap("time_limit", solver, tol, gap)


def finalize_pending(job: FitJob) -> None:
    """Give every pending solve a result without the driver, once the deadline has passed."""
    records = job.results.records
    _accept_certified(job, find_pending(job) & np.isin(records["status"], CERTIFIED_STATUSES))
    if not job.problem_set.is_linear and not job.problem_set.form.has_margin_parameter:
        # Such an iterate is a whole model. A linear one has no w yet, and that of a ν problem is unscaled.
        has_model = find_pending(job) & (records["status"] != Status.PENDING.value) & (records["gap"] < 1)
        for index in map(ResultIndex._make, np.argwhere(has_model).tolist()):
            job.runs[index] = create_timeout_run(job.settings.tol, "smo", float(records["gap"][index]))
    _record_constant_models(job)


def _record_constant_models(job: FitJob) -> None:
    """Give each pending solve w = 0 and the label of its heavier class, or the center of the targets.

    This is vectorized, since the driver would take too long over thousands of problems.
    """
    problem_set = job.problem_set
    form = problem_set.form
    terms = problem_set.packed.terms
    starts = problem_set.starts[:-1]
    run = create_timeout_run(job.settings.tol)
    for weighting, is_pending in enumerate(find_pending(job)):
        if not is_pending.any():
            continue
        weights = job.weights[weighting, problem_set.rows]
        b = np.zeros(problem_set.count)
        if form.task == "classification" and form.fit_intercept:
            b = np.sign(np.add.reduceat(weights * terms.cost * terms.target, starts))
        losses = compute_row_losses(terms, terms.target - b.repeat(problem_set.sizes))
        primal = np.add.reduceat(weights * losses, starts)
        if form.has_margin_parameter:  # ρ = 1. The dual has no bound here, since β = 0 is infeasible
            primal -= form.nu * np.add.reduceat(weights * terms.cost, starts)
        for c, problems in enumerate(map(np.flatnonzero, is_pending)):
            records = np.zeros(len(problems), RESULT)
            records["b"] = b[problems]
            np.multiply(job.Cs[c], primal[problems], out=records["primal"], where=primal[problems] != 0)
            records["dual"] = -math.inf if form.has_margin_parameter else 0.0
            records["margin_parameter"] = form.has_margin_parameter
            records["gap"] = 1.0
            job.results.records[weighting, c, problems] = records
            is_cleared = is_pending[c].repeat(problem_set.sizes)
            job.results.beta[weighting, c, is_cleared] = job.results.products[weighting, c, is_cleared] = 0.0
            job.runs.update((ResultIndex(weighting, c, problem), run) for problem in problems.tolist())
            if job.W is not None:
                job.W[problems] = 0.0
