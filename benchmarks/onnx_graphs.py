"""Prediction in onnxruntime: the exported RBF graph against skl2onnx's graph of scikit-learn's SVC."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from onnxruntime import InferenceSession
from skl2onnx import to_onnx
from sklearn.svm import SVC

import svmsolve
from benchmarks.datasets import has_dataset, load_dataset
from benchmarks.harness import (
    BASELINE_CACHE_MEGABYTES,
    Table,
    format_shape,
    format_speedup,
    format_time,
    time_best,
)

DATASETS = ["svmguide1", "a9a", "usps"]
MAX_ROWS = 6000  # for training and testing together
BATCH_SIZES = [1, 1000]


def run_suite(directory):
    columns = ["data", "training set", "classes", "support vectors", "batch rows"]
    table = Table("onnx", [*columns, "svmsolve", "skl2onnx", "lead", "score error"])
    for name in DATASETS:
        if not has_dataset(directory, name):
            continue
        X, y = load_dataset(directory, name, row_count=MAX_ROWS, dense=True, binary=False)
        test_count = max(BATCH_SIZES)
        X_test, X, y = X[:test_count].astype(np.float32), X[test_count:], y[test_count:]
        model = svmsolve.SVC().fit(X, y)
        with TemporaryDirectory() as output_directory:
            path = Path(output_directory) / "model.onnx"
            svmsolve.export_model(model, path)
            graph = path.read_bytes()
        baseline = SVC(cache_size=BASELINE_CACHE_MEGABYTES).fit(X, y)
        baseline_graph = to_onnx(baseline, X_test[:1]).SerializeToString()
        for batch_size in BATCH_SIZES:
            rows = X_test[:batch_size]
            # One session at a time, since an idle session's threads keep spinning.
            (seconds, (_, scores)), (baseline_seconds, _) = (
                time_best(partial(InferenceSession(each).run, None, {"X": rows}))
                for each in (graph, baseline_graph)
            )
            table.add_row(
                name,
                format_shape(X),
                len(model.classes_),
                f"{len(model.support_):,}",
                f"{batch_size:,}",
                format_time(seconds),
                format_time(baseline_seconds),
                format_speedup(baseline_seconds / seconds),
                f"{abs(scores - model.decision_function(rows)).max():.0e}",
            )
    return [table]
