"""Leave-one-out, compared with a full refit for every row."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm
from sklearn.datasets import load_breast_cancer, make_blobs
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV, LeaveOneOut, cross_val_predict
from sklearn.preprocessing import scale

from svmsolve import SVC, SVCCV, GridEdgeWarning, InputError, leave_one_out, solve


def make_classes(class_count=2, n=45, seed=0):
    return make_blobs(n, 3, centers=class_count, center_box=(-2, 2), random_state=seed)


def compute_refit_scores(model, X, y, weights=None):
    scores = []
    for train_indices, test_indices in LeaveOneOut().split(y):
        model.fit(X[train_indices], y[train_indices], None if weights is None else weights[train_indices])
        scores.append(model.decision_function(X[test_indices])[0])
    return np.array(scores)


@pytest.mark.parametrize("solver", ["auto", "newton"], ids=["batch", "driver"])
@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize("C", [1e-3, 1, 30])
@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.sampled(2)
def test_scores_match_libsvm_refits(solver, kernel, C, class_count):
    X, y = make_classes(class_count)
    result = leave_one_out(X, y, C, kernel=kernel, gamma=0.3, solver=solver)
    expected = compute_refit_scores(svm.SVC(C=C, kernel=kernel, gamma=0.3, tol=1e-10), X, y)
    assert_allclose(result.scores, expected, atol=1e-3)
    assert result.errors == np.count_nonzero(result.predictions != y)


@pytest.mark.parametrize(
    "options",
    [{"multiclass": "ovr"}, {"loss": "squared_hinge"}, {"fit_intercept": False}, {"class_weight": {0: 3}}],
    ids=str,
)
def test_options_and_weights_apply_to_refits(options):
    X, y = make_classes(3)
    X = sp.csr_matrix(X)
    weights = np.arange(len(y)) % 3 + 0.5 * (np.arange(len(y)) % 2)
    result = leave_one_out(X, y, kernel="rbf", gamma=0.3, sample_weight=weights, tol=1e-10, **options)
    assert_allclose(
        result.scores, compute_refit_scores(SVC(gamma=0.3, tol=1e-10, **options), X, y, weights), atol=1e-4
    )


@pytest.mark.extended
def test_only_support_vectors_are_refitted():
    X, y = load_breast_cancer(return_X_y=True)
    X = scale(X)
    result = leave_one_out(X, y, kernel="rbf", gamma=1 / 30)
    assert result.refits == np.count_nonzero(solve(X, y, kernel="rbf", gamma=1 / 30).alpha) < len(y) / 4
    assert_array_equal(result.predictions, cross_val_predict(svm.SVC(gamma=1 / 30), X, y, cv=LeaveOneOut()))


def test_precomputed_kernel_matches_rbf():
    X, y = make_classes(3)
    result = leave_one_out(rbf_kernel(X, gamma=0.3), y, kernel="precomputed")
    assert_allclose(result.scores, leave_one_out(X, y, kernel="rbf", gamma=0.3).scores, atol=1e-6)


@pytest.mark.parametrize("multiclass", ["ovo", "ovr"])
def test_singleton_class_is_misclassified(multiclass):
    X, y = make_classes()
    X[0], y[0] = 9, 7
    assert leave_one_out(X, y, 100, kernel="rbf", multiclass=multiclass).predictions[0] != 7


@pytest.mark.parametrize("gammas", [[0.1, 1.0], ["scale"]], ids=str)
def test_leave_one_out_search_matches_grid_search(gammas):
    X, y = make_classes(3, n=30)
    search = SVCCV(Cs=[10, 0.5], gammas=gammas, cv=LeaveOneOut()).fit(X, y)
    reference_svc = svm.SVC(tol=1e-10, break_ties=True)
    expected = GridSearchCV(reference_svc, {"C": [10, 0.5], "gamma": gammas}, cv=LeaveOneOut()).fit(X, y)
    for key in ("mean_test_score", "split7_test_score", "rank_test_score"):
        assert_allclose(search.cv_results_[key], expected.cv_results_[key])


def test_best_value_on_grid_edge_warns():
    X, y = make_classes(3, n=100)
    with pytest.warns(GridEdgeWarning, match="the best C, 1, is the greatest"):
        search = SVCCV(Cs=[1e-4, 1e-3, 1], gammas=[0.3], class_weight={0: 2}).fit(X, y)
    assert search.edges_ == {"C": "greatest"}


@pytest.mark.filterwarnings("error")
def test_grid_edge_tied_with_interior_does_not_warn():
    X, y = make_blobs(60, 3, centers=2, cluster_std=0.1, random_state=0)
    assert SVCCV(Cs=[1, 10, 100], gammas=[0.1]).fit(X, y).edges_ == {}


def test_continuous_y_is_rejected():
    X, _ = make_classes()
    with pytest.raises(InputError, match="y is continuous"):
        leave_one_out(X, X[:, 0])


def test_fold_without_test_rows_is_excluded_from_mean():
    X, y = make_classes()
    fold = np.arange(30), np.arange(30, 45)
    single_fold, with_empty = (SVCCV(Cs=[1], cv=cv).fit(X, y) for cv in ([fold], [fold, (np.arange(45), [])]))
    assert with_empty.best_score_ == single_fold.best_score_
