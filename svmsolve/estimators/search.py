"""`SVCCV` and `SVRCV`: cross-validated grid search with the parameters and attributes of `GridSearchCV`."""

import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import rankdata
from sklearn import get_config
from sklearn.base import is_classifier
from sklearn.metrics import check_scoring
from sklearn.model_selection import BaseCrossValidator, LeaveOneOut, ParameterGrid, check_cv
from sklearn.utils import indexable
from sklearn.utils.metadata_routing import UNUSED, MetadataRouter, MethodMapping, process_routing
from sklearn.utils.validation import check_is_fitted

from svmsolve.compute.arrays import Floats, Indices, Matrix
from svmsolve.compute.threads import limit_threads
from svmsolve.engine.options import OptionValue, SolverOptions, validate_Cs
from svmsolve.errors import GridEdgeWarning, InputError
from svmsolve.estimators.base import ConvergenceWarning, Estimator, SupportVectorEstimator
from svmsolve.estimators.classifier import Classifier
from svmsolve.estimators.regressor import Regressor
from svmsolve.estimators.scoring import (
    DEFAULT_METRIC,
    ClassificationScorer,
    FoldScorer,
    Metadata,
    ProbabilityScorer,
    RegressionScorer,
    ScoreFunction,
    Scoring,
    get_weight_kwargs,
    is_multimetric,
    resolve_scorers,
)
from svmsolve.estimators.svc import SVC
from svmsolve.estimators.svr import SVR
from svmsolve.model_selection.cross_validation import Fold, GridResults, cross_validate
from svmsolve.model_selection.grids import (
    compute_C_scale,
    compute_target_spread,
    find_grid_edges,
    round_significant,
)
from svmsolve.model_selection.leave_one_out import solve_leave_one_out
from svmsolve.problem import checks
from svmsolve.problem.kernels import KernelFunction
from svmsolve.problem.spec import ProblemSpec
from svmsolve.problem.validation import copy_to_host
from svmsolve.solvers.protocol import Settings
from svmsolve.tasks.datasets import ClassDataset, NumericDataset
from svmsolve.tasks.labels import ClassWeight
from svmsolve.tasks.multiclass import ClassProblemSet, choose_scheme
from svmsolve.tasks.problem_set import ProblemSet, SingleProblemSet

DEFAULT_CS = (0.01, 0.1, 1.0, 10.0, 100.0, 1000.0)
GAMMA_FACTORS = (1 / 16, 1 / 4, 1.0, 4.0)  # times the "scale" value; the optimum is rarely outside this range
EPSILON_FACTORS = (0.0, 0.1, 0.3)  # times the target spread; the best ε is about half the noise, or less
KERNELS_WITHOUT_GAMMA = ("linear", "precomputed", "callable")
C_DIGITS = 6  # keeps the values of a fine grid distinct, and hides the rounding error of a product
RANK_DIGITS = 12  # mean scores that differ only by rounding tie, and the first is selected

type Splits = Iterable[tuple[ArrayLike, ArrayLike]]  # each fold's training and test rows
type Folds = int | BaseCrossValidator | Splits | None
type Refit = bool | str | Callable[[dict[str, Any]], int]


