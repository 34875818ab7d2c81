"""Fits a model to validated data: a multiclass classifier, or the single problem of any task."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from svmsolve.certificate.bounds import Certificate
from svmsolve.certificate.polish.solution import MAX_POLISH_ROWS
from svmsolve.certificate.postprocessing import postprocess_solution
from svmsolve.certificate.zones import TubeZone
from svmsolve.engine.reporting import (
    ProgressCounter,
    SolveInfo,
    warn_caller,
    warn_unless_converged,
    warn_worst_failure,
)
from svmsolve.engine.solution_path import PathPoint
from svmsolve.errors import ConvergenceWarning, NotSeparableError
from svmsolve.problem.data import KernelData, PreparedData
from svmsolve.problem.losses import Hinge
from svmsolve.problem.spec import ProblemSpec
from svmsolve.results.decisions import Scheme, get_single_scheme
from svmsolve.results.fit_result import (
    ClassifierFit,
    FitResult,
    SingleProblemFit,
    create_batch_run,
    read_certificate,
)
from svmsolve.results.model import Model
from svmsolve.results.solution import Solution
from svmsolve.solvers.protocol import Settings
from svmsolve.tasks.assembly import LinearFitJob, build_kernel_scorer, build_support_layout
from svmsolve.tasks.datasets import AnyDataset, ClassDataset, NumericDataset
from svmsolve.tasks.job import FitJob, ResultIndex
from svmsolve.tasks.multiclass import ClassProblemSet, choose_scheme, describe_class_problem
from svmsolve.tasks.planner import WeightOutput
from svmsolve.tasks.problem_set import SingleProblemSet, Subproblem
from svmsolve.tasks.stages import run_jobs
from svmsolve.tasks.task import Task
from svmsolve.tasks.time_limit import fit_within_limit
from svmsolve.tasks.warm_start import WarmStart, find_warm_start, hash_training_rows

# Times the C at which one row can move its own score by the targets' spread. Beyond, rounding dominates.
HARD_TUBE_C_FACTORS = (1e3, 1e6, 1e9)


def fit_classifier(
    data: ClassDataset,
    form: ProblemSpec,
    multiclass: str,
    settings: Settings,
    warning: type[ConvergenceWarning] = ConvergenceWarning,
    *,
    keeps_dense_w: bool = False,
    previous: FitResult | Model | None = None,
    calibrate: Callable[[ClassifierFit, ClassDataset, Settings], ClassifierFit] | None = None,
) -> ClassifierFit:
    """Fit within the limits, from any `previous` fit, and warn unless every problem converges."""
    scheme = choose_scheme(data, multiclass)

    def fit_data(data: AnyDataset, settings: Settings, start: WarmStart | None) -> ClassifierFit:
        assert isinstance(data, ClassDataset)
        fit = solve_classifier(data, form, scheme, settings, start, keeps_dense_w)
        return fit if calibrate is None else calibrate(fit, data, settings)

    fit = fit_within_limit(
        fit_data, data, form, scheme, settings, find_warm_start(previous, data, form, scheme)
    )
    warn_about_problems(fit.model, fit.runs, warning)
    warn_worst_failure(fit.calibration_failures, "calibration solves", warning, data.columns)
    _warn_about_limit_models(fit)
    return fit


def solve_classifier(
    data: ClassDataset,
    form: ProblemSpec,
    scheme: Scheme,
    settings: Settings,
    start: WarmStart | None,
    keeps_dense_w: bool = False,
) -> ClassifierFit:
    """Solve each problem on all rows, with no warning."""
    problem_set = ClassProblemSet(data, form, scheme, 1, settings.cache_bytes)
    if form.nu is not None:
        problem_set.require_feasible_nu()
    if problem_set.count > 1 and np.count_nonzero(data.weights) > MAX_POLISH_ROWS:
        settings = replace(settings, should_polish=False)
    with ProgressCounter(settings.progress, problem_set.count, "two-class problems") as countdown:
        if problem_set.is_linear:
            job: FitJob = LinearFitJob(problem_set, settings, countdown.add_completed, keeps_dense_w)
        else:
            job = FitJob(problem_set, data.weights[None], [form.C], settings, countdown.add_completed)
        job.set_start(start)
        run_jobs([job])

    beta = job.results.beta[0, 0]
    results = job.results.records[0, 0]
    layout = build_support_layout(problem_set, beta)
    b = results["b"].copy()
    scorer = (
        job.build_scorer(beta, layout, b)
        if isinstance(job, LinearFitJob)
        else build_kernel_scorer(problem_set, layout, b)
    )
    fitted = ClassifierFit(
        model=Model(data.classes, scorer, data.rows.d, data.columns, problem_set.scheme, data.absent_indices),
        form=form,
        layout=layout,
        codes=data.codes.astype(np.min_scalar_type(len(data.classes))),
        products=problem_set.to_table(job.results.products[0, 0]),
        results=results,
        tol=settings.tol,
        seconds=job.compiled_seconds / problem_set.count,
        runs={index.problem: run for index, run in job.runs.items()},
        doubts=_list_doubts(problem_set, job),
        index=data.index,
        weights=None if (data.weights == 1).all() else data.weights.copy(),
        own_class_weights=None if data.has_global_class_weights else data.class_factors,
    )
    if settings.keeps_row_hashes:
        fitted = replace(fitted, row_hashes=hash_training_rows(fitted, data.rows))
    return fitted.with_votes(data.rows, is_deferred=settings.remaining_seconds <= 0)


def warn_about_problems(model: Model, runs: dict[int, SolveInfo], warning: type[ConvergenceWarning]) -> None:
    """Warn about the unconverged problem with the largest gap. `runs` is by problem."""
    if failures := sorted(problem for problem, run in runs.items() if run.status != "converged"):
        problem = max(failures, key=lambda problem: runs[problem].history[-1].gap)
        is_shared = len(model.scorer.b) == 1 or runs[problem].sample_size is not None
        subject = "the solve" if is_shared else describe_class_problem(model.scheme, model.classes, problem)
        warn_unless_converged(runs[problem], subject, warning, model.columns)


def _warn_about_limit_models(fit: ClassifierFit) -> None:
    limit_nus = {problem: run.limit_nu for problem, run in fit.runs.items() if run.limit_nu is not None}
    if not limit_nus:
        return
    problem = max(limit_nus, key=limit_nus.__getitem__)
    scheme = fit.model.scheme
    subject = (
        "" if scheme == "binary" else f" for {describe_class_problem(scheme, fit.model.classes, problem)}"
    )
    if len(limit_nus) > 1:
        subject += f" and {len(limit_nus) - 1:,} more problems"
    remedy = (
        f"so this is the limit model at about the smallest value that has one, nu={limit_nus[problem]:.4g}; "
        "raise nu above that to regularize the model"
    )
    if math.isinf(limit_nus[problem]):
        remedy = (
            "and neither does the largest feasible value, so the model is nearly constant; "
            "change gamma or kernel"
        )
    warn_caller(f"nu={fit.form.nu:g} leaves no margin{subject}, {remedy}")


def _list_doubts(problem_set: ClassProblemSet, job: FitJob) -> list[str | None]:
    """Why each gap may not be a valid bound. A user's kernel is checked per class pair, which is cheaper."""
    kernel = problem_set.form.kernel
    if kernel.has_formula or kernel.doubt:
        return [kernel.doubt]
    stored_gram = job.get_stored_gram()
    prepared = (
        problem_set.prepared
        if stored_gram is None
        else KernelData(kernel, stored_gram, problem_set.data.rows.n)
    )
    if problem_set.scheme != "ovo":
        return [prepared.doubt]
    return [
        prepared.take(problem_set.rows[problem_set.get_entries(problem)]).doubt
        for problem in range(problem_set.count)
    ]


