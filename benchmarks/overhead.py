"""The fixed overhead of a call, on tiny problems."""

from functools import partial

import numpy as np
from sklearn.svm import SVC

import svmsolve
from benchmarks.datasets import has_dataset, load_dataset
from benchmarks.harness import Table, format_speedup, format_time, time_best


def run_suite(directory):
    table = Table("small", ["task", "svmsolve", "scikit-learn's SVC", "lead"])

    def add_comparison(task, call, baseline_call):
        svmsolve_time, baseline_time = time_best(call)[0], time_best(baseline_call)[0]
        table.add_row(
            task,
            format_time(svmsolve_time),
            format_time(baseline_time),
            format_speedup(baseline_time / svmsolve_time),
        )

    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 10))
    datasets = {"100 random rows": (X, X[:, 0] + rng.normal(size=100) > 0)}
    if has_dataset(directory, "heart_scale"):
        datasets["heart_scale"] = load_dataset(directory, "heart_scale")
    for name, (X, y) in datasets.items():
        add_comparison(
            f"linear `solve`, {name}", partial(svmsolve.solve, X, y), partial(SVC(kernel="linear").fit, X, y)
        )
        add_comparison(
            f"rbf `solve`, {name}", partial(svmsolve.solve, X, y, kernel="rbf"), partial(SVC().fit, X, y)
        )
    return [table]
