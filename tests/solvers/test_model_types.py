"""Regression, one-class and ν models, against analytic solutions, scikit-learn and theoretical results."""

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from reference import verify_solution
from samples import ALL_SOLVERS, SOLVER_KERNEL_PAIRS, make_1d_data, make_regression_data, make_two_blobs
from sklearn import svm
from sklearn.datasets import load_breast_cancer
from sklearn.metrics.pairwise import rbf_kernel

from svmsolve import NotSeparableError, OneClassSVM, OneClassZone, TubeZone, compare, formulate, path, solve
from svmsolve.problem.spec import ProblemOptions
from svmsolve.solvers.protocol import Settings
from svmsolve.tasks.datasets import create_dataset

parametrize_solver_and_kernel = pytest.mark.parametrize(("solver", "kernel"), SOLVER_KERNEL_PAIRS)
parametrize_solver = pytest.mark.parametrize("solver", ALL_SOLVERS)

MODELS = {
    "SVR": ({"task": "regression", "C": 2.0, "epsilon": 0.2}, svm.SVR(C=2, epsilon=0.2)),
    "SVR with zero epsilon": ({"task": "regression", "epsilon": 0.0}, svm.SVR(epsilon=0)),
    "nu-SVR": ({"task": "regression", "C": 2.0, "nu": 0.35}, svm.NuSVR(C=2, nu=0.35)),
    "nu-SVR with zero epsilon": ({"task": "regression", "nu": 1.0}, svm.NuSVR(nu=1)),
    "one class": ({"task": "one_class", "nu": 0.25}, svm.OneClassSVM(nu=0.25)),
    "nu-SVC": ({"nu": 0.61}, svm.NuSVC(nu=0.61)),
}
parametrize_model = pytest.mark.parametrize("model", MODELS)


def make_data(model, n=90, seed=0):
    X, y = make_regression_data(n, seed=seed)
    return X, y > np.median(y) if model == "nu-SVC" else y


@parametrize_solver
def test_svr_matches_analytic_solution(solver):
    """The flattest line within 1 of (0, 0) and (4, 6) is x + 1. Then w = 4β gives β = 1/4."""
    X = np.array([[0.0], [2], [4]])
    fit = solve(X, [0, 3, 6], task="regression", epsilon=1, solver=solver)
    assert_allclose([*fit.w, fit.b, fit.primal], [1, 1, 0.5])
    assert_allclose(fit.beta, [-0.25, 0, 0.25], atol=1e-12)
    assert fit.zones.tolist() == [TubeZone.ON_EDGE, TubeZone.IN_TUBE, TubeZone.ON_EDGE]

    small_c_fit = solve(X, [0, 3, 6], C=0.125, task="regression", epsilon=1, solver=solver)
    assert_allclose([*small_c_fit.w, small_c_fit.b, small_c_fit.primal], [0.5, 2, 0.375])
    assert_allclose(small_c_fit.slack, [1, 0, 1])
    assert small_c_fit.zones.tolist() == [TubeZone.BELOW, TubeZone.IN_TUBE, TubeZone.ABOVE]


@parametrize_solver
def test_one_class_matches_analytic_solution(solver):
    """Σα = 1.5 is allocated to the rows nearest the origin, so w = 1 + 2/2, and the boundary is at x = 2."""
    fit = solve([[1.0], [2], [5]], task="one_class", nu=0.5, solver=solver)
    assert_allclose([*fit.w, fit.rho, fit.primal], [2, 4, -2])
    assert_allclose(fit.alpha, [1, 0.5, 0], atol=1e-12)
    assert fit.zones.tolist() == [OneClassZone.OUTLIER, OneClassZone.ON_BOUNDARY, OneClassZone.INLIER]
    assert fit.predict([[1.9], [2], [2.1]]).tolist() == [-1, 1, 1]


