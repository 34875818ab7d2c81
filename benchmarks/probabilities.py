"""`SVC(probability=True)` against scikit-learn's calibrated SVC: fit time, and test log loss."""

import warnings
from functools import partial
from typing import NamedTuple

import numpy as np
from sklearn.calibration import CalibratedClassifierCV
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.svm import SVC

import svmsolve
from benchmarks.datasets import has_dataset, load_dataset
from benchmarks.harness import BASELINE_CACHE_MEGABYTES, Table, format_mean_speedup, format_time, time_best

TEST_FRACTION = 1 / 3


class Case(NamedTuple):
    dataset: str
    max_rows: int | None = None  # for training and testing together
    kernel: str = "rbf"


CASES = [
    Case("heart_scale"),
    Case("australian_scale"),
    Case("splice_scale"),
    Case("svmguide1"),
    Case("a9a", 9000),
    Case("a9a", 6000, "linear"),
    Case("ijcnn1", 15_000),
    Case("w8a", 9000),
    Case("svmguide2"),
    Case("pendigits"),
    Case("usps", 4500),
    Case("letter.scale", 7500),
]


def run_suite(directory):
    columns = ["data", "rows", "classes", "rarest", "svmsolve", "scikit-learn", "lead", "log loss", "theirs"]
    table = Table("probabilities", columns)
    for name, max_rows, kernel in CASES:
        if not has_dataset(directory, name):
            continue
        # scikit-learn's SVC is faster on dense data.
        X, y = load_dataset(directory, name, row_count=max_rows, dense=True, binary=False)
        X, X_test, y, y_test = train_test_split(X, y, test_size=TEST_FRACTION, random_state=0, stratify=y)
        fit_time, model = time_best(partial(svmsolve.SVC(kernel=kernel, probability=True).fit, X, y))
        baseline = CalibratedClassifierCV(
            SVC(kernel=kernel, cache_size=BASELINE_CACHE_MEGABYTES), ensemble=False
        )
        with warnings.catch_warnings(action="ignore"):
            baseline_time, _ = time_best(partial(baseline.fit, X, y))
        class_sizes = np.unique(y, return_counts=True)[1]
        table.add_row(
            f"{name}, {kernel}",
            f"{len(y):,}",
            len(class_sizes),
            f"{class_sizes.min() / len(y):.0%}",
            format_time(fit_time),
            format_time(baseline_time),
            table.record_speedup(baseline_time / fit_time),
            *(f"{log_loss(y_test, fitted.predict_proba(X_test)):.4f}" for fitted in (model, baseline)),
        )
    table.notes.append(f"Geometric mean of the leads: {format_mean_speedup(table.speedups)}.")
    return [table]
