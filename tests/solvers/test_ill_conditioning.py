"""Ill-conditioned inputs: large C, badly scaled columns, unscaled polynomial kernels, ties and outliers."""

from fractions import Fraction
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal
from reference import compute_best_constant_objective, verify_solution
from samples import (
    ALL_SOLVERS,
    SOLVER_KERNEL_PAIRS,
    make_binary_problem,
    make_two_blobs,
    solve_allowing_stall,
)
from scipy.optimize import minimize
from scipy.stats import spearmanr
from sklearn.datasets import load_breast_cancer, load_diabetes, load_wine
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import scale

import svmsolve
from svmsolve import SVC, ConvergenceWarning, solve
from svmsolve.solvers.protocol import Settings
from svmsolve.solvers.smooth_hinge import kernel_newton


def load_standardized_sample(load_dataset, name, row_count):
    X, y = load_dataset(name)
    indices = np.random.default_rng(0).permutation(len(y))[:row_count]
    return scale(X[indices].toarray()), y[indices]


@pytest.mark.parametrize(
    ("name", "row_count", "gamma"), [("magic04", 5000, 1 / 8), ("cod-rna_std", 4000, 1 / 32)]
)
@pytest.mark.extended
def test_largest_c_of_standard_grid_converges(load_dataset, name, row_count, gamma):
    X, y = load_standardized_sample(load_dataset, name, row_count)
    assert verify_solution(solve(X, y, C=2**15, kernel="rbf", gamma=gamma), X, y) <= 1e-4


@pytest.mark.parametrize(
    "options", [{"C": 2**15}, {"sample_weight": np.linspace(1e4, 6e4, 2500)}], ids=["C", "weights"]
)
@pytest.mark.extended
def test_large_cost_on_noisy_data_reports_smo_then_newton(options):
    X, y = make_two_blobs(2500, 5)
    fit = solve(X, y, kernel="rbf", gamma=0.1, **options)
    assert verify_solution(fit, X, y, options.get("sample_weight")) <= 1e-4
    assert (fit.history[0].solver, fit.solver) == ("smo", "newton")
    assert "smo, then newton" in str(fit)


@pytest.mark.parametrize("step_limit", [2, kernel_newton.KernelSubproblem.max_steps])
def test_kernel_newton_dual_is_monotone_under_step_limit(monkeypatch, step_limit):
    monkeypatch.setattr(kernel_newton.KernelSubproblem, "max_steps", step_limit)
    candidates = kernel_newton.generate_candidates(
        make_binary_problem(*make_two_blobs(400, 5), C=2**15, kernel="rbf"), Settings(1e-4)
    )
    duals = [0.0]
    while len(duals) < 15:
        if (candidate := next(candidates)) is not None:
            duals.append(candidate.estimate.dual)
    assert all(current >= previous * (1 - 1e-8) for previous, current in pairwise(duals))
    assert duals[-1] > 0


@pytest.mark.parametrize("storage", [np.asarray, sp.csr_matrix])
@pytest.mark.parametrize("ticks_per_second", [1, 1e3, 1e6, 1e9])
def test_timestamp_column_does_not_degrade_solution(storage, ticks_per_second):
    X, y = make_two_blobs(1000, 6)
    timestamps = (1.7e9 + 3e7 * np.random.default_rng(0).random(1000)) * ticks_per_second
    X_with_timestamps = storage(np.column_stack([X, timestamps]))
    fit = solve_allowing_stall(X_with_timestamps, y)
    verify_solution(fit, X_with_timestamps, y)
    assert fit.primal <= solve(X, y).primal
    assert fit.primal == pytest.approx(
        solve(np.column_stack([X, (timestamps - timestamps.mean()) / ticks_per_second]), y).primal, rel=1e-6
    )
    assert fit.certified or ticks_per_second >= 1e6


def test_sparse_column_of_ten_digit_values_is_certified():
    X, y = make_two_blobs(1000, 6)
    X_sparse = sp.csr_matrix(np.column_stack([X, np.random.default_rng(0).integers(1e9, 1e10, 1000)]))
    assert verify_solution(solve(X_sparse, y), X_sparse, y) <= 1e-6


def test_warning_names_column_that_limits_precision():
    X, y = make_two_blobs(1000, 6)
    frame = pd.DataFrame(X, columns=list("abcdef")).assign(
        c=1.7e18 + 3e16 * np.random.default_rng(0).random(1000)
    )
    with pytest.warns(ConvergenceWarning, match="rounding in column 'c' of X"):
        solve(frame, y)
    with pytest.warns(ConvergenceWarning, match="rounding in column 2 "):
        svmsolve.SVC(kernel="linear").fit(frame.to_numpy(), y + 2 * (np.arange(1000) % 5 == 0) * (y > 0))


@pytest.mark.parametrize("degree", [2, 3])
def test_unscaled_polynomial_kernel_on_wine_is_certified(degree):
    X, y = load_wine(return_X_y=True)
    model = svmsolve.SVC(kernel="poly", gamma="auto", degree=degree).fit(X, y)
    assert model.gap_ <= 1e-4
    assert model.score(X, y) == 1


