"""The estimators' base classes: input validation, options, fitting, prediction and fitted attributes."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike
from sklearn import exceptions, get_config
from sklearn.utils import Tags
from sklearn.utils.metadata_routing import AutoRequestMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from svmsolve import errors
from svmsolve.compute.arrays import Array, Features, Floats, Indices, Matrix
from svmsolve.compute.matrix.rows import Rows
from svmsolve.compute.threads import limit_threads
from svmsolve.engine.options import OptionValue, SolverOptions, select_options
from svmsolve.engine.warm_start import supports_warm_start
from svmsolve.estimators.inspection import InspectableEstimator
from svmsolve.estimators.validation import (
    VALIDATION_OPTIONS,
    is_canonical_matrix,
    try_convert_queries,
    unwrap_pandas,
)
from svmsolve.problem import checks
from svmsolve.problem.spec import ProblemOptions, ProblemSpec, TaskName
from svmsolve.problem.validation import ItemRows, check_sparse, copy_to_host, is_lazy, wrap_items
from svmsolve.results.fit_result import FitResult, SingleProblemFit
from svmsolve.results.lazy import create_empty_like
from svmsolve.results.model import Model
from svmsolve.results.scorers import FactoredScorer, KernelScorer, LinearScorer
from svmsolve.results.solution import Solution
from svmsolve.solvers.protocol import Settings
from svmsolve.tasks.datasets import ClassDataset, NumericDataset
from svmsolve.tasks.diagnostics import warn_if_uninformative
from svmsolve.tasks.fit import fit_single_problem
from svmsolve.tasks.labels import get_row_index, validate_labels, validate_targets

if TYPE_CHECKING:
    from svmsolve.distributed.fit import PartitionedFit
    from svmsolve.distributed.partitions import Partition
    from svmsolve.distributed.solution import LazyFit
    from svmsolve.onnx.converter import Converter


# Defined here because svmsolve.errors must not import scikit-learn.
class ConvergenceWarning(errors.ConvergenceWarning, exceptions.ConvergenceWarning):  # type: ignore[misc]
    """A fit ended before its gap reached `tol`. A filter on either library's warning matches it."""


def make_read_only(matrix: Matrix, sparse_interface: str = "spmatrix") -> Matrix:
    """Return a read-only view. Prediction ignores the fitted attributes, so a write to one must fail."""
    if sp.issparse(matrix):
        csr = sp.csr_array if sparse_interface == "sparray" else sp.csr_matrix
        return csr((make_read_only(matrix.data), matrix.indices, matrix.indptr), matrix.shape)
    view = matrix.view()
    view.flags.writeable = False
    return view


