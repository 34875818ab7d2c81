"""What the writers of LIBSVM's and LIBLINEAR's model formats share: labels, feature indices and notes."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import scipy.sparse as sp

from svmsolve.compute.arrays import Array
from svmsolve.errors import InputError, UnsupportedError
from svmsolve.io.column_encoding import NumericInput
from svmsolve.io.libsvm.features import NumberedFeatures
from svmsolve.io.messages import format_names
from svmsolve.io.model_file.saved_model import SavedModel, get_feature_scaling
from svmsolve.io.scaling import ColumnScaling
from svmsolve.io.tables.features import CategoricalColumn, NamedFeatures, NumericColumn
from svmsolve.results.scorers import FactoredScorer, KernelScorer, LinearScorer

MAX_LABEL = 2**31 - 1  # both tools store a label in a C int


@dataclass(frozen=True)
class TextExport(ABC):
    """With `number_labels`, the classes are written as 0, 1, 2 and so on, in their sorted order."""

    tool: ClassVar[str]

    saved: SavedModel
    number_labels: bool = False

    def __post_init__(self) -> None:
        if self.number_labels and not self._has_classes:
            raise InputError("--number-labels applies only to classifiers; omit it for this model")
        if reason := self._find_unsupported_model() or self._find_unsupported_data():
            raise UnsupportedError(f"{self.tool}'s model format cannot represent {reason}")

    @abstractmethod
    def iter_model_lines(self) -> Iterator[str]: ...

    @abstractmethod
    def _find_unsupported_model(self) -> str | None: ...

    def _find_unsupported_data(self) -> str | None:
        features = self._features
        columns = features.columns if isinstance(features, NamedFeatures) else ()
        if text_names := [column.name for column in columns if isinstance(column, CategoricalColumn)]:
            return f"the one-hot encoding of {format_names(text_names)}; --ignore those columns"
        if isinstance(features, NamedFeatures) and (date_names := [name for name, _ in features.dates]):
            return f"the dates in {format_names(date_names)}; --ignore those columns"
        if (encoding := self.saved.encoding) is not None:
            sources = [column.source for column in encoding.columns if not isinstance(column, NumericInput)]
            if names := list(map(encoding.get_input_name, sources)):
                return f"the one-hot encoding of {format_names(names)}; use the format 'onnx'"
            if any(
                column.fill is not None for column in encoding.columns if isinstance(column, NumericInput)
            ):
                return "the imputer of this pipeline; use the format 'onnx'"
            if len({column.source for column in encoding.columns}) < len(encoding.columns):
                return "a pipeline that uses a column twice; use the format 'onnx'"
        if self.saved.scaling is not None and self.saved.scaling.limits is not None:
            return "the clipping of this model's scaler; fit the pipeline with clip=False"
        if not self.number_labels and not all(map(_is_c_int, self.saved.classes.tolist())):
            return (
                "labels other than 32-bit integers; --number-labels (number_labels=True) writes them as "
                "0, 1, 2 and so on"
            )
        return None

    @property
    def _has_classes(self) -> bool:
        return self.saved.task == "classification"

    @property
    def _features(self) -> NamedFeatures | NumberedFeatures | None:
        features = None if self.saved.preprocessing is None else self.saved.preprocessing.features
        return features if isinstance(features, NamedFeatures | NumberedFeatures) else None

    @cached_property
    def _feature_indices(self) -> Array:
        """Each column's feature index in a data file."""
        if isinstance(self._features, NumberedFeatures):
            return self._features.layout.feature_indices
        if self.saved.encoding is not None:
            return np.array([column.source + 1 for column in self.saved.encoding.columns])
        return np.arange(1, self.saved.model.n_features + 1)

    @cached_property
    def _scaling(self) -> ColumnScaling | None:
        return get_feature_scaling(self.saved)

    @property
    def _class_order(self) -> Array:
        """The codes in the file's order, which decides ties. An imported model keeps its tool's order.

        Both tools give a pair's vote to its first class when the score is positive, and svmsolve to the
        second. The reverse order preserves every sign, and the vote for a score of exactly 0.
        """
        model = self.saved.model
        codes = np.arange(len(model.classes))
        return np.array(model.tie_order or (codes if model.scheme == "ovr" else codes[::-1]))

    def _list_labels(self, codes: Array) -> list[int]:
        return [int(label) for label in (codes if self.number_labels else self.saved.classes[codes])]

    def _convert_intercept(self, b: float) -> float:
        """In both tools, a one-class score of 0 is an outlier. The next float makes it an inlier."""
        is_zero_inlier = self.saved.task == "one_class" and self.saved.model.tie_order is None
        return float(np.nextafter(b, np.inf) if is_zero_inlier else b)

    def _fold_scaling(self, scorer: LinearScorer | FactoredScorer) -> FactoredScorer:
        """The same score functions, for unscaled data."""
        if isinstance(scorer, LinearScorer):
            scorer = FactoredScorer(sp.identity(len(scorer.b), format="csr"), scorer.w, scorer.b)
        if self._scaling is None:
            return scorer
        vectors = scorer.vectors @ sp.diags(1 / self._scaling.divisors)
        return FactoredScorer(scorer.coef, vectors, scorer.b - scorer.coef @ (vectors @ self._scaling.shifts))

    def describe_usage(self) -> list[str]:
        """Return the notes needed to deploy the exported model."""
        notes = []
        features = self._features
        preprocessing = self.saved.preprocessing
        names = self.saved.model.columns if self.saved.encoding is None else self.saved.encoding.input_names
        if isinstance(features, NamedFeatures):
            names = tuple(features.names)
        if names:
            notes.append("Features: " + ", ".join(f"{k}={name!r}" for k, name in enumerate(names, 1)) + ".")
        if isinstance(features, NamedFeatures):
            medians = [repr(column.fill) for column in features.columns if isinstance(column, NumericColumn)]
            notes.append(
                f"{self.tool} reads a missing value as 0; impute these instead: {', '.join(medians)}."
            )
        if self._scaling is not None and not isinstance(self.saved.model.scorer, KernelScorer):
            notes.append(f"The scaling is folded into the weights, so pass {self.tool} unscaled data.")
        if self.number_labels:
            labels = self.saved.classes.tolist() if preprocessing is None else preprocessing.class_names
            notes.append("Labels: " + ", ".join(f"{k}={label!r}" for k, label in enumerate(labels)) + ".")
        if self.saved.task == "one_class":
            notes.append("A row on the boundary scores 0 up to rounding error, so its label can differ.")
        return notes


def format_header(fields: dict[str, Iterable[object]]) -> list[str]:
    return [" ".join([name, *map(str, values)]) + "\n" for name, values in fields.items()]


def _is_c_int(label: object) -> bool:
    return isinstance(label, int | float) and label == int(label) and abs(label) <= MAX_LABEL
