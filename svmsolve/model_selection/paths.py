"""Regularization paths: warm-started solutions over a range of C or ν, with their errors."""

import math
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, overload

import numpy as np
from numpy.typing import ArrayLike

from svmsolve.certificate.bounds import compute_primal
from svmsolve.certificate.postprocessing import optimize_intercept
from svmsolve.certificate.zones import ZONES, Zone, count_zones
from svmsolve.compute.arrays import Array, Features, Floats
from svmsolve.compute.matrix.rows import Rows
from svmsolve.compute.threads import limit_threads
from svmsolve.engine.options import OptionValue, split_options, validate_Cs
from svmsolve.engine.reporting import ProgressCounter, warn_unless_converged
from svmsolve.engine.solve import solve_problem
from svmsolve.engine.warm_start import supports_warm_start
from svmsolve.errors import InputError, NotSeparableError
from svmsolve.problem import checks
from svmsolve.problem.losses import compute_loss_slopes
from svmsolve.problem.problem import Problem
from svmsolve.problem.spec import TaskName
from svmsolve.results.fit_result import SingleProblemFit
from svmsolve.results.formatting import format_cells, format_html_table, format_text_table
from svmsolve.results.solution import Solution
from svmsolve.solvers.protocol import Settings
from svmsolve.tasks.datasets import create_dataset
from svmsolve.tasks.fit import SingleFitJob
from svmsolve.tasks.labels import ClassWeight, validate_labels, validate_targets
from svmsolve.tasks.problem_set import SingleProblemSet
from svmsolve.tasks.stages import run_jobs
from svmsolve.tasks.task import Task
from svmsolve.tasks.warm_start import WarmStart

if TYPE_CHECKING:
    import pandas as pd

COLUMN_FORMATS = {
    **dict.fromkeys(("C", "nu", "epsilon", "rho", "margin_width", "train_rmse", "validation_rmse"), "{:.4g}"),
    **dict.fromkeys(("train_error", "validation_error", "train_outliers", "validation_outliers"), "{:.2%}"),
    **{zone.name.lower(): "{:,}" for zones in ZONES.values() for zone in zones},
    "weights": "{:,}",
    "support": "{:,}",
    "gap": "{:.1e}",
}
ERROR_NAMES = {"classification": "error", "regression": "rmse", "one_class": "outliers"}

# The default Cs of an L1 path, which start at the minimum C that gives a nonzero weight.
L1_C_RANGE = 1000.0  # last C / first C; most weights that ever become nonzero have done so by then
L1_C_COUNT = 25  # 8 per decade
MIN_C_FACTOR = 1 - 1e-4  # start below the minimum C, at which the hinge's solution is not unique
MIN_C_GROWTH = 4.0  # the factor on C while w is still 0
MIN_C_MAX_SOLVES = 14  # lets C grow by 1e8; Dinkelbach's method needs only a few
MIN_C_TOLERANCE = 1e-6  # Dinkelbach's method stops at a smaller relative decrease of C
MIN_LOSS_REDUCTION = 1e-10  # relative to the constant model's loss; less is rounding error
ZERO_WEIGHTS_MESSAGE = (
    "w = 0 at every C, because a constant model is optimal; "
    "with the hinge loss and a rare class, try class_weight='balanced' or loss='squared_hinge'"
)

type _SolutionCallback = Callable[[int, Solution], None]  # takes the index of a value, and its solution


