"""Fold assignment for `train --folds` and `tune`, and the cross-validation of `train --folds`.

The folds equal those of scikit-learn's shuffled `KFold` and `StratifiedKFold` for the same seed, so results
can be reproduced there. Importing scikit-learn would take longer than most runs of `train`.
"""

import numpy as np

from svmsolve.cli.fit import build_solve_kwargs, fit_model
from svmsolve.cli.metrics.classification import ClassificationMetrics
from svmsolve.cli.metrics.regression import RegressionMetrics
from svmsolve.cli.metrics.report import Metrics, MetricsReport, compute_metrics
from svmsolve.cli.options import Options
from svmsolve.compute.arrays import Array, Floats, Indices
from svmsolve.errors import InputError
from svmsolve.io.messages import format_names
from svmsolve.io.preprocessing import PreparedFile
from svmsolve.results.fit_result import ClassifierFit


def assign_folds(data: PreparedFile, fold_count: int, seed: int) -> Indices:
    """Return each row's fold. Rows are shuffled, since files are often sorted by label or by time."""
    row_count = len(data.line_numbers)
    if fold_count > row_count:
        raise InputError(f"--folds {fold_count} exceeds the row count, {row_count:,}; lower --folds")
    if data.preprocessing.task != "classification":
        return assign_shuffled_folds(row_count, fold_count, seed)
    assert data.y is not None
    return assign_stratified_folds(data.y, fold_count, seed)


def assign_shuffled_folds(row_count: int, fold_count: int, seed: int) -> Indices:
    row_folds = np.empty(row_count, np.intp)
    row_folds[np.random.RandomState(seed).permutation(row_count)] = np.sort(np.arange(row_count) % fold_count)
    return row_folds


def assign_stratified_folds(labels: Array, fold_count: int, seed: int) -> Indices:
    """Distribute the classes round-robin over the folds, in order of first occurrence."""
    _, first_rows, class_indices = np.unique(labels, return_index=True, return_inverse=True)
    rows_by_class = np.argsort(first_rows[class_indices], kind="stable")
    class_ends = np.cumsum(np.bincount(class_indices)[np.argsort(first_rows)])
    class_folds = np.split(np.arange(len(labels)) % fold_count, class_ends[:-1])
    rng = np.random.RandomState(seed)
    row_folds = np.empty(len(labels), np.intp)
    row_folds[rows_by_class] = np.concatenate([rng.permutation(np.sort(folds)) for folds in class_folds])
    return row_folds


def run_cross_validation(
    data: PreparedFile, options: Options, fold_count: int, seed: int
) -> tuple[MetricsReport, bool]:
    """Return the out-of-fold metrics, and whether every fit converged. Preprocessing is refitted per fold."""
    row_folds = assign_folds(data, fold_count, seed)
    is_singleton = np.zeros(len(row_folds), bool)  # the only row of its class
    remarks = []
    if options.task == "classification":
        assert data.y is not None
        _, class_indices, class_sizes = np.unique(data.y, return_inverse=True, return_counts=True)
        if np.count_nonzero(class_sizes > 1) < 2:
            raise InputError("--folds requires two classes with two rows or more, to train each fold on both")
        is_singleton = class_sizes[class_indices] == 1
        if is_singleton.any():
            names = format_names(data.preprocessing.format_labels(data.y[is_singleton].tolist()))
            remarks.append(f"A class with one row cannot be learned while that row is held out: {names}.")
    results = []
    for fold in range(fold_count):
        try:
            results.append(_predict_fold(data, options, row_folds == fold, is_singleton))
        except InputError as error:
            raise type(error)(f"in fold {fold + 1} of {fold_count}: {error}") from None
    scores_by_fold = np.concatenate([scores for scores, _ in results])
    scores = np.empty_like(scores_by_fold)
    scores[np.argsort(row_folds, kind="stable")] = scores_by_fold

    metrics = compute_metrics(data, scores)
    assert metrics is not None
    values = _compute_fold_metrics(metrics, scores, row_folds)
    name, spec = ("MAE", ".6g") if isinstance(metrics, RegressionMetrics) else (metrics.TITLE, ".1%")
    remarks.insert(
        0, f"Over {fold_count:,} folds: {name} from {values.min():{spec}} to {values.max():{spec}}."
    )
    fields = {"folds": fold_count, "seed": seed, "by_fold": values.tolist()}
    report = MetricsReport(metrics, "cross-validated", remarks=remarks, extra_fields=fields)
    return report, all(converged for _, converged in results)


def _predict_fold(
    data: PreparedFile, options: Options, is_held_out: Array, is_singleton: Array
) -> tuple[Floats, bool]:
    """Return the scores of the held-out rows, and whether the fit on the other rows converged."""
    X = data.refit_transform(np.flatnonzero(~is_held_out))
    # A held-out singleton stays in the fit with zero weight, so that every fold has the same classes.
    train_rows = np.flatnonzero(~is_held_out | is_singleton)
    weights = (~is_held_out[train_rows]).astype(np.float64) if (is_held_out & is_singleton).any() else None
    if options.kernel == "precomputed":
        X = X[:, train_rows]
    y = None if data.y is None else data.y[train_rows]
    kwargs = build_solve_kwargs(options, data.preprocessing, y)
    kwargs.pop("probability", None)  # no metric uses probabilities
    fit = fit_model(X[train_rows], y, kwargs, weights)
    converged = fit.gap <= fit.tol if isinstance(fit, ClassifierFit) else fit.converged
    return fit.model.decision_function(X[np.flatnonzero(is_held_out)]), converged


def _compute_fold_metrics(metrics: Metrics, scores: Floats, row_folds: Indices) -> Floats:
    """Return each fold's accuracy, mean absolute error or outlier fraction."""
    if isinstance(metrics, ClassificationMetrics):
        row_values = metrics.y_pred == metrics.y_true
    elif isinstance(metrics, RegressionMetrics):
        row_values = np.abs(metrics.y_true - scores)
    else:
        row_values = scores < 0
    return np.asarray(np.bincount(row_folds, row_values) / np.bincount(row_folds))