class BaseSearch[Data: (ClassDataset, NumericDataset)](SupportVectorEstimator[Data]):
    """List it before `Classifier` or `Regressor`, which supplies prediction.

    Each C is warm-started from the previous one. A *variant* is one combination of the other parameters.
    """

    _estimator_class: ClassVar[type[Estimator[Any]]]
    _scorer_class: ClassVar[type[FoldScorer]]

    # The splitter requests `groups`, so the estimator itself must not.
    __metadata_request__fit = {"groups": UNUSED}  # noqa: RUF012

    def _get_Cs(self, data: Data) -> list[float]:
        raise NotImplementedError

    def _create_problem_set(
        self, data: Data, spec: ProblemSpec, solve_count: int, cache_bytes: float
    ) -> ProblemSet:
        raise NotImplementedError

    def fit(
        self,
        X: Matrix,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        **metadata: Any,
    ) -> Self:
        """Run the search and refit. With metadata routing, `metadata` goes to `cv` and the scorers."""
        scorers = resolve_scorers(self.scoring)
        if is_multimetric(self.scoring):
            self._validate_refit(scorers)
        previous = getattr(self, "best_estimator_", None)
        for name in [name for name in vars(self) if name.endswith("_") and not name.startswith("_")]:
            delattr(self, name)  # otherwise refit=False would keep an earlier model
        with limit_threads(self._get_solver_options(self.progress).validated_threads):
            X, y, groups = map(copy_to_host, (X, y, groups))
            data = self._validate_training_data(X, y, sample_weight)
            X, y = indexable(X, y)
            metadata |= {"sample_weight": data.sample_weight, "groups": groups}
            splitter_kwargs, scorer_kwargs = self._route_metadata("fit", scorers, metadata)
            scorer = self._scorer_class(data, X, y, scorers, scorer_kwargs, self._get_default_weights(data))
            splits = check_cv(self.cv, y, classifier=is_classifier(self)).split(X, y, **splitter_kwargs)
            self._run_search(data, splits, scorer)
            self.scorer_ = (
                scorers
                if is_multimetric(self.scoring)
                else check_scoring(self._estimator_class(), self.scoring)
            )
            if self.refit:
                self._refit_best(data, previous)
        return self

    def score(
        self, X: Matrix, y: ArrayLike, sample_weight: ArrayLike | None = None, **metadata: Any
    ) -> float:
        """Score the refitted model with `scoring`. With several metrics, `refit` names the one to use."""
        check_is_fitted(self)
        X, y, sample_weight = map(copy_to_host, (X, y, sample_weight))
        scorers = resolve_scorers(self.scoring)
        _, scorer_kwargs = self._route_metadata("score", scorers, metadata | {"sample_weight": sample_weight})
        if not scorers:
            return float(super().score(X, y, sample_weight))
        metric = self._get_refit_metric()
        if metric is None:
            raise InputError(
                "score needs a single metric; with several metrics, set refit to the name of one"
            )
        name = metric if metric in scorers else DEFAULT_METRIC
        value = scorers[name](self.best_estimator_, X, y, **scorer_kwargs[name])
        return float(value[metric] if isinstance(value, Mapping) else value)

    def get_metadata_routing(self) -> MetadataRouter:
        scorers = resolve_scorers(self.scoring)
        self_request = super().get_metadata_routing()
        if scorers:  # their requests, not the estimator's, determine whether `score` is weighted
            self_request.score.add_request(param="sample_weight", alias=UNUSED)
        router = MetadataRouter(owner=type(self).__name__).add_self_request(self_request)
        router.add(splitter=self.cv, method_mapping=MethodMapping().add(caller="fit", callee="split"))
        mapping = MethodMapping().add(caller="fit", callee="score").add(caller="score", callee="score")
        return router.add(
            method_mapping=mapping, **{f"scorer {name}": scorer for name, scorer in scorers.items()}
        )

    def _route_metadata(
        self, method: str, scorers: Mapping[str, ScoreFunction], metadata: Metadata
    ) -> tuple[Metadata, dict[str, Metadata]]:
        """Return the keyword arguments for the splitter, and those for each scorer."""
        kwargs = {name: value for name, value in metadata.items() if value is not None}
        if get_config()["enable_metadata_routing"]:
            self_request = getattr(super().get_metadata_routing(), method).requests.get("sample_weight")
            if self_request is False and not self.get_metadata_routing().consumes(method, ["sample_weight"]):
                kwargs.pop("sample_weight", None)  # a parameter of the method itself, which needs no request
            routed = process_routing(self, method, **kwargs)
            splitter_kwargs = routed["splitter"]["split"] if method == "fit" else {}
            return splitter_kwargs, {name: routed[f"scorer {name}"]["score"] for name in scorers}
        weights = kwargs.pop("sample_weight", None)
        groups = kwargs.pop("groups", None)
        if kwargs:
            name = next(iter(kwargs))
            raise InputError(f"{method} accepts {name}= only after set_config(enable_metadata_routing=True)")
        scorer_kwargs = {name: get_weight_kwargs(scorer, weights) for name, scorer in scorers.items()}
        return {"groups": groups}, scorer_kwargs

    def _get_default_weights(self, data: Data) -> Floats | None:
        """The default score is weighted, except after `set_score_request(sample_weight=False)`."""
        if get_config()["enable_metadata_routing"]:
            requests = super().get_metadata_routing().score.requests
            if requests.get("sample_weight") is False:
                return None
        return data.sample_weight

    def _run_search(self, data: Data, splits: Splits, scorer: FoldScorer) -> None:
        Cs = self._get_Cs(data)
        spec = self._create_spec(data, C=max(Cs), gamma="scale")
        variants = list(ParameterGrid(self._get_axes(data, spec)))
        settings = self._create_settings(spec, self._get_solver_options(self.progress))
        grid = self._evaluate_grid(data, Cs, variants, splits, scorer, settings)
        self.cv_results_ = _build_cv_results(grid, [{"C": C} | variant for C in Cs for variant in variants])
        self.n_splits_ = grid.gaps.shape[2]
        self.multimetric_ = is_multimetric(self.scoring) or list(grid.scores) != [DEFAULT_METRIC]
        if self.multimetric_:
            self._validate_refit(grid.scores)
        self._select_best()

    def _get_axes(self, data: Data, spec: ProblemSpec) -> dict[str, list[OptionValue]]:
        """Return the values of each searched parameter except C. `spec` has the "scale" value of gamma."""
        if spec.kernel.name in KERNELS_WITHOUT_GAMMA:
            return {}
        if self.gammas is None:
            return {"gamma": [factor * spec.kernel.gamma for factor in GAMMA_FACTORS]}
        return {"gamma": _validate_axis("gammas", self.gammas)}

    def _evaluate_grid(
        self,
        data: Data,
        Cs: list[float],
        variants: list[dict[str, OptionValue]],
        splits: Splits,
        scorer: FoldScorer,
        settings: Settings,
    ) -> GridResults:
        n = data.rows.n
        folds = [Fold(_validate_indices(train, n), _validate_indices(test, n)) for train, test in splits]
        if not folds:
            raise InputError("cv yielded no folds; pass at least one (train, test) pair")
        spec_factories = [partial(self._create_spec, **variant) for variant in variants]
        create_problem_set = partial(self._create_problem_set, data, cache_bytes=settings.cache_bytes)
        create_scorer = partial(self._create_fold_scorer, scorer, settings)
        return cross_validate(
            data, create_problem_set, spec_factories, Cs, folds, create_scorer, settings, ConvergenceWarning
        )

    def _create_fold_scorer(
        self, scorer: FoldScorer, settings: Settings, train_data: Data, spec: ProblemSpec
    ) -> FoldScorer:
        """Return the scorer for one fold at one grid point."""
        return scorer

    def _validate_refit(self, metrics: Iterable[str]) -> None:
        names = list(metrics)
        if self.refit is not False and not callable(self.refit) and self.refit not in names:
            raise InputError(
                f"with several metrics, refit must be one of {names}, a callable or False, not {self.refit!r}"
            )

    def _get_refit_metric(self) -> str | None:
        if not self.multimetric_:
            return DEFAULT_METRIC
        return self.refit if isinstance(self.refit, str) else None

    def _select_best(self) -> None:
        results = self.cv_results_
        metric = self._get_refit_metric()
        if callable(self.refit):
            best_index = self.refit(results)
            if not isinstance(best_index, int | np.integer) or not 0 <= best_index < len(results["params"]):
                raise InputError(f"refit must return a row index of cv_results_, not {best_index!r}")
        elif metric is not None:
            best_index = results[f"rank_test_{metric}"].argmin()
            self.best_score_ = float(results[f"mean_test_{metric}"][best_index])
            if np.isnan(self.best_score_):
                raise InputError(
                    "the score is not defined on these folds; check cv, scoring and sample_weight"
                )
        else:
            return
        self.best_index_ = int(best_index)
        self.best_params_ = results["params"][best_index]
        self.edges_ = (
            {}
            if metric is None or callable(self.refit)
            else find_grid_edges(results["params"], results[f"rank_test_{metric}"], best_index)
        )
        for name, extreme in self.edges_.items():
            value = self.best_params_[name]
            message = (
                f"the best {name}, {value:g}, is the {extreme} value in the grid; extend {name}s past it"
            )
            warnings.warn(message, GridEdgeWarning, stacklevel=4)

    def _refit_best(self, data: Data, previous: Estimator[Any] | None) -> None:
        """Fit `best_estimator_`, and copy its fitted attributes to the search."""
        start_time = time.perf_counter()
        shared_names = self.get_params(deep=False).keys() & self._estimator_class().get_params().keys()
        best = self._estimator_class(
            **{name: getattr(self, name) for name in shared_names} | self.best_params_
        )
        if self.warm_start and previous is not None:
            best._fitted = previous._fitted
        best._fit_validated(data, best._create_spec(data), self._get_solver_options(self.progress))
        parameters = best.get_params()
        self.__dict__.update({name: value for name, value in vars(best).items() if name not in parameters})
        best.__dict__.update({name: value for name, value in vars(self).items() if name.endswith("_in_")})
        self.best_estimator_ = best
        self.refit_time_ = time.perf_counter() - start_time


