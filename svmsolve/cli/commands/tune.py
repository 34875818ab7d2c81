"""`svmsolve tune`: a cross-validated grid search."""

import math
import warnings
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import click
import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.metrics import get_scorer, get_scorer_names
from sklearn.model_selection import PredefinedSplit, cross_validate

from svmsolve.cli.console import EXIT_NOT_CONVERGED, print_stderr
from svmsolve.cli.fit import compute_default_C, resolve_class_weights, to_saved_model
from svmsolve.cli.folds import assign_folds
from svmsolve.cli.inputs import load_test_data, load_training_data, parse_class_label
from svmsolve.cli.metrics.report import MetricsReport
from svmsolve.cli.options import Options
from svmsolve.cli.reports import save_and_report
from svmsolve.compute.threads import limit_threads
from svmsolve.engine.options import validate_Cs
from svmsolve.errors import GridEdgeWarning, InputError
from svmsolve.estimators.scoring import OneVsRestScorer, ScoreFunction
from svmsolve.estimators.search import (
    DEFAULT_CS,
    GAMMA_FACTORS,
    KERNELS_WITHOUT_GAMMA,
    RANK_DIGITS,
    SVCCV,
    SVRCV,
)
from svmsolve.estimators.svc import NuSVC
from svmsolve.estimators.svr import NuSVR
from svmsolve.io.output import check_outputs
from svmsolve.io.preprocessing import PreparedFile, Preprocessing
from svmsolve.model_selection.grids import find_grid_edges, round_significant
from svmsolve.problem.spec import ProblemOptions
from svmsolve.problem.validation import validate_rows
from svmsolve.results.formatting import format_text_table

DEFAULT_SCORERS = {"classification": "accuracy", "regression": "r2"}
SUGGESTED_SCORERS = {
    "classification": "balanced_accuracy, f1_macro or roc_auc",
    "regression": "neg_root_mean_squared_error or neg_mean_absolute_error",
}
# These score one class against the rest, and are undefined for more than two classes.
BINARY_SCORERS = (
    "average_precision",
    "f1",
    "jaccard",
    "neg_negative_likelihood_ratio",
    "positive_likelihood_ratio",
    "precision",
    "recall",
    "roc_auc",
)
MIN_FOLD_ROWS = 2  # R² is undefined for one row
MIN_FIXED_POINT_SCORE = 0.01  # four decimals show too few digits of a smaller score


@dataclass(frozen=True)
class GridSearchResult:
    grid: list[dict[str, Any]]
    mean_scores: list[float]  # NaN for a grid point whose fit failed
    best_index: int
    edge_parameters: list[str]  # those whose best value is at the edge of the grid
    max_gap: float
    best_estimator: BaseEstimator  # refitted on all rows


def run_tune(data_path: str, fold_count: int, seed: int, scoring: str | None, options: Options) -> int:
    check_outputs([options.output_path], [data_path, options.test_path])
    scoring = scoring or DEFAULT_SCORERS[options.task]
    if scoring not in get_scorer_names():
        raise InputError(
            f"--scoring: scikit-learn has no scorer {scoring!r}; try {SUGGESTED_SCORERS[options.task]}"
        )
    with limit_threads(options.threads):
        data = load_training_data(data_path, options)
        preprocessing = data.preprocessing
        positive_index = _find_positive_index(scoring, options.positive, preprocessing)
        test_data = load_test_data(preprocessing, options)
        scorer = get_scorer(scoring)
        positive_name = None
        if positive_index is not None:
            scorer = OneVsRestScorer(scorer, positive_index)
            positive_name = preprocessing.class_names[positive_index]
        kwargs = resolve_class_weights(options, preprocessing)
        search_grid = _search_nu_grid if "nus" in kwargs else _search_along_paths
        try:
            result = search_grid(data, _create_splitter(data, fold_count, seed), scorer, kwargs)
        except InputError:
            raise
        except (ValueError, AttributeError) as error:  # scikit-learn rejected the scorer or a label
            if "predict_proba" in str(error) and options.task == "classification":
                raise InputError(f"--scoring {scoring} requires probabilities; pass --probability") from error
            raise InputError(
                f"cannot cross-validate these labels with --scoring {scoring}: {error}"
            ) from error
        if not options.as_json:
            subject = scoring if positive_name is None else f"{scoring} of class {positive_name!r}"
            click.echo(f"Mean {subject} over {fold_count} folds, with the best marked *")
            click.echo(_format_score_table(result) + "\n")
        for name in result.edge_parameters:
            print_stderr(f"The best {name} is at the edge of the grid; extend it with --{name}s.")
        saved = to_saved_model(result.best_estimator, preprocessing)
        grid = [
            point | {"score": score} for point, score in zip(result.grid, result.mean_scores, strict=True)
        ]
        fields = {
            "scoring": scoring,
            "positive": positive_name,
            "best": grid[result.best_index],
            "grid": grid,
        }
        reports = {"training": replace(MetricsReport.from_model(saved, data, "training"), is_brief=True)}
        exit_code = save_and_report(saved, len(data.line_numbers), reports, test_data, options, **fields)
    return EXIT_NOT_CONVERGED if result.max_gap > saved.certificates[0].tol else exit_code


def _find_positive_index(scoring: str, positive: str | None, preprocessing: Preprocessing) -> int | None:
    """Return the index of the class to score against the rest, or None to score all classes."""
    classes = list(preprocessing.classes)
    if positive is not None:
        return classes.index(parse_class_label(positive, preprocessing))
    if scoring not in BINARY_SCORERS or preprocessing.task == "regression":
        return None
    if len(classes) > 2:
        raise InputError(
            f"--scoring {scoring} is binary, and the data has {len(classes)} classes; "
            "pass --positive LABEL, or a multiclass scorer such as f1_macro"
        )
    return 1


