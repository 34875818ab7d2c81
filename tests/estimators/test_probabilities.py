"""probability=True, compared with scikit-learn, SciPy's optimizers, and known true probabilities."""

import pickle
from itertools import combinations

import numpy as np
import pytest
import scipy.sparse as sp
from estimator_helpers import TIGHT_TOL
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from scipy.special import expit
from sklearn import svm
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.exceptions import NotFittedError
from sklearn.metrics import log_loss
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV

from svmsolve import SVC, SVCCV, LinearSVC, NuSVC
from svmsolve.errors import ConvergenceWarning, UnsupportedError
from svmsolve.model_selection.calibration import FOLD_COUNT, assign_folds
from svmsolve.tasks.datasets import ClassDataset

GAMMA = 0.2


def make_gaussians(proportions, n=240, distance=1.5, seed=0):
    """Overlapping classes, with sizes approximately in `proportions`."""
    rng = np.random.default_rng(seed)
    proportions = np.array(proportions) / np.sum(proportions)
    means = distance * np.eye(len(proportions), len(proportions) + 1)
    y = rng.choice(len(proportions), n, p=proportions)
    X = means[y] + rng.normal(size=(n, means.shape[1]))
    return X, y


def fit_platt(scores, is_positive, pseudocount):
    """Return the slope and the offset."""
    positives = is_positive.sum()
    smoothing = pseudocount / (np.where(is_positive, positives, len(scores) - positives) + 2 * pseudocount)
    targets = np.where(is_positive, 1 - smoothing, smoothing)

    def compute_loss(parameters):
        log_odds = parameters[0] * scores + parameters[1]
        return np.sum(np.logaddexp(0, log_odds) - targets * log_odds)

    return minimize(compute_loss, [1.0, 0.0], method="Nelder-Mead", options={"xatol": 1e-8, "fatol": 1e-12}).x


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize(
    "model",
    [
        SVC(gamma=GAMMA),
        SVC(gamma=GAMMA, solver="smo"),
        SVC(kernel="linear"),
        SVC(kernel="linear", solver="newton"),
        SVC(kernel="linear", solver="dual"),
        NuSVC(gamma=GAMMA, nu=0.6),
        NuSVC(gamma=GAMMA, nu=0.6, solver="smo"),
    ],
    ids=repr,
)
@pytest.mark.sampled(4)
def test_sigmoids_match_platt_on_sklearn_folds(model, class_count):
    X, y = make_gaussians([1] * class_count, n=120)
    model = clone(model).set_params(probability=True, tol=TIGHT_TOL).fit(X, y)
    folds = assign_folds(ClassDataset.from_inputs(X, y), FOLD_COUNT).folds
    for problem, pair in enumerate(combinations(range(class_count), 2)):
        rows = np.isin(y, pair)
        reference_svc = svm.SVC(
            C=model.solutions_[problem].C, kernel=model.kernel, gamma=GAMMA, tol=TIGHT_TOL
        )
        full_scores = reference_svc.fit(X[rows], y[rows]).decision_function(X)
        scores = np.empty(len(y))
        for fold in range(FOLD_COUNT):
            train = rows & (folds != fold)
            fold_scores = reference_svc.fit(X[train], y[train]).decision_function(X)
            z_scores = (fold_scores - fold_scores[train].mean()) / fold_scores[train].std()
            scores[folds == fold] = (
                full_scores[train].mean() + full_scores[train].std() * z_scores[folds == fold]
            )
        expected = fit_platt(scores[rows], y[rows] == pair[1], 1 / (class_count - 1))
        assert_allclose([-model.probA_[problem], model.probB_[problem]], expected, atol=1e-3)


@pytest.mark.parametrize("rows", [1, 50])
def test_pairwise_coupling_minimizes_squared_residuals(rows):
    X, y = make_gaussians([1, 2, 3, 1, 2])
    model = SVC(probability=True, decision_function_shape="ovo").fit(X, y)
    pair_probabilities = 1 / (1 + np.exp(model.probA_ * model.decision_function(X[:rows]) + model.probB_))
    for pair_row, actual in zip(pair_probabilities, model.predict_proba(X[:rows]), strict=True):
        residuals = np.zeros((10, 5))
        for problem, (i, j) in enumerate(combinations(range(5), 2)):
            residuals[problem, [i, j]] = 1 - pair_row[problem], -pair_row[problem]
        # The last probability is 1 minus the sum of the others.
        others = np.linalg.lstsq(residuals[:, :-1] - residuals[:, -1:], -residuals[:, -1], rcond=None)[0]
        assert_allclose(actual, [*others, 1 - others.sum()], atol=1e-12)


