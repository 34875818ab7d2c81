"""Blocked Cholesky factorization and rank-one updates, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from svmsolve.compute import linalg
from svmsolve.compute.threads import choose_part_count, limit_threads


@pytest.fixture(autouse=True)
def force_parallel_factorization(monkeypatch):
    monkeypatch.setattr(linalg, "MIN_PARALLEL_ROWS", 1)
    monkeypatch.setattr(linalg, "BAND_PART_COST", 1e5)


@pytest.mark.parametrize("size", [1, 127, 128, 129, 400])
def test_blocked_cholesky_reads_upper_triangle_and_is_thread_count_invariant(size):
    rng = np.random.default_rng(size)
    A = rng.normal(size=(size, size))
    matrix, ridge, rhs = A @ A.T, 1 + rng.random(size), rng.normal(size=size)
    solutions = []
    for thread_count in (1, 2):
        with limit_threads(thread_count):
            solutions.append(linalg.Cholesky(np.triu(matrix), ridge).solve(rhs))
    assert_allclose(solutions[0], np.linalg.solve(matrix + np.diag(ridge), rhs), atol=1e-10)
    assert_array_equal(*solutions)


def test_blocked_cholesky_accepts_singular_and_rejects_indefinite_matrix():
    A = np.random.default_rng(0).normal(size=(300, 5))
    matrix = A @ A.T
    rhs = matrix[0]
    assert_allclose(matrix @ linalg.Cholesky(matrix, np.zeros(300)).solve(rhs), rhs, atol=1e-6)
    matrix[-1, -1] = -1
    with pytest.raises(np.linalg.LinAlgError):
        linalg.Cholesky(matrix, np.zeros(300))


def test_part_count_grows_with_work_without_limit():
    counts = [choose_part_count(10.0**power, 1) for power in range(8)]
    assert counts[0] == 1 and counts[-1] > 1000 and counts == sorted(set(counts))


@pytest.mark.parametrize("seed", range(8))
def test_updated_factor_solves_updated_system(seed):
    rng = np.random.default_rng(seed)
    d = rng.integers(1, 70)
    rows = rng.normal(size=(40, d)) * (rng.random((40, d)) < 0.6)
    before, after = 1e3 * rng.integers(0, 2, (2, 40))
    factor = linalg.Cholesky(rows.T * before @ rows, np.ones(d))
    is_changed = before != after
    assert factor.add_outer_products(rows[is_changed], (after - before)[is_changed])
    rhs = rng.normal(size=d)
    expected = np.linalg.solve(rows.T * after @ rows + np.eye(d), rhs)
    assert_allclose(factor.solve(rhs), expected, atol=1e-8)


def test_downdate_to_indefinite_matrix_returns_false():
    assert not linalg.Cholesky(np.eye(3), np.zeros(3)).add_outer_products(np.ones((1, 3)), np.array([-1.0]))
