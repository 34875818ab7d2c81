"""Time limits, refits after rows change, and Dask input against the same fit in memory."""

import logging
import warnings

import numpy as np
from sklearn.base import clone, is_regressor

from benchmarks.datasets import load_dataset
from benchmarks.harness import Table, format_mean_speedup, format_speedup, format_time, time_once
from svmsolve import SVC, SVR, ConvergenceWarning, LinearSVC, NuSVC, OneClassSVM

TEST_ROWS = 10_000
LIMIT_FRACTIONS = (0.02, 0.1, 0.25, 0.5)  # of the time on all rows
SAMPLE_GROWTH = 1.2  # between the plain samples
PARTITION_COUNT = 8


def load_shuffled(directory, name, row_count=10**9):
    """Dense rows in random order. Sets that do not come scaled are standardized."""
    if name in ("covtype", "a9a", "ijcnn1", "letter.scale"):
        return load_dataset(directory, name, row_count=row_count, dense=True, binary=name != "letter.scale")
    X, y = load_dataset(directory, name, row_count=row_count, dense=True, binary=False)
    return (X - X.mean(axis=0)) / np.where(X.std(axis=0) > 0, X.std(axis=0), 1), y


def time_fit(estimator, X, y):
    return time_once(lambda: estimator.fit(X, y))


def warm_up(estimator, X, y):
    for row_count in 600, 6000:
        clone(estimator).set_params(warm_start=True).fit(X[:row_count], y[:row_count]).fit(
            X[9:row_count], y[9:row_count]
        )


def run_time_limit_suite(directory):
    cases = [
        ("covtype", 100_000, SVC(C=32, gamma=8)),
        ("a9a", 10**9, SVC()),
        ("casp", 10**9, SVR(C=10, gamma=1)),
        ("covtype, 7 classes", 45_000, SVC(C=10)),
    ]
    table = Table(
        "time-limit", ["data", "all rows", *(f"limit of {fraction:.0%}" for fraction in LIMIT_FRACTIONS)]
    )
    max_overrun = 0.0
    for name, row_count, estimator in cases:
        X, y = load_shuffled(directory, name, row_count)
        X, y, test_set = X[TEST_ROWS:], y[TEST_ROWS:], (X[:TEST_ROWS], y[:TEST_ROWS])
        warm_up(estimator, X, y)
        full_seconds, model = time_fit(clone(estimator), X, y)
        samples = time_samples(estimator, X, y, test_set, LIMIT_FRACTIONS[-1] / 2 * full_seconds)
        cells = []
        for limit in (fraction * full_seconds for fraction in LIMIT_FRACTIONS):
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                seconds, limited = time_fit(clone(estimator).set_params(time_limit=limit), X, y)
            max_overrun = max(max_overrun, seconds - limit)
            baseline = max(score for sample_seconds, score in samples if sample_seconds <= limit / 2)
            cells.append(f"{limited.score(*test_set):.3f} ({baseline:.3f})")
        table.add_row(
            f"{name}, {len(y):,} rows", f"{model.score(*test_set):.3f} in {format_time(full_seconds)}", *cells
        )
    table.notes.append(f"The largest overrun was {max_overrun:.2f} s.")
    return [table]


def time_samples(estimator, X, y, test_set, max_seconds):
    """The time and the held-out score of plain fits on growing samples."""
    results, size = [], 200.0
    while not results or results[-1][0] < max_seconds:
        seconds, model = time_fit(clone(estimator), X[: int(size)], y[: int(size)])
        results.append((seconds, model.score(*test_set)))
        size *= SAMPLE_GROWTH
    return results


def run_refit_suite(directory):
    cases = [
        ("a9a", 10**9, SVC()),
        ("ijcnn1", 10**9, SVC(C=32)),
        ("covtype", 30_000, SVC(C=32)),
        ("credit_default", 20_000, SVC()),
        ("letter.scale", 10**9, SVC(C=10)),
        ("magic04", 10**9, NuSVC(nu=0.35)),
        ("casp", 30_000, SVR()),
        ("cod-rna_std", 10**9, OneClassSVM(nu=0.1)),
    ]
    table = Table("refit", ["data", "model", "cold", 'refit, gamma="scale"', "refit, gamma fixed"])
    speedups = []
    for name, row_count, estimator in cases:
        X, y = load_shuffled(directory, name, row_count)
        y = y / y.std() if is_regressor(estimator) else y
        count = len(y) // 101
        warm_up(estimator, X, y)
        cold_seconds, _ = time_fit(clone(estimator), X[count:], y[count:])
        row = []
        for gamma in "scale", 1 / X.shape[1] / X[count:].var():
            model = clone(estimator).set_params(gamma=gamma, warm_start=True).fit(X[:-count], y[:-count])
            row.append(cold_seconds / time_fit(model, X[count:], y[count:])[0])
        speedups.append(row)
        table.add_row(
            f"{name}, {len(y) - count:,} rows",
            f"`{estimator}`",
            format_time(cold_seconds),
            *map(format_speedup, row),
        )
    table.notes.append(
        "Geometric means: {} and {}.".format(*map(format_mean_speedup, zip(*speedups, strict=True)))
    )
    return [table]


def run_cluster_suite(directory):
    import dask.array as da
    from distributed import Client, LocalCluster

    def to_dask(values):
        return da.from_array(values, chunks=(len(values) // PARTITION_COUNT + 1, *values.shape[1:])).persist()

    cases = [("covtype, 7 classes", 10**9, LinearSVC()), ("covtype", 200_000, SVC(C=32, gamma=8))]
    table = Table(
        "cluster", ["data", "model", "in memory", "Dask", "passes", "gap", "objective, relative to memory"]
    )
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.ERROR}
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster, Client(cluster):
        for name, row_count, estimator in cases:
            X, y = load_shuffled(directory, name, row_count)
            with warnings.catch_warnings(action="ignore"):  # about the size of the graph
                clone(estimator).fit(to_dask(X[:6000]), to_dask(y[:6000]))
                lazy_X, lazy_y = to_dask(X), to_dask(y)
                lazy_X.sum().compute()
            seconds, expected = time_fit(clone(estimator), X, y)
            lazy_seconds, model = time_fit(clone(estimator), lazy_X, lazy_y)
            ratio = sum(fit.primal for fit in model.solutions_) / sum(
                fit.primal for fit in expected.solutions_
            )
            times = map(format_time, (seconds, lazy_seconds))
            cells = model.solutions_[0].passes, f"{model.gap_:.0e}", f"{ratio - 1:+.0e}"
            table.add_row(f"{name}, {len(y):,} rows", f"`{estimator}`", *times, *cells)
    return [table]