@dataclass(frozen=True, repr=False)
class Path(Sequence[Solution]):
    """A sequence of solutions, in the order of `Cs` or `nus`. It prints as a table.

    Attributes:
        solutions: The solutions, as a list.
        train_errors: Each solution's misclassification rate, RMSE or outlier fraction, weighted by
            `sample_weight`.
        validation_errors: The same metric on the `validation` rows, or None.
        parameter: The parameter that varies: "C" or "nu".
        failures: Maps each value that has no solution to the reason. The sequence omits these values.
    """

    solutions: list[Solution]
    train_errors: list[float]
    validation_errors: list[float] | None
    parameter: str = "C"
    failures: dict[float, str] = field(default_factory=dict)

    @overload
    def __getitem__(self, index: int) -> Solution: ...
    @overload
    def __getitem__(self, index: slice) -> list[Solution]: ...
    def __getitem__(self, index: int | slice) -> Solution | list[Solution]:
        return self.solutions[index]

    def __len__(self) -> int:
        return len(self.solutions)

    def records(self) -> list[dict[str, Any]]:
        """Return one dict per solution. The zone counts include only support vectors."""
        records = []
        for index, fit in enumerate(self.solutions):
            metric = ERROR_NAMES[fit.task]
            record = {self.parameter: getattr(fit, self.parameter)} | _get_task_columns(fit)
            if fit.form.l1_ratio:
                record["weights"] = np.count_nonzero(fit.w)
            record[f"train_{metric}"] = self.train_errors[index]
            if self.validation_errors is not None:
                record[f"validation_{metric}"] = self.validation_errors[index]
            counts = count_zones(fit.zones[fit.support], fit.task)
            zone_counts = {zone.name.lower(): count for zone, count in counts.items() if zone != Zone.OUTSIDE}
            records.append(record | {"support": fit.n_support} | zone_counts | {"gap": fit.gap})
        return records

    def to_frame(self) -> "pd.DataFrame":
        """Return the table as a data frame."""
        import pandas as pd

        return pd.DataFrame(self.records())

    def __repr__(self) -> str:
        return "\n".join(
            [format_text_table(format_cells(COLUMN_FORMATS, self.records()), 0), *self._format_failures()]
        )

    def _repr_html_(self) -> str:
        caption = ". ".join([f"Solutions over {self.parameter}", *self._format_failures()])
        return format_html_table(format_cells(COLUMN_FORMATS, self.records()), caption, left_columns=0)

    def _format_failures(self) -> list[str]:
        values_by_reason: dict[str, list[str]] = {}
        for value, reason in self.failures.items():
            values_by_reason.setdefault(reason, []).append(f"{value:g}")
        return [
            f"The path skipped {self.parameter}={', '.join(values)}: {reason}"
            for reason, values in values_by_reason.items()
        ]


def _get_task_columns(fit: Solution) -> dict[str, float | None]:
    if fit.task == "regression":
        return {"C": fit.C, "epsilon": fit.epsilon}
    if fit.task == "one_class":
        return {"rho": fit.rho}
    return {"C": fit.C, "margin_width": fit.margin_width}


def path(
    X: Features,
    y: ArrayLike | None = None,
    Cs: ArrayLike | None = None,
    *,
    nus: ArrayLike | None = None,
    validation: tuple[Features, ArrayLike | None] | Features | None = None,
    sample_weight: ArrayLike | None = None,
    class_weight: ClassWeight = None,
    **options: OptionValue,
) -> Path:
    """Solve at each value in `Cs` or in `nus`, warm-starting each solve from the previous one.

    With an L1 or elastic-net penalty, `Cs` defaults to 25 values, from just below the smallest C that gives a
    nonzero weight to 1,000 times that.

    A ν that is infeasible or too small to leave a margin, or `C=inf` on inseparable classes, is skipped with
    a warning and listed in `failures`. If no value has a solution, the error is raised.

    `validation` is a pair (X, y), or X alone for one-class, on which the error is also computed. `options`
    are those of `solve`, except `warm_start`; `time_limit` covers the whole path.
    """
    if Cs is not None and nus is not None:
        raise InputError("pass either Cs or nus to path, not both")
    parameter = "C" if nus is None else "nu"
    if parameter in options:
        raise InputError(f"path does not accept {parameter}; pass the values as {parameter}s")
    values = [] if Cs is None else validate_Cs(Cs)
    if nus is not None:
        values = _validate_nus(nus)
    problem_options, solver_options = split_options(options if nus is None else options | {"nu": min(values)})
    with limit_threads(solver_options.validated_threads):
        data = create_dataset(X, y, sample_weight, class_weight, problem_options)
        form = data.create_form(problem_options)
        settings = solver_options.create_settings(form)
        problem_set = SingleProblemSet(data, form, 1, settings.cache_bytes)
        task = problem_set.task  # validates the labels and the smallest nu
        values = values or _create_l1_Cs(task, settings)
        validation_set = None if validation is None else _ValidationSet(validation, form.task)
        solved = _solve_values(problem_set, parameter, values, settings, validation_set)
        fits = [solved.fits[index] for index in sorted(solved.fits)]
        train_errors = [_compute_training_error(fit, data.sample_weight) for fit in fits]
    validation_errors = [error for _, error in sorted(solved.validation_errors.items())]
    result = Path(fits, train_errors, validation_errors or None, parameter, solved.failures)
    for message in result._format_failures():
        warnings.warn(message, stacklevel=2)
    return result