class SVCCV(BaseSearch[ClassDataset], Classifier):
    """An `SVC` that cross-validates every combination of `Cs` and `gammas`, and refits the best on all rows.

    An integer `Cs` gives that many log-spaced values from 0.01 to 1000. `gammas` defaults to four values
    around "scale". With `probability=True`, the refitted model has probabilities, and `scoring` can use them.

    `cv`, `scoring`, `refit`, `score`, `cv_results_`, `best_params_`, `best_score_`, `best_index_` and
    `best_estimator_` are as in `GridSearchCV`. The other parameters and attributes are as in `SVC`. `edges_`
    names each parameter whose best value is on the edge of the grid.
    """

    _estimator_class = SVC
    _scorer_class = ClassificationScorer

    def __init__(
        self,
        *,
        Cs: int | ArrayLike = DEFAULT_CS,
        gammas: Sequence[float | str] | None = None,
        cv: Folds = 5,
        scoring: Scoring = None,
        refit: Refit = True,
        kernel: str | KernelFunction = "rbf",
        degree: int = 3,
        coef0: float = 0.0,
        probability: bool = False,
        tol: float | None = None,
        cache_size: float = SolverOptions.cache_size,
        class_weight: ClassWeight = None,
        max_iter: int = -1,
        solver: str = "auto",
        loss: str = "hinge",
        power: float = 1.0,
        penalty: str = "l2",
        l1_ratio: float | None = None,
        multiclass: str = "ovo",
        fit_intercept: bool = True,
        time_limit: float | None = None,
        progress: bool | None = None,
        threads: int | None = None,
        device: str = "cpu",
        warm_start: bool = False,
    ) -> None:
        self.Cs = Cs
        self.gammas = gammas
        self.cv = cv
        self.scoring = scoring
        self.refit = refit
        self.kernel = kernel
        self.degree = degree
        self.coef0 = coef0
        self.probability = probability
        self.tol = tol
        self.cache_size = cache_size
        self.class_weight = class_weight
        self.max_iter = max_iter
        self.solver = solver
        self.loss = loss
        self.power = power
        self.penalty = penalty
        self.l1_ratio = l1_ratio
        self.multiclass = multiclass
        self.fit_intercept = fit_intercept
        self.time_limit = time_limit
        self.progress = progress
        self.threads = threads
        self.device = device
        self.warm_start = warm_start

    def _validate_training_data(
        self, X: Matrix, y: ArrayLike | None, sample_weight: ArrayLike | None
    ) -> ClassDataset:
        data = super()._validate_training_data(X, y, sample_weight)
        _ = self._needs_calibration  # validates `probability` before the search starts
        choose_scheme(data, self.multiclass)  # reports invalid classes before the splitter fails on them
        return data

    def _get_Cs(self, data: ClassDataset) -> list[float]:
        return validate_Cs(_create_default_Cs(int(self.Cs)) if isinstance(self.Cs, Integral) else self.Cs)

    def _create_problem_set(
        self, data: ClassDataset, spec: ProblemSpec, solve_count: int, cache_bytes: float
    ) -> ProblemSet:
        return ClassProblemSet(data, spec, choose_scheme(data, self.multiclass), solve_count, cache_bytes)

    def _create_fold_scorer(
        self, scorer: FoldScorer, settings: Settings, train_data: ClassDataset, spec: ProblemSpec
    ) -> FoldScorer:
        if not self._needs_calibration:
            return scorer
        assert isinstance(scorer, ClassificationScorer)
        fold_settings = replace(settings, progress=False)
        return ProbabilityScorer.from_scorer(scorer, train_data, spec, self.multiclass, fold_settings)

    def _evaluate_grid(
        self,
        data: ClassDataset,
        Cs: list[float],
        variants: list[dict[str, OptionValue]],
        splits: Splits,
        scorer: FoldScorer,
        settings: Settings,
    ) -> GridResults:
        needs_fit_per_row = (
            any(variant.get("gamma") == "scale" for variant in variants)  # depends on the omitted row
            or self.class_weight == "balanced"  # likewise
            or self.penalty != "l2"  # w is not a linear combination of the rows
            or (self._needs_calibration and bool(scorer.scorers))  # a scorer may need probabilities
        )
        if type(self.cv) is not LeaveOneOut or needs_fit_per_row:
            return super()._evaluate_grid(data, Cs, variants, splits, scorer, settings)
        assert isinstance(scorer, ClassificationScorer)
        specs = [self._create_spec(data, **variant) for variant in variants]
        return self._evaluate_leave_one_out(data, specs, Cs, scorer, settings)

    def _evaluate_leave_one_out(
        self,
        data: ClassDataset,
        specs: list[ProblemSpec],
        Cs: list[float],
        scorer: ClassificationScorer,
        settings: Settings,
    ) -> GridResults:
        grid = GridResults.allocate(len(Cs), len(specs), data.rows.n)
        C_order = np.argsort(Cs, kind="stable")
        for variant, spec in enumerate(specs):
            start_time = time.perf_counter()
            result = solve_leave_one_out(
                data, spec, sorted(Cs), self.multiclass, settings, ConvergenceWarning
            )
            grid.fit_times[:, variant] = (time.perf_counter() - start_time) / grid.fit_times[:, variant].size
            grid.gaps[C_order, variant] = result.gaps[:, None]
            for c, decision in zip(C_order, result.decisions, strict=True):
                start_time = time.perf_counter()
                grid.record_scores((c, variant, slice(None)), scorer.score_each_row(decision))
                grid.score_times[c, variant] = (time.perf_counter() - start_time) / data.rows.n
        return grid


