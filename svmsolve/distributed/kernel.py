"""Kernel models on Dask. The client holds an active set of rows, and solves it as data in memory.

Each pass scores the other rows on their workers, and adds those near or inside the margin. The first passes
score growing samples, so that most rows are first scored by a good model. The other rows have β = 0, so the
active set's certificate plus their loss is the certificate on all rows (tasks/subset_fit.py).

The client also holds each row's label, weight and scores, so a worker keeps nothing between passes.
results/decisions.py defines *tables*.
"""

import math
from collections.abc import Generator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from distributed.system import MEMORY_LIMIT

from svmsolve.certificate.objectives import ObjectiveBounds
from svmsolve.compute.arrays import Array, Floats, Indices
from svmsolve.compute.matrix.rows import Rows
from svmsolve.compute.matrix.sampling import sample_rows
from svmsolve.distributed.partitions import Partition, encode_partition_labels
from svmsolve.distributed.passes import PassRunner
from svmsolve.distributed.problem_setup import ClassOptions
from svmsolve.engine.aggregation.reduction import sample_block, stack_rows
from svmsolve.engine.driver import Evaluation
from svmsolve.engine.warm_start import supports_warm_start
from svmsolve.errors import InputError, TooLargeError
from svmsolve.problem.kernels import compute_moments, convert_variance_to_gamma
from svmsolve.problem.spec import ProblemOptions, TaskName
from svmsolve.results.decisions import Scheme, get_positive_table
from svmsolve.results.fit_result import FitResult, SingleProblemFit
from svmsolve.results.model import Model
from svmsolve.results.scorers import KernelScorer
from svmsolve.solvers.protocol import Settings
from svmsolve.tasks.assembly import build_kernel_scorer, build_support_layout
from svmsolve.tasks.datasets import AnyDataset, ClassDataset, NumericDataset
from svmsolve.tasks.fit import solve_classifier, solve_single_problem
from svmsolve.tasks.labels import encode_labels
from svmsolve.tasks.multiclass import ClassProblemSet
from svmsolve.tasks.regression import compute_target_scale
from svmsolve.tasks.subset_fit import SubsetFit, compute_product_table
from svmsolve.tasks.time_limit import SAMPLE_TOL
from svmsolve.tasks.warm_start import MAX_ROW_GROWTH, WarmStart

FIRST_SAMPLE_ROWS = 4000
NEAR_MARGIN_DISTANCE = 0.2  # in units of the scores; a row this close to having a loss joins the active set
ROW_COPIES = 4  # of the active set on the client: as received, merged, for the solver, and in the model
NUMBERS_PER_CELL = 8  # on the client, for each row and each of its problems


class _PartitionSummary(NamedTuple):
    y: Array  # the targets, or each row's index in `classes`
    classes: Array
    weights: Floats
    moments: tuple[float, float]  # of the entries of X
    entry_count: int
    sample_indices: Indices
    sample: Rows


class _PartitionedRows(Rows):
    """The shape of all rows. `take` fetches some of them, in one pass."""

    def __init__(self, runner: PassRunner, is_sparse: bool, entry_count: int) -> None:
        self._runner = runner
        self._offsets = np.cumsum([0, *runner.partition_sizes])
        self.n = int(self._offsets[-1])
        self.d = runner.data.feature_count
        self.is_sparse = is_sparse
        self.entry_count = entry_count

    def split_indices(self, indices: Indices) -> list[tuple[slice, Indices]]:
        """For each partition: its part of the ascending `indices`, and those rows' numbers within it."""
        starts = np.searchsorted(indices, self._offsets)
        parts = map(slice, starts[:-1], starts[1:])
        return [(part, indices[part] - offset) for part, offset in zip(parts, self._offsets, strict=False)]

    def take(self, index: Indices) -> Rows:
        """Fetch the rows in `index`, which must be ascending."""
        functions = [partial(_take_rows, local) for _, local in self.split_indices(index)]
        return stack_rows(self._runner.run_pass(functions))


