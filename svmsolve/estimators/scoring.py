"""Applies scikit-learn's scorers to the decision values that cross-validation has already computed."""

import inspect
import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NoReturn

import numpy as np
from sklearn import config_context, get_config
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import check_scoring
from sklearn.utils import _safe_indexing

from svmsolve.compute.arrays import Array, Floats, Indices, Matrix
from svmsolve.errors import InputError
from svmsolve.estimators.base import ConvergenceWarning
from svmsolve.estimators.regressor import R2Sums, compute_r2
from svmsolve.model_selection.calibration import calibrate_classifier
from svmsolve.problem.spec import ProblemSpec
from svmsolve.results.decisions import select_codes
from svmsolve.results.model import Model
from svmsolve.solvers.protocol import Settings
from svmsolve.tasks.datasets import AnyDataset, ClassDataset, NumericDataset
from svmsolve.tasks.fit import fit_classifier

# Called as scorer(estimator, X, y, **metadata). It returns a number or a dict of numbers.
type ScoreFunction = Callable[..., Any]
type Scoring = str | ScoreFunction | Collection[str] | Mapping[str, str | ScoreFunction] | None
type Metadata = Mapping[str, Any]

DEFAULT_METRIC = "score"  # the name in `cv_results_` of a single, unnamed metric


def is_multimetric(scoring: Scoring) -> bool:
    return isinstance(scoring, Collection) and not isinstance(scoring, str)


def resolve_scorers(scoring: Scoring) -> dict[str, ScoreFunction]:
    """Return the scorers by name. The dict is empty for the default metric, accuracy or R²."""
    if scoring is None:
        return {}
    check_scoring(scoring=scoring)
    if isinstance(scoring, Mapping):
        return {name: check_scoring(scoring=scorer) for name, scorer in scoring.items()}
    if isinstance(scoring, Collection) and not isinstance(scoring, str):
        return {name: check_scoring(scoring=name) for name in scoring}
    return {DEFAULT_METRIC: check_scoring(scoring=scoring)}


def get_weight_kwargs(scorer: ScoreFunction, sample_weight: object) -> Metadata:
    """Without metadata routing, a scorer receives `sample_weight` if it has a parameter of that name."""
    if sample_weight is None:
        return {}
    # A scorer from `make_scorer` accepts any keyword and forwards it, so inspect its metric.
    if "sample_weight" in inspect.signature(getattr(scorer, "_score_func", scorer)).parameters:
        return {"sample_weight": sample_weight}
    warnings.warn(f"the scorer {scorer} does not accept sample_weight, so it is unweighted", stacklevel=2)
    return {}


class EstimatorProxy(BaseEstimator):  # type: ignore[misc]
    """Passed to a scorer instead of a fold's model. It returns precomputed predictions for one X."""

    def __init__(self, rows: Matrix, predictions: Array) -> None:
        self.rows = rows
        self.predictions = predictions

    def predict(self, X: Matrix) -> Array:
        self._require_same_rows(X)
        return self.predictions

    def _require_same_rows(self, X: Matrix) -> None:
        if X is not self.rows:
            raise InputError(
                f"a scorer of {type(self).__name__} must predict on the X that it receives; "
                "use GridSearchCV to predict on other rows"
            )

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"{type(self).__name__} passes only a fold's predictions to a scorer, so {name!r} is unavailable"
        )


class ClassifierProxy(ClassifierMixin, EstimatorProxy):  # type: ignore[misc]
    def __init__(self, rows: Matrix, predictions: Array, decision: Floats, classes_: Array) -> None:
        super().__init__(rows, predictions)
        self.decision = decision
        self.classes_ = classes_

    def decision_function(self, X: Matrix) -> Floats:
        self._require_same_rows(X)
        return self.decision


class ProbabilityProxy(ClassifierProxy):
    def __init__(
        self,
        rows: Matrix,
        predictions: Array,
        decision: Floats,
        classes_: Array,
        compute_probabilities: Callable[[Matrix], Floats],
    ) -> None:
        super().__init__(rows, predictions, decision, classes_)
        self.compute_probabilities = compute_probabilities

    def predict_proba(self, X: Matrix) -> Floats:
        return self.compute_probabilities(X)

    def predict_log_proba(self, X: Matrix) -> Floats:
        with np.errstate(divide="ignore"):
            return np.log(self.compute_probabilities(X))


class RegressorProxy(RegressorMixin, EstimatorProxy):  # type: ignore[misc]
    pass


# scikit-learn's errors name the estimator's class, so use the names that the user knows.
ClassifierProxy.__name__ = "SVCCV"
ProbabilityProxy.__name__ = "SVCCV"
RegressorProxy.__name__ = "SVRCV"


@dataclass(frozen=True)
class OneVsRestScorer:
    """Wraps a binary scorer: one class becomes 1, scikit-learn's positive label, and all others 0."""

    scorer: ScoreFunction
    class_index: int  # in `classes_`

    def __call__(self, estimator: BaseEstimator, X: Matrix, y: Array) -> float:
        positive_label = estimator.classes_[self.class_index]
        decision = estimator.decision_function(X)
        if decision.ndim == 1:
            decision = np.column_stack([-decision, decision])
        predictions = (estimator.predict(X) == positive_label).astype(int)
        arguments = X, predictions, decision[:, self.class_index], np.array([0, 1])
        proxy = ClassifierProxy(*arguments)
        if hasattr(estimator, "predict_proba"):
            proxy = ProbabilityProxy(*arguments, partial(self._compute_probabilities, estimator))
        return float(self.scorer(proxy, X, (y == positive_label).astype(int)))

    def _compute_probabilities(self, estimator: BaseEstimator, X: Matrix) -> Floats:
        probabilities = estimator.predict_proba(X)[:, self.class_index]
        return np.column_stack([1 - probabilities, probabilities])


