"""`SVC.predict` on 1, 100 and 10,000 rows, against the fastest of scikit-learn's SVC and intelex's."""

from functools import partial
from typing import NamedTuple

import numpy as np
from sklearn.datasets import make_blobs
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import scale
from sklearn.svm import SVC
from sklearnex.svm import SVC as IntelSVC

import svmsolve
from benchmarks.baselines import pad_support_vectors
from benchmarks.datasets import BUNDLED_DATASETS, has_dataset, load_bundled, load_dataset
from benchmarks.harness import (
    BASELINE_CACHE_MEGABYTES,
    Table,
    format_mean_speedup,
    format_speedup,
    format_time,
    time_once,
)

BATCH_SIZES = 1, 100, 10_000
REPEAT_SECONDS = 0.04  # most calls take microseconds, and there are hundreds of them to time
SINGLE_RUN_SECONDS = 0.3
MIN_REPEATS = 3
INTEL_MAX_CLASSES = (
    50  # with 100 or 150 it is the slower baseline at every batch size, and takes seconds to fit
)
TRIAL_ROW_COUNT = 500  # for estimating a baseline's time on the largest batch
MAX_ESTIMATED_SECONDS = 0.5  # a baseline with a longer estimate is timed only if its estimate is the lowest


class Case(NamedTuple):
    dataset: str
    train_row_count: int | None  # None for all rows
    kernels: tuple[str, ...] = ("linear", "rbf")
    class_count: int | None = None  # if set, the labels are merged into this many classes


ALL_KERNELS = "linear", "rbf", "precomputed"
CASES = [
    Case("iris", 50),
    Case("breast cancer", None, ALL_KERNELS),
    Case("digits", None, ALL_KERNELS),
    Case("ijcnn1", 5000),
    Case("letter.scale", 3000),
    Case("150 blobs", None, ALL_KERNELS),
    Case("srbct", None),
    Case("srbct", None, ("rbf",), class_count=2),
    Case("usps", 2000),
    Case("usps", 3000, ("rbf",), class_count=3),
    Case("madelon", 1500, ("rbf",)),
    Case("isolet1", None),
    Case("reuters", 1000),
    Case("20news_tfidf", 600),
    Case("sector.scale", 400),
]


def _load_case(directory, case):
    """Return the training rows, their labels, and the query rows, repeated as needed. None if missing."""
    if case.dataset in BUNDLED_DATASETS:
        X, y = load_bundled(case.dataset)
        X = scale(X)
    elif case.dataset == "150 blobs":
        X, y = make_blobs(1500, 32, centers=150, cluster_std=6, random_state=0)
        X = scale(X)
    elif has_dataset(directory, case.dataset):
        X, y = load_dataset(directory, case.dataset, binary=False)
    else:
        return None
    if case.class_count:
        y = np.unique(y, return_inverse=True)[1] % case.class_count
    order = np.random.default_rng(0).permutation(len(y))
    train_indices = order[: case.train_row_count]
    return X[train_indices], y[train_indices], X[np.resize(order[::-1], max(BATCH_SIZES))]


def _time_predict(predict, queries):
    """The minimum time of repeated calls."""
    call = partial(predict, queries)
    times = [time_once(call)[0]]
    while min(times) < SINGLE_RUN_SECONDS and (len(times) < MIN_REPEATS or sum(times) < REPEAT_SECONDS):
        times.append(time_once(call)[0])
    return min(times)


def _fit_baselines(kernel, X, y, queries):
    """Return each baseline's `predict`, with `queries` in its dtype. scikit-learn's SVC has only float64."""
    variants = [(SVC, np.float64)]
    # intelex falls back to scikit-learn for a precomputed kernel.
    if kernel != "precomputed" and len(np.unique(y)) <= INTEL_MAX_CLASSES:
        variants += [(IntelSVC, np.float64), (IntelSVC, np.float32)]
    baselines = []
    for cls, dtype in variants:
        model = cls(kernel=kernel, cache_size=BASELINE_CACHE_MEGABYTES).fit(X.astype(dtype), y)
        pad_support_vectors(model, X.shape[1])
        baselines.append((model.predict, queries.astype(dtype, copy=False)))
    return baselines


def _select_baselines(baselines, batch_size):
    """Drop the baselines whose estimated time on `batch_size` rows is too long."""
    if batch_size <= TRIAL_ROW_COUNT:
        return baselines
    estimates = []
    for predict, queries in baselines:
        overhead = time_once(partial(predict, queries[:1]))[0]
        trial_time = time_once(partial(predict, queries[:TRIAL_ROW_COUNT]))[0]
        estimates.append(overhead + (trial_time - overhead) * batch_size / TRIAL_ROW_COUNT)
    limit = max(MAX_ESTIMATED_SECONDS, min(estimates))
    return [baseline for baseline, estimate in zip(baselines, estimates, strict=True) if estimate <= limit]


def _time_batches(kernel, X, y, queries):
    """Yield each batch size, svmsolve's time, and the fastest baseline's."""
    if kernel == "precomputed":
        queries = rbf_kernel(queries, X)
        X = rbf_kernel(X)
    model = svmsolve.SVC(kernel=kernel).fit(X, y)
    baselines = _fit_baselines(kernel, X, y, queries)
    for batch_size in BATCH_SIZES:
        model.predict(queries[: min(batch_size, TRIAL_ROW_COUNT)])  # JIT warm-up
        predict_time = _time_predict(model.predict, queries[:batch_size])
        selected = _select_baselines(baselines, batch_size)
        baseline_time = min(_time_predict(predict, rows[:batch_size]) for predict, rows in selected)
        yield batch_size, predict_time, baseline_time


def run_suite(directory):
    table = Table("predict", ["data", "rows", "classes", "kernel", "1 row", "100 rows", "10,000 rows"])
    speedups = {batch_size: [] for batch_size in BATCH_SIZES}
    for case in CASES:
        if (dataset := _load_case(directory, case)) is None:
            continue
        X, y, queries = dataset
        for kernel in case.kernels:
            cells = []
            for batch_size, predict_time, baseline_time in _time_batches(kernel, X, y, queries):
                speedup = baseline_time / predict_time
                speedups[batch_size].append(speedup)
                cells.append(f"{format_time(predict_time)}, {format_speedup(speedup)}")
            table.add_row(case.dataset, f"{len(y):,}", len(np.unique(y)), kernel, *cells)
    means = ", ".join(map(format_mean_speedup, speedups.values()))
    minimums = ", ".join(format_speedup(min(ratios)) for ratios in speedups.values())
    table.notes.append(
        f"Each cell has svmsolve's time and its lead on the fastest peer. Geometric means: {means}. "
        f"Least: {minimums}."
    )
    return [table]
