"""Model selection: grid search, leave-one-out, multiclass fits and regularization paths."""

import warnings
from functools import partial

import numpy as np
from sklearn.model_selection import GridSearchCV, LeaveOneOut, cross_val_predict, cross_val_score
from sklearn.svm import SVC, LinearSVC

import svmsolve
from benchmarks.datasets import has_dataset, load_dataset, load_scaled
from benchmarks.harness import Table, format_speedup, format_time, time_best

SEARCH_DATASETS = ["iris", "wine", "breast cancer", "digits", "isolet1"]
SEARCH_CS = [0.1, 1, 10, 100, 1000]
SEARCH_GAMMA_FACTORS = np.array([1 / 16, 1 / 4, 1, 4])
GRID_CS = [0.1, 0.3, 1, 3, 10, 30]
GRID_GAMMAS = {"ijcnn1": [0.125, 0.5, 2, 8], "a9a": [0.003, 0.01, 0.05, 0.2]}
PATH_CS = np.logspace(-2, 2, 20)
PATH_CASES = [("a9a", None, "linear"), ("usps", None, "linear"), ("ijcnn1", 10_000, "rbf")]


def _time_grid_searches(X, y, Cs, gammas, baselines):
    """Return the times of `SVCCV` and of the fastest `GridSearchCV`, and a cell with their best scores.

    `baselines` are pairs of an estimator class and its copy of X.
    """
    with warnings.catch_warnings(action="ignore", category=svmsolve.GridEdgeWarning):
        search_time, search = time_best(partial(svmsolve.SVCCV(Cs=Cs, gammas=gammas).fit, X, y))
    results = [
        time_best(partial(GridSearchCV(cls(), {"C": Cs, "gamma": gammas}, n_jobs=2).fit, rows, y))
        for cls, rows in baselines
    ]
    baseline_time, baseline = min(results, key=lambda result: result[0])
    return search_time, baseline_time, f"{search.best_score_:.2%} and {baseline.best_score_:.2%}"


def _compare_searches(directory):
    from sklearnex.svm import SVC as IntelSVC  # the selection suite runs without it

    table = Table("searches", ["data", "SVCCV", "fastest GridSearchCV", "lead", "best scores"])
    for name in SEARCH_DATASETS:
        if (dataset := load_scaled(directory, name)) is None:
            continue
        X, y = dataset
        baselines = [(SVC, X), (IntelSVC, X), (IntelSVC, X.astype(np.float32))]
        gammas = SEARCH_GAMMA_FACTORS / X.shape[1]
        search_time, baseline_time, scores = _time_grid_searches(X, y, SEARCH_CS, gammas, baselines)
        speedup = table.record_speedup(baseline_time / search_time)
        table.add_row(name, format_time(search_time), format_time(baseline_time), speedup, scores)
    return table.with_summary()


def _compare_leave_one_out(directory):
    columns = ["data", "leave_one_out", "refits", "cross_val_score", "lead", "same labels"]
    table = Table("leave-one-out", columns)
    for name in ("breast cancer", "wine"):
        X, y = load_scaled(directory, name)
        gamma = 1 / X.shape[1]
        solve_time, result = time_best(partial(svmsolve.leave_one_out, X, y, kernel="rbf", gamma=gamma))
        baseline_time, _ = time_best(
            partial(cross_val_score, SVC(gamma=gamma), X, y, cv=LeaveOneOut(), n_jobs=2)
        )
        reference = SVC(gamma=gamma, tol=1e-8, break_ties=True)
        expected = cross_val_predict(reference, X, y, cv=LeaveOneOut(), n_jobs=2)
        table.add_row(
            name,
            format_time(solve_time),
            result.refits,
            format_time(baseline_time),
            format_speedup(baseline_time / solve_time),
            f"{np.sum(expected == result.predictions)} of {len(y)}",
        )
    return table


def run_search_suite(directory):
    return [_compare_searches(directory), _compare_leave_one_out(directory)]


def _add_comparison(table, task, solve_time, baseline_name, baseline_time, accuracy):
    speedup = format_speedup(baseline_time / solve_time)
    table.add_row(task, format_time(solve_time), baseline_name, format_time(baseline_time), speedup, accuracy)


def _add_grid_searches(table, directory):
    for name, gammas in GRID_GAMMAS.items():
        if has_dataset(directory, name):
            X, y = load_dataset(directory, name, row_count=5000, dense=True)
            search_time, baseline_time, scores = _time_grid_searches(X, y, GRID_CS, gammas, [(SVC, X)])
            task, accuracy = f"SVCCV, 5,000 rows of {name}", f"best score {scores}"
            _add_comparison(table, task, search_time, "GridSearchCV, 2 jobs", baseline_time, accuracy)


def _add_multiclass_fits(table, directory):
    one_vs_rest = {"kernel": "linear", "multiclass": "ovr"}
    cases = [(name, {}, SVC()) for name in ("letter.scale", "usps", "pendigits")]
    for name, options, baseline in [*cases, ("20news_tfidf", one_vs_rest, LinearSVC(loss="hinge"))]:
        if has_dataset(directory, name):
            X, y = load_dataset(directory, name, binary=False)
            fit_time, model = time_best(partial(svmsolve.SVC(**options).fit, X, y))
            with warnings.catch_warnings(action="ignore"):
                baseline_time, _ = time_best(partial(baseline.fit, X, y))
            agreement = np.mean(model.predict(X) == baseline.predict(X))
            task = f"{len(model.classes_)} classes, {name}"
            accuracy = f"gap {model.gap_:.0e}; {agreement:.2%} of labels agree"
            _add_comparison(table, task, fit_time, type(baseline).__name__, baseline_time, accuracy)


def _solve_separately(X, y, kernel):
    return [svmsolve.solve(X, y, C, kernel=kernel) for C in PATH_CS]


def _add_paths(table, directory):
    for name, row_count, kernel in PATH_CASES:
        if has_dataset(directory, name):
            X, y = load_dataset(directory, name, row_count=row_count)
            path_time, fits = time_best(partial(svmsolve.path, X, y, PATH_CS, kernel=kernel))
            baseline_time, _ = time_best(partial(_solve_separately, X, y, kernel))
            task = f"path, {kernel}, {f'{row_count:,} rows of ' if row_count else ''}{name}"
            accuracy = f"gap {max(fit.gap for fit in fits):.0e}"
            _add_comparison(table, task, path_time, "20 separate solves", baseline_time, accuracy)


def run_selection_suite(directory):
    table = Table("selection", ["task", "svmsolve", "against", "its time", "lead", "accuracy"])
    _add_grid_searches(table, directory)
    _add_multiclass_fits(table, directory)
    _add_paths(table, directory)
    return [table]