def _validate_nus(nus: ArrayLike) -> list[float]:
    values = [checks.validate_fraction("each of nus", nu) for nu in np.ravel(np.asarray(nus)).tolist()]
    if not values:
        raise InputError("nus is empty; pass at least one value")
    return values


def _compute_training_error(fit: Solution, weights: Floats | None) -> float:
    if fit.task == "regression":
        return math.sqrt(np.average(fit.residuals**2, weights=weights))
    is_error = fit.scores < 0 if fit.task == "one_class" else fit.zones == Zone.MISCLASSIFIED
    return float(np.average(is_error, weights=weights))


class _ValidationSet:
    """The `validation` argument of `path`."""

    def __init__(self, validation: Any, task: TaskName) -> None:
        if task == "one_class" and not isinstance(validation, tuple):
            validation = validation, None
        if not isinstance(validation, tuple | list) or len(validation) != 2:
            raise InputError("validation must be a pair (X, y)")
        self._X, self._y = validation
        self._converted: tuple[Rows, Array] | None = None

    def compute_error(self, fit: Solution) -> float:
        if self._converted is None:  # converting X needs a model, and is the same for all models of a path
            rows = fit.model.validate_rows(self._X)
            self._converted = rows, self._convert_y(fit, rows.n)
        rows, y_true = self._converted
        scores = fit.model.scorer.compute_scores(rows)[0]
        if fit.task == "one_class":
            return float(np.mean(scores < 0))
        if fit.task == "regression":
            return math.sqrt(np.mean((y_true - scores) ** 2))
        return float(np.mean((scores > 0) != y_true))

    def _convert_y(self, fit: Solution, row_count: int) -> Array:
        """Return the targets, a mask of the positive class, or an empty array for one-class."""
        if fit.task == "one_class":
            return np.empty(0)
        if fit.task == "regression":
            return validate_targets(self._y, row_count)
        classes = fit.classes
        labels = validate_labels(self._y, row_count)
        is_positive: Array = labels == classes[1]
        is_unknown = ~is_positive & (labels != classes[0])
        if is_unknown.any():
            label = labels[is_unknown].tolist()[0]
            raise InputError(f"the validation label {label!r} is not one of the classes {classes.tolist()}")
        return is_positive


class _SolvedValues(NamedTuple):
    """`fits` and `validation_errors` are keyed by the index in `Cs` or `nus`, and `failures` by the value."""

    fits: dict[int, Solution]
    validation_errors: dict[int, float]
    failures: dict[float, str]


def _solve_values(
    problem_set: SingleProblemSet,
    parameter: str,
    values: list[float],
    settings: Settings,
    validation_set: _ValidationSet | None,
) -> _SolvedValues:
    fits: dict[int, Solution] = {}
    validation_errors: dict[int, float] = {}

    def add_solution(index: int, fit: Solution) -> None:
        fits[index] = fit
        warn_unless_converged(fit.run, f"the solve at {parameter}={values[index]:g}", columns=fit.columns)
        progress.add_completed(1)
        if validation_set is not None:
            validation_errors[index] = validation_set.compute_error(fit)

    solve_all = _solve_Cs if parameter == "C" else _solve_nus
    with ProgressCounter(settings.progress, len(values), f"values of {parameter}") as progress:
        errors = solve_all(
            problem_set, values, replace(settings, progress=False, records_history=True), add_solution
        )
    if not fits:
        raise next(iter(errors.values()))
    failures = {values[index]: str(errors[index]) for index in sorted(errors)}
    return _SolvedValues(fits, validation_errors, failures)


def _solve_Cs(
    problem_set: SingleProblemSet, Cs: list[float], settings: Settings, add_solution: _SolutionCallback
) -> dict[int, InputError]:
    """Return the errors by index in `Cs`."""
    if not problem_set.form.has_C:
        raise InputError(f"{problem_set.form.model_name} has no C; pass nus instead of Cs")
    for C in Cs:
        problem_set.task.with_parameters(C=C)  # validates it
    order = np.argsort(Cs, kind="stable").tolist()
    unsolved = deque(order)
    solved_count = 0

    def add_next_solution(fit: Solution) -> None:
        nonlocal solved_count
        index = unsolved.popleft()
        add_solution(index, fit)
        solved_count += 1

    job = SingleFitJob(problem_set, sorted(Cs), settings, add_next_solution)
    try:
        run_jobs([job])
    except InputError as error:  # the remaining values of C are larger, and would fail too
        if solved_count + len(unsolved) < len(Cs):  # the callback raised it
            raise
        return dict.fromkeys(unsolved, error)
    for c in range(solved_count, len(Cs)):  # the time limit kept these from the driver
        add_next_solution(job.get_solution(c))
    return {}


