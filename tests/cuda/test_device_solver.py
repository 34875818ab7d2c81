"""Solves on the device. tests/reference.py recomputes each objective in float64."""

from unittest.mock import patch

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import verify_solution
from samples import make_regression_data, make_two_blobs

from svmsolve import ConvergenceWarning, solve
from svmsolve.compute.cuda.clustering import ORDER_COUNT, SimilarityRanks
from svmsolve.engine import fallbacks
from svmsolve.solvers.smo import gradient
from svmsolve.solvers.smo.cuda import working_sets

KERNELS = {
    "rbf": {"gamma": 0.3},
    "laplacian": {"gamma": 0.2},
    "poly": {"gamma": 0.1, "degree": 3, "coef0": 1.0},
    "sigmoid": {"gamma": 0.02, "coef0": -0.5},
}
MODELS = {
    "svc": {},
    "nu_svc": {"nu": 0.7},
    "svr": {"task": "regression"},
    "nu_svr": {"task": "regression", "nu": 0.4},
    "one_class": {"task": "one_class", "nu": 0.3},
    "no_intercept": {"fit_intercept": False},
    "svr_no_intercept": {"task": "regression", "fit_intercept": False},
    "squared_hinge": {"loss": "squared_hinge", "C": 0.1},
    "smooth_hinge": {"loss": "smooth_hinge", "C": 0.1},
}


@pytest.fixture
def set_counts(monkeypatch):
    """The number of working sets in each device iteration."""
    counts = []
    iterate = working_sets.DeviceWorkingSets._run_iteration

    def record_iteration(self, plan):
        counts.append(plan.set_count)
        return iterate(self, plan)

    monkeypatch.setattr(working_sets.DeviceWorkingSets, "_run_iteration", record_iteration)
    return counts


@pytest.fixture(autouse=True)
def disable_polishing(monkeypatch):
    """The exact solution of a small problem could hide an inaccurate search."""
    monkeypatch.setattr("svmsolve.engine.monitor.is_polish_cheap", lambda problem: False)


def assert_matches_cpu(row_count, model, kernel="rbf", weights=None, **options):
    options = KERNELS[kernel] | MODELS[model] | {"kernel": kernel, "sample_weight": weights} | options
    X, y = (
        make_regression_data(row_count, 5)
        if options.get("task") == "regression"
        else make_two_blobs(row_count, 5)
    )
    with patch.object(
        fallbacks, "_estimate_newton_work", return_value=np.inf
    ):  # so that no fallback hides a slow SMO
        fit = solve(X, y, device="cuda", **options)
    on_cpu = solve(X, y, **options)
    assert fit.solver == "smo"
    assert verify_solution(fit, X, y, weights) <= fit.tol
    if kernel != "sigmoid":  # whose local optima may differ
        assert fit.primal == pytest.approx(on_cpu.primal, rel=2 * fit.tol)
    return fit


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.sampled(5)
def test_one_working_set(runtime, set_counts, model):
    assert_matches_cpu(200, model, weights=np.arange(200.0) % 3)
    assert set(set_counts) == {1}


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("model", MODELS)
def test_every_model_and_kernel_on_thousands_of_rows(gpu, set_counts, monkeypatch, model, kernel):
    monkeypatch.setattr(working_sets, "MIN_PARALLEL_ROWS", 1500)
    if (model, kernel) == ("nu_svc", "sigmoid"):
        assert_matches_cpu(5500, model, kernel, coef0=0.0, nu=0.75)
    else:
        assert_matches_cpu(5500, model, kernel)
    assert set_counts


@pytest.mark.sampled(2)
@pytest.mark.parametrize("model", ["svc", "nu_svc", "svr", "one_class", "no_intercept", "squared_hinge"])
def test_parallel_working_sets(runtime, set_counts, monkeypatch, model):
    monkeypatch.setattr(working_sets, "MIN_PARALLEL_ROWS", 0)
    monkeypatch.setattr(working_sets, "SLOTS_PER_MOVING_ROW", 100)
    assert_matches_cpu(1100, model, gamma=1.0)
    assert set_counts.count(2) > len(set_counts) / 2


@pytest.mark.extended
def test_a_start_from_samples(runtime, set_counts):
    assert assert_matches_cpu(2100, "svc", C=0.1).run.history[0].gap == 1
    assert set_counts


@pytest.mark.parametrize("capability", [75, 80])
@pytest.mark.extended
def test_the_float64_search_reaches_a_tight_tolerance(runtime, set_counts, monkeypatch, capability):
    monkeypatch.setattr(gradient, "_supports_float32", lambda problem: False)
    monkeypatch.setattr(runtime, "compute_capability", min(capability, max(runtime.compute_capability, 80)))
    assert_matches_cpu(150, "svc", tol=1e-11)
    assert set_counts


def test_results_repeat_on_any_thread_count(gpu, set_counts):
    X, y = make_two_blobs(30_000, 8)
    first, second = (solve(X, y, kernel="rbf", gamma=1, device="cuda", threads=count) for count in (1, 4))
    assert max(set_counts) > 4
    assert_array_equal(first.beta, second.beta)


def test_a_limit_returns_a_measured_model(runtime):
    X, y = make_two_blobs(300)
    with pytest.warns(ConvergenceWarning):
        fit = solve(X, y, C=100, kernel="rbf", device="cuda", max_iter=1)
    assert fit.tol < verify_solution(fit, X, y) < 1


def test_a_warm_start_from_the_cpu(runtime, set_counts):
    X, y = make_two_blobs(300)
    fit = solve(X, y, C=2, kernel="rbf", device="cuda", warm_start=solve(X, y, kernel="rbf"))
    assert set_counts
    assert_allclose(fit.primal, solve(X, y, C=2, kernel="rbf").primal, rtol=2e-4)


@pytest.mark.parametrize(("width", "max_bytes"), [(6, 1), (100, 2**30)])
def test_each_order_keeps_clusters_together(runtime, width, max_bytes):
    random = np.random.default_rng(0)
    labels = random.permutation(np.arange(2047) % 2)
    points = runtime.to_device(random.normal(size=(2047, width)) + 20 * labels[:, None])
    with runtime.activate():
        orders = runtime.to_host(SimilarityRanks(runtime, points, max_bytes).get_ranks()).argsort(axis=1)
    assert len(np.unique(orders, axis=0)) == ORDER_COUNT
    assert np.count_nonzero(np.diff(labels[orders]), axis=1).max() <= 3
