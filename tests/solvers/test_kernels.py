"""Kernels, prediction and memory."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from reference import verify_solution
from samples import KERNEL_SOLVERS, NATIVE_SOLVERS, make_two_blobs
from scipy.spatial.distance import cdist
from sklearn import svm
from sklearn.metrics.pairwise import pairwise_kernels, rbf_kernel

import svmsolve
from svmsolve import NotSeparableError, solve

KERNELS = {
    "linear": {},
    "rbf": {"gamma": 0.3},
    "laplacian": {"gamma": 0.2},
    "poly": {"gamma": 0.2, "degree": 3, "coef0": 1.0},
    "sigmoid": {"gamma": 0.02, "coef0": -0.5},
}


def make_sparse_data(n, d, nnz_per_row, seed=0):
    """Return a sparse X, and labels from a noisy linear model."""
    rng = np.random.default_rng(seed)
    columns = (d * rng.random(n * nnz_per_row) ** 3).astype(int)
    X = sp.csr_array((rng.random(n * nnz_per_row), (np.arange(n).repeat(nnz_per_row), columns)), (n, d))
    scores = X @ rng.normal(size=d) + rng.normal(size=n)
    return X, np.where(scores > np.median(scores), 1, -1)


def make_data(kind):
    X, y = make_two_blobs(260, 7)
    if kind == "wide":
        X, y = make_two_blobs(70, 900)
        return X / 10, y
    if kind == "wide sparse":
        return make_sparse_data(260, 5000, 12)
    return {"dense": X, "float32": X.astype(np.float32), "sparse": sp.csr_array(np.maximum(X, 0))}[kind], y


def to_dense(X):
    return (X.toarray() if sp.issparse(X) else X).astype(float)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("storage", ["dense", "float32", "sparse", "wide", "wide sparse"])
@pytest.mark.sampled(9)
def test_kernel_matches_sklearn(kernel, storage):
    (X, y), n = make_data(storage), 57 if storage == "wide" else 201
    fit = solve(X[:n], y[:n], solver="smo", kernel=kernel, **KERNELS[kernel])
    K, coef = pairwise_kernels(to_dense(X), to_dense(X[:n]), kernel, **KERNELS[kernel]), fit.alpha * y[:n]
    for queries in X, to_dense(X), sp.csr_array(X):
        assert_allclose(fit.decision_function(queries), K @ coef + fit.b, atol=1e-9)
    assert fit.dual == pytest.approx(fit.alpha.sum() - coef @ K[:n] @ coef / 2, rel=1e-10)
    assert verify_solution(fit, X[:n], y[:n]) <= fit.tol
    assert fit.certified == (kernel != "sigmoid")


@pytest.mark.parametrize("kernel", ["rbf", "poly"])
@pytest.mark.parametrize("gamma", ["scale", "auto"])
@pytest.mark.parametrize("sparse", [False, True])
def test_gamma_presets_and_defaults_match_sklearn(kernel, gamma, sparse):
    X, y = make_two_blobs(150)
    X = np.maximum(X, 0)
    reference = svm.SVC(kernel=kernel, gamma=gamma, tol=1e-9).fit(X, y)
    fit = solve(sp.csr_array(X) if sparse else X, y, kernel=kernel, gamma=gamma)
    assert_allclose(fit.scores, reference.decision_function(X), atol=1e-4)


@pytest.mark.parametrize("solver", KERNEL_SOLVERS)
def test_precomputed_and_callable_kernels_match_builtin(solver):
    (X, y), (queries, _) = make_two_blobs(120), make_two_blobs(30, seed=1)
    expected = solve(X, y, kernel="rbf", gamma=1 / 3).decision_function(queries)
    callable_fit = solve(X, y, kernel=rbf_kernel, solver=solver)
    precomputed_fit = solve(rbf_kernel(X), y, kernel="precomputed", solver=solver)
    assert callable_fit.certified
    assert precomputed_fit.certified
    assert_allclose(callable_fit.decision_function(queries), expected, atol=1e-7)
    assert_allclose(precomputed_fit.decision_function(rbf_kernel(queries, X)), expected, atol=1e-7)


def test_large_precomputed_kernel_is_not_certified():
    X, y = make_two_blobs(2600, distance=4)
    fit = solve(rbf_kernel(X), y, kernel="precomputed")
    assert (fit.converged, fit.certified) == (True, False)
    assert "not certified" in str(fit)


@pytest.mark.parametrize("kernel", ["linear", "rbf", "laplacian", "poly"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"C": 100},
        {"fit_intercept": False},
        {"loss": "smooth_hinge"},
        {"loss": "squared_hinge"},
        {"loss": "squared_hinge", "fit_intercept": False, "sample_weight": np.arange(100) % 3},
        {"sample_weight": np.logspace(-2, 2, 100)},
    ],
    ids=lambda options: "-".join(options) or "defaults",
)
@pytest.mark.sampled(17)
def test_smo_matches_dual_qp(kernel, options):
    X, y = make_two_blobs(100)
    smo, dual = (
        solve(X, y, solver=name, kernel=kernel, **KERNELS[kernel], **options) for name in ("smo", "dual")
    )
    for fit in smo, dual:
        assert verify_solution(fit, X, y, options.get("sample_weight")) <= fit.tol
    assert smo.primal == pytest.approx(dual.primal, rel=smo.tol)
    if "loss" not in options:
        assert (smo.exact, dual.exact) == (True, True)
        assert_array_equal(smo.zones, dual.zones)
        assert_allclose(smo.scores, dual.scores, atol=1e-6)


def test_auto_supports_any_power_with_kernel():
    X, y = make_two_blobs()
    assert verify_solution(solve(X, y, kernel="rbf", loss="smooth_hinge", power=3), X, y) <= 1e-4


@pytest.mark.parametrize("solver", KERNEL_SOLVERS)
def test_kernel_hard_margin_has_no_slack_or_is_rejected(solver):
    X, y = make_two_blobs()
    fit = solve(X, y, C=np.inf, kernel="rbf", gamma=2, solver=solver)
    assert not fit.slack.any()
    assert verify_solution(fit, X, y) <= 1e-4
    with pytest.raises(NotSeparableError):
        solve(np.vstack([X, X[0]]), np.append(y, -y[0]), C=np.inf, kernel="rbf", gamma=2, solver=solver)


@pytest.mark.parametrize("kernel", ["rbf", "laplacian"])
@pytest.mark.parametrize("storage", [np.array, sp.csr_array])
@pytest.mark.parametrize("shift", [1e4, 1e8])
def test_translation_does_not_change_solution(kernel, storage, shift):
    X, y = make_two_blobs(1200, 4)
    X_shifted = storage(X + shift)
    fit = solve(X_shifted, y, kernel=kernel, gamma=0.5)
    assert verify_solution(fit, X_shifted, y) <= 1e-4
    assert fit.primal == pytest.approx(solve(X, y, kernel=kernel, gamma=0.5).primal, rel=1e-4)
    assert_allclose(fit.decision_function(X_shifted), fit.scores, atol=1e-9)


def test_distant_clusters_have_accurate_objectives():
    X, y = make_two_blobs(1200, 4)
    X[::2] += 1e6
    fit = solve(X, y, kernel="rbf", gamma=0.5)
    coef = fit.alpha * y
    scores = np.exp(-0.5 * cdist(X, X, "sqeuclidean")) @ coef
    primal = coef @ scores / 2 + np.maximum(0, 1 - y * (scores + fit.b)).sum()
    assert fit.certified
    # The float64 spacing near 1e6 is 1e-10, which limits the precision of the scores.
    assert_allclose([fit.primal, fit.dual], [primal, fit.alpha.sum() - coef @ scores / 2], rtol=1e-9)


@pytest.mark.parametrize("gamma", [1e-8, 1e3, 1e8, 1e15])
def test_extreme_gamma_converges(gamma):
    X, y = make_two_blobs(1200, 4)
    fit = solve(X, y, kernel="rbf", gamma=gamma)
    assert verify_solution(fit, X, y) <= 1e-4
    assert_allclose(fit.decision_function(X), fit.scores, atol=1e-9)


@pytest.mark.parametrize(("kernel", "C"), [("rbf", 1), ("rbf", 100), ("poly", 1), ("laplacian", 10)])
@pytest.mark.sampled(1)
def test_tight_tolerance_gives_exact_zones_on_thousands_of_rows(kernel, C):
    X, y = make_two_blobs(2500, 6)
    fit = solve(X, y, C=C, kernel=kernel, tol=1e-8, **KERNELS[kernel])
    assert verify_solution(fit, X, y) <= 1e-8
    assert fit.exact


@pytest.mark.parametrize("kernel", KERNELS)
def test_scores_are_independent_of_batch_size(kernel):
    (X, y), (queries, _) = make_two_blobs(300, 5), make_two_blobs(5003, 5, seed=1)
    fit = solve(X, y, kernel=kernel, **KERNELS[kernel])
    expected = pairwise_kernels(queries, X, kernel, **KERNELS[kernel]) @ (fit.alpha * y) + fit.b
    for batch_size in 1, 2, 7, 65, 5003:
        assert_allclose(fit.decision_function(queries[-batch_size:]), expected[-batch_size:], atol=1e-9)
    assert_array_equal(fit.predict(queries), np.sign(expected))


def measure_peak_memory(function):
    """Return the result of `function` and its peak memory in bytes. A warm-up call excludes compilation."""
    function()
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("solver", "kernel"),
    [*((name, "linear") for name in NATIVE_SOLVERS), ("smo", "rbf"), ("smo", "laplacian")],
)
@pytest.mark.sampled(2)
def test_wide_sparse_input_is_never_densified(solver, kernel):
    X, y = make_sparse_data(2500, 100_000, 10)

    def fit_and_score():
        fit = solve(X, y, solver=solver, kernel=kernel, gamma=0.2)
        return fit, fit.decision_function(X)

    (fit, scores), peak_bytes = measure_peak_memory(fit_and_score)
    assert fit.certified
    assert_allclose(scores, fit.scores, atol=1e-9)
    assert peak_bytes < 8 * 2500 * 100_000 / 10


@pytest.mark.parametrize(("dtype", "order"), [(np.float64, "C"), (np.float32, "C"), (np.float64, "F")])
@pytest.mark.extended
def test_peak_memory_is_below_half_of_large_dense_input(dtype, order):
    X, y = make_two_blobs(150_000, 100, distance=3)
    X = np.asarray(X + 5, dtype, order)
    fit, peak_bytes = measure_peak_memory(lambda: solve(X, y))
    assert fit.certified
    assert peak_bytes < X.nbytes / 2


@pytest.mark.extended
def test_fit_and_predict_never_materialize_kernel_matrix():
    X, y = make_two_blobs(12_000, 5)
    scores, peak_bytes = measure_peak_memory(
        lambda: solve(X, y, kernel="rbf", cache_size=10).decision_function(X)
    )
    assert np.mean(np.sign(scores) == y) > 0.7
    assert peak_bytes < 4 * 12_000**2 / 10


def test_linear_smo_first_iterate_matches_for_dense_and_sparse_input():
    rng = np.random.default_rng(0)
    X = (rng.random((1500, 40)) < 0.15) * 1.0
    y = X @ rng.normal(size=40) + rng.normal(size=1500) > 1
    with pytest.warns(svmsolve.ConvergenceWarning):
        fits = [svmsolve.solve(matrix, y, solver="smo", max_iter=1) for matrix in (X, sp.csr_matrix(X))]
    assert fits[0].b == pytest.approx(fits[1].b, abs=0.3)
