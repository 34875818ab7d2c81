"""`LinearSVC`, compared with scikit-learn's."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from estimator_helpers import STORAGE_TYPES, compute_scores
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm
from sklearn.feature_selection import RFE, SelectFromModel

import svmsolve
from svmsolve import InputError, LinearSVC, LinearSVR, UnsupportedError


def make_data(class_count=3, n=150):
    """Imbalanced classes. Only the first 4 of the 8 columns are informative."""
    rng = np.random.default_rng(0)
    codes = np.arange(n) % (class_count + 1) % class_count
    X = rng.normal(size=(n, 8)) + 2 * np.eye(8)[codes] + 1
    return X, np.array(["pear", "fig", "lime", "date"])[codes]


def create_reference(**options):
    return svm.LinearSVC(tol=1e-10, max_iter=10**6, random_state=0, **options)


@pytest.mark.parametrize("storage", STORAGE_TYPES)
@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize(
    "options",
    [
        {"intercept_scaling": 1},
        {"intercept_scaling": 0.3, "loss": "hinge"},
        {"intercept_scaling": 2, "class_weight": "balanced"},
        {"intercept_scaling": 2, "class_weight": {"fig": 5}},
        {"fit_intercept": False},
    ],
    ids=str,
)
def test_intercept_scaling_matches_sklearn(storage, class_count, options):
    X, y = make_data(class_count)
    X = storage(X)
    weights = 1 + np.arange(len(y)) % 3
    estimator = LinearSVC(C=0.2, **options).fit(X, y, weights)
    reference_model = create_reference(C=0.2, **options).fit(X, y, weights)
    assert_allclose(estimator.coef_, reference_model.coef_, atol=1e-5, strict=True)
    assert_allclose(estimator.intercept_, reference_model.intercept_, atol=1e-5)
    assert_allclose(
        estimator.decision_function(X), reference_model.decision_function(X), atol=1e-4, strict=True
    )
    assert_array_equal(estimator.predict(X), reference_model.predict(X))
    assert type(estimator.n_iter_) is int
    assert not hasattr(estimator, "dual_coef_")
    last = estimator.solutions_[-1]
    assert_allclose(last.scores, X @ estimator.coef_[-1] + estimator.intercept_[-1], atol=1e-12)
    assert (last.b, last.n_features) == (estimator.intercept_[-1], 8)


@pytest.mark.parametrize("solver", ["auto", "newton"])
@pytest.mark.parametrize("class_weight", [{}, {"fig": 5, "pear": 0.5}], ids=str)
def test_default_fit_is_stationary_with_unpenalized_intercept(solver, class_weight):
    X, y = make_data()
    model = LinearSVC(solver=solver, class_weight=class_weight or None).fit(X + 50, y)
    for name, w, b in zip(model.classes_, model.coef_, model.intercept_, strict=True):
        signs = np.where(y == name, 1, -1)
        costs = np.where(y == name, class_weight.get(name, 1), 1)
        beta = 2 * costs * signs * np.maximum(0, 1 - signs * ((X + 50) @ w + b))
        assert_allclose(beta @ X, w, atol=1e-6)
        assert abs(beta.sum()) < 1e-6


@pytest.mark.parametrize("intercept_scaling", [None, 1])
def test_zero_weight_class_is_never_predicted(intercept_scaling):
    X, y = make_data()
    model = LinearSVC(class_weight={"fig": 0}, intercept_scaling=intercept_scaling).fit(X, y)
    assert set(model.predict(X)) == {"pear", "lime"}
    assert model.intercept_[0] == -1


def test_feature_selectors_find_informative_columns():
    X, y = make_data(4, 400)
    expected = [True] * 4 + [False] * 4
    assert SelectFromModel(LinearSVC()).fit(X, y).get_support().tolist() == expected
    assert RFE(LinearSVC()).fit(X, y).support_.tolist() == expected


def test_coef_is_dense_on_wide_sparse_rows():
    X = sp.random(60, 100_000, 1e-4, "csr", random_state=0)
    y = np.arange(60) % 4
    estimator = LinearSVC(intercept_scaling=1, tol=1e-12).fit(X, y)
    assert_allclose(estimator.coef_, create_reference().fit(X, y).coef_, atol=1e-5, strict=True)


@pytest.mark.parametrize("class_count", [2, 3])
def test_sparsify_shrinks_pickle_and_preserves_scores(class_count, tmp_path):
    X, y = make_data(class_count)
    X = sp.hstack([X, sp.csr_matrix((len(y), 3000))], "csr")
    model = LinearSVC().fit(X, y)
    w = model.coef_
    expected = model.decision_function(X)
    pickled = pickle.dumps(model.sparsify())
    assert len(pickled) < w.nbytes / 4
    copy = pickle.loads(pickled)
    assert sp.issparse(copy.coef_)
    svmsolve.save(copy, tmp_path / "model")
    for predictor in copy, svmsolve.load(tmp_path / "model"):
        assert_allclose(predictor.decision_function(X), expected, atol=1e-12)
    assert_array_equal(copy.densify().coef_, w, strict=True)


def test_pickle_keeps_certificates_and_omits_per_row_results():
    X, y = make_data(4, 3000)
    model = LinearSVC().fit(X, y)
    pickled = pickle.dumps(model)
    assert len(pickled) < 5000
    copy = pickle.loads(pickle.dumps(pickle.loads(pickled)))
    assert_array_equal(copy.decision_function(X), model.decision_function(X))
    for summary, fit in zip(copy.solutions_, model.solutions_, strict=True):
        assert (repr(summary), summary.b, summary.w.tolist()) == (repr(fit), fit.b, fit.w.tolist())
    assert len(copy.fit(X[:50], y[:50]).solutions_[0].zones) == 50


@pytest.mark.parametrize("estimator_class", [LinearSVC, LinearSVR])
def test_assigned_weights_change_scores_and_remove_certificate(estimator_class):
    X, y = make_data()
    model = estimator_class().fit(X, y if estimator_class is LinearSVC else X[:, 0])
    model.coef_ = model.coef_.copy()
    assert model.gap_ == max(fit.gap for fit in model.solutions_)
    w = model.coef_.round(1) + 1
    b = model.intercept_ + 2
    model.coef_ = w
    model.intercept_ = b
    copy = pickle.loads(pickle.dumps(model))
    assert_allclose(compute_scores(copy, X), X @ w.T + b)
    assert not hasattr(model, "gap_")
    with pytest.raises(AttributeError, match="changed after the fit"):
        _ = model.solutions_
    with pytest.raises(InputError, match="coef_ must have shape"):
        model.coef_ = w[..., 1:]


def test_intercept_scaling_preserves_column_names():
    X, y = make_data()
    frame = pd.DataFrame(X, columns=list("abcdefgh"))
    model = LinearSVC(intercept_scaling=1).fit(frame, y)
    assert_array_equal(model.model_.predict(frame), create_reference().fit(X, y).predict(X))


def test_audit_accepts_linear_svc():
    X, y = make_data(2)
    assert svmsolve.audit(LinearSVC(C=0.3, class_weight="balanced").fit(X, y), X, y).gap < 1e-6


def test_binary_fit_on_dask_input():
    da = pytest.importorskip("dask.array")
    X, y = make_data(2, 2000)
    dask_model = LinearSVC(loss="hinge").fit(da.from_array(X, (700, 8)), da.from_array(y, 700))
    assert_allclose(dask_model.coef_, LinearSVC(loss="hinge").fit(X, y).coef_, atol=1e-3, strict=True)
    assert type(dask_model.n_iter_) is int
    assert_array_equal(pickle.loads(pickle.dumps(dask_model)).predict(X), dask_model.predict(X))


def test_crammer_singer_is_rejected():
    with pytest.raises(UnsupportedError, match="use multi_class='ovr'"):
        LinearSVC(multi_class="crammer_singer").fit(*make_data())