@parametrize_solver
def test_nu_svc_matches_analytic_solution(solver):
    """Each class has Σα = 1.5, so w = 2 (1 + 3/2) = 5, and the margin is at x = ±3, where ρ = 15."""
    fit = solve(*make_1d_data([-1, -3, -7], [1, 3, 7]), nu=0.5, solver=solver)
    assert_allclose([*fit.w, fit.b, fit.rho, fit.C, fit.primal], [1 / 3, 0, 15, 1 / 15, -12.5], atol=1e-12)
    assert fit.zones.tolist() == [3, 2, 1, 3, 2, 1]


@parametrize_model
@parametrize_solver_and_kernel
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.sampled(21)
def test_solver_matches_sklearn_and_default_zones(model, solver, kernel, weighted):
    X, y = make_data(model)
    options, reference = MODELS[model]
    weights = np.random.default_rng(1).uniform(0.5, 2, len(X)) if weighted else None
    X_input = sp.csr_matrix(X) if weighted else X
    fit = solve(X_input, y, kernel=kernel, gamma=0.3, solver=solver, sample_weight=weights, **options)
    reference.set_params(kernel=kernel, gamma=0.3, tol=1e-9).fit(X, y, sample_weight=weights)
    expected = getattr(reference, "decision_function", reference.predict)(X)
    assert fit.exact
    assert verify_solution(fit, X, y, weights) < 1e-9
    assert_allclose(fit.decision_function(X), expected, atol=1e-4 * abs(expected).max())
    assert_array_equal(
        fit.zones, solve(X, y, kernel=kernel, gamma=0.3, sample_weight=weights, **options).zones
    )


@parametrize_model
@pytest.mark.parametrize("kernel", ["poly", "laplacian", "precomputed", rbf_kernel, "sigmoid"])
def test_model_converges_with_each_kernel(model, kernel):
    X, y = make_data(model)
    X = rbf_kernel(X) if kernel == "precomputed" else X
    fit = solve(X, y, kernel=kernel, gamma=0.02, **MODELS[model][0])
    assert verify_solution(fit, X, y) <= fit.tol
    assert fit.certified == (kernel != "sigmoid")
    assert_allclose(fit.decision_function(X), fit.scores, atol=1e-9)


@pytest.mark.parametrize("model", ["SVR", "nu-SVR", "one class", "nu-SVC"])
@pytest.mark.parametrize(
    ("solver", "kernel"), [("smo", "rbf"), ("newton", "linear"), ("coordinate", "linear")]
)
@pytest.mark.sampled(1)
def test_solver_converges_in_isolation_on_many_rows(model, solver, kernel):
    X, y = make_data(model, 4500)
    options = ProblemOptions(kernel=kernel, **MODELS[model][0])
    data = create_dataset(X, y, None, None, options)
    fit = data.create_task(data.create_form(options)).solve(
        Settings(1e-4, solver, should_polish=False, allows_fallback=False)
    )
    assert {record.solver for record in fit.history} == {solver}
    assert verify_solution(fit, X, y) <= 1e-4


@parametrize_solver_and_kernel
@pytest.mark.parametrize("target_scale", [1, 40])
@pytest.mark.parametrize(
    "options",
    [
        {"loss": "squared_epsilon_insensitive"},
        {"loss": "smooth_epsilon_insensitive"},
        {"fit_intercept": False},
    ],
    ids=str,
)
def test_svr_variants_converge(solver, kernel, target_scale, options):
    X, y = make_regression_data()
    fit = solve(X, target_scale * y, task="regression", kernel=kernel, solver=solver, **options)
    assert verify_solution(fit, X, target_scale * y) <= fit.tol


@pytest.mark.parametrize("solver", ["primal", "dual", "smooth", "newton"])
@pytest.mark.parametrize("power", [0.5, 3])
def test_smooth_epsilon_insensitive_loss_supports_power(solver, power):
    X, y = make_regression_data()
    fit = solve(X, 4 * y, task="regression", loss="smooth_epsilon_insensitive", power=power, solver=solver)
    assert verify_solution(fit, X, 4 * y) <= fit.tol