class KernelPassSolver:
    def __init__(
        self, runner: PassRunner, problem_options: ProblemOptions, options: ClassOptions, settings: Settings
    ) -> None:
        self._runner = runner
        self._settings = settings
        task = problem_options.validated_task
        by_partition = runner.run_first_pass(partial(_summarize_partition, task, len(runner.data)))
        summaries = list(by_partition.values())
        offsets = np.cumsum([0, *runner.partition_sizes])
        self._active = np.concatenate(
            [offsets[index] + each.sample_indices for index, each in by_partition.items()]
        )
        if not len(self._active):
            raise InputError("every sample_weight is zero; at least one must be positive")
        self._active_rows = stack_rows([summary.sample for summary in summaries])
        self._rows = _PartitionedRows(
            runner, self._active_rows.is_sparse, sum(each.entry_count for each in summaries)
        )
        self._data, self._scheme = self._create_dataset(summaries, task, options)
        if problem_options.gamma in ("scale", None):
            gamma = convert_variance_to_gamma(_merge_variances(summaries), self._rows.d)
            problem_options = replace(problem_options, gamma=gamma)
        self._form = problem_options.build_spec(self._active_rows, None, check_all_entries=False)

    def _create_dataset(
        self, summaries: list[_PartitionSummary], task: TaskName, options: ClassOptions
    ) -> tuple[AnyDataset, Scheme]:
        weights = np.concatenate([summary.weights for summary in summaries])
        columns = self._runner.data.columns
        if task == "regression":
            return NumericDataset(
                self._rows, np.concatenate([each.y for each in summaries]), weights, columns
            ), task
        classes = encode_labels(np.concatenate([summary.classes for summary in summaries]))[0]
        codes = np.concatenate(
            [np.searchsorted(classes, summary.classes)[summary.y] for summary in summaries]
        )
        return options.create_dataset(self._rows, classes, codes, weights, columns)

    @property
    def class_weights(self) -> Array:
        return np.asarray(getattr(self._data, "class_factors", ()))

    def generate_evaluations(self) -> Generator[Evaluation, Any]:
        """Yield the bounds of the worst problem after each pass over all rows."""
        n = self._rows.n
        tol = self._settings.tol / 2  # the rest is for the loss of the other rows
        self._solve_active_set(None, SAMPLE_TOL if len(self._active) < n else tol)
        self._products = np.zeros((n, self._subset.fit.layout.coef.shape[1]))
        size = float(len(self._active))
        self._require_memory(size)
        level_count = max(1, round(math.log(n / size, MAX_ROW_GROWTH)))
        for fraction in np.geomspace(size / n, 1, level_count + 1)[1:-1].tolist():
            if self._settings.remaining_seconds <= 0:
                break
            support_count = len(self._subset.fit.layout.support)
            self._add_rows(*self._score_rows(sample_rows(np.arange(n), fraction)), SAMPLE_TOL)
            growth = len(self._subset.fit.layout.support) / max(1, support_count)
            exponent = min(max(math.log(max(growth, 1)) / math.log(fraction * n / size), 0), 1)
            self._require_memory(len(self._active) / fraction**exponent)
            size = fraction * n
        previous = None
        while True:
            added_indices, added_rows = self._score_rows(np.arange(n), previous)
            self._bounds = self._compute_bounds()
            worst = max(self._bounds, key=lambda bounds: bounds.stopping_gap)
            yield Evaluation(self._subset.fit.solutions[0].solver, worst)
            if worst.stopping_gap <= self._settings.tol or (self._tol <= tol and not len(added_indices)):
                return
            previous = self._subset
            self._add_rows(added_indices, added_rows, tol)

    def _require_memory(self, active_count: float) -> None:
        row_bytes = (12 if self._rows.is_sparse else 8) * self._rows.entry_count / self._rows.n
        size = ROW_COPIES * active_count * row_bytes + NUMBERS_PER_CELL * self._products.nbytes
        if size > MEMORY_LIMIT:
            raise TooLargeError(
                f"the active set would have about {active_count:,.0f} of {self._rows.n:,} rows, which need "
                f"{size / 1e9:,.1f} GB on the client, and it has {MEMORY_LIMIT / 1e9:,.1f} GB; "
                "fit a sample, or use kernel='linear'"
            )

    def _solve_active_set(self, start: WarmStart | None, tol: float) -> None:
        subset = self._data.take_subset(self._active, self._active_rows)
        self._tol = max(tol, self._settings.tol / 2)
        # The first model ignores the deadline, and `max_iter` counts passes.
        deadline = math.inf if start is None else self._settings.deadline
        settings = replace(self._settings, tol=self._tol, max_iter=None, progress=False, deadline=deadline)
        start = start if supports_warm_start(settings) else None
        fit: FitResult
        if isinstance(subset, ClassDataset):
            fit = solve_classifier(subset, self._form, self._scheme, settings, start)
        else:
            fit = SingleProblemFit(solve_single_problem(subset, self._form, settings, start))
        self._subset = SubsetFit(fit, subset, self._active, self._data)

    def _add_rows(self, indices: Indices, rows: list[Rows], tol: float) -> None:
        """Add rows that the last pass has scored, and solve from the current solution."""
        self._require_memory(len(self._active) + len(indices))
        fit = self._subset.fit
        support = self._active[fit.layout.support]
        merged = np.concatenate([self._active, indices])
        order = np.argsort(merged)
        self._active = merged[order]
        self._active_rows = stack_rows([self._active_rows, *rows]).take(order)
        rows.clear()
        products = self._products[self._active]
        start = WarmStart(
            fit.model, np.searchsorted(self._active, support), fit.layout.coef, lambda: products
        )
        self._solve_active_set(start, tol)

    def _score_rows(
        self, indices: Indices, previous: SubsetFit[Any] | None = None
    ) -> tuple[Indices, list[Rows]]:
        """Update the products of these rows, and return the inactive ones near or inside the margin.

        With `previous`, the products of all rows are those of its model, so only the changes in β are scored.
        """
        indices = np.setdiff1d(indices, self._active, assume_unique=True)
        model = self._subset.fit.model
        offsets = np.zeros((len(indices), self._products.shape[1]))
        if previous is not None and (change := self._build_change_model(previous)) is not None:
            model, offsets = change, self._products[indices]
        labels = self._data.labels[indices]
        lower, upper = (limit - offsets for limit in self._compute_product_limits(indices))
        functions = [
            partial(_score_partition, model, local, labels[part], lower[part], upper[part])
            for part, local in self._rows.split_indices(indices)
        ]
        tables, is_added, rows = zip(*self._runner.run_pass(functions), strict=True)
        self._products[indices] = offsets + np.concatenate(tables)
        self._products[self._active] = self._subset.fit.products
        return indices[np.concatenate(is_added)], list(rows)

    def _build_change_model(self, previous: SubsetFit[Any]) -> Model | None:
        """The model of the change in β since `previous`, or None if it has no fewer vectors than β."""
        fit, subset = self._subset.fit, self._subset.subset
        change = np.zeros((len(self._active), self._products.shape[1]))
        change[fit.layout.support] = fit.layout.coef
        change[np.searchsorted(self._active, previous.indices[previous.fit.layout.support])] -= (
            previous.fit.layout.coef
        )
        changed = np.flatnonzero(change.any(axis=1))
        if len(changed) >= len(fit.layout.support):
            return None
        b = fit.model.scorer.b
        if isinstance(subset, ClassDataset):
            problem_set = ClassProblemSet(subset, self._form, self._scheme, 1, 0)
            scorer = build_kernel_scorer(
                problem_set, build_support_layout(problem_set, problem_set.to_entries(change)), b
            )
        else:
            scorer = KernelScorer.from_support(self._form.kernel, subset.rows, changed, change[changed], b)
        return replace(fit.model, scorer=scorer)

    def _compute_product_limits(self, indices: Indices) -> tuple[Floats, Floats]:
        """Tables of the range of products in which a row stays out of the active set."""
        model = self._subset.fit.model
        labels = self._data.labels[indices]
        if model.task == "regression":
            unit = compute_target_scale(self._subset.subset.labels, self._form.fit_intercept).unit
            epsilon = self._form.epsilon or 0.0
            half_width = epsilon - NEAR_MARGIN_DISTANCE * min(unit, epsilon)
            lower, upper = labels[:, None] - half_width, labels[:, None] + half_width
        else:
            is_positive = get_positive_table(model, labels)
            lower = np.where(is_positive, 1 + NEAR_MARGIN_DISTANCE, -np.inf)
            upper = np.where(is_positive, np.inf, -1 - NEAR_MARGIN_DISTANCE)
        b = model.scorer.b[model.get_problem_table(labels)]
        has_weight = self._data.weights[indices, None] > 0
        return np.where(has_weight, lower - b, -np.inf), np.where(has_weight, upper - b, np.inf)

    def _compute_bounds(self) -> list[ObjectiveBounds]:
        """The active set meets half of tol, so the other rows may add as much loss as its own gap."""
        fit = self._subset.fit
        is_solved = self._tol < self._settings.tol and all(
            run.status == "converged" for run in fit.list_runs()
        )
        objectives = (
            fit.get_values("primal"),
            fit.get_values("dual"),
            self._subset.sum_added_losses(self._products),
        )
        return [
            ObjectiveBounds(primal + loss, dual, 0.0 if is_solved and loss <= max(0, primal - dual) else 1.0)
            for primal, dual, loss in np.transpose(objectives).tolist()
        ]

    def build_fit(self) -> FitResult:
        pairs = zip(self._bounds, self._subset.fit.solutions, strict=True)
        runs = [self._runner.create_run(bounds, solution.run) for bounds, solution in pairs]
        return self._subset.extend_fit(self._products, dict(enumerate(runs)))


