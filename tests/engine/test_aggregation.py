"""Row aggregation of problems in memory."""

import numpy as np
import pytest
from reference import verify_solution
from samples import make_binary_problem
from sklearn.preprocessing import scale

import svmsolve
from svmsolve.engine import fallbacks
from svmsolve.engine.aggregation import in_memory, reduction
from svmsolve.engine.solve import solve_problem
from svmsolve.problem.spec import ProblemOptions
from svmsolve.solvers.protocol import Settings
from svmsolve.solvers.qp import backends
from svmsolve.tasks.datasets import NumericDataset

TOL = 1e-6


def run_aggregation(problem):
    """Return each outer iteration's bounds until the gap is within `TOL`, and each reduced problem's size."""
    sizes, results = [], []

    def solve_and_record(reduced, settings):
        sizes.append(reduced.n)
        return solve_problem(reduced, settings)

    pilot = in_memory.solve_pilot(problem, solve_and_record, Settings(TOL))
    for result in in_memory.aggregate_rows(problem, pilot, solve_and_record, Settings(TOL)):
        results.append(result.bounds)
        if result.bounds.gap <= TOL:
            break
    return results, sizes


def make_noisy_classes(n, d=4):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, d))
    return X, X.sum(axis=1) + rng.normal(size=n) > 0.3


def make_noisy_targets(n):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, 5))
    return X, X.sum(axis=1) + rng.normal(size=n)


def make_regression_problem(X, y, **options):
    data = NumericDataset.from_inputs(X, y, None, has_targets=True)
    return data.create_task(data.create_form(ProblemOptions(task="regression", **options))).problem


def test_sample_represents_every_class():
    labels = (np.arange(10_000) % 2500 == 0).astype(int)
    weights = np.arange(1, 10_001) % 7.0
    indices, factors, multiplicities = reduction.sample_block(labels, weights, 0.02)
    scaled = factors * weights[indices]
    assert len(indices) < 200 and (weights[indices] > 0).all()
    assert np.bincount(labels[indices], scaled) == pytest.approx(np.bincount(labels, weights))
    assert np.bincount(labels[indices], multiplicities) == pytest.approx(np.bincount(labels, weights > 0))


@pytest.mark.parametrize("band_factor", [reduction.BAND_FACTOR, 0.05])
def test_every_iteration_brackets_the_optimum(monkeypatch, band_factor):
    monkeypatch.setattr(reduction, "BAND_FACTOR", band_factor)
    X, y = make_noisy_classes(50_000)
    optimum, (results, sizes) = svmsolve.solve(X, y, tol=1e-10), run_aggregation(make_binary_problem(X, y))
    assert all(bounds.dual <= optimum.primal and optimum.dual <= bounds.primal for bounds in results)
    assert results[-1].gap <= TOL and max(sizes) < len(y) / 5


def test_duplicate_rows_tied_on_the_margin_are_aggregated():
    X, y = make_noisy_classes(100_000, d=2)
    results, sizes = run_aggregation(make_binary_problem(np.sign(X), y))
    assert results[-1].gap <= TOL and max(sizes) < len(y) / 5


@pytest.mark.parametrize("solver", ["primal", "dual"])
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.sampled(1)
def test_large_qps_are_aggregated_and_certified(solver, fit_intercept):
    X, y = make_noisy_classes(8000)
    options = {"fit_intercept": fit_intercept, "sample_weight": np.arange(len(y)) % 5}
    assert in_memory.should_aggregate(make_binary_problem(X, y, **options))
    fit = svmsolve.solve(X, y, solver=solver, **options)
    assert fit.certified and fit.solver == solver and fit.backend
    assert fit.primal == pytest.approx(svmsolve.solve(X, y, **options).primal, rel=TOL)


@pytest.mark.parametrize("name", ["ijcnn1", "cod-rna_std", "a9a", "skin_nonskin"])
@pytest.mark.sampled(1)
def test_real_data_converges_in_few_iterations(load_dataset, name):
    results, sizes = run_aggregation(make_binary_problem(*load_dataset(name)))
    assert results[-1].gap <= TOL and len(results) <= 4
    assert max(sizes) < len(load_dataset(name)[1]) / 2


@pytest.mark.parametrize("zero_fraction", [0.87, 0.97])
@pytest.mark.sampled(1)
def test_targets_tied_at_zero_are_aggregated(zero_fraction):
    X, y = make_noisy_targets(300_000)
    y = np.maximum(y - np.quantile(y, zero_fraction), 0)
    results, sizes = run_aggregation(make_regression_problem(X, y, epsilon=0))
    assert results[-1].gap <= TOL
    assert max(sizes) < len(y) / 10


