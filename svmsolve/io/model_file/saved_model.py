"""The content of a model file: a model, its preprocessing and its certificates."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, cast

import numpy as np
import scipy
from numpy.typing import ArrayLike

from svmsolve.certificate.zones import ZONES, AnyZone
from svmsolve.compute.arrays import Array, Floats, Matrix, RowIndex, is_sparse_matrix
from svmsolve.engine.reporting import SolveStatus
from svmsolve.errors import InputError, UnsupportedError
from svmsolve.io.column_encoding import ColumnEncoding
from svmsolve.io.libsvm.features import KernelColumns, NumberedFeatures
from svmsolve.io.model_file.origin import ModelOrigin
from svmsolve.io.preprocessing import Preprocessing
from svmsolve.io.scaling import ColumnScaling
from svmsolve.io.tables.features import NumericColumn
from svmsolve.problem.spec import ProblemSpec, TaskName
from svmsolve.problem.validation import copy_to_host, is_lazy, validate_rows
from svmsolve.results.explanation import Explanation, to_single_row
from svmsolve.results.fit_result import ClassifierFit
from svmsolve.results.formatting import format_text_table
from svmsolve.results.lazy import map_rows
from svmsolve.results.least_margins import LeastMargins, compute_least_margins
from svmsolve.results.model import Model
from svmsolve.results.scorers import KernelScorer
from svmsolve.results.solution import Solution
from svmsolve.results.summary import RowCounts, SolveSummary, describe_failure
from svmsolve.tasks.labels import get_row_index

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator
    from sklearn.utils import Tags

type Savable = SolveSummary | ClassifierFit | SavedModel | BaseEstimator

MAX_PRINTED_CLASSES = 12  # keeps the summary within one line
IMPORTED_ZONE_TOLERANCE = 1e-3  # the default stopping tolerance of LIBSVM
ESTIMATOR_TYPES = {"classification": "classifier", "regression": "regressor", "one_class": "outlier_detector"}


@dataclass(frozen=True, eq=False, repr=False)
class SavedModel:
    """A model and its certificates, with no per-row results. It takes X as it was before preprocessing.

    Attributes:
        certificates: Each problem's summary, which has `degenerate` and `doubt` too.
        preprocessing: The preprocessing that `svmsolve train` fitted, or None.
        encoding: A pipeline's column selection, imputation and one-hot encoding, or None.
        origin: An imported model's `tool` and `model_type`, or None. Such a model has no certificates.
        scaling: A pipeline's `shifts`, `divisors` and `limits`, or None.
        task, nu: As given.
        primal, dual: The objectives, summed over the problems.
        gap, status: Those of the worst problem.
        converged, certified, exact: Whether that holds for every problem.
    """

    model: Model
    certificates: tuple[SolveSummary, ...]
    preprocessing: Preprocessing | None = None
    scores_pairs: bool = False  # as an SVC with decision_function_shape="ovo" does
    scaling: ColumnScaling | None = None  # a pipeline's
    row_counts: RowCounts | None = None  # of a classifier; a file of version 1 has none
    encoding: ColumnEncoding | None = None  # a pipeline's, applied before `scaling`
    origin: ModelOrigin | None = None  # of an imported model, whose `certificates` are empty

    @classmethod
    def from_fitted(cls, fitted: Savable) -> "SavedModel":
        if isinstance(fitted, SavedModel):
            return fitted
        if isinstance(fitted, ClassifierFit):
            model = _with_row_names(fitted.model, fitted.index)
            return cls(model, tuple(fitted.solutions), row_counts=fitted.row_counts)
        if isinstance(fitted, Solution):
            return cls(_with_row_names(fitted.model, fitted.index), (fitted,))
        if type(fitted) is SolveSummary:
            raise InputError("this certificate has no model; save the model that it belongs to")
        if isinstance(fitted, SolveSummary):  # of a pickled linear estimator, or of a fit on Dask input
            return cls(cast(Solution, fitted).model, (fitted,))
        if is_composite(fitted):
            return cls.from_pipeline(fitted)
        if not hasattr(fitted, "model_"):
            raise InputError(_explain_unsavable(fitted))
        if not hasattr(fitted, "solutions_"):
            raise InputError(
                f"this {type(fitted).__name__} has no certificate to save, since coef_ or intercept_ was "
                "changed after the fit"
            )
        _require_own_prediction(type(fitted))
        training = getattr(fitted, "_fitted", None)  # a pickled linear estimator drops this
        counts = (
            training.row_counts
            if isinstance(training, ClassifierFit)
            else getattr(fitted, "_row_counts", None)
        )
        model = _with_row_names(fitted.model_, getattr(training, "index", None))
        if hasattr(fitted, "feature_names_in_"):
            model = replace(model, columns=tuple(fitted.feature_names_in_))
        scores_pairs = model.scheme == "ovo" and getattr(fitted, "decision_function_shape", None) == "ovo"
        return cls(model, tuple(fitted.solutions_), scores_pairs=scores_pairs, row_counts=counts)

    @classmethod
    def from_pipeline(
        cls, pipeline: "BaseEstimator", importer: "Callable[[BaseEstimator], SavedModel] | None" = None
    ) -> "SavedModel":
        """From a pipeline or a search. `importer` converts a last step that is not an svmsolve estimator."""
        from svmsolve.io.model_file.pipelines import unpack_pipeline  # imports scikit-learn

        estimator, columns, encoding, scaling = unpack_pipeline(pipeline, is_import=importer is not None)
        saved = (importer or cls.from_fitted)(estimator)
        return replace(saved, model=replace(saved.model, columns=columns), encoding=encoding, scaling=scaling)

    def predict(self, X: Matrix) -> Array:
        """Labels, values, or 1 for an inlier and −1 for an outlier."""
        return self._apply_to_raw(Model.predict, X)

    def decision_function(self, X: Matrix) -> Floats:
        """The scores, identical to those before saving. For regression they are the predictions."""
        return self._apply_to_raw(
            Model.compute_pair_scores if self.scores_pairs else Model.decision_function, X
        )

    def predict_proba(self, X: Matrix) -> Floats:
        """One column for each of `classes`. It requires `probability` to be true."""
        return self._apply_to_raw(Model.predict_proba, X)

    def predict_log_proba(self, X: Matrix) -> Floats:
        """The logarithm of `predict_proba`."""
        return self._apply_to_raw(Model.predict_log_proba, X)

    def score(self, X: Matrix, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """The accuracy, or R² for regression. A one-class model's labels are 1 and −1."""
        from sklearn import metrics

        metric = metrics.r2_score if self.task == "regression" else metrics.accuracy_score
        return float(metric(y, self.predict(X), sample_weight=sample_weight))

    def fit(self, X: Matrix, y: ArrayLike | None = None) -> NoReturn:
        """Raises an error. scikit-learn's inspection functions require that the method exists."""
        raise UnsupportedError(
            "a loaded model cannot be fitted again; fit an estimator, such as svmsolve.SVC"
        )

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __sklearn_tags__(self) -> "Tags":
        from sklearn.utils import ClassifierTags, RegressorTags, Tags, TargetTags

        return Tags(
            estimator_type=ESTIMATOR_TYPES[self.task],
            target_tags=TargetTags(required=self.task != "one_class"),
            classifier_tags=ClassifierTags() if self.task == "classification" else None,
            regressor_tags=RegressorTags() if self.task == "regression" else None,
        )

    def explain(self, x: Any, rival: Any = None) -> Explanation:
        """As an estimator's `explain`. It shows the row's values after preprocessing."""
        row = self.prepared(to_single_row(x) if self.encoding is None else _to_raw_row(x))
        names: Any = None if self.encoding is None else self.encoding.feature_names
        if self.preprocessing is not None:
            features = self.preprocessing.features
            names = (
                features.layout.feature_indices if isinstance(features, NumberedFeatures) else features.names
            )
        return self.widen_model(row).explain(row, rival, feature_names=names)

    def least_margins(self, X: Matrix, y: ArrayLike) -> LeastMargins:
        """Each labeled row's minimum margin and zone, for a classifier."""
        rows = self.prepared(X)
        return compute_least_margins(
            self.widen_model(rows), rows, y, self.zone_tolerances, get_row_index(X, y)
        )

    def prepared(self, X: Matrix) -> Matrix:
        """X after the preprocessing, or a pipeline's steps."""
        X = copy_to_host(X)
        if self.origin is not None and self._has_numbered_features and not is_sparse_matrix(X):
            X = validate_rows(X).to_matrix()
            if X.shape[1] == self.model.n_features:
                return X
            X = scipy.sparse.csr_matrix(X)  # the file does not record the feature count, so allow any
        if self.encoding is not None:
            X = self.encoding.transform(X)
        return self.apply_scaling(X if self.preprocessing is None else self.preprocessing.transform(X))

    @property
    def _has_numbered_features(self) -> bool:
        return self.preprocessing is not None and isinstance(self.preprocessing.features, NumberedFeatures)

    def _apply_to_raw(self, method: Callable[[Model, Matrix], Array], X: Matrix) -> Array:
        if (self.scaling or self.encoding or self.origin) and is_lazy(X):
            return cast(Array, map_rows(partial(self._apply_to_raw, method), X))
        X = self.prepared(X)
        return method(self.widen_model(X), X)

    def apply_scaling(self, X: Matrix) -> Matrix:
        """X after any pipeline's scalers."""
        return X if self.scaling is None else self.scaling.transform(self.model.validate_rows(X).to_matrix())

    def widen_model(self, prepared: Matrix) -> Model:
        """Return the model, widened if preprocessed LIBSVM text has features absent in training."""
        if self.preprocessing is not None and prepared.shape[1] > self.model.n_features:
            return self.model.pad_features(prepared.shape[1])
        return self.model

    @property
    def probability(self) -> bool:
        """Whether it was fitted with probabilities."""
        return self.model.sigmoids is not None

    @property
    def classes(self) -> Array:
        """The sorted labels, in their original type: none for regression, and −1 and 1 for one-class."""
        return self.model.classes

    @property
    def classes_(self) -> Array:
        """A classifier's `classes`, under scikit-learn's name."""
        if self.task != "classification":
            raise AttributeError(f"classes_ exists for classification only, not task={self.task!r}")
        return self.classes

    @property
    def zone_tolerances(self) -> Floats:
        """For each problem, the largest distance from the margin at which a row counts as on it."""
        if self.origin is not None:
            return np.full(len(self.model.scorer.b), IMPORTED_ZONE_TOLERANCE)
        return np.array([certificate.zone_tolerance for certificate in self.certificates])

    def _require_certificates(self) -> tuple[SolveSummary, ...]:
        if not self.certificates:
            raise AttributeError(
                "an imported model has no certificate; svmsolve.audit computes one from data"
            )
        return self.certificates

    @property
    def form(self) -> ProblemSpec:
        """The problem as it was given, with its `C`, `loss`, `kernel`, `penalty` and `l1_ratio`."""
        return self.certificates[0].form if self.origin is None else self.origin.form

    @property
    def task(self) -> TaskName:
        return self.form.task

    @property
    def nu(self) -> float | None:
        return self.form.nu if self.origin is None else self.origin.get_parameter("nu")

    @property
    def epsilon(self) -> float | None:
        """The half-width of the regression tube, whether given or fitted. Otherwise None."""
        return self.certificates[0].epsilon if self.origin is None else self.origin.get_parameter("epsilon")

    @property
    def rho(self) -> float | None:
        """As a solution's. For a multiclass model it is None, and each of `certificates` has its own."""
        if self.origin is not None and self.task == "one_class":
            return -float(self.b)
        return self.certificates[0].rho if len(self.certificates) == 1 else None

    @property
    def _has_one_problem(self) -> bool:
        return len(self.model.scorer.b) == 1

    @property
    def w(self) -> Matrix:
        """For the linear kernel, the weights of the preprocessed or scaled features.

        With more than two classes it has a row for each problem, and is a CSR matrix if the model keeps
        sparse support vectors in place of a dense w.
        """
        scorer = self.model.scorer
        if isinstance(scorer, KernelScorer):
            raise AttributeError(f"w exists for the linear kernel only, not kernel={scorer.kernel.name!r}")
        return scorer.w[0] if self._has_one_problem else scorer.w

    @property
    def b(self) -> float | Floats:
        """The intercept, or with more than two classes, one for each problem."""
        b = self.model.scorer.b
        return float(b[0]) if self._has_one_problem else b

    @property
    def primal(self) -> float:
        return sum(certificate.primal for certificate in self._require_certificates())

    @property
    def dual(self) -> float:
        return sum(certificate.dual for certificate in self._require_certificates())

    @property
    def gap(self) -> float:
        return self._worst_certificate.gap

    @property
    def status(self) -> SolveStatus:
        return self._worst_certificate.status

    @property
    def converged(self) -> bool:
        return self.origin is None and all(certificate.converged for certificate in self.certificates)

    @property
    def certified(self) -> bool:
        return self.origin is None and all(certificate.certified for certificate in self.certificates)

    @property
    def exact(self) -> bool:
        return self.origin is None and all(certificate.exact for certificate in self.certificates)

    @property
    def zone_counts(self) -> dict[AnyZone, int]:
        """The number of training rows in each zone. From a version 1 file, summed over the problems."""
        if self.row_counts is not None:
            return dict(self.row_counts.zones)
        counts = [certificate.zone_counts for certificate in self._require_certificates()]
        return {zone: sum(count[zone] for count in counts) for zone in ZONES[self.task]}

    @property
    def n_support(self) -> int:
        """The number of support vectors, counted in the same way as `zone_counts`."""
        if self.row_counts is not None:
            return self.row_counts.support_count
        if self.origin is not None and isinstance(self.model.scorer, KernelScorer):
            return len(self.model.scorer.support)
        return sum(certificate.n_support for certificate in self._require_certificates())

    @property
    def _worst_certificate(self) -> SolveSummary:
        return max(
            self._require_certificates(), key=lambda certificate: (not certificate.converged, certificate.gap)
        )

    def __repr__(self) -> str:
        if self.origin is not None:
            return self.origin.describe_model(self.model)
        if self._has_one_problem:
            return repr(self._worst_certificate)
        count = len(self.classes)
        worst = self._worst_certificate
        form = self.form
        status_text = f"certified to tol={worst.tol:g}"
        if not self.converged:
            status_text = describe_failure(worst)
        elif doubt := next(
            (certificate.doubt for certificate in self.certificates if certificate.doubt), None
        ):
            status_text = f"converged, but not certified: {doubt}"
        class_list = ", ".join(map(repr, self.classes[:MAX_PRINTED_CLASSES].tolist()))
        if count > MAX_PRINTED_CLASSES:
            class_list += ", ..."
        scheme = "one-vs-one" if self.model.scheme == "ovo" else "one-vs-rest"
        zones = ", ".join(f"{rows:,} {zone.label}" for zone, rows in self.zone_counts.items())
        suffix = ", summed over the problems" if self.row_counts is None else ""
        summary_rows = [
            ("  classes", class_list),
            ("  problems", f"{len(self.certificates):,}, {scheme}"),
            ("  objective", f"{self.primal:.10g} (dual {self.dual:.10g}), summed over the problems"),
            ("  gap", f"{self.gap:.1e} at worst ({status_text})"),
            ("  support", f"{self.n_support:,} support vectors{suffix}"),
            ("  zones", f"{zones}{suffix}"),
        ]
        parameters = f"C={form.C:g}" if form.has_C else f"nu={form.nu:g}"
        if form.penalty != "l2":
            parameters += f", {form.penalty} penalty"
        return (
            f"{form.model_name} for {count:,} classes on {self.model.n_features:,} features: "
            f"{form.kernel} kernel, {form.loss} loss, {parameters}\n{format_text_table(summary_rows, 2)}"
        )


