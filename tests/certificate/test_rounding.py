"""Certificates at the limit of float64 precision, compared with exact rational arithmetic."""

from fractions import Fraction
from typing import NamedTuple

import numpy as np
import pytest

from svmsolve import SVC, SVR, solve
from svmsolve.certificate.polish.kernel_system import KernelSystem, KernelWorkspace, update_products
from svmsolve.problem.qp_terms import QPTerms

to_fractions = np.vectorize(Fraction)
both_interfaces = pytest.mark.parametrize("use_estimator", [False, True])


def make_separable_data(seed, row_count=30):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 2))
    y = np.where(X[:, 0] > 0, 1, -1)
    X[:, 0] += 0.05 * y
    return X, y


def compute_exact_scores_and_norm(fit, X):
    """For a polynomial kernel with gamma = 1 and no constant."""
    support = np.flatnonzero(fit.beta)
    rows, beta = to_fractions(X), to_fractions(fit.beta[support])
    products = (rows @ rows[support].T) ** fit.form.kernel.degree @ beta
    return products + Fraction(fit.b), beta @ products[support]


@both_interfaces
@pytest.mark.parametrize(("offset", "degree", "C"), [(100, 3, 1), (1000, 3, 1), (1000, 2, 1000)])
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.sampled(19)
def test_exact_gap_is_within_tol_on_offset_separable_data(seed, offset, degree, C, use_estimator):
    X, y = make_separable_data(seed, row_count=150)
    X += offset
    options = {"C": C, "kernel": "poly", "degree": degree, "gamma": 1.0}
    fit = SVC(**options).fit(X, y).solutions_[0] if use_estimator else solve(X, y, **options)
    scores, norm_squared = compute_exact_scores_and_norm(fit, X)
    primal = norm_squared / 2 + C * np.maximum(1 - y * scores, 0).sum()
    dual = to_fractions(fit.alpha).sum() - norm_squared / 2
    assert fit.certified
    assert 0 <= (primal - dual) / primal <= 1e-4
    np.testing.assert_allclose(fit.scores, scores.astype(float), atol=1e-5)


@both_interfaces
@pytest.mark.parametrize("seed", range(8))
def test_exact_gap_is_within_tol_on_offset_regression_data(seed, use_estimator):
    X, _ = make_separable_data(seed)
    y = X[:, 0]
    options = {"C": 1e6, "epsilon": 0.25, "kernel": "poly", "degree": 2, "gamma": 1.0}
    if use_estimator:
        fit = SVR(**options).fit(X + 100, y).solutions_[0]
    else:
        fit = solve(X + 100, y, task="regression", **options)
    scores, norm_squared = compute_exact_scores_and_norm(fit, X + 100)
    assert fit.certified
    assert abs(to_fractions(y) - scores).max() <= Fraction(1, 4)
    assert fit.dual == pytest.approx(float(norm_squared / 2), rel=1e-4)


@pytest.mark.parametrize("seed", range(8))
def test_linear_regression_without_slack_is_certified_at_huge_c(seed):
    X, _ = make_separable_data(seed)
    fit = solve(X + 100, X[:, 0], task="regression", epsilon=0.25, C=1e10)
    assert fit.certified
    assert fit.exact
    assert fit.primal == pytest.approx(solve(X, X[:, 0], task="regression", epsilon=0.25, C=100).primal)


class StoredMatrix(NamedTuple):
    K: np.ndarray

    def add_product(self, sources, coef, out):
        out += coef @ self.K[sources]


def test_products_stay_accurate_as_beta_shrinks():
    rng = np.random.default_rng(0)
    K = rng.normal(size=(20, 20))
    terms = QPTerms(*np.zeros((4, 20)))
    system = KernelSystem(
        StoredMatrix(K), 1.0, 20, np.zeros(20), np.zeros(20), np.zeros(1), KernelWorkspace.allocate(20)
    )
    for exponent in range(60):
        beta = rng.normal(size=20) / 2**exponent
        update_products(system, terms, beta, np.empty(20))
        np.testing.assert_allclose(system.products, beta @ K, rtol=0, atol=1e-13 / 2**exponent)


def test_inlier_shift_does_not_stall_one_class_near_zero_w():
    X = np.random.default_rng(0).standard_t(2, size=(600, 20))
    fit = solve(X, task="one_class", kernel="poly", nu=0.05)
    assert fit.certified
    assert (fit.predict(X) == -1).mean() <= 0.05
