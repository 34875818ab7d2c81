"""The L1 and elastic-net penalties, against a linear program, scikit-learn and an analytic solution."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from reference import verify_solution
from samples import make_1d_data
from scipy.optimize import linprog
from sklearn import svm
from sklearn.linear_model import ElasticNet

from svmsolve import InputError, UnsupportedError, compare, formulate, leave_one_out, path, solve

SOLVERS = ["auto", "primal", "dual", "smooth", "newton"]
parametrize_solver = pytest.mark.parametrize("solver", SOLVERS)


def make_sparse_signal_data(n=70, d=12, seed=0):
    """Return X, and a noisy target that depends on only its first three columns."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d))
    return X, X[:, :3] @ [2, -1, 0.5] + 0.7 * rng.normal(size=n)


def solve_l1_lp(X, signs, required_margins, C):
    """Minimize ‖w‖₁ + C Σξ subject to signs·(Xw + b) ≥ required_margins − ξ. Return the optimum and w."""
    n, d = X.shape
    A = signs[:, None] * np.hstack([X, -X, np.ones((n, 1))])
    bounds = [(0, None)] * (2 * d) + [(None, None)] + [(0, None)] * n
    cost = np.concatenate([np.ones(2 * d), [0], np.full(n, C)])
    result = linprog(cost, -np.hstack([A, np.eye(n)]), -required_margins, bounds=bounds)
    return result.fun, result.x[:d] - result.x[d : 2 * d]


@parametrize_solver
def test_l1_selects_larger_of_two_collinear_features(solver):
    """A margin of 1 at x = ±1 needs ‖w‖₁ = 1 with the first column, and 1/2 with the doubled column."""
    x, y = make_1d_data([-1, -3], [1, 3])
    fit = solve(np.hstack([x, 2 * x]), y, penalty="l1", solver=solver)
    assert fit.w[0] == 0
    assert_allclose([fit.w[1], fit.b, fit.primal], [0.5, 0, 0.5], atol=1e-12)
    assert_allclose(fit.alpha, [0.25, 0, 0.25, 0], atol=1e-12)
    assert fit.zones.tolist() == [2, 1, 2, 1]


@parametrize_solver
@pytest.mark.parametrize("task", ["classification", "regression"])
@pytest.mark.parametrize(("n", "d", "C"), [(70, 12, 0.1), (70, 12, 10), (25, 200, 1)])
@pytest.mark.parametrize("scaled", [True, False])
@pytest.mark.sampled(11)
def test_l1_optimum_matches_linear_program(solver, task, n, d, C, scaled):
    X, targets = make_sparse_signal_data(n, d)
    if not scaled:
        X = (X + 3) * 10 ** np.random.default_rng(1).uniform(-2, 4, d)
    if task == "regression":
        y = 20 * targets
        signs = np.repeat([1.0, -1.0], n)
        optimum, w = solve_l1_lp(np.vstack([X, X]), signs, signs * np.tile(y, 2) - 0.1, C)
    else:
        y = np.sign(targets)
        optimum, w = solve_l1_lp(X, y, np.ones(n), C)
    fit = solve(X, y, C, task=task, penalty="l1", solver=solver)
    assert verify_solution(fit, X, y) <= fit.tol
    assert fit.primal == pytest.approx(optimum, rel=1e-6)
    assert fit.exact or not scaled
    assert_array_equal(fit.w != 0, w != 0)


@parametrize_solver
@pytest.mark.parametrize("penalty", ["l1", "elasticnet"])
@pytest.mark.parametrize("task", ["classification", "regression"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"loss": "squared_hinge"},
        {"loss": "smooth_hinge"},
        {"loss": "smooth_hinge", "power": 3},
        {"fit_intercept": False},
    ],
    ids=str,
)
@pytest.mark.sampled(22)
def test_each_loss_is_certified_with_same_sparsity_pattern(solver, penalty, task, options):
    X, targets = make_sparse_signal_data()
    y = targets if task == "regression" else targets > 0
    weights = np.random.default_rng(2).integers(0, 3, len(y))
    options = options | {"task": task, "penalty": penalty, "C": 0.07, "sample_weight": weights}
    fit = solve(sp.csr_matrix(X), y, solver=solver, **options)
    assert verify_solution(fit, X, y, weights) <= fit.tol
    assert 0 < np.count_nonzero(fit.w) < X.shape[1]
    assert_array_equal(fit.w != 0, solve(X, y, **options).w != 0)


def test_l1_squared_hinge_matches_liblinear():
    X, targets = make_sparse_signal_data()
    reference = svm.LinearSVC(penalty="l1", C=0.1, fit_intercept=False, tol=1e-10, max_iter=10**6).fit(
        X, targets > 0
    )
    fit = solve(X, targets > 0, 0.1, penalty="l1", loss="squared_hinge", fit_intercept=False)
    assert_allclose(fit.w, reference.coef_[0], atol=1e-6)


def test_squared_loss_with_zero_epsilon_matches_sklearn_elastic_net():
    X, targets = make_sparse_signal_data()
    reference = ElasticNet(alpha=1 / (2 * len(targets) * 0.02), l1_ratio=0.7, tol=1e-12).fit(X, 30 * targets)
    options = {"task": "regression", "epsilon": 0, "loss": "squared_epsilon_insensitive"}
    fit = solve(X, 30 * targets, 0.02, penalty="elasticnet", l1_ratio=0.7, **options)
    assert_allclose([*fit.w, fit.b], [*reference.coef_, reference.intercept_], atol=1e-4)


