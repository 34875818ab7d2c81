"""One-class metrics: the outlier count, in total and per label."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from svmsolve.cli.metrics.common import compute_auc, format_optional
from svmsolve.compute.arrays import Array, Floats
from svmsolve.io.class_labels import LOW_CARDINALITY
from svmsolve.io.model_file.saved_model import SavedModel
from svmsolve.io.preprocessing import PreparedFile
from svmsolve.results.formatting import format_text_table

# A warning needs an outlier count that exceeds the expected count by both of these.
MIN_OUTLIER_RATIO = 2  # sampling noise and rows on the boundary rarely add this many
MIN_OUTLIER_EXCESS = 10  # a smaller difference is not significant


class OutlierCount(NamedTuple):
    outliers: int
    rows: int

    @classmethod
    def from_scores(cls, scores: Floats) -> "OutlierCount":
        return cls(int(np.count_nonzero(scores < 0)), len(scores))

    def __str__(self) -> str:
        return f"{self.outliers / self.rows:.3%} ({self.outliers:,} of {self.rows:,})"


@dataclass(frozen=True, eq=False)
class OneClassMetrics:
    """Files differ in which label marks an outlier, so the metrics are reported for every label."""

    TITLE: ClassVar[str] = "outliers"

    data: PreparedFile
    y_score: Floats

    @cached_property
    def _label_masks(self) -> dict[str, Array]:
        """Empty if there are no labels, or too many to list."""
        data = self.data
        if data.y is None or len(labels := np.unique(data.y[data.has_label])) > LOW_CARDINALITY:
            return {}
        names = data.preprocessing.format_labels(labels)
        return {name: data.y == label for name, label in zip(names, labels, strict=True)}

    @cached_property
    def _total_count(self) -> OutlierCount:
        return OutlierCount.from_scores(self.y_score)

    @cached_property
    def _label_counts(self) -> dict[str, OutlierCount]:
        return {
            name: OutlierCount.from_scores(self.y_score[mask]) for name, mask in self._label_masks.items()
        }

    @cached_property
    def _aucs(self) -> dict[str, float | None]:
        is_labeled = self.data.has_label
        anomaly_scores = -self.y_score[is_labeled]
        return {
            name: compute_auc(anomaly_scores, mask[is_labeled]) for name, mask in self._label_masks.items()
        }

    def to_dict(self, is_brief: bool) -> dict[str, Any]:
        by_label = {label: count._asdict() for label, count in self._label_counts.items()}
        fields = self._total_count._asdict() | {"by_label": by_label}
        return fields if is_brief else fields | {"auc_by_label": self._aucs}

    def __str__(self) -> str:
        lines = [f"  with the label {label!r}: {count}" for label, count in self._label_counts.items()]
        return "\n".join([str(self._total_count), *lines])

    def format_tables(self) -> list[str]:
        if len(self._label_counts) < 2:
            return []
        outlier_count = sum(count.outliers for count in self._label_counts.values())
        labeled_count = sum(count.rows for count in self._label_counts.values())
        lines = [
            (
                label,
                format_optional(count.outliers / outlier_count if outlier_count else None, ".1%"),
                f"{count.rows / labeled_count:.1%}",
                f"{count.outliers / count.rows:.1%}",
                format_optional(self._aucs[label], ".3f"),
            )
            for label, count in self._label_counts.items()
        ]
        return [format_text_table([("outlier label", "precision", "prevalence", "recall", "AUC"), *lines])]

    def collect_warnings(self, saved: SavedModel) -> list[str]:
        if saved.nu is None:  # an imported file does not record it
            return []
        expected = saved.nu * self._total_count.rows
        if self._total_count.outliers < max(MIN_OUTLIER_RATIO * expected, expected + MIN_OUTLIER_EXCESS):
            return []
        cause = "These rows differ from the training distribution"
        if saved.form.kernel.name in ("rbf", "laplacian"):
            cause += ", or the boundary is too tight; try a smaller --gamma"
        return [f"about {expected:,.0f} outliers are expected at nu={saved.nu:g}. {cause}."]
