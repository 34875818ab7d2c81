"""Linear ε-regression on Dask input."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from dask_helpers import assert_same_optimum, to_dask
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.svm import SVR

import svmsolve
from svmsolve import InputError
from svmsolve.certificate.zones import TubeZone

N = 30_000
W = np.array([1, -2, 0.5, 0, 1])
NAMES = list("abcde")


def make_regression_data(n=N):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, 5)) + np.arange(5)
    return X, X @ W + rng.normal(size=n)


def solve_regression(X, y, **options):
    return svmsolve.solve(X, y, task="regression", **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"C": 1e-4},
        {"C": 1e3},
        {"epsilon": 0},
        {"epsilon": 2},
        {"epsilon": 6},
        {"tol": 1e-9},
        {"fit_intercept": False},
        {"sample_weight": np.arange(N) % 4},
        {"sample_weight": np.arange(N) >= 9000},
    ],
    ids=lambda options: "-".join(options),
)
def test_options_match_in_memory_optimum(options):
    X, y = make_regression_data()
    fit = solve_regression(to_dask(X), to_dask(y), **options)
    assert_same_optimum(fit, X, y, **options)
    assert fit.bytes_received < X.nbytes / 2


TARGETS = {
    "large offset": lambda X, y: y + 1e9,
    "large integers": lambda X, y: np.round(200_000 + 30_000 * y).astype(int),
    "tiny": lambda X, y: 1e-9 * y,
    "no noise": lambda X, y: X @ W,
    "mostly 0": lambda X, y: np.maximum(y - 6, 0),
    "a few values": lambda X, y: np.clip(np.round(y / 3), 0, 2),
    "outliers": lambda X, y: np.where(np.arange(N) % 5000 == 7, 1e7, y),
    "all but one equal": lambda X, y: 3.0 + (np.arange(N) == 12_345),
}


@pytest.mark.parametrize("epsilon", [0, 0.1])
@pytest.mark.parametrize("target_name", TARGETS)
@pytest.mark.sampled(6)
def test_extreme_target_distributions(target_name, epsilon):
    X, y = make_regression_data()
    y = TARGETS[target_name](X, y)
    fit = solve_regression(to_dask(X), to_dask(y), epsilon=epsilon)
    assert_same_optimum(fit, X, y, epsilon=epsilon)
    assert fit.bytes_received < X.nbytes


def test_certificate_matches_per_row_results():
    X, y = make_regression_data()
    y = 200_000 + 30_000 * y
    weights = np.arange(N) % 3
    cost = 500 * weights
    fit = solve_regression(to_dask(X), to_dask(y), C=500, epsilon=9000, sample_weight=to_dask(weights, 7000))
    lazy = fit.beta, fit.alpha, fit.targets, fit.residuals, fit.zones, fit.to_frame(), fit.predict(to_dask(X))
    assert all(map(dask.is_dask_collection, lazy))
    beta, alpha, targets, residuals, zones, frame, predicted = (result.compute() for result in lazy)

    assert_array_equal(targets, y)
    assert_array_equal(alpha, abs(beta))
    assert (alpha <= cost).all()
    assert abs(beta.sum()) < 1e-12 * alpha.sum()
    assert_allclose(predicted, X @ fit.w + fit.b, atol=1e-8)
    assert_allclose(residuals, y - predicted, atol=1e-8)
    slack = np.maximum(abs(residuals) - 9000, 0)
    dual_w = beta @ X
    assert fit.primal == pytest.approx(fit.w @ fit.w / 2 + cost @ slack, rel=1e-12)
    assert fit.dual == pytest.approx(y @ beta - 9000 * alpha.sum() - dual_w @ dual_w / 2, rel=1e-10)
    assert fit.margin_width == pytest.approx(2 / np.linalg.norm(fit.w))

    assert_array_equal(zones == TubeZone.ABOVE, residuals > 9000 + fit.zone_tolerance)
    assert_array_equal(zones == TubeZone.BELOW, residuals < -9000 - fit.zone_tolerance)
    assert [(zone.label, count) for zone, count in fit.zone_counts.items()] == [
        (zone.label, np.sum(zones == zone)) for zone in TubeZone
    ]
    assert fit.n_support == np.count_nonzero(beta)
    assert_array_equal(frame.index, np.arange(N))
    assert_array_equal(frame[["target", "residual", "beta", "zone"]].T, [y, residuals, beta, zones])
    assert "tube       +/-9000" in repr(fit)
    with pytest.raises(AttributeError, match="has no margins"):
        _ = fit.margins


def test_small_problem_is_exact_and_matches_libsvm():
    X, y = make_regression_data(90)
    fit = solve_regression(to_dask(X, 20), to_dask(y, 20))
    expected = SVR(kernel="linear", tol=1e-9).fit(X, y)
    assert fit.exact
    assert_allclose(fit.predict(X), expected.predict(X), atol=1e-4)
    assert_array_equal(fit.support.compute(), expected.support_)
    pd.testing.assert_frame_equal(fit.to_frame().compute(), solve_regression(X, y).to_frame(), atol=1e-8)


@pytest.mark.parametrize("epsilon", [0, 0.1])
def test_constant_target(epsilon):
    X, _ = make_regression_data()
    fit = solve_regression(to_dask(X), to_dask(np.full(N, 7.3)), epsilon=epsilon)
    assert fit.certified
    assert (fit.primal, fit.b, fit.n_support, fit.passes) == (0, 7.3, 0, 3)
    assert not fit.w.any()
    assert fit.bytes_received < X.nbytes / 2


@pytest.mark.parametrize("width_factor", [1.001, 50])
def test_tube_containing_all_rows(width_factor):
    X, y = make_regression_data()
    fit = solve_regression(to_dask(X), to_dask(y), epsilon=width_factor * np.ptp(y) / 2)
    assert fit.certified
    assert (fit.primal, fit.n_support, fit.zone_counts[TubeZone.IN_TUBE]) == (0, 0, N)
    assert not fit.w.any()
    assert fit.b == pytest.approx((y.min() + y.max()) / 2)


@pytest.mark.parametrize("chunk_sizes", [(0, 1, 20_000, 0, 3, 9_996, 0), 1500], ids=["uneven", "even"])
def test_partitions_sorted_by_target(chunk_sizes):
    X, y = make_regression_data()
    order = np.argsort(y)
    fit = solve_regression(to_dask(X[order], chunk_sizes), to_dask(y[order], chunk_sizes))
    assert_same_optimum(fit, X, y)
    assert_array_equal(fit.to_frame()["target"].compute(), y[order])


def test_frames_and_sparse_blocks():
    X, y = make_regression_data()
    frame = dd.from_pandas(pd.DataFrame(X, columns=NAMES).assign(price=y), npartitions=6)
    fit = solve_regression(frame[NAMES], frame["price"].astype("Float64"))
    assert_same_optimum(fit, X, y)
    assert_allclose(fit.predict(frame[NAMES]).compute(), X @ fit.w + fit.b, atol=1e-12)
    assert_same_optimum(solve_regression(to_dask(X).map_blocks(sp.csr_matrix), y), X, y)


def test_invalid_targets_and_weights_are_rejected():
    X, y = make_regression_data(3000)
    is_invalid = np.arange(len(y)) == 2007
    chunk_sizes = (0, 1000, 1000, 1000)
    for targets, options, message in [
        (np.where(is_invalid, np.nan, y), {}, "partition 3: y holds a missing, NaN or inf target at row 7"),
        (np.where(is_invalid, "n/a", y.astype(object)), {}, "partition 3: .* row 7 holds 'n/a'"),
        (np.full(len(y), "high"), {}, "regression needs numbers in y, and row 0 holds 'high'"),
        (np.where(is_invalid, 1e200, y), {}, "rescale y"),
        (None, {}, "y is missing"),
        (y, {"sample_weight": 0.0}, "every sample_weight is zero"),
        (y, {"class_weight": "balanced"}, "class_weight is for classification"),
        (y, {"epsilon": -1}, "epsilon must not be negative"),
    ]:
        with pytest.raises(InputError, match=message):
            solve_regression(to_dask(X, chunk_sizes), targets, **options)
    with pytest.raises(InputError, match=r"task='regression'.* if it is continuous"):
        svmsolve.solve(to_dask(X), to_dask(y))


def test_targets_changing_between_passes_are_rejected():
    X, y = make_regression_data()
    rng = np.random.default_rng(0)

    def shuffle_all_but_first(block):
        return np.concatenate([block[:1], rng.permutation(block[1:])])

    with pytest.raises(InputError, match="changed between passes"):
        solve_regression(to_dask(X), to_dask(y).map_blocks(shuffle_all_but_first, dtype=float))


@pytest.mark.parametrize("name", ["cadata", "casp"])
def test_unscaled_real_data(load_dataset, name):
    X, y = load_dataset(f"regression/{name}", binary=False)
    X = X.toarray()
    assert_same_optimum(solve_regression(to_dask(X), to_dask(y)), X, y)