@dataclass(frozen=True, eq=False)
class FoldScorer(ABC):
    """Computes each metric on a fold's test rows. The result is empty if they have no weight."""

    data: AnyDataset
    X: Matrix  # the caller's X and y, since a scorer may read a frame's columns or index
    y: Matrix
    scorers: Mapping[str, ScoreFunction]
    metadata: Mapping[str, Metadata]  # by scorer, for all rows
    default_weights: Floats | None  # used if `scorers` is empty
    config: dict[str, Any] = field(default_factory=get_config)  # scikit-learn's is thread-local

    def __call__(self, decision: Floats, test_indices: Indices) -> dict[str, float]:
        weights = self.data.sample_weight
        if not len(test_indices) or (weights is not None and not weights[test_indices].any()):
            return {}
        if not self.scorers:
            test_weights = None if self.default_weights is None else self.default_weights[test_indices]
            return {DEFAULT_METRIC: self._compute_default_score(decision, test_indices, test_weights)}
        X = _safe_indexing(self.X, test_indices)
        y = _safe_indexing(self.y, test_indices)
        proxy = self._create_proxy(X, decision)
        values: dict[str, float] = {}
        with config_context(**self.config):
            for name, scorer in self.scorers.items():
                value = scorer(proxy, X, y, **self._slice_metadata(self.metadata[name], test_indices))
                values |= value if isinstance(value, Mapping) else {name: value}
        return values

    @abstractmethod
    def _compute_default_score(
        self, decision: Floats, test_indices: Indices, weights: Floats | None
    ) -> float:
        """Return the estimator's `score`, without validation, which takes longer than a small solve."""

    @abstractmethod
    def _create_proxy(self, X: Matrix, decision: Floats) -> EstimatorProxy: ...

    def _slice_metadata(self, metadata: Metadata, test_indices: Indices) -> Metadata:
        """Index the values that have one element per row, and keep the others unchanged."""
        sliced = {}
        for name, value in metadata.items():
            is_per_row = not isinstance(value, Mapping) and np.shape(value)[:1] == (self.data.rows.n,)
            sliced[name] = _safe_indexing(value, test_indices) if is_per_row else value
        return sliced


class ClassificationScorer(FoldScorer):
    data: ClassDataset

    def _compute_default_score(
        self, decision: Floats, test_indices: Indices, weights: Floats | None
    ) -> float:
        is_correct = select_codes(decision) == self.data.codes[test_indices]
        if weights is None:
            return np.count_nonzero(is_correct) / len(test_indices)
        return float(np.average(is_correct, weights=weights))

    def _create_proxy(self, X: Matrix, decision: Floats) -> EstimatorProxy:
        classes = self.data.classes
        return ClassifierProxy(X, classes[select_codes(decision)], decision, classes)

    def score_each_row(self, decision: Floats) -> dict[str, Floats]:
        """Compute each metric with every row as its own fold. A row of weight 0 gets NaN."""
        n = self.data.rows.n
        weights = self.data.sample_weight
        if not self.scorers:
            accuracy = (select_codes(decision) == self.data.codes).astype(np.float64)
            return {DEFAULT_METRIC: accuracy if weights is None else np.where(weights > 0, accuracy, np.nan)}
        values: dict[str, Floats] = {}
        for row in range(n):
            for name, value in self(decision[row : row + 1], np.array([row])).items():
                values.setdefault(name, np.full(n, np.nan))[row] = value
        return values


@dataclass(frozen=True, eq=False)
class ProbabilityScorer(ClassificationScorer):
    """Scores one fold at one grid point. It calibrates a model only if a scorer needs probabilities."""

    data: ClassDataset
    predict_proba: Callable[[Matrix], Floats] = field(kw_only=True)

    @classmethod
    def from_scorer(
        cls,
        scorer: ClassificationScorer,
        train_data: ClassDataset,
        spec: ProblemSpec,
        multiclass: str,
        settings: Settings,
    ) -> "ProbabilityScorer":
        @cache  # shared by all metrics
        def fit_model() -> Model:
            return fit_classifier(
                train_data, spec, multiclass, settings, ConvergenceWarning, calibrate=calibrate_classifier
            ).model

        return cls(**vars(scorer), predict_proba=lambda X: fit_model().predict_proba(X))

    def _create_proxy(self, X: Matrix, decision: Floats) -> EstimatorProxy:
        classes = self.data.classes
        return ProbabilityProxy(X, classes[select_codes(decision)], decision, classes, self.predict_proba)


class RegressionScorer(FoldScorer):
    data: NumericDataset

    def _compute_default_score(
        self, decision: Floats, test_indices: Indices, weights: Floats | None
    ) -> float:
        assert self.data.targets is not None
        if len(test_indices) < 2:  # R² is undefined on one row
            return math.nan
        if weights is None:
            weights = np.ones(len(test_indices))
        return compute_r2([R2Sums.from_predictions(self.data.targets[test_indices], decision, weights)])

    def _create_proxy(self, X: Matrix, decision: Floats) -> EstimatorProxy:
        return RegressorProxy(X, decision)