def test_squared_loss_with_zero_epsilon_matches_ridge():
    X, y = make_regression_data()
    X_centered = X - X.mean(axis=0)
    w = np.linalg.solve(X_centered.T @ X_centered + np.eye(3) / (2 * 5), X_centered.T @ y)
    fit = solve(X, y, C=5, task="regression", epsilon=0, loss="squared_epsilon_insensitive")
    assert_allclose(fit.w, w, rtol=1e-6)


@settings(max_examples=40)
@given(
    st.sampled_from(["nu-SVR", "one class", "nu-SVC"]),
    st.sampled_from(["linear", "rbf"]),
    st.floats(0.45, 0.99),
    st.integers(0, 1000),
)
def test_nu_bounds_error_fraction_and_support_fraction(model, kernel, nu, seed):
    X, y = make_data(model, 60, seed)
    nu = nu if model == "nu-SVC" else 2 * (nu - 0.44) / 1.1
    fit = solve(X, y, kernel=kernel, **MODELS[model][0] | {"nu": nu})
    assert np.mean(fit.zones >= 3) <= nu + 1e-12
    assert fit.n_support / len(X) >= nu - 1e-12 or fit.epsilon == 0


def test_outlier_fraction_is_at_most_nu_with_duplicate_rows():
    X = make_regression_data(6000)[0].round()
    fit = solve(X, task="one_class", nu=0.1, kernel="rbf")
    assert 0 < np.mean(fit.predict(X) == -1) <= 0.1


@pytest.mark.parametrize("gamma", [1, 30, 1000])
def test_estimator_predicts_boundary_rows_as_inliers(gamma):
    X = make_regression_data(600, d=8)[0]
    assert np.mean(OneClassSVM(gamma=gamma, nu=0.05).fit(X).predict(X) == -1) <= 0.05


@pytest.mark.parametrize("n", [1, 20, 300])
def test_linear_one_class_converges_on_unscaled_uncentered_columns(n):
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(n, 50)) * 10.0 ** rng.integers(-3, 4, 50)
    assert verify_solution(solve(X, task="one_class"), X, None) <= 1e-6


@parametrize_solver
@pytest.mark.parametrize("nu", [0.5, 1])
def test_one_class_on_zero_matrix_is_degenerate(solver, nu):
    fit = solve(np.zeros((5, 2)), task="one_class", nu=nu, solver=solver)
    assert fit.certified
    assert fit.degenerate


def test_no_margin_error_names_sigmoid_kernel():
    with pytest.raises(NotSeparableError, match="sigmoid kernel leaves these classes no margin"):
        solve(*load_breast_cancer(return_X_y=True), kernel="sigmoid", nu=0.3)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_nu_model_matches_equivalent_c_or_epsilon_model(kernel):
    X, y = make_regression_data()
    nu_svr = solve(X, y, C=3, task="regression", nu=0.4, kernel=kernel)
    assert_allclose(
        solve(X, y, C=3, task="regression", epsilon=nu_svr.epsilon, kernel=kernel).scores, nu_svr.scores
    )
    X, y = make_two_blobs()
    nu_svc = solve(X, y, nu=0.65, kernel=kernel)
    assert_allclose(solve(X, y, C=nu_svc.C, kernel=kernel).scores, nu_svc.scores, atol=1e-8)


@pytest.mark.parametrize("model", ["SVR", "nu-SVR"])
@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize("shift", [-3.7, 1e6])
def test_target_shift_changes_only_intercept(model, kernel, shift):
    X, y = make_regression_data()
    fit, shifted = (solve(X, targets, kernel=kernel, **MODELS[model][0]) for targets in (y, y + shift))
    assert_allclose(shifted.beta, fit.beta, atol=1e-6)
    assert shifted.b - fit.b == pytest.approx(shift, abs=1e-7)
    assert_array_equal(shifted.zones, fit.zones)


