"""`SVRCV` compared with `GridSearchCV`, and the errors of both searches for unsupported scorers."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import iqr
from sklearn import config_context, svm
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV, GroupKFold, LeaveOneOut, cross_val_score

from svmsolve import SVCCV, SVR, SVRCV, GridEdgeWarning, InputError

GRID = {"Cs": [30, 0.3, 3], "epsilons": [0, 0.5], "gammas": [0.1, "scale"]}


def make_sine_data(n=120):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, 3))
    return X, 40 + 3 * np.sin(2 * X[:, 0]) + X[:, 1] + rng.normal(size=n) / 2


def create_grid_search(model, grid=GRID, **search_options):
    names = ["C", "epsilon", "gamma"] if model.kernel in ("rbf", "poly") else ["C", "epsilon"]
    return GridSearchCV(
        model, {name: grid[f"{name}s"] for name in names}, error_score="raise", **search_options
    )


def assert_same_results(search, grid_search, atol):
    assert search.cv_results_["params"] == grid_search.cv_results_["params"]
    for name, expected in grid_search.cv_results_.items():
        if "_test_" in name:
            assert_allclose(search.cv_results_[name], expected, atol=atol, rtol=0, err_msg=name)
    assert search.best_params_ == grid_search.best_params_
    assert search.best_score_ == pytest.approx(grid_search.best_score_, abs=atol)


@pytest.mark.parametrize(
    ("options", "search_options"),
    [
        ({}, {}),
        ({}, {"scoring": "neg_mean_absolute_error"}),
        ({}, {"scoring": ["r2", "neg_median_absolute_error"], "refit": "r2"}),
        ({"kernel": "linear", "tol": 1e-12}, {}),
        ({"kernel": "linear", "fit_intercept": False}, {}),
        ({"kernel": "poly", "degree": 2, "coef0": 1}, {}),
        ({"solver": "newton"}, {}),
    ],
    ids=str,
)
@pytest.mark.parametrize("storage", [np.array, sp.csr_matrix])
@pytest.mark.sampled(3)
def test_results_match_grid_search(options, search_options, storage):
    X, y = make_sine_data()
    X = storage(X)
    search = SVRCV(cv=3, **GRID, **options, **search_options).fit(X, y)
    grid_search = create_grid_search(SVR(**options), cv=3, **search_options).fit(X, y)
    assert_same_results(search, grid_search, 1e-8)
    assert search.score(X, y) == pytest.approx(grid_search.score(X, y))
    for predictor in search, search.best_estimator_, pickle.loads(pickle.dumps(search)):
        assert_allclose(predictor.predict(X), grid_search.predict(X), atol=1e-8)
        assert_array_equal(predictor.support_, grid_search.best_estimator_.support_)


@pytest.mark.parametrize("loss", ["squared_epsilon_insensitive", "smooth_epsilon_insensitive"])
def test_smooth_losses_match_grid_search(loss):
    X, y = make_sine_data()
    search = SVRCV(cv=3, loss=loss, tol=1e-12, **GRID).fit(X, y)
    assert_same_results(search, create_grid_search(SVR(loss=loss, tol=1e-12), cv=3).fit(X, y), 1e-6)


def test_weights_and_groups_match_sklearn_svr():
    X, y = make_sine_data()
    grid = GRID | {"gammas": [0.1, 0.5]}
    metadata = {"groups": np.arange(len(y)) % 7, "sample_weight": 1.0 + np.arange(len(y)) % 3}
    with config_context(enable_metadata_routing=True):
        search = SVRCV(cv=GroupKFold(3), **grid)
        grid_search = create_grid_search(svm.SVR(tol=1e-9), grid, cv=GroupKFold(3))
        for estimator in search, grid_search.estimator:
            estimator.set_fit_request(sample_weight=True).set_score_request(sample_weight=True)
        assert_same_results(search.fit(X, y, **metadata), grid_search.fit(X, y, **metadata), 1e-5)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_large_search_is_independent_of_thread_count(kernel):
    X, y = make_sine_data(5100)
    grid = {"Cs": [0.01, 0.1], "epsilons": [0.5], "gammas": [0.3]}
    serial, parallel = (
        SVRCV(cv=2, kernel=kernel, tol=1e-9, threads=thread_count, **grid).fit(X, y)
        for thread_count in (1, 2)
    )
    assert_same_results(serial, parallel, 1e-12)
    assert_same_results(serial, create_grid_search(SVR(kernel=kernel, tol=1e-9), grid, cv=2).fit(X, y), 1e-5)


def test_precomputed_and_callable_kernels():
    X, y = make_sine_data()
    grid = GRID | {"gammas": [1 / 3]}
    expected = SVRCV(**grid).fit(X, y).cv_results_["mean_test_score"]
    for kernel, rows in ("precomputed", rbf_kernel(X)), (rbf_kernel, X):
        assert_allclose(SVRCV(kernel=kernel, **grid).fit(rows, y).cv_results_["mean_test_score"], expected)


def test_leave_one_out_requires_per_row_metric():
    X, y = make_sine_data(30)
    grid = {"Cs": [1, 10], "epsilons": [0.1], "gammas": [0.3]}
    search_options = {"cv": LeaveOneOut(), "scoring": "neg_mean_squared_error"}
    assert_same_results(
        SVRCV(**grid, **search_options).fit(X, y),
        create_grid_search(SVR(), grid, **search_options).fit(X, y),
        1e-8,
    )
    with pytest.raises(InputError, match="not defined on these folds"):
        SVRCV(cv=LeaveOneOut(), **grid).fit(X, y)


@pytest.mark.parametrize("loss", ["epsilon_insensitive", "squared_epsilon_insensitive"])
@pytest.mark.parametrize("target_scale", [1e-6, 1e5])
def test_default_grids_scale_with_targets(loss, target_scale):
    X, y = make_sine_data()
    unscaled, scaled = (
        SVRCV(cv=3, loss=loss, tol=1e-10).fit(X, targets) for targets in (y, target_scale * (y + 1000))
    )
    assert_allclose(scaled.cv_results_["mean_test_score"], unscaled.cv_results_["mean_test_score"], atol=1e-4)
    assert unscaled.best_score_ > cross_val_score(svm.SVR(), X, y, cv=3).mean()


def test_default_grids_use_weights_and_ignore_outlier():
    X, y = make_sine_data()
    counts = np.arange(len(y)) % 3

    def get_grid_params(*data):
        return SVRCV(Cs=2, gammas=[0.3], cv=2).fit(*data).cv_results_["params"]

    assert get_grid_params(X, y, counts) == get_grid_params(X.repeat(counts, axis=0), y.repeat(counts))
    y[0] = 1e9
    assert get_grid_params(X, y)[-1]["epsilon"] == pytest.approx(0.3 * iqr(y, scale="normal"), rel=0.05)


def test_constant_target_is_predicted():
    X, _ = make_sine_data()
    assert_allclose(SVRCV(cv=2).fit(X, np.full(len(X), 0.1)).predict(X), 0.1)


def test_grid_edge_warns_unless_axis_cannot_be_extended():
    X, y = make_sine_data()
    with pytest.warns(GridEdgeWarning, match="the best epsilon, 2, is the least") as caught:
        search = SVRCV(Cs=[10], gammas=[0.3], epsilons=[2, 3, 4]).fit(X, y)
    assert (search.edges_, caught[0].filename) == ({"epsilon": "least"}, __file__)
    search = SVRCV(Cs=[10], gammas=[0.3], epsilons=[0, 3, 4]).fit(X, y)
    assert (search.best_params_["epsilon"], search.edges_) == (0, {})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epsilons": []}, "epsilons is empty"),
        ({"epsilons": [0.1, -1]}, "epsilon must not be negative"),
        ({"epsilons": [None]}, "epsilon must be"),
        ({"Cs": [1, np.inf]}, "finite C"),
        ({"Cs": -1}, "Cs must be"),
        ({"cv": [([], [1, 2])]}, "no training rows"),
    ],
    ids=str,
)
def test_invalid_parameter_is_named_in_error(options, message):
    with pytest.raises(InputError, match=message):
        SVRCV(**options).fit(*make_sine_data())


@pytest.mark.parametrize("search_class", [SVCCV, SVRCV])
@pytest.mark.parametrize(
    "scoring",
    ["neg_log_loss", lambda model, X, y: len(model.support_), lambda model, X, y: model.score(X[1:], y[1:])],
    ids=["probabilities", "an attribute", "other rows"],
)
def test_unsupported_scorer_error_names_search_class(search_class, scoring):
    X, y = make_sine_data()
    with pytest.raises((AttributeError, ValueError), match=search_class.__name__) as caught:
        search_class(Cs=[1], scoring=scoring).fit(X, y > 40)
    assert "Proxy" not in str(caught.value)