@pytest.mark.extended
def test_polynomial_kernel_beyond_float64_precision_warns_and_stays_accurate():
    X, y = load_breast_cancer(return_X_y=True)
    with pytest.warns(ConvergenceWarning, match=r"float64.*kernel values near 1e\+1\d"):
        fit = solve(X, y, kernel="poly", gamma="auto")
    verify_solution(fit, X, y)
    assert np.mean(fit.predict(X) == y) > 0.99


@pytest.mark.filterwarnings("ignore::svmsolve.errors.ConvergenceWarning")
@pytest.mark.parametrize(("solver", "kernel"), SOLVER_KERNEL_PAIRS)
@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
@pytest.mark.parametrize("limit", [{"max_iter": 1}, {"max_iter": 2}, {"time_limit": 1e-9}], ids=str)
@pytest.mark.sampled(13)
def test_early_termination_is_no_worse_than_constant_model(solver, kernel, loss, limit):
    X, y = make_two_blobs(400, 5, distance=0.5)
    fit = solve(X * [1, 1, 1, 10, 100], y, C=1e4, solver=solver, kernel=kernel, loss=loss, **limit)
    verify_solution(fit, X * [1, 1, 1, 10, 100], y)
    # A constant model is optimal here, so the primal of a converged solve can exceed it by the duality gap.
    bound = fit.dual if fit.status == "converged" else fit.primal
    assert bound <= compute_best_constant_objective(fit, y) * (1 + 1e-12)


@pytest.mark.extended
def test_coordinate_descent_converges_on_a1a_with_large_c(load_dataset):
    X, y = load_dataset("a1a")
    assert verify_solution(solve(X, y, C=1000, solver="coordinate"), X, y) <= 1e-6


