"""`solver="primal"` and `"dual"` on large data, against the same problems in plain cvxpy on OSQP."""

import warnings
from functools import partial

import cvxpy as cp
import numpy as np
from sklearn.preprocessing import scale

import svmsolve
from benchmarks.datasets import has_dataset, load_dataset
from benchmarks.harness import Table, format_speedup, format_time, time_best

LARGE_DATASETS = ["ijcnn1", "cod-rna_std"]
SMALL_DATASETS = [
    "heart_scale",
    "australian_scale",
    "german.numer",
    "fourclass",
    "sonar_scale",
    "splice_scale",
    "a1a",
]
CS = [0.01, 1, 100]


def _solve_baseline_primal(X, y):
    w, b, xi = cp.Variable(X.shape[1]), cp.Variable(), cp.Variable(len(y))
    constraints = [cp.multiply(y, X @ w + b) >= 1 - xi, xi >= 0]
    cp.Problem(cp.Minimize(cp.sum_squares(w) / 2 + cp.sum(xi)), constraints).solve(solver="OSQP")
    return w.value, b.value


def _solve_baseline_dual(X, y):
    alpha = cp.Variable(len(y))
    w, equality_constraint = X.T @ cp.multiply(y, alpha), y @ alpha == 0
    objective = cp.Maximize(cp.sum(alpha) - cp.sum_squares(w) / 2)
    cp.Problem(objective, [alpha >= 0, alpha <= 1, equality_constraint]).solve(solver="OSQP")
    return w.value, np.float64(equality_constraint.dual_value)


def _make_degenerate_data():
    """A rare class that the features barely predict. The optimum is w = 0, with 90% of rows on the margin."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20_000, 10))
    return X, np.where(rng.random(len(X)) < 0.1 * np.exp(0.3 * X[:, 0]), 1.0, -1.0)


def _iter_large_datasets(directory):
    for name in LARGE_DATASETS:
        if has_dataset(directory, name):
            yield name, *load_dataset(directory, name)
    yield "a rare class, tied", *_make_degenerate_data()
    if has_dataset(directory, "credit_default"):
        X, y = load_dataset(directory, "credit_default")
        yield "credit_default, tied", scale(X), y


def _compare_formulations(directory):
    table = Table("qp", ["data", "form", "backend", "svmsolve", "plain cvxpy on OSQP", "lead"])
    for name, X, y in _iter_large_datasets(directory):
        for form, solve_baseline in (("primal", _solve_baseline_primal), ("dual", _solve_baseline_dual)):
            solve_time, fit = time_best(partial(svmsolve.solve, X, y, solver=form))
            with warnings.catch_warnings(action="ignore"):
                baseline_time, model = time_best(partial(solve_baseline, X, y))
            baseline_gap = svmsolve.audit(model, X, y).gap
            cells = format_time(solve_time, fit.gap), format_time(baseline_time, baseline_gap)
            table.add_row(name, form, fit.backend, *cells, format_speedup(baseline_time / solve_time))
    return table


def _count_osqp_successes(directory):
    """Count the solves in which OSQP's solution is certified and exact, with no fallback to Clarabel."""
    table = Table("qp-backends", ["problem", *(f"C={C:g}" for C in CS)])
    datasets = [
        load_dataset(directory, name, row_count=1000)
        for name in SMALL_DATASETS
        if has_dataset(directory, name)
    ]
    for form, kernel in (("primal", "linear"), ("dual", "linear"), ("dual", "rbf")) if datasets else ():
        solve = partial(svmsolve.solve, solver=form, kernel=kernel)
        counts = [sum(solve(X, y, C).backend == "OSQP" for X, y in datasets) for C in CS]
        table.add_row(f"{form}, {kernel}", *(f"{count} of {len(datasets)}" for count in counts))
    return table


def run_suite(directory):
    return [_compare_formulations(directory), _count_osqp_successes(directory)]
