"""Kernel problems against scikit-learn's SVC and intelex's, each with its default stopping criterion."""

from functools import partial

import numpy as np
from sklearn.svm import SVC
from sklearnex.svm import SVC as IntelSVC

import svmsolve
from benchmarks.baselines import pad_support_vectors
from benchmarks.datasets import has_dataset, load_dataset
from benchmarks.harness import (
    BASELINE_CACHE_MEGABYTES,
    Table,
    format_mean_speedup,
    format_options,
    format_speedup,
    format_time,
    time_best,
)

PREDICT_ROW_COUNT = 5000
# Data set, row count and options.
MAIN_CASES = [
    ("a9a", None, {"C": 1, "gamma": 0.05}),
    ("w8a", None, {"C": 8, "gamma": 0.05}),
    ("ijcnn1", None, {"C": 32, "gamma": 2}),
    ("cod-rna_std", None, {"C": 1, "gamma": 0.125}),
    ("magic04", None, {"C": 100, "gamma": 0.1}),
    ("usps", None, {"C": 10, "gamma": 0.008}),
    ("Fashion-MNIST", 20_000, {"C": 10, "gamma": 0.01}),
    ("covtype", 50_000, {"C": 32, "gamma": 8}),
]
EXTENDED_CASES = [
    ("ijcnn1", 20_000, {"kernel": "poly", "coef0": 1.0}),
    ("a9a", 10_000, {"kernel": "sigmoid", "gamma": 0.01}),
    ("20news_tfidf", 5000, {"gamma": 1}),
    ("reuters", None, {"gamma": 1}),
    ("cod-rna_std", 15_000, {"C": 1000, "gamma": 0.125}),
    ("skin_nonskin", 50_000, {}),
    ("madelon", None, {}),
    ("svmguide1", None, {}),
    ("german.numer", None, {}),
    ("usps", 600, {}),
    ("splice_scale", 300, {}),
    ("heart_scale", 100, {}),
]


def _time_baseline(cls, X, y, options):
    return time_best(partial(cls(cache_size=BASELINE_CACHE_MEGABYTES, **options).fit, X, y))


def _compute_gap(baseline, X, y):
    pad_support_vectors(baseline, X.shape[1])
    return svmsolve.audit(baseline, X, y).gap


def _compare_solvers(table_name, directory, cases, dense):
    """With `dense`, the data is converted to dense arrays, and prediction is timed too."""
    speedup_columns = ["lead on SVC", "on intelex"]
    table = Table(
        table_name, ["data", "options", "svmsolve", "SVC", "intelex", "intelex, float32", *speedup_columns]
    )
    predict_table = Table(f"{table_name}-predict", ["data", "svmsolve", "SVC", "intelex", *speedup_columns])
    svc_speedups = []
    for name, row_count, options in cases:
        if not has_dataset(directory, name):
            continue
        label = f"{name}, {row_count:,} rows" if row_count else name
        X, y = load_dataset(directory, name, row_count=row_count, dense=dense)
        solve_time, fit = time_best(partial(svmsolve.solve, X, y, **{"kernel": "rbf"} | options))
        svc_time, svc_model = _time_baseline(SVC, X, y, options)
        intel_time, intel_model = _time_baseline(IntelSVC, X, y, options)
        float32_time, _ = _time_baseline(IntelSVC, X.astype(np.float32), y, options)
        svc_speedups.append(svc_time / solve_time)
        table.add_row(
            label,
            format_options(options),
            format_time(solve_time, fit.gap),
            format_time(svc_time, _compute_gap(svc_model, X, y)),
            format_time(intel_time, _compute_gap(intel_model, X, y)),
            format_time(float32_time),
            format_speedup(svc_speedups[-1]),
            table.record_speedup(min(intel_time, float32_time) / solve_time),
        )
        if dense:
            queries = X[:PREDICT_ROW_COUNT]
            times = [time_best(partial(model.predict, queries))[0] for model in (fit, svc_model, intel_model)]
            speedups = [format_speedup(baseline_time / times[0]) for baseline_time in times[1:]]
            predict_table.add_row(label, *map(format_time, times), *speedups)
    if svc_speedups:
        svc_mean, intel_mean = format_mean_speedup(svc_speedups), format_mean_speedup(table.speedups)
        table.notes.append(f"Geometric mean lead {svc_mean} on SVC, and {intel_mean} on intelex.")
    return [table, predict_table] if dense else [table]


def run_main_suite(directory):
    return _compare_solvers("kernel", directory, MAIN_CASES, dense=True)


def run_extended_suite(directory):
    return _compare_solvers("kernel-further", directory, EXTENDED_CASES, dense=False)
