"""Selects the metrics for a task, and formats them as text or JSON."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from svmsolve.cli.metrics.classification import ClassificationMetrics, encode_true_labels
from svmsolve.cli.metrics.one_class import OneClassMetrics
from svmsolve.cli.metrics.regression import RegressionMetrics
from svmsolve.compute.arrays import Array, Floats
from svmsolve.io.model_file.saved_model import SavedModel
from svmsolve.io.preprocessing import PreparedFile
from svmsolve.results.decisions import select_codes
from svmsolve.results.fit_result import ClassifierFit
from svmsolve.results.row_results import ClassRows
from svmsolve.results.solution import Solution

type Metrics = ClassificationMetrics | RegressionMetrics | OneClassMetrics


def predict_imported_codes(saved: SavedModel, data: PreparedFile) -> Array | None:
    """Return the predicted codes if the model breaks ties as another tool does, which its scores omit."""
    model = saved.widen_model(data.X)
    if model.tie_order is None:
        return None
    return model.scorer.map_scores(model.predict_codes, model.validate_rows(data.X))


def compute_metrics(data: PreparedFile, scores: Floats, codes: Array | None = None) -> Metrics | None:
    """`scores` are from `decision_function`, and decide the predictions unless `codes` is given.

    Return None if the task needs labels and `data` has none.
    """
    preprocessing = data.preprocessing
    if preprocessing.task == "one_class":
        if codes is not None:  # the metrics identify an outlier by a negative score
            scores = np.where(codes == 0, np.nextafter(scores, -np.inf), scores)
        return OneClassMetrics(data, scores)
    if data.y is None:
        return None
    is_labeled = data.has_label
    y = data.y
    if not is_labeled.all():
        y = y[is_labeled]
        scores = scores[is_labeled]
        codes = None if codes is None else codes[is_labeled]
    if preprocessing.task == "regression":
        return RegressionMetrics(y, scores)
    y_true, unknown_label_counts = encode_true_labels(y, preprocessing)
    y_pred = select_codes(scores) if codes is None else codes
    return ClassificationMetrics(preprocessing.class_names, y_true, y_pred, scores, unknown_label_counts)


@dataclass(frozen=True)
class MetricsReport:
    metrics: Metrics
    split_name: str = ""  # such as "training" or "test"
    is_brief: bool = False  # one line, without tables
    remarks: list[str] = field(default_factory=list)  # printed under the first line
    extra_fields: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_model(cls, saved: SavedModel, data: PreparedFile, split_name: str = "") -> "MetricsReport":
        """`data` must be preprocessed, and have labels unless the model is one-class."""
        scores = saved.widen_model(data.X).decision_function(data.X)
        metrics = compute_metrics(data, scores, predict_imported_codes(saved, data))
        assert metrics is not None
        unlabeled_count = 0 if saved.task == "one_class" else int((~data.has_label).sum())
        remarks = [f"Skipped the rows with no label: {unlabeled_count:,}."] if unlabeled_count else []
        return cls(metrics, split_name, remarks=remarks, extra_fields={"rows": len(data.line_numbers)})

    def __str__(self) -> str:
        title = f"{self.split_name} {self.metrics.TITLE}".strip().capitalize()
        header = "\n".join([f"{title}: {self.metrics}", *self.remarks])
        return header if self.is_brief else "\n\n".join([header, *self.metrics.format_tables()])

    def to_dict(self, saved: SavedModel) -> dict[str, Any]:
        fields = self.metrics.to_dict(self.is_brief) | self.extra_fields
        return fields | {"warnings": self.metrics.collect_warnings(saved)}


def build_training_reports(fit: ClassifierFit | Solution, data: PreparedFile) -> dict[str, MetricsReport]:
    """Return the training report under its JSON key, from the scores that `fit` already holds."""
    if data.preprocessing.task == "one_class":  # the zone counts include the outliers
        return {}
    if isinstance(fit, ClassifierFit):
        y_true = fit.codes
        y_pred = fit.least_margins.predicted_codes
    elif isinstance(fit.per_row, ClassRows):
        y_true = fit.per_row.positive
        y_pred = select_codes(fit.scores)
    else:
        return {
            "training": MetricsReport(RegressionMetrics(fit.targets, fit.scores), "training", is_brief=True)
        }
    names = tuple(data.preprocessing.format_labels(fit.model.classes.tolist()))
    metrics = ClassificationMetrics(names, y_true.astype(np.intp), y_pred.astype(np.intp))
    return {"training": MetricsReport(metrics, "training", is_brief=True)}