def _solve_nus(
    problem_set: SingleProblemSet, nus: list[float], settings: Settings, add_solution: _SolutionCallback
) -> dict[int, InputError]:
    """Solve in descending order. With a semidefinite kernel, once a ν has no margin, no smaller ν has one."""
    errors: dict[int, InputError] = {}
    previous = None
    problem_set.prepare_data(settings.deadline)
    order = np.argsort(nus)[::-1].tolist()
    for position, index in enumerate(order):
        try:
            current = problem_set.with_form(replace(problem_set.form, nu=nus[index]))
            job = SingleFitJob(current, [current.form.C], settings)
            if previous is not None and supports_warm_start(settings):
                job.set_start(WarmStart.from_fit(previous, current.form, previous.layout.support))
            run_jobs([job])
        except InputError as error:
            if isinstance(error, NotSeparableError) and not problem_set.form.kernel.is_indefinite:
                return errors | dict.fromkeys(order[position:], error)
            errors[index] = error
        else:
            previous = SingleProblemFit(job.get_solution(0))
            add_solution(index, previous.solution)
    return errors


def _create_l1_Cs(task: Task, settings: Settings) -> list[float]:
    problem = task.build_problem(1.0)
    if not problem.l1:
        raise InputError("pass either Cs or nus to path; Cs has a default only with an L1 penalty")
    first_C = MIN_C_FACTOR * _find_min_C(problem, settings)
    return [float(C) for C in np.geomspace(first_C, L1_C_RANGE * first_C, L1_C_COUNT)]


def _find_min_C(problem: Problem, settings: Settings) -> float:
    """Return the C above which w ≠ 0. `problem` has C = 1, and an L1 term with the factor λ.

    w = 0 is optimal while some optimal β of the constant model has ‖Xᵀβ‖∞ ≤ λ. For a smooth loss that β is
    unique. For the hinge it is not if rows tie on the margin, so the formula gives only an initial estimate.
    """
    terms = problem.terms
    b = optimize_intercept(terms, terms.target)
    beta = compute_loss_slopes(terms, terms.target - b)
    if (
        terms.has_intercept and not terms.smoothing_width
    ):  # Σβ = 0 makes the estimate invariant to shifts of X
        beta -= beta.sum() * terms.cost / terms.cost.sum()
    max_correlation = float(abs(problem.linear.compute_dual_weights(beta)).max())
    if max_correlation == 0:
        raise InputError(ZERO_WEIGHTS_MESSAGE)
    C = problem.l1 / max_correlation
    return C if terms.smoothing_width else _refine_hinge_min_C(problem, b, C, settings)


def _refine_hinge_min_C(problem: Problem, b: float, C: float, settings: Settings) -> float:
    """Minimize the ratio of λ‖w‖₁ to the reduction in loss that w achieves, which is the minimum C.

    This is Dinkelbach's method (1967): solve at a larger C, set C to the ratio, and repeat.
    """
    terms = problem.terms
    constant_loss = compute_primal(terms, np.zeros(problem.n), 0.0, b)
    search_settings = Settings(settings.tol, deadline=settings.deadline)
    has_upper_bound = False
    for _ in range(MIN_C_MAX_SOLVES):
        certificate, _ = solve_problem(replace(problem, terms=terms.scale_costs(C), l2=0.0), search_settings)
        assert certificate.w is not None
        reduction = constant_loss - compute_primal(terms, certificate.products, 0.0, certificate.b)
        is_nonzero = reduction > MIN_LOSS_REDUCTION * constant_loss
        ratio = problem.l1 * float(abs(certificate.w).sum()) / reduction if is_nonzero else np.inf
        if ratio < (1 - MIN_C_TOLERANCE) * C:
            C = ratio
            has_upper_bound = True
        elif has_upper_bound or ratio < np.inf:
            return C
        else:
            C *= MIN_C_GROWTH
    if not has_upper_bound:
        raise InputError(ZERO_WEIGHTS_MESSAGE)
    return C