def test_ovr_probabilities_are_normalized_sigmoids():
    X, y = make_gaussians([1, 2, 3])
    model = SVC(probability=True, multiclass="ovr").fit(X, y)
    sigmoids = expit(-model.probA_ * model.decision_function(X) + model.probB_)
    assert_allclose(model.predict_proba(X), sigmoids / sigmoids.sum(axis=1, keepdims=True))


@pytest.mark.parametrize("proportions", [[1, 1], [19, 1], [1, 1, 1, 1], [10, 5, 1]], ids=str)
@pytest.mark.parametrize(
    "options", [{}, {"kernel": "linear"}, {"class_weight": "balanced"}, {"C": 1e-3}], ids=str
)
@pytest.mark.sampled(4)
def test_held_out_log_loss_is_close_to_sklearn_calibration(proportions, options):
    X, y = make_gaussians(proportions, n=600)
    X_test, labels = make_gaussians(proportions, n=4000, seed=1)
    estimator = SVC(probability=True, **options).fit(X, y)
    reference_model = CalibratedClassifierCV(svm.SVC(**options), ensemble=False).fit(X, y)
    assert log_loss(labels, estimator.predict_proba(X_test)) < 1.05 * log_loss(
        labels, reference_model.predict_proba(X_test)
    )


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize(
    "model",
    [SVC(), SVC(kernel="linear", multiclass="ovr"), NuSVC(), SVCCV(Cs=[1, 10], gammas=[0.1])],
    ids=repr,
)
def test_calibration_preserves_model_and_is_deterministic(model, class_count):
    X, y = make_gaussians([1] * class_count)
    uncalibrated = clone(model).fit(X, y)
    model = clone(model).set_params(probability=True).fit(X, y)
    assert_array_equal(model.decision_function(X), uncalibrated.decision_function(X))
    assert_array_equal(model.predict(X), uncalibrated.predict(X))
    probabilities = model.predict_proba(X)
    assert_allclose(probabilities.sum(axis=1), 1)
    assert_allclose(model.predict_log_proba(X), np.log(probabilities))
    assert_array_equal(clone(model).fit(X, y).predict_proba(X), probabilities)
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict_proba(X), probabilities)


def test_probabilities_are_unavailable_by_default():
    X, y = make_gaussians([1, 1])
    for model in SVC(), SVC(probability="deprecated"), NuSVC(), SVCCV(Cs=[1], gammas=[0.1]):
        model.fit(X, y)
        assert not hasattr(model, "predict_proba")
        assert not hasattr(model, "predict_log_proba")
        assert model.probA_.shape == model.probB_.shape == (0,)
        with pytest.raises(NotFittedError, match="fitted with probability=False"):
            model.set_params(probability=True).predict_proba(X)


@pytest.mark.parametrize("seed", range(8))
def test_random_labels_never_invert_score_order(seed):
    X, y = make_gaussians([1, 1], n=20, distance=0, seed=seed)
    model = SVC(probability=True).fit(X, y)
    assert (np.diff(model.predict_proba(X)[np.argsort(model.decision_function(X)), 1]) >= 0).all()
    assert model.probA_[0] < 0


@pytest.mark.parametrize("multiclass", ["ovo", "ovr"])
@pytest.mark.parametrize("sizes", [(1, 1), (1, 30), (2, 2), (2, 30), (1, 1, 1), (1, 2, 30)], ids=str)
def test_tiny_classes_have_highest_probability_on_their_rows(sizes, multiclass):
    y = np.repeat(np.arange(len(sizes)), sizes)
    X = 5 * np.eye(3)[y] + 0.1 * np.random.default_rng(0).normal(size=(len(y), 3))
    probabilities = SVC(C=10, probability=True, multiclass=multiclass).fit(X, y).predict_proba(X)
    assert_array_equal(probabilities.argmax(axis=1), y)
    assert probabilities[0, 0] < 0.8  # by Laplace's rule, two rows give 3/4


