"""Options that make a fit uninformative produce a warning that names the cause."""

import warnings

import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from samples import make_regression_data, make_two_blobs
from scipy.optimize import linprog
from sklearn.preprocessing import scale

import svmsolve
from svmsolve import InputError, NotSeparableError, NuSVC, solve


def compute_min_nu(X, y):
    """The smallest ν with a margin is the minimum mean hinge loss of any linear model."""
    n, d = X.shape
    constraints = -np.column_stack([y[:, None] * X, y, np.eye(n)])
    bounds = [(None, None)] * (d + 1) + [(0, None)] * n
    return linprog(np.r_[np.zeros(d + 1), np.ones(n)], constraints, -np.ones(n), bounds=bounds).fun / n


def test_nu_svc_without_a_margin_fits_the_limit_model(tmp_path):
    X, y = make_two_blobs(300, distance=1)
    with pytest.raises(NotSeparableError):
        solve(X, y, nu=0.2)
    with pytest.warns(UserWarning, match="nu=0.2 leaves no margin") as caught:
        model = NuSVC(kernel="linear", nu=0.2, probability=True).fit(X, y)
    reported_nu = float(str(caught[0].message).split("nu=")[2].split(";")[0])
    assert reported_nu == pytest.approx(compute_min_nu(X, y), abs=2e-4)
    assert_allclose(model.decision_function(X), solve(X, y, C=1e5).scores, atol=0.05)
    assert model.solutions_[0].degenerate
    assert "limit model" in str(model.solutions_[0])
    svmsolve.save(model, tmp_path / "limit.model")
    assert_allclose(svmsolve.load(tmp_path / "limit.model").predict_proba(X), model.predict_proba(X))


@pytest.mark.parametrize("storage", [np.asarray, sp.csr_matrix])
def test_only_the_pair_without_a_margin_gets_the_limit_model(storage):
    X, y = make_two_blobs(200, distance=1)
    X, y = np.vstack([X, X[:90] + 20]), np.append(y, [2] * 90)
    with pytest.warns(UserWarning, match="no margin for class 1 against -1"):
        model = NuSVC(kernel="linear", nu=0.2).fit(storage(X), y)
    assert [fit.degenerate for fit in model.solutions_] == [True, False, False]
    assert model.score(X, y) > 0.75


def test_sigmoid_nu_svc_fits_where_the_kernel_leaves_no_margin(load_dataset):
    X, y = load_dataset("german.numer")
    X = scale(X.toarray())
    with pytest.raises(NotSeparableError, match="not positive semidefinite"):
        solve(X, y, nu=0.5, kernel="sigmoid")
    with pytest.warns(UserWarning, match="limit model"):
        assert NuSVC(kernel="sigmoid").fit(X, y).score(X, y) > 0.7


@pytest.mark.parametrize("class_count", [2, 3])
def test_infeasible_nu_is_rejected_before_the_kernel_matrix_is_computed(class_count):
    sizes = []

    def record_kernel_size(A, B):
        sizes.append(len(A) * len(B))
        return A @ B.T

    X, y = make_two_blobs(1000)[0], np.minimum(np.arange(1000) // 50, class_count - 1)
    with pytest.raises(InputError, match="infeasible"):
        NuSVC(kernel=record_kernel_size).fit(X, y)
    with pytest.raises(InputError, match="infeasible"):
        solve(X, y > 0, kernel=record_kernel_size, nu=0.5)
    assert sum(sizes) < 5000


def test_linear_one_class_model_on_centered_rows_warns():
    X = scale(make_two_blobs(300)[0])
    with pytest.warns(UserWarning, match="w = 0.*surround the origin"):
        assert svmsolve.OneClassSVM(kernel="linear").fit(X).solutions_[0].degenerate


@pytest.mark.parametrize(
    ("estimator", "wrap"),
    [(svmsolve.LinearSVR, np.asarray), (svmsolve.SVR, np.asarray), (svmsolve.LinearSVR, da.from_array)],
)
def test_c_that_is_small_for_the_targets_warns(estimator, wrap):
    X, y = make_regression_data(500)
    large = 200_000 + 50_000 * y
    with pytest.warns(UserWarning, match="C=1 is small for the scale of y"):
        estimator().fit(wrap(X), wrap(large))
    with warnings.catch_warnings(action="error"):
        assert estimator(C=large.std()).fit(wrap(X), wrap(large)).score(X, large) > 0.75
        estimator().fit(wrap(X), wrap(np.random.default_rng(0).permutation(y)))  # no signal, at a usual scale


@pytest.mark.parametrize("options", [{"gamma": 5}, {"degree": 2}, {"kernel": "rbf", "coef0": 1}])
def test_unused_kernel_parameter_warns(options):
    with pytest.warns(UserWarning, match="has no effect with kernel=") as caught:
        solve(*make_two_blobs(), **options)
    assert [warning.filename for warning in caught] == [__file__]
    with warnings.catch_warnings(action="error"):
        solve(*make_two_blobs(), **options | {"kernel": "poly"})
        # As in scikit-learn, an estimator does not warn: grid searches pass such combinations.
        svmsolve.SVC(kernel="linear", gamma=5).fit(*make_two_blobs())
