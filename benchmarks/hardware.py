"""svmsolve's speedup from more threads, and from a GPU over all cores of the same host."""

from functools import partial

import numpy as np
from sklearn.base import clone
from sklearn.preprocessing import scale

from benchmarks.datasets import has_dataset, load_dataset
from benchmarks.harness import Table, format_shape, format_speedup, format_time, time_best
from svmsolve import SVC, SVCCV, SVR, LinearSVC, NuSVC, NuSVR, OneClassSVM
from svmsolve.compute.cores import count_usable_cores
from svmsolve.compute.cuda.runtime import is_cuda_available

# Data set, row count, whether to keep the original labels or targets, and estimator.
THREAD_CASES = [
    ("covtype", 100_000, False, SVC(C=32, gamma=8)),
    ("a9a", None, False, SVC(gamma=0.05)),
    ("magic04", None, False, SVC(C=100, gamma=0.1)),
    ("covtype", None, False, LinearSVC(loss="hinge")),
    ("Fashion-MNIST", None, False, LinearSVC(C=0.01)),
    ("Fashion-MNIST", 15_000, True, SVC(C=10)),
    ("letter.scale", None, True, SVC(C=10)),
    ("magic04", 6000, False, SVCCV(Cs=[1, 10, 100], gammas=[0.05, 0.2])),
]
GPU_CASES = [
    ("covtype", None, False, SVC(C=32, gamma=8)),
    ("Fashion-MNIST", None, True, SVC(C=10)),
    ("covtype", 100_000, False, SVC()),
    ("a9a", None, False, SVC(gamma=0.05)),
    ("ijcnn1", None, False, SVC(C=32, gamma=2)),
    ("magic04", None, False, SVC(C=100, gamma=0.1)),
    ("casp", None, True, SVR(C=10, gamma=1)),
    ("w8a", None, False, SVC(C=8, gamma=0.05)),
    ("cod-rna_std", None, False, SVC(kernel="laplacian")),
    ("skin_nonskin", None, False, SVC()),
    ("credit_default", None, False, NuSVC(nu=0.42)),
    ("cadata", None, True, NuSVR()),
    ("smtp", None, False, OneClassSVM(nu=0.1)),
    ("ijcnn1", 20_000, False, SVCCV(Cs=[1, 10, 100], gammas=[0.5, 2])),
]
STANDARDIZED_DATASETS = ("casp", "cadata", "credit_default", "skin_nonskin", "smtp")
PREDICT_ROW_COUNT = 100_000


def _iter_cases(directory, cases):
    """Yield the first two cells, the estimator, X and y of each case whose data set is available."""
    for name, row_count, keeps_labels, estimator in cases:
        if not has_dataset(directory, name):
            continue
        standardize = name in STANDARDIZED_DATASETS
        X, y = load_dataset(directory, name, row_count=row_count, binary=not keeps_labels, dense=standardize)
        if standardize:
            X, y = scale(X), scale(y) if keeps_labels else y
        yield [f"{name}, {format_shape(X)}", f"`{estimator}`"], estimator, X, y


def run_threads_suite(directory):
    thread_counts = [2**power for power in range(count_usable_cores().bit_length())]
    table = Table("threads", ["data", "model", "1 thread", *map(str, thread_counts[1:])])
    for cells, estimator, X, y in _iter_cases(directory, THREAD_CASES):
        fits = [partial(clone(estimator).set_params(threads=count).fit, X, y) for count in thread_counts]
        serial_time, *parallel_times = (time_best(fit)[0] for fit in fits)
        speedups = [format_speedup(serial_time / parallel_time) for parallel_time in parallel_times]
        table.add_row(*cells, format_time(serial_time), *speedups)
    return [table]


def run_gpu_suite(directory):
    if not is_cuda_available():
        return []
    predict_columns = [f"predict {PREDICT_ROW_COUNT:,}: CPU", "GPU", "speedup"]
    table = Table("gpu", ["data", "model", "fit: CPU", "GPU", "speedup", *predict_columns])
    for cells, estimator, X, y in _iter_cases(directory, GPU_CASES):
        queries = X[np.arange(PREDICT_ROW_COUNT) % len(y)]
        clone(estimator).set_params(device="cuda").fit(X, y).predict(queries)  # compiles the CUDA kernels
        fit_times, predict_times = [], []
        for device in "cpu", "cuda":
            fit_time, fitted = time_best(partial(clone(estimator).set_params(device=device).fit, X, y))
            assert fitted.fit_status_ == 0
            fit_times.append(fit_time)
            predict_times.append(time_best(partial(fitted.predict, queries))[0])
        for cpu_time, gpu_time in fit_times, predict_times:
            cells += format_time(cpu_time), format_time(gpu_time), format_speedup(cpu_time / gpu_time)
        table.add_row(*cells)
    return [table]
