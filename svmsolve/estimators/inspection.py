"""The estimators' inspection methods: per-row margins and zones, and explanations of predictions."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from svmsolve.certificate.rounding import MARGIN_TOLERANCE
from svmsolve.compute.arrays import Features, Floats, Matrix, RowIndex
from svmsolve.errors import InputError, UnsupportedError
from svmsolve.estimators.state import Memo, decode_state, encode_state
from svmsolve.problem.validation import is_lazy
from svmsolve.results.explanation import Explanation
from svmsolve.results.fit_result import ClassifierFit, SingleProblemFit
from svmsolve.results.least_margins import compute_least_margins
from svmsolve.results.model import Model
from svmsolve.results.row_results import OneClassRows, TubeRows
from svmsolve.tasks.labels import get_row_index, validate_labels, validate_targets

if TYPE_CHECKING:
    import pandas as pd


class InspectableEstimator(BaseEstimator):  # type: ignore[misc]
    """A base class of `Estimator`, whose fitted attributes it reads."""

    model_: Model

    def __getstate__(self) -> dict[str, Any]:
        memo: Memo = {}
        return {
            name: encode_state(value, memo) if _is_fitted_attribute(name) else value
            for name, value in self._collect_state().items()
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        memo: Memo = {}
        super().__setstate__(
            {
                name: decode_state(value, memo) if _is_fitted_attribute(name) else value
                for name, value in state.items()
            }
        )

    def _collect_state(self) -> dict[str, Any]:
        """The attributes that a pickle or a copy keeps."""
        return dict(super().__getstate__())

    def explain(self, x: Any, rival: Any = None) -> Explanation:
        """Return the features, or with a kernel the training rows, that contribute most to one prediction.

        With three or more classes, the predicted class is compared with `rival`, by default the runner-up.
        """
        check_is_fitted(self)
        model = self.model_
        if hasattr(self, "feature_names_in_"):
            model = replace(model, columns=tuple(self.feature_names_in_))
        index = getattr(getattr(self, "_fitted", None), "index", None)
        with self._limit_threads():
            return model.explain(x, rival, index=index)

    def to_frame(self, X: Features | None = None, y: ArrayLike | None = None) -> "pd.DataFrame":
        """Return per-row results for the training rows, or for X and y, with the input's index.

        A classifier reports the label, prediction, minimum margin, zone and rival class. The other estimators
        return their solution's frame. After a fit on Dask input, the training frame is a Dask data frame.
        """
        check_is_fitted(self)
        if X is None:
            if y is not None:
                raise InputError("to_frame received y without X; pass both or neither")
            return self._build_training_frame()
        if is_lazy(X) or is_lazy(y):
            raise UnsupportedError("to_frame(X, y) does not support Dask input; compute the rows first")
        rows = self._validate_queries(X)
        with self._limit_threads():
            return self._build_query_frame(rows, y, get_row_index(X, y))

    def _build_training_frame(self) -> "pd.DataFrame":
        if not hasattr(self, "_fitted"):
            raise UnsupportedError(
                f"a {type(self).__name__} has no per-row results after pickling, copying or assigning "
                "weights; call to_frame(X, y)"
            )
        fitted = self._fitted
        if isinstance(fitted, ClassifierFit):
            return fitted.least_margins.to_frame()
        return fitted.solution.to_frame() if isinstance(fitted, SingleProblemFit) else fitted.to_frame()

    def _build_query_frame(self, X: Matrix, y: ArrayLike | None, index: RowIndex | None) -> "pd.DataFrame":
        """Return the training frame's columns except α and β, which only training rows have."""
        model = self.model_
        tolerances = self._get_zone_tolerances()
        if model.task == "classification":
            labels = validate_labels(y, model.validate_rows(X).n)
            return compute_least_margins(model, X, labels, tolerances, index).to_frame()
        scores = model.decision_function(X)
        zero_beta = np.zeros(len(scores))
        if model.task == "one_class":
            return OneClassRows(tolerances[0], zero_beta, scores).to_frame(index).drop(columns="alpha")
        epsilon = self.solutions_[0].epsilon if hasattr(self, "solutions_") else self.epsilon
        rows = TubeRows(tolerances[0], zero_beta, scores, validate_targets(y, len(scores)), epsilon)
        return rows.to_frame(index).drop(columns="beta")

    def _get_zone_tolerances(self) -> Floats:
        fitted = getattr(self, "_fitted", None)
        if isinstance(fitted, ClassifierFit):  # avoids building the solutions
            return np.asarray(fitted.results["zone_tolerance"])
        if hasattr(self, "solutions_"):
            return np.array([fit.zone_tolerance for fit in self.solutions_])
        return np.array([MARGIN_TOLERANCE])


def _is_fitted_attribute(name: str) -> bool:
    """The others are parameters, or were set by the user."""
    return name.startswith("_") or name.endswith("_")