class SVRCV(BaseSearch[NumericDataset], Regressor):
    """An `SVR` that cross-validates every combination of `Cs`, `epsilons` and `gammas`, and refits the best.

    By default `Cs` ranges from 0.01 to 1000 times the spread of y, and an integer gives that many log-spaced
    values over this range. `epsilons` defaults to 0, 0.1 and 0.3 times the spread. The rest is as in `SVCCV`,
    with the parameters and attributes of `SVR`, and R² as the default score.
    """

    _estimator_class = SVR
    _scorer_class = RegressionScorer

    def __init__(
        self,
        *,
        Cs: int | ArrayLike | None = None,
        gammas: Sequence[float | str] | None = None,
        epsilons: ArrayLike | None = None,
        cv: Folds = 5,
        scoring: Scoring = None,
        refit: Refit = True,
        kernel: str | KernelFunction = "rbf",
        degree: int = 3,
        coef0: float = 0.0,
        tol: float | None = None,
        cache_size: float = SolverOptions.cache_size,
        max_iter: int = -1,
        solver: str = "auto",
        loss: str = "epsilon_insensitive",
        power: float = 1.0,
        penalty: str = "l2",
        l1_ratio: float | None = None,
        fit_intercept: bool = True,
        time_limit: float | None = None,
        progress: bool | None = None,
        threads: int | None = None,
        device: str = "cpu",
        warm_start: bool = False,
    ) -> None:
        self.Cs = Cs
        self.gammas = gammas
        self.epsilons = epsilons
        self.cv = cv
        self.scoring = scoring
        self.refit = refit
        self.kernel = kernel
        self.degree = degree
        self.coef0 = coef0
        self.tol = tol
        self.cache_size = cache_size
        self.max_iter = max_iter
        self.solver = solver
        self.loss = loss
        self.power = power
        self.penalty = penalty
        self.l1_ratio = l1_ratio
        self.fit_intercept = fit_intercept
        self.time_limit = time_limit
        self.progress = progress
        self.threads = threads
        self.device = device
        self.warm_start = warm_start

    def _get_Cs(self, data: NumericDataset) -> list[float]:
        if self.Cs is not None and not isinstance(self.Cs, Integral):
            return validate_Cs(self.Cs)
        factors = DEFAULT_CS if self.Cs is None else _create_default_Cs(int(self.Cs))
        C_scale = round_significant(compute_C_scale(_compute_spread(data), self._create_spec(data)))
        return validate_Cs([round_significant(factor * C_scale, C_DIGITS) for factor in factors])

    def _get_axes(self, data: NumericDataset, spec: ProblemSpec) -> dict[str, list[OptionValue]]:
        if self.epsilons is None:
            spread = _compute_spread(data)
            epsilons: list[OptionValue] = [round_significant(factor * spread) for factor in EPSILON_FACTORS]
        else:
            epsilons = _validate_axis("epsilons", self.epsilons)
        return {"epsilon": epsilons} | super()._get_axes(data, spec)

    def _create_problem_set(
        self, data: NumericDataset, spec: ProblemSpec, solve_count: int, cache_bytes: float
    ) -> ProblemSet:
        return SingleProblemSet(data, spec, solve_count, cache_bytes)


