"""The predictor: score functions, and the rule that maps their scores to a label or a value."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, cast

import numpy as np

from svmsolve.compute.arrays import Array, Floats, Indices, Matrix, RowIndex
from svmsolve.compute.matrix.rows import Rows
from svmsolve.errors import InputError, UnsupportedError
from svmsolve.problem.kernels import validate_device
from svmsolve.problem.validation import ItemRows, get_column_names, is_lazy, validate_rows
from svmsolve.results.decisions import DecisionRule, Scheme, Sigmoids, combine_scores, is_vote_decided
from svmsolve.results.explanation import Explanation, explain_row, to_single_item, to_single_row
from svmsolve.results.lazy import map_rows
from svmsolve.results.scorers import KernelScorer, Scorer

NO_CLASSES = np.empty(0)
ONE_CLASS_LABELS = np.array([-1, 1])  # an outlier and an inlier, as in scikit-learn
MAX_LISTED_COLUMNS = 8  # keeps an error message short


@dataclass(frozen=True, eq=False, repr=False)
class Model(DecisionRule):
    classes: Array  # empty for regression, and ONE_CLASS_LABELS for one-class
    scorer: Scorer
    n_features: int
    columns: tuple[str, ...] | None = None  # the training frame's
    scheme: Scheme = "binary"
    absent_indices: tuple[int, ...] = ()  # of the classes with zero weight, which are never predicted
    sigmoids: Sigmoids | None = None  # of a classifier that was fitted with probabilities
    # Of an imported model: the codes in its tool's order. A score of exactly 0 goes to the later class of a
    # pair, and tied votes or tied one-vs-rest scores to the earliest class.
    tie_order: tuple[int, ...] | None = None

    def __repr__(self) -> str:
        subject = f"{len(self.classes):,} classes" if self.task == "classification" else self.task
        kernel = self.scorer.kernel.name if isinstance(self.scorer, KernelScorer) else "linear"
        return f"<Model for {subject} on {self.n_features:,} features: {kernel} kernel>"

    @property
    def takes_items(self) -> bool:
        return isinstance(getattr(self.scorer, "vectors", None), ItemRows)

    def decision_function(self, X: Matrix) -> Floats:
        """With two classes, a score that is positive for the second. With more, a score for each class.

        For one-class, a score that is negative for an outlier. For regression, the prediction.
        """
        if is_lazy(X):
            return cast(Floats, map_rows(self.decision_function, X))
        return self.scorer.map_scores(self._combine_scores, self.validate_rows(X))

    def predict(self, X: Matrix) -> Array:
        if is_lazy(X):
            return cast(Array, map_rows(self.predict, X))
        if self.scheme == "regression":
            return self.decision_function(X)
        is_decided = None if self.scheme == "ovr" else partial(is_vote_decided, len(self.classes))
        codes = self.scorer.map_scores(self.predict_codes, self.validate_rows(X), is_decided)
        labels: Array = self.classes[codes]
        return labels

    def predict_codes(self, scores: Floats) -> Array:
        if self.tie_order is None:
            return super().predict_codes(scores)
        order = np.array(self.tie_order)
        if self.scheme != "ovr":
            ranks = np.argsort(order)
            is_positive_later = ranks[self.pairing.positive] > ranks[self.pairing.negative]
            is_win = (scores > 0) | ((scores == 0) & is_positive_later)
            # Each vote moves the tie-breaking fraction equally, so equal votes give equal values.
            scores = combine_scores("ovo", len(order), np.where(is_win, 1.0, -1.0).T)
        codes: Array = order[scores[:, order].argmax(axis=1)]
        return codes

    def explain(
        self,
        x: Any,
        rival: Any = None,
        *,
        index: RowIndex | None = None,
        feature_names: Sequence[str] | Array | None = None,
    ) -> Explanation:
        """The features, or with a kernel the training rows, that contribute most to one row's prediction.

        A multiclass prediction is compared with `rival`, by default the closest class. `index` and
        `feature_names` override the model's names for the training rows and the columns.
        """
        vectors = getattr(self.scorer, "vectors", None)
        X = to_single_item(x, vectors.items) if isinstance(vectors, ItemRows) else to_single_row(x)
        if feature_names is None:
            feature_names = self.columns or get_column_names(X)
        return explain_row(self, self.scorer, self.validate_rows(X), rival, index, feature_names)

    def predict_proba(self, X: Matrix) -> Floats:
        """Each row's probability of each class."""
        if is_lazy(X):
            return cast(Floats, map_rows(self.predict_proba, X))
        return self._apply_sigmoids(Sigmoids.compute_probabilities, X)

    def predict_log_proba(self, X: Matrix) -> Floats:
        if is_lazy(X):
            return cast(Floats, map_rows(self.predict_log_proba, X))
        return self._apply_sigmoids(Sigmoids.compute_log_probabilities, X)

    def _apply_sigmoids(
        self, method: Callable[[Sigmoids, Scheme, int, Indices, Floats], Floats], X: Matrix
    ) -> Floats:
        if self.sigmoids is None:
            raise UnsupportedError("this model has no probabilities; fit a classifier with probability=True")
        transform = partial(method, self.sigmoids, self.scheme, len(self.classes), self._present_indices)
        return self.scorer.map_scores(transform, self.validate_rows(X))

    @cached_property
    def _present_indices(self) -> Indices:
        return np.delete(np.arange(len(self.classes)), self.absent_indices)

    def compute_pair_scores(self, X: Matrix) -> Floats:
        """A column for each one-vs-one problem, positive for its first class, as in scikit-learn."""
        if is_lazy(X):
            return cast(Floats, map_rows(self.compute_pair_scores, X))
        return self.scorer.map_scores(np.negative, self.validate_rows(X))

    def to_device(self, device: str) -> "Model":
        """The same model, predicting on "cpu" or "cuda"."""
        validate_device(device)
        if not isinstance(self.scorer, KernelScorer):
            return self
        return replace(self, scorer=replace(self.scorer, kernel=replace(self.scorer.kernel, device=device)))

    def pad_features(self, n_features: int) -> "Model":
        """The same model, for rows with extra features that were zero in training."""
        return replace(self, scorer=self.scorer.pad_features(n_features), n_features=n_features, columns=None)

    def validate_rows(self, X: Matrix) -> Rows:
        """Convert X to `Rows`, and check its columns against the training data's."""
        names = get_column_names(X)
        if names is not None and self.columns is not None and names != self.columns:
            raise InputError(_describe_column_mismatch(names, self.columns))
        rows = ItemRows(X) if self.takes_items else validate_rows(X)
        if rows.d != self.n_features:
            message = f"X has {rows.d} features, and the model was fitted on {self.n_features}"
            if rows.is_sparse:
                message += f"; for a LIBSVM file, pass n_features={self.n_features} to read_libsvm"
            raise InputError(message)
        return rows


def _describe_column_mismatch(given: tuple[str, ...], fitted: tuple[str, ...]) -> str:
    def format_names(names: list[str]) -> str:
        return ", ".join(map(repr, names[:MAX_LISTED_COLUMNS]))

    differences = []
    if missing := sorted(set(fitted) - set(given)):
        differences.append(f"missing {format_names(missing)}")
    if unknown := sorted(set(given) - set(fitted)):
        differences.append(f"new {format_names(unknown)}")
    if differences:
        return f"the columns differ from those of training: {'; '.join(differences)}"
    if len(given) != len(fitted):
        return f"X has {len(given)} columns and training had {len(fitted)}: a name is repeated"
    moved = [index for index, name in enumerate(given) if name != fitted[index]]
    actual = format_names([given[index] for index in moved])
    expected = format_names([fitted[index] for index in moved])
    return f"the columns are in a different order: got {actual} where training had {expected}"