def test_l1_ratio_endpoints_match_l2_and_l1():
    X, targets = make_sparse_signal_data()
    for ratio, penalty in (0, "l2"), (1, "l1"):
        elastic_net = solve(X, targets > 0, penalty="elasticnet", l1_ratio=ratio)
        assert_allclose(elastic_net.w, solve(X, targets > 0, penalty=penalty).w)


@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
@pytest.mark.extended
def test_l1_converges_on_wide_sparse_input(loss):
    rng = np.random.default_rng(0)
    X = sp.random(1500, 6000, 0.004, "csr", random_state=0)
    y = X @ (rng.normal(size=6000) * (rng.random(6000) < 0.1)) > 0
    fit = solve(X, y, 0.6, penalty="l1", loss=loss)
    assert verify_solution(fit, X, y) <= fit.tol
    assert 0 < np.count_nonzero(fit.w) < 1500


@pytest.mark.parametrize("penalty", ["l1", "elasticnet"])
@pytest.mark.parametrize("task", ["classification", "regression"])
@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
def test_path_starts_at_first_nonzero_coefficient(penalty, task, loss):
    X, targets = make_sparse_signal_data()
    y = 9 * targets if task == "regression" else targets > 1
    options = {"task": task, "penalty": penalty, "loss": loss}
    fits = path(X + 5, y, **options)
    assert all(fit.certified for fit in fits)
    assert not fits[0].w.any()
    assert solve(X + 5, y, 1.001 * fits[0].C, tol=1e-9, **options).w.any()
    assert fits.to_frame().weights.iloc[-1] > 3
    assert fits[12].primal == pytest.approx(solve(X + 5, y, fits[12].C, **options).primal, rel=1e-6)


def test_path_rejects_data_with_zero_w_at_every_c():
    rng = np.random.default_rng(1)
    X = rng.normal(size=(120, 8))
    y = X[:, 0] + rng.normal(size=120) > 1.5
    assert_allclose(solve_l1_lp(X, 2.0 * y - 1, np.ones(120), 1e6)[1], 0, atol=1e-12)
    with pytest.raises(InputError, match=r"w = 0 at every C.*balanced"):
        path(X, y, penalty="l1")


@pytest.mark.parametrize("seed", range(4))
def test_warm_start_from_much_larger_c_is_certified(seed):
    X, targets = make_sparse_signal_data(100, 5, seed)
    fit = solve(
        X, targets > 0, 1e-4, penalty="l1", solver="newton", warm_start=solve(X, targets > 0, penalty="l1")
    )
    assert fit.certified
    assert not fit.w.any()


def test_elastic_net_converges_with_extreme_sample_weight():
    X, y, weights = [[-0.5, 1], [-0.9, 0.5], [1.6, 0]], [1, -1, -1], [1, 1e6, 1]
    fit = solve(X, y, 0.01, penalty="elasticnet", l1_ratio=0.01, sample_weight=weights)
    assert verify_solution(fit, X, y, weights) <= fit.tol


def test_first_c_of_path_matches_sklearn_l1_min_c():
    X, targets = make_sparse_signal_data()
    first = path(X, targets > 0, penalty="l1", loss="squared_hinge", fit_intercept=False)[0]
    assert pytest.approx(svm.l1_min_c(X, targets > 0, fit_intercept=False), rel=2e-4) == first.C


@pytest.mark.parametrize("penalty", ["l1", "elasticnet"])
def test_compare_and_formulate_support_penalty(penalty):
    X, targets = make_sparse_signal_data()
    comparison = compare(X, targets > 0, 0.2, penalty=penalty)
    assert list(comparison.solutions) == SOLVERS[1:]
    assert comparison.agree
    fit = comparison.solutions["newton"]
    assert f"{np.count_nonzero(fit.w)} of 12 in use" in repr(fit)
    for form in "primal", "dual":
        value = formulate(X, targets > 0, 0.2, form=form, penalty=penalty).problem.solve("CLARABEL")
        assert value == pytest.approx(fit.primal, rel=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"penalty": "l0"}, "penalty must be one of"),
        ({"penalty": "l1", "kernel": "rbf"}, "needs kernel='linear'"),
        ({"penalty": "l1", "nu": 0.5}, "penalty='l2' only"),
        ({"penalty": "l1", "C": np.inf}, "finite C"),
        ({"penalty": "l1", "solver": "smo"}, "does not support a penalty other than 'l2'; use solver="),
        ({"l1_ratio": 0.3}, "applies to penalty='elasticnet' only"),
        ({"penalty": "elasticnet", "l1_ratio": 2}, "from 0 to 1"),
    ],
    ids=str,
)
def test_invalid_penalty_options_are_rejected(options, message):
    X, targets = make_sparse_signal_data()
    with pytest.raises(InputError, match=message):
        solve(X, targets > 0, **options)


def test_l1_is_rejected_by_leave_one_out_and_constant_feature_path():
    X, targets = make_sparse_signal_data()
    with pytest.raises(UnsupportedError, match="penalty='l2' only"):
        leave_one_out(X, targets > 0, penalty="l1")
    with pytest.raises(InputError, match="w = 0 at every C"):
        path(np.ones((70, 2)), targets > 0, penalty="l1")