def test_smoothing_does_not_accumulate_over_many_classes():
    X, y = make_gaussians([1] * 12, n=120, distance=8)
    X_test, labels = make_gaussians([1] * 12, n=500, distance=8, seed=1)
    assert log_loss(labels, SVC(probability=True).fit(X, y).predict_proba(X_test)) < 0.2


def test_nu_that_is_infeasible_on_folds():
    X, y = make_gaussians([3, 1], n=41)
    model = NuSVC(nu=2 * y.mean(), probability=True).fit(X, y)
    assert log_loss(y, model.predict_proba(X)) < log_loss(y, np.full(len(y), y.mean()))


@pytest.mark.parametrize("multiclass", ["ovo", "ovr"])
@pytest.mark.parametrize("absent_classes", [[0], [2], [1, 3]], ids=str)
def test_zero_weight_class_is_equivalent_to_dropping_its_rows(absent_classes, multiclass):
    X, y = make_gaussians([1, 1, 1, 1])
    mask = ~np.isin(y, absent_classes)
    model = SVC(probability=True, gamma=GAMMA, multiclass=multiclass, tol=TIGHT_TOL)
    expected = np.zeros((len(y), 4))
    expected[:, np.unique(y[mask])] = clone(model).fit(X[mask], y[mask]).predict_proba(X)
    class_weighted = clone(model).set_params(class_weight=dict.fromkeys(absent_classes, 0)).fit(X, y)
    for fitted in model.fit(X, y, mask), class_weighted:
        assert_allclose(fitted.predict_proba(X), expected, rtol=1e-4)
        assert_allclose(np.exp(fitted.predict_log_proba(X)), expected, rtol=1e-4)


def test_only_weighted_class_has_probability_one():
    X, y = make_gaussians([1, 1])
    assert_array_equal(SVC(probability=True).fit(X, y, y).predict_proba(X[:2]), [[0, 1], [0, 1]])


def test_sample_weight_changes_priors_and_class_weight_does_not():
    X, y = make_gaussians([4, 1], n=1000)
    class_weighted = SVC(probability=True, class_weight={1: 4}).fit(X, y)
    assert class_weighted.predict_proba(X)[:, 1].mean() == pytest.approx(y.mean(), abs=0.01)
    weights = np.where(y == 1, 4.0, 1.0)
    sample_weighted = SVC(probability=True).fit(X, y, weights).predict_proba(X)[:, 1]
    assert np.average(sample_weighted, weights=weights) == pytest.approx(
        np.average(y, weights=weights), abs=0.02
    )


def test_invariant_to_row_order_duplicates_and_weight_scale():
    X, y = make_gaussians([1, 2, 1])
    model = SVC(C=30, gamma=2, probability=True, tol=TIGHT_TOL)  # overfits, so a leaked duplicate would show
    expected = clone(model).fit(X, y).predict_proba(X)
    order = np.argsort(y)
    others = [
        clone(model).fit(X[order], y[order]),
        clone(model).fit(sp.csr_matrix(X), y),
        clone(model).set_params(C=10).fit(np.tile(X, (3, 1)), np.tile(y, 3)),
        clone(model).set_params(C=30_000).fit(X, y, np.full(len(y), 1e-3)),
    ]
    for other in others:
        assert_allclose(other.predict_proba(X), expected, atol=1e-4)


def test_discrete_features_give_empirical_frequencies():
    rng = np.random.default_rng(0)
    corners = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    true_probabilities = np.array([0.1, 0.9, 0.9, 0.1])
    corner_indices = rng.integers(4, size=800)
    model = SVC(probability=True).fit(
        corners[corner_indices], rng.random(800) < true_probabilities[corner_indices]
    )
    assert_allclose(model.predict_proba(corners)[:, 1], true_probabilities, atol=0.04)