@pytest.mark.parametrize("solver", ["smo", "newton", "dual"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_float32_precomputed_kernel_is_certified(solver, dtype):
    X, y = make_two_blobs(300, 5)
    X = X.astype(np.float32)
    fit = solve((X @ X.T).astype(dtype), y, kernel="precomputed", solver=solver)
    assert fit.certified
    assert fit.primal == pytest.approx(solve(X, y).primal, rel=1e-5)
    assert not solve((X @ X.T - 0.01 * np.eye(300)).astype(np.float32), y, kernel="precomputed").certified


def make_imbalanced_data(n, seed=0):
    """Return data with so few positives and so little signal that the hinge optimum is w = 0."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 4))
    return X, np.where(X @ [1, 0.5, 0, 0] + 2 * rng.normal(size=n) > 3.5, 1, -1)


def compute_smoothed_direction(X, y):
    """Compute the tie-breaking w₁ with SciPy. At w = 0 all negatives tie, and all positives have α = C."""
    augmented = np.column_stack([X, np.ones(len(X))])
    positive_sum = augmented[y > 0].sum(axis=0)

    def compute_objective(z):
        negative_scores = augmented[y < 0] @ z
        alpha = np.clip(negative_scores, 0, 1)
        return alpha @ (negative_scores - alpha / 2) - positive_sum @ z, alpha @ augmented[
            y < 0
        ] - positive_sum

    return minimize(compute_objective, np.zeros(5), jac=True, tol=1e-10).x[:-1]


@pytest.mark.parametrize(
    ("solver", "n"), [*((solver, 800) for solver in ALL_SOLVERS), ("auto", 20_000), ("dual", 9000)]
)
@pytest.mark.sampled(2)
def test_ties_are_ranked_by_smoothed_hinge_limit(solver, n):
    (X, y), (queries, _) = make_imbalanced_data(n), make_imbalanced_data(500, seed=1)
    fit = solve(X, y, solver=solver)
    assert verify_solution(fit, X, y) <= 1e-6
    assert fit.degenerate
    assert fit.exact or n > 5000
    assert "degenerate" in str(fit) and 'class_weight="balanced"' in str(fit)
    assert_array_equal(fit.zones, np.where(y > 0, 4, 2))
    assert spearmanr(fit.decision_function(queries), queries @ compute_smoothed_direction(X, y))[0] > 0.9999
    assert not solve(X, y, solver=solver, class_weight="balanced").degenerate


@pytest.mark.extended
def test_ties_are_broken_for_precomputed_dask_and_loaded_models(tmp_path):
    da = pytest.importorskip("dask.array")
    X, y = make_imbalanced_data(800)
    expected = X @ compute_smoothed_direction(X, y)
    assert spearmanr(solve(X @ X.T, y, kernel="precomputed").scores, expected)[0] > 0.9999
    svmsolve.save(solve(X, y), tmp_path / "model")
    loaded = svmsolve.load(tmp_path / "model")
    assert "degenerate" in str(loaded)
    assert spearmanr(loaded.decision_function(X), expected)[0] > 0.9999
    X, y = make_imbalanced_data(30_000)
    dask_fit = solve(da.from_array(X, chunks=(10_000, 4)), y)
    assert dask_fit.certified and dask_fit.degenerate
    assert spearmanr(dask_fit.decision_function(X), X @ compute_smoothed_direction(X, y))[0] > 0.95


@pytest.mark.parametrize("C", [0.1, 1])
def test_refit_model_auc_matches_cross_validation_score(data_directory, C):
    frame = pd.read_csv(data_directory / "csv" / "bank.csv", sep=";")
    y = frame.pop("y") == "yes"
    X = np.column_stack(
        [scale(frame.select_dtypes("number")), pd.get_dummies(frame.select_dtypes(exclude="number"))]
    )
    search = svmsolve.SVCCV(Cs=[C], kernel="linear", scoring="roc_auc").fit(X, y)
    assert search.solutions_[0].degenerate
    assert search.best_score_ > 0.87
    assert roc_auc_score(y, search.decision_function(X)) == pytest.approx(0.9, abs=0.005)


@pytest.mark.filterwarnings("ignore::svmsolve.errors.ConvergenceWarning")
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("use_estimator", [False, True])
@pytest.mark.extended
def test_dual_is_valid_lower_bound_with_large_kernel_values(seed, use_estimator):
    """The dual objective of the returned α is recomputed in rational arithmetic."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(20, 2))
    y = X[:, 0] + rng.normal(size=20) > 0
    X += 10 ** rng.uniform(2.5, 4)
    options = {"C": 10 ** rng.uniform(-4, 0), "kernel": "poly", "degree": 2, "gamma": 1.0}
    fit = SVC(**options).fit(X, y).solutions_[0] if use_estimator else solve(X, y, **options)
    to_fractions = np.vectorize(Fraction)
    X_exact, beta = to_fractions(X), to_fractions(fit.beta)
    assert fit.dual <= abs(beta).sum() - beta @ (X_exact @ X_exact.T) ** 2 @ beta / 2


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.extended
def test_nu_svr_converges_where_tube_just_contains_all_rows(seed):
    """With two distinct targets, Σ|β| jumps from far above its required value to 0 at a single ε."""
    X, y = make_two_blobs(200, 1, distance=0.3, seed=seed)
    fit = solve(X, y, task="regression", nu=0.4, C=0.1, kernel="rbf", gamma=0.1, solver="newton")
    assert verify_solution(fit, X, y) <= fit.tol


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the objectives overflow
@pytest.mark.parametrize("options", [{"C": 1.7e308}, {"C": 1e300, "nu": 0.5, "kernel": "rbf"}])
def test_c_near_float64_max_stalls_with_warning(options):
    X, y = load_diabetes(return_X_y=True)
    with pytest.warns(ConvergenceWarning):
        fit = solve(20 * X[:120], y[:120], task="regression", **options)
    assert fit.status == "stalled"
    assert not fit.certified


def test_nu_svr_rejects_c_whose_sum_overflows():
    with pytest.raises(svmsolve.InputError, match="too large for float64"):
        solve([[0.0], [1], [2]], [0, 2, 1], task="regression", nu=0.5, C=1e308)


@pytest.mark.parametrize("storage", [np.asarray, sp.csr_matrix])
@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize("value", [1e7, 1e9, 1e20])
def test_zero_weight_outlier_does_not_change_solution(storage, kernel, value):
    X, y = make_two_blobs(400, 5)
    X[0, 0] = value
    fit = solve(storage(X), y, kernel=kernel, sample_weight=np.arange(400) > 0)
    assert fit.primal == pytest.approx(solve(X[1:], y[1:], kernel=kernel).primal, rel=fit.tol)


@pytest.mark.parametrize("row_index", [0, 1])
def test_single_sentinel_value_converges(row_index):
    X, y = make_two_blobs(20_000, 5)
    X[row_index, 0] = 99_999_999
    assert verify_solution(solve(X, y), X, y) <= 1e-6


def test_kernel_certificate_is_valid_for_any_centering_offset():
    X, y = make_two_blobs(300, 5)
    X[::3, 0] = 1e20
    assert verify_solution(solve(X, y, kernel="rbf", gamma=0.2), X, y) <= 1e-4


@pytest.mark.parametrize("Cs", [np.logspace(-10, 2, 25), [1e-14, 1]])
def test_path_from_tiny_c_does_not_accumulate_rounding_error(Cs):
    X, y = make_two_blobs(400, 5)
    for fit in svmsolve.path(X, y, Cs, kernel="rbf", gamma=0.2):
        assert verify_solution(fit, X, y) <= 1e-4


@pytest.mark.parametrize("loss", ["hinge", "smooth_hinge", "squared_hinge"])
def test_intercept_converges_if_large_scale_column_separates_classes(loss):
    X = np.array([[0, 0, 0], [-1e4, 0, 0], [1e4, 0, 2], [0, -1, 1], [-1e4, 1, -1]])
    y = [0, 1, 0, 0, 1]
    assert verify_solution(solve(X, y, C=100, loss=loss), X, y) <= 1e-6
