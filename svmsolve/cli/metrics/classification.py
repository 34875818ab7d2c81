"""Classification metrics: accuracy, per-class scores and the confusion matrix."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from svmsolve.cli.metrics.common import build_default_hint, compute_auc, describe_low_gain, format_optional
from svmsolve.compute.arrays import Array, Floats, Indices
from svmsolve.io.messages import format_names
from svmsolve.io.model_file.saved_model import SavedModel
from svmsolve.io.preprocessing import Preprocessing
from svmsolve.results.formatting import format_text_table

RARE_CLASS_RATIO = 0.5  # of the majority class's size; class weights can help a class of at most this size
MIN_RECALL = 0.5  # a rare class with a lower recall gets a warning
# A model file does not record class weights, so this hint must be valid with and without them.
RARE_CLASS_HINT = "Try --class-weight balanced, or if training used weights, increase those of rare classes."

# Limits that fit the tables on a screen.
MAX_TABLE_CLASSES = 30
TRUNCATED_TABLE_CLASSES = 15
MAX_MATRIX_CLASSES = 12
MAX_LINE_WIDTH = 110
MAX_LISTED_ERRORS = 10


def encode_true_labels(labels: Array, preprocessing: Preprocessing) -> tuple[Indices, dict[str, int]]:
    """Return each row's class index, which is the class count for an unknown label, and the row count of
    each unknown label.
    """
    unique_labels, inverse, counts = np.unique(labels, return_inverse=True, return_counts=True)
    names = preprocessing.format_labels(unique_labels.tolist())
    index_by_name = {name: index for index, name in enumerate(preprocessing.class_names)}
    indices = np.array([index_by_name.get(name, len(index_by_name)) for name in names], np.intp)
    name_counts = zip(names, counts.tolist(), strict=True)
    return indices[inverse], {name: count for name, count in name_counts if name not in index_by_name}


@dataclass(frozen=True, eq=False)
class ClassificationMetrics:
    """Metrics of the labeled rows. The baseline always predicts their majority class."""

    TITLE: ClassVar[str] = "accuracy"

    class_names: tuple[str, ...]
    y_true: Indices  # as from `encode_true_labels`
    y_pred: Indices
    y_score: Floats | None = None  # for the AUC
    unknown_label_counts: dict[str, int] = field(default_factory=dict)

    @cached_property
    def _confusion(self) -> Array:
        """True classes by predicted classes, with a last row for unknown labels."""
        size = len(self.class_names)
        counts = np.bincount(self.y_true * size + self.y_pred, minlength=(size + 1) * size)
        return counts.reshape(size + 1, size)

    @cached_property
    def _class_sizes(self) -> Array:
        return np.asarray(self._confusion[:-1].sum(axis=1))

    @cached_property
    def _recalls(self) -> Floats:
        """0 for a class with no rows."""
        return np.asarray(self._confusion.diagonal() / np.maximum(self._class_sizes, 1))

    @property
    def _correct_count(self) -> int:
        return int(self._confusion.trace())

    @property
    def _accuracy(self) -> float:
        return self._correct_count / len(self.y_true)

    @property
    def _balanced_accuracy(self) -> float:
        return float(self._recalls.sum() / self._present_label_count)

    @property
    def _present_label_count(self) -> int:
        return int(np.count_nonzero(self._class_sizes)) + len(self.unknown_label_counts)

    @property
    def _majority_class(self) -> str:
        return self.class_names[self._class_sizes.argmax()]

    @property
    def _baseline_accuracy(self) -> float:
        return float(self._class_sizes.max() / len(self.y_true))

    @property
    def _baseline_balanced_accuracy(self) -> float:
        return 1 / self._present_label_count if self._class_sizes.any() else 0.0

    @cached_property
    def _aucs(self) -> list[float | None]:
        """The one-vs-rest AUC of each class."""
        assert self.y_score is not None
        columns = [-self.y_score, self.y_score] if self.y_score.ndim == 1 else self.y_score.T
        return [compute_auc(scores, self.y_true == index) for index, scores in enumerate(columns)]

    @property
    def _mean_auc(self) -> float | None:
        defined = [auc for auc in self._aucs if auc is not None]
        return sum(defined) / len(defined) if defined else None

    def _build_class_records(self) -> list[dict[str, Any]]:
        counts = np.array([self._confusion.diagonal(), self._class_sizes, self._confusion.sum(axis=0)])
        columns = self.class_names, *counts.tolist(), self._aucs
        return [
            {
                "label": label,
                "rows": actual,
                "predicted": predicted,
                "precision": correct / predicted if predicted else None,
                "recall": correct / actual if actual else None,
                "f1": 2 * correct / (actual + predicted) if actual + predicted else None,
                "auc": auc,
            }
            for label, correct, actual, predicted, auc in zip(*columns, strict=True)
        ]

    def to_dict(self, is_brief: bool) -> dict[str, Any]:
        fields = {
            "accuracy": self._accuracy,
            "correct": self._correct_count,
            "labelled": len(self.y_true),
            "balanced_accuracy": self._balanced_accuracy,
            "baseline": {
                "label": self._majority_class,
                "accuracy": self._baseline_accuracy,
                "balanced_accuracy": self._baseline_balanced_accuracy,
            },
            "unknown_labels": self.unknown_label_counts,
        }
        if is_brief:
            return fields
        confusion = self._confusion[:-1].tolist()
        return fields | {
            "auc": self._mean_auc,
            "by_class": self._build_class_records(),
            "confusion": confusion,
        }

    def __str__(self) -> str:
        text = f"{self._accuracy:.3%} ({self._correct_count:,} of {len(self.y_true):,})"
        if self._class_sizes.any():
            text += f"; always predicting {self._majority_class!r} gives {self._baseline_accuracy:.3%}"
        if self.unknown_label_counts:
            names = format_names(list(self.unknown_label_counts))
            text += f"; labels unseen in training count as errors: {names}"
        return text

    def format_tables(self) -> list[str]:
        lines = [
            ("", "model", "baseline"),
            ("accuracy", f"{self._accuracy:.1%}", f"{self._baseline_accuracy:.1%}"),
            (
                "balanced accuracy",
                f"{self._balanced_accuracy:.1%}",
                f"{self._baseline_balanced_accuracy:.1%}",
            ),
        ]
        if self._mean_auc is not None:
            name = "AUC" if len(self.class_names) == 2 else "mean AUC"
            lines.append((name, f"{self._mean_auc:.3f}", "0.500"))
        return [format_text_table(lines), self._format_class_table(), *self._format_confusion()]

    def _format_class_table(self) -> str:
        records = self._build_class_records()
        title = ""
        if len(records) > MAX_TABLE_CLASSES:
            title = f"The classes with the lowest recall; --json has all {len(records):,}\n"
            records = [record for record in records if record["rows"]]
            records.sort(key=lambda record: (record["recall"], -record["rows"]))
            del records[TRUNCATED_TABLE_CLASSES:]
        specs = {"label": "", "rows": ",", "precision": ".1%", "recall": ".1%", "f1": ".1%", "auc": ".3f"}
        lines = [[format_optional(record[name], spec) for name, spec in specs.items()] for record in records]
        return title + format_text_table([("class", "rows", "precision", "recall", "F1", "AUC"), *lines])

    def _format_confusion(self) -> list[str]:
        """Format the confusion matrix if it fits, and otherwise its largest off-diagonal entries, if any."""
        names = [*self.class_names, "(not in training)"]
        if len(self.class_names) <= MAX_MATRIX_CLASSES:
            counts = self._confusion if self._confusion[-1].any() else self._confusion[:-1]
            lines = [(names[index], *(f"{n:,}" for n in row)) for index, row in enumerate(counts.tolist())]
            matrix = format_text_table([("true \\ predicted", *self.class_names), *lines])
            if len(matrix.partition("\n")[0]) <= MAX_LINE_WIDTH:
                return [matrix]
        errors = self._confusion.copy()
        np.fill_diagonal(errors, 0)
        actual, predicted = np.nonzero(errors)
        if len(actual) == 0:
            return []
        counts = errors[actual, predicted]
        order = np.argsort(-counts, kind="stable")[:MAX_LISTED_ERRORS]
        lines = [(names[actual[index]], names[predicted[index]], f"{counts[index]:,}") for index in order]
        table = format_text_table([("true", "predicted", "rows"), *lines], 2)
        return [f"The most frequent errors; --json has the confusion matrix\n{table}"]

    def collect_warnings(self, saved: SavedModel) -> list[str]:
        is_present = self._class_sizes > 0
        if not is_present.any():
            return [f"no row has one of the model's classes, which are {format_names(self.class_names)}."]
        if np.count_nonzero(is_present) == 1:  # no model can beat the baseline on a single class
            return []
        is_unpredicted = is_present & (self._confusion.sum(axis=0) == 0)
        is_rare = is_present & (self._class_sizes <= RARE_CLASS_RATIO * self._class_sizes.max())
        has_low_recall = is_rare & (self._recalls < MIN_RECALL)
        findings = []
        if comparison := _compare_accuracies(self._accuracy, self._baseline_accuracy):
            balanced = self._balanced_accuracy
            baseline_balanced = self._baseline_balanced_accuracy
            if not (
                (has_low_recall | is_unpredicted).any() or _compare_accuracies(balanced, baseline_balanced)
            ):
                # The model trades accuracy for recall on the rare classes, as class weights make it do.
                return [
                    f"the accuracy is {comparison} than that of always predicting {self._majority_class!r}, "
                    f"but the model detects the other classes: its balanced accuracy is {balanced:.1%}, "
                    f"against {baseline_balanced:.1%}."
                ]
            findings.append(f"is {comparison} than always predicting {self._majority_class!r}")
        if names := self._select_class_names(is_unpredicted):
            findings.append(f"never predicts {format_names(names)}")
        is_underpredicted = has_low_recall & ~is_unpredicted
        if names := self._select_class_names(is_underpredicted):
            recall = (
                f"under {MIN_RECALL:.0%}" if names[1:] else f"of {self._recalls[is_underpredicted][0]:.1%}"
            )
            findings.append(f"has a recall {recall} for {format_names(names)}")
        if not findings:
            return []
        hint = RARE_CLASS_HINT if has_low_recall.any() else build_default_hint(saved)
        return [f"the model {', and '.join(findings)}. {hint}"]

    def _select_class_names(self, mask: Array) -> list[str]:
        return [self.class_names[index] for index in np.flatnonzero(mask)]


def _compare_accuracies(accuracy: float, baseline_accuracy: float) -> str | None:
    return describe_low_gain((accuracy - baseline_accuracy) / (1 - baseline_accuracy))
