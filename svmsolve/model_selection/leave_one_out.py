"""Leave-one-out cross-validation that refits only for support vectors.

Removing a row with α = 0 does not change the solution, so its score is already known. Every other row needs a
refit, which is warm-started from the solution on all rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from svmsolve.certificate.bounds import KernelProducts, compute_kernel_products
from svmsolve.certificate.feasibility import to_feasible
from svmsolve.certificate.kkt import compute_free_mask
from svmsolve.certificate.postprocessing import optimize_intercept
from svmsolve.compute.arrays import Array, Features, Floats, Indices
from svmsolve.compute.threads import limit_threads, map_in_threads
from svmsolve.engine.batch.state import RESULT, Status
from svmsolve.engine.options import OptionValue, split_options
from svmsolve.engine.reporting import ProgressCounter, SolveInfo, warn_worst_failure
from svmsolve.engine.warm_start import supports_warm_start
from svmsolve.errors import ConvergenceWarning, InputError
from svmsolve.model_selection.cross_validation import ValidationJob
from svmsolve.problem.problem import Iterate, Problem
from svmsolve.problem.spec import ProblemOptions, ProblemSpec, require_c_svc
from svmsolve.problem.validation import wrap_items
from svmsolve.results.decisions import select_codes
from svmsolve.results.formatting import format_html_table, format_text_table
from svmsolve.solvers.protocol import Settings
from svmsolve.tasks.datasets import ClassDataset
from svmsolve.tasks.diagnostics import warn_unused_kernel_parameters
from svmsolve.tasks.job import FitJob, ResultIndex, create_timeout_run
from svmsolve.tasks.labels import ClassWeight
from svmsolve.tasks.multiclass import ClassProblemSet, choose_scheme
from svmsolve.tasks.stages import divide_settings, run_compiled, run_jobs, solve_task_path
from svmsolve.tasks.task import Task


@dataclass(frozen=True, eq=False, repr=False)
class LeaveOneOut:
    """Each row's prediction by the model fitted on all other rows.

    Attributes:
        scores: The decision values, of shape (rows,), or (rows, classes) for three or more classes.
        predictions: The predicted labels.
        errors: The number of misclassified rows, unweighted.
        refits: The number of binary problems that were solved again.
        gap: The largest relative duality gap of any solve.
    """

    scores: Floats
    predictions: Array
    errors: int
    refits: int
    gap: float

    def _format_fields(self) -> list[tuple[str, str]]:
        return [
            ("errors", f"{self.errors:,} ({self.errors / len(self.predictions):.2%})"),
            ("refits", f"{self.refits:,}"),
            ("gap", f"{self.gap:.1e} (maximum)"),
        ]

    def _format_title(self) -> str:
        return f"Leave-one-out on {len(self.predictions):,} rows"

    def __repr__(self) -> str:
        table = format_text_table([(f"  {name}", value) for name, value in self._format_fields()], 2)
        return f"{self._format_title()}\n{table}"

    def _repr_html_(self) -> str:
        return format_html_table(self._format_fields(), self._format_title(), header=False, left_columns=2)


def leave_one_out(
    X: Features,
    y: ArrayLike,
    C: float = ProblemOptions.C,
    *,
    multiclass: str = "ovo",
    sample_weight: ArrayLike | None = None,
    class_weight: ClassWeight = None,
    **options: OptionValue,
) -> LeaveOneOut:
    """Predict each row from all other rows, for any number of classes, at one C and with the "l2" penalty.

    `multiclass` is "ovo" or "ovr". `options` are those of `solve`, except `warm_start`. gamma="scale" and
    class_weight="balanced" are computed once, from all rows.
    """
    problem_options, solver_options = split_options(options | {"C": C})
    require_c_svc(problem_options, "leave_one_out")
    with limit_threads(solver_options.validated_threads):
        warn_unused_kernel_parameters(problem_options)
        data = ClassDataset.from_inputs(wrap_items(X, problem_options.kernel), y, sample_weight, class_weight)
        if data.classes.dtype.kind == "f" and len(data.classes) > 2 and (data.classes % 1).any():
            raise InputError(
                f"y is continuous ({len(data.classes):,} distinct values); pass class labels to leave_one_out"
            )
        spec = data.create_form(problem_options)
        result = solve_leave_one_out(data, spec, [spec.C], multiclass, solver_options.create_settings(spec))
    codes = select_codes(result.decisions[0])
    error_count = int(np.count_nonzero(codes != data.codes))
    return LeaveOneOut(
        result.decisions[0], data.classes[codes], error_count, result.refit_count, float(result.gaps[0])
    )


class LeaveOneOutDecisions(NamedTuple):
    decisions: Floats  # shape (Cs, rows), or (Cs, rows, classes) for multiclass
    gaps: Floats  # the maximum at each C
    refit_count: int


def solve_leave_one_out(
    data: ClassDataset,
    spec: ProblemSpec,
    Cs: Sequence[float],
    multiclass: str,
    settings: Settings,
    category: type[ConvergenceWarning] = ConvergenceWarning,
) -> LeaveOneOutDecisions:
    """`Cs` must be in ascending order."""
    n = data.rows.n
    problem_set = ClassProblemSet(data, spec, choose_scheme(data, multiclass), n, settings.cache_bytes)
    job = ValidationJob(
        problem_set, data.weights[None], Cs, [np.arange(n)], replace(settings, progress=False)
    )
    run_jobs([job])
    with ProgressCounter(settings.progress, len(Cs) * problem_set.count, "problems") as progress:
        refitter = _Refitter(job, progress.add_completed)
        refitter.refit_all()
    unconverged = [info for _, info in job.list_unconverged()] + refitter.unconverged
    warn_worst_failure(unconverged, "solves", category, data.columns)

    c, entry = np.nonzero(~np.isnan(refitter.scores))
    problem = np.searchsorted(problem_set.starts, entry, side="right") - 1
    row = problem_set.rows[entry]
    chunks = []
    for chunk, scores in job.iter_scores(0):
        start, stop, _ = chunk.indices(n)
        mask = (start <= row) & (row < stop)
        scores[problem[mask], c[mask], row[mask] - start] = refitter.scores[c[mask], entry[mask]]
        chunks.append(job.compute_decisions(scores, data))
    decisions = np.concatenate(chunks, axis=1)
    if problem_set.scheme == "ovr":  # a class that loses its only row is never predicted
        weighted_indices = np.flatnonzero(data.weights)
        codes = data.codes[weighted_indices]
        singletons = weighted_indices[np.bincount(codes)[codes] == 1]
        decisions[:, singletons, data.codes[singletons]] = decisions[:, singletons].min(axis=2) - 1
    return LeaveOneOutDecisions(decisions, refitter.gaps.max(axis=1), len(entry))


class _Refitter:
    """Solves each problem of a job again, at each C, without each row that affects its solution.

    Where a compiled stage solved the problem on all rows, those stages run first. The driver does the rest.
    """

    def __init__(self, job: FitJob, report: Callable[[int], None]) -> None:
        self._job = job
        self._report = report
        self.scores = np.full(job.results.beta[0].shape, np.nan)  # by C and entry; NaN if not refitted
        self.gaps = job.results.records["gap"][0].copy()  # by C and problem
        self.unconverged: list[SolveInfo] = []
        self._pending_rows: dict[ResultIndex, Indices] = {}
        self._iteration_counts = np.zeros(self.scores.shape, np.int32)  # of the compiled stages

    def refit_all(self) -> None:
        indices = [ResultIndex(0, c, problem) for c, problem in np.ndindex(self.gaps.shape)]
        batched = [index for index in indices if index not in self._job.runs]
        run_compiled(lambda: map_in_threads(self._refit_by_batch, batched), [self._job])
        pending = [
            index for index in indices if index not in self._pending_rows or len(self._pending_rows[index])
        ]
        map_in_threads(self._refit_by_driver, pending)

    def _load_solution(self, index: ResultIndex) -> tuple[Task, KernelProducts, Indices]:
        """Return the task, its solution on all rows, and the rows that still need a refit."""
        job = self._job
        entries = job.problem_set.get_entries(index.problem)
        task = job.problem_set.create_subproblem(index.problem, job.weights[0]).task
        solution = KernelProducts(
            job.results.beta[0, index.c, entries], job.results.products[0, index.c, entries]
        )
        rows = self._pending_rows.get(index)
        if rows is None:
            rows = _find_influential_rows(task.build_problem(job.Cs[index.c]), solution)
        return task, solution, rows

    def _refit_by_batch(self, index: ResultIndex) -> None:
        job = self._job
        _, (beta, products), rows = self._load_solution(index)
        scores = np.empty(len(rows))
        records = np.zeros(len(rows), RESULT)
        try:
            for executor in job.executors:
                if (records["status"] != Status.CONVERGED.value).any():
                    inputs = index.problem, job.weights[0], job.Cs[index.c], (beta, products), rows
                    executor.solve_leave_one_out(*inputs, scores, records)
        finally:  # keep the solves that ended before a cancellation
            is_converged = records["status"] == Status.CONVERGED.value
            entries = job.problem_set.starts[index.problem] + rows
            self.scores[index.c, entries[is_converged]] = scores[is_converged]
            self._iteration_counts[index.c, entries] = records["iteration_count"]
            self.gaps[index[1:]] = records["gap"][is_converged].max(initial=self.gaps[index[1:]])
            self._pending_rows[index] = rows[~is_converged]
        self._report(int(is_converged.all()))

    def _refit_by_driver(self, index: ResultIndex) -> None:
        job = self._job
        task, solution, rows = self._load_solution(index)
        entries = index.c, job.problem_set.get_entries(index.problem)
        scores = self.scores[entries]
        settings = divide_settings(job.settings, max(1, len(rows)))
        timeout_info = create_timeout_run(settings.tol)

        def refit_row(row: int) -> SolveInfo:
            scores[row], info = 0.0, timeout_info
            if settings.remaining_seconds > 0:
                remaining = settings.subtract_iterations(int(self._iteration_counts[entries][row]))
                scores[row], info = _solve_without_row(task, job.Cs[index.c], row, solution, remaining)
            return info

        infos = map_in_threads(refit_row, rows.tolist())
        self.gaps[index[1:]] = max([self.gaps[index[1:]], *(info.history[-1].gap for info in infos)])
        self.unconverged.extend(info for info in infos if info.status != "converged")
        self._report(1)


def _find_influential_rows(problem: Problem, solution: KernelProducts) -> Indices:
    """Return the support vectors, and if none is free, the two rows that bound the interval of optimal b."""
    terms = problem.terms
    is_influential = solution.beta != 0
    if (
        terms.has_intercept
        and not terms.smoothing_width
        and not compute_free_mask(terms, solution.beta).any()
    ):
        is_inactive = ~is_influential & (terms.cost > 0)
        for sign in (1, -1):
            rows = np.flatnonzero(is_inactive & (terms.target == sign))
            if len(rows):
                is_influential[rows[np.argmin(sign * solution.products[rows])]] = True
    return np.flatnonzero(is_influential)


def _solve_without_row(
    task: Task, C: float, row: int, solution: KernelProducts, settings: Settings
) -> tuple[float, SolveInfo]:
    """Solve with the driver, warm-started from `solution`, and return the score of `row`."""
    weights = task.weights.copy()
    weights[row] = 0
    reduced_task = replace(task, weights=weights)
    problem = reduced_task.build_problem(C)
    if supports_warm_start(settings) and len(problem.weighted_indices):
        beta = to_feasible(problem.terms, solution.beta)
        if problem.is_linear:
            w = problem.linear.compute_dual_weights(beta)
            residuals = problem.terms.target - problem.linear.rows.dot(w)
            b = 0.0 if problem.is_hard_margin else optimize_intercept(problem.terms, residuals)
            settings = replace(settings, start=Iterate(beta, w, b))
        else:
            cached_products = KernelProducts(beta, compute_kernel_products(problem.data.gram, beta, solution))
            settings = replace(settings, start=Iterate(beta, None, 0.0), cached_products=cached_products)
    _, _, certificate, info = next(solve_task_path(reduced_task, [C], settings, settings))
    return float(certificate.products[row] + certificate.b), info
