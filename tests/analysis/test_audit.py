"""`svmsolve.audit`."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from samples import make_1d_data, make_two_blobs
from sklearn import svm
from sklearn.linear_model import LogisticRegression

import svmsolve
from svmsolve import InputError, audit, solve

FOUR_ZONES = make_1d_data([-2, -2, -1, -1], [1, 1, 2, 2, -3])


def test_audit_measures_coefficients_against_optimum():
    X, y = FOUR_ZONES
    fit = audit(([1.0], 0.0), X, y)
    assert (fit.w.tolist(), fit.b, fit.primal, fit.certified) == ([1], 0, 4.5, False)
    assert fit.gap == pytest.approx(1 - 38 / 9 / 4.5)
    assert fit.zones.tolist() == [1, 1, 2, 2, 2, 2, 1, 1, 4]
    best = audit(([2 / 3], 1 / 3), X, y)
    assert best.certified
    assert best.zones.tolist() == [2, 2, 3, 3, 2, 2, 1, 1, 4]


def test_audit_uses_C_and_sample_weight():
    (X, y), weights = make_two_blobs(), np.arange(80) % 3
    fit = audit((np.ones(3), 0.5), X, y, C=4, sample_weight=weights)
    assert fit.primal == pytest.approx(1.5 + 4 * weights @ np.maximum(0, 1 - y * (X.sum(axis=1) + 0.5)))
    assert fit.dual == pytest.approx(solve(X, y, C=4, sample_weight=weights).primal)


@pytest.mark.parametrize("kernel", ["linear", "rbf", "poly"])
@pytest.mark.parametrize("container", [np.array, sp.csr_matrix])
@pytest.mark.parametrize("weights", [None, np.arange(80) % 3], ids=["unweighted", "weighted"])
def test_audit_of_sklearn_svc(kernel, container, weights):
    X, y = make_two_blobs()
    X, options = container(X), {"C": 3, "kernel": kernel, "gamma": 0.4, "class_weight": {1: 2}}
    model = svm.SVC(**options).fit(X, y, weights)
    fit, best = audit(model, X, y, sample_weight=weights), solve(X, y, sample_weight=weights, **options)
    assert_allclose(fit.scores, model.decision_function(X), atol=1e-9)
    assert_allclose(fit.decision_function(X), model.decision_function(X), atol=1e-9)
    assert fit.dual <= best.primal <= fit.primal
    assert fit.gap < 1e-2
    assert np.mean(fit.zones == best.zones) >= 0.95


@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
def test_audit_detects_penalized_intercept(loss):
    X, y = make_two_blobs()
    model = svm.LinearSVC(C=0.1, loss=loss, max_iter=100_000, random_state=0).fit(X + 5, y)
    fit, w = audit(model, X + 5, y), model.coef_[0]
    slack = np.maximum(0, 1 - y * model.decision_function(X + 5))
    assert fit.primal == pytest.approx(w @ w / 2 + 0.1 * np.sum(slack if loss == "hinge" else slack**2))
    assert fit.dual == pytest.approx(solve(X, y, C=0.1, loss=loss).primal)
    assert fit.gap > 0.05


def test_audit_of_svmsolve_estimator():
    X, y = make_two_blobs()
    model = svmsolve.SVC(C=2).fit(X, y)
    fit = audit(model, X, y)
    assert fit.certified
    assert_array_equal(fit.zones, model.solutions_[0].zones)


def test_audit_rejects_invalid_models():
    X, y = make_two_blobs()
    for model, rows, message in [
        (svm.SVC(), X, "fitted"),
        (LogisticRegression().fit(X, y), X, "LogisticRegression"),
        (svm.SVC().fit(X, np.arange(80) % 3), X, "classes"),
        (svmsolve.SVC(), X, "not fitted"),
        (svm.SVC().fit(X, y), X + 1, "must be the training data of model"),
        (svm.SVC().fit(X, y > 0), X, "classes"),
        (([1, 2], 0), X, "3 entries"),
        (([1, 2, np.nan], 0), X, "finite"),
    ]:
        with pytest.raises(InputError, match=message):
            audit(model, rows, y)
