"""Errors for invalid input to regression, the one-class SVM and the ν models."""

import numpy as np
import pandas as pd
import pytest
from samples import make_regression_data

from svmsolve import InputError, leave_one_out, path, solve

X, y = make_regression_data(20)


def make_targets_with(value):
    return [*y[:3], value, *y[4:]]


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        (make_targets_with(np.nan), "NaN or inf target at row 3"),
        (make_targets_with(np.inf), "NaN or inf target at row 3"),
        (make_targets_with(None), "missing, NaN or inf target at row 3"),
        (make_targets_with("n/a"), "numbers in y, and row 3 holds 'n/a'"),
        (pd.Series(make_targets_with("n/a")), "numbers in y, and row 3 holds 'n/a'"),
        (pd.Series(make_targets_with(None), dtype="Float64"), "target at row 3"),
        (["low", "high"] * 10, "row 0 holds 'low'"),
        (np.arange(20).astype("M8[ns]"), "numbers in y"),
        (y + 1j, "numbers in y"),
        (y[:5], "20 rows and y has 5 targets"),
        (np.ones((20, 2)), "one target per row"),
        (y * 1e200, "rescale y"),
        (None, "y is missing"),
    ],
)
def test_invalid_targets_are_rejected(targets, message):
    with pytest.raises(InputError, match=message):
        solve(X, targets, task="regression")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "regress"}, "task must be one of"),
        ({"task": "regression", "epsilon": -0.1}, "epsilon must not be negative"),
        ({"task": "regression", "epsilon": np.nan}, "epsilon must be a finite number"),
        ({"task": "regression", "epsilon": 0.1, "nu": 0.5}, "not both"),
        ({"task": "regression", "nu": 0}, "above 0 and at most 1"),
        ({"task": "regression", "C": np.inf}, "finite C"),
        ({"task": "regression", "class_weight": "balanced"}, "class_weight is for classification"),
        ({"task": "regression", "sample_weight": 0}, "every sample_weight is zero"),
        ({"task": "regression", "power": 2}, "smooth_epsilon_insensitive"),
        ({"task": "one_class", "nu": 1.5}, "above 0 and at most 1"),
        ({"nu": 1e-200, "kernel": "rbf"}, "1e-12 or more"),
        ({"task": "one_class", "sample_weight": 1e160}, "rescale X or sample_weight"),
        ({"task": "one_class", "C": 10}, "has no C"),
        ({"task": "one_class", "fit_intercept": False}, "needs an intercept"),
        ({"nu": 0.5, "C": 10}, "has no C"),
        ({"nu": 0.5, "loss": "squared_hinge"}, "default loss only"),
        ({"epsilon": 0.1}, "needs task='regression'"),
        ({"loss": "epsilon_insensitive"}, "loss must be one of"),
    ],
    ids=str,
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        solve(X, y > 2, **options)


def test_infeasible_nu_error_suggests_feasible_nu():
    labels = np.where(np.arange(21) < 7, "rare", "common")
    rows = make_regression_data(21)[0]
    with pytest.raises(InputError, match=r"smaller class, 'rare'; lower nu to 0\.6666 or less"):
        solve(rows, labels, nu=0.7, kernel="rbf")
    assert solve(rows, labels, nu=0.6666, kernel="rbf").certified


def test_continuous_labels_error_suggests_regression():
    with pytest.raises(InputError, match="task='regression'"):
        solve(X, y)


def test_unsupported_calls_are_rejected():
    with pytest.raises(InputError, match="pass nus instead of Cs"):
        path(X, None, [1, 2], task="one_class")
    with pytest.raises(InputError, match=r"a pair \(X, y\)"):
        path(X, y, [1], task="regression", validation=X)
    with pytest.raises(InputError, match="either Cs or nus"):
        path(X, y, task="regression")
    with pytest.raises(InputError, match="only classification at a given C"):
        leave_one_out(X, y, task="regression")
    with pytest.raises(InputError, match="warm_start is for task='classification'"):
        solve(X, y, task="regression", warm_start=solve(X, y > 2))