@pytest.mark.parametrize("target_scale", [1e-9, 1e12])
def test_solution_is_equivariant_to_target_scale(target_scale):
    X, y = make_regression_data()
    fit = solve(X, y, task="regression", kernel="rbf")
    scaled = solve(
        X, target_scale * y, C=target_scale, epsilon=0.1 * target_scale, task="regression", kernel="rbf"
    )
    assert_allclose(scaled.scores / target_scale, fit.scores, atol=1e-9)
    assert_array_equal(scaled.zones, fit.zones)


@parametrize_solver_and_kernel
@pytest.mark.parametrize("options", [{"epsilon": 0.1}, {"epsilon": 0}, {"nu": 0.5}], ids=str)
def test_constant_target_gives_constant_model(solver, kernel, options):
    X, _ = make_regression_data()
    fit = solve(X, np.full(len(X), 7.3), task="regression", kernel=kernel, solver=solver, **options)
    assert (fit.primal, fit.gap, fit.n_support, fit.exact) == (0, 0, 0, True)
    assert_allclose(fit.predict(X + 5), 7.3, rtol=1e-15)


@parametrize_solver_and_kernel
@pytest.mark.parametrize(
    ("min_target", "max_target", "epsilon"), [(0, 1, 50), (0, 1, 0.5), (0.1, 0.7, 0.3), (10.1, 10.3, 0.1)]
)
def test_tube_containing_all_rows_predicts_midrange(solver, kernel, min_target, max_target, epsilon):
    X, y = make_regression_data()
    y = np.where(y > 2, max_target, min_target)
    fit = solve(X, y, task="regression", epsilon=epsilon, kernel=kernel, solver=solver)
    assert (fit.gap, fit.n_support) == (0, 0)
    assert_allclose(fit.predict(X), (min_target + max_target) / 2)


def test_smo_does_not_stall_on_duplicate_rows():
    """In float32, rounding of ε gives a pair of duplicate rows a nonzero gradient with zero curvature."""
    X, y = make_regression_data(1500)
    X, y = np.tile(X, (2, 1)), np.tile(y, 2)
    options = ProblemOptions(task="regression", kernel="rbf", gamma=3, epsilon=0.7)
    data = create_dataset(X, y, None, None, options)
    fit = data.create_task(data.create_form(options)).solve(
        Settings(1e-6, "smo", should_polish=False, allows_fallback=False)
    )
    assert verify_solution(fit, X, y) <= 1e-6


@parametrize_model
@parametrize_solver_and_kernel
@pytest.mark.sampled(32)
def test_row_repetition_equals_integer_weight(model, solver, kernel):
    X, y = make_data(model, 40)
    counts = np.random.default_rng(0).integers(0, 4, len(X))
    options = MODELS[model][0] | {"kernel": kernel, "gamma": 0.3}
    repeated = solve(X.repeat(counts, axis=0), y.repeat(counts), solver=solver, tol=1e-9, **options)
    weighted = solve(X, y, sample_weight=counts, **options)
    assert_allclose(repeated.decision_function(X), weighted.scores, atol=1e-5)


@pytest.mark.parametrize(
    ("solver", "kernel"), [*((name, "linear") for name in ALL_SOLVERS), ("auto", "poly")]
)
def test_one_class_around_origin_reports_zero_w(solver, kernel):
    X = make_regression_data(200)[0] - 2
    fit = solve(X, task="one_class", nu=0.2, solver=solver, kernel=kernel)
    assert (fit.primal, fit.certified, fit.degenerate) == (0, True, True)
    assert verify_solution(fit, X, None) == 0
    assert (fit.predict(X) == 1).all()
    assert "surround the origin" in repr(fit)


@parametrize_solver
def test_no_margin_error_suggests_larger_nu(solver):
    with pytest.raises(NotSeparableError, match=r"nu=0\.05.*raise nu"):
        solve(*make_two_blobs(200, distance=1), nu=0.05, solver=solver)


