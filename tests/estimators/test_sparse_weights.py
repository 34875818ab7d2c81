"""The L1 and elastic-net penalties in the estimators."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from estimator_helpers import STORAGE_TYPES
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import linprog
from sklearn import svm
from sklearn.linear_model import ElasticNet
from sklearn.model_selection import GridSearchCV, LeaveOneOut

from svmsolve import SVC, SVCCV, SVR, SVRCV, LinearSVC, LinearSVR, UnsupportedError


def make_data(class_count=3, n=90):
    y = np.arange(n) % class_count
    return np.random.default_rng(0).normal(size=(n, 20)) + 2 * np.eye(20)[y] + 0.5, y


def compute_lp_optimum(X, is_positive, C):
    """Minimize the L1-penalized hinge objective as a linear program in w⁺, w⁻, ξ and b."""
    n, d = X.shape
    signs = np.where(is_positive, 1.0, -1.0)[:, None]
    margins = np.hstack([signs * X, -signs * X, np.eye(n), signs])
    costs = np.concatenate([np.ones(2 * d), np.full(n, C), [0]])
    return linprog(costs, -margins, -np.ones(n), bounds=[(0, None)] * (2 * d + n) + [(None, None)]).fun


@pytest.mark.parametrize("storage", STORAGE_TYPES)
@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("class_weight", [None, {1: 3}])
def test_l1_with_intercept_scaling_matches_sklearn(storage, class_count, class_weight):
    X, y = make_data(class_count)
    options = {"penalty": "l1", "C": 0.05, "intercept_scaling": 2, "class_weight": class_weight}
    estimator = LinearSVC(**options).fit(storage(X), y)
    reference_model = svm.LinearSVC(tol=1e-10, max_iter=10**5, random_state=0, **options).fit(X, y)
    assert_allclose(estimator.coef_, reference_model.coef_, atol=1e-4, strict=True)
    assert_allclose(estimator.intercept_, reference_model.intercept_, atol=1e-4)
    assert_array_equal(estimator.coef_ == 0, reference_model.coef_ == 0)
    assert repr(pickle.loads(pickle.dumps(estimator)).solutions_[0]) == repr(estimator.solutions_[0])


def test_each_class_reaches_lp_optimum():
    X, y = make_data()
    model = LinearSVC("l1", "hinge", C=0.2).fit(X, y)
    for code, (w, scores) in enumerate(zip(model.coef_, model.decision_function(X).T, strict=True)):
        slack = np.maximum(0, 1 - np.where(y == code, scores, -scores))
        assert abs(w).sum() + 0.2 * slack.sum() == pytest.approx(compute_lp_optimum(X, y == code, 0.2))


def test_ovo_on_wide_rows_keeps_sparse_weights():
    X, y = make_data(4)
    X_wide = sp.hstack([X, sp.csr_matrix((len(y), 100_000))], "csr")
    model = SVC(kernel="linear", penalty="l1", C=0.1, decision_function_shape="ovo").fit(X_wide, y)
    w = model.coef_[0].toarray()[0]
    slack = np.maximum(0, 1 - (1 - 2 * y) * model.decision_function(X_wide)[:, 0])[y < 2]
    assert abs(w).sum() + 0.1 * slack.sum() == pytest.approx(compute_lp_optimum(X[y < 2], y[y < 2] == 0, 0.1))
    assert 0 < np.count_nonzero(w) < 10


@pytest.mark.parametrize(("penalty", "l1_ratio"), [("l1", 1), ("elasticnet", 0.7)])
def test_squared_regression_with_zero_epsilon_matches_elastic_net(penalty, l1_ratio):
    X, _ = make_data()
    y = 30 + 5 * X[:, 0] - X[:, 7] + np.random.default_rng(1).normal(size=len(X))
    estimator = LinearSVR(penalty=penalty, l1_ratio=l1_ratio, C=0.03, loss="squared_hinge").fit(X, y)
    reference_model = ElasticNet(1 / (2 * 0.03 * len(y)), l1_ratio=l1_ratio, tol=1e-12).fit(X, y)
    assert_allclose(estimator.predict(X), reference_model.predict(X), atol=1e-4)
    assert_array_equal(estimator.coef_ == 0, reference_model.coef_ == 0)


@pytest.mark.parametrize(
    ("search_class", "estimator_class", "extra_options", "cv"),
    [(SVCCV, SVC, {}, 3), (SVCCV, SVC, {}, LeaveOneOut()), (SVRCV, SVR, {"epsilons": [0.1]}, 3)],
)
@pytest.mark.sampled(1)
def test_search_matches_grid_search(search_class, estimator_class, extra_options, cv):
    X, y = make_data(n=24)
    options = {"kernel": "linear", "penalty": "elasticnet", "l1_ratio": 0.9, "loss": "squared_hinge"}
    estimator = search_class(Cs=[0.1, 1], cv=cv, **extra_options, **options).fit(X, y)
    grid = GridSearchCV(estimator_class(**options), {"C": [0.1, 1]}, cv=cv).fit(X, y)
    assert_allclose(estimator.cv_results_["mean_test_score"], grid.cv_results_["mean_test_score"], atol=1e-3)
    assert_array_equal(estimator.coef_, grid.best_estimator_.coef_)


@pytest.mark.parametrize("options", [{"penalty": "l1"}, {"intercept_scaling": 1, "class_weight": {0: 3}}])
def test_probabilities_approximate_true_model(options):
    X, y = make_data(n=1500)
    model = pickle.loads(pickle.dumps(LinearSVC(probability=True, C=0.05, **options).fit(X, y)))
    odds = np.exp(2 * X[:, :3])
    assert abs(model.predict_proba(X) - odds / odds.sum(axis=1, keepdims=True)).mean() < 0.05


def test_l1_penalty_rejects_nonlinear_kernel():
    with pytest.raises(UnsupportedError, match="needs kernel='linear'"):
        SVC(penalty="l1").fit(*make_data())
