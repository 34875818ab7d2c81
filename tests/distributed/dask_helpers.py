"""Helpers for the Dask tests."""

import dask.array as da
import pytest

import svmsolve


def to_dask(values, chunk_sizes=4000):
    return da.from_array(values, chunks=(chunk_sizes, *values.shape[1:]))


def assert_same_optimum(lazy, X, y, **options):
    """Assert that the Dask fit `lazy` reached the optimum of the in-memory problem."""
    fit = svmsolve.solve(X, y, task=lazy.task, **options)
    assert lazy.certified
    assert lazy.passes <= 8
    assert lazy.primal == pytest.approx(fit.primal, rel=lazy.tol)
    assert lazy.dual <= fit.primal * (1 + 1e-12)
    assert sum(lazy.zone_counts.values()) == lazy.n_rows == len(y)