def _summarize_partition(task: TaskName, partition_count: int, partition: Partition) -> _PartitionSummary:
    rows, y, weights = partition.rows, partition.y, partition.weights
    classes, strata = (
        (np.empty(0), np.zeros(rows.n, np.int8))
        if task == "regression"
        else encode_partition_labels(partition)
    )
    indices = sample_block(strata, weights, FIRST_SAMPLE_ROWS / partition_count / rows.n)[0]
    moments = compute_moments(rows, weights) if weights.any() else (0.0, 0.0)
    return _PartitionSummary(
        y if task == "regression" else strata,
        classes,
        weights,
        moments,
        rows.entry_count,
        indices,
        rows.take(indices),
    )


def _merge_variances(summaries: list[_PartitionSummary]) -> float:
    weights = [summary.weights.sum() for summary in summaries]
    means, variances = np.transpose([summary.moments for summary in summaries])
    means -= means[np.argmax(weights)]  # so that equal means give exactly 0
    return float(np.average(variances + (means - np.average(means, weights=weights)) ** 2, weights=weights))


def _score_partition(
    model: Model, indices: Indices, labels: Array, lower: Floats, upper: Floats, partition: Partition
) -> tuple[Floats, Array, Rows]:
    """Return the table of products, and the mask and the values of the rows with one outside its limits."""
    table = compute_product_table(model, partition.rows, indices, labels)
    is_added = ((table < lower) | (table > upper)).any(axis=1)
    return table, is_added, partition.rows.take(indices[is_added])


def _take_rows(indices: Indices, partition: Partition) -> Rows:
    return partition.rows.take(indices)
