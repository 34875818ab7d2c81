"""`LinearSVC` and `LinearSVR`: drop-in replacements for scikit-learn's LIBLINEAR estimators.

With `intercept_scaling`, the intercept is penalized as in LIBLINEAR: the problem is *augmented* with a
constant column, and has no b of its own.
"""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike
from sklearn import get_config
from sklearn.utils.validation import check_is_fitted

from svmsolve.compute.arrays import Features, Floats, Matrix
from svmsolve.compute.matrix.rows import Rows
from svmsolve.engine.options import SolverOptions
from svmsolve.errors import InputError, UnsupportedError
from svmsolve.estimators.base import Estimator, make_read_only
from svmsolve.estimators.classifier import Classifier
from svmsolve.estimators.regressor import Regressor
from svmsolve.estimators.state import register_state_type
from svmsolve.problem import checks
from svmsolve.problem.spec import ProblemSpec
from svmsolve.results.fit_result import ClassifierFit, FitResult, SingleProblemFit
from svmsolve.results.model import Model
from svmsolve.results.scorers import LinearScorer
from svmsolve.results.solution import LinearSummary, Solution
from svmsolve.results.summary import SolveSummary
from svmsolve.solvers.protocol import Settings
from svmsolve.tasks.datasets import ClassDataset, NumericDataset
from svmsolve.tasks.labels import ClassWeight

if TYPE_CHECKING:
    from svmsolve.distributed.fit import PartitionedFit


@register_state_type
class SparsifiedScorer(LinearScorer):
    """The scorer after `sparsify`, which pickles its weights as a CSR matrix."""

    def __getstate__(self) -> dict[str, Any]:
        return {"w": sp.csr_matrix(self.w), "b": self.b}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, w=state["w"].toarray())


class LinearEstimator[Data: (ClassDataset, NumericDataset)](Estimator[Data]):
    """An estimator that stores weights and intercepts, and no support vectors."""

    kernel = "linear"
    _supports_dask = True

    _summaries: list[SolveSummary]  # replaces `_fitted` in a pickle

    def _get_intercept_scaling(self) -> float | None:
        """Return the value of the constant column, or None if the problem is not augmented."""
        if self.intercept_scaling is None or not checks.validate_bool("fit_intercept", self.fit_intercept):
            return None
        return checks.validate_positive("intercept_scaling", self.intercept_scaling)

    def _get_previous_fit(self, settings: Settings) -> FitResult | Model | None:
        """An augmented problem starts from the augmented model."""
        previous = super()._get_previous_fit(settings)
        scaling = self._get_intercept_scaling()
        if previous is None or scaling is None:
            return previous
        scorer = LinearScorer(np.column_stack([self._W, self.intercept_ / scaling]), 0 * self.intercept_)
        model = replace(self.model_, scorer=scorer, n_features=scorer.w.shape[1])
        if isinstance(previous, SingleProblemFit):
            return SingleProblemFit(replace(previous.solution, scorer=scorer, n_features=model.n_features))
        return replace(previous, model=model) if isinstance(previous, ClassifierFit) else model

    def _fit_lazy(
        self, X: Features, y: ArrayLike | None, sample_weight: ArrayLike | None, solver_options: SolverOptions
    ) -> None:
        if self._get_intercept_scaling() is not None:
            raise UnsupportedError(
                f"intercept_scaling={self.intercept_scaling} is not supported for Dask input; "
                "pass intercept_scaling=None for an unpenalized intercept"
            )
        super()._fit_lazy(X, y, sample_weight, solver_options)

    @property
    def solutions_(self) -> list[Solution]:
        """One solution per problem. There are several only with three or more classes."""
        check_is_fitted(self)
        if hasattr(self, "_fitted"):
            return super().solutions_
        if hasattr(self, "_summaries"):
            return cast(list[Solution], self._summaries)
        raise AttributeError(
            "solutions_ is unavailable because coef_ or intercept_ was changed after the fit"
        )

    @property
    def _W(self) -> Floats:
        """The weights, of shape (problems, features)."""
        check_is_fitted(self)
        scorer = self.model_.scorer
        assert isinstance(scorer, LinearScorer)
        return scorer.w

    @property
    def coef_(self) -> Matrix:
        """The weights. They can be assigned, but not modified in place."""
        w = self._W
        if isinstance(self.model_.scorer, SparsifiedScorer):
            return make_read_only(sp.csr_matrix(w), self._sparse_interface)
        return make_read_only(w[0] if self._task == "regression" else w)

    @coef_.setter
    def coef_(self, values: Matrix) -> None:
        w = _validate_assignment("coef_", values, self.coef_.shape)
        self._replace_weights(np.atleast_2d(w), self.intercept_)

    @property
    def intercept_(self) -> Floats:
        """Each problem's b. It can be assigned, but not modified in place."""
        return super().intercept_

    @intercept_.setter
    def intercept_(self, values: ArrayLike) -> None:
        b = _validate_assignment("intercept_", np.ravel(values), self.intercept_.shape)
        self._replace_weights(self._W, b)

    def _replace_weights(self, w: Floats, b: Floats) -> None:
        """New values invalidate the certificates, so those are discarded."""
        if np.array_equal(w, self._W) and np.array_equal(b, self.intercept_):
            return
        self.model_ = replace(self.model_, scorer=LinearScorer(w, b))
        for name in "_fitted", "_summaries", "_row_counts", "gap_":
            self.__dict__.pop(name, None)

    def _collect_state(self) -> dict[str, Any]:
        """Omit the per-row results, which are far larger than the model's one weight per column."""
        state = super()._collect_state()
        if hasattr(self, "solutions_"):
            fitted = state.pop("_fitted", None)
            if isinstance(fitted, ClassifierFit):
                state["_row_counts"] = fitted.row_counts  # for `save`
            fits = enumerate(self.solutions_)
            state["_summaries"] = [
                LinearSummary.from_solution(fit, self.model_, problem) for problem, fit in fits
            ]
        return state


