"""High-dimensional inputs: unnormalized word counts, and dense data with many features."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from reference import verify_solution
from samples import make_binary_task, make_two_blobs
from sklearn.datasets import make_blobs
from sklearn.metrics.pairwise import rbf_kernel

import svmsolve
from svmsolve.compute.linalg import Cholesky
from svmsolve.engine.batch import kernel_storage
from svmsolve.solvers.coordinate import ascent as coordinate
from svmsolve.solvers.protocol import Settings


def make_word_counts(n=600, vocabulary_size=5000):
    """Return counts and labels for documents of widely varying length, with Zipf-distributed words."""
    rng = np.random.default_rng(0)
    frequencies = 1 / np.arange(1, vocabulary_size + 1)
    lengths = 20 + rng.lognormal(5, 1.2, n).astype(int)
    X = sp.csr_matrix(rng.multinomial(lengths, frequencies / frequencies.sum()).astype(float))
    return X, X[:, 50:] @ rng.normal(size=vocabulary_size - 50) + rng.normal(size=n) > 0


def solve_by_coordinate_descent(X, y, **options):
    settings = Settings(1e-5, "coordinate", should_polish=False, allows_fallback=False)
    return make_binary_task(X, y, **options).solve(settings)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"loss": "squared_hinge"},
        {"fit_intercept": False},
        {"C": 0.01, "sample_weight": np.arange(600) % 3},
    ],
    ids=["hinge", "squared", "no intercept", "weights"],
)
@pytest.mark.sampled(1)
def test_column_damping_preserves_optimum(options):
    X, y = make_word_counts()
    assert (
        verify_solution(solve_by_coordinate_descent(X, y, **options), X, y, options.get("sample_weight"))
        <= 1e-5
    )


@pytest.mark.filterwarnings("error")
def test_damping_handles_subnormal_row_norms():
    X, y = make_word_counts()
    X.data[: X.indptr[5]] *= 1e-160
    assert verify_solution(solve_by_coordinate_descent(X, y, loss="squared_hinge"), X, y) <= 1e-5


def test_damping_halves_outer_iterations_on_word_counts(monkeypatch):
    X, y = make_word_counts()
    damped = solve_by_coordinate_descent(X, y)
    monkeypatch.setattr(coordinate, "MIN_DAMPING_GAP", np.inf)
    assert 2 * len(damped.history) < len(solve_by_coordinate_descent(X, y).history)


@pytest.mark.parametrize("name", ["20news_counts", "polarity_counts"])
@pytest.mark.sampled(1)
def test_real_word_counts_need_no_fallback(load_dataset, name):
    X, signs = load_dataset(f"classes/{name}")
    fit = svmsolve.solve(X, signs, tol=1e-4)
    assert {record.solver for record in fit.history} == {"coordinate"} and len(fit.history) < 15
    # `verify_solution` would densify X, so the duality gap is computed here.
    primal = fit.w @ fit.w / 2 + np.maximum(0, 1 - signs * (X @ fit.w + fit.b)).sum()
    dual = fit.alpha.sum() - np.square(X.T @ (signs * fit.alpha)).sum() / 2
    assert fit.alpha.max() <= 1 and abs(fit.alpha @ signs) < 1e-12 and primal - dual <= 1e-4 * primal


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
@pytest.mark.parametrize("cache_size", [1000, 10], ids=["fits in cache", "exceeds cache"])
@pytest.mark.extended
def test_smo_converges_on_wide_dense_input(kernel, loss, cache_size):
    X, y = make_two_blobs(2300, 700, distance=0.2)
    fit = svmsolve.solve(X, y, kernel=kernel, loss=loss, cache_size=cache_size)
    assert fit.history[0].solver == "smo" and verify_solution(fit, X, y) <= fit.tol


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.extended
def test_tiled_one_vs_one_matches_full_kernel_matrix(monkeypatch, kernel):
    X, y = make_blobs([20, 150, 3, 30, 60, 45, 1, 70] * 3, 300, center_box=(-0.3, 0.3), random_state=0)
    untiled = svmsolve.SVC(kernel=kernel).fit(X, y)
    untiled_loo = svmsolve.leave_one_out(X, y, kernel=kernel)

    tile_sizes = set()
    original_get_source = kernel_storage.TiledStorage.get_source

    def record_tile_size(self, group):
        source, position = original_get_source(self, group)
        tile_sizes.add(len(source.matrix))
        return source, position

    monkeypatch.setattr(kernel_storage.TiledStorage, "get_source", record_tile_size)
    monkeypatch.setattr(kernel_storage, "BAND_ROWS", 100)
    tiled = svmsolve.SVC(kernel=kernel, cache_size=4).fit(X, y)
    assert len(tile_sizes) > 5 and max(tile_sizes) <= 300
    assert_allclose(tiled.decision_function(X), untiled.decision_function(X), atol=1e-6)
    assert_array_equal(
        svmsolve.leave_one_out(X, y, kernel=kernel, cache_size=4).predictions, untiled_loo.predictions
    )


@pytest.mark.parametrize(
    "options",
    [{}, {"loss": "hinge", "C": 0.01}, {"fit_intercept": False}],
    ids=["squared", "hinge", "no intercept"],
)
@pytest.mark.sampled(1)
def test_one_vs_rest_certifies_many_classes_on_wide_rows(options):
    X, y = make_blobs(5600, 130, centers=33, center_box=(-0.7, 0.7), random_state=0)
    X = X.astype(np.float32) + 1
    weights = (1.0 + np.arange(len(y)) % 3) * (y != 32)
    model = svmsolve.LinearSVC(**options).fit(X, y, weights)
    for class_index in (0, 7, 31):
        assert verify_solution(model.solutions_[class_index], X, y == class_index, weights) <= 1e-6
    assert 32 not in model.predict(X)


def test_callable_kernel_matches_builtin_on_many_wide_rows():
    X, y = make_two_blobs(2300, 60)
    callable_fit = svmsolve.solve(X, y, kernel=lambda A, B: rbf_kernel(A, B, gamma=0.02))
    builtin_fit = svmsolve.solve(X, y, kernel="rbf", gamma=0.02)
    assert callable_fit.primal == pytest.approx(builtin_fit.primal, rel=1e-4)


@pytest.mark.parametrize("storage", [np.array, sp.csr_matrix])
def test_newton_iterates_match_with_cholesky_update_and_refactorization(storage, monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(700, 160)) * (rng.random((700, 160)) < 0.3)
    y = X[:, :20].sum(axis=1) + rng.normal(size=700) > 0
    update_results = []
    original_update = Cholesky.add_outer_products

    def record_update(*arguments):
        update_results.append(original_update(*arguments))
        return update_results[-1]

    monkeypatch.setattr(Cholesky, "add_outer_products", record_update)
    updated = svmsolve.solve(storage(X), y, solver="newton")
    assert len(update_results) > 5
    assert all(update_results)
    monkeypatch.setattr(Cholesky, "add_outer_products", lambda *arguments: False)
    refactorized = svmsolve.solve(storage(X), y, solver="newton")
    gaps = [[record.gap for record in fit.history] for fit in (updated, refactorized)]
    np.testing.assert_allclose(*gaps, rtol=1e-3, atol=1e-12)
