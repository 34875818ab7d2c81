"""Estimator fit times against scikit-learn's and intelex's, each with its default stopping criterion."""

import warnings
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
import sklearn.svm
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import StandardScaler
from sklearnex.svm import SVC as IntelSVC

import svmsolve
from benchmarks.baselines import SCIKIT_LEARN, compare_with_fastest, time_baselines
from benchmarks.datasets import has_dataset, load_dataset, load_scaled, make_embeddings
from benchmarks.harness import (
    BASELINE_CACHE_MEGABYTES,
    Table,
    format_mean_speedup,
    format_options,
    format_shape,
    format_speedup,
    format_time,
    time_best,
)

# Data set, row count and kernels. The batch solver was tuned on the first list only.
TUNED_SVC_CASES = [
    ("iris", None, "linear rbf"),
    ("breast cancer", None, "linear rbf precomputed"),
    ("digits", None, "linear rbf"),
    ("isolet1", None, "linear rbf"),
    ("heart_scale", 50, "linear rbf"),
    ("150 classes", None, "rbf"),
    ("splice_scale", None, "linear rbf"),
    ("credit_default", 5000, "linear rbf"),
    ("20news_counts", 2000, "linear"),
    ("usps", 1500, "precomputed"),
]
HELD_OUT_SVC_CASES = [
    ("wine", None, "linear rbf precomputed"),
    ("srbct", None, "linear rbf"),
    ("letter.scale", 5000, "linear rbf"),
    ("pendigits", 3000, "linear rbf"),
    ("german.numer", None, "linear rbf"),
    ("svmguide1", None, "rbf precomputed"),
    ("madelon", 200, "linear rbf"),
    ("60 classes", None, "linear"),
    ("polarity_counts", None, "linear rbf"),
]

# Row count, feature count, class count, and whether the rows have unit norm.
LINEAR_EMBEDDING_CASES = [
    (384, 768, 10, True),
    (3000, 768, 2, True),
    (3000, 768, 20, False),
    (8000, 768, 100, True),
    (20_000, 768, 10, False),
    (38_400, 384, 50, True),
    (76_800, 768, 2, True),
    (2048, 4096, 20, True),
    (6000, 4096, 2, False),
    (10_000, 2048, 5, False),
]
RBF_EMBEDDING_CASES = [
    (8000, 1024, 2, True),
    (20_000, 768, 2, True),
    (6000, 4096, 2, False),
    (10_000, 768, 10, True),
]

SUMMARY_MIN_ROWS = 4000  # smaller `MODEL_CASES` are excluded from the mean speedup
REGRESSION_DATASETS = [
    "abalone",
    "cpusmall",
    "vader_movie",
    "cadata",
    "casp",
    "tecator",
    "mpg",
    "concrete",
    "space_ga",
]


class ModelCase(NamedTuple):
    class_name: str
    dataset: str
    options: dict


MODEL_CASES = {
    "svr": [ModelCase("SVR", name, {"C": C}) for name in REGRESSION_DATASETS for C in (1, 10)],
    "linear-svr": [ModelCase("LinearSVR", name, {"epsilon": 0.1}) for name in REGRESSION_DATASETS],
    "one-class": [
        *(ModelCase("OneClassSVM", "mammography", {"nu": nu}) for nu in (0.01, 0.1, 0.5)),
        *(ModelCase("OneClassSVM", "smtp", {"nu": nu}) for nu in (0.01, 0.1)),
        *(
            ModelCase("OneClassSVM", name, {"nu": nu})
            for name in ("cardio", "internet_ads")
            for nu in (0.1, 0.5)
        ),
    ],
    "nu": [
        *(ModelCase("NuSVR", name, {"nu": 0.5}) for name in REGRESSION_DATASETS),
        *(ModelCase("NuSVR", name, {"nu": 0.1}) for name in ("cpusmall", "cadata")),
        ModelCase("NuSVC", "spambase", {"nu": 0.2}),
        ModelCase("NuSVC", "usps", {"nu": 0.1}),
        ModelCase("NuSVC", "magic04", {"nu": 0.5}),
        ModelCase("NuSVC", "credit_default", {"nu": 0.4}),
        ModelCase("NuSVC", "heart_scale", {"nu": 0.5}),
        ModelCase("NuSVC", "german.numer", {"nu": 0.5}),
    ],
}


def _compare_svc(table_name, directory, cases):
    columns = ["data", "rows × features", "classes", "kernel", "svmsolve", "gap", "fastest peer", "lead"]
    table = Table(table_name, columns)
    for name, row_count, kernels in cases:
        if (dataset := load_scaled(directory, name, row_count)) is None:
            continue
        X, y = dataset
        for kernel in kernels.split():
            inputs = rbf_kernel(X) if kernel == "precomputed" else X
            model = svmsolve.SVC(kernel=kernel)
            cells = compare_with_fastest(table, model, inputs, y, kernel=kernel)
            table.add_row(name, format_shape(X), len(model.classes_), kernel, *cells)
    return table.with_summary()


