"""The stopping gap, on objectives that are dominated by a constant term."""

import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from reference import verify_solution
from samples import (
    ALL_SOLVERS,
    make_binary_problem,
    make_regression_data,
    make_separable_blobs,
    make_two_blobs,
    solve_allowing_stall,
)
from sklearn.metrics import r2_score, roc_auc_score

import svmsolve
from svmsolve import ConvergenceWarning, solve
from svmsolve.certificate.bounds import certify_iterate, compute_residuals
from svmsolve.certificate.postprocessing import fit_constant_model
from svmsolve.certificate.stopping import compute_row_gap
from svmsolve.engine.reporting import IterationRecord, SolveInfo
from svmsolve.engine.solution_path import PathPoint
from svmsolve.engine.solve import solve_problem
from svmsolve.problem.problem import Iterate
from svmsolve.problem.spec import ProblemOptions
from svmsolve.solvers.protocol import Settings
from svmsolve.tasks.datasets import NumericDataset
from svmsolve.tasks.job import _amend_run


@given(st.integers(0, 1000), st.sampled_from(["hinge", "smooth_hinge", "squared_hinge"]))
def test_row_gaps_and_stationarity_gap_sum_to_duality_gap(seed, loss):
    rng = np.random.default_rng(seed)
    X, y = make_two_blobs(20, seed=seed)
    problem = make_binary_problem(X, y, loss=loss)
    certificate = certify_iterate(problem, Iterate(y * rng.random(20), rng.normal(size=3), rng.normal()))
    residuals = compute_residuals(problem.terms, certificate.products, certificate.b)
    total = certificate.stationarity_gap + compute_row_gap(problem.terms, certificate.beta, residuals)
    assert total == pytest.approx(certificate.primal - certificate.dual, rel=1e-12)


@pytest.mark.parametrize("solver", ["auto", "newton", "smo", "coordinate", "smooth"])
@pytest.mark.parametrize("target", [1e9, 1e15])
def test_extreme_target_gives_same_model_as_moderate_target(solver, target):
    X, y = make_regression_data(6000)
    expected = solve(X, np.append(100, y[1:]), task="regression", tol=1e-10)
    fit = solve(X, np.append(target, y[1:]), task="regression", solver=solver)
    assert_allclose(fit.w, expected.w, atol=2e-3)


def test_max_iter_is_reported_although_relative_gap_is_within_tol():
    X, y = make_regression_data(6000)
    y[0] = 1e15
    with pytest.warns(ConvergenceWarning, match="most of the objective is a constant.*max_iter"):
        model = svmsolve.LinearSVR(max_iter=1).fit(X, y)
    fit = model.solutions_[0]
    assert fit.gap <= fit.tol
    assert (fit.status, fit.converged, fit.certified, model.fit_status_) == ("max_iter", False, False, 1)
    assert "stopping gap above tol" in str(fit)


def test_status_of_replaced_certificate_follows_stopping_gap():
    X, y = make_regression_data()
    y[0] = 1e12
    data = NumericDataset.from_inputs(X, y, None, has_targets=True)
    problem = data.create_task(data.create_form(ProblemOptions(task="regression"))).problem
    constant = fit_constant_model(problem)
    info = SolveInfo("max_iter", "newton", None, 1e-6, 0.0, (IterationRecord(0.0, 1.0, "newton"),))
    path_point = PathPoint(0, problem, fit_constant_model(problem), info)
    # With only the extreme row in the dual, the relative gap is small although the model is constant.
    beta = np.zeros(problem.n)
    beta[[0, 1]] = problem.terms.upper_bound[0], problem.terms.lower_bound[1]
    suboptimal = certify_iterate(problem, Iterate(beta, constant.w, constant.b))
    optimum, _ = solve_problem(problem, Settings(1e-6))
    assert suboptimal.gap < info.tol
    assert _amend_run(path_point, None, suboptimal, ()).status == "max_iter"
    assert _amend_run(path_point, None, optimum, ()).status == "converged"


def test_rbf_optimum_below_float64_resolution_is_degenerate():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(1500, 1)), rng.random(1500) < 0.03
    assert svmsolve.SVC(gamma=0.01).fit(X, y).solutions_[0].degenerate
    assert not svmsolve.SVC().fit(*make_two_blobs(1500)).solutions_[0].degenerate


@pytest.mark.parametrize("C", [1e200, 1e308])
@pytest.mark.parametrize(
    "options", [{}, {"loss": "squared_hinge"}, {"penalty": "l1"}, {"solver": "dual"}, {"task": "regression"}]
)
@pytest.mark.sampled(5)
def test_c_near_float64_max_emits_no_numpy_warning(C, options):
    X, y = make_two_blobs(60)
    assert np.isfinite(solve_allowing_stall(X, y, C=C, **options).w).all()


def test_c_near_float64_max_gives_hard_margin():
    X, y = make_separable_blobs()
    fit = solve(X, y, C=1e308)
    assert_allclose(fit.w, solve(X, y, C=np.inf).w, atol=1e-6)
    with pytest.raises(svmsolve.InputError, match="overflows float64"):
        solve(X, y, C=1e308, class_weight={1: 3})


@pytest.mark.parametrize("solver", ALL_SOLVERS)
def test_zero_max_iter_returns_best_constant_model(solver):
    X, y = make_two_blobs()
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        fit = solve(X, y, solver=solver, max_iter=0)
    assert not fit.w.any()
    assert verify_solution(fit, X, y) == pytest.approx(fit.gap)


@pytest.mark.parametrize("backend", ["CLARABEL", "OSQP", "SCS"])
def test_large_max_iter_is_clamped_for_backend(backend):
    assert solve(*make_two_blobs(), solver="dual", backend=backend, max_iter=10**20).certified


def test_dask_fit_is_robust_to_extreme_target_on_cpusmall(load_dataset):
    X, y = load_dataset("regression/cpusmall", binary=False)
    X, y = X.toarray(), np.append(99999999999, y[1:])
    model = svmsolve.LinearSVR().fit(da.from_array(X, (3000, -1)), da.from_array(y, 3000))
    assert r2_score(y[1:], model.predict(X[1:])) == pytest.approx(0.499, abs=0.002)


def test_search_is_invariant_to_outlier_magnitude_on_abalone(load_dataset):
    X, y = load_dataset("regression/abalone", binary=False)
    moderate, extreme = (
        svmsolve.SVRCV(kernel="linear", Cs=[0.1, 1, 10, 100], epsilons=[0.1]).fit(
            X.toarray(), np.append(target, y[1:])
        )
        for target in (1e4, 999999999)
    )
    assert extreme.best_params_ == moderate.best_params_
    assert_allclose(extreme.coef_, moderate.coef_, atol=0.05)


@pytest.mark.extended
def test_default_tol_matches_optimal_auc_on_unscaled_credit_default(load_dataset):
    X, y = load_dataset("classes/credit_default")
    X = X.toarray()
    default, optimum = (svmsolve.SVC(tol=tol).fit(X[:5500], y[:5500]) for tol in (None, 1e-8))
    actual, expected = (
        roc_auc_score(y[5500:], model.decision_function(X[5500:])) for model in (default, optimum)
    )
    assert actual == pytest.approx(expected, abs=0.01)


def test_constraint_is_satisfied_on_unscaled_space_ga(load_dataset):
    X, y = load_dataset("regression/space_ga", binary=False)
    formulation = svmsolve.formulate(X.toarray(), y, task="regression")
    fit = formulation.solve(formulation.w >= 0)
    assert fit.certified
    assert (fit.w * X.toarray().std(axis=0)).min() >= -1e-8
