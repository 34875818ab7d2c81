"""The regressors' base class, and R² from sums that can be computed per partition."""

from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin

from svmsolve.compute.arrays import Features, Floats, Matrix
from svmsolve.errors import InputError
from svmsolve.estimators.base import SingleProblemEstimator
from svmsolve.estimators.validation import NUMERIC_KINDS
from svmsolve.problem.validation import copy_to_host, is_lazy
from svmsolve.results.model import Model

if TYPE_CHECKING:
    from svmsolve.distributed.partitions import Partition


class Regressor(RegressorMixin, SingleProblemEstimator):  # type: ignore[misc]
    _task = "regression"

    def fit(self, X: Features, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the model and return the estimator. `sample_weight` multiplies each row's C."""
        return self._fit(X, y, sample_weight)

    def _is_canonical_y(self, y: ArrayLike | None) -> bool:
        return type(y) is np.ndarray and y.ndim == 1 and y.dtype.kind in NUMERIC_KINDS

    def score(self, X: Matrix, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the weighted R². On Dask input it takes one pass."""
        if not is_lazy(X):
            return float(super().score(X, copy_to_host(y), copy_to_host(sample_weight)))
        X = self._validate_queries(X)
        return compute_r2(self._map_partitions(partial(_sum_partition, self.model_), X, y, sample_weight))


class R2Sums(NamedTuple):
    """The weighted sufficient statistics for R² of a subset of the rows."""

    total_weight: float
    target_mean: float
    total_squares: float  # Σ (y − mean)²
    residual_squares: float  # Σ (y − prediction)²

    @classmethod
    def from_predictions(cls, targets: Floats, predictions: Floats, weights: Floats) -> "R2Sums":
        total_weight = float(weights.sum())
        if not total_weight:
            return cls(0.0, 0.0, 0.0, 0.0)
        target_mean = _compute_mean(targets, weights)
        total_squares = float(weights @ (targets - target_mean) ** 2)
        residual_squares = float(weights @ (targets - predictions) ** 2)
        return cls(total_weight, target_mean, total_squares, residual_squares)


def compute_r2(subsets: list[R2Sums]) -> float:
    """As in scikit-learn, a constant target scores 1 if it is predicted exactly, and otherwise 0."""
    weights, means, total_squares, residual_squares = np.array(subsets).T
    if not weights.any():
        raise InputError("every sample_weight is zero; score needs at least one positive weight")
    pooled_squares = total_squares.sum() + weights @ (means - _compute_mean(means, weights)) ** 2
    if pooled_squares == 0:
        return float(residual_squares.sum() == 0)
    return float(1 - residual_squares.sum() / pooled_squares)


def _compute_mean(values: Floats, weights: Floats) -> float:
    """Shift by one of the values first, so that the mean of equal values is exact."""
    shift = values[weights.argmax()]
    return float(shift + weights @ (values - shift) / weights.sum())


def _sum_partition(model: Model, partition: "Partition") -> R2Sums:
    return R2Sums.from_predictions(partition.y, model.predict(partition.rows.to_matrix()), partition.weights)
