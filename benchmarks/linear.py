"""Linear problems, to a gap of 1e-4, against the fastest of LinearSVC, LIBLINEAR and ReHLine.

Each baseline runs at the loosest of its tolerances that comes within `TARGET_GAP` of its own optimum. The
baselines penalize the intercept, which is svmsolve's problem with a constant feature and no intercept.
"""

import math
import os
import time
import warnings
from functools import partial

import numpy as np
import scipy.sparse as sp
from liblinear import liblinearutil
from rehline import ReHLine
from sklearn.svm import LinearSVC

import svmsolve
from benchmarks.datasets import find_data_files, has_dataset, load_dataset
from benchmarks.harness import (
    SINGLE_RUN_SECONDS,
    Table,
    fork_worker,
    format_speedup,
    format_time,
    time_best,
    time_once,
)

MAIN_DATASETS = ["a9a", "w8a", "ijcnn1", "cod-rna_std", "usps", "covtype", "20news_tfidf"]
EXTENDED_DATASETS = ["reuters", "sector.scale", "Fashion-MNIST", "madelon", "leukemia", "arcene", "spambase"]
WORD_COUNT_DATASETS = ["20news_counts", "polarity_counts"]
SMALL_DATASETS = ["sequences", "mushrooms", "a1a"]
VARIED_C_DATASETS = ["a9a", "w8a", "ijcnn1", "usps", "20news_tfidf", "reuters", "sector.scale"]

TARGET_GAP = 1e-4
MIN_TOL = 1e-10  # the gap to which a smooth loss's optimum is computed
BASELINE_TOLERANCES = (1.0, 0.3, 0.1, 0.03, 0.01, 3e-3, 1e-3, 1e-4, 1e-6, 1e-8, 1e-10, 1e-13)
LINEAR_SVC_DEFAULT_TOL = 1e-4
MAX_ITER = 10**8  # only the timeout stops a baseline
# One baseline fit may take MAX_TIMEOUT seconds in the main table and for the squared hinge. Elsewhere it may
# take TIMEOUT_FACTOR times svmsolve's time, clipped to this range.
MIN_TIMEOUT, MAX_TIMEOUT = 2.0, 8.0
TIMEOUT_FACTOR = 25
SEARCH_TIMEOUT_FACTOR = 5  # all the tolerances of one baseline may take this many timeouts


def _append_constant_feature(X):
    ones = np.ones((X.shape[0], 1))
    return sp.hstack([X, ones], "csr") if sp.issparse(X) else np.hstack([X, ones])


def _prepare_linear_svc(X, y, C, loss, tol):
    model = LinearSVC(C=C, loss=loss, tol=tol, max_iter=MAX_ITER, random_state=0)
    return lambda: np.append(model.fit(X, y).coef_, model.intercept_)


def _prepare_liblinear(thread_count, X, y, C, loss, tol):
    options = f"-s {3 if loss == 'hinge' else 1} -c {C} -e {tol} -B 1 -m {thread_count} -q"
    X_csr = sp.csr_matrix(X)  # not timed: LIBLINEAR's Python package converts a dense array slowly

    def fit():
        model = liblinearutil.train(y, X_csr, options)
        return np.ctypeslib.as_array(model.w, (X.shape[1] + 1,)) * model.label[0]

    return fit


def _prepare_rehline(X, y, C, loss, tol):
    X_augmented = _append_constant_feature(X)
    model = ReHLine(C=C, U=-y[None], V=np.ones((1, len(y))), tol=tol, max_iter=MAX_ITER)
    return lambda: model.fit(X_augmented).coef_


# Each baseline's variants. A variant returns a function that fits, and returns w with b appended.
BASELINES = {
    "LinearSVC": [_prepare_linear_svc],
    "LIBLINEAR": [partial(_prepare_liblinear, os.cpu_count()), partial(_prepare_liblinear, 1)],
    "ReHLine": [_prepare_rehline],
}


def _compute_lower_bound(X, y, C, loss):
    tol = TARGET_GAP / 100 if loss == "hinge" else MIN_TOL
    return svmsolve.solve(_append_constant_feature(X), y, C, loss=loss, fit_intercept=False, tol=tol).dual


def _compute_suboptimality(X, y, C, loss, lower_bound, weights):
    """The relative excess of a baseline's objective over `lower_bound`. The last weight is the intercept."""
    slack = np.maximum(0, 1 - y * (X @ weights[:-1] + weights[-1]))
    objective = weights @ weights / 2 + C * (slack.sum() if loss == "hinge" else slack @ slack)
    return (objective - lower_bound) / objective


def _search_tolerances(sender, prepare_fit, problem, lower_bound, tolerances):
    """Send None before each fit and its suboptimality after. At `TARGET_GAP`, send the result and stop."""
    warnings.simplefilter("ignore")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # LIBLINEAR prints its warnings from C
    for tol in tolerances:
        fit = prepare_fit(*problem, tol)
        sender.send(None)
        elapsed, weights = time_once(fit)
        suboptimality = _compute_suboptimality(*problem, lower_bound, weights)
        sender.send(suboptimality)
        if suboptimality <= TARGET_GAP:
            sender.send((elapsed if elapsed > SINGLE_RUN_SECONDS else time_best(fit)[0], suboptimality))
            return


