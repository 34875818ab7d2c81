"""The sigmoid kernel's dual is not concave, but a solve must still converge to a stationary point."""

import numpy as np
import pytest
from reference import verify_solution
from samples import make_regression_data

from svmsolve import NuSVR, solve


@pytest.mark.parametrize("C", [1, 10])
@pytest.mark.sampled(1)
def test_nu_svr_converges_on_many_rows(C):
    X, y = make_regression_data(2500, 6)
    X -= X.mean(axis=0)
    fit = solve(X, y, task="regression", kernel="sigmoid", nu=0.1, C=C)
    assert fit.converged
    assert verify_solution(fit, X, y) <= fit.tol


def test_batch_solver_converges_with_negative_squared_norm():
    X, y = make_regression_data(1000, 6)
    X *= 30
    X[:, 1:3] += 300
    fit = NuSVR(kernel="sigmoid", nu=0.11, C=10).fit(X, y).solutions_[0]
    assert fit.norm_squared < 0
    assert fit.converged
    assert verify_solution(fit, X, y) <= fit.tol


@pytest.mark.parametrize("seed", range(4))
def test_one_class_outlier_fraction_is_at_most_nu(seed):
    X = np.random.default_rng(seed).normal(size=(200, 4))
    fit = solve(X, task="one_class", kernel="sigmoid", gamma=0.5, coef0=-1, nu=0.1)
    assert fit.norm_squared < 0
    assert (fit.predict(X) == -1).mean() <= 0.1
