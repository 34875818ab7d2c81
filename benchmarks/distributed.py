"""A linear SVM on Parquet files that are larger than the memory of its two Dask workers."""

import json
import logging
import subprocess
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import Table, format_time, get_peak_memory

ROW_COUNTS = (2_000_000, 20_000_000)
FEATURES = [f"x{k}" for k in range(50)]
ROWS_PER_FILE = 250_000  # 50 MB
WORKER_COUNT, WORKER_MEMORY = 2, "1.5GB"
NOISE = 0.5  # the true score has variance 1, so about 15% of the labels are flipped
C = 1.0


def write_files(directory, row_count):
    """Correlated Gaussian features, and labels from a noisy linear rule."""
    d, rng = len(FEATURES), np.random.default_rng(0)
    mixing = (np.eye(d) + rng.normal(size=(d, d)) / (2 * np.sqrt(d))).astype(np.float32)
    w = rng.normal(size=d)
    w /= np.linalg.norm(mixing @ w)
    for file_index in range(row_count // ROWS_PER_FILE):
        X = rng.standard_normal((ROWS_PER_FILE, d), np.float32) @ mixing
        frame = pd.DataFrame(X, columns=FEATURES)
        frame["label"] = (X @ w + 0.2 + NOISE * rng.normal(size=ROWS_PER_FILE) > 0).astype(np.int8)
        frame.to_parquet(directory / f"part-{file_index:04}.parquet", compression=None, use_dictionary=False)


def read_file(path):
    frame = pd.read_parquet(path)
    return np.ascontiguousarray(frame[FEATURES].to_numpy()), frame["label"].to_numpy()


def solve_on_cluster(directory):
    import dask.dataframe as dd
    from distributed import Client, LocalCluster

    import svmsolve

    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.ERROR}
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}  # its health page, on any free port
    cluster = LocalCluster(
        n_workers=WORKER_COUNT, threads_per_worker=1, memory_limit=WORKER_MEMORY, **options
    )
    with cluster, Client(cluster):
        frame = dd.read_parquet(directory)
        # Warm-up, not timed: every process imports and compiles.
        warm_up_frame = frame.partitions[: 2 * WORKER_COUNT]
        svmsolve.solve(warm_up_frame[FEATURES], warm_up_frame["label"], C, progress=False)
        start = time.perf_counter()
        fit = svmsolve.solve(frame[FEATURES], frame["label"], C, progress=False)
        elapsed = time.perf_counter() - start
    statistics = {name: getattr(fit, name) for name in ("passes", "bytes_received", "gap", "primal")}
    return statistics | {"seconds": elapsed, "peak": get_peak_memory()}


def run_sgd_baselines(paths, row_count, time_limit):
    """For two learning rate schedules, return `partial_fit`'s objective and pass count after `time_limit`."""
    from sklearn.linear_model import SGDClassifier

    # The default learning rate, 1/(alpha t), is far too large here. A small averaged one is much better.
    options = {"learning_rate": "constant", "eta0": 1e-3, "average": True}
    results = []
    for step_options in ({}, options):
        model = SGDClassifier(loss="hinge", alpha=1 / (C * row_count), random_state=0, **step_options)
        deadline, read_count = time.perf_counter() + time_limit, 0
        for path in cycle(paths):
            X, y = read_file(path)
            model.partial_fit(X.astype(np.float64), y, classes=[0, 1])
            read_count += 1
            if time.perf_counter() >= deadline:
                break
        results.append(
            (compute_objective(paths, model.coef_[0], model.intercept_[0]), read_count / len(paths))
        )
    return results


def compute_objective(paths, w, b):
    loss = sum(np.maximum(0, 1 - (2.0 * y - 1) * (X @ w + b)).sum() for X, y in map(read_file, paths))
    return w @ w / 2 + C * loss


def run_suite(data_directory, row_counts=ROW_COUNTS):
    columns = ["rows", "passes", "sent to client", "client peak", "time", "gap", "objective"]
    table = Table("distributed", [*columns, "SGD, default step", "SGD, averaged"])
    for row_count in row_counts:
        with tempfile.TemporaryDirectory() as directory:
            write_files(Path(directory), row_count)
            # Use a new process, so that its peak memory covers only this solve.
            command = [sys.executable, "-m", "benchmarks.distributed", directory]
            root = Path(__file__).parents[1]
            output = subprocess.run(command, cwd=root, check=True, stdout=subprocess.PIPE, text=True).stdout
            fit = json.loads(output.splitlines()[-1])
            baseline_results = run_sgd_baselines(sorted(Path(directory).iterdir()), row_count, fit["seconds"])
        table.add_row(
            f"{row_count:,}",
            fit["passes"],
            f"{fit['bytes_received'] / 1e6:,.0f} MB",
            f"{fit['peak'] / 1e6:,.0f} MB",
            format_time(fit["seconds"]),
            f"{fit['gap']:.1e}",
            f"{fit['primal']:,.1f}",
            *(
                f"{objective:,.1f} ({objective / fit['primal'] - 1:+.1e}, {pass_count:.1f} passes)"
                for objective, pass_count in baseline_results
            ),
        )
    table.notes.append(
        f"Synthetic data: {len(FEATURES)} float32 features in Parquet files of {ROWS_PER_FILE:,} rows, "
        f"C={C:g}. {WORKER_COUNT} worker processes have one thread and {WORKER_MEMORY} each, and the "
        "client's peak includes the scheduler. The SGD columns give the objective that scikit-learn's "
        "`SGDClassifier.partial_fit` reaches in the same time, in one process that reads the same files, "
        "and its relative excess over svmsolve's. The averaged one has a constant step of 0.001."
    )
    return [table]


if __name__ == "__main__":
    print(json.dumps(solve_on_cluster(sys.argv[1])))
