"""`LinearSVC` against scikit-learn's, with each penalty and default parameters."""

from functools import partial

import numpy as np
import sklearn.svm

import svmsolve
from benchmarks.datasets import has_dataset, load_dataset
from benchmarks.harness import Table, format_speedup, format_time, time_best

L1_DATASETS = ["a9a", "usps", "madelon", "reuters", "20news_tfidf", "leukemia"]
EXTENDED_L1_DATASETS = ["w8a", "ijcnn1", "spambase", "arcene", "polarity_counts", "heart_scale"]
BINARY_DATASETS = ["heart_scale", "leukemia", "madelon", "reuters", "a9a", "w8a", "ijcnn1", "cod-rna_std"]
MULTICLASS_DATASETS = ["srbct", "isolet1", "usps", "letter.scale", "20news_tfidf", "sector.scale"]


def _compute_objective(model, X, y):
    """Summed over the binary problems, with b unpenalized. This favors scikit-learn, which penalizes b."""
    scores = model.decision_function(X).reshape(len(y), -1)
    positive_classes = model.classes_[-scores.shape[1] :]
    slack = np.maximum(1 - np.where(y[:, None] == positive_classes, scores, -scores), 0)
    w = np.asarray(model.coef_)
    return (abs(w).sum() if model.penalty == "l1" else (w**2).sum() / 2) + model.C * (slack**2).sum()


def _compare_fits(table_name, directory, penalty, names):
    table = Table(table_name, ["data", "classes", "svmsolve", "scikit-learn", "lead at its accuracy", "lead"])
    for name in names:
        if not has_dataset(directory, name):
            continue
        X, y = load_dataset(directory, name, binary=penalty == "l1" or name in BINARY_DATASETS)
        model = svmsolve.LinearSVC(penalty=penalty).fit(X, y)  # JIT warm-up
        fit_time, _ = time_best(partial(model.fit, X, y))
        baseline = sklearn.svm.LinearSVC(penalty=penalty, random_state=0)
        baseline_time, _ = time_best(partial(baseline.fit, X, y))
        suboptimality = _compute_objective(baseline, X, y) / _compute_objective(model, X, y) - 1
        matched_tol = max(suboptimality / (1 + suboptimality), model.solutions_[0].tol)
        matched_time, _ = time_best(partial(svmsolve.LinearSVC(penalty=penalty, tol=matched_tol).fit, X, y))
        table.add_row(
            name,
            len(model.classes_),
            format_time(fit_time, model.gap_),
            format_time(baseline_time, suboptimality),
            format_speedup(baseline_time / matched_time),
            table.record_speedup(baseline_time / fit_time),
        )
    return table.with_summary()


def run_suite(directory):
    return [
        _compare_fits("linear-svc", directory, "l2", BINARY_DATASETS + MULTICLASS_DATASETS),
        _compare_fits("l1", directory, "l1", L1_DATASETS),
        _compare_fits("l1-further", directory, "l1", EXTENDED_L1_DATASETS),
    ]