@pytest.mark.parametrize("solver", ["primal", "dual"])
@pytest.mark.parametrize(("epsilon", "floor"), [(0.5, -np.inf), (0, -np.inf), (0, 3)])
@pytest.mark.sampled(1)
def test_large_regression_qps_are_aggregated_and_certified(solver, epsilon, floor):
    X, y = make_noisy_targets(8000)
    y = 1000 + np.maximum(y, floor)
    assert in_memory.should_aggregate(make_regression_problem(X, y, epsilon=epsilon))
    fit = svmsolve.solve(X, y, task="regression", epsilon=epsilon, solver=solver)
    assert fit.certified
    assert fit.solver == solver
    optimum = svmsolve.solve(X, y, task="regression", epsilon=epsilon)
    assert fit.primal == pytest.approx(optimum.primal, rel=TOL)


@pytest.mark.parametrize("solver", ["primal", "dual"])
@pytest.mark.sampled(1)
def test_cvxpy_certifies_unscaled_regression_targets(load_dataset, solver):
    X, y = load_dataset("regression/cadata", binary=False)
    X = scale(X.toarray())
    assert in_memory.should_aggregate(make_regression_problem(X, y, C=100))
    fit = svmsolve.solve(X, y, 100, task="regression", solver=solver)
    assert fit.certified
    assert fit.primal == pytest.approx(svmsolve.solve(X, y, 100, task="regression").primal, rel=TOL)


@pytest.fixture
def backend_runs(monkeypatch):
    """Each backend that ran, with the size of its largest variable."""
    runs = []
    run = backends.run_backend

    def record_backend(problem, backend, *arguments):
        runs.append((backend, max(variable.size for variable in problem.variables())))
        return run(problem, backend, *arguments)

    monkeypatch.setattr(backends, "run_backend", record_backend)
    return runs


@pytest.mark.parametrize("solver", ["primal", "dual"])
@pytest.mark.parametrize("task", ["classification", "regression"])
def test_heavily_tied_qp_needs_one_reduced_problem(backend_runs, solver, task):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(12_000, 6))
    y = rng.random(len(X)) < 0.1 * np.exp(0.3 * X[:, 0])
    weights = np.arange(len(y)) % 4
    fit = svmsolve.solve(X, y * 1.0, task=task, solver=solver, sample_weight=weights)
    assert verify_solution(fit, X, y * 1.0, weights) <= TOL and abs(fit.w).max() < 1e-4
    [size] = {size for _, size in backend_runs}
    assert size < len(y) / 10


def test_separable_rare_class_is_not_detected_as_ties():
    X, _ = make_noisy_classes(9000)
    y = np.isin(np.arange(len(X)), [1, 2, 3])
    X[y] += 4
    assert not in_memory.solve_pilot(make_binary_problem(X, y), solve_problem, Settings(TOL)).has_many_ties


def test_explicit_backend_aggregates_only_once(monkeypatch):
    sizes = []
    aggregate_rows = in_memory.aggregate_rows

    def record_size(problem, *arguments):
        sizes.append(problem.n)
        return aggregate_rows(problem, *arguments)

    monkeypatch.setattr(in_memory, "aggregate_rows", record_size)
    monkeypatch.setattr(in_memory, "MIN_AGGREGATION_ROWS", 1000)
    assert svmsolve.solve(*make_noisy_classes(50_000), backend="CLARABEL").certified
    assert sizes == [50_000]


def test_osqp_is_not_retried_on_larger_reduced_problems(monkeypatch, backend_runs):
    monkeypatch.setattr(fallbacks, "OSQP_ITERATION_RANGE", (1, 1))
    assert svmsolve.solve(*make_noisy_classes(20_000), solver="primal").certified
    assert [name for name, _ in backend_runs].count("OSQP") == 1 and len(backend_runs) > 2


def test_factorization_exceeding_time_limit_is_not_started(backend_runs):
    X, y = make_noisy_classes(4900)
    with pytest.warns(svmsolve.ConvergenceWarning, match="time_limit .* to factor this problem"):
        fit = svmsolve.solve(X, y, kernel="rbf", solver="dual", time_limit=10)
    assert fit.status == "time_limit" and not fit.certified and not backend_runs


@pytest.mark.parametrize("solver", ["primal", "dual"])
def test_unknown_backend_raises_despite_short_time_limit(solver):
    X, y = make_noisy_classes(1000, 900)
    with pytest.raises(svmsolve.UnsupportedError, match="not installed"):
        svmsolve.solve(X, y, solver=solver, backend="CLARABELL", time_limit=0.01)