def _compute_spread(data: NumericDataset) -> float:
    assert data.targets is not None
    return compute_target_spread(data.targets, data.sample_weight)


def _create_default_Cs(count: int) -> list[float]:
    """Return `count` log-spaced values over the range of `DEFAULT_CS`."""
    values: list[float] = np.geomspace(
        DEFAULT_CS[0], DEFAULT_CS[-1], checks.validate_integer("Cs", count)
    ).tolist()
    return values


def _validate_axis(name: str, values: object) -> list[OptionValue]:
    """Return a parameter's values as a nonempty list. `_create_spec` validates each value."""
    axis: list[OptionValue] = np.ravel(np.array(values, object)).tolist()
    if not axis:
        raise InputError(f"{name} is empty; pass at least one value")
    return axis


def _validate_indices(selection: ArrayLike, row_count: int) -> Indices:
    """Convert a mask or indices to nonnegative indices. Compiled loops have no bounds checks."""
    try:
        indices: Indices = np.arange(row_count)[np.asarray(selection) if np.size(selection) else slice(0)]
    except IndexError as error:
        raise InputError(
            f"a fold of cv is not a valid index for the {row_count} rows of X: {error}"
        ) from None
    return indices


def _build_cv_results(grid: GridResults, params: list[dict[str, Any]]) -> dict[str, Any]:
    """Return `cv_results_`. Every column has one element for each of `params`."""
    if not grid.scores:
        raise InputError(
            "no fold of cv has a test row with positive sample_weight; change cv or sample_weight"
        )
    table: dict[str, Any] = {}
    for name, times in ("fit_time", grid.fit_times), ("score_time", grid.score_times):
        seconds = times.reshape(len(params), -1)
        table |= {f"mean_{name}": seconds.mean(axis=1), f"std_{name}": seconds.std(axis=1)}
    for name in params[0]:
        table[f"param_{name}"] = np.array([candidate[name] for candidate in params], object)
    table["params"] = params
    for metric, values in grid.scores.items():
        scores = values.reshape(len(params), -1)
        for fold, column in enumerate(scores.T):
            table[f"split{fold}_test_{metric}"] = column
        has_score = ~np.isnan(scores).all(axis=0)  # the means exclude a fold that has no score at all
        if has_score.any():
            scores = scores[:, has_score]
        means = scores.mean(axis=1)
        sort_keys = np.where(np.isnan(means), np.inf, -means.round(RANK_DIGITS))
        table[f"mean_test_{metric}"] = means
        table[f"std_test_{metric}"] = scores.std(axis=1)
        table[f"rank_test_{metric}"] = rankdata(sort_keys, method="min").astype(np.int32)
    table["max_gap"] = grid.gaps.reshape(len(params), -1).max(axis=1)
    return table
