"""Each compiled solver in isolation, on standard and ν problems, against the reference and the QP."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from reference import verify_solution
from sklearn import svm
from sklearn.datasets import load_breast_cancer, make_blobs

import svmsolve
from svmsolve import SVC, SVCCV, SVR, LinearSVC, NuSVC, NuSVR
from svmsolve.solvers.smooth_hinge import compiled, linear
from svmsolve.tasks import planner, stages


@pytest.fixture(params=["smo", "newton"])
def batch_solver(request, monkeypatch):
    """Restricts a linear batch to one solver."""
    if request.param == "newton":
        monkeypatch.setattr(planner, "SMO_BUDGET", 0)
    else:
        monkeypatch.setattr(planner, "SMO_BUDGET", 1e5)
        monkeypatch.setattr(planner, "NEWTON_BUDGET", 0)
        monkeypatch.setattr(planner, "MAX_SMO_ROWS_PER_COLUMN", np.inf)
    return request.param


def make_binary_data(seed=0, n=150, d=6):
    rng = np.random.default_rng(seed)
    y = np.arange(n) % 2
    return rng.normal(size=(n, d)) + 2 * y[:, None] / np.sqrt(d), y


def make_linear_targets(seed=0, n=120, d=4):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d))
    return X, 50 + X @ rng.normal(size=d) + rng.normal(size=n)


MODELS = {
    "SVC": (SVC, make_binary_data, {"C": 2.0}, {}),
    "SVR": (SVR, make_linear_targets, {"C": 2.0, "epsilon": 0.3}, {"task": "regression"}),
    "NuSVC": (NuSVC, make_binary_data, {"nu": 0.6}, {}),
    "NuSVR": (NuSVR, make_linear_targets, {"nu": 0.4, "C": 2.0}, {"task": "regression"}),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.sampled(10)
def test_each_solver_matches_the_linear_qp(name, seed, batch_solver, driver_problems):
    estimator_class, make_data, options, task_options = MODELS[name]
    X, y = make_data(seed)
    weights = np.random.default_rng(seed).choice([0, 1, 1, 3], len(y)) if seed % 2 else None
    actual = estimator_class(kernel="linear", **options).fit(X, y, weights).solutions_[0]
    assert driver_problems == []
    assert (actual.solver, actual.exact) == (batch_solver, True)
    assert verify_solution(actual, X, y, weights) < 1e-9
    expected = svmsolve.solve(X, y, solver="primal", sample_weight=weights, **options, **task_options)
    assert_allclose(actual.scores, expected.scores, atol=1e-7)
    assert_array_equal(actual.zones, expected.zones)


@pytest.mark.parametrize("name", ["NuSVC", "NuSVR"])
@pytest.mark.parametrize("d", [4, 200], ids=["on demand", "stored"])
def test_kernel_nu_model_matches_libsvm(name, d, driver_problems):
    estimator_class, make_data, options, _ = MODELS[name]
    X, y = make_data(d=d)
    actual = estimator_class(**options).fit(X, y)
    assert driver_problems == []
    expected = getattr(svm, name)(tol=1e-10, **options).fit(X, y)
    assert_allclose(actual.dual_coef_, expected.dual_coef_, atol=1e-5)
    assert_allclose(actual.intercept_, expected.intercept_, atol=1e-5)


def test_multiclass_nu_svc_matches_libsvm_on_wide_sparse_rows(driver_problems):
    X = sp.random(60, 50_000, density=0.002, format="csr", random_state=0)
    y = np.arange(60) % 6
    actual = NuSVC(kernel="linear", decision_function_shape="ovo").fit(X, y)
    assert driver_problems == []
    expected = svm.NuSVC(kernel="linear", decision_function_shape="ovo", tol=1e-10).fit(X, y)
    assert_allclose(actual.decision_function(X), expected.decision_function(X), atol=1e-5)


def test_one_class_matches_libsvm_at_small_nu(driver_problems):
    X, _ = make_binary_data(n=1500)
    actual = svmsolve.OneClassSVM(nu=0.02).fit(X)
    assert driver_problems == []
    expected = svm.OneClassSVM(nu=0.02, tol=1e-10).fit(X)
    assert_allclose(actual.decision_function(X), expected.decision_function(X), atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*leaves no margin")
@pytest.mark.parametrize("seed", range(120))
@pytest.mark.sampled(45)
def test_nu_gaps_match_reference_on_random_problems(seed):
    rng = np.random.default_rng(seed)
    n = rng.choice([12, 90, 300])
    class_count = rng.choice([2, 3])
    X, y = make_blobs(n, rng.choice([2, 8, 120]), centers=class_count, center_box=(-4, 4), random_state=seed)
    X = X * rng.choice([0.01, 1, 1, 100]) + rng.choice([0, 0, 100])
    if rng.random() < 0.3:
        repeated = np.append(np.arange(n // 2), rng.integers(n // 2, size=n // 2))
        X, y = X[repeated], y[repeated]
    X = rng.choice([np.array, sp.csr_matrix, np.float32])(X)
    weights = rng.uniform(0.8, 1.2, n) if rng.random() < 0.3 else None
    kernel = str(rng.choice(["linear", "rbf"]))
    if seed % 2:
        targets = np.round(y + rng.normal(size=n), rng.choice([0, 9]))
        model = NuSVR(nu=rng.uniform(0.05, 1), C=10.0 ** rng.integers(-2, 2), kernel=kernel)
        fit = model.fit(X, targets, weights).solutions_[0]
        assert verify_solution(fit, X, targets, weights) <= fit.tol
        return
    model = NuSVC(nu=0.45 if n == 12 else 0.7, kernel=kernel)
    try:
        model.fit(X, y, weights)
    except svmsolve.InputError as error:
        with pytest.raises(type(error)):
            model.set_params(solver="dual").fit(X, y, weights)
        return
    for fit, rows in zip(model.solutions_, model.solution_rows_, strict=True):
        assert verify_solution(fit, X[rows], y[rows], None if weights is None else weights[rows]) <= fit.tol


@pytest.mark.parametrize("model", [SVC(kernel="linear"), NuSVC(kernel="linear")], ids=["C", "nu"])
def test_batched_newton_certifies_unscaled_columns(model):
    X, y = load_breast_cancer(return_X_y=True)
    fit = model.fit(X, y).solutions_[0]
    batch_record = fit.history[0]
    assert batch_record.solver == "newton"
    assert batch_record.gap <= 1e-6
    assert verify_solution(fit, X, y) <= fit.tol


def test_path_falls_back_from_smo_to_batched_newton(driver_problems, monkeypatch):
    X, y = make_binary_data()
    options = {"kernel": "linear", "Cs": [1e-3, 0.1, 10, 1e3], "cv": 3}
    actual = SVCCV(**options).fit(X, y)
    leave_one_out_result = svmsolve.leave_one_out(X, y, C=100)
    assert driver_problems == []
    assert actual.solutions_[0].gap <= 1e-6
    monkeypatch.setattr(compiled, "MAX_COLUMNS", 0)
    without_newton = SVCCV(**options).fit(X, y)
    assert driver_problems != []
    assert_allclose(actual.cv_results_["mean_test_score"], without_newton.cv_results_["mean_test_score"])
    assert_allclose(leave_one_out_result.scores, svmsolve.leave_one_out(X, y, C=100).scores, atol=1e-6)


@pytest.mark.parametrize("name", ["SVC", "SVR"])
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("to_matrix", [np.array, sp.csr_matrix])
def test_compiled_and_python_newton_iterations_agree(name, fit_intercept, to_matrix, monkeypatch):
    _, make_data, options, task_options = MODELS[name]
    X, y = make_data()
    options = options | task_options | {"fit_intercept": fit_intercept, "solver": "newton"}
    with monkeypatch.context() as patch:
        patch.delattr(linear, "solve_subproblem")
        compiled_fit = svmsolve.solve(to_matrix(X), y, **options)
    monkeypatch.setattr(compiled, "run_newton", lambda *arguments: compiled.FAILED)
    assert compiled_fit.exact
    assert_allclose(compiled_fit.scores, svmsolve.solve(to_matrix(X), y, **options).scores, atol=1e-9)


@pytest.mark.parametrize("model", [SVC(), SVC(C=100), SVR(C=100), NuSVR(C=100)], ids=repr)
def test_linear_fit_on_unscaled_columns_is_exact(model):
    X, y = load_breast_cancer(return_X_y=True)
    solution = model.set_params(kernel="linear").fit(X, y).solutions_[0]
    assert solution.exact
    assert verify_solution(solution, X, y) < 1e-8


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.sampled(5)
def test_smooth_newton_matches_the_primal_qp_without_the_driver(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    n = rng.integers(9, 120)
    d = rng.integers(1, 30)
    y = np.arange(n) % 3
    X = (rng.normal(size=(n, d)) + rng.uniform(0, 3) * y[:, None]) * 10 ** rng.uniform(-2, 2, d)
    weights = np.where(np.arange(n) < 3, 1, rng.integers(0, 4, n))
    options = {
        "C": 10 ** rng.uniform(-3, 1),
        "loss": ["squared_hinge", "smooth_hinge"][seed % 2],
        "fit_intercept": seed % 3 > 0,
    }
    expected = [
        svmsolve.solve(X, y == label, solver="primal", sample_weight=weights, **options) for label in range(3)
    ]
    monkeypatch.delattr(stages, "solve_path")
    model = LinearSVC(**options).fit(sp.csr_matrix(X) if seed % 4 == 0 else X, y, weights)
    for fit, optimum in zip(model.solutions_, expected, strict=True):
        assert fit.solver == "newton"
        assert fit.primal == pytest.approx(optimum.primal, rel=2e-6)
        assert fit.dual <= optimum.primal * (1 + 1e-12)
        assert_allclose(fit.scores, X @ fit.w + fit.b, atol=1e-9)
