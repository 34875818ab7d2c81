"""The classifiers' base class."""

from functools import partial
from typing import TYPE_CHECKING, ClassVar, cast

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from svmsolve.compute.arrays import Features, Floats, Matrix
from svmsolve.engine.options import SolverOptions
from svmsolve.errors import UnsupportedError
from svmsolve.estimators.base import ConvergenceWarning, Estimator, make_read_only
from svmsolve.estimators.validation import is_all_strings
from svmsolve.model_selection.calibration import calibrate_classifier
from svmsolve.problem import checks
from svmsolve.problem.spec import ProblemSpec
from svmsolve.problem.validation import copy_to_host, is_lazy
from svmsolve.results.model import Model
from svmsolve.tasks.datasets import ClassDataset
from svmsolve.tasks.fit import fit_classifier

if TYPE_CHECKING:
    from svmsolve.distributed.fit import PartitionedFit
    from svmsolve.distributed.partitions import Partition

LABEL_KINDS = "biU"  # the dtype kinds that can only be class labels: bool, integer and string


def _require_probability(classifier: "Classifier") -> bool:
    """The check for `available_if`, which reports this error as the cause of its own."""
    if not classifier._needs_calibration:
        raise AttributeError("predict_proba is not available when probability=False")
    return True


class Classifier(ClassifierMixin, Estimator[ClassDataset]):  # type: ignore[misc]
    """A subclass supports probabilities if it has a `probability` parameter."""

    _task = "classification"
    _stores_dense_w: ClassVar[bool] = False  # even if the support vectors would use less memory

    @property
    def _needs_calibration(self) -> bool:
        probability = getattr(self, "probability", False)
        if probability == "deprecated":  # scikit-learn's default
            return False
        return checks.validate_bool("probability", probability)

    def _is_canonical_y(self, y: ArrayLike | None) -> bool:
        if type(y) is not np.ndarray or y.ndim != 1:
            return False
        if y.dtype.kind == "f":
            return bool(np.isfinite(y).all() and (y == np.rint(y)).all())
        if y.dtype.kind == "O":  # scikit-learn warns if most labels are distinct, such as numeric strings
            return is_all_strings(y) and 2 * len(set(y)) <= len(y)
        return y.dtype.kind in LABEL_KINDS

    def _validate_with_sklearn(self, X: Features, y: ArrayLike | None) -> tuple[Matrix, ArrayLike | None]:
        X, y = super()._validate_with_sklearn(X, y)
        if not self._is_canonical_y(y):
            check_classification_targets(y)
        return X, y

    def _create_data(self, X: Matrix, y: ArrayLike | None, sample_weight: ArrayLike | None) -> ClassDataset:
        return ClassDataset.from_inputs(X, y, sample_weight, self.class_weight)

    def _fit_validated(self, data: ClassDataset, spec: ProblemSpec, solver_options: SolverOptions) -> None:
        settings = self._create_settings(spec, solver_options)
        fitted = fit_classifier(
            data,
            spec,
            self.multiclass,
            settings,
            ConvergenceWarning,
            keeps_dense_w=self._stores_dense_w,
            previous=self._get_previous_fit(settings),
            calibrate=calibrate_classifier if self._needs_calibration else None,
        )
        self._store_fit(
            fitted, fitted.gap, fitted.converged, data.rows.n, fitted.results["iteration_count"].copy()
        )
        self.classes_ = data.classes
        self._class_weight = data.class_factors

    def _fit_lazy(
        self, X: Features, y: ArrayLike | None, sample_weight: ArrayLike | None, solver_options: SolverOptions
    ) -> None:
        if self._needs_calibration:
            raise UnsupportedError(
                "probability=True is not supported for Dask input; compute the rows, or a sample, first"
            )
        super()._fit_lazy(X, y, sample_weight, solver_options)

    def _store_lazy_fit(self, fit: "PartitionedFit") -> None:
        super()._store_lazy_fit(fit)
        self.n_iter_ = np.array([len(each.history) for each in fit.result.solutions], np.int32)
        self.classes_ = fit.result.model.classes
        self._class_weight = fit.class_weights

    @property
    def class_weight_(self) -> Floats:
        """Each class's multiplier of C."""
        check_is_fitted(self)
        return cast(Floats, make_read_only(self._class_weight))

    def decision_function(self, X: Matrix) -> Floats:
        """Return scores: (rows,) for two classes, (rows, classes) for more, or (rows, pairs) for "ovo"."""
        X = self._validate_queries(X)
        with self._limit_threads():
            if self.model_.scheme == "ovo" and getattr(self, "decision_function_shape", "ovr") == "ovo":
                return self.model_.compute_pair_scores(X)
            return self.model_.decision_function(X)

    @available_if(_require_probability)  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Matrix) -> Floats:
        """Return an array of shape (rows, classes). Needs `probability=True`.

        Its argmax can differ from `predict`.
        """
        X = self._validate_probability_queries(X)
        with self._limit_threads():
            return self.model_.predict_proba(X)

    @available_if(_require_probability)  # type: ignore[untyped-decorator]
    def predict_log_proba(self, X: Matrix) -> Floats:
        """Return the logarithm of `predict_proba`."""
        X = self._validate_probability_queries(X)
        with self._limit_threads():
            return self.model_.predict_log_proba(X)

    def _validate_probability_queries(self, X: Matrix) -> Matrix:
        X = self._validate_queries(X)
        if self.model_.sigmoids is None:
            raise NotFittedError("predict_proba is not available when fitted with probability=False")
        return X

    @property
    def probA_(self) -> Floats:
        """Each problem's A. Its first class has probability 1 / (1 + exp(A f + B)), where f > 0 favors it."""
        check_is_fitted(self)
        sigmoids = self.model_.sigmoids
        return cast(Floats, make_read_only(np.empty(0) if sigmoids is None else -sigmoids.slopes))

    @property
    def probB_(self) -> Floats:
        """Each problem's B; see `probA_`. Both are empty without `probability=True`."""
        check_is_fitted(self)
        sigmoids = self.model_.sigmoids
        return cast(Floats, make_read_only(np.empty(0) if sigmoids is None else sigmoids.offsets))

    def score(self, X: Matrix, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the weighted accuracy. On Dask input it takes one pass."""
        if not is_lazy(X):
            return float(super().score(X, copy_to_host(y), copy_to_host(sample_weight)))
        X = self._validate_queries(X)
        sums = self._map_partitions(partial(_sum_correct_weight, self.model_), X, y, sample_weight)
        correct_weight, total_weight = np.sum(sums, axis=0)
        return float(correct_weight / total_weight)


def _sum_correct_weight(model: Model, partition: "Partition") -> tuple[float, float]:
    return partition.weights[
        model.predict(partition.rows.to_matrix()) == partition.y
    ].sum(), partition.weights.sum()