def _create_splitter(data: PreparedFile, fold_count: int, seed: int) -> PredefinedSplit:
    """Each fold is scored separately, so it needs more rows than a fold of `train`."""
    assert data.y is not None
    if data.preprocessing.task == "regression":
        if len(data.y) < MIN_FOLD_ROWS * fold_count:
            raise InputError(f"--folds {fold_count} exceeds half of the {len(data.y)} rows; lower --folds")
    elif (max_size := np.unique(data.y, return_counts=True)[1].max()) < fold_count:
        raise InputError(f"--folds {fold_count} exceeds the largest class's {max_size} rows; lower --folds")
    return PredefinedSplit(assign_folds(data, fold_count, seed))


def _search_along_paths(
    data: PreparedFile, splitter: PredefinedSplit, scorer: ScoreFunction, kwargs: dict[str, Any]
) -> GridSearchResult:
    """Search with `SVCCV` or `SVRCV`, which follow the regularization path over C."""
    search_class = SVRCV if data.preprocessing.task == "regression" else SVCCV
    search: BaseEstimator = search_class(cv=splitter, scoring=scorer, **kwargs)
    # `run_tune` prints its own version of this warning, which names the option.
    with warnings.catch_warnings(action="ignore", category=GridEdgeWarning):
        search.fit(data.X, data.y)
    results = search.cv_results_
    return GridSearchResult(
        grid=results["params"],
        mean_scores=results["mean_test_score"].tolist(),
        best_index=search.best_index_,
        edge_parameters=list(search.edges_),
        max_gap=results["max_gap"].max(),
        best_estimator=search,
    )


def _search_nu_grid(
    data: PreparedFile, splitter: PredefinedSplit, scorer: ScoreFunction, kwargs: dict[str, Any]
) -> GridSearchResult:
    """Fit `NuSVC` or `NuSVR` independently at each grid point, and skip the points whose fit fails."""
    estimator: BaseEstimator = NuSVR() if data.preprocessing.task == "regression" else NuSVC()
    fixed_parameters = {name: kwargs[name] for name in estimator.get_params() if name in kwargs}
    estimator.set_params(**fixed_parameters, verbose=kwargs.get("progress", False))
    grid = _build_nu_grid(data, kwargs)
    scoring = {"score": scorer, "gap": lambda fitted, _X, _y: fitted.gap_}
    scores = np.full(len(grid), math.nan)
    gaps = np.zeros(len(grid))
    errors = []
    for index, point in enumerate(grid):
        model = clone(estimator).set_params(**point)
        try:
            results = cross_validate(model, data.X, data.y, cv=splitter, scoring=scoring, error_score="raise")
        except InputError as error:
            errors.append(str(error))
            continue
        scores[index] = results["test_score"].mean()
        gaps[index] = results["test_gap"].max()
    if np.isnan(scores).all():
        raise InputError(errors[0] if errors else "the score is undefined on these folds; change --scoring")
    print_stderr(*(f"Skipped a grid point: {message}." for message in dict.fromkeys(errors)))
    sort_keys = np.where(np.isnan(scores), np.inf, -scores.round(RANK_DIGITS))
    best_index = int(sort_keys.argmin())
    return GridSearchResult(
        grid=grid,
        mean_scores=scores.tolist(),
        best_index=best_index,
        edge_parameters=list(find_grid_edges(grid, sort_keys, best_index)),
        max_gap=gaps.max(),
        best_estimator=estimator.set_params(**grid[best_index]).fit(data.X, data.y),
    )


def _build_nu_grid(data: PreparedFile, kwargs: dict[str, Any]) -> list[dict[str, Any]]:
    axes: dict[str, Any] = {}
    if data.preprocessing.task == "regression":
        assert data.y is not None
        default_C = compute_default_C(data.y, kwargs)
        axes["C"] = validate_Cs(
            kwargs.get("Cs", [round_significant(factor * default_C) for factor in DEFAULT_CS])
        )
    axes["nu"] = kwargs["nus"]
    if "gammas" in kwargs:
        axes["gamma"] = kwargs["gammas"]
    elif kwargs["kernel"] not in KERNELS_WITHOUT_GAMMA:
        gamma_scale = (
            ProblemOptions(kernel=kwargs["kernel"]).build_spec(validate_rows(data.X), None).kernel.gamma
        )
        axes["gamma"] = [factor * gamma_scale for factor in GAMMA_FACTORS]
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def _format_score_table(result: GridSearchResult) -> str:
    """Format a column per gamma, and a row per combination of the other parameters."""
    names = [name for name in result.grid[0] if name != "gamma"]
    gammas = dict.fromkeys(point.get("gamma") for point in result.grid)
    rows: dict[tuple[float, ...], list[str]] = {}
    for index, (point, score) in enumerate(zip(result.grid, result.mean_scores, strict=True)):
        marker = "*" if index == result.best_index else " "
        rows.setdefault(tuple(point[name] for name in names), []).append(f"{_format_score(score)}{marker}")
    lines = [[*names, *(f"{_format_column_header(gamma)} " for gamma in gammas)]]
    lines += [[*(f"{value:g}" for value in values), *scores] for values, scores in rows.items()]
    return format_text_table(lines, len(names))


def _format_score(score: float) -> str:
    """An error metric is in the targets' units, so it can have any magnitude."""
    if math.isnan(score):
        return "-"
    return f"{score:.4f}" if score == 0 or MIN_FIXED_POINT_SCORE <= abs(score) <= 1 else f"{score:.5g}"


def _format_column_header(gamma: float | str | None) -> str:
    if gamma is None:
        return "score"
    return f"gamma={gamma}" if isinstance(gamma, str) else f"gamma={gamma:.4g}"