def is_composite(value: object) -> bool:
    """Whether it is a pipeline, or a search of scikit-learn."""
    return hasattr(value, "steps") or (hasattr(value, "estimator") and hasattr(value, "refit"))


def _to_raw_row(x: Any) -> Matrix:
    """Like `to_single_row`, for a row that may hold text."""
    return to_single_row(np.array(x, object) if isinstance(x, list | tuple) else x)


def get_feature_scaling(saved: SavedModel) -> ColumnScaling | None:
    """Return the scaling of the pipeline or the preprocessing, if any. One-hot features are unscaled."""
    if saved.preprocessing is None:
        return saved.scaling
    features = saved.preprocessing.features
    if isinstance(features, KernelColumns) or features.scale == "none":
        return None
    if isinstance(features, NumberedFeatures):
        divisors = np.array(features.divisors)
        return ColumnScaling(np.array(features.shifts or np.zeros(len(divisors))), divisors)
    columns = [column for column in features.columns for _ in column.names]
    return ColumnScaling(
        np.array([column.shift if isinstance(column, NumericColumn) else 0.0 for column in columns]),
        np.array([column.divisor if isinstance(column, NumericColumn) else 1.0 for column in columns]),
    )


def _require_own_prediction(estimator_type: type) -> None:
    for name in "predict", "decision_function", "predict_proba":
        owner = next((base for base in estimator_type.__mro__ if name in vars(base)), None)
        if owner is not None and not owner.__module__.startswith("svmsolve."):
            raise InputError(
                f"{owner.__name__} overrides {name}, and a model file contains no code; "
                "fit the svmsolve class itself, or use pickle"
            )


def _with_row_names(model: Model, index: RowIndex | None) -> Model:
    """Attach the training data's index labels to the support vectors."""
    scorer = model.scorer
    if index is None or not isinstance(scorer, KernelScorer):
        return model
    return replace(model, scorer=replace(scorer, names=scorer.get_row_names(index)))


def _explain_unsavable(value: object) -> str:
    value_type = type(value)
    if value_type.__module__.startswith("sklearn.svm."):
        return (
            f"this is a {value_type.__module__}.{value_type.__name__}; call svmsolve.import_model on it first"
        )
    if not value_type.__module__.startswith("svmsolve."):
        return (
            "expected a solution, a fitted svmsolve estimator or a pipeline that ends in one, or a loaded "
            f"model, not a {value_type.__module__}.{value_type.__name__}"
        )
    if hasattr(value, "cv_results_"):
        return f"this {value_type.__name__} has no model, since refit=False; fit it with refit=True"
    if hasattr(value, "fit"):
        return f"this {value_type.__name__} is not fitted; call fit first"
    return f"a {value_type.__name__} is not a single model; save one of its solutions"
