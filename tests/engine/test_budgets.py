"""Budgets on operation counts, which fail if a performance optimization stops working.

Each budget is about a quarter above the actual count. Each has a lower bound too, so that work which
bypasses the counters fails the test. Nothing here is timed.
"""

from collections import Counter

import numpy as np
import pytest
import scipy.sparse as sp
from samples import make_two_blobs

import svmsolve
from svmsolve.compute.kernel import tiles
from svmsolve.compute.matrix import row_loops
from svmsolve.solvers.coordinate import ascent as coordinate
from svmsolve.solvers.smo import pair_steps
from svmsolve.tasks import planner


@pytest.fixture
def operation_counts(monkeypatch):
    """Counts kernel values by precision, rows read, SMO's steps and coordinate visits."""
    counts = Counter()

    def patch_counter(owner, name, get_increments):
        original = getattr(owner, name)

        def counting_wrapper(*arguments):
            result = original(*arguments)
            counts.update(get_increments(result, *arguments))
            return result

        monkeypatch.setattr(owner, name, counting_wrapper)

    def count_nonzero_weights(name):
        return lambda _, length, parts, data, weights, *rest: {name: np.count_nonzero(weights)}

    patch_counter(
        tiles.TileSources,
        "_sweep_tiles",
        lambda _, self, targets, index, out: {self.dtype.name: self.count * len(index)},
    )
    patch_counter(row_loops, "compute_dots_in_parallel", lambda _, length, *rest: {"rows read": length})
    patch_counter(row_loops, "add_rows_in_parallel", count_nonzero_weights("rows read"))
    patch_counter(row_loops, "add_outer_blocks_in_parallel", count_nonzero_weights("outer products"))
    patch_counter(pair_steps, "take_steps", lambda steps, *arguments: {"steps": steps})
    patch_counter(coordinate, "run_passes", lambda _, data, ascent, target, visits: {"visits": visits})
    return counts


def test_large_kernel_solve_evaluates_a_partial_matrix_mostly_in_float32(operation_counts):
    n = 20_000
    fit = svmsolve.solve(*make_two_blobs(n, 8, distance=3), C=10, kernel="rbf", threads=1)
    assert 1 < operation_counts["float32"] / (n * fit.n_support) < 3.4
    assert 0.5 < operation_counts["float64"] / (n * fit.n_support) < 1.25  # the certificate needs each once
    assert fit.n_support / 2 < operation_counts["steps"] < 49_000


@pytest.mark.extended
def test_kernel_cache_limits_evaluations_on_wide_data(operation_counts):
    n = 6000
    fit = svmsolve.solve(*make_two_blobs(n, 100, distance=2), C=10, kernel="rbf", threads=1)
    assert 1 < operation_counts["float32"] / (n * fit.n_support) < 6


def test_large_linear_solve_takes_few_passes(operation_counts):
    n = 200_000
    svmsolve.solve(*make_two_blobs(n, 20), threads=1)
    assert 2 * n < operation_counts["rows read"] < 11.5 * n
    assert 0.01 * n < operation_counts["outer products"] < 0.2 * n


def test_coordinate_ascent_converges_in_few_passes_on_sparse_rows(operation_counts):
    n = 8000
    X = sp.random(n, 20_000, 0.001, "csr", random_state=np.random.default_rng(0))
    y = X @ np.random.default_rng(1).normal(size=20_000) > 0
    fit = svmsolve.solve(X, y, threads=1)
    assert fit.solver == "coordinate"
    assert n < operation_counts["visits"] < 30 * n


@pytest.mark.parametrize(
    ("kernel", "unit", "budget"), [("linear", "rows read", 0.8), ("rbf", "float32", 0.28)]
)
@pytest.mark.extended
def test_path_costs_less_than_separate_solves(operation_counts, kernel, unit, budget):
    (X, y), Cs = make_two_blobs(7000, 8, distance=3), np.logspace(-1, 1, 10)
    svmsolve.path(X, y, Cs, kernel=kernel, threads=1)
    path_count = operation_counts.pop(unit)
    for C in Cs:
        svmsolve.solve(X, y, C, kernel=kernel, threads=1)
    assert 0 < path_count < budget * operation_counts[unit]


@pytest.mark.parametrize(
    ("name", "max_operations"), [("SVC", 6e6), ("NuSVC", 3e7), ("SVR", 4.2e7), ("OneClassSVM", 3e7)]
)
def test_batched_smo_converges_within_its_operation_budget(
    name, max_operations, monkeypatch, driver_problems
):
    """The compiled loop counts its own multiply-adds, and leaves a problem to the driver at its limit."""
    X, y = make_two_blobs(1000, 8, distance=3)
    y = X[:, 0] + y if name == "SVR" else y
    monkeypatch.setattr(planner, "estimate_driver_work", lambda *arguments: max_operations)
    getattr(svmsolve, name)().fit(X, y)
    assert not driver_problems
    monkeypatch.setattr(planner, "estimate_driver_work", lambda *arguments: max_operations / 4)
    getattr(svmsolve, name)().fit(X, y)
    assert driver_problems


@pytest.mark.parametrize(("name", "max_steps"), [("SVC", 38), ("NuSVC", 34)])
def test_batched_newton_converges_within_its_step_budget(name, max_steps, monkeypatch, driver_problems):
    X, y = make_two_blobs(1000, 8, distance=3)
    monkeypatch.setattr(planner, "SMO_BUDGET", 0)
    monkeypatch.setattr(planner, "NEWTON_BUDGET", max_steps)
    getattr(svmsolve, name)(kernel="linear").fit(X, y)
    assert not driver_problems
    monkeypatch.setattr(planner, "NEWTON_BUDGET", max_steps // 4)
    getattr(svmsolve, name)(kernel="linear").fit(X, y)
    assert driver_problems
