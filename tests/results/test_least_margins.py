"""Each row's minimum margin, zone and rival, checked against NumPy and scikit-learn."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp
import sklearn.svm
from sklearn.datasets import make_blobs
from sklearn.metrics.pairwise import rbf_kernel

import svmsolve
from svmsolve import SVC, LinearSVC, NuSVC, Zone
from svmsolve.results import least_margins
from svmsolve.results.least_margins import compute_least_margins


def make_classes(class_count=4, seed=0, n=120):
    return make_blobs(n, 3, centers=class_count, cluster_std=4.0, random_state=seed)


def compute_expected_margins(estimator):
    """Each row's minimum margin and worst zone, from the individual solutions."""
    n = estimator.shape_fit_[0]
    margins = np.full(n, np.inf)
    zones = np.zeros(n, int)
    for fit in estimator.solutions_:
        rows = np.arange(n) if fit.row_indices is None else fit.row_indices
        margins[rows] = np.minimum(margins[rows], fit.margins)
        zones[rows] = np.maximum(zones[rows], fit.zones)
    return margins, zones


MODELS = {
    "rbf": SVC(),
    "linear": SVC(kernel="linear"),
    "ovr": SVC(multiclass="ovr"),
    "nu": NuSVC(nu=0.4),
    "squared": LinearSVC(),
    "penalized b": LinearSVC(intercept_scaling=1.0),
    "function": SVC(kernel=rbf_kernel),
    "stopped early": SVC(max_iter=1, tol=1e-12),
}


@pytest.mark.filterwarnings("ignore::svmsolve.ConvergenceWarning")
@pytest.mark.parametrize("class_count", [2, 3, 6])
@pytest.mark.parametrize("name", MODELS)
def test_training_margins_match_solutions_and_predict(name, class_count):
    X, y = make_classes(class_count, seed=class_count)
    estimator = sklearn.clone(MODELS[name]).fit(X, y)
    actual = estimator._fitted.least_margins
    margins, zones = compute_expected_margins(estimator)
    is_misclassified = estimator.predict(X) != y
    np.testing.assert_array_equal(actual.labels, y)
    np.testing.assert_array_equal(actual.predicted, estimator.predict(X))
    np.testing.assert_allclose(actual.margins, margins, atol=1e-12)
    np.testing.assert_array_equal(actual.zones, np.where(is_misclassified, 4, np.minimum(zones, 3)))

    recomputed = compute_least_margins(estimator.model_, X, y)
    np.testing.assert_allclose(recomputed.margins, margins, atol=1e-6)
    np.testing.assert_array_equal(recomputed.predicted, actual.predicted)
    np.testing.assert_array_equal(recomputed.zones == Zone.MISCLASSIFIED, is_misclassified)


def test_margins_and_rivals_match_scikit_learn():
    X, y = make_classes(5)
    pairs = sklearn.svm.SVC(tol=1e-9, decision_function_shape="ovo").fit(X, y).decision_function(X)
    pair_margins = np.full((len(X), 5, 5), np.inf)
    first, second = np.triu_indices(5, 1)
    pair_margins[:, first, second] = pairs
    pair_margins[:, second, first] = -pairs
    row_margins = pair_margins[np.arange(len(X)), y]
    actual = SVC(tol=1e-10).fit(X, y)._fitted.least_margins
    np.testing.assert_allclose(actual.margins, row_margins.min(axis=1), atol=1e-5)
    np.testing.assert_allclose(
        row_margins[np.arange(len(X)), actual.rivals], row_margins.min(axis=1), atol=1e-5
    )


def test_ovr_rival_is_highest_scoring_other_class():
    X, y = make_classes()
    estimator = LinearSVC().fit(X, y)
    scores = estimator.decision_function(X)
    scores[np.arange(len(X)), y] = -np.inf
    np.testing.assert_array_equal(estimator._fitted.least_margins.rivals, scores.argmax(axis=1))


def test_zone_one_equals_non_support_rows():
    X, y = make_classes()
    estimator = SVC(tol=1e-10).fit(X, y)
    fitted = estimator._fitted
    assert set(np.flatnonzero(fitted.least_margins.zones != Zone.OUTSIDE)) == set(estimator.support_)
    assert sum(fitted.zone_counts.values()) == len(X)
    assert fitted.n_support == len(X) - fitted.zone_counts[Zone.OUTSIDE]


@pytest.mark.parametrize("kind", ["rbf", "linear", "precomputed", "wide"])
def test_non_support_rows_keep_predictions_after_pickling(kind):
    X, y = make_classes(6)
    weights = (np.arange(len(X)) % 3 > 0).astype(float)
    if kind == "precomputed":
        X = rbf_kernel(X, gamma=0.02)
    if kind == "wide":
        X = sp.hstack([X, sp.csr_matrix((len(X), 100_000))], "csr")
    estimator = SVC(kernel="linear" if kind == "wide" else kind).fit(X, y, weights)
    actual = pickle.loads(pickle.dumps(estimator))._fitted.least_margins
    np.testing.assert_array_equal(actual.predicted, estimator.predict(X))
    np.testing.assert_allclose(
        actual.margins, compute_least_margins(estimator.model_, X, y).margins, atol=1e-6
    )


@pytest.mark.parametrize("multiclass", ["ovo", "ovr"])
def test_zero_weight_class_is_never_rival(multiclass):
    X, y = make_classes()
    has_weight = y != 1
    options = {"multiclass": multiclass, "gamma": 0.02, "tol": 1e-10}
    actual = SVC(**options).fit(X, y, has_weight * 1.0)._fitted.least_margins
    expected = SVC(**options).fit(X[has_weight], y[has_weight])._fitted.least_margins
    np.testing.assert_allclose(actual.margins[has_weight], expected.margins, atol=1e-6)
    np.testing.assert_array_equal(actual.zones[has_weight], expected.zones)
    assert 1 not in actual.rivals
    assert (actual.zones[~has_weight] == Zone.MISCLASSIFIED).all()


def test_chunk_size_does_not_change_results(monkeypatch):
    X, y = make_classes()
    model = SVC().fit(X, y).model_
    expected = compute_least_margins(model, X, y)
    monkeypatch.setattr(least_margins, "MAX_CHUNK_ENTRIES", 50)
    weights = np.arange(len(X)) % 2
    for estimator in SVC().fit(X, y, weights), SVC(kernel="linear").fit(X, y):
        np.testing.assert_array_equal(estimator.to_frame().predicted, estimator.predict(X))
    assert len(compute_least_margins(model, X[:0], y[:0]).margins) == 0
    chunked = compute_least_margins(model, X, y)
    np.testing.assert_allclose(chunked.margins, expected.margins, atol=1e-12)
    np.testing.assert_array_equal(chunked.predicted, expected.predicted)


def test_invalid_arguments_raise_specific_errors():
    X, y = make_classes()
    model = SVC().fit(X, y).model_
    with pytest.raises(svmsolve.InputError, match="label 4 is not among the model's classes: 0, 1, 2, 3"):
        compute_least_margins(model, X, y + 1)
    with pytest.raises(svmsolve.InputError, match="one label for each of the 120 rows"):
        compute_least_margins(model, X, y[1:])
    with pytest.raises(svmsolve.UnsupportedError, match="regression"):
        compute_least_margins(svmsolve.SVR().fit(X, y).model_, X, y)
