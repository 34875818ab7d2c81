"""Time and peak extra memory as the row count grows."""

import sys
import tracemalloc
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import svmsolve
from benchmarks.datasets import has_dataset, load_dataset
from benchmarks.harness import Table, format_time, get_peak_memory, time_best

RBF_OPTIONS = {"kernel": "rbf", "C": 32, "gamma": 8}
CASES = [
    (58_101, np.float64, {}),
    (581_012, np.float64, {}),
    (581_012, np.float32, {}),
    (20_000, np.float64, RBF_OPTIONS),
    (200_000, np.float64, RBF_OPTIONS),
]


def run_scaling_suite(directory):
    table = Table("scaling", ["covtype rows", "type", "kernel", "time", "gap", "X", "peak beside X"])
    for row_count, dtype, options in CASES if has_dataset(directory, "covtype") else []:
        X, y = load_dataset(directory, "covtype", row_count=row_count)
        call = partial(svmsolve.solve, X := X.astype(dtype), y, **options)
        # tracemalloc slows a short solve, which is timed again without it. A long one is barely affected.
        tracemalloc.start()
        fit = call()
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        solve_time = fit.seconds if options and row_count > 100_000 else time_best(call)[0]
        sizes = (f"{size / 1e6:.0f} MB" for size in (X.nbytes, peak_bytes))
        table.add_row(
            f"{row_count:,}", X.dtype, fit.form.kernel.name, format_time(solve_time), f"{fit.gap:.0e}", *sizes
        )
    return [table]


def _solve_from_files(X_path, y_path):
    X, y = np.load(X_path), np.load(y_path)
    fit = svmsolve.solve(X, y, **RBF_OPTIONS)
    return fit.seconds, fit.gap, fit.n_support, get_peak_memory()


def run_covtype_suite(directory):
    """All of covtype with the RBF kernel, in a new process whose peak resident memory Linux reports."""
    table = Table("covtype", ["rows", "time", "gap", "support vectors", "X", "peak of the process"])
    if has_dataset(directory, "covtype") and sys.platform == "linux":
        X, y = load_dataset(directory, "covtype")
        with TemporaryDirectory() as temporary_directory, get_context("spawn").Pool(1) as pool:
            paths = Path(temporary_directory, "X.npy"), Path(temporary_directory, "y.npy")
            np.save(paths[0], X)
            np.save(paths[1], y)
            solve_time, gap, support_count, peak_bytes = pool.apply(_solve_from_files, paths)
        sizes = (f"{size / 1e6:,.0f} MB" for size in (X.nbytes, peak_bytes))
        table.add_row(f"{len(y):,}", format_time(solve_time), f"{gap:.0e}", f"{support_count:,}", *sizes)
    return [table]