def run_svc_suite(directory):
    """`SVC` on small and medium data sets."""
    return [
        _compare_svc("everyday-tuned", directory, TUNED_SVC_CASES),
        _compare_svc("everyday-held-out", directory, HELD_OUT_SVC_CASES),
    ]


def _compare_on_embeddings(table_name, cases, make_estimator, make_baseline):
    table = Table(table_name, ["rows × features", "classes", "length 1", "svmsolve", "peer", "lead"])
    for row_count, feature_count, class_count, unit_norm in cases:
        X, y = make_embeddings(row_count, feature_count, class_count, unit_norm=unit_norm)
        if not table.rows:
            make_estimator().fit(X, y)  # JIT warm-up
        fit_time, model = time_best(partial(make_estimator().fit, X, y))
        with warnings.catch_warnings(action="ignore"):
            baseline_time, _ = time_best(partial(make_baseline().fit, X, y))
        table.add_row(
            format_shape(X),
            class_count,
            "yes" if unit_norm else "no",
            format_time(fit_time, model.gap_),
            format_time(baseline_time),
            table.record_speedup(baseline_time / fit_time),
        )
    return table.with_summary()


def run_embeddings_suite(directory):
    """Wide dense float32 rows. scikit-learn's SVC is omitted: intelex is far faster on all these cases."""
    intel_svc = partial(IntelSVC, cache_size=BASELINE_CACHE_MEGABYTES)
    linear_pair = [partial(cls, kernel="linear") for cls in (svmsolve.SVC, intel_svc)]
    rbf_pair = [partial(cls, C=10) for cls in (svmsolve.SVC, intel_svc)]
    return [
        _compare_on_embeddings(
            "embeddings-ovr", LINEAR_EMBEDDING_CASES, svmsolve.LinearSVC, sklearn.svm.LinearSVC
        ),
        _compare_on_embeddings("embeddings-ovo", LINEAR_EMBEDDING_CASES, *linear_pair),
        _compare_on_embeddings("embeddings-rbf", RBF_EMBEDDING_CASES, *rbf_pair),
    ]


def _load_model_case(directory, case):
    """Dense features and regression targets are standardized."""
    X, y = load_dataset(directory, case.dataset, binary=case.class_name == "NuSVC")
    X = X if sp.issparse(X) else StandardScaler().fit_transform(X)
    return X, (y - y.mean()) / y.std() if case.class_name.endswith("SVR") else y


def _time_at_baseline_accuracy(options, X, y):
    """Return svmsolve's fit time with tol set to scikit-learn's suboptimality, and that tol."""
    baseline = sklearn.svm.LinearSVR(**options).fit(X, y)
    slack = np.maximum(abs(y - baseline.predict(X)) - baseline.epsilon, 0)
    objective = (baseline.coef_ @ baseline.coef_ + baseline.intercept_[0] ** 2) / 2 + baseline.C * slack.sum()
    optimum = svmsolve.LinearSVR(intercept_scaling=1, tol=1e-9, **options).fit(X, y).solutions_[0].primal
    tol = max(objective / optimum - 1, 1e-9)
    return time_best(partial(svmsolve.LinearSVR(tol=tol, **options).fit, X, y))[0], tol


def _compare_models(table_name, directory, cases):
    is_linear = cases[0].class_name == "LinearSVR"  # intelex has no LinearSVR
    extra_column = "svmsolve, to its accuracy" if is_linear else "intelex"
    columns = ["model", "data", "rows", "options", "svmsolve", "scikit-learn", extra_column, "lead"]
    table = Table(table_name, columns)
    for case in cases:
        if not has_dataset(directory, case.dataset):
            continue
        X, y = _load_model_case(directory, case)
        estimator = getattr(svmsolve, case.class_name)(**case.options)
        estimator.fit(X, y)  # JIT warm-up
        fit_time, _ = time_best(partial(estimator.fit, X, y))
        baseline_times = time_baselines(case.class_name, X, y, **case.options)
        speedup = min(baseline_times.values()) / fit_time
        if len(y) >= SUMMARY_MIN_ROWS:
            table.speedups.append(speedup)
        sklearn_time = baseline_times.pop(SCIKIT_LEARN, None)
        if is_linear:
            extra_cell = format_time(*_time_at_baseline_accuracy(case.options, X, y))
        else:  # intelex, on the faster of float64 and float32
            extra_cell = format_time(min(baseline_times.values())) if baseline_times else ""
        table.add_row(
            case.class_name,
            case.dataset,
            f"{len(y):,}",
            format_options(case.options),
            format_time(fit_time, estimator.gap_),
            format_time(sklearn_time) if sklearn_time else "",
            extra_cell,
            format_speedup(speedup),
        )
    if table.speedups:
        table.notes.append(
            f"From {SUMMARY_MIN_ROWS:,} rows, the geometric mean lead is "
            f"{format_mean_speedup(table.speedups)}, and the least {format_speedup(min(table.speedups))}."
        )
    return table


def run_models_suite(directory):
    """Regression, one-class and ν models."""
    return [_compare_models(name, directory, cases) for name, cases in MODEL_CASES.items()]
