"""Newton's method on the explicit features of a low-rank kernel, with the kernel-matrix fallback disabled."""

import numpy as np
import pytest
from reference import verify_solution
from samples import make_regression_data, make_separable_blobs, make_two_blobs
from sklearn.datasets import make_moons

from svmsolve import solve
from svmsolve.solvers.smooth_hinge import kernel_newton

POLY_OPTIONS = {"kernel": "poly", "degree": 2, "coef0": 1}


@pytest.fixture(autouse=True)
def forbid_kernel_newton(monkeypatch):
    def fail_test(*arguments):
        pytest.fail("Newton's method on the low-rank features fell back to the kernel matrix")

    monkeypatch.setattr(kernel_newton, "generate_candidates", fail_test)


@pytest.mark.parametrize("row_count", [300, 3500])
@pytest.mark.parametrize(
    "options",
    [
        {"C": 0.01},
        {"C": 1000},
        {"loss": "squared_hinge"},
        {"loss": "smooth_hinge", "power": 2},
        {"fit_intercept": False},
        {"nu": 0.7},
    ],
    ids=str,
)
@pytest.mark.sampled(1)
def test_classification_converges(row_count, options):
    X, y = make_two_blobs(row_count)
    weights = np.arange(row_count) % 4
    fit = solve(X, y, solver="newton", sample_weight=weights, **POLY_OPTIONS, **options)
    assert verify_solution(fit, X, y, weights) <= fit.tol


@pytest.mark.parametrize(
    "options", [{"task": "regression"}, {"task": "regression", "nu": 0.3}, {"task": "one_class"}], ids=str
)
def test_regression_and_one_class_converge(options):
    X, y = make_regression_data(500)
    fit = solve(X, y, solver="newton", **POLY_OPTIONS, **options)
    assert verify_solution(fit, X, y) <= fit.tol


def test_hard_margin_converges():
    X, y = make_separable_blobs(300)
    fit = solve(X, y, C=np.inf, solver="newton", **POLY_OPTIONS)
    assert verify_solution(fit, X, y) <= fit.tol


def test_solution_matches_cvxpy_dual():
    X, y = make_two_blobs(200)
    expected = solve(X, y, solver="dual", **POLY_OPTIONS)
    np.testing.assert_allclose(
        solve(X, y, solver="newton", **POLY_OPTIONS).scores, expected.scores, atol=1e-7
    )


def test_auto_selects_newton_on_2d_data_with_large_c():
    X, y = make_moons(2500, noise=0.35, random_state=0)
    fit = solve(X, y, kernel="rbf", gamma=0.5, C=1e5)
    assert fit.solver == "newton"
    assert verify_solution(fit, X, y) <= fit.tol