@parametrize_solver_and_kernel
def test_max_feasible_nu_converges(solver, kernel):
    X, y = make_two_blobs(80)
    fit = solve(X, y, nu=0.8, solver=solver, kernel=kernel)
    assert verify_solution(fit, X, y) <= fit.tol
    assert_allclose(fit.alpha[y == 1], fit.C)


@parametrize_model
@pytest.mark.parametrize(("form", "kernel"), [("primal", "linear"), ("dual", "linear"), ("dual", "rbf")])
def test_formulation_uses_original_target_units(model, form, kernel):
    X, y = make_data(model)
    y = y if model == "nu-SVC" else 30 * y + 500
    fit = solve(X, y, kernel=kernel, **MODELS[model][0])
    formulation = formulate(X, y, form=form, kernel=kernel, **MODELS[model][0])
    assert formulation.problem.solve("CLARABEL") == pytest.approx(fit.primal, rel=1e-6)
    if form == "primal" and model.endswith("SVR"):
        assert_allclose(formulation.xi.value + formulation.xi_star.value, fit.slack, atol=1e-3)
    elif form == "primal" and fit.rho:
        assert formulation.rho.value == pytest.approx(fit.rho, rel=1e-4)


@parametrize_model
@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.sampled(4)
def test_compare_reports_agreement(model, kernel):
    comparison = compare(*make_data(model), kernel=kernel, **MODELS[model][0])
    assert comparison.agree
    assert len(comparison.solutions) == (6 if kernel == "linear" else 3)
    assert comparison.to_frame().distance.max() < 1e-5


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize(
    ("model", "name"),
    [("SVR", "C"), ("nu-SVR", "C"), ("nu-SVR", "nu"), ("one class", "nu"), ("nu-SVC", "nu")],
)
def test_path_matches_independent_solves(model, name, kernel):
    X, y = make_data(model)
    values = [3, 0.01, 100] if name == "C" else [0.71, 0.52, 0.93]
    options = {key: value for key, value in MODELS[model][0].items() if key != name} | {"kernel": kernel}
    solutions = path(X, y, **{f"{name}s": values}, validation=(X, y), **options)
    for value, fit in zip(values, solutions, strict=True):
        assert_allclose(fit.scores, solve(X, y, **{name: value}, **options).scores, atol=1e-7)
    assert solutions.to_frame()[name].tolist() == values
    assert_allclose(solutions.validation_errors, solutions.train_errors)
    assert repr(solutions).split()[0] == name


@parametrize_model
@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_warm_start_and_time_limit_are_supported(model, kernel):
    X, y = make_data(model, 400)
    options = MODELS[model][0] | {"kernel": kernel}
    fit = solve(X, y, **options)
    warm_started = solve(X, y, warm_start=fit, **options)
    assert_allclose(warm_started.scores, fit.scores, atol=1e-7)
    with pytest.warns(UserWarning, match="time_limit was reached"):
        timed_out = solve(X, y, time_limit=1e-9, **options)
    assert verify_solution(timed_out, X, y) > timed_out.tol


def test_frame_and_summary_are_task_specific():
    X, y = make_regression_data()
    nu_svr = solve(X, y, task="regression", nu=0.5)
    assert list(nu_svr.to_frame()) == ["target", "score", "residual", "slack", "beta", "zone", "zone_name"]
    assert_allclose(nu_svr.residuals, y - nu_svr.predict(X), atol=1e-12)
    assert all(
        substring in repr(nu_svr) for substring in ("nu-SVR", f"+/-{nu_svr.epsilon:.4g}", "in tube", "above")
    )
    assert not hasattr(nu_svr, "margins")
    one_class = solve(X, task="one_class")
    assert list(one_class.to_frame()) == ["score", "slack", "alpha", "zone", "zone_name"]
    assert list(one_class.zone_counts) == list(OneClassZone)
