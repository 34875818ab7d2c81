"""`SVC`, compared with scikit-learn's."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from estimator_helpers import TIGHT_TOL, make_clusters, to_dense
from numpy.testing import assert_allclose, assert_array_equal
from reference import verify_solution
from sklearn import svm
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from svmsolve import SVC, SVCCV, ConvergenceWarning, InputError


@pytest.mark.parametrize("class_count", [2, 3, 4])
@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize("storage", [np.array, sp.csr_matrix])
def test_attributes_match_sklearn(class_count, kernel, storage):
    X, y = make_clusters(class_count)
    X, options = storage(X), {"kernel": kernel, "class_weight": "balanced", "break_ties": True}
    estimator, reference_model = SVC(**options).fit(X, y), svm.SVC(tol=TIGHT_TOL, **options).fit(X, y)
    for name in "classes_", "support_", "n_support_", "shape_fit_", "fit_status_", "n_features_in_":
        assert_array_equal(
            getattr(estimator, name), getattr(reference_model, name), err_msg=name, strict=True
        )
    for name in "dual_coef_", "intercept_", "support_vectors_", "class_weight_":
        actual, expected = getattr(estimator, name), getattr(reference_model, name)
        assert sp.issparse(actual) == sp.issparse(expected), name
        assert_allclose(to_dense(actual), to_dense(expected), atol=1e-3, err_msg=name, strict=True)
    assert estimator.n_iter_.shape == reference_model.n_iter_.shape
    assert hasattr(estimator, "coef_") == (kernel == "linear")
    if kernel == "linear":
        assert sp.issparse(estimator.coef_) == sp.issparse(reference_model.coef_)
        assert_allclose(to_dense(estimator.coef_), to_dense(reference_model.coef_), atol=1e-3, strict=True)
    assert_array_equal(estimator.predict(X), reference_model.predict(X))
    for shape in "ovr", "ovo":
        scores = [
            model.set_params(decision_function_shape=shape).decision_function(X)
            for model in (estimator, reference_model)
        ]
        assert_allclose(*scores, atol=1e-3, strict=True)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize(("multiclass", "problem_count"), [("ovo", 6), ("ovr", 4)])
def test_each_binary_solution_is_certified(kernel, multiclass, problem_count):
    X, y = make_clusters(4)
    model = SVC(kernel=kernel, multiclass=multiclass).fit(X, y)
    assert len(model.solutions_) == problem_count
    assert model.gap_ == max(fit.gap for fit in model.solutions_)
    for fit, rows in zip(model.solutions_, model.solution_rows_, strict=True):
        assert verify_solution(fit, X[rows], fit.to_frame()["label"]) <= fit.tol
        assert_allclose(fit.decision_function(X[rows]), fit.scores, atol=1e-9)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_ovr_matches_sklearn_wrapper(kernel):
    X, y = make_clusters(4)
    reference_model = OneVsRestClassifier(svm.SVC(kernel=kernel, tol=TIGHT_TOL)).fit(X, y)
    estimator = SVC(kernel=kernel, multiclass="ovr").fit(X, y)
    assert_allclose(estimator.decision_function(X), reference_model.decision_function(X), atol=1e-3)
    assert_array_equal(estimator.predict(X), reference_model.predict(X))


def test_tied_votes_resolve_to_highest_score():
    rng = np.random.default_rng(0)
    X, y, queries = rng.normal(size=(30, 2)), np.arange(30) % 3, 2 * rng.normal(size=(5000, 2))
    model = SVC(C=100).fit(X, y)
    first, second, third = (
        clone(model).set_params(decision_function_shape="ovo").fit(X, y)
    ).decision_function(queries).T > 0
    assert ((first == third) & (first != second)).any()
    assert_array_equal(model.predict(queries), model.decision_function(queries).argmax(axis=1))


@pytest.mark.parametrize(
    ("name", "test_suffix"), [("letter.scale", ".t"), ("pendigits", ""), ("svmguide2", "")]
)
@pytest.mark.sampled(1)
def test_predictions_match_sklearn_on_real_data(load_dataset, name, test_suffix):
    (X, y), queries = (
        load_dataset(name, binary=False),
        load_dataset(name + test_suffix, binary=False)[0].toarray(),
    )
    estimator, reference_model = SVC().fit(X.toarray(), y), svm.SVC(break_ties=True).fit(X.toarray(), y)
    assert estimator.gap_ <= 1e-4
    assert np.mean(estimator.predict(queries) == reference_model.predict(queries)) >= 0.995


@pytest.mark.parametrize("class_count", [2, 3])
def test_precomputed_and_callable_kernels_cross_validate(class_count):
    X, y = make_clusters(class_count)
    expected = cross_val_score(SVC(gamma=0.25), X, y)
    assert_allclose(cross_val_score(SVC(kernel="precomputed"), rbf_kernel(X), y), expected)
    assert_allclose(cross_val_score(SVC(kernel=rbf_kernel), X, y), expected)
    search = SVCCV(Cs=[1], kernel="precomputed").fit(rbf_kernel(X), y)
    assert search.best_score_ == pytest.approx(expected.mean())


@pytest.mark.extended
def test_pipeline_in_parallel_grid_search():
    X, y = make_clusters(3)
    grid = {"svc__C": [0.1, 10], "svc__kernel": ["linear", "rbf"]}
    estimator, reference_model = (
        GridSearchCV(
            make_pipeline(StandardScaler(), model), grid, cv=3, n_jobs=job_count, error_score="raise"
        ).fit(X, y)
        for model, job_count in [(SVC(), 2), (svm.SVC(tol=TIGHT_TOL, break_ties=True), 1)]
    )
    assert_allclose(estimator.cv_results_["mean_test_score"], reference_model.cv_results_["mean_test_score"])


@pytest.mark.parametrize("model", [SVC(), SVC(kernel="linear"), SVCCV(Cs=[1, 10], cv=3)], ids=repr)
def test_clone_and_pickle_give_same_scores(model):
    X, y = make_clusters(3)
    fitted = clone(model).fit(X, y)
    for other in clone(fitted).fit(X, y), pickle.loads(pickle.dumps(fitted)):
        assert_array_equal(other.decision_function(X), fitted.decision_function(X))
        assert_array_equal(other.solutions_[0].zones, fitted.solutions_[0].zones)


@pytest.mark.parametrize("class_count", [2, 3])
def test_calibrated_classifier_cv_matches_sklearn(class_count):
    X, y = make_clusters(class_count)
    estimator, reference_model = (
        CalibratedClassifierCV(m, ensemble=False).fit(X, y) for m in (SVC(), svm.SVC(tol=TIGHT_TOL))
    )
    assert_allclose(estimator.predict_proba(X), reference_model.predict_proba(X), atol=1e-3)


def test_ignored_options_do_not_change_scores():
    X, y = make_clusters(3)
    other = SVC(shrinking=False, random_state=7, cache_size=1, threads=1).fit(X, y)
    assert_allclose(other.decision_function(X), SVC().fit(X, y).decision_function(X), atol=1e-7)


def test_max_iter_warns_once_and_sets_fit_status():
    with pytest.warns(ConvergenceWarning, match="max_iter") as caught:
        model = SVC(kernel="linear", solver="coordinate", max_iter=1).fit(*make_clusters(4, 1000))
    assert (len(caught), model.fit_status_) == (1, 1)
    assert model.gap_ > 1e-6


@pytest.mark.parametrize("model", [SVC(), SVCCV(Cs=[1], cv=2)], ids=repr)
def test_reordered_columns_are_rejected(model):
    X, y = make_clusters(2)
    frame = pd.DataFrame(X, columns=list("abcd"))
    with pytest.raises(ValueError, match="order"):
        clone(model).fit(frame, y).predict(frame[list("dcba")])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (SVC(multiclass="all"), "multiclass"),
        (SVC(decision_function_shape="pairs"), "decision_function_shape"),
        (SVC(solver="smooth"), "'smo'"),
        (SVC(C=0), "C must be"),
        (SVCCV(Cs=[]), "Cs is empty"),
        (SVCCV(gammas=[]), "gammas is empty"),
        (SVCCV(gammas=[-1]), "gamma"),
    ],
    ids=repr,
)
def test_invalid_parameter_is_named_in_error(model, message):
    with pytest.raises(InputError, match=message):
        clone(model).fit(*make_clusters(3))