class SingleFitJob(FitJob):
    """Solves one problem at each of the ascending `Cs`, and keeps the driver's whole certificates."""

    problem_set: SingleProblemSet

    def __init__(
        self,
        problem_set: SingleProblemSet,
        Cs: Sequence[float],
        settings: Settings,
        on_solution: Callable[[Solution], None] = lambda solution: None,
    ) -> None:
        """`on_solution` receives each solution of the driver when it is found."""
        _ = problem_set.task  # validates the labels and nu before any kernel value is computed
        output = WeightOutput.DENSE if problem_set.is_linear else WeightOutput.NONE
        super().__init__(problem_set, problem_set.data.weights[None], Cs, settings, weight_output=output)
        self._on_solution = on_solution
        self._solutions: dict[int, Solution] = {}

    def accept_solution(
        self, index: ResultIndex, subproblem: Subproblem[Task], certificate: Certificate
    ) -> Certificate:
        return certificate

    def store_solution(self, index: ResultIndex, path_point: PathPoint) -> None:
        task = self._get_task(index.c, path_point.problem.data)
        self._solutions[index.c] = task.create_solution(path_point.certificate, self.runs[index])
        self._on_solution(self._solutions[index.c])

    def _get_task(self, c: int, data: PreparedData) -> Task:
        task = self.problem_set.task
        is_unchanged = self.Cs[c] == task.form.C and data is task.data  # it caches its problem
        return task if is_unchanged else replace(task, data=data).with_parameters(C=self.Cs[c])

    def get_solution(self, c: int) -> Solution:
        if c in self._solutions:
            return self._solutions[c]
        index = ResultIndex(0, c, 0)
        task = self._get_task(c, self.problem_set.task.data)
        record = self.results.records[index]
        w = None if self.W is None else self.W[0]
        certificate = read_certificate(record, self.results.beta[0, c], w, self.results.products[0, c])
        if task.form.task == "one_class":  # a batch may leave boundary rows on either side
            certificate = postprocess_solution(task.problem, certificate)
        run = self.runs.get(index)
        return task.create_solution(
            certificate,
            run or create_batch_run(record, certificate.gap, self.settings.tol, self.compiled_seconds),
        )