@pytest.mark.parametrize("class_count", [2, 3])
def test_callable_and_precomputed_kernels(class_count):
    X, y = make_gaussians([1] * class_count, n=400)
    expected = SVC(gamma=GAMMA, probability=True).fit(X, y).predict_proba(X)
    callable_model = SVC(kernel=lambda A, B: rbf_kernel(A, B, GAMMA), probability=True).fit(X, y)
    assert_allclose(callable_model.predict_proba(X), expected, atol=1e-3)
    K = rbf_kernel(X, gamma=GAMMA)
    # Folds are assigned by row values, so the kernel matrix gets different folds.
    assert_allclose(
        SVC(kernel="precomputed", probability=True).fit(K, y).predict_proba(K), expected, atol=0.05
    )


def test_log_probabilities_are_accurate_far_from_boundary():
    X, y = make_gaussians([1, 1])
    model = SVC(kernel="linear", probability=True).fit(X, y)
    X_far = 1e4 * model.coef_
    expected = model.probA_ * model.decision_function(X_far) - model.probB_
    assert_allclose(model.predict_log_proba(X_far), [[expected[0], 0]])


def test_unconverged_folds_warn():
    X, y = make_gaussians([1, 1])
    with pytest.warns(ConvergenceWarning) as caught:
        SVC(C=1e3, probability=True, max_iter=1, tol=1e-14, solver="newton").fit(X, y)
    assert any("calibration solves" in str(warning.message) for warning in caught)


def test_dask_input_is_supported_only_for_prediction():
    da = pytest.importorskip("dask.array")
    X, y = make_gaussians([1, 1, 1])
    X_dask = da.from_array(X, chunks=(100, -1))
    model = SVC(kernel="linear", probability=True)
    with pytest.raises(UnsupportedError, match="probability=True is not supported for Dask"):
        model.fit(X_dask, y > 0)
    assert_allclose(model.fit(X, y).predict_proba(X_dask).compute(), model.predict_proba(X))


@pytest.mark.parametrize("heavy_class", [0, 1])
def test_extreme_weight_ratios(heavy_class):
    X, y = make_gaussians([1, 1])
    weights = np.where((y == heavy_class) & (X[:, 0] > 1), 1.0, 1e-20)
    probabilities = SVC(probability=True).fit(X, y, weights).predict_proba(X)
    assert (probabilities[:, heavy_class] > 0.999).all()


def test_linear_svc_with_class_weight_l1_and_intercept_scaling():
    X, y = make_gaussians([3, 2, 1], n=600)
    X_test, _ = make_gaussians([3, 2, 1], n=4000, seed=1)
    options = {"penalty": "l1", "C": 0.1, "class_weight": "balanced", "intercept_scaling": 2}
    estimator = LinearSVC(probability=True, **options).fit(X, y)
    reference_model = CalibratedClassifierCV(svm.LinearSVC(**options), ensemble=False).fit(X, y)
    assert_allclose(estimator.predict_proba(X_test), reference_model.predict_proba(X_test), atol=0.03)


@pytest.mark.parametrize("proportions", [[2, 1], [1, 1, 1]], ids=str)
def test_search_scores_probabilities_like_grid_search(proportions):
    X, y = make_gaussians(proportions)
    search_options = {"scoring": ["neg_log_loss", "accuracy"], "refit": "neg_log_loss", "cv": 3}
    estimator = SVCCV(Cs=[10, 0.1], gammas=[0.05, 1], probability=True, tol=TIGHT_TOL, **search_options).fit(
        X, y
    )
    reference_model = GridSearchCV(
        SVC(probability=True, tol=TIGHT_TOL), {"C": [10, 0.1], "gamma": [0.05, 1]}, **search_options
    )
    reference_model.fit(X, y)
    for column in "mean_test_neg_log_loss", "mean_test_accuracy":
        assert_allclose(estimator.cv_results_[column], reference_model.cv_results_[column], atol=1e-5)
    assert_allclose(estimator.predict_proba(X), reference_model.predict_proba(X))


def test_callable_kernel_on_strings():
    def count_shared_letters(left, right):
        return np.array([[len(set(one) & set(other)) for other in right] for one in left], float)

    rng = np.random.default_rng(0)
    y = np.arange(60) % 2
    words = ["".join(rng.choice(list("abcde" if label else "defgh"), 5)) for label in y]
    model = SVC(kernel=count_shared_letters, probability=True).fit(words, y)
    assert_allclose(model.predict_proba(["fgh", "abc"]), np.eye(2), atol=0.05)