def _time_to_target(prepare_fit, problem, lower_bound, timeout, tolerances=BASELINE_TOLERANCES):
    """Return a baseline's time to `TARGET_GAP`, or inf; and its suboptimality, or NaN if a fit timed out."""
    suboptimality = math.inf
    with fork_worker(_search_tolerances, prepare_fit, problem, lower_bound, tolerances) as receiver:
        deadline = time.perf_counter() + SEARCH_TIMEOUT_FACTOR * timeout
        for _ in tolerances:
            receiver.recv()
            if not receiver.poll(timeout):
                return math.inf, math.nan
            suboptimality = min(suboptimality, receiver.recv())
            if suboptimality <= TARGET_GAP:
                return receiver.recv()
            if time.perf_counter() > deadline:
                break
    return math.inf, suboptimality


def _time_fastest_variant(variants, problem, lower_bound, timeout):
    """The variants differ only in thread count, so the others run only if the first nears `TARGET_GAP`."""
    results = (_time_to_target(variant, problem, lower_bound, timeout) for variant in variants)
    first = next(results)
    return min([first, *results]) if first[1] < 10 * TARGET_GAP else first


def _format_baseline(elapsed, suboptimality, timeout):
    if elapsed < math.inf:
        return format_time(elapsed, suboptimality)
    return f"over {timeout:.0f} s" if math.isnan(suboptimality) else f"stopped at {suboptimality:.1e}"


def _add_case(table, directory, name, C, loss):
    X, y = load_dataset(directory, name)
    problem = X, y, C, loss
    lower_bound = _compute_lower_bound(*problem)
    tol, timeout = TARGET_GAP, MAX_TIMEOUT
    if loss != "hinge":  # the baseline runs at its default tol, and svmsolve matches its accuracy
        results = [
            _time_to_target(_prepare_linear_svc, problem, lower_bound, timeout, [LINEAR_SVC_DEFAULT_TOL])
        ]
        suboptimality = results[0][1]
        tol = max(suboptimality, MIN_TOL) if suboptimality < TARGET_GAP else TARGET_GAP
    solve_time, fit = time_best(partial(svmsolve.solve, X, y, C, loss=loss, tol=tol))
    default_tol_time, _ = time_best(partial(svmsolve.solve, X, y, C, loss=loss))
    if loss == "hinge":
        if table.name != "linear":
            timeout = min(max(MIN_TIMEOUT, TIMEOUT_FACTOR * solve_time), MAX_TIMEOUT)
        results = [
            _time_fastest_variant(variants, problem, lower_bound, timeout) for variants in BASELINES.values()
        ]
    speedup = min(elapsed for elapsed, _ in results) / solve_time
    table.add_row(
        name,
        f"{C:g}",
        fit.solver,
        format_time(solve_time, fit.gap),
        format_time(default_tol_time),
        *(_format_baseline(*result, timeout) for result in results),
        table.record_speedup(speedup) if speedup < math.inf else "",
    )


def _compare_solvers(table_name, directory, cases, loss="hinge"):
    baseline_columns = list(BASELINES) if loss == "hinge" else ["LinearSVC, default tol"]
    table = Table(table_name, ["data", "C", "method", "svmsolve", "to 1e-6", *baseline_columns, "lead"])
    for name, C in cases:
        if has_dataset(directory, name):
            _add_case(table, directory, name, C, loss)
    return table.with_summary()


def _compare_on_word_counts(directory):
    """No baseline reaches `TARGET_GAP` on raw counts, so `LinearSVC` runs with its defaults."""
    table = Table("counts", ["data", "svmsolve", "to 1e-6", 'LinearSVC(loss="hinge")', "lead"])
    for name in WORD_COUNT_DATASETS:
        if not has_dataset(directory, name):
            continue
        X, y = load_dataset(directory, name)
        solve_time, fit = time_best(partial(svmsolve.solve, X, y, tol=TARGET_GAP))
        default_tol_time, _ = time_best(partial(svmsolve.solve, X, y))
        with warnings.catch_warnings(action="ignore"):
            baseline_time, baseline = time_best(partial(LinearSVC(loss="hinge", random_state=0).fit, X, y))
        problem, weights = (X, y, 1.0, "hinge"), np.append(baseline.coef_, baseline.intercept_)
        table.add_row(
            name,
            format_time(solve_time, fit.gap),
            format_time(default_tol_time),
            format_time(
                baseline_time, _compute_suboptimality(*problem, _compute_lower_bound(*problem), weights)
            ),
            format_speedup(baseline_time / solve_time),
        )
    return table


def run_main_suite(directory):
    return [_compare_solvers("linear", directory, [(name, 1) for name in MAIN_DATASETS])]


def run_extended_suite(directory):
    hinge_cases = [(name, 1) for name in EXTENDED_DATASETS + SMALL_DATASETS]
    hinge_cases += [(name, C) for name in VARIED_C_DATASETS for C in (0.01, 100)]
    squared_hinge_cases = [(name, 1) for name in MAIN_DATASETS + EXTENDED_DATASETS]
    return [
        _compare_solvers("linear-further", directory, hinge_cases),
        _compare_on_word_counts(directory),
        _compare_solvers("linear-squared", directory, squared_hinge_cases, "squared_hinge"),
    ]


def run_files_suite(directory):
    return [_compare_solvers("files", directory, [(name, 1) for name in find_data_files(directory)])]
