"""The preprocessing that is fitted on a training file and saved with the model, and its output."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from svmsolve.compute.arrays import Array, Floats, Indices, Matrix, is_sparse_matrix
from svmsolve.errors import FileFormatError
from svmsolve.io.libsvm.features import KernelColumns, NumberedFeatures
from svmsolve.io.tables.features import NamedFeatures
from svmsolve.problem.spec import TaskName


class LeadingKernelColumns(KernelColumns):
    """A LIBSVM model file omits the training row count, so X may have more than `max_index` kernel values."""

    def extract_kernel(self, matrix: Matrix, file_name: str) -> Floats:
        return super().extract_kernel(matrix[:, : self.max_index + 1], file_name)

    def transform(self, X: Matrix) -> tuple[Floats, list[str]]:
        X = X.tocsr() if is_sparse_matrix(X) else np.asarray(X)
        return super().transform(X[:, : self.max_index] if X.ndim == 2 else X)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"kind": "leading_kernel"}


type Features = NamedFeatures | NumberedFeatures | KernelColumns

FEATURE_KINDS: dict[str, type[Features]] = {
    "named": NamedFeatures,
    "numbered": NumberedFeatures,
    "kernel": KernelColumns,
    "leading_kernel": LeadingKernelColumns,
}


@dataclass(frozen=True)
class Preprocessing:
    """Converts a file's columns to features, and classes back to the file's label text."""

    features: Features
    classes: tuple[float, ...] | tuple[str, ...]  # sorted; empty unless the task is classification
    class_names: tuple[str, ...]  # each class as it first appears in the file
    label: str | None = None  # the name of a table's label or target column
    positional_names: tuple[str, ...] = ()  # the columns, in order, of a table without a header
    task: TaskName = "classification"

    @property
    def has_text_labels(self) -> bool:
        """Whether a table's labels are read as text. One-class labels only group the rows of a report."""
        return self.task == "one_class" or any(isinstance(label, str) for label in self.classes)

    @property
    def feature_names(self) -> list[str]:
        return self.features.names

    def transform(self, data: Matrix) -> Matrix:
        """`data` is a data frame if training used a table, and otherwise a matrix from `read_libsvm`."""
        return self.features.transform(data)[0]

    def format_labels(self, labels: Iterable[Any]) -> list[str]:
        """Return each label's text, as in the training file if it is a class."""
        names: dict[Any, str] = dict(zip(self.classes, self.class_names, strict=True))
        return [names[label] if label in names else _format_label(label) for label in labels]

    def describe_steps(self) -> list[str]:
        """Return one sentence for each step that was applied to the training data."""
        return self.features.describe_steps()

    def to_dict(self) -> dict[str, Any]:
        return {
            "task": self.task,
            "features": self.features.to_dict(),
            "classes": list(self.classes),
            "spellings": list(self.class_names),
            "label": self.label,
            "positions": list(self.positional_names),
        }

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        try:
            features = FEATURE_KINDS[fields["features"]["kind"]].from_dict(fields["features"])
            classes = fields["classes"]
            if len(classes) != len(fields["spellings"]):
                raise ValueError("spellings and classes differ in length")
            is_text = any(isinstance(label, str) for label in classes)
            return cls(
                features,
                tuple(map(str, classes)) if is_text else tuple(map(float, classes)),
                tuple(map(str, fields["spellings"])),
                None if fields["label"] is None else str(fields["label"]),
                tuple(map(str, fields["positions"])),
                fields.get("task", "classification"),  # absent in version 1
            )
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise FileFormatError(f"the saved preprocessing is corrupt ({error!r})") from error


def _format_label(label: Any) -> str:
    return str(label) if isinstance(label, str) else repr(float(label)).removesuffix(".0")


@dataclass(frozen=True)
class PreparedFile:
    """A data file after preprocessing, with notes that report what was done.

    `y` holds floats if every label is numeric, and otherwise text. A missing label is NaN or "", and the
    readers set `y` to None if all are missing.
    """

    X: Matrix
    y: Array | None
    line_numbers: Array
    preprocessing: Preprocessing
    notes: list[str]
    kept_columns: dict[str, list[str]] = field(default_factory=dict)  # verbatim
    raw_features: Any = None  # with `keep_raw`, X before preprocessing: columns by name, or a CSR matrix

    @property
    def has_label(self) -> Array:
        """A mask over the rows."""
        return np.zeros(len(self.line_numbers), bool) if self.y is None else _mask_labeled(self.y)

    def take_rows(self, rows: Indices) -> "PreparedFile":
        """Drops `kept_columns` and `raw_features`."""
        y = None if self.y is None else self.y[rows]
        return PreparedFile(self.X[rows], y, self.line_numbers[rows], self.preprocessing, self.notes)

    def refit_transform(self, training_rows: Indices) -> Matrix:
        """Return X for all rows, with imputation, encoding and scaling fitted on `training_rows` only."""
        features = self.preprocessing.features
        if isinstance(features, NamedFeatures):
            columns = {name: values[training_rows] for name, values in self.raw_features.items()}
            features = NamedFeatures.fit(columns, features.scale, dates=features.dates)
        elif isinstance(features, NumberedFeatures) and features.scale != "none":
            features = NumberedFeatures.fit(self.raw_features[training_rows], features.layout, features.scale)
        else:
            return self.X
        return features.transform(self.raw_features)[0]


def drop_if_unlabeled(y: Array | None) -> Array | None:
    """Return `y`, or None if every label is missing."""
    return y if y is not None and _mask_labeled(y).any() else None


def _mask_labeled(y: Array) -> Array:
    return np.asarray(~np.isnan(y) if y.dtype.kind == "f" else y != "")