class Estimator[Data: (ClassDataset, NumericDataset)](AutoRequestMixin, InspectableEstimator):  # type: ignore[misc]
    """A subclass defines how y is validated and how the problems are solved.

    Its parameters are passed to `ProblemOptions` and `SolverOptions` by name.

    Attributes:
        gap_: The largest relative duality gap of any problem. It is 1 while a certificate is deferred.
        n_iter_: The number of outer iterations.
        fit_status_: 0 if every problem converged, otherwise 1.
        model_: The underlying predictor, which does not need scikit-learn.
    """

    _task: ClassVar[TaskName]
    _supports_dask: ClassVar[bool] = False
    _has_global_class_weights: ClassVar[bool] = True  # see `ClassDataset`

    model_: Model
    n_features_in_: int
    _fitted: "FitResult | LazyFit"

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def set_params(self, **params: Any) -> Self:
        """As in scikit-learn. A new `device` also applies to the predictions of a fitted model."""
        super().set_params(**params)
        if "device" in params and hasattr(self, "model_"):
            self.model_ = self.model_.to_device(self.device)
        return self

    def _is_canonical_y(self, y: ArrayLike | None) -> bool:
        """Whether scikit-learn's validation would return y unchanged."""
        raise NotImplementedError

    def _validate_with_sklearn(self, X: Features, y: ArrayLike | None) -> tuple[Matrix, ArrayLike | None]:
        """Also sets `n_features_in_` and `feature_names_in_`."""
        return cast(tuple[Matrix, Array], validate_data(self, X, y, **VALIDATION_OPTIONS))

    def _create_data(self, X: Matrix, y: ArrayLike | None, sample_weight: ArrayLike | None) -> Data:
        raise NotImplementedError

    def _fit_validated(self, data: Data, spec: ProblemSpec, solver_options: SolverOptions) -> None:
        """Solve, and set the fitted attributes."""
        raise NotImplementedError

    def _fit(self, X: Features, y: ArrayLike | None, sample_weight: ArrayLike | None) -> Self:
        solver_options = self._get_solver_options(progress=True if self.verbose else None)
        with limit_threads(solver_options.validated_threads):
            if self._supports_dask and any(map(is_lazy, (X, y, sample_weight))):
                self._fit_lazy(X, y, sample_weight, solver_options)
            else:
                data = self._validate_training_data(X, y, sample_weight)
                self._fit_validated(data, self._create_spec(data), solver_options)
        return self

    def _validate_training_data(
        self, X: Matrix, y: ArrayLike | None, sample_weight: ArrayLike | None
    ) -> Data:
        if any(map(is_lazy, (X, y, sample_weight))):  # scikit-learn's validation would load it into memory
            raise errors.UnsupportedError(
                f"{type(self).__name__} does not support Dask input; use SVC, SVR, LinearSVC or LinearSVR"
            )
        index = get_row_index(X, y)
        X, y = wrap_items(X, self.kernel), copy_to_host(y)
        unwrapped = unwrap_pandas(X, y)
        if isinstance(X, ItemRows):
            _, y = self._validate_with_sklearn(X.to_matrix(), y)
            del self.n_features_in_
        elif is_canonical_matrix(unwrapped.X) and self._is_canonical_y(unwrapped.y):  # the fast path
            X, y, feature_names = unwrapped
            self.n_features_in_ = X.shape[1]
            self.__dict__.pop("feature_names_in_", None)
            if feature_names is not None:
                self.feature_names_in_ = feature_names
        else:
            check_sparse(X)
            X, y = self._validate_with_sklearn(X, y)
        data = self._create_data(X, y, sample_weight)
        return data if index is None else replace(data, index=index)

    def _get_problem_options(self, **overrides: OptionValue) -> ProblemOptions:
        values = vars(self) | {"task": self._task} | overrides
        for name in "epsilon", "nu":
            if name in values:  # reject None, which in `ProblemOptions` would select another model
                checks.validate_number(name, values[name])
        return select_options(ProblemOptions, values)

    def _create_spec(self, data: Data, /, **overrides: OptionValue) -> ProblemSpec:
        return data.create_form(self._get_problem_options(**overrides), thorough=False)

    def _get_solver_options(self, progress: bool | None) -> SolverOptions:
        max_iter = None if self.max_iter == -1 else self.max_iter
        return select_options(SolverOptions, vars(self) | {"max_iter": max_iter, "progress": progress})

    def _create_settings(self, spec: ProblemSpec, solver_options: SolverOptions) -> Settings:
        return replace(
            solver_options.create_settings(spec),
            limit_polish_cost=True,
            allows_limit_model=True,
            keeps_row_hashes=checks.validate_bool("warm_start", self.warm_start),
        )

    def _get_previous_fit(self, settings: Settings) -> FitResult | Model | None:
        """The fit to start from. After a pickle or Dask input, a linear estimator has only its model."""
        if not (self.warm_start and supports_warm_start(settings)):
            return None
        fitted = getattr(self, "_fitted", None)
        return fitted if isinstance(fitted, FitResult) else getattr(self, "model_", None)

    def _fit_lazy(
        self, X: Features, y: ArrayLike | None, sample_weight: ArrayLike | None, solver_options: SolverOptions
    ) -> None:
        from svmsolve.distributed.fit import solve_partitioned
        from svmsolve.distributed.problem_setup import ClassOptions

        class_options = ClassOptions(
            getattr(self, "class_weight", None),
            getattr(self, "multiclass", None),
            self._has_global_class_weights,
        )
        fit = solve_partitioned(
            X,
            y,
            sample_weight,
            class_options,
            self._get_problem_options(),
            solver_options,
            ConvergenceWarning,
        )
        validate_data(self, create_empty_like(X), skip_check_array=True)
        self._store_lazy_fit(fit)

    def _store_lazy_fit(self, fit: "PartitionedFit") -> None:
        fitted = fit.result
        solutions = fitted.solutions
        is_converged = all(each.converged for each in solutions)
        iteration_count = max(len(each.history) for each in solutions)
        self._store_fit(
            fitted, max(each.gap for each in solutions), is_converged, fitted.row_count, iteration_count
        )

    def _store_fit(
        self,
        fitted: "FitResult | LazyFit",
        gap: float,
        is_converged: bool,
        row_count: int,
        iteration_count: int | Array,
    ) -> None:
        self._fitted = fitted
        self.model_ = fitted.model
        self._sparse_interface = get_config()["sparse_interface"]  # scikit-learn applies it at fit time
        self.gap_ = gap
        self.fit_status_ = int(not is_converged)
        self.shape_fit_ = (row_count,) if self.model_.takes_items else (row_count, self.model_.n_features)
        self.n_iter_ = iteration_count

    @property
    def solutions_(self) -> list[Solution]:
        """One solution per problem. There are several only with three or more classes."""
        check_is_fitted(self)
        return cast(list[Solution], self._fitted.solutions)

    @property
    def _sign(self) -> float:
        """In scikit-learn's one-vs-one, the first class of a pair is the positive one."""
        return -1.0 if self.model_.scheme == "ovo" else 1.0

    @property
    def intercept_(self) -> Floats:
        """Each problem's b, with scikit-learn's sign."""
        check_is_fitted(self)
        return cast(Floats, make_read_only(self._sign * self.model_.scorer.b))

    def _validate_queries(self, X: Matrix) -> Matrix:
        check_is_fitted(self)
        X = copy_to_host(X)
        if self.model_.takes_items:
            return X
        if is_lazy(X):
            validate_data(self, create_empty_like(X), reset=False, skip_check_array=True)
            return X
        queries = try_convert_queries(X, self.n_features_in_, getattr(self, "feature_names_in_", None))
        if queries is not None:
            return queries
        check_sparse(X)
        return validate_data(self, X, reset=False, **VALIDATION_OPTIONS)

    def predict(self, X: Matrix) -> Array:
        """Return class labels, regression values, or 1 for an inlier and −1 for an outlier."""
        X = self._validate_queries(X)
        with self._limit_threads():
            return self.model_.predict(X)

    def _create_onnx_converter(self) -> "Converter":
        check_is_fitted(self)
        from svmsolve.onnx.converter import Converter  # imports skl2onnx

        return Converter(self)

    def onnx_parser(self) -> Callable[..., list[Any]]:
        """For skl2onnx: the function that declares the outputs."""
        return self._create_onnx_converter().declare_outputs

    def onnx_shape_calculator(self) -> Callable[..., None]:
        """For skl2onnx: the function that sets the outputs' types and shapes."""
        return self._create_onnx_converter().set_output_types

    def onnx_converter(self) -> Callable[..., None]:
        """For skl2onnx: the function that adds the nodes."""
        return self._create_onnx_converter().convert_operator

    def _limit_threads(self) -> AbstractContextManager[None]:
        return nullcontext() if self.threads is None else limit_threads(self.threads)

    def _map_partitions[Result](
        self, function: Callable[["Partition"], Result], X: Matrix, y: ArrayLike, weights: ArrayLike | None
    ) -> list[Result]:
        """Apply `function` to each partition of Dask input, in one pass."""
        from svmsolve.distributed.partitions import PartitionedData

        validate_y = validate_targets if self._task == "regression" else validate_labels
        partitions = PartitionedData.from_collections(X, y, weights, validate_y)
        with self._limit_threads():
            return partitions.run_pass([function] * len(partitions))