class LinearSVC(LinearEstimator[ClassDataset], Classifier):
    """A linear one-vs-rest classifier with scikit-learn's parameters and attributes, and a certificate.

    The intercept is unpenalized unless `intercept_scaling` is a number, which penalizes it as in
    scikit-learn. `dual` and `random_state` have no effect. `tol` is the relative duality gap. `probability`
    is as in `SVC`. `penalty`, `l1_ratio`, `solver`, `power`, `time_limit`, `threads` and `device` are as in
    `svmsolve.solve`. `warm_start` is as in `SVC`.

    After fitting, `gap_` is the largest gap, and `solutions_` holds each problem's solution with its zones. A
    pickle keeps the certificates, but not the per-row results.
    """

    multiclass = "ovr"
    _stores_dense_w = True
    _has_global_class_weights = False

    def __init__(
        self,
        penalty: str = "l2",
        loss: str = "squared_hinge",
        *,
        dual: bool | str = "auto",
        tol: float | None = None,
        C: float = 1.0,
        multi_class: str = "ovr",
        fit_intercept: bool = True,
        intercept_scaling: float | None = None,
        class_weight: ClassWeight = None,
        verbose: int = 0,
        random_state: int | np.random.RandomState | None = None,
        max_iter: int = -1,
        l1_ratio: float | None = None,
        probability: bool = False,
        solver: str = "auto",
        power: float = 1.0,
        time_limit: float | None = None,
        threads: int | None = None,
        device: str = "cpu",
        warm_start: bool = False,
    ) -> None:
        self.penalty = penalty
        self.loss = loss
        self.dual = dual
        self.tol = tol
        self.C = C
        self.multi_class = multi_class
        self.fit_intercept = fit_intercept
        self.intercept_scaling = intercept_scaling
        self.class_weight = class_weight
        self.verbose = verbose
        self.random_state = random_state
        self.max_iter = max_iter
        self.l1_ratio = l1_ratio
        self.probability = probability
        self.solver = solver
        self.power = power
        self.time_limit = time_limit
        self.threads = threads
        self.device = device
        self.warm_start = warm_start

    def fit(self, X: Features, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the model and return the estimator. `sample_weight` multiplies each row's C."""
        if self.multi_class == "crammer_singer":
            raise UnsupportedError(
                "multi_class='crammer_singer' is not supported; "
                "use multi_class='ovr', or SVC(kernel='linear') for one-vs-one"
            )
        checks.validate_choice("multi_class", self.multi_class, ["ovr"])
        return self._fit(X, y, sample_weight)

    def _create_data(self, X: Matrix, y: ArrayLike | None, sample_weight: ArrayLike | None) -> ClassDataset:
        data = super()._create_data(X, y, sample_weight)
        if self.class_weight is None or len(data.classes) == 2:
            return data
        return replace(data, has_global_class_weights=False)

    def _fit_validated(self, data: ClassDataset, spec: ProblemSpec, solver_options: SolverOptions) -> None:
        scaling = self._get_intercept_scaling()
        if scaling is not None:
            data, spec = _add_constant_column(data, spec, scaling)
        super()._fit_validated(data, spec, solver_options)
        fitted = self._fitted
        assert isinstance(fitted, ClassifierFit)
        if scaling is not None:
            fitted = _convert_augmented_fit(fitted, scaling)
        iteration_count = int(fitted.results["iteration_count"].max())
        self._store_fit(fitted, fitted.gap, fitted.converged, data.rows.n, iteration_count)

    def _store_lazy_fit(self, fit: "PartitionedFit") -> None:
        super()._store_lazy_fit(fit)
        self.n_iter_ = max(len(each.history) for each in fit.result.solutions)

    def sparsify(self) -> Self:
        """Return and pickle `coef_` as a CSR matrix, which is smaller if most weights are 0."""
        return self._convert_scorer(SparsifiedScorer)

    def densify(self) -> Self:
        """Return and pickle `coef_` as an array, as after `fit`."""
        return self._convert_scorer(LinearScorer)

    def _convert_scorer(self, scorer_class: type[LinearScorer]) -> Self:
        scorer = scorer_class(self._W, self.model_.scorer.b)
        self.model_ = replace(self.model_, scorer=scorer)
        self._sparse_interface = get_config()["sparse_interface"]
        return self


class LinearSVR(LinearEstimator[NumericDataset], Regressor):
    """Linear support vector regression with scikit-learn's parameters and attributes, and a certificate.

    The intercept is unpenalized unless `intercept_scaling` is a number, which penalizes it as in
    scikit-learn. `dual` and `random_state` have no effect. `tol` is the relative duality gap. `solver`,
    `power`, `penalty`, `l1_ratio`, `time_limit`, `threads` and `device` are as in `svmsolve.solve`.
    `warm_start` is as in `SVC`.

    After fitting, `gap_` is the gap, and `solutions_[0]` is the solution with its zones. A pickle keeps the
    certificate, but not the per-row results.
    """

    def __init__(
        self,
        *,
        epsilon: float = 0.0,
        tol: float | None = None,
        C: float = 1.0,
        loss: str = "epsilon_insensitive",
        fit_intercept: bool = True,
        intercept_scaling: float | None = None,
        dual: bool | str = "auto",
        verbose: int = 0,
        random_state: int | np.random.RandomState | None = None,
        max_iter: int = -1,
        solver: str = "auto",
        power: float = 1.0,
        penalty: str = "l2",
        l1_ratio: float | None = None,
        time_limit: float | None = None,
        threads: int | None = None,
        device: str = "cpu",
        warm_start: bool = False,
    ) -> None:
        self.epsilon = epsilon
        self.tol = tol
        self.C = C
        self.loss = loss
        self.fit_intercept = fit_intercept
        self.intercept_scaling = intercept_scaling
        self.dual = dual
        self.verbose = verbose
        self.random_state = random_state
        self.max_iter = max_iter
        self.solver = solver
        self.power = power
        self.penalty = penalty
        self.l1_ratio = l1_ratio
        self.time_limit = time_limit
        self.threads = threads
        self.device = device
        self.warm_start = warm_start

    def _solve_problem(
        self, data: NumericDataset, spec: ProblemSpec, solver_options: SolverOptions
    ) -> Solution:
        scaling = self._get_intercept_scaling()
        if scaling is None:
            return super()._solve_problem(data, spec, solver_options)
        fit = super()._solve_problem(*_add_constant_column(data, spec, scaling), solver_options)
        return _convert_augmented_solution(fit, scaling)


def _validate_assignment(name: str, values: Matrix, shape: tuple[int, ...]) -> Floats:
    array = np.array(values.toarray() if sp.issparse(values) else values, np.float64, order="C")
    if array.shape != shape:
        raise InputError(f"{name} must have shape {shape}, not {array.shape}")
    if not np.isfinite(array).all():
        raise InputError(f"{name} must be finite")
    return array


def _add_constant_column[Data: (ClassDataset, NumericDataset)](
    data: Data, spec: ProblemSpec, scaling: float
) -> tuple[Data, ProblemSpec]:
    """Return the augmented problem. This copies the rows."""
    rows = data.rows
    column = np.full((rows.n, 1), scaling)
    if rows.is_sparse:
        matrix = sp.hstack([rows.to_matrix(), sp.csr_matrix(column)], "csr")
    else:
        matrix = np.hstack([rows.to_matrix(), column])
    columns = data.columns
    if columns is not None:  # a warning may name the column
        columns += ("intercept_scaling",)
    return replace(data, rows=Rows.from_matrix(matrix), columns=columns), replace(spec, fit_intercept=False)


def _convert_augmented_solution(fit: Solution, scaling: float) -> Solution:
    """Return the solution in terms of the original columns. Its objectives keep the penalty on b."""
    model = _convert_augmented_model(fit.model, scaling)
    return replace(
        fit,
        form=_restore_intercept(fit.form, scaling),
        n_features=model.n_features,
        columns=model.columns,
        b=float(model.scorer.b[0]),
        scorer=model.scorer,
    )


def _convert_augmented_fit(fitted: ClassifierFit, scaling: float) -> ClassifierFit:
    """Like `_convert_augmented_solution`, for a binary or one-vs-rest fit."""
    model = _convert_augmented_model(fitted.model, scaling)
    results = fitted.results.copy()
    products = fitted.products + (results["b"] - model.scorer.b)
    results["b"] = model.scorer.b
    spec = _restore_intercept(fitted.form, scaling)
    return replace(fitted, model=model, form=spec, results=results, products=products)


def _restore_intercept(spec: ProblemSpec, scaling: float) -> ProblemSpec:
    return replace(spec, fit_intercept=True, intercept_scaling=scaling)


def _convert_augmented_model(model: Model, scaling: float) -> Model:
    scorer = model.scorer
    assert isinstance(scorer, LinearScorer)
    b = scorer.b + scaling * scorer.w[:, -1]  # `scorer.b` is ±1 if only one class has weight
    return replace(
        model,
        scorer=LinearScorer(scorer.w[:, :-1].copy(), b),
        n_features=model.n_features - 1,
        columns=None if model.columns is None else model.columns[:-1],
    )