def solve_single_problem(
    data: AnyDataset, form: ProblemSpec, settings: Settings, start: WarmStart | None = None
) -> Solution:
    """Regression, one-class, or classification with exactly two classes, on all rows and with no warning."""
    job = SingleFitJob(SingleProblemSet(data, form, 1, settings.cache_bytes), [form.C], settings)
    job.set_start(start)
    run_jobs([job])
    solution = job.get_solution(0)
    if settings.keeps_row_hashes:
        return replace(solution, row_hashes=hash_training_rows(SingleProblemFit(solution), data.rows))
    return solution


def fit_single_problem(
    data: AnyDataset,
    form: ProblemSpec,
    settings: Settings,
    warning: type[ConvergenceWarning] = ConvergenceWarning,
    previous: FitResult | Model | None = None,
) -> Solution:
    """The counterpart of `fit_classifier` for `solve_single_problem`."""

    def fit_data(data: AnyDataset, settings: Settings, start: WarmStart | None) -> SingleProblemFit:
        return SingleProblemFit(solve_single_problem(data, form, settings, start))

    scheme = get_single_scheme(form.task)
    start = find_warm_start(previous, data, form, scheme)
    solution = fit_within_limit(fit_data, data, form, scheme, settings, start).solution
    warn_unless_converged(solution.run, category=warning, columns=data.columns)
    return solution


def fit_hard_tube(
    data: NumericDataset, form: ProblemSpec, settings: Settings, warning: type[ConvergenceWarning]
) -> Solution:
    """Regression at C = ∞, where no row may lie outside the tube.

    A solution in which no β is at its bound also solves every larger C. This returns the first such solution
    among increasing finite values of C.
    """
    task = data.create_task(replace(form, loss=Hinge(1.0)))  # every loss is zero inside the tube
    has_weight = data.weights > 0
    base_C = task.scale.unit / (task.data.kernel_scale * float(data.weights[has_weight].min()))
    for factor in HARD_TUBE_C_FACTORS:
        fit = solve_single_problem(data, task.with_parameters(C=factor * base_C).form, settings)
        outside_count = int((fit.zones[has_weight] > TubeZone.ON_EDGE).sum())
        if not outside_count or fit.status not in ("converged", "stalled"):
            warn_unless_converged(fit.run, category=warning, columns=data.columns)
            return fit
    raise NotSeparableError(
        f"C=inf needs every row inside the tube, and at C={fit.C:.3g} there are still {outside_count:,} "
        "outside; use a finite C, or raise epsilon"
    )