class SingleProblemEstimator(Estimator[NumericDataset]):
    """The base of the regressors and the one-class estimator, which have no classes and solve one problem."""

    def _create_data(self, X: Matrix, y: ArrayLike | None, sample_weight: ArrayLike | None) -> NumericDataset:
        return NumericDataset.from_inputs(X, y, sample_weight, has_targets=self._task == "regression")

    def _solve_problem(
        self, data: NumericDataset, spec: ProblemSpec, solver_options: SolverOptions
    ) -> Solution:
        settings = self._create_settings(spec, solver_options)
        return fit_single_problem(data, spec, settings, ConvergenceWarning, self._get_previous_fit(settings))

    def _fit_validated(self, data: NumericDataset, spec: ProblemSpec, solver_options: SolverOptions) -> None:
        fit = self._solve_problem(data, spec, solver_options)
        warn_if_uninformative(fit)
        self._store_fit(
            SingleProblemFit(fit), fit.history[-1].gap, fit.converged, fit.n_rows, len(fit.history)
        )


class SupportVectorEstimator[Data: (ClassDataset, NumericDataset)](Estimator[Data]):
    """Adds the fitted attributes of scikit-learn's LIBSVM estimators.

    List it before the base class that implements `_fit_validated`.
    """

    _support_rows: Rows | None  # the support vectors, if the scorer does not store them

    def _fit_validated(self, data: Data, spec: ProblemSpec, solver_options: SolverOptions) -> None:
        super()._fit_validated(data, spec, solver_options)  # type: ignore[arg-type]
        self._gamma = spec.kernel.gamma  # scikit-learn's name
        self._sparse = data.rows.is_sparse
        self._support_rows = None
        scorer = self.model_.scorer
        is_null = isinstance(scorer, KernelScorer) and scorer.vectors is not None and not len(scorer.support)
        if isinstance(scorer, LinearScorer) or is_null:
            self._support_rows = data.rows.take(self._get_in_memory_fit().layout.support)

    def _store_lazy_fit(self, fit: "PartitionedFit") -> None:
        super()._store_lazy_fit(fit)
        scorer = self.model_.scorer
        self._sparse = (
            isinstance(scorer, KernelScorer) and scorer.vectors is not None and scorer.vectors.is_sparse
        )
        self._gamma = self.solutions_[0].form.kernel.gamma
        self._support_rows = None

    def _get_in_memory_fit(self) -> FitResult:
        check_is_fitted(self)
        if not isinstance(self._fitted, FitResult):
            raise AttributeError(
                "a linear fit on Dask input stores no support vectors; use solutions_[0].alpha, which is lazy"
            )
        return self._fitted

    @property
    def solution_rows_(self) -> list[Indices]:
        """For each of `solutions_`, the indices of the training rows that its arrays refer to."""
        return self._get_in_memory_fit().rows

    @property
    def coef_(self) -> Matrix:
        """Each problem's w, for the linear kernel only. It is sparse if X was sparse."""
        check_is_fitted(self)
        scorer = self.model_.scorer
        if isinstance(scorer, KernelScorer):
            raise AttributeError("coef_ is only available when using a linear kernel")
        coef = self._sign * scorer.w
        return make_read_only(sp.csr_matrix(coef) if self._sparse else coef, self._sparse_interface)

    @property
    def support_(self) -> Array:
        """The indices of the support vectors in the training data."""
        return cast(Array, make_read_only(self._get_in_memory_fit().layout.support.astype(np.int32)))

    @property
    def n_support_(self) -> Array:
        """The number of support vectors, per class for a classifier."""
        return cast(Array, make_read_only(np.diff(self._get_in_memory_fit().layout.starts).astype(np.int32)))

    @property
    def dual_coef_(self) -> Matrix:
        """The support vectors' β, in scikit-learn's layout."""
        coef = self._get_in_memory_fit().layout.coef.T * self._sign
        return make_read_only(sp.csr_matrix(coef) if self._sparse else coef, self._sparse_interface)

    @property
    def support_vectors_(self) -> Matrix:
        """The support vectors. It is empty for a precomputed kernel."""
        support_count = len(self._get_in_memory_fit().layout.support)
        scorer = self.model_.scorer
        if isinstance(scorer, FactoredScorer):
            return make_read_only(scorer.vectors[:support_count], self._sparse_interface)
        rows = self._support_rows
        if rows is None and isinstance(scorer, KernelScorer):
            rows = scorer.vectors
        if isinstance(rows, ItemRows):
            return rows.items.copy()
        vectors = np.empty((0, 0)) if rows is None else rows.to_matrix().astype(np.float64, copy=False)
        return make_read_only(vectors, self._sparse_interface)
